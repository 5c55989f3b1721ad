/* A mirror's life, and what it reads from its library. Every word is read once and checked. */
#include "daemon/pairs/mirror.h"

#include <unistd.h>

#include "daemon/control/client.h"
#include "proto/shm.h"

#define CLIENT_MIRRORS_MAX 16384U

static void end_slot(struct port *port, uint32_t slot, struct pair_words *words, enum cause cause)
{
    shared_store(&words->mirror.ended, cause);
    port_announce(port, slot);
}

void mirror_free(struct mirror *mirror)
{
    struct port *port = mirror->port;
    trunk_remove(mirror);
    if (mirror->in_handles.tbl)
        HASH_DELETE(in_handles, port->node->pairs->by_handle, mirror);
    if (mirror->in_addresses.tbl)
        HASH_DELETE(in_addresses, port->by_address, mirror);
    if (mirror->in_slots.tbl)
        HASH_DELETE(in_slots, port->by_slot, mirror);
    if (port->client) {
        port->client->mirror_count--;
        tenant_refund(port->client->tenant, QUOTA_PINNED_BYTES, MIRROR_BYTES);
    }
    free(mirror);
    port_free_if_done(port);
}

void mirror_end(struct mirror *mirror, enum cause cause)
{
    struct pairs *pairs = mirror->port->node->pairs;
    if (mirror->arrived)
        pairs->ended[pairs->ended_count++ % ENDED_PAIRS_KEPT] =
            (struct ended_pair){mirror->nonce, mirror->their_nonce, mirror->arrived};
    end_slot(mirror->port, mirror->slot, mirror->words, cause);
    mirror_free(mirror);
}

/* If this entry is lost, the peer opens the pair again and hears the same. */
void mirror_close(struct mirror *mirror, enum cause cause)
{
    struct lane *lane = trunk_choose_lane(mirror->trunk->link);
    struct pair_opening end = {
        {ENTRY_END, .cause = (uint16_t)cause, .handle = mirror->their_handle, .arrived = mirror->arrived},
        .from_nonce = mirror->nonce,
        .from = mirror->port->address,
        .to = mirror->address};
    if (lane)
        send_entry(lane, &end.entry, sizeof(end));
    mirror_end(mirror, cause);
}

void mirror_interrupt(struct mirror *mirror, enum cause cause)
{
    struct mirror_words *words = &mirror->words->mirror;
    shared_store(&words->interrupted_by, cause);
    shared_store(&words->interruptions, shared_load(&words->interruptions) + 1);
    port_announce(mirror->port, mirror->slot);
}

/* Positions that are not the true ones harm only this pair. */
static enum cause read_slot(struct mirror *mirror)
{
    const struct pair_words *words = mirror->words;
    memcpy(&mirror->address, &words->mirror.address, sizeof(mirror->address));
    mirror->their_nonce = shared_load(&words->mirror.their_nonce);
    mirror->their_consumed = shared_load(&words->rings[RING_OUT].consumed);
    mirror->delivered = mirror->sent = mirror->written = shared_load(&words->mirror.delivered);
    mirror->arrived = shared_load(&words->rings[RING_IN].written);
    if (shared_load(&words->mirror.closed))
        return CAUSE_ENDPOINT_GONE;
    if (address_verify(&mirror->address) || address_is_on(&mirror->address, &mirror->port->node->id))
        return CAUSE_ADDRESS_DAMAGED;
    if (mirror->address.host_kind == HOST_NONE || !*mirror->port->node->advertise)
        return CAUSE_NOT_LISTENING;
    if ((mirror->delivered | mirror->arrived) % 8 || (mirror->delivered | mirror->arrived) >> 62 ||
        mirror->their_consumed > mirror->delivered)
        return CAUSE_PROTOCOL;
    const struct client *client = mirror->port->client;
    struct failure failure;
    return client->mirror_count < CLIENT_MIRRORS_MAX &&
                   tenant_afford(client->tenant, QUOTA_PINNED_BYTES, MIRROR_BYTES, &failure) == 0
               ? CAUSE_NONE
               : CAUSE_QUOTA;
}

