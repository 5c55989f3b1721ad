/* The search for plans, and their cache. */
#include <math.h>
#include <stdlib.h>

#include "daemon/memory/staging.h"
#include "daemon/planner/planner.h"
#include "proto/wire.h"
#include "tests/support/cases.h"

#define BOTH_NETWORKS (CHANNEL_TCP | CHANNEL_VERBS)
#define QUERY(from, to, ...) ((struct plan_query){.src = &(from), .dst = &(to), __VA_ARGS__})

static const struct region shared = {.ways = WAY_SHARED}, far_shared = {.ways = WAY_SHARED, .remote = true};
static const struct region heap = {.ways = WAY_STAGED}, far_heap = {.ways = WAY_STAGED, .remote = true};
static const struct region file = {.ways = WAY_FILE}, far_file = {.ways = WAY_FILE, .remote = true};
static const struct region ipc = {.ways = WAY_IPC, .gpu = true};
static const struct region far_ipc = {.ways = WAY_IPC, .gpu = true, .remote = true};
static const struct region direct = {.ways = WAY_DIRECT | WAY_IPC, .gpu = true};
static const struct region far_direct = {.ways = WAY_DIRECT | WAY_IPC, .gpu = true, .remote = true};
static const struct region only_direct = {.ways = WAY_DIRECT, .gpu = true};

static const struct region *const near_regions[] = {&shared, &heap, &file, &ipc, &direct};
static const struct region *const far_regions[] = {&far_shared, &far_heap, &far_file, &far_ipc, &far_direct};
static const struct channel *const channels[] = {NULL,         &memcpy_channel, &tcp_channel, &verbs_channel,
                                                 &gpu_channel, &staged_channel, &file_channel};

static int open_planner(void **state)
{
    *state = calloc(1, sizeof(struct node));
    return *state ? planner_open(*state) : -1;
}

static int close_planner(void **state)
{
    planner_close(*state);
    free(*state);
    return 0;
}

static struct plan plan_of(void **state, struct plan_query query)
{
    struct plan plan;
    query.size = query.size ? query.size : 64 * MIB;
    query.networks = query.networks ? query.networks : CHANNEL_TCP;
    assert_int_equal(plan_copy(*state, &query, &plan), CAUSE_NONE);
    return plan;
}

static void expect_hops(struct plan plan, const struct channel *before, const struct channel *middle,
                        const struct channel *after)
{
    assert_ptr_equal(plan.before, before);
    assert_ptr_equal(plan.middle, middle);
    assert_ptr_equal(plan.after, after);
    assert_int_equal(plan.path, path_append(path_append(path_append(0, before), middle), after));
}

static void each_memory_takes_its_own_way(void **state)
{
    expect_hops(plan_of(state, QUERY(shared, shared)), NULL, &memcpy_channel, NULL);
    expect_hops(plan_of(state, QUERY(heap, heap)), &staged_channel, &memcpy_channel, &staged_channel);
    expect_hops(plan_of(state, QUERY(ipc, shared)), NULL, &gpu_channel, NULL);
    expect_hops(plan_of(state, QUERY(shared, file)), NULL, &file_channel, NULL);
    expect_hops(plan_of(state, QUERY(heap, file)), &staged_channel, &file_channel, NULL);
    expect_hops(plan_of(state, QUERY(file, file)), &file_channel, &file_channel, NULL);
    expect_hops(plan_of(state, QUERY(file, ipc)), &file_channel, &gpu_channel, NULL);
    expect_hops(plan_of(state, QUERY(ipc, file)), NULL, &gpu_channel, &file_channel);
    expect_hops(plan_of(state, QUERY(direct, far_direct)), &gpu_channel, &tcp_channel, &gpu_channel);
    expect_hops(plan_of(state, QUERY(far_file, heap)), &file_channel, &tcp_channel, &staged_channel);
}

