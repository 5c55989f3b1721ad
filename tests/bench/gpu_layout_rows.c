/* Layout changes within a GPU, beside the driver's own copy of as many contiguous bytes. */
#include <string.h>

#include "tests/bench/bare_gpu.h"
#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/layouts.h"
#include "tests/support/pattern.h"

#define PAGE_BYTES (4 * KIB)
#define WINDOW 3
#define BAND_ROWS 16

/* The destination is contiguous. */
struct change {
    struct gpurdma_layout (*describe_source)(uint64_t size);
    void (*check)(const struct gpurdma_layout *layout, const uint8_t *source, const uint8_t *found);
};

/* As in a stream, each copy reads from another offset, so stale bytes do not pass for its own. */
struct rig {
    const struct change *change;
    struct stream *stream;
    struct bare_copies *bare;
    struct gpurdma_layout source;
};

static struct gpurdma_layout shuffled_pages(uint64_t size)
{
    size_t count = size / PAGE_BYTES;
    uint64_t *pages = scoped_alloc(count * sizeof(*pages));
    random_offsets(pages, count, count, 1, SOURCE_SEED);
    return *LAYOUT(PAGES, .pages = pages, .count = count, .bytes = PAGE_BYTES, .page_stride = PAGE_BYTES);
}

static void check_pages(const struct gpurdma_layout *layout, const uint8_t *source, const uint8_t *found)
{
    for (size_t i = 0; i < layout->count; i++)
        require(memcmp(found + i * PAGE_BYTES, source + layout->pages[i] * PAGE_BYTES, PAGE_BYTES) == 0);
}

static struct gpurdma_layout square_by_columns(uint64_t size)
{
    uint64_t side = 1;
    while (side * side * sizeof(float) < size)
        side *= 2;
    return *LAYOUT(STRIDED, .bytes = sizeof(float), .dim_count = 2,
                   .dims = {{side, sizeof(float)}, {side, side * sizeof(float)}});
}

/* In bands, since going down whole columns would take seconds. */
static void check_square(const struct gpurdma_layout *layout, const uint8_t *source, const uint8_t *found)
{
    uint64_t side = layout->dims[0].count;
    for (uint64_t band = 0; band < side; band += BAND_ROWS)
        for (uint64_t column = 0; column < side; column++)
            for (uint64_t row = band; row < band + BAND_ROWS; row++)
                require(memcmp(found + (column * side + row) * sizeof(float),
                               source + (row * side + column) * sizeof(float), sizeof(float)) == 0);
}

static void *prepare(const struct series *series)
{
    static const struct stream_work work = {.route.one_node = true,
                                            .src = MEMORY_GPU,
                                            .dst = MEMORY_GPU,
                                            .size = 256 * MIB,
                                            .count = 600,
                                            .window = WINDOW};
    struct rig *rig = scoped_alloc(sizeof(*rig));
    rig->stream = stream_new(series, &work);
    rig->change = series->work;
    rig->source = rig->change->describe_source(rig->stream->work.size);
    rig->source.region = rig->stream->ends.from;
    rig->bare = bare_copies_new(rig->stream);
    return rig;
}

static void copy_many(struct rig *rig, unsigned count)
{
    const struct two_ends *ends = &rig->stream->ends;
    uint64_t size = rig->stream->work.size;
    gpurdma_request requests[WINDOW] = {0};
    for (unsigned i = 0; i < count + WINDOW; i++) {
        unsigned slot = i % WINDOW;
        if (i >= WINDOW)
            await_bytes(ends->client, requests[slot], size);
        if (i >= count)
            continue;
        rig->source.offset = stream_next_source(rig->stream, slot);
        must(gpurdma_copy_layout(LAYOUT(CONTIGUOUS, .region = ends->to, .offset = slot * size, .bytes = size),
                                 &rig->source, OPTS(.require_channels = GPURDMA_CHANNEL_GPU),
                                 &requests[slot]));
    }
}

static void check_slots(const struct rig *rig)
{
    const struct two_ends *ends = &rig->stream->ends;
    uint64_t mark = cleanup_mark(), size = rig->stream->work.size;
    uint8_t *source = scoped_alloc(ends->src->size), *found = scoped_alloc(size);
    pattern_fill(source, ends->src->size, SOURCE_SEED, 0);
    for (unsigned slot = 0; slot < WINDOW; slot++) {
        buffer_read(ends->dst, slot * size, found, size);
        rig->change->check(&rig->source, source + rig->stream->sources[slot], found);
    }
    cleanup_to(mark);
}

static double measure(const struct series *series)
{
    struct rig *rig = series->rig;
    copy_many(rig, WINDOW);
    uint64_t began = clock_now();
    copy_many(rig, rig->stream->work.count);
    uint64_t took = clock_now() - began;
    check_slots(rig);
    return mib_per_second(rig->stream->work.size * rig->stream->work.count, took);
}

static double measure_bare(const struct series *series, unsigned setting)
{
    (void)setting;
    return bare_copies_run(((struct rig *)series->rig)->bare);
}

static const struct peer device_copy = {.name = "device copy", .measure = measure_bare};
static const struct change gather = {shuffled_pages, check_pages},
                           transpose = {square_by_columns, check_square};

static const struct row rows[] = {
    {"256 MiB on a GPU, gather of 4 KiB pages", MIB_PER_SECOND, ON_GPU, 0.85, &device_copy, &gather, prepare,
     measure},
    {"256 MiB on a GPU, transpose of floats", MIB_PER_SECOND, ON_GPU, 0.7, &device_copy, &transpose, prepare,
     measure},
};

const struct rows gpu_layout_rows = {rows, ARRAY_SIZE(rows)};
