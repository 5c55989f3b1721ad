/* The control messages between two daemons that concern grants, and stopping. */
#include "daemon/engine/transfer.h"
#include "daemon/pairs/pairs.h"
#include "daemon/remote/atomics.h"
#include "daemon/remote/attached.h"
#include "daemon/remote/describe.h"
#include "daemon/remote/destination.h"
#include "daemon/remote/fence.h"
#include "daemon/remote/holder.h"
#include "daemon/remote/sweep.h"

/* A message of the peer's that cannot be answered yet. */
struct question {
    struct link *link;
    struct list in_ledger;
    struct waiter waiter;
    bool (*answer)(struct question *question); /* returns false if it is too early */
    bool awaits_ops;
    struct grant_id grant;
    uint64_t lease, serial, epoch;
};

void ledger_send(struct link *link, Peer__Message__BodyCase kind, ProtobufCMessage *body)
{
    Peer__Message message = PEER__MESSAGE__INIT;
    message.body_case = kind;
    message.resolve = (Peer__Resolve *)body; /* every kind of body is a pointer in this one union */
    link_send(link, &message);
}

struct lane *link_next_lane(struct link *link, const struct lane *lane)
{
    if (!lane)
        return &link->rails[0].lanes[0];
    if (lane->priority + 1 < PRIORITY_COUNT)
        return (struct lane *)lane + 1;
    return lane->rail + 1U < link->node->nics->count ? &link->rails[lane->rail + 1].lanes[0] : NULL;
}

bool ledger_has_lost_work(struct link *link)
{
    for (struct lane *lane = link_next_lane(link, NULL); lane; lane = link_next_lane(link, lane))
        if (lane->lost_writes)
            return true;
    return false;
}

static void free_question(struct question *question)
{
    question->link->ledger.awaits_ops -= question->awaits_ops;
    waiter_cancel(&question->waiter);
    list_remove(&question->in_ledger);
    free(question);
}

static void try_answer(struct waiter *waiter)
{
    struct question *question = container_of(waiter, struct question, waiter);
    if (question->answer(question))
        free_question(question);
    else
        engine_wait(question->link->node, waiter);
}

static bool ask(struct question asked)
{
    struct question *question = malloc(sizeof(*question));
    if (!question)
        return false;
    *question = asked;
    waiter_init(&question->waiter, try_answer);
    list_append(&asked.link->ledger.questions, &question->in_ledger);
    asked.link->ledger.awaits_ops += asked.awaits_ops;
    try_answer(&question->waiter);
    return true;
}

static bool answer_resolve(struct question *question)
{
    struct link *link = question->link;
    if (link->node->stopping)
        return true; /* the peer asks our successor */
    struct grant *grant = NULL;
    enum cause cause = grant_lookup(link->node, &question->grant, &grant);
    if (cause == CAUSE_RETRY)
        return false;
    if (!cause)
        cause = holder_add(link, &grant->gate, &grant->id, 0);
    describe_grant(link, question->grant, question->serial, grant, cause);
    return true;
}

static bool answer_sweep(struct question *question)
{
    struct link *link = question->link;
    if (link->node->stopping)
        return true;
    struct grant *grant = NULL;
    if (grant_lookup(link->node, &question->grant, &grant) == CAUSE_RETRY)
        return false;
    if (grant) {
        sweep_begin(grant, question->epoch);
        question->epoch = 0;
        if (!sweep_is_done(grant))
            return false;
    }
    Peer__Sweep swept = PEER__SWEEP__INIT;
    swept.grant = (ProtobufCBinaryData){sizeof(question->grant.bytes), question->grant.bytes};
    swept.serial = question->serial;
    swept.epoch = grant ? grant->epoch : 0;
    ledger_send(link, PEER__MESSAGE__BODY_SWEPT, &swept.base);
    return true;
}

/* Opening a window touches nothing that the owner does not guard itself, and may wait for a stopped client.
 */
