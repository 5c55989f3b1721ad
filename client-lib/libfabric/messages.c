#include "client-lib/libfabric/messages.h"

#define SEND_FLAGS (TX_OP_FLAGS | FI_REMOTE_CQ_DATA | FI_MORE | NO_ENTRY | FI_SEND | FI_MSG | FI_TAGGED)
#define RECEIVE_FLAGS                                                                                        \
    (FI_COMPLETION | FI_MORE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_REMOTE_CQ_DATA | FI_RECV |   \
     FI_MSG | FI_TAGGED)
#define PROBE_FLAGS (FI_PEEK | FI_CLAIM | FI_DISCARD)

static uint64_t kind_flag(enum topic topic)
{
    return topic == TOPIC_TAGGED ? FI_TAGGED : FI_MSG;
}

/* An untagged message is delivered once it is in the program's buffer, and so is a tagged one here. */
static unsigned send_flags(uint64_t flags)
{
    unsigned level = flags & (FI_MATCH_COMPLETE | FI_DELIVERY_COMPLETE) ? GPURDMA_UNTIL_MATCHED
                     : flags & FI_TRANSMIT_COMPLETE                     ? 0
                                                                        : GPURDMA_BUFFERED;
    return level | (flags & FI_REMOTE_CQ_DATA ? GPURDMA_WITH_DATA : 0);
}

_Static_assert(INJECT_BYTES <= GPURDMA_BUFFERED_MAX, "an injected buffer is free on return");

/* The library lets go of a buffered send's host memory at once. All else that is injected needs a copy. */
static int hold_buffers(struct op *op, const struct fi_msg_tagged *message, uint64_t flags,
                        struct gpurdma_range *ranges, size_t *count)
{
    iov_to_ranges(ranges, message->msg_iov, *count = message->iov_count);
    if (!(flags & FI_INJECT))
        return 0;
    size_t bytes = iov_bytes(message->msg_iov, message->iov_count);
    if (bytes > INJECT_BYTES)
        return refuse(-FI_EMSGSIZE, "the message is longer than inject_size; send it without FI_INJECT");
    if (!bytes || (!(op->endpoint->caps & FI_HMEM) && (send_flags(flags) & GPURDMA_BUFFERED)))
        return 0;
    if (!(op->extra = malloc(bytes)))
        return -FI_ENOMEM;
    ranges[0] = (struct gpurdma_range){op->extra, bytes};
    *count = 1;
    return endpoint_gather(op->endpoint, op->extra, message->msg_iov, message->iov_count, bytes);
}

static int start_send(struct endpoint *endpoint, enum topic topic, const struct fi_msg_tagged *message,
                      uint64_t flags)
{
    gpurdma_peer to;
    int status = endpoint_peer(endpoint, message->addr, &to);
    if (status != 0)
        return status;
    struct op *op = op_new(endpoint, SENDING, flags, message->context, op_done);
    if (!op)
        return -FI_EAGAIN;
    op->entry.flags = FI_SEND | kind_flag(topic);
    struct gpurdma_range ranges[IOV_LIMIT];
    size_t count;
    if ((status = hold_buffers(op, message, flags, ranges, &count)) != 0) {
        op_free(endpoint->domain, op);
        return status;
    }
    struct gpurdma_copy_opts opts = op_opts(op, topic, NULL);
    opts.flags = send_flags(flags);
    opts.data = flags & FI_REMOTE_CQ_DATA ? message->data : 0;
    return op_started(op,
                      gpurdma_sendv(endpoint->inner, to, message->tag, ranges, count, &opts, &op->request));
}

ssize_t message_send(struct endpoint *endpoint, enum topic topic, const struct fi_msg_tagged *message,
                     uint64_t flags)
{
    int status = endpoint_enter(endpoint, message->msg_iov, message->iov_count, flags & ~SEND_FLAGS);
    return status < 0 ? status : endpoint_leave(endpoint, start_send(endpoint, topic, message, flags));
}

static void describe_envelope(struct op *op, gpurdma_peer peer, uint64_t tag, unsigned flags, uint64_t data)
{
    op->entry.tag = tag;
    op->entry.data = data;
    op->entry.flags |= flags & GPURDMA_HAS_DATA ? FI_REMOTE_CQ_DATA : 0;
    op->source = endpoint_source(op->endpoint, peer);
}

void receive_describe(struct op *op, const struct gpurdma_completion *completion)
{
    describe_envelope(op, completion->peer, completion->tag, completion->flags, completion->data);
    op->entry.len = completion->bytes;
    if (completion->status == -EMSGSIZE)
        op->overflow = completion->message_bytes - completion->bytes;
}

static void received(struct op *op, const struct gpurdma_completion *completion)
{
    receive_describe(op, completion);
    op_done(op, completion);
}

static void discarded(struct op *op, const struct gpurdma_completion *completion)
{
    describe_envelope(op, completion->peer, completion->tag, completion->flags, completion->data);
    op->entry.len = completion->message_bytes;
    op_end(op, completion->status == -EMSGSIZE ? 0 : completion->status, completion->cause);
}

