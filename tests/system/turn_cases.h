/* What the tests share that make each CUDA call fail in its turn. */
#pragma once

#include "tests/system/gpu_cases.h"

#ifdef HAVE_CUDA
#include <fcntl.h>
#include <sys/mman.h>

#include "tests/cuda/turns.h"

static inline const char *turns_file(void)
{
    const char *path = scratch_file("turns", "");
    must_sys(truncate(path, sizeof(struct turns)));
    return path;
}

/* The mapping stays until the process ends. */
static inline struct turns *turns_map(const char *path)
{
    int fd = (int)must_sys(open(path, O_RDWR | O_CLOEXEC));
    struct turns *turns = mmap(NULL, sizeof(*turns), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    require(turns != MAP_FAILED);
    close(fd);
    return turns;
}

/* After a fault, neighbouring calls fare alike, and each costs a process. TEST_EVERY_CALL=1 tries them all.
 */
static inline void turns_make_lasting(struct turns *turns)
{
    turns->lasting = true;
    turns->stride = getenv("TEST_EVERY_CALL") ? 1 : 6;
}

static inline void turn_begin(struct turns *turns)
{
    turns->failed[0] = '\0';
    turns->round++;
    __atomic_store_n(&turns->armed, true, __ATOMIC_RELEASE);
}

/* Returns whether a call has failed. */
static inline bool turn_end(struct turns *turns)
{
    return !__atomic_exchange_n(&turns->armed, false, __ATOMIC_ACQ_REL);
}

static inline uint64_t turn_objects(const struct turns *turns)
{
    return __atomic_load_n(&turns->objects, __ATOMIC_ACQUIRE);
}

#endif
