/* Collectives on GPU memory, and on a mix of kinds. */
#include "tests/support/trial_sets.h"
#include "tests/system/gpu_cases.h"

#ifdef HAVE_CUDA

static struct daemon *daemons[3];

static struct ranks *placed(const struct placement *placement, size_t room)
{
    need_gpu();
    return ranks_new(placement->ranks, daemons, placement->daemons, room, NULL);
}

static void all_match_the_reference(const void *placement)
{
    struct ranks *ranks = placed(placement, SMALL_ROOM);
    if (ranks->count == 3 || ranks->count == 5)
        try_types_and_operations(ranks, HELD_GPU, HELD_MIXED);
    try_algorithms(ranks, HELD_GPU_REGISTERED, HELD_MIXED);
    try_moves(ranks, HELD_GPU_REGISTERED, ranks->count == 8 ? HELD_GPU_REGISTERED : HELD_MIXED);
    assert_string_equal(group_info(ranks->each[0].group).why, "");
}

static void large_ones_take_many_chunks(const void *placement)
{
    struct ranks *ranks = placed(placement, LARGE_ROOM);
    size_t count = (4 * MIB + 800) / sizeof(int64_t);
    const struct trial trials[] = {
        {TRY_ALLREDUCE, GPURDMA_INT64, .count = count, .holding = HELD_GPU_UNREGISTERED, .in_place = true},
        {TRY_REDUCE, GPURDMA_INT64, .count = count / 3, .holding = HELD_GPU,
         .within = GPURDMA_WITHIN_BINOMIAL},
        {TRY_BROADCAST, GPURDMA_INT64, .count = count, .root = 1, .holding = HELD_MIXED},
        {TRY_ALLTOALLV, GPURDMA_INT64, .count = count / 3, .holding = HELD_GPU_UNREGISTERED},
        {TRY_ALLTOALL, GPURDMA_INT64, .count = count / 3, .holding = HELD_GPU},
    };
    for (size_t i = 0; i < ARRAY_SIZE(trials); i++)
        trial_run(ranks, trials[i]);
}

static void results_are_rounded_once_and_as_on_the_host(const void *placement)
{
    struct ranks *ranks = placed(placement, SMALL_ROOM);
    try_half_precision(ranks, HELD_GPU);
    try_same_bits(ranks, HELD_MALLOC, HELD_GPU);
}

struct member {
    char socket[256];
    int rank, size;
};

enum { COUNT = 20000 };

static void sum_and_check(gpurdma_client *client, gpurdma_group *group, const struct member *member,
                          const struct buffer *buffer)
{
    static int32_t values[COUNT];
    for (int i = 0; i < COUNT; i++)
        values[i] = i * (member->rank + 1);
    buffer_write(buffer, 0, values, sizeof(values));
    gpurdma_request request;
    must(gpurdma_allreduce(group, buffer->address, buffer->address, COUNT, GPURDMA_INT32, GPURDMA_SUM, NULL,
                           &request));
    must(result_of(client, request));
    buffer_read(buffer, 0, values, sizeof(values));
    for (int i = 0; i < COUNT; i++)
        require(values[i] == i * member->size * (member->size + 1) / 2);
}

static void sum_by_each_algorithm(gpurdma_client *client, gpurdma_group *group, const struct member *member,
                                  const struct buffer *buffer)
{
    for (unsigned within = GPURDMA_AUTOMATIC; within <= GPURDMA_WITHIN_SLICES; within++) {
        must(gpurdma_group_force(
            group, &(struct gpurdma_algorithm){sizeof(struct gpurdma_algorithm), .within = within}));
        sum_and_check(client, group, member, buffer);
    }
}

