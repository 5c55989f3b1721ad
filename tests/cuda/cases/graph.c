#include <pthread.h>

#include "tests/cuda/cases/rig.h"

static void count_call(void *count)
{
    ++*(int *)count;
}

static void a_graph_replays_captured_values_and_outlives_its_handles(void)
{
    start_cuda();
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    uint32_t *word = pinned(sizeof *word);
    int calls = 0, destroyed = 0;
    CUstreamCaptureStatus status;
    CUgraph graph;
    CUgraphExec instance;
    CUuserObject object;
    *word = 0;
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(cuStreamGetCaptureInfo(stream, &status, NULL, &graph, NULL, NULL));
    assert_int_equal(status, CU_STREAM_CAPTURE_STATUS_ACTIVE);
    OK(cuUserObjectCreate(&object, &destroyed, count_call, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
    OK(cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE));
    OK(cuStreamWriteValue32(stream, (uintptr_t)word, 7, 0));
    OK(cuLaunchHostFunc(stream, count_call, &calls));
    OK(cuStreamEndCapture(stream, &graph));
    OK(cuStreamSynchronize(stream));
    assert_int_equal(*word + calls, 0);

    OK(cuGraphInstantiateWithFlags(&instance, graph, 0));
    OK(cuGraphDestroy(graph));
    volatile uint32_t *open = gate(stream);
    OK(cuGraphLaunch(instance, stream));
    OK(cuGraphLaunch(instance, stream));
    OK(cuGraphExecDestroy(instance));
    assert_int_equal(destroyed, 0);
    *open = 1;
    OK(cuStreamSynchronize(stream));
    assert_true(*word == 7 && calls == 2 && destroyed == 1);
    FAILS(INVALID_VALUE, cuGraphLaunch(instance, stream));
    expect_violation("after it was destroyed");
}

static void expect_ruined(CUstream stream)
{
    CUgraph graph;
    FAILS(STREAM_CAPTURE_INVALIDATED, cuLaunchHostFunc(stream, count_call, NULL));
    FAILS(STREAM_CAPTURE_INVALIDATED, cuStreamEndCapture(stream, &graph));
    assert_null(graph);
}

static void forbidden_calls_ruin_a_capture(void)
{
    start_cuda();
    CUstream stream = new_stream(CU_STREAM_DEFAULT);
    FAILS(STREAM_CAPTURE_UNSUPPORTED, cuStreamBeginCapture(NULL, CU_STREAM_CAPTURE_MODE_RELAXED));
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    FAILS(STREAM_CAPTURE_UNSUPPORTED, cuStreamSynchronize(stream));
    expect_ruined(stream);
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    FAILS(STREAM_CAPTURE_IMPLICIT, cuLaunchHostFunc(NULL, count_call, NULL));
    expect_ruined(stream);
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    FAILS(STREAM_CAPTURE_UNSUPPORTED, cuCtxSynchronize());
    expect_ruined(stream);
}

static void *query_relaxed_and_then_not(void *stream)
{
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    OK(cuThreadExchangeStreamCaptureMode(&mode));
    OK(cuStreamQuery(stream));
    OK(cuThreadExchangeStreamCaptureMode(&mode));
    FAILS(STREAM_CAPTURE_UNSUPPORTED, cuStreamQuery(stream));
    return NULL;
}

static void a_global_capture_restricts_other_threads(void)
{
    start_cuda();
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING), other = new_stream(CU_STREAM_NON_BLOCKING);
    pthread_t thread;
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    assert_int_equal(pthread_create(&thread, NULL, query_relaxed_and_then_not, other), 0);
    pthread_join(thread, NULL);
    expect_ruined(stream);
}

const struct test_case graph_cases[] = {
    CASE(a_graph_replays_captured_values_and_outlives_its_handles),
    CASE(forbidden_calls_ruin_a_capture),
    CASE(a_global_capture_restricts_other_threads),
    {0},
};
