/* Steps and helpers that several probes use. */
#include "tests/gpu/probes/probe.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define POSIX_FD CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

const struct cuda_driver *cuda;

void must(CUresult result, const char *call)
{
    if (result)
        give_up("%s failed with %s", call, cuda_error_name(result));
}

int device_attribute(CUdevice_attribute attribute)
{
    int value;
    MUST(cuDeviceGetAttribute(&value, attribute, 0));
    return value;
}

CUstream new_stream(void)
{
    CUstream stream;
    MUST(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    return stream;
}

void *new_pinned(size_t size)
{
    void *memory;
    MUST(cuMemHostAlloc(&memory, size, CU_MEMHOSTALLOC_DEVICEMAP));
    return memset(memory, 0, size);
}

CUdeviceptr device_alias(void *pinned)
{
    CUdeviceptr alias;
    MUST(cuMemHostGetDevicePointer(&alias, pinned, 0));
    return alias;
}

static CUdeviceptr filled(CUdeviceptr address, size_t size)
{
    MUST(cuMemsetD8(address, PATTERN, size));
    MUST(cuCtxSynchronize());
    return address;
}

CUdeviceptr new_legacy(size_t size)
{
    CUdeviceptr address;
    MUST(cuMemAlloc(&address, size));
    return filled(address, size);
}

/* Takes over the handle. */
static CUresult map_handle(CUmemGenericAllocationHandle handle, size_t size, CUdeviceptr *address)
{
    CUmemAccessDesc access = {.location.type = CU_MEM_LOCATION_TYPE_DEVICE,
                              .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    MUST(cuMemAddressReserve(address, size, 0, 0, 0));
    CUresult result = cuda->cuMemMap(*address, size, 0, handle, 0);
    MUST(cuMemRelease(handle));
    return result ? result : cuda->cuMemSetAccess(*address, size, &access, 1);
}

CUdeviceptr new_vmm(size_t size, bool rdma_capable)
{
    CUmemAllocationProp properties = {
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = POSIX_FD,
        .location.type = CU_MEM_LOCATION_TYPE_DEVICE,
        .allocFlags.gpuDirectRDMACapable =
            rdma_capable && device_attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED),
    };
    CUmemGenericAllocationHandle handle;
    CUdeviceptr address;
    MUST(cuMemCreate(&handle, size, &properties, 0));
    must(map_handle(handle, size, &address), "mapping new memory");
    return filled(address, size);
}

const char *read_back(CUdeviceptr address, size_t size)
{
    uint8_t *bytes = calloc(1, size);
    if (!bytes)
        give_up("out of memory");
    CUresult result = cuda->cuMemcpyDtoH(bytes, address, size);
    bool intact = bytes[0] == PATTERN && memcmp(bytes, bytes + 1, size - 1) == 0;
    free(bytes);
    if (result)
        return cuda_error_name(result);
    return intact ? "works" : "has wrong bytes";
}

static int compare(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left;
    uint64_t b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

double median_us(uint64_t *nanoseconds, size_t count)
{
    qsort(nanoseconds, count, sizeof *nanoseconds, compare);
    uint64_t median = nanoseconds[count / 2];
    return (double)median / MICROSECOND;
}

void export_memory(struct box *box)
{
    if (box->kind == LEGACY) {
        box->address = new_legacy(box->size);
        MUST(cuIpcGetMemHandle(&box->handle, box->address));
        return;
    }
    CUmemGenericAllocationHandle handle;
    box->address = new_vmm(box->size, true);
    MUST(cuMemRetainAllocationHandle(&handle, (void *)box->address));
    MUST(cuMemExportToShareableHandle(&box->fd, handle, POSIX_FD, 0));
    MUST(cuMemRelease(handle));
}

void import_memory(struct box *box)
{
    if (box->kind == LEGACY) {
        box->result =
            cuda->cuIpcOpenMemHandle(&box->address, box->handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
        return;
    }
    CUmemGenericAllocationHandle handle;
    box->result = cuda->cuMemImportFromShareableHandle(&handle, (void *)(intptr_t)box->fd, POSIX_FD);
    close(box->fd);
    box->fd = -1;
    if (!box->result)
        box->result = map_handle(handle, box->size, &box->address);
}

static CUresult unmap(const struct box *box)
{
    CUresult result = cuda->cuMemUnmap(box->address, box->size);
    return result ? result : cuda->cuMemAddressFree(box->address, box->size);
}

void free_export(struct box *box)
{
    box->result = box->kind == LEGACY ? cuda->cuMemFree(box->address) : unmap(box);
}

void close_import(struct box *box)
{
    box->result = box->kind == LEGACY ? cuda->cuIpcCloseMemHandle(box->address) : unmap(box);
}

void report_import(struct box *box)
{
    import_memory(box);
    printf("%s: %s\n", box->label,
           box->result ? cuda_error_name(box->result) : read_back(box->address, box->size));
    if (!box->result)
        close_import(box);
}

void free_bytes(struct box *box)
{
    size_t available;
    size_t total;
    MUST(cuMemGetInfo(&available, &total));
    box->value = available;
}
