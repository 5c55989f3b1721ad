#include "daemon/engine/flow.h"

#include "daemon/control/client.h"
#include "daemon/engine/chunk.h"

#define IDLE_FLOWS_KEPT 64U
/* A flow that makes no progress for this long gives back the staging that its waiting chunks hold. The limit
 * doubles each time, so that a party which is merely slow still gets there. */
#define STALL_LIMIT (250 * MILLISECOND)
#define STALL_LIMIT_MAX (16 * SECOND)

static void free_flow(struct flow *flow)
{
    HASH_DEL(flow->client->flows, flow);
    free(flow);
}

void flow_put(struct flow *flow)
{
    if (--flow->refs)
        return;
    task_cancel(&flow->issuing);
    timer_clear(flow->client->node, &flow->stall_timer);
    if (HASH_COUNT(flow->client->flows) > IDLE_FLOWS_KEPT)
        free_flow(flow);
}

void flows_free(struct client *client)
{
    struct flow *flow = client->flows;
    HASH_CLEAR(hh, client->flows);
    while (flow) {
        struct flow *next = flow->hh.next;
        free(flow);
        flow = next;
    }
}

static void issue(struct task *task)
{
    struct flow *flow = container_of(task, struct flow, issuing);
    struct client *client = client_ref(flow->client);
    flow->refs++;
    for (int priority = PRIORITY_COUNT - 1; priority >= 0; priority--) {
        struct list *queue = &flow->queues[priority];
        while (!list_empty(queue) && flow->spent[priority] < FLOW_BUDGET)
            transfer_issue(container_of(queue->next, struct transfer, in_flow));
    }
    flow_put(flow);
    client_unref(client);
}

static void check_for_stall(struct timer *timer)
{
    struct flow *flow = container_of(timer, struct flow, stall_timer);
    struct node *node = flow->client->node;
    if (node->now - flow->progress_at >= flow->stall_limit) {
        bool gave_back = false;
        list_for_each (struct transfer, transfer, &node->transfers, in_node)
            if (transfer->flow == flow)
                gave_back |= chunks_give_back_staging(transfer);
        if (gave_back)
            flow->stall_limit = MIN(2 * flow->stall_limit, STALL_LIMIT_MAX);
        flow->progress_at = node->now;
    }
    timer_set(node, timer, flow->progress_at + flow->stall_limit);
}

struct flow *flow_get(struct client *client, const struct grant *other)
{
    struct flow_key key = {other ? other->link : NULL, other ? other->owner : client->id};
    struct flow *flow;
    HASH_FIND(hh, client->flows, &key, sizeof(key), flow);
    if (!flow) {
        if (!(flow = malloc(sizeof(*flow))))
            return NULL;
        *flow = (struct flow){
            .key = key, .client = client, .stall_limit = STALL_LIMIT, .stall_timer.fire = check_for_stall};
        for (int priority = 0; priority < PRIORITY_COUNT; priority++)
            list_init(&flow->queues[priority]);
        task_init(&flow->issuing, issue);
        HASH_ADD(hh, client->flows, key, sizeof(key), flow);
    }
    flow->refs++;
    return flow;
}

void flow_enqueue(struct flow *flow, struct transfer *transfer)
{
    if (list_empty(&transfer->in_flow))
        list_append(&flow->queues[transfer->request.priority], &transfer->in_flow);
    engine_defer(flow->client->node, &flow->issuing);
}

void flow_charge(struct flow *flow, unsigned priority, unsigned cost, bool uses_staging)
{
    struct node *node = flow->client->node;
    flow->spent[priority] += cost;
    if (uses_staging && !flow->stall_timer.place) {
        flow->progress_at = node->now;
        timer_set(node, &flow->stall_timer, node->now + flow->stall_limit);
    }
}

void flow_refund(struct flow *flow, unsigned priority, unsigned cost, bool succeeded)
{
    struct node *node = flow->client->node;
    flow->spent[priority] -= cost;
    if (succeeded) {
        flow->progress_at = node->now;
        flow->stall_limit = STALL_LIMIT;
    }
    if (!list_empty(&flow->queues[priority]))
        engine_defer(node, &flow->issuing);
}
