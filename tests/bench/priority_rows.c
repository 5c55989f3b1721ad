/* Small puts, one at a time, from a client that also keeps large puts to the same peer outstanding. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "tests/bench/stream.h"
#include "tests/bench/table.h"
#include "tests/support/check.h"
#include "tests/support/cleanup.h"

#define PROBE_BYTES (64 * KIB)
#define PROBES 1000
#define PROBES_WITHOUT_PRIORITIES 7 /* each waits for the whole load */
#define PAUSE_US 300                /* between probes, so that they do not displace the load */

static const struct stream_work load_work = {.size = 64 * MIB, .window = 4};

struct rig {
    struct stream *load;
    struct buffer *target; /* of the probes */
    gpurdma_region *to;
    gpurdma_request slots[STREAM_WINDOW_MAX];
    uint64_t probes;
    double load_rates[2][PAIRS_MAX]; /* without priorities, and with */
    unsigned runs[2];
};

static void *prepare(const struct series *series)
{
    struct rig *rig = scoped_alloc(sizeof(*rig));
    rig->load = stream_new(series, &load_work);
    rig->load->work.count = load_work.window;
    stream_run(rig->load);
    rig->target = buffer_new(rig->load->ends.dst->client, MEMORY_SHARED, PROBE_BYTES, 0);
    rig->to = buffer_attach(rig->load->ends.client, rig->target, GPURDMA_WRITE);
    return rig;
}

static void start_load(struct rig *rig, unsigned slot, int priority)
{
    struct stream *load = rig->load;
    rig->slots[slot] =
        copy_start(load->ends.to, slot * load->work.size, load->ends.from, stream_next_source(load, slot),
                   load->work.size, OPTS(.priority = priority));
}

/* Returns microseconds. Copies of the load that end meanwhile are replaced. */
static double probe(struct rig *rig, int priority, int load_priority)
{
    const struct two_ends *ends = &rig->load->ends;
    uint64_t offset = ++rig->probes % KIB * sizeof(uint64_t), began = clock_now();
    gpurdma_request request =
        copy_start(rig->to, 0, ends->from, offset, PROBE_BYTES, OPTS(.priority = priority));
    for (struct gpurdma_completion done = {.size = sizeof(done)}; done.request != request;) {
        require(gpurdma_queue_poll(gpurdma_default_queue(ends->client), &done, 1, PATIENCE_MS) == 1);
        must(done.status);
        for (unsigned slot = 0; slot < load_work.window; slot++)
            if (rig->slots[slot] == done.request)
                start_load(rig, slot, load_priority);
    }
    uint64_t took = clock_now() - began;
    require(memcmp(rig->target->address, ends->src->address + offset, PROBE_BYTES) == 0);
    return (double)took / MICROSECOND;
}

static void note_load(const struct series *series, bool priorities, double rate)
{
    struct rig *rig = series->rig;
    rig->load_rates[priorities][rig->runs[priorities]++] = rate;
    const char *without = rig->runs[false]
                              ? scoped_text("; %.0f without priorities",
                                            quantile(rig->load_rates[false], rig->runs[false], 0.5))
                              : "";
    snprintf(series->note, NOTE_MAX, "the load, %u puts of %lu MiB kept outstanding, moved %.0f MiB/s%s",
             load_work.window, rig->load->work.size / MIB,
             quantile(rig->load_rates[true], rig->runs[true], 0.5), without);
}

static double probe_under_load(const struct series *series, bool priorities, double share)
{
    struct rig *rig = series->rig;
    struct stream *load = rig->load;
    int load_priority = priorities ? GPURDMA_PRIORITY_BULK : GPURDMA_PRIORITY_NORMAL;
    unsigned count = priorities && !series->rehearsal ? PROBES : PROBES_WITHOUT_PRIORITIES;
    double times[PROBES];
    uint64_t copies_before = load->copies, began = clock_now();
    for (unsigned slot = 0; slot < load_work.window; slot++)
        start_load(rig, slot, load_priority);
    for (unsigned i = 0; i < count; i++) {
        usleep(PAUSE_US);
        times[i] = probe(rig, priorities ? GPURDMA_PRIORITY_URGENT : GPURDMA_PRIORITY_NORMAL, load_priority);
    }
    for (unsigned slot = 0; slot < load_work.window; slot++)
        await_bytes(load->ends.client, rig->slots[slot], load->work.size);
    note_load(series, priorities,
              mib_per_second((load->copies - copies_before) * load->work.size, clock_now() - began));
    stream_check(load, load->ends.dst);
    return quantile(times, count, share);
}

static double measure_median(const struct series *series)
{
    return probe_under_load(series, true, 0.5);
}

static double measure_p99(const struct series *series)
{
    return probe_under_load(series, true, 0.99);
}

static double measure_without_priorities(const struct series *series, unsigned setting)
{
    (void)setting;
    return probe_under_load(series, false, 0.5);
}

static const struct peer no_priorities = {.name = "no priorities", .measure = measure_without_priorities};

static const struct row rows[] = {
    {"urgent 64 KiB under bulk, median", MICROSECONDS, ON_HOST, 0.02, &no_priorities, NULL, prepare,
     measure_median},
    {"urgent 64 KiB under bulk, p99", MICROSECONDS, ON_HOST, 500, NULL, NULL, prepare, measure_p99},
};

const struct rows priority_rows = {rows, ARRAY_SIZE(rows)};
