/* A file in the page cache goes to another node's memory: over TCP, which sends its pages without a copy. */
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "tests/bench/nodes.h"
#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/disk.h"
#include "tests/support/scratch.h"

#define SIZE (2048 * MIB)
#define SMALL_SIZE (200 * MIB)
#define HOP_SIZE (512 * MIB) /* also far beyond any cache, and quicker */
#define SHIFT (4 * KIB)
#define SHIFTS 251

struct node {
    struct daemon *daemon;
    gpurdma_client *client;
    gpurdma_region *file, *far;
};

struct rig {
    uint64_t scale, copies;
    struct node near;
    struct buffer *far;
    uint64_t small_peak;
    gpurdma_region *between; /* for the hops alone; the requester's own, so TCP sends it without a copy too */
};

/* Written once for all rows, and synced, so that no write-back runs beside them. */
static int source_file(uint64_t size)
{
    static int fd = -1;
    if (fd < 0) {
        fd = (int)must_sys(open(scratch_folder("file"), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
        disk_fill(fd, size + SHIFTS * SHIFT, SOURCE_SEED);
        must_sys(fdatasync(fd));
    }
    return fd;
}

static uint64_t timed_copy(const struct rig *rig, gpurdma_region *dst, gpurdma_region *src, uint64_t offset,
                           uint64_t size)
{
    uint64_t began = clock_now();
    await_bytes(rig->near.client, copy_start(dst, 0, src, offset, size, NULL), size);
    return clock_now() - began;
}

/* Each copy starts elsewhere in the file, so that an earlier one's bytes do not pass for its own. */
static uint64_t next_offset(struct rig *rig)
{
    return ++rig->copies % SHIFTS * SHIFT;
}

static double send_file(struct rig *rig, uint64_t size)
{
    uint64_t offset = next_offset(rig), took = timed_copy(rig, rig->near.far, rig->near.file, offset, size);
    buffer_expect(rig->far, 0, size, SOURCE_SEED, offset);
    return mib_per_second(size, took);
}

static void *prepare(const struct series *series)
{
    struct rig *rig = scoped_alloc(sizeof(*rig));
    struct node *near = &rig->near;
    rig->scale = series->rehearsal ? 64 : 1;
    move_to_node(series, 1);
    rig->far = buffer_new(client_open(daemon_start(NULL)), MEMORY_SHARED, SIZE / rig->scale, 0);
    move_to_node(series, 0);
    near->daemon = daemon_start(NULL);
    near->client = client_open(near->daemon);
    near->file = disk_register(near->client, source_file(SIZE / rig->scale), 0, 0);
    near->far = buffer_attach(near->client, rig->far, READ_WRITE);
    send_file(rig, SMALL_SIZE / rig->scale);
    rig->small_peak = peak_memory(near->daemon->pid);
    return rig;
}

static void *prepare_with_hops(const struct series *series)
{
    struct rig *rig = prepare(series);
    rig->between = buffer_new(rig->near.client, MEMORY_SHARED, HOP_SIZE / rig->scale, 0)->region;
    return rig;
}

static double measure_rate(const struct series *series)
{
    struct rig *rig = series->rig;
    return send_file(rig, SIZE / rig->scale);
}

static double measure_slowest_hop(const struct series *series, unsigned setting)
{
    (void)setting;
    struct rig *rig = series->rig;
    uint64_t size = HOP_SIZE / rig->scale, offset = next_offset(rig);
    double file = mib_per_second(size, timed_copy(rig, rig->between, rig->near.file, offset, size));
    double tcp = mib_per_second(size, timed_copy(rig, rig->near.far, rig->between, 0, size));
    buffer_expect(rig->far, 0, size, SOURCE_SEED, offset);
    snprintf(series->note, NOTE_MAX,
             "the file is cached, but for %lu MiB read directly; the last hops alone, of 512 MiB: file %.0f, "
             "tcp %.0f MiB/s",
             daemon_counter(rig->near.daemon, "file_direct_bytes") / MIB, file, tcp);
    return MIN(file, tcp);
}

static double measure_growth(const struct series *series)
{
    struct rig *rig = series->rig;
    measure_rate(series);
    snprintf(series->note, NOTE_MAX, "the reading daemon's peak after 200 MiB: %.1f MiB",
             (double)rig->small_peak / MIB);
    return ((double)peak_memory(rig->near.daemon->pid) - (double)rig->small_peak) / MIB;
}

static const struct peer slowest_hop = {.name = "slowest hop", .measure = measure_slowest_hop};

static const struct row rows[] = {
    {"file -> remote memory, 2 GiB", MIB_PER_SECOND, ON_HOST, 0.85, &slowest_hop, NULL, prepare_with_hops,
     measure_rate},
    {"file, 2 GiB: memory beyond that for 200 MiB", MEBIBYTES, ON_HOST, 2, NULL, NULL, prepare,
     measure_growth},
};

const struct rows file_rows = {rows, ARRAY_SIZE(rows)};
