/* Random layouts, and a naive reference for copies between any two. */
#pragma once

#include "tests/support/store.h"

#define LAYOUT_KINDS (GPURDMA_LAYOUT_PIECES + 1)
#define LAYOUT(which, ...)                                                                                   \
    (&(struct gpurdma_layout){                                                                               \
        .size = sizeof(struct gpurdma_layout), .kind = GPURDMA_LAYOUT_##which, __VA_ARGS__})

/* A size with many divisors, up to a quarter of store_size. */
uint64_t random_layout_size(uint64_t *random, size_t store_size);
/* Names size bytes, none twice, in stores of one size. The cleanup frees its arrays. */
struct gpurdma_layout random_layout(uint64_t *random, unsigned kind, uint64_t size, struct stores stores);

/* Does to the models what the copy should do to the stores, and returns its size. */
uint64_t model_copy(const struct gpurdma_layout *dst, struct stores dst_stores,
                    const struct gpurdma_layout *src, struct stores src_stores);
/* Copies, and compares all of the destination's stores with the reference. Returns the completion. */
struct gpurdma_completion check_layout_copy(gpurdma_client *client, const struct gpurdma_layout *dst,
                                            struct stores dst_stores, const struct gpurdma_layout *src,
                                            struct stores src_stores, const struct gpurdma_copy_opts *opts);

struct trials {
    gpurdma_client *client;
    uint64_t random;
    unsigned count; /* so far; the pairs of kinds take turns by it */
    unsigned require_channels;
};

/* Checks one copy between random layouts, with random pack flags and a random chunk size. */
void check_random_layouts(struct trials *trials, struct stores dst, struct stores src);
