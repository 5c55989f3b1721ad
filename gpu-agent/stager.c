/* The staged way for GPU memory: the owner's own context copies to and from a host buffer. */
#include <stdlib.h>

#include "gpu-agent/memory.h"
#include "gpu-agent/pieces.h"

#define PIN_INTERVAL SECOND

struct gpu_stager {
    void *buffer;
    size_t size;
    uint64_t pin_at; /* the earliest time for another try */
    CUresult refusal;
    struct gpu_memory *pinned; /* holds the context that pinned the buffer, or NULL */
};

struct gpu_stager *gpu_stager_new(void *buffer, size_t size)
{
    struct gpu_stager *stager = malloc(sizeof(*stager));
    if (stager)
        *stager = (struct gpu_stager){.buffer = buffer, .size = size};
    return stager;
}

void gpu_stager_free(struct gpu_stager *stager)
{
    if (!stager)
        return;
    if (stager->pinned && memory_enter_to_release(stager->pinned)) {
        stager->pinned->cuda->cuMemHostUnregister(stager->buffer);
        memory_leave(stager->pinned);
    }
    gpu_memory_free(stager->pinned);
    free(stager);
}

/* Pinning ends with its context, and only a primary one can be kept alive. None is created for this: copies
 * through a buffer that is not pinned are slower, but as right. */
static CUresult pin(struct gpu_stager *stager, const struct gpu_memory *memory)
{
    const struct cuda_driver *cuda = memory->cuda;
    struct gpu_memory *holder;
    struct failure ignored;
    unsigned flags;
    int active = 0;
    CUresult result = cuda->cuDevicePrimaryCtxGetState(memory->device, &flags, &active);
    if (result || !active || memory_begin(memory->ordinal, NULL, &holder, &ignored))
        return result ?: CUDA_ERROR_INVALID_CONTEXT;
    result = cuda->cuMemHostRegister(stager->buffer, stager->size, CU_MEMHOSTREGISTER_PORTABLE);
    memory_leave(holder);
    if (result)
        gpu_memory_free(holder);
    else
        stager->pinned = holder;
    return result;
}

static CUresult copy_and_wait(struct gpu_memory *memory, struct copy_side *dst, struct copy_side *src)
{
    const struct cuda_driver *cuda = memory->cuda;
    CUresult result =
        memory->stream ? CUDA_SUCCESS : cuda->cuStreamCreate(&memory->stream, CU_STREAM_NON_BLOCKING);
    if (result)
        return result;
    while (dst->cursor.left && !result) {
        struct pieces pieces;
        pieces_take(&pieces, dst, src);
        result = pieces_queue(cuda, &pieces, memory->stream);
    }
    CUresult waited = cuda->cuStreamSynchronize(memory->stream); /* also for the part before a failure */
    return result ? result : waited;
}

enum cause gpu_stager_copy(struct gpu_stager *stager, struct gpu_memory *memory, struct extent extent,
                           void *packed, uint64_t size, bool to_gpu)
{
    struct copy_side gpu = {.base = memory->address}, host = {.base = (uintptr_t)packed};
    cursor_start(&gpu.cursor, extent, size);
    cursor_start(&host.cursor, (struct extent){0}, size);
    if (!stager->pinned && clock_now() >= stager->pin_at) {
        stager->refusal = pin(stager, memory);
        stager->pin_at = clock_now() + PIN_INTERVAL;
    }
    __atomic_store_n(&memory->not_pinned, stager->refusal, __ATOMIC_RELAXED);
    CUresult result = memory_enter(memory);
    if (!result) {
        result = to_gpu ? copy_and_wait(memory, &gpu, &host) : copy_and_wait(memory, &host, &gpu);
        memory_leave(memory);
    }
    if (result)
        __atomic_store_n(&memory->not_copied, result, __ATOMIC_RELAXED);
    return result ? CAUSE_STAGED_FAILED : CAUSE_NONE;
}
