#include "client-lib/progress/drive.h"

#include "client-lib/completion.h"
#include "client-lib/progress/retire.h"

#define SEQUELS_EACH_POLL 64
#define KEEN_TIME (2 * MILLISECOND)
#define NAP_MAX (200 * MICROSECOND)

void progress_lock_contended(struct progress *progress)
{
    __atomic_fetch_add(&progress->contenders, 1, __ATOMIC_RELAXED);
    yield_lock_contended(&progress->lock);
    __atomic_fetch_sub(&progress->contenders, 1, __ATOMIC_RELAXED);
}

void progress_let_others_in(struct progress *progress)
{
    bool contended = progress_is_wanted(progress);
    if (!contended && !progress->news)
        return;
    progress_unlock(progress);
    if (contended)
        sched_yield();
    progress_lock(progress);
}

void progress_unlock_with_news(struct progress *progress)
{
    struct requests *requests = &progress_client(progress)->requests;
    progress->news = false;
    yield_unlock(&progress->lock);
    yield_lock(&requests->lock);
    requests_wake(requests);
}

void progress_add_driver(struct progress *progress, struct driver *driver)
{
    list_append(&progress->drivers, &driver->link);
    progress_rouse(progress);
}

void progress_remove_driver(struct progress *progress, struct driver *driver)
{
    if (progress->next_driver == &driver->link)
        progress->next_driver = driver->link.next;
    list_remove(&driver->link);
}

struct gpurdma_copy_opts progress_opts(struct progress *progress, struct sequel *sequel)
{
    progress_rouse(progress);
    return (struct gpurdma_copy_opts){.size = sizeof(struct gpurdma_copy_opts),
                                      .flags = GPURDMA_NO_WAIT,
                                      .context = sequel,
                                      .queue = &progress_client(progress)->requests.queues[INNER_QUEUE]};
}

static bool take_inner_completion(struct progress *progress, struct gpurdma_completion *completion)
{
    struct local *local = list_first(&progress->locals.done[INNER_QUEUE], struct local, link);
    if (local) {
        local_describe(&progress->locals, local, completion, sizeof(*completion));
        local_retire(&progress->locals, local);
        return true;
    }
    struct requests *requests = &progress_client(progress)->requests;
    if (!queue_may_have_requests(&requests->queues[INNER_QUEUE]))
        return false;
    yield_lock(&requests->lock);
    requests_reap(requests);
    size_t count = completions_take(requests, INNER_QUEUE, completion, sizeof(*completion), 1);
    yield_unlock(&requests->lock);
    arena_trim(&requests->arena);
    return count;
}

bool progress_run_sequels(struct progress *progress)
{
    unsigned count = 0;
    for (struct gpurdma_completion completion;
         count < SEQUELS_EACH_POLL && take_inner_completion(progress, &completion); count++) {
        struct sequel *sequel = completion.context;
        sequel->done(sequel, &completion);
    }
    return count;
}

static bool arm_sequels(struct progress *progress)
{
    struct requests *requests = &progress_client(progress)->requests;
    const gpurdma_queue *queue = &requests->queues[INNER_QUEUE];
    bool due = !list_empty(&progress->locals.done[INNER_QUEUE]);
    if (!due && queue_may_have_requests(queue)) {
        yield_lock(&requests->lock);
        due = requests_arm_queue(requests, INNER_QUEUE);
        yield_unlock(&requests->lock);
    }
    return !due;
}

bool progress_arm(struct progress *progress)
{
    if (progress->armed || progress->polling)
        return progress->armed;
    bool armed = true;
    progress->polling = true;
    progress->next_driver = progress->drivers.next;
    for (struct driver *driver; (driver = progress_next_driver(progress));)
        armed = armed && driver->arm(driver);
    progress->polling = false;
    progress->armed = armed && arm_sequels(progress);
    return progress->armed;
}

void progress_hand_over(struct progress *progress)
{
    progress->handed_over = true;
    if (!progress_arm(progress))
        progress_rouse_thread(progress);
}

void progress_give_way(struct spin *spin, uint64_t idle_since, uint64_t now)
{
    uint64_t idle = now - idle_since;
    if (idle < KEEN_TIME && spin_pays(spin, now))
        spin_yield(spin);
    else
        nanosleep(&(struct timespec){.tv_nsec = (long)MIN(idle / 64 + 1, NAP_MAX)}, NULL);
}

void progress_lose_daemon(struct progress *progress)
{
    if (!progress_is_started(progress))
        return;
    progress_lock(progress);
    progress->polling = true;
    progress->next_driver = progress->drivers.next;
    for (struct driver *driver; (driver = progress_next_driver(progress));)
        if (driver->daemon_lost)
            driver->daemon_lost(driver);
    progress->polling = false;
    progress_rouse(progress);
    progress_unlock(progress);
}
