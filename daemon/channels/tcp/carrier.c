#include "daemon/channels/tcp/carrier.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/channels/tcp/stream.h"
#include "daemon/rails/cpus.h"

#define EVENTS_MAX 32
#define LINGER_MS 2 /* without a large payload, after which a stream goes back to the engine */

struct carrier {
    struct node *node;
    pthread_t thread;
    int epoll, wake_fd;
    bool asleep, quit;
    struct list streams, to_flush;
    uint64_t departures; /* of streams, whose events may be among those that it has fetched */

    struct tcp_stream *current;
    pthread_mutex_t outside; /* held while it works on that one without the node's lock */
};

struct carrier *carrier_step_out(struct tcp_stream *stream)
{
    struct carrier *carrier = stream->carrier;
    if (carrier) {
        pthread_mutex_lock(&carrier->outside);
        node_unlock(carrier->node);
    }
    return carrier;
}

bool carrier_step_in(struct carrier *carrier)
{
    if (!carrier)
        return true;
    int error = errno;
    pthread_mutex_unlock(&carrier->outside);
    node_lock(carrier->node);
    errno = error;
    return !carrier->current->destroyed;
}

static void leave(struct carrier *carrier, struct tcp_stream *stream)
{
    epoll_ctl(carrier->epoll, EPOLL_CTL_DEL, stream->watch.fd, NULL);
    list_remove(&stream->in_carrier);
    list_remove(&stream->in_flushes);
    stream->carrier = NULL;
    carrier->departures++;
}

bool carrier_let_go(struct tcp_stream *stream)
{
    struct carrier *carrier = stream->carrier;
    bool in_use = carrier->current == stream;
    if (in_use) {
        pthread_mutex_lock(&carrier->outside);
        pthread_mutex_unlock(&carrier->outside);
    }
    leave(carrier, stream);
    return !in_use;
}

static void wake(struct carrier *carrier)
{
    if (carrier->asleep)
        eventfd_write(carrier->wake_fd, 1);
    carrier->asleep = false;
}

void carrier_flush(struct tcp_stream *stream)
{
    if (stream->sender.blocked || !list_empty(&stream->in_flushes))
        return;
    list_append(&stream->carrier->to_flush, &stream->in_flushes);
    wake(stream->carrier);
}

static int watch(struct carrier *carrier, struct tcp_stream *stream, int operation)
{
    struct epoll_event event = {.events = tcp_wanted_events(stream), .data.ptr = stream};
    return epoll_ctl(carrier->epoll, operation, stream->watch.fd, &event);
}

void carrier_watch(struct tcp_stream *stream)
{
    watch(stream->carrier, stream, EPOLL_CTL_MOD);
}

/* Without events, it flushes. */
static void serve(struct carrier *carrier, struct tcp_stream *stream, uint32_t events)
{
    carrier->current = stream;
    if (events)
        stream->watch.ready(&stream->watch, events);
    else
        tcp_flush(stream);
    carrier->current = NULL;
    if (stream->destroyed)
        free(stream);
}

static void hand_back_idle(struct carrier *carrier)
{
    struct node *node = carrier->node;
    list_for_each (struct tcp_stream, stream, &carrier->streams, in_carrier) {
        if (stream->receiver.left || !list_empty(&stream->sender.bodies))
            stream->loaded_at = node->now;
        if (node->now - stream->loaded_at >= LINGER_MS * MILLISECOND && list_empty(&stream->in_flushes) &&
            engine_watch(node, &stream->watch, tcp_wanted_events(stream)) == 0)
            leave(carrier, stream);
    }
}

/* A stream that is stuck in a payload is looked at again when it moves. */
static int sleep_limit(const struct carrier *carrier)
{
    if (!list_empty(&carrier->to_flush))
        return 0;
    list_for_each (struct tcp_stream, stream, &carrier->streams, in_carrier)
        if (!stream->receiver.left && list_empty(&stream->sender.bodies))
            return LINGER_MS;
    return -1;
}

static void run_turn(struct carrier *carrier)
{
    struct epoll_event events[EVENTS_MAX];
    uint64_t departures = carrier->departures;
    int timeout = sleep_limit(carrier);
    carrier->asleep = timeout != 0;
    node_unlock(carrier->node);
    int count = epoll_wait(carrier->epoll, events, EVENTS_MAX, timeout);
    node_lock(carrier->node);
    carrier->asleep = false;
    for (int i = 0; i < count && carrier->departures == departures; i++)
        if (events[i].data.ptr)
            serve(carrier, events[i].data.ptr, events[i].events);

    struct list due;
    list_take(&due, &carrier->to_flush);
    for (struct tcp_stream *stream; (stream = list_pop(&due, struct tcp_stream, in_flushes));)
        serve(carrier, stream, 0);
    hand_back_idle(carrier);
}

static void *run(void *argument)
{
    struct carrier *carrier = argument;
    node_lock(carrier->node);
    while (!carrier->quit)
        run_turn(carrier);
    node_unlock(carrier->node);
    return NULL;
}

static void carrier_free(struct carrier *carrier)
{
    close(carrier->epoll);
    close(carrier->wake_fd);
    free(carrier);
}

static struct carrier *carrier_start(struct node *node, unsigned rail)
{
    struct carrier *carrier = malloc(sizeof(*carrier));
    if (!carrier)
        return NULL;
    *carrier = (struct carrier){.node = node,
                                .epoll = epoll_create1(EPOLL_CLOEXEC),
                                .wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                                .outside = PTHREAD_MUTEX_INITIALIZER};
    list_init(&carrier->streams);
    list_init(&carrier->to_flush);
    struct epoll_event event = {.events = EPOLLIN | EPOLLET};
    if (epoll_ctl(carrier->epoll, EPOLL_CTL_ADD, carrier->wake_fd, &event) < 0 ||
        pthread_create(&carrier->thread, NULL, run, carrier) != 0) {
        carrier_free(carrier);
        return NULL;
    }
    cpus_place_rail_thread(node, rail, carrier->thread);
    return carrier;
}

bool carrier_take(struct tcp_stream *stream)
{
    struct node *node = stream->node;
    unsigned rail = stream->connection.lane->rail;
    struct nic *nic = &node->nics->at[rail];
    if (!node->nics->threaded)
        return false;
    if (!nic->carrier && !(nic->carrier = carrier_start(node, rail))) {
        log_warning("cannot start a thread for rail %s, so the engine does its work; raise TasksMax=",
                    nic->name);
        node->nics->threaded = false;
        return false;
    }
    if (watch(nic->carrier, stream, EPOLL_CTL_ADD) < 0)
        return false;
    engine_unwatch(node, &stream->watch);
    task_cancel(&stream->sender.flushing);
    stream->carrier = nic->carrier;
    stream->loaded_at = node->now;
    list_append(&nic->carrier->streams, &stream->in_carrier);
    carrier_flush(stream);
    return true;
}

void carrier_stop(struct carrier *carrier)
{
    if (!carrier)
        return;
    carrier->quit = true;
    wake(carrier);
    node_unlock(carrier->node);
    pthread_join(carrier->thread, NULL);
    node_lock(carrier->node);
    carrier_free(carrier);
}
