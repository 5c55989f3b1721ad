/* What many rails gain, and what idle links cost. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/bench/stream.h"
#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/rails.h"
#include "tests/support/scratch.h"

#define MEGABITS 2000
#define MESH_DAEMONS 32
#define WATCH_MS 2000

static const struct stream_work puts_of_16_mib = {.src = MEMORY_SHARED,
                                                  .dst = MEMORY_SHARED,
                                                  .size = 16 * MIB,
                                                  .count = 8,
                                                  .window = 2,
                                                  .channel = CHANNEL_TCP};

/* The same work in two ways. */
struct rivals {
    struct stream *ours, *peers;
};

static struct stream *stream_with(const struct series *series, const struct cabling *cabling,
                                  const char *const *arguments)
{
    struct stream *stream = scoped_alloc(sizeof(*stream));
    struct buffer *buffers[2];
    stream->work = puts_of_16_mib;
    if (series->rehearsal)
        stream->work.count = stream->work.window;
    for (unsigned end = 2; end-- > 0;) {
        move_to_node(series, end);
        struct daemon *daemon = cabling_daemon(cabling, end, arguments);
        buffers[end] = buffer_new(client_open(daemon), MEMORY_SHARED, stream->work.size * stream->work.window,
                                  end ? 0 : SOURCE_SEED);
    }
    stream->ends = (struct two_ends){buffers[0]->client, buffers[0], buffers[1], buffers[0]->region,
                                     buffer_attach(buffers[0]->client, buffers[1], READ_WRITE)};
    return stream;
}

static void *prepare_cables(const struct series *series)
{
    struct rivals *rivals = scoped_alloc(sizeof(*rivals));
    if (cabling_problem())
        return rivals;
    struct cabling cabling = cabling_new();
    for (unsigned cable = 0; cable < 2; cable++)
        cabling_shape(&cabling, cable, MEGABITS);
    rivals->ours = stream_with(series, &cabling, WORDS("--interfaces", "rail0,rail1"));
    rivals->peers = stream_with(series, &cabling, WORDS("--interfaces", "rail0"));
    snprintf(series->note, NOTE_MAX, "veth pairs between two namespaces, each held to %d Mbit/s by tbf",
             MEGABITS);
    return rivals;
}

static double measure_ours(const struct series *series)
{
    const struct rivals *rivals = series->rig;
    return rivals->ours ? stream_run(rivals->ours) : NAN;
}

static double measure_peers(const struct series *series, unsigned setting)
{
    (void)setting;
    return stream_run(((const struct rivals *)series->rig)->peers);
}

static uint64_t anonymous_bytes(const struct daemon *daemon)
{
    const char *line = strstr(file_text(scoped_text("/proc/%d/status", daemon->pid)), "RssAnon:");
    require(line);
    return strtoull(line + strlen("RssAnon:"), NULL, 10) * KIB;
}

static void *prepare_mesh(const struct series *series)
{
    struct mesh *mesh = scoped_alloc(sizeof(*mesh));
    *mesh = mesh_start(series->rehearsal ? 3 : MESH_DAEMONS, NULL);
    uint64_t before = anonymous_bytes(mesh->daemons[0]);
    mesh_add_round(mesh);
    uint64_t each_peer = (anonymous_bytes(mesh->daemons[0]) - before) / (mesh->count - 1);
    mesh_add_round(mesh);
    sleep_ms(series->rehearsal ? 0 : WATCH_MS);
    snprintf(series->note, NOTE_MAX,
             "from %u daemons all-to-all, with what each costs without a link; a peer takes %lu KiB",
             mesh->count, each_peer / KIB);
    return mesh;
}

static uint64_t mesh_processor_time(const struct mesh *mesh)
{
    uint64_t sum = 0;
    for (unsigned i = 0; i < mesh->count; i++)
        sum += processor_time(mesh->daemons[i]->pid);
    return sum;
}

static double measure_idle_links(const struct series *series)
{
    const struct mesh *mesh = series->rig;
    uint64_t began = clock_now(), before = mesh_processor_time(mesh);
    sleep_ms(series->rehearsal ? 1 : WATCH_MS);
    double percent = 100.0 * (double)(mesh_processor_time(mesh) - before) / (double)(clock_now() - began);
    return percent * 1000 / (mesh->count * (mesh->count - 1));
}

static const struct peer one_link = {"one link", .problem = cabling_problem, .measure = measure_peers};

static const struct row rows[] = {
    {"16 MiB puts over two equal links", MIB_PER_SECOND, ON_HOST, 1.8, &one_link, NULL, prepare_cables,
     measure_ours},
    {"1,000 idle links: share of a core", PERCENT, ON_HOST, 5, NULL, NULL, prepare_mesh, measure_idle_links},
};

const struct rows rail_rows = {rows, ARRAY_SIZE(rows)};
