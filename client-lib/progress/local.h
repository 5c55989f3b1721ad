/* Local requests: those that the library ends itself, and that take no slot of the daemon's rings. Their ids
 * are waited for, polled and cancelled like any other. Everything here is under the progress lock. */
#pragma once

#include <gpurdma.h>

#include "client-lib/requests.h"
#include "proto/heap.h"
#include "proto/list.h"

#define LOCAL_INDEX_BITS 20
#define LOCALS_MAX (1U << LOCAL_INDEX_BITS)
#define LOCAL_ID_BIT (1ULL << 62)
#define LOCAL_ROOM_BYTES 152
#define LOCAL_BYTES 256 /* four cache lines */

struct progress;

struct local {
    gpurdma_request id;
    void *context;
    /* Asks that it end soon, with CAUSE_CANCELLED or CAUSE_DEADLINE. It may be called more than once. */
    void (*cancel)(struct local *local, enum cause cause);
    struct list link; /* among the done, or by `next` among the free */
    struct local_deadline *deadline;
    char *text; /* see local_fail */
    uint16_t cause;
    uint8_t state, queue;
    bool reported;

    /* For its completion. They begin as zero. */
    uint8_t flags; /* GPURDMA_OUTCOME_UNKNOWN, GPURDMA_HAS_DATA */
    uint64_t bytes, message_bytes, tag, data;
    gpurdma_peer peer;

    /* The maker's own, not initialised, and valid until the request ends. */
    alignas(8) uint8_t room[LOCAL_ROOM_BYTES];
};

_Static_assert(sizeof(struct local) == LOCAL_BYTES, "each begins on a line");

/* Thousands of requests outgrow the cache, and are walked through lists. Any pointer into one will do. */
static inline void local_prefetch(const void *inside)
{
    uintptr_t start = (uintptr_t)inside & ~(uintptr_t)(LOCAL_BYTES - 1);
    __builtin_prefetch((void *)start, 1);
    __builtin_prefetch((void *)(start + 64), 1);
    __builtin_prefetch((void *)(start + 128), 1);
    __builtin_prefetch((void *)(start + 192), 1);
}

struct locals {
    struct local **blocks;
    uint32_t count;
    struct list *free; /* a stack, so that they are reused while in the cache */
    struct list done[RING_QUEUES];
    uint32_t unretired[RING_QUEUES];
    uint64_t armed_queues; /* whose descriptors are to be signalled */
    void *texts;           /* a tsearch tree */
    uint32_t text_count;
};

static inline bool request_is_local(gpurdma_request request)
{
    return request & LOCAL_ID_BIT;
}

/* local_begin and local_end are in progress.h. */

/* Takes back one whose id has not been given out. */
void local_discard(struct progress *progress, struct local *local);
/* As local_end, with a text that names the particulars and the remedy, for the completion and the last error.
 */
void local_fail(struct progress *progress, struct local *local, enum cause cause, const char *format, ...)
    __attribute__((format(printf, 4, 5), cold));

/* The rare halves of local_begin and local_end. */
int local_prepare(struct progress *progress, const struct gpurdma_copy_opts *opts);
void local_drop_deadline(struct progress *progress, struct local *local);
void local_tell_end(struct progress *progress, unsigned queue);

static inline void local_free(struct locals *locals, struct local *local)
{
    local->state = SLOT_FREE;
    locals->unretired[local->queue]--;
    local->link.next = locals->free;
    locals->free = &local->link;
}