/* Each buffer is freed while the group lives, so that the next may come at the same address. */
static void reduce_in_each_kind(struct child *parent, const void *argument)
{
    const struct member *member = argument;
    gpurdma_client *client = client_open_socket(member->socket);
    gpurdma_group *group;
    must(gpurdma_group_join(client, "processes", member->rank, member->size, NULL, &group));
    const enum memory kinds[] = {MEMORY_GPU, MEMORY_GPU_INTERIOR, MEMORY_GPU_INTERIOR, MEMORY_GPU_VMM,
                                 MEMORY_MANAGED};
    for (size_t i = 0; i < ARRAY_SIZE(kinds); i++) {
        if (kinds[i] == MEMORY_MANAGED)
            child_tell(parent, *group_info(group).why != '\0');
        struct buffer *buffer = buffer_new(client, kinds[i], COUNT * sizeof(int32_t), 0);
        sum_by_each_algorithm(client, group, member, buffer);
        buffer_free(buffer);
    }
    gpurdma_group_close(group);
}

/* Returns whether the last rank, which alone has the environment, said that it takes a slower way. */
static bool run_processes(void (*rank_main)(struct child *, const void *), const char *const *environment)
{
    need_gpu();
    struct child *children[3] = {NULL};
    struct member member = {.size = ARRAY_SIZE(children)};
    snprintf(member.socket, sizeof(member.socket), "%s", daemons[0]->socket);
    for (; member.rank < member.size; member.rank++)
        children[member.rank] = child_start(rank_main, &member, sizeof(member),
                                            words_join(WORDS("CUDA_DOUBLE_VISIBLE=0,1"),
                                                       member.rank == member.size - 1 ? environment : NULL));
    bool slower = child_hear(children[member.size - 1]);
    for (int rank = 0; rank < member.size; rank++)
        child_finish(children[rank]);
    return slower;
}

static void processes_map_each_others_buffers(void)
{
    require(!run_processes(reduce_in_each_kind, NULL));
}

static void a_rank_that_cannot_import_takes_the_host_and_says_so(void)
{
    need_double();
    require(run_processes(reduce_in_each_kind, WORDS("CUDA_DOUBLE_IPC=0")));
}

/* Rank r has its buffer on GPU r modulo 2. */
static void reduce_on_own_gpu(struct child *parent, const void *argument)
{
    const struct member *member = argument;
    struct buffer buffer = {
        .client = client_open_socket(member->socket), .kind = MEMORY_GPU, .size = COUNT * sizeof(int32_t)};
    gpurdma_group *group;
    must(gpurdma_alloc(buffer.client, member->rank % 2, buffer.size, (void **)&buffer.address,
                       &buffer.region));
    must(gpurdma_group_join(buffer.client, "processes", member->rank, member->size, NULL, &group));
    sum_by_each_algorithm(buffer.client, group, member, &buffer);
    child_tell(parent, *group_info(group).why != '\0');
    gpurdma_group_close(group);
    must(gpurdma_release(buffer.region));
}

static void ranks_on_two_gpus_get_the_sum_with_or_without_peer_access(void)
{
    need_double();
    require(!run_processes(reduce_on_own_gpu, NULL));
    require(run_processes(reduce_on_own_gpu, WORDS("CUDA_DOUBLE_PEER=0")));
}

int main(int argc, char **argv)
{
    for (size_t i = 0; i < ARRAY_SIZE(daemons); i++)
        daemons[i] = daemon_start(NULL);
    const struct test_case cases[] = {
        CASE_PLACED(all_match_the_reference, 1, 1),
        CASE_PLACED(all_match_the_reference, 2, 2),
        CASE_PLACED(all_match_the_reference, 3, 1),
        CASE_PLACED(all_match_the_reference, 5, 3),
        CASE_PLACED(all_match_the_reference, 8, 1),
        CASE_PLACED(large_ones_take_many_chunks, 2, 1),
        CASE_PLACED(large_ones_take_many_chunks, 3, 2),
        CASE_PLACED(results_are_rounded_once_and_as_on_the_host, 5, 1),
        CASE_PLACED(results_are_rounded_once_and_as_on_the_host, 5, 2),
        CASE(processes_map_each_others_buffers),
        CASE(a_rank_that_cannot_import_takes_the_host_and_says_so),
        CASE(ranks_on_two_gpus_get_the_sum_with_or_without_peer_access),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}

#endif
