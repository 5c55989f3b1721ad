/* Puts moves together into one launch of a layout kernel. */
#pragma once

#include "gpu-agent/agent/walk.h"
#include "gpu-agent/pieces.h"

#define KERNEL_NUMBER(name) KERNEL_##name,
enum kernel { LAYOUT_KERNELS(KERNEL_NUMBER) KERNEL_COUNT };

#define LAUNCH_TABLE_BYTES ((size_t)LAUNCH_MOVES_MAX * 2 * EXTENT_BYTES_MAX)

/* Zero it and set the tables to begin. */
struct launch {
    struct tables tables;
    enum kernel kernel;
    struct moves moves;
    unsigned move_count, blocks;
};

/* Adds a move of at most size bytes, and returns how many. It adds none, and returns 0, if the launch is full
 * or is one of another kernel. The cursors stay where they are. */
uint32_t launch_add(struct launch *launch, const struct copy_side *dst, const struct copy_side *src,
                    uint64_t size);
CUresult launch_queue(const struct cuda_driver *cuda, struct launch *launch, const CUfunction *kernels,
                      CUstream stream);
