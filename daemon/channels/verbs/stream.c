/* Frames as a stream of bytes through a ring of slots in the receiving daemon's memory.
 *
 * A message is one RDMA write with immediate data, to as many slots as it needs. Its completion tells the
 * receiver, who never polls memory, since a NIC may place a write's bytes in any order. iWARP has no such
 * write, so there a message is a SEND of one slot.
 *
 * A slot costs a credit, and a message returns all the credits that its sender owes. The last credit is kept
 * for a message that only returns credits, which goes out once half of the slots are owed. So neither side
 * can starve the other, and such messages die down. There is a posted receive for every credit. */
#include "daemon/channels/verbs/connection.h"

#include <string.h>

#define MESSAGE_HEADER sizeof(uint32_t) /* the credits; the stream's next bytes follow, if any */
#define MESSAGE_SLOTS_MAX 16U

static bool uses_writes(const struct verbs_connection *connection)
{
    return connection->rail->transport != TRANSPORT_IWARP;
}

static uint32_t out_slots(const struct verbs_connection *connection)
{
    return MIN(connection->theirs.receives, RECEIVES_MAX);
}

static uint32_t slots_of(size_t bytes)
{
    return (uint32_t)((bytes + SLOT_BYTES - 1) / SLOT_BYTES);
}

/* How many of the stream's bytes the next message can take. */
static size_t next_size(const struct verbs_connection *connection)
{
    const struct stream *stream = &connection->stream;
    size_t wanted = MIN(MESSAGE_HEADER + buffer_size(&stream->out), connection->max_request);
    uint32_t most =
        MIN(uses_writes(connection) ? MESSAGE_SLOTS_MAX : 1, out_slots(connection) - stream->out_slot);
    uint32_t slots = 0;
    while (slots < MIN(most, slots_of(wanted)) && slots + 1 < stream->credits &&
           stream->busy_until[stream->out_slot + slots] <= connection->send.freed)
        slots++;
    return slots ? MIN(wanted, (size_t)slots * SLOT_BYTES) - MESSAGE_HEADER : 0;
}

bool stream_has_message(const struct verbs_connection *connection)
{
    const struct stream *stream = &connection->stream;
    if (!stream->credits || stream->busy_until[stream->out_slot] > connection->send.freed)
        return false;
    return stream->must_greet || stream->owed >= connection->queues.receives / 2 || next_size(connection);
}

void stream_fill_request(struct verbs_connection *connection, struct ibv_send_wr *request)
{
    struct stream *stream = &connection->stream;
    size_t offset = (size_t)stream->out_slot * SLOT_BYTES, size = next_size(connection);
    uint8_t *message = connection->queues.pinned->sent + offset;
    uint32_t length = (uint32_t)(MESSAGE_HEADER + size), slots = slots_of(length);
    memcpy(message, &stream->owed, MESSAGE_HEADER);
    if (size) {
        memcpy(message + MESSAGE_HEADER, buffer_front(&stream->out), size);
        buffer_consume(&stream->out, size);
    }
    for (uint32_t i = 0; i < slots; i++)
        stream->busy_until[stream->out_slot + i] = request->wr_id + 1;
    stream->out_slot = (stream->out_slot + slots) % out_slots(connection);
    stream->credits -= slots;
    stream->owed = 0;
    stream->must_greet = false;

    request->sg_list[request->num_sge++] =
        (struct ibv_sge){(uintptr_t)message, length, connection->queues.mr->lkey};
    request->send_flags = length <= connection->queues.max_inline ? IBV_SEND_INLINE : 0;
    if (!uses_writes(connection))
        return;
    request->opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
    request->wr.rdma.remote_addr = connection->theirs.scratch - offsetof(struct pinned, scratch) +
                                   offsetof(struct pinned, received) + offset;
    request->wr.rdma.rkey = connection->theirs.scratch_key;
    connection->node->counters.verbs_ring_writes++;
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

const char *stream_receive(struct verbs_connection *connection, const struct ibv_wc *completion)
{
    struct stream *stream = &connection->stream;
    uint32_t receive = (uint32_t)completion->wr_id, length = completion->byte_len, credits;
    uint32_t slot = completion->opcode == IBV_WC_RECV_RDMA_WITH_IMM ? stream->in_slot : receive;
    const uint8_t *message = connection->queues.pinned->received + (size_t)slot * SLOT_BYTES;
    memcpy(&credits, message, sizeof(credits));
    if (length < MESSAGE_HEADER || slots_of(length) > connection->queues.receives - slot ||
        credits > connection->theirs.receives - stream->credits)
        return "the peer sent a malformed message";
    stream->credits += credits;
    if (length > MESSAGE_HEADER &&
        !buffer_append(&stream->in, message + MESSAGE_HEADER, length - MESSAGE_HEADER))
        return "out of memory";
    if (queues_post_receive(&connection->queues, receive))
        return "the queue pair takes no receive";
    stream->in_slot = (slot + slots_of(length)) % connection->queues.receives;
    stream->owed += slots_of(length);
    return deliver_frames(connection) ? NULL : "the peer sent a malformed frame";
}
