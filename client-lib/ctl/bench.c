/* bench: offers a region, or sets up the regions to measure with and prints the results. */
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>

#include "client-lib/ctl/measure.h"
#include "client-lib/ctl/print.h"
#include "client-lib/ctl/verbs.h"
#include "proto/text.h"

#define DEFAULT_SIZE (64 * MIB)

static int query(gpurdma_region *region, struct gpurdma_region_info *info, struct failure *failure)
{
    *info = (struct gpurdma_region_info){.size = sizeof(*info)};
    return check_call(gpurdma_query(region, info), failure);
}

static int describe_region(gpurdma_region *region, const char *role, json_t *regions, struct failure *failure)
{
    struct gpurdma_region_info info;
    int error = query(region, &info, failure);
    if (error)
        return error;
    json_t *ways = json_array();
    for (unsigned rest = info.ways; rest; rest &= rest - 1)
        json_array_append_new(ways, json_string(gpurdma_way_name(rest & -rest)));
    text_clean(info.why, sizeof(info.why), info.why);
    json_array_append_new(regions, json_pack("{ss sb ss sI so ss}", "region", role, "remote", info.remote,
                                             "memory", info.device == GPURDMA_HOST ? "host" : "gpu", "bytes",
                                             (json_int_t)info.bytes, "ways", ways, "why", info.why));
    return 0;
}

static int allocate(const struct bench *bench, int device, gpurdma_region **region, struct failure *failure)
{
    void *address;
    return check_call(gpurdma_alloc(bench->client, device, bench->size, &address, region), failure);
}

static void print_token(const struct options *options, const char *token)
{
    if (options->json) {
        json_t *result = json_pack("{ss}", "token", token);
        print_json(result);
        json_decref(result);
    } else {
        fputs("Serving until interrupted. On the other node, run 'gpurdmactl bench' with this token:\n",
              stderr);
        puts(token);
    }
}

static int serve(struct bench *bench, const struct options *options, struct failure *failure)
{
    char token[GPURDMA_TOKEN_MAX];
    int error = allocate(bench, options->device, &bench->target, failure);
    if (!error)
        error = check_call(gpurdma_share(bench->target, GPURDMA_READ | GPURDMA_WRITE, token), failure);
    if (error)
        return error;
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
    print_token(options, token);
    int received;
    if (!fflush(stdout))
        sigwait(&signals, &received);
    return 0;
}

static int attach_target(struct bench *bench, const struct options *options, struct failure *failure)
{
    struct gpurdma_region_info info;
    int error = check_call(gpurdma_attach(bench->client, options->operand, &bench->target), failure);
    if (!error)
        error = query(bench->target, &info, failure);
    if (error)
        return error;
    if (info.access != (GPURDMA_READ | GPURDMA_WRITE))
        return failure_set(
            failure, info.access & GPURDMA_READ ? CAUSE_NO_WRITE : CAUSE_NO_READ,
            "bench needs a token for reading and writing; get one from 'gpurdmactl bench --serve'");
    bench->size = options->size ? options->size : MAX(info.bytes, sizeof(uint64_t));
    if (bench->size > info.bytes)
        return failure_set(failure, CAUSE_RANGE,
                           "the token's region has %" PRIu64 " bytes, not %" PRIu64
                           "; serve a larger one, or lower --size",
                           info.bytes, bench->size);
    return 0;
}

static int set_up(struct bench *bench, const struct options *options, struct failure *failure)
{
    void *address = NULL;
    int error = options->operand ? attach_target(bench, options, failure)
                                 : allocate(bench, options->device, &bench->target, failure);
    if (!error)
        error = allocate(bench, options->device, &bench->local, failure);
    if (!error)
        error = check_call(gpurdma_alloc(bench->client, GPURDMA_HOST, bench->size, &address, &bench->scratch),
                           failure);
    bench->scratch_bytes = address;
    return error;
}

static json_t *summarize(const json_t *result)
{
    const json_t *bandwidth = json_object_get(result, "mib_per_s");
    const json_t *rate = json_object_get(result, "copies_per_s");
    if (bandwidth)
        return json_sprintf("%.1f MiB/s", json_number_value(bandwidth));
    if (rate)
        return json_sprintf("%.4g million/s", json_number_value(rate) / 1e6);
    return json_sprintf("median %.1f us, p99 %.1f us",
                        json_number_value(json_object_get(result, "median_us")),
                        json_number_value(json_object_get(result, "p99_us")));
}

static void print_results(const json_t *regions, const json_t *results)
{
    static const char *const region_keys[] = {"region", "remote", "memory", "bytes", "ways", "why", NULL};
    static const char *const result_keys[] = {"figure", "direction", "bytes", "result", "path", NULL};
    for (size_t i = 0; i < json_array_size(results); i++)
        json_object_set_new(json_array_get(results, i), "result", summarize(json_array_get(results, i)));
    print_table(regions, region_keys, "");
    putchar('\n');
    print_table(results, result_keys, "");
    puts("\nThe destination's bytes were verified after each measurement.");
}

static int measure_all(struct bench *bench, const struct options *options, struct failure *failure)
{
    json_t *regions = json_array(), *results = json_array();
    json_t *report = json_pack("{so so sb}", "regions", regions, "results", results, "verified", true);
    int error = set_up(bench, options, failure);
    if (!error)
        error = describe_region(bench->local, "local", regions, failure);
    if (!error)
        error = describe_region(bench->target, "target", regions, failure);
    for (enum figure figure = 0; figure < FIGURE_COUNT; figure++)
        for (enum direction direction = 0; direction < DIRECTION_COUNT && !error; direction++)
            error = measure(bench, figure, direction, results, failure);
    if (!error && options->json)
        print_json(report);
    else if (!error)
        print_results(regions, results);
    json_decref(report);
    return error;
}

int verb_bench(const struct options *options, struct failure *failure)
{
    struct gpurdma_open_opts opts = {
        .size = sizeof(opts), .socket = options->socket, .job = "gpurdmactl bench"};
    struct bench bench = {
        .size = options->size ? options->size : DEFAULT_SIZE,
        .duration_ns = MAX(1, (uint64_t)(options->seconds * SECOND)),
        .channel = options->channel,
    };
    int error = check_call(gpurdma_open(&opts, &bench.client), failure);
    if (error)
        return error;
    error = options->given & OPTION_SERVE ? serve(&bench, options, failure)
                                          : measure_all(&bench, options, failure);
    gpurdma_close(bench.client);
    return error;
}
