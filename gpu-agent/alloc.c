/* Allocating GPU memory for the daemon to reach.
 *
 * It is VMM memory where the device allows: its handle is a descriptor, which means the same to another user
 * and in another container, and a legacy IPC handle may not. */
#include "gpu-agent/memory.h"

static bool suits_vmm(const struct gpu_memory *memory)
{
    return memory_device_has(memory, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) &&
           memory_device_has(memory, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) &&
           (memory_device_has(memory, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) ||
            !memory_device_has(memory, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED));
}

static CUresult map_chunk(struct gpu_memory *memory, CUmemGenericAllocationHandle handle, size_t size)
{
    const struct cuda_driver *cuda = memory->cuda;
    CUresult result = cuda->cuMemAddressReserve(&memory->address, size, 0, 0, 0);
    if (result)
        return result;
    result = cuda->cuMemMap(memory->address, size, 0, handle, 0);
    if (result) {
        cuda->cuMemAddressFree(memory->address, size);
        return result;
    }
    memory->allocated = size;
    CUmemAccessDesc access = {.location = {CU_MEM_LOCATION_TYPE_DEVICE, memory->ordinal},
                              .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return cuda->cuMemSetAccess(memory->address, size, &access, 1);
}

static CUresult allocate_vmm(struct gpu_memory *memory)
{
    const struct cuda_driver *cuda = memory->cuda;
    CUmemAllocationProp properties = {
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        .location = {CU_MEM_LOCATION_TYPE_DEVICE, memory->ordinal},
        .allocFlags.gpuDirectRDMACapable =
            memory_device_has(memory, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED),
    };
    size_t unit;
    CUresult result =
        cuda->cuMemGetAllocationGranularity(&unit, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    if (result)
        return result;
    unit = MAX(unit, MEMORY_BLOCK_BYTES);
    size_t size = roundup(memory->size, unit);
    CUmemGenericAllocationHandle handle;
    result = cuda->cuMemCreate(&handle, size, &properties, 0);
    if (result)
        return result;
    memory->kind = MEMORY_VMM;
    result = map_chunk(memory, handle, size);
    cuda->cuMemRelease(handle); /* the mapping keeps the memory */
    return result;
}

static CUresult allocate_plain(struct gpu_memory *memory)
{
    size_t size = roundup(memory->size, MEMORY_BLOCK_BYTES);
    CUresult result = memory->cuda->cuMemAlloc(&memory->address, size);
    memory->kind = MEMORY_PLAIN;
    memory->allocated = result ? 0 : size;
    return result;
}

/* On a stream of its own, so as not to wait for the program's work. */
static CUresult zero(const struct gpu_memory *memory)
{
    const struct cuda_driver *cuda = memory->cuda;
    CUstream stream;
    CUresult result = cuda->cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING);
    if (result)
        return result;
    result = cuda->cuMemsetD8Async(memory->address, 0, memory->allocated, stream);
    if (!result)
        result = cuda->cuStreamSynchronize(stream);
    cuda->cuStreamDestroy(stream);
    return result;
}

static CUresult allocate(struct gpu_memory *memory)
{
    if (memory->size > PTRDIFF_MAX)
        return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = suits_vmm(memory) ? allocate_vmm(memory) : CUDA_ERROR_NOT_SUPPORTED;
    if (result && !memory->allocated)
        result = allocate_plain(memory);
    if (result)
        return result;
    memory_make_copies_synchronous(memory);
    return zero(memory);
}

int gpu_alloc(int device, size_t size, void **address, struct gpu_memory **memory, struct failure *failure)
{
    struct gpu_memory *made;
    int error = memory_check_device(device, failure);
    if (!error)
        error = memory_begin(device, NULL, &made, failure);
    if (error)
        return error;
    made->size = size;
    CUresult result = allocate(made);
    memory_leave(made);
    if (result) {
        gpu_memory_free(made);
        return failure_set(failure, result == CUDA_ERROR_OUT_OF_MEMORY ? CAUSE_NO_MEMORY : CAUSE_GPU_FAILED,
                           "cannot allocate %zu bytes on GPU %d (%s); check its free memory with nvidia-smi",
                           size, device, cuda_error_name(result));
    }
    *address = (void *)made->address;
    *memory = made;
    return 0;
}
