/* cp: one copy between files and tokens, made in slices so that its progress shows. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>

#include "client-lib/ctl/cp_ends.h"
#include "client-lib/ctl/measure.h"
#include "client-lib/ctl/print.h"
#include "client-lib/ctl/progress.h"
#include "client-lib/ctl/verbs.h"

#define SLICES_WANTED 100
#define SLICES_OUTSTANDING 4
#define SLICE_MAX (64 * MIB)
#define DURABLE_SLICE_MIN (16 * MIB) /* each ends with a sync */
#define POLL_MS 100

struct cp {
    gpurdma_client *client;
    struct end source, destination;
    struct gpurdma_copy_opts opts;
    bool durable;
    uint64_t size, slice, submitted, done, elapsed_ns;
    unsigned outstanding;
    struct gpurdma_completion latest;
};

static volatile sig_atomic_t interrupted;

static void note_interruption(int number)
{
    (void)number;
    interrupted = 1;
}

/* A second signal ends the program at once. */
static void catch_signals(void)
{
    struct sigaction action = {.sa_handler = note_interruption, .sa_flags = SA_RESETHAND | SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    signal(SIGXFSZ, SIG_IGN);
}

static int submit_slices(struct cp *cp, struct failure *failure)
{
    while (cp->outstanding < SLICES_OUTSTANDING && cp->submitted < cp->size) {
        uint64_t bytes = MIN(cp->slice, cp->size - cp->submitted);
        gpurdma_request request;
        int error =
            gpurdma_copy(cp->destination.region, cp->destination.start + cp->submitted, cp->source.region,
                         cp->source.start + cp->submitted, bytes, &cp->opts, &request);
        if (error)
            return check_call(error, failure);
        cp->submitted += bytes;
        cp->outstanding++;
    }
    return 0;
}

static int await_slice(struct cp *cp, struct failure *failure)
{
    cp->latest.size = sizeof(cp->latest);
    int count = gpurdma_queue_poll(gpurdma_default_queue(cp->client), &cp->latest, 1, POLL_MS);
    if (count <= 0)
        return check_call(count, failure);
    if (cp->latest.status) {
        failure_set(failure, CAUSE_INVALID, "the copy is incomplete: %s", cp->latest.cause);
        return cp->latest.status;
    }
    cp->outstanding--;
    cp->done += cp->latest.bytes;
    return 0;
}

/* What is outstanding after a failure is cancelled when the client closes. */
static int move_all(struct cp *cp, struct failure *failure)
{
    uint64_t least = cp->durable ? DURABLE_SLICE_MIN : MIB;
    cp->slice = MAX(least, MIN(cp->size / SLICES_WANTED / MIB * MIB, SLICE_MAX));
    struct progress progress = progress_start(cp->size);
    int error = 0;
    while (!error && (cp->submitted < cp->size || cp->outstanding)) {
        progress_update(&progress, cp->done);
        if (interrupted)
            error =
                failure_set(failure, CAUSE_CANCELLED, "interrupted, so the copy is incomplete; run it again");
        else if (!(error = submit_slices(cp, failure)))
            error = await_slice(cp, failure);
    }
    cp->elapsed_ns = MAX(clock_now() - progress.began, 1);
    progress_end(&progress, cp->done);
    return error;
}

static void print_result(const struct cp *cp)
{
    json_t *path = json_array();
    for (size_t i = 0; i < GPURDMA_HOPS_MAX && cp->latest.path[i]; i++)
        json_array_append_new(path, json_string(gpurdma_channel_name(cp->latest.path[i])));
    double seconds = (double)cp->elapsed_ns / SECOND;
    json_t *result =
        json_pack("{sI sf sf sb so}", "bytes", (json_int_t)cp->size, "seconds", seconds, "mib_per_s",
                  (double)cp->size / MIB / seconds, "durable", cp->durable, "path", path);
    print_json(result);
    json_decref(result);
}

static int copy(struct cp *cp, bool cut, struct failure *failure)
{
    int error = source_open(&cp->source, cp->client, &cp->size, failure);
    if (error)
        return error;
    catch_signals();
    error = destination_open(&cp->destination, &cp->source, cp->client, cp->size, cp->durable, failure);
    if (!error)
        error = move_all(cp, failure);
    return error ? error : destination_finish(&cp->destination, cp->size, cut, cp->durable, failure);
}

int verb_cp(const struct options *options, struct failure *failure)
{
    struct gpurdma_open_opts opts = {.size = sizeof(opts), .socket = options->socket, .job = "gpurdmactl cp"};
    bool durable = options->given & OPTION_DURABLE;
    struct cp cp = {
        .source = {.name = options->operand, .offset = options->src_offset, .fd = -1},
        .destination = {.name = options->second_operand, .offset = options->dst_offset, .fd = -1},
        .opts = {.size = sizeof(cp.opts),
                 .flags = durable ? GPURDMA_DURABLE : 0,
                 .priority = options->priority},
        .durable = durable,
        .size = options->size,
    };
    int error = check_call(gpurdma_open(&opts, &cp.client), failure);
    if (error)
        return error;
    error = copy(&cp, !(options->given & OPTION_DST_OFFSET), failure);
    gpurdma_close(cp.client);
    if (error)
        destination_abandon(&cp.destination);
    else if (options->json)
        print_result(&cp);
    end_close(&cp.source);
    end_close(&cp.destination);
    return error;
}
