#include "daemon/tenants/share.h"

#include <stdlib.h>

#define BYTES_EACH_CHUNK (4 * KIB) /* what a chunk costs beside its bytes */
#define LEAD_ALLOWED (2 * MIB)     /* before a tenant counts as ahead */
#define LAG_REMEMBERED (8 * MIB)   /* so that idle time is not saved up */
/* After this long, a tenant is not hungry any more, and a chunk that has not ended holds up no other. */
#define MEMORY (50 * MILLISECOND)

struct share *share_get(struct tenant *tenant, struct load *load, bool networked)
{
    struct share *share = load->shares;
    while (share && share->tenant != tenant)
        share = share->next;
    if (!share) {
        if (!(share = malloc(sizeof(*share))))
            return NULL;
        *share = (struct share){tenant, load, load->shares, .networked = networked};
        share->served = load->served;
        turns_init(&share->ahead, tenant->node);
        load->shares = share;
    }
    share->refs++;
    return share;
}

void share_put(struct share *share)
{
    if (--share->refs)
        return;
    struct share **place = &share->load->shares;
    while (*place != share)
        place = &(*place)->next;
    *place = share->next;
    turns_end(&share->ahead);
    free(share);
}

static uint64_t scaled(const struct share *share, uint64_t bytes)
{
    return bytes * TENANT_WEIGHT_MAX / share->tenant->terms.weight;
}

/* The counts wrap around, and never lie far apart. */
static bool is_ahead(const struct share *share, uint64_t now)
{
    for (const struct share *other = share->load->shares; other; other = other->next)
        if (other != share && now - other->hungry_at < MEMORY &&
            (int64_t)(share->served - other->served) > (int64_t)scaled(share, LEAD_ALLOWED))
            return true;
    return false;
}

bool share_allows(struct share *share, unsigned priority, struct task *task)
{
    struct tenant *tenant = share->tenant;
    uint64_t now = tenant->node->now, until = share->networked ? tenant_capped_until(tenant) : 0;
    if (until) {
        turns_wait(&tenant->capped, task, until + 1); /* just after its messages, which wait until then too */
        return false;
    }
    if (share->chunks[priority] && now - share->started_at < MEMORY && is_ahead(share, now)) {
        share_note_hunger(share);
        turns_wait(&share->ahead, task, share->started_at + MEMORY);
        return false;
    }
    share->ahead.served = task;
    if (share->networked)
        tenant->capped.served = task;
    return true;
}

void share_charge(struct share *share, unsigned priority, uint64_t bytes)
{
    share->chunks[priority]++;
    share->started_at = share->tenant->node->now;
    share->served += scaled(share, bytes + BYTES_EACH_CHUNK);
    share->load->served = share->served;
    for (struct share *other = share->load->shares; other; other = other->next) {
        uint64_t most =
            other == share ? 0 : MAX(scaled(share, LAG_REMEMBERED), scaled(other, LAG_REMEMBERED));
        if ((int64_t)(share->served - other->served) > (int64_t)most)
            other->served = share->served - most;
    }
    if (share->networked)
        tenant_count_traffic(share->tenant, bytes);
}

void share_refund(struct share *share, unsigned priority)
{
    share->chunks[priority]--;
    turns_wake(&share->ahead);
}
