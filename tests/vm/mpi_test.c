/* An MPI program over the provider and real queue pairs, in one guest. */
#include "tests/fabric/mpirun.h"
#include "tests/vm/nodes.h"

#define BYTES (3 * MIB / 2) /* so that the largest message is copied, and the others go through the ring */

static void netpipe_runs_over_verbs(void)
{
    struct daemon *daemons[] = {NODE(), NODE()};
    netpipe_finish(netpipe_start(daemons, BYTES, 1));
    for (size_t i = 0; i < 2; i++) {
        json_t *counters = counters_of(daemons[i]);
        assert_int_equal(json_number_at(counters, "tcp_bytes_sent"), 0);
        require(json_number_at(counters, "pair_bytes_sent") >= BYTES / 4);
        require(json_number_at(counters, "verbs_ring_writes") > 0);
        require(json_number_at(counters, "verbs_bytes_written") +
                    json_number_at(counters, "verbs_bytes_read") >=
                BYTES / 2);
    }
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {CASE(netpipe_runs_over_verbs)};
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
