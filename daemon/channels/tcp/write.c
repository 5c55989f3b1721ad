/* Writing what has been queued to the socket, with as few system calls as it takes. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/socket.h>

#include "daemon/channels/tcp/stream.h"

#define PACK_BYTES (256 * KIB)
/* At a time, so that the records are still in the cache when they are sent. */
#define SEAL_BYTES (256 * KIB)

/* One sendmsg's worth. */
struct gathered {
    struct iovec iovecs[IOV_MAX];
    int count;
    uint64_t bytes, packed_bytes, limit;
    bool before_splice;
    bool copies_frames; /* their buffer may move while a carrier is outside the lock */
    uint8_t packed[PACK_BYTES];
};

/* Returns whether all of them fitted. */
static bool gather_frames(struct gathered *out, const struct tcp_sender *sender, uint64_t from, uint64_t to)
{
    if (from == to)
        return true;
    struct iovec piece = {buffer_front(&sender->frames) + (from - sender->frames_sent), to - from};
    if (out->copies_frames) {
        piece.iov_len = MIN(piece.iov_len, PACK_BYTES - out->packed_bytes);
        piece.iov_base = memcpy(out->packed + out->packed_bytes, piece.iov_base, piece.iov_len);
        out->packed_bytes += piece.iov_len;
    }
    out->iovecs[out->count++] = piece;
    out->bytes += piece.iov_len;
    return piece.iov_len == to - from;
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

static bool is_spliced(const struct body *body)
{
    return body->way == BODY_SPLICED || body->way == BODY_LENT;
}

static void gather(struct gathered *out, const struct tcp_sender *sender)
{
    out->count = 0;
    out->bytes = out->packed_bytes = 0;
    out->before_splice = false;
    uint64_t position = sender->frames_sent;
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a list's links are never NULL
    list_for_each (struct body, body, &sender->bodies, link) {
        if (!gather_frames(out, sender, position, body->after))
            return;
        position = body->after;
        if ((out->before_splice = is_spliced(body)) || !gather_body(out, body))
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
                tcp_end_body(sender, body);
        }
        bytes -= step;
    }
}

static ssize_t send_pieces(int fd, struct gathered *out)
{
    struct msghdr message = {.msg_iov = out->iovecs, .msg_iovlen = (size_t)out->count};
    int flags = MSG_DONTWAIT | MSG_NOSIGNAL | (out->before_splice ? MSG_MORE : 0);
    return out->count == 1 ? send(fd, out->iovecs[0].iov_base, out->bytes, flags)
                           : sendmsg(fd, &message, flags);
}

/* These return the bytes that the socket took, or -1 with errno set. The stream may then be destroyed. */
static ssize_t write_gathered(struct tcp_stream *stream)
{
    struct gathered out;
    out.limit = tcp_turn_bytes(stream);
    out.copies_frames = stream->carrier;
    gather(&out, &stream->sender);
    struct carrier *carrier = carrier_step_out(stream);
    ssize_t sent = send_pieces(stream->watch.fd, &out);
    if (!carrier_step_in(carrier))
        return -1;
    if (sent > 0)
        consume(&stream->sender, (uint64_t)sent);
    return sent;
}

static ssize_t write_sealed(struct tcp_stream *stream)
{
    struct tcp_sender *sender = &stream->sender;
    struct buffer *wire = &sender->cipher.wire;
    struct gathered out;
    out.bytes = 0;
    out.limit = MIN(tcp_turn_bytes(stream), SEAL_BYTES);
    out.copies_frames = stream->carrier;
    if (!buffer_size(wire))
        gather(&out, sender);
    struct carrier *carrier = carrier_step_out(stream);
    errno = ENOMEM;
    ssize_t sent =
        cipher_seal(&sender->cipher, out.iovecs, out.bytes)
            ? send(stream->watch.fd, buffer_front(wire), buffer_size(wire), MSG_DONTWAIT | MSG_NOSIGNAL)
            : -1;
    if (!carrier_step_in(carrier))
        return -1;
    int error = errno;
    consume(sender, out.bytes);
    buffer_consume(wire, (size_t)MAX(sent, 0));
    errno = error;
    return sent;
}

