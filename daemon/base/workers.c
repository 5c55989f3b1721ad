#include <errno.h>

#include "daemon/base/log.h"
#include "daemon/node.h"

#define WORKERS_MAX 32U
#define STRAND_WORKERS_MAX 1024U
#define IDLE_SECONDS 2

static void finish_work(struct task *task)
{
    struct work *work = container_of(task, struct work, finished);
    work->done(work);
}

/* With the workers' lock. Returns NULL when this thread should end. */
static struct work *next_work(struct workers *workers)
{
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    until.tv_sec += IDLE_SECONDS;

    workers->idle++;
    while (!workers->queued && !workers->closing) {
        if (workers->threads == 1)
            pthread_cond_wait(&workers->changed, &workers->lock);
        else if (pthread_cond_clockwait(&workers->changed, &workers->lock, CLOCK_MONOTONIC, &until) ==
                     ETIMEDOUT &&
                 workers->threads > 1)
            break;
    }
    workers->idle--;
    if (!workers->queued)
        return NULL;
    workers->queued--;
    return list_pop(&workers->queue, struct work, finished.link);
}

static void *run_worker(void *argument)
{
    struct node *node = argument;
    struct workers *workers = &node->workers;
    pthread_setname_np(pthread_self(), "worker");

    pthread_mutex_lock(&workers->lock);
    for (struct work *work; (work = next_work(workers));) {
        pthread_mutex_unlock(&workers->lock);
        work->run(work);
        node_lock(node);
        control_post(node, &work->finished);
        node_unlock(node);
        pthread_mutex_lock(&workers->lock);
    }
    workers->threads--;
    pthread_cond_broadcast(&workers->changed);
    pthread_mutex_unlock(&workers->lock);
    return NULL;
}

/* With the workers' lock. */
static int add_worker(struct node *node)
{
    pthread_t thread;
    int error = pthread_create(&thread, NULL, run_worker, node);
    if (!error) {
        pthread_detach(thread);
        node->workers.threads++;
    }
    return -error;
}

void workers_open(struct node *node)
{
    struct workers *workers = &node->workers;
    pthread_mutex_init(&workers->lock, NULL);
    pthread_cond_init(&workers->changed, NULL);
    list_init(&workers->queue);
}

int workers_start(struct node *node)
{
    struct workers *workers = &node->workers;
    pthread_mutex_lock(&workers->lock);
    int status = add_worker(node);
    pthread_mutex_unlock(&workers->lock);
    return status;
}

void workers_close(struct node *node)
{
    struct workers *workers = &node->workers;
    pthread_mutex_lock(&workers->lock);
    workers->closing = true;
    pthread_cond_broadcast(&workers->changed);
    while (workers->threads)
        pthread_cond_wait(&workers->changed, &workers->lock);
    pthread_mutex_unlock(&workers->lock);
}

void work_start(struct node *node, struct work *work, void (*run)(struct work *), void (*done)(struct work *))
{
    struct workers *workers = &node->workers;
    task_init(&work->finished, finish_work);
    work->run = run;
    work->done = done;

    pthread_mutex_lock(&workers->lock);
    list_append(&workers->queue, &work->finished.link);
    workers->queued++;
    pthread_cond_signal(&workers->changed);
    unsigned limit = WORKERS_MAX + MIN(workers->busy_strands, STRAND_WORKERS_MAX);
    if (workers->queued > workers->idle && workers->threads < limit && add_worker(node) < 0)
        log_warning("cannot start a worker thread, so set-up waits; raise TasksMax= (ulimit -u)");
    pthread_mutex_unlock(&workers->lock);
}
