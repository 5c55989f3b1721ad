#include <inttypes.h>

#include "client-lib/messages/endpoint.h"
#include "client-lib/messages/pipe.h"

#define PEERS_MAX (1U << 24)
#define DEPARTED_MAX 1024

void peers_explain(const struct peers *peers, gpurdma_peer number, int *status)
{
    uint32_t index = (uint32_t)number - 1;
    if (number == GPURDMA_ANY_PEER)
        *status = fail(-EINVAL, "GPURDMA_ANY_PEER serves only receives and probes; name one peer");
    else if (index < peers->count && number >> 32 < peers->slots[index].generation)
        *status = fail(
            -EOWNERDEAD,
            "peer %#" PRIx64 " is long gone, or was forgotten; gpurdma_peer_of keeps a number valid", number);
    else
        *status = fail(-EINVAL,
                       "this endpoint has no peer %#" PRIx64 "; take the number from its own gpurdma_peer_of "
                       "or completions",
                       number);
}

static bool have_free_slot(struct peers *peers)
{
    if (peers->first_free)
        return true;
    if (peers->count == peers->capacity) {
        uint32_t capacity = MAX(2 * peers->capacity, 16);
        struct peer_slot *slots =
            capacity <= PEERS_MAX ? reallocarray(peers->slots, capacity, sizeof(*slots)) : NULL;
        if (!slots)
            return false;
        peers->slots = slots;
        peers->capacity = capacity;
    }
    peers->slots[peers->count++] = (struct peer_slot){0};
    peers->first_free = peers->count;
    return true;
}

static struct peer *add(gpurdma_endpoint *endpoint, const struct gpurdma_address *address)
{
    struct peers *peers = &endpoint->peers;
    struct peer *peer = have_free_slot(peers) ? malloc(sizeof(*peer)) : NULL;
    if (!peer)
        return NULL;
    struct peer_slot *slot = &peers->slots[peers->first_free - 1];
    *peer = (struct peer){.endpoint = endpoint,
                          .number = (uint64_t)slot->generation << 32 | peers->first_free,
                          .address = *address};
    HASH_ADD(hh, peers->by_address, address, sizeof(*address), peer);
    if (!peer->hh.tbl) {
        free(peer);
        return NULL;
    }
    struct list *lists[] = {&peer->queue,       &peer->delivering, &peer->streams, &peer->notes,
                            &peer->unconfirmed, &peer->unpumped,   &peer->departed};
    for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
        list_init(lists[i]);
    slot->peer = peer;
    peers->first_free = slot->next_free;
    return peer;
}

struct peer *peers_get(gpurdma_endpoint *endpoint, const struct gpurdma_address *address)
{
    struct peer *peer;
    HASH_FIND(hh, endpoint->peers.by_address, address, sizeof(*address), peer);
    return peer ?: add(endpoint, address);
}

static void discard(struct peers *peers, struct peer *peer)
{
    struct peer_slot *slot = &peers->slots[(uint32_t)peer->number - 1];
    *slot = (struct peer_slot){.generation = slot->generation + 1, .next_free = peers->first_free};
    peers->first_free = (uint32_t)peer->number;
    HASH_DELETE(hh, peers->by_address, peer); // NOLINT(clang-analyzer-core.NullDereference)
    pipe_free(peer->pipe);
    free(peer);
}

void peers_free(struct peers *peers)
{
    for (uint32_t i = 0; i < peers->count; i++)
        if (peers->slots[i].peer)
            discard(peers, peers->slots[i].peer);
    free(peers->slots);
}

void peer_review(struct peer *peer)
{
    struct peers *peers = &peer->endpoint->peers;
    peers->departed_count -= !list_empty(&peer->departed);
    list_remove(&peer->departed);
    if (peer->pair || peer->named || peer->users)
        return;
    if (peers->departed_count == DEPARTED_MAX)
        discard(peers, list_pop(&peers->departed, struct peer, departed));
    else
        peers->departed_count++;
    list_append(&peers->departed, &peer->departed);
}

int gpurdma_peer_of(gpurdma_endpoint *endpoint, const struct gpurdma_address *address, gpurdma_peer *peer)
{
    int status = endpoint_check(endpoint);
    if (status < 0)
        return status;
    if (!address || !peer)
        return fail_null(address ? "peer" : "address");
    if ((status = address_check(address)) < 0)
        return status;
    progress_lock(endpoint->progress);
    struct peer *found = peers_get(endpoint, address);
    if (found) {
        found->named = true;
        peer_review(found);
        *peer = found->number;
    }
    progress_unlock(endpoint->progress);
    return found ? 0 : fail_memory();
}

int gpurdma_peer_address(gpurdma_endpoint *endpoint, gpurdma_peer peer, struct gpurdma_address *address)
{
    int status = endpoint_check(endpoint);
    if (status < 0)
        return status;
    if (!address)
        return fail_null("address");
    progress_lock(endpoint->progress);
    const struct peer *found = peers_find(&endpoint->peers, peer);
    if (found)
        *address = found->address;
    else
        status = peers_refuse(&endpoint->peers, peer);
    progress_unlock(endpoint->progress);
    return status;
}

int gpurdma_peer_forget(gpurdma_endpoint *endpoint, gpurdma_peer peer)
{
    int status = endpoint_check(endpoint);
    if (status < 0)
        return status;
    progress_lock(endpoint->progress);
    struct peer *found = peers_find(&endpoint->peers, peer);
    if (found) {
        found->named = false;
        peer_review(found);
    } else {
        status = peers_refuse(&endpoint->peers, peer);
    }
    progress_unlock(endpoint->progress);
    return status;
}
