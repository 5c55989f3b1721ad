/* However a request on a stream fails or is refused, it says why, and the stream goes on. */
#include <fcntl.h>

#include "tests/system/stream_scene.h"

#ifdef HAVE_CUDA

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

static void pieces_and_bytes_that_are_bounced_have_limits(void)
{
    enum { PIECES = 65536 };
    need_gpu();
    struct scene scene = scene_new(&staged_here, 2 * (PIECES + 1));
    struct lane *lane = lane_new();
    for (uint64_t count = PIECES + 1; count >= PIECES; count--) {
        int status = gpurdma_copy_layout(LAYOUT(.region = scene.attached, .bytes = count),
                                         LAYOUT(.kind = GPURDMA_LAYOUT_STRIDED, .region = scene.near->region,
                                                .bytes = 1, .dim_count = 1, .dims = {{count, 2}}),
                                         ON(lane), NULL);
        assert_int_equal(status, count > PIECES ? -E2BIG : 0);
    }
    expect_text(gpurdma_last_error(), "65536");
    lane_finish(lane);
    expect_no_failure(scene.client);
    buffer_expect(scene.far, PIECES - 1, 1, NEAR_SEED, 2 * (PIECES - 1));

    const uint64_t row = 2 * PIECES, rows = 4096 * MIB / row + 1;
    int file = must_sys(open(scratch_file("sparse", ""), O_RDWR | O_CLOEXEC));
    gpurdma_region *large;
    must(gpurdma_register_file(scene.client, file, 0, rows * row, &large));
    close(file);
    must_fail(EDQUOT, gpurdma_copy_layout(LAYOUT(.region = large, .bytes = rows * row),
                                          LAYOUT(.kind = GPURDMA_LAYOUT_STRIDED, .region = scene.near->region,
                                                 .bytes = row, .dim_count = 1, .dims = {{rows, 0}}),
                                          ON(lane), NULL));
    expect_text(gpurdma_last_error(), "4096 MiB");
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE_IN(every_failure_lets_the_stream_go, ipc_there),
        CASE_IN(every_failure_lets_the_stream_go, staged_here),
        CASE(faults_refusals_and_full_queues_of_cuda_hang_nothing),
        CASE(bad_calls_say_why_and_leave_the_stream_free),
        CASE(pieces_and_bytes_that_are_bounced_have_limits),
    };
    use_one_hardware_queue();
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}

#endif
