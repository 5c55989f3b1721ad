/* A plan is the path of a copy: the steps that each of its chunks takes. */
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
    STEP_CHECK_LEASE,
    STEP_WORD,
};

struct plan {
    const struct channel *before, *middle, *after; /* before and after may be NULL */
    uint8_t steps[8];
    uint32_t chunk_bytes;
    uint32_t path; /* as in a ring_result */
};

struct plan_query {
    const struct region *src, *dst;
    uint64_t size;
    unsigned networks; /* the channels to the remote side's node, if there is one */
    unsigned require, avoid;
};

enum cause plan_copy(const struct plan_query *query, struct plan *plan);
/* The channel that carries a region's bytes to and from staging, or NULL. */
const struct channel *plan_staging_channel(const struct region *region);
uint32_t path_append(uint32_t path, const struct channel *channel);
