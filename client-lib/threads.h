/* The library's own threads, and the lock of its hot path. */
#pragma once

#include <pthread.h>
#include <sched.h>

#include "proto/basics.h"

/* How long a thread with nothing to do yields before it sleeps. It never spins without yielding, since the
 * daemon that it waits for may need this very core. */
#define YIELD_TIME (80 * MICROSECOND)

/* Starts a thread with all signals blocked. Sets the last error on failure. */
int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);

/* Half the cost of a mutex, whose release is a second atomic operation. For short sections only. */
struct yield_lock {
    uint32_t held;
};

static inline bool yield_trylock(struct yield_lock *lock)
{
    return !__atomic_exchange_n(&lock->held, 1, __ATOMIC_ACQUIRE);
}

void yield_lock_contended(struct yield_lock *lock) __attribute__((cold));

static inline void yield_lock(struct yield_lock *lock)
{
    if (unlikely(!yield_trylock(lock)))
        yield_lock_contended(lock);
}

static inline void yield_unlock(struct yield_lock *lock)
{
    __atomic_store_n(&lock->held, 0, __ATOMIC_RELEASE);
}
