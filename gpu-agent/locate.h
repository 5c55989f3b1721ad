/* What memory a pointer names, asked for each message. Nothing here loads or initialises CUDA. */
#pragma once

#include "proto/basics.h"

/* Sets *device to an ordinal, or to -1 for host memory, pinned or not. False if CUDA has failed. */
bool gpu_locate(const void *address, int *device);

/* The allocation that holds a range of GPU memory, or the run of chunks that does. */
struct gpu_allocation {
    void *address;
    size_t size;
    uint64_t id; /* another, once any of it has been freed or mapped anew */
};

/* False unless the whole range is GPU memory. */
bool gpu_find_allocation(void *address, size_t size, struct gpu_allocation *allocation);
