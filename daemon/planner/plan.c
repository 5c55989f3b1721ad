/* Looks plans up in a cache, and searches for those that are not there. */
#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/planner/planner.h"

#define CACHE_BITS 10
#define PACK_FLAGS (COPY_PACK_SRC | COPY_PACK_DST | COPY_NO_PACK_SRC | COPY_NO_PACK_DST)

/* All that the search looks at. No query's key is zero. */
struct plan_key {
    uint64_t copy, wishes;
};

struct planner {
    struct costs costs;
    struct cached_plan {
        struct plan_key key;
        struct plan plan; /* without a middle if there is no path */
    } cache[1U << CACHE_BITS];
};

int planner_open(struct node *node)
{
    if (!(node->planner = calloc(1, sizeof(*node->planner))))
        return -ENOMEM;
    cpu_set_t cpus;
    node->planner->costs = node->options.costs;
    node->planner->costs.one_core = sched_getaffinity(0, sizeof(cpus), &cpus) == 0 && CPU_COUNT(&cpus) == 1;
    return 0;
}

void planner_close(struct node *node)
{
    free(node->planner);
}

const struct costs *planner_costs(const struct node *node)
{
    return &node->planner->costs;
}

void planner_set_costs(struct node *node, const struct costs *costs)
{
    memcpy(node->planner->costs.measured, costs->measured, sizeof(costs->measured));
    memset(node->planner->cache, 0, sizeof(node->planner->cache));
}

/* Sizes are rounded up to a power of two, and pieces down. Both return the exponent. */
static uint64_t size_bucket(uint64_t size)
{
    return size <= 1 ? 0 : (uint64_t)MIN(64 - __builtin_clzll(size - 1), 63);
}

static uint64_t piece_bucket(uint64_t piece_bytes, uint64_t size)
{
    return !piece_bytes || piece_bytes >= size ? size_bucket(size)
                                               : 63 - (uint64_t)__builtin_clzll(piece_bytes);
}

struct plan_query plan_query_rounded(const struct plan_query *query)
{
    struct plan_query rounded = *query;
    rounded.size = 1ULL << size_bucket(query->size);
    rounded.src_piece_bytes = 1ULL << piece_bucket(query->src_piece_bytes, query->size);
    rounded.dst_piece_bytes = 1ULL << piece_bucket(query->dst_piece_bytes, query->size);
    return rounded;
}

/* 16 bits. */
static uint64_t side_key(const struct region *region, uint64_t piece_bytes, uint64_t size)
{
    return (uint8_t)region->ways | (uint64_t)region->gpu << 8 | (uint64_t)region->remote << 9 |
           piece_bucket(piece_bytes, size) << 10;
}

static struct plan_key key_of(const struct plan_query *query)
{
    uint64_t copy = side_key(query->src, query->src_piece_bytes, query->size) |
                    side_key(query->dst, query->dst_piece_bytes, query->size) << 16 |
                    size_bucket(query->size) << 32 | (uint64_t)query->own_source << 38 |
                    (uint64_t)query->dst_is_relay << 39 | (uint64_t)(uint8_t)query->networks << 40 |
                    (uint64_t)(query->flags & (PACK_FLAGS | COPY_PLAIN)) << 48 | 1ULL << 63;
    return (struct plan_key){copy, query->chunk_bytes | (uint64_t)(uint16_t)query->require << 32 |
                                       (uint64_t)(uint16_t)query->avoid << 48};
}

static size_t slot_of(struct plan_key key)
{
    const uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    uint64_t mixed = (key.copy ^ key.wishes * golden_ratio) * golden_ratio;
    return (mixed ^ mixed >> 32) * golden_ratio >> (64 - CACHE_BITS);
}

static __attribute__((noinline)) struct plan search(struct node *node, const struct plan_query *query)
{
    struct candidate candidates[CANDIDATES_MAX];
    struct plan_query rounded = plan_query_rounded(query);
    node->counters.plans_searched++;
    return plan_search(&node->planner->costs, &rounded, candidates) ? candidates[0].plan : (struct plan){0};
}

enum cause plan_copy(struct node *node, const struct plan_query *query, struct plan *plan)
{
    if (query->src->remote && query->dst->remote)
        return CAUSE_NO_PATH;
    struct plan_key key = key_of(query);
    struct cached_plan *cached = &node->planner->cache[slot_of(key)];
    if (unlikely(cached->key.copy != key.copy || cached->key.wishes != key.wishes))
        *cached = (struct cached_plan){key, search(node, query)};
    *plan = cached->plan;
    return plan->middle ? CAUSE_NONE : CAUSE_NO_PATH;
}
