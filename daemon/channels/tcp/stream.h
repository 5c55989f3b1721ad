/* One TCP data connection. */
#pragma once

#include <sys/epoll.h>
#include <sys/uio.h>

#include "daemon/base/buffer.h"
#include "daemon/channels/tcp/carrier.h"
#include "daemon/channels/tcp/cipher.h"
#include "daemon/channels/tcp/tcp.h"
#include "daemon/peers/link.h"

#define CARRIED_BYTES_MIN (64 * KIB) /* of a payload that is worth a rail's thread */
#define PING_ANSWER 1                /* a flag; a PING without it asks for one with it */

/* A payload that is sent from where it lies. */
struct body {
    struct list link;
    uint64_t after; /* how many bytes of the frame buffer go before it, counted from the connection's start */
    const uint8_t *base;
    struct cursor cursor;
    struct loan *loan; /* of BODY_LENT, which is written once that is used up */
    enum { BODY_WRITTEN, BODY_PACKED, BODY_SPLICED, BODY_LENT } way;
    bool is_reply; /* else it is an op's scratch */
};

struct tcp_sender {
    struct buffer frames; /* and small payloads */
    uint64_t frames_sent;
    struct list bodies;
    uint32_t reply_count;
    int pipe[2]; /* for zero-copy, or -1 */
    size_t pipe_capacity, piped;
    bool blocked;       /* until the socket is writable */
    bool out_of_memory; /* so the stream is no longer whole */
    struct cipher cipher;
    struct task flushing;
};

struct tcp_receiver {
    struct buffer input;
    struct cipher cipher;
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

struct tcp_pulse {
    struct timer timer;
    uint64_t traffic; /* since the last beat: the bytes in both directions, but for PINGs */
    bool heard;
    unsigned unanswered, silent_beats;
};

struct tcp_stream {
    struct connection connection;
    struct node *node;
    struct watch watch;
    struct tcp_pulse pulse;
    uint64_t heard_at;
    struct tcp_sender sender;
    struct tcp_receiver receiver;

    struct carrier *carrier; /* NULL while the engine has it */
    struct list in_carrier, in_flushes;
    uint64_t loaded_at; /* when it last had a large payload */
    bool destroyed;     /* under its carrier, which has yet to notice */
};

static inline uint32_t tcp_wanted_events(const struct tcp_stream *stream)
{
    return EPOLLIN | (stream->sender.blocked ? EPOLLOUT : 0);
}

/* pulse.c */
void tcp_pulse_init(struct tcp_stream *stream);
void tcp_pulse_start(struct tcp_stream *stream);
void tcp_pulse_hear(struct tcp_stream *stream, const struct frame *frame);

static inline void tcp_note_traffic(struct tcp_stream *stream, uint64_t bytes)
{
    stream->pulse.traffic += bytes;
    if (!timer_is_set(&stream->pulse.timer))
        tcp_pulse_start(stream);
}

/* stream.c */
void tcp_set_blocked(struct tcp_stream *stream, bool blocked);
void tcp_break(struct tcp_stream *stream, const char *why);

static inline void tcp_flush_soon(struct tcp_stream *stream)
{
    if (stream->carrier)
        carrier_flush(stream);
    else
        engine_defer(stream->node, &stream->sender.flushing);
}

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
/* Frees what an idle connection can do without; so does tcp_receiver_rest. */
void tcp_sender_rest(struct tcp_stream *stream);
void tcp_end_body(struct tcp_sender *sender, struct body *body);

/* write.c */
void tcp_flush(struct tcp_stream *stream);

/* receive.c. Returns why the connection has to end, or NULL. */
const char *tcp_receive(struct tcp_stream *stream);
void tcp_receiver_rest(struct tcp_stream *stream);
void tcp_receiver_free(struct tcp_stream *stream);