static void verbs_beats_tcp_for_every_copy(void **state)
{
    for (size_t pair = 0; pair < ARRAY_SIZE(near_regions) * ARRAY_SIZE(far_regions) * 2; pair++) {
        const struct region *near = near_regions[pair / 2 % ARRAY_SIZE(near_regions)];
        const struct region *far = far_regions[pair / 2 / ARRAY_SIZE(near_regions)];
        struct plan_query query = {.src = pair % 2 ? far : near,
                                   .dst = pair % 2 ? near : far,
                                   .own_source = pair % 2 == 0,
                                   .networks = BOTH_NETWORKS};
        for (query.size = 1; query.size <= 1024 * MIB; query.size *= 4)
            for (query.src_piece_bytes = 1; query.src_piece_bytes <= query.size; query.src_piece_bytes *= 4)
                for (query.dst_piece_bytes = 1; query.dst_piece_bytes <= query.size;
                     query.dst_piece_bytes *= 4)
                    if (plan_of(state, query).middle != &verbs_channel)
                        fail_msg(
                            "TCP for %lu bytes, from ways %#x in pieces of %lu to ways %#x in pieces of %lu",
                            query.size, query.src->ways, query.src_piece_bytes, query.dst->ways,
                            query.dst_piece_bytes);
    }
}

static void expect_bare(struct plan plan, const struct channel *middle)
{
    expect_hops(plan, NULL, middle, NULL);
    assert_false(plan.pack_src || plan.pack_dst);
}

static void large_pieces_are_neither_staged_nor_packed(void **state)
{
    for (uint64_t size = 8; size <= 1024 * MIB; size *= 2) {
        for (uint64_t piece = MIN(4 * KIB, size); piece <= size; piece *= 2) {
            struct plan_query query = QUERY(shared, far_shared, .size = size, piece, piece);
            expect_bare(plan_of(state, query), &tcp_channel);
            query.own_source = true;
            expect_bare(plan_of(state, query), &tcp_channel);
            query.networks = BOTH_NETWORKS;
            expect_bare(plan_of(state, query), &verbs_channel);
            query.src = &direct;
            query.dst = &far_direct;
            expect_bare(plan_of(state, query), &verbs_channel);
        }
    }
}

static void tiny_pieces_are_packed_on_their_side_only(void **state)
{
    for (uint64_t size = 16; size <= 8 * KIB; size *= 2) {
        struct plan batch = plan_of(state, QUERY(shared, far_shared, .size = size, 8, 8, .own_source = true));
        expect_hops(batch, NULL, &tcp_channel, NULL);
        assert_true(batch.pack_src && batch.pack_dst);
    }
    struct plan plan = plan_of(state, QUERY(far_shared, shared, .dst_piece_bytes = 256));
    assert_true(!plan.pack_src && plan.pack_dst);
    expect_hops(plan_of(state, QUERY(shared, far_shared, .src_piece_bytes = 8, .networks = BOTH_NETWORKS)),
                &memcpy_channel, &verbs_channel, NULL);
    expect_hops(plan_of(state, QUERY(file, shared, .dst_piece_bytes = 8)), NULL, &file_channel,
                &memcpy_channel);
    expect_hops(plan_of(state, QUERY(shared, ipc, .src_piece_bytes = 8)), &memcpy_channel, &gpu_channel,
                NULL);

    plan = plan_of(state, QUERY(direct, far_direct, .dst_piece_bytes = 64, .networks = BOTH_NETWORKS));
    expect_hops(plan, NULL, &verbs_channel, &gpu_channel);
    assert_true(!plan.pack_src && plan.pack_dst);
}

