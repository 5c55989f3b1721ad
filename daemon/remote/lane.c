/* Our calls on a lane, and its connection's comings and goings. */
#include "daemon/base/buffer.h"
#include "daemon/base/log.h"
#include "daemon/channels/channel.h"
#include "daemon/memory/grant.h"
#include "daemon/peers/link.h"
#include "daemon/remote/atomics.h"
#include "daemon/remote/fence.h"
#include "daemon/remote/serve.h"

#define QUICK_CALL_BYTES (4 * KIB)

const struct channel tcp_channel = {CHANNEL_TCP, lane_start};
const struct channel verbs_channel = {CHANNEL_VERBS, lane_start};

static const uint8_t frame_types[] = {
    [OP_WRITE] = FRAME_WRITE,           [OP_READ] = FRAME_READ,     [OP_OPEN_READ] = FRAME_OPEN_READ,
    [OP_OPEN_WRITE] = FRAME_OPEN_WRITE, [OP_COMMIT] = FRAME_COMMIT, [OP_CHECK_LEASE] = FRAME_CHECK_LEASE,
    [OP_ATOMIC] = FRAME_ATOMIC,         [OP_SYNC] = FRAME_SYNC,     [OP_FORWARD] = FRAME_FORWARD,
    [OP_OPEN_RELAY] = FRAME_OPEN_RELAY, [OP_RELAY] = FRAME_RELAY,
};

void lane_init(struct lane *lane, struct link *link, unsigned channel, unsigned rail, unsigned priority)
{
    *lane = (struct lane){
        .link = link, .channel = (uint8_t)channel, .rail = (uint8_t)rail, .priority = (uint8_t)priority};
    list_init(&lane->ops);
    list_init(&lane->backlog);
    list_init(&lane->commissions);
}

static const struct place *remote_place(const struct op *op)
{
    return op->kind == OP_READ || op->kind == OP_OPEN_READ || op->kind == OP_FORWARD ? &op->src : &op->dst;
}

static void encode_atomic(const struct op *op, struct frame_atomic *atomic)
{
    atomic->target.frame.length = sizeof(*atomic);
    atomic->serial = op->word.serial;
    atomic->slot = op->word.slot;
    atomic->kind = op->word.kind;
    atomic->offset = op->dst.extent.position;
    atomic->operand = op->word.operand;
    atomic->expected = op->word.expected;
}

static uint32_t count_destinations(const struct buffer *list)
{
    uint32_t count = 0;
    for (size_t at = 0; at < buffer_size(list); count++) {
        const struct frame_destination *destination = (const void *)(buffer_front(list) + at);
        at += sizeof(*destination) + destination->address_bytes + destination->extent_bytes;
    }
    return count;
}

void lane_encode_call(const struct op *op, struct frame_target *out)
{
    const struct place *remote = remote_place(op);
    bool pack = remote == &op->src ? op->pack_src : op->pack_dst;
    *out = (struct frame_target){.frame = {.type = frame_types[op->kind],
                                           .flags = (op->streaming ? FRAME_STREAMING : 0) |
                                                    (pack ? FRAME_PACK : 0) | (op->plain ? FRAME_PLAIN : 0),
                                           .length = sizeof(*out),
                                           .call = op->call,
                                           .size = op->size},
                                 .grant = op->grant->id,
                                 .lease = op->lease,
                                 .member = op->kind == OP_RELAY ? count_destinations(op->body) : op->member,
                                 .window = op->window.id};
    if (op->kind == OP_ATOMIC)
        encode_atomic(op, (struct frame_atomic *)out);
    if (op->kind == OP_FORWARD || op->kind == OP_RELAY) {
        memcpy(out + 1, buffer_front(op->body), buffer_size(op->body));
        out->frame.length += (uint32_t)buffer_size(op->body);
    }
    if (op->kind == OP_WRITE || op->kind == OP_READ || op->kind == OP_OPEN_READ ||
        op->kind == OP_OPEN_WRITE || op->kind == OP_FORWARD)
        out->frame.length +=
            (uint32_t)extent_encode((uint8_t *)out + out->frame.length, remote->extent, op->size);
}

