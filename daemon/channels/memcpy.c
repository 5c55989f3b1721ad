#include "daemon/channels/memcpy.h"

#include <errno.h>
#include <stdlib.h>

#define BYTES_EACH_TURN (512 * KIB)

struct memcpy_channel {
    struct node *node;
    struct list queues[PRIORITY_COUNT];
    struct poller poller;
};

static void copy(struct node *node, struct op *op)
{
    struct cursor dst, src;
    cursor_start(&dst, op->dst.extent, op->size);
    cursor_start(&src, op->src.extent, op->size);
    cursor_copy(op->dst.region->base, &dst, op->src.region->base, &src, op->size, op->streaming);
    node->counters.memcpy_bytes += op->size;
    op_finish(node, op, CAUSE_NONE);
}

static bool copy_queued(struct poller *poller)
{
    struct memcpy_channel *channel = container_of(poller, struct memcpy_channel, poller);
    uint64_t bytes = 0;
    for (int priority = PRIORITY_COUNT - 1; priority >= 0; priority--) {
        for (struct op *op;
             bytes < BYTES_EACH_TURN && (op = list_pop(&channel->queues[priority], struct op, link));) {
            bytes += op->size;
            copy(channel->node, op);
        }
    }
    if (bytes < BYTES_EACH_TURN)
        poller_deactivate(poller);
    return bytes;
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
        copy(node, op); /* sooner done than queued */
    } else {
        list_append(&node->memcpy->queues[op->priority], &op->link);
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
    for (int priority = 0; priority < PRIORITY_COUNT; priority++)
        list_init(&channel->queues[priority]);
    poller_init(&channel->poller, copy_queued, never_arm);
    return 0;
}

void memcpy_close(struct node *node)
{
    poller_deactivate(&node->memcpy->poller);
    free(node->memcpy);
}
