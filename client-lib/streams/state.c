#include "client-lib/streams/state.h"

#include <stdlib.h>

#include "client-lib/streams/deferred.h"
#include "client-lib/streams/signal.h"

#define CHECK_INTERVAL (100 * MILLISECOND)
#define CHECKED_CONTEXTS_MAX 16U

static struct streams *streams_of(struct driver *driver)
{
    return container_of(driver, struct streams, driver);
}

static bool poll_streams(struct driver *driver)
{
    bool worked = deferred_poll(streams_of(driver));
    return signal_waits_poll(streams_of(driver)) || worked;
}

/* A store to a word wakes nobody. */
static bool arm_streams(struct driver *driver)
{
    return list_empty(&streams_of(driver)->polled) && list_empty(&streams_of(driver)->signal_waits);
}

static void lose_daemon(struct driver *driver)
{
    list_for_each (struct deferred, deferred, &streams_of(driver)->deferred, link)
        if (deferred->state == DEFERRED_WAITING && !deferred_is_captured(deferred))
            deferred_cancel(deferred, CAUSE_DAEMON_LOST);
    signal_waits_cancel(streams_of(driver), NULL, CAUSE_DAEMON_LOST);
}

void streams_check_soon(struct streams *streams)
{
    if (streams->check_state != CHECK_IDLE)
        return;
    streams->check_state = CHECK_DUE;
    alarm_set(&streams->client->progress, &streams->check_due, clock_now() + CHECK_INTERVAL);
}

static void start_check(struct alarm *alarm)
{
    struct streams *streams = container_of(alarm, struct streams, check_due);
    streams->check_state = CHECK_RUNNING;
    progress_add_gpu_chore(&streams->client->progress, &streams->check);
}

static size_t list_contexts(struct streams *streams, void **contexts)
{
    size_t count = 0;
    list_for_each (struct deferred, deferred, &streams->polled, polled) {
        size_t i = 0;
        while (i < count && contexts[i] != deferred->hold.stream.context)
            i++;
        if (i == count && count < CHECKED_CONTEXTS_MAX && deferred->hold.gate &&
            !deferred_is_captured(deferred))
            contexts[count++] = deferred->hold.stream.context;
    }
    return count;
}

/* A GPU chore, since the driver may keep it waiting while another thread's launch waits for a held stream. */
static void check_contexts(struct chore *chore)
{
    struct streams *streams = container_of(chore, struct streams, check);
    struct progress *progress = &streams->client->progress;
    void *contexts[CHECKED_CONTEXTS_MAX];
    progress_lock(progress);
    size_t count = list_contexts(streams, contexts);
    for (size_t i = 0; i < count; i++) {
        struct failure failure;
        progress_unlock(progress);
        int status = gpu_context_check(contexts[i], &failure);
        progress_lock(progress);
        list_for_each (struct deferred, deferred, &streams->deferred, link) {
            if (status == 0 || deferred->hold.stream.context != contexts[i] || deferred_is_captured(deferred))
                continue;
            deferred->lost = true;
            deferred_fail(deferred, &failure);
        }
    }
    streams->check_state = CHECK_IDLE;
    if (list_contexts(streams, contexts))
        streams_check_soon(streams);
    progress_announce(progress);
    progress_unlock(progress);
}

static bool is_idle(void *argument)
{
    struct streams *streams = argument;
    if (!list_empty(&streams->deferred) || !list_empty(&streams->signal_waits) ||
        streams->check_state == CHECK_RUNNING)
        return false;
    alarm_clear(&streams->client->progress, &streams->check_due);
    progress_remove_driver(&streams->client->progress, &streams->driver);
    __atomic_store_n(&streams->client->streams, NULL, __ATOMIC_RELEASE);
    return true;
}

void streams_let_go(gpurdma_client *client)
{
    struct streams *streams = __atomic_load_n(&client->streams, __ATOMIC_ACQUIRE);
    if (!streams)
        return;
    progress_lock(&client->progress);
    streams->closing = true;
    list_for_each (struct deferred, deferred, &streams->deferred, link)
        deferred_cancel(deferred, CAUSE_CANCELLED);
    signal_waits_cancel(streams, NULL, CAUSE_CANCELLED);
    progress_unlock(&client->progress);
}

static void close_streams(struct driver *driver)
{
    struct streams *streams = streams_of(driver);
    struct progress *progress = &streams->client->progress;
    streams_let_go(streams->client);
    progress_await(progress, -1, is_idle, streams);
    pinned_free(&streams->pinned);
    free(streams);
}

static struct streams *streams_new(gpurdma_client *client)
{
    struct streams *streams = malloc(sizeof(*streams));
    if (!streams)
        return NULL;
    *streams = (struct streams){.driver = {.poll = poll_streams,
                                           .arm = arm_streams,
                                           .daemon_lost = lose_daemon,
                                           .close = close_streams},
                                .client = client,
                                .check_due.fire = start_check,
                                .check.run = check_contexts};
    list_init(&streams->deferred);
    list_init(&streams->polled);
    list_init(&streams->signal_waits);
    pinned_init(&streams->pinned, client);
    progress_add_driver(&client->progress, &streams->driver);
    return streams;
}

int streams_get(gpurdma_client *client, struct streams **streams)
{
    int status = progress_start(client);
    if (status < 0)
        return status;
    progress_lock(&client->progress);
    if (!client->streams)
        __atomic_store_n(&client->streams, streams_new(client), __ATOMIC_RELEASE);
    *streams = client->streams;
    progress_unlock(&client->progress);
    return *streams ? 0 : fail_memory();
}

bool streams_are_held(const gpurdma_client *client)
{
    if (!client->streams)
        return false;
    list_for_each (struct deferred, deferred, &client->streams->polled, polled)
        if (deferred->on_stream && !deferred_is_captured(deferred))
            return true;
    return false;
}

struct forgotten {
    gpurdma_client *client;
    const void *object;
};

static bool is_unused(void *argument)
{
    const struct forgotten *forgotten = argument;
    if (!forgotten->client->streams)
        return true;
    list_for_each (struct deferred, deferred, &forgotten->client->streams->deferred, link)
        if (deferred_uses(deferred, forgotten->object))
            return false;
    return true;
}

void streams_forget(gpurdma_client *client, const void *object, enum cause cause)
{
    if (!__atomic_load_n(&client->streams, __ATOMIC_ACQUIRE))
        return;
    progress_lock(&client->progress);
    if (client->streams) {
        list_for_each (struct deferred, deferred, &client->streams->deferred, link)
            if (deferred_uses(deferred, object))
                deferred_cancel(deferred, cause);
        signal_waits_cancel(client->streams, object, cause);
    }
    progress_unlock(&client->progress);
    progress_await(&client->progress, -1, is_unused, &(struct forgotten){client, object});
}
