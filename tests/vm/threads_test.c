/* The thread of an RDMA rail. The shim tells which thread posts and polls, makes its posts slow, and objects
 * to one that comes after its queue pair was stopped. */
#include "tests/vm/nodes.h"

static struct daemon *threaded, *plain;
static const char *counters_file;

static bool has_thread(const struct daemon *daemon)
{
    return json_is_true(json_at(node_report(daemon, "rails"), "rails.0.thread"));
}

static void small_copies_stay_with_the_engine(void)
{
    struct nodes nodes = nodes_join(threaded, plain);
    expect_only_verbs(&nodes, copy_all_ways(&nodes, MEMORY_SHARED, MEMORY_SHARED, 64 * KIB, ONE_HOP));
    require(!has_thread(threaded));
}

/* Its state, and how often it has left the CPU. */
static const char *rail_thread_status(void)
{
    const char *script = "cd /proc/$0/task; grep -E '^State|ctxt' $(grep -lx 'Name:.rail rxe0:1' */status)";
    return run_program(WORDS("sh", "-c", script, scoped_text("%d", threaded->pid)), NULL).out;
}

static bool rail_thread_sleeps(void)
{
    const char *before = rail_thread_status();
    sleep_ms(A_WHILE_MS);
    return strstr(before, "sleeping") && strcmp(before, rail_thread_status()) == 0;
}

static void large_copies_go_to_the_thread_which_then_sleeps(void)
{
    struct nodes nodes = nodes_join(threaded, plain);
    uint64_t moved = copy_all_ways(&nodes, MEMORY_SHARED, MEMORY_SHARED, SIZE, ONE_HOP);
    moved += copy_all_ways(&nodes, MEMORY_SHARED, MEMORY_MALLOC, SIZE, (struct matrix){0});
    expect_only_verbs(&nodes, moved);
    require(has_thread(threaded) && !has_thread(plain));
    wait_until(rail_thread_sleeps());
}

static void revocation_stops_the_thread(void)
{
    struct nodes nodes = nodes_join(threaded, plain);
    check_a_closed_lease(&nodes);
    check_a_frozen_writer(&nodes);
    check_a_frozen_reader(&nodes);
}

/* The threaded daemon fences a frozen peer, into whose memory it is writing all the while. */
static void a_connection_is_destroyed_under_the_thread(void)
{
    struct nodes nodes = nodes_join(threaded, plain);
    struct buffer *source = buffer_new(nodes.requester, MEMORY_SHARED, SIZE, NEAR_SEED);
    struct buffer *target = buffer_new(nodes.owner, MEMORY_SHARED, SIZE, FAR_SEED);
    const char *to_target = share(target->region, READ_WRITE);
    gpurdma_region *far = attach(nodes.requester, to_target);
    const char *to_source = share(source->region, GPURDMA_READ);
    must(copy_now(nodes.owner, target->region, 0, attach(nodes.owner, to_source), 0, PAGE, BY_VERBS));
    struct flood flood = flood_start(nodes.requester, far, source->region, BY_VERBS);

    freeze(plain->pid);
    int revoked = gpurdma_revoke(source->region, to_source);
    buffer_fill(target, NEW_SEED);
    sleep_ms(A_WHILE_MS);
    bool untouched = buffer_holds(target, 0, SIZE, NEW_SEED, 0);
    thaw(plain->pid);
    must(revoked);
    require(untouched);
    wait_until(buffer_holds(target, 0, SIZE, NEAR_SEED, 0));
    must(gpurdma_revoke(target->region, to_target));
    expect_flood_cut_short(&flood, EKEYREVOKED);
    json_t *counts = counted_since(threaded, nodes.near_before);
    require(json_number_at(counts, "fences") > 0 && json_number_at(counts, "retries") > 0);
}

/* Of all the cases before. The shim counts once the daemon has stopped. */
static void the_thread_has_done_most_of_the_work(void)
{
    json_t *counters = counters_of(threaded);
    uint64_t bytes =
        json_number_at(counters, "verbs_bytes_written") + json_number_at(counters, "verbs_bytes_read");
    daemon_stop(threaded);
    printf("of %lu bytes the thread posted %lu\n", bytes, shim_total(counters_file, "rail_thread_bytes"));
    require(shim_total(counters_file, "rail_thread_bytes") > bytes / 4 * 3);
    require(shim_total(counters_file, "rail_thread_completions") > 0);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(small_copies_stay_with_the_engine),    CASE(large_copies_go_to_the_thread_which_then_sleeps),
        CASE(revocation_stops_the_thread),          CASE(a_connection_is_destroyed_under_the_thread),
        CASE(the_thread_has_done_most_of_the_work),
    };
    counters_file = scratch_path("counters");
    threaded = NODE(.arguments = WORDS("--rail-threads", "yes"),
                    .environment = WORDS("VERBS_SHIM_SLOW_RAIL_THREAD=1",
                                         scoped_text("VERBS_SHIM_COUNTERS=%s", counters_file)));
    plain = NODE(.arguments = WORDS("--rail-threads", "no"));
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
