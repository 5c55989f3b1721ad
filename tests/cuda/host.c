/* Pinned host memory. */
#include "tests/cuda/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#define REGISTER_FLAGS                                                                                       \
    (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP | CU_MEMHOSTREGISTER_READ_ONLY)
#define ALLOC_FLAGS (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED)

static size_t page_offset(const void *address)
{
    return (uintptr_t)address % (size_t)getpagesize();
}

static int advise(char *address, size_t size, int advice)
{
    return madvise(address - page_offset(address), size + page_offset(address), advice);
}

CUresult cuMemHostRegister(void *p, size_t bytesize, unsigned Flags)
{
    ENTER(NEED_CONTEXT);
    uint64_t start = (uintptr_t)p;
    bool read_only = Flags & CU_MEMHOSTREGISTER_READ_ONLY;
    if (!attribute_of(CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED) ||
        (read_only && !attribute_of(CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED)))
        return CUDA_ERROR_NOT_SUPPORTED;
    if (start + bytesize <= start || Flags & ~REGISTER_FLAGS || arena_contains(start))
        return CUDA_ERROR_INVALID_VALUE;
    if (intervals_overlap(&ranges, start, start + bytesize))
        return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    /* Like pinning, this faults the pages in, and fails on holes and missing permissions. */
    if (advise(p, bytesize, read_only ? MADV_POPULATE_READ : MADV_POPULATE_WRITE))
        return CUDA_ERROR_INVALID_VALUE;
    struct span *span = span_create(page_offset(p) + bytesize, GRANULE);
    if (!span)
        return CUDA_ERROR_OUT_OF_MEMORY;

    struct range *host = range_create(RANGE_REGISTERED, start, bytesize, current_context());
    struct range *alias =
        range_create(RANGE_ALIAS, span->at.start + page_offset(p), bytesize, current_context());
    alias->view = p;
    alias->twin = host;
    host->twin = alias;
    host->host_flags = alias->host_flags = Flags;
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *p)
{
    ENTER(NEED_CONTEXT);
    struct range *range = range_drained((uintptr_t)p, RANGE_REGISTERED);
    if (!range)
        return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
    if (advise(p, range->at.end - range->at.start, MADV_NORMAL))
        violation("host memory at %p was unmapped before cuMemHostUnregister", p);
    range_destroy(range);
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **pp, size_t bytesize, unsigned Flags)
{
    ENTER(NEED_CONTEXT);
    if (!bytesize || Flags & ~ALLOC_FLAGS)
        return CUDA_ERROR_INVALID_VALUE;
    char *bytes = mmap(NULL, bytesize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes == MAP_FAILED)
        return CUDA_ERROR_OUT_OF_MEMORY;
    poison(bytes, bytesize);
    range_create(RANGE_HOST_ALLOC, (uintptr_t)bytes, bytesize, current_context());
    *pp = bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *p)
{
    ENTER(NEED_CONTEXT);
    struct range *range = range_drained((uintptr_t)p, RANGE_HOST_ALLOC);
    if (!range)
        return CUDA_ERROR_INVALID_VALUE;
    range_destroy(range);
    return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *pdptr, void *p, unsigned Flags)
{
    ENTER(NEED_CONTEXT);
    uint64_t address = (uintptr_t)p;
    struct range *range = intervals_find(&ranges, address);
    if (Flags || !range || (range->kind != RANGE_HOST_ALLOC && range->kind != RANGE_REGISTERED))
        return CUDA_ERROR_INVALID_VALUE;
    if (range->twin && !(range->host_flags & CU_MEMHOSTREGISTER_DEVICEMAP))
        return CUDA_ERROR_INVALID_VALUE;
    *pdptr = range->twin ? range->twin->at.start + (address - range->at.start) : address;
    return CUDA_SUCCESS;
}
