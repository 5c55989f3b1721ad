/* A connection's life, from being attached to being torn down, and its heartbeats. */
#include "daemon/channels/verbs/connection.h"

#include "daemon/base/log.h"

#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

static struct verbs_connection *connection_of(struct connection *base)
{
    return container_of(base, struct verbs_connection, base);
}

void connection_attend(struct verbs_connection *connection)
{
    if (connection->porter)
        porter_attend(connection);
    else
        engine_defer(connection->node, &connection->turn_end);
}

static bool give_to_engine(struct verbs_connection *connection)
{
    struct node *node = connection->node;
    poller_activate(node, &connection->poller);
    engine_defer(node, &connection->turn_end);
    return engine_watch(node, &connection->watch, EPOLLIN) == 0;
}

static const char unwatched[] = "cannot watch the completion channel";

void connection_recall(struct verbs_connection *connection)
{
    if (!connection->porter)
        return;
    porter_let_go(connection);
    if (!give_to_engine(connection))
        connection_lose(connection, unwatched);
}

static void send_frame(struct connection *base, const struct frame *frame)
{
    struct verbs_connection *connection = connection_of(base);
    if (!buffer_append(&connection->stream.out, frame, frame->length))
        connection_lose(connection, "out of memory");
    connection_attend(connection);
}

static void start_op(struct connection *base, struct op *op)
{
    struct verbs_connection *connection = connection_of(base);
    list_append(&connection->send.waiting, &op->link);
    connection->send.op_bytes += op->size;
    connection_attend(connection);
}

static int set_qp_state(struct ibv_qp *qp, enum ibv_qp_state state)
{
    return ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE);
}

/* A device that does not tell is gone, with all its queue pairs. */
static bool takes_packets(struct ibv_qp *qp)
{
    struct ibv_qp_attr found;
    return ibv_query_qp(qp, &found, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}) == 0 &&
           (found.qp_state == IBV_QPS_RTR || found.qp_state == IBV_QPS_RTS);
}

/* A queue pair in error takes no packet, and rdma_cm cannot bring it back. A reset also waits for the packet
 * that soft-RoCE may be placing, but is safe only once rdma_cm has done with the queue pair. */
static void stop_qp(struct verbs_connection *connection)
{
    if (connection->porter)
        porter_let_go(connection);
    if (!connection->qp)
        return;
    int error = set_qp_state(connection->qp, IBV_QPS_ERR);
    if (connection->established && connection->rail->transport != TRANSPORT_IWARP)
        set_qp_state(connection->qp, IBV_QPS_RESET);
    if (error && takes_packets(connection->qp)) {
        log_error("rail %s cannot stop a queue pair: %s; the daemon ends, so that the peer loses its access",
                  connection->rail->name, strerror(error));
        _exit(EXIT_FAILURE);
    }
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

/* On the control thread, which is therefore not in the middle of connecting it. */
static void tear_down(struct task *task)
{
    struct verbs_connection *connection = container_of(task, struct verbs_connection, teardown);
    struct node *node = connection->node;
    list_remove(&connection->in_verbs);
    node_unlock(node);
    wrecker_take(&connection->rail->wrecker, connection->id, &connection->queues);
    buffer_free(&connection->stream.out);
    buffer_free(&connection->stream.in);
    free(connection);
    node_lock(node);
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

/* Stopping a queue pair is a command to the NIC's firmware, and a port takes thousands down with it. So the
 * engine gives up one connection in a turn, and serves everybody else in between. */
static bool claim_break(struct node *node)
{
    bool claimed = node->verbs->break_turn != node->engine.turn;
    node->verbs->break_turn = node->engine.turn;
    return claimed;
}

static void end_turn(struct task *task)
{
    struct verbs_connection *connection = container_of(task, struct verbs_connection, turn_end);
    if (connection->lost && !claim_break(connection->node)) {
        engine_postpone(connection->node, task);
    } else if (connection->lost) {
        completions_drain(connection);
        connection_break(connection, connection->lost, NULL);
    } else if (connection->porter) {
        porter_attend(connection);
    } else if (connection->may_post && !porter_take(connection)) {
        connection_post(connection);
    }
}

static bool is_silent(const struct verbs_connection *connection)
{
    const struct send_queue *send = &connection->send;
    return send->posted != send->freed &&
           connection->node->now >= send->progress_at + lane_patience(connection->base.lane);
}

static void check_pulse(struct verbs_connection *connection)
{
    struct node *node = connection->node;
    struct send_queue *send = &connection->send;
    if (!connection->may_post) {
        if (node->now >= connection->created + connect_patience(node))
            connection_lose(connection, "connecting timed out");
    } else if (is_silent(connection)) {
        if (claim_break(node))
            lane_give_up(connection->base.lane);
        else
            timer_set(node, &connection->pulse, node->now + 1);
    } else if (send->posted == send->freed && connection->base.lane->priority == PRIORITY_NORMAL) {
        send->wants_heartbeat = true; /* one lane watches over an idle rail */
        connection_attend(connection);
    }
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
    if (connection->porter && !is_silent(connection))
        return;
    /* This daemon may be the one that has stood still. */
    completions_drain(connection);
    if (!connection->destroyed)
        check_pulse(connection);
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
    list_init(&connection->in_porter);
    list_init(&connection->in_due);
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
    connection->established = true;
    connection->may_post = connection->stream.must_greet = dialled;
    connection->stream.credits = connection->theirs.receives;
    connection->max_request = 1U << MIN(connection->ours.request_bits, connection->theirs.request_bits);
    connection->watch.fd = connection->queues.channel->fd;
    if (give_to_engine(connection))
        lane_set_up(connection->base.lane);
    else
        connection_break(connection, unwatched, NULL);
}
