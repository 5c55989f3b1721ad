/* Finding out what kind of memory an address names. */
#include "gpu-agent/locate.h"
#include "gpu-agent/memory.h"
#include "gpu-agent/work.h"

struct pointer {
    unsigned type, managed;
    int ordinal;
    CUcontext context;
    CUmemoryPool pool;
    unsigned long long buffer_id;
};

/* An address that CUDA does not know is no error: its type is 0. */
static CUresult describe(CUdeviceptr address, struct pointer *pointer)
{
    CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,    CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_CONTEXT,
                                   CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, CU_POINTER_ATTRIBUTE_BUFFER_ID};
    void *values[] = {&pointer->type,    &pointer->managed, &pointer->ordinal,
                      &pointer->context, &pointer->pool,    &pointer->buffer_id};
    *pointer = (struct pointer){0};
    return cuda_pointer_attributes(ARRAY_SIZE(names), names, values, address);
}

/* Nothing tells VMM memory but that it has a handle. It has no context either. */
static CUresult find_kind(const struct cuda_driver *cuda, CUdeviceptr address, const struct pointer *pointer,
                          enum memory_kind *kind)
{
    CUmemGenericAllocationHandle handle;
    *kind = pointer->managed ? MEMORY_MANAGED : pointer->pool ? MEMORY_POOL : MEMORY_PLAIN;
    if (*kind != MEMORY_PLAIN)
        return CUDA_SUCCESS;
    CUresult result = cuda->cuMemRetainAllocationHandle(&handle, (void *)address);
    if (result)
        return pointer->context || result == CUDA_ERROR_INVALID_VALUE ? CUDA_SUCCESS : result;
    cuda->cuMemRelease(handle);
    *kind = MEMORY_VMM;
    return CUDA_SUCCESS;
}

/* Gives CUDA_ERROR_NOT_MAPPED unless another chunk on the same GPU begins there. */
static CUresult check_next_chunk(const struct gpu_memory *memory, CUdeviceptr address)
{
    struct pointer next = {0};
    enum memory_kind kind = MEMORY_PLAIN;
    CUresult result = memory->kind == MEMORY_VMM ? describe(address, &next) : CUDA_SUCCESS;
    if (!result && next.type == CU_MEMORYTYPE_DEVICE && next.ordinal == memory->ordinal)
        result = find_kind(memory->cuda, address, &next, &kind);
    return result || kind == MEMORY_VMM ? result : CUDA_ERROR_NOT_MAPPED;
}

/* Moves `end` through the range's allocation, or through chunks that are mapped back to back. */
static CUresult find_end(const struct gpu_memory *memory, CUdeviceptr *end)
{
    for (;;) {
        CUdeviceptr base;
        size_t size;
        CUresult result = memory->cuda->cuMemGetAddressRange(&base, &size, *end);
        if (result || base + size <= *end)
            return result ?: CUDA_ERROR_NOT_MAPPED;
        *end = base + size;
        if (*end - memory->address >= memory->size || (result = check_next_chunk(memory, *end)))
            return result;
    }
}

static int fail_to_tell(CUdeviceptr address, CUresult result, struct failure *failure)
{
    return failure_set(failure, CAUSE_GPU_FAILED,
                       "CUDA cannot tell what memory %#llx is (%s); look for an earlier CUDA error in this "
                       "program",
                       address, cuda_error_name(result));
}

static int identify_on_gpu(CUdeviceptr address, size_t size, const struct pointer *pointer,
                           struct gpu_memory **memory, struct failure *failure)
{
    struct gpu_memory *made;
    CUdeviceptr end = address;
    int error = memory_begin(MAX(pointer->ordinal, 0), pointer->context, &made, failure);
    if (error)
        return error;
    made->address = address;
    made->size = size;
    CUresult result = find_kind(made->cuda, address, pointer, &made->kind) ?: find_end(made, &end);
    if (!result)
        memory_make_copies_synchronous(made);
    memory_leave(made);
    if (!result) {
        *memory = made;
        return 0;
    }
    gpu_memory_free(made);
    if (result != CUDA_ERROR_NOT_MAPPED)
        return fail_to_tell(address, result, failure);
    return failure_set(failure, CAUSE_RANGE,
                       "the GPU allocation at %#llx ends after %llu of the %zu bytes; check the size, and "
                       "register each allocation by itself",
                       address, end - address, size);
}

/* Returns 1 for GPU memory and 0 for host memory, which is quicker to find out. */
static int look_up(const void *address, struct pointer *pointer, struct failure *failure)
{
    int device;
    if (gpu_locate(address, &device) && device < 0)
        return 0;
    CUresult result = describe((uintptr_t)address, pointer);
    if (result)
        return fail_to_tell((uintptr_t)address, result, failure);
    return pointer->type == CU_MEMORYTYPE_DEVICE || pointer->managed;
}

int gpu_identify(void *address, size_t size, struct gpu_memory **memory, struct failure *failure)
{
    struct pointer pointer = {0};
    int found = look_up(address, &pointer, failure);
    if (found > 0)
        return identify_on_gpu((uintptr_t)address, size, &pointer, memory, failure);
    if (!found)
        *memory = NULL;
    return found;
}

int gpu_pointer_query(const void *address, struct gpu_pointer *pointer, struct failure *failure)
{
    struct pointer known = {0};
    int found = look_up(address, &known, failure);
    if (found < 0)
        return found;
    *pointer = found ? (struct gpu_pointer){true, MAX(known.ordinal, 0), known.context, known.buffer_id}
                     : (struct gpu_pointer){0};
    return 0;
}
