/* A sample of messages over real queue pairs, in one guest. */
#include "tests/support/party.h"
#include "tests/vm/nodes.h"

#define SEED 5

static void each_protocol_goes_over_verbs(void)
{
    struct party a = party_new(NODE(), 0), b = party_new(NODE(), 0);
    parties_meet(&a, &b);
    const size_t sizes[] = {0, 8, 100 * KIB, LARGEST_SIZE};
    const enum memory kinds[] = {MEMORY_SHARED, MEMORY_GPU};
    for (size_t kind = 0; kind < ARRAY_SIZE(kinds); kind++) {
        if (kinds[kind] == MEMORY_GPU && gpu_problem())
            skip_because(gpu_problem());
        struct buffer *source = buffer_new(a.client, kinds[kind], LARGEST_SIZE, SEED);
        struct buffer *target = buffer_new(b.client, kinds[kind], LARGEST_SIZE + KIB, 0);
        for (size_t i = 0; i < ARRAY_SIZE(sizes); i++)
            check_message(&a, source, SEED, &b, target, sizes[i], i % 2);
        require(node_counter(a.daemon, "verbs_bytes_written") >= (kind + 1) * LARGEST_SIZE);
        assert_int_equal(daemon_number(b.daemon, "grants"), 0);
    }
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {CASE(each_protocol_goes_over_verbs)};
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
