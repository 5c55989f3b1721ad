/* A device's asynchronous events. */
#include "daemon/base/log.h"
#include "daemon/channels/verbs/connection.h"
#include "daemon/channels/verbs/pairing.h"

#include <errno.h>
#include <event2/event.h>

/* Connections are freed on this thread alone, so the result outlives the event. */
static struct verbs_connection *connection_of(const struct ibv_async_event *event)
{
    switch (event->event_type) {
    case IBV_EVENT_CQ_ERR:
        return event->element.cq->cq_context;
    case IBV_EVENT_COMM_EST:
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
        return event->element.qp->qp_context;
    default:
        return NULL;
    }
}

static void lose_rail(struct verbs *verbs, const struct rail *rail, const char *why)
{
    list_for_each (struct verbs_connection, connection, &verbs->connections, in_verbs)
        if (connection->rail == rail)
            connection_lose(connection, why);
}

void device_fail(struct device *device, const char *what)
{
    struct node *node = device->node;
    if (device->failed)
        return;
    log_error("RDMA device %s %s; restart the daemon once it works again", device_name(device), what);
    event_del(device->alarms);
    node_lock(node);
    __atomic_store_n(&device->failed, true, __ATOMIC_RELAXED);
    for (unsigned i = 0; i < node->rail_count; i++)
        if (node->verbs->rails[i].device == device)
            lose_rail(node->verbs, &node->verbs->rails[i], "the device has failed");
    node_unlock(node);
}

static void refresh_rail(struct node *node, struct rail *rail)
{
    struct ibv_port_attr port;
    if (ibv_query_port(rail->device->context, rail->port, &port))
        return;
    bool active = port.state == IBV_PORT_ACTIVE;
    if (active != (rail->state.state == IBV_PORT_ACTIVE))
        log_line(active ? LOG_LEVEL_INFO : LOG_LEVEL_WARNING, "rail %s is %s", rail->name,
                 active ? "up" : "down");
    node_lock(node);
    rail->state = port;
    if (active)
        pairings_probe_again(node);
    else
        lose_rail(node->verbs, rail, "the port is down");
    node_unlock(node);
}

/* A connection whose own GID or LID has gone falls silent, which its heartbeats find. */
static void port_changed(struct device *device, int port)
{
    struct node *node = device->node;
    for (unsigned i = 0; i < node->rail_count; i++)
        if (node->verbs->rails[i].device == device && node->verbs->rails[i].port == port)
            refresh_rail(node, &node->verbs->rails[i]);
}

static void act_on(struct device *device, const struct ibv_async_event *event)
{
    switch (event->event_type) {
    case IBV_EVENT_DEVICE_FATAL:
        device_fail(device, "has failed");
        break;
    case IBV_EVENT_PORT_ACTIVE:
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_GID_CHANGE:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_PKEY_CHANGE:
    case IBV_EVENT_CLIENT_REREGISTER:
        port_changed(device, event->element.port_num);
        break;
    default:
        log_debug("%s: %s", device_name(device), ibv_event_type_str(event->event_type));
    }
}

void device_on_alarm(int fd, short events, void *argument)
{
    (void)fd, (void)events;
    struct device *device = argument;
    struct ibv_async_event event;
    if (ibv_get_async_event(device->context, &event)) {
        if (errno != EAGAIN && errno != EINTR)
            device_fail(device, "is gone");
        return;
    }
    struct verbs_connection *connection = connection_of(&event);
    ibv_ack_async_event(&event);
    if (!connection) {
        act_on(device, &event);
        return;
    }
    /* The dialer's first message has come, but not its last word of the handshake, which may be lost. */
    if (event.event_type == IBV_EVENT_COMM_EST) {
        rdma_notify(connection->id, event.event_type);
        return;
    }
    node_lock(device->node);
    connection_lose(connection, ibv_event_type_str(event.event_type));
    node_unlock(device->node);
}
