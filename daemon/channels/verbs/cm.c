/* Dialling and accepting through rdma_cm, on the control thread. Its calls are made without the lock, so the
 * connection may have been destroyed whenever the lock is taken again. */
#include "daemon/base/log.h"
#include "daemon/channels/verbs/connection.h"
#include "daemon/channels/verbs/pairing.h"

#include <errno.h>
#include <string.h>

#define RESOLVE_TIMEOUT_MS 2000
#define READ_DEPTH_MAX 16
#define RETRIES 7
#define ACK_TIMEOUT 16 /* 4.096 us times 2 to this power: 268 ms */
#define REQUEST_BITS_MIN 6

struct cm_event {
    enum rdma_cm_event_type type;
    struct rdma_cm_id *id, *listener;
    struct greeting greeting; /* zeroed if it brought none */
    uint8_t responder_resources, initiator_depth;
};

static void fail(struct verbs_connection *connection, const char *why)
{
    node_lock(connection->node);
    connection_lose(connection, why);
    node_unlock(connection->node);
}

static void fail_for_lack(struct verbs_connection *connection, const char *why)
{
    node_lock(connection->node);
    if (!connection->destroyed && connection->ours.ticket.is_answer)
        pairing_withdraw(connection->base.lane);
    connection_lose(connection, why);
    node_unlock(connection->node);
}

static void fail_call(struct verbs_connection *connection, const char *call)
{
    log_debug("rail %s: %s: %s", connection->rail->name, call, strerror(errno));
    fail(connection, "rdma_cm cannot connect");
}

static bool is_sound(const struct greeting *greeting)
{
    return greeting->ticket.channel == CHANNEL_VERBS && greeting->receives >= QUEUE_DEPTH_MIN &&
           greeting->request_bits >= REQUEST_BITS_MIN;
}

/* Makes the queues and completes our greeting. Returns whether the connection may go on. */
static bool prepare(struct verbs_connection *connection)
{
    struct queues *queues = &connection->queues;
    struct greeting *ours = &connection->ours;
    struct failure failure;
    if (connection->rail->device->failed) {
        fail_for_lack(connection, "the device has failed");
        return false;
    }
    if (queues_make(queues, connection->rail->device, connection->id, connection, &failure)) {
        log_warning("cannot connect on rail %s: %s", connection->rail->name, failure.text);
        fail_for_lack(connection, "there is no queue pair");
        return false;
    }
    ours->scratch = (uintptr_t)queues->pinned->scratch;
    ours->scratch_key = queues->mr->rkey;
    ours->receives = queues->receives;
    ours->request_bits = MIN(31 - __builtin_clz(connection->rail->max_message), REQUEST_BITS_MAX);
    /* Where the option is unknown, the path's own timeout serves. */
    rdma_set_option(connection->id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &(uint8_t){ACK_TIMEOUT}, 1);

    node_lock(connection->node);
    bool wanted = !connection->destroyed;
    if (wanted) {
        connection->qp = queues->qp;
        ticket_sign(connection->base.lane, &ours->ticket);
    }
    node_unlock(connection->node);
    return wanted;
}

/* Credits see to it that a receive is always posted, so there are no RNR retries. */
static struct rdma_conn_param parameters(const struct verbs_connection *connection, int reads_in,
                                         int reads_out)
{
    const struct ibv_device_attr *limits = &connection->rail->device->limits;
    return (struct rdma_conn_param){.private_data = &connection->ours,
                                    .private_data_len = sizeof(connection->ours),
                                    .responder_resources = MIN(reads_in, limits->max_qp_rd_atom),
                                    .initiator_depth = MIN(reads_out, limits->max_qp_init_rd_atom),
                                    .retry_count = RETRIES};
}

static void resolve_address(struct verbs_connection *connection)
{
    struct node *node = connection->node;
    if (rdma_create_id(node->verbs->cm, &connection->id, connection, RDMA_PS_TCP))
        fail_call(connection, "rdma_create_id");
    else if (rail_set_traffic_class(node, connection->id))
        fail_call(connection, "rdma_set_option");
    else if (rdma_resolve_addr(connection->id, &connection->source.any, &connection->target.any,
                               RESOLVE_TIMEOUT_MS))
        fail_call(connection, "rdma_resolve_addr");
}

