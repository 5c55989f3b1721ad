/* A plan is the path of a copy, and the steps that each of its chunks takes along it. */
#pragma once

#include "daemon/channels/channel.h"

enum step {
    STEP_END,
    STEP_TAKE_SOURCE_SLOT,
    STEP_FILL, /* the source to its slot */
    STEP_OPEN_SOURCE_WINDOW,
    STEP_TAKE_DESTINATION_SLOT,
    STEP_OPEN_DESTINATION_WINDOW,
    STEP_MOVE,  /* the middle hop, between the two regions or what stands in for them */
    STEP_EMPTY, /* the destination's slot to the destination */
    STEP_COMMIT,
    /* Not the planner's. */
    STEP_CHECK_LEASE,
    STEP_FORWARD,
    STEP_SYNC,
    STEP_WORD,
    STEP_AWAIT_FENCE,
};

struct plan {
    /* before takes the source to a slot, and after a slot to the destination; either may be NULL. The slot is
     * the owner's bounce memory for the staged channel, and else in the pool of the region's node. */
    const struct channel *before, *middle, *after;
    bool pack_src, pack_dst; /* see struct op; for the hop that touches that side's region */
    uint8_t steps[8];
    uint32_t chunk_bytes;
    uint32_t path; /* as in a ring_result */
};

/* At most one side is remote. Of a region, only ways, gpu and remote count. */
struct plan_query {
    const struct region *src, *dst;
    uint64_t size;
    uint64_t src_piece_bytes, dst_piece_bytes; /* extent_piece_bytes */
    bool own_source;                           /* so TCP may send it without a copy */
    bool dst_is_relay; /* the destination is a slot of the peer's pool, which memcpy stands for as `after` */
    const struct link *link; /* to the remote side, for an explanation only; or NULL */
    unsigned networks;       /* the channels to the remote side's node */
    unsigned require, avoid;
    unsigned flags;       /* COPY_* */
    uint32_t chunk_bytes; /* the caller's wish, or 0 */
};

static inline bool plan_uses_bounce(const struct plan *plan)
{
    return plan->before == &staged_channel || plan->after == &staged_channel;
}

int planner_open(struct node *node);
void planner_close(struct node *node);

enum cause plan_copy(struct node *node, const struct plan_query *query, struct plan *plan);
/* The one channel that carries a region's bytes to and from staging on its own node, or NULL: gpu for the ipc
 * way, staged, file, or memcpy for the shared way. */
const struct channel *plan_staging_channel(const struct region *region);
uint32_t path_append(uint32_t path, const struct channel *channel);
