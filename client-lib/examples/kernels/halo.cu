/* Relaxes planes that wrap around, whose rows two GPUs share. Each block has a plane and a queue of its own.
 * A plane is kept twice, for even and for odd steps, and so are its notifications. */
#include <gpurdma_device.cuh>

#include "shapes.h"

static __device__ void relax_rows(float *next, const float *now, unsigned first, unsigned count)
{
    for (unsigned i = first * HALO_WIDTH + threadIdx.x; i < (first + count) * HALO_WIDTH; i += blockDim.x) {
        unsigned column = i % HALO_WIDTH, row = i - column;
        float beside =
            now[row + (column + 1) % HALO_WIDTH] + now[row + (column + HALO_WIDTH - 1) % HALO_WIDTH];
        next[i] = (beside + (now[i - HALO_WIDTH] + now[i + HALO_WIDTH])) * 0.25F;
    }
}

/* Thread 0 brings the first row, which is the peer's lower ghost, and thread 1 the last. */
static __device__ int send_edges(const gpurdma::queue &queue, unsigned copy)
{
    const uint64_t row_bytes = HALO_WIDTH * sizeof(float), plane = copy * (HALO_CELLS * sizeof(float));
    uint64_t from = threadIdx.x ? HALO_ROWS : 1, to = threadIdx.x ? 0 : HALO_ROWS + 1;
    return queue.put_notify<gpurdma::block>({PEER_DATA, plane + to * row_bytes},
                                            {OWN_DATA, plane + from * row_bytes},
                                            threadIdx.x < 2 ? row_bytes : 0, {PEER_WORDS, copy});
}

static __device__ int await_edges(const gpurdma::queue &queue, unsigned copy)
{
    int status = queue.wait_some<gpurdma::block>(copy, 1, nullptr, PEER_DATA);
    return status ? status : queue.reset<gpurdma::block>(copy);
}

extern "C" __global__ void halo_relax(gpurdma_device_view view, float *planes, unsigned steps,
                                      outcome *result)
{
    gpurdma::queue queue(view, blockIdx.x, PATIENCE_NS);
    int status = 0;
    for (unsigned step = 0; step < steps && !status; step++) {
        unsigned copy = 2 * blockIdx.x + (step + 1) % 2;
        float *next = planes + copy * HALO_CELLS, *now = planes + (copy ^ 1) * HALO_CELLS;
        relax_rows(next, now, 1, 1);
        relax_rows(next, now, HALO_ROWS, 1);
        status = send_edges(queue, copy);
        relax_rows(next, now, 2, HALO_ROWS - 2); /* while the edges travel */
        if (!status)
            status = await_edges(queue, copy);
    }
    if (!status)
        status = queue.wait<gpurdma::block>();
    if (status && threadIdx.x == 0)
        atomicExch(&result->status, status);
}
