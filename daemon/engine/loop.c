#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "daemon/engine/op.h"

#define CROWDED_SPIN_NS (5 * MICROSECOND)
#define SPIN_NS (200 * MICROSECOND) /* how long to stay awake for more work */
#define LONG_TURN_BYTES MIB
#define SHORT_TURN_BYTES (128 * KIB)
#define SHORT_TURNS_FOR (200 * MILLISECOND)
#define ANSWER_NS (50 * MICROSECOND)
#define ANSWERS_SKIPPED_MAX 1024U
#define FAVOURITE_STREAK 8
#define CLIENT_TURNS 3
#define IDLE_TURNS_EACH_YIELD 4 /* while no client is active */
#define EPOLL_WHEN_FREE_NS (60 * MICROSECOND)
#define EPOLL_AT_LEAST_NS (100 * MICROSECOND)
#define EVENTS_MAX 64
#define HANDOVER_YIELDS 200

int engine_watch(struct node *node, struct watch *watch, uint32_t events)
{
    struct engine *engine = &node->engine;
    size_t fd = (size_t)watch->fd;
    if (fd >= engine->watch_capacity) {
        size_t capacity = 2 * fd + 64;
        struct watch **watches = reallocarray(engine->watches, capacity, sizeof(void *));
        if (!watches)
            return -ENOMEM;
        memset(watches + engine->watch_capacity, 0, (capacity - engine->watch_capacity) * sizeof(void *));
        engine->watches = watches;
        engine->watch_capacity = capacity;
    }
    struct epoll_event event = {.events = events, .data.fd = watch->fd};
    if (epoll_ctl(engine->epoll, engine->watches[fd] ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, watch->fd, &event) < 0)
        return -errno;
    engine->watches[fd] = watch;
    engine_forget_favourite(node);
    return 0;
}

void engine_forget_favourite(struct node *node)
{
    node->engine.favourite.streak = 0;
}

void engine_unwatch(struct node *node, struct watch *watch)
{
    struct engine *engine = &node->engine;
    if ((size_t)watch->fd >= engine->watch_capacity || engine->watches[watch->fd] != watch)
        return;
    epoll_ctl(engine->epoll, EPOLL_CTL_DEL, watch->fd, NULL);
    engine->watches[watch->fd] = NULL;
}

void poller_init(struct poller *poller, bool (*poll)(struct poller *), bool (*arm)(struct poller *))
{
    *poller = (struct poller){.poll = poll, .arm = arm};
    list_init(&poller->link);
}

void poller_activate(struct node *node, struct poller *poller)
{
    poller->busy_at = node->now;
    if (list_empty(&poller->link))
        list_append(&node->engine.pollers, &poller->link);
}

void poller_deactivate(struct poller *poller)
{
    list_remove(&poller->link);
}

uint64_t engine_turn_bytes(const struct node *node, unsigned priority)
{
    for (unsigned higher = priority + 1; higher < PRIORITY_COUNT; higher++)
        if (node->now - node->engine.active_at[higher] < SHORT_TURNS_FOR)
            return SHORT_TURN_BYTES;
    return LONG_TURN_BYTES;
}

void engine_defer(struct node *node, struct task *task)
{
    if (list_empty(&task->link))
        list_append(&node->engine.deferred, &task->link);
}

void engine_postpone(struct node *node, struct task *task)
{
    task_cancel(task);
    list_append(&node->engine.postponed, &task->link);
}

void engine_await_answer_for(struct node *node, uint64_t patience)
{
    struct due_answer *answer = &node->engine.answer;
    if (answer->skip)
        answer->skip--;
    else if (!answer->until)
        answer->until = node->now + patience;
}

void engine_await_answer(struct node *node)
{
    engine_await_answer_for(node, ANSWER_NS);
}

void engine_got_answer(struct node *node)
{
    struct due_answer *answer = &node->engine.answer;
    if (answer->until)
        *answer = (struct due_answer){0};
}

/* A late one may mean that the peer's daemon is waiting for this very core. */
static bool answer_is_due(struct node *node)
{
    struct due_answer *answer = &node->engine.answer;
    if (answer->until && node->now >= answer->until) {
        answer->until = 0;
        answer->skip = answer->next_skip;
        answer->next_skip = MIN(2 * answer->next_skip + 1, ANSWERS_SKIPPED_MAX);
    }
    return answer->until;
}

