/* The table of calls, and those that need only a few lines. */
#include <errno.h>
#include <unistd.h>

#include "daemon/channels/gpu/gpu.h"
#include "daemon/control/call.h"
#include "daemon/control/control.h"
#include "daemon/control/disposal.h"
#include "daemon/control/listener.h"
#include "daemon/control/socket.h"
#include "daemon/device/device.h"
#include "daemon/pairs/pairs.h"
#include "proto/text.h"

#define DESCRIPTORS_EACH_CLIENT 4 /* its socket, pidfd, arena and doorbell */

/* Returns -1 for anything but memory and its like, which stays in the message. */
static int take_memory(const struct call *call, size_t index)
{
    struct message *message = call->message;
    bool plain = index < message->fd_count && descriptor_is_plain(message->fds[index]);
    return plain ? message_take_fd(message, index) : -1;
}

static int accept_hello(const struct call *call, struct failure *failure)
{
    struct client *client = call->client;
    const Ctl__Hello *hello = call->body->hello;
    if (hello->oldest_version > CONTROL_VERSION || hello->newest_version < CONTROL_VERSION_OLDEST)
        return failure_set(failure, CAUSE_VERSION,
                           "the library speaks protocol versions %u to %u, and gpurdmad %s speaks %u to %u; "
                           "upgrade the older of the two",
                           hello->oldest_version, hello->newest_version, GPURDMA_VERSION,
                           CONTROL_VERSION_OLDEST, CONTROL_VERSION);
    if (name_space_problem(hello->name_space))
        return failure_set(failure, CAUSE_INVALID, "%s", name_space_problem(hello->name_space));
    if (!hello->rings)
        return 0;
    if (client->node->control->client_count > CLIENTS_MAX)
        return failure_set(failure, CAUSE_QUOTA, "the daemon has its limit of %u clients; close some",
                           CLIENTS_MAX);
    if (call->message->fd_count != 2)
        return failure_set(failure, CAUSE_INVALID, "a Hello with rings needs two descriptors");
    if (tenant_afford(client->tenant, QUOTA_CLIENTS, 1, failure) < 0 ||
        client_charge(client, QUOTA_DESCRIPTORS, DESCRIPTORS_EACH_CLIENT, failure) < 0 ||
        client_charge(client, QUOTA_CLIENTS, 1, failure) < 0)
        return -EDQUOT;
    return intake_open(client, take_memory(call, 0), take_memory(call, 1), failure);
}

static void call_hello(const struct call *call)
{
    struct client *client = call->client;
    struct node *node = client->node;
    const Ctl__Hello *hello = call->body->hello;
    struct failure failure;
    if (accept_hello(call, &failure) < 0) {
        reply_failure(client, call->serial, &failure);
        return;
    }
    client->greeted = true;
    timer_clear(node, &client->greeting);
    text_clean(client->job, sizeof(client->job), hello->job);
    text_clean(client->names.name_space, sizeof(client->names.name_space), hello->name_space);
    client->restating = hello->restating && hello->rings;
    node->registry->restating_clients += client->restating;

    Ctl__Welcome welcome = CTL__WELCOME__INIT;
    welcome.version = MIN(hello->newest_version, CONTROL_VERSION);
    welcome.node = (ProtobufCBinaryData){sizeof(node->id.bytes), node->id.bytes};
    welcome.address = node->advertise;
    welcome.wants_dmabuf = node->rail_count > 0;
    welcome.wants_ipc = agent_is_available(node);
    Ctl__Reply reply = CTL__REPLY__INIT;
    reply.serial = call->serial;
    reply.welcome = &welcome;
    int fds[] = {client->intake.doorbell.fd, node->control->own_pidfd, agent_lifeline(node)};
    if (fds[1] < 0)
        fds[1] = fds[2];
    socket_send(client, &reply, fds, hello->rings ? ARRAY_SIZE(fds) : 0);
}

static void call_set_bounce(const struct call *call)
{
    struct failure failure = {0};
    if (client_charge(call->client, QUOTA_DESCRIPTORS, 1, &failure) == 0)
        staged_open(call->client, take_memory(call, 0), &failure);
    reply_failure(call->client, call->serial, &failure);
}

static void call_open_lease(const struct call *call)
{
    enum cause cause = lease_open(call->client, call->body->open_lease->lease);
    if (cause == CAUSE_QUOTA)
        reply_limit(call, CLIENT_LEASES_MAX, "leases", "close some");
    else
        reply_cause(call->client, call->serial, cause);
}

