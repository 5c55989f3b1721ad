/* When to dial, whose dial wins, and when to give up.
 *
 * The acceptor decides and takes the line first, so the dialer uses nothing that the acceptor does not know.
 * When dials cross, a side that has not yet sent its Hello drops its own dial. If both have, the dial of the
 * lower node id wins; the loser's Hello may still arrive afterwards, and is known by its serial. */
#include "daemon/base/log.h"
#include "daemon/peers/alarm.h"
#include "daemon/peers/peers.h"
#include "proto/text.h"

/* Long enough for a peer that we cannot dial to dial us. */
#define REFUSAL_GRACE (250 * MILLISECOND)
#define REDIAL_DELAY_MAX (20 * MILLISECOND)
#define FIRST_DIAL_DELAY_MAX (200 * MILLISECOND)

bool link_awaits_restart(const struct link *link)
{
    return link->restart_until > link->node->now;
}

void connect_succeeded(struct link *link)
{
    struct link_control *control = link->control;
    dial_cancel(control->dial);
    control->dial = NULL;
    event_drop(&control->redial);
    control->refused_since = 0;
    control->dial_failure.cause = CAUSE_NONE;
}

void connect_stop(struct link *link)
{
    connect_succeeded(link);
    claims_stop(link);
    link->control->redial_delay = 0;
}

static void take_down(struct link *link, const struct failure *failure)
{
    /* A client that keeps trying a dead peer must not fill the log, and a peer that nobody needs is not
     * missed. */
    if (link->state == LINK_UP || (ledger_is_used(link) && strcmp(link->failure.text, failure->text) != 0))
        log_warning("%s", failure->text);
    link->failure = *failure;
    link->control->down_since = link->node->now;
    connect_stop(link);
    session_end(link, LINK_DOWN, link->failure.cause);
}

static void await_successor(struct link *link)
{
    connect_stop(link);
    link->control->heard = true;
    if (link->state == LINK_UP) {
        log_info("peer %s: waiting for its daemon to restart", link->address);
        failure_set(&link->failure, CAUSE_RETRY, "the daemon at %s is restarting", link->address);
        session_end(link, LINK_CONNECTING, CAUSE_RETRY);
    }
    control_post(link->node, &link->control->tend);
}

void connect_lose(struct link *link, const struct failure *failure)
{
    if (link_awaits_restart(link))
        await_successor(link);
    else
        take_down(link, failure);
}

static void on_redial(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct link *link = context;
    struct node *node = link->node;
    node_lock(node);
    event_drop(&link->control->redial);
    connect_tend(link);
    node_unlock(node);
}

/* Out of memory, the next tick dials instead. */
static void dial_later(struct link *link)
{
    struct link_control *control = link->control;
    bool urgent = link->state == LINK_UP || link->restart_until;
    control->redial = evtimer_new(link->node->events, on_redial, link);
    if (control->redial)
        alarm_set(control->redial,
                  back_off(&control->redial_delay, urgent ? REDIAL_DELAY_MAX : FIRST_DIAL_DELAY_MAX));
}

void connect_again(struct link *link, const char *why)
{
    log_debug("peer %s: lost the control connection: %s", link->address, why);
    session_drop_line(link);
    if (link_awaits_restart(link))
        await_successor(link);
    else
        dial_later(link);
}

static bool is_final(struct link *link, const struct failure *failure)
{
    struct link_control *control = link->control;
    if (link->state != LINK_UP)
        return (!link->restart_until || failure->cause != CAUSE_UNREACHABLE) && !claims_are_open(link);
    if (!control->refused_since)
        control->refused_since = link->node->now;
    return link->node->now - control->refused_since >= REFUSAL_GRACE;
}

static void on_failed(void *owner, const struct failure *failure, bool definite)
{
    struct link *link = owner;
    struct link_control *control = link->control;
    log_debug("%s", failure->text);
    control->dial = NULL;
    control->dial_failure = *failure;
    /* The outcome of a session's requests is unknown, and only this cause says so. */
    if (link->state == LINK_UP)
        control->dial_failure.cause = CAUSE_UNREACHABLE;
    if (!definite)
        control->refused_since = 0;
    if (definite && is_final(link, failure)) {
        link->restart_until = 0;
        take_down(link, &control->dial_failure);
    } else {
        dial_later(link);
    }
}

static void on_greet(void *owner, Peer__Hello *hello)
{
    struct link *link = owner;
    hello->wanted = (ProtobufCBinaryData){sizeof(link->id.bytes), link->id.bytes};
    hello->session = link->session;
}

