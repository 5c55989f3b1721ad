/* The rings of a pair of endpoints, in shared memory. See docs/pairs.md. */
#pragma once

#include <stdalign.h>

#include "proto/basics.h"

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

/* The words of one ring, on lines by who writes them and how often. */
struct ring_words {
    alignas(128) uint64_t written;  /* mirrored rings only; on one node the stamps tell */
    alignas(128) uint64_t consumed; /* published lazily */
    alignas(128) uint32_t reader_asleep;
    uint32_t writer_asleep;
};