static void flags_overrule_packing_where_they_can(void **state)
{
    struct plan plan = plan_of(
        state, QUERY(shared, far_shared, .size = MIB, 8, MIB, .flags = COPY_NO_PACK_SRC | COPY_PACK_DST));
    assert_true(!plan.pack_src && plan.pack_dst);
    expect_hops(plan_of(state, QUERY(shared, far_shared, .networks = BOTH_NETWORKS, .flags = COPY_PACK_DST)),
                NULL, &verbs_channel, &memcpy_channel);
    expect_bare(
        plan_of(state, QUERY(shared, file, .size = MIB, 8, .flags = COPY_NO_PACK_SRC | COPY_PACK_DST)),
        &file_channel);
    expect_hops(plan_of(state, QUERY(shared, file, .flags = COPY_PACK_SRC)), &memcpy_channel, &file_channel,
                NULL);
    expect_bare(plan_of(state, QUERY(shared, shared, .flags = COPY_PACK_SRC | COPY_PACK_DST)),
                &memcpy_channel);
    expect_bare(
        plan_of(state, QUERY(only_direct, far_shared, .networks = BOTH_NETWORKS, .flags = COPY_PACK_SRC)),
        &verbs_channel);
}

static void impossible_copies_have_no_plan(void **state)
{
    const struct plan_query queries[] = {
        QUERY(only_direct, far_shared, .size = 8, .networks = CHANNEL_TCP),
        QUERY(only_direct, shared, .size = 8),
        QUERY(shared, shared, .size = 8, .networks = BOTH_NETWORKS, .require = CHANNEL_TCP),
        QUERY(heap, shared, .size = 8, .avoid = CHANNEL_STAGED),
        QUERY(shared, far_shared, .size = 8, .networks = BOTH_NETWORKS, .require = BOTH_NETWORKS),
        QUERY(file, ipc, .size = 8, .require = CHANNEL_MEMCPY),
    };
    struct plan plan;
    for (size_t i = 0; i < 2 * ARRAY_SIZE(queries); i++) /* the second time from the cache */
        assert_int_equal(plan_copy(*state, &queries[i / 2], &plan), CAUSE_NO_PATH);
    assert_int_equal(plan_copy(*state, &QUERY(far_shared, far_heap, .size = 8), &plan), CAUSE_NO_PATH);
}

#define expect_steps(plan, ...) assert_memory_equal((plan).steps, ((uint8_t[8]){__VA_ARGS__}), 8)

static void staging_is_taken_in_the_safe_order(void **state)
{
    struct plan plan = plan_of(state, QUERY(heap, far_ipc));
    expect_steps(plan, STEP_TAKE_SOURCE_SLOT, STEP_FILL, STEP_OPEN_DESTINATION_WINDOW, STEP_MOVE,
                 STEP_COMMIT);
    plan = plan_of(state, QUERY(file, far_heap));
    expect_steps(plan, STEP_OPEN_DESTINATION_WINDOW, STEP_TAKE_SOURCE_SLOT, STEP_FILL, STEP_MOVE,
                 STEP_COMMIT);
    plan = plan_of(state, QUERY(far_heap, ipc));
    expect_steps(plan, STEP_OPEN_SOURCE_WINDOW, STEP_TAKE_DESTINATION_SLOT, STEP_MOVE, STEP_EMPTY);
    plan = plan_of(state, QUERY(far_ipc, file));
    expect_steps(plan, STEP_TAKE_DESTINATION_SLOT, STEP_OPEN_SOURCE_WINDOW, STEP_MOVE, STEP_EMPTY);
}

static void a_relay_is_a_window_and_no_hop(void **state)
{
    struct plan plan = plan_of(state, QUERY(shared, far_heap, .dst_is_relay = true, .avoid = CHANNEL_MEMCPY));
    assert_ptr_equal(plan.after, &memcpy_channel);
    assert_int_equal(plan.path, path_append(0, &tcp_channel));
    assert_int_equal(plan.chunk_bytes, POOL_SLOT_BYTES);
    expect_steps(plan, STEP_OPEN_DESTINATION_WINDOW, STEP_MOVE, STEP_COMMIT);
}

