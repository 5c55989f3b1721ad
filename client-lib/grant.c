#include "client-lib/grant.h"

#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client-lib/client.h"
#include "proto/shm.h"

struct grant_member {
    struct list link; /* in region.grants */
    struct grant *grant;
    gpurdma_region *region;
    uint64_t offset, bytes; /* 0 for the whole region */
};

struct grant {
    struct grant_id id; /* first, so that an id alone can be looked up */
    uint8_t secret[GRANT_SECRET_BYTES];
    unsigned access;
    uint32_t count;
    struct grant_member members[];
};

int token_read(const char *text, struct token *token)
{
    if (!text)
        return fail_null("token");
    enum cause cause = token_parse(text, token);
    if (cause == CAUSE_VERSION)
        return fail(-EPROTONOSUPPORT, "the token has a later format than libgpurdma %s reads; upgrade it",
                    GPURDMA_VERSION);
    return cause ? fail_cause(cause) : 0;
}

int gpurdma_token_regions(const char *token)
{
    struct token parsed;
    int status = token_read(token, &parsed);
    return status < 0 ? status : (int)parsed.count;
}

static int compare_ids(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(struct grant_id));
}

static struct grant *find(gpurdma_client *client, const struct grant_id *id)
{
    struct grant **found = tfind(id, &client->grants, compare_ids);
    return found ? *found : NULL;
}

gpurdma_region *grants_region(gpurdma_client *client, const struct grant_id *id, uint32_t member)
{
    const struct grant *grant = find(client, id);
    return grant && member < grant->count ? grant->members[member].region : NULL;
}

static int remember(gpurdma_client *client, struct grant *grant)
{
    pthread_mutex_lock(&client->mutex);
    bool added = tsearch(grant, &client->grants, compare_ids);
    for (uint32_t i = 0; added && i < grant->count; i++)
        list_append(&grant->members[i].region->grants, &grant->members[i].link);
    pthread_mutex_unlock(&client->mutex);
    return added ? 0 : fail_memory();
}

static void forget(gpurdma_client *client, struct grant *grant)
{
    tdelete(grant, &client->grants, compare_ids);
    for (uint32_t i = 0; i < grant->count; i++)
        list_remove(&grant->members[i].link);
    explicit_bzero(grant->secret, sizeof(grant->secret));
    free(grant);
}

void grants_drop_region(gpurdma_region *region)
{
    for (struct grant_member *member; (member = list_pop(&region->grants, struct grant_member, link));)
        forget(region->client, member->grant);
}

static const struct grant_member *lost_member(const struct grant *grant)
{
    for (uint32_t i = 0; i < grant->count; i++)
        if (region_lost(grant->members[i].region))
            return &grant->members[i];
    return NULL;
}

/* The caller frees body->bounds, behind which the handles lie. */
static int describe(struct grant *grant, Ctl__Share *body)
{
    ctl__share__init(body);
    body->n_bounds = grant->members[0].bytes ? 2 * (size_t)grant->count : 0;
    body->bounds = calloc(body->n_bounds + MAX(grant->count, 1), sizeof(uint64_t));
    if (!body->bounds)
        return fail_memory();
    body->handles = (uint32_t *)(body->bounds + body->n_bounds);
    for (size_t i = 0; i < grant->count; i++)
        body->handles[i] = grant->members[i].region->handle;
    for (size_t i = 0; i < body->n_bounds / 2; i++) {
        body->bounds[2 * i] = grant->members[i].offset;
        body->bounds[2 * i + 1] = grant->members[i].bytes;
    }
    body->n_handles = grant->count;
    body->access = grant->access;
    body->secret = (ProtobufCBinaryData){sizeof(grant->secret), grant->secret};
    return 0;
}

struct restating {
    gpurdma_client *client;
    int status;
};

static void restate_one(const void *node, VISIT visit, void *argument)
{
    struct restating *restating = argument;
    struct grant *grant = *(struct grant *const *)node;
    if ((visit != postorder && visit != leaf) || restating->status != 0 || lost_member(grant))
        return;
    Ctl__Share body;
    Ctl__Call call = CALL_OF(SHARE, share, &body);
    restating->status = describe(grant, &body);
    if (restating->status == 0)
        restating->status = call_start(restating->client, &call, NULL, 0, NULL);
    free(body.bounds);
}

int grants_restate(gpurdma_client *client)
{
    struct restating restating = {.client = client};
    twalk_r(client->grants, restate_one, &restating);
    return restating.status;
}

