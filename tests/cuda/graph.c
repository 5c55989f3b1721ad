#include "tests/cuda/graph.h"

#include <malloc.h>
#include <stdlib.h>
#include <string.h>

#define GRAPH_MAGIC 0x4850415247444443ULL
#define INSTANCE_MAGIC 0x4345584547444443ULL
#define UNSAFE_CALLS                                                                                         \
    "cuMemAlloc,cuMemFree,cuMemAllocManaged,cuMemHostAlloc,cuMemFreeHost,cuMemHostRegister,"                 \
    "cuMemHostUnregister,cuStreamQuery,cuStreamSynchronize,cuEventQuery,cuEventSynchronize,"                 \
    "cuIpcOpenMemHandle,cuIpcCloseMemHandle,cuModuleLoadData,cuModuleUnload"

struct CUuserObject_st {
    void *argument;
    CUhostFn destroy;
    unsigned references;
};

struct owned {
    struct owned *next;
    CUuserObject object;
};

/* Graphs and instances are never freed, so that a stale handle is recognised. */
struct CUgraph_st {
    uint64_t magic, id;
    CUgraph next;
    unsigned references; /* its handle, its instances, and their launches */
    struct work *nodes, **tail;
    struct owned *owned;

    /* While it is being captured. */
    CUstream stream;
    CUstreamCaptureMode mode;
    pthread_t thread;
    bool ruined;
};

struct CUgraphExec_st {
    uint64_t magic;
    CUgraphExec next;
    CUgraph graph;
    struct point last_launch;
};

struct launch_end {
    struct work work;
    CUgraph graph;
};

static CUgraph graphs;
static CUgraphExec instances;
static unsigned captures;
static __thread CUstreamCaptureMode thread_mode;

bool capture_takes(CUstream stream, struct work *work)
{
    CUgraph graph = stream->capture;
    if (!graph)
        return false;
    *graph->tail = work;
    graph->tail = &work->next;
    return true;
}

bool capture_is_ruined(CUstream stream)
{
    return stream->capture && stream->capture->ruined;
}

