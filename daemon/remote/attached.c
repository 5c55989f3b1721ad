#include "daemon/remote/attached.h"

#include "daemon/engine/transfer.h"
#include "proto/text.h"

#define WHY_MAX 512

struct grant *attached_find(struct link *link, const struct grant_id *id)
{
    struct grant *grant;
    HASH_FIND(hh, link->ledger.grants, id, sizeof(*id), grant);
    return grant;
}

struct grant *attached_get(struct link *link, const struct grant_id *id)
{
    struct grant *grant = attached_find(link, id);
    if (grant)
        return grant_ref(grant);
    if (!(grant = grant_new(link->node, id)))
        return NULL;
    grant->link = link;
    HASH_ADD(hh, link->ledger.grants, id, sizeof(grant->id), grant);
    if (grant->hh.tbl)
        return grant;
    free(grant);
    return NULL;
}

static void unresolve(struct grant *grant)
{
    for (uint32_t i = 0; i < grant->count; i++)
        region_unref(grant->members[i].region);
    free(grant->members);
    grant->members = NULL;
    grant->count = 0;
    grant->asked = 0;
}

static void send_forget(struct link *link, struct grant_id id)
{
    Peer__Forget forget = PEER__FORGET__INIT;
    forget.grant = (ProtobufCBinaryData){sizeof(id.bytes), id.bytes};
    ledger_send(link, PEER__MESSAGE__BODY_FORGET, &forget.base);
}

void attached_forget(struct grant *grant)
{
    /* Work lost on a connection may yet arrive, and only a holder is fenced. */
    if ((grant->members || grant->asked) && !ledger_has_lost_work(grant->link))
        send_forget(grant->link, grant->id);
    unresolve(grant);
    HASH_DEL(grant->link->ledger.grants, grant);
}

static void send_resolve(struct grant *grant)
{
    Peer__Resolve resolve = PEER__RESOLVE__INIT;
    resolve.grant = (ProtobufCBinaryData){sizeof(grant->id.bytes), grant->id.bytes};
    resolve.serial = grant->asked;
    ledger_send(grant->link, PEER__MESSAGE__BODY_RESOLVE, &resolve.base);
}

enum cause attached_demand(struct grant *grant)
{
    if (grant->members)
        return CAUSE_NONE;
    if (!grant->asked) {
        grant->asked = ++grant->link->ledger.last_resolve;
        send_resolve(grant);
    }
    link_connect(grant->link);
    return CAUSE_RETRY;
}

void attached_ask_again(struct link *link)
{
    for (struct grant *grant = link->ledger.grants; grant; grant = grant->hh.next)
        if (grant->asked)
            send_resolve(grant);
}

static bool take_keys(struct region *region, const Peer__RailKeys *described)
{
    uint64_t segment = described->segment_bytes;
    if (described->rail >= RAILS_MAX || region->keys[described->rail] || !segment || !powerof2(segment) ||
        described->n_addresses != described->n_rkeys || described->n_rkeys <= (region->size - 1) / segment)
        return false;
    struct keys *keys = calloc(1, sizeof(*keys) + described->n_rkeys * sizeof(struct key));
    if (!keys)
        return false;
    keys->segment_bytes = segment;
    keys->count = (uint32_t)described->n_rkeys;
    for (uint32_t i = 0; i < keys->count; i++)
        keys->segments[i] = (struct key){.address = described->addresses[i], .rkey = described->rkeys[i]};
    region->keys[described->rail] = keys;
    return true;
}

static bool take_member(struct grant *grant, const Peer__Member *described)
{
    struct region *region = region_new(grant->node, described->size);
    if (!region)
        return false;
    grant->members[grant->count++] =
        (struct member){.region = region, .bounds = {described->bounds_offset, described->bounds_bytes}};
    region->remote = true;
    region->gpu = described->gpu;
    region->ways = described->ways;
    region->misalignment = described->misalignment % sizeof(uint64_t);
    if (*described->why && (region->why = strndup(described->why, WHY_MAX)))
        text_clean(region->why, strlen(region->why) + 1, region->why);
    for (size_t i = 0; i < described->n_keys; i++)
        if (!take_keys(region, described->keys[i]))
            return false;
    return true;
}

bool attached_resolved(struct link *link, const struct grant_id *id, const Peer__Resolved *resolved)
{
    struct grant *grant = attached_find(link, id);
    if (!grant || !grant->asked || grant->asked != resolved->serial)
        return true;
    if (resolved->cause) {
        attached_fail(grant, resolved->cause == CAUSE_RETRY ? CAUSE_UNKNOWN_GRANT : resolved->cause);
        return true;
    }
    if (!resolved->n_members || resolved->n_members > GRANT_REGIONS_MAX)
        return false;
    grant->asked = 0;
    grant->access = resolved->access;
    grant->owner = resolved->owner;
    grant->epoch = resolved->epoch;
    bool taken = (grant->members = calloc(resolved->n_members, sizeof(*grant->members)));
    for (size_t i = 0; taken && i < resolved->n_members; i++)
        taken = take_member(grant, resolved->members[i]);
    if (!taken)
        attached_fail(grant, CAUSE_NO_MEMORY);
    engine_changed(link->node);
    return true;
}

static void note_failure(struct grant *grant, enum cause cause)
{
    unresolve(grant);
    grant->failures++;
    grant->failure = cause;
    engine_changed(grant->node);
}

void attached_fail(struct grant *grant, enum cause cause)
{
    note_failure(grant_ref(grant), cause);
    transfers_abort(grant->node, &(struct transfer_match){.grant = grant}, cause);
    grant_unref(grant);
}

void attached_end(struct link *link, enum cause cause)
{
    for (struct grant *grant = link->ledger.grants; grant; grant = grant->hh.next) {
        if (cause == CAUSE_RETRY)
            unresolve(grant);
        else
            note_failure(grant, cause);
    }
    if (cause == CAUSE_RETRY)
        transfers_interrupt(link);
    else
        transfers_abort(link->node, &(struct transfer_match){.link = link}, cause);
}
