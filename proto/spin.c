#include "proto/spin.h"

#include <sched.h>

#define SLOW_YIELD (700 * MICROSECOND)
#define PENALTY_MIN MILLISECOND
#define PENALTY_MAX (256 * MILLISECOND)

void spin_yield(struct spin *spin)
{
    uint64_t before = clock_now();
    sched_yield();
    uint64_t after = clock_now();
    if (after - before < SLOW_YIELD)
        return;
    uint64_t penalty = __atomic_load_n(&spin->penalty, __ATOMIC_RELAXED);
    bool soon_again = before < __atomic_load_n(&spin->crowded_until, __ATOMIC_RELAXED) + 4 * MILLISECOND;
    penalty = soon_again ? MIN(MAX(4 * penalty, PENALTY_MIN), PENALTY_MAX) : PENALTY_MIN;
    __atomic_store_n(&spin->penalty, penalty, __ATOMIC_RELAXED);
    __atomic_store_n(&spin->crowded_until, after + penalty, __ATOMIC_RELAXED);
}
