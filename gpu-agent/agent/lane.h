/* A stream, and the copies that run on it in order. */
#pragma once

#include "gpu-agent/agent/packer.h"
#include "proto/list.h"

#define LANE_MARKS 32U

struct copy {
    struct list link;
    struct copy_side dst, src;
    struct copy_side *host_side;    /* one of the two, or NULL */
    CUcontext context;              /* the GPU's; between two, the destination's */
    const struct lane *source_lane; /* between two GPUs, the source's; else NULL */
    bool mergeable;                 /* it may end together with its neighbours */
    bool plain;                     /* no batch either, which may take the GPU's cores */
    bool by_kernel, begun;
    unsigned kernels; /* launched for it */
    CUresult result;
};

/* An event after some pieces. */
struct mark {
    CUevent event;
    unsigned pieces;
    unsigned ends;  /* how many copies have ended by then */
    bool ends_step; /* of the workspace */
};

struct lane {
    struct list link; /* the copier's */
    const struct cuda_driver *cuda;
    CUcontext context;
    CUstream stream;
    struct list waiting, queued; /* copies with pieces left, and without */
    struct mark marks[LANE_MARKS];
    unsigned marks_set, marks_passed;
    unsigned pieces; /* on the stream */
    struct workspace workspace;
};

/* In the context, which is current. */
CUresult lane_open(struct lane *lane, const struct cuda_driver *cuda, CUcontext context, int priority);
/* Queues what fits, and moves the copies that have ended to the list. It does not wait. After an error the
 * context is ruined, and nobody knows what is still running. */
CUresult lane_advance(struct lane *lane, struct list *ended);

static inline bool lane_is_idle(const struct lane *lane)
{
    return list_empty(&lane->waiting) && list_empty(&lane->queued);
}
