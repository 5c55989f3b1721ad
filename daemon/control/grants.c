/* The calls that give access to regions and take it away. */
#include <stdio.h>

#include "daemon/control/call.h"
#include "daemon/engine/transfer.h"

struct releasing {
    struct pending pending;
    struct handle *handle;
    uint32_t submitted; /* requests up to here may use the handle */
};

struct revoking {
    struct pending pending;
    struct grant *grant;
};

static bool answer_release(struct pending *pending)
{
    struct releasing *releasing = container_of(pending, struct releasing, pending);
    struct client *client = pending->client;
    const struct handle *handle = releasing->handle;
    if (!intake_has_taken(client, releasing->submitted) || handle->requests ||
        (handle->own && !handle->own->released))
        return false;
    intake_publish(client);
    handle_remove(&client->handles, handle->number);
    reply_cause(client, pending->serial, CAUSE_NONE);
    return true;
}

static void free_release(struct pending *pending)
{
    struct releasing *releasing = container_of(pending, struct releasing, pending);
    pending->client->releases--;
    handle_unref(releasing->handle);
    free(releasing);
}

void call_release(const struct call *call)
{
    struct client *client = call->client;
    struct handle *handle = handle_find(&client->handles, call->body->release->handle);
    bool known = handle && handle->failure != CAUSE_RELEASED;
    struct releasing *releasing = known ? malloc(sizeof(*releasing)) : NULL;
    if (!releasing) {
        reply_cause(client, call->serial, known ? CAUSE_NO_MEMORY : CAUSE_INVALID);
        return;
    }
    releasing->handle = handle_ref(handle);
    releasing->submitted = intake_submitted(client);
    handle->failure = CAUSE_RELEASED;
    if (handle->requests)
        transfers_abort(client->node, &(struct transfer_match){.client = client, .handle = handle},
                        CAUSE_RELEASED);
    if (handle->own)
        region_close(handle->own, CAUSE_REVOKED);
    client->releases++;
    if (!intake_has_taken(client, releasing->submitted))
        intake_activate(client);
    pending_start(&releasing->pending, call, answer_release, free_release);
}

static enum cause find_members(struct client *client, const Ctl__Share *share, struct member *members)
{
    for (size_t i = 0; i < share->n_handles; i++) {
        struct handle *handle = handle_find(&client->handles, share->handles[i]);
        if (!handle || !handle->own)
            return CAUSE_INVALID;
        enum cause cause = handle_resolve(client->node, handle, share->access, &members[i].region);
        if (cause)
            return cause;
        if (!share->n_bounds)
            continue;
        struct bounds bounds = members[i].bounds =
            (struct bounds){share->bounds[2 * i], share->bounds[2 * i + 1]};
        if (!bounds.bytes || !range_fits(bounds.offset, bounds.bytes, members[i].region->size))
            return CAUSE_RANGE;
    }
    return CAUSE_NONE;
}

static enum cause open_grant(struct client *client, const Ctl__Share *share, struct token *token)
{
    if (!share->n_handles || share->secret.len != GRANT_SECRET_BYTES || !share->access ||
        share->access & ~(unsigned)(ACCESS_READ | ACCESS_WRITE) ||
        (share->n_bounds && share->n_bounds != 2 * share->n_handles))
        return CAUSE_INVALID;
    if (share->n_handles > GRANT_REGIONS_MAX)
        return CAUSE_TOO_BIG;
    struct member *members = calloc(share->n_handles, sizeof(*members));
    enum cause cause = members ? find_members(client, share, members) : CAUSE_NO_MEMORY;
    if (!cause) {
        grant_id_from_secret(share->secret.data, &token->grant);
        token->size = members[0].region->size;
        token->count = (uint32_t)share->n_handles;
        token->access = (uint8_t)share->access;
        cause = grant_open(client, &token->grant, members, token->count, share->access);
    }
    free(members);
    return cause;
}

void call_share(const struct call *call)
{
    const struct node *node = call->client->node;
    struct token token = {.cluster = node->cluster, .node = node->id};
    enum cause cause = open_grant(call->client, call->body->share, &token);
    if (cause == CAUSE_QUOTA) {
        reply_limit(call, CLIENT_GRANTS_MAX, "regions in its tokens", "revoke some");
        return;
    }
    if (cause) {
        reply_cause(call->client, call->serial, cause);
        return;
    }
    char text[TOKEN_TEXT_MAX];
    snprintf(token.address, sizeof(token.address), "%s", node->advertise);
    token_format(&token, text);
    Ctl__Reply reply = CTL__REPLY__INIT;
    reply.token = text;
    reply_send(call->client, call->serial, &reply);
}

static bool answer_revoke(struct pending *pending)
{
    if (container_of(pending, struct revoking, pending)->grant->members)
        return false;
    reply_cause(pending->client, pending->serial, CAUSE_NONE);
    return true;
}

static void free_revoke(struct pending *pending)
{
    struct revoking *revoking = container_of(pending, struct revoking, pending);
    grant_unref(revoking->grant);
    free(revoking);
}

void call_revoke(const struct call *call)
{
    struct client *client = call->client;
    const ProtobufCBinaryData *id = &call->body->revoke->grant;
    bool well_formed = id->len == sizeof(struct grant_id);
    struct grant *grant = well_formed ? grant_find(client->node, (const struct grant_id *)id->data) : NULL;
    /* One that this daemon does not know gives nobody access. */
    if (!grant || grant->owner != client->id) {
        reply_cause(client, call->serial,
                    well_formed && (!grant || grant->gate.closed) ? CAUSE_NONE : CAUSE_INVALID);
        return;
    }
    struct revoking *revoking = malloc(sizeof(*revoking));
    if (!revoking) {
        reply_cause(client, call->serial, CAUSE_NO_MEMORY);
        return;
    }
    revoking->grant = grant_ref(grant);
    grant_close(grant, CAUSE_REVOKED);
    pending_start(&revoking->pending, call, answer_revoke, free_revoke);
}
