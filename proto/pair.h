/* What a pair of endpoints, and a port and its daemon, share in memory and tell each other. See
 * docs/pairs.md. */
#pragma once

#include <stdalign.h>

#include "proto/address.h"

#define PAIR_VERSION 1
#define PAIR_RING_BYTES (256 * KIB)
#define PAIR_RECORD_MAX (64 * KIB)

/* A record is a head and its bytes. Positions count bytes, and never wrap. */
#define RECORD_HEAD_BYTES 8

/* The stamp tells a record from what an earlier lap has left in its place. */
static inline uint32_t record_stamp(uint64_t position)
{
    return (uint32_t)(position >> 3) | 1U << 31;
}

static inline uint64_t record_head(uint64_t position, uint32_t bytes)
{
    return (uint64_t)record_stamp(position) << 32 | bytes;
}

/* Words lie on lines by who writes them and how often. */
struct ring_words {
    alignas(128) uint64_t written;  /* mirrored rings only; on one node the stamps tell */
    alignas(128) uint64_t consumed; /* published lazily */
};

/* One of two libraries on a node. */
struct side_words {
    alignas(128) uint64_t asleep; /* it wants a byte on the pair's socket for any news */
    uint32_t joined;              /* its ring may be read, and it reads the other */
    uint32_t closed;              /* a cause */
};

/* A pair with another node. It is all that a restarted daemon needs to go on. */
struct mirror_words {
    /* The library's. */
    alignas(128) uint64_t nonce; /* tells this pair from others of the same addresses; 0 in a free slot */
    uint64_t urged;              /* somebody waits for the delivery up to here */
    uint32_t closed;             /* a cause */
    struct endpoint_address address;
    /* The daemon's. */
    alignas(128) uint64_t their_nonce;
    uint64_t delivered;
    uint32_t interruptions, interrupted_by;
    uint32_t ended; /* a cause; the daemon touches the slot no more */
};

enum { RING_OUT, RING_IN }; /* of a mirrored pair; on one node, side n writes ring n */

/* A pair's memory: these words, and then two rings. */
struct pair_words {
    struct ring_words rings[2];
    struct side_words sides[2];
    struct mirror_words mirror;
};

#define PAIR_WORDS_BYTES (64 * KIB) /* the largest page */
#define PAIR_BYTES (PAIR_WORDS_BYTES + 2 * PAIR_RING_BYTES)
#define PORT_SLOTS 8192U

/* Slots that want attention. One side marks, and the other takes. */
struct slot_set {
    alignas(128) uint64_t summary[PORT_SLOTS / 64 / 64];
    uint64_t taker_asleep; /* it wants a NOTE_BELL */
    uint64_t bits[PORT_SLOTS / 64];
};

/* A port's memory, which only its library and the daemon map: these words, and then a slot of PAIR_BYTES for
 * each pair with another node. It is sparse. */
struct port_words {
    struct slot_set work, news; /* for the daemon, and for the library */
    uint32_t notes;             /* set with each note to the library, which need not ask the socket */
    uint32_t slots_used;
    uint32_t closed;
};

static inline uint64_t slot_offset(uint32_t slot)
{
    return PAIR_WORDS_BYTES + slot * PAIR_BYTES;
}

#define PORT_BYTES slot_offset(PORT_SLOTS)

#define shared_load(word) __atomic_load_n(word, __ATOMIC_ACQUIRE)
#define shared_store(word, value) __atomic_store_n(word, value, __ATOMIC_RELEASE)
/* Also orders the store before later loads, as both sides of a wake-up must. */
#define shared_publish(word, value) ((void)__atomic_exchange_n(word, value, __ATOMIC_SEQ_CST))
#define shared_check(word) __atomic_load_n(word, __ATOMIC_SEQ_CST)

static inline bool claim_wake(uint64_t *asleep)
{
    return unlikely(shared_check(asleep)) && __atomic_exchange_n(asleep, 0, __ATOMIC_SEQ_CST);
}

/* After a shared_publish. Returns whether the taker has to be woken. */
static inline bool slot_set_mark(struct slot_set *set, uint32_t slot)
{
    uint64_t bit = 1ULL << slot % 64;
    if (shared_check(&set->bits[slot / 64]) & bit)
        return false;
    __atomic_fetch_or(&set->bits[slot / 64], bit, __ATOMIC_SEQ_CST);
    __atomic_fetch_or(&set->summary[slot / 64 / 64], 1ULL << slot / 64 % 64, __ATOMIC_SEQ_CST);
    return claim_wake(&set->taker_asleep);
}

static inline bool slot_set_any(const struct slot_set *set)
{
    uint64_t any = 0;
    for (size_t i = 0; i < ARRAY_SIZE(set->summary); i++)
        any |= shared_check(&set->summary[i]);
    return any;
}

/* Unmarks each marked slot, and then visits it. */
void slot_set_take(struct slot_set *set, void (*visit)(void *owner, uint32_t slot), void *owner);
/* A daemon that crashed may have left the set half changed. The caller then visits every slot. */
void slot_set_clear(struct slot_set *set);

/* Notes cross a port's socket, which keeps their bounds. Any of them may be dropped when it is full. */
enum note_kind {
    NOTE_BELL = 1,
    NOTE_HELLO,   /* to the library, first: the port's own address, or a cause */
    NOTE_MEET,    /* to the daemon, repeated until answered: introduce me to this address of this node */
    NOTE_MEETING, /* to both: the pair's memory, its socket and, if there is one, the other's pidfd */
    NOTE_KNOCK,   /* to the library: this address of another node wants a pair */
    NOTE_REFUSAL, /* either way: there will be no pair with this address */
};

enum { MEETING_MEMORY, MEETING_SOCKET, MEETING_PROCESS, MEETING_FDS };

struct note {
    uint8_t kind, side;
    uint16_t cause;
    struct endpoint_address address;
};

/* Never blocks. Returns whether it was sent. */
bool note_send(int socket, const struct note *note, const int *fds, size_t fd_count);
