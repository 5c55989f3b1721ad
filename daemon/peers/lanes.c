/* The dialer's side of the TCP lanes. */
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "daemon/channels/tcp/tcp.h"
#include "daemon/peers/alarm.h"
#include "daemon/peers/knock.h"
#include "daemon/peers/peers.h"

#define RETRY_DELAY_MAX (50 * MILLISECOND)

struct lane_dial {
    struct knock knock;
    struct lane *lane;
    struct event *alarm; /* begins the next try, and ends one that takes too long */
    uint64_t delay;
    uint64_t breaks; /* the link's, when this try began */
};

static bool wants_connection(const struct lane *lane)
{
    return !lane->connection && !lane->link->fenced;
}

static void retry(struct lane_dial *dial)
{
    alarm_set(dial->alarm, back_off(&dial->delay, RETRY_DELAY_MAX));
}

static bool adopt(struct lane_dial *dial, int fd)
{
    struct link *link = dial->lane->link;
    /* A connection that was on its way while the lanes were broken is broken with them. */
    if (link->fenced || dial->breaks != link->control->breaks ||
        !ticket_answers(link, &dial->knock.answer.ticket, &dial->knock.opening.ticket)) {
        close(fd);
        return false;
    }
    return tcp_adopt(dial->lane, fd) == 0;
}

static void on_knocked(struct knock *knock, int fd)
{
    struct lane_dial *dial = container_of(knock, struct lane_dial, knock);
    struct node *node = dial->lane->link->node;
    event_del(dial->alarm);
    node_lock(node);
    if (fd >= 0 && adopt(dial, fd))
        dial->delay = 0;
    else
        retry(dial);
    node_unlock(node);
}

static bool prepare_ticket(struct lane_dial *dial)
{
    struct link *link = dial->lane->link;
    if (!wants_connection(dial->lane))
        return false;
    dial->breaks = link->control->breaks;
    dial->knock.opening.ticket = (struct ticket){.channel = CHANNEL_TCP, .priority = dial->lane->priority};
    ticket_sign(link, &dial->knock.opening.ticket);
    return true;
}

static void on_alarm(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct lane_dial *dial = context;
    struct link *link = dial->lane->link;
    struct node *node = link->node;
    knock_cancel(&dial->knock);
    node_lock(node);
    bool wanted = prepare_ticket(dial);
    node_unlock(node);
    if (!wanted)
        return;
    if (knock_start(&dial->knock, node->events, &link->control->endpoint) == 0)
        alarm_set(dial->alarm, peers_patience(node) / 2);
    else
        retry(dial);
}

void lanes_tend(struct link *link)
{
    struct lane_dial *dials = link->control->lane_dials;
    for (unsigned priority = 0; dials && priority < PRIORITY_COUNT; priority++)
        if (wants_connection(dials[priority].lane) && !evtimer_pending(dials[priority].alarm, NULL))
            alarm_set(dials[priority].alarm, 0);
}

int lanes_open(struct link *link)
{
    struct lane_dial *dials = calloc(PRIORITY_COUNT, sizeof(*dials));
    if (!dials)
        return -ENOMEM;
    link->control->lane_dials = dials;
    for (unsigned priority = 0; priority < PRIORITY_COUNT; priority++) {
        struct lane_dial *dial = &dials[priority];
        dial->lane = &link->tcp[priority];
        dial->knock.done = on_knocked;
        dial->knock.opening.preamble = preamble_make(PURPOSE_DATA);
        dial->alarm = evtimer_new(link->node->events, on_alarm, dial);
        if (!dial->alarm) {
            lanes_close(link);
            return -ENOMEM;
        }
    }
    return 0;
}

void lanes_close(struct link *link)
{
    struct lane_dial *dials = link->control->lane_dials;
    for (unsigned priority = 0; dials && priority < PRIORITY_COUNT; priority++) {
        knock_cancel(&dials[priority].knock);
        event_drop(&dials[priority].alarm);
    }
    free(dials);
    link->control->lane_dials = NULL;
}
