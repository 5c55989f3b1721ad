/* Questions about pointers. */
#include "tests/cuda/memory.h"

#include <string.h>

#define NO_ORDINAL (-2) /* what the driver gives for memory that it does not know */

static size_t attribute_size(CUpointer_attribute attribute)
{
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
    case CU_POINTER_ATTRIBUTE_MAPPED:
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
        return 4;
    case CU_POINTER_ATTRIBUTE_CONTEXT:
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
    case CU_POINTER_ATTRIBUTE_MAPPING_SIZE:
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR:
        return 8;
    default:
        return 0;
    }
}

static bool is_rdma_capable(const struct range *range)
{
    if (!attribute_of(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED))
        return false;
    return range->kind == RANGE_DEVICE ||
           (range->kind == RANGE_VMM && range->backing->properties.allocFlags.gpuDirectRDMACapable);
}

static uint64_t attribute_value(const struct range *range, CUpointer_attribute attribute, uint64_t address)
{
    uint64_t offset = address - range->at.start;
    struct interval whole = range->kind == RANGE_VMM ? range->span->at : range->at;
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        return range->kind == RANGE_POOL ? 0 : (uintptr_t)range->context;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        return range_is_host(range) ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        return range->kind == RANGE_REGISTERED ? range->twin->at.start + offset : address;
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
        return range->backing ? 0 : (uintptr_t)range->view + offset;
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
        return range->sync_memops;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
        return range->id;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        return range->kind == RANGE_MANAGED;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        return (uint64_t)ordinal_of(range->gpu);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
        return range->kind == RANGE_DEVICE;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        return whole.start;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        return whole.end - whole.start;
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR:
        return range->at.start;
    case CU_POINTER_ATTRIBUTE_MAPPING_SIZE:
        return range->at.end - range->at.start;
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
        return range->kind == RANGE_VMM ? range->backing->properties.requestedHandleTypes : 0;
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
        return is_rdma_capable(range);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
        return range->kind == RANGE_POOL ? (uintptr_t)&range->context->used : 0; /* any token of its GPU */
    default:
        return attribute == CU_POINTER_ATTRIBUTE_MAPPED;
    }
}

static CUresult store_attribute(void *data, CUpointer_attribute attribute, uint64_t value)
{
    uint32_t narrow = (uint32_t)value;
    size_t size = attribute_size(attribute);
    if (!size || !data)
        return CUDA_ERROR_INVALID_VALUE;
    memcpy(data, size == sizeof narrow ? (void *)&narrow : (void *)&value, size);
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr ptr)
{
    ENTER(attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER ? NEED_CONTEXT : NEED_INIT);
    struct range *range = intervals_find(&ranges, ptr);
    if (!range || (attribute == CU_POINTER_ATTRIBUTE_HOST_POINTER && range->backing))
        return CUDA_ERROR_INVALID_VALUE;
    return store_attribute(data, attribute, attribute_value(range, attribute, ptr));
}

CUresult cuPointerGetAttributes(unsigned numAttributes, CUpointer_attribute *attributes, void **data,
                                CUdeviceptr ptr)
{
    ENTER(NEED_INIT);
    struct range *range = intervals_find(&ranges, ptr);
    for (unsigned i = 0; i < numAttributes; i++) {
        uint64_t unknown = attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL ? (uint64_t)NO_ORDINAL : 0;
        TRY(store_attribute(data[i], attributes[i],
                            range ? attribute_value(range, attributes[i], ptr) : unknown));
    }
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute, CUdeviceptr ptr)
{
    ENTER(NEED_NO_FAULT);
    struct range *range = intervals_find(&ranges, ptr);
    if (!range || attribute != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS)
        return CUDA_ERROR_INVALID_VALUE;
    if (range->kind == RANGE_VMM)
        return CUDA_ERROR_NOT_SUPPORTED;
    range->sync_memops = *(const unsigned *)value != 0;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *pbase, size_t *psize, CUdeviceptr dptr)
{
    ENTER(NEED_CONTEXT);
    struct range *range = intervals_find(&ranges, dptr);
    if (!range || range->kind == RANGE_REGISTERED)
        return CUDA_ERROR_NOT_FOUND;
    if (pbase)
        *pbase = range->at.start;
    if (psize)
        *psize = range->at.end - range->at.start;
    return CUDA_SUCCESS;
}
