/* Modules and launches, with the product's kernels. */
#include "tests/cuda/cases/rig.h"

#include "gpu-agent/kernels/image.h"
#include "gpu-agent/kernels/moves.h"

#define BYTES 64U

static CUmodule load_module(void)
{
    CUmodule module;
    OK(cuModuleLoadData(&module, layout_kernels_image));
    return module;
}

static CUfunction load_kernel(const char *name)
{
    CUfunction function;
    OK(cuModuleGetFunction(&function, load_module(), name));
    return function;
}

/* One thread copies BYTES. */
static CUresult launch(CUfunction function, CUdeviceptr dst, CUdeviceptr src, CUstream stream)
{
    struct moves moves = {{{.dst.base = dst,
                            .src.base = src,
                            .size = BYTES,
                            .blocks = 1,
                            .teams = {.segment_shift = 6, .rounds = 1}}}};
    return cuda->cuLaunchKernel(function, 1, 1, 1, BLOCK_THREADS, 1, 1, 0, stream, (void *[]){&moves}, NULL);
}

static void kernels_run_late_with_the_parameters_of_their_launch(void)
{
    start_cuda();
    CUfunction function = load_kernel("copy_pieces");
    CUdeviceptr src = device_filled(BYTES, 1), dst = device_filled(BYTES, 0);
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    volatile uint32_t *open = gate(stream);
    assert_int_equal(launch(function, dst, src, stream), CUDA_SUCCESS);
    fill(src, BYTES, 2);
    assert_int_equal(byte_at(dst), 0);
    *open = 1;
    OK(cuStreamSynchronize(stream));
    assert_int_equal(byte_at(dst + BYTES - 1), 2);
}

static void expect_fault(CUresult error, const char *text)
{
    assert_int_equal(cuda->cuCtxSynchronize(), error);
    assert_int_equal(cuda->cuMemAlloc(&(CUdeviceptr){0}, 1), error);
    expect_violation(text);
}

static void a_store_out_of_bounds_faults_late_and_for_good(void)
{
    start_cuda();
    CUdeviceptr src = device_filled(BYTES, 1), dst = device_filled(BYTES - 1, 0);
    assert_int_equal(launch(load_kernel("copy_pieces"), dst, src, NULL), CUDA_SUCCESS);
    expect_fault(CUDA_ERROR_ILLEGAL_ADDRESS, "out of bounds");
}

static void a_misaligned_load_faults(void)
{
    start_cuda();
    CUdeviceptr memory = device_filled(BYTES, 0);
    struct move move = {.dst.base = memory,
                        .src = {.kind = WALK_LIST, .table = memory + 1, .piece_count = 1},
                        .size = 1,
                        .blocks = 1,
                        .teams.rounds = 1};
    struct moves moves = {{move}};
    OK(cuLaunchKernel(load_kernel("copy_pieces"), 1, 1, 1, 1, 1, 1, 0, NULL, (void *[]){&moves}, NULL));
    expect_fault(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned");
}

static void kernels_reach_registered_memory_only_by_its_alias(void)
{
    static uint8_t host[BYTES];
    start_cuda();
    CUfunction function = load_kernel("copy_pieces");
    CUdeviceptr src = device_filled(BYTES, 1), alias;
    OK(cuMemHostRegister(host, BYTES, CU_MEMHOSTREGISTER_DEVICEMAP));
    OK(cuMemHostGetDevicePointer(&alias, host, 0));
    assert_int_equal(launch(function, alias, src, NULL), CUDA_SUCCESS);
    OK(cuCtxSynchronize());
    assert_int_equal(host[BYTES - 1], 1);
    assert_int_equal(launch(function, (uintptr_t)host, src, NULL), CUDA_SUCCESS);
    expect_fault(CUDA_ERROR_ILLEGAL_ADDRESS, "out of bounds");
}

static void names_limits_and_contexts_are_checked(void)
{
    CUcontext first = start_cuda(), second;
    CUmodule module = load_module();
    CUfunction function;
    void *parameters[] = {&(struct moves){.all[0].blocks = 0}};
    FAILS(NOT_FOUND, cuModuleGetFunction(&function, module, "copy_tiles"));
    OK(cuModuleGetFunction(&function, module, "copy_tiles_1"));
    FAILS(INVALID_VALUE, cuLaunchKernel(function, 0, 1, 1, 1, 1, 1, 0, NULL, parameters, NULL));
    FAILS(INVALID_VALUE, cuLaunchKernel(function, 1, 65536, 1, 1, 1, 1, 0, NULL, parameters, NULL));
    FAILS(INVALID_VALUE,
          cuLaunchKernel(function, 1, 1, 1, BLOCK_THREADS + 1, 1, 1, 0, NULL, parameters, NULL));
    FAILS(INVALID_VALUE, cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL));
    OK(cuDevicePrimaryCtxRetain(&second, 1));
    OK(cuCtxSetCurrent(second));
    FAILS(INVALID_HANDLE, cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, NULL, parameters, NULL));
    OK(cuCtxSetCurrent(first));
    OK(cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, NULL, parameters, NULL));
    OK(cuModuleUnload(module));
    FAILS(INVALID_HANDLE, cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, NULL, parameters, NULL));
}

static void loading_a_kernel_waits_for_the_context(void)
{
    set_switch("COPY_DELAY_US", "100000");
    start_cuda();
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    OK(cuMemsetD8Async(device_filled(1, 0), 1, 1, stream));
    load_kernel("copy_pieces");
    OK(cuStreamQuery(stream));
}

static void a_newer_gpu_takes_the_ptx(void)
{
    set_switch("ATTRIBUTES", "75=12");
    start_cuda();
    load_kernel("copy_tiles_16");
}

static void unsuitable_images_are_refused(void)
{
    CUmodule module;
    set_switch("ATTRIBUTES", "75=6");
    start_cuda();
    FAILS(NO_BINARY_FOR_GPU, cuModuleLoadData(&module, layout_kernels_image));
    FAILS(JIT_COMPILER_NOT_FOUND, cuModuleLoadData(&module, ".version 7.0\n"));
    FAILS(INVALID_IMAGE, cuModuleLoadData(&module, "no image"));
}

const struct test_case kernel_cases[] = {
    CASE(kernels_run_late_with_the_parameters_of_their_launch),
    CASE(a_store_out_of_bounds_faults_late_and_for_good),
    CASE(a_misaligned_load_faults),
    CASE(kernels_reach_registered_memory_only_by_its_alias),
    CASE(names_limits_and_contexts_are_checked),
    CASE(loading_a_kernel_waits_for_the_context),
    CASE(a_newer_gpu_takes_the_ptx),
    CASE(unsuitable_images_are_refused),
    CASE(kernels_walk_layouts_of_more_than_32_bits),
    {0},
};