CUresult capture_forbids(CUstream stream)
{
    if (!stream->capture)
        return CUDA_SUCCESS;
    stream->capture->ruined = true;
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult capture_forbids_legacy(CUcontext context)
{
    for (CUstream stream = context->streams; stream; stream = stream->next)
        if (stream->blocking && capture_forbids(stream))
            return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    return CUDA_SUCCESS;
}

static bool restricts_this_thread(CUgraph graph)
{
    if (graph->mode == CU_STREAM_CAPTURE_MODE_RELAXED || thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
        return false;
    return pthread_equal(graph->thread, pthread_self()) ||
           (graph->mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
}

CUresult capture_check_call(const char *function, size_t length)
{
    if (!captures)
        return CUDA_SUCCESS;
    bool is_unsafe = list_lookup(UNSAFE_CALLS, function, length);
    bool waits_for_all = list_lookup("cuCtxSynchronize", function, length);
    for (CUgraph graph = graphs; graph; graph = graph->next)
        if (graph->stream && ((is_unsafe && restricts_this_thread(graph)) ||
                              (waits_for_all && graph->stream->context == current_context())))
            return capture_forbids(graph->stream);
    return CUDA_SUCCESS;
}

static void release_object(CUuserObject object, unsigned count)
{
    object->references -= count;
    if (object->references)
        return;
    in_host_function = true;
    object->destroy(object->argument);
    in_host_function = false;
    free(object);
}

static void release_graph(CUgraph graph)
{
    if (--graph->references)
        return;
    for (struct work *node; (node = graph->nodes); free(node))
        graph->nodes = node->next;
    for (struct owned *owned; (owned = graph->owned); free(owned)) {
        graph->owned = owned->next;
        release_object(owned->object, 1);
    }
}

static CUresult check_handle(const void *handle, uint64_t magic)
{
    if (handle && *(const uint64_t *)handle == magic)
        return CUDA_SUCCESS;
    if (handle)
        violation("graph %p was used after it was destroyed", handle);
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    ENTER(NEED_INIT);
    CUstreamCaptureMode before = thread_mode;
    if (*mode > CU_STREAM_CAPTURE_MODE_RELAXED)
        return CUDA_ERROR_INVALID_VALUE;
    thread_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode)
{
    ENTER(NEED_NO_FAULT);
    TRY(stream_resolve(&hStream));
    if (hStream == hStream->context->null_stream)
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (hStream->capture)
        return CUDA_ERROR_ILLEGAL_STATE;
    CUgraph graph = allocate(sizeof *graph);
    *graph = (struct CUgraph_st){.magic = GRAPH_MAGIC,
                                 .id = random_id(),
                                 .next = graphs,
                                 .references = 1,
                                 .tail = &graph->nodes,
                                 .stream = hStream,
                                 .mode = mode,
                                 .thread = pthread_self()};
    graphs = hStream->capture = graph;
    captures++;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph *phGraph)
{
    ENTER(NEED_NO_FAULT);
    TRY(stream_find(&hStream));
    CUgraph graph = hStream->capture;
    if (!graph)
        return CUDA_ERROR_ILLEGAL_STATE;
    if (graph->mode != CU_STREAM_CAPTURE_MODE_RELAXED && !pthread_equal(graph->thread, pthread_self()))
        return CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
    hStream->capture = NULL;
    graph->stream = NULL;
    captures--;
    *phGraph = graph->ruined ? NULL : graph;
    if (!graph->ruined)
        return CUDA_SUCCESS;
    graph->magic = 0;
    release_graph(graph);
    return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

/* Nodes have no handles, so there are no dependencies to tell. */
CUresult cuStreamGetCaptureInfo_11030(CUstream hStream, CUstreamCaptureStatus *captureStatus_out,
                                      cuuint64_t *id_out, CUgraph *graph_out,
                                      const CUgraphNode **dependencies_out, size_t *numDependencies_out)
{
    ENTER(NEED_NO_FAULT);
    if (dependencies_out || numDependencies_out)
        return CUDA_ERROR_NOT_SUPPORTED;
    bool is_legacy = !hStream || hStream == CU_STREAM_LEGACY;
    TRY(stream_find(&hStream));
    for (CUstream other = hStream->context->streams; is_legacy && other; other = other->next)
        if (other->blocking && other->capture)
            return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT; /* and the capture stays whole */
    CUgraph graph = hStream->capture;
    *captureStatus_out = CU_STREAM_CAPTURE_STATUS_NONE;
    if (!graph)
        return CUDA_SUCCESS;
    *captureStatus_out =
        graph->ruined ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    if (id_out)
        *id_out = graph->id;
    if (graph_out)
        *graph_out = graph;
    return CUDA_SUCCESS;
}

CUresult cuUserObjectCreate(CUuserObject *object_out, void *ptr, CUhostFn destroy, unsigned initialRefcount,
                            unsigned flags)
{
    ENTER(NEED_INIT);
    if (!destroy || !initialRefcount || flags != CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
        return CUDA_ERROR_INVALID_VALUE;
    *object_out = allocate(sizeof **object_out);
    **object_out = (struct CUuserObject_st){ptr, destroy, initialRefcount};
    return CUDA_SUCCESS;
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned count)
{
    ENTER(NEED_INIT);
    if (!count || count > object->references)
        return CUDA_ERROR_INVALID_VALUE;
    release_object(object, count);
    return CUDA_SUCCESS;
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count, unsigned flags)
{
    ENTER(NEED_INIT);
    TRY(check_handle(graph, GRAPH_MAGIC));
    if (!count || flags & ~CU_GRAPH_USER_OBJECT_MOVE)
        return CUDA_ERROR_INVALID_VALUE;
    object->references += flags ? 0 : count;
    while (count--) {
        struct owned *owned = allocate(sizeof *owned);
        *owned = (struct owned){graph->owned, object};
        graph->owned = owned;
    }
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph hGraph)
{
    ENTER(NEED_INIT);
    TRY(check_handle(hGraph, GRAPH_MAGIC));
    if (hGraph->stream)
        return CUDA_ERROR_ILLEGAL_STATE;
    hGraph->magic = 0;
    release_graph(hGraph);
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *phGraphExec, CUgraph hGraph, unsigned long long flags)
{
    ENTER(NEED_CONTEXT);
    TRY(check_handle(hGraph, GRAPH_MAGIC));
    if (flags || hGraph->stream)
        return CUDA_ERROR_INVALID_VALUE;
    CUgraphExec instance = allocate(sizeof *instance);
    *instance = (struct CUgraphExec_st){.magic = INSTANCE_MAGIC, .next = instances, .graph = hGraph};
    hGraph->references++;
    instances = *phGraphExec = instance;
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec hGraphExec)
{
    ENTER(NEED_INIT);
    TRY(check_handle(hGraphExec, INSTANCE_MAGIC));
    hGraphExec->magic = 0;
    release_graph(hGraphExec->graph);
    return CUDA_SUCCESS;
}

static void end_launch(struct work *work)
{
    release_graph(((struct launch_end *)work)->graph);
}

/* Each launch runs copies of the nodes, with the values that were captured. Where a copy points into its
 * original, as a kernel's parameters do, the launch's reference keeps that alive. */
CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream hStream)
{
    ENTER(NEED_CONTEXT);
    TRY(check_handle(hGraphExec, INSTANCE_MAGIC));
    TRY(stream_resolve(&hStream));
    TRY(capture_forbids(hStream));
    CUgraph graph = hGraphExec->graph;
    graph->references++;
    stream_submit_wait(hStream, hGraphExec->last_launch);
    for (struct work *node = graph->nodes; node; node = node->next) {
        size_t size = malloc_usable_size(node);
        struct work *copy = memcpy(allocate(size), node, size);
        copy->next = NULL;
        stream_submit(hStream, copy);
    }
    struct launch_end *end = allocate(sizeof *end);
    *end = (struct launch_end){{.run = end_launch}, graph};
    hGraphExec->last_launch = stream_submit(hStream, &end->work);
    return CUDA_SUCCESS;
}
