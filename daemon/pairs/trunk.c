/* The mirrors on one link: which lane they use, when they repeat themselves, and the link's loss. */
#include "daemon/control/client.h"
#include "daemon/pairs/mirror.h"

#define RETRY_MIN (20 * MILLISECOND)
#define RETRY_MAX (640 * MILLISECOND)
/* How long an acknowledgement waits for an entry to ride on. */
#define ACK_ROUND_TRIPS 4
#define ACK_DELAY_MIN (150 * MICROSECOND)
#define ACK_DELAY_MAX (20 * MILLISECOND)

struct lane *trunk_choose_lane(struct link *link)
{
    unsigned networks = link_networks(link);
    struct lane *lane = networks & CHANNEL_VERBS ? link_lane(link, CHANNEL_VERBS, PRIORITY_NORMAL) : NULL;
    if (networks && (!lane || (!lane->up && link->node->options.rails.tcp_fallback)))
        lane = link_lane(link, CHANNEL_TCP, PRIORITY_NORMAL);
    return lane && lane->up ? lane : NULL;
}

static void retry_after(struct trunk *trunk, uint64_t delay)
{
    struct node *node = trunk->link->node;
    if (timer_is_set(&trunk->retry) && trunk->retry_delay <= delay)
        return;
    trunk->retry_delay = delay;
    timer_set(node, &trunk->retry, node->now + delay);
}

void trunk_schedule(struct mirror *mirror)
{
    struct trunk *trunk = mirror->trunk;
    if (list_empty(&mirror->in_due))
        list_append(&trunk->due, &mirror->in_due);
    if (trunk->lane)
        engine_defer(trunk->link->node, &trunk->flushing);
    else if (trunk->link->state == LINK_DOWN)
        retry_after(trunk, 0);
}

void trunk_owe(struct mirror *mirror)
{
    struct trunk *trunk = mirror->trunk;
    struct node *node = trunk->link->node;
    if (list_empty(&mirror->in_owing))
        list_append(&trunk->owing, &mirror->in_owing);
    uint64_t delay = MIN(MAX(ACK_ROUND_TRIPS * trunk->round_trip, ACK_DELAY_MIN), ACK_DELAY_MAX);
    if (!timer_is_set(&trunk->acknowledging))
        timer_set(node, &trunk->acknowledging, node->now + delay);
}

static void acknowledge(struct timer *timer)
{
    struct trunk *trunk = container_of(timer, struct trunk, acknowledging);
    for (struct mirror *mirror; (mirror = list_pop(&trunk->owing, struct mirror, in_owing));) {
        mirror->must_tell = true;
        trunk_schedule(mirror);
    }
}

static void uncap(struct timer *timer)
{
    struct trunk *trunk = container_of(timer, struct trunk, uncapping);
    engine_defer(trunk->link->node, &trunk->flushing);
}

void trunk_rewind(struct mirror *mirror)
{
    mirror->trunk->in_flight -= mirror->sent - mirror->delivered;
    mirror->sent = mirror->urge_told = mirror->delivered;
}

/* The peer may use any lane, so the loss of any connection may have lost entries. */
static uint64_t count_breaks(struct link *link)
{
    uint64_t breaks = 0;
    for (struct lane *lane = link_next_lane(link, NULL); lane; lane = link_next_lane(link, lane))
        breaks += lane->generation;
    return breaks;
}

void trunk_follow_link(struct trunk *trunk)
{
    struct link *link = trunk->link;
    struct lane *lane = trunk_choose_lane(link);
    uint64_t breaks = count_breaks(link);
    if (lane == trunk->lane && breaks == trunk->breaks)
        return;
    trunk->lane = lane;
    trunk->breaks = breaks;
    trunk->timed = NULL;
    if (!lane)
        return;
    list_for_each (struct mirror, mirror, &trunk->mirrors, in_trunk) {
        trunk_rewind(mirror);
        mirror->must_open = true;
        trunk_schedule(mirror);
    }
    retry_after(trunk, RETRY_MIN);
}

