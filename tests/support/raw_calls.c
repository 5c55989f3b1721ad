#include "tests/support/raw_calls.h"

#include <poll.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "proto/shm.h"
#include "tests/support/check.h"
#include "tests/support/cleanup.h"

struct mapping {
    void *address;
    size_t size;
};

static void close_fd(void *object)
{
    close(*(int *)object);
}

int scoped_fd(int fd)
{
    int *kept = scoped_alloc(sizeof(*kept));
    *kept = must(fd);
    cleanup_add(close_fd, kept);
    return fd;
}

static void unmap(void *object)
{
    struct mapping *mapping = object;
    munmap(mapping->address, mapping->size);
}

void *scoped_map(int fd, uint64_t offset, uint64_t size)
{
    struct mapping *mapping = scoped_alloc(sizeof(*mapping));
    *mapping = (struct mapping){shm_map(fd, offset, size), size};
    require(mapping->address);
    cleanup_add(unmap, mapping);
    return mapping->address;
}

const Ctl__Reply *raw_register(struct raw_client *raw, Ctl__RegionSpec *spec, const int *fds, size_t fd_count)
{
    return raw_call(raw, CALL(ADD, add, BODY(Ctl__Register, ctl__register, 1, &spec)), fds, fd_count);
}

struct raw_port raw_port_new(struct raw_client *raw)
{
    struct raw_port port = {.memory = scoped_fd(shm_create("gpurdma-port", PORT_BYTES))};
    uint8_t secret[ENDPOINT_SECRET_BYTES];
    int ends[2];
    random_fill(secret, sizeof(secret));
    must_sys(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends));
    port.line = scoped_fd(ends[0]);
    port.words = scoped_map(port.memory, 0, PAIR_WORDS_BYTES);
    Ctl__OpenPort *body = BODY(Ctl__OpenPort, ctl__open_port, PAIR_VERSION, BYTES_OF(secret));
    must(raw_call(raw, CALL(OPEN_PORT, open_port, body), (int[]){port.memory, ends[1]}, 2)->status);
    close(ends[1]);
    struct note hello = raw_port_await(&port, NOTE_HELLO, NULL);
    memcpy(&port.address, &hello.address, sizeof(port.address));
    return port;
}

void raw_port_mark(const struct raw_port *port, uint32_t slot)
{
    slot_set_mark(&port->words->work, slot);
    note_send(port->line, &(struct note){.kind = NOTE_BELL}, NULL, 0);
}

struct note raw_port_await(const struct raw_port *port, enum note_kind kind, int *fds)
{
    for (;;) {
        struct note note;
        _Alignas(struct cmsghdr) char control[CMSG_SPACE(MEETING_FDS * sizeof(int))];
        struct msghdr message = {.msg_iov = &(struct iovec){&note, sizeof(note)},
                                 .msg_iovlen = 1,
                                 .msg_control = control,
                                 .msg_controllen = sizeof(control)};
        require(poll(&(struct pollfd){.fd = port->line, .events = POLLIN}, 1, PATIENCE_MS) == 1);
        require(recvmsg(port->line, &message, MSG_CMSG_CLOEXEC) == sizeof(note));
        const struct cmsghdr *header = CMSG_FIRSTHDR(&message);
        for (size_t i = 0; header && i < (header->cmsg_len - CMSG_LEN(0)) / sizeof(int); i++) {
            int fd = scoped_fd(((const int *)CMSG_DATA(header))[i]);
            if (fds)
                fds[i] = fd;
        }
        if (note.kind == kind)
            return note;
    }
}
