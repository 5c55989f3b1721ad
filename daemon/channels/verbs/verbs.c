/* Opening, closing and describing the verbs channel. */
#include "daemon/base/log.h"
#include "daemon/channels/verbs/connection.h"

#include <errno.h>
#include <event2/event.h>
#include <stdlib.h>

static int read_events(struct node *node, int fd, event_callback_fn callback, void *argument,
                       struct event **event)
{
    if (evutil_make_socket_nonblocking(fd))
        return -errno;
    *event = event_new(node->events, fd, EV_READ | EV_PERSIST, callback, argument);
    return *event && event_add(*event, NULL) == 0 ? 0 : -ENOMEM;
}

static int read_all_events(struct node *node)
{
    struct verbs *verbs = node->verbs;
    int error = read_events(node, verbs->cm->fd, cm_on_event, node, &verbs->cm_event);
    for (unsigned i = 0; !error && i < verbs->device_count; i++) {
        struct device *device = &verbs->devices[i];
        error = read_events(node, device->context->async_fd, device_on_alarm, device, &device->alarms);
    }
    return error;
}

int verbs_open(struct node *node)
{
    struct verbs *verbs = calloc(1, sizeof(*verbs));
    if (!verbs)
        return -ENOMEM;
    list_init(&verbs->connections);
    node->verbs = verbs;
    if (!node->options.listen)
        rails_note(verbs, "the daemon serves its own node only; start it with --listen");
    else if (!node->options.verbs)
        rails_note(verbs, "verbs are turned off in the daemon's options");
    else
        rails_discover(node);

    int error = node->rail_count ? read_all_events(node) : 0;
    if (error)
        return error;
    for (unsigned i = 0; i < node->rail_count; i++)
        log_info("rail %s listens at %s", verbs->rails[i].name, verbs->rails[i].addresses[0]);
    if (verbs->cm && verbs->note[0])
        log_warning("%s", verbs->note);
    return 0;
}

void verbs_close(struct node *node)
{
    struct verbs *verbs = node->verbs;
    for (unsigned i = 0; i < node->rail_count; i++)
        wrecker_close(&verbs->rails[i].wrecker);
    for (unsigned i = 0; i < verbs->device_count; i++) {
        if (verbs->devices[i].alarms)
            event_free(verbs->devices[i].alarms);
        ibv_dealloc_pd(verbs->devices[i].pd);
    }
    /* Last, since librdmacm closes a removed device with the last of its ids. */
    for (unsigned i = 0; i < node->rail_count; i++)
        for (unsigned j = 0; j < verbs->rails[i].address_count; j++)
            rdma_destroy_id(verbs->rails[i].listeners[j]);
    if (verbs->cm_event)
        event_free(verbs->cm_event);
    if (verbs->cm)
        rdma_destroy_event_channel(verbs->cm);
    free(verbs);
    node->verbs = NULL;
}

Peer__Rail **verbs_rails(const struct node *node)
{
    return node->verbs ? node->verbs->descriptions : NULL;
}

static const char *state_name(const struct rail *rail)
{
    if (rail->device->failed)
        return "failed";
    return rail->state.state == IBV_PORT_ACTIVE ? "active" : "down";
}

static json_t *rail_report(const struct rail *rail)
{
    static const char *const transports[] = {
        [TRANSPORT_INFINIBAND] = "infiniband", [TRANSPORT_ROCE] = "roce", [TRANSPORT_IWARP] = "iwarp"};
    json_t *addresses = json_array();
    for (unsigned i = 0; i < rail->address_count; i++)
        json_array_append_new(addresses, json_string(rail->addresses[i]));
    return json_pack("{s:s, s:i, s:s, s:s, s:i, s:o, s:I}", "name", device_name(rail->device), "port",
                     rail->port, "transport", transports[rail->transport], "state", state_name(rail), "mtu",
                     128 << rail->state.active_mtu, "addresses", addresses, "max_message_bytes",
                     (json_int_t)rail->max_message);
}

void verbs_report(struct node *node, json_t *object)
{
    const struct verbs *verbs = node->verbs;
    json_t *rails = json_array();
    for (unsigned i = 0; i < node->rail_count; i++)
        json_array_append_new(rails, rail_report(&verbs->rails[i]));
    json_object_set_new(object, "rails", rails);
    json_object_set_new(object, "rail_note", verbs->note[0] ? json_string(verbs->note) : json_null());
}
