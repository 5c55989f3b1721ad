/* cuMemAlloc and its managed and stream-ordered kin. */
#include "tests/cuda/memory.h"
#include "tests/cuda/stream.h"

#include <sys/mman.h>

#define SMALL MIB
#define SMALL_ALIGNMENT 512

static uint64_t room_in_a_block(CUcontext context, size_t size)
{
    for (size_t i = 0; i < spans.count; i++) {
        struct span *span = (struct span *)spans.items[i];
        if (!span->takes_small || span->context != context)
            continue;
        uint64_t start = intervals_gap(&ranges, span->at, size, SMALL_ALIGNMENT);
        if (start)
            return start;
    }
    return 0;
}

static uint64_t new_block(CUcontext context, size_t size, bool takes_small)
{
    struct span *span = span_create(size, GRANULE);
    if (!span)
        return 0;
    if (backing_create(context->gpu, span->at.end - span->at.start, &span->backing)) {
        span_destroy(span);
        return 0;
    }
    span->context = context;
    span->takes_small = takes_small;
    view_map(span->at.start, span->backing);
    return span->at.start;
}

static CUresult allocate_on(CUcontext context, enum range_kind kind, size_t size, CUdeviceptr *address)
{
    if (!size)
        return CUDA_ERROR_INVALID_VALUE;
    bool small = kind == RANGE_DEVICE && size <= SMALL;
    uint64_t start = small ? room_in_a_block(context, size) : 0;
    if (!start)
        start = new_block(context, size, small);
    if (!start)
        return CUDA_ERROR_OUT_OF_MEMORY;
    poison(range_create(kind, start, size, context)->view, size);
    *address = start;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *dptr, size_t bytesize)
{
    ENTER(NEED_CONTEXT);
    return allocate_on(current_context(), RANGE_DEVICE, bytesize, dptr);
}

CUresult cuMemAllocAsync(CUdeviceptr *dptr, size_t bytesize, CUstream hStream)
{
    ENTER(NEED_CONTEXT);
    TRY(stream_resolve(&hStream));
    if (!attribute_of(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED))
        return CUDA_ERROR_NOT_SUPPORTED;
    return allocate_on(hStream->context, RANGE_POOL, bytesize, dptr);
}

CUresult cuMemAllocManaged(CUdeviceptr *dptr, size_t bytesize, unsigned flags)
{
    ENTER(NEED_CONTEXT);
    if (!attribute_of(CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY))
        return CUDA_ERROR_NOT_SUPPORTED;
    if (!bytesize || (flags != CU_MEM_ATTACH_GLOBAL && flags != CU_MEM_ATTACH_HOST))
        return CUDA_ERROR_INVALID_VALUE;
    char *bytes = mmap(NULL, bytesize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes == MAP_FAILED)
        return CUDA_ERROR_OUT_OF_MEMORY;
    poison(bytes, bytesize);
    range_create(RANGE_MANAGED, (uintptr_t)bytes, bytesize, current_context())->sync_memops = true;
    *dptr = (uintptr_t)bytes;
    return CUDA_SUCCESS;
}

static struct range *allocation_at(CUdeviceptr address)
{
    struct range *range = intervals_find(&ranges, address);
    if (!range || range->at.start != address)
        return NULL;
    return range->kind == RANGE_DEVICE || range->kind == RANGE_POOL || range->kind == RANGE_MANAGED ? range
                                                                                                    : NULL;
}

CUresult cuMemFree(CUdeviceptr dptr)
{
    ENTER(NEED_CONTEXT);
    if (!dptr)
        return CUDA_SUCCESS;
    struct range *range = allocation_at(dptr);
    if (range && range->kind != RANGE_POOL) /* cuda.h: freeing pool memory waits for nothing */
        range = range_drained(dptr, range->kind);
    if (!range)
        return CUDA_ERROR_INVALID_VALUE;
    range_destroy(range);
    return CUDA_SUCCESS;
}

struct free_work {
    struct work work;
    uint64_t address, id;
};

static void run_free(struct work *work)
{
    struct free_work *freeing = (struct free_work *)work;
    struct range *range = allocation_at(freeing->address);
    if (range && range->id == freeing->id)
        range_destroy(range);
    else
        violation("%#llx was freed twice", (unsigned long long)freeing->address);
}

CUresult cuMemFreeAsync(CUdeviceptr dptr, CUstream hStream)
{
    ENTER(NEED_CONTEXT);
    TRY(stream_resolve(&hStream));
    struct range *range = allocation_at(dptr);
    if (!range || range->kind == RANGE_MANAGED)
        return CUDA_ERROR_INVALID_VALUE;
    struct free_work *freeing = allocate(sizeof *freeing);
    *freeing = (struct free_work){{.run = run_free}, dptr, range->id};
    stream_submit(hStream, &freeing->work);
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *free, size_t *total)
{
    ENTER(NEED_CONTEXT);
    *total = (size_t)settings()->memory_mib * MIB;
    *free = *total - current_context()->used;
    return CUDA_SUCCESS;
}
