/* What device queues need of a GPU: a way for its kernels to host memory, and counters in its own. Calls
 * leave the thread's current context as it was. Errors are a negative errno and a failure. */
#pragma once

#include "proto/basics.h"
#include "proto/cause.h"

enum { QUEUE_RANGES = 2 };

struct queue_range {
    void *host; /* whole pages that nobody else registers with CUDA; NULL for none */
    size_t size;
    uint64_t on_gpu; /* set by queue_memory_new */
};

struct queue_memory;

/* The counters are zeroed. */
int queue_memory_new(int device, struct queue_range ranges[QUEUE_RANGES], size_t counter_bytes,
                     uint64_t *counters, struct queue_memory **memory, struct failure *failure);
/* Zeroes the first bytes of the counters. */
int queue_memory_clear(struct queue_memory *memory, size_t bytes, struct failure *failure);
/* Waits for the GPU's kernels. */
void queue_memory_free(struct queue_memory *memory);
