/* Stream work. Gates hold streams up, so that nothing here depends on speed. */
#include "tests/cuda/cases/rig.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static void copies_run_late_and_read_their_source_then(void)
{
    start_cuda();
    CUdeviceptr device = device_filled(1, 0);
    char *host = pinned(1);
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUevent event;
    OK(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    volatile uint32_t *open = gate(stream);
    *host = 1;
    OK(cuMemcpyHtoDAsync(device, host, 1, stream));
    OK(cuEventRecord(event, stream));
    *host = 2;
    FAILS(NOT_READY, cuStreamQuery(stream));
    FAILS(NOT_READY, cuEventQuery(event));
    assert_int_equal(byte_at(device), 0);
    *open = 1;
    OK(cuEventSynchronize(event));
    assert_int_equal(byte_at(device), 2);
}

static void synchronous_work_returns_early_without_sync_memops(void)
{
    start_cuda();
    CUdeviceptr device = device_filled(2, 0);
    volatile uint32_t *open = gate(NULL);
    OK(cuMemsetD8(device, 1, 1));
    OK(cuMemcpyDtoD(device + 1, device, 1));
    *open = 1;
    assert_int_equal(byte_at(device + 1), 1);

    OK(cuPointerSetAttribute(&(unsigned){1}, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, device));
    OK(cuMemsetD8(device, 2, 1));
    OK(cuStreamQuery(NULL));
    OK(cuMemcpyHtoD(device, "\3", 1));
    OK(cuStreamQuery(NULL));
}

static void a_pageable_upload_has_read_its_source_on_return(void)
{
    start_cuda();
    static uint8_t host[MIB + 3];
    CUdeviceptr device = device_filled(sizeof host, 0);
    for (size_t i = 0; i < sizeof host; i++)
        host[i] = (uint8_t)(i % 251);
    OK(cuMemcpyHtoD(device, host, sizeof host));
    memset(host, 0, sizeof host);
    OK(cuMemcpyDtoH(host, device, sizeof host));
    for (size_t i = 0; i < sizeof host; i++)
        assert_int_equal(host[i], i % 251);
}

static void expect_held_up(CUstream gated, CUstream follower)
{
    uint32_t *word = pinned(4);
    volatile uint32_t *open = gate(gated);
    OK(cuStreamWriteValue32(follower, (uintptr_t)word, 1, 0));
    usleep(20000); /* time in which to go wrong */
    assert_int_equal(*word, 0);
    *open = 1;
    OK(cuStreamSynchronize(follower));
    assert_int_equal(*word, 1);
}

static void the_null_stream_orders_blocking_streams(void)
{
    start_cuda();
    expect_held_up(new_stream(0), NULL);
    expect_held_up(NULL, new_stream(0));
}

static void one_queue_orders_all_streams(void)
{
    set_switch("ONE_QUEUE", "1");
    start_cuda();
    expect_held_up(new_stream(CU_STREAM_NON_BLOCKING), new_stream(CU_STREAM_NON_BLOCKING));
}

static void count_call(void *calls)
{
    ++*(int *)calls;
}

static void a_full_queue_blocks_and_free_waits(void)
{
    set_switch("QUEUE_DEPTH", "1");
    set_switch("LATENCY_US", "20000");
    start_cuda();
    CUdeviceptr device = device_filled(1, 0);
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    int calls[2] = {0};
    OK(cuLaunchHostFunc(stream, count_call, &calls[0]));
    OK(cuLaunchHostFunc(stream, count_call, &calls[1]));
    assert_int_equal(calls[0], 1);
    OK(cuMemFree(device));
    assert_int_equal(calls[1], 1);
}

static void events_order_streams_of_their_own_context(void)
{
    start_cuda();
    CUstream first = new_stream(CU_STREAM_NON_BLOCKING);
    CUevent event;
    OK(cuEventCreate(&event, 0));
    volatile uint32_t *open = gate(first);
    OK(cuEventRecord(event, first));

    CUcontext other;
    OK(cuDevicePrimaryCtxRetain(&other, 1));
    OK(cuCtxSetCurrent(other));
    CUstream second = new_stream(CU_STREAM_NON_BLOCKING);
    FAILS(INVALID_HANDLE, cuEventRecord(event, second));
    OK(cuStreamWaitEvent(second, event, 0));
    OK(cuEventDestroy(event));
    usleep(20000);
    FAILS(NOT_READY, cuStreamQuery(second));
    *open = 1;
    OK(cuStreamSynchronize(second));
    FAILS(INVALID_HANDLE, cuEventQuery(event));
    expect_violation("was destroyed");
}

static void word_operations_are_aligned_and_cyclic(void)
{
    start_cuda();
    volatile uint32_t *word = pinned(8);
    CUdeviceptr managed;
    OK(cuMemAllocManaged(&managed, 8, CU_MEM_ATTACH_GLOBAL));
    FAILS(INVALID_VALUE, cuStreamWriteValue32(NULL, managed, 1, 0));
    FAILS(INVALID_VALUE, cuStreamWriteValue32(NULL, (uintptr_t)word + 2, 1, 0));
    FAILS(NOT_SUPPORTED, cuStreamWaitValue32(NULL, (uintptr_t)word, 0, CU_STREAM_WAIT_VALUE_FLUSH));
    *word = UINT32_MAX;
    OK(cuStreamWaitValue32(NULL, (uintptr_t)word, 1, CU_STREAM_WAIT_VALUE_GEQ));
    usleep(20000);
    FAILS(NOT_READY, cuStreamQuery(NULL));
    *word = 2;
    OK(cuStreamSynchronize(NULL));
}

static void call_cuda(void *unused)
{
    (void)unused;
    FAILS(NOT_PERMITTED, cuCtxSynchronize());
}

static void misuse_of_streams_is_a_violation(void)
{
    start_cuda();
    CUdeviceptr device = device_filled(8, 0);
    OK(cuMemcpyDtoHAsync(&(char){0}, device, 1, NULL));
    expect_violation("pageable");
    OK(cuMemcpyDtoD(device, device + 1, 4));
    expect_violation("overlaps");
    OK(cuLaunchHostFunc(NULL, call_cuda, NULL));
    OK(cuCtxSynchronize());
    expect_violation("from a host function");
}

static void unmapping_under_pending_work_faults(void)
{
    start_cuda();
    CUdeviceptr device = vmm_chunks(1, shareable());
    volatile uint32_t *open = gate(NULL);
    OK(cuMemsetD8Async(device, 0, 1, NULL));
    OK(cuMemUnmap(device, CHUNK));
    *open = 1;
    FAILS(ILLEGAL_ADDRESS, cuCtxSynchronize());
    expect_violation("while stream work on it was pending");
}

static void a_stream_ordered_free_waits_its_turn(void)
{
    start_cuda();
    CUdeviceptr device;
    OK(cuMemAllocAsync(&device, 1, NULL));
    volatile uint32_t *open = gate(NULL);
    OK(cuMemFreeAsync(device, NULL));
    OK(cuMemGetAddressRange(NULL, NULL, device));
    *open = 1;
    OK(cuCtxSynchronize());
    FAILS(NOT_FOUND, cuMemGetAddressRange(NULL, NULL, device));
}

static void faults_are_late_and_permanent(void)
{
    set_switch("FAULT_AFTER", "2");
    start_cuda();
    CUdeviceptr device = device_filled(1, 0);
    OK(cuMemsetD8Async(device, 0, 1, NULL));
    FAILS(ILLEGAL_ADDRESS, cuStreamSynchronize(NULL));
    FAILS(ILLEGAL_ADDRESS, cuMemAlloc(&device, 1));
    OK(cuDevicePrimaryCtxRelease(0));
    FAILS(ILLEGAL_ADDRESS, cuDevicePrimaryCtxRetain(&(CUcontext){NULL}, 0));
}

static void a_file_triggers_one_fault(void)
{
    char path[4096];
    snprintf(path, sizeof path, "%s/fault-%d", getenv("TMPDIR") ?: "/tmp", getpid());
    set_switch("FAULT_FILE", path);
    start_cuda();
    CUdeviceptr device = device_filled(1, 0);
    FILE *trigger = fopen(path, "wx");
    assert_non_null(trigger);
    fclose(trigger);
    FAILS(ILLEGAL_ADDRESS, cuMemcpyDtoH(&(char){0}, device, 1));
    assert_int_not_equal(access(path, F_OK), 0);
}

static unsigned long long time_of(const char *trace, const char *entry)
{
    const char *line = strstr(trace, entry);
    assert_non_null(line);
    while (line > trace && line[-1] != '\n')
        line--;
    return strtoull(line, NULL, 10);
}

static void the_trace_shows_delayed_copies(void)
{
    char text[4096] = {0};
    int trace = memfd_create("trace", 0);
    snprintf(text, sizeof text, "/proc/self/fd/%d", trace);
    set_switch("TRACE", text);
    set_switch("COPY_DELAY_US", "10000");
    set_switch("SM_DELAY_US", "20000");
    start_cuda();
    byte_at(device_filled(3, 0));
    assert_true(pread(trace, text, sizeof text - 1, 0) > 0);
    assert_true(time_of(text, " cuMemAlloc\n") > 0);
    assert_true(time_of(text, "end setD 3") >= time_of(text, "begin setD 3") + 30000);
    assert_true(time_of(text, "end DtoH 1") >= time_of(text, "begin DtoH 1") + 10000);
}

static void two_dimensional_copies_follow_their_pitches(void)
{
    start_cuda();
    CUdeviceptr device = device_filled(8, '.');
    CUDA_MEMCPY2D copy = {.srcMemoryType = CU_MEMORYTYPE_HOST,
                          .srcHost = "abcdef",
                          .srcPitch = 2,
                          .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                          .dstDevice = device,
                          .dstPitch = 4,
                          .dstXInBytes = 1,
                          .WidthInBytes = 2,
                          .Height = 2};
    OK(cuMemcpy2D(&copy));
    char bytes[8];
    OK(cuMemcpyDtoH(bytes, device, 8));
    assert_memory_equal(bytes, ".ab..cd.", 8);
    copy.Height = 3;
    FAILS(INVALID_VALUE, cuMemcpy2D(&copy));
    copy.dstPitch = 1;
    FAILS(INVALID_VALUE, cuMemcpy2D(&copy));
}

#if CUDA_VERSION >= 12080
/* Entry i copies byte i to byte i + 1, so the 1 reaches the end only if all 31 run in order. */
static void batches_are_shuffled(void)
{
    start_cuda();
    enum { ENTRIES = 31 };
    CUdeviceptr device = device_filled(ENTRIES + 1, 0);
    fill(device, 1, 1);
    CUdeviceptr dsts[ENTRIES];
    CUdeviceptr srcs[ENTRIES];
    size_t sizes[ENTRIES];
    for (size_t i = 0; i < ENTRIES; i++) {
        srcs[i] = device + i;
        dsts[i] = device + i + 1;
        sizes[i] = 1;
    }
    CUmemcpyAttributes order = {.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
    size_t first = 0;
    size_t failed;
    CUstream stream = new_stream(0);
    FAILS(INVALID_VALUE, cuMemcpyBatchAsync(dsts, srcs, sizes, ENTRIES, &order, &first, 1, &failed, NULL));
    OK(cuMemcpyBatchAsync(dsts, srcs, sizes, ENTRIES, &order, &first, 1, &failed, stream));
    assert_int_equal(byte_at(device + 1), 1);
    assert_int_equal(byte_at(device + ENTRIES), 0);
    sizes[5] = MIB;
    FAILS(INVALID_VALUE, cuMemcpyBatchAsync(dsts, srcs, sizes, ENTRIES, &order, &first, 1, &failed, stream));
    assert_int_equal(failed, 5);
}
#endif

const struct test_case stream_cases[] = {
    CASE(copies_run_late_and_read_their_source_then),
    CASE(synchronous_work_returns_early_without_sync_memops),
    CASE(a_pageable_upload_has_read_its_source_on_return),
    CASE(the_null_stream_orders_blocking_streams),
    CASE(one_queue_orders_all_streams),
    CASE(a_full_queue_blocks_and_free_waits),
    CASE(events_order_streams_of_their_own_context),
    CASE(word_operations_are_aligned_and_cyclic),
    CASE(misuse_of_streams_is_a_violation),
    CASE(unmapping_under_pending_work_faults),
    CASE(a_stream_ordered_free_waits_its_turn),
    CASE(faults_are_late_and_permanent),
    CASE(a_file_triggers_one_fault),
    CASE(the_trace_shows_delayed_copies),
    CASE(two_dimensional_copies_follow_their_pitches),
#if CUDA_VERSION >= 12080
    CASE(batches_are_shuffled),
#endif
    {0},
};
