/* Pairing a link's TCP rails, and dialling their lanes.
 *
 * The default route is paired from the start. For each of its interfaces, the dialer tries those of the peer
 * that are still free, the likeliest first, by connecting the first lane. A pair lasts for the session. */
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/channels/tcp/tcp.h"
#include "daemon/peers/alarm.h"
#include "daemon/peers/knock.h"
#include "daemon/peers/peers.h"

#define RETRY_DELAY_MAX (50 * MILLISECOND)
#define SPARE_RETRY_DELAY_MAX SECOND
#define ROUND_DELAY_MAX (16 * SECOND)

struct lane_dial {
    struct knock knock;
    struct lane *lane;
    struct event *alarm; /* begins the next try, and ends one that takes too long */
    uint64_t delay;
    uint64_t breaks; /* the link's, when this try began */
};

struct rail_dial {
    uint32_t candidates, untried; /* a bit for each of the peer's rails */
    unsigned on_trial;            /* one of them, or 0 */
    struct lane_dial lanes[PRIORITY_COUNT];
};

struct tcp_pairing {
    unsigned remote_count, dial_count;
    union endpoint remotes[TCP_RAILS_MAX]; /* without a family if it makes no sense */
    struct rail_dial dials[];              /* the dialer's, from the default route on */
};

static struct link_rail *rail_of_lane(const struct lane *lane)
{
    return &lane->link->rails[lane->rail];
}

static struct rail_dial *dial_of_rail(const struct lane *lane)
{
    return &lane->link->control->tcp->dials[lane->rail - default_route(lane->link->node)];
}

static bool wants_connection(const struct lane *lane)
{
    bool probes = lane->priority == 0 && dial_of_rail(lane)->candidates;
    return !lane->connection && !lane->link->fenced && (rail_of_lane(lane)->paired || probes);
}

static void retry(struct lane_dial *dial)
{
    const struct lane *lane = dial->lane;
    uint64_t limit = link_has_spare(lane->link, CHANNEL_TCP) ? SPARE_RETRY_DELAY_MAX : RETRY_DELAY_MAX;
    dial_of_rail(lane)->on_trial = 0;
    if (rail_of_lane(lane)->paired)
        alarm_set(dial->alarm, back_off(&dial->delay, MIN(limit, peers_patience(lane->link->node) / 4)));
    else
        alarm_set(dial->alarm, dial_of_rail(lane)->untried ? 0 : back_off(&dial->delay, ROUND_DELAY_MAX));
}

static bool is_whole(const struct link_rail *rail)
{
    for (unsigned priority = 0; priority < PRIORITY_COUNT; priority++)
        if (!rail->lanes[priority].up)
            return false;
    return true;
}

static bool derive_keys(const struct link *link, const struct ticket *answer, struct tcp_keys *keys)
{
    return ticket_key(link, answer, link->dialer, keys->sending) &&
           ticket_key(link, answer, !link->dialer, keys->receiving);
}

int lanes_adopt(struct lane *lane, int fd, const struct ticket *answer)
{
    struct link *link = lane->link;
    struct link_rail *rail = rail_of_lane(lane);
    bool is_default = lane->rail == default_route(link->node);
    union endpoint own = endpoint_of_socket(fd);
    struct tcp_keys keys;
    if (answer->encrypted && !derive_keys(link, answer, &keys)) {
        close(fd);
        lane_break(lane, "there is no key");
        return -ENOMEM;
    }
    int status = tcp_adopt(lane, fd, answer->encrypted ? &keys : NULL);
    OPENSSL_cleanse(&keys, sizeof(keys));
    if (status < 0)
        return status;
    if (!rail->paired)
        log_info("rail %s reaches %s", link->node->nics->at[lane->rail].name, link->address);
    rail->paired = true;
    rail->remote_rail = link->dialer ? answer->acceptor_rail : answer->dialer_rail;
    if (is_default)
        link->default_interface = interface_with(link->node, &own);
    else if (is_whole(rail))
        link->awaits_interfaces = false;
    return 0;
}

