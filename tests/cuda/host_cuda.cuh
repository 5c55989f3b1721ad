/* CUDA's keywords and gpu-agent/kernels/device.cuh, for a host compiler. One host thread runs a block, step
 * by step: each_thread runs all threads of the block in a shuffled order before it returns. With
 * THREADED_KERNELS, each thread runs by itself instead. */
#pragma once

#include <string.h>
#include <utility>

extern "C" {
#include "tests/cuda/kernel.h"
}

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static thread_local
#define blockIdx (running->index)
#define blockDim (running->size)
#define gridDim (running->grid)

struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};

#ifdef THREADED_KERNELS
#include "tests/device/threaded_cuda.cuh"
#else
static thread_local block *running;
static thread_local bool barrier_is_due;
#endif

static inline char *reach(uint64_t address, size_t size, bool write)
{
    const window &recent = running->recent[write];
    uint64_t offset = address - recent.start;
    if (address % size || offset >= recent.size || recent.size - offset < size)
        block_find_window(running, address, size, write);
    return recent.view + (address - recent.start);
}

template <typename T> static inline T load(uint64_t address)
{
    T value;
    memcpy(&value, reach(address, sizeof(T), false), sizeof(T));
    return value;
}

template <typename T> static inline void store(uint64_t address, T value)
{
    memcpy(reach(address, sizeof(T), true), &value, sizeof(T));
}

#ifdef THREADED_KERNELS

static inline void *emulated_pointer(uint64_t address, size_t size)
{
    return reach(address, size, true);
}

template <auto kernel, typename = decltype(kernel)> struct entry;
template <auto kernel, typename... Parameters> struct entry<kernel, void (*)(Parameters...)> {
    template <size_t... I> static void call(void *const *parameters, std::index_sequence<I...>)
    {
        kernel(parameter<Parameters>::read(parameters[I])...);
    }

    static void run_block(block *block, void *const *parameters)
    {
        threads_run(
            block, [](void *const *given) { call(given, std::index_sequence_for<Parameters...>()); },
            parameters);
    }

    static constexpr host_kernel describe(const char *name, uint32_t threads_max)
    {
        return {name, run_block, threads_max, {sizeof(Parameters)...}, true};
    }
};

#else

static inline void __syncthreads()
{
    barrier_is_due = false;
}

template <typename Step> static inline void each_thread(Step step)
{
    if (barrier_is_due)
        block_fault(running, "a step follows another without __syncthreads");
    uint32_t count = blockDim.x, shuffle = running->shuffle;
    for (uint32_t i = 0, thread = shuffle / 2 % count; i < count; i++) {
        step(shuffle % 2 ? thread : count - 1 - thread);
        thread = thread + 1 < count ? thread + 1 : 0;
    }
    barrier_is_due = true;
}

template <auto kernel, typename = decltype(kernel)> struct entry;
template <auto kernel, typename... Parameters> struct entry<kernel, void (*)(Parameters...)> {
    template <size_t... I> static void call(void *const *parameters, std::index_sequence<I...>)
    {
        kernel(*static_cast<Parameters *>(parameters[I])...);
    }

    static void run_block(block *block, void *const *parameters)
    {
        running = block;
        barrier_is_due = false;
        call(parameters, std::index_sequence_for<Parameters...>());
    }

    static constexpr host_kernel describe(const char *name, uint32_t threads_max)
    {
        return {name, run_block, threads_max, {sizeof(Parameters)...}, false};
    }
};

#endif

#define HOST_KERNEL(name, threads_max) entry<name>::describe(#name, threads_max)
