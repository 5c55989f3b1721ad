#include "gpu-agent/order.h"

#include <stdlib.h>

#include "gpu-agent/memory.h"

struct gpu_pin {
    struct gpu_memory *holder; /* of a primary context, since pinning ends with its context */
    void *address;
};

static CUresult describe(const struct cuda_driver *cuda, struct gpu_stream *stream)
{
    CUstreamCaptureStatus capture;
    unsigned long long id = 0;
    CUresult result =
        cuda->cuStreamGetCaptureInfo(stream->handle, &capture, NULL, (CUgraph *)&stream->graph, NULL, NULL);
    if (result)
        return result;
    if (capture == CU_STREAM_CAPTURE_STATUS_INVALIDATED)
        return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    if (capture == CU_STREAM_CAPTURE_STATUS_NONE) {
        stream->graph = NULL;
        result = cuda->cuStreamGetId(stream->handle, &id);
    }
    stream->id = id;
    if (!result)
        result = cuda->cuStreamGetCtx(stream->handle, (CUcontext *)&stream->context);
    if (!result)
        result = context_enter(cuda, stream->context);
    if (result)
        return result;
    result = cuda->cuCtxGetDevice(&stream->device);
    context_leave(cuda);
    return result;
}

int gpu_stream_identify(void *handle, struct gpu_stream *stream, struct failure *failure)
{
    struct gpu_stream found = {.handle = handle};
    int can_wait = 0, can_flush = 0;
    if (!cuda_driver_in_process())
        return failure_set(
            failure, CAUSE_INVALID,
            "this process has not started CUDA, so it has no stream; leave out GPURDMA_ON_STREAM");
    const char *problem = cuda_driver_problem();
    if (problem)
        return failure_set(failure, CAUSE_NO_PATH, "cannot use a CUDA stream: %s", problem);
    const struct cuda_driver *cuda = cuda_driver();
    CUresult result = describe(cuda, &found);
    if (!result)
        result = cuda->cuDeviceGetAttribute(&can_wait, CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS,
                                            found.device);
    if (!result)
        result =
            cuda->cuDeviceGetAttribute(&can_flush, CU_DEVICE_ATTRIBUTE_CAN_FLUSH_REMOTE_WRITES, found.device);
    if (result == CUDA_ERROR_INVALID_CONTEXT || result == CUDA_ERROR_INVALID_HANDLE)
        return failure_set(
            failure, CAUSE_INVALID,
            "%p is no stream (%s); pass a live one, and for a default stream call cudaSetDevice "
            "on this thread first",
            handle, cuda_error_name(result));
    if (result)
        return failure_set(failure, CAUSE_GPU_FAILED,
                           "the stream cannot be used (%s); look for an earlier CUDA error in this program",
                           cuda_error_name(result));
    if (!can_wait)
        return failure_set(
            failure, CAUSE_NO_PATH,
            "streams of GPU %d cannot wait for a 64-bit word; synchronise the stream, and leave "
            "out GPURDMA_ON_STREAM",
            found.device);
    found.can_flush = can_flush;
    *stream = found;
    return 0;
}

