/* The memfd through which layouts reach the daemon. Its blocks stay mapped and are reused, so that a call
 * with many pages costs one pass over them. */
#pragma once

#include "client-lib/threads.h"

#define ARENA_CLASSES 20
#define ARENA_CACHE_BYTES (32 * MIB)

struct block {
    struct block *next;
    void *address; /* NULL while it has no memory */
    uint64_t offset;
    unsigned size_class;
    uint32_t users; /* requests and prepared copies */
};

struct arena {
    struct yield_lock lock;
    int fd;
    uint64_t end;
    uint64_t cached_bytes;                /* of the cached blocks; also read without the lock */
    struct block *cached[ARENA_CLASSES];  /* free, with memory */
    struct block *emptied[ARENA_CLASSES]; /* free, without */
};

/* Both set the last error on failure. */
int arena_init(struct arena *arena);
int arena_take(struct arena *arena, size_t size, struct block **block);
/* Ends one use, and frees the block with the last. Makes no system call. */
void arena_give(struct arena *arena, struct block *block);
/* Returns the memory of free blocks to the system, down to `keep` bytes. */
void arena_shrink(struct arena *arena, uint64_t keep);
/* Every block must have been given back. A forked child has none of the mappings. */
void arena_free(struct arena *arena, bool forked);

/* For one who uses the block already. */
static inline void block_share(struct block *block, uint32_t more_users)
{
    __atomic_fetch_add(&block->users, more_users, __ATOMIC_RELAXED);
}

/* The address of an offset in the arena. */
static inline void *block_at(const struct block *block, uint64_t offset)
{
    return (char *)block->address + (offset - block->offset);
}

static inline void arena_trim(struct arena *arena)
{
    if (unlikely(__atomic_load_n(&arena->cached_bytes, __ATOMIC_RELAXED) > ARENA_CACHE_BYTES))
        arena_shrink(arena, ARENA_CACHE_BYTES);
}
