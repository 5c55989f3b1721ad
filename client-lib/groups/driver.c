/* Takes a group's collectives through their phases, one after another.
 *
 * Every rank of a node posts what it was called with, and reads the others' posts. That one exchange shows
 * whether they agree, and carries a small input too. Messages between nodes are tagged with the same facts,
 * so nodes that disagree never match; they stall, and then compare notes (faults.c). */
#include <stdlib.h>
#include <string.h>

#include "client-lib/groups/faults.h"
#include "client-lib/groups/plans.h"
#include "client-lib/options.h"
#include "client-lib/streams/streams.h"

#define LOOKS_BEFORE_STALL 4096U /* so that a quick collective never reads the clock */

_Static_assert(sizeof(struct collective_call) <= LOCAL_ROOM_BYTES, "a call lives in its request");

static void end_call(gpurdma_group *group, struct collective_call *call)
{
    list_remove(&call->link);
    if (unlikely(call->blocks))
        free(call->blocks);
    struct local *request = call_request(call);
    if (unlikely(group->fault.cause)) {
        local_fail(group->progress, request, group->fault.cause, "%s", group->fault.text);
        return;
    }
    request->bytes = call->output_bytes;
    local_end(group->progress, request, CAUSE_NONE);
}

static bool finish(gpurdma_group *group)
{
    group->finished = group->sequence;
    end_call(group, group->run.call);
    group->run.call = NULL;
    return true;
}

static void begin(gpurdma_group *group, struct collective_call *call)
{
    struct run *run = &group->run;
    group->sequence++;
    run->call = call;
    run->phase = PHASE_PREPARE;
    run->looks = 0;
    run->stalled_at = 0;
    run->small = is_small(group, &call->signature);
    run->on_gpu = run->direct = false;
    if (unlikely(group->leaver >= 0))
        group_check_leaver(group);
}

static bool publish(gpurdma_group *group)
{
    struct post *post = &group->page->posts[group->sequence & 1];
    post->signature = group->run.call->signature;
    __atomic_store_n(&post->sequence, group->sequence, __ATOMIC_RELEASE);
    /* The others' lines can travel while the barrier in mates_wake waits for this one. */
    for (unsigned local = 0; local < group->mate_count; local++)
        __builtin_prefetch(post_of(group, local));
    mates_wake(group);
    group->run.phase = PHASE_MEET;
    group->run.met = 0;
    return true;
}

static bool prepare(gpurdma_group *group)
{
    struct run *run = &group->run;
    struct post *post = &group->page->posts[group->sequence & 1];
    if (!buffers_prepare(group))
        return false;
    if (!run->small) {
        post->offer = run->offers[group->local];
    } else if (unlikely(run->input_on_gpu)) {
        lane_copy(&group->lanes[SIDE_LANE], post->payload, run->call->input, run->call->input_bytes, true);
        run->phase = PHASE_STAGE;
        return true;
    } else if (run->call->input_bytes > 0) {
        memcpy(post->payload, run->call->input, run->call->input_bytes);
    }
    return publish(group);
}

static bool stage(gpurdma_group *group)
{
    struct lane *lane = &group->lanes[SIDE_LANE];
    bool advanced = lane_advance(lane);
    return lane_is_idle(lane) && !group->fault.cause ? publish(group) : advanced;
}

static uint64_t mix(uint64_t hash, uint64_t word)
{
    hash = (hash ^ word) * 0x9e3779b97f4a7c15U;
    return (hash ^ hash >> 32) * 0xd6e8feb86659fd93U;
}

static uint64_t first_tag(const gpurdma_group *group)
{
    uint64_t words[2];
    memcpy(words, &group->run.call->signature, sizeof(words));
    return mix(mix(mix(0, group->sequence), words[0]), words[1]);
}

/* Whether every rank's result needs a message from every node, which then proves that they agree. */
static bool proves_agreement(const struct signature *signature)
{
    return signature->count > 0 && (signature->kind == ALLREDUCE || signature->kind == REDUCE_SCATTER ||
                                    signature->kind == ALLGATHER || signature->kind == ALLTOALL);
}

static bool start_work(gpurdma_group *group)
{
    struct run *run = &group->run;
    const struct signature *signature = &run->call->signature;
    run->phase = PHASE_WORK;
    run->tag = first_tag(group);
    run->chunk = 0;
    if (is_reduction(signature->kind))
        plan_reduction(group);
    else
        plan_move(group);
    group->lanes[SIDE_LANE].tag = run->tag - STAGES_MAX;
    if (group->node_count > 1 && !proves_agreement(signature) && signature->kind != ALLTOALLV)
        barrier_across(&group->lanes[SIDE_LANE]);
    return true;
}

