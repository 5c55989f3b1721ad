#include "client-lib/names.h"

#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client-lib/client.h"
#include "client-lib/messages/endpoint.h"
#include "proto/naming.h"

_Static_assert(GPURDMA_NAME_MAX == NAME_TEXT_MAX && GPURDMA_NODE_ADDRESS_MAX == ADDRESS_MAX, "public limits");
_Static_assert(GPURDMA_TOKEN_MAX <= NAME_VALUE_MAX, "a token fits");

/* The name comes first, so that a plain string serves as a key. */
struct publication {
    char name[NAME_TEXT_MAX];
    enum name_kind kind;
    size_t size;
    uint8_t value[];
};

static int compare_names(const void *left, const void *right)
{
    return strcmp(left, right);
}

void names_free(gpurdma_client *client)
{
    tdestroy(client->names, free);
}

static Ctl__Publish describe(const struct publication *publication)
{
    Ctl__Publish body = CTL__PUBLISH__INIT;
    body.name = (char *)publication->name;
    body.kind = publication->kind;
    body.value = (ProtobufCBinaryData){publication->size, (uint8_t *)publication->value};
    return body;
}

struct restating {
    gpurdma_client *client;
    int status;
};

static void restate_one(const void *node, VISIT visit, void *argument)
{
    struct restating *restating = argument;
    if ((visit != postorder && visit != leaf) || restating->status != 0)
        return;
    Ctl__Publish body = describe(*(struct publication *const *)node);
    Ctl__Call call = CALL_OF(PUBLISH, publish, &body);
    restating->status = call_start(restating->client, &call, NULL, 0, NULL);
}

int names_restate(gpurdma_client *client)
{
    struct restating restating = {.client = client};
    twalk_r(client->names, restate_one, &restating);
    return restating.status;
}

static int check_name(const char *name)
{
    if (!name)
        return fail_null("name");
    const char *problem = name_problem(name);
    return problem ? fail(-EINVAL, "%s", problem) : 0;
}

/* Without a daemon there is nobody to tell, and the next one never hears of the name. */
static int tell_unpublished(gpurdma_client *client, const char *name)
{
    Ctl__Unpublish body = CTL__UNPUBLISH__INIT;
    body.name = (char *)name;
    Ctl__Call call = CALL_OF(UNPUBLISH, unpublish, &body);
    int status = call_daemon(client, &call, NULL, 0, NULL);
    return status == CALL_INTERRUPTED ? 0 : status;
}

static int add_publication(gpurdma_client *client, void *argument, bool online)
{
    (void)online;
    struct publication *publication = argument;
    Ctl__Publish body = describe(publication);
    Ctl__Call call = CALL_OF(PUBLISH, publish, &body);
    int status = call_daemon(client, &call, NULL, 0, NULL);
    if (status != 0)
        return status;
    pthread_mutex_lock(&client->mutex);
    struct publication **slot = tsearch(publication, &client->names, compare_names);
    if (slot && *slot != publication) { /* one that another client held at the last restart */
        free(*slot);
        *slot = publication;
    }
    pthread_mutex_unlock(&client->mutex);
    if (slot)
        return 0;
    tell_unpublished(client, publication->name);
    return fail_memory();
}

static int publish(gpurdma_client *client, const char *name, enum name_kind kind, const void *value,
                   size_t size)
{
    int status = client_check(client);
    if (status == 0)
        status = check_name(name);
    if (status < 0)
        return status;
    struct publication *publication = malloc(sizeof(*publication) + size);
    if (!publication)
        return fail_memory();
    snprintf(publication->name, sizeof(publication->name), "%s", name);
    publication->kind = kind;
    publication->size = size;
    memcpy(publication->value, value, size);
    status = link_run(client, 0, add_publication, publication);
    if (status < 0)
        free(publication);
    return status;
}

int gpurdma_publish_token(gpurdma_client *client, const char *name, const char *token)
{
    if (!token)
        return fail_null("token");
    struct token parsed;
    enum cause cause = token_parse(token, &parsed);
    if (cause)
        return fail_cause(cause);
    char text[TOKEN_TEXT_MAX];
    token_format(&parsed, text);
    return publish(client, name, NAME_TOKEN, text, strlen(text));
}

int names_publish_address(gpurdma_client *client, const char *name, const struct gpurdma_address *address)
{
    return publish(client, name, NAME_ENDPOINT, address, sizeof(*address));
}

int gpurdma_publish_endpoint(gpurdma_endpoint *endpoint, const char *name)
{
    struct gpurdma_address address;
    int status = gpurdma_endpoint_address(endpoint, &address);
    return status < 0 ? status : names_publish_address(endpoint->client, name, &address);
}

static int remove_publication(gpurdma_client *client, void *name, bool online)
{
    pthread_mutex_lock(&client->mutex);
    struct publication **slot = tfind(name, &client->names, compare_names), *found = slot ? *slot : NULL;
    if (found)
        tdelete(name, &client->names, compare_names);
    pthread_mutex_unlock(&client->mutex);
    if (!found)
        return fail(-ENOENT, "this client has not published '%s'; only its publisher can take a name back",
                    (const char *)name);
    free(found);
    return online ? tell_unpublished(client, name) : 0;
}

int gpurdma_unpublish(gpurdma_client *client, const char *name)
{
    int status = client_check(client);
    if (status == 0)
        status = check_name(name);
    return status < 0 ? status : link_run(client, LINK_OFFLINE_TOO, remove_publication, (char *)name);
}

