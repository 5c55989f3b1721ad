/* The report of the transfers that are running. */
#include "daemon/control/call.h"
#include "daemon/control/json.h"
#include "daemon/engine/transfer.h"
#include "daemon/peers/link.h"

#define ROWS_MAX 1000 /* the report is made under the lock */

static const char *kind_name(const struct transfer *transfer)
{
    switch (transfer->request.op) {
    case RING_COPY:
        return transfer->parent ? "part" : transfer->batch ? "batch" : "copy";
    case RING_ATOMIC:
        return "atomic";
    case RING_WATCH:
        return "watch";
    default:
        return "close lease";
    }
}

static const char *state_name(const struct transfer *transfer)
{
    if (transfer->cause)
        return "ending";
    if (transfer->interrupted)
        return "retrying";
    if (transfer->spread)
        return "in parts";
    if (!list_empty(&transfer->chunks))
        return "moving";
    return transfer->flow ? "queued" : "waiting";
}

static json_t *describe_transfer(const struct node *node, const struct transfer *transfer)
{
    const struct ring_request *request = &transfer->request;
    return json_pack("{sI ss sI ss ss ss sI sI so so sf}", "client", (json_int_t)transfer->client->id, "job",
                     transfer->client->job, "request", (json_int_t)request->id, "kind", kind_name(transfer),
                     "priority", priority_name(request->priority), "state", state_name(transfer),
                     "done_bytes", (json_int_t)transfer_bytes_in_place(transfer), "bytes",
                     (json_int_t)request->size, "path", json_path(transfer->plan.path), "peer",
                     json_text_or_null(transfer_peer(transfer)), "age_s",
                     (double)(node->now - transfer->started) / (double)SECOND);
}

json_t *report_transfers(struct node *node, const struct tenant *viewer)
{
    json_t *rows = json_array();
    json_int_t omitted = 0;
    list_for_each (struct transfer, transfer, &node->transfers, in_node) {
        if (!tenant_may_see(viewer, transfer->client->tenant))
            continue;
        if (json_array_size(rows) < ROWS_MAX)
            json_array_append_new(rows, describe_transfer(node, transfer));
        else
            omitted++;
    }
    return json_pack("{so sI}", "transfers", rows, "omitted", omitted);
}
