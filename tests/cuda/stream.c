#include "tests/cuda/stream.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/cuda/graph.h"

#define STREAM_MAGIC 0x4d41455254534443ULL

/* Streams are never freed, so that events can outlive them and a stale handle is recognised. */
static CUstream retired;

struct wait_work {
    struct work work;
    struct point point;
};

bool point_is_reached(struct point point)
{
    return !point.stream || point.stream->finished >= point.count;
}

CUresult point_wait(struct point point)
{
    while (!point_is_reached(point))
        pthread_cond_wait(&process.progress, &process.lock);
    return process.fault;
}

bool should_fault(void)
{
    static long count;
    return ++count == settings()->fault_after ||
           (settings()->fault_file && unlink(settings()->fault_file) == 0);
}

static struct point end_of(CUstream stream)
{
    return (struct point){stream, stream->submitted};
}

static void run_next(CUstream stream)
{
    struct work *work = stream->head;
    uint64_t now = now_us();
    if (work->due_us > now)
        pause_unlocked(work->due_us - now);
    if (!process.fault)
        work->run(work);
    stream->head = work->next;
    if (!stream->head)
        stream->tail = &stream->head;
    free(work);
    stream->finished++;
    pthread_cond_broadcast(&process.progress);
}

static void retire(CUstream stream)
{
    CUstream *link = &stream->context->streams;
    while (*link != stream)
        link = &(*link)->next;
    *link = stream->next;
    stream->next = retired;
    retired = stream;
}

static void *run_stream(void *argument)
{
    CUstream stream = argument;
    pthread_mutex_lock(&process.lock);
    while (stream->head || !stream->destroyed) {
        if (stream->head)
            run_next(stream);
        else
            pthread_cond_wait(&stream->wake, &process.lock);
    }
    retire(stream);
    pthread_mutex_unlock(&process.lock);
    return NULL;
}

/* The thread takes none of the program's signals, but a bad host pointer still crashes visibly. */
static int start_thread(CUstream stream)
{
    sigset_t blocked;
    sigset_t before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    pthread_t thread;
    int error = pthread_create(&thread, NULL, run_stream, stream);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error ? error : pthread_detach(thread);
}

