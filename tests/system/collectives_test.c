/* Collectives on host memory give what a plain reference gives. */
#include <sys/mman.h>

#include "tests/support/support.h"
#include "tests/support/trial_sets.h"

static struct daemon *daemons[3];

static struct ranks *placed(const struct placement *placement, size_t room)
{
    struct ranks *ranks = ranks_new(placement->ranks, daemons, placement->daemons, room, NULL);
    require(group_info(ranks->each[0].group).nodes == placement->daemons);
    return ranks;
}

static void all_match_the_reference(const void *placement)
{
    struct ranks *ranks = placed(placement, SMALL_ROOM);
    try_types_and_operations(ranks, HELD_SHARED, HELD_MALLOC);
    try_algorithms(ranks, HELD_SHARED, HELD_MALLOC);
    try_moves(ranks, HELD_SHARED, HELD_MALLOC);
    require(!*group_info(ranks->each[0].group).why);
}

static void large_ones_take_many_chunks_and_no_more_scratch(const void *placement)
{
    struct ranks *ranks = placed(placement, LARGE_ROOM);
    uint64_t scratch = group_info(ranks->each[0].group).scratch_bytes;
    try_large(ranks, HELD_SHARED, HELD_MALLOC);
    require(group_info(ranks->each[0].group).scratch_bytes == scratch);
}

static void results_are_rounded_once_and_alike(const void *placement)
{
    struct ranks *ranks = placed(placement, SMALL_ROOM);
    try_half_precision(ranks, HELD_SHARED);
    try_half_precision(ranks, HELD_MALLOC);
    try_same_bits(ranks, HELD_SHARED, HELD_MALLOC);
}

static void try_wide(const struct gpurdma_group_opts *opts, int nodes)
{
    struct ranks *ranks = ranks_new(18, daemons, 1, SMALL_ROOM, opts);
    require(group_info(ranks->each[17].group).nodes == nodes);
    trial_run(ranks, (struct trial){.count = 9000, .holding = HELD_MALLOC});
    for (enum trial_kind kind = 0; kind < TRY_KINDS; kind++)
        trial_run(ranks,
                  (struct trial){kind, GPURDMA_FP16, GPURDMA_AVERAGE, .count = 700, .root = 17,
                                 .across = kind % 2 ? GPURDMA_ACROSS_LATENCY : GPURDMA_ACROSS_BANDWIDTH});
}

static void a_crowded_machine_forms_two_nodes(void)
{
    try_wide(NULL, 2);
}

static void ranks_that_map_nothing_are_nodes_of_their_own(void)
{
    try_wide(GROUP_OPTS(.flags = GPURDMA_GROUP_NO_MAPPING), 18);
}

static void outstanding_ones_run_in_order(const void *placement)
{
    enum { ROUNDS = 20, COUNT = 5000 };
    struct ranks *ranks = placed(placement, SMALL_ROOM);
    for (int rank = 0; rank < ranks->count; rank++) {
        struct rank *each = &ranks->each[rank];
        uint64_t *values =
            (uint64_t *)rank_buffer(ranks, rank, rank % 2 ? HELD_SHARED : HELD_MALLOC, true)->address;
        for (size_t i = 0; i < COUNT; i++)
            values[i] = i + 1;
        for (int round = 0; round < ROUNDS; round++)
            must(gpurdma_allreduce(each->group, values, values, round % 2 ? 1 : COUNT, GPURDMA_UINT64,
                                   GPURDMA_SUM, NULL, NULL));
        must(gpurdma_barrier(each->group, NULL, &each->request));
    }
    ranks_await(ranks);
    uint64_t factor = 1;
    for (int round = 0; round < ROUNDS / 2; round++)
        factor *= (uint64_t)ranks->count;
    for (int rank = 0; rank < ranks->count; rank++) {
        const struct buffer *buffer = rank_buffer(ranks, rank, rank % 2 ? HELD_SHARED : HELD_MALLOC, true);
        must(ranks->each[rank].completion.status);
        require(buffer_word(buffer, 0) == factor * factor);
        require(buffer_word(buffer, (COUNT - 1) * sizeof(uint64_t)) == COUNT * factor);
    }
}

static void a_barrier_waits_for_the_last_rank(const void *placement)
{
    struct ranks *ranks = placed(placement, SMALL_ROOM);
    struct rank *last = &ranks->each[ranks->count - 1];
    for (struct rank *rank = ranks->each; rank < last; rank++)
        must(gpurdma_barrier(rank->group, NULL, &rank->request));
    expect_running(ranks->each[0].client, ranks->each[0].request);
    for (struct rank *rank = ranks->each; rank < last; rank++)
        must_fail(EINPROGRESS, gpurdma_wait(rank->client, rank->request, 0));
    must(gpurdma_barrier(last->group, NULL, &last->request));
    ranks_await(ranks);
    for (struct rank *rank = ranks->each; rank <= last; rank++)
        must(rank->completion.status);
}

