/* The daemon as a service: the pause at a restart, the cost of joining, and how clients share it. */
#include <pthread.h>
#include <stdio.h>

#include "tests/bench/stream.h"
#include "tests/bench/table.h"
#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/scratch.h"

#define REGIONS 1000
#define REGION_BYTES (64 * KIB)
#define JOINS 101
#define BULK_BYTES (16 * MIB)
#define BULK_WINDOW 4
#define CONTEST_TIME (500 * MILLISECOND)

/* Two nodes. The near one has two tenants beside its main socket, with weights 3 and 1. */
struct rig {
    struct daemon *near;
    const char *sockets[2];
    gpurdma_client *far;
    struct buffer *target;

    gpurdma_client *client;
    struct buffer *source;
    gpurdma_region *to;
    uint64_t round;
    struct sender *senders[2];
};

static struct rig *rig_new(const struct series *series, size_t target_bytes)
{
    struct rig *rig = scoped_alloc(sizeof(*rig));
    move_to_node(series, 1);
    rig->far = client_open(daemon_start(NULL));
    rig->target = buffer_new(rig->far, MEMORY_SHARED, target_bytes, 0);
    move_to_node(series, 0);
    rig->sockets[0] = scratch_path("heavy");
    rig->sockets[1] = scratch_path("light");
    const char *text = scoped_text("[tenant heavy]\nsocket = %s\nweight = 3\n[tenant light]\nsocket = %s\n",
                                   rig->sockets[0], rig->sockets[1]);
    rig->near =
        daemon_start(&(struct daemon_options){.arguments = WORDS("--config", scratch_file("conf", text))});
    return rig;
}

static void put_and_check(struct rig *rig)
{
    uint64_t offset = ++rig->round % KIB * sizeof(uint64_t);
    must(copy_now(rig->client, rig->to, 0, rig->source->region, offset, KIB, NULL));
    buffer_expect(rig->target, 0, KIB, SOURCE_SEED, offset);
}

static struct rig *prepare_with(const struct series *series, enum memory kind, unsigned regions)
{
    struct rig *rig = rig_new(series, KIB);
    rig->client = client_open(rig->near);
    for (unsigned i = 0; i < (series->rehearsal ? MIN(regions, 10) : regions); i++) {
        rig->source = buffer_new(rig->client, kind, REGION_BYTES, SOURCE_SEED);
        share(rig->source->region, GPURDMA_READ);
    }
    rig->to = buffer_attach(rig->client, rig->target, GPURDMA_WRITE);
    put_and_check(rig);
    return rig;
}

static void *prepare_restart(const struct series *series)
{
    return prepare_with(series, *(const enum memory *)series->work, REGIONS);
}

/* From the signal to the old daemon until a put has gone through the new one. */
static double measure_restart(const struct series *series)
{
    struct rig *rig = series->rig;
    uint64_t began = clock_now();
    daemon_restart(rig->near);
    put_and_check(rig);
    return (double)(clock_now() - began) / MICROSECOND;
}

static void *prepare_join(const struct series *series)
{
    return prepare_with(series, MEMORY_SHARED, 1);
}

/* Each token is new to the near daemon, which therefore asks its peer. */
static double measure_join(const struct series *series)
{
    struct rig *rig = series->rig;
    struct gpurdma_open_opts opts = {.size = sizeof(opts), .socket = rig->near->socket};
    double times[JOINS];
    for (unsigned i = 0; i < JOINS; i++) {
        const char *token = share(rig->target->region, GPURDMA_READ);
        gpurdma_client *client;
        gpurdma_region *region;
        uint64_t began = clock_now();
        must(gpurdma_open(&opts, &client));
        must(gpurdma_attach(client, token, &region));
        times[i] = (double)(clock_now() - began) / MICROSECOND;
        require(region_info(region).bytes == rig->target->size);
        gpurdma_close(client);
    }
    return quantile(times, JOINS, 0.5);
}

/* A client that keeps a window of puts outstanding, each into a slot of its own. */
struct sender {
    gpurdma_client *client;
    gpurdma_region *from, *to;
    struct buffer *target;
    uint64_t size, window, until;
    uint64_t bytes; /* of the puts that ended in time */
    pthread_t thread;
};

static struct sender *sender_new(struct rig *rig, const char *socket, uint64_t size, uint64_t window)
{
    struct sender *sender = scoped_alloc(sizeof(*sender));
    *sender = (struct sender){client_open_socket(socket), .size = size, .window = window};
    sender->target = buffer_new(rig->far, MEMORY_SHARED, size * window, 0);
    sender->from = buffer_new(sender->client, MEMORY_SHARED, size * window, SOURCE_SEED)->region;
    sender->to = buffer_attach(sender->client, sender->target, GPURDMA_WRITE);
    return sender;
}