static bool start_small(gpurdma_group *group)
{
    struct run *run = &group->run;
    const struct collective_call *call = run->call;
    if (group->node_count == 1 && call->output_bytes == 0)
        return finish(group);
    if (group->node_count == 1 && is_reduction(call->signature.kind) && !run->output_on_gpu) {
        reduce_posts(group, call->output);
        return finish(group);
    }
    for (unsigned local = 0; local < group->mate_count; local++)
        run->inputs[local] = post_of(group, local)->payload;
    return start_work(group);
}

static bool meet(gpurdma_group *group)
{
    struct run *run = &group->run;
    for (; run->met < group->mate_count; run->met++)
        if (run->met != group->local &&
            __atomic_load_n(&post_of(group, run->met)->sequence, __ATOMIC_ACQUIRE) != group->sequence)
            return false;
    for (unsigned local = 0; local < group->mate_count; local++) {
        if (local == group->local)
            continue;
        if (unlikely(!signatures_equal(&post_of(group, local)->signature, &run->call->signature))) {
            group_fail_posts(group);
            return true;
        }
        if (!run->small)
            run->offers[local] = post_of(group, local)->offer;
    }
    if (run->small)
        return start_small(group);
    if (!views_are_needed(group))
        return start_work(group);
    run->phase = PHASE_MAP;
    return true;
}

static bool map(gpurdma_group *group)
{
    struct run *run = &group->run;
    if (!views_resolve(group))
        return false;
    __atomic_store_n(&group->page->verdict, group->sequence << VERDICT_SHIFT | run->verdict,
                     __ATOMIC_RELEASE);
    mates_wake(group);
    run->phase = PHASE_VERDICT;
    run->met = 0;
    return true;
}

static bool hear_verdicts(gpurdma_group *group)
{
    struct run *run = &group->run;
    for (; run->met < group->mate_count; run->met++) {
        uint64_t verdict = __atomic_load_n(&group->mates[run->met].page->verdict, __ATOMIC_ACQUIRE);
        if (verdict >> VERDICT_SHIFT != group->sequence)
            return false;
        run->verdict = (run->verdict & verdict) | ((run->verdict | verdict) & DEPOSIT_LOST);
    }
    views_apply_verdict(group);
    return start_work(group);
}

/* Mates may still be reading this rank's buffers or GPU scratch. And only its two ends can check a block of
 * an alltoallv, so the others must wait to hear of it. */
static void plan_closing(gpurdma_group *group)
{
    struct run *run = &group->run;
    struct lane *lane = &group->lanes[SIDE_LANE];
    bool varying = run->call->signature.kind == ALLTOALLV;
    if (run->direct || run->on_gpu || varying)
        lane_barrier(lane);
    if (varying && group->node_count > 1)
        barrier_across(lane);
    run->phase = PHASE_CLOSE;
}

/* Chunks begin in order, each on the same lane on every rank. */
static bool work(gpurdma_group *group)
{
    struct run *run = &group->run;
    bool advanced = lane_advance(&group->lanes[SIDE_LANE]), idle = lane_is_idle(&group->lanes[SIDE_LANE]);
    uint64_t oldest = run->chunk;
    for (unsigned i = 0; i < LANES; i++) {
        struct lane *lane = &group->lanes[(oldest + i) % LANES];
        advanced |= lane_advance(lane);
        if (lane_is_idle(lane) && run->plan && run->chunk == oldest + i && !group->fault.cause) {
            lane->tag = run->tag + run->chunk * STAGES_MAX;
            if (run->plan(group, lane))
                run->chunk++;
            else
                run->plan = NULL;
            lane_advance(lane);
            advanced = true;
        }
        idle &= lane_is_idle(lane);
    }
    if (!idle || run->plan)
        return advanced;
    plan_closing(group);
    return true;
}

static bool close_run(gpurdma_group *group)
{
    struct lane *lane = &group->lanes[SIDE_LANE];
    bool advanced = lane_advance(lane);
    return lane_is_idle(lane) && !group->fault.cause ? finish(group) : advanced;
}

static bool take_phase(gpurdma_group *group)
{
    switch (group->run.phase) {
    case PHASE_PREPARE:
        return prepare(group);
    case PHASE_STAGE:
        return stage(group);
    case PHASE_MEET:
        return meet(group);
    case PHASE_MAP:
        return map(group);
    case PHASE_VERDICT:
        return hear_verdicts(group);
    case PHASE_WORK:
        return work(group);
    default:
        return close_run(group);
    }
}

/* Of a broken group. */
static bool end_calls(gpurdma_group *group)
{
    bool idle = true;
    for (unsigned i = 0; i <= LANES; i++) {
        lane_abandon(&group->lanes[i]);
        idle &= lane_is_idle(&group->lanes[i]);
    }
    if (!idle)
        return false;
    group->run.call = NULL;
    bool any = !list_empty(&group->calls);
    list_for_each (struct collective_call, call, &group->calls, link)
        end_call(group, call);
    return any;
}

