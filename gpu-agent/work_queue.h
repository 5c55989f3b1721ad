/* The inside of a struct gpu_work. Private to this folder. */
#pragma once

#include "gpu-agent/kernels/reduce.h"
#include "gpu-agent/memory.h"
#include "gpu-agent/work.h"

#define REDUCE_KERNEL_NUMBER(name, data, sum) KERNEL_##name,
enum { REDUCE_KERNELS(REDUCE_KERNEL_NUMBER) REDUCE_KERNEL_COUNT };

struct gpu_work {
    struct gpu_memory *home; /* holds the context and the stream, and no memory */
    CUmodule module;
    CUresult no_kernels; /* why they are not loaded */
    CUfunction kernels[REDUCE_KERNEL_COUNT];
    unsigned blocks_max;
    uint32_t *word; /* pinned: the stream writes the low half of each mark there */
    CUdeviceptr word_on_gpu;
    uint64_t queued, marked, reached; /* counts of reductions and copies */
    uint64_t checked_at;              /* when the stream was last asked for a fault */
    CUresult fault;
};

/* `what` goes after "cannot". */
int work_fail(const struct gpu_work *work, struct failure *failure, const char *what, CUresult result);

/* Evaluates a CUresult with the queue's context current. */
#define IN_CONTEXT(work, call)                                                                               \
    ({                                                                                                       \
        CUresult in_context = memory_enter((work)->home);                                                    \
        if (!in_context) {                                                                                   \
            in_context = (call);                                                                             \
            memory_leave((work)->home);                                                                      \
        }                                                                                                    \
        in_context;                                                                                          \
    })
