/* Relays and copies between peers, over real queue pairs in one guest. */
#include "tests/support/fan.h"
#include "tests/vm/nodes.h"

static struct fan *nodes; /* serve both cases, since they are slow to start here */

static uint64_t written_by_verbs_alone(const struct daemon *daemon)
{
    json_t *counters = counters_of(daemon);
    assert_int_equal(json_number_at(counters, "tcp_bytes_sent"), 0);
    assert_int_equal(json_number_at(counters, "verbs_bytes_read"), 0);
    return json_number_at(counters, "verbs_bytes_written");
}

/* An emulated machine can keep a relay waiting until it is bypassed; the copy is then made again. */
static void a_fan_out_is_relayed(void)
{
    struct fan own = *nodes, *fan = &own;
    fan_add_to_each_node(fan, MEMORY_SHARED);
    fan_add(fan, fan->nodes[0].daemon, MEMORY_MALLOC);
    for (size_t i = 0; i < fan->count; i++)
        fan->targets[i].opts.avoid_channels = GPURDMA_CHANNEL_TCP;
    uint64_t written = 0, rounds = 0;
    for (uint64_t before = 0; written - before != SIZE; rounds++) {
        require(rounds < 3);
        before = written;
        fan_start(fan);
        fan_expect_all_arrive(fan);
        written = written_by_verbs_alone(fan->home);
    }
    assert_int_equal(node_counter(fan->nodes[0].daemon, "relayed_bytes"), rounds * SIZE);
    require(written_by_verbs_alone(fan->nodes[0].daemon) >= SIZE);
}

static void a_copy_between_peers_goes_straight(void)
{
    struct fan own = *nodes, *fan = &own;
    struct buffer *source = buffer_new(client_open(fan->nodes[0].daemon), MEMORY_SHARED, SIZE, NEW_SEED);
    struct fan_target *target = fan_add(fan, fan->nodes[1].daemon, MEMORY_SHARED);
    uint64_t by_requester = written_by_verbs_alone(fan->home),
             by_source = written_by_verbs_alone(fan->nodes[0].daemon);
    must(copy_now(fan->client, target->attached, 0, buffer_attach(fan->client, source, GPURDMA_READ), 0, SIZE,
                  OPTS(.require_channels = GPURDMA_CHANNEL_VERBS)));
    buffer_expect_all(target->buffer, NEW_SEED);
    assert_int_equal(written_by_verbs_alone(fan->home), by_requester);
    assert_int_equal(written_by_verbs_alone(fan->nodes[0].daemon), by_source + SIZE);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {CASE(a_fan_out_is_relayed), CASE(a_copy_between_peers_goes_straight)};
    nodes =
        fan_new((struct fan_setting){.nodes = 2,
                                     .size = SIZE,
                                     .verbs = true,
                                     .arguments = WORDS("--peer-timeout", "40000", "--staging-bytes", "8M")});
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
