/* When to wait awake. Yielding between looks is the quickest way to wait while the core is idle or shared
 * with the awaited party. But beside a thread that never yields, each look costs a whole time slice, whereas
 * a sleeper is woken at once. So a slow yield makes the waiter sleep for a while, longer each time. */
#pragma once

#include "proto/basics.h"

/* Zero it to begin. Threads may share one: a lost update only changes a guess. */
struct spin {
    uint64_t crowded_until, penalty;
};

static inline bool spin_pays(const struct spin *spin, uint64_t now)
{
    return now >= __atomic_load_n(&spin->crowded_until, __ATOMIC_RELAXED);
}

void spin_yield(struct spin *spin);
