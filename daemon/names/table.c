#include "daemon/names/table.h"

#include <stdio.h>

#include "daemon/base/log.h"
#include "daemon/control/call.h"
#include "daemon/control/json.h"
#include "daemon/control/listener.h"

#define CLIENT_NAMES_MAX 4096U
#define REPORT_ROWS_MAX 4096U

/* It exists while it is published or sought. */
struct name {
    struct name_key key;
    UT_hash_handle hh;
    struct list seekers;
    struct client *publisher; /* or NULL */
    struct list in_publisher;
    struct name_value value;
};

static const char *key_set(struct name_key *key, const char *socket, uint32_t uid, const char *name_space,
                           const char *name)
{
    memset(key, 0, sizeof(*key)); /* keys are compared as bytes */
    key->uid = uid;
    snprintf(key->socket, sizeof(key->socket), "%s", socket);
    snprintf(key->name_space, sizeof(key->name_space), "%s", name_space);
    snprintf(key->name, sizeof(key->name), "%s", name);
    const char *problem = name_space_problem(name_space);
    return problem ? problem : name_problem(name);
}

const char *key_of_client(struct name_key *key, const struct client *client, const char *name)
{
    return key_set(key, client->arrived_on->name, client->uid, client->names.name_space, name);
}

bool key_read(struct name_key *key, const Peer__Lookup *lookup)
{
    return !key_set(key, lookup->socket, lookup->uid, lookup->name_space, lookup->name);
}

void key_write(const struct name_key *key, Peer__Lookup *lookup)
{
    lookup->uid = key->uid;
    lookup->socket = (char *)key->socket;
    lookup->name_space = (char *)key->name_space;
    lookup->name = (char *)key->name;
}

static struct name *name_find(struct node *node, const struct name_key *key)
{
    struct name *name;
    HASH_FIND(hh, node->names.table, key, sizeof(*key), name);
    return name;
}

static struct name *name_get(struct node *node, const struct name_key *key)
{
    struct name *name = name_find(node, key);
    if (name || !(name = calloc(1, sizeof(*name))))
        return name;
    name->key = *key;
    list_init(&name->seekers);
    HASH_ADD(hh, node->names.table, key, sizeof(*key), name);
    if (name->hh.tbl)
        return name;
    free(name);
    return NULL;
}

static void name_put(struct node *node, struct name *name)
{
    if (name->publisher || !list_empty(&name->seekers))
        return;
    HASH_DELETE(hh, node->names.table, name);
    free(name);
}

void seeker_stop(struct seeker *seeker)
{
    if (!seeker->name)
        return;
    waiter_cancel(&seeker->grace);
    list_remove(&seeker->in_name);
    name_put(seeker->node, seeker->name);
    seeker->name = NULL;
}

static void seeker_end(struct seeker *seeker, const struct name_value *value)
{
    seeker_stop(seeker);
    seeker->found(seeker, value);
}

/* A stopping daemon's names go on under its successor, which is asked again. */
static void check_grace(struct waiter *waiter)
{
    struct seeker *seeker = container_of(waiter, struct seeker, grace);
    if (seeker->node->stopping || registry_awaits_restating(seeker->node))
        engine_wait(seeker->node, waiter);
    else
        seeker_end(seeker, NULL);
}

void seeker_conclude(struct seeker *seeker)
{
    waiter_cancel(&seeker->grace);
    check_grace(&seeker->grace);
}

bool seeker_start(struct node *node, struct seeker *seeker, const struct name_key *key, bool last_look)
{
    struct name *name = name_get(node, key);
    if (!name)
        return false;
    seeker->node = node;
    seeker->name = name;
    waiter_init(&seeker->grace, check_grace);
    list_append(&name->seekers, &seeker->in_name);
    if (name->publisher)
        seeker_end(seeker, &name->value);
    else if (last_look)
        seeker_conclude(seeker);
    return true;
}

