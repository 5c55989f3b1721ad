/* The CUDA driver's own copies as a peer. */
#pragma once

#include "tests/bench/stream.h"

/* Whether the driver is the tests' stand-in, whose speed means nothing. */
bool gpu_is_double(void);

/* Pinned and device memory in which to do the stream's work again, with no daemon. */
struct bare_copies {
    struct stream *stream;
    struct buffer src, dst;
};

struct bare_copies *bare_copies_new(struct stream *stream);
/* Returns MiB/s. */
double bare_copies_run(const struct bare_copies *bare);
