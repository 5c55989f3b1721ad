#include "daemon/engine/flow.h"

#include "daemon/control/client.h"
#include "daemon/engine/chunk.h"
#include "daemon/peers/link.h"
#include "daemon/tenants/share.h"

#define IDLE_FLOWS_KEPT 64U
/* Small chunks finish at once and failed checks cost no budget, so the budget alone does not bound a turn. */
#define EFFORT_EACH_TURN MIB
#define EFFORT_EACH_CHUNK (4 * KIB)
#define PROGRESS_COUNTS_FOR (50 * MILLISECOND)
#define CHUNKS_IN_A_ROUND 128U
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
    task_cancel(&flow->resuming);
    if (flow->share)
        share_put(flow->share);
    flow->share = NULL;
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

/* Work that has stopped making progress takes no bandwidth, and so counts for nothing. */
static bool is_recent(const struct flow *flow, uint64_t when)
{
    return flow->client->node->now - when < PROGRESS_COUNTS_FOR;
}

/* Where the link or the daemon is slow, a flow waits longer than that merely for its turn. */
static bool is_moving(const struct flow *flow)
{
    return is_recent(flow, flow->progress_at) ||
           flow->load->chunks_moved - flow->moved_at < CHUNKS_IN_A_ROUND;
}

/* A client's flows to one node split one budget, and most of it goes while a higher priority has plenty to
 * do. Some always stays, so nothing starves. */
static unsigned budget_of(const struct flow *flow, unsigned priority)
{
    unsigned sharers = 1;
    for (const struct flow *other = flow->client->flows; other; other = other->hh.next)
        sharers += other != flow && other->spent[priority] && other->load == flow->load && is_moving(other);
    for (unsigned higher = priority + 1; higher < PRIORITY_COUNT; higher++)
        if (flow->load->spent[higher] >= FLOW_BUDGET / 2 && is_recent(flow, flow->load->progress_at[higher]))
            return 1;
    return MAX(FLOW_BUDGET / sharers, 1);
}

static bool take_turn(struct flow *flow, const struct transfer *transfer)
{
    struct node *node = flow->client->node;
    uint64_t *effort = &flow->effort[transfer->request.priority];
    if (flow->turn != node->engine.turn)
        memset(flow->effort, 0, sizeof(flow->effort));
    flow->turn = node->engine.turn;
    if (*effort >= EFFORT_EACH_TURN) {
        engine_postpone(node, &flow->issuing);
        return false;
    }
    const struct ring_request *request = &transfer->request;
    *effort += EFFORT_EACH_CHUNK + MIN(request->size, 4 * EFFORT_EACH_CHUNK);
    if (!transfer->checked)
        *effort += (uint64_t)request->src_layout_bytes + request->dst_layout_bytes;
    return true;
}

static void issue_from(struct flow *flow, unsigned priority)
{
    struct list *queue = &flow->queues[priority];
    for (unsigned budget = 0; !list_empty(queue);) {
        if (flow->spent[priority] &&
            flow->spent[priority] >= (budget ? budget : (budget = budget_of(flow, priority)))) {
            if (flow->share)
                share_note_hunger(flow->share);
            return;
        }
        struct transfer *transfer = container_of(queue->next, struct transfer, in_flow);
        if ((flow->share && !share_allows(flow->share, priority, &flow->resuming)) ||
            !take_turn(flow, transfer))
            return;
        transfer_issue(transfer);
    }
}

static void issue(struct task *task)
{
    struct flow *flow = container_of(task, struct flow, issuing);
    struct client *client = client_ref(flow->client);
    flow->refs++;
    for (unsigned priority = PRIORITY_COUNT; priority-- > 0;)
        issue_from(flow, priority);
    flow_put(flow);
    client_unref(client);
}

static void resume(struct task *task)
{
    issue(&container_of(task, struct flow, resuming)->issuing);
}

static void check_for_stall(struct timer *timer)
{
    struct flow *flow = container_of(timer, struct flow, stall_timer);
    struct node *node = flow->client->node;
    if (node->now - flow->progress_at >= flow->stall_limit) {
        bool gave_back = false;
        list_for_each (struct transfer, transfer, &flow->client->transfers, in_client)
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
    // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): the key has no padding
    HASH_FIND(hh, client->flows, &key, sizeof(key), flow);
    if (!flow) {
        if (!(flow = malloc(sizeof(*flow))))
            return NULL;
        *flow = (struct flow){
            .key = key, .client = client, .stall_limit = STALL_LIMIT, .stall_timer.fire = check_for_stall};
        for (int priority = 0; priority < PRIORITY_COUNT; priority++)
            list_init(&flow->queues[priority]);
        task_init(&flow->issuing, issue);
        task_init(&flow->resuming, resume);
        HASH_ADD(hh, client->flows, key, sizeof(key), flow);
        if (!flow->hh.tbl) {
            free(flow);
            return NULL;
        }
    }
    flow->load = other && other->link ? &other->link->ledger.load : &client->node->engine.load;
    if (!flow->refs && client->tenant && !(flow->share = share_get(client->tenant, flow->load, key.link)))
        return NULL;
    flow->refs++;
    return flow;
}

void flow_enqueue(struct flow *flow, struct transfer *transfer)
{
    if (list_empty(&transfer->in_flow))
        list_append(&flow->queues[transfer->request.priority], &transfer->in_flow);
    engine_defer(flow->client->node, &flow->issuing);
}

void flow_charge(struct flow *flow, unsigned priority, unsigned cost, uint32_t bytes, bool uses_staging)
{
    struct node *node = flow->client->node;
    if (flow->share)
        share_charge(flow->share, priority, bytes);
    if (flow->share && flow->key.link)
        visits_count(flow->key.link, flow->client, bytes);
    flow->spent[priority] += cost;
    flow->load->spent[priority] += cost;
    node->engine.active_at[priority] = node->now;
    if (uses_staging && !timer_is_set(&flow->stall_timer)) {
        flow->progress_at = node->now;
        timer_set(node, &flow->stall_timer, node->now + flow->stall_limit);
    }
}

void flow_refund(struct flow *flow, unsigned priority, unsigned cost, bool succeeded)
{
    struct node *node = flow->client->node;
    if (flow->share)
        share_refund(flow->share, priority);
    flow->spent[priority] -= cost;
    flow->load->spent[priority] -= cost;
    if (succeeded) {
        flow->progress_at = flow->load->progress_at[priority] = node->now;
        flow->stall_limit = STALL_LIMIT;
        flow->moved_at = ++flow->load->chunks_moved;
    }
    if (!list_empty(&flow->queues[priority]))
        engine_defer(node, &flow->issuing);
}
