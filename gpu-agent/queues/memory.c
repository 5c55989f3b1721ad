#include "gpu-agent/queues/memory.h"

#ifdef HAVE_CUDA
#include <stdlib.h>

#include "gpu-agent/memory.h"

struct queue_memory {
    struct gpu_memory *context; /* it only holds that */
    CUstream stream;
    CUdeviceptr counters;
    void *registered[QUEUE_RANGES];
};

static CUresult clear(const struct queue_memory *memory, size_t bytes)
{
    const struct cuda_driver *cuda = memory->context->cuda;
    CUresult result = cuda->cuMemsetD8Async(memory->counters, 0, bytes, memory->stream);
    return result ? result : cuda->cuStreamSynchronize(memory->stream);
}

static CUresult fill(struct queue_memory *memory, struct queue_range *ranges, size_t counter_bytes)
{
    const struct cuda_driver *cuda = memory->context->cuda;
    CUresult result = cuda->cuStreamCreate(&memory->stream, CU_STREAM_NON_BLOCKING);
    for (size_t i = 0; i < QUEUE_RANGES && !result && ranges[i].host; i++) {
        CUdeviceptr address = 0;
        if ((result = cuda->cuMemHostRegister(ranges[i].host, ranges[i].size, CU_MEMHOSTREGISTER_DEVICEMAP)))
            break;
        memory->registered[i] = ranges[i].host;
        result = cuda->cuMemHostGetDevicePointer(&address, ranges[i].host, 0);
        ranges[i].on_gpu = address;
    }
    if (!result)
        result = cuda->cuMemAlloc(&memory->counters, counter_bytes);
    return result ? result : clear(memory, counter_bytes);
}

static int fail_gpu(const struct queue_memory *memory, CUresult result, struct failure *failure)
{
    return failure_set(failure, result == CUDA_ERROR_OUT_OF_MEMORY ? CAUSE_NO_MEMORY : CAUSE_GPU_FAILED,
                       "GPU %d cannot set up the device queues' memory (%s); check its state and its free "
                       "memory with nvidia-smi",
                       memory->context->ordinal, cuda_error_name(result));
}

int queue_memory_new(int device, struct queue_range ranges[QUEUE_RANGES], size_t counter_bytes,
                     uint64_t *counters, struct queue_memory **memory, struct failure *failure)
{
    int status = memory_check_device(device, failure);
    if (status < 0)
        return status;
    struct queue_memory *made = calloc(1, sizeof(*made));
    if (!made)
        return failure_set(failure, CAUSE_NO_MEMORY, "%s", cause_text(CAUSE_NO_MEMORY));
    status = memory_begin(device, NULL, &made->context, failure);
    if (status < 0) {
        free(made);
        return status;
    }
    memory_count_holders(1);
    CUresult result = fill(made, ranges, counter_bytes);
    memory_leave(made->context);
    if (result) {
        status = fail_gpu(made, result, failure);
        queue_memory_free(made);
        return status;
    }
    *counters = made->counters;
    *memory = made;
    return 0;
}

int queue_memory_clear(struct queue_memory *memory, size_t bytes, struct failure *failure)
{
    CUresult result = memory_enter(memory->context);
    if (!result) {
        result = clear(memory, bytes);
        memory_leave(memory->context);
    }
    return result ? fail_gpu(memory, result, failure) : 0;
}

void queue_memory_free(struct queue_memory *memory)
{
    const struct cuda_driver *cuda = memory->context->cuda;
    if (!memory_enter(memory->context)) {
        cuda->cuCtxSynchronize();
        for (size_t i = 0; i < QUEUE_RANGES && memory->registered[i]; i++)
            cuda->cuMemHostUnregister(memory->registered[i]);
        if (memory->counters)
            cuda->cuMemFree(memory->counters);
        if (memory->stream)
            cuda->cuStreamDestroy(memory->stream);
        memory_leave(memory->context);
    }
    memory_count_holders(-1);
    gpu_memory_free(memory->context);
    free(memory);
}

#else

int queue_memory_new(int device, struct queue_range ranges[QUEUE_RANGES], size_t counter_bytes,
                     uint64_t *counters, struct queue_memory **memory, struct failure *failure)
{
    (void)ranges, (void)counter_bytes, (void)counters, (void)memory;
    return failure_set(failure, CAUSE_NO_PATH,
                       "no device queues on GPU %d: this libgpurdma was built without CUDA; install the CUDA "
                       "Toolkit and build again, or use GPURDMA_HOST",
                       device);
}

/* No queue_memory ever exists. */
int queue_memory_clear(struct queue_memory *memory, size_t bytes, struct failure *failure)
{
    (void)memory, (void)bytes;
    return failure_set(failure, CAUSE_NO_PATH, "%s", cause_text(CAUSE_NO_PATH));
}

void queue_memory_free(struct queue_memory *memory)
{
    (void)memory;
}

#endif