static void chunks_suit_the_path(void **state)
{
    assert_int_equal(plan_of(state, QUERY(shared, far_shared)).chunk_bytes, MIB);
    assert_int_equal(plan_of(state, QUERY(shared, far_shared, .size = 8)).chunk_bytes, MIB);
    assert_int_equal(plan_of(state, QUERY(ipc, ipc)).chunk_bytes, 16 * MIB);
    assert_in_range(plan_of(state, QUERY(file, far_file, .size = MIB)).chunk_bytes, 64 * KIB, MIB / 2);
    assert_int_equal(plan_of(state, QUERY(shared, far_shared, .chunk_bytes = 777)).chunk_bytes, 777);
    assert_int_equal(plan_of(state, QUERY(shared, far_shared, .chunk_bytes = ~0U)).chunk_bytes,
                     WIRE_CHUNK_MAX);
    assert_int_equal(plan_of(state, QUERY(heap, far_ipc, .chunk_bytes = ~0U)).chunk_bytes,
                     staging_slot_bytes(WAY_STAGED));
}

static void hops_on_different_resources_overlap(void **state)
{
    struct plan_query query = QUERY(file, far_file, .size = 1024 * MIB, .networks = CHANNEL_TCP);
    struct plan plan = plan_of(state, query);
    struct costs costs = {0};
    struct estimate estimate;
    assert_null(costs_set(&costs, "file.mib_per_s", 1024));
    plan_estimate(&costs, &query, &plan, &estimate);
    assert_in_range(estimate.ns, SECOND, SECOND + SECOND / 20); /* two disks, of a second each */
    assert_true(estimate.busiest == RESOURCE_DISK && !estimate.waits_for_latency);

    struct costs crowded = costs;
    crowded.one_core = true;
    plan_estimate(&crowded, &query, &plan, &estimate);
    assert_in_range(estimate.ns, SECOND + SECOND / 4, 2 * SECOND); /* and TCP's 0.29 s */

    assert_null(costs_set(&costs, "tcp.latency_ns", 10 * MILLISECOND));
    plan_estimate(&costs, &query, &plan, &estimate);
    assert_true(estimate.waits_for_latency);
    assert_in_range(estimate.ns, 30 * MILLISECOND * 1024 / 8, 35 * MILLISECOND * 1024 / 8);

    query.dst = &file;
    plan = plan_of(state, query);
    plan_estimate(&costs, &query, &plan, &estimate);
    assert_in_range(estimate.ns, 2 * SECOND, 2 * SECOND + SECOND / 10); /* one disk, twice */
}

/* Even where calibration has found next to no cost for each chunk. */
static void one_core_gets_chunks_that_fill_their_slots(void **state)
{
    (void)state;
    struct plan_query query = QUERY(heap, far_heap, .size = 4 * MIB, .networks = CHANNEL_TCP);
    struct costs costs = {0};
    struct candidate found[CANDIDATES_MAX];
    assert_null(costs_set(&costs, "tcp.chunk_ns", 100));
    assert_null(costs_set(&costs, "staged.chunk_ns", 100));
    assert_true(plan_search(&costs, &query, found) &&
                found->plan.chunk_bytes < staging_slot_bytes(WAY_STAGED));
    costs.one_core = true;
    assert_true(plan_search(&costs, &query, found));
    assert_int_equal(found->plan.chunk_bytes, staging_slot_bytes(WAY_STAGED));
}

static void plans_are_cached_until_the_costs_change(void **state)
{
    struct node *node = *state;
    for (uint64_t size = MIB + 1; size <= 2 * MIB; size += 4099)
        assert_ptr_equal(
            plan_of(state, QUERY(shared, far_shared, .size = size, size, .networks = BOTH_NETWORKS)).middle,
            &verbs_channel);
    assert_int_equal(node->counters.plans_searched, 1);
    struct costs costs = {0};
    assert_null(costs_set(&costs, "verbs.mib_per_s", 40));
    planner_set_costs(node, &costs);
    assert_ptr_equal(
        plan_of(state, QUERY(shared, far_shared, .size = 2 * MIB, .networks = BOTH_NETWORKS)).middle,
        &tcp_channel);
    assert_int_equal(node->counters.plans_searched, 2);
}

