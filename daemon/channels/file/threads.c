/* Threads come with demand and go when idle. Clients take turns, and each has only a few threads at a time,
 * so a file that never answers holds up no other client. */
#include <errno.h>
#include <stdlib.h>

#include "daemon/base/fair_queue.h"
#include "daemon/channels/file/open_file.h"

#define THREADS_MAX 256U
#define CLIENT_THREADS_MAX 4U
#define CLIENT_FILES_MAX 4096U
#define IDLE_SECONDS 2

struct backlog {
    struct list in_files, in_ready;
    const struct client *client;
    struct fair_queue ops;
    unsigned file_count, running;
};

struct files {
    struct node *node;
    pthread_mutex_t lock; /* taken after the node's */
    pthread_cond_t changed;
    struct list backlogs;
    struct list ready; /* those with an op that may start */
    unsigned threads;
    unsigned idle; /* includes those that are starting */
    bool closing;
};

/* An urgent op may take one thread more, so that it need not wait for the disk behind bulk work. */
static void offer(struct files *files, struct backlog *backlog)
{
    unsigned limit = CLIENT_THREADS_MAX + !list_empty(&backlog->ops.waiting[PRIORITY_URGENT]);
    if (backlog->running < limit && !fair_queue_is_empty(&backlog->ops) && list_empty(&backlog->in_ready))
        list_append(&files->ready, &backlog->in_ready);
}

static void *run_thread(void *argument);

/* One thread is enough: it summons the next if it leaves work behind. */
static void summon(struct files *files)
{
    pthread_t thread;
    if (list_empty(&files->ready))
        return;
    if (files->idle) {
        pthread_cond_signal(&files->changed);
    } else if (files->threads < THREADS_MAX && pthread_create(&thread, NULL, run_thread, files) == 0) {
        pthread_detach(thread);
        files->threads++;
        files->idle++;
    }
}

/* Returns NULL when this thread should end. */
static struct backlog *await_backlog(struct files *files)
{
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    until.tv_sec += IDLE_SECONDS;
    while (list_empty(&files->ready) && !files->closing &&
           pthread_cond_clockwait(&files->changed, &files->lock, CLOCK_MONOTONIC, &until) != ETIMEDOUT)
        ;
    files->idle--;
    return list_pop(&files->ready, struct backlog, in_ready);
}

static void report(struct node *node, struct op *op, struct file_result result)
{
    node_lock(node);
    node->counters.file_bytes += result.bytes;
    node->counters.file_direct_bytes += result.direct_bytes;
    node->counters.file_syncs += op->kind == OP_SYNC && !result.cause;
    op_finish(node, op, result.cause);
    node_unlock(node);
}

/* Enters and leaves with the files' lock. Once the op is reported, its backlog may be gone. */
static void serve_one(struct files *files, struct backlog *backlog)
{
    struct op *op = fair_queue_pop(&backlog->ops, struct op, link);
    backlog->running++;
    offer(files, backlog);
    summon(files);
    pthread_mutex_unlock(&files->lock);

    struct file_result result = file_perform(op);

    pthread_mutex_lock(&files->lock);
    backlog->running--;
    files->idle++;
    offer(files, backlog);
    pthread_mutex_unlock(&files->lock);
    report(files->node, op, result);
    pthread_mutex_lock(&files->lock);
}

static void *run_thread(void *argument)
{
    struct files *files = argument;
    pthread_setname_np(pthread_self(), "file");
    pthread_mutex_lock(&files->lock);
    for (struct backlog *backlog; (backlog = await_backlog(files));)
        serve_one(files, backlog);
    files->threads--;
    pthread_cond_broadcast(&files->changed);
    pthread_mutex_unlock(&files->lock);
    return NULL;
}

static void start(struct node *node, struct op *op)
{
    struct files *files = node->files;
    struct backlog *backlog = file_of(op)->backlog;
    pthread_mutex_lock(&files->lock);
    fair_queue_push(&backlog->ops, op->priority, &op->link);
    offer(files, backlog);
    summon(files);
    if (!files->threads) {
        list_remove(&op->link);
        list_remove(&backlog->in_ready);
        op_finish(node, op, CAUSE_NO_MEMORY);
    }
    pthread_mutex_unlock(&files->lock);
}

const struct channel file_channel = {CHANNEL_FILE, start};

static struct backlog *find_or_add_backlog(struct files *files, const struct client *client)
{
    list_for_each (struct backlog, backlog, &files->backlogs, in_files)
        if (backlog->client == client)
            return backlog;
    struct backlog *backlog = calloc(1, sizeof(*backlog));
    if (!backlog)
        return NULL;
    backlog->client = client;
    fair_queue_init(&backlog->ops);
    list_init(&backlog->in_ready);
    list_append(&files->backlogs, &backlog->in_files);
    return backlog;
}

struct backlog *backlog_join(struct files *files, const struct client *client, enum cause *cause)
{
    pthread_mutex_lock(&files->lock);
    struct backlog *backlog = find_or_add_backlog(files, client);
    bool joins = backlog && backlog->file_count < CLIENT_FILES_MAX;
    if (joins)
        backlog->file_count++;
    else
        *cause = backlog ? CAUSE_QUOTA : CAUSE_NO_MEMORY;
    pthread_mutex_unlock(&files->lock);
    return joins ? backlog : NULL;
}

void backlog_leave(struct files *files, struct backlog *backlog)
{
    pthread_mutex_lock(&files->lock);
    if (--backlog->file_count == 0) {
        list_remove(&backlog->in_files);
        free(backlog);
    }
    pthread_mutex_unlock(&files->lock);
}

int files_open(struct node *node)
{
    struct files *files = node->files = calloc(1, sizeof(*files));
    if (!files)
        return -ENOMEM;
    files->node = node;
    pthread_mutex_init(&files->lock, NULL);
    pthread_cond_init(&files->changed, NULL);
    list_init(&files->backlogs);
    list_init(&files->ready);
    return 0;
}

void files_close(struct node *node)
{
    struct files *files = node->files;
    pthread_mutex_lock(&files->lock);
    files->closing = true;
    pthread_cond_broadcast(&files->changed);
    while (files->threads)
        pthread_cond_wait(&files->changed, &files->lock);
    pthread_mutex_unlock(&files->lock);
    free(files);
}
