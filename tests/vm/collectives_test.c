/* A sample of the collectives over real queue pairs, in one guest. */
#include "tests/support/ranks.h"
#include "tests/vm/nodes.h"

static void collectives_cross_over_verbs(void)
{
    struct daemon *daemons[] = {NODE(), NODE()};
    struct ranks *ranks = ranks_new(3, daemons, 2, MIB, NULL);
    trial_run(ranks, (struct trial){.type = GPURDMA_BF16, .count = 3});
    trial_run(ranks, (struct trial){TRY_ALLTOALLV, .count = 3000, .holding = HELD_MALLOC});
    trial_run(ranks, (struct trial){TRY_REDUCE_SCATTER, GPURDMA_INT64, GPURDMA_MAX, .count = 1000});
    uint64_t written = node_counter(daemons[1], "verbs_bytes_written");
    trial_run(ranks, (struct trial){.count = 128 * KIB, .in_place = true});
    trial_run(ranks, (struct trial){TRY_BROADCAST, .count = 64 * KIB, .root = 1, .holding = HELD_MALLOC});
    require(node_counter(daemons[1], "verbs_bytes_written") >= written + 768 * KIB);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {CASE(collectives_cross_over_verbs)};
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
