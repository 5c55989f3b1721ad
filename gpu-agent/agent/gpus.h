/* The GPUs that the agent sees. A GPU's number is its ordinal here; it gets a context at its first import. */
#pragma once

#include "gpu-agent/agent/lane.h"
#include "proto/agent.pb-c.h"

enum direction { HOST_TO_GPU, GPU_TO_HOST, GPU_TO_GPU, DIRECTION_COUNT };

struct gpu {
    int ordinal;
    CUdevice device;
    CUuuid uuid;
    char uuid_text[48], name[128], pci[32];
    bool open; /* from then on the rest is there, and the lanes are the copier's */
    bool lacks_peer_access;
    CUcontext context;
    struct lane lanes[DIRECTION_COUNT][PRIORITY_COUNT];
    struct lane plain_lanes[GPU_TO_GPU][PRIORITY_COUNT]; /* never held up by a kernel */
    struct packer packer;
};

struct gpus {
    const struct cuda_driver *cuda;
    struct gpu *all;
    int count;
};

int gpus_discover(struct gpus *gpus, struct failure *failure);
struct gpu *gpus_find(const struct gpus *gpus, ProtobufCBinaryData uuid, struct failure *failure);
/* Makes the context and the lanes, loads the kernels, and lets it and the open GPUs reach each other. One
 * thread at a time. */
int gpu_open(const struct gpus *gpus, struct gpu *gpu, struct failure *failure);
/* Ends the process unless the result is a success, so that the daemon starts another. */
void exit_if_ruined(CUresult result);
/* After a call has failed with `result`: does that if CUDA's error is one that lasts. With gpu_open's lock.
 */
void gpus_check_health(const struct gpus *gpus, CUresult result);
/* Logs, once for a GPU, that its copies to others go through host memory. With gpu_open's lock. */
void gpu_note_no_peer_access(struct gpu *gpu, CUresult result);
bool gpu_can_reach(const struct gpus *gpus, const struct gpu *gpu, const struct gpu *peer);
