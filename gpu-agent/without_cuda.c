/* gpu.h for a build without the CUDA Toolkit. No gpu_memory ever exists, so most of this is never called. */
#include "gpu-agent/gpu.h"

int gpu_identify(void *address, size_t size, struct gpu_memory **memory, struct failure *failure)
{
    (void)address, (void)size, (void)failure;
    *memory = NULL;
    return 0;
}

int gpu_alloc(int device, size_t size, void **address, struct gpu_memory **memory, struct failure *failure)
{
    (void)size, (void)address, (void)memory;
    return failure_set(failure, CAUSE_NO_PATH,
                       "cannot allocate on GPU %d: this libgpurdma was built without CUDA; install the CUDA "
                       "Toolkit and build again, or use GPURDMA_HOST",
                       device);
}

void gpu_memory_free(struct gpu_memory *memory)
{
    (void)memory;
}

int gpu_memory_device(const struct gpu_memory *memory)
{
    (void)memory;
    return -1;
}

void gpu_memory_add_caveats(const struct gpu_memory *memory, char *text, size_t size)
{
    (void)memory, (void)text, (void)size;
}

void gpu_offer_make(struct gpu_memory *memory, bool want_dmabuf, bool want_ipc, struct gpu_offer *offer)
{
    (void)memory, (void)want_dmabuf, (void)want_ipc;
    *offer = (struct gpu_offer){.dmabuf = -1};
}

void gpu_offer_free(struct gpu_offer *offer)
{
    (void)offer;
}

struct gpu_stager *gpu_stager_new(void *buffer, size_t size)
{
    (void)size;
    return buffer; /* any pointer but NULL, which would mean failure */
}

void gpu_stager_free(struct gpu_stager *stager)
{
    (void)stager;
}

enum cause gpu_stager_copy(struct gpu_stager *stager, struct gpu_memory *memory, struct extent extent,
                           void *packed, uint64_t size, bool to_gpu)
{
    (void)stager, (void)memory, (void)extent, (void)packed, (void)size, (void)to_gpu;
    return CAUSE_STAGED_FAILED;
}
