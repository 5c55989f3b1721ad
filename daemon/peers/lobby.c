/* Functions here run without the lock unless they take it. */
#include "daemon/peers/lobby.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/channels/tcp/tcp.h"
#include "daemon/peers/alarm.h"
#include "daemon/peers/knock.h"
#include "daemon/peers/peers.h"

#define STAGE_CAPACITY_MAX 512U
#define COMPLAINT_INTERVAL (5 * SECOND)

struct visitor {
    struct lobby *lobby;
    struct list in_stage;
    enum stage stage;
    union endpoint from;
    struct event *deadline;

    int fd; /* -1 once it is a line's or a lane's */
    struct event *readable;
    struct data_opening opening;
    size_t received;

    struct line *line;
    bool answered; /* it is a ping or was turned down, and hangs up once it has read that */
};

void lobby_complain(struct lobby *lobby, const char *about, const char *complaint)
{
    uint64_t now = clock_now();
    if (now < lobby->quiet_until)
        return;
    lobby->quiet_until = now + COMPLAINT_INTERVAL;
    log_warning("%s: %s", about, complaint);
}

static void leave_stage(struct visitor *visitor)
{
    list_remove(&visitor->in_stage);
    visitor->lobby->counts[visitor->stage]--;
}

static void dismiss(struct visitor *visitor)
{
    leave_stage(visitor);
    event_drop(&visitor->deadline);
    event_drop(&visitor->readable);
    line_close(visitor->line);
    if (visitor->fd >= 0)
        close(visitor->fd);
    free(visitor);
}

static void complain(struct visitor *visitor, const char *complaint)
{
    char from[ADDRESS_MAX];
    endpoint_format(&visitor->from, from);
    lobby_complain(visitor->lobby, from, complaint);
}

/* A real peer needs only a few round trips, so the oldest visitor is the least likely to be one. */
static void enter_stage(struct visitor *visitor, enum stage stage)
{
    struct lobby *lobby = visitor->lobby;
    if (lobby->counts[stage] == lobby->stage_capacity)
        dismiss(list_pop(&lobby->visitors[stage], struct visitor, in_stage));
    visitor->stage = stage;
    list_append(&lobby->visitors[stage], &visitor->in_stage);
    lobby->counts[stage]++;
}

static int take_fd(struct visitor *visitor)
{
    int fd = visitor->fd;
    event_drop(&visitor->readable);
    visitor->fd = -1;
    return fd;
}

/* With the lock. Returns whether the visitor stays. */
static bool answer_hello(struct visitor *visitor, const Peer__Hello *hello)
{
    struct node *node = visitor->lobby->node;
    struct link *link = NULL;
    Peer__Hello answer;
    hello_init(node, &answer);
    if (!common_version(hello->oldest_version, hello->newest_version) ||
        !keyring_has(&node->peers->keys.ring, keys_used(line_tls(visitor->line))))
        answer.verdict = PEER__VERDICT__REFUSED;
    else if (hello->wanted.len > 0)
        answer.verdict = connect_judge(node, hello, &link);

    bool resume = link && session_is(link, hello->session);
    if (link)
        answer.session = resume ? link->session : visitor->line->secret.id;
    if (hello_send(visitor->line, &answer) < 0)
        return false;
    if (!link)
        return true;
    session_take_line(link, visitor->line, hello, resume, false);
    visitor->line = NULL;
    return false;
}

static void on_received(void *owner, const Peer__Message *message)
{
    struct visitor *visitor = owner;
    struct node *node = visitor->lobby->node;
    if (visitor->answered) {
        if (message->body_case == PEER__MESSAGE__BODY_ECHO && line_send(visitor->line, message) < 0)
            dismiss(visitor);
        return;
    }
    const Peer__Hello *hello = hello_of(message);
    if (hello) {
        node_lock(node);
        visitor->answered = answer_hello(visitor, hello);
        node_unlock(node);
    }
    if (!visitor->answered)
        dismiss(visitor);
}

static void on_broken(void *owner, enum cause cause, const char *why)
{
    (void)why;
    if (cause == CAUSE_WRONG_KEY)
        complain(owner, "refused a peer that has another cluster key; give both daemons the same --key-file");
    dismiss(owner);
}

