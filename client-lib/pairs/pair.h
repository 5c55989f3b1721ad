/* The transport under endpoints. A port is an endpoint's side of it, and a pair is a reliable, ordered pipe
 * of records in both directions between two ports. A port has at most one pair with any address.
 *
 * Everything here is under the progress lock and never waits, but for port_open and port_close. A port is no
 * driver: its owner's driver calls port_poll and port_arm. */
#pragma once

#include <gpurdma.h>

#include "proto/cause.h"
#include "proto/list.h"
#include "proto/pair.h"

#define ADDRESS_TEXT_MAX 96

struct port;

struct pair_half {
    uint8_t *data; /* mapped so that no record wraps */
    struct ring_words *words;
    uint64_t position;
    uint64_t limit; /* writing: the end of the room known; reading: of the bytes known, if mirrored */
    uint64_t told;  /* the position that the other side has been told */
};

struct pair {
    /* The transport's own. */
    struct pair_half out, in;
    struct side_words *other;
    uint64_t closed_at; /* what had been written when the other was seen to have closed */
    uint64_t *flushed;  /* where a flush stores its position, if only for the fence */
    /* While this word has these bits so, the other side will find new records without being told. */
    const uint64_t *attention;
    uint64_t attention_mask, attention_has;
    uint32_t alignment; /* of records, less one */

    /* For the owner to read. */
    bool on_this_node;
    /* The pair has ended for good: nothing more is delivered to the other side. It is set only once every
     * record from there has been consumed. */
    enum cause ended;
    /* Rises whenever the other node is found lost or crashed, and again and again while it stays away. The
     * owner should then fail what waits for it. The pair goes on when the node is back: no record is lost or
     * repeated. */
    uint32_t interruptions;
    enum cause interrupted_by;
    uint64_t delivered;             /* see pair_delivered */
    struct gpurdma_address address; /* the other side's, vouched for by the daemons */

    void
        *owner; /* the owner's own; NULL in a pair that the other side has begun, when it is first reported */
};

/* Without the lock; both wait for the daemon. port_open starts the progress thread, and sets the last error.
 * port_close frees every pair. What has been flushed is still delivered. */
int port_open(gpurdma_client *client, struct port **port);
void port_close(struct port *port);
const struct gpurdma_address *port_address(const struct port *port);

/* Fills in up to `max` pairs that have news, and returns how many. News is: it has a record to read
 * (reported until consumed), has room after a failed pair_reserve, has delivered more, is
 * interrupted, or has ended. Idle pairs cost nothing. */
unsigned port_poll(struct port *port, struct pair **news, unsigned max);
/* As a driver's arm: false if there is news already. */
bool port_arm(struct port *port);
/* While it is full, endpoints that ask for a new pair get -EDQUOT. */
void port_set_full(struct port *port, bool full);

/* The port's pair with this address, which may be its own, begun if there is none. Records may be written at
 * once; failure to reach the address shows as the pair's end or interruption. Sets the last error. */
int pair_connect(struct port *port, const struct gpurdma_address *address, struct pair **pair);
/* Frees a pair, and ends it for the other side if it has not ended. */
void pair_close(struct pair *pair);
/* The same for a port that is about to close, after which the daemon goes on delivering what was written. */
void pair_leave(struct pair *pair);
/* Ends a pair whose records make no sense, with CAUSE_PROTOCOL. Nothing more is read from it. */
void pair_break(struct pair *pair);

/* Returns 0, or sets the last error if the bytes are no address. Needs no lock. */
int address_check(const struct gpurdma_address *address);
/* "endpoint 1f3a9c on HOST:PORT", which does not give the address away. Returns `text`. Needs no lock. */
const char *address_describe(const struct gpurdma_address *address, char text[ADDRESS_TEXT_MAX]);

bool pair_find_room(struct pair *pair, uint64_t span);
void pair_return_room(struct pair *pair);
void pair_tell_other(struct pair *pair);

