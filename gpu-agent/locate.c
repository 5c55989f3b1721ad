#include "gpu-agent/locate.h"

#include <pthread.h>
#include <unistd.h>

#include "gpu-agent/memory.h"

struct host_memory host_memory;

__attribute__((constructor)) static void note_heap(void)
{
    host_memory.heap_start = (uintptr_t)sbrk(0);
}

struct stack {
    uintptr_t low, high;
};

static __attribute__((cold, noinline)) struct stack find_stack(void)
{
    pthread_attr_t attributes;
    void *low = NULL;
    size_t size = 1;
    if (pthread_getattr_np(pthread_self(), &attributes) == 0) {
        pthread_attr_getstack(&attributes, &low, &size);
        pthread_attr_destroy(&attributes);
    }
    if (low && gettid() == getpid() && !host_memory.stack_high) {
        host_memory.stack_low = (uintptr_t)low;
        __atomic_store_n(&host_memory.stack_high, (uintptr_t)low + size, __ATOMIC_RELEASE);
    }
    return (struct stack){(uintptr_t)low, (uintptr_t)low + size};
}

/* Only the part in use is sure to be mapped, and a coroutine may be running on another stack. */
static bool is_on_stack(uintptr_t address)
{
    static _Thread_local struct stack stack;
    uintptr_t frame = (uintptr_t)__builtin_frame_address(0);
    if (address < frame)
        return false;
    if (unlikely(!stack.high))
        stack = find_stack();
    return frame >= stack.low && address < stack.high;
}

static __attribute__((noinline)) bool ask_cuda(const void *address, int *device)
{
    unsigned type = 0, managed = 0;
    int ordinal = 0;
    CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    void *values[] = {&type, &managed, &ordinal};
    if (cuda_pointer_attributes(ARRAY_SIZE(names), names, values, (uintptr_t)address))
        return false;
    if (type == CU_MEMORYTYPE_DEVICE || managed)
        *device = MAX(ordinal, 0);
    return true;
}

bool gpu_locate(const void *address, int *device)
{
    *device = -1;
    return is_plainly_host_memory(address) || is_on_stack((uintptr_t)address) || ask_cuda(address, device);
}

static bool walk_chunks(const struct cuda_driver *cuda, CUdeviceptr address, size_t size,
                        struct gpu_allocation *allocation)
{
    struct gpu_allocation found = {0};
    for (CUdeviceptr at = address; at < address + size; at = (uintptr_t)found.address + found.size) {
        CUdeviceptr base;
        size_t bytes;
        unsigned long long id;
        if (cuda->cuMemGetAddressRange(&base, &bytes, at) || base + bytes <= at ||
            cuda->cuPointerGetAttribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, at))
            return false;
        found.address = found.address ?: (void *)base;
        found.size = base + bytes - (uintptr_t)found.address;
        found.id += id; /* ids only rise, so any new chunk changes the sum */
    }
    *allocation = found;
    return true;
}

bool gpu_find_allocation(void *address, size_t size, struct gpu_allocation *allocation)
{
    struct gpu_memory *memory = NULL;
    struct failure ignored;
    CUcontext context = NULL;
    int device;
    if (!gpu_locate(address, &device) || device < 0)
        return false;
    CUpointer_attribute name = CU_POINTER_ATTRIBUTE_CONTEXT;
    if (cuda_pointer_attributes(1, &name, (void *[]){&context}, (uintptr_t)address) ||
        memory_begin(device, context, &memory, &ignored))
        return false;
    bool found = walk_chunks(memory->cuda, (uintptr_t)address, size, allocation);
    memory_leave(memory);
    gpu_memory_free(memory);
    return found;
}
