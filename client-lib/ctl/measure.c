#include "client-lib/ctl/measure.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "proto/shm.h"

#define WORD sizeof(uint64_t)
#define OUTSTANDING_MAX 4096
#define OUTSTANDING_BYTES (128 * MIB)
#define POLL_BATCH 256
#define SAMPLES_MAX (4 * MIB)

/* Copies of one size, which take the slots of a span in turn. */
struct run {
    const struct bench *bench;
    gpurdma_region *dst, *src;
    uint64_t piece, span, offset;
    uint64_t submitted, completed, elapsed_ns;
    struct gpurdma_completion sample; /* for its path */
    struct failure *failure;
};

int check_call(int result, struct failure *failure)
{
    if (result < 0)
        failure_set(failure, CAUSE_INVALID, "%s", gpurdma_last_error());
    return result;
}

static int copy_and_wait(const struct run *run, gpurdma_region *dst, gpurdma_region *src, uint64_t size)
{
    gpurdma_request request;
    int error = gpurdma_copy(dst, 0, src, 0, size, NULL, &request);
    return check_call(error ? error : gpurdma_wait(run->bench->client, request, -1), run->failure);
}

/* Differs for every word and every seed, so a misplaced or stale word shows. */
static uint64_t pattern(uint64_t seed, uint64_t offset)
{
    uint64_t word = (seed + offset) * 0x9e3779b97f4a7c15U;
    return word ^ word >> 32;
}

static int fill(const struct run *run, gpurdma_region *region, uint64_t seed)
{
    for (uint64_t at = 0; at < run->span; at += WORD) {
        uint64_t word = pattern(seed, at);
        memcpy(run->bench->scratch_bytes + at, &word, MIN(WORD, run->span - at));
    }
    return copy_and_wait(run, region, run->bench->scratch, run->span);
}

static int verify(const struct run *run, uint64_t seed)
{
    uint64_t size = MIN(run->span, run->completed * run->piece);
    memset(run->bench->scratch_bytes, 0, size);
    int error = copy_and_wait(run, run->bench->scratch, run->dst, size);
    for (uint64_t at = 0; at < size && !error; at += WORD) {
        uint64_t word = pattern(seed, at);
        if (memcmp(run->bench->scratch_bytes + at, &word, MIN(WORD, size - at)) == 0)
            continue;
        failure_set(run->failure, CAUSE_INVALID,
                    "the word at offset %" PRIu64
                    " is not what was copied there; make sure that nothing else, "
                    "such as a second bench, writes to the region",
                    at);
        error = -EIO;
    }
    return error;
}

static int submit(struct run *run, gpurdma_request *request)
{
    struct gpurdma_copy_opts opts = {.size = sizeof(opts), .require_channels = run->bench->channel};
    int error = gpurdma_copy(run->dst, run->offset, run->src, run->offset, run->piece, &opts, request);
    run->offset = run->offset + run->piece < run->span ? run->offset + run->piece : 0;
    run->submitted++;
    return check_call(error, run->failure);
}

static int round_trip(struct run *run)
{
    gpurdma_request request;
    int error = submit(run, &request);
    if (error)
        return error;
    run->completed++;
    run->sample.size = sizeof(run->sample);
    return check_call(gpurdma_wait_completion(run->bench->client, request, -1, &run->sample), run->failure);
}

static int retire_some(struct run *run)
{
    struct gpurdma_completion done[POLL_BATCH];
    done[0].size = sizeof(done[0]);
    int count = gpurdma_queue_poll(gpurdma_default_queue(run->bench->client), done, ARRAY_SIZE(done), -1);
    if (count <= 0)
        return check_call(count, run->failure);
    for (int i = 0; i < count; i++)
        if (done[i].status) {
            failure_set(run->failure, CAUSE_INVALID, "%s", done[i].cause);
            return done[i].status;
        }
    run->completed += count;
    run->sample = done[count - 1];
    return 0;
}