void receive_cancel(struct op *op)
{
    if (op->extra)
        turn_cancel(op);
    else
        gpurdma_cancel(op->endpoint->domain->client, op->request);
}

static int take_claimed(struct op *op, uint64_t claim, const struct fi_msg_tagged *message, bool discard)
{
    struct gpurdma_range ranges[IOV_LIMIT];
    iov_to_ranges(ranges, message->msg_iov, message->iov_count);
    if (!message->iov_count)
        ranges[0] = (struct gpurdma_range){NULL, 0}; /* with no buffer at all, it would be dropped */
    if (discard)
        op->done = discarded;
    const struct gpurdma_copy_opts opts = op_opts(op, TOPIC_TAGGED, NULL);
    return op_started(op,
                      gpurdma_recv_claimed(op->endpoint->inner, claim, ranges,
                                           discard ? 0 : MAX(message->iov_count, 1), &opts, &op->request));
}

/* A claim waits in the program's fi_context for the receive that takes it. */
static int peek(struct op *op, gpurdma_peer from, const struct fi_msg_tagged *message, uint64_t flags)
{
    struct gpurdma_envelope envelope = {.size = sizeof(envelope)};
    int status = gpurdma_probe(op->endpoint->inner, from, message->tag, ~message->ignore, TOPIC_TAGGED,
                               flags & (FI_CLAIM | FI_DISCARD) ? GPURDMA_PROBE_CLAIM : 0, 0, &envelope);
    if (status == -ENOMSG) {
        op->entry.tag = message->tag;
        op_end(op, status, "no such message has come");
        return 0;
    }
    if (status < 0)
        return op_started(op, status);
    if (flags & FI_DISCARD)
        return take_claimed(op, envelope.claim, message, true);
    if (flags & FI_CLAIM)
        memcpy(message->context, &envelope.claim, sizeof(envelope.claim));
    describe_envelope(op, envelope.peer, envelope.tag, envelope.flags, envelope.data);
    op->entry.len = envelope.bytes;
    op->entry.buf = NULL;
    op_end(op, 0, "");
    return 0;
}

static int check_receive(const struct fi_msg_tagged *message, uint64_t flags)
{
    if ((flags & FI_CLAIM) && !message->context)
        return refuse(-FI_EINVAL, "FI_CLAIM needs a struct fi_context as its context");
    if ((flags & PROBE_FLAGS) == FI_DISCARD)
        return refuse(-FI_EBADFLAGS, "FI_DISCARD goes with FI_PEEK or FI_CLAIM");
    if ((flags & FI_MULTI_RECV) && message->iov_count != 1)
        return refuse(-FI_EINVAL, "FI_MULTI_RECV takes one buffer");
    return 0;
}

static int start_receive(struct endpoint *endpoint, enum topic topic, const struct fi_msg_tagged *message,
                         uint64_t flags)
{
    gpurdma_peer from = GPURDMA_ANY_PEER;
    bool claimed = (flags & (FI_PEEK | FI_CLAIM)) == FI_CLAIM;
    int status = check_receive(message, flags);
    if (status == 0 && (endpoint->caps & FI_DIRECTED_RECV) && message->addr != FI_ADDR_UNSPEC && !claimed)
        status = endpoint_peer(endpoint, message->addr, &from);
    if (status != 0)
        return status;
    struct op *op = op_new(endpoint, RECEIVING, flags, message->context, received);
    if (!op)
        return -FI_EAGAIN;
    op->entry.flags = FI_RECV | kind_flag(topic);
    if (flags & FI_PEEK)
        return peek(op, from, message, flags);
    if (claimed) {
        uint64_t claim;
        memcpy(&claim, message->context, sizeof(claim));
        return take_claimed(op, claim, message, flags & FI_DISCARD);
    }
    if (topic == TOPIC_UNTAGGED && ((flags & FI_MULTI_RECV) || !list_empty(&endpoint->turns)))
        return turn_add(op, from, message, flags & FI_MULTI_RECV);
    struct gpurdma_range ranges[IOV_LIMIT];
    iov_to_ranges(ranges, message->msg_iov, message->iov_count);
    const struct gpurdma_copy_opts opts = op_opts(op, topic, NULL);
    return op_started(op, gpurdma_recvv(endpoint->inner, from, message->tag, ~message->ignore, ranges,
                                        message->iov_count, &opts, &op->request));
}

ssize_t message_receive(struct endpoint *endpoint, enum topic topic, const struct fi_msg_tagged *message,
                        uint64_t flags)
{
    uint64_t known = RECEIVE_FLAGS | (topic == TOPIC_TAGGED ? PROBE_FLAGS : FI_MULTI_RECV);
    int status = endpoint_enter(endpoint, message->msg_iov, message->iov_count, flags & ~known);
    return status < 0 ? status : endpoint_leave(endpoint, start_receive(endpoint, topic, message, flags));
}
