#include "daemon/planner/search.h"

#include "daemon/memory/staging.h"
#include "proto/wire.h"

#define CHUNK_MIN (64 * KIB)
#define APPROACHES_MAX 4

/* The edges that can join the two sides, or the slots that stand in for them. */
static const struct middle {
    const struct channel *channel;
    unsigned reaches; /* ways; a slot has the shared one */
    unsigned serves;  /* the way that at least one end must have */
    bool network;
    /* Priorities take effect between chunks, so the planner stays below what a caller may ask for. */
    uint32_t chunk_preferred, chunk_max;
} middles[] = {
    {&verbs_channel, WAY_SHARED | WAY_DIRECT, WAY_SHARED | WAY_DIRECT, true, MIB, WIRE_CHUNK_MAX},
    {&tcp_channel, WAY_SHARED, WAY_SHARED, true, MIB, WIRE_CHUNK_MAX},
    {&gpu_channel, WAY_SHARED | WAY_IPC, WAY_IPC, false, 16 * MIB, 16 * MIB},
    {&file_channel, WAY_SHARED | WAY_FILE, WAY_FILE, false, 4 * MIB, 16 * MIB},
    {&memcpy_channel, WAY_SHARED, WAY_SHARED, false, MIB, 4 * MIB},
};

/* How the middle gets at one side: through a slot that this channel serves, or with NULL directly. */
struct approach {
    const struct channel *staging;
    bool packed;
};

struct approaches {
    struct approach list[APPROACHES_MAX];
    size_t count;
};

const struct channel *plan_staging_channel(const struct region *region)
{
    if (region->ways & WAY_IPC)
        return &gpu_channel;
    if (region->ways & WAY_STAGED)
        return &staged_channel;
    if (region->ways & WAY_FILE)
        return &file_channel;
    return region->ways & WAY_SHARED ? &memcpy_channel : NULL;
}