/* The time includes the wait for the last copy. */
static int time_many(struct run *run, enum figure figure, json_t *result)
{
    uint64_t outstanding = MAX(2, MIN(OUTSTANDING_MAX, OUTSTANDING_BYTES / run->piece)), start = clock_now();
    gpurdma_request request;
    int error = 0;
    do {
        while (!error && run->elapsed_ns < run->bench->duration_ns &&
               run->submitted - run->completed < outstanding)
            error = submit(run, &request);
        if (!error)
            error = retire_some(run);
        run->elapsed_ns = clock_now() - start;
    } while (!error && (run->completed < run->submitted || run->elapsed_ns < run->bench->duration_ns));
    double rate = (double)run->completed * SECOND / (double)run->elapsed_ns;
    if (figure == FIGURE_RATE)
        json_object_set_new(result, "copies_per_s", json_real(rate));
    else
        json_object_set_new(result, "mib_per_s", json_real(rate * (double)run->piece / MIB));
    return error;
}

int compare_times(const void *left, const void *right)
{
    const uint64_t *a = left, *b = right;
    return (*a > *b) - (*a < *b);
}

static json_t *percentile_us(const uint64_t *sorted, size_t count, size_t percent)
{
    size_t rank = count * percent / 100;
    return json_real((double)sorted[rank] / MICROSECOND);
}

static int time_each(struct run *run, json_t *result)
{
    uint64_t *times = calloc(SAMPLES_MAX, sizeof(*times)), start = clock_now();
    if (!times)
        return failure_set(run->failure, CAUSE_NO_MEMORY, "%s", cause_text(CAUSE_NO_MEMORY));
    size_t count = 0;
    int error;
    do {
        error = round_trip(run);
        uint64_t elapsed = clock_now() - start;
        times[count++] = elapsed - run->elapsed_ns;
        run->elapsed_ns = elapsed;
    } while (!error && run->elapsed_ns < run->bench->duration_ns && count < SAMPLES_MAX);
    qsort(times, count, sizeof(*times), compare_times);
    json_object_set_new(result, "median_us", percentile_us(times, count, 50));
    json_object_set_new(result, "p99_us", percentile_us(times, count, 99));
    free(times);
    return error;
}

/* The source gets its pattern after the warm-up, so that only the timed copies can have delivered it. */
static int prepare(struct run run, uint64_t seed)
{
    int error = round_trip(&run);
    return error ? error : fill(&run, run.src, seed);
}

static void describe(const struct run *run, json_t *result)
{
    json_t *path = json_array();
    for (size_t i = 0; i < GPURDMA_HOPS_MAX && run->sample.path[i]; i++)
        json_array_append_new(path, json_string(gpurdma_channel_name(run->sample.path[i])));
    json_object_set_new(result, "copies", json_integer((json_int_t)run->completed));
    json_object_set_new(result, "seconds", json_real((double)run->elapsed_ns / SECOND));
    json_object_set_new(result, "path", path);
}

int measure(const struct bench *bench, enum figure figure, enum direction direction, json_t *results,
            struct failure *failure)
{
    static const char *const figures[] = {"bandwidth", "latency", "rate"}, *const directions[] = {"put",
                                                                                                  "get"};
    struct run run = {
        .bench = bench,
        .dst = direction == DIRECTION_PUT ? bench->target : bench->local,
        .src = direction == DIRECTION_PUT ? bench->local : bench->target,
        .piece = figure == FIGURE_BANDWIDTH ? bench->size : WORD,
        .span = figure == FIGURE_BANDWIDTH ? bench->size : MIN(OUTSTANDING_MAX, bench->size / WORD) * WORD,
        .failure = failure,
    };
    uint64_t seed;
    random_fill(&seed, sizeof(seed));
    json_t *result = json_pack("{ss ss sI}", "figure", figures[figure], "direction", directions[direction],
                               "bytes", (json_int_t)run.piece);
    int error = prepare(run, seed);
    if (!error)
        error = figure == FIGURE_LATENCY ? time_each(&run, result) : time_many(&run, figure, result);
    if (!error)
        error = verify(&run, seed);
    if (!error) {
        describe(&run, result);
        json_array_append(results, result);
    }
    json_decref(result);
    return error;
}