static bool enter_tables(struct mirror *mirror)
{
    struct port *port = mirror->port;
    struct mirror *before;
    HASH_FIND(in_addresses, port->by_address, &mirror->address, sizeof(mirror->address), before);
    if (before)
        mirror_close(before, CAUSE_ENDPOINT_GONE);
    random_fill(&mirror->handle, sizeof(mirror->handle));
    mirror->handle |= 1;
    HASH_ADD(in_handles, port->node->pairs->by_handle, handle, sizeof(mirror->handle), mirror);
    HASH_ADD(in_addresses, port->by_address, address, sizeof(mirror->address), mirror);
    HASH_ADD(in_slots, port->by_slot, slot, sizeof(mirror->slot), mirror);
    port->client->mirror_count++;
    tenant_charge(port->client->tenant, QUOTA_PINNED_BYTES, MIRROR_BYTES);
    return mirror->in_handles.tbl && mirror->in_addresses.tbl && mirror->in_slots.tbl;
}

static struct mirror *adopt(struct port *port, uint32_t slot)
{
    struct pair_words *words = (struct pair_words *)((uint8_t *)port->words + slot_offset(slot));
    /* In this order, since the library may be freeing a slot that has ended. */
    uint64_t nonce = shared_load(&words->mirror.ended) ? 0 : shared_load(&words->mirror.nonce);
    if (!nonce)
        return NULL;
    struct mirror *mirror = malloc(sizeof(*mirror));
    if (mirror)
        *mirror = (struct mirror){.port = port, .words = words, .slot = slot, .nonce = nonce};
    enum cause cause = mirror ? read_slot(mirror) : CAUSE_NO_MEMORY;
    if (!cause)
        cause = trunk_add(mirror);
    if (cause == CAUSE_QUOTA)
        refuse_remote(port, &mirror->address, cause);
    if (cause) {
        free(mirror);
        end_slot(port, slot, words, cause);
        return NULL;
    }
    if (enter_tables(mirror))
        return mirror;
    mirror_end(mirror, CAUSE_NO_MEMORY);
    return NULL;
}

static void attend(struct mirror *mirror)
{
    const struct pair_words *words = mirror->words;
    uint32_t closed = shared_load(&words->mirror.closed);
    uint64_t urged = shared_load(&words->mirror.urged);
    uint64_t written = shared_load(&words->rings[RING_OUT].written);
    uint64_t consumed = shared_load(&words->rings[RING_IN].consumed);
    if (closed || written % 8 || written < mirror->written ||
        written - mirror->their_consumed > PAIR_RING_BYTES || consumed < mirror->consumed ||
        consumed > mirror->arrived) {
        mirror_close(mirror, closed == CAUSE_ENDPOINT_GONE ? CAUSE_ENDPOINT_GONE : CAUSE_PROTOCOL);
        return;
    }
    /* Once for each quarter of the ring, however often the library says so. */
    mirror->must_tell |= consumed / (PAIR_RING_BYTES / 4) != mirror->consumed / (PAIR_RING_BYTES / 4);
    mirror->consumed = consumed;
    mirror->written = written;
    mirror->urged = MIN(urged, written);
    trunk_schedule(mirror);
}

void mirror_attend(void *owner, uint32_t slot)
{
    struct port *port = owner;
    struct mirror *mirror;
    HASH_FIND(in_slots, port->by_slot, &slot, sizeof(slot), mirror);
    if (likely(mirror)) {
        attend(mirror);
    } else {
        port->fresh[slot / 64] |= 1ULL << slot % 64;
        port->has_fresh = true;
    }
}

/* Reading a hole would fill it, at the daemon's expense. */
void mirrors_adopt(struct port *port)
{
    if (likely(!port->has_fresh))
        return;
    port->has_fresh = false;
    off_t data = 0;
    for (uint32_t word = 0; word < ARRAY_SIZE(port->fresh); word++) {
        for (uint64_t *bits = &port->fresh[word]; *bits; *bits &= *bits - 1) {
            uint32_t slot = word * 64 + (uint32_t)__builtin_ctzll(*bits);
            off_t start = (off_t)slot_offset(slot);
            if (data >= 0 && data < start)
                data = lseek(port->memory, start, SEEK_DATA);
            struct mirror *mirror = data == start ? adopt(port, slot) : NULL;
            if (mirror)
                attend(mirror);
        }
    }
}
