#include "daemon/remote/sweep.h"

#include "daemon/engine/chunk.h"
#include "daemon/remote/holder.h"

static void send_sweep(struct grant *grant)
{
    Peer__Sweep sweep = PEER__SWEEP__INIT;
    sweep.grant = (ProtobufCBinaryData){sizeof(grant->id.bytes), grant->id.bytes};
    sweep.serial = grant->doubt.asked = ++grant->link->ledger.last_resolve;
    sweep.epoch = grant->doubt.epoch;
    grant->doubt.renewed = false;
    ledger_send(grant->link, PEER__MESSAGE__BODY_SWEEP, &sweep.base);
}

void sweep_ask(struct grant *grant, uint64_t epoch)
{
    grant->doubt.epoch = MAX(grant->doubt.epoch, epoch);
    grant->doubt.renewed = true;
    if (!grant->doubt.asked)
        send_sweep(grant);
}

void sweeps_ask_again(struct link *link)
{
    for (struct grant *grant = link->ledger.grants; grant; grant = grant->hh.next)
        if (grant->doubt.asked)
            send_sweep(grant);
}

void sweep_answered(struct grant *grant, const Peer__Sweep *swept)
{
    if (!grant->doubt.asked || grant->doubt.asked != swept->serial)
        return;
    sweep_enter_epoch(grant, swept->epoch);
    if (grant->doubt.renewed)
        send_sweep(grant);
    else
        grant->doubt = (struct doubt){0};
    engine_changed(grant->node);
}

bool sweep_is_awaited(const struct side *side)
{
    struct handle *const *handles;
    for (uint32_t i = side_handles(side, &handles); i-- > 0;)
        if (handles[i]->grant && handles[i]->grant->doubt.asked)
            return true;
    return false;
}

/* On this node, what is sent again queues behind what is left, and the request stays unsettled. */
static void sweep_earlier_sending(struct transfer *transfer)
{
    struct handle *const *handles;
    for (uint32_t i = side_handles(&transfer->dst, &handles); i-- > 0;) {
        struct grant *grant = handles[i]->grant;
        if (!grant || !grant->link)
            continue;
        sweep_ask(grant, grant->epoch);
        transfer->request.flags &= (uint8_t)~RING_UNSETTLED;
        transfer->handed_on = true;
    }
}

static bool is_stale(const struct transfer *transfer, const struct grant *grant)
{
    return transfer->epoch && side_grant(&transfer->dst) == grant && transfer->epoch < grant->epoch;
}

enum cause sweep_admit(struct transfer *transfer)
{
    const struct grant *grant = side_grant(&transfer->dst);
    if (grant && is_stale(transfer, grant))
        return CAUSE_SWEPT;
    /* A relayed chunk's destination only names the node that relays it. */
    if (transfer->next == transfer->request.size || buffer_size(&transfer->riders))
        return CAUSE_NONE;
    if (unlikely(transfer->request.flags & RING_UNSETTLED))
        sweep_earlier_sending(transfer);
    return sweep_is_awaited(&transfer->dst) ? CAUSE_RETRY : CAUSE_NONE;
}

void sweep_enter_epoch(struct grant *grant, uint64_t epoch)
{
    if (epoch <= grant->epoch)
        return;
    grant_ref(grant)->epoch = epoch;
    list_for_each (struct transfer, transfer, &grant->node->transfers, in_node)
        if (is_stale(transfer, grant))
            transfer_abort(transfer, CAUSE_SWEPT);
    grant_unref(grant);
}

bool sweep_has_stale_writers(const struct grant *grant)
{
    list_for_each (struct transfer, transfer, &grant->node->transfers, in_node)
        if (is_stale(transfer, grant) && chunks_are_writing(transfer))
            return true;
    return false;
}

/* Epochs follow the clock only so that they rise across this daemon's restarts. */
void sweep_begin(struct grant *grant, uint64_t epoch)
{
    if (epoch < grant->epoch)
        return;
    grant->node->counters.sweeps++;
    sweep_enter_epoch(grant, MAX(grant->node->now, grant->epoch + 1));
    holders_tell_epoch(grant);
}

bool sweep_is_done(const struct grant *grant)
{
    for (uint32_t i = 0; i < grant->count; i++)
        if (grant->members[i].region->stray_commits)
            return false;
    return holders_have_drained(&grant->gate) && !sweep_has_stale_writers(grant);
}
