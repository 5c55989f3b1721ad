/* The life of a description of GPU memory. */
#include "gpu-agent/memory.h"

#include <stdlib.h>
#include <unistd.h>

#define CONTEXT_SYNC_MEMOPS 0x80U /* CU_CTX_SYNC_MEMOPS, which toolkits before 12.1 lack */
#define HELD_WAIT (200 * MILLISECOND)
#define LOOK_INTERVAL_US 100

static int holders; /* of the whole process, as the legacy stream is */
static __thread unsigned depth;
static __thread CUstreamCaptureMode program_mode;

/* In the default mode, a call such as cuStreamQuery would ruin a capture that any thread has begun. */
CUresult context_enter(const struct cuda_driver *cuda, CUcontext context)
{
    CUresult result = cuda->cuCtxPushCurrent(context);
    if (!result && depth++ == 0) {
        program_mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        cuda->cuThreadExchangeStreamCaptureMode(&program_mode);
    }
    return result;
}

void context_leave(const struct cuda_driver *cuda)
{
    CUcontext popped;
    if (--depth == 0)
        cuda->cuThreadExchangeStreamCaptureMode(&program_mode);
    cuda->cuCtxPopCurrent(&popped);
}

CUresult memory_enter(const struct gpu_memory *memory)
{
    return context_enter(memory->cuda, memory->context);
}

void memory_leave(const struct gpu_memory *memory)
{
    context_leave(memory->cuda);
}

static void free_description(struct gpu_memory *memory)
{
    if (memory->retained)
        memory->cuda->cuDevicePrimaryCtxRelease(memory->device);
    free(memory);
}

int memory_begin(int ordinal, CUcontext context, struct gpu_memory **memory, struct failure *failure)
{
    struct gpu_memory *made = malloc(sizeof(*made));
    if (!made)
        return failure_set(failure, CAUSE_NO_MEMORY, "%s", cause_text(CAUSE_NO_MEMORY));
    *made = (struct gpu_memory){.cuda = cuda_driver(), .ordinal = ordinal, .context = context};
    CUresult result = made->cuda->cuDeviceGet(&made->device, ordinal);
    if (!result && !context) {
        result = made->cuda->cuDevicePrimaryCtxRetain(&made->context, made->device);
        made->retained = !result;
    }
    if (!result)
        result = memory_enter(made);
    if (result) {
        free_description(made);
        return failure_set(
            failure, CAUSE_GPU_FAILED,
            "no context on GPU %d (%s); check its free memory and compute mode with nvidia-smi", ordinal,
            cuda_error_name(result));
    }
    *memory = made;
    return 0;
}

bool memory_device_has(const struct gpu_memory *memory, CUdevice_attribute attribute)
{
    int value = 0;
    return !memory->cuda->cuDeviceGetAttribute(&value, attribute, memory->device) && value;
}

void memory_count_holders(int change)
{
    __atomic_fetch_add(&holders, change, __ATOMIC_RELAXED);
}

/* The legacy stream waits for every blocking one, and a held stream or a spinning kernel may in turn be
 * waiting for this very registration. */
static void await_legacy_stream(const struct cuda_driver *cuda)
{
    uint64_t began = clock_now();
    while (cuda->cuStreamQuery(CU_STREAM_LEGACY) == CUDA_ERROR_NOT_READY &&
           (!__atomic_load_n(&holders, __ATOMIC_RELAXED) || clock_now() - began < HELD_WAIT))
        usleep(LOOK_INTERVAL_US);
}

/* Otherwise cudaMemcpy and cudaMemset may return before their bytes are in place, and a copy that the program
 * submits next reads the old ones. VMM memory has no such attribute, so its whole context gets the flag. */
void memory_make_copies_synchronous(const struct gpu_memory *memory)
{
    const struct cuda_driver *cuda = memory->cuda;
    unsigned on = 1, flags = 0;
    if (memory->kind != MEMORY_VMM &&
        !cuda->cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, memory->address))
        return;
    if (!cuda->cuCtxSetFlags || cuda->cuCtxGetFlags(&flags) || flags & CONTEXT_SYNC_MEMOPS)
        return;
    /* MAP_HOST is always reported, and cannot be set. The flag does not reach back, hence the wait. */
    if (!cuda->cuCtxSetFlags((flags & ~(unsigned)CU_CTX_MAP_HOST) | CONTEXT_SYNC_MEMOPS))
        await_legacy_stream(cuda);
}

static void free_allocation(const struct gpu_memory *memory)
{
    const struct cuda_driver *cuda = memory->cuda;
    if (memory->kind == MEMORY_PLAIN) {
        cuda->cuMemFree(memory->address);
        return;
    }
    cuda->cuCtxSynchronize(); /* as cuMemFree does: the program's kernels may still use it */
    cuda->cuMemUnmap(memory->address, memory->allocated);
    cuda->cuMemAddressFree(memory->address, memory->allocated);
}

void gpu_memory_free(struct gpu_memory *memory)
{
    if (!memory)
        return;
    if ((memory->stream || memory->allocated) && !memory_enter(memory)) {
        if (memory->stream)
            memory->cuda->cuStreamDestroy(memory->stream);
        if (memory->allocated)
            free_allocation(memory);
        memory_leave(memory);
    }
    free_description(memory);
}

int gpu_memory_device(const struct gpu_memory *memory)
{
    return memory->ordinal;
}
