/* Copies, atomics and signal waits in stream order and in graphs. */
#include "tests/system/stream_cases.h"

#ifdef HAVE_CUDA
#include <pthread.h>

#define SIZE (96 * KIB)
#define PAGE (SIZE / 4)
#define LAYOUT(...) (&(struct gpurdma_layout){.size = sizeof(struct gpurdma_layout), __VA_ARGS__})

enum { FIRST_SEED = 10 };

/* Managed memory is staged. */
static const struct setting ipc_here = {.near = MEMORY_GPU, .far = MEMORY_GPU},
                            ipc_there = {.two_daemons = true, .near = MEMORY_GPU_INTERIOR},
                            staged_here = {.near = MEMORY_MANAGED},
                            staged_there = {
                                .two_daemons = true, .near = MEMORY_MANAGED, .far = MEMORY_MALLOC};

static struct scene gpu_scene(const struct setting *setting)
{
    need_gpu();
    return scene_new(setting, SIZE);
}

static gpurdma_request put_on(struct lane *lane, const struct scene *scene)
{
    return scene_put(scene, ON(lane));
}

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

static gpurdma_request wait_for_ever(struct lane *lane, const struct buffer *words, gpurdma_region *sender)
{
    gpurdma_request request;
    must(gpurdma_wait_signal(words->region, 0, 1, sender, ON(lane), &request));
    must_fail(EINPROGRESS, gpurdma_wait(words->client, request, 20));
    require(lane_is_held(lane));
    return request;
}

static void expect_let_go(struct lane *lane, gpurdma_client *client, gpurdma_request request, int error)
{
    lane_finish(lane);
    must_fail(error, gpurdma_wait(client, request, 0));
}

static void every_failure_lets_the_stream_go(const void *setting)
{
    struct scene scene = gpu_scene(setting);
    gpurdma_client *client = scene.client;
    struct buffer *words = buffer_new(client, MEMORY_SHARED, 64, 0),
                  *doomed = buffer_new(client, MEMORY_SHARED, 64, 0);
    struct owner *peer = owner_start(scene.far_daemon, MEMORY_SHARED, SIZE, 1);
    gpurdma_region *peers = attach(client, peer->token);
    struct lane *lane = lane_new();

    gpurdma_request request = wait_for_ever(lane, words, NULL), behind = scene_get(&scene, ON(lane));
    gpurdma_request late = scene_get(&scene, ON(lane, .timeout_ms = 1));
    must(gpurdma_cancel(client, behind));
    must_fail(EINPROGRESS, gpurdma_wait(client, request, 10));
    must(gpurdma_cancel(client, request));
    expect_let_go(lane, client, request, ECANCELED);
    expect_let_go(lane, client, behind, ECANCELED);
    expect_let_go(lane, client, late, ETIMEDOUT);

    must(gpurdma_wait_signal(words->region, 0, 1, NULL, ON(lane, .timeout_ms = 20, .context = lane), NULL));
    lane_finish(lane);
    require(only_failure(client, ETIMEDOUT).context == lane);

    request = wait_for_ever(lane, doomed, NULL);
    behind = copy_start(scene.attached, 0, doomed->region, 0, 64, ON(lane));
    buffer_release(doomed);
    expect_let_go(lane, client, request, ECANCELED);
    expect_let_go(lane, client, behind, ECANCELED);

    request = wait_for_ever(lane, words, peers);
    behind = copy_start(scene.near->region, 0, peers, 0, SIZE, ON(lane));
    owner_kill(peer);
    expect_let_go(lane, client, request, EOWNERDEAD);
    expect_let_go(lane, client, behind, EOWNERDEAD);

    request = wait_for_ever(lane, words, NULL);
    behind = put_on(lane, &scene);
    daemon_kill(scene.near_daemon);
    expect_let_go(lane, client, request, ECONNRESET);
    expect_let_go(lane, client, behind, ECONNRESET);
    must(gpurdma_wait_signal(words->region, 0, 1, NULL, ON(lane), &request));
    expect_let_go(lane, client, request, ECONNRESET);
    scene_expect_untouched(&scene);

    daemon_start_again(scene.near_daemon);
    wait_until(copy_now(client, scene.attached, 0, scene.near->region, 0, 0, NULL) == 0);
    request = wait_for_ever(lane, words, NULL);
    behind = put_on(lane, &scene);
    daemon_restart(scene.near_daemon);
    __atomic_store_n((uint64_t *)words->address, 1, __ATOMIC_RELEASE);
    must(result_of(client, request));
    must(result_of(client, behind));
    buffer_expect_all(scene.far, NEAR_SEED);

    must(gpurdma_wait_signal(words->region, 8, 1, NULL, ON(lane), NULL));
    scene_get(&scene, ON(lane));
    client_close(client);
    lane_finish(lane);
}

