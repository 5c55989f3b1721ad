#include <event2/event.h>

#include "daemon/base/log.h"
#include "daemon/channels/gpu/gpu.h"
#include "daemon/control/client.h"
#include "daemon/control/control.h"
#include "daemon/engine/transfer.h"
#include "daemon/peers/link.h"

#define SETTLE_LIMIT SECOND      /* for peers' answers */
#define CLOSE_LIMIT (3 * SECOND) /* for the agent's death and the workers */

static void exit_loop(struct task *task)
{
    event_base_loopbreak(container_of(task, struct control, exiting)->node->events);
}

static bool is_settled(struct node *node)
{
    list_for_each (struct client, client, &node->clients, in_node)
        if (client->intake.running_count)
            return false;
    list_for_each (struct link, link, &node->links, in_node)
        if (link->state == LINK_UP && !link->ledger.settled)
            return false;
    return true;
}

/* Peers go first, so that none is told that a grant has ended. */
static void close_clients(struct node *node)
{
    list_for_each (struct link, link, &node->links, in_node)
        ledger_cut_off(link);
    list_for_each (struct client, client, &node->clients, in_node)
        client_close(client, false);
    agent_dismiss(node);
    node->control->stop_stage = STOP_CLOSING_CLIENTS;
    timer_set(node, &node->control->stop_timer, node->now + CLOSE_LIMIT);
    engine_changed(node);
}

static void advance(struct waiter *waiter)
{
    struct control *control = container_of(waiter, struct control, stop_waiter);
    struct node *node = control->node;
    if (control->stop_stage == STOP_SETTLING && is_settled(node))
        close_clients(node);
    if (control->stop_stage == STOP_CLOSING_CLIENTS && list_empty(&node->clients) &&
        !node->pool->being_made) {
        staging_close(node->pool, CAUSE_CANCELLED);
        control->stop_stage = STOP_CLOSING_POOL;
    }
    if (control->stop_stage != STOP_CLOSING_POOL || node->workers.busy_strands ||
        (node->pool->region && !node->pool->region->released)) {
        engine_wait(node, waiter);
        return;
    }
    control->stopped_cleanly = true;
    timer_clear(node, &control->stop_timer);
    control_post(node, &control->exiting);
}

static void stop_waiting(struct timer *timer)
{
    struct control *control = container_of(timer, struct control, stop_timer);
    if (control->stop_stage == STOP_SETTLING) {
        close_clients(control->node);
        return;
    }
    log_warning("some memory could not be released in time; its clients will see this stop as a crash");
    waiter_cancel(&control->stop_waiter);
    control_post(control->node, &control->exiting);
}

void node_stop(struct node *node)
{
    struct control *control = node->control;
    if (node->stopping)
        return;
    node->stopping = true;
    control_stop_listening(node);
    list_for_each (struct link, link, &node->links, in_node)
        ledger_announce_stop(link);
    transfers_abort(node, &(struct transfer_match){0}, CAUSE_RETRY);

    task_init(&control->exiting, exit_loop);
    waiter_init(&control->stop_waiter, advance);
    engine_wait(node, &control->stop_waiter);
    engine_changed(node);
    control->stop_timer.fire = stop_waiting;
    timer_set(node, &control->stop_timer, node->now + SETTLE_LIMIT);
}
