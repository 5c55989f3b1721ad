/* The kernels that the double can run: the product's own source, compiled for the host. */
#include "tests/cuda/host_cuda.cuh"

#include "gpu-agent/kernels/layout.cu"
#include "gpu-agent/kernels/reduce.cu"

#define LAYOUT_KERNEL(name) HOST_KERNEL(name, BLOCK_THREADS),
#define HOST_REDUCE_KERNEL(name, data, sum) HOST_KERNEL(name, REDUCE_THREADS),

const host_kernel host_kernels[] = {LAYOUT_KERNELS(LAYOUT_KERNEL) REDUCE_KERNELS(HOST_REDUCE_KERNEL){}};
