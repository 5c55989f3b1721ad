/* Slots in which neighbouring hops meet: the daemon's pool, or a client's bounce memory.
 *
 * Half of the slots serve sources and half destinations. A chunk takes what it needs in one order on all
 * nodes: a source's bounce slot, then the destination's slot, then a source's pool slot. So no wait can be
 * circular, and no pool slot is held while waiting for a client that may be stopped. */
#pragma once

#include <assert.h>

#include "daemon/base/fair_queue.h"
#include "daemon/engine/op.h"

#define POOL_SLOT_BYTES MIB

enum staging_side { STAGING_SOURCE, STAGING_DESTINATION };

struct staging {
    struct node *node;
    struct region *region; /* NULL until it is set up */
    bool being_made;
    uint32_t slot_bytes, slots_in_use;
    struct staging_half {
        uint32_t *free_slots; /* a stack, so that the warmest is used next */
        uint32_t free_count;
        struct fair_queue waiting;
    } halves[2];
};

/* Zero it to begin. */
struct claim {
    struct staging *staging; /* NULL unless it waits or holds */
    struct op *waiting;
    struct list link;
    uint32_t slot;
    enum staging_side side;
};

void staging_init(struct staging *staging, struct node *node);
/* Divides a shared region into slots, and takes the reference. */
int staging_open(struct staging *staging, struct region *region, uint32_t slot_bytes);
/* Ends the waits with the cause, and closes the region. */
void staging_close(struct staging *staging, enum cause cause);
void staging_free(struct staging *staging);

/* The owner's bounce memory for a region with the staged way, and the pool for any other. */
struct staging *staging_for(const struct region *region);
/* The most that one chunk can carry for a region with these ways. */
uint32_t staging_slot_bytes(unsigned ways);

/* Finishes the op once the claim holds a slot, or with the cause if the staging closes. */
void claim_take(struct claim *claim, struct staging *staging, enum staging_side side, struct op *op);
/* Gives the slot back, or ends the wait and finishes its op with CAUSE_RETRY. */
void claim_release(struct claim *claim);

static inline bool claim_holds(const struct claim *claim)
{
    return claim->staging && !claim->waiting;
}

static inline struct place claim_place(const struct claim *claim)
{
    assert(claim->staging);
    return (struct place){claim->staging->region, {NULL, (uint64_t)claim->slot * claim->staging->slot_bytes}};
}

/* Opens the pool in the background. If that fails, the claims that wait end with the cause. */
void pool_make(struct node *node);
