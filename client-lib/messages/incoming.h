/* A message of several records, from its envelope until its receive ends. */
#pragma once

#include "client-lib/messages/receive.h"

struct incoming {
    struct arrival arrival;
    uint32_t id;
    enum cause failure, cancelled_by;
    bool listed;   /* in its peer's table: its sender has more to say */
    bool accepted; /* its bytes may come */
    bool copied;   /* they are to come as a planned copy */
    struct receive *receive;
    uint64_t expected, got; /* of its bytes */
    uint8_t *shadow;        /* where they go before the match, and on their way to a GPU */
    uint64_t room;          /* in the shadow, or else in the receive's buffers */
    struct ferry_job delivery;
    struct exposure *exposure;
    const char *obstacle; /* why it is accepted for fragments once its exposure has ended */
    struct alarm grace;
    UT_hash_handle hh;
};

_Static_assert(sizeof(struct incoming) + 4 * sizeof(size_t) <= PUSH_OVERHEAD, "its sender pays for it");

static inline struct incoming *incoming_of(struct arrival *arrival)
{
    return container_of(arrival, struct incoming, arrival);
}

/* Matches or keeps a pushed or offered message. False without memory, when nothing has been done. */
bool incoming_begin(const struct arrival *arrival, uint32_t id);
struct incoming *incoming_find(struct peer *peer, uint32_t id);
void incoming_match(struct incoming *incoming, struct receive *receive);
/* For one that has no receive. */
void incoming_free(struct incoming *incoming);

/* These are false if the record makes no sense. */
bool incoming_take_fragment(struct incoming *incoming, const void *bytes, uint32_t count);
bool incoming_take_outcome(struct incoming *incoming, bool placed);

/* Tells the sender to begin. The record's flags, regions and what follows them are the caller's. */
void incoming_accept(struct incoming *incoming, struct accept_record *record, uint32_t bytes);
/* Its exposure has ended. */
void incoming_unexposed(struct incoming *incoming);

void incoming_fail(struct incoming *incoming, enum cause cause, bool tell_sender);
void incoming_cancel(struct incoming *incoming, enum cause cause);
/* Those that have a receive; and all, if the pair has ended. */
void incoming_fail_all(struct peer *peer, enum cause cause);
