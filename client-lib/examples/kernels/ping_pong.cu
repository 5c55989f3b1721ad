/* Two GPUs send a ball of words to and fro. The data is an inbox and then an outbox. */
#include <gpurdma_device.cuh>

#include "shapes.h"

/* Checks the ball that has come, and makes the next. */
static __device__ void hit(unsigned *inbox, unsigned words, unsigned stroke, outcome *result)
{
    for (unsigned i = threadIdx.x; i < words; i += blockDim.x) {
        if (stroke && inbox[i] != stroke + i)
            atomicAdd(&result->wrong, 1U);
        inbox[words + i] = stroke + 1 + i;
    }
}

/* Rank 0 has the even strokes, and at the end only checks. */
extern "C" __global__ void ping_pong_play(gpurdma_device_view view, unsigned *inbox, unsigned words,
                                          unsigned rank, unsigned strokes, outcome *result)
{
    using gpurdma::block;
    gpurdma::queue queue(view, 0, PATIENCE_NS);
    uint64_t bytes = words * sizeof(unsigned);
    int status = 0;
    for (unsigned stroke = rank; stroke <= strokes && !status; stroke += 2) {
        if (stroke && ((status = queue.wait_some<block>(0, 1)) || (status = queue.reset<block>(0))))
            break;
        hit(inbox, words, stroke, result); /* the answer has proved that the outbox is free */
        if (stroke < strokes)
            status = queue.put_notify<block>({PEER_DATA, 0}, {OWN_DATA, bytes}, threadIdx.x ? 0 : bytes,
                                             {PEER_WORDS, 0});
    }
    if (!status)
        status = queue.wait<block>();
    if (threadIdx.x == 0)
        result->status = status;
}

/* One stroke of the host-driven form. */
extern "C" __global__ void ping_pong_answer(unsigned *inbox, unsigned words, unsigned stroke, outcome *result)
{
    hit(inbox, words, stroke, result);
}
