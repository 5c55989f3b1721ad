#include "client-lib/progress/await.h"

#include "client-lib/progress/retire.h"

#define LOOKS_PER_YIELD 8U

static void give_way(struct progress *progress, uint64_t idle_since, uint64_t now)
{
    progress->spinning.yielded = true;
    progress_unlock(progress);
    progress_give_way(&progress_client(progress)->requests.spin, idle_since, now);
    progress_lock(progress);
}

/* A caller's polling loop must not starve a daemon or another rank on the same core. */
static bool pause_poller(struct progress *progress, struct vigil *vigil)
{
    struct spinning *spinning = &progress->spinning;
    if (vigil->began || spinning->empty_looks <= spinning->allowed / 4 ||
        spinning->empty_looks % LOOKS_PER_YIELD != 0)
        return false;
    vigil->began = 1;
    spinning->yielded = true;
    progress_unlock(progress);
    spin_yield(&progress_client(progress)->requests.spin);
    progress_lock(progress);
    return true;
}

/* The condition is looked at after the ring's state is noted, so whatever fulfils it later cuts the sleep. */
static void sleep_for_news(struct progress *progress, uint64_t timeout, bool (*is_done)(void *),
                           void *argument)
{
    struct requests *requests = &progress_client(progress)->requests;
    yield_lock(&requests->lock);
    requests_reap(requests);
    uint32_t round = requests->sleepers.round, reaped = requests->reaped;
    yield_unlock(&requests->lock);
    if (is_done(argument))
        return;
    progress->spinning.yielded = true;
    progress->sleepers++;
    progress_unlock(progress);
    yield_lock(&requests->lock);
    if (round == requests->sleepers.round && reaped == requests->reaped)
        requests_sleep(requests, timeout);
    yield_unlock(&requests->lock);
    progress_lock(progress);
    progress->sleepers--;
}

bool progress_pause(struct progress *progress, struct vigil *vigil, bool (*is_done)(void *), void *argument)
{
    if (progress->depth > 1)
        return false; /* a callback, which cannot give up the lock */
    if (vigil->timeout_ms == 0)
        return pause_poller(progress, vigil);
    uint64_t now = clock_now();
    if (!vigil->began)
        vigil->began = vigil->busy_at = now;
    uint64_t waited = now - vigil->began;
    uint64_t limit = vigil->timeout_ms < 0 ? UINT64_MAX : (uint64_t)vigil->timeout_ms * MILLISECOND;
    if (waited >= limit)
        return false;
    if (vigil->worked) {
        vigil->worked = false;
        vigil->busy_at = now;
        progress_let_others_in(progress);
        return true;
    }
    bool keen =
        now - vigil->busy_at < YIELD_TIME && spin_pays(&progress_client(progress)->requests.spin, now);
    if (keen || !progress_arm(progress))
        give_way(progress, vigil->busy_at, now);
    else
        sleep_for_news(progress, limit == UINT64_MAX ? limit : limit - waited, is_done, argument);
    return true;
}

struct condition {
    bool (*is_done)(void *argument);
    void *argument;
    bool met;
};

/* A caller's condition may act when it is met, so it is not asked again. */
static bool is_met(void *argument)
{
    struct condition *condition = argument;
    return condition->met || (condition->met = condition->is_done(condition->argument));
}

bool progress_await(struct progress *progress, int timeout_ms, bool (*is_done)(void *argument),
                    void *argument)
{
    progress_lock(progress);
    bool done =
        progress_await_locked(progress, timeout_ms, is_met, &(struct condition){is_done, argument, false});
    progress_unlock(progress);
    return done;
}
