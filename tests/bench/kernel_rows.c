/* Device queues: how fast the daemon drains them, and on a GPU what a kernel gains by them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/bench/nodes.h"
#include "tests/device/party.h"
#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/gpu_memory.h"

#define HOST_THREADS 2U
#define HOST_DEPTH 16384U /* the posters share the daemon's core, and take turns with it */
#define WINDOW_WORDS 65536U
#define BLOCKS 8U
#define MANY_QUEUES 1024U
#define THREADS 256U
#define TRIP_BYTES_MAX (4 * KIB)

/* Region 0 is another client's host memory, and region 1 the GPU's. */
struct rig {
    gpurdma_client *client;
    struct buffer *target, *source;
    gpurdma_region *regions[2];
    gpurdma_device *device;
    struct gpurdma_device_view view;
};

static struct rig *rig_new(const struct series *series, int device, bool one_node)
{
    struct rig *rig = scoped_alloc(sizeof(*rig));
    struct two_ends ends =
        two_ends_new(series, (struct route){.one_node = one_node},
                     (struct end){device == GPURDMA_HOST ? MEMORY_SHARED : MEMORY_GPU, TRIP_BYTES_MAX},
                     (struct end){MEMORY_SHARED, sizeof(uint64_t) * HOST_THREADS * WINDOW_WORDS});
    *rig = (struct rig){ends.client, ends.dst, ends.src, .regions = {ends.to, ends.from}};
    struct gpurdma_device_opts opts = {.size = sizeof(opts),
                                       .device = device,
                                       .queue_count = BLOCKS,
                                       .depth = device == GPURDMA_HOST ? HOST_DEPTH : 0,
                                       .regions = rig->regions,
                                       .region_count = 2};
    must(gpurdma_device_open(rig->client, &opts, &rig->device, &rig->view));
    return rig;
}

struct poster {
    pthread_t thread;
    const struct rig *rig;
    unsigned queue;
    uint64_t count;
};

static void *post(void *argument)
{
    const struct poster *poster = argument;
    must(post_values_on_host(&poster->rig->view, poster->queue, WINDOW_WORDS, poster->count));
    return NULL;
}

static double millions_per_second(uint64_t count, uint64_t began)
{
    return (double)count * MICROSECOND / (double)(clock_now() - began);
}

static double post_from_host(const struct series *series, const struct rig *rig)
{
    struct poster posters[HOST_THREADS];
    uint64_t count = (uint64_t)WINDOW_WORDS * (series->rehearsal ? 1 : 64);
    buffer_fill(rig->target, 0);
    uint64_t began = clock_now();
    for (unsigned i = 0; i < HOST_THREADS; i++) {
        posters[i] = (struct poster){.rig = rig, .queue = i, .count = count};
        must(-pthread_create(&posters[i].thread, NULL, post, &posters[i]));
    }
    for (unsigned i = 0; i < HOST_THREADS; i++)
        pthread_join(posters[i].thread, NULL);
    double rate = millions_per_second(HOST_THREADS * count, began);
    for (size_t i = 0; i < (size_t)HOST_THREADS * WINDOW_WORDS; i++)
        require(buffer_word(rig->target, 8 * i) == count - WINDOW_WORDS + i % WINDOW_WORDS + 1);
    return rate;
}

static double measure_host(const struct series *series)
{
    return post_from_host(series, series->rig);
}

static double rate_over_tcp(const struct series *series)
{
    uint64_t mark = cleanup_mark();
    double rate = post_from_host(series, rig_new(series, GPURDMA_HOST, false));
    cleanup_to(mark);
    return rate;
}

static double percent_of_core_at_rest(const struct series *series, unsigned queues)
{
    uint64_t mark = cleanup_mark();
    struct daemon *daemon = daemon_start(NULL);
    struct gpurdma_device_opts opts = {.size = sizeof(opts), .device = GPURDMA_HOST, .queue_count = queues};
    gpurdma_device *device;
    struct gpurdma_device_view view;
    must(gpurdma_device_open(client_open(daemon), &opts, &device, &view));
    sleep_ms(series->rehearsal ? 1 : 200);
    uint64_t began = clock_now(), before = processor_time(daemon->pid);
    sleep_ms(series->rehearsal ? 1 : 1000);
    double percent = 100.0 * (double)(processor_time(daemon->pid) - before) / (double)(clock_now() - began);
    cleanup_to(mark);
    return percent;
}

static void *prepare_host(const struct series *series)
{
    double few = percent_of_core_at_rest(series, BLOCKS), many = percent_of_core_at_rest(series, MANY_QUEUES);
    snprintf(series->note, NOTE_MAX,
             "one run each: %.1f M/s over TCP; at rest the daemon takes %.2f%% of a core for %u queues, "
             "%.2f%% for %u",
             rate_over_tcp(series), few, BLOCKS, many, MANY_QUEUES);
    return rig_new(series, GPURDMA_HOST, true);
}

#ifdef HAVE_CUDA
#include "gpu-agent/driver.h"

/* A kernel needs no core, but the daemon, its agent and the caller each want one. */
static void spread_over_cores(const struct series *series, struct series *unpinned)
{
    *unpinned = *series;
    unpinned->pinned = false;
    move_to_node(unpinned, 0);
}

static void *prepare_gpu(const struct series *series)
{
    struct series unpinned;
    spread_over_cores(series, &unpinned);
    kernels_load();
    return rig_new(&unpinned, 0, true);
}

