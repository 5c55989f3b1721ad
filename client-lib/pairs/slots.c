/* Pairs with other nodes. Each has a slot of the port's memory, whose rings the daemons mirror. */
#include <fcntl.h>
#include <stdlib.h>

#include "client-lib/pairs/port.h"
#include "proto/shm.h"

int slot_open(struct pair_state *state)
{
    struct port *port = state->port;
    if (!port->slots && !(port->slots = calloc(PORT_SLOTS, sizeof(void *))))
        return fail_memory();
    while (port->slots[port->first_free])
        port->first_free++;
    state->slot = port->first_free;
    struct pair_words *words = pair_map(port->memory, slot_offset(state->slot));
    if (!words)
        return fail_system(errno, "map a pair's rings");
    pair_use(state, words, RING_OUT, RING_IN);
    port->slots[state->slot] = state;
    port->slots_used = MAX(port->slots_used, state->slot + 1);
    shared_store(&port->words->slots_used, port->slots_used);

    uint64_t nonce;
    random_fill(&nonce, sizeof(nonce));
    words->mirror.address = state->address;
    shared_publish(&words->mirror.nonce, nonce | 1);
    slot_mark(state);
    return 0;
}

void slot_refresh(void *owner, uint32_t slot)
{
    struct port *port = owner;
    struct pair_state *state = slot < port->slots_used ? port->slots[slot] : NULL;
    if (!state)
        return;
    struct pair *pair = &state->pair;
    const struct mirror_words *mirror = &state->words->mirror;
    enum cause ended = shared_load(&mirror->ended); /* first, since the other words are final by then */
    if (state->closed && ended)
        pair_free(state);
    else if (!state->closed && !state->ending) {
        uint64_t delivered = shared_load(&mirror->delivered);
        uint32_t interruptions = shared_load(&mirror->interruptions);
        state->news |= delivered != pair->delivered || interruptions != state->interruptions_seen;
        pair->in.limit = shared_load(&pair->in.words->written);
        pair->delivered = delivered;
        if (interruptions != state->interruptions_seen) {
            state->interruptions_seen = interruptions;
            pair->interruptions++;
            pair->interrupted_by = shared_load(&mirror->interrupted_by);
        }
        port_watch(state);
        if (ended)
            pair_end(state, ended);
    }
}

void slot_close(struct pair_state *state, enum cause cause)
{
    if (state->words->mirror.closed)
        return;
    shared_publish(&state->words->mirror.closed, cause);
    slot_mark(state);
}

/* When the whole port closes, its slots stay as they are for the daemon to finish. */
void slot_free(struct pair_state *state)
{
    struct port *port = state->port;
    port->slots[state->slot] = NULL;
    port->first_free = MIN(port->first_free, state->slot);
    if (port->words->closed)
        return;
    shared_store(&state->words->mirror.nonce, 0);
    if (fallocate(port->memory, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)slot_offset(state->slot),
                  PAIR_BYTES) < 0)
        memset(state->words, 0, sizeof(*state->words));
}