/* Needs no lock. */
static bool fill_pipe(struct tcp_sender *sender, const struct body *body)
{
    struct iovec iovecs[IOV_MAX];
    struct cursor cursor = body->cursor;
    uint64_t bytes = MIN(cursor.left, sender->pipe_capacity);
    int count = tcp_fill_iovecs(iovecs, IOV_MAX, body->base, &cursor, &bytes);
    ssize_t lent = vmsplice(sender->pipe[1], iovecs, (size_t)count, SPLICE_F_NONBLOCK);
    sender->piped = (size_t)MAX(lent, 0);
    return lent > 0;
}

static void consume_spliced(struct tcp_stream *stream, uint64_t bytes)
{
    stream->node->counters.tcp_zero_copy_bytes += bytes;
    consume(&stream->sender, bytes);
}

static ssize_t splice_body(struct tcp_stream *stream, struct body *body)
{
    struct tcp_sender *sender = &stream->sender;
    uint64_t limit = tcp_turn_bytes(stream);
    struct carrier *carrier = carrier_step_out(stream);
    bool lent = sender->piped || fill_pipe(sender, body);
    ssize_t sent = lent ? splice(sender->pipe[0], NULL, stream->watch.fd, NULL, MIN(sender->piped, limit),
                                 SPLICE_F_NONBLOCK)
                        : 0;
    if (!carrier_step_in(carrier))
        return -1;
    if (!lent) /* a sandbox may forbid it */
        body->way = BODY_WRITTEN;
    if (sent > 0) {
        sender->piped -= (size_t)sent;
        consume_spliced(stream, (uint64_t)sent);
    }
    return sent;
}

static ssize_t splice_loan(struct tcp_stream *stream, struct body *body)
{
    struct loan *loan = body->loan;
    uint64_t bytes = MIN(loan->bytes, tcp_turn_bytes(stream));
    struct carrier *carrier = carrier_step_out(stream);
    ssize_t sent = splice(loan->pipe, NULL, stream->watch.fd, NULL, bytes, SPLICE_F_NONBLOCK);
    if (!carrier_step_in(carrier) || sent < 0)
        return -1;
    if (sent == 0) { /* the pipe has fewer bytes than it was given */
        errno = EIO;
        return -1;
    }
    if (!(loan->bytes -= (uint32_t)sent))
        body->way = BODY_WRITTEN;
    consume_spliced(stream, (uint64_t)sent);
    return sent;
}

static bool has_output(const struct tcp_sender *sender)
{
    return buffer_size(&sender->frames) || !list_empty(&sender->bodies) || buffer_size(&sender->cipher.wire);
}

static ssize_t write_next(struct tcp_stream *stream)
{
    struct tcp_sender *sender = &stream->sender;
    struct body *body = list_first(&sender->bodies, struct body, link);
    if (sender->cipher.context)
        return write_sealed(stream);
    // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a body leaves the list before it is freed
    if (!body || !is_spliced(body) || body->after != sender->frames_sent)
        return write_gathered(stream);
    return body->way == BODY_LENT ? splice_loan(stream, body) : splice_body(stream, body);
}

void tcp_flush(struct tcp_stream *stream)
{
    struct tcp_sender *sender = &stream->sender;
    for (uint64_t total = 0; sender->out_of_memory || (!sender->blocked && has_output(sender));) {
        errno = ENOMEM;
        ssize_t sent = sender->out_of_memory ? -1 : write_next(stream);
        if (sent < 0 && (stream->destroyed || (errno != EAGAIN && errno != EINTR))) {
            tcp_break(stream, strerror(errno));
            return;
        }
        /* After a turn's share, too, the rest waits for the socket's event, so that others get their turn. */
        if (sent < 0 || ((total += (uint64_t)sent) >= tcp_turn_bytes(stream) && has_output(sender)))
            tcp_set_blocked(stream, true);
    }
}
