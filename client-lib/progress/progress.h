/* Work that the library does itself: messages, collectives, stream order.
 *
 * It all runs under one lock a client, on whichever thread has time: one that waits for a request, or else
 * the client's progress thread. The lock is recursive, so callbacks may make public calls that do not wait,
 * such as gpurdma_send, or gpurdma_copy with GPURDMA_NO_WAIT. Nothing under it may wait for another process;
 * that is what chores are for. It comes before every other lock of the client. Every function here but
 * progress_start and progress_await expects it to be held, and every callback but a chore's is called with
 * it. */
#pragma once

#include <gpurdma.h>

#include "client-lib/progress/local.h"
#include "client-lib/threads.h"

/* A source of work, such as an endpoint or a group. */
struct driver {
    struct list link;
    /* Does a bounded amount of work, and returns whether there was any. It may remove its own driver. */
    bool (*poll)(struct driver *driver);
    /* Nobody will poll until a watch fires, so it asks for a wake-up and then looks again. Returns false if
     * work has come, or if it cannot be woken and must be polled on. */
    bool (*arm)(struct driver *driver);
    /* Optional: this node's daemon has crashed or stayed away, so requests that need it must end. */
    void (*daemon_lost)(struct driver *driver);
    /* The client is being closed, newest driver first: it frees its owner, and removes the driver. Called
     * without the lock, while the daemon and the progress thread still serve. */
    void (*close)(struct driver *driver);
};

/* A descriptor, edge-triggered. It is looked at while nobody polls, and every few milliseconds otherwise. */
struct fd_watch {
    int fd;
    void (*ready)(struct fd_watch *watch, uint32_t events);
};

/* A zeroed alarm with fire set is ready for use. */
struct alarm {
    void (*fire)(struct alarm *alarm);
    struct heap_node node;
};

/* Something slow, such as a registration. Chores run in order, without the lock, on a thread of their own.
 */
struct chore {
    struct list link;
    void (*run)(struct chore *chore);
};

/* The sequel of a request that the library makes for itself, with the options of progress_opts. */
struct sequel {
    void (*done)(struct sequel *sequel, const struct gpurdma_completion *completion);
};

/* See spin_learn. */
struct spinning {
    unsigned allowed, empty_looks, failures;
    bool yielded;
};

struct progress {
    struct yield_lock lock;
    unsigned depth;
    void *holder;
    uint32_t contenders;
    bool started;
    bool news;        /* sleepers must look again once the lock is released */
    bool handed_over; /* the program waits on a queue's descriptor, and has not looked since */
    bool armed, polling, quit;
    unsigned sleepers;
    /* By the program's threads. A look needs no poll if what it is for has happened already. */
    uint32_t looks, polls;
    struct spinning spinning;
    struct list drivers, *next_driver;
    struct heap alarms;
    struct progress_threads *threads;
    struct locals locals;
};

/* For the client, without the lock. */
void progress_init(struct progress *progress);
void progress_lose_daemon(struct progress *progress);
void progress_stop(struct progress *progress);
void progress_free(struct progress *progress);

static inline bool progress_is_started(const struct progress *progress)
{
    return __atomic_load_n(&progress->started, __ATOMIC_ACQUIRE);
}

/* Without the lock. Starts the progress thread on first need; call it before anything else here. */
int progress_start(gpurdma_client *client);

void progress_lock_contended(struct progress *progress) __attribute__((cold));

static inline void progress_lock(struct progress *progress)
{
    void *self = __builtin_thread_pointer();
    if (__atomic_load_n(&progress->holder, __ATOMIC_RELAXED) != self) {
        if (unlikely(!yield_trylock(&progress->lock)))
            progress_lock_contended(progress);
        __atomic_store_n(&progress->holder, self, __ATOMIC_RELAXED);
    }
    progress->depth++;
}

static inline bool progress_is_wanted(const struct progress *progress)
{
    return __atomic_load_n(&progress->contenders, __ATOMIC_RELAXED);
}

void progress_unlock_with_news(struct progress *progress);

static inline void progress_unlock(struct progress *progress)
{
    if (--progress->depth > 0)
        return;
    __atomic_store_n(&progress->holder, NULL, __ATOMIC_RELAXED);
    if (unlikely(progress->news))
        progress_unlock_with_news(progress);
    else
        yield_unlock(&progress->lock);
}

