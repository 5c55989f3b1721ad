/* The search of the graph whose nodes are memories and whose edges are channels. */
#pragma once

#include "daemon/planner/estimate.h"

#define CANDIDATES_MAX 32
/* A smaller chunk is taken only if it saves this share of the time. */
#define SMALLER_CHUNK_GAIN 0.02

struct candidate {
    struct plan plan;
    struct estimate estimate;
    double least_ns; /* at any chunk size; paths are ranked by this */
};

/* The ways to memory that a channel reads and writes. */
unsigned plan_reach(const struct channel *channel);
/* Finds every path and way of packing that the query allows, each with its best chunk size, the fastest
 * first. Returns how many there are. */
size_t plan_search(const struct costs *costs, const struct plan_query *query,
                   struct candidate candidates[CANDIDATES_MAX]);
