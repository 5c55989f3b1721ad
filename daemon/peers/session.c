/* Beginning, resuming and ending sessions, and the messages of one. */
#include <errno.h>

#include "daemon/base/log.h"
#include "daemon/channels/verbs/verbs.h"
#include "daemon/peers/peers.h"
#include "daemon/peers/preamble.h"
#include "proto/text.h"

struct link *session_find(struct node *node, uint64_t session)
{
    struct link_control *control;
    HASH_FIND(in_sessions, node->peers->by_session, &session, sizeof(session), control);
    return control ? &control->link : NULL;
}

void session_drop_line(struct link *link)
{
    struct link_control *control = link->control;
    if (control->line && control->line->heard)
        control->heard = true;
    line_close(control->line);
    control->line = NULL;
    buffer_free(&control->outbox);
    control->outbox_failed = control->asked = false;
}

void session_check_key(struct link *link)
{
    const struct line *line = link->control->line;
    if (line && !keyring_has(&link->node->peers->keys.ring, keys_used(line_tls(line))))
        connect_again(link, "its key has been dropped");
}

void session_end(struct link *link, enum link_state state, enum cause cause)
{
    struct link_control *control = link->control;
    bool was_up = link->state == LINK_UP;
    link->state = state;
    if (was_up) {
        HASH_DELETE(in_sessions, link->node->peers->by_session, control);
        link->session = 0;
        OPENSSL_cleanse(control->key, sizeof(control->key));
        session_drop_line(link);
        link_break_lanes(link, "the session ended");
        lanes_close(link);
        verbs_link_end(link);
        link->fenced = link->probing = false;
    }
    ledger_end(link, cause);
    engine_changed(link->node);
}

static void supersede(struct link *link)
{
    /* If the peer never learnt of the session, nothing can have happened in it. */
    enum cause cause = link->restart_until || !link->control->confirmed ? CAUSE_RETRY : CAUSE_PEER_CRASHED;
    failure_set(&link->failure, cause,
                "the daemon at %s restarted, or lost contact with this node; try again", link->address);
    if (cause == CAUSE_PEER_CRASHED)
        log_warning("%s", link->failure.text);
    session_end(link, LINK_CONNECTING, cause);
}

static int begin(struct link *link, const struct session_secret *secret, const Peer__Hello *hello,
                 bool dialer)
{
    struct link_control *control = link->control;
    if (lanes_open(link, hello, dialer) < 0)
        return -ENOMEM;
    link->session = secret->id;
    HASH_ADD(in_sessions, link->node->peers->by_session, link.session, sizeof(link->session), control);
    if (!control->in_sessions.tbl) {
        link->session = 0;
        lanes_close(link);
        return -ENOMEM;
    }
    link->state = LINK_UP;
    link->control->named_by = 0;
    link->dialer = control->confirmed = dialer;
    link->restart_until = 0;
    claims_drop(link);
    link->peer_drained = control->age_ticks = 0;
    text_clean(link->address, sizeof(link->address), hello->address);
    memcpy(control->key, secret->key, sizeof(control->key));
    control->version = common_version(hello->oldest_version, hello->newest_version);
    memset(control->outages, 0, sizeof(control->outages));
    for (struct lane *lane = link_next_lane(link, NULL); lane; lane = link_next_lane(link, lane))
        lane->ticket_serial = 0;
    log_info("peer %s: connected", link->address);
    return 0;
}

static void dispatch(struct link *link, const Peer__Message *message)
{
    link->control->confirmed = true;
    if (message->body_case == PEER__MESSAGE__BODY_PROBED) {
        verbs_link_probed(link);
    } else if (message->body_case >= PEER__MESSAGE__BODY_RESOLVE && !ledger_receive(link, message)) {
        struct failure failure;
        set_unreachable(&failure, link->address, "it broke the protocol", "see its log, and upgrade it");
        connect_lose(link, &failure);
    }
}

static void on_received(void *owner, const Peer__Message *message)
{
    struct link *link = owner;
    struct node *node = link->node;
    if (message->body_case == PEER__MESSAGE__BODY_HEARTBEAT) {
        if (!message->heartbeat->is_answer)
            line_send_heartbeat(link->control->line, true);
        return;
    }
    node_lock(node);
    dispatch(link, message);
    node_unlock(node);
}

static void on_broken(void *owner, enum cause cause, const char *why)
{
    (void)cause;
    struct link *link = owner;
    struct node *node = link->node;
    node_lock(node);
    connect_again(link, why);
    node_unlock(node);
}

void session_take_line(struct link *link, struct line *line, const Peer__Hello *hello, bool resume,
                       bool dialer)
{
    static const struct line_handler handler = {.received = on_received, .broken = on_broken};
    struct link_control *control = link->control;
    connect_succeeded(link);
    session_drop_line(link);
    if (!resume && link->state == LINK_UP)
        supersede(link);
    if (!resume && begin(link, &line->secret, hello, dialer) < 0) {
        line_close(line);
        control_post(link->node, &control->tend);
        return;
    }
    line_hand_over(line, &handler, link);
    control->line = line;
    control->confirmed |= resume;
    control->peer_incarnation = hello->incarnation;
    control->peer_serial = hello->serial;
    ticker_start(link->node);
    lanes_tend(link);
    verbs_link_start(link, hello);
    ledger_connected(link);
    engine_changed(link->node);
}