struct sharing {
    struct grant *grant;
    char *token;
};

static int take_token(gpurdma_client *client, const struct sharing *sharing, const char *text)
{
    struct token token;
    if (strlen(text) >= GPURDMA_TOKEN_MAX || token_parse(text, &token) != CAUSE_NONE)
        return fail_bad_reply();
    sharing->grant->id = token.grant;
    int status = remember(client, sharing->grant);
    if (status == 0)
        snprintf(sharing->token, GPURDMA_TOKEN_MAX, "%s", text);
    return status;
}

static int share(gpurdma_client *client, void *argument, bool online)
{
    (void)online;
    const struct sharing *sharing = argument;
    const struct grant_member *lost = lost_member(sharing->grant);
    if (lost)
        return fail_lost(lost->region);
    Ctl__Share body;
    Ctl__Call call = CALL_OF(SHARE, share, &body);
    int status = describe(sharing->grant, &body);
    if (status < 0)
        return status;
    struct message reply;
    status = call_daemon(client, &call, NULL, 0, &reply);
    free(body.bounds);
    if (status != 0)
        return status;
    status = take_token(client, sharing, reply_body(&reply)->token);
    message_free(&reply);
    return status;
}

static int check_set(gpurdma_region *const *regions, size_t count)
{
    if (!regions)
        return fail_null("regions");
    if (count == 0)
        return fail(-EINVAL, "the set is empty; a token needs at least one region");
    if (count > GRANT_REGIONS_MAX)
        return fail(-E2BIG, "a token can grant %u regions, not %zu; share them in several sets",
                    GRANT_REGIONS_MAX, count);
    for (size_t i = 0; i < count; i++) {
        int status = region_check(regions[i], "region");
        if (status < 0)
            return status;
        if (regions[i]->client != regions[0]->client)
            return fail(-EINVAL, "regions 0 and %zu belong to different clients; share them apart", i);
        if (regions[i]->attachment)
            return fail(-EINVAL, "an attached region cannot be shared; pass on its owner's token instead");
    }
    return 0;
}

/* The caller sets its members' regions. */
static struct grant *grant_new(size_t count, unsigned access)
{
    struct grant *grant = calloc(1, sizeof(*grant) + count * sizeof(grant->members[0]));
    if (!grant)
        return NULL;
    random_fill(grant->secret, sizeof(grant->secret));
    grant->access = access;
    grant->count = (uint32_t)count;
    for (size_t i = 0; i < count; i++)
        grant->members[i].grant = grant;
    return grant;
}

/* Takes the grant, which is NULL without memory. */
static int share_grant(struct grant *grant, char *token)
{
    int status = grant ? link_run(grant->members[0].region->client, 0, share, &(struct sharing){grant, token})
                       : fail_memory();
    if (status < 0)
        free(grant);
    return status;
}

int gpurdma_share_set(gpurdma_region *const *regions, size_t count, unsigned access,
                      char token[GPURDMA_TOKEN_MAX])
{
    int status = check_set(regions, count);
    if (status < 0)
        return status;
    if (!token)
        return fail_null("token");
    if (access == 0 || (access & ~(unsigned)(GPURDMA_READ | GPURDMA_WRITE)))
        return fail(-EINVAL, "the access %#x is unknown; pass GPURDMA_READ, GPURDMA_WRITE or both", access);

    struct grant *grant = grant_new(count, access);
    for (size_t i = 0; grant && i < count; i++)
        grant->members[i].region = regions[i];
    return share_grant(grant, token);
}

static struct grant *grant_of_pieces(const struct gpurdma_piece *pieces, size_t count, unsigned access)
{
    struct grant *grant = grant_new(count, access);
    for (size_t i = 0; grant && i < count; i++)
        grant->members[i] = (struct grant_member){
            .grant = grant, .region = pieces[i].region, .offset = pieces[i].offset, .bytes = pieces[i].bytes};
    return grant;
}

int grant_share_pieces(const struct gpurdma_piece *pieces, size_t count, unsigned access,
                       char token[GPURDMA_TOKEN_MAX])
{
    return share_grant(grant_of_pieces(pieces, count, access), token);
}

int gpurdma_share(gpurdma_region *region, unsigned access, char token[GPURDMA_TOKEN_MAX])
{
    return gpurdma_share_set(&region, 1, access, token);
}

