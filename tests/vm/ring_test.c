/* Messages between two daemons over real queue pairs: through the ring, with few writes, and through breaks.
 */
#include "tests/support/traffic.h"
#include "tests/vm/nodes.h"

static struct daemon *daemons[2];
static struct party near, far;

static uint64_t sum_of(const char *counter)
{
    return node_counter(daemons[0], counter) + node_counter(daemons[1], counter);
}

static bool goes_over_verbs(void)
{
    uint64_t before = sum_of("verbs_ring_writes");
    for (int i = 0; i < 8; i++)
        parties_greet(&near, &far);
    return sum_of("verbs_ring_writes") - before >= 16;
}

/* Acknowledgements and credits count too. */
static void small_messages_cost_at_most_one_write_each(void)
{
    enum { COUNT = 2000 };
    wait_until(goes_over_verbs());
    uint64_t before = sum_of("verbs_ring_writes");
    parties_stream(&near, &far, (struct traffic){.count = COUNT, 8});
    uint64_t writes = sum_of("verbs_ring_writes") - before;
    require(writes > 0 && writes <= COUNT * 105 / 100);
}

static void broken_queue_pairs_lose_and_repeat_nothing(void)
{
    uint64_t before = node_counter(daemons[0], "pair_bytes_sent");
    daemon_stop_for_restart(daemons[1]);
    daemons[1]->options.environment = WORDS("VERBS_SHIM_BREAK_EVERY=30");
    daemon_start_again(daemons[1]);
    wait_until(goes_over_verbs());
    parties_stream(&far, &near, (struct traffic){.count = 400, 8000});
    parties_stream(&near, &far, (struct traffic){.count = 400, 8000});
    require(node_counter(daemons[0], "pair_bytes_sent") - before > MIB);
    require(node_counter(daemons[1], "verbs_ring_writes") > 30);
}

static bool goes_over_the_first_rail(void)
{
    uint64_t before = json_number_at(node_report(daemons[0], "rails"), "rails.0.bytes_sent");
    parties_greet(&near, &far);
    return json_number_at(node_report(daemons[0], "rails"), "rails.0.bytes_sent") > before;
}

static void iwarp_sends_in_place_of_writing(void)
{
    for (size_t i = 0; i < ARRAY_SIZE(daemons); i++) {
        daemon_stop_for_restart(daemons[i]);
        daemons[i]->options.environment = WORDS("VERBS_SHIM_IWARP=1");
        daemon_start_again(daemons[i]);
    }
    assert_string_equal(json_text_at(node_report(daemons[0], "devices"), "rails.0.transport"), "iwarp");
    wait_until(goes_over_the_first_rail());
    parties_stream(&near, &far, (struct traffic){.count = 100, 8000});
    require(json_number_at(node_report(daemons[1], "rails"), "rails.0.bytes_received") > 200 * KIB);
    assert_int_equal(sum_of("verbs_ring_writes"), 0);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {CASE(small_messages_cost_at_most_one_write_each),
                                      CASE(broken_queue_pairs_lose_and_repeat_nothing),
                                      CASE(iwarp_sends_in_place_of_writing)};
    for (size_t i = 0; i < ARRAY_SIZE(daemons); i++)
        daemons[i] = NODE();
    near = party_new(daemons[0], 0);
    far = party_new(daemons[1], 0);
    parties_meet(&near, &far);
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
