/* Initialisation, and the GPUs that this process sees. */
#include "tests/cuda/memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

CUresult cuDriverGetVersion(int *driverVersion)
{
    *driverVersion = (int)settings()->version;
    return CUDA_SUCCESS;
}

static void list_devices(const char *list)
{
    for (char *end; *list; list = end + (*end == ',')) {
        long gpu = strtol(list, &end, 10);
        if (end == list || gpu < 0 || gpu >= settings()->gpus || ordinal_of((int)gpu) >= 0)
            die("CUDA_DOUBLE_VISIBLE must list distinct GPUs below CUDA_DOUBLE_GPUS, as in 1,0");
        process.gpu_of[process.devices++] = (int)gpu;
    }
}

static void find_devices(void)
{
    const char *real_switch = getenv("CUDA_VISIBLE_DEVICES");
    if (real_switch && (!*real_switch || *real_switch == '-'))
        return;
    if (settings()->visible) {
        list_devices(settings()->visible);
        return;
    }
    process.devices = (int)settings()->gpus;
    for (int i = 0; i < process.devices; i++)
        process.gpu_of[i] = (i + getpid()) % process.devices;
}

static void mark_forked(void)
{
    process.forked = true;
}

CUresult cuInit(unsigned Flags)
{
    ENTER(NEED_NOTHING);
    if (Flags)
        return CUDA_ERROR_INVALID_VALUE;
    if (process.initialised)
        return CUDA_SUCCESS;
    find_devices();
    if (!process.devices)
        return CUDA_ERROR_NO_DEVICE;
    for (int gpu = 0; gpu < MAX_GPUS; gpu++)
        process.contexts[gpu].gpu = gpu;
    process.id = random_id();
    arena_reserve();
    pthread_atfork(NULL, NULL, mark_forked);
    process.initialised = true;
    return CUDA_SUCCESS;
}

bool device_is_valid(CUdevice device)
{
    return device >= 0 && device < process.devices;
}

CUdevice ordinal_of(int gpu)
{
    for (CUdevice device = 0; device < process.devices; device++)
        if (process.gpu_of[device] == gpu)
            return device;
    return -1;
}

CUresult cuDeviceGetCount(int *count)
{
    ENTER(NEED_INIT);
    *count = process.devices;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    ENTER(NEED_INIT);
    if (!device_is_valid(ordinal))
        return CUDA_ERROR_INVALID_DEVICE;
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int len, CUdevice dev)
{
    ENTER(NEED_INIT);
    if (!device_is_valid(dev))
        return CUDA_ERROR_INVALID_DEVICE;
    if (len <= 0)
        return CUDA_ERROR_INVALID_VALUE;
    snprintf(name, (size_t)len, "CUDA double");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice dev)
{
    ENTER(NEED_INIT);
    if (!device_is_valid(dev))
        return CUDA_ERROR_INVALID_DEVICE;
    /* The NUL and the high bit catch code that takes a UUID for text. */
    *uuid = (CUuuid){{'\xd0', '\0', 'c', 'u', 'd', 'a', '-', 'd', 'o', 'u', 'b', 'l', 'e'}};
    uuid->bytes[15] = (char)process.gpu_of[dev];
    return CUDA_SUCCESS;
}

static int pci_bus(CUdevice device)
{
    return 0xd0 + process.gpu_of[device];
}

CUresult cuDeviceGetPCIBusId(char *pciBusId, int len, CUdevice dev)
{
    ENTER(NEED_INIT);
    if (!device_is_valid(dev))
        return CUDA_ERROR_INVALID_DEVICE;
    if (len <= 0)
        return CUDA_ERROR_INVALID_VALUE;
    snprintf(pciBusId, (size_t)len, "0000:%02X:00.0", pci_bus(dev));
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice dev)
{
    ENTER(NEED_INIT);
    if (!device_is_valid(dev))
        return CUDA_ERROR_INVALID_DEVICE;
    *bytes = (size_t)settings()->memory_mib * MIB;
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *canAccessPeer, CUdevice dev, CUdevice peerDev)
{
    ENTER(NEED_INIT);
    if (!device_is_valid(dev) || !device_is_valid(peerDev))
        return CUDA_ERROR_INVALID_DEVICE;
    *canAccessPeer = dev != peerDev && settings()->peer;
    return CUDA_SUCCESS;
}

static int default_attribute(CUdevice_attribute attribute)
{
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        return 8;
    case CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT:
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        return 2;
    case CU_DEVICE_ATTRIBUTE_MAX_PITCH:
        return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE:
        return settings()->exclusive ? CU_COMPUTEMODE_EXCLUSIVE_PROCESS : CU_COMPUTEMODE_DEFAULT;
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
        return settings()->dmabuf != 0;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
        return settings()->vmm != 0;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS:
    case CU_DEVICE_ATTRIBUTE_CAN_USE_STREAM_WAIT_VALUE_NOR:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS: /* the HOST option */
        return 1;
    default:
        return 0;
    }
}

int attribute_of(CUdevice_attribute attribute)
{
    char name[16];
    int length = snprintf(name, sizeof name, "%d", (int)attribute);
    const char *entry = list_lookup(settings()->attributes, name, (size_t)length);
    if (entry && *entry != '=')
        die("CUDA_DOUBLE_ATTRIBUTES must be a list of NUMBER=VALUE");
    return entry ? (int)strtol(entry + 1, NULL, 10) : default_attribute(attribute);
}

CUresult cuDeviceGetAttribute(int *pi, CUdevice_attribute attrib, CUdevice dev)
{
    ENTER(NEED_INIT);
    if (!device_is_valid(dev))
        return CUDA_ERROR_INVALID_DEVICE;
    if (attrib < 1 || attrib >= CU_DEVICE_ATTRIBUTE_MAX)
        return CUDA_ERROR_INVALID_VALUE;
    *pi = attrib == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID ? pci_bus(dev) : attribute_of(attrib);
    return CUDA_SUCCESS;
}
