#include "daemon/tenants/tenant.h"

#include <inttypes.h>
#include <stdlib.h>

#include "daemon/control/json.h"
#include "daemon/control/listener.h"

#define SPARE_CONNECTIONS 64U    /* beyond max-clients, for gpurdmactl and for telling a client why not */
#define BURST (10 * MILLISECOND) /* how much unused time a cap lets a tenant make up for */

static const struct {
    const char *setting, *key, *things;
} quotas[QUOTA_COUNT] = {
    [QUOTA_CLIENTS] = {"max-clients", "clients", "clients"},
    [QUOTA_REGIONS] = {"max-regions", "regions", "regions"},
    [QUOTA_PINNED_BYTES] = {"max-pinned-bytes", "pinned_bytes", "pinned bytes"},
    [QUOTA_DESCRIPTORS] = {"max-descriptors", "descriptors", "of the daemon's descriptors"},
};

struct tenant *tenant_get(struct node *node, const struct listening *socket, uid_t uid)
{
    list_for_each (struct tenant, tenant, &node->tenants, in_node) {
        if (tenant->socket != socket || tenant->uid != uid)
            continue;
        uint64_t limit = tenant->terms.limits[QUOTA_CLIENTS];
        if (limit && tenant->refs >= limit + SPARE_CONNECTIONS)
            return NULL;
        tenant->refs++;
        return tenant;
    }
    struct tenant *tenant = malloc(sizeof(*tenant));
    if (!tenant)
        return NULL;
    *tenant = (struct tenant){.node = node, .refs = 1, .socket = socket, .uid = uid};
    turns_init(&tenant->capped, node);
    tenant_read_terms(tenant);
    list_append(&node->tenants, &tenant->in_node);
    return tenant;
}

void tenant_put(struct tenant *tenant)
{
    if (!tenant || --tenant->refs)
        return;
    list_remove(&tenant->in_node);
    turns_end(&tenant->capped);
    free(tenant);
}

int tenant_afford(const struct tenant *tenant, enum quota quota, uint64_t amount, struct failure *failure)
{
    uint64_t limit = tenant ? tenant->terms.limits[quota] : 0;
    if (!limit || !amount || range_fits(tenant->used[quota], amount, limit))
        return 0;
    return failure_set(failure, CAUSE_QUOTA,
                       "this user may have %" PRIu64 " %s, has %" PRIu64 " and asks for %" PRIu64
                       " more; release some, or have %s raised in [tenant %s]",
                       limit, quotas[quota].things, tenant->used[quota], amount, quotas[quota].setting,
                       tenant->name);
}

void tenant_count_traffic(struct tenant *tenant, uint64_t bytes)
{
    if (!tenant || !tenant->terms.bandwidth)
        return;
    uint64_t time = (uint64_t)((double)bytes * SECOND / (double)tenant->terms.bandwidth);
    tenant->paid_until = MAX(tenant->paid_until, tenant->node->now - BURST) + time;
}

bool tenant_may_see_user(const struct tenant *viewer, const struct listening *socket, uid_t uid)
{
    return viewer->socket->admin || (viewer->socket == socket && viewer->uid == uid);
}

bool tenant_may_see(const struct tenant *viewer, const struct tenant *owner)
{
    return viewer->socket->admin || viewer == owner;
}

static json_t *limit_or_null(uint64_t limit)
{
    return limit ? json_integer((json_int_t)limit) : json_null();
}

static json_t *describe(const struct tenant *tenant)
{
    json_t *used = json_object(), *limits = json_object();
    for (size_t i = 0; i < QUOTA_COUNT; i++) {
        json_object_set_new(used, quotas[i].key, json_integer((json_int_t)tenant->used[i]));
        json_object_set_new(limits, quotas[i].key, limit_or_null(tenant->terms.limits[i]));
    }
    return json_pack("{so so sI sI so so so}", "tenant", json_text_or_null(tenant->name), "socket",
                     json_text_or_null(tenant->socket->path), "uid", (json_int_t)tenant->uid, "weight",
                     (json_int_t)tenant->terms.weight, "max_bytes_per_s",
                     limit_or_null(tenant->terms.bandwidth), "used", used, "limits", limits);
}

json_t *tenants_report(const struct tenant *viewer)
{
    json_t *rows = json_array();
    list_for_each (struct tenant, tenant, &viewer->node->tenants, in_node)
        if (tenant_may_see(viewer, tenant) && (!tenant->socket->admin || tenant->used[QUOTA_CLIENTS]))
            json_array_append_new(rows, describe(tenant));
    return json_pack("{so}", "tenants", rows);
}
