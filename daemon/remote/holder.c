#include "daemon/remote/holder.h"

#include "daemon/base/log.h"

#define DRAIN_LIMIT (500 * MILLISECOND)

struct holder {
    struct link *link;
    struct list in_link;
    struct list in_gate; /* empty once the peer has been fenced */
    struct grant_id grant;
    uint64_t lease;

    uint64_t drain, asked_at; /* 0 unless it has been asked to drain */
    enum cause cause;         /* the gate's; without one, it drains the errands before the epoch, and stays */
    uint64_t epoch;
};

static struct holder *find_holder(const struct link *link, const struct gate *gate)
{
    list_for_each (struct holder, holder, &gate->holders, in_gate)
        if (holder->link == link)
            return holder;
    return NULL;
}

static void free_holder(struct holder *holder)
{
    if (holder->drain)
        engine_changed(holder->link->node);
    list_remove(&holder->in_link);
    list_remove(&holder->in_gate);
    free(holder);
}

enum cause holder_add(struct link *link, struct gate *gate, const struct grant_id *grant, uint64_t lease)
{
    if (find_holder(link, gate))
        return CAUSE_NONE;
    struct holder *holder = malloc(sizeof(*holder));
    if (!holder)
        return CAUSE_NO_MEMORY;
    *holder = (struct holder){.link = link, .lease = lease};
    if (grant)
        holder->grant = *grant;
    list_append(&link->ledger.holders, &holder->in_link);
    list_append(&gate->holders, &holder->in_gate);
    return CAUSE_NONE;
}

void holder_forget(struct link *link, struct gate *gate)
{
    struct holder *holder = find_holder(link, gate);
    if (holder && !holder->drain)
        free_holder(holder);
}

static void send_drain(struct holder *holder)
{
    Peer__Drain drain = PEER__DRAIN__INIT;
    drain.id = holder->drain;
    drain.cause = holder->cause;
    drain.epoch = holder->cause ? 0 : holder->epoch;
    drain.lease = holder->lease;
    if (!holder->lease)
        drain.grant = (ProtobufCBinaryData){sizeof(holder->grant.bytes), holder->grant.bytes};
    ledger_send(holder->link, PEER__MESSAGE__BODY_DRAIN, &drain.base);
}

static void set_fence_timer(struct link *link)
{
    struct ledger *ledger = &link->ledger;
    const struct holder *oldest = list_first(&ledger->draining, struct holder, in_link);
    if (oldest) // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a holder leaves the list before it is freed
        timer_set(link->node, &ledger->fence_timer, oldest->asked_at + DRAIN_LIMIT);
    else
        timer_clear(link->node, &ledger->fence_timer);
}

/* With no data connection the peer reaches nothing, so every gate that waits for it is free. */
static void fence(struct timer *timer)
{
    struct link *link = container_of(timer, struct link, ledger.fence_timer);
    log_warning("%s has not stopped its work on a region in time; its data connections are cut until it does",
                link->address);
    link->node->counters.fences++;
    link->fenced = true;
    link_break_lanes(link, "the peer is fenced");
    list_for_each (struct holder, holder, &link->ledger.draining, in_link)
        if (holder->cause)
            list_remove(&holder->in_gate);
    engine_changed(link->node);
}

static void ask_to_drain(struct holder *holder)
{
    struct link *link = holder->link;
    if (!holder->drain) {
        holder->asked_at = link->node->now;
        list_remove(&holder->in_link);
        list_append(&link->ledger.draining, &holder->in_link);
    }
    holder->drain = ++link->ledger.last_drain;
    send_drain(holder);
    if (!link->fenced)
        set_fence_timer(link);
}

void holders_drain(struct gate *gate)
{
    list_for_each (struct holder, holder, &gate->holders, in_gate) {
        holder->cause = gate->closed;
        ask_to_drain(holder);
        if (holder->link->fenced)
            list_remove(&holder->in_gate);
    }
}

void holders_tell_epoch(struct grant *grant)
{
    list_for_each (struct holder, holder, &grant->gate.holders, in_gate) {
        holder->epoch = grant->epoch;
        ask_to_drain(holder);
    }
}

bool holders_have_drained(const struct gate *gate)
{
    list_for_each (struct holder, holder, &gate->holders, in_gate)
        if (holder->drain && !holder->link->fenced)
            return false;
    return true;
}

static void keep_holder(struct holder *holder)
{
    holder->drain = 0;
    list_remove(&holder->in_link);
    list_append(&holder->link->ledger.holders, &holder->in_link);
    engine_changed(holder->link->node);
}

void holder_drained(struct link *link, const Peer__Drained *drained)
{
    if (drained->fence)
        link_break_lanes(link, "the peer lost work on one of its connections");
    list_for_each (struct holder, holder, &link->ledger.draining, in_link) {
        if (holder->drain == drained->id) {
            (holder->cause ? free_holder : keep_holder)(holder);
            break;
        }
    }
    if (!link->fenced) {
        set_fence_timer(link);
    } else if (list_empty(&link->ledger.draining) && !link->node->stopping) {
        link->fenced = false;
        for (struct lane *lane = link_next_lane(link, NULL); lane; lane = link_next_lane(link, lane))
            link_lane_down(lane);
    }
}

void holders_ask_again(struct link *link)
{
    list_for_each (struct holder, holder, &link->ledger.draining, in_link)
        send_drain(holder);
}

void holders_init(struct link *link)
{
    list_init(&link->ledger.holders);
    list_init(&link->ledger.draining);
    link->ledger.fence_timer.fire = fence;
}

void holders_end(struct link *link)
{
    list_for_each (struct holder, holder, &link->ledger.holders, in_link)
        free_holder(holder);
    list_for_each (struct holder, holder, &link->ledger.draining, in_link)
        free_holder(holder);
    timer_clear(link->node, &link->ledger.fence_timer);
}