struct lookup {
    char address[ADDRESS_MAX];
    const char *name;
    enum name_kind kind;
    uint64_t deadline; /* UINT64_MAX is none */
    uint8_t value[NAME_VALUE_MAX];
    size_t size;
};

static int parse_lookup(const char *text, struct lookup *lookup)
{
    if (!text)
        return fail_null("name");
    size_t length = name_address_length(text);
    if (length >= sizeof(lookup->address))
        return fail(-EINVAL, "the HOST:PORT before the name is too long; shorten it to %d bytes",
                    ADDRESS_MAX - 1);
    memcpy(lookup->address, text, length);
    lookup->name = text + length + (length && text[length]);
    return check_name(lookup->name);
}

static int take_value(struct lookup *lookup, const Ctl__Named *named)
{
    if (!named)
        return fail_bad_reply();
    if (named->kind != lookup->kind)
        return fail(-EINVAL, "the name '%s' is of the kind '%s', not '%s'; use the other lookup call",
                    lookup->name, name_kind_text(named->kind), name_kind_text(lookup->kind));
    bool fits = lookup->kind == NAME_TOKEN ? named->value.len && named->value.len < GPURDMA_TOKEN_MAX
                                           : named->value.len == GPURDMA_ADDRESS_BYTES;
    if (!fits)
        return fail(-EBADMSG, "what is published as '%s' is damaged; publish it again", lookup->name);
    lookup->size = named->value.len;
    memcpy(lookup->value, named->value.data, lookup->size);
    return 0;
}

static int ask_daemon(gpurdma_client *client, void *argument, bool online)
{
    (void)online;
    struct lookup *lookup = argument;
    uint64_t now = clock_now();
    Ctl__Lookup body = CTL__LOOKUP__INIT;
    body.address = lookup->address;
    body.name = (char *)lookup->name;
    body.wait_ms = lookup->deadline == UINT64_MAX ? -1
                   : lookup->deadline > now       ? (int32_t)howmany(lookup->deadline - now, MILLISECOND)
                                                  : 0;
    Ctl__Call call = CALL_OF(LOOKUP, lookup, &body);
    struct message reply;
    int status = call_daemon(client, &call, NULL, 0, &reply);
    if (status != 0)
        return status;
    status = take_value(lookup, reply_body(&reply)->named);
    message_free(&reply);
    return status;
}

/* Returns false if the time is up first. */
static bool await_daemon(gpurdma_client *client, uint64_t deadline)
{
    const struct timespec until = {(time_t)(deadline / SECOND), (long)(deadline % SECOND)};
    pthread_mutex_lock(&client->mutex);
    bool ready;
    while (!(ready = link_online(&client->link) && !client->link.busy) && clock_now() < deadline)
        pthread_cond_clockwait(&client->changed, &client->mutex, CLOCK_MONOTONIC, &until);
    pthread_mutex_unlock(&client->mutex);
    return ready;
}

/* Asking changes nothing, so unlike other calls it also outlasts a crash of the daemon. */
static int look_up(gpurdma_client *client, const char *text, int timeout_ms, struct lookup *lookup)
{
    int status = client_check(client);
    if (status == 0)
        status = parse_lookup(text, lookup);
    if (status < 0)
        return status;
    lookup->deadline = timeout_ms < 0 ? UINT64_MAX : clock_now() + timeout_ms * MILLISECOND;
    if (timeout_ms == 0)
        return link_run(client, 0, ask_daemon, lookup);
    while ((status = link_run(client, LINK_NO_WAIT, ask_daemon, lookup)) == -EAGAIN)
        if (!await_daemon(client, lookup->deadline))
            return fail(-ECONNRESET,
                        "this node's daemon is away, so '%s' cannot be looked up; start gpurdmad",
                        lookup->name);
    return status;
}

int gpurdma_lookup_token(gpurdma_client *client, const char *name, int timeout_ms,
                         char token[GPURDMA_TOKEN_MAX])
{
    struct lookup lookup = {.kind = NAME_TOKEN};
    int status = token ? look_up(client, name, timeout_ms, &lookup) : fail_null("token");
    if (status == 0)
        memcpy(token, lookup.value, lookup.size + 1);
    return status;
}

int gpurdma_lookup_endpoint(gpurdma_client *client, const char *name, int timeout_ms,
                            struct gpurdma_address *address)
{
    struct lookup lookup = {.kind = NAME_ENDPOINT};
    int status = address ? look_up(client, name, timeout_ms, &lookup) : fail_null("address");
    if (status == 0)
        memcpy(address, lookup.value, sizeof(*address));
    return status;
}

int gpurdma_node_address(gpurdma_client *client, char address[GPURDMA_NODE_ADDRESS_MAX])
{
    int status = address ? client_check(client) : fail_null("address");
    if (status < 0)
        return status;
    pthread_mutex_lock(&client->mutex);
    snprintf(address, GPURDMA_NODE_ADDRESS_MAX, "%s", client->link.address);
    pthread_mutex_unlock(&client->mutex);
    return 0;
}

unsigned names_node_port(gpurdma_client *client)
{
    char address[GPURDMA_NODE_ADDRESS_MAX];
    const char *colon = gpurdma_node_address(client, address) == 0 ? strrchr(address, ':') : NULL;
    return colon ? (unsigned)strtoul(colon + 1, NULL, 10) : 0;
}
