#include "proto/message.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>

#define FIRST_CAPACITY (4 * KIB)
#define UNPACKED_EXCESS_MAX (32 * MIB) /* two packed bytes can stand for a struct of over a hundred */
#define CONNECT_TIMEOUT_S 5

static size_t padding_bytes(size_t fd_count)
{
    return fd_count ? (fd_count - 1) / FDS_PER_WRITE : 0;
}

static void close_all(const int *fds, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (fds[i] >= 0)
            close(fds[i]);
}

int message_take_fd(struct message *message, size_t index)
{
    if (index >= message->fd_count)
        return -1;
    int fd = message->fds[index];
    message->fds[index] = -1;
    return fd;
}

void message_free(struct message *message)
{
    if (message->body)
        protobuf_c_message_free_unpacked(message->body, NULL);
    close_all(message->fds, message->fd_count);
    free(message->fds);
    *message = (struct message){0};
}

static void discard(struct message_reader *reader, const int *fds, size_t count)
{
    if (reader->discard && count)
        reader->discard(reader, fds, count);
    else
        close_all(fds, count);
}

static void drop_fds(struct message_reader *reader)
{
    discard(reader, reader->fds, reader->fd_count);
    free(reader->fds);
    reader->fds = NULL;
    reader->fd_count = 0;
}

void message_reader_free(struct message_reader *reader)
{
    drop_fds(reader);
    free(reader->bytes);
    *reader = (struct message_reader){.discard = reader->discard};
}

size_t fds_received(struct msghdr *header, const int **fds)
{
    for (struct cmsghdr *part = CMSG_FIRSTHDR(header); part; part = CMSG_NXTHDR(header, part)) {
        if (part->cmsg_level == SOL_SOCKET && part->cmsg_type == SCM_RIGHTS) {
            *fds = (const int *)CMSG_DATA(part);
            return (part->cmsg_len - CMSG_LEN(0)) / sizeof(int);
        }
    }
    return 0;
}

static void keep_fds(struct message_reader *reader, struct msghdr *header)
{
    const int *fds;
    size_t count = fds_received(header, &fds);
    if (!count)
        return;
    int *grown = reallocarray(reader->fds, reader->fd_count + count, sizeof(int));
    if (!grown) {
        discard(reader, fds, count);
        reader->fds_lost = true;
        return;
    }
    memcpy(grown + reader->fd_count, fds, count * sizeof(int));
    reader->fds = grown;
    reader->fd_count += count;
}

static int receive(struct message_reader *reader, int socket, void *buffer, size_t size)
{
    union fd_batch control;
    struct iovec vector = {buffer, size};
    struct msghdr header = {
        .msg_iov = &vector, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof(control)};
    ssize_t got = TEMP_FAILURE_RETRY(recvmsg(socket, &header, MSG_CMSG_CLOEXEC));
    if (got < 0)
        return -errno;
    keep_fds(reader, &header);
    if (header.msg_flags & MSG_CTRUNC)
        reader->fds_lost = true;
    if (reader->fds_lost)
        drop_fds(reader);
    reader->received += got;
    return got ? 0 : -ECONNRESET;
}

static int read_header(struct message_reader *reader, int socket, size_t limit)
{
    struct message_header *header = &reader->header;
    while (reader->received < sizeof(*header)) {
        int error =
            receive(reader, socket, (char *)header + reader->received, sizeof(*header) - reader->received);
        if (error)
            return error;
        if (reader->fd_count > FDS_PER_WRITE)
            return -EBADMSG;
    }
    return header->bytes > MIN(limit, MESSAGE_BYTES_MAX) || header->fd_count > MESSAGE_FDS_MAX ? -EBADMSG : 0;
}

/* The buffer grows with what has arrived: announcing a large message costs the reader nothing. */
static int grow(struct message_reader *reader, size_t total)
{
    size_t capacity = MIN(total, MAX(FIRST_CAPACITY, 2 * reader->capacity));
    uint8_t *bytes = realloc(reader->bytes, capacity);
    if (!bytes)
        return -ENOMEM;
    reader->bytes = bytes;
    reader->capacity = capacity;
    return 0;
}

static int read_body(struct message_reader *reader, int socket)
{
    size_t total = reader->header.bytes + padding_bytes(reader->header.fd_count);
    while (reader->fd_count <= reader->header.fd_count) {
        size_t have = reader->received - sizeof(reader->header);
        if (have == total)
            return reader->fds_lost || reader->fd_count == reader->header.fd_count ? 0 : -EBADMSG;
        int error = have == reader->capacity ? grow(reader, total) : 0;
        if (!error)
            error = receive(reader, socket, reader->bytes + have, reader->capacity - have);
        if (error)
            return error;
    }
    return -EBADMSG;
}

struct budget {
    size_t left;
    bool starved;
};

static void *allocate_within(void *context, size_t size)
{
    struct budget *budget = context;
    if (size > budget->left)
        return NULL;
    budget->left -= size;
    void *block = malloc(size);
    budget->starved |= !block;
    return block;
}

static void release(void *budget, void *pointer)
{
    (void)budget;
    free(pointer);
}

static int hand_over(struct message_reader *reader, const ProtobufCMessageDescriptor *type,
                     struct message *message)
{
    struct budget budget = {.left = UNPACKED_EXCESS_MAX + 2 * (size_t)reader->header.bytes};
    ProtobufCAllocator allocator = {allocate_within, release, &budget};
    ProtobufCMessage *body = protobuf_c_message_unpack(type, &allocator, reader->header.bytes, reader->bytes);
    if (!body)
        return budget.starved ? -ENOMEM : -EBADMSG;
    *message = (struct message){body, reader->fds, reader->fd_count, reader->fds_lost};
    reader->fds = NULL;
    reader->fd_count = 0;
    return 0;
}

