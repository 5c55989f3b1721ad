#include "gpu-agent/pieces.h"

#define BATCH_PIECES 256

struct batch {
    CUdeviceptr dsts[BATCH_PIECES], srcs[BATCH_PIECES];
    size_t sizes[BATCH_PIECES];
    size_t count;
};

/* Returns the bytes taken. Each piece is as long as both sides are contiguous. */
static uint64_t batch_fill(struct batch *batch, struct copy_side *dst, struct copy_side *src, uint64_t size)
{
    uint64_t taken = 0, from = 0, to = 0, src_run = 0;
    struct cursor ahead = src->cursor;
    for (batch->count = 0; batch->count < BATCH_PIECES && taken < size; batch->count++) {
        if (!src_run)
            src_run = cursor_next(&ahead, size - taken, &from);
        uint64_t length = cursor_next(&dst->cursor, src_run, &to);
        batch->dsts[batch->count] = dst->base + to;
        batch->srcs[batch->count] = src->base + from;
        batch->sizes[batch->count] = length;
        from += length;
        src_run -= length;
        taken += length;
    }
    cursor_skip(&src->cursor, taken);
    return taken;
}

static CUresult copy_at_once(const struct cuda_driver *cuda, struct batch *batch, CUstream stream)
{
#if CUDA_VERSION >= 12080
    CUmemcpyAttributes attributes = {.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
    size_t first = 0, failed;
    if (cuda->cuMemcpyBatchAsync)
        return cuda->cuMemcpyBatchAsync(batch->dsts, batch->srcs, batch->sizes, batch->count, &attributes,
                                        &first, 1, &failed, stream);
#else
    (void)cuda, (void)batch, (void)stream;
#endif
    return CUDA_ERROR_NOT_SUPPORTED;
}

/* Only the peer call is sure to copy VMM memory between GPUs that cannot reach each other. */
static CUresult copy_one_by_one(const struct cuda_driver *cuda, const struct batch *batch, CUcontext dst,
                                CUcontext src, CUstream stream)
{
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; i < batch->count && !result; i++)
        result =
            dst ? cuda->cuMemcpyPeerAsync(batch->dsts[i], dst, batch->srcs[i], src, batch->sizes[i], stream)
                : cuda->cuMemcpyAsync(batch->dsts[i], batch->srcs[i], batch->sizes[i], stream);
    return result;
}

CUresult pieces_copy(const struct cuda_driver *cuda, struct copy_side *dst, struct copy_side *src,
                     uint64_t size, CUstream stream)
{
    struct batch batch;
    CUresult result = CUDA_SUCCESS;
    while (size && !result) {
        size -= batch_fill(&batch, dst, src, size);
        /* Whatever a refused batch has queued does no harm when it is copied again. */
        if (batch.count == 1 || dst->context || copy_at_once(cuda, &batch, stream))
            result = copy_one_by_one(cuda, &batch, dst->context, src->context, stream);
    }
    return result;
}