int gpu_pin_new(const struct gpu_stream *stream, void *address, size_t size, struct gpu_pin **pin,
                struct failure *failure)
{
    struct gpu_pin *made = malloc(sizeof(*made));
    if (!made)
        return failure_set(failure, CAUSE_NO_MEMORY, "%s", cause_text(CAUSE_NO_MEMORY));
    int error = memory_begin(stream->device, NULL, &made->holder, failure);
    if (error) {
        free(made);
        return error;
    }
    made->address = address;
    CUresult result = made->holder->cuda->cuMemHostRegister(
        address, size, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
    memory_leave(made->holder);
    if (result) {
        gpu_memory_free(made->holder);
        free(made);
        return failure_set(failure, CAUSE_NO_MEMORY,
                           "CUDA cannot pin %zu bytes for a stream (%s); check the free memory", size,
                           cuda_error_name(result));
    }
    memory_count_holders(1);
    *pin = made;
    return 0;
}

void gpu_pin_free(struct gpu_pin *pin, bool for_good)
{
    if (for_good) {
        pin->holder->retained = false;
    } else if (!memory_enter(pin->holder)) {
        pin->holder->cuda->cuMemHostUnregister(pin->address);
        memory_leave(pin->holder);
    }
    memory_count_holders(-1);
    gpu_memory_free(pin->holder);
    free(pin);
}

static void note_dropped(void *gate)
{
    __atomic_store_n(&((struct gpu_gate *)gate)->dropped, 1, __ATOMIC_RELEASE);
}

/* CUDA destroys the object after the graph's last instance has finished its last launch. */
static CUresult give_gate_to_graph(const struct cuda_driver *cuda, const struct gpu_hold *hold)
{
    CUuserObject object;
    CUresult result =
        cuda->cuUserObjectCreate(&object, hold->gate, note_dropped, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    if (result) {
        note_dropped(hold->gate);
        return result;
    }
    result = cuda->cuGraphRetainUserObject(hold->stream.graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
    if (result)
        cuda->cuUserObjectRelease(object, 1);
    return result;
}

static CUresult queue_transfers(const struct cuda_driver *cuda, const struct gpu_hold *hold, bool stores)
{
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; i < hold->transfer_count && !result; i++) {
        const struct gpu_transfer *transfer = &hold->transfers[i];
        CUdeviceptr gpu = (uintptr_t)transfer->address, host = (uintptr_t)hold->bounce + transfer->offset;
        if (stores ? transfer->store : transfer->load)
            result = cuda->cuMemcpyAsync(stores ? gpu : host, stores ? host : gpu, transfer->size,
                                         hold->stream.handle);
    }
    return result;
}

/* The write is fenced, so the host sees all earlier work. The flush covers what a NIC has written meanwhile.
 */
static CUresult queue_first_half(const struct cuda_driver *cuda, const struct gpu_hold *hold)
{
    unsigned condition = CU_STREAM_WAIT_VALUE_AND | (hold->stream.can_flush ? CU_STREAM_WAIT_VALUE_FLUSH : 0);
    CUdeviceptr gate;
    CUresult result = hold->stream.graph ? give_gate_to_graph(cuda, hold) : CUDA_SUCCESS;
    if (!result)
        result = cuda->cuMemHostGetDevicePointer(&gate, hold->gate, 0);
    if (!result)
        result = queue_transfers(cuda, hold, false);
    if (!result)
        result =
            cuda->cuStreamWriteValue32(hold->stream.handle, gate + offsetof(struct gpu_gate, open), 0, 0);
    return result ? result : cuda->cuStreamWaitValue64(hold->stream.handle, gate, UINT64_MAX, condition);
}

static CUresult queue_second_half(const struct cuda_driver *cuda, const struct gpu_hold *hold)
{
    CUdeviceptr passed;
    CUresult result = queue_transfers(cuda, hold, true);
    if (result || hold->stream.graph)
        return result;
    result = cuda->cuMemHostGetDevicePointer(&passed, &hold->gate->passed, 0);
    return result ? result : cuda->cuStreamWriteValue32(hold->stream.handle, passed, 1, 0);
}

static int queue_half(const struct gpu_hold *hold, bool first, struct failure *failure)
{
    const struct cuda_driver *cuda = cuda_driver();
    CUresult result = context_enter(cuda, hold->stream.context);
    if (!result) {
        result = first ? queue_first_half(cuda, hold) : queue_second_half(cuda, hold);
        context_leave(cuda);
    } else if (first && hold->stream.graph) {
        note_dropped(hold->gate);
    }
    if (!result)
        return 0;
    return failure_set(
        failure, result == CUDA_ERROR_INVALID_VALUE ? CAUSE_INVALID : CAUSE_GPU_FAILED,
        "CUDA refuses to put the request on the stream (%s); check that each GPU buffer is as long "
        "as the call says, and look for an earlier CUDA error in this program",
        cuda_error_name(result));
}

int gpu_hold_begin(const struct gpu_hold *hold, struct failure *failure)
{
    return queue_half(hold, true, failure);
}

int gpu_hold_end(const struct gpu_hold *hold, struct failure *failure)
{
    return queue_half(hold, false, failure);
}

/* Any stream reports a lasting error, and this thread's own is one that the program cannot have destroyed. */
static CUresult look_for_fault(const struct cuda_driver *cuda, CUcontext context)
{
    CUresult result = context_enter(cuda, context);
    if (result)
        return result;
    result = cuda->cuStreamQuery(CU_STREAM_PER_THREAD);
    context_leave(cuda);
    return result == CUDA_ERROR_NOT_READY ? CUDA_SUCCESS : result;
}

/* An error that does not come again has stopped no stream. */
int gpu_context_check(void *context, struct failure *failure)
{
    const struct cuda_driver *cuda = cuda_driver();
    CUresult result = look_for_fault(cuda, context);
    if (!result || !(result = look_for_fault(cuda, context)))
        return 0;
    return failure_set(failure, CAUSE_GPU_FAILED,
                       "the stream has stopped (%s); look for a faulty kernel, and start the program again",
                       cuda_error_name(result));
}