static bool adopt(struct lane_dial *dial, int fd)
{
    struct link *link = dial->lane->link;
    const struct ticket *sent = &dial->knock.opening.ticket;
    /* A connection that was on its way while it was fenced, alone or with all, is broken. */
    if (link->fenced || dial->breaks != link->control->breaks || dial->lane->ticket_serial != sent->serial ||
        !ticket_answers(link, &dial->knock.answer.ticket, sent)) {
        close(fd);
        return false;
    }
    return lanes_adopt(dial->lane, fd, &dial->knock.answer.ticket) == 0;
}

static void on_knocked(struct knock *knock, int fd)
{
    struct lane_dial *dial = container_of(knock, struct lane_dial, knock);
    struct link *link = dial->lane->link;
    event_del(dial->alarm);
    node_lock(link->node);
    if (fd >= 0 && adopt(dial, fd)) {
        dial->delay = 0;
        lanes_tend(link);
    } else {
        retry(dial);
    }
    node_unlock(link->node);
}

static uint32_t taken_remotes(const struct link *link)
{
    const struct tcp_pairing *pairing = link->control->tcp;
    uint32_t taken = 0;
    for (unsigned i = 0; i < pairing->dial_count; i++) {
        const struct link_rail *rail = &link->rails[default_route(link->node) + i];
        taken |= 1U << (rail->paired ? rail->remote_rail : pairing->dials[i].on_trial);
    }
    return taken;
}

/* Returns 0 if none is free. */
static unsigned begin_trial(const struct lane *lane)
{
    const struct tcp_pairing *pairing = lane->link->control->tcp;
    const union endpoint *own = &lane->link->node->nics->at[lane->rail].endpoint;
    struct rail_dial *rail = dial_of_rail(lane);
    rail->on_trial = 0;
    rail->untried = (rail->untried ? rail->untried : rail->candidates) & ~taken_remotes(lane->link);
    int closest = -1;
    for (unsigned remote = 1; remote < pairing->remote_count; remote++) {
        int common = rail->untried >> remote & 1 ? endpoint_common_bits(own, &pairing->remotes[remote]) : -1;
        if (common > closest) {
            closest = common;
            rail->on_trial = remote;
        }
    }
    rail->untried &= ~(1U << rail->on_trial);
    return rail->on_trial;
}

/* Returns where to, or NULL. */
static const union endpoint *prepare_ticket(struct lane_dial *dial)
{
    struct lane *lane = dial->lane;
    struct link_control *control = lane->link->control;
    const struct link_rail *rail = rail_of_lane(lane);
    unsigned remote = rail->paired ? rail->remote_rail : begin_trial(lane);
    if (!rail->paired && !remote)
        return NULL;
    dial->breaks = control->breaks;
    dial->knock.opening.ticket = (struct ticket){.channel = CHANNEL_TCP,
                                                 .priority = lane->priority,
                                                 .dialer_rail = lane->rail - default_route(lane->link->node),
                                                 .acceptor_rail = remote};
    ticket_sign(lane, &dial->knock.opening.ticket);
    return remote ? &control->tcp->remotes[remote] : &control->endpoint;
}

static void on_alarm(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct lane_dial *dial = context;
    struct node *node = dial->lane->link->node;
    bool timed_out = dial->knock.event;
    knock_cancel(&dial->knock);
    node_lock(node);
    bool wanted = wants_connection(dial->lane);
    const union endpoint *target = wanted && !timed_out ? prepare_ticket(dial) : NULL;
    node_unlock(node);
    if (target && knock_start(&dial->knock, node->events, target) == 0) {
        alarm_set(dial->alarm, peers_patience(node) / 2);
    } else if (wanted) {
        node_lock(node);
        retry(dial);
        node_unlock(node);
    }
}

void lanes_tend(struct link *link)
{
    struct tcp_pairing *pairing = link->control->tcp;
    for (unsigned i = 0; pairing && i < pairing->dial_count * PRIORITY_COUNT; i++) {
        struct lane_dial *dial = &pairing->dials[i / PRIORITY_COUNT].lanes[i % PRIORITY_COUNT];
        if (wants_connection(dial->lane) && !evtimer_pending(dial->alarm, NULL))
            alarm_set(dial->alarm, 0);
    }
}

