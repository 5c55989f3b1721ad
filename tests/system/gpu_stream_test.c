/* Copies, atomics, messages and signal waits in stream order. */
#include "tests/system/stream_scene.h"

#ifdef HAVE_CUDA
#include <pthread.h>

static void copies_follow_earlier_work_and_hold_back_later_work(const void *setting)
{
    struct scene scene = gpu_scene(setting);
    struct lane *lane = lane_new();
    uint8_t *gpu = scene.near->address, *seen[12];
    lane_stall(lane);
    lane_fill(lane, gpu, SIZE, FIRST_SEED);
    gpurdma_request first = put_on(lane, &scene);
    for (size_t round = 0; round < ARRAY_SIZE(seen); round++) {
        lane_fill(lane, gpu, SIZE, 100 + round);
        must(gpurdma_copy(scene.attached, 0, scene.near->region, 0, SIZE, ON(lane), NULL));
        lane_fill(lane, gpu, SIZE, 0);
        must(gpurdma_copy(scene.near->region, 1, scene.attached, 0, SIZE - 2, ON(lane), NULL));
        seen[round] = lane_look(lane, gpu, SIZE);
    }
    must_fail(EINPROGRESS, gpurdma_wait(scene.client, first, 50));
    lane_go_on(lane);
    lane_finish(lane);
    struct gpurdma_completion completion = {.size = sizeof(completion)};
    must(gpurdma_wait_completion(scene.client, first, 0, &completion));
    assert_int_equal(completion.bytes, SIZE);
    expect_no_failure(scene.client);
    for (size_t round = 0; round < ARRAY_SIZE(seen); round++) {
        expect_pattern(seen[round] + 1, SIZE - 2, 100 + round, 0);
        require(seen[round][0] == 0 && seen[round][SIZE - 1] == 0);
    }
}

static void layouts_and_fan_outs_keep_their_place(const void *setting)
{
    struct scene scene = gpu_scene(setting);
    struct buffer *other = buffer_new(scene.client, scene.setting->near, SIZE, 0);
    struct buffer *spared = buffer_new(scene.client, MEMORY_SHARED, SIZE, 0);
    struct lane *lane = lane_new();
    gpurdma_region *near = scene.near->region;
    gpurdma_request requests[3];
    lane_stall(lane);
    must(gpurdma_copy_pages(near, (uint64_t[]){2 * PAGE, 0}, scene.attached, (uint64_t[]){0, PAGE}, 2, PAGE,
                            ON(lane), NULL));
    uint8_t *paged = lane_look(lane, scene.near->address, SIZE);

    lane_fill(lane, scene.near->address, SIZE, FIRST_SEED);
    const struct gpurdma_layout *dsts[] = {LAYOUT(.region = spared->region, .bytes = 2 * PAGE),
                                           LAYOUT(.region = scene.attached, .bytes = 2 * PAGE),
                                           LAYOUT(.kind = GPURDMA_LAYOUT_STRIDED, .region = other->region,
                                                  .bytes = PAGE, .dim_count = 1, .dims = {{2, 2 * PAGE}})};
    must(gpurdma_fan_out(dsts, 3, LAYOUT(.region = near, .offset = 8, .bytes = 2 * PAGE),
                         (const struct gpurdma_copy_opts *[]){ON(lane), ON(lane), ON(lane)}, requests));
    must(gpurdma_cancel(scene.client, requests[0]));
    uint8_t *strided = lane_look(lane, other->address, SIZE);

    struct gpurdma_piece pieces[] = {{other->region, 2 * PAGE, PAGE}, {near, 0, PAGE}};
    must(gpurdma_copy_layout(LAYOUT(.region = scene.attached, .offset = 2 * PAGE, .bytes = 2 * PAGE),
                             LAYOUT(.kind = GPURDMA_LAYOUT_PIECES, .pieces = pieces, .count = 2), ON(lane),
                             NULL));
    lane_go_on(lane);
    lane_finish(lane);
    must_fail(ECANCELED, gpurdma_wait(scene.client, requests[0], 0));
    must(gpurdma_wait(scene.client, requests[1], 0));
    must(gpurdma_wait(scene.client, requests[2], 0));
    expect_no_failure(scene.client);
    expect_pattern(paged, PAGE, FAR_SEED, PAGE);
    expect_pattern(paged + PAGE, PAGE, NEAR_SEED, PAGE);
    expect_pattern(paged + 2 * PAGE, PAGE, FAR_SEED, 0);
    expect_pattern(strided, PAGE, FIRST_SEED, 8);
    expect_pattern(strided + PAGE, PAGE, 0, 0);
    buffer_expect_all(spared, 0);
    buffer_expect(scene.far, 0, 2 * PAGE, FIRST_SEED, 8);
    buffer_expect(scene.far, 2 * PAGE, PAGE, FIRST_SEED, 8 + PAGE);
    buffer_expect(scene.far, 3 * PAGE, PAGE, FIRST_SEED, 0);
}

