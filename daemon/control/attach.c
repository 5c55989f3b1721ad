/* The calls that turn a token into handles, and describe a handle's region. */
#include "daemon/control/call.h"
#include "daemon/remote/attached.h"

/* Waits until the handles' grant is resolved or refused. */
struct resolving {
    struct pending pending;
    struct handle *first;
    unsigned failures; /* the grant's, when the wait began */
    bool attaching;    /* so a failure removes the handles */
    size_t count;
    uint32_t numbers[];
};

static void remove_handles(struct client *client, const uint32_t *numbers, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const struct handle *handle = handle_find(&client->handles, numbers[i]);
        if (handle && !handle->own && !handle->requests && handle->failure != CAUSE_RELEASED)
            handle_remove(&client->handles, numbers[i]);
    }
}

static enum cause resolve_all(struct resolving *resolving)
{
    struct client *client = resolving->pending.client;
    const struct grant *grant = resolving->first->grant;
    if (grant && grant->failures != resolving->failures)
        return grant->failure;
    for (size_t i = 0; i < resolving->count; i++) {
        struct handle *handle = handle_find(&client->handles, resolving->numbers[i]);
        struct region *region;
        enum cause cause = handle ? handle_resolve(client->node, handle, 0, &region) : CAUSE_RELEASED;
        if (cause)
            return cause;
    }
    return CAUSE_NONE;
}

static bool answer_resolving(struct pending *pending)
{
    struct resolving *resolving = container_of(pending, struct resolving, pending);
    enum cause cause = resolve_all(resolving);
    if (cause == CAUSE_RETRY)
        return false;
    const struct link *link = resolving->first->grant ? resolving->first->grant->link : NULL;
    if (!cause)
        reply_regions(pending->client, pending->serial, resolving->numbers, resolving->count);
    else if (link && link->failure.cause == cause)
        reply_failure(pending->client, pending->serial, &link->failure);
    else
        reply_cause(pending->client, pending->serial, cause);
    if (cause && resolving->attaching)
        remove_handles(pending->client, resolving->numbers, resolving->count);
    return true;
}

static void free_resolving(struct pending *pending)
{
    struct resolving *resolving = container_of(pending, struct resolving, pending);
    handle_unref(resolving->first);
    free(resolving);
}

static enum cause start_resolving(const struct call *call, const uint32_t *numbers, size_t count,
                                  bool attaching)
{
    struct handle *first = handle_find(&call->client->handles, numbers[0]);
    if (!first)
        return CAUSE_INVALID;
    struct resolving *resolving = malloc(sizeof(*resolving) + count * sizeof(*numbers));
    if (!resolving)
        return CAUSE_NO_MEMORY;
    resolving->first = handle_ref(first);
    resolving->failures = first->grant ? first->grant->failures : 0;
    resolving->attaching = attaching;
    resolving->count = count;
    memcpy(resolving->numbers, numbers, count * sizeof(*numbers));
    pending_start(&resolving->pending, call, answer_resolving, free_resolving);
    return CAUSE_NONE;
}

void call_query(const struct call *call)
{
    enum cause cause = start_resolving(call, &call->body->query->handle, 1, false);
    if (cause)
        reply_cause(call->client, call->serial, cause);
}

/* Sets *grant to a peer's, or leaves it NULL if the token is this node's. */
static enum cause locate(const struct client *client, const char *text, struct token *token,
                         struct grant **grant)
{
    struct node *node = client->node;
    enum cause cause = token_parse(text, token);
    if (cause || memcmp(&token->node, &node->id, sizeof(node->id)) == 0)
        return cause;
    if (!*token->address || !*node->listen)
        return CAUSE_NOT_LISTENING;
    if (token->cluster != node->cluster)
        return CAUSE_OTHER_CLUSTER;
    struct link *link;
    if ((cause = link_get_for_client(node, client->id, &token->node, token->address, &link)))
        return cause;
    return (*grant = attached_get(link, &token->grant)) ? CAUSE_NONE : CAUSE_NO_MEMORY;
}

static enum cause add_handles(struct client *client, const Ctl__Attach *attach)
{
    struct token token = {0};
    struct grant *grant = NULL;
    enum cause refusal = locate(client, attach->token, &token, &grant);
    enum cause cause = attach->wait ? refusal : CAUSE_NONE;
    size_t added = 0;
    while (!cause && added < attach->n_handles) {
        uint32_t number = attach->handles[added];
        if ((cause =
                 handle_add_attached(&client->handles, number, &token.grant, grant, attach->members[added])))
            break;
        handle_find(&client->handles, number)->failure = refusal;
        added++;
    }
    if (grant && client->restating)
        link_allow_for_restart(grant->link);
    if (cause)
        remove_handles(client, attach->handles, added);
    else if (grant)
        attached_demand(grant);
    grant_unref(grant);
    return cause;
}

void call_attach(const struct call *call)
{
    const Ctl__Attach *attach = call->body->attach;
    bool well_formed =
        attach->n_handles && attach->n_handles <= GRANT_REGIONS_MAX && attach->n_members == attach->n_handles;
    enum cause cause = well_formed ? add_handles(call->client, attach) : CAUSE_INVALID;
    if (!cause && attach->wait) {
        if (!(cause = start_resolving(call, attach->handles, attach->n_handles, true)))
            return;
        remove_handles(call->client, attach->handles, attach->n_handles);
    }
    reply_cause(call->client, call->serial, cause);
}
