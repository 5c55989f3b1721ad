#include "daemon/engine/trace.h"

#include "daemon/control/client.h"
#include "daemon/engine/chunk.h"

#define HOPS_KEPT 4096U

struct trace {
    uint64_t count;
    struct hop {
        uint64_t request, position, start, end;
        const char *stage;
        uint32_t channel, bytes;
        const struct listening *socket; /* with uid, whose it is */
        uid_t uid;
    } hops[HOPS_KEPT];
};

void trace_step(const struct chunk *chunk)
{
    const struct transfer *transfer = chunk->transfer;
    struct node *node = transfer->client->node;
    struct hop hop = {transfer->request.id,        chunk->position,
                      chunk->step_started,         node->now,
                      .bytes = chunk->op.size,     .socket = transfer->client->arrived_on,
                      .uid = transfer->client->uid};
    if (*chunk->step == STEP_FILL || *chunk->step == STEP_OPEN_SOURCE_WINDOW) {
        hop.stage = "source";
        hop.channel = transfer->plan.before->id;
    } else if (*chunk->step == STEP_MOVE) {
        hop.stage = chunk->op.kind == OP_COPY ? "local" : "network";
        hop.channel = transfer->plan.middle->id;
    } else if (*chunk->step == STEP_EMPTY || *chunk->step == STEP_COMMIT) {
        hop.stage = "destination";
        hop.channel = transfer->plan.after->id;
    } else {
        return;
    }
    if (*chunk->step == STEP_FILL || *chunk->step == STEP_EMPTY)
        node->counters.staged_bytes += hop.bytes;
    if (node->trace || (node->trace = calloc(1, sizeof(*node->trace))))
        node->trace->hops[node->trace->count++ % HOPS_KEPT] = hop;
}

json_t *trace_report(struct node *node, const struct tenant *viewer)
{
    json_t *hops = json_array();
    uint64_t count = node->trace ? node->trace->count : 0;
    for (uint64_t i = count - MIN(count, HOPS_KEPT); i < count; i++) {
        const struct hop *hop = &node->trace->hops[i % HOPS_KEPT];
        if (!tenant_may_see_user(viewer, hop->socket, hop->uid))
            continue;
        json_array_append_new(hops, json_pack("{sI sI ss ss sI sI sI}", "request", (json_int_t)hop->request,
                                              "chunk", (json_int_t)hop->position, "channel",
                                              channel_name(hop->channel), "stage", hop->stage, "bytes",
                                              (json_int_t)hop->bytes, "start_ns", (json_int_t)hop->start,
                                              "end_ns", (json_int_t)hop->end));
    }
    return json_pack("{so}", "hops", hops);
}
