/* The engine thread's loop. Its callbacks run on that thread; anybody who holds the lock may set them up. */
#pragma once

#include <pthread.h>

#include "daemon/base/tasks.h"
#include "proto/heap.h"
#include "proto/spin.h"

struct epoll_event;
struct node;

/* A descriptor. ready may be called when there is nothing to do. */
struct watch {
    int fd;
    void (*ready)(struct watch *watch, uint32_t events);
    /* Optional: reads without being told that there is input, and returns whether there was. While all events
     * are this descriptor's, that is done in place of asking epoll, which saves a system call on each. */
    bool (*look)(struct watch *watch);
};

/* Something looked at every turn while it is busy. After a short while without progress it is asked to arm a
 * wake-up, normally a watch that activates it again, and is then left alone. poll may deactivate or free its
 * own poller, and any other. */
struct poller {
    struct list link;
    bool (*poll)(struct poller *poller); /* returns whether it made progress */
    bool (*arm)(struct poller *poller);  /* returns false, to be polled on, if work came in meanwhile */
    uint64_t busy_at;
};

struct timer {
    void (*fire)(struct timer *timer);
    struct heap_node node;
};

static inline bool timer_is_set(const struct timer *timer)
{
    return timer->node.inserted;
}

/* Something that waits for a rare event: a link coming up, a grant resolved, a gate falling quiet. Whoever
 * causes one calls engine_changed, and every waiter then checks its own condition. A waiter is taken off the
 * list before its check, which calls engine_wait again if it has to. */
struct waiter {
    struct list link;
    void (*check)(struct waiter *waiter);
};

/* What the flows to one node have under way. */
struct load {
    unsigned spent[PRIORITY_COUNT];
    uint64_t progress_at[PRIORITY_COUNT];
    uint64_t chunks_moved;
    struct share *shares;
    uint64_t served; /* where a new share begins */
};

struct engine {
    pthread_t thread;
    int epoll, wake_fd;
    bool asleep, changed, quit;
    bool gave_news; /* to another process, which may be waiting for this core */
    struct spin spin;
    struct favourite {
        int fd;
        unsigned streak; /* events in a row that were input on it */
        uint64_t epoll_at;
        /* Turns in which only the rings are looked at: a yield does not always reach the client at once. */
        unsigned client_turns;
    } favourite;
    struct due_answer {
        uint64_t until;           /* 0 if none is awaited */
        unsigned skip, next_skip; /* how many are not awaited, after one that came late */
    } answer;
    uint64_t busy_at, sleep_until;
    uint64_t active_at[PRIORITY_COUNT]; /* when work of each priority was last seen */
    struct load load;                   /* of the flows within this node */
    struct watch **watches;             /* by descriptor, since an event can outlive its watch */
    size_t watch_capacity;
    struct list pollers, waiters, finished_ops, deferred, postponed;
    uint64_t turn;
    struct heap timers;
};

int engine_open(struct node *node);
int engine_start(struct node *node);
void engine_stop(struct node *node); /* without the lock */
void engine_close(struct node *node);
/* count is negative if epoll was not asked. Returns whether anything happened. */
bool engine_run_turn(struct node *node, const struct epoll_event *events, int count);
/* Whether the engine sleeps though it has work. If so, the caller has to write to wake_fd. */
bool engine_claim_wake(struct node *node);

/* Starts watching for epoll events, or changes them. */
int engine_watch(struct node *node, struct watch *watch, uint32_t events);
void engine_unwatch(struct node *node, struct watch *watch);
/* No watch is looked at without an event, until one has had them all again for a while. */
void engine_forget_favourite(struct node *node);

void poller_init(struct poller *poller, bool (*poll)(struct poller *), bool (*arm)(struct poller *));
void poller_activate(struct node *node, struct poller *poller);
void poller_deactivate(struct poller *poller);

/* How many bytes one source of work may move in a turn: few while a higher priority is about, so that it does
 * not wait long for its own. */
uint64_t engine_turn_bytes(const struct node *node, unsigned priority);

/* A call has gone to a peer. Its answer is awaited without giving way, as long as answers come that soon. */
void engine_await_answer(struct node *node);
void engine_await_answer_for(struct node *node, uint64_t patience);
void engine_got_answer(struct node *node);

/* Runs the task at the end of the turn, so that what the turn has queued goes out in one batch. */
void engine_defer(struct node *node, struct task *task);

/* Runs it at the end of the next turn: its owner has had its share of this one. */
void engine_postpone(struct node *node, struct task *task);

/* A zeroed timer with fire set is ready for use. Setting it again moves it. */
void timer_set(struct node *node, struct timer *timer, uint64_t when);
void timer_clear(struct node *node, struct timer *timer);
void timers_fire_due(struct node *node);

void waiter_init(struct waiter *waiter, void (*check)(struct waiter *));
void engine_wait(struct node *node, struct waiter *waiter);
void waiter_cancel(struct waiter *waiter);
void engine_changed(struct node *node);
