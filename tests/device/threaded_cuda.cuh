/* The rest of CUDA, for kernels that are written thread by thread; tests/cuda/host_cuda.cuh includes it. Such
 * a kernel's pointer parameters become pointers that the host can follow. */
#pragma once

extern "C" {
#include "tests/device/threads.h"
}

#define GPURDMA_EMULATED
#define running (thread_self())
#define threadIdx (running->thread)

static inline void *emulated_pointer(uint64_t address, size_t size);

static inline void emulated_pause()
{
    thread_pause();
}

static inline void __syncthreads()
{
    thread_sync_block(false);
}

static inline int __syncthreads_or(int vote)
{
    return thread_sync_block(vote) != 0;
}

static inline void __syncwarp(unsigned lanes = ~0U)
{
    thread_sync_warp(lanes);
}

static inline unsigned __ballot_sync(unsigned lanes, int vote)
{
    return thread_ballot(lanes, vote);
}

static inline unsigned long long __shfl_sync(unsigned lanes, unsigned long long value, int from)
{
    return thread_shuffle(lanes, value, unsigned(from));
}

/* ThreadSanitizer knows no fences, so this orders all threads that pass one. */
static inline void __threadfence()
{
    static unsigned all;
    __atomic_fetch_add(&all, 0, __ATOMIC_ACQ_REL);
}

#define __popc __builtin_popcount
#define __ffs __builtin_ffs

template <typename T> static inline T atomicAdd(T *word, T addend)
{
    block_check_atomic(running, word);
    return __atomic_fetch_add(word, addend, __ATOMIC_RELAXED);
}

template <typename T> static inline T atomicExch(T *word, T value)
{
    block_check_atomic(running, word);
    return __atomic_exchange_n(word, value, __ATOMIC_RELAXED);
}

template <typename T> static inline T atomicMax(T *word, T value)
{
    block_check_atomic(running, word);
    T seen = __atomic_load_n(word, __ATOMIC_RELAXED);
    while (seen < value &&
           !__atomic_compare_exchange_n(word, &seen, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        continue;
    return seen;
}

template <typename T> struct parameter {
    static T read(void *bytes)
    {
        return *static_cast<T *>(bytes);
    }
};

template <typename T> struct parameter<T *> {
    static T *read(void *bytes)
    {
        uint64_t address = *static_cast<uint64_t *>(bytes);
        return address ? static_cast<T *>(emulated_pointer(address, alignof(T))) : nullptr;
    }
};