void waiter_init(struct waiter *waiter, void (*check)(struct waiter *))
{
    list_init(&waiter->link);
    waiter->check = check;
}

void engine_wait(struct node *node, struct waiter *waiter)
{
    if (list_empty(&waiter->link))
        list_append(&node->engine.waiters, &waiter->link);
}

void waiter_cancel(struct waiter *waiter)
{
    list_remove(&waiter->link);
}

void engine_changed(struct node *node)
{
    node->engine.changed = true;
}

static bool dispatch_events(struct engine *engine, const struct epoll_event *events, int count)
{
    for (int i = 0; i < count; i++) {
        size_t fd = (size_t)events[i].data.fd;
        bool again = events[i].data.fd == engine->favourite.fd && events[i].events == EPOLLIN;
        engine->favourite.streak = again ? MIN(engine->favourite.streak + 1, FAVOURITE_STREAK) : 0;
        engine->favourite.fd = events[i].data.fd;
        if (fd < engine->watch_capacity && engine->watches[fd])
            engine->watches[fd]->ready(engine->watches[fd], events[i].events);
    }
    return count > 0;
}

/* Whether it is time to sleep, having last made progress then. */
static bool has_idled(const struct node *node, uint64_t busy_at)
{
    return node->now - busy_at > (spin_pays(&node->engine.spin, node->now) ? SPIN_NS : CROWDED_SPIN_NS);
}

static bool run_pollers(struct node *node)
{
    struct list *active = &node->engine.pollers;
    struct list due;
    bool progress = false;
    list_take(&due, active);
    for (struct poller *poller; (poller = list_pop(&due, struct poller, link));) {
        if (!has_idled(node, poller->busy_at))
            list_append(active, &poller->link);
        else if (poller->arm(poller))
            continue;
        else
            poller_activate(node, poller);
        if (!poller->poll(poller))
            continue;
        progress = true;
        /* Only a poller that is still on the list is sure not to have been freed. */
        if (active->prev == &poller->link)
            poller->busy_at = node->now;
    }
    return progress;
}

static void check_waiters(struct engine *engine)
{
    struct list due;
    engine->changed = false;
    list_take(&due, &engine->waiters);
    for (struct waiter *waiter; (waiter = list_pop(&due, struct waiter, link));)
        waiter->check(waiter);
}

/* Follows the turn's events through to their last consequence. Deferred tasks go last, to batch the most. */
static bool settle(struct engine *engine)
{
    for (bool progress = false;; progress = true) {
        struct op *op;
        struct task *task;
        if ((op = list_pop(&engine->finished_ops, struct op, link)))
            op->done(op);
        else if (engine->changed)
            check_waiters(engine);
        else if ((task = list_pop(&engine->deferred, struct task, link)))
            task->run(task);
        else
            return progress;
    }
}

static bool has_work(const struct engine *engine)
{
    return !list_empty(&engine->pollers) || !list_empty(&engine->finished_ops) ||
           !list_empty(&engine->deferred) || !list_empty(&engine->postponed) || engine->changed ||
           engine->quit;
}

bool engine_claim_wake(struct node *node)
{
    struct engine *engine = &node->engine;
    bool earlier_timer = engine->timers.least && engine->timers.least->key < engine->sleep_until;
    if (!engine->asleep || !(earlier_timer || has_work(engine)))
        return false;
    engine->asleep = false;
    return true;
}

/* Returns the timeout for epoll. */
static int plan_sleep(struct node *node)
{
    struct engine *engine = &node->engine;
    if (has_work(engine) || !has_idled(node, engine->busy_at))
        return 0;
    engine->asleep = true;
    engine->sleep_until = engine->timers.least ? engine->timers.least->key : UINT64_MAX;
    if (!engine->timers.least)
        return -1;
    uint64_t wait = engine->sleep_until > node->now ? engine->sleep_until - node->now : 0;
    return (int)MIN(wait / MILLISECOND + 1, INT32_MAX);
}

/* A mutex is not fair, and an engine that took it back at once would starve the other threads. */
static void take_turn(struct node *node)
{
    for (int i = 0; i < HANDOVER_YIELDS && __atomic_load_n(&node->contenders, __ATOMIC_RELAXED); i++)
        sched_yield();
    pthread_mutex_lock(&node->lock);
    node->now = clock_now();
    node->engine.asleep = false;
}

