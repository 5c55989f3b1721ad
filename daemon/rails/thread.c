#include "daemon/rails/thread.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/rails/cpus.h"
#include "daemon/rails/nics.h"

static void *run(void *argument)
{
    struct rail_thread *thread = argument;
    node_lock(thread->node);
    while (!thread->quit)
        thread->kind->turn(thread);
    node_unlock(thread->node);
    return NULL;
}

static void free_thread(struct rail_thread *thread)
{
    close(thread->epoll);
    close(thread->wake_fd);
    free(thread);
}

static struct rail_thread *start(struct node *node, const struct rail_worker *kind)
{
    struct rail_thread *thread = calloc(1, kind->size);
    if (!thread)
        return NULL;
    *thread = (struct rail_thread){.node = node,
                                   .epoll = epoll_create1(EPOLL_CLOEXEC),
                                   .outside = PTHREAD_MUTEX_INITIALIZER,
                                   .kind = kind,
                                   .wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    kind->prepare(thread);
    struct epoll_event event = {.events = EPOLLIN | EPOLLET};
    if (epoll_ctl(thread->epoll, EPOLL_CTL_ADD, thread->wake_fd, &event) < 0 ||
        pthread_create(&thread->id, NULL, run, thread) != 0) {
        free_thread(thread);
        return NULL;
    }
    return thread;
}

struct rail_thread *rail_thread_of(struct node *node, unsigned rail, const struct rail_worker *kind)
{
    struct nics *nics = node->nics;
    struct nic *nic = &nics->at[rail];
    bool fresh = !nic->thread;
    if (!nics->threaded)
        return NULL;
    if (fresh && !(nic->thread = start(node, kind))) {
        log_warning("cannot start a thread for rail %s, so the engine does its work; raise TasksMax=",
                    nic->name);
        nics->threaded = false;
    } else if (fresh || nic->thread->placed_by != nics->locality) {
        nic->thread->placed_by = nics->locality;
        cpus_place_rail_thread(node, rail, nic->thread->id);
    }
    return nic->thread;
}

void rail_thread_wake(struct rail_thread *thread)
{
    eventfd_write(thread->wake_fd, 1);
}

void rail_thread_step_out(struct rail_thread *thread)
{
    int error = errno;
    pthread_mutex_lock(&thread->outside);
    node_unlock(thread->node);
    errno = error;
}

void rail_thread_step_in(struct rail_thread *thread)
{
    int error = errno;
    pthread_mutex_unlock(&thread->outside);
    node_lock(thread->node);
    errno = error;
}

void rail_thread_stop(struct rail_thread *thread)
{
    if (!thread)
        return;
    thread->quit = true;
    rail_thread_wake(thread);
    node_unlock(thread->node);
    pthread_join(thread->id, NULL);
    node_lock(thread->node);
    free_thread(thread);
}
