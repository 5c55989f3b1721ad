/* RDMA writes over a guest's soft-RoCE device. Only the ratio means anything: the processor is emulated. */
#include <stdlib.h>
#include <string.h>

#include "tests/bench/perftest.h"
#include "tests/support/check.h"
#include "tests/support/cleanup.h"

enum { BYTES, ITERATIONS, PEAK, AVERAGE, COLUMNS };

const char *perftest_problem(void)
{
    return find_in_path("ib_write_bw") ? NULL : "no ib_write_bw; install perftest";
}

/* The figures are on the line after the columns' names. A megabyte is 2^20 bytes. */
static void parse(const char *output, double columns[COLUMNS])
{
    const char *header = strstr(output, "#bytes");
    char *next = header ? strchr(header, '\n') : NULL;
    if (!next || !strstr(header, "BW average[M"))
        fail_because("perftest printed an unknown format: %s", output);
    for (int i = 0; i < COLUMNS; i++)
        columns[i] = strtod(next, &next);
}

double perftest_rate(const struct series *series, const char *program, const struct stream_work *work)
{
    const char *port = unused_port();
    const char *const *server =
        WORDS(program, "--ib-dev=rxe0", "--gid-index=1", "--CPU-freq", "--port", port, "--size",
              scoped_text("%lu", work->size), "--iters", scoped_text("%u", work->count), "--tx-depth",
              scoped_text("%u", work->window));
    double columns[COLUMNS];
    parse(run_pair(series, port, server, words_join(server, WORDS("127.0.0.1")), NULL), columns);
    require(columns[BYTES] == (double)work->size && columns[ITERATIONS] == work->count &&
            columns[AVERAGE] > 0);
    return columns[AVERAGE];
}

static double measure_perftest(const struct series *series, unsigned setting)
{
    (void)setting;
    return perftest_rate(series, "ib_write_bw", &((const struct stream *)series->rig)->work);
}

static const struct peer perftest = {
    .name = "ib_write_bw", .problem = perftest_problem, .measure = measure_perftest};
static const struct stream_work writes = {
    .route.verbs = true, .size = MIB, .count = 64, .window = 8, .channel = GPURDMA_CHANNEL_VERBS};

static const struct row rows[] = {
    {"verbs, 1 MiB writes, in a guest", MIB_PER_SECOND, IN_GUEST, 0.9, &perftest, &writes, stream_prepare,
     stream_measure},
};

const struct rows verbs_rows = {rows, ARRAY_SIZE(rows)};
