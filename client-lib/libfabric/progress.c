/* Polling the library's queues, and sleeping on them. They are polled without the domain's lock, because an
 * empty poll gives way to other processes. */
#include "client-lib/libfabric/op.h"

#include <signal.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define BATCH 32
#define AWAKE_TIME (100 * MICROSECOND)

static bool poll_queue(struct domain *domain, gpurdma_queue *queue)
{
    struct gpurdma_completion completions[BATCH];
    completions[0].size = sizeof(completions[0]);
    int count = gpurdma_queue_poll(queue, completions, BATCH, 0);
    if (count <= 0)
        return false;
    domain_lock(domain);
    for (int i = 0; i < count; i++) {
        struct op *op = completions[i].context;
        if (op) {
            op->request = 0;
            op->done(op, &completions[i]);
        }
    }
    domain_unlock(domain);
    return true;
}

bool domain_progress(struct domain *domain)
{
    return poll_queue(domain, domain->queue);
}

static void *serve(void *argument)
{
    struct domain *domain = argument;
    struct pollfd polled[] = {{domain->service.stop_fd, POLLIN, 0}, {domain->service.queue_fd, POLLIN, 0}};
    while (!polled[0].revents)
        if (!poll_queue(domain, domain->service.queue))
            poll(polled, ARRAY_SIZE(polled), -1);
    return NULL;
}

static int start_thread(struct domain *domain)
{
    if ((domain->service.queue_fd = gpurdma_queue_fd(domain->service.queue)) < 0)
        return fabric_failure(domain->service.queue_fd);
    if ((domain->service.stop_fd = eventfd(0, EFD_CLOEXEC)) < 0)
        return -errno;
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int error = pthread_create(&domain->service.thread, NULL, serve, domain);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (error)
        close(domain->service.stop_fd);
    else
        pthread_setname_np(domain->service.thread, "gpurdma-fabric");
    return error ? refuse(-FI_ENOMEM, "cannot start a thread; raise the limit on processes") : 0;
}

int service_start(struct domain *domain)
{
    if (domain->service.queue)
        return 0;
    int status = fabric_failure(gpurdma_queue_open(domain->client, &domain->service.queue));
    if (status == 0 && (status = start_thread(domain)) < 0) {
        gpurdma_queue_close(domain->service.queue);
        domain->service.queue = NULL;
    }
    return status;
}

void service_stop(struct domain *domain)
{
    if (!domain->service.queue)
        return;
    eventfd_write(domain->service.stop_fd, 1);
    pthread_join(domain->service.thread, NULL);
    close(domain->service.stop_fd);
}

void bell_ring_all(struct list *bell)
{
    list_for_each (struct sleeper, sleeper, bell, link)
        eventfd_write(sleeper->fd, 1);
}

struct wait {
    struct domain *domain;
    uint64_t deadline;
    bool (*is_ready)(void *argument);
    void *argument;
};

/* Unless it returns true, the queue is empty. */
static bool look(const struct wait *wait)
{
    for (;;) {
        bool more = domain_progress(wait->domain);
        domain_lock(wait->domain);
        bool ready = wait->is_ready(wait->argument);
        domain_unlock(wait->domain);
        if (ready || !more || clock_now() >= wait->deadline)
            return ready;
    }
}

static int sleep_until_ready(const struct wait *wait, int queue_fd, int bell_fd)
{
    while (!look(wait)) {
        uint64_t now = clock_now();
        if (now >= wait->deadline)
            return -FI_ETIMEDOUT;
        struct pollfd polled[] = {{bell_fd, POLLIN, 0}, {queue_fd, POLLIN, 0}};
        poll(polled, ARRAY_SIZE(polled),
             wait->deadline == UINT64_MAX ? -1 : (int)howmany(wait->deadline - now, MILLISECOND));
        eventfd_t count;
        if (polled[0].revents)
            eventfd_read(bell_fd, &count);
    }
    return 0;
}

static int sleep_on_bell(const struct wait *wait, struct list *bell)
{
    int queue_fd = gpurdma_queue_fd(wait->domain->queue);
    if (queue_fd < 0)
        return fabric_failure(queue_fd);
    struct sleeper sleeper = {.fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    if (sleeper.fd < 0)
        return -errno;
    domain_lock(wait->domain);
    list_append(bell, &sleeper.link);
    domain_unlock(wait->domain);
    int status = sleep_until_ready(wait, queue_fd, sleeper.fd);
    domain_lock(wait->domain);
    list_remove(&sleeper.link);
    domain_unlock(wait->domain);
    close(sleeper.fd);
    return status;
}

int domain_wait(struct domain *domain, struct list *bell, int timeout_ms, bool (*is_ready)(void *argument),
                void *argument)
{
    uint64_t began = clock_now();
    const struct wait wait = {domain, timeout_ms < 0 ? UINT64_MAX : began + timeout_ms * MILLISECOND,
                              is_ready, argument};
    while (!look(&wait)) {
        if (timeout_ms == 0)
            return -FI_ETIMEDOUT;
        if (clock_now() - began > AWAKE_TIME)
            return sleep_on_bell(&wait, bell);
    }
    return 0;
}