static void on_change(struct waiter *waiter)
{
    struct trunk *trunk = container_of(waiter, struct trunk, changes);
    engine_wait(trunk->link->node, waiter);
    trunk_follow_link(trunk);
}

/* An opening has no answer while the port there is not restated yet, or is too busy to be knocked at. */
static void retry(struct timer *timer)
{
    struct trunk *trunk = container_of(timer, struct trunk, retry);
    bool unanswered = false;
    link_connect(trunk->link);
    list_for_each (struct mirror, mirror, &trunk->mirrors, in_trunk) {
        if (trunk->lane && !mirror->their_handle) {
            unanswered = mirror->must_open = true;
            trunk_schedule(mirror);
        }
    }
    if (unanswered)
        retry_after(trunk, MIN(MAX(2 * trunk->retry_delay, RETRY_MIN), RETRY_MAX));
}

static struct trunk *trunk_new(struct link *link)
{
    struct trunk *trunk = malloc(sizeof(*trunk));
    if (!trunk)
        return NULL;
    *trunk = (struct trunk){
        .link = link, .acknowledging.fire = acknowledge, .retry.fire = retry, .uncapping.fire = uncap};
    list_init(&trunk->mirrors);
    list_init(&trunk->due);
    list_init(&trunk->owing);
    task_init(&trunk->flushing, trunk_flush);
    waiter_init(&trunk->changes, on_change);
    on_change(&trunk->changes);
    return trunk;
}

enum cause trunk_add(struct mirror *mirror)
{
    char address[ADDRESS_MAX];
    address_daemon(&mirror->address, address);
    struct link *link;
    enum cause cause = link_get_for_client(mirror->port->node, mirror->port->client->id,
                                           &mirror->address.node, address, &link);
    if (cause)
        return cause;
    if (!link->ledger.trunk && !(link->ledger.trunk = trunk_new(link)))
        return CAUSE_NO_MEMORY;
    mirror->trunk = link->ledger.trunk;
    mirror->must_open = true;
    list_init(&mirror->in_due);
    list_init(&mirror->in_owing);
    list_append(&mirror->trunk->mirrors, &mirror->in_trunk);
    if (mirror->port->client->restating)
        link_allow_for_restart(link);
    link_connect(link);
    retry_after(mirror->trunk, RETRY_MIN);
    return CAUSE_NONE;
}

void trunk_remove(struct mirror *mirror)
{
    struct trunk *trunk = mirror->trunk;
    struct node *node = trunk->link->node;
    trunk_rewind(mirror);
    list_remove(&mirror->in_trunk);
    list_remove(&mirror->in_due);
    list_remove(&mirror->in_owing);
    if (trunk->timed == mirror)
        trunk->timed = NULL;
    if (!list_empty(&trunk->mirrors)) {
        engine_defer(node, &trunk->flushing);
        return;
    }
    waiter_cancel(&trunk->changes);
    task_cancel(&trunk->flushing);
    timer_clear(node, &trunk->acknowledging);
    timer_clear(node, &trunk->retry);
    timer_clear(node, &trunk->uncapping);
    trunk->link->ledger.trunk = NULL;
    free(trunk);
}

static bool may_pass(enum cause cause)
{
    return cause == CAUSE_UNREACHABLE || cause == CAUSE_PEER_CRASHED;
}

void pairs_link_ended(struct link *link, enum cause cause)
{
    struct trunk *trunk = link->ledger.trunk;
    if (!trunk)
        return;
    trunk->lane = NULL;
    retry_after(trunk, RETRY_MAX);
    /* The last mirror takes the trunk with it. */
    for (struct list *at = trunk->mirrors.next, *next; at; at = next) {
        struct mirror *mirror = container_of(at, struct mirror, in_trunk);
        next = at->next == &trunk->mirrors ? NULL : at->next;
        mirror->their_handle = 0;
        if (cause == CAUSE_RETRY)
            continue;
        if (!mirror->port->client || (!may_pass(cause) && !mirror->their_nonce))
            mirror_end(mirror, cause);
        else
            mirror_interrupt(mirror, cause);
    }
}