static void run_on_a_gpu_that_faults(struct child *parent, const void *socket)
{
    (void)parent;
    gpurdma_client *client = client_open_socket(socket);
    struct buffer *words = buffer_new(client, MEMORY_SHARED, 64, 0);
    struct lane *lane = lane_new();
    gpurdma_request request;
    lane_stall(lane);
    lane_look(lane, lane->pinned + MIB, 8);
    must(gpurdma_wait_signal(words->region, 0, 1, NULL, ON(lane), &request));
    lane_go_on(lane);
    must_fail(EIO, gpurdma_wait(client, request, PATIENCE_MS));
    expect_text(gpurdma_last_error(), "CUDA_ERROR_ILLEGAL_ADDRESS");
    must_fail(EIO, gpurdma_wait_signal(words->region, 0, 1, NULL, ON(lane), &request));
    client_close(client);
}

static void run_on_a_shallow_stream(struct child *parent, const void *socket)
{
    (void)parent;
    gpurdma_client *client = client_open_socket(socket);
    struct buffer *words = buffer_new(client, MEMORY_SHARED, 64, 0),
                  *staged = buffer_new(client, MEMORY_MANAGED, 64, 1);
    struct lane *lane = lane_new();
    must_fail(EIO, gpurdma_copy(staged->region, 0, words->region, 0, 64, ON(lane), NULL));
    expect_text(gpurdma_last_error(), "refuses to put the request on the stream");
    for (int i = 0; i < 10; i++)
        must(gpurdma_copy(words->region, 0, staged->region, 0, 64, ON(lane), NULL));
    lane_finish(lane);
    expect_no_failure(client);
    buffer_expect_all(words, 1);
}

static void run_without_wide_waits(struct child *parent, const void *socket)
{
    (void)parent;
    struct buffer *words = buffer_new(client_open_socket(socket), MEMORY_SHARED, 64, 0);
    must_fail(EINVAL, gpurdma_wait_signal(words->region, 0, 1, NULL, OPTS(.flags = GPURDMA_ON_STREAM), NULL));
    expect_text(gpurdma_last_error(), "has not started CUDA");
    struct lane *lane = lane_new();
    must_fail(EOPNOTSUPP, gpurdma_wait_signal(words->region, 0, 1, NULL, ON(lane), NULL));
}