static void *keep_sending(void *argument)
{
    struct sender *sender = argument;
    struct gpurdma_completion done[256] = {{.size = sizeof(*done)}};
    for (uint64_t sent = 0, ended = 0, in_time = true; in_time || ended < sent;) {
        for (; in_time && sent - ended < sender->window; sent++) {
            uint64_t offset = sent % sender->window * sender->size;
            copy_start(sender->to, offset, sender->from, offset, sender->size, NULL);
        }
        int count = must(
            gpurdma_queue_poll(gpurdma_default_queue(sender->client), done, ARRAY_SIZE(done), PATIENCE_MS));
        require(count > 0);
        in_time = clock_now() < sender->until;
        for (int i = 0; i < count; i++, ended++) {
            must(done[i].status);
            sender->bytes += in_time ? done[i].bytes : 0;
        }
    }
    return NULL;
}

/* Returns the first sender's MiB/s. */
static double contest(const struct series *series, unsigned count)
{
    struct rig *rig = series->rig;
    uint64_t time = series->rehearsal ? CONTEST_TIME / 10 : CONTEST_TIME;
    for (unsigned i = 0; i < count; i++)
        buffer_fill(rig->senders[i]->target, 0);
    uint64_t until = clock_now() + time;
    for (unsigned i = 0; i < count; i++) {
        rig->senders[i]->until = until;
        rig->senders[i]->bytes = 0;
        require(pthread_create(&rig->senders[i]->thread, NULL, keep_sending, rig->senders[i]) == 0);
    }
    for (unsigned i = 0; i < count; i++)
        pthread_join(rig->senders[i]->thread, NULL);
    for (unsigned i = 0; i < count; i++)
        buffer_expect_all(rig->senders[i]->target, SOURCE_SEED);
    return mib_per_second(rig->senders[0]->bytes, time);
}

static void *prepare_weights(const struct series *series)
{
    struct rig *rig = rig_new(series, KIB);
    for (unsigned i = 0; i < 2; i++)
        rig->senders[i] = sender_new(rig, rig->sockets[i], BULK_BYTES / 4, (uint64_t)BULK_WINDOW * 4);
    return rig;
}

static double measure_weights(const struct series *series)
{
    const struct rig *rig = series->rig;
    double heavy = contest(series, 2),
           ratio = (double)rig->senders[0]->bytes / (double)MAX(rig->senders[1]->bytes, 1);
    snprintf(series->note, NOTE_MAX, "in the last run, %.0f and %.0f MiB/s: %.2f to 1", heavy, heavy / ratio,
             ratio);
    return 100 * __builtin_fabs(ratio / 3 - 1);
}

static void *prepare_flood(const struct series *series)
{
    struct rig *rig = rig_new(series, KIB);
    rig->senders[0] = sender_new(rig, rig->near->socket, BULK_BYTES, BULK_WINDOW);
    rig->senders[1] = sender_new(rig, rig->near->socket, *(const uint64_t *)series->work, 8192);
    return rig;
}

static double measure_flooded(const struct series *series)
{
    return contest(series, 2);
}

static double measure_alone(const struct series *series, unsigned setting)
{
    (void)setting;
    return contest(series, 1);
}

static const struct peer alone = {.name = "alone", .measure = measure_alone};
static const enum memory host = MEMORY_SHARED, gpu = MEMORY_GPU_INTERIOR;
static const uint64_t tiny = 8, middling = 64 * KIB;

static const struct row rows[] = {
    {"pause at a restart, 1,000 host regions", MICROSECONDS, ON_HOST, 250000, NULL, &host, prepare_restart,
     measure_restart},
    {"pause at a restart, 1,000 GPU regions", MICROSECONDS, ON_GPU, 5000000, NULL, &gpu, prepare_restart,
     measure_restart},
    {"open a client and attach", MICROSECONDS, ON_HOST, 1000, NULL, NULL, prepare_join, measure_join},
    {"weights 3:1, distance from 3:1", PERCENT, ON_HOST, 10, NULL, NULL, prepare_weights, measure_weights},
    {"puts beside a flood of 8-byte puts", MIB_PER_SECOND, ON_HOST, 0.4, &alone, &tiny, prepare_flood,
     measure_flooded},
    {"puts beside a flood of 64 KiB puts", MIB_PER_SECOND, ON_HOST, 0.4, &alone, &middling, prepare_flood,
     measure_flooded},
};

const struct rows service_rows = {rows, ARRAY_SIZE(rows)};