static inline uint64_t pair_span(const struct pair *pair, uint32_t bytes)
{
    return ((uint64_t)bytes + RECORD_HEAD_BYTES + pair->alignment) & ~(uint64_t)pair->alignment;
}

static inline uint64_t *pair_head(const struct pair_half *half)
{
    return (uint64_t *)(half->data + half->position % PAIR_RING_BYTES);
}

/* Room for a record of up to PAIR_RECORD_MAX bytes, aligned to 8, or NULL for now. On one node a record of up
 * to 56 bytes is one cache line; between nodes it costs its size, rounded up to 8, and 8 more. */
static inline void *pair_reserve(struct pair *pair, uint32_t bytes)
{
    uint64_t span = pair_span(pair, bytes);
    if (unlikely(pair->out.position + span > pair->out.limit) && !pair_find_room(pair, span))
        return NULL;
    return pair_head(&pair->out) + 1;
}

/* Ends the record, which may be shorter than was reserved. Returns its end, to compare with pair_delivered.
 */
static inline uint64_t pair_commit(struct pair *pair, uint32_t bytes)
{
    uint64_t *head = pair_head(&pair->out), value = record_head(pair->out.position, bytes);
    if (unlikely(shared_load(&pair->other->closed))) {
        pair->closed_at = MIN(pair->closed_at, pair->out.position);
        pair->delivered = MIN(pair->delivered, pair->closed_at);
    }
    pair->out.position += pair_span(pair, bytes);
    /* The reader looks there next, and old payload must not pass for a head. */
    uint64_t *next = pair_head(&pair->out);
    if (pair->on_this_node && unlikely(*next >> 32 == record_stamp(pair->out.position)))
        *next = 0;
    __atomic_store_n(head, value, __ATOMIC_RELEASE);
    __builtin_prefetch(next + 8);
    return pair->out.position;
}

/* Sees to it that committed records travel, and wakes whoever must. It costs a fence, so once for a batch. */
static inline void pair_flush(struct pair *pair)
{
    uint64_t position = pair->out.position;
    pair->out.told = position;
    shared_publish(pair->flushed, position);
    if (unlikely((shared_check(pair->attention) & pair->attention_mask) != pair->attention_has))
        pair_tell_other(pair);
}

/* Records that end at or before this are in the receiver's memory. On one node that is so from their commit,
 * once the two have been introduced. Between nodes the word comes with reverse traffic, or after a few
 * round trips' time. */
static inline uint64_t pair_delivered(const struct pair *pair)
{
    return MIN(pair->delivered, pair->out.position);
}

/* Somebody is blocked until what has been flushed is delivered: asks for the word at once. That costs a frame
 * of its own, so it is not for every send. Repeats are free. */
void pair_urge(struct pair *pair);

/* The next record, or NULL. Its sender can still change it: copy fields out before checking them. */
static inline const void *pair_peek(struct pair *pair, uint32_t *bytes)
{
    if (pair->in.position >= pair->in.limit)
        return NULL;
    const uint64_t *head = pair_head(&pair->in);
    uint64_t value = __atomic_load_n(head, __ATOMIC_ACQUIRE);
    if (value >> 32 != record_stamp(pair->in.position) && pair->on_this_node)
        return NULL;
    if (unlikely(value - record_head(pair->in.position, 0) > PAIR_RECORD_MAX)) {
        pair_break(pair);
        return NULL;
    }
    if (unlikely(pair->in.position + pair_span(pair, (uint32_t)value) > pair->in.limit))
        return NULL; /* the rest is on its way */
    *bytes = (uint32_t)value;
    return head + 1;
}

/* Done with the record that pair_peek gave, with its size. */
static inline void pair_consume(struct pair *pair, uint32_t bytes)
{
    pair->in.position += pair_span(pair, bytes);
    if (unlikely(pair->in.position - pair->in.told >= PAIR_RING_BYTES / 4))
        pair_return_room(pair);
}
