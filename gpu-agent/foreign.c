#include "gpu-agent/foreign.h"

#include <string.h>

CUresult foreign_open_legacy(const struct cuda_driver *cuda, const void *handle, size_t handle_bytes,
                             struct foreign *opened)
{
    CUipcMemHandle copy;
    CUdeviceptr address, base;
    size_t size;
    if (handle_bytes != sizeof(copy))
        return CUDA_ERROR_INVALID_VALUE;
    memcpy(&copy, handle, sizeof(copy));
    CUresult result = cuda->cuIpcOpenMemHandle(&address, copy, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    if (result)
        return result;
    result = cuda->cuMemGetAddressRange(&base, &size, address);
    if (result)
        cuda->cuIpcCloseMemHandle(address);
    else
        *opened = (struct foreign){address, base + size - address};
    return result;
}

/* The driver refuses to map more than the chunk has, which checks the exporter's word for its size. */
static CUresult map_chunk(const struct cuda_driver *cuda, CUdeviceptr address, uint64_t size, int fd)
{
    CUmemGenericAllocationHandle handle;
    CUresult result = cuda->cuMemImportFromShareableHandle(&handle, (void *)(uintptr_t)fd,
                                                           CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    if (result)
        return result;
    result = cuda->cuMemMap(address, size, 0, handle, 0);
    cuda->cuMemRelease(handle); /* the mapping keeps the memory */
    return result;
}

CUresult foreign_map_chunks(const struct cuda_driver *cuda, const uint64_t *sizes, const int *fds,
                            size_t count, int ordinal, struct foreign *opened)
{
    struct foreign range = {0};
    for (size_t i = 0; i < count; i++)
        if (!sizes[i] || __builtin_add_overflow(range.size, sizes[i], &range.size))
            return CUDA_ERROR_INVALID_VALUE;
    CUresult result = cuda->cuMemAddressReserve(&range.base, range.size, 0, 0, 0);
    if (result)
        return result;
    size_t mapped = 0;
    for (CUdeviceptr at = range.base; mapped < count; at += sizes[mapped++]) {
        result = map_chunk(cuda, at, sizes[mapped], fds[mapped]);
        if (result)
            break;
    }
    if (!result)
        result = foreign_allow(cuda, range, ordinal);
    if (result)
        foreign_unmap_chunks(cuda, range, sizes, mapped);
    else
        *opened = range;
    return result;
}

CUresult foreign_unmap_chunks(const struct cuda_driver *cuda, struct foreign opened, const uint64_t *sizes,
                              size_t count)
{
    CUdeviceptr at = opened.base;
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; i < count && !result; at += sizes[i++])
        result = cuda->cuMemUnmap(at, sizes[i]);
    return result ? result : cuda->cuMemAddressFree(opened.base, opened.size);
}

CUresult foreign_allow(const struct cuda_driver *cuda, struct foreign opened, int ordinal)
{
    CUmemAccessDesc access = {.location = {CU_MEM_LOCATION_TYPE_DEVICE, ordinal},
                              .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return cuda->cuMemSetAccess(opened.base, opened.size, &access, 1);
}
