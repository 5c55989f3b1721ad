/* locate.h and shuttle.h for a build without the CUDA Toolkit. All memory is the host's, so no shuttle is
 * made. */
#include "gpu-agent/locate.h"
#include "gpu-agent/shuttle.h"

struct host_memory host_memory; /* from address 0 to the heap's end */

bool gpu_locate(const void *address, int *device)
{
    (void)address;
    *device = -1;
    return true;
}

bool gpu_find_allocation(void *address, size_t size, struct gpu_allocation *allocation)
{
    (void)address, (void)size, (void)allocation;
    return false;
}

struct gpu_shuttle *gpu_shuttle_new(int device)
{
    (void)device;
    return NULL;
}

void gpu_shuttle_free(struct gpu_shuttle *shuttle)
{
    (void)shuttle;
}

void *gpu_shuttle_slot(struct gpu_shuttle *shuttle, unsigned slot)
{
    (void)slot;
    return shuttle;
}

bool gpu_shuttle_start(struct gpu_shuttle *shuttle, unsigned slot, void *gpu, size_t bytes, bool to_gpu)
{
    (void)shuttle, (void)slot, (void)gpu, (void)bytes, (void)to_gpu;
    return false;
}

enum shuttle_state gpu_shuttle_check(struct gpu_shuttle *shuttle, unsigned slot, bool wait)
{
    (void)shuttle, (void)slot, (void)wait;
    return SHUTTLE_FAILED;
}
