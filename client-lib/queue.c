/* Completion queues. Their descriptors change only in operations, and under requests.lock. */
#include "client-lib/queue.h"

#include <sys/socket.h>
#include <unistd.h>

#include "client-lib/client.h"
#include "client-lib/completion.h"
#include "client-lib/progress/await.h"
#include "client-lib/progress/retire.h"
#include "client-lib/sized.h"

static int queue_check(const gpurdma_queue *queue)
{
    if (!queue)
        return fail_null("queue");
    int status = client_check(queue->client);
    if (status == 0 && !queue->used)
        return fail(-EINVAL, "the queue is closed; open another");
    return status;
}

gpurdma_queue *gpurdma_default_queue(gpurdma_client *client)
{
    return client ? &client->requests.queues[0] : NULL;
}

int gpurdma_queue_open(gpurdma_client *client, gpurdma_queue **queue)
{
    int status = client_check(client);
    if (status < 0)
        return status;
    if (!queue)
        return fail_null("queue");
    struct requests *requests = &client->requests;
    unsigned index = 1;
    yield_lock(&requests->lock);
    while (index < RING_QUEUES && requests->queues[index].used)
        index++;
    if (index < RING_QUEUES)
        requests->queues[index].used = true;
    yield_unlock(&requests->lock);
    if (index == RING_QUEUES)
        return fail(-EDQUOT, "a client can have %u queues with its default one; close one", INNER_QUEUE);
    *queue = &requests->queues[index];
    return 0;
}

/* With the mutex. An fd of -1 takes the descriptor back. */
static int post_descriptor(const gpurdma_queue *queue, int fd)
{
    Ctl__SetQueue body = CTL__SET_QUEUE__INIT;
    body.queue = queue->index;
    Ctl__Call call = CALL_OF(SET_QUEUE, set_queue, &body);
    return call_start(queue->client, &call, &fd, fd >= 0, NULL);
}

static uint64_t queue_bit(const gpurdma_queue *queue)
{
    return 1ULL << queue->index;
}

int queues_restate(gpurdma_client *client)
{
    int status = 0;
    for (unsigned i = 0; i < RING_QUEUES && status == 0; i++) {
        const gpurdma_queue *queue = &client->requests.queues[i];
        if (queue->write_fd < 0)
            continue;
        /* The old daemon may have died between disarming and waking. */
        __atomic_fetch_or(&client->requests.rings->armed_queues, queue_bit(queue), __ATOMIC_SEQ_CST);
        status = post_descriptor(queue, queue->write_fd);
    }
    return status;
}

static int drop_descriptor(gpurdma_client *client, void *argument, bool online)
{
    gpurdma_queue *queue = argument;
    pthread_mutex_lock(&client->mutex);
    int status = online ? post_descriptor(queue, -1) : 0;
    if (status == 0) {
        yield_lock(&client->requests.lock);
        close(queue->read_fd);
        close(queue->write_fd);
        queue->read_fd = queue->write_fd = -1;
        yield_unlock(&client->requests.lock);
    }
    pthread_mutex_unlock(&client->mutex);
    return status;
}

int gpurdma_queue_close(gpurdma_queue *queue)
{
    int status = queue_check(queue);
    if (status < 0)
        return status;
    if (queue->index == 0)
        return fail(-EINVAL, "the default queue cannot be closed; it goes with gpurdma_close");
    struct requests *requests = &queue->client->requests;
    struct progress *progress = &queue->client->progress;
    progress_lock(progress);
    yield_lock(&requests->lock);
    requests_reap(requests);
    uint32_t unretired = queue->unretired + progress->locals.unretired[queue->index];
    yield_unlock(&requests->lock);
    if (unretired == 0)
        progress->locals.armed_queues &= ~queue_bit(queue);
    progress_unlock(progress);
    if (unretired > 0)
        return fail(-EBUSY, "the queue has %u requests that are not retired; wait for them first", unretired);
    if (queue->read_fd >= 0)
        status = link_run(queue->client, LINK_OFFLINE_TOO, drop_descriptor, queue);
    if (status < 0)
        return status;
    yield_lock(&requests->lock);
    queue->used = false;
    yield_unlock(&requests->lock);
    return 0;
}

static int make_descriptor(gpurdma_queue *queue, bool online)
{
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, pair) < 0)
        return fail_system(errno, "create the queue's descriptor");
    Ctl__SetQueue body = CTL__SET_QUEUE__INIT;
    body.queue = queue->index;
    Ctl__Call call = CALL_OF(SET_QUEUE, set_queue, &body);
    int status = online ? call_daemon(queue->client, &call, &pair[1], 1, NULL) : 0;
    if (status != 0) {
        close(pair[0]);
        close(pair[1]);
        return status;
    }
    struct requests *requests = &queue->client->requests;
    yield_lock(&requests->lock);
    queue->read_fd = pair[0];
    queue->write_fd = pair[1];
    if (requests_arm_queue(requests, queue->index))
        queue_signal(queue);
    yield_unlock(&requests->lock);
    return 0;
}

static int ensure_descriptor(gpurdma_client *client, void *argument, bool online)
{
    gpurdma_queue *queue = argument;
    pthread_mutex_lock(&client->setup);
    int status = queue->read_fd < 0 ? make_descriptor(queue, online) : 0;
    pthread_mutex_unlock(&client->setup);
    return status;
}

