#include "daemon/channels/verbs/porter.h"

#include <sys/epoll.h>

#include "daemon/channels/verbs/connection.h"
#include "daemon/rails/thread.h"

#define LOAD_BYTES (256 * KIB) /* under way on a connection; less is over before a thread has woken */
#define SPIN_NS (200 * MICROSECOND)

struct porter {
    struct rail_thread thread;
    struct spin spin;
    bool rung, asleep; /* atomic: it is wanted under the node's lock, and it waits in epoll */

    /* With the node's lock. */
    struct list due; /* to be posted for */
    struct verbs_connection *posting;

    /* With the outside lock. Others need both locks to take from these lists. */
    struct list polled, completed;
};

static void ring(struct porter *porter)
{
    __atomic_store_n(&porter->rung, true, __ATOMIC_SEQ_CST);
    if (__atomic_exchange_n(&porter->asleep, false, __ATOMIC_SEQ_CST))
        rail_thread_wake(&porter->thread);
}

static bool is_rung(const struct porter *porter)
{
    return __atomic_load_n(&porter->rung, __ATOMIC_SEQ_CST);
}

struct porter *porter_step_out(struct verbs_connection *connection)
{
    struct porter *porter = connection->porter;
    if (porter) {
        porter->posting = connection;
        rail_thread_step_out(&porter->thread);
    }
    return porter;
}

bool porter_step_in(struct porter *porter)
{
    if (!porter)
        return true;
    rail_thread_step_in(&porter->thread);
    bool kept = porter->posting;
    porter->posting = NULL;
    return kept;
}

void porter_attend(struct verbs_connection *connection)
{
    if (!list_empty(&connection->in_due))
        return;
    list_append(&connection->porter->due, &connection->in_due);
    ring(connection->porter);
}

void porter_let_go(struct verbs_connection *connection)
{
    struct porter *porter = connection->porter;
    ring(porter); /* which also makes it drop the events that it has fetched */
    pthread_mutex_lock(&porter->thread.outside);
    list_remove(&connection->in_porter);
    pthread_mutex_unlock(&porter->thread.outside);
    epoll_ctl(porter->thread.epoll, EPOLL_CTL_DEL, connection->watch.fd, NULL);
    list_remove(&connection->in_due);
    if (porter->posting == connection)
        porter->posting = NULL;
    connection->porter = NULL;
}

/* From here to await_completions, functions run outside. */
static bool sweep(struct porter *porter, bool (*look)(struct verbs_connection *))
{
    list_for_each (struct verbs_connection, connection, &porter->polled, in_porter) {
        if (look(connection)) {
            list_remove(&connection->in_porter);
            list_append(&porter->completed, &connection->in_porter);
        }
    }
    return !list_empty(&porter->completed);
}

static void sleep_on_channels(struct porter *porter, int limit_ms)
{
    struct epoll_event events[RAIL_THREAD_EVENTS_MAX];
    pthread_mutex_unlock(&porter->thread.outside);
    __atomic_store_n(&porter->asleep, true, __ATOMIC_SEQ_CST);
    int count =
        is_rung(porter) ? 0 : epoll_wait(porter->thread.epoll, events, RAIL_THREAD_EVENTS_MAX, limit_ms);
    __atomic_store_n(&porter->asleep, false, __ATOMIC_SEQ_CST);
    pthread_mutex_lock(&porter->thread.outside);
    for (int i = 0; i < count && !is_rung(porter); i++)
        if (events[i].data.ptr)
            completions_take_event(events[i].data.ptr);
}

/* Returns when there are completions, when it is rung, or after sleeping for the limit. */
static void await_completions(struct porter *porter, int limit_ms)
{
    uint64_t began = clock_now();
    for (uint64_t now = began; now - began < SPIN_NS && spin_pays(&porter->spin, now); now = clock_now()) {
        if (sweep(porter, completions_fetch) || is_rung(porter))
            return;
        if (list_empty(&porter->polled))
            break;
        pthread_mutex_unlock(&porter->thread.outside);
        spin_yield(&porter->spin);
        pthread_mutex_lock(&porter->thread.outside);
    }
    if (sweep(porter, completions_arm_and_fetch))
        return;
    sleep_on_channels(porter, limit_ms);
    sweep(porter, completions_fetch);
}

/* What falls due while it is outside waits for the next turn, so that the completions are not kept waiting.
 */
static void post_due(struct porter *porter)
{
    struct list due;
    list_take(&due, &porter->due);
    for (struct verbs_connection *connection;
         (connection = list_pop(&due, struct verbs_connection, in_due));) {
        if (list_empty(&connection->in_porter))
            list_append(&porter->polled, &connection->in_porter);
        connection_post(connection);
    }
}

static void handle_completed(struct porter *porter)
{
    for (struct verbs_connection *connection;
         (connection = list_pop(&porter->completed, struct verbs_connection, in_porter));) {
        list_append(&porter->polled, &connection->in_porter);
        completions_handle(connection);
    }
}

static bool is_loaded(const struct verbs_connection *connection)
{
    return connection->send.op_bytes >= LOAD_BYTES && connection->node->nics->threaded;
}

/* Returns how long it may sleep, in ms or -1. A loaded connection is looked at again when it moves. */
static int hand_back_idle(struct porter *porter)
{
    uint64_t now = porter->thread.node->now;
    int limit_ms = -1;
    list_for_each (struct verbs_connection, connection, &porter->polled, in_porter) {
        if (is_loaded(connection))
            connection->unloaded_at = 0;
        else if (!connection->unloaded_at)
            connection->unloaded_at = now;
        if (connection->unloaded_at && now - connection->unloaded_at >= RAIL_THREAD_LINGER_MS * MILLISECOND)
            connection_recall(connection);
        else if (connection->unloaded_at)
            limit_ms = RAIL_THREAD_LINGER_MS;
    }
    return limit_ms;
}

static void run_turn(struct rail_thread *thread)
{
    struct porter *porter = container_of(thread, struct porter, thread);
    post_due(porter);
    int limit_ms = hand_back_idle(porter);
    __atomic_store_n(&porter->rung, !list_empty(&porter->due), __ATOMIC_SEQ_CST);
    rail_thread_step_out(thread);
    await_completions(porter, limit_ms);
    rail_thread_step_in(thread);
    handle_completed(porter);
}

static void prepare(struct rail_thread *thread)
{
    struct porter *porter = container_of(thread, struct porter, thread);
    list_init(&porter->due);
    list_init(&porter->polled);
    list_init(&porter->completed);
}

static const struct rail_worker porter_kind = {sizeof(struct porter), prepare, run_turn};

bool porter_take(struct verbs_connection *connection)
{
    struct node *node = connection->node;
    struct rail_thread *thread =
        is_loaded(connection) ? rail_thread_of(node, connection->base.lane->rail, &porter_kind) : NULL;
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = connection};
    if (!thread || epoll_ctl(thread->epoll, EPOLL_CTL_ADD, connection->watch.fd, &event) < 0)
        return false;
    engine_unwatch(node, &connection->watch);
    poller_deactivate(&connection->poller);
    connection->porter = container_of(thread, struct porter, thread);
    connection->unloaded_at = 0;
    porter_attend(connection);
    return true;
}
