/* The kernels that the double can run: the product's own source, compiled for the host. */
#include "tests/cuda/host_cuda.cuh"

#include "gpu-agent/kernels/layout.cu"

#define LAYOUT_KERNEL(name) HOST_KERNEL(name, BLOCK_THREADS),

const host_kernel host_kernels[] = {LAYOUT_KERNELS(LAYOUT_KERNEL){}};
