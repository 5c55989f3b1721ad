/* Turning a copy between two extents into CUDA copies. */
#pragma once

#include "gpu-agent/driver.h"
#include "proto/layout/layout.h"

#define PIECES_MAX 256U

struct copy_side {
    CUdeviceptr base; /* of the region; a host address serves too */
    struct cursor cursor;
};

/* Each piece is as long as both sides are contiguous. */
struct pieces {
    CUdeviceptr dsts[PIECES_MAX], srcs[PIECES_MAX];
    size_t sizes[PIECES_MAX];
    size_t count;
};

/* Takes the next pieces of a copy that has bytes left, and advances the cursors. */
void pieces_take(struct pieces *pieces, struct copy_side *dst, struct copy_side *src);

/* All three work in the current context. After a failure, some pieces may be on their way. */
CUresult pieces_queue(const struct cuda_driver *cuda, struct pieces *pieces, CUstream stream);
CUresult pieces_queue_between_gpus(const struct cuda_driver *cuda, const struct pieces *pieces, CUcontext dst,
                                   CUcontext src, CUstream stream);
/* For host memory that is not pinned. The last bytes may still be on their way on the legacy stream. */
CUresult pieces_copy_unpinned(const struct cuda_driver *cuda, const struct pieces *pieces);