/* Returns why an answer from the right node gives us no line for now, or NULL. */
static const char *find_obstacle(const struct link *link, const struct line *line, const Peer__Hello *hello)
{
    switch (hello->verdict) {
    case PEER__VERDICT__ACCEPTED:
        if (session_is(link, hello->session))
            return NULL;
        if (link->node->stopping)
            return "this node's daemon is stopping";
        return hello->session == line->secret.id ? NULL : "it resumed a session that has ended";
    case PEER__VERDICT__CROSSED:
        return "it is dialling this node, and does not get through";
    case PEER__VERDICT__STOPPING:
        return "it is stopping";
    case PEER__VERDICT__FULL:
        return "it has too many peers";
    default:
        return "it refused this node";
    }
}

void connect_redirect(struct link *link, const Peer__Hello *hello)
{
    text_clean(link->address, sizeof(link->address), hello->address);
    claims_drop(link);
    connect_stop(link);
    link->control->heard = true;
    control_post(link->node, &link->control->tend);
}

/* A token's address may be that of a client's proxy, which would then carry every client's data. */
static bool is_detour(const struct link *link, const Peer__Hello *hello)
{
    char advertised[ADDRESS_MAX];
    text_clean(advertised, sizeof(advertised), hello->address);
    return link->state != LINK_UP && strcmp(advertised, link->address) != 0;
}

static void on_answered(void *owner, struct line *line, const Peer__Hello *hello,
                        const union endpoint *endpoint)
{
    struct link *link = owner;
    struct failure failure;
    bool stranger = !is_node(&hello->node, &link->id);
    const char *obstacle = find_obstacle(link, line, hello);
    if (!stranger && is_detour(link, hello)) {
        link->control->dial = NULL;
        line_close(line);
        connect_redirect(link, hello);
        return;
    }
    if (!stranger && !obstacle) {
        link->control->dial = NULL;
        if (!session_is(link, hello->session))
            link->control->endpoint = *endpoint;
        session_take_line(link, line, hello, session_is(link, hello->session), true);
        return;
    }
    if (stranger)
        set_unreachable(&failure, link->address, "another daemon answers there",
                        "ask for a new token, and check that each daemon has its own --advertise");
    else
        set_unreachable(&failure, link->address, obstacle, "see its log, and try again");
    line_close(line);
    on_failed(link, &failure, stranger);
}

static void stop_awaiting_restart(struct link *link)
{
    struct failure failure;
    set_unreachable(&failure, link->address, "it has stopped", "start gpurdmad there");
    take_down(link, &failure);
}

void connect_tend(struct link *link)
{
    static const struct dial_handler handler = {on_greet, on_answered, on_failed};
    struct link_control *control = link->control;
    struct node *node = link->node;
    if (link->state == LINK_DOWN || control->line)
        return;
    if (!node->peers->listener) {
        struct failure failure;
        failure_set(&failure, CAUSE_NOT_LISTENING, "%s", cause_text(CAUSE_NOT_LISTENING));
        take_down(link, &failure);
        return;
    }
    ticker_start(node);
    if (link->state == LINK_CONNECTING) {
        if (node->stopping)
            return;
        if (link->restart_until && !(link_awaits_restart(link) && ledger_is_used(link))) {
            stop_awaiting_restart(link);
            return;
        }
    }
    if (control->dial || control->redial ||
        !(control->dial = dial_start(node, link->address, &handler, link)))
        return;
    struct endpoints reached;
    lanes_list_reached(link, &reached);
    dial_add_others(control->dial, &reached);
}

static bool is_crossed(const struct link *link, const Peer__Hello *hello)
{
    const struct link_control *control = link->control;
    if (hello->incarnation == control->peer_incarnation && hello->serial <= control->peer_serial)
        return true;
    return dial_has_greeted(control->dial) && memcmp(&link->node->id, &link->id, sizeof(link->id)) < 0;
}

Peer__Verdict connect_judge(struct node *node, const Peer__Hello *hello, struct link **link)
{
    if (!is_node(&hello->wanted, &node->id) || is_node(&hello->node, &node->id))
        return PEER__VERDICT__REFUSED;
    struct node_id id;
    memcpy(id.bytes, hello->node.data, sizeof(id.bytes));
    struct link *found = link_get(node, &id, hello->address);
    if (!found)
        return PEER__VERDICT__FULL;
    if (node->stopping && !session_is(found, hello->session))
        return PEER__VERDICT__STOPPING;
    if (is_crossed(found, hello)) {
        log_debug("peer %s: its dial crossed ours", found->address);
        return PEER__VERDICT__CROSSED;
    }
    *link = found;
    return PEER__VERDICT__ACCEPTED;
}
