/* dma-buf export. dmabuf.h describes the fd. */
#include "tests/cuda/dmabuf.h"
#include "tests/cuda/memory.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>

/* A dma-buf that counts against BAR1. Its flock is gone once nobody has it open or mapped. */
struct window {
    struct window *next;
    int watch;
    size_t size;
    CUcontext context;
};

static struct window *windows;

static void collect_windows(void)
{
    for (struct window **link = &windows; *link;) {
        struct window *window = *link;
        if (flock(window->watch, LOCK_SH | LOCK_NB)) {
            link = &window->next;
            continue;
        }
        *link = window->next;
        window->context->bar1_used -= window->size;
        close(window->watch);
        free(window);
    }
}

static CUresult charge_bar1(CUcontext context, int fd, size_t size)
{
    if (!settings()->bar1_mib)
        return CUDA_SUCCESS;
    collect_windows();
    if (context->bar1_used + size > (size_t)settings()->bar1_mib * MIB)
        return CUDA_ERROR_OUT_OF_MEMORY;
    int watch = reopen(fd);
    if (watch < 0)
        return CUDA_ERROR_OPERATING_SYSTEM;
    struct window *window = allocate(sizeof *window);
    *window = (struct window){windows, watch, size, context};
    windows = window;
    context->bar1_used += size;
    return CUDA_SUCCESS;
}

/* The range behind the page at start. A cuMemAlloc must hold all of the export, give or take partial pages.
 */
static struct range *exportable_range(uint64_t start, uint64_t end)
{
    uint64_t page = (uint64_t)getpagesize();
    struct range *range = intervals_overlap(&ranges, start, start + page);
    if (range && range->kind == RANGE_VMM)
        return range->backing->fd >= 0 && range->backing->properties.allocFlags.gpuDirectRDMACapable ? range
                                                                                                     : NULL;
    while (range && roundup(range->at.end, page) < end)
        range = intervals_overlap(&ranges, range->at.end, start + page);
    return range && range->kind == RANGE_DEVICE ? range : NULL;
}

static bool is_uniform(const struct range *first, const struct range *range)
{
    return range->kind == first->kind && range->gpu == first->gpu &&
           range->backing->properties.requestedHandleTypes == first->backing->properties.requestedHandleTypes;
}

static CUresult write_extents(int fd, const struct range *first, uint64_t start, uint64_t end)
{
    off_t entry = sizeof(struct double_dmabuf);
    for (uint64_t at = start; at < end; entry += sizeof(struct double_extent)) {
        struct range *range = exportable_range(at, end);
        if (!range || !is_uniform(first, range))
            return CUDA_ERROR_INVALID_VALUE;
        struct interval mapping = range->kind == RANGE_VMM ? range->at : range->span->at;
        struct double_extent extent = {range->backing->id, at - mapping.start,
                                       (mapping.end < end ? mapping.end : end) - at};
        if (pwrite(fd, &extent, sizeof extent, entry) != sizeof extent)
            return CUDA_ERROR_OUT_OF_MEMORY;
        TRY(keeper_deposit(fd, range->backing));
        range->exported |= range->kind == RANGE_DEVICE;
        at += extent.length;
    }
    return CUDA_SUCCESS;
}

static CUresult describe(int fd, const struct range *first, uint64_t start, size_t size)
{
    struct double_dmabuf dmabuf = {DOUBLE_DMABUF_MAGIC, size, process.id};
    if (flock(fd, LOCK_EX) || ftruncate(fd, (off_t)size) ||
        pwrite(fd, &dmabuf, sizeof dmabuf, 0) != sizeof dmabuf)
        return CUDA_ERROR_OPERATING_SYSTEM;
    TRY(charge_bar1(&process.contexts[first->gpu], fd, size));
    TRY(write_extents(fd, first, start, start + size));
    return fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE | F_SEAL_SEAL)
               ? CUDA_ERROR_OPERATING_SYSTEM
               : CUDA_SUCCESS;
}

CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr dptr, size_t size,
                                       CUmemRangeHandleType handleType, unsigned long long flags)
{
    ENTER(NEED_CONTEXT);
    if (!attribute_of(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) ||
        !attribute_of(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) || flags)
        return CUDA_ERROR_NOT_SUPPORTED;
    if (handleType != CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD || (dptr | size) % (size_t)getpagesize() ||
        dptr + size <= dptr)
        return CUDA_ERROR_INVALID_VALUE;
    struct range *first = exportable_range(dptr, dptr + size);
    if (!first)
        return CUDA_ERROR_INVALID_VALUE;

    int fd = memfd_create("cuda-double-dmabuf", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0)
        return CUDA_ERROR_OPERATING_SYSTEM;
    CUresult result = describe(fd, first, dptr, size);
    if (result)
        close(fd);
    else
        *(int *)handle = fd;
    return result;
}
