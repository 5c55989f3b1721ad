#include "tests/bench/stream.h"

#include "tests/support/check.h"
#include "tests/support/cleanup.h"

#define SHIFT (4 * KIB)
#define SHIFTS 251

uint64_t stream_next_source(struct stream *stream, unsigned slot)
{
    return stream->sources[slot] = ++stream->copies % SHIFTS * SHIFT;
}

void stream_check(const struct stream *stream, const struct buffer *dst)
{
    for (unsigned slot = 0; slot < stream->work.window; slot++)
        buffer_expect(dst, slot * stream->work.size, stream->work.size, SOURCE_SEED, stream->sources[slot]);
}

static void copy_many(struct stream *stream, unsigned count)
{
    const struct stream_work *work = &stream->work;
    const struct two_ends *ends = &stream->ends;
    gpurdma_request requests[STREAM_WINDOW_MAX] = {0};
    require(work->window > 0 && work->window <= MIN(count, STREAM_WINDOW_MAX));
    for (unsigned i = 0; i < count + work->window; i++) {
        unsigned slot = i % work->window;
        if (i >= work->window)
            await_bytes(ends->client, requests[slot], work->size);
        if (i < count)
            requests[slot] =
                copy_start(ends->to, slot * work->size, ends->from, stream_next_source(stream, slot),
                           work->size, OPTS(.require_channels = work->channel));
    }
}

struct stream *stream_new(const struct series *series, const struct stream_work *work)
{
    struct stream *stream = scoped_alloc(sizeof(*stream));
    stream->work = *work;
    if (series->rehearsal) {
        stream->work.size = MIN(work->size, 4 * MIB);
        stream->work.count = work->window + 1;
    }
    stream->ends =
        two_ends_new(series, work->route, (struct end){work->src, stream->work.size + SHIFTS * SHIFT},
                     (struct end){work->dst, stream->work.size * work->window});
    return stream;
}

double stream_run(struct stream *stream)
{
    copy_many(stream, stream->work.window);
    uint64_t began = clock_now();
    copy_many(stream, stream->work.count);
    uint64_t took = clock_now() - began;
    stream_check(stream, stream->ends.dst);
    return mib_per_second(stream->work.size * stream->work.count, took);
}

void *stream_prepare(const struct series *series)
{
    return stream_new(series, series->work);
}

double stream_measure(const struct series *series)
{
    return stream_run(series->rig);
}
