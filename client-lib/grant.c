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

/* The caller frees body->handles. */
static int describe(struct grant *grant, Ctl__Share *body)
{
    ctl__share__init(body);
    body->handles = calloc(grant->count, sizeof(uint32_t));
    if (!body->handles)
        return fail_memory();
    for (uint32_t i = 0; i < grant->count; i++)
        body->handles[i] = grant->members[i].region->handle;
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
    free(body.handles);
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
    free(body.handles);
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

    struct grant *grant = calloc(1, sizeof(*grant) + count * sizeof(grant->members[0]));
    if (!grant)
        return fail_memory();
    random_fill(grant->secret, sizeof(grant->secret));
    grant->access = access;
    grant->count = (uint32_t)count;
    for (uint32_t i = 0; i < grant->count; i++)
        grant->members[i] = (struct grant_member){.grant = grant, .region = regions[i]};
    status = link_run(regions[0]->client, 0, share, &(struct sharing){grant, token});
    if (status < 0)
        free(grant);
    return status;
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

static int revoke_grant(gpurdma_client *client, void *argument, bool online)
{
    struct grant_id *id = argument;
    if (online) {
        Ctl__Revoke body = CTL__REVOKE__INIT;
        body.grant = (ProtobufCBinaryData){sizeof(id->bytes), id->bytes};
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
    pthread_mutex_lock(&client->mutex);
    struct grant *grant = find(client, id); /* releasing another of its members may have dropped it */
    if (grant)
        forget(client, grant);
    pthread_mutex_unlock(&client->mutex);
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
