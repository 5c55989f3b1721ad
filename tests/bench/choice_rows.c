/* The planner's choice beside the best forced path, in the worst of many cases.
 *
 * The least or the greatest of many noisy times is biased, so no time that made a choice is reported: one
 * round finds each case's best forced path, a second the worst cases, a third the worst of those, and the row
 * then times that one afresh. */
#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "proto/number.h"
#include "tests/bench/nodes.h"
#include "tests/bench/table.h"
#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/pattern.h"
#include "tests/support/scratch.h"

#define SPREAD 2 /* pieces lie this many of their lengths apart */
#define STORE_BYTES (SPREAD * 16 * MIB)
#define SAMPLE_NS (10 * MILLISECOND)
#define SURVEY_SAMPLES 3
#define RANKING_PAIRS 5
#define FINAL_PAIRS 15
#define FINALISTS 4

enum kind { SHARED, HEAP, DISK, KINDS };
enum trip { LOCAL, PUT, GET };

static const struct copy_case {
    enum trip trip;
    enum kind src, dst;
    uint64_t size, src_piece, dst_piece; /* 0: contiguous */
} cases[] = {
    {PUT, SHARED, SHARED, 4 * KIB, 0, 0},
    {PUT, SHARED, SHARED, 256 * KIB, 0, 0},
    {PUT, SHARED, SHARED, 16 * MIB, 0, 0},
    {GET, SHARED, SHARED, 16 * MIB, 0, 0},
    {PUT, SHARED, SHARED, 16 * MIB, 16 * KIB, 16 * KIB},
    {GET, SHARED, SHARED, 8 * MIB, 4 * KIB, 4 * KIB},
    {PUT, SHARED, SHARED, 4 * MIB, KIB, 0},
    {GET, SHARED, SHARED, 4 * MIB, 0, 2 * KIB},
    {PUT, SHARED, SHARED, 4 * MIB, 256, 256},
    {GET, SHARED, SHARED, MIB, 64, 0},
    {PUT, SHARED, SHARED, 64 * KIB, 8, 8},
    {PUT, HEAP, SHARED, 16 * MIB, 0, 0},
    {PUT, HEAP, HEAP, MIB, 0, 0},
    {GET, HEAP, SHARED, 4 * MIB, 512, 512},
    {PUT, DISK, SHARED, 16 * MIB, 0, 0},
    {GET, DISK, SHARED, MIB, 0, 128},
    {PUT, SHARED, DISK, 4 * MIB, 4 * KIB, 0},
    {LOCAL, SHARED, SHARED, 16 * MIB, 0, 0},
    {LOCAL, SHARED, SHARED, MIB, 64, 256},
    {LOCAL, HEAP, SHARED, 512 * KIB, 0, 0},
    {LOCAL, HEAP, HEAP, 16 * MIB, 0, 4 * KIB},
    {LOCAL, DISK, SHARED, 16 * MIB, 0, 0},
    {LOCAL, DISK, SHARED, MIB, 0, 32},
    {LOCAL, SHARED, DISK, 4 * MIB, 8 * KIB, 0},
};

struct store {
    gpurdma_region *region; /* as the requester names it */
    uint8_t *address;       /* NULL for a file */
    int fd;
};

struct forcing {
    unsigned flags, require, chunk_bytes;
};

struct contest {
    const struct copy_case *copy;
    struct forcing best;
    double ratio; /* of the planner's time to that */
};

struct rig {
    gpurdma_client *client;
    struct store sources[2][KINDS], destinations[2][KINDS]; /* by node */
    uint8_t *scratch;
    bool rehearsal;
    struct contest contests[ARRAY_SIZE(cases)]; /* in the end, the worst first */
};

static void close_store(void *store)
{
    close(((struct store *)store)->fd);
}

static void fill_store(const struct rig *rig, const struct store *store, uint64_t size, uint64_t seed)
{
    pattern_fill(store->address ?: rig->scratch, size, seed, 0);
    if (!store->address)
        require(pwrite(store->fd, rig->scratch, size, 0) == (ssize_t)size);
}

