#include "daemon/channels/memcpy.h"

#include <errno.h>
#include <stdlib.h>

#include "daemon/base/fair_queue.h"

struct memcpy_channel {
    struct node *node;
    struct fair_queue queue;
    struct poller poller;
};

static uint64_t *copied(struct op *op)
{
    return &op->scratch[0];
}

static void copy(struct node *node, struct op *op, uint64_t from, uint64_t bytes)
{
    struct cursor dst, src;
    cursor_start(&dst, extent_after(op->dst.extent, from), bytes);
    cursor_start(&src, extent_after(op->src.extent, from), bytes);
    cursor_copy(op->dst.region->base, &dst, op->src.region->base, &src, bytes, op->streaming);
    node->counters.memcpy_bytes += bytes;
    if (from + bytes == op->size)
        op_finish(node, op, CAUSE_NONE);
}

static bool copy_queued(struct poller *poller)
{
    struct memcpy_channel *channel = container_of(poller, struct memcpy_channel, poller);
    struct node *node = channel->node;
    for (uint64_t total = 0;;) {
        struct op *op = fair_queue_pop(&channel->queue, struct op, link);
        if (!op) {
            poller_deactivate(poller);
            return total;
        }
        uint64_t share = engine_turn_bytes(node, op->priority);
        uint64_t from = *copied(op), bytes = MIN(op->size - from, share);
        if ((*copied(op) += bytes) < op->size)
            fair_queue_put_back(&channel->queue, op->priority, &op->link);
        copy(node, op, from, bytes);
        if ((total += bytes) >= share / 2)
            return true;
    }
}

/* It deactivates itself when it has no work. */
static bool never_arm(struct poller *poller)
{
    (void)poller;
    return false;
}

static void start(struct node *node, struct op *op)
{
    if (op->kind == OP_ATOMIC) {
        uint64_t *word = (uint64_t *)(op->dst.region->base + op->dst.extent.position);
        op->word.previous = atomic_apply(word, op->word.kind, op->word.operand, op->word.expected);
        node->counters.atomics++;
        op_finish(node, op, CAUSE_NONE);
    } else if (op->size <= 16 * KIB) {
        copy(node, op, 0, op->size); /* sooner done than queued */
    } else {
        *copied(op) = 0;
        fair_queue_push(&node->memcpy->queue, op->priority, &op->link);
        poller_activate(node, &node->memcpy->poller);
    }
}

const struct channel memcpy_channel = {CHANNEL_MEMCPY, start};

int memcpy_open(struct node *node)
{
    struct memcpy_channel *channel = node->memcpy = calloc(1, sizeof(*channel));
    if (!channel)
        return -ENOMEM;
    channel->node = node;
    fair_queue_init(&channel->queue);
    poller_init(&channel->poller, copy_queued, never_arm);
    return 0;
}

void memcpy_close(struct node *node)
{
    poller_deactivate(&node->memcpy->poller);
    free(node->memcpy);
}
