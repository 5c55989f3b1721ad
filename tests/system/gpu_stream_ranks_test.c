/* Messages and collectives in stream order, between processes. */
#include "tests/system/stream_cases.h"

#ifdef HAVE_CUDA

#define RANKS 3
#define COUNT ((size_t)20000)
#define ALL GPURDMA_EXACT_TAG

struct start {
    char socket[108];
    int rank;
};

struct rank {
    int number, next, previous;
    struct child *parent;
    gpurdma_client *client;
    gpurdma_group *group;
    struct lane *lane;
    uint8_t *gpu;
};

/* The parent hands every rank's address to all. */
static void exchange(const struct rank *rank, struct gpurdma_address own, struct gpurdma_address all[RANKS])
{
    child_send(rank->parent, &own, sizeof(own));
    child_receive(rank->parent, all, RANKS * sizeof(own));
}

static void pass_messages_round(struct rank *rank)
{
    static const size_t sizes[] = {8, 3000, 600000};
    struct lane *lane = rank->lane;
    struct gpurdma_address own, all[RANKS];
    gpurdma_endpoint *endpoint;
    gpurdma_peer next, previous;
    gpurdma_request received[ARRAY_SIZE(sizes)], never;
    uint8_t *out = rank->gpu, *in = rank->gpu + MIB, *seen[ARRAY_SIZE(sizes)];
    must(gpurdma_endpoint_open(rank->client, NULL, &endpoint));
    must(gpurdma_endpoint_address(endpoint, &own));
    exchange(rank, own, all);
    must(gpurdma_peer_of(endpoint, &all[rank->next], &next));
    must(gpurdma_peer_of(endpoint, &all[rank->previous], &previous));
    must_fail(EINVAL, gpurdma_send(endpoint, 12345, 0, out, 8, ON(lane), NULL));
    must_fail(EINVAL, gpurdma_recv(endpoint, previous, 0, ALL, NULL, 8, ON(lane), NULL));

    lane_stall(lane);
    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
        struct gpurdma_range halves[] = {{out, sizes[i] / 2}, {out + sizes[i] / 2, sizes[i] / 2}};
        lane_fill(lane, out, sizes[i], 10 * (i + 1) + rank->number);
        lane_fill(lane, in, sizes[i] + 8, 1);
        if (rank->number == 0)
            must(gpurdma_send(endpoint, next, i, out, sizes[i], ON(lane), NULL));
        must(gpurdma_recv(endpoint, previous, i, ALL, in, sizes[i] + 8, ON(lane), &received[i]));
        if (rank->number != 0)
            must(gpurdma_sendv(endpoint, next, i, halves, 2, ON(lane), NULL));
        seen[i] = lane_look(lane, in, sizes[i] + 8);
    }
    lane_go_on(lane);
    lane_finish(lane);
    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
        struct gpurdma_completion completion = completion_of(rank->client, received[i]);
        require(completion.status == 0 && completion.bytes == sizes[i] && completion.tag == i &&
                completion.peer == previous);
        expect_pattern(seen[i], sizes[i], 10 * (i + 1) + rank->previous, 0);
        expect_pattern(seen[i] + sizes[i], 8, 1, sizes[i]);
    }

    struct gpurdma_message carried = {sizeof(carried), endpoint, next, 7, &(int){rank->number}, sizeof(int)};
    struct gpurdma_envelope envelope = {.size = sizeof(envelope)};
    struct buffer *any = buffer_new(rank->client, MEMORY_SHARED, 64, 0);
    lane_stall(lane);
    must(gpurdma_copy(any->region, 0, any->region, 8, 8, ON(lane, .message = &carried), NULL));
    *(int *)carried.buffer = -1;
    lane_go_on(lane);
    must(gpurdma_probe(endpoint, previous, 7, ALL, 0, GPURDMA_PROBE_CLAIM, PATIENCE_MS, &envelope));
    must(gpurdma_recv_claimed(endpoint, envelope.claim, &(struct gpurdma_range){in, sizeof(int)}, 1, ON(lane),
                              NULL));
    int *sender = lane_look(lane, in, sizeof(int));
    lane_finish(lane);
    require(*sender == rank->previous);
    expect_no_failure(rank->client);

    exchange(rank, own, all);
    must(gpurdma_recv(endpoint, GPURDMA_ANY_PEER, 99, ALL, in, 8, ON(lane), &never));
    must(gpurdma_recv(endpoint, GPURDMA_ANY_PEER, 99, ALL, in, 8, ON(lane), NULL));
    must_fail(EINPROGRESS, gpurdma_wait(rank->client, never, 20));
    gpurdma_endpoint_close(endpoint);
    lane_finish(lane);
    must_fail(ECANCELED, gpurdma_wait(rank->client, never, 0));
    only_failure(rank->client, ECANCELED);
}

