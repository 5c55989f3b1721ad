/* The life of a description of GPU memory. */
#include "gpu-agent/memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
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

static int check_driver(int ordinal, struct failure *failure)
{
    const char *problem = cuda_driver_problem();
    return problem ? failure_set(failure, CAUSE_NO_PATH, "cannot use GPU %d: %s", ordinal, problem) : 0;
}

int memory_check_device(int ordinal, struct failure *failure)
{
    int count = 0, error = check_driver(ordinal, failure);
    if (error)
        return error;
    CUresult result = cuda_driver()->cuDeviceGetCount(&count);
    if (result)
        return failure_set(failure, CAUSE_GPU_FAILED, "CUDA cannot count the GPUs (%s); check nvidia-smi",
                           cuda_error_name(result));
    if (ordinal < 0 || ordinal >= count)
        return failure_set(failure, CAUSE_INVALID,
                           "there is no GPU %d: this process sees %d; check CUDA_VISIBLE_DEVICES", ordinal,
                           count);
    return 0;
}

int memory_begin(int ordinal, CUcontext context, struct gpu_memory **memory, struct failure *failure)
{
    int error = check_driver(ordinal, failure);
    if (error)
        return error;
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
 * waiting for this very registration. A query would ruin the capture of a blocking stream; asking for the
 * capture only fails then. */
static void await_legacy_stream(const struct cuda_driver *cuda)
{
    uint64_t began = clock_now();
    CUstreamCaptureStatus capture;
    while (!cuda->cuStreamGetCaptureInfo(CU_STREAM_LEGACY, &capture, NULL, NULL, NULL, NULL) &&
           cuda->cuStreamQuery(CU_STREAM_LEGACY) == CUDA_ERROR_NOT_READY &&
           (!__atomic_load_n(&holders, __ATOMIC_RELAXED) || clock_now() - began < HELD_WAIT))
        usleep(LOOK_INTERVAL_US);
}

static CUresult make_context_synchronous(const struct cuda_driver *cuda)
{
    unsigned flags = 0;
    CUresult result = cuda->cuCtxSetFlags ? cuda->cuCtxGetFlags(&flags) : CUDA_ERROR_NOT_SUPPORTED;
    if (result || flags & CONTEXT_SYNC_MEMOPS)
        return result;
    /* MAP_HOST is always reported, and cannot be set. The flag does not reach back, hence the wait. */
    result = cuda->cuCtxSetFlags((flags & ~(unsigned)CU_CTX_MAP_HOST) | CONTEXT_SYNC_MEMOPS);
    if (!result)
        await_legacy_stream(cuda);
    return result;
}

/* Otherwise cudaMemcpy and cudaMemset may return before their bytes are in place, and a copy that the program
 * submits next reads the old ones. VMM memory has no such attribute, so its whole context gets the flag. */
void memory_make_copies_synchronous(struct gpu_memory *memory)
{
    unsigned on = 1;
    if (memory->kind == MEMORY_VMM ||
        memory->cuda->cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, memory->address))
        memory->not_synchronous = make_context_synchronous(memory->cuda);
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
    if ((memory->stream || memory->allocated) && memory_enter_to_release(memory)) {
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

static void add_caveat(char *text, size_t size, const CUresult *noted, const char *what, const char *remedy)
{
    CUresult result = __atomic_load_n(noted, __ATOMIC_RELAXED);
    size_t used = strlen(text);
    if (result)
        snprintf(text + used, size - used, "%s%s (%s); %s", used ? ". " : "", what, cuda_error_name(result),
                 remedy);
}

void gpu_memory_add_caveats(const struct gpu_memory *memory, char *text, size_t size)
{
    add_caveat(text, size, &memory->not_synchronous, "cudaMemcpy may return early, for want of SYNC_MEMOPS",
               "synchronise before a copy");
    add_caveat(text, size, &memory->not_pinned, "staged copies are slow without pinned memory",
               "check the free memory");
    add_caveat(text, size, &memory->not_copied, "a staged copy has failed",
               "look for an earlier CUDA error in this program");
}