static bool has_op_to_drain(const struct list *ops, const struct question *question)
{
    list_for_each (struct op, op, ops, in_lane) {
        bool named = question->lease ? op->lease == question->lease
                                     : memcmp(&op->grant->id, &question->grant, sizeof(question->grant)) == 0;
        if (named && (op->kind == OP_WRITE || op->kind == OP_READ))
            return true;
    }
    return false;
}

static bool has_drained(const struct question *question)
{
    struct link *link = question->link;
    if (question->epoch) {
        const struct grant *grant = attached_find(link, &question->grant);
        return !grant || !sweep_has_stale_writers(grant);
    }
    for (struct lane *lane = link_next_lane(link, NULL); lane; lane = link_next_lane(link, lane))
        if (has_op_to_drain(&lane->ops, question) || has_op_to_drain(&lane->backlog, question))
            return false;
    return true;
}

static bool answer_drain(struct question *question)
{
    struct link *link = question->link;
    if (!has_drained(question))
        return false;
    Peer__Drained drained = PEER__DRAINED__INIT;
    drained.id = question->serial;
    drained.fence = ledger_has_lost_work(link);
    ledger_send(link, PEER__MESSAGE__BODY_DRAINED, &drained.base);
    return true;
}

static bool answer_stopping(struct question *question)
{
    if (!atomics_are_settled(question->link))
        return false;
    Peer__Settled settled = PEER__SETTLED__INIT;
    ledger_send(question->link, PEER__MESSAGE__BODY_SETTLED, &settled.base);
    return true;
}

static bool read_id(const ProtobufCBinaryData *bytes, struct grant_id *id)
{
    if (bytes->len != sizeof(id->bytes))
        return false;
    memcpy(id->bytes, bytes->data, sizeof(id->bytes));
    return true;
}

static bool receive_drain(struct link *link, const Peer__Drain *drain)
{
    struct question question = {link,
                                .answer = answer_drain,
                                .awaits_ops = true,
                                .lease = drain->lease,
                                .serial = drain->id,
                                .epoch = drain->epoch};
    if (!drain->cause == !drain->epoch || (drain->epoch && drain->lease) || drain->cause == CAUSE_RETRY ||
        (!drain->lease && !read_id(&drain->grant, &question.grant)))
        return false;
    struct grant *grant = attached_find(link, &question.grant);
    if (drain->lease)
        transfers_abort(link->node, &(struct transfer_match){.link = link, .lease = drain->lease},
                        drain->cause);
    else if (grant && drain->epoch)
        sweep_enter_epoch(grant, drain->epoch);
    else if (grant)
        attached_fail(grant, drain->cause);
    return ask(question);
}

static bool receive_forget(struct link *link, const Peer__Forget *forget)
{
    struct grant_id id;
    if (!read_id(&forget->grant, &id))
        return false;
    struct grant *grant = grant_find(link->node, &id);
    if (grant)
        holder_forget(link, &grant->gate);
    return true;
}

static bool receive_swept(struct link *link, const Peer__Sweep *swept)
{
    struct grant_id id;
    if (!read_id(&swept->grant, &id))
        return false;
    struct grant *grant = attached_find(link, &id);
    if (grant) {
        sweep_answered(grant_ref(grant), swept);
        grant_unref(grant);
    }
    return true;
}

static bool receive_stopping(struct link *link, const Peer__Stopping *stopping)
{
    link->ledger.peer_stopping = true;
    link->restart_until = stopping->wait_ms ? link->node->now + stopping->wait_ms * MILLISECOND : 0;
    transfers_interrupt(link);
    return ask((struct question){link, .answer = answer_stopping, .awaits_ops = true});
}

