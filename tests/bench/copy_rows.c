/* Copies of host memory, over TCP on loopback and on one node. */
#include <string.h>

#include "tests/bench/stream.h"
#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/pattern.h"

#define PAGE (4 * KIB)
#define PAGES (256 * MIB / PAGE)
#define PAGES_A_REQUEST 4096
#define PAGE_PASSES 2
#define WORD 8
#define WORD_PUTS (2U << 20)
#define WORD_PUTS_OUTSTANDING 4096
#define WORD_GETS 6000

struct small_work {
    struct ucx_test ucx;
    bool get;
    size_t size; /* of the destination; the source has room for a shift */
};

struct rig {
    struct two_ends ends;
    size_t size;
    uint64_t pass; /* changes which bytes go where, so that an earlier pass's do not pass the check */
    uint64_t *dst_offsets, *src_offsets;
};

static void *prepare_small(const struct series *series)
{
    const struct small_work *work = series->work;
    struct rig *rig = scoped_alloc(sizeof(*rig));
    rig->size = series->rehearsal ? work->size / 16 : work->size;
    rig->ends =
        two_ends_new(series, (struct route){.get = work->get}, (struct end){MEMORY_SHARED, rig->size + PAGE},
                     (struct end){MEMORY_SHARED, rig->size});
    return rig;
}

static void *prepare_pages(const struct series *series)
{
    struct rig *rig = prepare_small(series);
    rig->dst_offsets = scoped_alloc(PAGES * sizeof(uint64_t));
    rig->src_offsets = scoped_alloc(PAGES * sizeof(uint64_t));
    return rig;
}

/* Moves every page once, in random order on both sides, and returns the time taken. */
static uint64_t move_pages(struct rig *rig)
{
    const struct two_ends *ends = &rig->ends;
    size_t pages = rig->size / PAGE, count = pages / PAGES_A_REQUEST;
    gpurdma_request requests[PAGES / PAGES_A_REQUEST] = {0};
    random_offsets(rig->dst_offsets, pages, pages, PAGE, ++rig->pass);
    random_offsets(rig->src_offsets, pages, pages, PAGE, ++rig->pass);
    uint64_t began = clock_now();
    for (size_t i = 0; i < count; i++)
        must(gpurdma_copy_pages(ends->to, rig->dst_offsets + i * PAGES_A_REQUEST, ends->from,
                                rig->src_offsets + i * PAGES_A_REQUEST, PAGES_A_REQUEST, PAGE, NULL,
                                &requests[i]));
    for (size_t i = 0; i < count; i++)
        await_bytes(ends->client, requests[i], PAGES_A_REQUEST * PAGE);
    uint64_t took = clock_now() - began;
    for (size_t i = 0; i < pages; i++)
        require(memcmp(ends->dst->address + rig->dst_offsets[i], ends->src->address + rig->src_offsets[i],
                       PAGE) == 0);
    return took;
}

static double measure_pages(const struct series *series)
{
    struct rig *rig = series->rig;
    uint64_t took = 0;
    if (!rig->pass)
        move_pages(rig);
    for (int pass = 0; pass < PAGE_PASSES; pass++)
        took += move_pages(rig);
    return mib_per_second(PAGE_PASSES * rig->size, took);
}

static size_t retire_some(gpurdma_queue *queue)
{
    static struct gpurdma_completion done[1024];
    done[0].size = sizeof(done[0]);
    int count = must(gpurdma_queue_poll(queue, done, ARRAY_SIZE(done), PATIENCE_MS));
    require(count > 0);
    for (int i = 0; i < count; i++)
        if (done[i].status != 0)
            fail_because("a put failed: %s", done[i].cause);
    return count;
}

/* Every put has a word of its own: first the even ones, then the odd, so no two in a row can be merged. */
static uint64_t put_words(struct rig *rig)
{
    const struct two_ends *ends = &rig->ends;
    gpurdma_queue *queue = gpurdma_default_queue(ends->client);
    uint64_t count = rig->size / WORD, shift = ++rig->pass * WORD % PAGE, began = clock_now();
    for (uint64_t sent = 0, retired = 0; retired < count; retired += retire_some(queue)) {
        for (; sent < count && sent - retired < WORD_PUTS_OUTSTANDING; sent++) {
            uint64_t offset = (2 * sent < count ? 2 * sent : 2 * sent - count + 1) * WORD;
            gpurdma_request request;
            if (gpurdma_copy(ends->to, offset, ends->from, offset + shift, WORD, NULL, &request) != 0)
                fail_because("a put was refused: %s", gpurdma_last_error());
        }
    }
    uint64_t took = clock_now() - began;
    buffer_expect(ends->dst, 0, rig->size, SOURCE_SEED, shift);
    return took;
}