static void begin_dial(struct task *task)
{
    struct verbs_connection *connection = container_of(task, struct verbs_connection, dial);
    struct node *node = connection->node;
    struct rdma_cm_id *scout = connection->id;
    connection->id = NULL;
    node_unlock(node);
    if (scout)
        wrecker_take(&connection->rail->wrecker, scout, NULL);
    resolve_address(connection);
    node_lock(node);
}

void connection_dial(struct lane *lane, unsigned remote_rail, const union endpoint *source,
                     const union endpoint *target)
{
    struct verbs_connection *connection = connection_attach(lane);
    if (!connection)
        return;
    connection->ours.ticket = (struct ticket){.channel = CHANNEL_VERBS,
                                              .priority = lane->priority,
                                              .dialer_rail = lane->rail,
                                              .acceptor_rail = remote_rail};
    connection->source = *source;
    endpoint_set_port(&connection->source, 0);
    connection->target = *target;
    task_init(&connection->dial, begin_dial);
    control_post(connection->node, &connection->dial);
}

static void address_resolved(struct verbs_connection *connection)
{
    if (rail_of(connection->node, connection->id) != connection->ours.ticket.dialer_rail)
        fail(connection, "the route leaves by another rail");
    else if (connection->path.flags ? rdma_set_option(connection->id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH,
                                                      &connection->path, sizeof(connection->path))
                                    : rdma_resolve_route(connection->id, RESOLVE_TIMEOUT_MS))
        fail_call(connection, "resolving the route");
}

static struct ibv_path_data path_with_level(const struct ibv_sa_path_rec *found, unsigned level)
{
    const unsigned exactly = 2 << 6;
    return (struct ibv_path_data){
        .flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL,
        .path = {.dgid = found->dgid,
                 .sgid = found->sgid,
                 .dlid = found->dlid,
                 .slid = found->slid,
                 .flowlabel_hoplimit = htonl(ntohl(found->flow_label) << 8 | found->hop_limit),
                 .tclass = found->traffic_class,
                 .reversible_numpath = IBV_PATH_RECORD_REVERSIBLE | 1,
                 .pkey = found->pkey,
                 .qosclass_sl = htons(level),
                 .mtu = exactly | found->mtu,
                 .rate = exactly | found->rate,
                 .packetlifetime = exactly | found->packet_life_time}};
}

/* A resolved route cannot be changed, so another id is given a changed copy of it. */
static bool dial_again_for_level(struct verbs_connection *connection)
{
    struct node *node = connection->node;
    const struct rdma_route *route = &connection->id->route;
    unsigned level = (unsigned)node->options.rails.service_level;
    if (!level || connection->path.flags || route->num_paths < 1 || route->path_rec->sl == level)
        return false;
    connection->path = path_with_level(route->path_rec, level);
    node_lock(node);
    if (!connection->destroyed)
        control_post(node, &connection->dial);
    node_unlock(node);
    return true;
}

static void route_resolved(struct verbs_connection *connection)
{
    if (dial_again_for_level(connection))
        return;
    struct rdma_conn_param offer = parameters(connection, READ_DEPTH_MAX, READ_DEPTH_MAX);
    if (prepare(connection) && rdma_connect(connection->id, &offer))
        fail_call(connection, "rdma_connect");
}

static struct verbs_connection *admit(struct node *node, const struct cm_event *event)
{
    const struct ticket *ticket = &event->greeting.ticket;
    if (!is_sound(&event->greeting) || rail_of(node, event->id) != ticket->acceptor_rail)
        return NULL;
    struct lane *lane = ticket_admit(node, ticket);
    if (!lane || !pairing_admit(lane, ticket->dialer_rail))
        return NULL;
    struct verbs_connection *connection = connection_attach(lane);
    if (!connection)
        return NULL;
    connection->id = event->id;
    connection->id->context = connection;
    connection->theirs = event->greeting;
    connection->ours.ticket = *ticket;
    connection->ours.ticket.is_answer = true;
    return connection;
}

