#include "daemon/planner/plan.h"

#include "daemon/memory/staging.h"

#define DIRECT_CHUNK_BYTES MIB
#define GPU_CHUNK_BYTES (16 * MIB)
/* A staged copy is cut into this many chunks, so that its hops overlap, unless they would be too small. */
#define PIPELINE_CHUNKS 8
#define PIPELINE_CHUNK_MIN (128 * KIB)

/* The best first. */
static const struct middle {
    const struct channel *channel;
    unsigned reaches; /* ways */
    bool network;
} middles[] = {
    {&verbs_channel, WAY_SHARED | WAY_DIRECT, true},
    {&tcp_channel, WAY_SHARED, true},
    {&gpu_channel, WAY_SHARED | WAY_IPC, false},
    {&memcpy_channel, WAY_SHARED, false},
};

const struct channel *plan_staging_channel(const struct region *region)
{
    if (region->ways & WAY_IPC)
        return &gpu_channel;
    return region->ways & WAY_STAGED ? &staged_channel : NULL;
}

uint32_t path_append(uint32_t path, const struct channel *channel)
{
    if (!channel)
        return path;
    unsigned shift = 0;
    while (path >> shift)
        shift += 4;
    return path | (uint32_t)__builtin_ffs((int)channel->id) << shift;
}

static bool find_approach(const struct middle *middle, const struct region *region, bool staged,
                          const struct channel **channel)
{
    *channel = staged ? plan_staging_channel(region) : NULL;
    if (!staged)
        return region->ways & middle->reaches;
    /* Within a node the agent needs no pool. */
    return *channel && (middle->network || *channel != &gpu_channel);
}

static bool try_path(const struct plan_query *query, const struct middle *middle, unsigned staged_sides,
                     struct plan *plan)
{
    *plan = (struct plan){.middle = middle->channel};
    if (!find_approach(middle, query->src, staged_sides & 1, &plan->before) ||
        !find_approach(middle, query->dst, staged_sides & 2, &plan->after))
        return false;
    unsigned used =
        plan->middle->id | (plan->before ? plan->before->id : 0) | (plan->after ? plan->after->id : 0);
    return !(used & query->avoid) && !(query->require & ~used);
}

static bool is_usable(const struct plan_query *query, const struct middle *middle)
{
    if (query->src->remote || query->dst->remote)
        return middle->channel->id & query->networks;
    if (middle->channel == &gpu_channel)
        return (query->src->ways | query->dst->ways) & WAY_IPC;
    return !middle->network;
}

static uint8_t *prepare_source(const struct plan_query *query, uint8_t *step)
{
    if (query->src->remote) {
        *step++ = STEP_OPEN_SOURCE_WINDOW;
    } else {
        *step++ = STEP_TAKE_SOURCE_SLOT;
        *step++ = STEP_FILL;
    }
    return step;
}

/* Staging is taken in the order that staging.h explains. */
static void write_steps(const struct plan_query *query, struct plan *plan)
{
    uint8_t *step = plan->steps;
    if (plan->before == &staged_channel)
        step = prepare_source(query, step);
    if (plan->after)
        *step++ = query->dst->remote ? STEP_OPEN_DESTINATION_WINDOW : STEP_TAKE_DESTINATION_SLOT;
    if (plan->before == &gpu_channel)
        step = prepare_source(query, step);
    *step++ = STEP_MOVE;
    if (plan->after)
        *step = query->dst->remote ? STEP_COMMIT : STEP_EMPTY;
}

static uint32_t chunk_bytes(const struct plan_query *query, const struct plan *plan)
{
    if (!plan->before && !plan->after)
        return plan->middle == &gpu_channel ? GPU_CHUNK_BYTES : DIRECT_CHUNK_BYTES;
    uint64_t bytes = MAX(query->size / PIPELINE_CHUNKS & ~(4 * KIB - 1), PIPELINE_CHUNK_MIN);
    if (plan->before)
        bytes = MIN(bytes, staging_slot_bytes(query->src->ways));
    if (plan->after)
        bytes = MIN(bytes, staging_slot_bytes(query->dst->ways));
    return (uint32_t)bytes;
}

enum cause plan_copy(const struct plan_query *query, struct plan *plan)
{
    if (query->src->remote && query->dst->remote)
        return CAUSE_BOTH_REMOTE;
    for (const struct middle *middle = middles; middle < middles + ARRAY_SIZE(middles); middle++) {
        if (!is_usable(query, middle))
            continue;
        for (unsigned staged_sides = 0; staged_sides < 4; staged_sides++) {
            if (!try_path(query, middle, staged_sides, plan))
                continue;
            write_steps(query, plan);
            plan->chunk_bytes = chunk_bytes(query, plan);
            plan->path = path_append(path_append(path_append(0, plan->before), plan->middle), plan->after);
            return CAUSE_NONE;
        }
    }
    *plan = (struct plan){0};
    return CAUSE_NO_PATH;
}
