#include "daemon/channels/verbs/porter.h"

#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/channels/verbs/connection.h"
#include "daemon/rails/cpus.h"

#define LOAD_BYTES (256 * KIB) /* under way on a connection; less is over before a thread has woken */
#define LINGER_MS 2            /* without such a load, after which a connection goes back to the engine */
#define SPIN_NS (200 * MICROSECOND)
#define EVENTS_MAX 32

struct porter {
    struct node *node;
    pthread_t thread;
    int epoll, wake_fd;
    struct spin spin;
    bool rung, asleep; /* atomic: it is wanted under the node's lock, and it waits in epoll */

    /* With the node's lock. */
    bool quit;
    struct list due; /* to be posted for */
    struct verbs_connection *posting;
    const struct locality *placed_by;

    /* Held while it works without the node's lock. Others need both locks to take from these lists. */
    pthread_mutex_t outside;
    struct list polled, completed;
};

static void ring(struct porter *porter)
{
    __atomic_store_n(&porter->rung, true, __ATOMIC_SEQ_CST);
    if (__atomic_exchange_n(&porter->asleep, false, __ATOMIC_SEQ_CST))
        eventfd_write(porter->wake_fd, 1);
}

static bool is_rung(const struct porter *porter)
{
    return __atomic_load_n(&porter->rung, __ATOMIC_SEQ_CST);
}

static void step_out(struct porter *porter)
{
    pthread_mutex_lock(&porter->outside);
    node_unlock(porter->node);
}

static void step_in(struct porter *porter)
{
    pthread_mutex_unlock(&porter->outside);
    node_lock(porter->node);
}

struct porter *porter_step_out(struct verbs_connection *connection)
{
    struct porter *porter = connection->porter;
    if (porter) {
        porter->posting = connection;
        step_out(porter);
    }
    return porter;
}

bool porter_step_in(struct porter *porter)
{
    if (!porter)
        return true;
    step_in(porter);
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
    pthread_mutex_lock(&porter->outside);
    list_remove(&connection->in_porter);
    pthread_mutex_unlock(&porter->outside);
    epoll_ctl(porter->epoll, EPOLL_CTL_DEL, connection->watch.fd, NULL);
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
    struct epoll_event events[EVENTS_MAX];
    pthread_mutex_unlock(&porter->outside);
    __atomic_store_n(&porter->asleep, true, __ATOMIC_SEQ_CST);
    int count = is_rung(porter) ? 0 : epoll_wait(porter->epoll, events, EVENTS_MAX, limit_ms);
    __atomic_store_n(&porter->asleep, false, __ATOMIC_SEQ_CST);
    pthread_mutex_lock(&porter->outside);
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
        pthread_mutex_unlock(&porter->outside);
        spin_yield(&porter->spin);
        pthread_mutex_lock(&porter->outside);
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
    uint64_t now = porter->node->now;
    int limit_ms = -1;
    list_for_each (struct verbs_connection, connection, &porter->polled, in_porter) {
        if (is_loaded(connection))
            connection->unloaded_at = 0;
        else if (!connection->unloaded_at)
            connection->unloaded_at = now;
        if (connection->unloaded_at && now - connection->unloaded_at >= LINGER_MS * MILLISECOND)
            connection_recall(connection);
        else if (connection->unloaded_at)
            limit_ms = LINGER_MS;
    }
    return limit_ms;
}

static void *run(void *argument)
{
    struct porter *porter = argument;
    node_lock(porter->node);
    while (!porter->quit) {
        post_due(porter);
        int limit_ms = hand_back_idle(porter);
        __atomic_store_n(&porter->rung, !list_empty(&porter->due) || porter->quit, __ATOMIC_SEQ_CST);
        step_out(porter);
        await_completions(porter, limit_ms);
        step_in(porter);
        handle_completed(porter);
    }
    node_unlock(porter->node);
    return NULL;
}

static void porter_free(struct porter *porter)
{
    close(porter->epoll);
    close(porter->wake_fd);
    free(porter);
}

static struct porter *porter_start(struct node *node, unsigned rail)
{
    struct porter *porter = malloc(sizeof(*porter));
    if (!porter)
        return NULL;
    *porter = (struct porter){.node = node,
                              .epoll = epoll_create1(EPOLL_CLOEXEC),
                              .wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                              .outside = PTHREAD_MUTEX_INITIALIZER};
    list_init(&porter->due);
    list_init(&porter->polled);
    list_init(&porter->completed);
    struct epoll_event event = {.events = EPOLLIN | EPOLLET};
    if (epoll_ctl(porter->epoll, EPOLL_CTL_ADD, porter->wake_fd, &event) < 0 ||
        pthread_create(&porter->thread, NULL, run, porter) != 0) {
        porter_free(porter);
        return NULL;
    }
    cpus_place_rail_thread(node, rail, porter->thread);
    return porter;
}

static struct porter *porter_of(struct node *node, unsigned index)
{
    struct rail *rail = &node->verbs->rails[index];
    if (!rail->porter && !(rail->porter = porter_start(node, index))) {
        log_warning("cannot start a thread for rail %s, so the engine does its work; raise TasksMax=",
                    rail->name);
        node->nics->threaded = false;
    } else if (rail->porter->placed_by != node->nics->locality) {
        rail->porter->placed_by = node->nics->locality;
        cpus_place_rail_thread(node, index, rail->porter->thread);
    }
    return rail->porter;
}

bool porter_take(struct verbs_connection *connection)
{
    struct node *node = connection->node;
    struct porter *porter = is_loaded(connection) ? porter_of(node, connection->base.lane->rail) : NULL;
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = connection};
    if (!porter || epoll_ctl(porter->epoll, EPOLL_CTL_ADD, connection->watch.fd, &event) < 0)
        return false;
    engine_unwatch(node, &connection->watch);
    poller_deactivate(&connection->poller);
    connection->porter = porter;
    connection->unloaded_at = 0;
    porter_attend(connection);
    return true;
}

void porter_stop(struct porter *porter)
{
    if (!porter)
        return;
    node_lock(porter->node);
    porter->quit = true;
    ring(porter);
    node_unlock(porter->node);
    pthread_join(porter->thread, NULL);
    porter_free(porter);
}
