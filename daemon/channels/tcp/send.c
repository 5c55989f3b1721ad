/* Queuing what is to be sent: frames and small payloads collect in a buffer, and large payloads stay where
 * they are. */
#include <fcntl.h>
#include <unistd.h>

#include "daemon/channels/tcp/stream.h"
#include "daemon/remote/serve.h"

#define COPY_INTO_BUFFER_MAX (16 * KIB)
#define BUFFERED_MAX MIB
#define SPLICE_MIN (64 * KIB)
#define SPLICE_PIECE_MIN (4 * KIB)
#define PIPE_BYTES MIB

struct reply {
    struct body body;
    struct pass pass;
    uint64_t extent[];
};

_Static_assert(sizeof(struct body) <= sizeof(((struct op *)0)->scratch), "an op's body lives in its scratch");

static struct tcp_stream *stream_of(struct connection *connection)
{
    return container_of(connection, struct tcp_stream, connection);
}

static uint8_t *reserve(struct tcp_stream *stream, size_t size)
{
    uint8_t *room = buffer_reserve(&stream->sender.frames, size);
    stream->sender.out_of_memory |= !room;
    tcp_note_traffic(stream, size);
    tcp_flush_soon(stream);
    return room;
}

void tcp_send_frame(struct connection *connection, const struct frame *frame)
{
    struct tcp_stream *stream = stream_of(connection);
    uint8_t *room = reserve(stream, frame->length);
    if (!room)
        return;
    memcpy(room, frame, frame->length);
    stream->sender.frames.tail += frame->length;
}

static bool copy_if_small(struct tcp_stream *stream, const struct place *place, uint32_t size)
{
    if (size > COPY_INTO_BUFFER_MAX || buffer_size(&stream->sender.frames) > BUFFERED_MAX)
        return false;
    uint8_t *room = reserve(stream, size);
    if (room) {
        struct cursor cursor;
        cursor_start(&cursor, place->extent, size);
        cursor_gather(room, place->region->base, &cursor, size);
        stream->sender.frames.tail += size;
    }
    return true;
}

static bool open_pipe(struct tcp_sender *sender)
{
    if (sender->pipe[0] < 0 && pipe2(sender->pipe, O_CLOEXEC | O_NONBLOCK) == 0)
        sender->pipe_capacity = (size_t)MAX(fcntl(sender->pipe[1], F_SETPIPE_SZ, (int)PIPE_BYTES), 0);
    /* Past the user's allowance of pipe pages, a pipe is too small to pay. */
    return sender->pipe[0] >= 0 && sender->pipe_capacity >= PIPE_BYTES;
}

static void close_pipe(struct tcp_sender *sender)
{
    if (sender->pipe[0] >= 0) {
        close(sender->pipe[0]);
        close(sender->pipe[1]);
    }
    sender->pipe[0] = sender->pipe[1] = -1;
}

void tcp_close_idle_pipe(struct tcp_stream *stream)
{
    if (list_empty(&stream->sender.bodies) && !stream->carrier)
        close_pipe(&stream->sender);
}

void tcp_sender_rest(struct tcp_stream *stream)
{
    struct tcp_sender *sender = &stream->sender;
    tcp_close_idle_pipe(stream);
    if (!buffer_size(&sender->frames))
        buffer_free(&sender->frames);
    if (!buffer_size(&sender->cipher.wire))
        buffer_free(&sender->cipher.wire);
}

/* A socket keeps spliced pages until the receiver has read them, so only a requester's own are lent to it. */
static void queue_body(struct tcp_stream *stream, struct body *body, const struct place *place, uint32_t size,
                       bool pack, bool may_lend)
{
    struct tcp_sender *sender = &stream->sender;
    body->after = sender->frames_sent + buffer_size(&sender->frames);
    body->base = place->region->base;
    cursor_start(&body->cursor, place->extent, size);
    if (size >= CARRIED_BYTES_MIN) {
        stream->loaded_at = stream->node->now;
        /* Reading on the off chance would contend for the socket with the kernel's sending. */
        engine_forget_favourite(stream->node);
    }
    if (!pack && may_lend && !sender->cipher.context && size >= SPLICE_MIN &&
        extent_piece_bytes(place->extent, size) >= SPLICE_PIECE_MIN && open_pipe(sender))
        body->way = BODY_SPLICED;
    else
        body->way = pack ? BODY_PACKED : BODY_WRITTEN;
    list_append(&sender->bodies, &body->link);
}

