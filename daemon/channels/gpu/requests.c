/* Calls to the agent and its replies, over a socket that never blocks. */
#include <errno.h>
#include <event2/event.h>
#include <unistd.h>

#include "daemon/channels/gpu/agent.h"

#define REPLY_BYTES_MAX MIB
#define AGENTS_LOST_MAX 3 /* after that, the request is taken for their cause */

void agent_ask(struct agent *agent, struct agent_request *request)
{
    request->call.serial = ++agent->serial;
    list_append(&agent->unsent, &request->link);
    control_post(agent->node, &agent->advance);
}

static void call_done(struct task *task)
{
    struct agent_call *call = container_of(task, struct agent_call, answer);
    call->done(call);
}

void agent_answer(struct agent *agent, struct agent_call *call)
{
    task_init(&call->answer, call_done);
    control_post(agent->node, &call->answer);
}

static void fail(struct agent_request *request, enum cause cause, const char *text)
{
    Agt__Reply reply = AGT__REPLY__INIT;
    reply.cause = cause;
    reply.text = (char *)text;
    list_remove(&request->link);
    request->answered(request, &reply);
}

void requests_fail(struct agent *agent)
{
    struct list lost;
    for (struct agent_request *request; (request = list_pop(&agent->unsent, struct agent_request, link));)
        list_append(&agent->unanswered, &request->link);
    list_take(&lost, &agent->unanswered);
    for (struct agent_request *request; (request = list_pop(&lost, struct agent_request, link));)
        fail(request, agent->failure.cause, agent->failure.text);
}

void requests_keep(struct agent *agent)
{
    list_for_each (struct agent_request, request, &agent->unanswered, link)
        request->agents_lost++;
    struct list all;
    list_take(&all, &agent->unanswered);
    for (struct agent_request *request; (request = list_pop(&agent->unsent, struct agent_request, link));)
        list_append(&all, &request->link);
    for (struct agent_request *request; (request = list_pop(&all, struct agent_request, link));) {
        Agt__Call__BodyCase kind = request->call.body_case;
        if (kind == AGT__CALL__BODY_HELLO || kind == AGT__CALL__BODY_CLOSE ||
            request->agents_lost >= AGENTS_LOST_MAX)
            fail(request, agent->failure.cause, agent->failure.text);
        else
            agent_ask(agent, request);
    }
}

/* Returns whether there is something to send. */
static bool pack_next(struct agent *agent)
{
    struct agent_request *request;
    while (!agent->outgoing && (request = list_pop(&agent->unsent, struct agent_request, link))) {
        list_append(&agent->unanswered, &request->link);
        node_unlock(agent->node);
        agent->outgoing = outgoing_new(&request->call.base, request->fds, request->fd_count);
        node_lock(agent->node);
        if (agent->outgoing)
            break;
        fail(request, CAUSE_NO_MEMORY, "the daemon is out of memory or descriptors; raise LimitNOFILE=");
        if (agent->socket < 0)
            return false;
    }
    return agent->outgoing;
}

void requests_send(struct agent *agent)
{
    int error = 0;
    while (!error && pack_next(agent)) {
        node_unlock(agent->node);
        error = outgoing_send(agent->outgoing, agent->socket);
        if (error != -EAGAIN) {
            outgoing_free(agent->outgoing);
            agent->outgoing = NULL;
        }
        node_lock(agent->node);
    }
    if (error == -EAGAIN)
        error = event_add(agent->writable, NULL);
    if (error)
        agent_lose(agent);
}

static void on_writable(evutil_socket_t fd, short events, void *context)
{
    struct agent *agent = context;
    (void)fd, (void)events;
    node_lock(agent->node);
    requests_send(agent);
    node_unlock(agent->node);
}

static bool deliver(struct agent *agent, const Agt__Reply *reply)
{
    list_for_each (struct agent_request, request, &agent->unanswered, link) {
        if (request->call.serial == reply->serial) {
            list_remove(&request->link);
            request->answered(request, reply);
            hours_note_activity(agent);
            return true;
        }
    }
    return false;
}

static void on_readable(evutil_socket_t fd, short events, void *context)
{
    struct agent *agent = context;
    struct message message = {0};
    (void)events;
    int error = message_read(&agent->reader, fd, &agt__reply__descriptor, REPLY_BYTES_MAX, &message);
    if (error == -EAGAIN)
        return;
    node_lock(agent->node);
    if (error || !deliver(agent, (const Agt__Reply *)message.body))
        agent_lose(agent);
    node_unlock(agent->node);
    message_free(&message);
}

int requests_connect(struct agent *agent, int socket)
{
    struct event_base *events = agent->node->events;
    agent->socket = socket;
    agent->readable = event_new(events, socket, EV_READ | EV_PERSIST, on_readable, agent);
    agent->writable = event_new(events, socket, EV_WRITE, on_writable, agent);
    return agent->readable && agent->writable && !event_add(agent->readable, NULL) ? 0 : -ENOMEM;
}

void requests_disconnect(struct agent *agent)
{
    if (agent->readable)
        event_free(agent->readable);
    if (agent->writable)
        event_free(agent->writable);
    if (agent->socket >= 0)
        close(agent->socket);
    message_reader_free(&agent->reader);
    outgoing_free(agent->outgoing);
    agent->readable = agent->writable = NULL;
    agent->outgoing = NULL;
    agent->socket = -1;
}