static bool grants(const gpurdma_region *region, const struct grant_id *id)
{
    bool found = false;
    pthread_mutex_lock(&region->client->mutex);
    const struct grant *grant = find(region->client, id);
    for (uint32_t i = 0; grant && i < grant->count && !found; i++)
        found = grant->members[i].region == region;
    pthread_mutex_unlock(&region->client->mutex);
    return found;
}

static Ctl__Revoke describe_revoke(struct grant_id *id)
{
    Ctl__Revoke body = CTL__REVOKE__INIT;
    body.grant = (ProtobufCBinaryData){sizeof(id->bytes), id->bytes};
    return body;
}

static void drop(gpurdma_client *client, const struct grant_id *id)
{
    pthread_mutex_lock(&client->mutex);
    struct grant *grant = find(client, id); /* releasing another of its members may have dropped it */
    if (grant)
        forget(client, grant);
    pthread_mutex_unlock(&client->mutex);
}

static int revoke_grant(gpurdma_client *client, void *argument, bool online)
{
    if (online) {
        Ctl__Revoke body = describe_revoke(argument);
        Ctl__Call call = CALL_OF(REVOKE, revoke, &body);
        struct message reply;
        int status = call_exchange(client, &call, NULL, 0, &reply);
        if (status != 0)
            return status;
        /* Any other refusal means that this daemon does not have the grant, which is as good. */
        status = reply_body(&reply)->status == -ENOMEM ? reply_status(reply_body(&reply)) : 0;
        message_free(&reply);
        if (status < 0)
            return status;
    }
    drop(client, argument);
    return 0;
}

int gpurdma_revoke(gpurdma_region *region, const char *token)
{
    struct token parsed;
    int status = region_check(region, "region");
    if (status == 0)
        status = token_read(token, &parsed);
    if (status < 0)
        return status;
    if (!grants(region, &parsed.grant))
        return fail(-EINVAL, "the token does not grant this region: it is revoked already, or was made for "
                             "another; pass the region that was shared");
    return link_run(region->client, LINK_OFFLINE_TOO, revoke_grant, &parsed.grant);
}

/* It need not be an operation of the link: its sequel runs on the thread that settles and restates. */
static bool start_soon(gpurdma_client *client, Ctl__Call *body, struct call *call,
                       void (*sequel)(gpurdma_client *, struct call *))
{
    pthread_mutex_lock(&client->mutex);
    bool started =
        link_online(&client->link) && !client->link.busy && call_start(client, body, NULL, 0, call) == 0;
    if (started)
        call->sequel = sequel;
    pthread_mutex_unlock(&client->mutex);
    return started;
}

static bool has_succeeded(const struct call *call)
{
    return call->reply.body && reply_body(&call->reply)->status == 0;
}

static void after_share(gpurdma_client *client, struct call *ended)
{
    struct grant_call *call = container_of(ended, struct grant_call, call);
    bool shared = has_succeeded(ended) && take_token(client, &(struct sharing){call->grant, call->token},
                                                     reply_body(&ended->reply)->token) == 0;
    if (!shared)
        free(call->grant);
    message_free(&ended->reply);
    call->done(call, shared);
}

bool grant_share_soon(struct grant_call *call, const struct gpurdma_piece *pieces, size_t count,
                      unsigned access)
{
    struct grant *grant = call->grant = grant_of_pieces(pieces, count, access);
    Ctl__Share body = CTL__SHARE__INIT;
    Ctl__Call share_call = CALL_OF(SHARE, share, &body);
    bool started = grant && !lost_member(grant) && describe(grant, &body) == 0 &&
                   start_soon(pieces->region->client, &share_call, &call->call, after_share);
    free(body.bounds);
    if (!started)
        free(grant);
    return started;
}

static void after_revoke(gpurdma_client *client, struct call *ended)
{
    struct grant_call *call = container_of(ended, struct grant_call, call);
    struct token token;
    bool revoked = has_succeeded(ended) && token_read(call->token, &token) == 0;
    if (revoked)
        drop(client, &token.grant);
    message_free(&ended->reply);
    call->done(call, revoked);
}

bool grant_revoke_soon(struct grant_call *call, gpurdma_client *client)
{
    struct token token;
    Ctl__Revoke body = describe_revoke(&token.grant);
    Ctl__Call revoke_call = CALL_OF(REVOKE, revoke, &body);
    return token_read(call->token, &token) == 0 &&
           start_soon(client, &revoke_call, &call->call, after_revoke);
}