static void costs_are_checked(void **state)
{
    (void)state;
    struct costs costs = {0}, defaults = {0};
    const double bad[] = {0, -1, 1e10, NAN, INFINITY};
    for (size_t i = 0; i < ARRAY_SIZE(bad); i++)
        assert_non_null(costs_set(&costs, "tcp.piece_ns", bad[i]));
    assert_non_null(costs_set(&costs, "tcp", 1));
    assert_non_null(costs_set(&costs, "memcpy.pack_piece_ns", 1));
    assert_memory_equal(&costs, &defaults, sizeof(costs));
}

/* The rest checks the search against trying everything. */

static uint64_t draw(uint64_t *seed, uint64_t limit)
{
    *seed = *seed * 6364136223846793005 + 1442695040888963407;
    return (*seed >> 33) % limit;
}

static bool packs(const struct channel *channel)
{
    return channel == &tcp_channel || channel == &gpu_channel;
}

static bool side_is_possible(const struct plan *plan, const struct region *region,
                             const struct channel *staging, bool packed)
{
    if (staging)
        return staging == plan_staging_channel(region) && (!packed || packs(staging));
    return region->ways & plan_reach(plan->middle) && (!packed || packs(plan->middle));
}

/* Whatever the engine can run, also what the search leaves out as another name for the same path. */
static bool is_possible(const struct plan_query *query, const struct plan *plan)
{
    bool crosses = query->src->remote || query->dst->remote;
    unsigned middle = plan->middle->id, before = plan->before ? plan->before->id : 0;
    unsigned after = plan->after ? plan->after->id : 0, used = before | middle | after;
    unsigned src_ways = before ? WAY_SHARED : query->src->ways,
             dst_ways = after ? WAY_SHARED : query->dst->ways;
    if (!(middle & (crosses ? query->networks : CHANNEL_MEMCPY | CHANNEL_GPU | CHANNEL_FILE)) ||
        (!crosses && before & ~CHANNEL_STAGED && after & ~CHANNEL_STAGED) ||
        (middle == CHANNEL_GPU && !((src_ways | dst_ways) & WAY_IPC)) ||
        (middle == CHANNEL_FILE && !((src_ways ^ dst_ways) & WAY_FILE)))
        return false;
    /* By design, TCP does its own packing. */
    if (middle == CHANNEL_TCP && used & CHANNEL_MEMCPY)
        return false;
    return !(used & query->avoid) && !(query->require & ~used) &&
           side_is_possible(plan, query->src, plan->before, plan->pack_src) &&
           side_is_possible(plan, query->dst, plan->after, plan->pack_dst);
}

static uint32_t largest_chunk(const struct plan_query *query, const struct plan *plan)
{
    uint32_t most = plan->middle == &gpu_channel ? 16 * MIB : plan->middle == &file_channel ? 4 * MIB : MIB;
    most = plan->before ? MIN(most, staging_slot_bytes(query->src->ways)) : most;
    return plan->after ? MIN(most, staging_slot_bytes(query->dst->ways)) : most;
}

static double least_time(const struct costs *costs, const struct plan_query *query)
{
    const size_t kinds = ARRAY_SIZE(channels);
    double least = INFINITY;
    for (size_t i = 0; i < kinds * kinds * kinds * 4; i++) {
        struct plan plan = {channels[i / 4 % kinds], channels[i / 4 / kinds % kinds],
                            channels[i / 4 / kinds / kinds], .pack_src = i & 1, .pack_dst = i & 2};
        if (!plan.middle || !is_possible(query, &plan))
            continue;
        for (plan.chunk_bytes = 64 * KIB; plan.chunk_bytes <= largest_chunk(query, &plan);
             plan.chunk_bytes *= 2) {
            struct estimate estimate;
            plan_estimate(costs, query, &plan, &estimate);
            least = MIN(least, estimate.ns);
        }
    }
    return least;
}

