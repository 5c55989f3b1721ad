/* The request rings: one sealed memfd that the library makes, and keeps across the daemon's restarts.
 *
 * A request lives in the slot that its id names from submission until it is retired, so the library can
 * submit it again to a restarted daemon. The two rings carry only ids, and are too long to fill: a slot has
 * at most one submission, one cancellation and a stale cancellation of its predecessor in them.
 *
 * Submit: fill the slot's lines, put the id in submissions[], exchange submitted (seq_cst), and if
 * daemon_asleep is set, clear it and write to the doorbell. Complete: the daemon fills results[slot], puts
 * the id in completions[], exchanges completed (seq_cst), and then wakes sleepers and armed queues. */
#pragma once

#include <stdalign.h>
#include <string.h>

#include "proto/basics.h"

#define RING_SLOTS 8192U
#define RING_SUBMISSIONS (4 * RING_SLOTS)
#define RING_QUEUES 64U
#define RING_HANDLES_MAX (1U << 20) /* handles are 1 to this; the library keeps them dense */
#define RING_CANCEL (1ULL << 63)    /* on an id in submissions[] */

static inline uint32_t ring_slot(uint64_t id)
{
    return (uint32_t)(id % RING_SLOTS);
}

enum ring_op {
    RING_COPY = 1,
    RING_ATOMIC,      /* only the word fields */
    RING_WATCH,       /* src */
    RING_CLOSE_LEASE, /* lease */
};

enum {
    RING_OPTIONS = 1,      /* the second cache line is filled in; without this flag it counts as zero */
    RING_QUIET = 2,        /* success does not wake the queue's descriptor */
    RING_DST_SECTIONS = 4, /* the side spans regions: its layout begins with sections, and its handle is 0 */
    RING_SRC_SECTIONS = 8,
    RING_UNSETTLED = 128, /* set by a daemon: it has sent bytes of this request that may yet land */
};

#define RING_FAN_OUT_MAX 64U
#define SECTIONS_MAX (4U << 20)

/* Which region each stretch of a side's stream lies in. An encoded extent follows the entries. */
struct sections {
    uint32_t count;
    /* If set, the sections are equally long, and the extent describes each of them. If not, it describes the
     * whole stream, and each of its offsets is in the region of the section where that byte falls. */
    uint32_t repeat;
    struct section {
        uint64_t end; /* the stream position; they strictly increase, up to the copy's size */
        uint32_t handle;
        uint32_t reserved;
    } entries[];
};

struct ring_request {
    uint64_t id;
    uint8_t op;
    uint8_t flags;
    uint8_t priority; /* enum priority */
    uint8_t queue;
    uint32_t reserved;
    uint32_t dst, src; /* handles */
    uint64_t size;
    /* A contiguous side has layout_bytes 0, and `at` is its offset in the region. Otherwise `at` is where an
     * encoded extent of layout_bytes lies in the arena, a second memfd that the daemon reads with pread. */
    uint64_t dst_at, src_at;
    uint32_t dst_layout_bytes, src_layout_bytes;
    uint64_t reserved2;

    uint64_t deadline; /* CLOCK_MONOTONIC, or 0 */
    uint64_t lease;
    uint16_t require_channels, avoid_channels;
    uint32_t word_handle; /* the word: a copy's signal, or the atomic's */
    uint64_t word_offset, word_operand, word_expected;
    uint32_t word_kind;  /* enum atomic_kind */
    uint32_t copy_flags; /* COPY_* */
    uint32_t chunk_bytes;
    /* Not 0 for the requests of a fan-out, which have this number and their source in common, and are
     * published together. Those that the daemon finds next to each other share the source's bytes. */
    uint32_t fan_out;
};

enum { RING_OUTCOME_UNKNOWN = 1 };

struct ring_result {
    int32_t status; /* 0 or a negative errno */
    uint16_t cause;
    uint8_t flags;
    uint8_t reserved;
    uint32_t path; /* 4 bits a hop, the first lowest: 1 + the number of its channel's bit */
    uint32_t reserved2;
    uint64_t value; /* a copy's bytes, or an atomic's previous value */
    uint64_t started, finished;
};

#define RING_LINE_BYTES 64U

struct rings {
    /* Written by the library. */
    alignas(64) uint32_t submitted;
    /* Control messages sent on this connection, counted before each is sent. A request with a handle that the
     * daemon does not know yet waits until it has read as many. */
    uint32_t messages_sent;
    /* Set while the doorbell is being rung. On a shared core the daemon then lets the call return first. */
    uint32_t ringing;

    /* Written by the daemon. Also a futex, woken when sleepers is set. */
    alignas(64) uint32_t completed;

    /* Set by the side that sleeps, and cleared by the side that wakes it. Both look again after setting. */
    alignas(64) uint32_t daemon_asleep;
    /* A count that only the library writes: a late clearing would strand a thread on its way to sleep. */
    uint32_t sleepers;
    uint64_t armed_queues; /* a bit a queue: send a byte to its socket when one of its requests ends */

    alignas(4096) uint64_t submissions[RING_SUBMISSIONS];
    uint64_t completions[RING_SLOTS];
    /* A request's two halves lie apart, so that thousands of plain ones take less of the cache. */
    uint8_t plain_lines[RING_SLOTS][RING_LINE_BYTES], option_lines[RING_SLOTS][RING_LINE_BYTES];
    struct ring_result results[RING_SLOTS];
};

/* Only the fields before the deadline may be used. */
static inline struct ring_request *ring_plain_part(const struct rings *rings, uint32_t slot)
{
    return (struct ring_request *)rings->plain_lines[slot];
}

/* Completes a private copy whose plain part has been read. */
static inline void ring_read_options(const struct rings *rings, uint32_t slot, struct ring_request *request)
{
    if (request->flags & RING_OPTIONS)
        memcpy((uint8_t *)request + RING_LINE_BYTES, rings->option_lines[slot], RING_LINE_BYTES);
    else
        memset((uint8_t *)request + RING_LINE_BYTES, 0, RING_LINE_BYTES);
}

static inline struct ring_request ring_read(const struct rings *rings, uint32_t slot)
{
    struct ring_request request;
    memcpy(&request, rings->plain_lines[slot], RING_LINE_BYTES);
    ring_read_options(rings, slot, &request);
    return request;
}

static inline void ring_write(struct rings *rings, uint32_t slot, const struct ring_request *request)
{
    memcpy(rings->plain_lines[slot], request, RING_LINE_BYTES);
    if (request->flags & RING_OPTIONS)
        memcpy(rings->option_lines[slot], (const uint8_t *)request + RING_LINE_BYTES, RING_LINE_BYTES);
}

_Static_assert(sizeof(struct ring_request) == 128 && offsetof(struct ring_request, deadline) == 64, "format");
_Static_assert(sizeof(struct ring_result) == 40, "format");
