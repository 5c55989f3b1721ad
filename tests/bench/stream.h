/* Large copies one after another, some of them outstanding at once. */
#pragma once

#include "tests/bench/nodes.h"
#include "tests/bench/ucx.h"

#define STREAM_WINDOW_MAX 16

struct stream_work {
    struct ucx_test ucx; /* if UCX is the peer */
    struct route route;
    enum memory src, dst;
    uint64_t size;
    unsigned count, window;
    unsigned channel; /* that every copy must take */
};

/* Each outstanding copy has its own slot of the destination. Each reads from another offset of the source, so
 * what an earlier copy left in a slot does not pass for its bytes. */
struct stream {
    struct stream_work work; /* smaller in a rehearsal */
    struct two_ends ends;
    uint64_t copies;
    uint64_t sources[STREAM_WINDOW_MAX]; /* of each slot's latest copy */
};

struct stream *stream_new(const struct series *series, const struct stream_work *work);
/* Returns MiB/s. */
double stream_run(struct stream *stream);

/* For peers that do the same work: the next copy's offset in the source, and the check of all slots. */
uint64_t stream_next_source(struct stream *stream, unsigned slot);
void stream_check(const struct stream *stream, const struct buffer *dst);

/* For rows whose work is a struct stream_work. */
void *stream_prepare(const struct series *series);
double stream_measure(const struct series *series);