static void open_control(struct visitor *visitor)
{
    static const struct line_handler handler = {.received = on_received, .broken = on_broken};
    struct node *node = visitor->lobby->node;
    const struct preamble *theirs = &visitor->opening.preamble;
    struct preamble ours = preamble_make(PURPOSE_CONTROL);
    int status = send_opening(visitor->fd, &ours, sizeof(ours));
    if (!common_version(theirs->oldest_version, theirs->newest_version))
        complain(visitor, "refused a peer that has no protocol version in common; upgrade the older");
    else if (status == 0)
        visitor->line =
            line_open(node->events, &node->peers->keys, take_fd(visitor), false, &handler, visitor);
    if (!visitor->line) {
        dismiss(visitor);
        return;
    }
    leave_stage(visitor);
    enter_stage(visitor, STAGE_TLS);
}

/* In one hold of the lock, so that the lane's old connection is dead before the dialer can act on the answer.
 */
static void open_lane(struct visitor *visitor)
{
    struct node *node = visitor->lobby->node;
    struct ticket *ticket = &visitor->opening.ticket;
    tcp_tune(visitor->fd);
    node_lock(node);
    struct lane *lane = ticket->channel == CHANNEL_TCP ? ticket_admit(node, ticket) : NULL;
    if (lane) {
        ticket->is_answer = true;
        ticket_sign(lane, ticket);
        if (send_opening(visitor->fd, ticket, sizeof(*ticket)) == 0)
            lanes_adopt(lane, take_fd(visitor), ticket);
    }
    node_unlock(node);
    dismiss(visitor);
}

static int receive_opening(struct visitor *visitor)
{
    struct data_opening *opening = &visitor->opening;
    int status = receive_exactly(visitor->fd, opening, sizeof(opening->preamble), &visitor->received);
    if (status < 0)
        return status;
    if (!preamble_has_magic(&opening->preamble))
        return -EPROTO;
    if (opening->preamble.purpose == PURPOSE_DATA)
        return receive_exactly(visitor->fd, opening, sizeof(*opening), &visitor->received);
    return opening->preamble.purpose == PURPOSE_CONTROL ? 0 : -EPROTO;
}

static void on_readable(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct visitor *visitor = context;
    int status = receive_opening(visitor);
    if (status == -EAGAIN)
        return;
    if (status < 0)
        dismiss(visitor);
    else if (visitor->opening.preamble.purpose == PURPOSE_DATA)
        open_lane(visitor);
    else
        open_control(visitor);
}

static void on_deadline(int fd, short what, void *context)
{
    (void)fd, (void)what;
    dismiss(context);
}

void lobby_enter(struct lobby *lobby, int fd, const union endpoint *from)
{
    struct node *node = lobby->node;
    struct visitor *visitor = malloc(sizeof(*visitor));
    if (!visitor) {
        close(fd);
        return;
    }
    *visitor = (struct visitor){.lobby = lobby, .from = *from, .fd = fd};
    enter_stage(visitor, STAGE_PREAMBLE);
    visitor->deadline = evtimer_new(node->events, on_deadline, visitor);
    visitor->readable = event_new(node->events, fd, EV_READ | EV_PERSIST, on_readable, visitor);
    if (visitor->deadline && visitor->readable && event_add(visitor->readable, NULL) == 0)
        alarm_set(visitor->deadline, node->options.peer_timeout);
    else
        dismiss(visitor);
}

void lobby_open(struct lobby *lobby, struct node *node)
{
    /* Strangers get at most a quarter of the descriptors. */
    struct rlimit limit = {.rlim_cur = RLIM_INFINITY};
    getrlimit(RLIMIT_NOFILE, &limit);
    rlim_t share = MAX(limit.rlim_cur / 4 / STAGE_COUNT, 1);
    *lobby = (struct lobby){.node = node, .stage_capacity = MIN(share, STAGE_CAPACITY_MAX)};
    for (unsigned stage = 0; stage < STAGE_COUNT; stage++)
        list_init(&lobby->visitors[stage]);
}

void lobby_close(struct lobby *lobby)
{
    for (unsigned stage = 0; stage < STAGE_COUNT; stage++)
        for (struct visitor *visitor;
             (visitor = list_pop(&lobby->visitors[stage], struct visitor, in_stage));)
            dismiss(visitor);
}
