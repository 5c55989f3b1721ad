/* The calls that explain a plan, and set the planner's costs. */
#include <unistd.h>

#include "daemon/control/call.h"
#include "daemon/peers/link.h"
#include "daemon/planner/explain.h"
#include "daemon/planner/planner.h"

struct asked_side {
    struct handle *handle;
    unsigned failures; /* its grant's, when the wait began */
};

/* Waits as a transfer would: until the handles are resolved, and the link has paired its rails. */
struct explaining {
    struct pending pending;
    struct asked_side src, dst;
    struct plan_query query;
    uint64_t copy_bytes;
    bool json;
};

static enum cause resolve(struct node *node, const struct asked_side *side, unsigned access,
                          const struct region **region)
{
    const struct grant *grant = side->handle->grant;
    if (grant && grant->failures != side->failures)
        return grant->failure;
    struct region *found;
    enum cause cause = handle_resolve(node, side->handle, access, &found);
    if (!cause)
        *region = found;
    return cause;
}

static enum cause complete_query(struct explaining *explaining)
{
    struct node *node = explaining->pending.client->node;
    struct plan_query *query = &explaining->query;
    enum cause cause;
    if ((cause = resolve(node, &explaining->src, ACCESS_READ, &query->src)) ||
        (cause = resolve(node, &explaining->dst, ACCESS_WRITE, &query->dst)))
        return cause;
    query->own_source = explaining->src.handle->own;
    if (query->src->remote == query->dst->remote)
        return CAUSE_NONE;
    struct link *link = (query->src->remote ? explaining->src : explaining->dst).handle->grant->link;
    query->link = link;
    query->networks = link_networks(link);
    return query->networks ? CAUSE_NONE : CAUSE_RETRY;
}

static enum cause send_explanation(const struct explaining *explaining)
{
    struct client *client = explaining->pending.client;
    enum cause cause = CAUSE_NONE;
    json_t *explanation = plan_explain(client->node, &explaining->query, explaining->copy_bytes, &cause);
    if (!explanation)
        return cause;
    Ctl__Reply reply = CTL__REPLY__INIT;
    reply.explanation = explaining->json ? json_dumps(explanation, JSON_ENSURE_ASCII | JSON_REAL_PRECISION(6))
                                         : explanation_text(explanation);
    json_decref(explanation);
    if (!reply.explanation)
        return CAUSE_NO_MEMORY;
    reply_send(client, explaining->pending.serial, &reply);
    free(reply.explanation);
    return CAUSE_NONE;
}

static bool answer_explaining(struct pending *pending)
{
    struct explaining *explaining = container_of(pending, struct explaining, pending);
    enum cause cause = complete_query(explaining);
    if (cause == CAUSE_RETRY)
        return false;
    if (cause || (cause = send_explanation(explaining)))
        reply_cause(pending->client, pending->serial, cause);
    return true;
}

static void free_explaining(struct pending *pending)
{
    struct explaining *explaining = container_of(pending, struct explaining, pending);
    handle_unref(explaining->src.handle);
    handle_unref(explaining->dst.handle);
    free(explaining);
}

static struct asked_side take_side(struct handle *handle)
{
    return (struct asked_side){handle_ref(handle), handle->grant ? handle->grant->failures : 0};
}

void call_explain(const struct call *call)
{
    const Ctl__Explain *asked = call->body->explain;
    struct handle *src = handle_find(&call->client->handles, asked->src);
    struct handle *dst = handle_find(&call->client->handles, asked->dst);
    bool valid = src && dst && asked->copy_bytes <= INT64_MAX && asked->size <= asked->copy_bytes;
    struct explaining *explaining = valid ? malloc(sizeof(*explaining)) : NULL;
    if (!explaining) {
        reply_cause(call->client, call->serial, valid ? CAUSE_NO_MEMORY : CAUSE_INVALID);
        return;
    }
    *explaining = (struct explaining){.src = take_side(src),
                                      .dst = take_side(dst),
                                      .query = {.size = asked->size,
                                                .src_piece_bytes = MIN(asked->src_piece_bytes, asked->size),
                                                .dst_piece_bytes = MIN(asked->dst_piece_bytes, asked->size),
                                                .require = asked->require_channels,
                                                .avoid = asked->avoid_channels,
                                                .flags = asked->copy_flags,
                                                .chunk_bytes = asked->chunk_bytes},
                                      .copy_bytes = asked->copy_bytes,
                                      .json = asked->json};
    pending_start(&explaining->pending, call, answer_explaining, free_explaining);
}

static int change_costs(const struct client *client, const Ctl__SetCosts *asked, struct failure *failure)
{
    if (asked->n_costs > (size_t)COST_CHANNELS * COST_TERMS)
        return failure_set(failure, CAUSE_INVALID, "there are not that many costs; name each once");
    struct costs costs = *planner_costs(client->node);
    for (size_t i = 0; i < asked->n_costs; i++) {
        const char *problem = costs_set(&costs, asked->costs[i]->name, asked->costs[i]->value);
        if (problem)
            return failure_set(failure, CAUSE_INVALID, "'%.60s' %s", asked->costs[i]->name, problem);
    }
    if (asked->n_costs)
        planner_set_costs(client->node, &costs);
    return 0;
}

void call_set_costs(const struct call *call)
{
    struct failure failure = {0};
    change_costs(call->client, call->body->set_costs, &failure);
    reply_failure(call->client, call->serial, &failure);
}
