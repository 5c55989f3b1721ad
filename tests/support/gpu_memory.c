#include "tests/support/gpu_memory.h"

#include <stdlib.h>

#include "tests/support/check.h"

#ifdef HAVE_CUDA
#include "gpu-agent/driver.h"

/* Neither aligned nor within the first page, so a lost offset shows. */
#define INTERIOR_OFFSET (68 * KIB + 13)

struct gpu_memory {
    CUdeviceptr base;
    size_t chunk_size, chunks; /* 0 unless VMM */
};

const char *gpu_problem(void)
{
    return cuda_driver_problem();
}

void must_cuda_at(const char *file, int line, const char *call, int result)
{
    if (result != CUDA_SUCCESS)
        fail_at(file, line, "%s gave %s", call, cuda_error_name(result));
}

void gpu_enter(void)
{
    static CUcontext context;
    const struct cuda_driver *cuda = cuda_driver();
    if (!cuda)
        fail_because("%s", gpu_problem());
    if (!context) {
        CUdevice device;
        must_cuda(cuda->cuDeviceGet(&device, 0));
        must_cuda(cuda->cuDevicePrimaryCtxRetain(&context, device));
    }
    must_cuda(cuda->cuCtxPushCurrent(context));
}

void gpu_leave(void)
{
    CUcontext context;
    must_cuda(cuda_driver()->cuCtxPopCurrent(&context));
}

static CUmemAllocationProp exportable_on_device_0(const struct cuda_driver *cuda)
{
    int rdma = 0;
    must_cuda(
        cuda->cuDeviceGetAttribute(&rdma, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, 0));
    return (CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                 .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = 0},
                                 .allocFlags.gpuDirectRDMACapable = rdma};
}

/* Returns the offset at which even a small buffer crosses from the first chunk into the second. */
static size_t map_chunks(const struct cuda_driver *cuda, struct gpu_memory *memory, size_t size)
{
    CUmemAllocationProp properties = exportable_on_device_0(cuda);
    must_cuda(cuda->cuMemGetAllocationGranularity(&memory->chunk_size, &properties,
                                                  CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    size_t chunk = memory->chunk_size, offset = chunk - MIN(size / 2, INTERIOR_OFFSET);
    memory->chunks = howmany(offset + size, chunk);
    must_cuda(cuda->cuMemAddressReserve(&memory->base, memory->chunks * chunk, 0, 0, 0));
    for (size_t i = 0; i < memory->chunks; i++) {
        CUmemGenericAllocationHandle handle;
        must_cuda(cuda->cuMemCreate(&handle, chunk, &properties, 0));
        must_cuda(cuda->cuMemMap(memory->base + i * chunk, chunk, 0, handle, 0));
        must_cuda(cuda->cuMemRelease(handle));
    }
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    must_cuda(cuda->cuMemSetAccess(memory->base, memory->chunks * chunk, &access, 1));
    return offset;
}

struct gpu_memory *gpu_memory_new(enum memory kind, size_t size, uint8_t **address)
{
    gpu_enter();
    const struct cuda_driver *cuda = cuda_driver();
    struct gpu_memory *memory = must_alloc(sizeof(*memory));
    size_t offset = 0;
    if (kind == MEMORY_GPU_VMM) {
        offset = map_chunks(cuda, memory, size);
    } else if (kind == MEMORY_MANAGED) {
        must_cuda(cuda->cuMemAllocManaged(&memory->base, size, CU_MEM_ATTACH_GLOBAL));
    } else {
        offset = INTERIOR_OFFSET;
        must_cuda(cuda->cuMemAlloc(&memory->base, size + 2 * offset));
    }
    gpu_leave();
    *address = (uint8_t *)(memory->base + offset);
    return memory;
}

void gpu_memory_delete(struct gpu_memory *memory)
{
    const struct cuda_driver *cuda = cuda_driver();
    gpu_enter();
    for (size_t i = 0; i < memory->chunks; i++)
        must_cuda(cuda->cuMemUnmap(memory->base + i * memory->chunk_size, memory->chunk_size));
    if (memory->chunks)
        must_cuda(cuda->cuMemAddressFree(memory->base, memory->chunks * memory->chunk_size));
    else
        must_cuda(cuda->cuMemFree(memory->base));
    gpu_leave();
    free(memory);
}

void gpu_memory_copy(void *dst, const void *src, size_t size)
{
    gpu_enter();
    must_cuda(cuda_driver()->cuMemcpy((CUdeviceptr)dst, (CUdeviceptr)src, size));
    must_cuda(cuda_driver()->cuStreamSynchronize(NULL));
    gpu_leave();
}

#else

const char *gpu_problem(void)
{
    return "built without the CUDA Toolkit";
}

struct gpu_memory *gpu_memory_new(enum memory kind, size_t size, uint8_t **address)
{
    (void)kind, (void)size, (void)address;
    fail_because("%s", gpu_problem());
}

void gpu_memory_delete(struct gpu_memory *memory)
{
    (void)memory;
    fail_because("%s", gpu_problem());
}

void gpu_memory_copy(void *dst, const void *src, size_t size)
{
    (void)dst, (void)src, (void)size;
    fail_because("%s", gpu_problem());
}

#endif
