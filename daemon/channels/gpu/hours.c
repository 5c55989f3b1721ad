/* When the agent runs: the settings that start it early, let it leave, or turn it off. */
#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/channels/gpu/agent.h"

static const char *const modes[] = {
    [AGENT_ON_NEED] = "on-need", [AGENT_EARLY] = "early", [AGENT_OFF] = "off", NULL};

static const struct setting settings[] = {
    {"agent", SETTING_CHOICE, offsetof(struct options, agent), "on-need", .choices = modes,
     .value_name = "WHEN", .needs_restart = true,
     .help = "when gpurdma-agent starts: on-need, early, or off, which leaves GPU memory the direct and "
             "staged ways"},
    {"agent-idle", SETTING_DURATION, offsetof(struct options, agent_idle), "never", .least = 10 * MILLISECOND,
     .most = 86400 * SECOND, .zero = "never",
     .help = "the agent leaves, and frees its GPU contexts, after this long without a GPU region"},
};

static bool is_idle(const struct agent *agent)
{
    if (agent->state != AGENT_RUNNING || !list_empty(&agent->unsent) || !list_empty(&agent->unanswered))
        return false;
    list_for_each (struct import, import, &agent->imports, link)
        if (import->key_bytes && import->state != IMPORT_CLOSING)
            return false;
    return true;
}

static void leave(struct task *task)
{
    struct agent *agent = container_of(task, struct agent, leaving);
    if (!agent->node->options.agent_idle || !is_idle(agent))
        return;
    log_info("gpurdma-agent leaves, since no GPU memory is registered");
    failure_set(&agent->failure, CAUSE_RETRY, "gpurdma-agent has left; try again");
    agent->started_at = 0; /* this is no early death, so the next one need not pause */
    agent_lose(agent);
}

static void idle_time_over(struct timer *timer)
{
    struct agent *agent = container_of(timer, struct agent, idle_timer);
    control_post(agent->node, &agent->leaving);
}

void hours_note_activity(struct agent *agent)
{
    struct node *node = agent->node;
    if (node->options.agent_idle)
        timer_set(node, &agent->idle_timer, node->now + node->options.agent_idle);
}

static void started_early(struct agent_request *request, const Agt__Reply *reply)
{
    (void)request, (void)reply;
}

void hours_begin(struct agent *agent)
{
    task_init(&agent->leaving, leave);
    agent->idle_timer.fire = idle_time_over;
    if (agent->node->options.agent != AGENT_EARLY || !agent_is_available(agent->node))
        return;
    /* Listing the GPUs loads the driver, which is most of a start. */
    agt__list_gpus__init(&agent->early_listing);
    agent->early = (struct agent_request){.call = AGT__CALL__INIT, .answered = started_early};
    agent->early.call.body_case = AGT__CALL__BODY_LIST_GPUS;
    agent->early.call.list_gpus = &agent->early_listing;
    agent_ask(agent, &agent->early);
}

void hours_end(struct agent *agent)
{
    timer_clear(agent->node, &agent->idle_timer);
    task_cancel(&agent->leaving);
}

static void commit(struct node *node, const struct options *old, void *prepared)
{
    (void)prepared;
    if (old->agent_idle != node->options.agent_idle)
        hours_note_activity(node->agent);
}

const struct setting_table agent_settings = {settings, ARRAY_SIZE(settings), .commit = commit};