static struct watch *favourite_watch(const struct engine *engine)
{
    size_t fd = (size_t)engine->favourite.fd;
    bool has_one = engine->favourite.streak == FAVOURITE_STREAK && fd < engine->watch_capacity;
    return has_one && engine->watches[fd] && engine->watches[fd]->look ? engine->watches[fd] : NULL;
}

bool engine_run_turn(struct node *node, const struct epoll_event *events, int count)
{
    struct engine *engine = &node->engine;
    engine->turn++;
    for (struct task *task; (task = list_pop(&engine->postponed, struct task, link));)
        engine_defer(node, task);

    bool progress = dispatch_events(engine, events, count);
    progress |= run_pollers(node);
    struct watch *favourite =
        count < 0 && !progress && !engine->favourite.client_turns ? favourite_watch(engine) : NULL;
    progress |= favourite && favourite->look(favourite);
    timers_fire_due(node);
    return settle(engine) || progress;
}

/* Beside a favourite, epoll is asked now and then, at best just after sending, when there is time to spare.
 */
static bool needs_epoll(struct node *node, int timeout, bool has_time)
{
    struct engine *engine = &node->engine;
    uint64_t since = node->now - engine->favourite.epoll_at;
    if (!timeout && favourite_watch(engine) && since < (has_time ? EPOLL_WHEN_FREE_NS : EPOLL_AT_LEAST_NS))
        return false;
    engine->favourite.epoll_at = node->now;
    return true;
}

static bool should_give_way(struct node *node, bool progress)
{
    struct engine *engine = &node->engine;
    bool news = engine->gave_news;
    engine->gave_news = false;
    if (news)
        engine->favourite.client_turns = CLIENT_TURNS;
    else if (engine->favourite.client_turns)
        engine->favourite.client_turns = progress ? 0 : engine->favourite.client_turns - 1;
    if (!spin_pays(&engine->spin, node->now) || (!news && (progress || answer_is_due(node))))
        return false;
    return news || !list_empty(&engine->pollers) || engine->turn % IDLE_TURNS_EACH_YIELD == 0;
}

static void *run_engine(void *argument)
{
    struct node *node = argument;
    struct engine *engine = &node->engine;
    struct epoll_event events[EVENTS_MAX];
    pthread_setname_np(pthread_self(), "engine");

    for (int count = 0;;) {
        take_turn(node);
        if (engine->quit)
            break;
        bool progress = engine_run_turn(node, events, count);
        if (progress)
            engine->busy_at = node->now;

        int timeout = plan_sleep(node);
        bool give_way = should_give_way(node, progress) && timeout == 0;
        bool ask_epoll = needs_epoll(node, timeout, progress && !give_way);
        pthread_mutex_unlock(&node->lock);
        if (give_way)
            spin_yield(&engine->spin);
        count = ask_epoll ? epoll_wait(engine->epoll, events, EVENTS_MAX, timeout) : -1;
    }
    settle(engine);
    pthread_mutex_unlock(&node->lock);
    return NULL;
}

int engine_open(struct node *node)
{
    struct engine *engine = &node->engine;
    list_init(&engine->pollers);
    list_init(&engine->waiters);
    list_init(&engine->finished_ops);
    list_init(&engine->deferred);
    list_init(&engine->postponed);
    if ((engine->epoll = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
        (engine->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        return -errno;
    /* Edge-triggered, so that it never has to be read. */
    struct epoll_event event = {.events = EPOLLIN | EPOLLET, .data.fd = engine->wake_fd};
    return epoll_ctl(engine->epoll, EPOLL_CTL_ADD, engine->wake_fd, &event) < 0 ? -errno : 0;
}

int engine_start(struct node *node)
{
    return -pthread_create(&node->engine.thread, NULL, run_engine, node);
}

void engine_stop(struct node *node)
{
    node_lock(node);
    node->engine.quit = true;
    node_unlock(node);
    pthread_join(node->engine.thread, NULL);
}

void engine_close(struct node *node)
{
    close(node->engine.epoll);
    close(node->engine.wake_fd);
    free(node->engine.watches);
}