unsigned plan_reach(const struct channel *channel)
{
    for (size_t i = 0; i < ARRAY_SIZE(middles); i++)
        if (middles[i].channel == channel)
            return middles[i].reaches;
    return WAY_SHARED | WAY_STAGED; /* the staged channel is never the middle */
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

static bool must_pass_host(const struct plan_query *query, const struct middle *middle)
{
    return (query->flags & COPY_PLAIN) && middle->channel == &gpu_channel && query->src->gpu &&
           query->dst->gpu;
}

/* Leaves out the paths that are another path under a second name. */
static bool is_worth_staging(const struct plan_query *query, const struct middle *middle,
                             const struct channel *staging, bool source)
{
    if (staging == &gpu_channel)
        return middle->network || (source && must_pass_host(query, middle));
    if (staging == &file_channel)
        return middle->network || middle->channel == &gpu_channel || (middle->channel == staging && source);
    if (staging == &memcpy_channel && middle->channel == &tcp_channel)
        return query->require & CHANNEL_MEMCPY; /* TCP packs with the same code, and needs no slot for it */
    return staging && staging != middle->channel;
}

static void add_approaches(struct approaches *found, const struct channel *staging,
                           const struct channel *touching)
{
    found->list[found->count++] = (struct approach){staging, false};
    if (touching == &tcp_channel || touching == &gpu_channel)
        found->list[found->count++] = (struct approach){staging, true};
}

/* A wish that no approach can meet means nothing for this side. */
static void keep_packing(struct approaches *found, bool wanted)
{
    size_t kept = 0;
    for (size_t i = 0; i < found->count; i++)
        if ((found->list[i].packed || found->list[i].staging == &memcpy_channel) == wanted)
            found->list[kept++] = found->list[i];
    if (kept)
        found->count = kept;
}

static struct approaches find_approaches(const struct plan_query *query, const struct middle *middle,
                                         bool source)
{
    if (!source && query->dst_is_relay)
        return (struct approaches){{{&memcpy_channel, false}}, 1};
    const struct region *region = source ? query->src : query->dst;
    const struct channel *staging = plan_staging_channel(region);
    struct approaches found = {0};
    if (region->ways & middle->reaches)
        add_approaches(&found, NULL, middle->channel);
    if (is_worth_staging(query, middle, staging, source))
        add_approaches(&found, staging, staging);

    if (query->flags & (source ? COPY_PACK_SRC : COPY_PACK_DST))
        keep_packing(&found, true);
    else if (query->flags & (source ? COPY_NO_PACK_SRC : COPY_NO_PACK_DST))
        keep_packing(&found, false);
    return found;
}

static bool uses_pool(const struct channel *staging)
{
    return staging && staging != &staged_channel;
}

static bool can_run(const struct plan_query *query, const struct middle *middle, const struct plan *plan)
{
    unsigned src_ways = plan->before ? WAY_SHARED : query->src->ways;
    unsigned dst_ways = plan->after ? WAY_SHARED : query->dst->ways;
    if (!((src_ways | dst_ways) & middle->serves) || src_ways & dst_ways & WAY_FILE ||
        (must_pass_host(query, middle) && !plan->before))
        return false;
    return middle->network || !uses_pool(plan->before) || !uses_pool(plan->after);
}

static const struct channel *counted_after(const struct plan_query *query, const struct plan *plan)
{
    return query->dst_is_relay ? NULL : plan->after;
}

static bool is_allowed(const struct plan_query *query, const struct plan *plan)
{
    const struct channel *after = counted_after(query, plan);
    unsigned used = plan->middle->id | (plan->before ? plan->before->id : 0) | (after ? after->id : 0);
    return !(used & query->avoid) && !(query->require & ~used);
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
    if (uses_pool(plan->before))
        step = prepare_source(query, step);
    *step++ = STEP_MOVE;
    if (plan->after)
        *step = query->dst->remote ? STEP_COMMIT : STEP_EMPTY;
}

static uint32_t fit_slots(const struct plan_query *query, const struct plan *plan, uint32_t bytes)
{
    if (plan->before)
        bytes = MIN(bytes, staging_slot_bytes(query->src->ways));
    if (plan->after)
        bytes = MIN(bytes, query->dst_is_relay ? POOL_SLOT_BYTES : staging_slot_bytes(query->dst->ways));
    return bytes;
}

/* Large chunks spread the fixed costs, and small ones let the hops overlap sooner. */
static void choose_chunk(const struct costs *costs, const struct plan_query *query,
                         const struct middle *middle, struct candidate *best)
{
    uint32_t largest =
        query->chunk_bytes ? MIN(query->chunk_bytes, middle->chunk_max) : middle->chunk_preferred;
    best->plan.chunk_bytes = fit_slots(query, &best->plan, largest);
    plan_estimate(costs, query, &best->plan, &best->estimate);
    best->least_ns = best->estimate.ns;
    if (query->chunk_bytes)
        return;
    struct candidate trial = *best;
    while ((trial.plan.chunk_bytes /= 2) >= CHUNK_MIN) {
        if (trial.plan.chunk_bytes >= query->size)
            continue;
        plan_estimate(costs, query, &trial.plan, &trial.estimate);
        best->least_ns = trial.least_ns = MIN(best->least_ns, trial.estimate.ns);
        if (trial.estimate.ns < best->estimate.ns * (1 - SMALLER_CHUNK_GAIN))
            *best = trial;
    }
}

/* Of equals, the one found first stays ahead: it is the simpler. */
static size_t insert(struct candidate *candidates, size_t count, const struct candidate *candidate)
{
    size_t at = count;
    for (; at > 0 && candidates[at - 1].least_ns > candidate->least_ns; at--)
        if (at < CANDIDATES_MAX)
            candidates[at] = candidates[at - 1];
    if (at < CANDIDATES_MAX)
        candidates[at] = *candidate;
    return MIN(count + 1, CANDIDATES_MAX);
}

static size_t search_middle(const struct costs *costs, const struct plan_query *query,
                            const struct middle *middle, struct candidate *candidates, size_t count)
{
    struct approaches sources = find_approaches(query, middle, true);
    struct approaches destinations = find_approaches(query, middle, false);
    for (size_t i = 0; i < sources.count * destinations.count; i++) {
        struct approach src = sources.list[i / destinations.count];
        struct approach dst = destinations.list[i % destinations.count];
        struct candidate candidate = {
            .plan = {src.staging, middle->channel, dst.staging, src.packed, dst.packed}};
        struct plan *plan = &candidate.plan;
        if (!can_run(query, middle, plan) || !is_allowed(query, plan))
            continue;
        write_steps(query, plan);
        plan->path =
            path_append(path_append(path_append(0, plan->before), plan->middle), counted_after(query, plan));
        choose_chunk(costs, query, middle, &candidate);
        count = insert(candidates, count, &candidate);
    }
    return count;
}

size_t plan_search(const struct costs *costs, const struct plan_query *query,
                   struct candidate candidates[CANDIDATES_MAX])
{
    bool crosses = query->src->remote || query->dst->remote;
    size_t count = 0;
    for (const struct middle *middle = middles; middle < middles + ARRAY_SIZE(middles); middle++)
        if (crosses ? middle->network && middle->channel->id & query->networks : !middle->network)
            count = search_middle(costs, query, middle, candidates, count);
    return count;
}
