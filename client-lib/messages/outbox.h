/* Who may write into a pair next, and the credit that the two sides give each other. */
#pragma once

#include "client-lib/messages/endpoint.h"

/* Writes what waits, as far as there is room. */
void outbox_pump(struct peer *peer);
/* Writes a short record that needs no credit, now or ahead of every send. Without a pair it does nothing. */
void outbox_note(struct peer *peer, const void *record, uint32_t bytes);
void outbox_stop(struct peer *peer, enum record_kind kind, uint32_t id, enum cause cause);
void outbox_empty(struct peer *peer);

static inline bool outbox_has_work(const struct peer *peer)
{
    return peer->credit_due || !list_empty(&peer->queue) || !list_empty(&peer->streams) ||
           !list_empty(&peer->notes);
}

static inline uint64_t credit_left(const struct peer *peer, enum credit kind)
{
    return peer->allowances[kind].limit - peer->allowances[kind].used;
}

/* Credit is returned in large steps, which shrink as the sender runs short. */
static inline void credit_review(struct peer *peer, enum credit kind)
{
    const struct account *account = &peer->accounts[kind];
    uint64_t untold = account->released + account->window - account->limit;
    if (unlikely(2 * untold > account->limit - account->taken))
        peer->credit_due = true;
}

/* Both leave it to the caller to pump. credit_take is false if the sender has gone beyond its limit. */
static inline bool credit_take(struct peer *peer, enum credit kind, uint64_t amount)
{
    struct account *account = &peer->accounts[kind];
    if (unlikely(amount > account->limit - account->taken))
        return false;
    account->taken += amount;
    credit_review(peer, kind);
    return true;
}

static inline void credit_release(struct peer *peer, enum credit kind, uint64_t amount)
{
    peer->accounts[kind].released += amount;
    credit_review(peer, kind);
}

/* Both at once, for a message that is not kept. */
static inline bool credit_pass(struct peer *peer, enum credit kind, uint64_t amount)
{
    struct account *account = &peer->accounts[kind];
    if (unlikely(amount > account->limit - account->taken))
        return false;
    account->taken += amount;
    credit_release(peer, kind, amount);
    return true;
}
