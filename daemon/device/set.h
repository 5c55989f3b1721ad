/* A set of device queues. set.c keeps and watches it, drain.c reads its entries, and run.c carries out those
 * that take time. */
#pragma once

#include "daemon/control/client.h"
#include "daemon/engine/transfer.h"
#include "proto/device_queue.h"

/* One of the regions that entries name. */
struct device_region {
    struct device_set *set;
    struct handle *handle; /* NULL only if lost */
    enum cause lost;
    struct errand watch;
};

/* Entries from first up to end that one transfer carries out: all the data among them, or all the
 * notifications, which are then to one word. */
struct run {
    struct list link;
    struct device_queue *queue;
    uint64_t first, end;
    bool notifies, started;
    uint16_t dst;
    uint64_t word, count; /* of a notification */
    struct errand errand;
};

struct device_queue {
    struct device_set *set;
    struct device_entry *entries;
    uint64_t *progress;
    uint64_t values; /* where in the set's memory */
    uint64_t taken;
    struct list runs; /* that have not ended, in the order of their first entries */
    unsigned run_count, data_runs;
    enum cause cause; /* of the first entry that has failed... */
    uint64_t failed;  /* ...which is this one */
    struct task advancing;
};

struct device_set {
    struct list link;
    struct client *client;
    uint32_t number, depth, region_count, queue_count, next_queue;
    uint8_t priority;
    bool started, closing;
    unsigned running; /* transfers */

    struct handle *memory;
    uint8_t *base; /* a mapping of its own, which outlasts the region's release */
    struct device_map map;

    struct poller poller;
    struct timer nap;
    uint64_t spin_ns, used_at, attention;

    struct device_region *regions;
    struct device_queue queues[];
};

static inline struct device_entry *queue_entry(const struct device_queue *queue, uint64_t number)
{
    return &queue->entries[number & (queue->set->depth - 1)];
}

/* set.c. These two count the set's transfers. */
void set_hold(struct device_set *set);
void set_let_go(struct device_set *set);
void set_attend(struct device_set *set);

/* drain.c. Takes entries for as long as the budget lasts, and returns whether there were any. */
bool queue_drain(struct device_queue *queue, int64_t *budget);

/* run.c */

/* A stretch of a run's bytes; end is the stream position after it. */
struct run_piece {
    uint64_t dst, src, end;
};

void queue_init(struct device_queue *queue, struct device_set *set, uint32_t index);
void queue_fail(struct device_queue *queue, uint64_t entry, enum cause cause);
/* Starts the notifications whose data is in place, and publishes the progress. */
void queue_advance(struct device_queue *queue);
/* With no transfer left: marks the entries that the next daemon must not repeat, and frees the runs. */
void queue_park(struct device_queue *queue);

bool queue_has_room(const struct device_queue *queue);
/* A run of the next entry, or NULL. */
struct run *run_new(struct device_queue *queue, bool notifies, uint16_t dst);
/* Both handles have just been resolved. The run may be gone on return. */
void run_copy(struct run *run, struct handle *src, const struct run_piece *pieces, uint32_t count);