static CUresult create(unsigned flags, CUstream *created)
{
    if (flags & ~CU_STREAM_NON_BLOCKING)
        return CUDA_ERROR_INVALID_VALUE;
    CUcontext context = current_context();
    CUstream stream = allocate(sizeof *stream);
    *stream = (struct CUstream_st){.magic = STREAM_MAGIC,
                                   .id = random_id(),
                                   .context = context,
                                   .next = context->streams,
                                   .blocking = !flags,
                                   .tail = &stream->head,
                                   .wake = PTHREAD_COND_INITIALIZER};
    if (start_thread(stream)) {
        free(stream);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    context->streams = *created = stream;
    return CUDA_SUCCESS;
}

static CUresult create_counted(unsigned flags, CUstream *created)
{
    TRY(create(flags, created));
    current_context()->objects++;
    return CUDA_SUCCESS;
}

static bool is_default(CUstream stream)
{
    return !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

CUresult stream_find(CUstream *stream)
{
    if (!is_default(*stream)) {
        if ((*stream)->magic == STREAM_MAGIC && !(*stream)->destroyed)
            return CUDA_SUCCESS;
        violation("stream %p was used after it or its context was destroyed", (void *)*stream);
        return CUDA_ERROR_INVALID_HANDLE;
    }
    CUcontext context = current_context();
    if (!context || !context->retains)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (!context->null_stream)
        TRY(create(CU_STREAM_DEFAULT, &context->null_stream));
    *stream = context->null_stream;
    return CUDA_SUCCESS;
}

CUresult stream_resolve(CUstream *stream)
{
    bool is_legacy = !*stream || *stream == CU_STREAM_LEGACY;
    TRY(stream_find(stream));
    if (is_legacy)
        return capture_forbids_legacy((*stream)->context);
    return capture_is_ruined(*stream) ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

static void append(CUstream stream, struct work *work)
{
    *stream->tail = work;
    stream->tail = &work->next;
    stream->submitted++;
    pthread_cond_signal(&stream->wake);
}

static void run_wait(struct work *work)
{
    point_wait(((struct wait_work *)work)->point);
}

static struct work *new_wait(struct point point)
{
    struct wait_work *wait = allocate(sizeof *wait);
    *wait = (struct wait_work){{.run = run_wait}, point};
    return &wait->work;
}

static bool must_follow(CUstream stream, CUstream other)
{
    CUstream legacy = stream->context->null_stream;
    return settings()->one_queue ||
           (stream->blocking && other->blocking && (stream == legacy || other == legacy));
}

struct point stream_submit(CUstream stream, struct work *work)
{
    if (capture_takes(stream, work))
        return (struct point){0};
    while (stream->submitted - stream->finished >= (uint64_t)settings()->queue_depth)
        pthread_cond_wait(&process.progress, &process.lock);
    for (CUstream other = stream->context->streams; other; other = other->next)
        if (other != stream && other->head && must_follow(stream, other))
            append(stream, new_wait(end_of(other)));

    /* The jitter shuffles streams against each other. */
    uint64_t latency = (uint64_t)settings()->latency_us;
    work->due_us = now_us() + latency + random_id() % (latency / 2 + 1);
    append(stream, work);
    return end_of(stream);
}

struct point stream_submit_wait(CUstream stream, struct point point)
{
    return stream_submit(stream, new_wait(point));
}

/* Waits only for what is there now, so that other threads cannot keep it waiting for ever. */
void context_drain(CUcontext context)
{
    size_t count = 0;
    for (CUstream stream = context->streams; stream; stream = stream->next)
        count++;
    struct point *ends = allocate((count + 1) * sizeof *ends);
    struct point *end = ends;
    for (CUstream stream = context->streams; stream; stream = stream->next)
        *end++ = end_of(stream);
    for (size_t i = 0; i < count; i++)
        point_wait(ends[i]);
    free(ends);
}

static void destroy(CUstream stream)
{
    stream->destroyed = true;
    pthread_cond_signal(&stream->wake);
}

void context_destroy_streams(CUcontext context)
{
    for (CUstream stream = context->streams; stream; stream = stream->next)
        destroy(stream);
    context->null_stream = NULL;
}

CUresult cuStreamCreate(CUstream *phStream, unsigned Flags)
{
    ENTER(NEED_CONTEXT);
    return create_counted(Flags, phStream);
}

CUresult cuStreamCreateWithPriority(CUstream *phStream, unsigned flags, int priority)
{
    ENTER(NEED_CONTEXT);
    (void)priority; /* it orders kernels, never copies */
    return create_counted(flags, phStream);
}

CUresult cuStreamDestroy(CUstream hStream)
{
    ENTER(NEED_INIT);
    if (is_default(hStream))
        return CUDA_ERROR_INVALID_HANDLE;
    TRY(stream_resolve(&hStream));
    hStream->context->objects--;
    destroy(hStream);
    return process.fault;
}

CUresult cuStreamGetCtx(CUstream hStream, CUcontext *pctx)
{
    ENTER(NEED_INIT);
    TRY(stream_find(&hStream));
    *pctx = hStream->context;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetId(CUstream hStream, unsigned long long *streamId)
{
    ENTER(NEED_INIT);
    TRY(stream_find(&hStream));
    TRY(capture_forbids(hStream));
    *streamId = hStream->id;
    return CUDA_SUCCESS;
}

/* The legacy stream is busy while any blocking stream is. */
static bool is_busy(CUstream stream)
{
    if (stream == stream->context->null_stream)
        for (CUstream other = stream->context->streams; other; other = other->next)
            if (other->blocking && other->head)
                return true;
    return stream->head;
}

CUresult cuStreamQuery(CUstream hStream)
{
    ENTER(NEED_NO_FAULT);
    TRY(stream_resolve(&hStream));
    TRY(capture_forbids(hStream));
    return is_busy(hStream) ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream hStream)
{
    ENTER(NEED_NO_FAULT);
    TRY(stream_resolve(&hStream));
    TRY(capture_forbids(hStream));
    if (hStream == hStream->context->null_stream)
        return point_wait(stream_submit_wait(hStream, (struct point){0})) ?: call.late;
    return point_wait(end_of(hStream)) ?: call.late;
}
