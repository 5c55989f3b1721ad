/* The dialer probes in rounds, each of which tries every route between rails that are still free, the
 * likeliest first, by connecting the rail's first lane. All is decided in a review, which a timer runs on the
 * engine. */
#include "daemon/channels/verbs/pairing.h"

#include "daemon/base/log.h"
#include "daemon/channels/verbs/connection.h"
#include "daemon/channels/verbs/routes.h"

#include <stdlib.h>

#define NEVER UINT64_MAX
#define ROUND_PAUSE_MIN SECOND
#define ROUND_PAUSE_MAX (16 * SECOND)
#define REDIAL_PAUSE_MIN (5 * MILLISECOND)
#define REDIAL_PAUSE_MAX (500 * MILLISECOND)
#define REFUSALS_MAX 8

struct rail_pairing {
    struct route route; /* while on trial or paired */
    bool on_trial;
    uint64_t patient_from; /* time before this does not count against a lane that is down */
    uint64_t dial_after[PRIORITY_COUNT];
};

struct pairing {
    struct link *link;
    struct timer review;
    uint64_t next_review;             /* gathered during one */
    uint64_t probing_until;           /* work waits no longer, though the round may go on */
    uint64_t next_round, round_pause; /* next_round is NEVER during one */
    uint64_t probe_after;
    unsigned refusals;
    bool was_fenced;
    struct routes routes;
    struct rail_pairing rails[RAILS_MAX];
};

/* Returns whether the time has come, or else sees to a review when it does. */
static bool is_due(struct pairing *pairing, uint64_t when)
{
    if (pairing->link->node->now >= when)
        return true;
    pairing->next_review = MIN(pairing->next_review, when);
    return false;
}

static void restart_rounds(struct pairing *pairing, uint64_t when)
{
    pairing->next_round = when;
    pairing->round_pause = ROUND_PAUSE_MIN;
}

static void pair(struct pairing *pairing, unsigned index)
{
    struct link *link = pairing->link;
    struct rail_pairing *rail = &pairing->rails[index];
    *rail = (struct rail_pairing){.route = rail->route, .patient_from = link->node->now};
    link->rails[index].paired = true;
    link->rails[index].remote_rail = rail->route.remote_rail;
    log_info("rail %s reaches %s", link->node->verbs->rails[index].name, link->address);
    engine_changed(link->node);
}

static void unpair(struct link *link, unsigned index, const char *why)
{
    struct link_rail *rail = &link->rails[index];
    rail->paired = false;
    for (unsigned i = 0; i < PRIORITY_COUNT; i++)
        if (rail->lanes[i].connection)
            lane_break(&rail->lanes[i], why);
    engine_changed(link->node);
}

static void dial(struct pairing *pairing, struct lane *lane)
{
    struct route route = pairing->rails[lane->rail].route;
    connection_dial(lane, route.remote_rail, route_source(pairing->link->node, route),
                    route_target(&pairing->routes, route));
}

/* The pause grows with the time that the lane has been down. */
static void redial(struct pairing *pairing, struct lane *lane, uint64_t down_since)
{
    uint64_t now = pairing->link->node->now;
    uint64_t *dial_after = &pairing->rails[lane->rail].dial_after[lane->priority];
    if (!is_due(pairing, *dial_after))
        return;
    uint64_t pause = now > down_since ? (now - down_since) / 4 : 0;
    *dial_after = now + MIN(MAX(pause, REDIAL_PAUSE_MIN), REDIAL_PAUSE_MAX);
    dial(pairing, lane);
}

/* Returns whether the paired rail has a lane that is still to come up. */
static bool keep_connected(struct pairing *pairing, unsigned index)
{
    struct link *link = pairing->link;
    struct node *node = link->node;
    bool pending = false;
    for (unsigned i = 0; i < PRIORITY_COUNT; i++) {
        struct lane *lane = &link->rails[index].lanes[i];
        if (lane->up)
            continue;
        uint64_t down_since = MAX(lane->down_since, pairing->rails[index].patient_from);
        if (is_due(pairing, down_since + node->options.peer_timeout)) {
            log_warning("rail %s no longer reaches %s", node->verbs->rails[index].name, link->address);
            unpair(link, index, "the rail is given up");
            restart_rounds(pairing, node->now);
            return false;
        }
        if (link->dialer && !lane->connection)
            redial(pairing, lane, down_since);
        pending = true;
    }
    return pending;
}

static void judge_trial(struct pairing *pairing, unsigned index)
{
    const struct lane *lane = &pairing->link->rails[index].lanes[0];
    if (lane->up)
        pair(pairing, index);
    else if (!lane->connection)
        pairing->rails[index].on_trial = false;
}

static bool find_free_route(const struct pairing *pairing, struct route *route)
{
    const struct node *node = pairing->link->node;
    unsigned rails = 0, remote_rails = ~0U;
    for (unsigned i = 0; i < node->rail_count; i++) {
        const struct rail *rail = &node->verbs->rails[i];
        if (pairing->link->rails[i].paired || pairing->rails[i].on_trial)
            remote_rails &= ~(1U << pairing->rails[i].route.remote_rail);
        else if (rail->state.state == IBV_PORT_ACTIVE && !rail->device->failed)
            rails |= 1U << i;
    }
    return routes_best(&pairing->routes, node, rails, remote_rails, route);
}

static bool has_trials(const struct pairing *pairing)
{
    for (unsigned i = 0; i < pairing->link->node->rail_count; i++)
        if (pairing->rails[i].on_trial)
            return true;
    return false;
}

