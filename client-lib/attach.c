#include "client-lib/attach.h"

#include <stdlib.h>
#include <string.h>

#include "client-lib/client.h"
#include "client-lib/grant.h"

void attachment_drop_region(gpurdma_region *region)
{
    struct attachment *attachment = region->attachment;
    attachment->regions[region->member] = NULL;
    if (--attachment->unreleased == 0) {
        list_remove(&attachment->link);
        free(attachment);
    }
}

/* The caller frees body->handles. */
static int describe(struct attachment *attachment, Ctl__Attach *body)
{
    ctl__attach__init(body);
    body->token = attachment->text;
    body->handles = calloc(2 * (size_t)attachment->unreleased, sizeof(uint32_t));
    if (!body->handles)
        return fail_memory();
    body->members = body->handles + attachment->unreleased;
    for (uint32_t i = 0; i < attachment->token.count; i++) {
        if (attachment->regions[i]) {
            body->handles[body->n_handles++] = attachment->regions[i]->handle;
            body->members[body->n_members++] = i;
        }
    }
    return 0;
}

static int post(gpurdma_client *client, struct attachment *attachment)
{
    Ctl__Attach body;
    Ctl__Call call = CALL_OF(ATTACH, attach, &body);
    int status = describe(attachment, &body);
    if (status == 0)
        status = call_start(client, &call, NULL, 0, NULL);
    free(body.handles);
    return status;
}

int attachments_restate(gpurdma_client *client)
{
    list_for_each (struct attachment, attachment, &client->attachments, link) {
        int status = post(client, attachment);
        if (status != 0)
            return status;
    }
    return 0;
}

/* Fills in what the token tells, or this client knows because the token is its own. */
static void presume(gpurdma_region *region)
{
    gpurdma_client *client = region->client;
    const struct token *token = &region->attachment->token;
    const gpurdma_region *own = grants_region(client, &token->grant, region->member);
    region->access = token->access;
    region->remote = memcmp(&token->node, &client->link.node, sizeof(token->node)) != 0;
    if (own) {
        region->space = own->space;
        region->base = own->base;
        region->file = own->file;
        region->size = own->size;
        region->gpu = own->gpu;
        return;
    }
    memcpy(&region->space, token->grant.bytes, sizeof(region->space));
    region->space += region->member;
    region->size = region->member == 0 ? MIN(token->size, REGION_SIZE_UNKNOWN) : REGION_SIZE_UNKNOWN;
}

static int enlist(gpurdma_client *client, struct attachment *attachment)
{
    int status = handles_add(&client->handles, attachment->regions, attachment->token.count);
    if (status < 0)
        return status;
    for (uint32_t i = 0; i < attachment->token.count; i++)
        presume(attachment->regions[i]);
    attachment->since = clock_now();
    list_append(&client->attachments, &attachment->link);
    return 0;
}

static void delist(gpurdma_client *client, struct attachment *attachment)
{
    handles_remove(&client->handles, attachment->regions, attachment->token.count);
    list_remove(&attachment->link);
}

/* Without a daemon the attachment is only listed, and the next one is told with all the others. */
static int attach_at_once(gpurdma_client *client, struct attachment *attachment)
{
    pthread_mutex_lock(&client->mutex);
    int status = enlist(client, attachment);
    if (status == 0 && link_online(&client->link)) {
        status = post(client, attachment);
        if (status != 0)
            delist(client, attachment);
    }
    pthread_mutex_unlock(&client->mutex);
    return status;
}

static int learn(struct attachment *attachment, const Ctl__Reply *reply)
{
    if (reply->n_regions != attachment->token.count)
        return fail_bad_reply();
    for (size_t i = 0; i < reply->n_regions; i++) {
        gpurdma_region *region = attachment->regions[i];
        region->size = MIN(reply->regions[i]->size, REGION_SIZE_UNKNOWN);
        region->access = (uint8_t)reply->regions[i]->access;
        region->gpu = reply->regions[i]->gpu;
        region->remote = reply->regions[i]->remote;
    }
    return 0;
}

static int ask(gpurdma_client *client, struct attachment *attachment)
{
    Ctl__Attach body;
    Ctl__Call call = CALL_OF(ATTACH, attach, &body);
    int status = describe(attachment, &body);
    if (status < 0)
        return status;
    body.wait = true;
    struct message reply;
    status = call_daemon(client, &call, NULL, 0, &reply);
    free(body.handles);
    if (status != 0)
        return status;
    status = learn(attachment, reply_body(&reply));
    message_free(&reply);
    return status;
}

static int attach_and_wait(gpurdma_client *client, void *argument, bool online)
{
    (void)online;
    struct attachment *attachment = argument;
    pthread_mutex_lock(&client->mutex);
    int status = enlist(client, attachment);
    pthread_mutex_unlock(&client->mutex);
    if (status < 0)
        return status;
    status = ask(client, attachment);
    if (status != 0) {
        pthread_mutex_lock(&client->mutex);
        delist(client, attachment);
        pthread_mutex_unlock(&client->mutex);
    }
    return status;
}

static void attachment_free(struct attachment *attachment)
{
    for (uint32_t i = 0; i < attachment->token.count; i++)
        region_free(attachment->regions[i]);
    free(attachment);
}

static struct attachment *attachment_new(gpurdma_client *client, const struct token *token)
{
    struct attachment *attachment = calloc(1, sizeof(*attachment) + token->count * sizeof(gpurdma_region *));
    if (!attachment)
        return NULL;
    attachment->token = *token;
    token_format(token, attachment->text);
    attachment->unreleased = token->count;
    for (uint32_t i = 0; i < token->count; i++) {
        gpurdma_region *region = attachment->regions[i] = region_new(client);
        if (!region) {
            attachment_free(attachment);
            return NULL;
        }
        region->attachment = attachment;
        region->member = i;
    }
    return attachment;
}

int gpurdma_attach_set(gpurdma_client *client, const char *token, unsigned flags, gpurdma_region **regions,
                       size_t count)
{
    struct token parsed;
    int status = client_check(client);
    if (status == 0)
        status = token_read(token, &parsed);
    if (status < 0)
        return status;
    if (!regions)
        return fail_null("regions");
    if (flags & ~(unsigned)GPURDMA_ATTACH_NO_WAIT)
        return fail(-EINVAL, "the flags %#x are unknown; pass 0 or GPURDMA_ATTACH_NO_WAIT", flags);
    if (count == 0 || count != parsed.count)
        return fail(-EINVAL,
                    "the token grants %u regions, not %zu; call gpurdma_attach_set with the count from "
                    "gpurdma_token_regions",
                    parsed.count, count);

    struct attachment *attachment = attachment_new(client, &parsed);
    if (!attachment)
        return fail_memory();
    status = flags & GPURDMA_ATTACH_NO_WAIT ? attach_at_once(client, attachment)
                                            : link_run(client, 0, attach_and_wait, attachment);
    if (status != 0) {
        attachment_free(attachment);
        return status;
    }
    memcpy(regions, attachment->regions, count * sizeof(gpurdma_region *));
    return 0;
}

int gpurdma_attach(gpurdma_client *client, const char *token, gpurdma_region **region)
{
    return gpurdma_attach_set(client, token, 0, region, 1);
}
