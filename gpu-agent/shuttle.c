#include "gpu-agent/shuttle.h"

#include <stdlib.h>

#include "gpu-agent/memory.h"

struct gpu_shuttle {
    struct gpu_memory
        *holder; /* of the primary context, the only one that can be kept alive, and the stream */
    void *slots;
    CUevent events[SHUTTLE_SLOTS];
};

static CUresult equip(struct gpu_shuttle *shuttle)
{
    const struct cuda_driver *cuda = shuttle->holder->cuda;
    CUresult result = cuda->cuStreamCreate(&shuttle->holder->stream, CU_STREAM_NON_BLOCKING);
    if (!result)
        result = cuda->cuMemHostAlloc(&shuttle->slots, SHUTTLE_SLOTS * SHUTTLE_SLOT_BYTES,
                                      CU_MEMHOSTALLOC_PORTABLE);
    for (unsigned slot = 0; slot < SHUTTLE_SLOTS && !result; slot++)
        result = cuda->cuEventCreate(&shuttle->events[slot], CU_EVENT_DISABLE_TIMING);
    return result;
}

struct gpu_shuttle *gpu_shuttle_new(int device)
{
    struct gpu_shuttle *shuttle = calloc(1, sizeof(*shuttle));
    struct failure ignored;
    if (!shuttle || memory_begin(device, NULL, &shuttle->holder, &ignored)) {
        free(shuttle);
        return NULL;
    }
    CUresult result = equip(shuttle);
    memory_leave(shuttle->holder);
    if (!result)
        return shuttle;
    gpu_shuttle_free(shuttle);
    return NULL;
}

void gpu_shuttle_free(struct gpu_shuttle *shuttle)
{
    if (!shuttle)
        return;
    const struct cuda_driver *cuda = shuttle->holder->cuda;
    if (memory_enter_to_release(shuttle->holder)) {
        for (unsigned slot = 0; slot < SHUTTLE_SLOTS && shuttle->events[slot]; slot++)
            cuda->cuEventDestroy(shuttle->events[slot]);
        if (shuttle->slots)
            cuda->cuMemFreeHost(shuttle->slots);
        memory_leave(shuttle->holder);
    }
    gpu_memory_free(shuttle->holder);
    free(shuttle);
}

void *gpu_shuttle_slot(struct gpu_shuttle *shuttle, unsigned slot)
{
    return (uint8_t *)shuttle->slots + slot * SHUTTLE_SLOT_BYTES;
}

bool gpu_shuttle_start(struct gpu_shuttle *shuttle, unsigned slot, void *gpu, size_t bytes, bool to_gpu)
{
    const struct cuda_driver *cuda = shuttle->holder->cuda;
    CUstream stream = shuttle->holder->stream;
    CUdeviceptr device = (uintptr_t)gpu, host = (uintptr_t)gpu_shuttle_slot(shuttle, slot);
    if (memory_enter(shuttle->holder))
        return false;
    CUresult result = cuda->cuMemcpyAsync(to_gpu ? device : host, to_gpu ? host : device, bytes, stream);
    if (!result && (result = cuda->cuEventRecord(shuttle->events[slot], stream)))
        cuda->cuStreamSynchronize(stream); /* nothing else would tell when the memory is left alone */
    memory_leave(shuttle->holder);
    return !result;
}

static CUresult ask(const struct gpu_shuttle *shuttle, CUevent event, bool wait)
{
    const struct cuda_driver *cuda = shuttle->holder->cuda;
    CUresult result = memory_enter(shuttle->holder);
    if (result)
        return result;
    result = wait ? cuda->cuEventSynchronize(event) : cuda->cuEventQuery(event);
    memory_leave(shuttle->holder);
    return result;
}

/* After an error only a wait tells that the memory is left alone. It ends at once if the GPU has faulted. */
enum shuttle_state gpu_shuttle_check(struct gpu_shuttle *shuttle, unsigned slot, bool wait)
{
    CUresult result = ask(shuttle, shuttle->events[slot], wait);
    if (result == CUDA_ERROR_NOT_READY)
        return SHUTTLE_RUNNING;
    return result && ask(shuttle, shuttle->events[slot], true) ? SHUTTLE_FAILED : SHUTTLE_DONE;
}
