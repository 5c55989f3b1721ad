/* The cost model: how long a plan takes, and what holds it up. */
#pragma once

#include "daemon/planner/costs.h"
#include "daemon/planner/plan.h"

/* Hops that use different resources overlap. A peer has each of these again. */
enum resource {
    RESOURCE_ENGINE,
    RESOURCE_NIC,
    RESOURCE_GPU,
    RESOURCE_LIBRARY,
    RESOURCE_DISK,
    RESOURCE_COUNT
};
enum hop { HOP_BEFORE, HOP_MIDDLE, HOP_AFTER, HOP_COUNT };

struct estimate {
    double ns;                         /* the whole copy */
    double hop_ns[HOP_COUNT];          /* one chunk's passage, with the round trips for its window */
    double busy_ns[2][RESOURCE_COUNT]; /* for one chunk, on this node and on the peer */
    unsigned in_flight;

    /* Chunks follow each other at the pace of the busiest resource, unless too few are in flight for that. */
    enum resource busiest;
    bool busiest_on_peer, waits_for_latency;
};

void plan_estimate(const struct costs *costs, const struct plan_query *query, const struct plan *plan,
                   struct estimate *estimate);
bool plan_is_zero_copy(const struct plan_query *query, const struct plan *plan);
