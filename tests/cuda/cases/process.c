/* Loading, devices, contexts and the switches that make calls fail. */
#include "tests/cuda/cases/rig.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static void the_loader_loads_only_when_asked(void)
{
    assert_false(cuda_driver_in_process());
    assert_false(cuda_driver_in_process());
    start_cuda();
    assert_true(cuda_driver_in_process());
    assert_null(cuda_driver_problem());
    assert_string_equal(cuda_error_name(CUDA_ERROR_NOT_READY), "CUDA_ERROR_NOT_READY");
    assert_string_equal(cuda_error_name((CUresult)12345), "an unknown CUDA error");
}

static void expect_problem(const char *name, const char *value, const char *problem)
{
    set_switch("VISIBLE", "");
    set_switch(name, value);
    assert_null(cuda_driver());
    assert_non_null(strstr(cuda_driver_problem(), problem));
}

static void the_loader_explains_no_gpu(void)
{
    expect_problem("GPUS", "0", "CUDA_ERROR_NO_DEVICE");
}

static void the_loader_explains_an_old_driver(void)
{
    expect_problem("VERSION", "11080", "only CUDA 11.8");
}

static void the_loader_explains_a_missing_symbol(void)
{
    expect_problem("MISSING", "cuMemMap", "lacks cuMemMap");
}

static void the_loader_accepts_cuda_12_0(void)
{
    set_switch("VERSION", "12000");
    start_cuda();
    assert_null(cuda->cuCtxSetFlags);
    assert_null(cuda->cuMemcpyBatchAsync);
    assert_int_equal(byte_at(device_filled(1, 7)), 7);
}

static void lookup_is_versioned_and_calls_need_init(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    assert_non_null(library);
    PFN_cuGetProcAddress_v12000 lookup = dlsym(library, "cuGetProcAddress_v2");
    void *function;
    assert_int_equal(lookup("cuInit", &function, 99000, 0, NULL), CUDA_ERROR_INVALID_VALUE);
    assert_int_equal(lookup("cuMemAlloc", &function, 2000, 0, NULL), CUDA_SUCCESS);
    expect_violation("cuMemAlloc looked up at version 2000");
    assert_int_equal(lookup("cuCtxSynchronize", &function, 13000, 0, NULL), CUDA_SUCCESS);
    assert_null(function);
    expect_violation("cuCtxSynchronize looked up at version 13000");

    int count;
    assert_int_equal(lookup("cuDeviceGetCount", &function, 2000, 0, NULL), CUDA_SUCCESS);
    assert_int_equal(((PFN_cuDeviceGetCount_v2000)function)(&count), CUDA_ERROR_NOT_INITIALIZED);
}

static void *allocate_without_context(void *unused)
{
    CUdeviceptr address;
    FAILS(INVALID_CONTEXT, cuMemAlloc(&address, 1));
    return unused;
}

static void contexts_belong_to_threads_and_do_not_survive_fork(void)
{
    start_cuda();
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, allocate_without_context, NULL), 0);
    pthread_join(thread, NULL);
    pid_t child = fork();
    if (child == 0)
        _exit(cuda->cuCtxSynchronize() != CUDA_ERROR_NOT_INITIALIZED);
    expect_clean_exit(child);
}

static void the_last_release_destroys_the_context(void)
{
    start_cuda();
    CUdeviceptr address = device_filled(1, 0);
    CUstream stream = new_stream(0);
    OK(cuDevicePrimaryCtxRelease(0));
    FAILS(CONTEXT_IS_DESTROYED, cuCtxSynchronize());
    start_cuda();
    FAILS(INVALID_VALUE, cuMemFree(address));
    FAILS(INVALID_HANDLE, cuStreamQuery(stream));
    expect_violation("was destroyed");
}

static void ordinals_rotate_with_the_pid(void)
{
    set_switch("VISIBLE", "");
    set_switch("GPUS", "5");
    start_cuda();
    int count;
    CUuuid uuid;
    OK(cuDeviceGetCount(&count));
    assert_int_equal(count, 5);
    OK(cuDeviceGetUuid(&uuid, 1));
    assert_int_equal(uuid.bytes[15], (getpid() + 1) % 5);
    FAILS(INVALID_DEVICE, cuDeviceGetUuid(&uuid, 5));
}

static void hold_a_context(int link)
{
    start_cuda();
    tell(link, "", 1);
    pause();
}

static void exclusive_mode_admits_one_process(void)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", memfd_create("exclusive", 0));
    set_switch("EXCLUSIVE", path);
    struct peer holder = start_peer(hold_a_context);
    hear(holder.link, &(char){0}, 1);
    cuda = cuda_driver();
    CUcontext context;
    FAILS(DEVICE_UNAVAILABLE, cuDevicePrimaryCtxRetain(&context, 0));
    OK(cuDevicePrimaryCtxRetain(&context, 1));
    kill_peer(holder);
    OK(cuDevicePrimaryCtxRetain(&context, 0));
}

static void any_call_can_fail(void)
{
    set_switch("FAIL", "cuMemAllocManaged=801,cuMemAlloc=2@2,cuCtxSynchronize=999@2+");
    start_cuda();
    CUdeviceptr address;
    FAILS(NOT_SUPPORTED, cuMemAllocManaged(&address, 1, CU_MEM_ATTACH_GLOBAL));
    OK(cuMemAlloc(&address, 1));
    FAILS(OUT_OF_MEMORY, cuMemAlloc(&address, 1));
    OK(cuMemAlloc(&address, 1));
    OK(cuCtxSynchronize());
    FAILS(UNKNOWN, cuCtxSynchronize());
    FAILS(UNKNOWN, cuCtxSynchronize());
}

static void capabilities_can_be_switched_off(void)
{
    set_switch("DMABUF", "0");
    set_switch("VMM", "0");
    set_switch("ATTRIBUTES", "117=0,122=0");
    start_cuda();
    int value;
    OK(cuDeviceGetAttribute(&value, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, 0));
    assert_int_equal(value, 0);
    CUdeviceptr address = device_filled(CHUNK, 0);
    FAILS(NOT_SUPPORTED,
          cuMemGetHandleForAddressRange(&value, address, CHUNK, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0));
    FAILS(NOT_SUPPORTED, cuStreamWriteValue64(NULL, address, 1, 0));
    FAILS(NOT_SUPPORTED, cuFlushGPUDirectRDMAWrites(0, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER));
    CUmemAllocationProp properties = shareable();
    FAILS(NOT_SUPPORTED, cuMemCreate(&(CUmemGenericAllocationHandle){0}, CHUNK, &properties, 0));
}

static void leak(int link)
{
    (void)link;
    start_cuda();
    device_filled(1, 0);
}

static void leaks_are_reported_on_request(void)
{
    set_switch("LEAKS", "1");
    expect_clean_exit(start_peer(leak).pid);
    expect_violation("leaked at exit: 1 ranges");
}

const struct test_case process_cases[] = {
    CASE(the_loader_loads_only_when_asked),
    CASE(the_loader_explains_no_gpu),
    CASE(the_loader_explains_an_old_driver),
    CASE(the_loader_explains_a_missing_symbol),
    CASE(the_loader_accepts_cuda_12_0),
    CASE(lookup_is_versioned_and_calls_need_init),
    CASE(contexts_belong_to_threads_and_do_not_survive_fork),
    CASE(the_last_release_destroys_the_context),
    CASE(ordinals_rotate_with_the_pid),
    CASE(exclusive_mode_admits_one_process),
    CASE(any_call_can_fail),
    CASE(capabilities_can_be_switched_off),
    CASE(leaks_are_reported_on_request),
    {0},
};