static void a_stream_waits_for_a_signal_and_answers_it(void)
{
    struct scene scene = gpu_scene(&ipc_there);
    struct buffer *words = buffer_new(scene.client, MEMORY_SHARED, 64, 0);
    gpurdma_region *their_words = buffer_attach(scene.owner, words, READ_WRITE);
    gpurdma_region *their_gpu = buffer_attach(scene.owner, scene.near, READ_WRITE);
    struct buffer *answer = buffer_new(scene.owner, MEMORY_MALLOC, 64, 0);
    gpurdma_region *our_answer = buffer_attach(scene.client, answer, READ_WRITE);
    struct lane *lane = lane_new();
    gpurdma_request wait, add, answered;
    uint64_t previous = 1;
    must(gpurdma_wait_signal(words->region, 8, 2, scene.attached, ON(lane), &wait));
    uint8_t *seen = lane_look(lane, scene.near->address, SIZE);
    must(gpurdma_fetch_add(our_answer, 0, 5, &previous, ON(lane), &add));
    must(gpurdma_wait_signal(answer->region, 0, 4, NULL, NULL, &answered));
    for (uint64_t half = 0; half < 2; half++) {
        must_fail(EINPROGRESS, gpurdma_wait(scene.client, wait, 30));
        require(lane_is_held(lane) && buffer_word(answer, 0) == 0);
        must(copy_now(scene.owner, their_gpu, half * SIZE / 2, scene.far->region, half * SIZE / 2, SIZE / 2,
                      OPTS(.signal = GPURDMA_SIGNAL_ADD, .signal_region = their_words, .signal_offset = 8,
                           .signal_value = 1)));
    }
    assert_int_equal(completion_of(scene.owner, answered).data, 5);
    lane_finish(lane);
    expect_pattern(seen, SIZE, FAR_SEED, 0);
    assert_int_equal(completion_of(scene.client, wait).data, 2);
    must(gpurdma_wait(scene.client, add, 0));
    assert_int_equal(previous, 0);
}

struct swapper {
    struct lane *lane;
    struct buffer *from, *to;
    uint64_t seed;
    uint8_t *seen[16];
};

static void *queue_rounds(void *argument)
{
    struct swapper *own = argument;
    gpu_enter();
    for (size_t round = 0; round < ARRAY_SIZE(own->seen); round++) {
        lane_fill(own->lane, own->from->address, SIZE, own->seed + round);
        must(gpurdma_copy(own->to->region, 0, own->from->region, 0, SIZE, ON(own->lane), NULL));
        own->seen[round] = lane_look(own->lane, own->to->address, SIZE);
    }
    gpu_leave();
    return NULL;
}

/* One stream stays held throughout, and two threads feed one each. */
static void run_on_three_streams(struct child *parent, const void *socket)
{
    (void)parent;
    gpurdma_client *client = client_open_socket(socket);
    struct buffer *words = buffer_new(client, MEMORY_SHARED, 64, 0);
    struct swapper swappers[2];
    pthread_t threads[2];
    for (size_t i = 0; i < 2; i++)
        swappers[i] = (struct swapper){.lane = lane_new(),
                                       .from = buffer_new(client, MEMORY_MANAGED, SIZE, 0),
                                       .to = buffer_new(client, MEMORY_MANAGED, SIZE, 0),
                                       .seed = 100 * (i + 1)};
    struct lane *held = lane_new();
    gpurdma_request request = wait_for_ever(held, words, NULL);
    for (size_t i = 0; i < 2; i++)
        require(pthread_create(&threads[i], NULL, queue_rounds, &swappers[i]) == 0);
    for (size_t i = 0; i < 2; i++) {
        pthread_join(threads[i], NULL);
        lane_finish(swappers[i].lane);
        for (size_t round = 0; round < ARRAY_SIZE(swappers[i].seen); round++)
            expect_pattern(swappers[i].seen[round], SIZE, swappers[i].seed + round, 0);
    }
    expect_no_failure(client);
    require(lane_is_held(held));
    must(gpurdma_cancel(client, request));
    expect_let_go(held, client, request, ECANCELED);
}

