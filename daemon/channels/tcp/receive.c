/* Receiving: frames and small payloads come through a buffer, many to a system call, and large payloads go
 * straight to their destination. */
#include <errno.h>
#include <limits.h>
#include <sys/socket.h>

#include "daemon/base/log.h"
#include "daemon/channels/tcp/stream.h"
#include "daemon/remote/serve.h"

#define INPUT_BYTES (64 * KIB)
#define READ_AHEAD_BYTES (4 * KIB) /* between large payloads */
/* Of a payload that is unpacked or unsealed: it stays in the cache, and each read costs an acknowledgement.
 */
#define BULK_INPUT_BYTES (256 * KIB)
#define DIRECT_MIN (16 * KIB)

static const char *const broken_protocol = "the peer broke the protocol";

static void expect_payload(struct tcp_receiver *receiver, const struct place *place, uint32_t size, bool pack,
                           bool streaming)
{
    receiver->left = size;
    receiver->base = place ? place->region->base : NULL;
    receiver->streaming = streaming;
    if (place)
        cursor_start(&receiver->cursor, place->extent, size);
    receiver->packed = !place || size < DIRECT_MIN || pack;
    receiver->large_payloads = !receiver->packed;
}

static void end_payload(struct tcp_stream *stream)
{
    struct tcp_receiver *receiver = &stream->receiver;
    if (receiver->base)
        stream->node->counters.tcp_bytes_received += receiver->frame->size;
    if (receiver->base && !receiver->op)
        lane_count(stream->connection.lane, 0, receiver->frame->size);
    if (receiver->frame->size >= CARRIED_BYTES_MIN)
        stream->loaded_at = stream->node->now;
    pass_leave(&receiver->pass);
    if (receiver->op)
        lane_finish(receiver->op, CAUSE_NONE);
    else
        lane_answer(stream->connection.lane, receiver->frame->call, receiver->refusal);
    receiver->op = NULL;
}

static bool take_frame(struct tcp_stream *stream, const struct frame *frame)
{
    struct tcp_receiver *receiver = &stream->receiver;
    struct lane *lane = stream->connection.lane;
    const struct frame_target *call = (const struct frame_target *)frame;
    struct op *op;
    struct place place;

    switch (frame->type) {
    case FRAME_WRITE:
        if (frame->length < sizeof(*call) || !frame->size)
            return false;
        receiver->refusal = serve_enter(lane, call, ACCESS_WRITE, &place, &receiver->pass);
        expect_payload(receiver, receiver->refusal ? NULL : &place, frame->size, frame->flags & FRAME_PACK,
                       frame->flags & FRAME_STREAMING);
        return true;
    case FRAME_PING:
        tcp_pulse_hear(stream, frame);
        return true;
    case FRAME_READ:
        return frame->length >= sizeof(*call) && tcp_serve_read(stream, call);
    case FRAME_DATA:
        if (!(op = lane_find_call(lane, frame->call)) || op->kind != OP_READ || op->size != frame->size)
            return false;
        receiver->op = op;
        expect_payload(receiver, &op->dst, op->size, op->pack_dst, op->streaming);
        return true;
    case FRAME_DONE:
        op = lane_find_call(lane, frame->call);
        return op && !tcp_is_sending(op) && lane_receive(lane, frame);
    default:
        return lane_receive(lane, frame);
    }
}

/* Returns false if the stream has been destroyed. */
static bool scatter(struct tcp_stream *stream, uint64_t bytes)
{
    struct tcp_receiver *receiver = &stream->receiver;
    struct carrier *carrier = bytes >= DIRECT_MIN ? carrier_step_out(stream) : NULL;
    cursor_scatter(receiver->base, &receiver->cursor, buffer_front(&receiver->input), bytes,
                   receiver->streaming);
    return carrier_step_in(carrier);
}

static bool take_buffered(struct tcp_stream *stream)
{
    struct tcp_receiver *receiver = &stream->receiver;
    struct buffer *input = &receiver->input;
    while (buffer_size(input)) {
        if (receiver->left) {
            uint64_t bytes = MIN(receiver->left, buffer_size(input));
            if (receiver->base && !scatter(stream, bytes))
                return false;
            buffer_consume(input, bytes);
            if (!(receiver->left -= bytes))
                end_payload(stream);
            continue;
        }
        struct frame header;
        if (buffer_size(input) < sizeof(header))
            break;
        memcpy(&header, buffer_front(input), sizeof(header));
        if (header.length < sizeof(header) || header.length > FRAME_LENGTH_MAX || header.length % 8)
            return false;
        if (buffer_size(input) < header.length)
            break;
        if (!receiver->frame && !(receiver->frame = malloc(FRAME_LENGTH_MAX)))
            return false;
        memcpy(receiver->frame, buffer_front(input), header.length);
        buffer_consume(input, header.length);
        if (!take_frame(stream, receiver->frame))
            return false;
    }
    return true;
}

static uint64_t input_bytes(const struct tcp_stream *stream)
{
    const struct tcp_receiver *receiver = &stream->receiver;
    if (receiver->left > INPUT_BYTES)
        return MIN(tcp_turn_bytes(stream), BULK_INPUT_BYTES);
    return receiver->large_payloads ? READ_AHEAD_BYTES : INPUT_BYTES;
}

