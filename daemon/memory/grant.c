#include "daemon/memory/grant.h"

#include <errno.h>
#include <openssl/sha.h>

#include "daemon/control/client.h"
#include "daemon/engine/transfer.h"
#include "daemon/remote/attached.h"
#include "daemon/remote/holder.h"

#define CLOSED_KEPT 16384U
/* After a start, how long an unknown grant is waited for; the longer one while a client is restating. */
#define GRACE (2 * SECOND)
#define GRACE_WHILE_RESTATING (30 * SECOND)

static void end_grace(struct timer *timer)
{
    struct node *node = container_of(timer, struct registry, grace)->node;
    engine_changed(node);
    if (node->now < node->started + GRACE_WHILE_RESTATING)
        timer_set(node, timer, node->started + GRACE_WHILE_RESTATING);
}

int registry_open(struct node *node)
{
    struct registry *registry = calloc(1, sizeof(*registry));
    if (!registry)
        return -ENOMEM;
    registry->node = node;
    registry->grace.fire = end_grace;
    list_init(&registry->closed);
    node->registry = registry;
    return 0;
}

void registry_begin_grace(struct node *node)
{
    timer_set(node, &node->registry->grace, node->started + GRACE);
}

static void forget_closed(struct registry *registry, struct grant *grant)
{
    HASH_DEL(registry->grants, grant); // NOLINT(clang-analyzer-core.NullDereference): it is in the table
    list_remove(&grant->place);
    registry->closed_count--;
    grant_unref(grant);
}

void registry_close(struct node *node)
{
    struct registry *registry = node->registry;
    list_for_each (struct grant, grant, &registry->closed, place)
        forget_closed(registry, grant);
    timer_clear(node, &registry->grace);
    free(registry);
}

void grant_id_from_secret(const uint8_t *secret, struct grant_id *id)
{
    uint8_t digest[SHA256_DIGEST_LENGTH];
    SHA256(secret, GRANT_SECRET_BYTES, digest);
    memcpy(id->bytes, digest, sizeof(id->bytes));
}

static void finish_closing(struct waiter *waiter)
{
    struct grant *grant = container_of(waiter, struct grant, closing);
    if (!gate_is_quiet(&grant->gate)) {
        engine_wait(grant->node, waiter);
        return;
    }
    for (uint32_t i = 0; i < grant->count; i++) {
        gate_leave(grant->node, &grant->members[i].region->gate);
        region_unref(grant->members[i].region);
    }
    free(grant->members);
    grant->members = NULL;
    engine_changed(grant->node);
    grant_unref(grant);
}

struct grant *grant_new(struct node *node, const struct grant_id *id)
{
    struct grant *grant = calloc(1, sizeof(*grant));
    if (!grant)
        return NULL;
    grant->id = *id;
    grant->node = node;
    grant->refs = 1;
    gate_init(&grant->gate);
    list_init(&grant->place);
    waiter_init(&grant->closing, finish_closing);
    return grant;
}

void grant_unref(struct grant *grant)
{
    if (!grant || --grant->refs)
        return;
    if (grant->link)
        attached_forget(grant);
    free(grant);
}

struct grant *grant_find(struct node *node, const struct grant_id *id)
{
    struct grant *grant;
    HASH_FIND(hh, node->registry->grants, id, sizeof(*id), grant);
    return grant;
}

enum cause grant_open(struct client *client, const struct grant_id *id, const struct member *members,
                      uint32_t count, unsigned access)
{
    struct node *node = client->node;
    struct grant *old = grant_find(node, id);
    if (old && !old->gate.closed)
        return old->client == client ? CAUSE_NONE : CAUSE_INVALID;
    if (client->granted_members + count > CLIENT_GRANTS_MAX)
        return CAUSE_QUOTA;

    struct grant *grant = grant_new(node, id);
    if (!grant)
        return CAUSE_NO_MEMORY;
    if ((grant->members = calloc(count, sizeof(*grant->members))))
        HASH_ADD(hh, node->registry->grants, id, sizeof(grant->id), grant);
    if (!grant->members || !grant->hh.tbl) {
        free(grant->members);
        free(grant);
        return CAUSE_NO_MEMORY;
    }
    grant->access = access;
    grant->owner = client->id;
    grant->epoch = node->now;
    grant->client = client;
    grant->count = count;
    /* A grant stays inside its regions' gates until it is quiet, so a quiet region has no holders left. */
    for (uint32_t i = 0; i < count; i++) {
        struct region *region = region_ref(members[i].region);
        grant->members[i] = (struct member){.region = region, .bounds = members[i].bounds, .grant = grant};
        list_append(&region->memberships, &grant->members[i].in_region);
        region->gate.inside++;
    }
    if (old)
        forget_closed(node->registry, old);
    list_append(&client->grants, &grant->place);
    client->granted_members += count;
    node->registry->open_count++;
    engine_changed(node);
    return CAUSE_NONE;
}

bool registry_awaits_restating(const struct node *node)
{
    return node->now < node->started + (node->registry->restating_clients ? GRACE_WHILE_RESTATING : GRACE);
}

enum cause grant_lookup(struct node *node, const struct grant_id *id, struct grant **grant)
{
    struct grant *found = grant_find(node, id);
    if (!found)
        return registry_awaits_restating(node) ? CAUSE_RETRY : CAUSE_UNKNOWN_GRANT;
    if (found->gate.closed)
        return found->gate.closed;
    *grant = found;
    return CAUSE_NONE;
}

enum cause grant_member(const struct grant *grant, uint32_t member, unsigned access, struct region **region)
{
    if (member >= grant->count)
        return CAUSE_RANGE;
    if (access & ~grant->access)
        return access & ~grant->access & ACCESS_WRITE ? CAUSE_NO_WRITE : CAUSE_NO_READ;
    *region = grant->members[member].region;
    return CAUSE_NONE;
}

void grant_close(struct grant *grant, enum cause cause)
{
    if (grant->gate.closed)
        return;
    struct node *node = grant->node;
    struct registry *registry = node->registry;
    grant->gate.closed = cause;
    for (uint32_t i = 0; i < grant->count; i++)
        list_remove(&grant->members[i].in_region);
    grant->client->granted_members -= grant->count;
    grant->client = NULL;

    transfers_abort(node, &(struct transfer_match){.grant = grant}, cause);
    holders_drain(&grant->gate);
    engine_wait(node, &grant_ref(grant)->closing);
    engine_changed(node);

    registry->open_count--;
    list_remove(&grant->place);
    list_append(&registry->closed, &grant->place);
    if (++registry->closed_count > CLOSED_KEPT)
        forget_closed(registry, container_of(registry->closed.next, struct grant, place));
}
