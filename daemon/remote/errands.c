/* Copies that this daemon makes for a peer: from a region here to another (FORWARD), or from a window to
 * several (RELAY). They end with the connection on which they were asked for. */
#include "daemon/control/client.h"
#include "daemon/engine/spread.h"
#include "daemon/peers/link.h"
#include "daemon/remote/destination.h"
#include "daemon/remote/serve.h"

/* A destination that keeps a relay waiting this long is left to the source, so that the others can go on. */
#define RELAY_PART_LIMIT SECOND

struct commission {
    struct node *node;
    struct lane *lane; /* NULL once the connection has ended */
    struct list in_lane;
    uint32_t call;
    struct claim slot; /* of a relay */
    struct task answering;
    unsigned count, running;
    uint64_t failed; /* a bit a destination */
    bool may_land;
    struct ring_result last;
    struct delivery {
        struct errand errand;
        struct commission *commission;
    } deliveries[];
};

static void answer(struct task *task)
{
    struct commission *commission = container_of(task, struct commission, answering);
    bool relay = commission->slot.staging;
    struct frame_value value = {.frame = {FRAME_VALUE, .flags = commission->may_land ? FRAME_MAY_LAND : 0,
                                          .length = sizeof(value), .call = commission->call},
                                .value = relay ? commission->failed : commission->last.path};
    /* At a stop the connection ends instead, and the peer asks again. */
    if (commission->lane && !commission->node->stopping) {
        if (!relay && commission->last.cause)
            value.frame = (struct frame){FRAME_DONE, value.frame.flags, commission->last.cause,
                                         .length = sizeof(struct frame), commission->call};
        lane_send(commission->lane, &value.frame);
    }
    claim_release(&commission->slot);
    list_remove(&commission->in_lane);
    free(commission);
}

static void note_result(struct errand *errand, const struct ring_result *result)
{
    struct delivery *delivery = container_of(errand, struct delivery, errand);
    struct commission *commission = delivery->commission;
    commission->last = *result;
    commission->failed |= (uint64_t)(result->cause != CAUSE_NONE) << (delivery - commission->deliveries);
    commission->may_land |= result->flags & RING_OUTCOME_UNKNOWN;
    if (--commission->running == 0)
        engine_defer(commission->node, &commission->answering);
}

static struct commission *new_commission(struct lane *lane, const struct frame *frame, unsigned count)
{
    struct commission *commission = calloc(1, sizeof(*commission) + count * sizeof(struct delivery));
    if (!commission)
        return NULL;
    commission->node = lane->link->node;
    commission->lane = lane;
    commission->call = frame->call;
    commission->count = commission->running = count;
    task_init(&commission->answering, answer);
    list_append(&lane->commissions, &commission->in_lane);
    for (unsigned i = 0; i < count; i++)
        commission->deliveries[i] = (struct delivery){{.done = note_result}, .commission = commission};
    return commission;
}

/* An order whose two sides point into a copy of what follows the frame's target. */
static bool begin_order(struct lane *lane, const struct frame_target *call, struct order *order)
{
    size_t bytes = call->frame.length - sizeof(*call);
    struct blob *blob = proxy_client(lane->link) ? blob_new(proxy_client(lane->link), bytes) : NULL;
    if (blob)
        memcpy(blob->words, call + 1, bytes);
    *order = (struct order){.request = {.priority = lane->priority, .size = call->frame.size},
                            .src.blob = blob,
                            .dst.blob = blob,
                            .streaming = call->frame.flags & FRAME_STREAMING};
    return blob;
}

static void deliver(struct commission *commission, unsigned index, struct order *order, enum cause refusal)
{
    struct errand *errand = &commission->deliveries[index].errand;
    if (!refusal && !order->src.handle)
        refusal = CAUSE_NO_MEMORY;
    if (refusal || commission->node->stopping)
        note_result(errand, &(struct ring_result){.cause = (uint16_t)(refusal ? refusal : CAUSE_RETRY)});
    else
        transfer_run(proxy_client(commission->lane->link), order, errand);
    handle_unref(order->dst.handle);
    order->dst.handle = NULL;
}

bool errand_forward(struct lane *lane, const struct frame_target *call)
{
    struct order order;
    struct commission *commission = NULL;
    if (!call->frame.size || call->frame.size > WIRE_CHUNK_MAX)
        return false;
    if (begin_order(lane, call, &order) && (commission = new_commission(lane, &call->frame, 1))) {
        const uint8_t *at = (const uint8_t *)order.src.blob->words,
                      *end = at + call->frame.length - sizeof(*call);
        enum cause cause = destination_decode(lane->link, &at, end, &order);
        if (!cause)
            cause = extent_decode(at, (size_t)(end - at), call->frame.size, INT64_MAX, &order.src.extent);
        order.request.copy_flags &= ~(unsigned)COPY_DURABLE; /* the asker sees to that once, at the end */
        order.src.handle = handle_new_attached(&call->grant, NULL, call->member);
        deliver(commission, 0, &order, cause);
        handle_unref(order.src.handle);
    } else {
        lane_answer(lane, call->frame.call, CAUSE_NO_MEMORY);
    }
    blob_unref(order.src.blob);
    return true;
}

static void relay_to_all(struct commission *commission, struct order *order, size_t list_bytes)
{
    struct link *asker = commission->lane->link;
    struct place slot = claim_place(&commission->slot);
    order->src.handle = handle_new_own(slot.region);
    order->src.extent = slot.extent;
    order->spread = spread_new(proxy_client(asker), RELAY_PART_LIMIT);
    commission->node->counters.relayed_bytes += order->request.size;

    const uint8_t *at = (const uint8_t *)order->src.blob->words, *end = at + list_bytes;
    for (unsigned i = 0; i < commission->count; i++) {
        enum cause cause = destination_decode(asker, &at, end, order);
        /* What was asked of the source's hops does not bind a relay's, but for the choice of network. */
        order->request.require_channels = 0;
        order->request.copy_flags &= ~(unsigned)(COPY_PACK_SRC | COPY_NO_PACK_SRC);
        deliver(commission, i, order, order->spread ? cause : CAUSE_NO_MEMORY);
    }
    handle_unref(order->src.handle);
}

bool errand_relay(struct lane *lane, const struct frame_target *call)
{
    struct claim slot;
    if (!call->member || call->member > RING_FAN_OUT_MAX || !window_take_slot(lane, call, &slot))
        return false;
    struct order order;
    struct commission *commission = NULL;
    if (begin_order(lane, call, &order) && (commission = new_commission(lane, &call->frame, call->member))) {
        commission->slot = slot;
        relay_to_all(commission, &order, call->frame.length - sizeof(*call));
    } else {
        claim_release(&slot);
        lane_answer(lane, call->frame.call, CAUSE_NO_MEMORY);
    }
    blob_unref(order.src.blob);
    return true;
}

void errands_drop_all(struct lane *lane)
{
    for (struct commission *commission;
         (commission = list_pop(&lane->commissions, struct commission, in_lane));) {
        commission->lane = NULL;
        for (unsigned i = 0; i < commission->count; i++)
            if (commission->deliveries[i].errand.transfer)
                transfer_abort_soon(commission->deliveries[i].errand.transfer);
    }
}
