/* Physical GPU memory, as memfds. */
#include "tests/cuda/memory.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define POISON 0xdb
#define POISON_WHOLE_UP_TO ((size_t)256 << 10)
#define POISON_PATCH 4096

struct intervals backings;

CUresult backing_import(int fd, int gpu, size_t size, struct backing **backing)
{
    char *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (bytes == MAP_FAILED)
        return CUDA_ERROR_OUT_OF_MEMORY;
    madvise(bytes, size, MADV_DONTFORK);

    struct backing *made = allocate(sizeof *made);
    *made = (struct backing){.key = {(uintptr_t)made, (uintptr_t)made + 1},
                             .id = random_id(),
                             .size = size,
                             .gpu = gpu,
                             .fd = -1,
                             .bytes = bytes};
    intervals_add(&backings, &made->key);
    *backing = made;
    return CUDA_SUCCESS;
}

CUresult backing_create(int gpu, size_t size, struct backing **backing)
{
    CUcontext context = &process.contexts[gpu];
    if (size > (size_t)settings()->memory_mib * MIB - context->used)
        return CUDA_ERROR_OUT_OF_MEMORY;
    int fd = memfd_create("cuda-double", MFD_CLOEXEC);
    if (fd < 0)
        return CUDA_ERROR_OUT_OF_MEMORY;
    if (ftruncate(fd, (off_t)size) || backing_import(fd, gpu, size, backing)) {
        close(fd);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    (*backing)->fd = fd;
    context->used += size;
    return CUDA_SUCCESS;
}

void backing_collect(struct backing *backing)
{
    if (backing->handles || backing->mappings)
        return;
    munmap(backing->bytes, backing->size);
    if (backing->fd >= 0) {
        close(backing->fd);
        process.contexts[backing->gpu].used -= backing->size;
    }
    intervals_remove(&backings, &backing->key);
    free(backing);
}

/* Large allocations are poisoned only in patches, so that they stay sparse. */
void poison(char *bytes, size_t size)
{
    if (size <= POISON_WHOLE_UP_TO) {
        memset(bytes, POISON, size);
        return;
    }
    for (size_t offset = 0; offset + POISON_PATCH <= size; offset += GRANULE)
        memset(bytes + offset, POISON, POISON_PATCH);
    memset(bytes + size - POISON_PATCH, POISON, POISON_PATCH);
}

int reopen(int fd)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return open(path, O_RDWR | O_CLOEXEC);
}
