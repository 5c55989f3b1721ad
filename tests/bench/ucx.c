#include "tests/bench/ucx.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/bench/nodes.h"
#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/scratch.h"

/* The CSV's "overall" columns cover the whole run. In the one-sided tests, unlike the ping-pongs, latency is
 * the time of a whole operation, not half of it. A megabyte is 2^20 bytes. */
#define HEADER "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr\n"
enum { ITERATIONS, LATENCY = 3, BANDWIDTH = 5, RATE = 7, COLUMNS };

static const char *find_program(void)
{
    const char *prefix = getenv("UCX_PREFIX");
    const char *path = prefix && *prefix ? scoped_text("%s/bin/ucx_perftest", prefix)
                                         : find_in_path("ucx_perftest") ?: beside_program("../ucx/bin/ucx_perftest");
    return access(path, X_OK) == 0 ? path : NULL;
}

static const char *problem(void)
{
    return find_program() ? NULL : "no ucx_perftest; put it in PATH, set UCX_PREFIX, or install micromamba";
}

static const char *const *environment(unsigned setting)
{
    const char *const *large =
        WORDS("UCX_TCP_TX_SEG_SIZE=256k", "UCX_TCP_RX_SEG_SIZE=256k", "UCX_RNDV_SCHEME=put_zcopy");
    return words_join(WORDS("UCX_PREFIX", "UCX_TLS=tcp", "UCX_NET_DEVICES=lo"), setting ? large : NULL);
}

static void parse(const char *output, double columns[COLUMNS])
{
    const char *header = strstr(output, HEADER);
    if (!header)
        fail_because("ucx_perftest printed an unknown format: %s", output);
    const char *next = header + strlen(HEADER);
    while (*next == '[' && strchr(next, '\n')) /* a warning */
        next = strchr(next, '\n') + 1;
    for (int i = 0; i < COLUMNS; i++) {
        char *end;
        columns[i] = strtod(next, &end);
        if (end == next || !*end)
            fail_because("ucx_perftest printed too few figures: %s", output);
        next = end + 1;
    }
}

static double run_test(const struct series *series, const char *const *settings)
{
    const struct ucx_test *test = series->work;
    const char *program = find_program(), *port = unused_port();
    unsigned count = series->rehearsal ? 2 : test->count;
    const char *const *client =
        WORDS(program, "127.0.0.1", "-p", port, "-t", test->name, "-s", scoped_text("%lu", test->size), "-n",
              scoped_text("%u", count), "-w", scoped_text("%u", MAX(count / 10, 2)), "-O",
              scoped_text("%u", test->window), "-f", "-v");
    double columns[COLUMNS];
    parse(run_pair(series, port, WORDS(program, "-p", port), client, settings), columns);
    require(columns[ITERATIONS] == count);
    if (test->unit == MICROSECONDS)
        return columns[LATENCY];
    return test->unit == MIB_PER_SECOND ? columns[BANDWIDTH] : columns[RATE] / 1e6;
}

static double measure(const struct series *series, unsigned setting)
{
    return run_test(series, environment(setting));
}

static double measure_shared(const struct series *series, unsigned setting)
{
    (void)setting;
    return run_test(series, WORDS("UCX_PREFIX", "UCX_TLS=sm,self"));
}

const struct peer ucx_shared_peer = {.name = "UCX", .problem = problem, .measure = measure_shared};
const struct peer ucx_peer = {.name = "UCX", .settings = 2, .problem = problem, .measure = measure};