static int check_publish(const struct client *client, const Ctl__Publish *publish, struct name_key *key,
                         struct failure *failure)
{
    const char *problem = key_of_client(key, client, publish->name);
    if (problem)
        return failure_set(failure, CAUSE_INVALID, "%s", problem);
    if (!publish->value.len || publish->value.len > NAME_VALUE_MAX)
        return failure_set(failure, CAUSE_INVALID, "a name stands for 1 to %d bytes", NAME_VALUE_MAX);
    const struct name *name = name_find(client->node, key);
    if (name && name->publisher)
        return failure_set(failure, CAUSE_NAME_TAKEN,
                           "process %d has published '%s' already; choose another name or namespace",
                           (int)name->publisher->pid, key->name);
    if (client->names.published_count == CLIENT_NAMES_MAX)
        return failure_set(failure, CAUSE_QUOTA, "this client has its limit of %u names; unpublish some",
                           CLIENT_NAMES_MAX);
    return 0;
}

static int publish_name(struct client *client, const Ctl__Publish *publish, struct failure *failure)
{
    struct name_key key;
    int status = check_publish(client, publish, &key, failure);
    if (status < 0)
        return status;
    uint8_t *bytes = malloc(publish->value.len);
    struct name *name = bytes ? name_get(client->node, &key) : NULL;
    if (!name) {
        free(bytes);
        return failure_set(failure, CAUSE_NO_MEMORY, "%s", cause_text(CAUSE_NO_MEMORY));
    }
    memcpy(bytes, publish->value.data, publish->value.len);
    name->value = (struct name_value){publish->kind, {publish->value.len, bytes}};
    name->publisher = client;
    list_append(&client->names.published, &name->in_publisher);
    client->names.published_count++;
    list_for_each (struct seeker, seeker, &name->seekers, in_name)
        seeker_end(seeker, &name->value);
    return 0;
}

void call_publish(const struct call *call)
{
    struct client *client = call->client;
    struct failure failure = {0};
    if (publish_name(client, call->body->publish, &failure) < 0 && client->restating)
        log_warning("client %llu (pid %d, job '%s') has lost a name in the restart: %s",
                    (unsigned long long)client->id, (int)client->pid, client->job, failure.text);
    reply_failure(client, call->serial, &failure);
}

static void unpublish(struct name *name)
{
    struct client *client = name->publisher;
    list_remove(&name->in_publisher);
    client->names.published_count--;
    free(name->value.bytes.data);
    name->publisher = NULL;
    name_put(client->node, name);
}

void call_unpublish(const struct call *call)
{
    struct name_key key;
    bool valid = !key_of_client(&key, call->client, call->body->unpublish->name);
    struct name *name = valid ? name_find(call->client->node, &key) : NULL;
    if (name && name->publisher == call->client)
        unpublish(name);
    reply_cause(call->client, call->serial, valid ? CAUSE_NONE : CAUSE_INVALID);
}

void table_drop_client(struct client *client)
{
    list_for_each (struct name, name, &client->names.published, in_publisher)
        unpublish(name);
}

static json_t *describe_name(const struct name *name)
{
    json_int_t waiting = 0;
    list_for_each (struct seeker, seeker, &name->seekers, in_name)
        waiting++;
    const struct client *publisher = name->publisher;
    return json_pack("{ss so sI ss? so so so sI}", "name", name->key.name, "namespace",
                     json_text_or_null(name->key.name_space), "uid", (json_int_t)name->key.uid, "kind",
                     publisher ? name_kind_text(name->value.kind) : NULL, "client",
                     publisher ? json_integer((json_int_t)publisher->id) : json_null(), "pid",
                     publisher ? json_integer(publisher->pid) : json_null(), "job",
                     json_text_or_null(publisher ? publisher->job : NULL), "waiting", waiting);
}

static bool may_list(const struct client *asker, const struct name *name)
{
    return asker->arrived_on->admin ||
           (asker->uid == name->key.uid && !strcmp(asker->arrived_on->name, name->key.socket));
}

/* Tokens and addresses give access, so they are never shown. */
json_t *names_report(const struct client *asker)
{
    json_t *rows = json_array();
    json_int_t omitted = 0;
    for (const struct name *name = asker->node->names.table; name; name = name->hh.next) {
        if (!may_list(asker, name))
            continue;
        if (json_array_size(rows) < REPORT_ROWS_MAX)
            json_array_append_new(rows, describe_name(name));
        else
            omitted++;
    }
    return json_pack("{so sI}", "names", rows, "omitted", omitted);
}
