/* UCX as a peer: ucx_perftest over TCP on loopback, at its defaults and at settings for large transfers. */
#pragma once

#include "tests/bench/row.h"

struct ucx_test {
    const char *name;
    uint64_t size;
    unsigned count, window;
    enum unit unit;
};

/* For rows whose work begins with a struct ucx_test. */
extern const struct peer ucx_peer;
/* The same over shared memory. */
extern const struct peer ucx_shared_peer;
