#include "daemon/channels/verbs/wrecker.h"

#include <stdlib.h>

#include "daemon/channels/verbs/queues.h"

struct wreck {
    struct list link;
    struct rdma_cm_id *id;
    struct queues queues;
};

/* rdma_cm wants the queue pair gone before its id. */
static void demolish(struct wreck *wreck)
{
    queues_free(&wreck->queues);
    if (wreck->id)
        rdma_destroy_id(wreck->id);
}

static void *run(void *argument)
{
    struct wrecker *wrecker = argument;
    pthread_setname_np(pthread_self(), "wrecker");
    pthread_mutex_lock(&wrecker->lock);
    for (struct wreck *wreck;
         (wreck = list_pop(&wrecker->wrecks, struct wreck, link)) || !wrecker->closing;) {
        if (!wreck) {
            pthread_cond_wait(&wrecker->changed, &wrecker->lock);
            continue;
        }
        pthread_mutex_unlock(&wrecker->lock);
        demolish(wreck);
        free(wreck);
        pthread_mutex_lock(&wrecker->lock);
    }
    pthread_mutex_unlock(&wrecker->lock);
    return NULL;
}

void wrecker_init(struct wrecker *wrecker)
{
    *wrecker = (struct wrecker){.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    list_init(&wrecker->wrecks);
}

/* Fetching an event, which this thread alone does, may change the state of the id's queue pair. */
static void disown(const struct wreck *wreck)
{
    if (wreck->id) {
        wreck->id->context = NULL;
        wreck->id->qp = NULL;
    }
    if (wreck->queues.qp)
        wreck->queues.qp->qp_context = NULL;
    if (wreck->queues.cq)
        wreck->queues.cq->cq_context = NULL;
}

void wrecker_take(struct wrecker *wrecker, struct rdma_cm_id *id, const struct queues *queues)
{
    struct wreck wreck = {.id = id, .queues = queues ? *queues : (struct queues){0}};
    disown(&wreck);
    if (!wrecker->started)
        wrecker->started = pthread_create(&wrecker->thread, NULL, run, wrecker) == 0;
    struct wreck *queued = wrecker->started ? malloc(sizeof(*queued)) : NULL;
    if (!queued) {
        demolish(&wreck); /* better slow than lost for good */
        return;
    }
    *queued = wreck;
    pthread_mutex_lock(&wrecker->lock);
    list_append(&wrecker->wrecks, &queued->link);
    pthread_cond_signal(&wrecker->changed);
    pthread_mutex_unlock(&wrecker->lock);
}

void wrecker_close(struct wrecker *wrecker)
{
    pthread_mutex_lock(&wrecker->lock);
    wrecker->closing = true;
    pthread_cond_signal(&wrecker->changed);
    pthread_mutex_unlock(&wrecker->lock);
    if (wrecker->started)
        pthread_join(wrecker->thread, NULL);
}
