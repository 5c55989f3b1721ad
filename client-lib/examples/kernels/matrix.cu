/* A fixed matrix times a stream of vectors, which come in batches. The data is the slots for batches, then as
 * many for results, then the matrix by columns. */
#include <gpurdma_device.cuh>

#include "shapes.h"

/* Each thread keeps one row of the matrix in its registers. */
struct matrix_row {
    float factors[MATRIX_SIZE];

    __device__ __forceinline__ void read(const float *data, unsigned batch)
    {
        const float *matrix = data + 2 * MATRIX_SLOTS * batch * MATRIX_SIZE;
#pragma unroll
        for (unsigned column = 0; column < MATRIX_SIZE; column++)
            factors[column] = matrix[column * MATRIX_SIZE + threadIdx.x];
    }

    __device__ __forceinline__ void multiply(float *data, unsigned batch, unsigned slot) const
    {
        __shared__ float vector[MATRIX_SIZE];
        for (unsigned i = slot * batch + blockIdx.x; i < (slot + 1) * batch; i += gridDim.x) {
            vector[threadIdx.x] = data[i * MATRIX_SIZE + threadIdx.x];
            __syncthreads();
            float sum = 0;
#pragma unroll
            for (unsigned column = 0; column < MATRIX_SIZE; column++)
                sum += factors[column] * vector[column];
            data[(MATRIX_SLOTS * batch + i) * MATRIX_SIZE + threadIdx.x] = sum;
            __syncthreads();
        }
    }
};

/* The last block to finish a batch sends the results. It may reset the notification that all have waited for,
 * since the sender keeps a slot free: no block comes round to this one before the results have arrived. */
static __device__ int finish_batch(const gpurdma::queue &queue, unsigned *finished, unsigned batch,
                                   unsigned slot)
{
    __threadfence();
    if (atomicAdd(&finished[slot], 1U) % gridDim.x != gridDim.x - 1)
        return 0;
    __threadfence();
    uint64_t bytes = uint64_t(batch) * MATRIX_SIZE * sizeof(float);
    int status = queue.reset(slot);
    return status ? status
                  : queue.put_notify({PEER_DATA, slot * bytes}, {OWN_DATA, (MATRIX_SLOTS + slot) * bytes},
                                     bytes, {PEER_WORDS, slot});
}

/* All blocks must fit on the GPU at once. */
extern "C" __global__ void __launch_bounds__(MATRIX_SIZE)
    matrix_serve(gpurdma_device_view view, float *data, unsigned batch, unsigned rounds, unsigned *finished,
                 outcome *result)
{
    gpurdma::queue queue(view, 0, PATIENCE_NS);
    matrix_row row;
    row.read(data, batch);
    int status = 0;
    for (unsigned round = 0; round < rounds && !__syncthreads_or(status); round++) {
        if ((status = queue.wait_some<gpurdma::block>(round % MATRIX_SLOTS, 1)))
            break;
        row.multiply(data, batch, round % MATRIX_SLOTS);
        if (threadIdx.x == 0)
            status = finish_batch(queue, finished, batch, round % MATRIX_SLOTS);
    }
    if (threadIdx.x == 0 && (status || (status = queue.wait())))
        atomicExch(&result->status, status);
}

/* One batch of the host-driven form. */
extern "C" __global__ void __launch_bounds__(MATRIX_SIZE)
    matrix_multiply(float *data, unsigned batch, unsigned slot)
{
    matrix_row row;
    row.read(data, batch);
    row.multiply(data, batch, slot);
}