/* These return what recv does, and set *asked. After a failure the stream may be destroyed. */
static ssize_t read_sealed(struct tcp_stream *stream, uint64_t *asked)
{
    struct tcp_receiver *receiver = &stream->receiver;
    *asked = MIN(tcp_turn_bytes(stream), BULK_INPUT_BYTES);
    uint8_t *room = buffer_reserve(&receiver->cipher.wire, *asked);
    if (!room)
        return -1;
    struct carrier *carrier = carrier_step_out(stream);
    ssize_t got = recv(stream->watch.fd, room, *asked, MSG_DONTWAIT);
    receiver->cipher.wire.tail += (size_t)MAX(got, 0);
    size_t before = buffer_size(&receiver->input);
    int status = got > 0 ? cipher_unseal(&receiver->cipher, &receiver->input) : 0;
    if (!carrier_step_in(carrier))
        return -1;
    if (status == -EBADMSG) {
        stream->node->counters.tcp_forgeries++;
        log_warning("%s: encrypted data was altered on its way, and is sent again; check the network",
                    stream->connection.lane->link->address);
    }
    /* The caller counts what came on the wire, and a PING takes off only its own length. */
    if (got > 0)
        stream->pulse.traffic += buffer_size(&receiver->input) - before - (size_t)got;
    errno = status ? -status : errno;
    return status ? -1 : got;
}

static ssize_t read_into_buffer(struct tcp_stream *stream, uint64_t *asked)
{
    struct tcp_receiver *receiver = &stream->receiver;
    *asked = input_bytes(stream);
    uint8_t *room = buffer_reserve(&receiver->input, *asked);
    if (!room)
        return -1;
    struct carrier *carrier = carrier_step_out(stream);
    ssize_t got = recv(stream->watch.fd, room, *asked, MSG_DONTWAIT);
    if (!carrier_step_in(carrier))
        return -1;
    if (got > 0)
        receiver->input.tail += (size_t)got;
    return got;
}

static ssize_t read_into_place(struct tcp_stream *stream, uint64_t *asked)
{
    struct tcp_receiver *receiver = &stream->receiver;
    struct iovec iovecs[IOV_MAX];
    struct cursor cursor = receiver->cursor;
    uint64_t payload = MIN(receiver->left, tcp_turn_bytes(stream));
    int count = tcp_fill_iovecs(iovecs, IOV_MAX - 1, receiver->base, &cursor, &payload);
    uint8_t *ahead = payload == receiver->left ? buffer_reserve(&receiver->input, READ_AHEAD_BYTES) : NULL;
    if (ahead)
        iovecs[count++] = (struct iovec){ahead, READ_AHEAD_BYTES};
    *asked = payload + (ahead ? READ_AHEAD_BYTES : 0);

    struct carrier *carrier = carrier_step_out(stream);
    ssize_t got = recvmsg(stream->watch.fd, &(struct msghdr){.msg_iov = iovecs, .msg_iovlen = (size_t)count},
                          MSG_DONTWAIT);
    if (!carrier_step_in(carrier))
        return -1;
    if (got <= 0)
        return got;
    uint64_t placed = MIN((uint64_t)got, payload);
    receiver->input.tail += (uint64_t)got - placed;
    if (placed == payload)
        receiver->cursor = cursor;
    else
        cursor_skip(&receiver->cursor, placed);
    if (!(receiver->left -= placed))
        end_payload(stream);
    return got;
}

static ssize_t read_next(struct tcp_stream *stream, uint64_t *asked)
{
    const struct tcp_receiver *receiver = &stream->receiver;
    if (receiver->cipher.context)
        return read_sealed(stream, asked);
    return receiver->left && !receiver->packed ? read_into_place(stream, asked)
                                               : read_into_buffer(stream, asked);
}

const char *tcp_receive(struct tcp_stream *stream)
{
    for (uint64_t total = 0; total < tcp_turn_bytes(stream);) {
        if (stream->receiver.left >= CARRIED_BYTES_MIN && !stream->carrier && carrier_take(stream))
            break;
        uint64_t asked;
        ssize_t got = read_next(stream, &asked);
        if (got == 0)
            return "the peer closed it";
        if (got < 0)
            return errno == EAGAIN || errno == EINTR ? NULL : strerror(errno);
        stream->heard_at = stream->node->now;
        stream->pulse.heard = true;
        tcp_note_traffic(stream, (uint64_t)got);
        if (!take_buffered(stream))
            return broken_protocol;
        if ((uint64_t)got < asked)
            break;
        total += (uint64_t)got;
    }
    return NULL;
}

void tcp_receiver_rest(struct tcp_stream *stream)
{
    struct tcp_receiver *receiver = &stream->receiver;
    if (receiver->left || buffer_size(&receiver->input) || buffer_size(&receiver->cipher.wire))
        return;
    buffer_free(&receiver->input);
    buffer_free(&receiver->cipher.wire);
    free(receiver->frame);
    receiver->frame = NULL;
}

void tcp_receiver_free(struct tcp_stream *stream)
{
    pass_leave(&stream->receiver.pass);
    buffer_free(&stream->receiver.input);
    cipher_close(&stream->receiver.cipher);
    free(stream->receiver.frame);
}
