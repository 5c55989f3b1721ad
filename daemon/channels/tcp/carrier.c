#include "daemon/channels/tcp/carrier.h"

#include <stdlib.h>
#include <sys/epoll.h>

#include "daemon/channels/tcp/stream.h"
#include "daemon/rails/thread.h"

struct carrier {
    struct rail_thread thread;
    bool asleep;
    struct list streams, to_flush;
    uint64_t departures; /* of streams, whose events may be among those that it has fetched */

    struct tcp_stream *current; /* for which it steps out */
};

struct carrier *carrier_step_out(struct tcp_stream *stream)
{
    struct carrier *carrier = stream->carrier;
    if (carrier)
        rail_thread_step_out(&carrier->thread);
    return carrier;
}

bool carrier_step_in(struct carrier *carrier)
{
    if (!carrier)
        return true;
    rail_thread_step_in(&carrier->thread);
    return !carrier->current->destroyed;
}

static void leave(struct carrier *carrier, struct tcp_stream *stream)
{
    epoll_ctl(carrier->thread.epoll, EPOLL_CTL_DEL, stream->watch.fd, NULL);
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
        pthread_mutex_lock(&carrier->thread.outside);
        pthread_mutex_unlock(&carrier->thread.outside);
    }
    leave(carrier, stream);
    return !in_use;
}

static void wake(struct carrier *carrier)
{
    if (carrier->asleep)
        rail_thread_wake(&carrier->thread);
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
    return epoll_ctl(carrier->thread.epoll, operation, stream->watch.fd, &event);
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
    struct node *node = carrier->thread.node;
    list_for_each (struct tcp_stream, stream, &carrier->streams, in_carrier) {
        if (stream->receiver.left || !list_empty(&stream->sender.bodies))
            stream->loaded_at = node->now;
        if (node->now - stream->loaded_at >= RAIL_THREAD_LINGER_MS * MILLISECOND &&
            list_empty(&stream->in_flushes) &&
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
            return RAIL_THREAD_LINGER_MS;
    return -1;
}

static void run_turn(struct rail_thread *thread)
{
    struct carrier *carrier = container_of(thread, struct carrier, thread);
    struct epoll_event events[RAIL_THREAD_EVENTS_MAX];
    uint64_t departures = carrier->departures;
    int timeout = sleep_limit(carrier);
    carrier->asleep = timeout != 0;
    node_unlock(carrier->thread.node);
    int count = epoll_wait(carrier->thread.epoll, events, RAIL_THREAD_EVENTS_MAX, timeout);
    node_lock(carrier->thread.node);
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

static void prepare(struct rail_thread *thread)
{
    struct carrier *carrier = container_of(thread, struct carrier, thread);
    list_init(&carrier->streams);
    list_init(&carrier->to_flush);
}

static const struct rail_worker carrier_kind = {sizeof(struct carrier), prepare, run_turn};

bool carrier_take(struct tcp_stream *stream)
{
    struct node *node = stream->node;
    struct rail_thread *thread = rail_thread_of(node, stream->connection.lane->rail, &carrier_kind);
    struct carrier *carrier = thread ? container_of(thread, struct carrier, thread) : NULL;
    if (!carrier || watch(carrier, stream, EPOLL_CTL_ADD) < 0)
        return false;
    engine_unwatch(node, &stream->watch);
    task_cancel(&stream->sender.flushing);
    stream->carrier = carrier;
    stream->loaded_at = node->now;
    list_append(&carrier->streams, &stream->in_carrier);
    carrier_flush(stream);
    return true;
}
