/* The kernels that use gpurdma_device.cuh, compiled for the double from their own source. */
#define THREADED_KERNELS
#include "tests/cuda/host_cuda.cuh"

#include "client-lib/examples/kernels/halo.cu"
#include "client-lib/examples/kernels/matrix.cu"
#include "client-lib/examples/kernels/ping_pong.cu"
#include "tests/device/kernels.cu"

const host_kernel threaded_kernels[] = {
    HOST_KERNEL(halo_relax, HALO_THREADS),
    HOST_KERNEL(matrix_serve, MATRIX_SIZE),
    HOST_KERNEL(matrix_multiply, MATRIX_SIZE),
    HOST_KERNEL(ping_pong_play, PING_PONG_THREADS),
    HOST_KERNEL(ping_pong_answer, PING_PONG_THREADS),
    HOST_KERNEL(perform_script, 1024),
    HOST_KERNEL(post_values, 1024),
    HOST_KERNEL(make_round_trips, 1),
    HOST_KERNEL(write_value, 1),
    HOST_KERNEL(add_atomically, 1024),
    {},
};