bool tcp_is_sending(const struct op *op)
{
    return op->kind == OP_WRITE && !list_empty(&((const struct body *)op->scratch)->link);
}

void tcp_start(struct connection *connection, struct op *op)
{
    struct tcp_stream *stream = stream_of(connection);
    uint64_t frame[FRAME_LENGTH_MAX / sizeof(uint64_t)];
    lane_encode_call(op, (struct frame_target *)frame);
    tcp_send_frame(connection, (struct frame *)frame);
    if (op->kind != OP_WRITE)
        return;
    struct body *body = (struct body *)op->scratch;
    list_init(&body->link);
    body->is_reply = false;
    stream->node->counters.tcp_bytes_sent += op->size;
    if (!op->loan.bytes && copy_if_small(stream, &op->src, op->size))
        return;
    queue_body(stream, body, &op->src, op->size, op->pack_src, op->own_source);
    if (op->loan.bytes) {
        body->way = BODY_LENT;
        body->loan = &op->loan;
    }
}

bool tcp_serve_read(struct tcp_stream *stream, const struct frame_target *call)
{
    struct lane *lane = stream->connection.lane;
    uint32_t size = call->frame.size;
    struct place place;
    struct pass pass;
    enum cause cause = serve_enter(lane, call, ACCESS_READ, &place, &pass);
    if (cause) {
        lane_answer(lane, call->frame.call, cause);
        return true;
    }
    tcp_send_frame(&stream->connection,
                   &(struct frame){FRAME_DATA, .length = sizeof(struct frame), call->frame.call, size});
    stream->node->counters.tcp_bytes_sent += size;
    lane_count(lane, size, 0);
    if (copy_if_small(stream, &place, size)) {
        pass_leave(&pass);
        return true;
    }
    size_t extent_bytes = call->frame.length - sizeof(*call);
    struct reply *reply =
        stream->sender.reply_count < WIRE_CALLS_MAX ? malloc(sizeof(*reply) + extent_bytes) : NULL;
    if (!reply) {
        pass_leave(&pass);
        return false;
    }
    memcpy(reply->extent, call + 1, extent_bytes);
    if (place.extent.layout)
        place.extent.layout = (const struct layout *)&reply->extent[1];
    reply->pass = pass;
    reply->body.is_reply = true;
    stream->sender.reply_count++;
    queue_body(stream, &reply->body, &place, size, call->frame.flags & FRAME_PACK, false);
    return true;
}

void tcp_end_body(struct tcp_sender *sender, struct body *body)
{
    list_remove(&body->link);
    if (!body->is_reply)
        return;
    struct reply *reply = container_of(body, struct reply, body);
    pass_leave(&reply->pass);
    sender->reply_count--;
    free(reply);
}

static void flush(struct task *task)
{
    struct tcp_stream *stream = container_of(task, struct tcp_stream, sender.flushing);
    if (stream->loaded_at != stream->node->now || !carrier_take(stream))
        tcp_flush(stream);
}

void tcp_sender_init(struct tcp_stream *stream)
{
    struct tcp_sender *sender = &stream->sender;
    list_init(&sender->bodies);
    sender->pipe[0] = sender->pipe[1] = -1;
    task_init(&sender->flushing, flush);
}

void tcp_sender_free(struct tcp_stream *stream)
{
    struct tcp_sender *sender = &stream->sender;
    list_for_each (struct body, body, &sender->bodies, link)
        tcp_end_body(sender, body);
    task_cancel(&sender->flushing);
    close_pipe(sender);
    cipher_close(&sender->cipher);
    buffer_free(&sender->frames);
}