/* The first VMM region of a context waits for the legacy stream, which waits for the held one. */
static void register_beside_a_held_stream(struct child *parent, const void *socket)
{
    (void)parent;
    gpurdma_client *client = client_open_socket(socket);
    struct buffer *words = buffer_new(client, MEMORY_SHARED, 64, 0);
    uint8_t *address;
    struct gpu_memory *memory = gpu_memory_new(MEMORY_GPU_VMM, SIZE, &address);
    gpurdma_region *region;
    struct lane *lane = lane_new();
    CUDA(cuStreamDestroy(lane->stream));
    CUDA(cuStreamCreate(&lane->stream, CU_STREAM_DEFAULT));
    gpurdma_request request = wait_for_ever(lane, words, NULL);
    must(gpurdma_register(client, address, SIZE, 0, &region));
    require(lane_is_held(lane));
    must(gpurdma_cancel(client, request));
    expect_let_go(lane, client, request, ECANCELED);
    must(gpurdma_release(region));
    gpu_memory_delete(memory);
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

static void faults_refusals_and_full_queues_of_cuda_hang_nothing(void)
{
    need_double();
    const char *socket = local_daemon(NULL)->socket;
    child_finish(child_start(run_on_a_gpu_that_faults, socket, strlen(socket) + 1,
                             WORDS("CUDA_DOUBLE_FAULT_AFTER=1")));
    child_finish(
        child_start(run_on_a_shallow_stream, socket, strlen(socket) + 1,
                    WORDS("CUDA_DOUBLE_QUEUE_DEPTH=1", "CUDA_DOUBLE_FAIL=cuStreamWaitValue64=999@1")));
    child_finish(child_start(run_without_wide_waits, socket, strlen(socket) + 1,
                             WORDS("CUDA_DOUBLE_ATTRIBUTES=122=0")));
    child_finish(child_start(register_beside_a_held_stream, socket, strlen(socket) + 1, NULL));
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

static void replay_on(const struct gpurdma_layout *dst, const struct gpurdma_layout *src,
                      const struct gpurdma_copy_opts *opts)
{
    gpurdma_prepared *prepared;
    gpurdma_request request;
    must(gpurdma_prepare(&dst, 1, src, &prepared));
    must_fail(EINVAL, gpurdma_replay(prepared, &opts, &request));
    must(gpurdma_replay(prepared, &opts, NULL));
    gpurdma_prepared_close(prepared);
}

static CUgraphExec end_capture(const struct lane *lane)
{
    CUgraph graph;
    CUgraphExec instance;
    CUDA(cuStreamEndCapture(lane->stream, &graph));
    CUDA(cuGraphInstantiateWithFlags(&instance, graph, 0));
    CUDA(cuGraphDestroy(graph));
    return instance;
}

static void launch_and_finish(const struct lane *lane, CUgraphExec instance)
{
    CUDA(cuGraphLaunch(instance, lane->stream));
    lane_finish(lane);
}

/* The graph puts the first page, and gets it back in reversed halves as the second. */
static void a_graph_replays_its_copies(const void *setting)
{
    struct scene scene = gpu_scene(setting);
    gpurdma_region *near = scene.near->region;
    struct buffer *count = buffer_new(scene.client, MEMORY_SHARED, 64, 0);
    struct lane *lane = lane_new();
    uint8_t *seen[20];
    CUDA(cuStreamBeginCapture(lane->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    replay_on(LAYOUT(.region = scene.attached, .bytes = PAGE), LAYOUT(.region = near, .bytes = PAGE),
              ON(lane, .signal = GPURDMA_SIGNAL_ADD, .signal_region = count->region, .signal_value = 1,
                 .context = count));
    replay_on(LAYOUT(.kind = GPURDMA_LAYOUT_PAGES, .region = near, .offset = PAGE, .bytes = PAGE / 2,
                     .count = 2, .pages = (uint64_t[]){1, 0}, .page_stride = PAGE / 2),
              LAYOUT(.region = scene.attached, .bytes = PAGE), ON(lane, .timeout_ms = PATIENCE_MS));
    must_fail(EOPNOTSUPP, gpurdma_copy(scene.attached, 0, near, 0, 8, ON(lane), NULL));
    expect_text(gpurdma_last_error(), "gpurdma_prepare");
    must_fail(EOPNOTSUPP, gpurdma_wait_signal(count->region, 0, 1, NULL, ON(lane), NULL));
    must(copy_now(scene.client, scene.attached, 2 * PAGE, near, 0, 8, NULL));
    CUgraphExec instance = end_capture(lane);
    assert_int_equal(buffer_word(count, 0), 0);

    for (size_t round = 0; round < ARRAY_SIZE(seen); round++) {
        lane_fill(lane, scene.near->address, PAGE, 100 + round);
        CUDA(cuGraphLaunch(instance, lane->stream));
        seen[round] = lane_look(lane, scene.near->address + PAGE, PAGE);
    }
    lane_finish(lane);
    expect_no_failure(scene.client);
    assert_int_equal(buffer_word(count, 0), ARRAY_SIZE(seen));
    for (size_t round = 0; round < ARRAY_SIZE(seen); round++) {
        expect_pattern(seen[round], PAGE / 2, 100 + round, PAGE / 2);
        expect_pattern(seen[round] + PAGE / 2, PAGE / 2, 100 + round, 0);
    }

    buffer_release(count);
    for (int round = 0; round < 2; round++) {
        launch_and_finish(lane, instance);
        require(only_failure(scene.client, EINVAL).context == count);
    }
    CUDA(cuGraphExecDestroy(instance));
}

static void a_graph_lives_through_a_crash_and_a_close(void)
{
    struct scene scene = gpu_scene(&staged_there);
    const struct gpurdma_layout *far = LAYOUT(.region = scene.attached, .bytes = SIZE),
                                *near = LAYOUT(.region = scene.near->region, .bytes = SIZE);
    struct lane *lane = lane_new();
    gpurdma_queue *queue;
    must(gpurdma_queue_open(scene.client, &queue));
    CUDA(cuStreamBeginCapture(lane->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    replay_on(far, near, ON(lane, .queue = queue));
    CUgraphExec instance = end_capture(lane);
    must_fail(EBUSY, gpurdma_queue_close(queue));
    CUDA(cuGraphExecDestroy(instance));
    wait_until(gpurdma_queue_close(queue) == 0);

    CUDA(cuStreamBeginCapture(lane->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    replay_on(near, far, ON(lane));
    instance = end_capture(lane);
    daemon_kill(scene.near_daemon);
    launch_and_finish(lane, instance);
    only_failure(scene.client, ECONNRESET);
    scene_expect_untouched(&scene);
    daemon_start_again(scene.near_daemon);
    wait_until(copy_now(scene.client, scene.attached, 0, scene.near->region, 0, 0, NULL) == 0);
    launch_and_finish(lane, instance);
    expect_no_failure(scene.client);
    buffer_expect_all(scene.near, FAR_SEED);

    client_close(scene.client);
    buffer_fill(scene.near, FIRST_SEED);
    launch_and_finish(lane, instance);
    launch_and_finish(lane, instance);
    buffer_expect_all(scene.near, FIRST_SEED);
    CUDA(cuGraphExecDestroy(instance));
}

static void bad_calls_say_why_and_leave_the_stream_free(void)
{
    struct scene scene = gpu_scene(&staged_here);
    struct buffer *words = buffer_new(scene.client, MEMORY_SHARED, 64, 0);
    gpurdma_region *near = scene.near->region, *far = scene.attached;
    const struct gpurdma_copy_opts *on_default = OPTS(.flags = GPURDMA_ON_STREAM);
    must_fail(EINVAL, gpurdma_copy(far, 0, near, 0, 8, on_default, NULL));
    expect_text(gpurdma_last_error(), "cudaSetDevice");
    struct lane *lane = lane_new();
    must(copy_now(scene.client, far, 0, near, 0, SIZE, on_default));
    buffer_expect_all(scene.far, NEAR_SEED);

    must_fail(EINVAL, gpurdma_copy(far, 0, near, 0, 8, OPTS(.stream = lane->stream), NULL));
    expect_text(gpurdma_last_error(), "add GPURDMA_ON_STREAM");
    must_fail(EINVAL, gpurdma_watch(far, ON(lane), NULL));
    must_fail(ERANGE, gpurdma_copy(far, 0, near, 1, SIZE, ON(lane), NULL));
    must_fail(EINVAL, gpurdma_copy(far, 0, near, 0, 8, ON(lane, .priority = 7), NULL));
    must_fail(EOPNOTSUPP,
              gpurdma_copy(near, 0, far, 0, 8,
                           ON(lane, .signal = GPURDMA_SIGNAL_SET, .signal_region = words->region), NULL));
    const struct gpurdma_layout *dsts[] = {LAYOUT(.region = far, .bytes = 8),
                                           LAYOUT(.region = words->region, .bytes = 8)};
    must_fail(EINVAL, gpurdma_fan_out(dsts, 2, LAYOUT(.region = near, .bytes = 8),
                                      (const struct gpurdma_copy_opts *[]){NULL, ON(lane)}, NULL));
    struct gpurdma_piece mixed[] = {{near, 0, 4}, {words->region, 0, 4}};
    must_fail(EOPNOTSUPP,
              gpurdma_copy_layout(dsts[0], LAYOUT(.kind = GPURDMA_LAYOUT_PIECES, .pieces = mixed, .count = 2),
                                  ON(lane), NULL));
    must_fail(EINVAL, gpurdma_wait_signal(near, 0, 1, NULL, ON(lane), NULL));
    must_fail(EINVAL, gpurdma_wait_signal(far, 0, 1, NULL, ON(lane), NULL));
    must_fail(EINVAL, gpurdma_wait_signal(words->region, 4, 1, NULL, ON(lane), NULL));
    must_fail(ERANGE, gpurdma_wait_signal(words->region, 64, 1, NULL, NULL, NULL));
    must_fail(EINVAL, gpurdma_wait_signal(words->region, 0, 1, near, NULL, NULL));
    require(!lane_is_held(lane));
    expect_no_failure(scene.client);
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
        CASE_IN(every_failure_lets_the_stream_go, ipc_there),
        CASE_IN(every_failure_lets_the_stream_go, staged_here),
        CASE(large_message_buffers_are_not_bounced),
        CASE(streams_are_independent),
        CASE(faults_refusals_and_full_queues_of_cuda_hang_nothing),
        CASE_IN(a_graph_replays_its_copies, ipc_there),
        CASE_IN(a_graph_replays_its_copies, staged_here),
        CASE(a_graph_lives_through_a_crash_and_a_close),
        CASE(bad_calls_say_why_and_leave_the_stream_free),
    };
    use_one_hardware_queue();
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}

#endif
