/* Handing work to the control thread and to workers. */
#pragma once

#include <pthread.h>

#include "proto/list.h"

struct node;

/* Queuing a task that is already queued does nothing. It may free itself when it runs. */
struct task {
    struct list link;
    void (*run)(struct task *task);
};

static inline void task_init(struct task *task, void (*run)(struct task *task))
{
    list_init(&task->link);
    task->run = run;
}

static inline void task_cancel(struct task *task)
{
    list_remove(&task->link);
}

struct mailbox {
    struct list tasks;
    int wake_fd;
    struct event *event;
};

int mailbox_open(struct node *node);
/* Runs what is left once the event loop has ended. */
void mailbox_drain(struct node *node);
void mailbox_close(struct node *node);
/* Runs the task on the control thread. It is entered with the lock, and may drop it for a while. */
void control_post(struct node *node, struct task *task);

struct work {
    struct task finished;
    void (*run)(struct work *work);  /* on a worker, without the lock */
    void (*done)(struct work *work); /* then on the control thread, with it; may free the work */
};

/* Threads come with demand and go when idle, so that one slow piece of work holds up no other. One stays,
 * so that work is done even when no thread can be started. */
struct workers {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct list queue; /* struct work */
    unsigned threads, idle, queued;
    bool closing;
    unsigned busy_strands; /* with the node's lock */
};

void workers_open(struct node *node);
int workers_start(struct node *node);
/* Without the lock. Waits for work that has begun. */
void workers_close(struct node *node);
void work_start(struct node *node, struct work *work, void (*run)(struct work *),
                void (*done)(struct work *));

/* Work that one client can make last for ever. It runs in turn, and leaves other work all its threads. */
struct strand {
    struct node *node;
    struct work turn, *current;
    struct list waiting;
};

void strand_init(struct strand *strand, struct node *node);
void strand_start(struct strand *strand, struct work *work, void (*run)(struct work *),
                  void (*done)(struct work *));
