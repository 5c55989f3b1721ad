/* The CUDA driver's own copies as a peer. */
#pragma once

#include "tests/bench/stream.h"

/* Whether the driver is the tests' stand-in, whose speed means nothing. */
bool gpu_is_double(void);

/* Does the stream's work again with no daemon, in pinned and device memory of its own. Returns MiB/s. */
double bare_gpu_copies(struct stream *stream);
