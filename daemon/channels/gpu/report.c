/* What gpurdmactl is told about the agent and the GPUs. */
#include <stdlib.h>

#include "daemon/channels/gpu/agent.h"
#include "proto/text.h"

struct listing {
    struct agent_request request;
    Agt__ListGpus message;
    struct agent *agent;
    json_t *object;
    struct agent_call *call;
};

json_t *agent_report(struct node *node)
{
    static const char *const states[] = {[AGENT_STOPPED] = "stopped",
                                         [AGENT_STARTING] = "starting",
                                         [AGENT_RUNNING] = "running",
                                         [AGENT_ENDING] = "ending"};
    const struct agent *agent = node->agent;
    return json_pack("{s:s, s:o, s:I}", "state",
                     agent_is_available(node)           ? states[agent->state]
                     : node->options.agent == AGENT_OFF ? "off"
                                                        : "missing",
                     "pid", agent->state == AGENT_STOPPED ? json_null() : json_integer(agent->pid),
                     "restarts", (json_int_t)(agent->lives ? agent->lives - 1 : 0));
}

static json_t *clean_string(const char *text)
{
    char clean[sizeof(((struct failure *)NULL)->text)];
    text_clean(clean, sizeof(clean), text);
    return json_string(clean);
}

/* Having no GPU is an answer, not a failure. */
static void answer(struct agent *agent, json_t *object, json_t *gpus, const char *note,
                   struct agent_call *call)
{
    json_object_set_new(object, "gpus", gpus);
    json_object_set_new(object, "gpu_note", note[0] ? clean_string(note) : json_null());
    call->failure.cause = CAUSE_NONE;
    agent_answer(agent, call);
}

static void listed(struct agent_request *request, const Agt__Reply *reply)
{
    struct listing *listing = container_of(request, struct listing, request);
    json_t *gpus = json_array();
    for (size_t i = 0; i < reply->n_gpus; i++) {
        const Agt__Gpu *gpu = reply->gpus[i];
        json_array_append_new(gpus, json_pack("{s:o, s:o, s:o}", "uuid", clean_string(gpu->uuid), "name",
                                              clean_string(gpu->name), "pci", clean_string(gpu->pci)));
    }
    answer(listing->agent, listing->object, gpus, reply->text, listing->call);
    free(listing);
}

void agent_list_gpus(struct node *node, json_t *object, struct agent_call *call)
{
    struct listing *listing = agent_is_available(node) ? malloc(sizeof(*listing)) : NULL;
    if (!listing) {
        answer(node->agent, object, json_array(),
               agent_is_available(node) ? cause_text(CAUSE_NO_MEMORY)
               : node->options.agent == AGENT_OFF
                   ? "the daemon is set to agent = off"
                   : "there is no gpurdma-agent beside gpurdmad; build with the CUDA Toolkit to get one",
               call);
        return;
    }
    *listing = (struct listing){.request = {.call = AGT__CALL__INIT, .answered = listed},
                                .message = AGT__LIST_GPUS__INIT,
                                .agent = node->agent,
                                .object = object,
                                .call = call};
    listing->request.call.body_case = AGT__CALL__BODY_LIST_GPUS;
    listing->request.call.list_gpus = &listing->message;
    agent_ask(node->agent, &listing->request);
}
