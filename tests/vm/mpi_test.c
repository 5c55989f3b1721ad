/* An MPI program over the provider and real queue pairs, in one guest. */
#include "tests/fabric/mpirun.h"
#include "tests/vm/nodes.h"

#define RING_BYTES (16 * KIB)
#define COPIED_BYTES (3 * MIB / 2)

static void netpipe_runs_over_verbs(void)
{
    struct daemon *daemons[] = {NODE(), NODE()};
    netpipe_finish(netpipe_start(daemons, RING_BYTES, 1));
    netpipe_run_one_size(daemons, COPIED_BYTES);
    for (size_t i = 0; i < 2; i++) {
        json_t *counters = counters_of(daemons[i]);
        assert_int_equal(json_number_at(counters, "tcp_bytes_sent"), 0);
        require(json_number_at(counters, "pair_bytes_sent") >= RING_BYTES);
        require(json_number_at(counters, "verbs_ring_writes") > 0);
        require(json_number_at(counters, "verbs_bytes_written") +
                    json_number_at(counters, "verbs_bytes_read") >=
                COPIED_BYTES / 2);
    }
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {CASE(netpipe_runs_over_verbs)};
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
