/* The staged way: a sealed memfd of the library's, in which the daemon asks a library thread to copy between
 * the client's own memory and slots that both map. Jobs are done in order.
 *
 * The daemon fills jobs[posted % BOUNCE_JOBS], exchanges posted (seq_cst) and, if server_asleep is set, wakes
 * the futex on posted. The library does the job, sets its cause, exchanges done (seq_cst), and
 * rings the request rings' doorbell as for a submission. It zeroes the counters for each new daemon. */
#pragma once

#include <stdalign.h>

#include "proto/layout/layout.h"

#define BOUNCE_JOBS 64U
#define BOUNCE_SLOTS 16U
#define BOUNCE_SLOT_BYTES (256 * KIB)

enum bounce_op {
    BOUNCE_READ = 1, /* region to slot */
    BOUNCE_WRITE,    /* slot to region */
    BOUNCE_ATOMIC,
};

struct bounce_job {
    uint32_t op;
    uint32_t handle;
    uint32_t size;
    uint32_t slots_offset; /* where the bytes lie in slots[] */
    uint32_t extent_bytes;
    uint32_t cause;     /* the answer */
    uint32_t streaming; /* the whole copy is far larger than the cache */
    uint32_t atomic_kind;
    uint64_t operand, expected;
    uint64_t previous;                                    /* an atomic's answer */
    uint64_t extent[EXTENT_BYTES_MAX / sizeof(uint64_t)]; /* encoded, in the region */
};

struct bounce {
    uint8_t slots[BOUNCE_SLOTS * BOUNCE_SLOT_BYTES]; /* first, since only they are pinned */
    alignas(64) uint32_t posted;
    alignas(64) uint32_t done;
    alignas(64) uint32_t server_asleep; /* only the library writes it */
    alignas(64) struct bounce_job jobs[BOUNCE_JOBS];
};
