/* A rail's thread, started on first need. The rail's channel embeds it in its state, and gives it work. */
#pragma once

#include "daemon/node.h"

#define RAIL_THREAD_LINGER_MS 2 /* without a load, after which a connection goes back to the engine */
#define RAIL_THREAD_EVENTS_MAX 32

struct rail_thread {
    struct node *node;
    int epoll;               /* an event without a pointer is a wake-up */
    pthread_mutex_t outside; /* held while it works on connections without the node's lock */

    const struct rail_worker *kind;
    bool quit;
    pthread_t id;
    int wake_fd;
    const struct locality *placed_by;
};

struct rail_worker {
    size_t size; /* of the channel's state, which begins with the thread and is zeroed */
    void (*prepare)(struct rail_thread *thread);
    void (*turn)(struct rail_thread *thread); /* with the lock, which it drops to sleep in epoll */
};

/* Returns NULL if rails have no threads, or if none can be started. */
struct rail_thread *rail_thread_of(struct node *node, unsigned rail, const struct rail_worker *kind);
void rail_thread_wake(struct rail_thread *thread);
/* On the thread: trades the node's lock for the outside one, and back. Both keep errno. */
void rail_thread_step_out(struct rail_thread *thread);
void rail_thread_step_in(struct rail_thread *thread);
/* It has no connections left. Drops the lock while it waits. thread may be NULL. */
void rail_thread_stop(struct rail_thread *thread);