static void streams_are_independent(void)
{
    need_double(); /* a real GPU may put them on one queue */
    const char *socket = local_daemon(NULL)->socket;
    child_finish(child_start(run_on_three_streams, socket, strlen(socket) + 1,
                             WORDS("CUDA_DOUBLE_ONE_QUEUE=0", "CUDA_DOUBLE_ATTRIBUTES=98=1")));
}

struct inbox {
    gpurdma_client *client;
    gpurdma_endpoint *endpoint;
    struct gpurdma_address address;
};

static struct inbox inbox_open(gpurdma_client *client)
{
    struct inbox inbox = {.client = client};
    must(gpurdma_endpoint_open(client, NULL, &inbox.endpoint));
    must(gpurdma_endpoint_address(inbox.endpoint, &inbox.address));
    return inbox;
}

static gpurdma_peer peer_in(const struct inbox *own, const struct inbox *other)
{
    gpurdma_peer peer;
    must(gpurdma_peer_of(own->endpoint, &other->address, &peer));
    return peer;
}

/* Whatever the message's protocol, all its GPU bytes are the agent's work. A bounce would leave it none. */
static void large_message_buffers_are_not_bounced(void)
{
    enum { LARGE = 320 * 1024, PIECES = 80 };
    static const size_t sizes[] = {8, 100000, LARGE};
    struct daemon *daemon = local_daemon(NULL);
    struct inbox near = inbox_open(client_open(daemon)), far = inbox_open(client_open(daemon));
    struct buffer *gpu = buffer_new(near.client, MEMORY_GPU, LARGE + 8, 0),
                  *host = buffer_new(far.client, MEMORY_SHARED, LARGE, FAR_SEED);
    struct lane *lane = lane_new();
    gpurdma_request request;
    uint64_t moved = daemon_counter(daemon, "gpu_bytes");
    for (size_t i = 0; i < ARRAY_SIZE(sizes); moved += sizes[i++]) {
        lane_fill(lane, gpu->address, gpu->size, NEAR_SEED);
        must(gpurdma_recv(near.endpoint, GPURDMA_ANY_PEER, 0, 0, gpu->address + 4, LARGE, ON(lane), NULL));
        uint8_t *seen = lane_look(lane, gpu->address, gpu->size);
        must(gpurdma_send(far.endpoint, peer_in(&far, &near), 0, host->address, sizes[i], NULL, &request));
        must(result_of(far.client, request));
        lane_finish(lane);
        expect_pattern(seen + 4, sizes[i], FAR_SEED, 0);
        expect_pattern(seen + 4 + sizes[i], LARGE + 4 - sizes[i], NEAR_SEED, 4 + sizes[i]);
    }
    assert_int_equal(daemon_counter(daemon, "gpu_bytes"), moved);

    /* So many pieces are accepted in fragments, and one in a planned copy. */
    for (size_t count = PIECES; count; count /= PIECES, moved += LARGE) {
        struct gpurdma_range pieces[PIECES];
        for (size_t i = 0; i < count; i++)
            pieces[i] = (struct gpurdma_range){host->address + i * (LARGE / count), LARGE / count};
        lane_fill(lane, gpu->address, LARGE, 100 + count);
        must(gpurdma_send(near.endpoint, peer_in(&near, &far), 0, gpu->address, LARGE, ON(lane), NULL));
        must(gpurdma_recvv(far.endpoint, GPURDMA_ANY_PEER, 0, 0, pieces, count, NULL, &request));
        must(result_of(far.client, request));
        lane_finish(lane);
        buffer_expect_all(host, 100 + count);
    }
    assert_int_equal(daemon_counter(daemon, "gpu_bytes"), moved);
    expect_no_failure(near.client);

    must(gpurdma_recv(near.endpoint, GPURDMA_ANY_PEER, 0, 0, gpu->address, LARGE, ON(lane), &request));
    buffer_release(gpu);
    expect_let_go(lane, near.client, request, ECANCELED);
}

#define CASES_OF_EVERY_WAY(function)                                                                         \
    CASE_IN(function, ipc_here), CASE_IN(function, ipc_there), CASE_IN(function, staged_here),               \
        CASE_IN(function, staged_there)

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASES_OF_EVERY_WAY(copies_follow_earlier_work_and_hold_back_later_work),
        CASE_IN(layouts_and_fan_outs_keep_their_place, ipc_there),
        CASE_IN(layouts_and_fan_outs_keep_their_place, staged_here),
        CASE(a_stream_waits_for_a_signal_and_answers_it),
        CASE(large_message_buffers_are_not_bounced),
        CASE(streams_are_independent),
    };
    use_one_hardware_queue();
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}

#endif