/* NULL if the id is no listener. */
static struct rail *rail_listening(const struct node *node, const struct rdma_cm_id *id)
{
    for (struct rail *rail = node->verbs->rails; rail < node->verbs->rails + node->rail_count; rail++)
        for (unsigned i = 0; i < rail->address_count; i++)
            if (rail->listeners[i] == id)
                return rail;
    return NULL;
}

/* The kernel closes a removed device's listeners. They are kept, since librdmacm would close the device with
 * the last of its ids, while regions are still registered on it. */
static void take_news(struct rail *rail, const struct cm_event *event)
{
    if (rail && event->type == RDMA_CM_EVENT_DEVICE_REMOVAL)
        device_fail(rail->device, "is being removed");
    else if (rail)
        log_warning("the listener of rail %s got %s", rail->name, rdma_event_str(event->type));
}

static void requested(struct node *node, const struct cm_event *event)
{
    node_lock(node);
    struct verbs_connection *connection = admit(node, event);
    node_unlock(node);
    if (!connection) {
        rdma_reject(event->id, NULL, 0);
        wrecker_take(&rail_listening(node, event->listener)->wrecker, event->id, NULL);
        return;
    }
    /* The event gives the dialer's read depths as this side sees them. */
    struct rdma_conn_param answer =
        parameters(connection, event->responder_resources, event->initiator_depth);
    if (prepare(connection) && rdma_accept(connection->id, &answer))
        fail_call(connection, "rdma_accept");
}

static void established(struct verbs_connection *connection, const struct greeting *greeting)
{
    struct link *link = connection->base.lane->link;
    bool dialled = !connection->ours.ticket.is_answer;
    if (dialled) {
        if (!is_sound(greeting) || !ticket_answers(link, &greeting->ticket, &connection->ours.ticket)) {
            connection_break(connection, "the answer is not the peer's", NULL);
            return;
        }
        connection->theirs = *greeting;
    }
    connection_establish(connection, dialled);
    pairing_review_soon(link);
}

static void take_outcome(struct verbs_connection *connection, const struct cm_event *event)
{
    if (connection->destroyed || connection->lost)
        return;
    if (event->type == RDMA_CM_EVENT_ESTABLISHED) {
        established(connection, &event->greeting);
    } else if (event->type == RDMA_CM_EVENT_REJECTED) {
        pairing_refused(connection->base.lane);
        connection_lose(connection, "the peer refused the connection");
    } else if (event->type == RDMA_CM_EVENT_DISCONNECTED) {
        connection_lose(connection, "the peer closed the connection");
    } else {
        connection_lose(connection, rdma_event_str(event->type));
    }
}

static bool is_wanted(struct verbs_connection *connection)
{
    node_lock(connection->node);
    bool wanted = !connection->destroyed;
    node_unlock(connection->node);
    return wanted;
}

static void dispatch(struct node *node, const struct cm_event *event)
{
    struct verbs_connection *connection = event->id->context;
    if (event->type == RDMA_CM_EVENT_CONNECT_REQUEST) {
        requested(node, event);
    } else if (!connection) {
        take_news(rail_listening(node, event->id), event);
    } else if (!is_wanted(connection)) {
        return;
    } else if (event->type == RDMA_CM_EVENT_ADDR_RESOLVED) {
        address_resolved(connection);
    } else if (event->type == RDMA_CM_EVENT_ROUTE_RESOLVED) {
        route_resolved(connection);
    } else {
        node_lock(node);
        take_outcome(connection, event);
        node_unlock(node);
    }
}

void cm_on_event(int fd, short events, void *argument)
{
    (void)fd, (void)events;
    struct node *node = argument;
    struct rdma_cm_event *raw;
    if (rdma_get_cm_event(node->verbs->cm, &raw))
        return;
    const struct rdma_conn_param *peer = &raw->param.conn;
    struct cm_event event = {.type = raw->event,
                             .id = raw->id,
                             .listener = raw->listen_id,
                             .responder_resources = peer->responder_resources,
                             .initiator_depth = peer->initiator_depth};
    if (peer->private_data && peer->private_data_len >= sizeof(event.greeting))
        memcpy(&event.greeting, peer->private_data, sizeof(event.greeting));
    dispatch(node, &event);
    /* Only now, since a wrecker may be waiting for this to destroy the id. */
    rdma_ack_cm_event(raw);
}