static double measure_word_puts(const struct series *series)
{
    struct rig *rig = series->rig;
    if (!rig->pass)
        put_words(rig);
    return (double)rig->size / WORD * MICROSECOND / (double)put_words(rig);
}

static void get_words(struct rig *rig, unsigned count)
{
    const struct two_ends *ends = &rig->ends;
    for (unsigned i = 0; i < count; i++) {
        uint64_t offset = ++rig->pass * WORD % PAGE;
        must(
            gpurdma_wait(ends->client, copy_start(ends->to, 0, ends->from, offset, WORD, NULL), PATIENCE_MS));
        require(memcmp(ends->dst->address, ends->src->address + offset, WORD) == 0);
    }
}

/* The mean, as UCX's figure is. */
static double measure_word_gets(const struct series *series)
{
    unsigned count = series->rehearsal ? 100 : WORD_GETS;
    get_words(series->rig, count / 10);
    uint64_t began = clock_now();
    get_words(series->rig, count);
    return (double)(clock_now() - began) / MICROSECOND / count;
}

static double measure_memcpy(const struct series *series, unsigned setting)
{
    struct stream *stream = series->rig;
    uint64_t size = stream->work.size, began = 0;
    (void)setting;
    for (unsigned i = 0; i <= stream->work.count; i++) {
        if (i == 1)
            began = clock_now();
        memcpy(stream->ends.dst->address, stream->ends.src->address + stream_next_source(stream, 0), size);
    }
    uint64_t took = clock_now() - began;
    stream_check(stream, stream->ends.dst);
    return mib_per_second(size * stream->work.count, took);
}

static const struct peer memcpy_peer = {.name = "memcpy", .measure = measure_memcpy};

#define LARGE .size = 64 * MIB, .count = 8, .window = 1
#define UCX_LARGE_PUT                                                                                        \
    {                                                                                                        \
        "ucp_put_bw", 64 * MIB, 8, 32, MIB_PER_SECOND                                                        \
    }

static const struct stream_work large_put = {UCX_LARGE_PUT, LARGE, .channel = GPURDMA_CHANNEL_TCP};
static const struct stream_work large_get = {
    {"ucp_get", 64 * MIB, 5, 2, MIB_PER_SECOND}, LARGE, .route.get = true, .channel = GPURDMA_CHANNEL_TCP};
static const struct stream_work staged_put = {UCX_LARGE_PUT, LARGE, .src = MEMORY_MALLOC,
                                              .dst = MEMORY_MALLOC, .channel = GPURDMA_CHANNEL_TCP};
static const struct stream_work local_copy = {LARGE, .route.one_node = true};

/* UCX keeps 32 puts outstanding by default, and gains nothing from more. Its gets, one at a time by default,
 * have the same window where many of ours are outstanding. */
static const struct small_work page_puts = {
    {"ucp_put_bw", PAGE, 10000, 32, MIB_PER_SECOND}, false, PAGES *PAGE};
static const struct small_work page_gets = {{"ucp_get", PAGE, 10000, 32, MIB_PER_SECOND}, true, PAGES *PAGE};
static const struct small_work word_puts = {
    {"ucp_put_bw", WORD, 15000, 32, MILLION_PER_SECOND}, false, WORD_PUTS *WORD};
static const struct small_work word_gets = {{"ucp_get", WORD, WORD_GETS, 1, MICROSECONDS}, true, PAGE};

static const struct row rows[] = {
    {"64 MiB put", MIB_PER_SECOND, ON_HOST, 1.25, &ucx_peer, &large_put, stream_prepare, stream_measure},
    {"64 MiB get", MIB_PER_SECOND, ON_HOST, 1, &ucx_peer, &large_get, stream_prepare, stream_measure},
    {"64 MiB put, malloc at both ends", MIB_PER_SECOND, ON_HOST, 0.6, &ucx_peer, &staged_put, stream_prepare,
     stream_measure},
    {"4 KiB pages over 256 MiB, put", MIB_PER_SECOND, ON_HOST, 5, &ucx_peer, &page_puts, prepare_pages,
     measure_pages},
    {"4 KiB pages over 256 MiB, get", MIB_PER_SECOND, ON_HOST, 5, &ucx_peer, &page_gets, prepare_pages,
     measure_pages},
    {"8-byte puts, 4,096 outstanding", MILLION_PER_SECOND, ON_HOST, 80, &ucx_peer, &word_puts, prepare_small,
     measure_word_puts},
    {"8-byte get, round trip", MICROSECONDS, ON_HOST, 1.2, &ucx_peer, &word_gets, prepare_small,
     measure_word_gets},
    {"64 MiB on one node", MIB_PER_SECOND, ON_HOST, 0.9, &memcpy_peer, &local_copy, stream_prepare,
     stream_measure},
};

const struct rows copy_rows = {rows, ARRAY_SIZE(rows)};