/* Goes on for as long as phases end, but for one pass over the lanes at most. */
static bool advance(gpurdma_group *group)
{
    struct run *run = &group->run;
    bool advanced = false;
    if (!run->call) {
        if (list_empty(&group->calls))
            return false;
        begin(group, container_of(group->calls.next, struct collective_call, link));
    }
    while (run->call && !group->fault.cause && !group->errand.busy) {
        enum phase phase = run->phase;
        advanced |= take_phase(group);
        if (run->phase == phase)
            break;
    }
    if (run->call && unlikely(++run->looks == LOOKS_BEFORE_STALL))
        group_note_stall(group);
    return advanced;
}

static void heed_alerts(gpurdma_group *group)
{
    unsigned alerts = __atomic_exchange_n(&group->page->alerts, 0, __ATOMIC_ACQUIRE);
    if (alerts & ALERT_FAULT)
        group_adopt_mates_fault(group);
    group->windows.views_stale |= alerts & ALERT_RETIRED;
}

bool group_poll(struct driver *driver)
{
    gpurdma_group *group = container_of(driver, gpurdma_group, driver);
    if (unlikely(!group->formed))
        return false;
    if (unlikely(group->armed)) {
        group->armed = false;
        __atomic_store_n(&group->page->asleep, 0, __ATOMIC_RELAXED);
    }
    if (unlikely(__atomic_load_n(&group->page->alerts, __ATOMIC_RELAXED)))
        heed_alerts(group);
    group->must_poll = false;
    bool advanced = likely(!group->fault.cause) && advance(group);
    if (unlikely(group->fault.cause))
        advanced |= end_calls(group);
    /* Until it has mapped them, a collective uses no views. */
    if (unlikely(group->windows.views_stale) && (!group->run.call || group->run.phase <= PHASE_MEET))
        views_drop_stale(group);
    return advanced;
}

bool group_arm(struct driver *driver)
{
    gpurdma_group *group = container_of(driver, gpurdma_group, driver);
    if (!group->formed)
        return true;
    /* Either a mate sees this store after its own, or the look below sees the mate's. */
    group->armed = false;
    __atomic_store_n(&group->page->asleep, !list_empty(&group->calls), __ATOMIC_RELAXED);
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    bool advanced = group_poll(driver);
    group->armed = true;
    if (group->run.call)
        group_note_stall(group);
    return !advanced && !group->must_poll;
}

static void cancel_call(struct local *request, enum cause cause)
{
    (void)cause;
    gpurdma_group *group = ((struct collective_call *)request->room)->group;
    group_break(group, CAUSE_GROUP_ABORTED, group->rank, "rank %d cancelled a collective; form a new group",
                group->rank);
}

static int enqueue(gpurdma_group *group, const struct collective_call *given,
                   const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    /* The group keeps the deadline itself, to find out in time who is missing. */
    struct gpurdma_copy_opts untimed;
    uint64_t timeout_ms = opts ? opts->timeout_ms : 0;
    if (unlikely(timeout_ms)) {
        untimed = *opts;
        untimed.timeout_ms = 0;
        opts = &untimed;
    }
    struct local *local;
    int status = local_begin(group->progress, opts, request != NULL, cancel_call, &local);
    if (unlikely(status < 0))
        return status;
    struct collective_call *call = (struct collective_call *)local->room;
    *call = *given;
    call->group = group;
    if (is_reduction(call->signature.kind)) {
        call->signature.within = (uint8_t)group->forced.within;
        call->signature.across = (uint8_t)group->forced.across;
    }
    list_append(&group->calls, &call->link);
    group->call_count++;
    if (unlikely(timeout_ms))
        group_set_deadline(group, call, timeout_ms);
    if (request)
        *request = local->id;
    /* The post goes out at once, but the call does no bulk work. */
    if (!group->run.call && group->calls.next == &call->link) {
        begin(group, call);
        if (!group->errand.busy && !group->fault.cause)
            prepare(group);
    }
    progress_rouse(group->progress);
    return 0;
}

int group_submit(gpurdma_group *group, const struct collective_call *call,
                 const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    if (unlikely(opts_on_stream(opts)))
        return collective_on_stream(group, call, opts, request);
    struct gpurdma_copy_opts room;
    int status = opts ? options_read(group->client, &opts, &room) : 0;
    if (unlikely(status < 0))
        return status;
    if (unlikely(opts && (opts->signal || opts->message)))
        return fail(-EINVAL, "only a copy can carry a signal or a message; leave them out of the options");
    progress_lock(group->progress);
    status = group_check_usable(group);
    if (unlikely(status == 0 && group->client->streams && streams_have_waiting(group->client, group)))
        status = collective_on_stream(group, call, opts, request);
    else if (likely(status == 0))
        status = enqueue(group, call, opts, request);
    progress_unlock(group->progress);
    return status;
}
