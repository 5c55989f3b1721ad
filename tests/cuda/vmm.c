/* Virtual memory management. A shareable handle is the backing's memfd, with a trailer that describes it. */
#include "tests/cuda/memory.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#define TRAILER_MAGIC 0x314d4d5641444443ULL

struct trailer {
    uint64_t magic;
    int64_t gpu;
    CUmemAllocationProp properties;
};

static CUresult check_properties(const CUmemAllocationProp *properties)
{
    if (!attribute_of(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED))
        return CUDA_ERROR_NOT_SUPPORTED;
    if (properties->type != CU_MEM_ALLOCATION_TYPE_PINNED ||
        properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE)
        return CUDA_ERROR_INVALID_VALUE;
    return device_is_valid(properties->location.id) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *prop,
                                       CUmemAllocationGranularity_flags option)
{
    ENTER(NEED_INIT);
    TRY(check_properties(prop));
    if (option > CU_MEM_ALLOC_GRANULARITY_RECOMMENDED)
        return CUDA_ERROR_INVALID_VALUE;
    *granularity = GRANULE;
    return CUDA_SUCCESS;
}

static CUmemGenericAllocationHandle new_handle(struct backing *backing)
{
    backing->handles++;
    return (uintptr_t)backing;
}

static CUresult resolve_handle(CUmemGenericAllocationHandle handle, struct backing **backing)
{
    *backing = intervals_find(&backings, handle);
    if (*backing && (*backing)->handles)
        return CUDA_SUCCESS;
    violation("allocation handle %#llx was used after its last cuMemRelease", handle);
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *prop,
                     unsigned long long flags)
{
    ENTER(NEED_NO_FAULT);
    TRY(check_properties(prop));
    if (!size || size % GRANULE || flags)
        return CUDA_ERROR_INVALID_VALUE;
    bool fds = attribute_of(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
    if (prop->requestedHandleTypes & ~(fds ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : 0))
        return CUDA_ERROR_NOT_SUPPORTED;
    if (prop->allocFlags.gpuDirectRDMACapable &&
        !attribute_of(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED))
        return CUDA_ERROR_INVALID_DEVICE;

    struct backing *backing;
    TRY(backing_create(process.gpu_of[prop->location.id], size, &backing));
    struct trailer trailer = {TRAILER_MAGIC, backing->gpu, *prop};
    if (pwrite(backing->fd, &trailer, sizeof trailer, (off_t)size) != sizeof trailer) {
        backing_collect(backing);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    backing->properties = *prop;
    poison(backing->bytes, size);
    *handle = new_handle(backing);
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    ENTER(NEED_INIT);
    struct backing *backing;
    TRY(resolve_handle(handle, &backing));
    backing->handles--;
    backing_collect(backing);
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *addr)
{
    ENTER(NEED_NO_FAULT);
    struct range *range = intervals_find(&ranges, (uintptr_t)addr);
    if (!range || range->kind != RANGE_VMM)
        return CUDA_ERROR_INVALID_VALUE;
    *handle = new_handle(range->backing);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *prop,
                                                CUmemGenericAllocationHandle handle)
{
    ENTER(NEED_INIT);
    struct backing *backing;
    TRY(resolve_handle(handle, &backing));
    *prop = backing->properties;
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *shareableHandle, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType handleType, unsigned long long flags)
{
    ENTER(NEED_NO_FAULT);
    struct backing *backing;
    TRY(resolve_handle(handle, &backing));
    if (flags || handleType != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR ||
        !(backing->properties.requestedHandleTypes & handleType) || backing->fd < 0)
        return CUDA_ERROR_INVALID_VALUE;
    int fd = fcntl(backing->fd, F_DUPFD_CLOEXEC, 0);
    if (fd < 0)
        return CUDA_ERROR_OPERATING_SYSTEM;
    *(int *)shareableHandle = fd;
    return CUDA_SUCCESS;
}

/* Returns the allocation's size, or 0 if fd is not a shareable handle. */
static size_t read_trailer(int fd, struct trailer *trailer)
{
    struct stat status;
    if (fstat(fd, &status) || status.st_size % GRANULE != sizeof *trailer)
        return 0;
    off_t size = status.st_size - (off_t)sizeof *trailer;
    return pread(fd, trailer, sizeof *trailer, size) == sizeof *trailer && trailer->magic == TRAILER_MAGIC
               ? (size_t)size
               : 0;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *osHandle,
                                        CUmemAllocationHandleType shHandleType)
{
    ENTER(NEED_NO_FAULT);
    if (!attribute_of(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED))
        return CUDA_ERROR_NOT_SUPPORTED;
    if (shHandleType != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || (uintptr_t)osHandle > INT32_MAX)
        return CUDA_ERROR_INVALID_VALUE;
    int fd = (int)(uintptr_t)osHandle;
    struct trailer trailer;
    size_t size = read_trailer(fd, &trailer);
    if (!size)
        return CUDA_ERROR_INVALID_VALUE;
    if (ordinal_of((int)trailer.gpu) < 0)
        return CUDA_ERROR_INVALID_DEVICE;

    struct backing *backing;
    TRY(backing_import(fd, (int)trailer.gpu, size, &backing));
    backing->properties = trailer.properties;
    backing->properties.location.id = ordinal_of(backing->gpu);
    *handle = new_handle(backing);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *ptr, size_t size, size_t alignment, CUdeviceptr addr,
                             unsigned long long flags)
{
    ENTER(NEED_NO_FAULT);
    if (!size || size % GRANULE || addr % GRANULE || alignment & (alignment - 1) || flags)
        return CUDA_ERROR_INVALID_VALUE;
    struct span *span = span_create(size, alignment); /* addr is only a hint */
    if (!span)
        return CUDA_ERROR_OUT_OF_MEMORY;
    span->reservation = true;
    *ptr = span->at.start;
    return CUDA_SUCCESS;
}

static struct span *reservation_around(CUdeviceptr address, size_t size)
{
    struct span *span = intervals_find(&spans, address);
    return span && span->reservation && size && size <= span->at.end - address ? span : NULL;
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size)
{
    ENTER(NEED_INIT);
    struct span *span = reservation_around(ptr, size);
    if (!span || size != span->at.end - span->at.start || intervals_overlap(&ranges, ptr, ptr + size))
        return CUDA_ERROR_INVALID_VALUE;
    span_destroy(span);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags)
{
    ENTER(NEED_NO_FAULT);
    struct backing *backing;
    TRY(resolve_handle(handle, &backing));
    if (flags || ptr % GRANULE || size % GRANULE || size > backing->size || !reservation_around(ptr, size) ||
        intervals_overlap(&ranges, ptr, ptr + size))
        return CUDA_ERROR_INVALID_VALUE;
    if (offset || size < backing->size)
        return CUDA_ERROR_NOT_SUPPORTED;
    view_map(ptr, backing);
    struct range *range = range_create(RANGE_VMM, ptr, size, NULL);
    range->gpu = backing->gpu;
    range->backing = backing;
    backing->mappings++;
    return CUDA_SUCCESS;
}

static bool is_whole_mappings(CUdeviceptr address, size_t size)
{
    uint64_t at = address;
    while (at - address < size) {
        struct range *range = intervals_find(&ranges, at);
        if (!range || range->kind != RANGE_VMM || range->at.start != at)
            return false;
        at = range->at.end;
    }
    return size && at - address == size;
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t size)
{
    ENTER(NEED_INIT);
    if (!is_whole_mappings(ptr, size))
        return CUDA_ERROR_INVALID_VALUE;
    for (struct range *range; (range = intervals_overlap(&ranges, ptr, ptr + size));)
        range_destroy(range);
    return CUDA_SUCCESS;
}

static CUresult set_access(struct range *range, const CUmemAccessDesc *access)
{
    if (access->location.type != CU_MEM_LOCATION_TYPE_DEVICE)
        return CUDA_ERROR_INVALID_VALUE;
    if (!device_is_valid(access->location.id))
        return CUDA_ERROR_INVALID_DEVICE;
    int gpu = process.gpu_of[access->location.id];
    if (gpu != range->gpu && !settings()->peer)
        return CUDA_ERROR_INVALID_DEVICE;
    range->access[gpu] = access->flags;
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc *desc, size_t count)
{
    ENTER(NEED_NO_FAULT);
    if (!count || !is_whole_mappings(ptr, size))
        return CUDA_ERROR_INVALID_VALUE;
    uint64_t at = ptr;
    for (struct range *range; (range = intervals_overlap(&ranges, at, ptr + size)); at = range->at.end)
        for (size_t i = 0; i < count; i++)
            TRY(set_access(range, &desc[i]));
    return CUDA_SUCCESS;
}
