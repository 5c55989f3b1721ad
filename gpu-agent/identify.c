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
static CUresult describe(const struct cuda_driver *cuda, CUdeviceptr address, struct pointer *pointer)
{
    CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,    CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_CONTEXT,
                                   CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, CU_POINTER_ATTRIBUTE_BUFFER_ID};
    void *values[] = {&pointer->type,    &pointer->managed, &pointer->ordinal,
                      &pointer->context, &pointer->pool,    &pointer->buffer_id};
    *pointer = (struct pointer){0};
    return cuda->cuPointerGetAttributes(ARRAY_SIZE(names), names, values, address);
}

static enum memory_kind kind_of(const struct cuda_driver *cuda, CUdeviceptr address,
                                const struct pointer *pointer)
{
    CUmemGenericAllocationHandle handle;
    if (pointer->managed)
        return MEMORY_MANAGED;
    if (pointer->pool)
        return MEMORY_POOL;
    if (cuda->cuMemRetainAllocationHandle(&handle, (void *)address))
        return MEMORY_PLAIN;
    cuda->cuMemRelease(handle);
    return MEMORY_VMM;
}

static bool continues_at(const struct gpu_memory *memory, CUdeviceptr address)
{
    struct pointer next;
    return memory->kind == MEMORY_VMM && !describe(memory->cuda, address, &next) &&
           next.type == CU_MEMORYTYPE_DEVICE && next.ordinal == memory->ordinal &&
           kind_of(memory->cuda, address, &next) == MEMORY_VMM;
}

/* How many of the range's bytes lie in its allocation, or in chunks that are mapped back to back. */
static size_t bytes_allocated(const struct gpu_memory *memory)
{
    CUdeviceptr end = memory->address, base;
    size_t size;
    while (!memory->cuda->cuMemGetAddressRange(&base, &size, end) && base + size > end) {
        end = base + size;
        if (end - memory->address >= memory->size || !continues_at(memory, end))
            break;
    }
    return end - memory->address;
}

static int identify_on_gpu(CUdeviceptr address, size_t size, const struct pointer *pointer,
                           struct gpu_memory **memory, struct failure *failure)
{
    struct gpu_memory *made;
    int error = memory_begin(MAX(pointer->ordinal, 0), pointer->context, &made, failure);
    if (error)
        return error;
    made->address = address;
    made->size = size;
    made->kind = kind_of(made->cuda, address, pointer);
    size_t allocated = bytes_allocated(made);
    if (allocated >= size)
        memory_make_copies_synchronous(made);
    memory_leave(made);
    if (allocated < size) {
        gpu_memory_free(made);
        return failure_set(failure, CAUSE_RANGE,
                           "the GPU allocation at %#llx ends after %zu of the %zu bytes; check the size, and "
                           "register each allocation by itself",
                           address, allocated, size);
    }
    *memory = made;
    return 0;
}

/* Returns 1 for GPU memory and 0 for host memory. */
static int look_up(const void *address, struct pointer *pointer, struct failure *failure)
{
    const struct cuda_driver *cuda = cuda_driver_in_process() ? cuda_driver() : NULL;
    if (!cuda)
        return 0;
    CUresult result = describe(cuda, (uintptr_t)address, pointer);
    if (result)
        return failure_set(failure, CAUSE_GPU_FAILED,
                           "CUDA cannot tell what memory %p is (%s); look for an earlier CUDA error in this "
                           "program",
                           address, cuda_error_name(result));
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
    int device;
    bool is_host = gpu_locate(address, &device) && device < 0; /* which is quicker to find out */
    int found = is_host ? 0 : look_up(address, &known, failure);
    if (found < 0)
        return found;
    *pointer = found ? (struct gpu_pointer){true, MAX(known.ordinal, 0), known.context, known.buffer_id}
                     : (struct gpu_pointer){0};
    return 0;
}