void progress_add_driver(struct progress *progress, struct driver *driver);
void progress_remove_driver(struct progress *progress, struct driver *driver);

void progress_rouse_thread(struct progress *progress);

/* A driver has been given work that no watch will announce, so somebody has to poll or arm it again. */
static inline void progress_rouse(struct progress *progress)
{
    if (unlikely(progress->armed))
        progress_rouse_thread(progress);
}

/* Something has happened that a thread in progress_await may be waiting for. */
static inline void progress_announce(struct progress *progress)
{
    progress->news |= progress->sleepers > 0;
}

int progress_watch(struct progress *progress, struct fd_watch *watch);
/* On return `ready` is not called any more, and the descriptor may be closed. */
void progress_unwatch(struct progress *progress, struct fd_watch *watch);

/* Setting it again moves it. */
void alarm_set(struct progress *progress, struct alarm *alarm, uint64_t when);
void alarm_clear(struct progress *progress, struct alarm *alarm);

void progress_add_chore(struct progress *progress, struct chore *chore);
/* For CUDA calls that may wait for all of a context's work: those that allocate, free, load, open or close.
 * They run in order on yet another thread, since a held stream may be waiting for a chore. It never waits for
 * these. */
void progress_add_gpu_chore(struct progress *progress, struct chore *chore);

/* Options for any call that makes a request. The call must be made under the lock and ask for an id. The
 * request is retired before its sequel runs, which is never from within that call. */
struct gpurdma_copy_opts progress_opts(struct progress *progress, struct sequel *sequel);

/* Whether local_begin would have nothing to do but local_take, which cannot fail. */
static inline bool local_is_at_hand(const struct progress *progress, const struct gpurdma_copy_opts *opts)
{
    return progress->locals.free && !(opts && opts->timeout_ms);
}

static inline struct local *local_take(struct progress *progress, const struct gpurdma_copy_opts *opts,
                                       bool reported, void (*cancel)(struct local *, enum cause))
{
    struct local *local = container_of(progress->locals.free, struct local, link);
    unsigned queue = opts && opts->queue ? opts->queue->index : 0;
    progress->locals.free = local->link.next;
    local_prefetch(local->link.next);
    progress->locals.unretired[queue]++;
    local->id += LOCALS_MAX;
    local->context = opts ? opts->context : NULL;
    local->cancel = cancel;
    local->state = SLOT_RUNNING;
    local->queue = (uint8_t)queue;
    local->reported = reported;
    local->flags = 0;
    local->bytes = local->message_bytes = local->tag = local->data = local->peer = 0;
    return local;
}

/* Begins a request with the context, queue and deadline of `opts`, which is NULL or comes from options_read.
 * Unless it is reported, its success frees it. */
static inline int local_begin(struct progress *progress, const struct gpurdma_copy_opts *opts, bool reported,
                              void (*cancel)(struct local *, enum cause), struct local **local)
{
    int status = likely(local_is_at_hand(progress, opts)) ? 0 : local_prepare(progress, opts);
    if (unlikely(status < 0))
        return status;
    *local = local_take(progress, opts, reported, cancel);
    return 0;
}

/* Ends it, once. It is not the maker's any more. */
static inline void local_end(struct progress *progress, struct local *local, enum cause cause)
{
    struct locals *locals = &progress->locals;
    if (unlikely(local->deadline))
        local_drop_deadline(progress, local);
    if (!cause && !local->reported) {
        local_free(locals, local);
        return;
    }
    unsigned queue = local->queue;
    local->cause = (uint16_t)cause;
    local->state = SLOT_DONE;
    list_append(&locals->done[queue], &local->link);
    if (queue != INNER_QUEUE)
        progress_announce(progress);
    if (unlikely(queue == INNER_QUEUE || locals->armed_queues & (1ULL << queue)))
        local_tell_end(progress, queue);
}

/* Without the lock. Polls, then sleeps, until `is_done` says so, which is called with the lock and again
 * after each progress_announce. Returns false if the time is up first. */
bool progress_await(struct progress *progress, int timeout_ms, bool (*is_done)(void *argument),
                    void *argument);
