/* Ten times the usual clients, regions and pieces, against the usual: what each one costs in time, and in the
 * daemon's memory. */
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "tests/bench/nodes.h"
#include "tests/support/support.h"

#define CELL 64
#define ALLOWED 1.5 /* caches hold less of more */

struct work {
    size_t usual;
    /* Returns the time of the whole life of so many, and sets how much the daemon held at their height. */
    uint64_t (*live)(const struct daemon *daemon, size_t count, uint64_t *held);
    bool memory;
};

static uint64_t status_bytes(const struct daemon *daemon, const char *key)
{
    return KIB * strtoull(strstr(file_text(scoped_text("/proc/%d/status", daemon->pid)), key) + strlen(key),
                          NULL, 10);
}

/* Without the libraries and the memory that clients map too. */
static uint64_t own_bytes(const struct daemon *daemon)
{
    return status_bytes(daemon, "RssAnon:");
}

struct stopwatch {
    uint64_t began, paused;
};

static uint64_t look_at_memory(struct stopwatch *watch, const struct daemon *daemon)
{
    uint64_t began = clock_now(), bytes = own_bytes(daemon);
    watch->paused += clock_now() - began;
    return bytes;
}

/* Each shares a region, and copies from its predecessor's and watches that. */
static uint64_t live_clients(const struct daemon *daemon, size_t count, uint64_t *held)
{
    struct buffer **buffers = scoped_alloc(count * sizeof(void *));
    struct stopwatch watch = {.began = clock_now()};
    for (size_t i = 0; i < count; i++) {
        gpurdma_client *client = client_open(daemon);
        buffers[i] = buffer_new(client, MEMORY_SHARED, CELL, i ? 0 : SOURCE_SEED);
        if (!i)
            continue;
        gpurdma_region *before = buffer_attach(client, buffers[i - 1], GPURDMA_READ);
        must(gpurdma_watch(before, NULL, &(gpurdma_request){0}));
        must(copy_now(client, buffers[i]->region, 0, before, 0, CELL, NULL));
    }
    buffer_expect_all(buffers[count - 1], SOURCE_SEED);
    *held = look_at_memory(&watch, daemon);
    for (size_t i = count; i-- > 0;)
        client_close(buffers[i]->client);
    return clock_now() - watch.began - watch.paused;
}

/* Each is registered and shared, and another client attaches, watches and reads it with a prepared copy. */
static uint64_t live_regions(const struct daemon *daemon, size_t count, uint64_t *held)
{
    gpurdma_client *owner = client_open(daemon), *reader = client_open(daemon);
    struct buffer *from = buffer_new(owner, MEMORY_MALLOC, count * CELL, SOURCE_SEED);
    struct buffer *to = buffer_new(reader, MEMORY_SHARED, count * CELL, 0);
    gpurdma_region **own = scoped_alloc(2 * count * sizeof(void *)), **attached = own + count;
    struct stopwatch watch = {.began = clock_now()};
    for (size_t i = 0; i < count; i++) {
        gpurdma_prepared *prepared;
        gpurdma_request request;
        must(gpurdma_register(owner, from->address + i * CELL, CELL, 0, &own[i]));
        attached[i] = attach(reader, share(own[i], GPURDMA_READ));
        must(gpurdma_watch(attached[i], NULL, &request));
        struct gpurdma_layout src = {sizeof(src), .region = attached[i], .bytes = CELL};
        const struct gpurdma_layout *dst =
            &(struct gpurdma_layout){sizeof(src), .region = to->region, .offset = i * CELL, .bytes = CELL};
        must(gpurdma_prepare(&dst, 1, &src, &prepared));
        must(gpurdma_replay(prepared, NULL, &request));
        await_bytes(reader, request, CELL);
    }
    *held = look_at_memory(&watch, daemon);
    for (size_t i = 0; i < count; i++) {
        must(gpurdma_release(own[i]));
        must(gpurdma_release(attached[i]));
    }
    uint64_t time = clock_now() - watch.began - watch.paused;
    buffer_expect_all(to, SOURCE_SEED);
    return time;
}

/* One copy, which swaps neighbouring pages. The daemon holds the layouts only while it runs. */
static uint64_t live_pieces(const struct daemon *daemon, size_t count, uint64_t *held)
{
    gpurdma_client *client = client_open(daemon);
    struct buffer *from = buffer_new(client, MEMORY_SHARED, count * CELL, SOURCE_SEED);
    struct buffer *to = buffer_new(client, MEMORY_SHARED, count * CELL, 0);
    uint64_t *offsets = scoped_alloc(count * sizeof(*offsets));
    for (size_t i = 0; i < count; i++)
        offsets[i] = (i ^ 1) * CELL;
    gpurdma_request request;
    uint64_t began = clock_now();
    must(gpurdma_copy_pages(to->region, offsets, from->region, offsets, count, CELL, NULL, &request));
    await_bytes(client, request, count * CELL);
    uint64_t time = clock_now() - began;
    *held =
        status_bytes(daemon, "VmHWM:") - status_bytes(daemon, "RssFile:") - status_bytes(daemon, "RssShmem:");
    buffer_expect_all(to, SOURCE_SEED);
    return time;
}

static void *prepare(const struct series *series)
{
    struct rlimit files;
    (void)series;
    must_sys(getrlimit(RLIMIT_NOFILE, &files));
    must_sys(setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max}));
    return NULL;
}

/* With a new daemon each time, since freed memory is kept. */
static double cost_of_each(const struct series *series, size_t times)
{
    const struct work *work = series->work;
    size_t count = (series->rehearsal ? 2 : work->usual) * times;
    uint64_t mark = cleanup_mark(), held;
    move_to_node(series, 1);
    struct daemon *daemon = daemon_start(&(struct daemon_options){.local = true});
    move_to_node(series, 0);
    uint64_t before = own_bytes(daemon), time = work->live(daemon, count, &held);
    cleanup_to(mark);
    return (work->memory ? (double)held - (double)before : (double)time) / (double)count;
}

static double measure_tenfold(const struct series *series)
{
    return cost_of_each(series, 10);
}

static double measure_usual(const struct series *series, unsigned setting)
{
    (void)setting;
    return cost_of_each(series, 1);
}

static const struct peer usual = {.name = "a tenth", .measure = measure_usual};

#define ROWS(title, count, live)                                                                             \
    {"scaling: " title ", time each",    NANOSECONDS, ON_HOST,        ALLOWED, &usual,                       \
     &(struct work){count, live, false}, prepare,     measure_tenfold},                                      \
    {                                                                                                        \
        "scaling: " title ", memory each", PLAIN_BYTES, ON_HOST, ALLOWED, &usual,                            \
            &(struct work){count, live, true}, prepare, measure_tenfold                                      \
    }

static const struct row rows[] = {
    ROWS("200 clients", 20, live_clients),
    ROWS("2,000 regions", 200, live_regions),
    ROWS("1,000,000 pieces", 100000, live_pieces),
};

const struct rows scaling_rows = {rows, ARRAY_SIZE(rows)};
