#include <stdlib.h>

#include "daemon/memory/grant.h"
#include "daemon/peers/link.h"
#include "daemon/remote/atomics.h"

/* A staged word waits for its owner, who may be stopped, so such words get only some of the slots. */
#define STAGED_SLOTS (WIRE_ATOMIC_SLOTS * 3 / 4)
#define STAGED_SLOTS_EACH_OWNER 48U

struct atomic_slots {
    struct link *link;
    struct list unsent;     /* wait for a slot or a lane */
    struct list unanswered; /* wait for a lane, to be repeated */
    struct waiter waiter;
    uint64_t last_serial;
    uint32_t free_count;
    uint16_t free_slots[WIRE_ATOMIC_SLOTS];
    uint32_t staged_count;
    struct staged_slot {
        uint64_t owner;
        uint32_t slot;
    } staged[STAGED_SLOTS];
};

/* Which list of ours the op is on, if any, is kept in the op's scratch. */
static bool *is_unsent(struct op *op)
{
    return (bool *)op->scratch;
}

/* Any lane will do, since a repetition is recognised on all of them. */
static bool find_lane(struct link *link, struct op *op)
{
    if (!op->lane->up) {
        unsigned networks = link_networks(link);
        bool falls_back = networks == CHANNEL_TCP || link->ledger.peer_stopping;
        op->lane = link_lane(link, falls_back ? CHANNEL_TCP : op->lane->channel, op->priority);
    }
    return op->lane->up;
}

static bool take_slot(struct atomic_slots *slots, struct op *op)
{
    uint32_t slot = slots->free_slots[slots->free_count - 1];
    if (!(op->dst.region->ways & WAY_SHARED)) {
        uint32_t owners = 0;
        for (uint32_t i = 0; i < slots->staged_count; i++)
            owners += slots->staged[i].owner == op->grant->owner;
        if (owners == STAGED_SLOTS_EACH_OWNER || slots->staged_count == STAGED_SLOTS)
            return false;
        slots->staged[slots->staged_count++] = (struct staged_slot){op->grant->owner, slot};
    }
    slots->free_count--;
    op->word.slot = slot;
    op->word.serial = ++slots->last_serial;
    return true;
}

static void give_slot_back(struct atomic_slots *slots, struct op *op)
{
    for (uint32_t i = 0; i < slots->staged_count; i++)
        if (slots->staged[i].slot == op->word.slot)
            slots->staged[i] = slots->staged[--slots->staged_count];
    slots->free_slots[slots->free_count++] = (uint16_t)op->word.slot;
    op->word.serial = 0;
}

static void send_waiting(struct atomic_slots *slots)
{
    struct link *link = slots->link;
    list_for_each (struct op, op, &slots->unanswered, link) {
        if (find_lane(link, op)) {
            list_remove(&op->link);
            lane_start(link->node, op);
        }
    }
    list_for_each (struct op, op, &slots->unsent, link) {
        if (!slots->free_count || link->ledger.peer_stopping)
            break;
        if (!find_lane(link, op) || !take_slot(slots, op))
            continue;
        list_remove(&op->link);
        *is_unsent(op) = false;
        lane_start(link->node, op);
    }
    if (!list_empty(&slots->unsent) || !list_empty(&slots->unanswered))
        engine_wait(link->node, &slots->waiter);
}

static void try_again(struct waiter *waiter)
{
    send_waiting(container_of(waiter, struct atomic_slots, waiter));
}

static struct atomic_slots *slots_of(struct link *link)
{
    struct atomic_slots *slots = link->ledger.sent;
    if (slots || !(slots = calloc(1, sizeof(*slots))))
        return slots;
    slots->link = link;
    list_init(&slots->unsent);
    list_init(&slots->unanswered);
    waiter_init(&slots->waiter, try_again);
    for (uint16_t slot = WIRE_ATOMIC_SLOTS; slot > 0; slot--)
        slots->free_slots[slots->free_count++] = slot - 1;
    return link->ledger.sent = slots;
}

void atomics_send(struct op *op)
{
    struct link *link = op->lane->link;
    struct atomic_slots *slots = slots_of(link);
    *is_unsent(op) = slots;
    if (!slots) {
        op_finish(link->node, op, CAUSE_NO_MEMORY);
        return;
    }
    bool others_wait = !list_empty(&slots->unsent) || !list_empty(&slots->unanswered);
    list_append(&slots->unsent, &op->link);
    if (others_wait)
        engine_changed(link->node);
    else
        send_waiting(slots);
}

static void end_unsent(struct op *op, enum cause cause)
{
    *is_unsent(op) = false;
    list_remove(&op->link);
    op_finish(op->lane->link->node, op, cause);
}

void atomics_withdraw(struct op *op)
{
    if (*is_unsent(op))
        end_unsent(op, CAUSE_RETRY);
}

void atomics_answered(struct op *op, enum cause cause)
{
    struct link *link = op->lane->link;
    struct atomic_slots *slots = link->ledger.sent;
    if (cause == CAUSE_RETRY) {
        list_append(&slots->unanswered, &op->link);
        engine_wait(link->node, &slots->waiter);
        return;
    }
    give_slot_back(slots, op);
    op_finish(link->node, op, cause);
    if (!list_empty(&slots->unsent))
        engine_changed(link->node);
}

bool atomics_are_settled(const struct link *link)
{
    return !link->ledger.sent || link->ledger.sent->free_count == WIRE_ATOMIC_SLOTS;
}

void atomics_end_sent(struct link *link, enum cause cause)
{
    struct atomic_slots *slots = link->ledger.sent;
    if (!slots)
        return;
    list_for_each (struct op, op, &slots->unsent, link)
        end_unsent(op, cause);
    /* The next session knows nothing of these, so they cannot be repeated. */
    for (struct op *op; (op = list_pop(&slots->unanswered, struct op, link));)
        op_finish(link->node, op, cause == CAUSE_RETRY ? CAUSE_PEER_CRASHED : cause);
    waiter_cancel(&slots->waiter);
    free(slots);
    link->ledger.sent = NULL;
}
