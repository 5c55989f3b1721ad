/* Copies of GPU memory through the agent. */
#include "tests/bench/bare_gpu.h"
#include "tests/support/cleanup.h"

struct side_by_side {
    struct stream *gpu, *host;
};

static void *prepare_local(const struct series *series)
{
    return bare_copies_new(stream_new(series, series->work));
}

static double measure_local(const struct series *series)
{
    return stream_run(((struct bare_copies *)series->rig)->stream);
}

static double measure_bare(const struct series *series, unsigned setting)
{
    (void)setting;
    return bare_copies_run(series->rig);
}

static void *prepare_both(const struct series *series)
{
    struct side_by_side *both = scoped_alloc(sizeof(*both));
    struct stream_work on_host = *(const struct stream_work *)series->work;
    on_host.src = on_host.dst = MEMORY_SHARED;
    both->gpu = stream_new(series, series->work);
    both->host = stream_new(series, &on_host);
    return both;
}

static double measure_gpu(const struct series *series)
{
    return stream_run(((struct side_by_side *)series->rig)->gpu);
}

static double measure_host(const struct series *series, unsigned setting)
{
    (void)setting;
    return stream_run(((struct side_by_side *)series->rig)->host);
}

static const struct peer pinned_copy = {.name = "pinned copy", .measure = measure_bare};
static const struct peer device_copy = {.name = "device copy", .measure = measure_bare};
static const struct peer host_to_host = {.name = "host to host", .measure = measure_host};

#define LARGE .size = 256 * MIB, .window = 3
#define LOCAL LARGE, .route.one_node = true, .channel = GPURDMA_CHANNEL_GPU

static const struct stream_work download = {LOCAL, .count = 24, .src = MEMORY_GPU, .dst = MEMORY_SHARED};
static const struct stream_work upload = {LOCAL, .count = 24, .src = MEMORY_SHARED, .dst = MEMORY_GPU};
static const struct stream_work on_device = {LOCAL, .count = 600, .src = MEMORY_GPU, .dst = MEMORY_GPU};
static const struct stream_work over_tcp = {LARGE, .count = 6, .src = MEMORY_GPU, .dst = MEMORY_GPU,
                                            .channel = GPURDMA_CHANNEL_TCP};

static const struct row rows[] = {
    {"256 MiB, GPU to shared host memory", MIB_PER_SECOND, ON_GPU, 0.9, &pinned_copy, &download,
     prepare_local, measure_local},
    {"256 MiB, shared host memory to GPU", MIB_PER_SECOND, ON_GPU, 0.9, &pinned_copy, &upload, prepare_local,
     measure_local},
    {"256 MiB, GPU to GPU", MIB_PER_SECOND, ON_GPU, 0.9, &device_copy, &on_device, prepare_local,
     measure_local},
    {"256 MiB, GPU to TCP to GPU", MIB_PER_SECOND, ON_GPU, 0.9, &host_to_host, &over_tcp, prepare_both,
     measure_gpu},
};

const struct rows gpu_rows = {rows, ARRAY_SIZE(rows)};
