/* Heartbeats and time limits. One timer serves all links, so that many peers cost few wake-ups. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>

#include "daemon/peers/alarm.h"
#include "daemon/peers/peers.h"

/* Until then, 'gpurdmactl peers' can say why a link is down. */
#define DOWN_LINK_LIFETIME (600 * SECOND)
#define QUIET_TICKS 3U     /* after which the peer is asked whether it is there */
#define UNANSWERED_TICKS 2 /* after which the control connection tries another interface */
#define PAIRING_TICKS 2    /* for which work waits for the interfaces */

static bool is_silent(struct link_control *control)
{
    if (control->line && control->line->heard) {
        control->line->heard = false;
        control->heard = true;
        control->asked = false;
    }
    control->unanswered_ticks = control->asked ? control->unanswered_ticks + 1 : 0;
    control->silent_ticks = control->heard ? 0 : control->silent_ticks + 1;
    control->heard = false;
    /* An address that was claimed at the last moment gets what is left of the peer timeout. */
    return control->silent_ticks >= (claims_are_open(&control->link) ? TICKS_PER_TIMEOUT : SILENT_TICKS_MAX);
}

static bool has_dead_lane(struct link *link)
{
    bool dead = false;
    for (unsigned priority = 0; priority < PRIORITY_COUNT; priority++) {
        const struct lane *lane = link_lane(link, CHANNEL_TCP, priority);
        struct outage *outage = &link->control->outages[priority];
        bool lacks_rdma = !link->probing && !link->ledger.peer_stopping && !link_networks(link);
        bool stays_down =
            !link->fenced && (lacks_rdma || (!lane->up && lane->generation == outage->generation));
        outage->ticks = stays_down ? outage->ticks + 1 : 0;
        outage->generation = lane->generation;
        dead |= outage->ticks >= TICKS_PER_TIMEOUT;
    }
    return dead;
}

static void lose(struct link *link, const char *what)
{
    struct failure failure;
    set_unreachable(&failure, link->address, what, CHECK_THE_PEER);
    connect_lose(link, &failure);
}

static void lose_to_silence(struct link *link)
{
    if (link->control->dial_failure.cause != CAUSE_NONE) {
        connect_lose(link, &link->control->dial_failure);
        return;
    }
    char what[64];
    snprintf(what, sizeof(what), "no answer for %" PRIu64 " ms", peers_patience(link->node) / MILLISECOND);
    lose(link, what);
}

static void keep_in_touch(struct link *link)
{
    struct link_control *control = link->control;
    control->redial_delay = 0;
    if (control->unanswered_ticks >= UNANSWERED_TICKS && link_has_spare(link, CHANNEL_TCP)) {
        connect_again(link, "it is silent");
    } else if (control->silent_ticks >= QUIET_TICKS + !link->dialer && !control->asked) {
        /* The acceptor waits longer, or the two would take turns and ask more often. */
        control->next_to_ask = link->node->peers->to_ask;
        link->node->peers->to_ask = control;
        link_expect_answer(link);
    } else {
        session_check_key(link);
    }
}

static void lose_for_lack_of_lanes(struct link *link)
{
    lose(link, link->node->options.rails.tcp_fallback ? "its data connections do not come up"
                                                      : "no rail reaches it, and tcp-fallback is off");
}

static void tick(struct link *link)
{
    /* Its requests are left to this daemon's successor. */
    if (link->state == LINK_CONNECTING && link->node->stopping)
        return;
    if (link->awaits_interfaces && ++link->control->age_ticks >= PAIRING_TICKS) {
        link->awaits_interfaces = false;
        engine_changed(link->node);
    }
    claims_tend(link);
    if (is_silent(link->control))
        lose_to_silence(link);
    else if (link->state == LINK_UP && has_dead_lane(link))
        lose_for_lack_of_lanes(link);
    else if (link->control->line)
        keep_in_touch(link);
    else
        connect_tend(link);
}

static void on_tick(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct node *node = context;
    bool needed = false;
    node_lock(node);
    list_for_each (struct link, link, &node->links, in_node) {
        if (link->state != LINK_DOWN) {
            needed = true;
            tick(link);
        } else if (node->now - link->control->down_since > DOWN_LINK_LIFETIME && !ledger_is_used(link)) {
            link_free(link);
        }
    }
    node_unlock(node);
    for (struct link_control *control; (control = node->peers->to_ask);
         node->peers->to_ask = control->next_to_ask)
        line_send_heartbeat(control->line, false);
    if (!needed)
        event_del(node->peers->ticker);
}

int ticker_open(struct node *node)
{
    node->peers->ticker = event_new(node->events, -1, EV_PERSIST, on_tick, node);
    return node->peers->ticker ? 0 : -ENOMEM;
}

void ticker_start(struct node *node)
{
    if (!evtimer_pending(node->peers->ticker, NULL))
        alarm_set(node->peers->ticker, node->options.peer_timeout / TICKS_PER_TIMEOUT);
}
