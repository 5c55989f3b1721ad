/* Checks the memory that stream work names: when it is submitted, and again when it runs. */
#include "tests/cuda/memory.h"

/* Sums the ids of the ranges that cover the bytes; 0 if they are not covered. Only VMM chunks join up. */
static uint64_t identity_of(uint64_t address, uint64_t size)
{
    uint64_t identity = 0;
    for (uint64_t at = address; at < address + size;) {
        struct range *range = intervals_find(&ranges, at);
        if (!range || (range->kind != RANGE_VMM && (at != address || range->at.end < address + size)))
            return 0;
        identity += range->id;
        at = range->at.end;
    }
    return identity;
}

static bool may_access(CUcontext context, uint64_t address, uint64_t size, bool write)
{
    unsigned needed = write ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_READ;
    for (struct range *range; (range = intervals_overlap(&ranges, address, address + size));) {
        if (range->kind != RANGE_VMM)
            return !write || !(range->host_flags & CU_MEMHOSTREGISTER_READ_ONLY);
        if (((range->access[context->gpu] | range->access[range->gpu]) & needed) != needed)
            return false;
        if (range->at.end >= address + size)
            break;
        size -= range->at.end - address;
        address = range->at.end;
    }
    return true;
}

static bool is_pinned_for(const struct range *range, CUcontext context)
{
    return range->kind != RANGE_REGISTERED || range->context == context ||
           range->host_flags & CU_MEMHOSTREGISTER_PORTABLE;
}

CUresult operand_resolve(CUcontext context, uint64_t address, uint64_t size, enum side side, bool write,
                         struct operand *operand)
{
    if (!address || address + size < address)
        return CUDA_ERROR_INVALID_VALUE;
    struct range *range = intervals_find(&ranges, address);
    if (!range || !is_pinned_for(range, context)) {
        *operand =
            (struct operand){.address = address, .size = size, .view = (char *)(uintptr_t)address, .gpu = -1};
        return side == SIDE_DEVICE || arena_contains(address) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
    }
    if ((side == SIDE_HOST && arena_contains(address)) ||
        (side == SIDE_DEVICE && range->kind == RANGE_REGISTERED))
        return CUDA_ERROR_INVALID_VALUE;
    *operand = (struct operand){
        .address = address,
        .size = size,
        .identity = identity_of(address, size),
        .view = range->view + (address - range->at.start),
        .gpu = range_is_host(range) ? -1 : range->gpu,
        .sync_memops = range->sync_memops,
    };
    return operand->identity && may_access(context, address, size, write) ? CUDA_SUCCESS
                                                                          : CUDA_ERROR_INVALID_VALUE;
}

bool operand_is_live(const struct operand *operand)
{
    if (!operand->identity)
        return true;
    if (identity_of(operand->address, operand->size) != operand->identity)
        violation("memory at %#llx was freed, unmapped or unregistered while stream work on it was pending",
                  (unsigned long long)operand->address);
    else if (!ipc_is_orphan(intervals_find(&ranges, operand->address)))
        return true;
    process.fault = CUDA_ERROR_ILLEGAL_ADDRESS;
    return false;
}
