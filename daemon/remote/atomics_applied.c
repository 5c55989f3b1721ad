#include "daemon/channels/channel.h"
#include "daemon/peers/link.h"
#include "daemon/remote/atomics.h"
#include "daemon/remote/serve.h"

struct atomic_log {
    struct applied {
        uint64_t serial, previous;
        enum cause cause;
        struct applying *applying; /* while a library thread is at it */
    } slots[WIRE_ATOMIC_SLOTS];
};

struct applying {
    struct applied *applied; /* NULL once the session has ended */
    struct lane *lane;       /* who asked last, and is answered */
    uint32_t generation, call;
    struct pass pass;
    struct op op;
};

static void answer(struct lane *lane, uint32_t call, const struct applied *applied)
{
    struct frame_value value = {.frame = {FRAME_VALUE, .length = sizeof(value), .call = call},
                                .value = applied->previous};
    if (applied->cause)
        lane_answer(lane, call, applied->cause);
    else
        lane_send(lane, &value.frame);
}

static void note_caller(struct applying *applying, struct lane *lane, const struct frame_atomic *call)
{
    applying->lane = lane;
    applying->generation = lane->generation;
    applying->call = call->target.frame.call;
}

static void after_library(struct op *op)
{
    struct applying *applying = container_of(op, struct applying, op);
    struct applied *applied = applying->applied;
    pass_leave(&applying->pass);
    if (applied) {
        *applied = (struct applied){applied->serial, op->word.previous, op->cause, NULL};
        if (applying->generation == applying->lane->generation)
            answer(applying->lane, applying->call, applied);
    }
    free(applying);
}

static enum cause ask_library(struct lane *lane, const struct frame_atomic *call, const struct target *target,
                              struct applied *applied)
{
    struct applying *applying = calloc(1, sizeof(*applying));
    if (!applying)
        return CAUSE_NO_MEMORY;
    enum cause cause = pass_enter(&applying->pass, target->place.region, target->grant, target->lease);
    if (cause) {
        free(applying);
        return cause;
    }
    applying->applied = applied;
    applied->applying = applying;
    note_caller(applying, lane, call);
    applying->op =
        (struct op){.done = after_library,
                    .kind = OP_ATOMIC,
                    .priority = lane->priority,
                    .dst = {target->place.region, {NULL, call->offset}},
                    .word = {.kind = call->kind, .operand = call->operand, .expected = call->expected}};
    staged_channel.start(lane->link->node, &applying->op);
    return CAUSE_NONE;
}

static enum cause apply(struct lane *lane, const struct frame_atomic *call, struct applied *applied)
{
    struct target target;
    enum cause cause = serve_find_region(lane, &call->target, ACCESS_WRITE, &target);
    if (cause)
        return cause;
    struct region *region = target.place.region;
    if (call->kind == ATOMIC_NONE || call->kind > ATOMIC_COMPARE_SWAP)
        return CAUSE_INVALID;
    if (!range_fits(call->offset, sizeof(uint64_t), region->size) ||
        target.grant->members[call->target.member].bounds.bytes)
        return CAUSE_RANGE;
    if (!region_is_word(region, call->offset))
        return CAUSE_BAD_WORD;
    if (!(region->ways & WAY_SHARED))
        return ask_library(lane, call, &target, applied);

    applied->previous =
        atomic_apply((uint64_t *)(region->base + call->offset), call->kind, call->operand, call->expected);
    region->node->counters.atomics++;
    region->node->engine.gave_news = true;
    return CAUSE_NONE;
}

bool atomics_serve(struct lane *lane, const struct frame_atomic *call)
{
    struct ledger *ledger = &lane->link->ledger;
    if (call->slot >= WIRE_ATOMIC_SLOTS || !call->serial)
        return false;
    if (!ledger->applied && !(ledger->applied = calloc(1, sizeof(*ledger->applied))))
        return false;

    struct applied *applied = &ledger->applied->slots[call->slot];
    if (call->serial < applied->serial)
        return true; /* a straggler from a connection that the caller has given up */
    if (call->serial == applied->serial) {
        lane->link->node->counters.repeated_atomics++;
    } else if (applied->applying) {
        return false;
    } else {
        *applied = (struct applied){.serial = call->serial};
        applied->cause = apply(lane, call, applied);
    }
    if (applied->applying)
        note_caller(applied->applying, lane, call);
    else
        answer(lane, call->target.frame.call, applied);
    return true;
}

void atomics_end_applied(struct link *link)
{
    struct atomic_log *log = link->ledger.applied;
    for (size_t slot = 0; log && slot < WIRE_ATOMIC_SLOTS; slot++)
        if (log->slots[slot].applying)
            log->slots[slot].applying->applied = NULL;
    free(log);
    link->ledger.applied = NULL;
}