static void open_store(struct rig *rig, struct store *store, gpurdma_client *owner, enum kind kind,
                       uint64_t seed)
{
    if (kind == DISK) {
        store->fd = must_sys(open(scratch_path("store"), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
        cleanup_add(close_store, store);
        fill_store(rig, store, STORE_BYTES, seed);
        must(gpurdma_register_file(owner, store->fd, 0, STORE_BYTES, &store->region));
    } else {
        struct buffer *buffer =
            buffer_new(owner, kind == HEAP ? MEMORY_MALLOC : MEMORY_SHARED, STORE_BYTES, seed);
        *store = (struct store){buffer->region, buffer->address, -1};
    }
}

static gpurdma_client *open_node(struct rig *rig, const struct daemon *daemon, unsigned node)
{
    gpurdma_client *owner = client_open(daemon);
    for (enum kind kind = 0; kind < KINDS; kind++) {
        open_store(rig, &rig->sources[node][kind], owner, kind, SOURCE_SEED);
        open_store(rig, &rig->destinations[node][kind], owner, kind, 0);
    }
    return owner;
}

static void open_nodes(struct rig *rig, const struct series *series)
{
    move_to_node(series, 1);
    open_node(rig, daemon_start(NULL), 1);
    move_to_node(series, 0);
    struct daemon *daemon = daemon_start(NULL);
    rig->client = open_node(rig, daemon, 0);
    struct output output = daemon_ctl(
        daemon, WORDS("calibrate", share(rig->destinations[1][SHARED].region, READ_WRITE), "--folder",
                      scratch_folder("calibration"), "--size", series->rehearsal ? "1M" : "32M"));
    if (output.status)
        fail_because("calibrate failed: %s", output.err);
    for (enum kind kind = 0; kind < KINDS; kind++) {
        struct store *src = &rig->sources[1][kind], *dst = &rig->destinations[1][kind];
        src->region = attach(rig->client, share(src->region, READ_WRITE));
        dst->region = attach(rig->client, share(dst->region, READ_WRITE));
    }
}

static struct gpurdma_layout layout_of(const struct store *store, uint64_t size, uint64_t piece)
{
    struct gpurdma_layout layout = {.size = sizeof(layout), .region = store->region, .bytes = piece ?: size};
    if (piece) {
        layout.kind = GPURDMA_LAYOUT_STRIDED;
        layout.dim_count = 1;
        layout.dims[0] = (struct gpurdma_dim){size / piece, SPREAD * piece};
    }
    return layout;
}

static uint64_t offset_of(uint64_t position, uint64_t piece)
{
    return piece ? position / piece * SPREAD * piece + position % piece : position;
}

static uint64_t destination_span(const struct copy_case *copy)
{
    return offset_of(copy->size, copy->dst_piece);
}

static void verify(const struct rig *rig, const struct copy_case *copy, const struct store *dst)
{
    uint64_t step = MIN(copy->src_piece ?: copy->size, copy->dst_piece ?: copy->size);
    const uint8_t *bytes = dst->address ?: rig->scratch;
    if (!dst->address)
        require(pread(dst->fd, rig->scratch, destination_span(copy), 0) == (ssize_t)destination_span(copy));
    for (uint64_t at = 0; at < copy->size; at += step)
        require(pattern_match(bytes + offset_of(at, copy->dst_piece), step, SOURCE_SEED,
                              offset_of(at, copy->src_piece)) == step);
}

/* Microseconds for one copy, of several in turn; infinite if there is no such path. */
static double sample(const struct rig *rig, const struct copy_case *copy, struct forcing forcing)
{
    const struct store *src = &rig->sources[copy->trip == GET][copy->src];
    const struct store *dst = &rig->destinations[copy->trip == PUT][copy->dst];
    struct gpurdma_layout from = layout_of(src, copy->size, copy->src_piece);
    struct gpurdma_layout to = layout_of(dst, copy->size, copy->dst_piece);
    const struct gpurdma_copy_opts *opts =
        OPTS(.flags = forcing.flags, .require_channels = forcing.require, .chunk_bytes = forcing.chunk_bytes);
    fill_store(rig, dst, destination_span(copy), 0);
    uint64_t began = clock_now(), elapsed, copies = 0;
    do {
        gpurdma_request request;
        must(gpurdma_copy_layout(&to, &from, opts, &request));
        int result = result_of(rig->client, request);
        if (result == -EOPNOTSUPP && forcing.require)
            return INFINITY;
        must(result);
        copies++;
    } while ((elapsed = clock_now() - began) < SAMPLE_NS && !rig->rehearsal);
    verify(rig, copy, dst);
    return (double)elapsed / (double)(copies * MICROSECOND);
}

static void try_forcing(const struct rig *rig, struct contest *contest, struct forcing forcing, double *least)
{
    double times[SURVEY_SAMPLES];
    unsigned count = 0;
    while (count < (rig->rehearsal ? 1 : SURVEY_SAMPLES))
        times[count++] = sample(rig, contest->copy, forcing);
    double time = quantile(times, count, 0.5);
    if (time < *least) {
        *least = time;
        contest->best = forcing;
    }
}

/* The best packing and path, and then the best chunk size for it. */
static void find_best_forcing(const struct rig *rig, struct contest *contest)
{
    static const struct forcing paths[] = {{.flags = GPURDMA_NO_PACK_SRC | GPURDMA_NO_PACK_DST},
                                           {.flags = GPURDMA_PACK_SRC | GPURDMA_NO_PACK_DST},
                                           {.flags = GPURDMA_NO_PACK_SRC | GPURDMA_PACK_DST},
                                           {.flags = GPURDMA_PACK_SRC | GPURDMA_PACK_DST},
                                           {.require = GPURDMA_CHANNEL_MEMCPY}};
    double least = INFINITY;
    for (size_t i = 0; i < ARRAY_SIZE(paths); i++)
        try_forcing(rig, contest, paths[i], &least);
    struct forcing forcing = contest->best;
    for (forcing.chunk_bytes = 64 * KIB; forcing.chunk_bytes <= MIN(contest->copy->size, 4 * MIB);
         forcing.chunk_bytes *= 2)
        try_forcing(rig, contest, forcing, &least);
}

static int worst_first(const void *left, const void *right)
{
    const struct contest *a = left, *b = right;
    return (a->ratio < b->ratio) - (a->ratio > b->ratio);
}

static void rank(struct rig *rig, size_t count, unsigned pairs)
{
    for (struct contest *contest = rig->contests; contest < rig->contests + count; contest++) {
        double planned[FINAL_PAIRS], forced[FINAL_PAIRS];
        for (unsigned pair = 0; pair < pairs; pair++) {
            planned[pair] = sample(rig, contest->copy, (struct forcing){0});
            forced[pair] = sample(rig, contest->copy, contest->best);
        }
        contest->ratio = quantile(planned, pairs, 0.5) / quantile(forced, pairs, 0.5);
    }
    qsort(rig->contests, count, sizeof(*rig->contests), worst_first);
}

static const char *size_text(uint64_t bytes)
{
    char text[32];
    format_size(text, sizeof(text), (double)bytes);
    return scoped_text("%s", text);
}

static const char *side_text(enum kind kind, uint64_t piece)
{
    static const char *const names[KINDS] = {"shared", "malloc", "file"};
    return piece ? scoped_text("%s by %s", names[kind], size_text(piece)) : names[kind];
}

static void name_contest(char *note, const struct contest *contest)
{
    static const char *const trips[] = {"local", "put", "get"};
    const struct copy_case *copy = contest->copy;
    const struct forcing *best = &contest->best;
    snprintf(note, NOTE_MAX, "%s %s, %s to %s; forced: %s%s%s%s chunks", trips[copy->trip],
             size_text(copy->size), side_text(copy->src, copy->src_piece),
             side_text(copy->dst, copy->dst_piece), best->require ? "a memcpy hop, " : "",
             best->flags & GPURDMA_PACK_SRC ? "source packed, " : "",
             best->flags & GPURDMA_PACK_DST ? "destination packed, " : "",
             best->chunk_bytes ? size_text(best->chunk_bytes) : "planned");
}

static void *prepare(const struct series *series)
{
    struct rig *rig = scoped_alloc(sizeof(*rig));
    rig->scratch = scoped_alloc(STORE_BYTES);
    rig->rehearsal = series->rehearsal;
    open_nodes(rig, series);
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        rig->contests[i].copy = &cases[i];
        find_best_forcing(rig, &rig->contests[i]);
    }
    rank(rig, ARRAY_SIZE(cases), rig->rehearsal ? 1 : RANKING_PAIRS);
    rank(rig, FINALISTS, rig->rehearsal ? 1 : FINAL_PAIRS);
    name_contest(series->note, &rig->contests[0]);
    return rig;
}

static double time_worst(const struct rig *rig, struct forcing forcing)
{
    double times[RANKING_PAIRS];
    for (size_t i = 0; i < ARRAY_SIZE(times); i++)
        times[i] = sample(rig, rig->contests[0].copy, forcing);
    return quantile(times, ARRAY_SIZE(times), 0.5);
}

static double measure_planned(const struct series *series)
{
    return time_worst(series->rig, (struct forcing){0});
}

static double measure_forced(const struct series *series, unsigned setting)
{
    (void)setting;
    const struct rig *rig = series->rig;
    return time_worst(rig, rig->contests[0].best);
}

static const struct peer best_forced = {.name = "best forced", .measure = measure_forced};

_Static_assert(ARRAY_SIZE(cases) == 24, "the title says so");
static const struct row rows[] = {
    {"the planner's choice, worst of 24 cases", MICROSECONDS, ON_HOST, 1.15, &best_forced, NULL, prepare,
     measure_planned},
};

const struct rows choice_rows = {rows, ARRAY_SIZE(rows)};
