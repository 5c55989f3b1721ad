/* What memory a pointer names, asked for each message. Nothing here loads or initialises CUDA. */
#pragma once

#include "proto/basics.h"

/* The end of the heap, which the C library keeps; sbrk(0) would be a call. */
extern void *__curbrk; // NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

/* Set once each, so threads may race to do it. */
extern struct host_memory {
    uintptr_t heap_start;
    uintptr_t stack_low, stack_high; /* the first thread's, once it has asked */
} host_memory __attribute__((visibility("hidden")));

/* Whether it is in the heap, or in the part of the first thread's stack that this thread is using. */
static inline bool is_plainly_host_memory(const void *address)
{
    uintptr_t at = (uintptr_t)address, frame = (uintptr_t)__builtin_frame_address(0);
    return (at < (uintptr_t)__atomic_load_n(&__curbrk, __ATOMIC_RELAXED) && at >= host_memory.heap_start) ||
           (at >= frame && at < __atomic_load_n(&host_memory.stack_high, __ATOMIC_ACQUIRE) &&
            frame >= host_memory.stack_low);
}

/* Sets *device to an ordinal, or to -1 for host memory, pinned or not. False if CUDA has failed. */
bool gpu_locate(const void *address, int *device);

/* The allocation that holds a range of GPU memory, or the run of chunks that does. */
struct gpu_allocation {
    void *address;
    size_t size;
    uint64_t id; /* another, once any of it has been freed or mapped anew */
};

/* False unless the whole range is GPU memory. */
bool gpu_find_allocation(void *address, size_t size, struct gpu_allocation *allocation);
