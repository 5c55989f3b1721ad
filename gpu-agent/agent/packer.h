/* Copies by kernel: the kernels and the memory that a GPU needs for them, and their ways through a lane. */
#pragma once

#include "gpu-agent/agent/launch.h"

#define PACKER_STEPS 4U /* in flight on a lane */

struct copy;
struct lane;

/* One GPU's. Tables go up on a stream of their own, while the kernel before theirs still runs. */
struct packer {
    CUfunction kernels[KERNEL_COUNT];
    CUstream uploads;
    CUevent handover; /* a wait takes the event as it is then, so one serves all streams */
};

/* One lane's. Each step in flight has its part of the tables; the stream's order guards the scratch. */
struct workspace {
    const struct packer *packer; /* NULL without kernels */
    char *host_tables;
    CUdeviceptr tables, scratch;
    unsigned steps_begun, steps_ended;
};

/* In the context, which is current; slow. Gives the lanes their workspaces, or returns why it cannot. */
const char *packer_open(struct packer *packer, struct lane *lanes, size_t lane_count);

/* Whether kernels can do the copy on this lane, whose context is current. If a kernel is to
 * touch host memory, that side gets the address by which the GPU knows it. */
bool packer_accepts(const struct lane *lane, struct copy *copy);
/* Queues one step: some of the first waiting copy's bytes, and perhaps copies that continue it. It advances
 * their cursors. Whatever it has queued, even if it fails, ends before the lane's next event. */
CUresult packer_queue(struct lane *lane);

static inline bool workspace_has_room(const struct workspace *workspace)
{
    return workspace->steps_begun - workspace->steps_ended < PACKER_STEPS;
}