/* Returns when it began. */
static uint64_t run_kernel(const struct rig *rig, const char *name, unsigned blocks, unsigned threads,
                           void **parameters)
{
    buffer_fill(rig->target, 0);
    must(gpurdma_device_wake(rig->device));
    uint64_t began = clock_now();
    kernel_launch(name, blocks, threads, NULL, parameters);
    must_cuda(cuda_driver()->cuStreamSynchronize(NULL));
    return began;
}

static double measure_posts(const struct series *series)
{
    struct rig *rig = series->rig;
    unsigned rounds = series->rehearsal ? 2 : 2000;
    uint64_t began = run_kernel(rig, "post_values", BLOCKS, THREADS, (void *[]){&rig->view, &rounds});
    double rate = millions_per_second((uint64_t)rounds * BLOCKS * THREADS, began);
    for (size_t i = 0; i < (size_t)BLOCKS * THREADS; i++)
        require(buffer_word(rig->target, 8 * i) == rounds);
    return rate;
}

static double measure_host_driven(const struct series *series, unsigned setting)
{
    (void)setting;
    const struct rig *rig = series->rig;
    uint64_t rounds = series->rehearsal ? 3 : 3000, began = clock_now();
    for (uint64_t value = 1; value <= rounds; value++) {
        kernel_launch("write_value", 1, 1, NULL, (void *[]){&rig->source->address, &value});
        must_cuda(cuda_driver()->cuStreamSynchronize(NULL));
        await_bytes(rig->client, copy_start(rig->regions[0], 0, rig->regions[1], 0, 8, NULL), 8);
        require(buffer_word(rig->target, 0) == value);
    }
    return millions_per_second(rounds, began);
}

static double measure_round_trip(const struct series *series)
{
    struct rig *rig = series->rig;
    uint64_t bytes = *(const uint64_t *)series->work;
    unsigned rounds = series->rehearsal ? 3 : 10000;
    uint64_t began = run_kernel(rig, "make_round_trips", 1, 1, (void *[]){&rig->view, &rounds, &bytes});
    double each = (double)(clock_now() - began) / MICROSECOND / rounds;
    must(gpurdma_device_status(rig->device, 0, NULL));
    require(bytes > 8 ? buffer_holds(rig->target, 0, bytes, SOURCE_SEED, 0)
                      : buffer_word(rig->target, 0) == rounds);
    return each;
}

/* One run of the example times both forms. */
struct matrix_rig {
    struct daemon *daemon;
    double host_driven;
};

static void *prepare_matrix(const struct series *series)
{
    struct series unpinned;
    spread_over_cores(series, &unpinned);
    struct matrix_rig *rig = scoped_alloc(sizeof(*rig));
    rig->daemon = daemon_start(NULL);
    return rig;
}

static double batches_per_microsecond(const char *output, const char *label)
{
    const char *figure = strstr(output, label);
    require(figure);
    return 1 / strtod(figure + strlen(label), NULL);
}

static double measure_matrix(const struct series *series)
{
    struct matrix_rig *rig = series->rig;
    const char *batch = series->work;
    const char *output = run_example("kernel_matrix", rig->daemon, rig->daemon,
                                     WORDS(series->rehearsal ? "1" : "1000", batch));
    rig->host_driven = strtod(batch, NULL) * batches_per_microsecond(output, "host ");
    return strtod(batch, NULL) * batches_per_microsecond(output, "kernel ");
}

static double recall_host_driven(const struct series *series, unsigned setting)
{
    (void)setting;
    return ((struct matrix_rig *)series->rig)->host_driven;
}

static const struct peer host_loop = {.name = "launch, sync, put", .measure = measure_host_driven};
static const struct peer host_form = {.name = "host-driven", .measure = recall_host_driven};
static const uint64_t word_bytes = 8, page_bytes = TRIP_BYTES_MAX;
#endif

static const struct row rows[] = {
    {"8-byte entries from host threads, one node", MILLION_PER_SECOND, ON_HOST, 10, NULL, NULL, prepare_host,
     measure_host},
#ifdef HAVE_CUDA
    {"8-byte puts from a kernel", MILLION_PER_SECOND, ON_GPU, 10, NULL, NULL, prepare_gpu, measure_posts},
    {"8-byte puts from a kernel, against the host", MILLION_PER_SECOND, ON_GPU, 50, &host_loop, NULL,
     prepare_gpu, measure_posts},
    {"a kernel's 8-byte put to the host, completed", MICROSECONDS, ON_GPU, 5, NULL, &word_bytes, prepare_gpu,
     measure_round_trip},
    {"a kernel's 4 KiB put to the host, completed", MICROSECONDS, ON_GPU, 25, NULL, &page_bytes, prepare_gpu,
     measure_round_trip},
    {"matrix times vectors, in batches of 1", MILLION_PER_SECOND, ON_GPU, 4.5, &host_form, "1",
     prepare_matrix, measure_matrix},
    {"matrix times vectors, in batches of 32", MILLION_PER_SECOND, ON_GPU, 1, &host_form, "32",
     prepare_matrix, measure_matrix},
    {"matrix times vectors, in batches of 1,024", MILLION_PER_SECOND, ON_GPU, 1, &host_form, "1024",
     prepare_matrix, measure_matrix},
#endif
};

const struct rows kernel_rows = {rows, ARRAY_SIZE(rows)};
