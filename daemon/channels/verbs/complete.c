/* Polling a connection's completions, and sleeping until there are more. */
#include "daemon/channels/verbs/connection.h"

/* Whether the request itself is at fault, and would fail on the next connection too. */
static bool is_own_fault(enum ibv_wc_status status)
{
    return status == IBV_WC_LOC_PROT_ERR || status == IBV_WC_LOC_ACCESS_ERR || status == IBV_WC_LOC_LEN_ERR ||
           status == IBV_WC_REM_ACCESS_ERR;
}

static void failed(struct verbs_connection *connection, const struct ibv_wc *completion)
{
    struct op *culprit = NULL;
    if (!(completion->wr_id & RECEIVE_ID) && is_own_fault(completion->status))
        culprit = connection->send.owners[completion->wr_id % SEND_DEPTH_MAX];
    bool knows_better = connection->lost && completion->status == IBV_WC_WR_FLUSH_ERR;
    connection_break(connection, knows_better ? connection->lost : ibv_wc_status_str(completion->status),
                     culprit);
}

/* A request is signalled only where all before it is flushed, so every op up to it is visible. */
static void sent(struct verbs_connection *connection, uint64_t position)
{
    struct send_queue *send = &connection->send;
    struct op *op;
    send->freed = position + 1;
    send->progress_at = connection->node->now;
    while (!connection->destroyed && (op = list_first(&send->flying, struct op, link)) &&
           *op_end(op) <= send->freed) {
        list_remove(&op->link);
        send->op_bytes -= op->size;
        lane_finish(op, CAUSE_NONE);
    }
}

static void received(struct verbs_connection *connection, const struct ibv_wc *completion)
{
    connection->may_post = true;
    const char *flaw = stream_receive(connection, completion);
    if (flaw)
        connection_break(connection, flaw, NULL);
}

bool completions_fetch(struct verbs_connection *connection)
{
    if (!connection->fetched_count)
        connection->fetched_count = ibv_poll_cq(connection->queues.cq, POLL_BATCH, connection->fetched);
    return connection->fetched_count != 0;
}

bool completions_arm_and_fetch(struct verbs_connection *connection)
{
    if (!connection->fetched_count && ibv_req_notify_cq(connection->queues.cq, 0))
        connection->fetched_count = -1;
    return completions_fetch(connection);
}

void completions_take_event(struct verbs_connection *connection)
{
    struct ibv_cq *cq;
    void *context;
    if (ibv_get_cq_event(connection->queues.channel, &cq, &context) == 0)
        ibv_ack_cq_events(cq, 1);
}

void completions_handle(struct verbs_connection *connection)
{
    const struct ibv_wc *completions = connection->fetched;
    int count = connection->fetched_count;
    connection->fetched_count = 0;
    if (count < 0)
        connection_break(connection, "the completion queue has failed", NULL);
    for (int i = 0; i < count && !connection->destroyed; i++) {
        if (completions[i].status != IBV_WC_SUCCESS)
            failed(connection, &completions[i]);
        else if (completions[i].wr_id & RECEIVE_ID)
            received(connection, &completions[i]);
        else
            sent(connection, completions[i].wr_id);
    }
    if (!connection->destroyed)
        connection_attend(connection);
}

static bool poll_completions(struct poller *poller)
{
    struct verbs_connection *connection = container_of(poller, struct verbs_connection, poller);
    bool any = completions_fetch(connection);
    if (any)
        completions_handle(connection);
    return any;
}

void completions_drain(struct verbs_connection *connection)
{
    connection_recall(connection);
    while (connection->established && !connection->destroyed && poll_completions(&connection->poller))
        ;
}

static bool arm(struct poller *poller)
{
    return !completions_arm_and_fetch(container_of(poller, struct verbs_connection, poller));
}

static void woken(struct watch *watch, uint32_t events)
{
    (void)events;
    struct verbs_connection *connection = container_of(watch, struct verbs_connection, watch);
    completions_take_event(connection);
    poller_activate(connection->node, &connection->poller);
}

void completions_init(struct verbs_connection *connection)
{
    poller_init(&connection->poller, poll_completions, arm);
    connection->watch = (struct watch){.fd = -1, .ready = woken};
}
