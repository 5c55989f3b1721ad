#include "daemon/control/client.h"

#include "daemon/base/log.h"
#include "daemon/control/call.h"
#include "daemon/control/control.h"
#include "daemon/control/listener.h"
#include "daemon/control/socket.h"
#include "daemon/engine/flow.h"
#include "daemon/monitor/monitor.h"
#include "daemon/pairs/pairs.h"
#include "proto/text.h"

#define SPARE_CONNECTIONS 1024U /* beyond CLIENTS_MAX, for gpurdmactl and for telling a client why not */
#define GREETING_LIMIT (30 * SECOND)

void client_unref(struct client *client)
{
    if (--client->refs)
        return;
    staged_free(client);
    flows_free(client);
    tenant_put(client->tenant);
    free(client->handles.table);
    free(client);
}

int client_charge(struct client *client, enum quota quota, uint64_t amount, struct failure *failure)
{
    int status = tenant_afford(client->tenant, quota, amount, failure);
    if (status == 0) {
        tenant_charge(client->tenant, quota, amount);
        client->charged[quota] += amount;
    }
    return status;
}

static bool is_released(const struct client *client)
{
    const struct region *bounce = client->staged.slots.region;
    return !client->intake.running_count && !client->unreleased && !client->lease_count &&
           !client->disposals && (!bounce || bounce->released);
}

/* Without them, a library would wait for this daemon's death. */
static bool say_last_words(struct client *client)
{
    Ctl__Reply reply = CTL__REPLY__INIT;
    Ctl__Goodbye goodbye = CTL__GOODBYE__INIT;
    if (client->close_serial) {
        reply.serial = client->close_serial;
    } else {
        goodbye.wait_ms =
            client->node->stopping ? (uint32_t)(client->node->options.restart_wait / MILLISECOND) : 0;
        goodbye.kicked = client->kicked;
        reply.goodbye = &goodbye;
    }
    return socket_hang_up(client, &reply);
}

static void look_again(struct timer *timer)
{
    engine_changed(container_of(timer, struct client, greeting)->node);
}

static void finish_closing(struct waiter *waiter)
{
    struct client *client = container_of(waiter, struct client, farewell);
    struct node *node = client->node;
    /* A registration that is under way may be pinning the bounce slots, and nothing else can use them now. */
    if (!client->registering && !client->unreleased)
        staging_close(&client->staged.slots, CAUSE_OWNER_GONE);
    if (client->registering || !is_released(client)) {
        engine_wait(node, waiter);
        return;
    }
    if (!say_last_words(client)) {
        client->greeting.fire = look_again;
        timer_set(node, &client->greeting, node->now + MESSAGE_RETRY_MS * MILLISECOND);
        engine_wait(node, waiter);
        return;
    }
    intake_close(client);
    for (unsigned quota = 0; quota < QUOTA_COUNT; quota++)
        tenant_refund(client->tenant, quota, client->charged[quota]);
    usage_retire(client);
    client->closed = true;
    task_cancel(&client->expulsion);
    timer_clear(node, &client->greeting);
    list_remove(&client->in_node);
    node->control->client_count--;
    engine_changed(node);
    client_unref(client);
}

void client_end_restating(struct client *client)
{
    if (!client->restating)
        return;
    client->restating = false;
    client->node->registry->restating_clients--;
    engine_changed(client->node);
}

void client_close(struct client *client, bool dead)
{
    struct node *node = client->node;
    if (client->closed)
        return;
    if (dead || node->stopping)
        staged_abandon(client, CAUSE_OWNER_GONE);
    if (client->closing)
        return;
    client->closing = true;
    client_end_restating(client);
    pairs_close_client(client);
    pending_drop_all(client);
    deposits_drop_client(client);
    names_drop_client(client);
    transfers_abort(node, &(struct transfer_match){.client = client}, CAUSE_CANCELLED);
    for (uint32_t number = 1; number < client->handles.capacity; number++) {
        struct handle *handle = handle_find(&client->handles, number);
        if (handle && handle->own)
            region_close(handle->own, CAUSE_OWNER_GONE);
        if (handle)
            handle_remove(&client->handles, number);
    }
    list_for_each (struct lease, lease, &client->leases, in_client)
        lease_close(lease);
    engine_wait(node, &client->farewell);
    engine_changed(node);
}

static void close_expelled(struct task *task)
{
    client_close(container_of(task, struct client, expulsion), true);
}

void client_expel(struct client *client, const char *why)
{
    if (client->expelled || client->closed)
        return;
    log_with(LOG_LEVEL_WARNING, LOG_CLIENT(client), "client %llu (pid %d, job '%s') is disconnected: %s",
             (unsigned long long)client->id, (int)client->pid, client->job, why);
    client->expelled = true;
    control_post(client->node, &client->expulsion);
}

static void expel_silent(struct timer *timer)
{
    client_expel(container_of(timer, struct client, greeting), "it connected and said nothing");
}

static struct client *allocate(struct node *node)
{
    struct client *client = calloc(1, sizeof(*client));
    if (!client)
        return NULL;
    client->node = node;
    client->refs = 1;
    client->id = ++node->control->last_client_id;
    list_init(&client->pending);
    list_init(&client->grants);
    list_init(&client->leases);
    list_init(&client->deposits);
    list_init(&client->transfers);
    list_init(&client->ports);
    names_init_client(client);
    strand_init(&client->file_work, node);
    strand_init(&client->closing_work, node);
    waiter_init(&client->farewell, finish_closing);
    task_init(&client->expulsion, close_expelled);
    staged_init(client);
    return client;
}

struct client *client_new(struct node *node, struct listening *arrived_on, pid_t pid, uid_t uid)
{
    if (node->control->client_count >= CLIENTS_MAX + SPARE_CONNECTIONS && !arrived_on->admin)
        return NULL;
    struct tenant *tenant = tenant_get(node, arrived_on, uid);
    struct client *client = tenant ? allocate(node) : NULL;
    if (!client) {
        tenant_put(tenant);
        return NULL;
    }
    client->tenant = tenant;
    client->arrived_on = arrived_on;
    client->pid = pid;
    client->uid = uid;
    client->greeting.fire = expel_silent;
    timer_set(node, &client->greeting, node->now + GREETING_LIMIT);
    list_append(&node->clients, &client->in_node);
    node->control->client_count++;
    return client;
}

struct client *client_new_proxy(struct node *node, const char *address)
{
    struct client *client = allocate(node);
    if (client)
        text_clean(client->job, sizeof(client->job), address);
    return client;
}
