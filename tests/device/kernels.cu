/* The kernels of the tests and the benchmark. */
#include "tests/device/performer.cuh"

#define BENCH_PATIENCE_NS 20000000000ULL

extern "C" __global__ void __launch_bounds__(256)
    perform_script(const __grid_constant__ gpurdma_device_view view, const __grid_constant__ script work,
                   uint64_t *memory, step_result *results)
{
    performer{view, work, memory, blockIdx.x, threadIdx.x, blockDim.x, 0, 0}
        .perform<gpurdma::warp, gpurdma::block>(results);
}

/* Round r puts r + 1 into the thread's own word of region 0. */
extern "C" __global__ void post_values(gpurdma_device_view view, unsigned rounds)
{
    gpurdma::queue queue(view, blockIdx.x, BENCH_PATIENCE_NS);
    gpurdma::place word = {0, 8 * (uint64_t(blockIdx.x) * blockDim.x + threadIdx.x)};
    for (unsigned round = 0; round < rounds; round++)
        if (queue.put_value<gpurdma::block>(word, round + 1))
            return;
    queue.wait<gpurdma::block>();
}

/* Puts to region 0 and waits, again and again: the round's number, or with more than 8 bytes, region 1. */
extern "C" __global__ void make_round_trips(gpurdma_device_view view, unsigned rounds, uint64_t bytes)
{
    gpurdma::queue queue(view, 0, BENCH_PATIENCE_NS);
    gpurdma::ticket done = 0;
    for (unsigned round = 0; round < rounds; round++)
        if ((bytes > 8 ? queue.put({0, 0}, {1, 0}, bytes, &done)
                       : queue.put_value({0, 0}, round + 1, 8, &done)) ||
            queue.wait(done))
            return;
}

extern "C" __global__ void write_value(uint64_t *word, uint64_t value)
{
    *word = value;
}

extern "C" __global__ void add_atomically(unsigned *word)
{
    atomicAdd(word, 1U);
}
