/* Streams: a queue of work and a thread that runs it late. A new kind of work is a struct and a run function.
 */
#pragma once

#include "tests/cuda/double.h"

/* The first field of an allocate()d struct, which the stream frees. */
struct work {
    /* Called with the process lock, which it drops while it is slow. Skipped once the process has faulted. */
    void (*run)(struct work *work);
    struct work *next;
    uint64_t due_us;
};

struct CUstream_st {
    uint64_t magic;
    CUcontext context;
    CUstream next;
    uint64_t id;
    CUgraph capture; /* or NULL */
    bool blocking, destroyed;
    struct work *head, **tail;
    uint64_t submitted, finished;
    pthread_cond_t wake;
};

/* Reached once the stream has finished that much work. */
struct point {
    CUstream stream;
    uint64_t count;
};

/* Checks a caller's handle, and turns the default streams into the current context's. */
CUresult stream_find(CUstream *stream);
/* The same for a call that uses the stream, which a capture may forbid. */
CUresult stream_resolve(CUstream *stream);
struct point stream_submit(CUstream stream, struct work *work);
/* Submits work that only waits for the point. */
struct point stream_submit_wait(CUstream stream, struct point point);
bool point_is_reached(struct point point);
CUresult point_wait(struct point point);
/* Whether the switches ask that this copy, memset or kernel fault. */
bool should_fault(void);
void context_drain(CUcontext context);
void context_destroy_streams(CUcontext context);

#if CUDA_VERSION >= 12080
CUresult cuMemcpyBatchAsync_12080(CUdeviceptr *dsts, CUdeviceptr *srcs, size_t *sizes, size_t count,
                                  CUmemcpyAttributes *attrs, size_t *attrIdxs, size_t numAttrs,
                                  size_t *failIdx, CUstream hStream);
#endif
