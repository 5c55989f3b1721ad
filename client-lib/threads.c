#include "client-lib/threads.h"

#include <signal.h>

#include "client-lib/error.h"

int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error)
        return fail(-ENOMEM, "cannot start the thread %s; raise the limit on processes (ulimit -u)", name);
    pthread_setname_np(*thread, name);
    return 0;
}

void yield_lock_contended(struct yield_lock *lock)
{
    for (unsigned tries = 0; __atomic_load_n(&lock->held, __ATOMIC_RELAXED) || !yield_trylock(lock);
         tries++) {
        /* Yielding alone would never let a holder of lower real-time priority run. */
        if (tries < 1000)
            sched_yield();
        else
            nanosleep(&(struct timespec){.tv_nsec = 50 * MICROSECOND}, NULL);
    }
}