static void write_numbers(const struct rank *rank, int32_t *gpu, size_t count)
{
    int32_t *numbers = scoped_alloc(count * sizeof(*numbers));
    for (size_t i = 0; i < count; i++)
        numbers[i] = (int32_t)i * RANKS + rank->number;
    lane_write(rank->lane, gpu, numbers, count * sizeof(*numbers));
}

static void run_collectives(struct rank *rank)
{
    struct lane *lane = rank->lane;
    int32_t *a = (int32_t *)rank->gpu, *b = a + RANKS * COUNT, own = rank->number, ranks_sum = 0;
    size_t counts[RANKS] = {2, 2, 2}, offsets[RANKS] = {8, 4, 0};
    gpurdma_request plain;
    lane_stall(lane);
    write_numbers(rank, a, RANKS * COUNT);
    must(gpurdma_reduce_scatter(rank->group, a + own * COUNT, a, COUNT, GPURDMA_INT32, GPURDMA_MAX, ON(lane),
                                NULL));
    must(gpurdma_allgather(rank->group, a, a + own * COUNT, COUNT, GPURDMA_INT32, ON(lane), NULL));
    must(gpurdma_allreduce(rank->group, &ranks_sum, &own, 1, GPURDMA_INT32, GPURDMA_SUM, NULL, &plain));
    must(gpurdma_allreduce(rank->group, b, a, RANKS * COUNT, GPURDMA_INT32, GPURDMA_SUM, ON(lane), NULL));
    int32_t *sums = lane_look(lane, b, RANKS * COUNT * sizeof(*b));
    write_numbers(rank, a, 12);
    must(gpurdma_alltoallv(rank->group, b, counts, offsets, a, counts, NULL, GPURDMA_INT32, ON(lane), NULL));
    must(gpurdma_barrier(rank->group, ON(lane), NULL));
    must(gpurdma_group_send(rank->group, rank->next, 1, a, sizeof(*a), ON(lane), NULL));
    must(gpurdma_group_recv(rank->group, rank->previous, 1, ALL, b + 11, sizeof(*b), ON(lane), NULL));
    int32_t *blocks = lane_look(lane, b, 12 * sizeof(*b));
    must_fail(EINPROGRESS, gpurdma_wait(rank->client, plain, 20));
    lane_go_on(lane);
    lane_finish(lane);
    must(gpurdma_wait(rank->client, plain, 0));
    expect_no_failure(rank->client);
    require(ranks_sum == RANKS * (RANKS - 1) / 2 && blocks[11] == rank->previous);
    for (size_t i = 0; i < RANKS * COUNT; i++)
        require(sums[i] == ((int32_t)i * RANKS + RANKS - 1) * RANKS);
    for (int from = 0; from < RANKS; from++) {
        size_t at = offsets[from];
        require(blocks[at] == 2 * own * RANKS + from && blocks[at + 1] == blocks[at] + RANKS);
        require(blocks[at + 2] == sums[at + 2]);
    }
}

/* Closing rank 0's buffer would wait for rank 1's stream, which waits for the group. Once rank 1 may close
 * it, that waits for a stall, which the next call on the stream must not do. */
