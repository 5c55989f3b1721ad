/* Prepared copies in CUDA graphs. */
#include "tests/system/stream_scene.h"

#ifdef HAVE_CUDA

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
    CUgraphExec instance = lane_end_capture(lane);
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
    CUgraphExec instance = lane_end_capture(lane);
    must_fail(EBUSY, gpurdma_queue_close(queue));
    CUDA(cuGraphExecDestroy(instance));
    wait_until(gpurdma_queue_close(queue) == 0);

    CUDA(cuStreamBeginCapture(lane->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    replay_on(near, far, ON(lane));
    instance = lane_end_capture(lane);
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

static void graphs_hold_a_limited_number_of_requests(void)
{
    enum { REQUESTS = 16384 };
    struct scene scene = gpu_scene(&ipc_here);
    struct lane *lane = lane_new();
    gpurdma_prepared *prepared;
    must(gpurdma_prepare((const struct gpurdma_layout *[]){LAYOUT(.region = scene.attached, .bytes = 8)}, 1,
                         LAYOUT(.region = scene.near->region, .bytes = 8), &prepared));
    const struct gpurdma_copy_opts *opts[] = {ON(lane)};
    CUDA(cuStreamBeginCapture(lane->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    for (int i = 0; i < REQUESTS; i++)
        must(gpurdma_replay(prepared, opts, NULL));
    must_fail(EAGAIN, gpurdma_replay(prepared, opts, NULL));
    expect_text(gpurdma_last_error(), "16384");
    CUDA(cuGraphExecDestroy(lane_end_capture(lane)));
    wait_until(gpurdma_replay(prepared, opts, NULL) == 0);
    lane_finish(lane);
    expect_no_failure(scene.client);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE_IN(a_graph_replays_its_copies, ipc_there),
        CASE_IN(a_graph_replays_its_copies, staged_here),
        CASE(a_graph_lives_through_a_crash_and_a_close),
        CASE(graphs_hold_a_limited_number_of_requests),
    };
    use_one_hardware_queue();
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}

#endif