/* Each is between an eighth and eight times its default. */
static struct costs random_costs(uint64_t *seed)
{
    struct costs costs = {0};
    for (unsigned row = 0; row < COST_CHANNELS; row++)
        for (enum cost_term term = 0; term < COST_TERMS; term++)
            costs.measured[row][term] = cost_of(&costs, 1U << row, term) * (double)(1U << draw(seed, 7)) / 8;
    return costs;
}

static struct plan_query random_query(uint64_t *seed)
{
    uint64_t far_side = draw(seed, 3);
    struct plan_query query = {0};
    query.src = (far_side == 1 ? far_regions : near_regions)[draw(seed, ARRAY_SIZE(near_regions))];
    query.dst = (far_side == 2 ? far_regions : near_regions)[draw(seed, ARRAY_SIZE(near_regions))];
    query.size = 1ULL << draw(seed, 31);
    query.src_piece_bytes = 1ULL << draw(seed, 20);
    query.dst_piece_bytes = 1ULL << draw(seed, 20);
    query.own_source = far_side != 1 && draw(seed, 2);
    query.networks = draw(seed, 2) ? CHANNEL_TCP : BOTH_NETWORKS;
    query.require = draw(seed, 4) ? 0 : CHANNEL_TCP << draw(seed, 5);
    query.avoid = draw(seed, 4) ? 0 : CHANNEL_MEMCPY << draw(seed, 6);
    return query;
}

static void the_search_equals_brute_force(void **state)
{
    uint64_t seed = 1, planned = 0;
    for (int round = 0; round < 20000; round++) {
        if (round % 2000 == 1999) {
            struct costs costs = random_costs(&seed);
            planner_set_costs(*state, &costs);
        }
        struct plan_query query = random_query(&seed);
        double least = least_time(planner_costs(*state), &query);
        struct plan plan;
        struct estimate estimate;
        assert_int_equal(plan_copy(*state, &query, &plan), isinf(least) ? CAUSE_NO_PATH : CAUSE_NONE);
        if (isinf(least))
            continue;
        planned++;
        assert_true(is_possible(&query, &plan));
        assert_in_range(plan.chunk_bytes, 64 * KIB, largest_chunk(&query, &plan));
        plan_estimate(planner_costs(*state), &query, &plan, &estimate);
        if (estimate.ns * (1 - SMALLER_CHUNK_GAIN) > least)
            fail_msg("round %d: the plan %#x takes %f ns, and the best %f", round, plan.path, estimate.ns,
                     least);
    }
    assert_true(planned > 10000);
}

#define PLANNER_TEST(function) cmocka_unit_test_setup_teardown(function, open_planner, close_planner)

int main(void)
{
    const struct CMUnitTest tests[] = {
        PLANNER_TEST(each_memory_takes_its_own_way),
        PLANNER_TEST(verbs_beats_tcp_for_every_copy),
        PLANNER_TEST(large_pieces_are_neither_staged_nor_packed),
        PLANNER_TEST(tiny_pieces_are_packed_on_their_side_only),
        PLANNER_TEST(flags_overrule_packing_where_they_can),
        PLANNER_TEST(impossible_copies_have_no_plan),
        PLANNER_TEST(staging_is_taken_in_the_safe_order),
        PLANNER_TEST(a_relay_is_a_window_and_no_hop),
        PLANNER_TEST(chunks_suit_the_path),
        PLANNER_TEST(hops_on_different_resources_overlap),
        PLANNER_TEST(one_core_gets_chunks_that_fill_their_slots),
        PLANNER_TEST(plans_are_cached_until_the_costs_change),
        PLANNER_TEST(costs_are_checked),
        PLANNER_TEST(the_search_equals_brute_force),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