uint64_t lane_remote_key(const struct op *op, uint64_t offset, uint64_t *address, uint32_t *rkey)
{
    if (op->window.id) {
        *address = op->window.address + offset;
        *rkey = op->window.rkey;
        return op->size - offset;
    }
    const struct lane *lane = op->lane;
    const struct keys *keys = remote_place(op)->region->keys[lane->link->rails[lane->rail].remote_rail];
    uint64_t within;
    const struct key *key = keys_find(keys, offset, &within);
    *address = key->address + within;
    *rkey = key->rkey;
    return keys->segment_bytes - within;
}

void lane_send(struct lane *lane, const struct frame *frame)
{
    lane->connection->ops->send(lane->connection, frame);
}

void lane_answer(struct lane *lane, uint32_t call, enum cause cause)
{
    lane_send(lane,
              &(struct frame){FRAME_DONE, .cause = (uint16_t)cause, .length = sizeof(struct frame), call});
}

void lane_drop_window(struct lane *lane, struct window *window)
{
    struct frame_target drop = {.frame = {FRAME_DROP, .length = sizeof(drop)}, .window = window->id};
    if (lane->up && window->generation == lane->generation)
        lane_send(lane, &drop.frame);
    window->id = 0;
}

static bool try_call(struct lane *lane, struct op *op)
{
    if (!(op->call = id_table_add(&lane->calls, op, WIRE_CALLS_MAX)))
        return false;
    list_remove(&op->in_lane);
    list_append(&lane->ops, &op->in_lane);
    if (op->size <= QUICK_CALL_BYTES)
        engine_await_answer(lane->link->node);
    if (op->kind == OP_WRITE || op->kind == OP_READ) {
        lane->connection->ops->start(lane->connection, op);
        return true;
    }
    uint64_t frame[FRAME_LENGTH_MAX / sizeof(uint64_t)];
    lane_encode_call(op, (struct frame_target *)frame);
    lane_send(lane, (struct frame *)frame);
    if (op->kind == OP_COMMIT || op->kind == OP_RELAY)
        op->window.id = 0;
    return true;
}

static bool has_key(const struct op *op)
{
    const struct lane *lane = op->lane;
    if (lane->channel != CHANNEL_VERBS || op->window.id || (op->kind != OP_WRITE && op->kind != OP_READ))
        return true;
    return remote_place(op)->region->keys[lane->link->rails[lane->rail].remote_rail];
}

void lane_start(struct node *node, struct op *op)
{
    struct lane *lane = op->lane;
    list_init(&op->in_lane);
    if (!lane->up || (op->window.id && op->window.generation != lane->generation)) {
        op_finish(node, op, CAUSE_RETRY);
    } else if (!has_key(op)) {
        op_finish(node, op, CAUSE_NO_PATH);
    } else if (!list_empty(&lane->backlog) || !try_call(lane, op)) {
        if (list_empty(&lane->ops))
            op_finish(node, op, CAUSE_NO_MEMORY);
        else
            list_append(&lane->backlog, &op->in_lane);
    }
}

static void end_op(struct link *link, struct op *op, enum cause cause)
{
    if (link->ledger.awaits_ops)
        engine_changed(link->node);
    if (op->kind == OP_ATOMIC)
        atomics_answered(op, cause);
    else
        op_finish(link->node, op, cause);
}

void lane_finish(struct op *op, enum cause cause)
{
    struct lane *lane = op->lane;
    id_table_remove(&lane->calls, op->call);
    list_remove(&op->in_lane);
    engine_got_answer(lane->link->node);
    if (!cause && (op->kind == OP_WRITE || op->kind == OP_READ))
        lane_count(lane, op->kind == OP_WRITE ? op->size : 0, op->kind == OP_READ ? op->size : 0);
    end_op(lane->link, op, cause);
    if (!list_empty(&lane->backlog))
        try_call(lane, container_of(lane->backlog.next, struct op, in_lane));
}

