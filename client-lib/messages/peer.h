/* What an endpoint knows of another, and the numbers by which the program names those. */
#pragma once

#include "client-lib/messages/records.h"
#include "client-lib/pairs/pair.h"
#include "client-lib/progress/local.h"
#include "proto/hash.h"

/* What this side may send, and has sent. */
struct allowance {
    uint64_t used, limit;
};

/* What the other side has sent, how much of that is out of the way, the limit that it has been told, and how
 * far ahead that is kept. */
struct account {
    uint64_t taken, released, limit, window;
};

enum gap { GAP_SENDS = 1, GAP_PUTS = 2, GAP_GETS = 4 };

struct peer {
    gpurdma_endpoint *endpoint;
    struct pair *pair; /* NULL before the first need, and once it has ended */
    gpurdma_peer number;

    /* These begin anew with each pair. */
    struct list queue;      /* sends that have not begun */
    struct list delivering; /* sends that are written, in that order */
    struct list streams;    /* long sends that have something to write */
    struct list notes;      /* records that found no room */
    struct allowance allowances[CREDIT_KINDS];
    struct account accounts[CREDIT_KINDS];
    bool credit_due, greeted;
    bool heard;  /* a message has come since the last send */
    bool chatty; /* an answer to the last send is expected, which will bring word of delivery */
    uint8_t doubts, next_doubts;       /* for how many sends none is expected, after one that did not come */
    struct list unconfirmed, unpumped; /* in the endpoint's lists */
    uint64_t promised, piped;          /* the ends of the last buffered send and of the pipe's last bytes */
    uint32_t interruptions, next_id;
    struct departure *departures; /* by id */
    struct incoming *incoming;

    uint32_t session;  /* counts its pairs */
    uint32_t troubles; /* counts their interruptions and ends */
    enum cause trouble;
    bool gone; /* for good, by that trouble */
    bool named;
    uint8_t open_gaps; /* that its last pair has left */
    uint8_t gaps;      /* that a later pair has crossed, and the program has yet to hear of */
    uint32_t posted;   /* receives from it alone */
    uint32_t users;    /* messages, and unread bytes of its pipe, that outlast the pair */
    struct pipe *pipe;
    struct list departed;
    struct gpurdma_address address;
    UT_hash_handle hh;
};

struct peer_slot {
    struct peer *peer;
    uint32_t generation, next_free;
};

/* A number is a slot's generation, then its index plus one. */
struct peers {
    struct peer_slot *slots;
    uint32_t count, capacity, first_free;
    struct peer *by_address;
    struct list departed; /* the latest of those that nothing refers to, but perhaps a completion */
    uint32_t departed_count;
};

static inline struct peer *peers_find(const struct peers *peers, gpurdma_peer number)
{
    uint32_t index = (uint32_t)number - 1;
    struct peer *peer = index < peers->count ? peers->slots[index].peer : NULL;
    return peer && peer->number == number ? peer : NULL;
}

/* Sets the last error for a number that peers_find does not know. */
void peers_explain(const struct peers *peers, gpurdma_peer number, int *status) __attribute__((cold));

static inline int peers_refuse(const struct peers *peers, gpurdma_peer number)
{
    int status;
    peers_explain(peers, number, &status);
    return status < 0 ? status : -EINVAL;
}

/* Finds or adds one. NULL without memory. */
struct peer *peers_get(gpurdma_endpoint *endpoint, const struct gpurdma_address *address);
void peers_free(struct peers *peers);
/* Call when its pair, name or users have come or gone. It may free another peer that is long gone. */
void peer_review(struct peer *peer);

static inline void peer_unuse(struct peer *peer)
{
    if (--peer->users == 0 && unlikely(!peer->pair))
        peer_review(peer);
}

/* True once for each gap. */
static inline bool peer_take_gap(struct peer *peer, enum gap gap)
{
    bool unheard = peer->gaps & gap;
    peer->gaps &= ~gap;
    return unheard;
}

/* contact.c: the life of its pair. */

/* Gives it a pair, unless it has one or is gone. Sets the last error. */
int peer_connect(struct peer *peer);
void peer_adopt(struct peer *peer, struct pair *pair);
/* Fails all that waits for it. The pair goes on. */
void peer_interrupt(struct peer *peer, enum cause cause);
void peer_end(struct peer *peer, enum cause cause);

/* Ends a request with an error that names the peer; `what` reads "send to". */
void peer_fail(const struct peer *peer, struct local *local, enum cause cause, const char *what);
/* The same for a call, with the peer's latest trouble. */
int peer_fail_call(const struct peer *peer, enum cause cause, const char *what);
