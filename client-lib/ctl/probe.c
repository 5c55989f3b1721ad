#include "client-lib/ctl/probe.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>

#define RUNS_MAX 31
#define PROBE_NS (80 * MILLISECOND)
#define PIECES_MAX (16 * KIB)
#define LEAST_BYTES 64
#define SMALL_CHUNK (64 * KIB)
#define CHUNKS_IN_FLIGHT 8
#define ALL_CHANNELS (2 * CHANNEL_FILE - 1)
#define PACKED (GPURDMA_PACK_SRC | GPURDMA_PACK_DST)
#define UNPACKED (GPURDMA_NO_PACK_SRC | GPURDMA_NO_PACK_DST)

/* Copies between two regions. After a failure, which error keeps, nothing more is copied or noted. */
struct route {
    struct calibration *calibration;
    unsigned channel;
    gpurdma_region *dst, *src;
    int error;
    double least_ns, byte_ns; /* set by fit_contiguous */
};

struct probe {
    uint64_t count, piece_bytes;
    bool scatter_dst, scatter_src;
    unsigned flags, chunk_bytes;
};

/* Scattered pieces are spread over the whole region, and no two neighbours follow each other. */
static uint64_t *offsets_of(const struct route *route, const struct probe *probe, bool scattered)
{
    uint64_t *offsets = calloc(probe->count, sizeof(*offsets));
    for (uint64_t i = 0; offsets && i < probe->count; i++)
        offsets[i] = i * (scattered ? route->calibration->size / probe->count : probe->piece_bytes);
    return offsets;
}

static int copy_once(const struct route *route, const struct probe *probe, const uint64_t *dst_offsets,
                     const uint64_t *src_offsets)
{
    unsigned allowed = route->channel | (route->channel == CHANNEL_STAGED ? CHANNEL_MEMCPY : 0);
    struct gpurdma_copy_opts opts = {.size = sizeof(opts),
                                     .flags = probe->flags,
                                     .require_channels = route->channel,
                                     .avoid_channels = ALL_CHANNELS & ~allowed,
                                     .chunk_bytes = probe->chunk_bytes};
    gpurdma_request request;
    int error = probe->count == 1
                    ? gpurdma_copy(route->dst, 0, route->src, 0, probe->piece_bytes, &opts, &request)
                    : gpurdma_copy_pages(route->dst, dst_offsets, route->src, src_offsets, probe->count,
                                         probe->piece_bytes, &opts, &request);
    return check_call(error ? error : gpurdma_wait(route->calibration->client, request, -1),
                      route->calibration->failure);
}

/* The median, after one copy to warm up. */
static double time_ns(struct route *route, struct probe probe)
{
    uint64_t *dst = offsets_of(route, &probe, probe.scatter_dst),
             *src = offsets_of(route, &probe, probe.scatter_src);
    if (!route->error)
        route->error = dst && src ? copy_once(route, &probe, dst, src)
                                  : failure_set(route->calibration->failure, CAUSE_NO_MEMORY, "%s",
                                                cause_text(CAUSE_NO_MEMORY));
    uint64_t times[RUNS_MAX] = {0};
    size_t runs = 0;
    for (uint64_t total = 0; !route->error && runs < RUNS_MAX && total < PROBE_NS; total += times[runs++]) {
        uint64_t start = clock_now();
        route->error = copy_once(route, &probe, dst, src);
        times[runs] = clock_now() - start;
    }
    free(dst);
    free(src);
    qsort(times, runs, sizeof(*times), compare_times);
    size_t middle = runs / 2;
    return (double)times[middle];
}

/* A difference that is lost in the noise counts as small, never as nothing. */
static double excess(double ns, double base_ns)
{
    return MAX(ns - base_ns, ns / 100);
}

static void note(const struct route *route, const char *term, double value)
{
    char name[64];
    snprintf(name, sizeof(name), "%s.%s", channel_name(route->channel), term);
    if (!route->error)
        json_object_set_new(route->calibration->costs, name, json_real(round(MAX(value, 0.01) * 100) / 100));
}

static void note_rate(const struct route *route, const char *term, double byte_ns)
{
    note(route, term, (double)SECOND / (double)MIB / byte_ns);
}

static double time_least(struct route *route)
{
    return time_ns(route, (struct probe){.count = 1, .piece_bytes = LEAST_BYTES, .flags = UNPACKED});
}

/* Leaves the costs for each chunk in it, which are small at the path's largest chunk. */
static double time_each_byte(struct route *route)
{
    uint64_t size = route->calibration->size;
    double ns = time_ns(route, (struct probe){.count = 1, .piece_bytes = size, .flags = UNPACKED});
    return excess(ns, route->least_ns) / (double)size;
}