int message_read(struct message_reader *reader, int socket, const ProtobufCMessageDescriptor *type,
                 size_t limit, struct message *message)
{
    int error = read_header(reader, socket, limit);
    if (!error)
        error = read_body(reader, socket);
    if (!error)
        error = hand_over(reader, type, message);
    if (error != -EAGAIN && error != -ENOMEM)
        message_reader_free(reader);
    return error;
}

/* The result has no descriptors yet. */
static struct outgoing *pack(const ProtobufCMessage *body, size_t fd_count)
{
    size_t bytes = protobuf_c_message_get_packed_size(body);
    if (bytes > MESSAGE_BYTES_MAX || fd_count > MESSAGE_FDS_MAX) {
        errno = E2BIG;
        return NULL;
    }
    struct message_header header = {bytes, fd_count};
    size_t size = sizeof(header) + bytes + padding_bytes(fd_count);
    struct outgoing *outgoing = calloc(1, sizeof(*outgoing) + size);
    if (!outgoing)
        return NULL;
    list_init(&outgoing->link);
    outgoing->size = size;
    memcpy(outgoing->bytes, &header, sizeof(header));
    protobuf_c_message_pack(body, outgoing->bytes + sizeof(header));
    return outgoing;
}

static bool duplicate_fds(struct outgoing *outgoing, const int *fds, size_t count)
{
    outgoing->fds = calloc(count, sizeof(int));
    if (!outgoing->fds)
        return false;
    for (size_t i = 0; i < count; i++) {
        int fd = fcntl(fds[i], F_DUPFD_CLOEXEC, 0);
        if (fd < 0)
            return false;
        outgoing->fds[outgoing->fd_count++] = fd;
    }
    return true;
}

struct outgoing *outgoing_new(const ProtobufCMessage *body, const int *fds, size_t fd_count)
{
    struct outgoing *outgoing = pack(body, fd_count);
    if (!outgoing || !fd_count || duplicate_fds(outgoing, fds, fd_count))
        return outgoing;
    int error = errno;
    outgoing_free(outgoing);
    errno = error;
    return NULL;
}

static ssize_t send_with_fds(int socket, void *bytes, size_t size, const int *fds, size_t fd_count)
{
    union fd_batch control = {.bytes = {0}};
    struct iovec vector = {bytes, size};
    struct msghdr header = {.msg_iov = &vector, .msg_iovlen = 1};
    if (fd_count) {
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        control.header.cmsg_len = CMSG_LEN(fd_count * sizeof(int));
        memcpy(control.bytes + CMSG_LEN(0), fds, fd_count * sizeof(int));
        header.msg_control = &control;
        header.msg_controllen = CMSG_SPACE(fd_count * sizeof(int));
    }
    return TEMP_FAILURE_RETRY(sendmsg(socket, &header, MSG_NOSIGNAL));
}

int outgoing_send(struct outgoing *outgoing, int socket)
{
    size_t padding_start = outgoing->size - padding_bytes(outgoing->fd_count);
    while (outgoing->sent < outgoing->size) {
        bool in_padding = outgoing->sent >= padding_start;
        size_t size = in_padding ? 1 : padding_start - outgoing->sent;
        size_t batch = 0;
        if (in_padding || !outgoing->sent)
            batch = MIN(FDS_PER_WRITE, outgoing->fd_count - outgoing->fds_sent);
        ssize_t sent = send_with_fds(socket, outgoing->bytes + outgoing->sent, size,
                                     batch ? outgoing->fds + outgoing->fds_sent : NULL, batch);
        if (sent < 0)
            return -errno;
        outgoing->sent += sent;
        outgoing->fds_sent += batch;
    }
    return 0;
}

void outgoing_free(struct outgoing *outgoing)
{
    if (!outgoing)
        return;
    close_all(outgoing->fds, outgoing->fd_count);
    free(outgoing->fds);
    free(outgoing);
}

int message_send(int socket, const ProtobufCMessage *body, const int *fds, size_t fd_count)
{
    struct outgoing *outgoing = pack(body, fd_count);
    if (!outgoing)
        return -errno;
    outgoing->fds = (int *)fds; /* borrowed, since duplicates could exhaust the caller's descriptors */
    outgoing->fd_count = fd_count;
    int error = outgoing_send(outgoing, socket);
    free(outgoing);
    return error;
}

static int set_send_timeout(int fd, time_t seconds)
{
    struct timeval timeout = {.tv_sec = seconds};
    return setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout));
}

int socket_connect(const char *path)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = strlen(path);
    if (!length || length >= sizeof(address.sun_path))
        return length ? -ENAMETOOLONG : -ENOENT;
    memcpy(address.sun_path, path, length + 1);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -errno;
    /* The send timeout also bounds the wait for room in a frozen listener's backlog. */
    if (set_send_timeout(fd, CONNECT_TIMEOUT_S) ||
        TEMP_FAILURE_RETRY(connect(fd, (struct sockaddr *)&address, sizeof(address))) ||
        set_send_timeout(fd, 0)) {
        int error = errno == EAGAIN ? -ETIMEDOUT : -errno;
        close(fd);
        return error;
    }
    return fd;
}

const char *socket_path(const char *given)
{
    const char *path = given ? given : secure_getenv("GPURDMA_SOCKET");
    return given || (path && *path) ? path : DEFAULT_SOCKET;
}
