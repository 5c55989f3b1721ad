/* A tenant is one user on one listening socket. Its clients share its quotas and its bandwidth, and see only
 * each other. The terms come from the [tenant NAME] sections of the configuration. */
#pragma once

#include <jansson.h>
#include <sys/types.h>

#include "daemon/node.h"
#include "daemon/tenants/turns.h"

struct listening;

enum quota { QUOTA_CLIENTS, QUOTA_REGIONS, QUOTA_PINNED_BYTES, QUOTA_DESCRIPTORS, QUOTA_COUNT };

#define TENANT_NAME_MAX 64
#define TENANT_WEIGHT_MAX 1000

struct terms {
    uint64_t limits[QUOTA_COUNT]; /* 0 is none */
    uint64_t weight;
    uint64_t bandwidth; /* bytes a second to and from other nodes; 0 is no cap */
};

struct tenant {
    struct node *node;
    struct list in_node;
    unsigned refs; /* one for each connection, until its client is freed */
    const struct listening *socket;
    uid_t uid;

    char name[TENANT_NAME_MAX]; /* of its section, or "" */
    struct terms terms;
    uint64_t used[QUOTA_COUNT];
    uint64_t paid_until; /* when what it has sent is covered by its cap */
    struct turns capped; /* its flows that wait for that, to whichever node */
};

/* Returns NULL when out of memory, or when the tenant has far more connections than it may have clients. */
struct tenant *tenant_get(struct node *node, const struct listening *socket, uid_t uid);
void tenant_put(struct tenant *tenant);

/* Whether it may have that much more. The next three take a NULL tenant, such as a peer's proxy has. */
int tenant_afford(const struct tenant *tenant, enum quota quota, uint64_t amount, struct failure *failure);

static inline void tenant_charge(struct tenant *tenant, enum quota quota, uint64_t amount)
{
    if (tenant)
        tenant->used[quota] += amount;
}

static inline void tenant_refund(struct tenant *tenant, enum quota quota, uint64_t amount)
{
    if (tenant)
        tenant->used[quota] -= amount;
}

/* 0 if it may use the network now, and else when it may. */
static inline uint64_t tenant_capped_until(const struct tenant *tenant)
{
    return tenant && tenant->paid_until > tenant->node->now ? tenant->paid_until : 0;
}

void tenant_count_traffic(struct tenant *tenant, uint64_t bytes);

/* Whether reports to the viewer may show what belongs to the owner. An operator sees everything. */
bool tenant_may_see(const struct tenant *viewer, const struct tenant *owner);
/* The same for an owner that may be gone. */
bool tenant_may_see_user(const struct tenant *viewer, const struct listening *socket, uid_t uid);
json_t *tenants_report(const struct tenant *viewer);

/* sections.c, on the control thread. Opens the sections' sockets. */
int tenants_open(struct node *node, struct failure *failure);
void tenants_close(struct node *node);
void tenant_read_terms(struct tenant *tenant);
