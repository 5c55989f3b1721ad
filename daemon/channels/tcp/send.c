/* Sending: frames and small payloads collect in a buffer, large payloads stay where they are, and the end of
 * the turn writes them all with as few system calls as it can. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/channels/tcp/stream.h"
#include "daemon/remote/serve.h"

#define COPY_INTO_BUFFER_MAX (16 * KIB)
#define BUFFERED_MAX MIB
#define PACK_BYTES (128 * KIB)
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
    stream->sender.spoke = true;
    engine_defer(stream->node, &stream->sender.flushing);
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
    sender->spliced = true;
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
    struct tcp_sender *sender = &stream->sender;
    if (!sender->spliced && !sender->piped && list_empty(&sender->bodies))
        close_pipe(sender);
    sender->spliced = false;
}

/* A socket keeps spliced pages until the receiver has read them, so only a requester's own are lent to it. */
static void queue_body(struct tcp_stream *stream, struct body *body, const struct place *place, uint32_t size,
                       bool pack, bool may_lend)
{
    struct tcp_sender *sender = &stream->sender;
    body->after = sender->frames_sent + buffer_size(&sender->frames);
    body->base = place->region->base;
    cursor_start(&body->cursor, place->extent, size);
    if (!pack && may_lend && size >= SPLICE_MIN &&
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
    if (!copy_if_small(stream, &op->src, op->size))
        queue_body(stream, body, &op->src, op->size, op->pack_src, op->own_source);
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

static void end_body(struct tcp_sender *sender, struct body *body)
{
    list_remove(&body->link);
    if (!body->is_reply)
        return;
    struct reply *reply = container_of(body, struct reply, body);
    pass_leave(&reply->pass);
    sender->reply_count--;
    free(reply);
}

/* One sendmsg's worth. */
struct gathered {
    struct iovec iovecs[IOV_MAX];
    int count;
    uint64_t bytes, packed_bytes, limit;
    bool before_splice;
    uint8_t packed[PACK_BYTES];
};

static void gather_frames(struct gathered *out, const struct tcp_sender *sender, uint64_t from, uint64_t to)
{
    if (from == to)
        return;
    out->iovecs[out->count++] =
        (struct iovec){buffer_front(&sender->frames) + (from - sender->frames_sent), to - from};
    out->bytes += to - from;
}

/* Returns whether all of it fitted, with room for the frames after it. */
static bool gather_body(struct gathered *out, const struct body *body)
{
    struct cursor cursor = body->cursor;
    uint64_t bytes = MIN(cursor.left, out->limit);
    if (body->way == BODY_PACKED) {
        bytes = MIN(bytes, PACK_BYTES - out->packed_bytes);
        cursor_gather(out->packed + out->packed_bytes, body->base, &cursor, bytes);
        out->iovecs[out->count++] = (struct iovec){out->packed + out->packed_bytes, bytes};
        out->packed_bytes += bytes;
    } else {
        out->count +=
            tcp_fill_iovecs(out->iovecs + out->count, IOV_MAX - out->count, body->base, &cursor, &bytes);
    }
    out->bytes += bytes;
    return bytes == body->cursor.left && out->count < IOV_MAX - 1 && out->bytes < out->limit;
}

static void gather(struct gathered *out, const struct tcp_sender *sender)
{
    out->count = 0;
    out->bytes = out->packed_bytes = 0;
    out->before_splice = false;
    uint64_t position = sender->frames_sent;
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a list's links are never NULL
    list_for_each (struct body, body, &sender->bodies, link) {
        gather_frames(out, sender, position, body->after);
        position = body->after;
        if ((out->before_splice = body->way == BODY_SPLICED) || !gather_body(out, body))
            return;
    }
    gather_frames(out, sender, position, sender->frames_sent + buffer_size(&sender->frames));
}

static void consume(struct tcp_sender *sender, uint64_t bytes)
{
    while (bytes) {
        struct body *body = list_first(&sender->bodies, struct body, link);
        // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a body leaves the list before it is freed
        uint64_t step = MIN(bytes, body ? body->after - sender->frames_sent : bytes);
        if (step || !body) {
            buffer_consume(&sender->frames, step);
            sender->frames_sent += step;
        } else {
            step = MIN(bytes, body->cursor.left);
            cursor_skip(&body->cursor, step);
            if (!body->cursor.left)
                end_body(sender, body);
        }
        bytes -= step;
    }
}

/* These return the bytes that the socket took, or -1 with errno set. */
static ssize_t write_gathered(struct tcp_stream *stream)
{
    struct gathered out;
    out.limit = tcp_turn_bytes(stream);
    gather(&out, &stream->sender);
    struct msghdr message = {.msg_iov = out.iovecs, .msg_iovlen = (size_t)out.count};
    int flags = MSG_DONTWAIT | MSG_NOSIGNAL | (out.before_splice ? MSG_MORE : 0);
    ssize_t sent = out.count == 1 ? send(stream->watch.fd, out.iovecs[0].iov_base, out.bytes, flags)
                                  : sendmsg(stream->watch.fd, &message, flags);
    if (sent > 0)
        consume(&stream->sender, (uint64_t)sent);
    return sent;
}

static ssize_t splice_body(struct tcp_stream *stream, struct body *body)
{
    struct tcp_sender *sender = &stream->sender;
    if (!sender->piped) {
        struct iovec iovecs[IOV_MAX];
        struct cursor cursor = body->cursor;
        uint64_t bytes = MIN(cursor.left, sender->pipe_capacity);
        int count = tcp_fill_iovecs(iovecs, IOV_MAX, body->base, &cursor, &bytes);
        ssize_t lent = vmsplice(sender->pipe[1], iovecs, (size_t)count, SPLICE_F_NONBLOCK);
        if (lent <= 0) { /* a sandbox may forbid it */
            body->way = BODY_WRITTEN;
            return 0;
        }
        sender->piped = (size_t)lent;
    }
    ssize_t sent = splice(sender->pipe[0], NULL, stream->watch.fd, NULL,
                          MIN(sender->piped, tcp_turn_bytes(stream)), SPLICE_F_NONBLOCK);
    if (sent > 0) {
        sender->piped -= (size_t)sent;
        stream->node->counters.tcp_zero_copy_bytes += (uint64_t)sent;
        consume(sender, (uint64_t)sent);
    }
    return sent;
}

static bool has_output(const struct tcp_sender *sender)
{
    return buffer_size(&sender->frames) || !list_empty(&sender->bodies);
}

static void flush(struct task *task)
{
    struct tcp_stream *stream = container_of(task, struct tcp_stream, sender.flushing);
    struct tcp_sender *sender = &stream->sender;
    if (sender->out_of_memory) {
        lane_break(stream->connection.lane, "out of memory");
        return;
    }
    for (uint64_t total = 0; !sender->blocked && has_output(sender);) {
        struct body *body = list_first(&sender->bodies, struct body, link);
        // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a body leaves the list before it is freed
        bool splicing = body && body->way == BODY_SPLICED && body->after == sender->frames_sent;
        ssize_t sent = splicing ? splice_body(stream, body) : write_gathered(stream);
        if (sent < 0 && errno != EAGAIN && errno != EINTR) {
            lane_break(stream->connection.lane, strerror(errno));
            return;
        }
        /* After a turn's share, too, the rest waits for the socket's event, so that others get their turn. */
        if (sent < 0 || ((total += (uint64_t)sent) >= tcp_turn_bytes(stream) && has_output(sender))) {
            sender->blocked = true;
            engine_watch(stream->node, &stream->watch, EPOLLIN | EPOLLOUT);
        }
    }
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
        end_body(sender, body);
    task_cancel(&sender->flushing);
    close_pipe(sender);
    buffer_free(&sender->frames);
}
