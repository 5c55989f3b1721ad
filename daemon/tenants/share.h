/* A share is one tenant's part in the traffic with one node. Tenants that want more than there is divide it
 * by their weights: one that is ahead of its due may have only one chunk under way, so that it neither crowds
 * out the others nor stops when they are slow for reasons of their own. */
#pragma once

#include "daemon/tenants/tenant.h"

struct share {
    struct tenant *tenant;
    struct load *load;
    struct share *next; /* in the load */
    unsigned refs;
    bool networked;

    uint64_t served;    /* bytes, scaled by the weight */
    uint64_t hungry_at; /* when it last had more to do than it was allowed */
    unsigned chunks[PRIORITY_COUNT];
    uint64_t started_at; /* of its latest chunk */

    struct turns ahead; /* its flows that wait for a chunk to end */
};

/* Returns NULL when out of memory. */
struct share *share_get(struct tenant *tenant, struct load *load, bool networked);
void share_put(struct share *share);

/* Whether a chunk may begin. If not, the task, which must not be queued, is run when it is worth asking
 * again. */
bool share_allows(struct share *share, unsigned priority, struct task *task);
void share_charge(struct share *share, unsigned priority, uint64_t bytes);
void share_refund(struct share *share, unsigned priority);

static inline void share_note_hunger(struct share *share)
{
    share->hungry_at = share->tenant->node->now;
}