struct op *lane_find_call(const struct lane *lane, uint32_t call)
{
    return id_table_find(&lane->calls, call);
}

static bool receive_done(struct lane *lane, struct op *op, const struct frame *frame)
{
    bool moves_data = op->kind == OP_WRITE || op->kind == OP_READ;
    bool success_is_done =
        op->kind == OP_WRITE || op->kind == OP_COMMIT || op->kind == OP_CHECK_LEASE || op->kind == OP_SYNC;
    if ((moves_data && lane->channel == CHANNEL_VERBS) || (!frame->cause && !success_is_done) ||
        frame->cause == CAUSE_RETRY)
        return false;
    op->may_land = frame->flags & FRAME_MAY_LAND;
    lane_finish(op, frame->cause);
    return true;
}

static bool receive_window(struct lane *lane, struct op *op, const struct frame_window *answer)
{
    if (answer->frame.length < sizeof(*answer) ||
        (op->kind != OP_OPEN_READ && op->kind != OP_OPEN_WRITE && op->kind != OP_OPEN_RELAY) ||
        !answer->window)
        return false;
    op->window = (struct window){answer->window, answer->rkey, answer->address, lane->generation};
    lane_finish(op, CAUSE_NONE);
    return true;
}

static bool receive_value(struct op *op, const struct frame_value *answer)
{
    if (answer->frame.length < sizeof(*answer) ||
        (op->kind != OP_ATOMIC && op->kind != OP_FORWARD && op->kind != OP_RELAY))
        return false;
    op->word.previous = answer->value;
    op->may_land = answer->frame.flags & FRAME_MAY_LAND;
    lane_finish(op, CAUSE_NONE);
    return true;
}

bool lane_receive(struct lane *lane, const struct frame *frame)
{
    if (frame->type == FRAME_PING)
        return true;
    lane->link->node->engine.active_at[lane->priority] = lane->link->node->now;
    if (frame->type != FRAME_DONE && frame->type != FRAME_WINDOW && frame->type != FRAME_VALUE)
        return serve_call(lane, frame);
    struct op *op = lane_find_call(lane, frame->call);
    if (!op)
        return false;
    if (frame->type == FRAME_WINDOW)
        return receive_window(lane, op, (const struct frame_window *)frame);
    if (frame->type == FRAME_VALUE)
        return receive_value(op, (const struct frame_value *)frame);
    return receive_done(lane, op, frame);
}

static void drop_connection(struct lane *lane)
{
    struct link *link = lane->link;
    struct connection *connection = lane->connection;
    if (lane->up) {
        lane->down_since = link->node->now;
        fence_ask(lane);
    }
    lane->connection = NULL;
    lane->up = false;
    lane->generation++;
    connection->ops->destroy(connection);

    for (struct op *op; (op = list_pop(&lane->ops, struct op, in_lane));) {
        lane->lost_writes |= op->kind == OP_WRITE || op->kind == OP_READ || op->kind == OP_COMMIT;
        end_op(link, op, CAUSE_RETRY);
    }
    for (struct op *op; (op = list_pop(&lane->backlog, struct op, in_lane));)
        end_op(link, op, CAUSE_RETRY);
    id_table_free(&lane->calls);
    windows_drop_all(lane);
    errands_drop_all(lane);
    engine_changed(link->node);
}

void lane_attach(struct lane *lane, struct connection *connection)
{
    if (lane->connection)
        drop_connection(lane);
    connection->lane = lane;
    lane->connection = connection;
}

void lane_set_up(struct lane *lane)
{
    lane->up = true;
    lane->up_serial = lane->ticket_serial;
    fence_note_held(lane);
}

void lane_break(struct lane *lane, const char *why)
{
    if (!lane->connection)
        return;
    log_debug("%s: the %s connection on %s ends: %s", lane->link->address, priority_name(lane->priority),
              lane->link->node->nics->at[lane->rail].name, why);
    drop_connection(lane);
    link_lane_down(lane);
}
