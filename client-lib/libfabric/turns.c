/* FI_MULTI_RECV. Such a buffer has one receive of the library's at a time, for all its free space. Receives
 * match in the order of posting, so those behind it wait here until it is used up. */
#include "client-lib/libfabric/messages.h"

#define MESSAGE_ALIGNMENT 8U

struct turn {
    struct list link;
    struct op *op;
    gpurdma_peer from;
    bool multi, cancelled;
    size_t count;
    struct gpurdma_range ranges[IOV_LIMIT];
};

static void turn_end(struct turn *turn, int status, const char *cause)
{
    struct op *op = turn->op;
    list_remove(&turn->link);
    if (turn->multi) {
        op->entry.flags |= FI_MULTI_RECV;
        op->reported = true;
    }
    op_end(op, status, cause);
}

static int post(struct turn *turn)
{
    struct endpoint *endpoint = turn->op->endpoint;
    struct domain *domain = endpoint->domain;
    if (endpoint->closing || turn->cancelled)
        return -ECANCELED;
    const struct gpurdma_copy_opts opts = op_opts(
        turn->op, TOPIC_UNTAGGED, turn->multi && !domain->manual_progress ? domain->service.queue : NULL);
    return gpurdma_recvv(endpoint->inner, turn->from, 0, GPURDMA_EXACT_TAG, turn->ranges, turn->count, &opts,
                         &turn->op->request);
}

/* Posts receives up to the next multi-receive buffer. */
static void advance(struct endpoint *endpoint)
{
    list_for_each (struct turn, turn, &endpoint->turns, link) {
        int status = turn->op->request ? 0 : post(turn);
        if (status < 0)
            turn_end(turn, status,
                     status == -ECANCELED ? "it was cancelled" : "the receive could not be posted");
        else if (turn->multi)
            return;
        else
            list_remove(&turn->link);
    }
}

/* Returns an entry of its own for the message if the buffer goes on, else NULL. */
static struct op *split_off(struct turn *turn, const struct gpurdma_completion *completion)
{
    struct op *op = turn->op;
    struct gpurdma_range *rest = &turn->ranges[0];
    size_t used = MIN(roundup(completion->bytes, MESSAGE_ALIGNMENT), rest->size);
    if (completion->status || turn->cancelled || rest->size - used < MAX(op->endpoint->min_multi_recv, 1))
        return NULL;
    struct op *part = op_new(op->endpoint, RECEIVING, op->reported ? FI_COMPLETION : 0, NULL, NULL);
    if (!part)
        return NULL;
    part->entry = op->entry;
    part->entry.buf = rest->address;
    *rest = (struct gpurdma_range){(uint8_t *)rest->address + used, rest->size - used};
    return part;
}

static void on_received(struct op *op, const struct gpurdma_completion *completion)
{
    struct endpoint *endpoint = op->endpoint;
    struct turn *turn = op->extra;
    bool multi = turn->multi;
    struct op *part = multi ? split_off(turn, completion) : NULL;
    receive_describe(part ? part : op, completion);
    if (part) {
        op_done(part, completion);
    } else {
        op->entry.buf = multi ? turn->ranges[0].address : NULL;
        turn_end(turn, completion->status, completion->cause);
    }
    if (multi)
        advance(endpoint);
}

int turn_add(struct op *op, gpurdma_peer from, const struct fi_msg_tagged *message, bool multi)
{
    struct endpoint *endpoint = op->endpoint;
    struct turn *turn = op->extra = malloc(sizeof(*turn));
    int status = !turn ? -FI_ENOMEM : endpoint->domain->manual_progress ? 0 : service_start(endpoint->domain);
    if (status != 0) {
        op_free(endpoint->domain, op);
        return status;
    }
    *turn = (struct turn){.op = op, .from = from, .multi = multi, .count = message->iov_count};
    iov_to_ranges(turn->ranges, message->msg_iov, turn->count);
    op->done = on_received;
    status = list_empty(&endpoint->turns) ? op_started(op, post(turn)) : 0;
    if (status == 0)
        list_append(&endpoint->turns, &turn->link);
    return status;
}

void turn_cancel(struct op *op)
{
    struct turn *turn = op->extra;
    turn->cancelled = true;
    if (op->request)
        gpurdma_cancel(op->endpoint->domain->client, op->request);
    else
        turn_end(turn, -ECANCELED, "it was cancelled");
}
