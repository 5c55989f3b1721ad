/* Descriptors that a client leaves under a secret, for other clients of its tenant to fetch. */
#include <string.h>
#include <unistd.h>

#include "daemon/control/call.h"
#include "daemon/control/control.h"
#include "daemon/control/disposal.h"
#include "daemon/control/socket.h"
#include "proto/hash.h"

#define SECRET_BYTES 16
#define DEPOSIT_DESCRIPTORS_MAX 64U
#define CLIENT_DEPOSITED_MAX 1024U

struct deposit_key {
    const struct tenant *tenant;
    uint8_t secret[SECRET_BYTES];
};

struct deposit {
    UT_hash_handle hh;
    struct deposit_key key;
    struct client *owner;
    struct list in_client;
    size_t count;
    int fds[];
};

static struct deposit_key key_of(const struct client *client, const Ctl__Deposit *body)
{
    struct deposit_key key = {.tenant = client->tenant};
    memcpy(key.secret, body->secret.data, SECRET_BYTES);
    return key;
}

static struct deposit *find(const struct client *client, const Ctl__Deposit *body)
{
    struct deposit_key key = key_of(client, body);
    struct deposit *deposit;
    HASH_FIND(hh, client->node->control->deposits, &key, sizeof(key), deposit);
    return deposit;
}

static void withdraw(struct deposit *deposit)
{
    struct client *owner = deposit->owner;
    HASH_DEL(owner->node->control->deposits, deposit); // NOLINT(clang-analyzer-*): it cannot follow uthash
    list_remove(&deposit->in_client);
    owner->deposited -= deposit->count;
    owner->descriptors -= deposit->count;
    tenant_refund(owner->tenant, QUOTA_DESCRIPTORS, deposit->count);
    for (size_t i = 0; i < deposit->count; i++)
        close(deposit->fds[i]);
    free(deposit);
}

static int check_deposit(const struct call *call, struct failure *failure)
{
    const struct client *client = call->client;
    size_t count = call->message->fd_count;
    if (count > DEPOSIT_DESCRIPTORS_MAX || client->deposited + count > CLIENT_DEPOSITED_MAX ||
        client->descriptors + count > client->node->control->descriptors_each)
        return failure_set(
            failure, CAUSE_QUOTA,
            "the daemon holds too many descriptors for this client's groups; close some groups, "
            "or raise its LimitNOFILE=");
    for (size_t i = 0; i < count; i++)
        if (!descriptor_is_plain(call->message->fds[i])) /* a socket could keep its own client alive */
            return failure_set(failure, CAUSE_INVALID, "only memory and eventfds can be deposited");
    return tenant_afford(client->tenant, QUOTA_DESCRIPTORS, count, failure);
}

static void keep(const struct call *call, struct failure *failure)
{
    struct client *client = call->client;
    size_t count = call->message->fd_count;
    struct deposit *deposit = calloc(1, sizeof(*deposit) + count * sizeof(int));
    if (deposit) {
        deposit->key = key_of(client, call->body->deposit);
        HASH_ADD(hh, client->node->control->deposits, key, sizeof(deposit->key), deposit);
    }
    if (!deposit || !deposit->hh.tbl) {
        free(deposit);
        failure_set(failure, CAUSE_NO_MEMORY, "%s", cause_text(CAUSE_NO_MEMORY));
        return;
    }
    deposit->owner = client;
    for (; deposit->count < count; deposit->count++)
        deposit->fds[deposit->count] = message_take_fd(call->message, deposit->count);
    list_append(&client->deposits, &deposit->in_client);
    client->deposited += count;
    client->descriptors += count;
    tenant_charge(client->tenant, QUOTA_DESCRIPTORS, count);
}

void call_deposit(const struct call *call)
{
    if (call->body->deposit->secret.len != SECRET_BYTES) {
        reply_cause(call->client, call->serial, CAUSE_INVALID);
        return;
    }
    struct deposit *deposit = find(call->client, call->body->deposit);
    struct failure failure = {0};
    if (call->message->fd_count == 0) {
        if (deposit && deposit->owner == call->client)
            withdraw(deposit);
    } else if (deposit) {
        failure_set(&failure, CAUSE_NAME_TAKEN, "the secret names a deposit already; draw a new one");
    } else if (check_deposit(call, &failure) == 0) {
        keep(call, &failure);
    }
    reply_failure(call->client, call->serial, &failure);
}

void call_fetch(const struct call *call)
{
    const Ctl__Deposit *body = call->body->fetch;
    const struct deposit *deposit = body->secret.len == SECRET_BYTES ? find(call->client, body) : NULL;
    if (!deposit) {
        struct failure failure;
        failure_set(&failure, CAUSE_NAME_UNKNOWN,
                    "the daemon has no such deposit for this tenant; only ranks of one user on one socket "
                    "share memory");
        reply_failure(call->client, call->serial, &failure);
        return;
    }
    Ctl__Reply reply = CTL__REPLY__INIT;
    reply.serial = call->serial;
    socket_send(call->client, &reply, deposit->fds, deposit->count);
}

void deposits_drop_client(struct client *client)
{
    list_for_each (struct deposit, deposit, &client->deposits, in_client)
        withdraw(deposit);
}