/* Returns whether a round is under way. */
static bool probe(struct pairing *pairing)
{
    struct link *link = pairing->link;
    struct route route;
    if (pairing->next_round != NEVER) {
        if (!is_due(pairing, pairing->next_round))
            return false;
        routes_forget_tries(&pairing->routes);
        pairing->next_round = NEVER;
        pairing->refusals = 0;
    }
    if (!is_due(pairing, pairing->probe_after))
        return true;
    while (find_free_route(pairing, &route)) {
        routes_mark(&pairing->routes, route, true);
        pairing->rails[route.rail] = (struct rail_pairing){.route = route};
        dial(pairing, &link->rails[route.rail].lanes[0]);
        pairing->rails[route.rail].on_trial = link->rails[route.rail].lanes[0].connection != NULL;
    }
    if (has_trials(pairing))
        return true;
    pairing->next_round = link->node->now + pairing->round_pause;
    pairing->next_review = MIN(pairing->next_review, pairing->next_round);
    pairing->round_pause = MIN(2 * pairing->round_pause, ROUND_PAUSE_MAX);
    return false;
}

/* Returns whether any rail is still to be paired or connected. */
static bool tend_rails(struct pairing *pairing)
{
    struct link *link = pairing->link;
    bool pending = false;
    for (unsigned i = 0; i < link->node->rail_count; i++) {
        if (pairing->was_fenced)
            pairing->rails[i].patient_from = link->node->now;
        if (pairing->rails[i].on_trial)
            judge_trial(pairing, i);
        if (link->rails[i].paired)
            pending |= keep_connected(pairing, i);
    }
    return !link->dialer || probe(pairing) || pending;
}

static void send_probed(struct link *link)
{
    Peer__Probed probed = PEER__PROBED__INIT;
    ledger_send(link, PEER__MESSAGE__BODY_PROBED, &probed.base);
}

static void review(struct timer *timer)
{
    struct pairing *pairing = container_of(timer, struct pairing, review);
    struct link *link = pairing->link;
    pairing->next_review = NEVER;
    bool pending = link->fenced || tend_rails(pairing);
    pairing->was_fenced = link->fenced;
    if (link->probing && (!pending || is_due(pairing, pairing->probing_until))) {
        verbs_link_probed(link);
        if (link->dialer)
            send_probed(link);
    }
    /* What this review has itself changed needs no other. */
    if (pairing->next_review == NEVER)
        timer_clear(link->node, timer);
    else
        timer_set(link->node, timer, pairing->next_review);
}

void pairing_review_soon(struct link *link)
{
    if (link->pairing)
        timer_set(link->node, &link->pairing->review, link->node->now);
}

void pairing_refused(struct lane *lane)
{
    struct pairing *pairing = lane->link->pairing;
    if (!pairing || !pairing->rails[lane->rail].on_trial || pairing->refusals == REFUSALS_MAX)
        return;
    routes_mark(&pairing->routes, pairing->rails[lane->rail].route, false);
    pairing->probe_after = lane->link->node->now + (2 * MILLISECOND << pairing->refusals++);
}

bool pairing_admit(struct lane *lane, unsigned remote_rail)
{
    struct link *link = lane->link;
    struct pairing *pairing = link->pairing;
    if (!pairing || remote_rail >= pairing->routes.remote_count)
        return false;
    if (link->rails[lane->rail].paired && link->rails[lane->rail].remote_rail == remote_rail)
        return true;
    for (unsigned i = 0; i < link->node->rail_count; i++)
        if (link->rails[i].paired && (i == lane->rail || link->rails[i].remote_rail == remote_rail))
            unpair(link, i, "the peer has paired the rail anew");
    pairing->rails[lane->rail].route = (struct route){.rail = lane->rail, .remote_rail = remote_rail};
    pair(pairing, lane->rail);
    pairing_review_soon(link);
    return true;
}

void pairing_withdraw(struct lane *lane)
{
    for (unsigned i = 0; i < PRIORITY_COUNT; i++)
        if (lane->link->rails[lane->rail].lanes[i].up)
            return;
    unpair(lane->link, lane->rail, "there is no queue pair");
}

void pairings_probe_again(struct node *node)
{
    list_for_each (struct link, link, &node->links, in_node) {
        if (link->pairing)
            restart_rounds(link->pairing, node->now);
        pairing_review_soon(link);
    }
}

static struct pairing *pairing_new(struct link *link, const Peer__Hello *hello)
{
    struct pairing *pairing = calloc(1, sizeof(*pairing));
    if (!pairing) {
        log_warning("out of memory, so no rail is used with %s", link->address);
        return NULL;
    }
    pairing->link = link;
    pairing->review.fire = review;
    /* The acceptor waits for the dialer's word, but not for ever. */
    pairing->probing_until = link->node->now + (link->dialer ? 1 : 2) * connect_patience(link->node);
    restart_rounds(pairing, link->node->now);
    routes_init(&pairing->routes, hello);
    return pairing;
}

void verbs_link_start(struct link *link, const Peer__Hello *hello)
{
    if (!link->node->rail_count || !hello->n_rails)
        return;
    if (!link->pairing) {
        link->pairing = pairing_new(link, hello);
        link->probing = link->pairing != NULL;
        engine_changed(link->node);
    }
    /* It may have been lost with the previous control connection. */
    if (link->dialer && !link->probing)
        send_probed(link);
    pairing_review_soon(link);
}

void verbs_link_probed(struct link *link)
{
    link->probing = false;
    engine_changed(link->node);
}

void verbs_link_end(struct link *link)
{
    struct pairing *pairing = link->pairing;
    if (!pairing)
        return;
    link->pairing = NULL;
    link->probing = false;
    for (unsigned i = 0; i < link->node->rail_count; i++)
        unpair(link, i, "the session is over");
    timer_clear(link->node, &pairing->review);
    free(pairing);
}

void verbs_lane_down(struct lane *lane)
{
    pairing_review_soon(lane->link);
}