void lanes_list_reached(const struct link *link, struct endpoints *endpoints)
{
    const struct tcp_pairing *pairing = link->control->tcp;
    endpoints->count = 0;
    for (unsigned i = default_route(link->node) + 1; pairing && i < link->node->nics->count; i++)
        if (link->rails[i].paired && pairing->remotes[link->rails[i].remote_rail].any.sa_family)
            endpoints->at[endpoints->count++] = pairing->remotes[link->rails[i].remote_rail];
}

static uint32_t remotes_within(const struct tcp_pairing *pairing, const struct nic *nic, unsigned prefix_bits)
{
    uint32_t remotes = 0;
    for (unsigned remote = 1; remote < pairing->remote_count; remote++)
        remotes |=
            (uint32_t)(endpoint_common_bits(&nic->endpoint, &pairing->remotes[remote]) >= (int)prefix_bits)
            << remote;
    return remotes;
}

/* Interfaces of one subnet keep to each other. The rest try routers, if an operator has named them. */
static void find_candidates(const struct link *link, struct tcp_pairing *pairing)
{
    const struct nic *nics = &link->node->nics->at[default_route(link->node)];
    uint32_t neighbours = 0;
    for (unsigned i = 1; i < pairing->dial_count; i++)
        neighbours |= pairing->dials[i].candidates = remotes_within(pairing, &nics[i], nics[i].prefix_bits);
    for (unsigned i = 1; i < pairing->dial_count && link->keeps_to_interfaces; i++)
        if (!pairing->dials[i].candidates)
            pairing->dials[i].candidates = remotes_within(pairing, &nics[i], 0) & ~neighbours;
}

static bool open_dial(struct lane_dial *dial, struct lane *lane)
{
    struct node *node = lane->link->node;
    dial->lane = lane;
    dial->knock.done = on_knocked;
    dial->knock.from = lane->rail == default_route(node) ? NULL : &node->nics->at[lane->rail];
    dial->knock.opening.preamble = preamble_make(PURPOSE_DATA);
    return (dial->alarm = evtimer_new(node->events, on_alarm, dial));
}

int lanes_open(struct link *link, const Peer__Hello *hello, bool dialer)
{
    struct node *node = link->node;
    struct link_rail *rails = &link->rails[default_route(node)];
    unsigned count = dialer ? 1 + interface_count(node) : 0;
    struct tcp_pairing *pairing = calloc(1, sizeof(*pairing) + count * sizeof(struct rail_dial));
    if (!(link->control->tcp = pairing))
        return -ENOMEM;
    pairing->dial_count = count;
    pairing->remote_count = 1 + MIN(hello->n_interfaces, TCP_RAILS_MAX - 1);
    for (unsigned remote = 1; remote < pairing->remote_count; remote++)
        endpoint_parse(hello->interfaces[remote - 1]->address, &pairing->remotes[remote]);
    rails[0].paired = true;
    link->awaits_interfaces = link->keeps_to_interfaces =
        hello->n_interfaces && interface_count(node) &&
        (hello->only_interfaces || interfaces_are_named(&node->options.rails));
    find_candidates(link, pairing);
    for (unsigned i = 0; i < count * PRIORITY_COUNT; i++) {
        unsigned rail = i / PRIORITY_COUNT, priority = i % PRIORITY_COUNT;
        if (!open_dial(&pairing->dials[rail].lanes[priority], &rails[rail].lanes[priority])) {
            lanes_close(link);
            return -ENOMEM;
        }
    }
    return 0;
}

void lanes_close(struct link *link)
{
    struct tcp_pairing *pairing = link->control->tcp;
    for (unsigned i = 0; pairing && i < pairing->dial_count * PRIORITY_COUNT; i++) {
        struct lane_dial *dial = &pairing->dials[i / PRIORITY_COUNT].lanes[i % PRIORITY_COUNT];
        knock_cancel(&dial->knock);
        event_drop(&dial->alarm);
    }
    for (unsigned rail = default_route(link->node); rail < link->node->nics->count; rail++)
        link->rails[rail].paired = false;
    link->keeps_to_interfaces = link->awaits_interfaces = false;
    link->default_interface = 0;
    free(pairing);
    link->control->tcp = NULL;
}
