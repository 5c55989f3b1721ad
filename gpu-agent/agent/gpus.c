#include "gpu-agent/agent/gpus.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* As nvidia-smi writes it. */
static void format_uuid(char text[48], const uint8_t uuid[16])
{
    text += sprintf(text, "GPU");
    for (int i = 0; i < 16; i++)
        text += sprintf(text, "%s%02x", i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-" : "", uuid[i]);
}

static CUresult describe(const struct cuda_driver *cuda, int ordinal, struct gpu *gpu)
{
    gpu->ordinal = ordinal;
    CUresult result = cuda->cuDeviceGet(&gpu->device, ordinal);
    if (!result)
        result = cuda->cuDeviceGetUuid(&gpu->uuid, gpu->device);
    if (result)
        return result;
    format_uuid(gpu->uuid_text, (const uint8_t *)gpu->uuid.bytes);
    cuda->cuDeviceGetName(gpu->name, sizeof(gpu->name) - 1, gpu->device);
    cuda->cuDeviceGetPCIBusId(gpu->pci, sizeof(gpu->pci) - 1, gpu->device);
    return CUDA_SUCCESS;
}

int gpus_discover(struct gpus *gpus, struct failure *failure)
{
    const char *problem = cuda_driver_problem();
    int count = 0;
    if (problem)
        return failure_set(failure, CAUSE_GPU_FAILED, "the daemon has no GPU: %s", problem);
    const struct cuda_driver *cuda = cuda_driver();
    CUresult result = cuda->cuDeviceGetCount(&count);
    if (!result && !count)
        result = CUDA_ERROR_NO_DEVICE;
    struct gpu *all = result ? NULL : calloc(count, sizeof(*all));
    if (!result && !all)
        result = CUDA_ERROR_OUT_OF_MEMORY;
    for (int i = 0; i < count && !result; i++)
        result = describe(cuda, i, &all[i]);
    if (result) {
        free(all);
        return failure_set(failure, CAUSE_GPU_FAILED,
                           "the daemon has no GPU (%s); check nvidia-smi and its CUDA_VISIBLE_DEVICES",
                           cuda_error_name(result));
    }
    *gpus = (struct gpus){cuda, all, count};
    return 0;
}

struct gpu *gpus_find(const struct gpus *gpus, ProtobufCBinaryData uuid, struct failure *failure)
{
    char text[48] = "the GPU";
    if (uuid.len == sizeof(CUuuid)) {
        for (int i = 0; i < gpus->count; i++)
            if (!memcmp(uuid.data, gpus->all[i].uuid.bytes, uuid.len))
                return &gpus->all[i];
        format_uuid(text, uuid.data);
    }
    failure_set(failure, CAUSE_GPU_FAILED,
                "the daemon does not see %s; check its CUDA_VISIBLE_DEVICES and its container's devices",
                text);
    return NULL;
}

/* Exiting is also what stops the copies that may still be running. */
void exit_if_ruined(CUresult result)
{
    if (!result)
        return;
    fprintf(stderr, "gpurdma-agent: CUDA is unusable after %s, so the agent exits; see dmesg for an Xid\n",
            cuda_error_name(result));
    _exit(1);
}

static bool is_fault(CUresult result)
{
    return result == CUDA_ERROR_ECC_UNCORRECTABLE || result == CUDA_ERROR_ILLEGAL_ADDRESS ||
           result == CUDA_ERROR_LAUNCH_TIMEOUT ||
           (result >= CUDA_ERROR_HARDWARE_STACK_ERROR && result <= CUDA_ERROR_LAUNCH_FAILED);
}

/* Copies would show a fault, but none comes while every import fails. A bad export can give any other code,
 * so for those the contexts are asked. */
void gpus_check_health(const struct gpus *gpus, CUresult result)
{
    if (is_fault(result))
        exit_if_ruined(result);
    for (int i = 0; i < gpus->count; i++) {
        if (!gpus->all[i].open)
            continue;
        result =
            gpus->cuda->cuCtxSetCurrent(gpus->all[i].context) ?: gpus->cuda->cuStreamQuery(CU_STREAM_LEGACY);
        exit_if_ruined(result == CUDA_ERROR_NOT_READY ? CUDA_SUCCESS : result);
    }
}

void gpu_note_no_peer_access(struct gpu *gpu, CUresult result)
{
    if (!result || gpu->lacks_peer_access)
        return;
    gpu->lacks_peer_access = true;
    fprintf(stderr,
            "gpurdma-agent: %s gets no access to another GPU (%s), so copies between them go through host "
            "memory; check nvidia-smi topo -p2p r\n",
            gpu->uuid_text, cuda_error_name(result));
}

bool gpu_can_reach(const struct gpus *gpus, const struct gpu *gpu, const struct gpu *peer)
{
    int can = 0;
    return gpu != peer && !gpus->cuda->cuDeviceCanAccessPeer(&can, gpu->device, peer->device) && can;
}

/* Without it the driver copies between the two through host memory, so a failure costs only speed. */
static void reach(const struct gpus *gpus, struct gpu *gpu, const struct gpu *peer)
{
    if (!gpu_can_reach(gpus, gpu, peer))
        return;
    CUresult result =
        gpus->cuda->cuCtxSetCurrent(gpu->context) ?: gpus->cuda->cuCtxEnablePeerAccess(peer->context, 0);
    gpu_note_no_peer_access(gpu, result);
}

static CUresult open_lanes(const struct cuda_driver *cuda, struct gpu *gpu)
{
    int least = 0, greatest = 0;
    CUresult result = cuda->cuCtxSetCurrent(gpu->context);
    if (!result)
        result = cuda->cuCtxGetStreamPriorityRange(&least, &greatest);
    for (int direction = 0; direction < DIRECTION_COUNT; direction++)
        for (int priority = 0; priority < PRIORITY_COUNT && !result; priority++)
            result = lane_open(&gpu->lanes[direction][priority], cuda, gpu->context,
                               least + (greatest - least) * priority / PRIORITY_URGENT);
    for (int direction = 0; direction < GPU_TO_GPU; direction++)
        for (int priority = 0; priority < PRIORITY_COUNT && !result; priority++)
            result = lane_open(&gpu->plain_lanes[direction][priority], cuda, gpu->context, greatest);
    return result;
}

static void open_packer(struct gpu *gpu)
{
    const char *problem =
        packer_open(&gpu->packer, (struct lane *)gpu->lanes, (size_t)DIRECTION_COUNT * PRIORITY_COUNT);
    if (problem)
        fprintf(stderr,
                "gpurdma-agent: no kernels on %s (%s), so small pieces are copied one by one, which is slow; "
                "build with an nvcc that is no newer than the driver, and leave 64 MiB of the GPU free\n",
                gpu->uuid_text, problem);
}

int gpu_open(const struct gpus *gpus, struct gpu *gpu, struct failure *failure)
{
    const struct cuda_driver *cuda = gpus->cuda;
    CUresult result = cuda->cuDevicePrimaryCtxRetain(&gpu->context, gpu->device);
    if (!result && (result = open_lanes(cuda, gpu))) {
        cuda->cuCtxSetCurrent(NULL);
        cuda->cuDevicePrimaryCtxRelease(gpu->device); /* the lanes go with the context */
    }
    if (result) {
        gpus_check_health(gpus, result);
        return failure_set(failure, CAUSE_GPU_FAILED, "the daemon's agent gets no context on %s (%s); %s",
                           gpu->uuid_text, cuda_error_name(result),
                           result == CUDA_ERROR_OUT_OF_MEMORY
                               ? "leave about 600 MiB of the GPU's memory free"
                               : "check that nvidia-smi shows the compute mode Default");
    }
    open_packer(gpu);
    for (int i = 0; i < gpus->count; i++) {
        if (gpus->all[i].open) {
            reach(gpus, gpu, &gpus->all[i]);
            reach(gpus, &gpus->all[i], gpu);
        }
    }
    __atomic_store_n(&gpu->open, true, __ATOMIC_RELEASE); /* the copier takes no lock */
    return 0;
}
