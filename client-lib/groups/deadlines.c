/* What a rank does while a collective does not end. It soon asks the next node whether they agree. Shortly
 * before the deadline it calls the roll, since the rank that it waits for may only be waiting for another. */
#include <inttypes.h>

#include "client-lib/groups/faults.h"

#define COMPARE_AFTER (50 * MILLISECOND)
#define ROLL_CALL_TIME_MAX (2 * SECOND)

struct limit {
    uint64_t deadline, timeout;
};

void group_review_at(gpurdma_group *group, uint64_t when)
{
    if (group->closing || (group->alarm_at && group->alarm_at <= when))
        return;
    group->alarm_at = when;
    alarm_set(group->progress, &group->alarm, when);
}

static uint64_t roll_call_at(struct limit limit)
{
    return limit.deadline - MIN(limit.timeout / 2, ROLL_CALL_TIME_MAX);
}

void group_set_deadline(gpurdma_group *group, struct collective_call *call, uint64_t timeout_ms)
{
    call->timeout = MIN(timeout_ms, TIMEOUT_MS_MAX) * MILLISECOND;
    call->deadline = clock_now() + call->timeout;
    group_review_at(group, roll_call_at((struct limit){call->deadline, call->timeout}));
}

void group_note_stall(gpurdma_group *group)
{
    struct run *run = &group->run;
    if (run->stalled_at)
        return;
    run->stalled_at = clock_now();
    run->reported_stall = run->called_roll = false;
    group_review_at(group, run->stalled_at + MIN(COMPARE_AFTER, group->timeout / 2));
}

/* A later call that cannot keep its own deadline breaks the group as well. */
static struct limit earliest_limit(const gpurdma_group *group)
{
    struct limit limit = {UINT64_MAX, 0};
    if (!group->run.call->deadline)
        limit = (struct limit){group->run.stalled_at + group->timeout, group->timeout};
    list_for_each (struct collective_call, call, &group->calls, link)
        if (call->deadline && call->deadline < limit.deadline)
            limit = (struct limit){call->deadline, call->timeout};
    return limit;
}

void group_compare_stalled(gpurdma_group *group)
{
    const struct notice *theirs = &group->stalled;
    if (group->run.call && theirs->sequence == group->sequence &&
        !signatures_equal(&theirs->signature, &group->run.call->signature))
        group_fail_signatures(group, (int)theirs->rank, &theirs->signature);
}

static void report_stall(gpurdma_group *group)
{
    group->run.reported_stall = true;
    if (group->node_count == 1 || group->local != 0)
        return;
    struct notice notice = notice_of(group, NOTICE_STALLED);
    notice_send(group, group->members[node_rank(group, (group->node + 1) % group->node_count, 0)].peer,
                &notice);
    group_compare_stalled(group);
}

static void call_roll(gpurdma_group *group)
{
    group->run.called_roll = true;
    struct notice notice = notice_of(group, NOTICE_ROLL_CALL);
    for (int rank = 0; rank < group->size; rank++) {
        struct member *member = &group->members[rank];
        member->present = rank == group->rank;
        member->calls = group->call_count;
        if (rank != group->rank)
            notice_send(group, member->peer, &notice);
    }
}

static void name_the_missing(gpurdma_group *group, struct limit limit)
{
    uint64_t ms = limit.timeout / MILLISECOND;
    for (int rank = 0; rank < group->size; rank++)
        if (!group->members[rank].present && !group->members[rank].left)
            group_break(group, CAUSE_DEADLINE, rank,
                        "rank %d does not answer, and collective %" PRIu64
                        " has passed its deadline of %" PRIu64
                        " ms; see whether its process is stopped, and form a new group",
                        rank, group->sequence, ms);
    for (int rank = 0; rank < group->size; rank++)
        if (group->members[rank].calls < group->sequence)
            group_break(group, CAUSE_DEADLINE, rank,
                        "rank %d has not called collective %" PRIu64 " within the deadline of %" PRIu64
                        " ms; see what it does instead, or allow more time",
                        rank, group->sequence, ms);
    group_break(group, CAUSE_DEADLINE, -1,
                "collective %" PRIu64 " has passed its deadline of %" PRIu64
                " ms on rank %d, though every rank takes part; allow more time",
                group->sequence, ms, group->rank);
}

static void review_run(gpurdma_group *group, uint64_t now)
{
    struct run *run = &group->run;
    group_note_stall(group);
    if (!run->reported_stall && now >= run->stalled_at + COMPARE_AFTER)
        report_stall(group);
    if (!run->reported_stall)
        group_review_at(group, run->stalled_at + COMPARE_AFTER);
    struct limit limit = earliest_limit(group);
    if (!run->called_roll && now >= roll_call_at(limit)) {
        call_roll(group);
        run->roll_ends = now + (limit.deadline - roll_call_at(limit)) / 2;
    }
    /* A rank that was itself held up must not blame those whom it has hardly asked. */
    uint64_t due = run->called_roll ? MAX(limit.deadline, run->roll_ends) : roll_call_at(limit);
    if (now >= due)
        name_the_missing(group, limit);
    else
        group_review_at(group, due);
}

void group_review(struct alarm *alarm)
{
    gpurdma_group *group = container_of(alarm, gpurdma_group, alarm);
    group->alarm_at = 0;
    group_adopt_mates_fault(group);
    uint64_t now = clock_now();
    listeners_resume(group);
    if (!group->fault.cause)
        group_judge_suspicion(group, now);
    if (!group->fault.cause && group->run.call)
        review_run(group, now);
    else if (!group->fault.cause && !list_empty(&group->calls))
        group_review_at(group, now + MILLISECOND); /* the next one is about to begin */
}
