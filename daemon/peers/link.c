/* The table of links, and the calls by which other threads ask things of a link. */
#include <errno.h>
#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/channels/verbs/verbs.h"
#include "daemon/peers/peers.h"
#include "proto/text.h"

#define LINKS_MAX 16384U
#define STRANGERS_MAX 2048U /* for each client, so that made-up nodes leave room for others' real ones */

void link_flush(struct link *link)
{
    struct link_control *control = link->control;
    if (!control->line)
        return;
    if (buffer_size(&control->outbox) > 0 && line_write(control->line, &control->outbox) < 0)
        control->outbox_failed = true;
    buffer_free(&control->outbox);
}

static void tend(struct task *task)
{
    struct link_control *control = container_of(task, struct link_control, tend);
    struct link *link = &control->link;
    link_flush(link);
    /* On a new connection, the ledger repeats what was lost. */
    if (control->outbox_failed)
        connect_again(link, "a message could not be queued");
    claims_tend(link);
    connect_tend(link);
    lanes_tend(link);
}

static void link_init(struct link_control *control, struct node *node)
{
    struct link *link = &control->link;
    link->node = node;
    link->control = control;
    control->down_since = node->now;
    task_init(&control->tend, tend);
    list_init(&control->claims);
    for (unsigned rail = 0; rail < node->nics->count; rail++)
        for (unsigned priority = 0; priority < PRIORITY_COUNT; priority++)
            lane_init(&link->rails[rail].lanes[priority], link, node->nics->at[rail].channel, rail, priority);
    ledger_init(link);
    list_append(&node->links, &link->in_node);
}

static struct link *link_new(struct node *node, const struct node_id *id)
{
    struct link_control *control = calloc(1, sizeof(*control) + node->nics->count * sizeof(struct link_rail));
    if (!control)
        return NULL;
    control->link.id = *id;
    control->link.rails = (struct link_rail *)(control + 1);
    HASH_ADD(in_ids, node->peers->by_id, link.id, sizeof(*id), control);
    if (!control->in_ids.tbl) {
        free(control);
        return NULL;
    }
    link_init(control, node);
    return &control->link;
}

void link_free(struct link *link)
{
    struct link_control *control = link->control;
    task_cancel(&control->tend);
    claims_drop(link);
    visits_link_ended(link);
    list_remove(&link->in_node);
    HASH_DELETE(in_ids, link->node->peers->by_id, control);
    free(control);
}

static bool is_abandoned(const struct link *link)
{
    return link->state == LINK_DOWN && !ledger_is_used(link);
}

static bool make_room(struct node *node)
{
    if (HASH_CNT(in_ids, node->peers->by_id) < LINKS_MAX)
        return true;
    list_for_each (struct link, link, &node->links, in_node) {
        if (is_abandoned(link)) {
            link_free(link);
            return true;
        }
    }
    return false;
}

struct link *link_get(struct node *node, const struct node_id *id, const char *address)
{
    struct link_control *control;
    HASH_FIND(in_ids, node->peers->by_id, id, sizeof(*id), control);
    struct link *link = control ? &control->link : make_room(node) ? link_new(node, id) : NULL;
    if (!link || link->state == LINK_UP || strcmp(link->address, address) == 0)
        return link;
    if (is_abandoned(link)) {
        claims_drop(link);
        text_clean(link->address, sizeof(link->address), address);
    } else {
        claims_add(link, address);
    }
    return link;
}

enum cause link_refusal(const struct node *node)
{
    return HASH_CNT(in_ids, node->peers->by_id) < LINKS_MAX ? CAUSE_NO_MEMORY : CAUSE_QUOTA;
}

static bool has_too_many_strangers(struct node *node, uint64_t client)
{
    unsigned strangers = 0;
    if (HASH_CNT(in_ids, node->peers->by_id) < STRANGERS_MAX)
        return false;
    list_for_each (struct link, link, &node->links, in_node)
        strangers += link->control->named_by == client && !is_abandoned(link);
    return strangers >= STRANGERS_MAX;
}

enum cause link_get_for_client(struct node *node, uint64_t client, const struct node_id *id,
                               const char *address, struct link **link)
{
    struct link_control *known;
    HASH_FIND(in_ids, node->peers->by_id, id, sizeof(*id), known);
    bool is_new = !known || is_abandoned(&known->link);
    if (is_new && has_too_many_strangers(node, client))
        return CAUSE_QUOTA;
    if (!(*link = link_get(node, id, address)))
        return link_refusal(node);
    if (is_new)
        (*link)->control->named_by = client;
    return CAUSE_NONE;
}

void link_allow_for_restart(struct link *link)
{
    const struct node *node = link->node;
    if (link->state == LINK_DOWN && !link_awaits_restart(link))
        link->restart_until = node->started + MIN(node->options.restart_wait, node->options.peer_timeout);
}

void link_connect(struct link *link)
{
    if (link->state != LINK_DOWN)
        return;
    if (!link_awaits_restart(link))
        link->restart_until = 0;
    link->state = LINK_CONNECTING;
    link->control->heard = true;
    control_post(link->node, &link->control->tend);
}

void link_send(struct link *link, const Peer__Message *message)
{
    struct link_control *control = link->control;
    if (!control->line)
        return;
    int status = line_pack(&control->outbox, message);
    if (status == -EMSGSIZE)
        log_error("peer %s: dropped a message that is too large to send", link->address);
    else if (status < 0)
        control->outbox_failed = true;
    control_post(link->node, &control->tend);
}

void link_lane_down(struct lane *lane)
{
    struct link *link = lane->link;
    if (lane->channel == CHANNEL_VERBS)
        verbs_lane_down(lane);
    else if (link->state == LINK_UP && link->dialer)
        control_post(link->node, &link->control->tend);
}

void link_break_lanes(struct link *link, const char *why)
{
    link->control->breaks++;
    for (struct lane *lane = link_next_lane(link, NULL); lane; lane = link_next_lane(link, lane))
        lane_break(lane, why);
}

void link_break_plain_lanes(struct link *link)
{
    link->control->breaks++;
    for (struct lane *lane = link_next_lane(link, NULL); lane; lane = link_next_lane(link, lane))
        if (lane->channel == CHANNEL_TCP && !lane->encrypted)
            lane_break(lane, "it is to be encrypted");
}

void link_expect_answer(struct link *link)
{
    link->control->asked = true;
}
