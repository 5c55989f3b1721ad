/* Protobuf messages with descriptors over a Unix stream socket.
 *
 * A message is a header and its packed bytes. The kernel passes at most 253 descriptors with one write, so
 * each further batch rides on one of the padding bytes that follow the packed bytes. */
#pragma once

#include <protobuf-c/protobuf-c.h>
#include <sys/socket.h>

#include "proto/list.h"

#define CONTROL_VERSION 1U /* covers control.proto, ring.h and bounce.h */
#define CONTROL_VERSION_OLDEST 1U
#define MESSAGE_BYTES_MAX (64 * MIB)
#define MESSAGE_FDS_MAX 16384U
#define MESSAGE_RETRY_MS 5

struct message_header {
    uint32_t bytes;
    uint32_t fd_count;
};

struct message {
    ProtobufCMessage *body;
    int *fds;
    size_t fd_count;
    bool fds_lost; /* this process ran out of descriptors, so none is given */
};

/* Returns the descriptor, now the caller's, or -1 if there is none at that index. */
int message_take_fd(struct message *message, size_t index);
/* Frees the body and closes the descriptors that were not taken. */
void message_free(struct message *message);

#define FDS_PER_WRITE 253U

/* Room for the descriptors of one write. */
union fd_batch {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(FDS_PER_WRITE * sizeof(int))];
};

/* Returns how many descriptors recvmsg has put in the batch that is its control buffer, and where. */
size_t fds_received(struct msghdr *header, const int **fds);

/* Zero it to begin. */
struct message_reader {
    struct message_header header;
    uint8_t *bytes;
    size_t capacity;
    size_t received; /* header included */
    int *fds;
    size_t fd_count;
    bool fds_lost;
    /* If set, closes the descriptors of a message that cannot be handed over. */
    void (*discard)(struct message_reader *reader, const int *fds, size_t count);
};

/* Reads towards one message of at most limit bytes, blocking only if the socket does. Returns 0 with the
 * message, -EAGAIN, -ECONNRESET at the end of the stream, -EBADMSG, or another negative errno. After
 * -ENOMEM nothing is lost: call it again after MESSAGE_RETRY_MS, whether or not the socket is readable. */
int message_read(struct message_reader *reader, int socket, const ProtobufCMessageDescriptor *type,
                 size_t limit, struct message *message);
void message_reader_free(struct message_reader *reader);

/* A packed message on its way out. It holds duplicates of its descriptors. */
struct outgoing {
    struct list link;
    int *fds;
    size_t fd_count, fds_sent;
    size_t size, sent;
    uint8_t bytes[];
};

/* Returns NULL, with errno set, when out of memory or descriptors. */
struct outgoing *outgoing_new(const ProtobufCMessage *body, const int *fds, size_t fd_count);
/* Returns 0 once all is sent, -EAGAIN if the socket does not block and is full, or a negative errno. */
int outgoing_send(struct outgoing *outgoing, int socket);
void outgoing_free(struct outgoing *outgoing);

/* Sends a whole message on a blocking socket. */
int message_send(int socket, const ProtobufCMessage *body, const int *fds, size_t fd_count);
/* Returns a blocking socket connected to path, or a negative errno. */
int socket_connect(const char *path);
/* The given path, else $GPURDMA_SOCKET, else the default. */
const char *socket_path(const char *given);
