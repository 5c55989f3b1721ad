/* Describes an extent to the kernels. */
#pragma once

#include "gpu-agent/kernels/moves.h"
#include "proto/layout/layout.h"

/* The tables of one launch. They are written to words, and the kernel reads them at address. */
struct tables {
    uint64_t *words;
    uint64_t address;
    size_t count;
};

/* What the choice of a kernel depends on. */
struct walk_traits {
    uint32_t size;        /* how much of the extent the walk covers; not 0 */
    uint32_t piece_bytes; /* typically */
    uint32_t bits;        /* a power of two that divides this divides each piece's address and position */
    uint32_t pitch;       /* positions this far apart are closer in memory than neighbouring pieces; or 0 */
    bool wide_strides;    /* some stride takes more than 32 bits */
};

/* Adds at most EXTENT_BYTES_MAX to the tables for a decoded extent. */
struct walk_traits walk_describe(struct walk *walk, uint64_t base, struct extent extent, uint64_t size,
                                 struct tables *tables);
/* See struct walk. */
uint32_t walk_period(const struct walk *walk, const struct walk_traits *traits, uint32_t pitch);

/* From 1 to 2^31. */
struct divisor divisor_of(uint32_t value);
