/* One TCP data connection. */
#pragma once

#include <sys/uio.h>

#include "daemon/base/buffer.h"
#include "daemon/channels/tcp/tcp.h"
#include "daemon/peers/link.h"

/* A payload that is sent from where it lies. */
struct body {
    struct list link;
    uint64_t after; /* how many bytes of the frame buffer go before it, counted from the connection's start */
    const uint8_t *base;
    struct cursor cursor;
    enum { BODY_WRITTEN, BODY_PACKED, BODY_SPLICED } way;
    bool is_reply; /* else it is an op's scratch */
};

struct tcp_sender {
    struct buffer frames; /* and small payloads */
    uint64_t frames_sent;
    struct list bodies;
    uint32_t reply_count;
    int pipe[2]; /* for zero-copy, or -1 */
    size_t pipe_capacity, piped;
    bool blocked;        /* until the socket is writable */
    bool out_of_memory;  /* so the stream is no longer whole */
    bool spoke, spliced; /* since the last heartbeat */
    struct task flushing;
};

struct tcp_receiver {
    struct buffer input;
    bool large_payloads; /* so reading ahead would only cost a copy */

    /* The payload that is arriving. */
    uint64_t left;
    uint8_t *base; /* NULL to discard it */
    struct cursor cursor;
    bool streaming, packed;
    struct op *op; /* our READ, or NULL for the peer's WRITE */
    struct pass pass;
    enum cause refusal;
    struct frame *frame; /* an aligned copy, of FRAME_LENGTH_MAX bytes */
};

struct tcp_stream {
    struct connection connection;
    struct node *node;
    struct watch watch;
    struct timer heartbeat;
    uint64_t heard_at;
    struct tcp_sender sender;
    struct tcp_receiver receiver;
};

static inline uint64_t tcp_turn_bytes(const struct tcp_stream *stream)
{
    return engine_turn_bytes(stream->node, stream->connection.lane->priority);
}

/* Fills iovecs from the cursor, which it advances, with up to *bytes bytes; sets *bytes to how many. */
int tcp_fill_iovecs(struct iovec *iovecs, int capacity, const uint8_t *base, struct cursor *cursor,
                    uint64_t *bytes);

/* send.c */
void tcp_sender_init(struct tcp_stream *stream);
void tcp_sender_free(struct tcp_stream *stream);
void tcp_send_frame(struct connection *connection, const struct frame *frame);
void tcp_start(struct connection *connection, struct op *op);
bool tcp_serve_read(struct tcp_stream *stream, const struct frame_target *call);
bool tcp_is_sending(const struct op *op);
void tcp_close_idle_pipe(struct tcp_stream *stream);

/* receive.c. Returns why the connection has to end, or NULL. */
const char *tcp_receive(struct tcp_stream *stream);
void tcp_receiver_free(struct tcp_stream *stream);
