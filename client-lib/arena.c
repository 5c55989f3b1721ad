#include "client-lib/arena.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client-lib/error.h"
#include "proto/shm.h"

static uint64_t class_bytes(unsigned size_class)
{
    return (uint64_t)getpagesize() << size_class;
}

static struct block *pop(struct block **stack)
{
    struct block *block = *stack;
    if (block)
        *stack = block->next;
    return block;
}

static struct block *pop_cached(struct arena *arena, unsigned size_class)
{
    struct block *block = pop(&arena->cached[size_class]);
    if (block)
        __atomic_store_n(&arena->cached_bytes, arena->cached_bytes - class_bytes(size_class),
                         __ATOMIC_RELAXED);
    return block;
}

int arena_init(struct arena *arena)
{
    arena->fd = memfd_create("gpurdma-arena", MFD_CLOEXEC);
    return arena->fd < 0 ? fail_system(errno, "create the memory for layouts") : 0;
}

static struct block *block_new(struct arena *arena, unsigned size_class)
{
    struct block *block = calloc(1, sizeof(*block));
    if (!block)
        return NULL;
    block->size_class = size_class;
    block->offset = __atomic_fetch_add(&arena->end, class_bytes(size_class), __ATOMIC_RELAXED);
    return block;
}

static int block_fill(struct arena *arena, struct block *block)
{
    uint64_t size = class_bytes(block->size_class);
    /* Unlike ftruncate, this never shrinks the file under another thread's block. */
    int error = posix_fallocate(arena->fd, (off_t)block->offset, (off_t)size);
    if (error)
        return fail_system(error, "allocate memory for the layouts");
    block->address = shm_map(arena->fd, block->offset, size);
    if (!block->address)
        return fail_system(errno, "map memory for the layouts");
    (void)shm_commit(block->address, size); /* only spares page faults: the memory is there */
    return 0;
}

static void push(struct arena *arena, struct block *block)
{
    struct block **stack = &(block->address ? arena->cached : arena->emptied)[block->size_class];
    uint64_t bytes = block->address ? class_bytes(block->size_class) : 0;
    yield_lock(&arena->lock);
    block->next = *stack;
    *stack = block;
    __atomic_store_n(&arena->cached_bytes, arena->cached_bytes + bytes, __ATOMIC_RELAXED);
    yield_unlock(&arena->lock);
}

int arena_take(struct arena *arena, size_t size, struct block **block)
{
    if (size > class_bytes(ARENA_CLASSES - 1))
        return fail(-E2BIG, "the layouts take %zu bytes in all; split the call into several", size);
    unsigned size_class = 0;
    while (class_bytes(size_class) < size)
        size_class++;
    yield_lock(&arena->lock);
    struct block *taken = pop_cached(arena, size_class);
    if (!taken)
        taken = pop(&arena->emptied[size_class]);
    yield_unlock(&arena->lock);

    if (!taken)
        taken = block_new(arena, size_class);
    if (!taken)
        return fail_memory();
    int status = taken->address ? 0 : block_fill(arena, taken);
    if (status < 0) {
        push(arena, taken);
        return status;
    }
    taken->users = 1;
    *block = taken;
    return 0;
}

void arena_give(struct arena *arena, struct block *block)
{
    if (__atomic_sub_fetch(&block->users, 1, __ATOMIC_ACQ_REL) == 0)
        push(arena, block);
}

static struct block *pop_excess(struct arena *arena, uint64_t keep)
{
    struct block *block = NULL;
    yield_lock(&arena->lock);
    for (unsigned i = ARENA_CLASSES; i > 0 && !block && arena->cached_bytes > keep; i--)
        block = pop_cached(arena, i - 1);
    yield_unlock(&arena->lock);
    return block;
}

void arena_shrink(struct arena *arena, uint64_t keep)
{
    for (struct block *block; (block = pop_excess(arena, keep));) {
        uint64_t size = class_bytes(block->size_class);
        munmap(block->address, size);
        block->address = NULL;
        fallocate(arena->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)block->offset, (off_t)size);
        push(arena, block);
    }
}

void arena_free(struct arena *arena, bool forked)
{
    for (unsigned i = 0; i < ARENA_CLASSES; i++) {
        for (struct block *block; (block = pop(&arena->cached[i]));) {
            if (!forked)
                munmap(block->address, class_bytes(i));
            free(block);
        }
        for (struct block *block; (block = pop(&arena->emptied[i]));)
            free(block);
    }
    if (arena->fd >= 0)
        close(arena->fd);
}
