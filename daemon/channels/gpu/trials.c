/* After an agent's death, finds out whose work killed it. What the agent had is done again, one party at a
 * time, while all other work is held back. Only a party under whose work the next agent dies too gets errors.
 */
#include <string.h>

#include "daemon/channels/gpu/agent.h"

/* In the scratch of an op on trial. */
struct defendant {
    void (*done)(struct op *op);
    struct agent *agent;
};

static void next_trial(struct agent *agent);

static void op_tried(struct op *op)
{
    struct defendant defendant;
    memcpy(&defendant, op->scratch, sizeof(defendant));
    op->done = defendant.done;
    if (--defendant.agent->trials.running == 0)
        next_trial(defendant.agent);
    op->done(op);
}

static bool is_on_trial(const struct op *op)
{
    return op->done == op_tried;
}

/* Memory is what faults, so a party is the owners of an op's two regions. */
static bool is_same_party(const struct op *a, const struct op *b)
{
    return a->dst.region->client == b->dst.region->client && a->src.region->client == b->src.region->client;
}

static void start_all(struct agent *agent, struct list *ops)
{
    struct list taken;
    list_take(&taken, ops);
    for (struct op *op; (op = list_pop(&taken, struct op, link));)
        gpu_channel.start(agent->node, op);
}

static void next_trial(struct agent *agent)
{
    struct trials *trials = &agent->trials;
    const struct op *first = list_first(&trials->suspects, struct op, link);
    if (!first) {
        start_all(agent, &trials->held);
        return;
    }
    struct list party;
    list_init(&party);
    list_for_each (struct op, op, &trials->suspects, link) {
        if (!is_same_party(op, first))
            continue;
        memcpy(op->scratch, &(struct defendant){op->done, agent}, sizeof(struct defendant));
        op->done = op_tried;
        trials->running++;
        agent->node->counters.agent_retries++;
        list_remove(&op->link);
        list_append(&party, &op->link);
    }
    start_all(agent, &party);
}

void trials_init(struct trials *trials)
{
    list_init(&trials->suspects);
    list_init(&trials->held);
}

bool trials_admit(struct trials *trials, struct op *op)
{
    if (likely(!trials->running) || is_on_trial(op))
        return true;
    list_append(&trials->held, &op->link);
    return false;
}

void trials_begin(struct agent *agent, struct list *posted, struct list *unposted)
{
    struct trials *trials = &agent->trials;
    for (struct op *op; (op = list_pop(posted, struct op, link));)
        if (is_on_trial(op))
            op_finish(agent->node, op, CAUSE_GPU_FAILED);
        else
            list_append(&trials->suspects, &op->link);
    if (!trials->running)
        next_trial(agent);
    start_all(agent, unposted);
}