static void release_what_a_held_rank_has_open(struct rank *rank)
{
    struct buffer *open = buffer_new(rank->client, MEMORY_GPU_INTERIOR, 256 * KIB, 0);
    gpurdma_request request;
    must(gpurdma_allreduce(rank->group, open->address, open->address, open->size, GPURDMA_UINT8, GPURDMA_SUM,
                           NULL, &request));
    must(result_of(rank->client, request));
    if (rank->number != 0)
        must(gpurdma_barrier(rank->group, ON(rank->lane), &request));
    if (rank->number == 1)
        lane_stall(rank->lane);
    exchange(rank, (struct gpurdma_address){0}, (struct gpurdma_address[RANKS]){0});
    if (rank->number == 0) {
        buffer_release(open);
        must(gpurdma_barrier(rank->group, NULL, &request));
    }
    must(result_of(rank->client, request));
    if (rank->number == 1)
        sleep_ms(50); /* only makes it likely that the closing has begun */
    else
        lane_finish(rank->lane);
}

/* Rank 1, whose stream is stalled, cancels before its turn, and the others' streams are let go. */
static void break_the_group(struct rank *rank)
{
    struct lane *lane = rank->lane;
    gpurdma_request request;
    must(gpurdma_allreduce(rank->group, rank->gpu, rank->gpu, 8, GPURDMA_FP32, GPURDMA_SUM, ON(lane),
                           &request));
    exchange(rank, (struct gpurdma_address){0}, (struct gpurdma_address[RANKS]){0});
    if (rank->number == 1)
        must(gpurdma_cancel(rank->client, request));
    lane_go_on(lane);
    lane_finish(lane);
    must_fail(ECANCELED, gpurdma_wait(rank->client, request, 0));
    if (rank->number != 1)
        expect_text(gpurdma_last_error(), "rank 1");
}

static void be_a_rank(struct child *parent, const void *argument)
{
    const struct start *start = argument;
    struct gpurdma_address own = {0}, all[RANKS];
    struct rank rank = {start->rank, (start->rank + 1) % RANKS, (start->rank + RANKS - 1) % RANKS,
                        .parent = parent};
    rank.client = client_open_socket(start->socket);
    rank.gpu = buffer_new(rank.client, MEMORY_GPU, 2 * MIB, 0)->address;
    rank.lane = lane_new();
    pass_messages_round(&rank);
    must(gpurdma_group_open(rank.client, rank.number, RANKS, NULL, &rank.group));
    must(gpurdma_group_address(rank.group, &own));
    exchange(&rank, own, all);
    must(gpurdma_group_connect(rank.group, &all[0]));
    run_collectives(&rank);
    release_what_a_held_rank_has_open(&rank);
    break_the_group(&rank);
    gpurdma_group_close(rank.group);
}

static void ranks_talk_in_stream_order(const void *setting)
{
    need_gpu();
    struct daemon *first = daemon_start(NULL),
                  *last = ((const struct setting *)setting)->two_daemons ? daemon_start(NULL) : first;
    struct child *ranks[RANKS];
    struct gpurdma_address all[RANKS];
    for (int i = 0; i < RANKS; i++) {
        struct start start = {.rank = i};
        snprintf(start.socket, sizeof(start.socket), "%s", (i + 1 < RANKS ? first : last)->socket);
        ranks[i] = child_start(be_a_rank, &start, sizeof(start), NULL);
    }
    for (int exchanges = 0; exchanges < 5; exchanges++) {
        for (int i = 0; i < RANKS; i++)
            child_receive(ranks[i], &all[i], sizeof(*all));
        for (int i = 0; i < RANKS; i++)
            child_send(ranks[i], all, sizeof(all));
    }
    for (int i = 0; i < RANKS; i++)
        child_finish(ranks[i]);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {CASES_SHARED(ranks_talk_in_stream_order)};
    use_one_hardware_queue();
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}

#endif