static bool has_been_touched(void *address)
{
    unsigned char resident;
    must_sys(mincore(address, 1, &resident));
    return resident & 1;
}

/* One node calls late, so no exchange can end before. Fresh pages tell how far the other has got meanwhile.
 */
static void later_chunks_are_reduced_while_the_first_is_exchanged(void)
{
    const size_t size = 12 * MIB;
    struct ranks *ranks = placed(&(struct placement){3, 2}, SMALL_ROOM);
    uint8_t *memory = mmap(NULL, 3 * size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(memory != MAP_FAILED);
    madvise(memory, 3 * size, MADV_NOHUGEPAGE);
    static const int order[] = {0, 2, 1};
    for (size_t i = 0; i < ARRAY_SIZE(order); i++) {
        struct rank *rank = &ranks->each[order[i]];
        uint8_t *own = memory + i * size;
        if (order[i] == 1) {
            wait_until(has_been_touched(memory + 3 * MIB) && has_been_touched(memory + size + 3 * MIB));
            require(!has_been_touched(memory + size - MIB));
        }
        own[0] = 1;
        must(
            gpurdma_allreduce(rank->group, own, own, size, GPURDMA_UINT8, GPURDMA_SUM, NULL, &rank->request));
    }
    ranks_await(ranks);
    for (size_t i = 0; i < ARRAY_SIZE(order); i++)
        require(ranks->each[i].completion.status == 0 && memory[i * size] == 3);
    munmap(memory, 3 * size);
}

static struct gpurdma_algorithm algorithm_for(gpurdma_group *group, size_t count)
{
    struct gpurdma_algorithm algorithm = {.size = sizeof(algorithm)};
    must(gpurdma_group_algorithm(group, count, GPURDMA_FP32, &algorithm));
    return algorithm;
}

static void the_algorithm_follows_the_size_unless_forced(void)
{
    gpurdma_group *group = placed(&(struct placement){3, 2}, SMALL_ROOM)->each[0].group;
    require(algorithm_for(group, 2).within == GPURDMA_WITHIN_SHARED_BUFFER);
    require(algorithm_for(group, 2).across == GPURDMA_ACROSS_LATENCY);
    require(algorithm_for(group, MIB).within == GPURDMA_WITHIN_SLICES);
    require(algorithm_for(group, MIB).across == GPURDMA_ACROSS_BANDWIDTH);
    struct gpurdma_algorithm forced = {sizeof(forced), .within = GPURDMA_WITHIN_BINOMIAL};
    must(gpurdma_group_force(group, &forced));
    assert_string_equal(gpurdma_algorithm_name(algorithm_for(group, MIB).within), "binomial");
    forced.within = GPURDMA_ACROSS_LATENCY;
    must_fail(EINVAL, gpurdma_group_force(group, &forced));
    must(gpurdma_group_force(group, NULL));
    require(algorithm_for(group, MIB).within == GPURDMA_WITHIN_SLICES);
}

static unsigned mappings_of_size(size_t size)
{
    unsigned count = 0;
    char *maps = file_text("/proc/self/maps");
    for (char *line, *end; (line = strsep(&maps, "\n"));) {
        uint64_t start = strtoull(line, &end, 16);
        count += strstr(line, "gpurdma-region") && strtoull(end + 1, NULL, 16) - start == size;
    }
    return count;
}

static void mappings_last_until_the_owner_releases(void)
{
    size_t size = 41 * (size_t)getpagesize();
    struct ranks *ranks = placed(&(struct placement){2, 1}, size);
    for (int round = 0; round < 2; round++) {
        trial_run(ranks, (struct trial){.count = 30000, .in_place = true});
        require(mappings_of_size(size) == 4);
    }
    buffer_free(ranks->each[1].buffers[HELD_SHARED][true]);
    ranks->each[1].buffers[HELD_SHARED][true] = NULL;
    wait_until(mappings_of_size(size) == 2);
    trial_run(ranks, (struct trial){.count = 30000, .in_place = true});
}

static void a_buffer_first_used_without_a_daemon_is_mapped_later(void)
{
    size_t size = 43 * (size_t)getpagesize();
    struct daemon *own[] = {daemon_start(NULL)};
    struct ranks *ranks = ranks_new(2, own, 1, size, NULL);
    struct trial trial = {.count = 30000, .in_place = true};
    for (int rank = 0; rank < ranks->count; rank++)
        rank_buffer(ranks, rank, HELD_SHARED, true);
    daemon_kill(own[0]);
    trial_run(ranks, trial);
    require(mappings_of_size(size) == 2);
    daemon_start_again(own[0]);
    wait_until((trial_run(ranks, trial), mappings_of_size(size) == 4));
}

static void more_buffers_than_windows_are_served(void)
{
    struct ranks *ranks = placed(&(struct placement){2, 1}, 16 * KIB);
    for (int round = 0; round < 40; round++) {
        trial_run(ranks, (struct trial){.count = 3000});
        memset(ranks->each[0].buffers, 0, sizeof(ranks->each[0].buffers));
    }
}

static void bad_arguments_are_refused_and_harm_nothing(void)
{
    struct ranks *ranks = placed(&(struct placement){2, 1}, SMALL_ROOM);
    gpurdma_group *group = ranks->each[1].group;
    float data[8] = {0};
    size_t counts[] = {1, 2}, fewer[] = {1, 1};
    must_fail(EINVAL, gpurdma_allreduce(NULL, data, data, 1, GPURDMA_FP32, GPURDMA_SUM, NULL, NULL));
    must_fail(EINVAL, gpurdma_allreduce(group, data, data, 1, 0, GPURDMA_SUM, NULL, NULL));
    must_fail(EINVAL, gpurdma_allreduce(group, data, data, 1, GPURDMA_FP32, 9, NULL, NULL));
    must_fail(EINVAL, gpurdma_allreduce(group, NULL, data, 1, GPURDMA_FP32, GPURDMA_SUM, NULL, NULL));
    must_fail(EINVAL, gpurdma_allreduce(group, data + 1, data, 2, GPURDMA_FP32, GPURDMA_SUM, NULL, NULL));
    must_fail(ERANGE,
              gpurdma_allreduce(group, data, data, SIZE_MAX / 2, GPURDMA_FP32, GPURDMA_SUM, NULL, NULL));
    must_fail(EINVAL, gpurdma_broadcast(group, data, data, 1, GPURDMA_FP32, 2, NULL, NULL));
    must_fail(EINVAL, gpurdma_allgather(group, data, data, 2, GPURDMA_FP32, NULL, NULL));
    must_fail(EINVAL,
              gpurdma_alltoallv(group, data, counts, NULL, data + 4, fewer, NULL, GPURDMA_FP32, NULL, NULL));
    must_fail(EINVAL,
              gpurdma_alltoallv(group, data, counts, NULL, data + 1, counts, NULL, GPURDMA_FP32, NULL, NULL));
    must_fail(EINVAL, gpurdma_group_send(group, GPURDMA_ANY_RANK, 0, data, 1, NULL, NULL));
    trial_run(ranks, (struct trial){.count = 3});
}

int main(int argc, char **argv)
{
    for (size_t i = 0; i < ARRAY_SIZE(daemons); i++)
        daemons[i] = daemon_start(NULL);
    const struct test_case cases[] = {
        CASE_PLACED(all_match_the_reference, 1, 1),
        CASE_PLACED(all_match_the_reference, 2, 1),
        CASE_PLACED(all_match_the_reference, 2, 2),
        CASE_PLACED(all_match_the_reference, 3, 1),
        CASE_PLACED(all_match_the_reference, 3, 3),
        CASE_PLACED(all_match_the_reference, 5, 1),
        CASE_PLACED(all_match_the_reference, 5, 3),
        CASE_PLACED(all_match_the_reference, 8, 1),
        CASE_PLACED(all_match_the_reference, 8, 2),
        CASE_PLACED(all_match_the_reference, 8, 3),
        CASE_PLACED(large_ones_take_many_chunks_and_no_more_scratch, 3, 1),
        CASE_PLACED(large_ones_take_many_chunks_and_no_more_scratch, 4, 3),
        CASE_PLACED(results_are_rounded_once_and_alike, 5, 1),
        CASE_PLACED(results_are_rounded_once_and_alike, 5, 3),
        CASE(a_crowded_machine_forms_two_nodes),
        CASE(ranks_that_map_nothing_are_nodes_of_their_own),
        CASE_PLACED(outstanding_ones_run_in_order, 3, 2),
        CASE_PLACED(a_barrier_waits_for_the_last_rank, 5, 3),
        CASE(later_chunks_are_reduced_while_the_first_is_exchanged),
        CASE(the_algorithm_follows_the_size_unless_forced),
        CASE(mappings_last_until_the_owner_releases),
        CASE(a_buffer_first_used_without_a_daemon_is_mapped_later),
        CASE(more_buffers_than_windows_are_served),
        CASE(bad_arguments_are_refused_and_harm_nothing),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