static void call_set_queue(const struct call *call)
{
    struct client *client = call->client;
    uint32_t queue = call->body->set_queue->queue;
    struct failure failure = {0};
    if (queue >= RING_QUEUES) {
        reply_cause(client, call->serial, CAUSE_INVALID);
        return;
    }
    if (client->intake.queue_fds[queue] >= 0) {
        client->charged[QUOTA_DESCRIPTORS]--;
        tenant_refund(client->tenant, QUOTA_DESCRIPTORS, 1);
    }
    bool keeps = call->message->fd_count && client_charge(client, QUOTA_DESCRIPTORS, 1, &failure) == 0;
    intake_set_queue(client, queue, keeps ? message_take_fd(call->message, 0) : -1);
    reply_failure(client, call->serial, &failure);
}

static void call_restated(const struct call *call)
{
    client_end_restating(call->client);
    reply_cause(call->client, call->serial, CAUSE_NONE);
}

static void call_close(const struct call *call)
{
    call->client->close_serial = call->serial;
    client_close(call->client, false);
}

static const struct {
    void (*handle)(const struct call *call);
    bool needs_rings, admin;
} handlers[] = {
    [CTL__CALL__BODY_HELLO] = {call_hello, .needs_rings = false},
    [CTL__CALL__BODY_ADD] = {call_register, .needs_rings = true},
    [CTL__CALL__BODY_SET_BOUNCE] = {call_set_bounce, .needs_rings = true},
    [CTL__CALL__BODY_RELEASE] = {call_release, .needs_rings = true},
    [CTL__CALL__BODY_SHARE] = {call_share, .needs_rings = true},
    [CTL__CALL__BODY_REVOKE] = {call_revoke, .needs_rings = true},
    [CTL__CALL__BODY_ATTACH] = {call_attach, .needs_rings = true},
    [CTL__CALL__BODY_QUERY] = {call_query, .needs_rings = true},
    [CTL__CALL__BODY_DEVICE] = {call_device, .needs_rings = true},
    [CTL__CALL__BODY_DEPOSIT] = {call_deposit, .needs_rings = true},
    [CTL__CALL__BODY_FETCH] = {call_fetch, .needs_rings = true},
    [CTL__CALL__BODY_OPEN_LEASE] = {call_open_lease, .needs_rings = true},
    [CTL__CALL__BODY_PUBLISH] = {call_publish, .needs_rings = true},
    [CTL__CALL__BODY_UNPUBLISH] = {call_unpublish, .needs_rings = true},
    [CTL__CALL__BODY_LOOKUP] = {call_lookup, .needs_rings = true},
    [CTL__CALL__BODY_SET_QUEUE] = {call_set_queue, .needs_rings = true},
    [CTL__CALL__BODY_OPEN_PORT] = {call_open_port, .needs_rings = true},
    [CTL__CALL__BODY_RESTATED] = {call_restated, .needs_rings = true},
    [CTL__CALL__BODY_CLOSE] = {call_close, .needs_rings = false},
    [CTL__CALL__BODY_REPORT] = {call_report, .needs_rings = false},
    [CTL__CALL__BODY_OPERATE] = {call_operate, .admin = true},
    [CTL__CALL__BODY_PING] = {call_ping, .needs_rings = false},
    [CTL__CALL__BODY_EXPLAIN] = {call_explain, .needs_rings = true},
    [CTL__CALL__BODY_SET_COSTS] = {call_set_costs, .admin = true},
};

static int check_call(const struct call *call, size_t kind, struct failure *failure)
{
    if (kind >= ARRAY_SIZE(handlers) || !handlers[kind].handle)
        return failure_set(failure, CAUSE_VERSION, "gpurdmad %s does not know this call; upgrade it",
                           GPURDMA_VERSION);
    if (call->client->greeted == (kind == CTL__CALL__BODY_HELLO))
        return failure_set(failure, CAUSE_INVALID, "the first call, and no other, must be a Hello");
    if (handlers[kind].needs_rings && !call->client->intake.rings)
        return failure_set(failure, CAUSE_INVALID, "this call needs a Hello with rings");
    if (handlers[kind].admin && !call->client->arrived_on->admin)
        return failure_set(failure, CAUSE_NOT_PERMITTED,
                           "this needs the admin socket, %s; run it as root or as the daemon's user",
                           call->client->node->options.admin_socket);
    if (call->message->fds_lost)
        return failure_set(failure, CAUSE_NO_MEMORY,
                           "the daemon is out of descriptors; release some regions, or raise LimitNOFILE=");
    return 0;
}

void call_dispatch(struct client *client, struct message *message)
{
    const Ctl__Call *body = (const Ctl__Call *)message->body;
    struct call call = {client, body->serial, body, message};
    struct failure failure;
    if (check_call(&call, body->body_case, &failure) < 0)
        reply_failure(client, call.serial, &failure);
    else
        handlers[body->body_case].handle(&call);
    client->intake.messages_read++;
    if (client->intake.awaits_message || body->body_case == CTL__CALL__BODY_HELLO)
        intake_activate(client);
}
