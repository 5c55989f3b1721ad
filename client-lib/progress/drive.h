/* What the progress thread and the waiting threads have in common. Under the progress lock. */
#pragma once

#include "client-lib/progress/retire.h"

bool progress_run_sequels(struct progress *progress);

/* Walks the drivers, of which any may be removed on the way. */
static inline struct driver *progress_next_driver(struct progress *progress)
{
    struct list *link = progress->next_driver;
    if (link == &progress->drivers)
        return NULL;
    progress->next_driver = link->next;
    return container_of(link, struct driver, link);
}

/* Polls the drivers and runs the sequels that are due. Returns whether there was work. */
static inline bool progress_drive(struct progress *progress)
{
    if (unlikely(progress->polling))
        return false;
    progress->polling = true;
    bool worked = false;
    progress->next_driver = progress->drivers.next;
    for (struct driver *driver; (driver = progress_next_driver(progress));)
        worked |= driver->poll(driver);
    if (unlikely(!list_empty(&progress->locals.done[INNER_QUEUE]) ||
                 queue_may_have_requests(&progress_client(progress)->requests.queues[INNER_QUEUE])))
        worked |= progress_run_sequels(progress);
    progress->polling = false;
    return worked;
}

/* Arms every driver. Returns false if one has to be polled on. */
bool progress_arm(struct progress *progress);
/* The program has polled for the last time, and will sleep on something else than the library. */
void progress_hand_over(struct progress *progress);
/* For a thread that has more work: passes on its news, and lets those in who wait for the lock. */
void progress_let_others_in(struct progress *progress);
/* Without the lock: lets others run, as befits one who has to poll and has had nothing to do for so long. */
void progress_give_way(struct spin *spin, uint64_t idle_since, uint64_t now);
