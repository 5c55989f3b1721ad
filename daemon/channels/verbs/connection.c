/* A connection's life, from being attached to being torn down, and its heartbeats. */
#include "daemon/channels/verbs/connection.h"

#include "daemon/base/log.h"

#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

static struct verbs_connection *connection_of(struct connection *base)
{
    return container_of(base, struct verbs_connection, base);
}

static void send_frame(struct connection *base, const struct frame *frame)
{
    struct verbs_connection *connection = connection_of(base);
    if (!buffer_append(&connection->stream.out, frame, frame->length))
        connection_lose(connection, "out of memory");
    engine_defer(connection->node, &connection->turn_end);
}

static void start_op(struct connection *base, struct op *op)
{
    struct verbs_connection *connection = connection_of(base);
    list_append(&connection->send.waiting, &op->link);
    engine_defer(connection->node, &connection->turn_end);
}

static int set_qp_state(struct ibv_qp *qp, enum ibv_qp_state state)
{
    return ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE);
}

/* A queue pair in error takes no packet, and rdma_cm cannot bring it back. A reset also waits for the packet
 * that soft-RoCE may be placing, but is safe only once rdma_cm has done with the queue pair. */
static void stop_qp(struct verbs_connection *connection)
{
    if (!connection->qp)
        return;
    int error = set_qp_state(connection->qp, IBV_QPS_ERR);
    if (error)
        log_warning("rail %s cannot stop a queue pair: %s", connection->rail->name, strerror(error));
    if (connection->established && connection->rail->transport != TRANSPORT_IWARP)
        set_qp_state(connection->qp, IBV_QPS_RESET);
    connection->qp = NULL;
}

static void destroy(struct connection *base)
{
    struct verbs_connection *connection = connection_of(base);
    struct node *node = connection->node;
    stop_qp(connection);
    connection->destroyed = true;
    if (connection->watch.fd >= 0)
        engine_unwatch(node, &connection->watch);
    poller_deactivate(&connection->poller);
    timer_clear(node, &connection->pulse);
    task_cancel(&connection->turn_end);
    task_cancel(&connection->dial);
    control_post(node, &connection->teardown);
}

static const struct connection_ops verbs_ops = {send_frame, start_op, destroy};

/* On a dead rail this can wait a minute for packets to leave. The id goes first, since that waits for its
 * event to be handled, which may use the queue pair. */
static void release_device(struct work *work)
{
    struct verbs_connection *connection = container_of(work, struct verbs_connection, release);
    if (connection->id)
        rdma_destroy_id(connection->id);
    queues_free(&connection->queues);
}

static void free_connection(struct work *work)
{
    struct verbs_connection *connection = container_of(work, struct verbs_connection, release);
    buffer_free(&connection->stream.out);
    buffer_free(&connection->stream.in);
    free(connection);
}

/* On the control thread, which is therefore not in the middle of connecting it. */
static void tear_down(struct task *task)
{
    struct verbs_connection *connection = container_of(task, struct verbs_connection, teardown);
    if (connection->node->workers.closing)
        return; /* left to connections_close */
    list_remove(&connection->in_verbs);
    work_start(connection->node, &connection->release, release_device, free_connection);
}

void connections_close(struct verbs *verbs)
{
    struct verbs_connection *connection;
    while ((connection = list_pop(&verbs->connections, struct verbs_connection, in_verbs))) {
        connection_break(connection, "the daemon stops", NULL);
        task_cancel(&connection->teardown);
        release_device(&connection->release);
        free_connection(&connection->release);
    }
}

void connection_break(struct verbs_connection *connection, const char *why, struct op *culprit)
{
    if (connection->destroyed)
        return;
    if (culprit) {
        log_error("rail %s cannot carry a transfer with %s: %s", connection->rail->name,
                  connection->base.lane->link->address, why);
        stop_qp(connection);
        list_remove(&culprit->link);
        lane_finish(culprit, CAUSE_NIC_FAILED);
    }
    lane_break(connection->base.lane, why);
}

void connection_lose(struct verbs_connection *connection, const char *why)
{
    if (connection->destroyed || connection->lost)
        return;
    connection->lost = why;
    engine_defer(connection->node, &connection->turn_end);
}

static void end_turn(struct task *task)
{
    struct verbs_connection *connection = container_of(task, struct verbs_connection, turn_end);
    if (connection->lost) {
        completions_drain(connection);
        connection_break(connection, connection->lost, NULL);
    } else if (connection->may_post) {
        connection_post(connection);
    }
}

static const char silence[] = "the rail is silent";

/* Returns why the connection is given up, or NULL. */
static const char *check_pulse(struct verbs_connection *connection)
{
    struct node *node = connection->node;
    struct send_queue *send = &connection->send;
    if (!connection->may_post)
        return node->now >= connection->created + connect_patience(node) ? "connecting timed out" : NULL;
    if (send->posted != send->freed)
        return node->now >= send->progress_at + lane_patience(connection->base.lane) ? silence : NULL;
    /* One lane watches over an idle rail. */
    if (connection->base.lane->priority != PRIORITY_NORMAL)
        return NULL;
    send->wants_heartbeat = true;
    engine_defer(node, &connection->turn_end);
    return NULL;
}

/* All connections beat together, so an idle daemon wakes no more often for having many. */
static void set_pulse(struct verbs_connection *connection)
{
    struct node *node = connection->node;
    uint64_t period = node->options.peer_timeout / 10;
    timer_set(node, &connection->pulse, (node->now / period + 1) * period);
}

static void on_pulse(struct timer *timer)
{
    struct verbs_connection *connection = container_of(timer, struct verbs_connection, pulse);
    set_pulse(connection);
    /* This daemon may be the one that has stood still. */
    completions_drain(connection);
    const char *why = connection->destroyed ? NULL : check_pulse(connection);
    if (why == silence)
        lane_give_up(connection->base.lane);
    else if (why)
        connection_break(connection, why, NULL);
}

struct verbs_connection *connection_attach(struct lane *lane)
{
    struct node *node = lane->link->node;
    struct verbs_connection *connection = calloc(1, sizeof(*connection));
    if (!connection)
        return NULL;
    connection->base = (struct connection){&verbs_ops, lane};
    connection->node = node;
    connection->rail = &node->verbs->rails[lane->rail];
    connection->created = node->now;
    connection->pulse.fire = on_pulse;
    list_init(&connection->send.waiting);
    list_init(&connection->send.flying);
    task_init(&connection->turn_end, end_turn);
    task_init(&connection->dial, NULL);
    task_init(&connection->teardown, tear_down);
    completions_init(connection);
    list_append(&node->verbs->connections, &connection->in_verbs);
    set_pulse(connection);
    lane_attach(lane, &connection->base);
    return connection;
}

void connection_establish(struct verbs_connection *connection, bool dialled)
{
    struct node *node = connection->node;
    connection->established = true;
    connection->may_post = connection->stream.must_greet = dialled;
    connection->stream.credits = connection->theirs.receives;
    connection->max_request = 1U << MIN(connection->ours.request_bits, connection->theirs.request_bits);
    connection->watch.fd = connection->queues.channel->fd;
    if (engine_watch(node, &connection->watch, EPOLLIN)) {
        connection->watch.fd = -1;
        connection_break(connection, "cannot watch the completion channel", NULL);
        return;
    }
    poller_activate(node, &connection->poller);
    engine_defer(node, &connection->turn_end);
    lane_set_up(connection->base.lane);
}
