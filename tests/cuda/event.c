/* Events: each names a point in a stream. */
#include "tests/cuda/graph.h"

#define EVENT_MAGIC 0x544e455645444443ULL
#define EVENT_FLAGS (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING)

struct CUevent_st {
    uint64_t magic;
    CUevent next;
    CUcontext context;
    unsigned generation;
    struct point point;
};

/* Events are never freed, so that a stale handle is recognised. */
static CUevent events;

static CUresult check_event(CUevent event)
{
    if (!event)
        return CUDA_ERROR_INVALID_HANDLE;
    if (event->magic == EVENT_MAGIC && event->generation == event->context->generation)
        return CUDA_SUCCESS;
    violation("event %p was used after it or its context was destroyed", (void *)event);
    return CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuEventCreate(CUevent *phEvent, unsigned Flags)
{
    ENTER(NEED_CONTEXT);
    if (Flags & ~EVENT_FLAGS)
        return CUDA_ERROR_INVALID_VALUE;
    CUevent event = allocate(sizeof *event);
    *event = (struct CUevent_st){.magic = EVENT_MAGIC,
                                 .next = events,
                                 .context = current_context(),
                                 .generation = current_context()->generation};
    events = *phEvent = event;
    event->context->objects++;
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent hEvent)
{
    ENTER(NEED_INIT);
    TRY(check_event(hEvent));
    hEvent->magic = 0;
    hEvent->context->objects--;
    return process.fault;
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream)
{
    ENTER(NEED_NO_FAULT);
    TRY(check_event(hEvent));
    TRY(stream_resolve(&hStream));
    TRY(capture_forbids(hStream));
    if (hEvent->context != hStream->context)
        return CUDA_ERROR_INVALID_HANDLE;
    hEvent->point = stream_submit_wait(hStream, (struct point){0});
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent hEvent)
{
    ENTER(NEED_NO_FAULT);
    TRY(check_event(hEvent));
    return point_is_reached(hEvent->point) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent hEvent)
{
    ENTER(NEED_NO_FAULT);
    TRY(check_event(hEvent));
    return point_wait(hEvent->point) ?: call.late;
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned Flags)
{
    ENTER(NEED_NO_FAULT);
    TRY(check_event(hEvent));
    TRY(stream_resolve(&hStream));
    TRY(capture_forbids(hStream));
    if (Flags)
        return CUDA_ERROR_INVALID_VALUE;
    stream_submit_wait(hStream, hEvent->point);
    return CUDA_SUCCESS;
}
