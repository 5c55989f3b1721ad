/* What the library knows of a range of GPU memory. Private to this folder. */
#pragma once

#include "gpu-agent/driver.h"
#include "gpu-agent/gpu.h"

/* The driver packs smaller allocations into shared blocks, and an export exposes the whole block. */
#define MEMORY_BLOCK_BYTES (2 * MIB)

enum memory_kind {
    MEMORY_PLAIN, /* cuMemAlloc */
    MEMORY_VMM,   /* cuMemCreate, in one chunk or many */
    MEMORY_MANAGED,
    MEMORY_POOL,
};

struct gpu_memory {
    const struct cuda_driver *cuda;
    enum memory_kind kind;
    CUdeviceptr address;
    size_t size;
    size_t allocated; /* by gpu_alloc, or 0 */
    int ordinal;
    CUdevice device;
    CUcontext context;
    bool retained;   /* context is the primary one, and this holds a reference to it */
    CUstream stream; /* the stager's, from its first copy on: here it cannot outlive its context */

    /* For gpu_memory_add_caveats. The stager sets the last two, atomically. */
    CUresult not_synchronous, not_pinned, not_copied;
};

/* Makes the context current, and lets the thread make any call beside the program's captures. */
CUresult context_enter(const struct cuda_driver *cuda, CUcontext context);
void context_leave(const struct cuda_driver *cuda);

/* Fails unless the driver is usable and has a GPU with this ordinal. */
int memory_check_device(int ordinal, struct failure *failure);
/* Describes memory in the context, or with NULL in the device's primary one. On success that context is
 * current, until memory_leave. */
int memory_begin(int ordinal, CUcontext context, struct gpu_memory **memory, struct failure *failure);
CUresult memory_enter(const struct gpu_memory *memory);
void memory_leave(const struct gpu_memory *memory);

/* Nobody comes back for what a release leaves behind, so it tries twice. Returns whether it is inside. */
static inline bool memory_enter_to_release(const struct gpu_memory *memory)
{
    CUresult result = memory_enter(memory);
    return !result || !memory_enter(memory);
}
bool memory_device_has(const struct gpu_memory *memory, CUdevice_attribute attribute);
/* Counts, by 1 and -1, what lets the GPU's work wait for this process's host: gates, and device queues. */
void memory_count_holders(int change);
void memory_make_copies_synchronous(struct gpu_memory *memory);