/* With the progress lock. Returns whether a local request has ended already. */
static bool arm_locals(struct locals *locals, const gpurdma_queue *queue)
{
    locals->armed_queues |= queue_bit(queue);
    return !list_empty(&locals->done[queue->index]);
}

int gpurdma_queue_fd(gpurdma_queue *queue)
{
    int status = queue_check(queue);
    if (status == 0)
        status = link_run(queue->client, LINK_OFFLINE_TOO, ensure_descriptor, queue);
    if (status < 0)
        return status;
    struct progress *progress = &queue->client->progress;
    progress_lock(progress);
    if (arm_locals(&progress->locals, queue))
        queue_signal(queue);
    progress_unlock(progress);
    return queue->read_fd;
}

/* With the lock, which it gives up for the system call. The descriptor is emptied even if the queue is still
 * armed, since the daemon's byte may have come after the last arming. */
static void rearm(struct requests *requests, const gpurdma_queue *queue)
{
    int fd = queue->read_fd;
    yield_unlock(&requests->lock);
    queue_drain(fd);
    yield_lock(&requests->lock);
    requests_arm_queue(requests, queue->index);
}

struct harvest {
    gpurdma_queue *queue;
    uint8_t *completions;
    size_t size, capacity, count;
};

static void take_from_rings(struct harvest *harvest)
{
    harvest->count += completions_take(&harvest->queue->client->requests, harvest->queue->index,
                                       harvest->completions + harvest->count * harvest->size, harvest->size,
                                       harvest->capacity - harvest->count);
}

/* For a client that does no work of its own. Returns how much of the timeout is left if it begins to. */
static int poll_rings(struct harvest *harvest, int timeout_ms)
{
    const gpurdma_queue *queue = harvest->queue;
    struct requests *requests = &queue->client->requests;
    struct patience patience = {.timeout_ms = timeout_ms};
    yield_lock(&requests->lock);
    do
        requests_reap(requests);
    while (requests_first_done(requests, queue->index) >= RING_SLOTS &&
           !progress_is_started(&queue->client->progress) && requests_pause(requests, &patience));
    if (requests_first_done(requests, queue->index) >= RING_SLOTS && queue->read_fd >= 0)
        rearm(requests, queue);
    take_from_rings(harvest);
    yield_unlock(&requests->lock);
    if (timeout_ms <= 0 || harvest->count || !patience.began)
        return timeout_ms;
    return timeout_ms - (int)MIN((clock_now() - patience.began) / MILLISECOND, (uint64_t)timeout_ms);
}

static void take_locals(struct harvest *harvest)
{
    struct locals *locals = &harvest->queue->client->progress.locals;
    struct list *done = &locals->done[harvest->queue->index];
    while (harvest->count < harvest->capacity && !list_empty(done)) {
        struct local *local = container_of(done->next, struct local, link);
        local_describe(locals, local, harvest->completions + harvest->count++ * harvest->size, harvest->size);
        local_retire(locals, local);
    }
}

/* The two kinds take turns to go first, so that neither starves a small array. */
static bool take_any(void *argument)
{
    struct harvest *harvest = argument;
    gpurdma_queue *queue = harvest->queue;
    if (queue_may_have_requests(queue)) {
        struct requests *requests = &queue->client->requests;
        if (queue->locals_first)
            take_locals(harvest);
        yield_lock(&requests->lock);
        requests_reap(requests);
        take_from_rings(harvest);
        yield_unlock(&requests->lock);
        queue->locals_first ^= harvest->count > 0;
    }
    take_locals(harvest);
    return harvest->count;
}

static void poll_with_progress(struct harvest *harvest, int timeout_ms)
{
    const gpurdma_queue *queue = harvest->queue;
    struct progress *progress = &queue->client->progress;
    struct requests *requests = &queue->client->requests;
    progress_lock(progress);
    if (!progress_await_locked(progress, timeout_ms, take_any, harvest)) {
        yield_lock(&requests->lock);
        bool has_descriptor = queue->read_fd >= 0;
        if (has_descriptor)
            rearm(requests, queue);
        yield_unlock(&requests->lock);
        if (has_descriptor) {
            arm_locals(&progress->locals, queue);
            if (!take_any(harvest))
                progress_hand_over(progress);
        }
    }
    progress_unlock(progress);
}

int gpurdma_queue_poll(gpurdma_queue *queue, struct gpurdma_completion *completions, size_t capacity,
                       int timeout_ms)
{
    int status = queue_check(queue);
    if (status < 0)
        return status;
    if (!completions || capacity == 0)
        return fail(-EINVAL, "there is no room for a completion; pass an array of at least one");
    status = sized_check(completions, "gpurdma_completion");
    if (status < 0)
        return status;

    struct harvest harvest = {queue, (uint8_t *)completions, completions->size, capacity, 0};
    if (!progress_is_started(&queue->client->progress))
        timeout_ms = poll_rings(&harvest, timeout_ms);
    if (!harvest.count && progress_is_started(&queue->client->progress))
        poll_with_progress(&harvest, timeout_ms);
    arena_trim(&queue->client->requests.arena);
    return (int)harvest.count;
}
