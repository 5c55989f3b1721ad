/* The loop of a thread that waits, inline so that its condition is too. */
#pragma once

#include "client-lib/progress/drive.h"
#include "client-lib/requests.h"

#define SPIN_LOOKS_MAX 256U
#define SPIN_FAILURES_FORGIVEN 3U
#define SPIN_TRIAL_EVERY 64U

/* Spinning without a yield is best while the awaited party has a core of its own, and worst while it needs
 * this one. So it goes on for as long as it succeeds, and is otherwise only tried now and then. */
static inline void spin_learn(struct spinning *spinning)
{
    if (!spinning->empty_looks && !spinning->yielded)
        return;
    if (!spinning->yielded)
        spinning->failures = 0;
    else
        spinning->failures++;
    bool spins = spinning->failures < SPIN_FAILURES_FORGIVEN || spinning->failures % SPIN_TRIAL_EVERY == 0;
    spinning->allowed = spins ? SPIN_LOOKS_MAX : 0;
    spinning->empty_looks = 0;
    spinning->yielded = false;
}

/* One thread's wait. Set timeout_ms and zero the rest. */
struct vigil {
    int timeout_ms;
    bool worked;
    uint64_t began, busy_at;
};

/* Gives up the lock for a while, and returns with it held; false once the time is up. */
bool progress_pause(struct progress *progress, struct vigil *vigil, bool (*is_done)(void *), void *argument);

/* Polls every driver once, as a thread of the program. Returns whether any had work. */
static inline bool progress_poll(struct progress *progress)
{
    progress->polls++;
    progress_rouse(progress); /* a poll disarms the drivers, even one that finds no work */
    return progress_drive(progress);
}

/* With the lock; otherwise as progress_await, but that a condition once met may be asked again. */
static inline __attribute__((always_inline)) bool
progress_await_locked(struct progress *progress, int timeout_ms, bool (*is_done)(void *), void *argument)
{
    struct spinning *spinning = &progress->spinning;
    struct vigil vigil = {.timeout_ms = timeout_ms};
    progress->looks++;
    progress->handed_over = false;
    if (is_done(argument))
        return true;
    for (;;) {
        bool worked = progress_poll(progress);
        if (is_done(argument)) {
            spin_learn(spinning);
            return true;
        }
        vigil.worked |= worked;
        if (worked)
            spin_learn(spinning);
        else if (++spinning->empty_looks <= spinning->allowed && timeout_ms != 0)
            continue;
        if (!progress_pause(progress, &vigil, is_done, argument))
            return false;
    }
}
