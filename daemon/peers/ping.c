/* Timing a round trip to a daemon, on a connection of its own. */
#include <stdlib.h>

#include "daemon/peers/alarm.h"
#include "daemon/peers/peers.h"
#include "proto/text.h"

struct ping_call {
    struct list in_peers;
    struct node *node;
    struct ping *ping;
    char address[ADDRESS_MAX];
    struct event *deadline;
    struct dial *dial;
    struct line *line;
    uint64_t sent_at;
};

static void finish(struct ping_call *call)
{
    struct ping *ping = call->ping;
    list_remove(&call->in_peers);
    event_drop(&call->deadline);
    dial_cancel(call->dial);
    line_close(call->line);
    free(call);
    ping->done(ping);
}

/* Without the lock. what is NULL if the result is filled in already. */
static void conclude(struct ping_call *call, const char *what)
{
    struct node *node = call->node;
    if (what)
        set_unreachable(&call->ping->failure, call->address, what, CHECK_THE_PEER);
    node_lock(node);
    finish(call);
    node_unlock(node);
}

static void on_received(void *owner, const Peer__Message *message)
{
    struct ping_call *call = owner;
    if (message->body_case != PEER__MESSAGE__BODY_ECHO)
        return;
    call->ping->round_trip = clock_now() - call->sent_at;
    conclude(call, NULL);
}

static void on_broken(void *owner, enum cause cause, const char *why)
{
    (void)cause;
    conclude(owner, why);
}

static void on_deadline(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct ping_call *call = context;
    conclude(call, call->ping->failure.cause == CAUSE_NONE ? "no answer in time" : NULL);
}

static void on_failed(void *owner, const struct failure *failure, bool definite)
{
    (void)definite;
    struct ping_call *call = owner;
    call->dial = NULL;
    call->ping->failure = *failure;
    finish(call);
}

static void fail_soon(struct ping_call *call, enum cause cause, const char *text)
{
    failure_set(&call->ping->failure, cause, "%s", text);
    alarm_set(call->deadline, 0);
}

static void on_answered(void *owner, struct line *line, const Peer__Hello *hello,
                        const union endpoint *endpoint)
{
    static const struct line_handler handler = {.received = on_received, .broken = on_broken};
    (void)endpoint;
    struct ping_call *call = owner;
    call->dial = NULL;
    call->line = line;
    line_hand_over(line, &handler, call);
    memcpy(call->ping->node.bytes, hello->node.data, sizeof(call->ping->node.bytes));
    call->ping->channels =
        CHANNEL_TCP | (hello->n_rails > 0 && call->node->rail_count > 0 ? CHANNEL_VERBS : 0);

    Peer__Echo echo = PEER__ECHO__INIT;
    Peer__Message message = PEER__MESSAGE__INIT;
    message.body_case = PEER__MESSAGE__BODY_ECHO;
    message.echo = &echo;
    call->sent_at = clock_now();
    if (line_send(line, &message) < 0)
        fail_soon(call, CAUSE_NO_MEMORY, cause_text(CAUSE_NO_MEMORY));
}

static void report_no_memory(struct task *task)
{
    struct ping *ping = container_of(task, struct ping, task);
    failure_set(&ping->failure, CAUSE_NO_MEMORY, "%s", cause_text(CAUSE_NO_MEMORY));
    ping->done(ping);
}

void peers_ping(struct node *node, const char *address, struct ping *ping)
{
    static const struct dial_handler handler = {.answered = on_answered, .failed = on_failed};
    *ping = (struct ping){.done = ping->done};
    struct ping_call *call = calloc(1, sizeof(*call));
    if (!call || !(call->deadline = evtimer_new(node->events, on_deadline, call))) {
        free(call);
        task_init(&ping->task, report_no_memory);
        control_post(node, &ping->task);
        return;
    }
    call->node = node;
    call->ping = ping;
    text_clean(call->address, sizeof(call->address), address);
    list_append(&node->peers->pings, &call->in_peers);

    if (!node->peers->listener)
        fail_soon(call, CAUSE_NOT_LISTENING,
                  "this node's daemon serves its own node only; start it with --listen and --key-file");
    else if (!(call->dial = dial_start(node, address, &handler, call)))
        fail_soon(call, CAUSE_NO_MEMORY, cause_text(CAUSE_NO_MEMORY));
    else
        alarm_set(call->deadline, peers_patience(node));
}

void pings_close(struct node *node)
{
    for (struct ping_call *call; (call = list_pop(&node->peers->pings, struct ping_call, in_peers));) {
        failure_set(&call->ping->failure, CAUSE_DAEMON_LOST, "this node's daemon is stopping; try again");
        finish(call);
    }
}
