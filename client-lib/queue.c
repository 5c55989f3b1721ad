/* Completion queues. Their descriptors change only in operations, and under requests.lock. */
#include "client-lib/queue.h"

#include <sys/socket.h>
#include <unistd.h>

#include "client-lib/client.h"
#include "client-lib/completion.h"
#include "client-lib/sized.h"

#define PREFETCHED_RESULTS 10U

static int queue_check(const gpurdma_queue *queue)
{
    if (!queue)
        return fail_null("queue");
    int status = client_check(queue->client);
    if (status == 0 && !queue->used)
        return fail(-EINVAL, "the queue is destroyed; create another");
    return status;
}

gpurdma_queue *gpurdma_default_queue(gpurdma_client *client)
{
    return client ? &client->requests.queues[0] : NULL;
}

int gpurdma_queue_create(gpurdma_client *client, gpurdma_queue **queue)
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
        return fail(-EDQUOT, "a client can have %u queues with its default one; destroy one", RING_QUEUES);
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

int gpurdma_queue_destroy(gpurdma_queue *queue)
{
    int status = queue_check(queue);
    if (status < 0)
        return status;
    if (queue->index == 0)
        return fail(-EINVAL, "the default queue cannot be destroyed; it goes with gpurdma_close");
    struct requests *requests = &queue->client->requests;
    yield_lock(&requests->lock);
    requests_reap(requests);
    uint32_t unretired = queue->unretired;
    yield_unlock(&requests->lock);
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

/* With the lock. Asks for a byte at the next completion, and tells whether one came before that. */
static bool arm(struct requests *requests, const gpurdma_queue *queue)
{
    __atomic_fetch_or(&requests->rings->armed_queues, queue_bit(queue), __ATOMIC_SEQ_CST);
    requests_reap(requests);
    return requests_first_done(requests, queue->index) < RING_SLOTS;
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
    if (arm(requests, queue))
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

int gpurdma_queue_fd(gpurdma_queue *queue)
{
    int status = queue_check(queue);
    if (status == 0)
        status = link_run(queue->client, LINK_OFFLINE_TOO, ensure_descriptor, queue);
    return status < 0 ? status : queue->read_fd;
}

/* With the lock, which it gives up for the system call. The descriptor is emptied even if the queue is still
 * armed, since the daemon's byte may have come after the last arming. */
static void rearm(struct requests *requests, const gpurdma_queue *queue)
{
    char bytes[64];
    int fd = queue->read_fd;
    yield_unlock(&requests->lock);
    while (recv(fd, bytes, sizeof(bytes), MSG_DONTWAIT) == (ssize_t)sizeof(bytes))
        continue;
    yield_lock(&requests->lock);
    arm(requests, queue);
}

static void await_any(struct requests *requests, const gpurdma_queue *queue, int timeout_ms)
{
    struct patience patience = {.timeout_ms = timeout_ms};
    do {
        requests_reap(requests);
        if (requests_first_done(requests, queue->index) < RING_SLOTS)
            return;
    } while (requests_pause(requests, &patience));
    if (queue->read_fd >= 0)
        rearm(requests, queue);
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

    struct requests *requests = &queue->client->requests;
    size_t size = completions->size, count = 0;
    yield_lock(&requests->lock);
    await_any(requests, queue, timeout_ms);
    for (uint32_t index;
         count < capacity && (index = requests_first_done(requests, queue->index)) < RING_SLOTS;) {
        /* Requests mostly end in the order of their slots, upwards or downwards. */
        uint32_t soon = (index + PREFETCHED_RESULTS * (requests->slots[index].next - index)) % RING_SLOTS;
        __builtin_prefetch(&requests->rings->results[soon]);
        __builtin_prefetch(&requests->slots[soon], 1);
        completion_write(requests, index, (uint8_t *)completions + count++ * size, size);
        requests_retire(requests, index);
    }
    yield_unlock(&requests->lock);
    arena_trim(&requests->arena);
    return (int)count;
}
