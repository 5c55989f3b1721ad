/* All that kernels ask of CUDA beyond its keywords. They reach global memory only through load and store, and
 * threads only through each_thread, so a host compiler with its own three can build them too. */
#pragma once

#include <stdint.h>

#define DEVICE static __device__ __forceinline__

#ifdef __CUDACC__

template <typename T> DEVICE T load(uint64_t address)
{
    return *static_cast<const T *>(__cvta_global_to_generic(address));
}

template <typename T> DEVICE void store(uint64_t address, T value)
{
    *static_cast<T *>(__cvta_global_to_generic(address)) = value;
}

/* Every thread of the block runs the step with its number. Two steps need __syncthreads between them. */
template <typename Step> DEVICE void each_thread(Step step)
{
    step(threadIdx.x);
}

#endif
