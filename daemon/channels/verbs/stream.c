/* Frames as a stream of bytes over SENDs.
 *
 * A message costs a credit, which stands for a receive that the peer has posted, and returns all the credits
 * that its sender owes. The last credit is kept for a message that only returns credits, which goes out once
 * half of the receives are owed. So neither side can starve the other, and such messages die down. */
#include "daemon/channels/verbs/connection.h"

#include <string.h>

#define MESSAGE_HEADER offsetof(struct message, bytes)

bool stream_next_message(struct verbs_connection *connection, uint64_t position, struct ibv_sge *piece)
{
    struct stream *stream = &connection->stream;
    size_t buffer = stream->sent % SEND_BUFFERS;
    struct message *message = &connection->queues.pinned->sent[buffer];
    size_t room = MIN(MESSAGE_BYTES, connection->max_request) - MESSAGE_HEADER;
    size_t size = stream->credits > 1 ? MIN(buffer_size(&stream->out), room) : 0;
    bool due = size || stream->must_greet || stream->owed >= connection->queues.receives / 2;
    if (!due || !stream->credits || stream->busy_until[buffer] > connection->send.freed)
        return false;

    message->credits = stream->owed;
    if (size) {
        memcpy(message->bytes, buffer_front(&stream->out), size);
        buffer_consume(&stream->out, size);
    }
    stream->owed = 0;
    stream->credits--;
    stream->sent++;
    stream->must_greet = false;
    stream->busy_until[buffer] = position + 1;
    *piece = (struct ibv_sge){(uintptr_t)message, MESSAGE_HEADER + size, connection->queues.mr->lkey};
    return true;
}

static bool is_well_formed(const struct frame *frame)
{
    return frame->length >= sizeof(*frame) && frame->length <= FRAME_LENGTH_MAX && frame->length % 8 == 0 &&
           frame->type != FRAME_WRITE && frame->type != FRAME_READ && frame->type != FRAME_DATA;
}

/* Whole frames leave the buffer, so its front stays aligned. */
static bool deliver_frames(struct verbs_connection *connection)
{
    struct buffer *in = &connection->stream.in;
    while (!connection->destroyed && buffer_size(in) >= sizeof(struct frame)) {
        const struct frame *frame = (const struct frame *)buffer_front(in);
        if (!is_well_formed(frame))
            return false;
        if (buffer_size(in) < frame->length)
            break;
        if (!lane_receive(connection->base.lane, frame))
            return false;
        buffer_consume(in, frame->length);
    }
    return true;
}

const char *stream_receive(struct verbs_connection *connection, uint32_t buffer, uint32_t length)
{
    struct stream *stream = &connection->stream;
    const struct message *message = &connection->queues.pinned->received[buffer];
    uint32_t credits = message->credits;
    if (length < MESSAGE_HEADER || credits > connection->theirs.receives - stream->credits)
        return "the peer sent a malformed message";
    stream->credits += credits;
    if (length > MESSAGE_HEADER && !buffer_append(&stream->in, message->bytes, length - MESSAGE_HEADER))
        return "out of memory";
    if (queues_post_receive(&connection->queues, buffer))
        return "the queue pair takes no receive";
    stream->owed++;
    return deliver_frames(connection) ? NULL : "the peer sent a malformed frame";
}
