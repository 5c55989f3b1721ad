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
    must(gpurdma_probe(endpoint, previous, 0, 7, ALL, GPURDMA_PROBE_CLAIM, PATIENCE_MS, &envelope));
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

static void be_a_rank(struct child *parent, const void *argument)
{
    const struct start *start = argument;
    struct rank rank = {start->rank, (start->rank + 1) % RANKS, (start->rank + RANKS - 1) % RANKS,
                        .parent = parent};
    rank.client = client_open_socket(start->socket);
    rank.gpu = buffer_new(rank.client, MEMORY_GPU, 2 * MIB, 0)->address;
    rank.lane = lane_new();
    pass_messages_round(&rank);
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
    for (int exchanges = 0; exchanges < 2; exchanges++) {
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
