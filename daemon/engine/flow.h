/* A flow is one client's work with one other party. It bounds the chunks under way, for each priority, so
 * that clients share a lane evenly and a party that is stuck takes up only its own share of anything. */
#pragma once

#include "daemon/engine/transfer.h"

#define FLOW_BUDGET 256U

struct flow {
    struct flow_key {
        struct link *link;
        uint64_t owner;
    } key;
    UT_hash_handle hh;
    struct client *client;
    struct load *load;   /* its link's or its node's, while it has references */
    struct share *share; /* likewise; NULL for a proxy */
    unsigned refs;

    struct list queues[PRIORITY_COUNT];
    unsigned spent[PRIORITY_COUNT];
    struct task issuing, resuming;
    uint64_t turn, effort[PRIORITY_COUNT]; /* what it has had of the engine in that turn, in bytes touched or
                                              their like */

    uint64_t progress_at, stall_limit;
    uint64_t moved_at; /* its load's chunks_moved after its latest chunk */
    struct timer stall_timer;
};

/* other is a grant of the other party, or NULL. Returns NULL when out of memory. */
struct flow *flow_get(struct client *client, const struct grant *other);
void flow_put(struct flow *flow);
void flows_free(struct client *client);

void flow_enqueue(struct flow *flow, struct transfer *transfer);
void flow_charge(struct flow *flow, unsigned priority, unsigned cost, uint32_t bytes, bool uses_staging);
void flow_refund(struct flow *flow, unsigned priority, unsigned cost, bool succeeded);
