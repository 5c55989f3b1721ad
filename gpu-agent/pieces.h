/* Turning a copy between two extents into CUDA copies. */
#pragma once

#include "gpu-agent/driver.h"
#include "proto/layout/layout.h"

struct copy_side {
    CUdeviceptr base; /* of the region; a host address serves too */
    struct cursor cursor;
    CUcontext context; /* set on both sides of a copy between two GPUs, else NULL */
};

/* Queues the next size bytes on a stream of the current context, and advances the cursors. After a failure a
 * part may be queued. */
CUresult pieces_copy(const struct cuda_driver *cuda, struct copy_side *dst, struct copy_side *src,
                     uint64_t size, CUstream stream);