static void fit_contiguous(struct route *route)
{
    uint64_t size = route->calibration->size, chunks = size / SMALL_CHUNK;
    route->least_ns = time_least(route);
    route->byte_ns = time_each_byte(route);
    double chunked = time_ns(
        route,
        (struct probe){.count = 1, .piece_bytes = size, .flags = UNPACKED, .chunk_bytes = SMALL_CHUNK});
    double chunk_ns = excess(chunked, route->least_ns + route->byte_ns * (double)size) / (double)chunks;
    if (route->channel != CHANNEL_MEMCPY) {
        /* Noise can hide that difference, and chunks that seem free would be planned far too small. */
        chunk_ns = MAX(chunk_ns, (route->least_ns - route->calibration->call_ns) / CHUNKS_IN_FLIGHT);
        note(route, "latency_ns", excess(route->least_ns, route->calibration->call_ns + chunk_ns));
    }
    note(route, "chunk_ns", chunk_ns);
    note_rate(route, "mib_per_s", route->byte_ns);
}

/* What each piece costs beyond its bytes. */
static double time_each_piece(struct route *route, struct probe probe)
{
    probe.count =
        MIN(route->calibration->size / probe.piece_bytes / 2, probe.count ? probe.count : PIECES_MAX);
    double bytes = (double)(probe.count * probe.piece_bytes);
    return excess(time_ns(route, probe), route->least_ns + route->byte_ns * bytes) / (double)probe.count;
}

static struct probe pieces(uint64_t piece_bytes, unsigned flags)
{
    return (struct probe){
        .piece_bytes = piece_bytes, .scatter_dst = true, .scatter_src = true, .flags = flags};
}

/* Large pieces show what packing costs for each byte, and then small ones what it costs for each piece. */
static void fit_packing(struct route *route, uint64_t small_bytes)
{
    const uint64_t large_bytes = 32 * KIB;
    double byte_ns = time_each_piece(route, pieces(large_bytes, PACKED)) / (double)large_bytes;
    note_rate(route, "pack_mib_per_s", byte_ns);
    note(route, "pack_piece_ns",
         excess(time_each_piece(route, pieces(small_bytes, PACKED)), byte_ns * (double)small_bytes));
}

static struct route route_of(struct calibration *calibration, unsigned channel, gpurdma_region *dst,
                             gpurdma_region *src)
{
    return (struct route){.calibration = calibration, .channel = channel, .dst = dst, .src = src};
}

static int fit_without_packing(struct route *route)
{
    fit_contiguous(route);
    note(route, "piece_ns", time_each_piece(route, pieces(LEAST_BYTES, UNPACKED)));
    return route->error;
}

int probe_memcpy(struct calibration *calibration)
{
    struct route route = route_of(calibration, CHANNEL_MEMCPY, calibration->other_host, calibration->host);
    fit_without_packing(&route);
    calibration->call_ns = route.least_ns;
    return route.error;
}

int probe_staged(struct calibration *calibration, gpurdma_region *heap)
{
    struct route route = route_of(calibration, CHANNEL_STAGED, calibration->host, heap);
    return fit_without_packing(&route);
}

int probe_verbs(struct calibration *calibration, gpurdma_region *remote)
{
    struct route route = route_of(calibration, CHANNEL_VERBS, remote, calibration->host);
    return fit_without_packing(&route);
}

int probe_file(struct calibration *calibration, gpurdma_region *file)
{
    struct route route = route_of(calibration, CHANNEL_FILE, calibration->host, file);
    struct probe in_memory = {.piece_bytes = LEAST_BYTES, .scatter_dst = true, .flags = UNPACKED};
    struct probe in_file = {.count = KIB, .piece_bytes = LEAST_BYTES, .scatter_src = true, .flags = UNPACKED};
    fit_contiguous(&route);
    note(&route, "piece_ns", time_each_piece(&route, in_memory));
    note(&route, "seek_ns", time_each_piece(&route, in_file));
    return route.error;
}

/* Replies to gets are copied, and puts are not. The pieces are near the length at which packing begins to
 * pay. */
int probe_tcp(struct calibration *calibration, gpurdma_region *remote)
{
    const uint64_t piece_bytes = 256;
    struct route route = route_of(calibration, CHANNEL_TCP, calibration->host, remote);
    fit_contiguous(&route);
    note(&route, "piece_ns", time_each_piece(&route, pieces(piece_bytes, UNPACKED)));
    fit_packing(&route, piece_bytes);
    route.dst = remote;
    route.src = calibration->host;
    note_rate(&route, "zero_copy_mib_per_s", time_each_byte(&route));
    return route.error;
}

int probe_gpu(struct calibration *calibration, gpurdma_region *gpu, gpurdma_region *other_gpu)
{
    struct route route = route_of(calibration, CHANNEL_GPU, gpu, calibration->host);
    struct probe one_by_one = pieces(LEAST_BYTES, UNPACKED), pair = pieces(LEAST_BYTES, PACKED);
    one_by_one.count = 256;
    pair.count = 2;
    fit_contiguous(&route);
    note(&route, "piece_ns", time_each_piece(&route, one_by_one));
    double launch_ns = excess(time_ns(&route, pair), route.least_ns);
    note(&route, "pack_chunk_ns", launch_ns);
    note(&route, "pack_host_piece_ns", time_each_piece(&route, pieces(LEAST_BYTES, PACKED)));

    route.src = other_gpu;
    route.least_ns = time_least(&route);
    route.byte_ns = time_each_byte(&route);
    note_rate(&route, "device_mib_per_s", route.byte_ns);
    route.least_ns += launch_ns;
    fit_packing(&route, LEAST_BYTES);
    return route.error;
}