bool ledger_receive(struct link *link, const Peer__Message *message)
{
    struct grant_id id;
    switch (message->body_case) {
    case PEER__MESSAGE__BODY_RESOLVE:
        return read_id(&message->resolve->grant, &id) &&
               ask((struct question){link, .answer = answer_resolve, .grant = id,
                                     .serial = message->resolve->serial});
    case PEER__MESSAGE__BODY_RESOLVED:
        return read_id(&message->resolved->grant, &id) && attached_resolved(link, &id, message->resolved);
    case PEER__MESSAGE__BODY_FORGET:
        return receive_forget(link, message->forget);
    case PEER__MESSAGE__BODY_LOOKUP:
    case PEER__MESSAGE__BODY_NAMED:
    case PEER__MESSAGE__BODY_WITHDRAW:
        return names_receive(link, message);
    case PEER__MESSAGE__BODY_DRAIN:
        return receive_drain(link, message->drain);
    case PEER__MESSAGE__BODY_DRAINED:
        holder_drained(link, message->drained);
        return true;
    case PEER__MESSAGE__BODY_SWEEP:
        return read_id(&message->sweep->grant, &id) &&
               ask((struct question){link, .answer = answer_sweep, .grant = id,
                                     .serial = message->sweep->serial, .epoch = message->sweep->epoch});
    case PEER__MESSAGE__BODY_SWEPT:
        return receive_swept(link, message->swept);
    case PEER__MESSAGE__BODY_FENCE:
        fence_serve(link, message->fence);
        return true;
    case PEER__MESSAGE__BODY_FENCED:
        fence_answered(link, message->fenced);
        return true;
    case PEER__MESSAGE__BODY_DRAINING:
        link_hear_drained(link, message->draining);
        return true;
    case PEER__MESSAGE__BODY_STOPPING:
        return receive_stopping(link, message->stopping);
    case PEER__MESSAGE__BODY_VISITS:
        visits_receive(link, message->visits);
        return true;
    case PEER__MESSAGE__BODY_SETTLED:
        link->ledger.settled = true;
        engine_changed(link->node);
        return true;
    default:
        return true;
    }
}

void ledger_init(struct link *link)
{
    link->ledger = (struct ledger){0};
    list_init(&link->ledger.questions);
    names_init_link(link);
    holders_init(link);
}

bool ledger_is_used(const struct link *link)
{
    return !list_empty(&link->ledger.names.lookups) || link->ledger.grants || link->ledger.trunk;
}

void ledger_announce_stop(struct link *link)
{
    Peer__Stopping stopping = PEER__STOPPING__INIT;
    stopping.wait_ms = (uint32_t)(link->node->options.restart_wait / MILLISECOND);
    ledger_send(link, PEER__MESSAGE__BODY_STOPPING, &stopping.base);
}

void ledger_cut_off(struct link *link)
{
    link->fenced = true;
    link_break_lanes(link, "this daemon is stopping");
    holders_end(link);
    proxy_end(link);
    atomics_end_sent(link, CAUSE_RETRY);
}

void ledger_connected(struct link *link)
{
    names_link_connected(link);
    link_tell_drained(link);
    fences_ask_again(link);
    holders_ask_again(link);
    attached_ask_again(link);
    sweeps_ask_again(link);
    if (link->node->stopping)
        ledger_announce_stop(link);
    engine_changed(link->node);
}

void ledger_end(struct link *link, enum cause cause)
{
    struct ledger *ledger = &link->ledger;
    list_for_each (struct question, question, &ledger->questions, in_ledger)
        free_question(question);
    ledger->peer_stopping = ledger->settled = false;
    for (struct lane *lane = link_next_lane(link, NULL); lane; lane = link_next_lane(link, lane))
        lane->unfenced = lane->lost_writes = false;
    holders_end(link);
    proxy_end(link);
    names_link_ended(link);
    visits_link_ended(link);
    atomics_end_applied(link);
    atomics_end_sent(link, cause);
    attached_end(link, cause);
    pairs_link_ended(link, cause);
    engine_changed(link->node);
}
