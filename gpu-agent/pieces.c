#include "gpu-agent/pieces.h"

void pieces_take(struct pieces *pieces, struct copy_side *dst, struct copy_side *src)
{
    uint64_t taken = 0, from = 0, to = 0, src_run = 0;
    struct cursor ahead = src->cursor;
    for (pieces->count = 0; pieces->count < PIECES_MAX && dst->cursor.left; pieces->count++) {
        if (!src_run)
            src_run = cursor_next(&ahead, UINT64_MAX, &from);
        uint64_t length = cursor_next(&dst->cursor, src_run, &to);
        pieces->dsts[pieces->count] = dst->base + to;
        pieces->srcs[pieces->count] = src->base + from;
        pieces->sizes[pieces->count] = length;
        from += length;
        src_run -= length;
        taken += length;
    }
    cursor_skip(&src->cursor, taken);
}

static CUresult queue_as_batch(const struct cuda_driver *cuda, struct pieces *pieces, CUstream stream)
{
#if CUDA_VERSION >= 12080
    CUmemcpyAttributes attributes = {.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
    size_t first = 0, failed;
    if (cuda->cuMemcpyBatchAsync)
        return cuda->cuMemcpyBatchAsync(pieces->dsts, pieces->srcs, pieces->sizes, pieces->count, &attributes,
                                        &first, 1, &failed, stream);
#else
    (void)cuda, (void)pieces, (void)stream;
#endif
    return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult pieces_queue(const struct cuda_driver *cuda, struct pieces *pieces, CUstream stream)
{
    CUresult result = CUDA_SUCCESS;
    if (pieces->count > 1 && !queue_as_batch(cuda, pieces, stream))
        return result;
    /* Whatever a refused batch has queued does no harm when it is copied again. */
    for (size_t i = 0; i < pieces->count && !result; i++)
        result = cuda->cuMemcpyAsync(pieces->dsts[i], pieces->srcs[i], pieces->sizes[i], stream);
    return result;
}

/* Only this call is sure to copy VMM memory between GPUs that cannot reach each other. */
CUresult pieces_queue_between_gpus(const struct cuda_driver *cuda, const struct pieces *pieces, CUcontext dst,
                                   CUcontext src, CUstream stream)
{
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; i < pieces->count && !result; i++)
        result =
            cuda->cuMemcpyPeerAsync(pieces->dsts[i], dst, pieces->srcs[i], src, pieces->sizes[i], stream);
    return result;
}

CUresult pieces_copy_unpinned(const struct cuda_driver *cuda, const struct pieces *pieces)
{
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; i < pieces->count && !result; i++)
        result = cuda->cuMemcpy(pieces->dsts[i], pieces->srcs[i], pieces->sizes[i]);
    return result;
}
