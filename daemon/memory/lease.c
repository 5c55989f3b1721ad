#include "daemon/control/client.h"
#include "daemon/engine/transfer.h"
#include "daemon/memory/grant.h"
#include "daemon/remote/holder.h"

static struct lease *find_any(struct node *node, uint64_t id)
{
    struct lease *lease;
    HASH_FIND(hh, node->registry->leases, &id, sizeof(id), lease);
    return lease;
}

struct lease *lease_find(struct client *client, uint64_t id)
{
    struct lease *lease = find_any(client->node, id);
    return lease && lease->client == client ? lease : NULL;
}

static void finish_closing(struct waiter *waiter)
{
    struct lease *lease = container_of(waiter, struct lease, closing);
    struct node *node = lease->client->node;
    if (!gate_is_quiet(&lease->gate)) {
        engine_wait(node, waiter);
        return;
    }
    HASH_DEL(node->registry->leases, lease);
    list_remove(&lease->in_client);
    lease->client->lease_count--;
    free(lease);
    engine_changed(node);
}

enum cause lease_open(struct client *client, uint64_t id)
{
    struct lease *lease = find_any(client->node, id);
    if (lease)
        return lease->client == client && !lease->gate.closed ? CAUSE_NONE : CAUSE_INVALID;
    if (!id)
        return CAUSE_INVALID;
    if (client->lease_count == CLIENT_LEASES_MAX)
        return CAUSE_QUOTA;
    if (!(lease = calloc(1, sizeof(*lease))))
        return CAUSE_NO_MEMORY;
    lease->id = id;
    lease->client = client;
    gate_init(&lease->gate);
    waiter_init(&lease->closing, finish_closing);
    HASH_ADD(hh, client->node->registry->leases, id, sizeof(lease->id), lease);
    if (!lease->hh.tbl) {
        free(lease);
        return CAUSE_NO_MEMORY;
    }
    list_append(&client->leases, &lease->in_client);
    client->lease_count++;
    return CAUSE_NONE;
}

void lease_close(struct lease *lease)
{
    if (lease->gate.closed)
        return;
    struct node *node = lease->client->node;
    lease->gate.closed = CAUSE_LEASE_CLOSED;
    transfers_abort(node, &(struct transfer_match){.lease = lease->id, .lease_owner = lease->client},
                    CAUSE_LEASE_CLOSED);
    holders_drain(&lease->gate);
    engine_wait(node, &lease->closing);
    engine_changed(node);
}
