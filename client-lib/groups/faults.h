/* How a group breaks, and how every rank comes to know which one was at fault. */
#pragma once

#include <string.h>

#include "client-lib/groups/group.h"

static inline bool signatures_equal(const struct signature *a, const struct signature *b)
{
    return memcmp(a, b, sizeof(*a)) == 0;
}

/* faults.c. A group keeps its first fault. The rank that finds one tells all the others. */
void group_break(gpurdma_group *group, enum cause cause, int culprit, const char *format, ...)
    __attribute__((format(printf, 4, 5), cold));
/* Takes over another rank's finding. */
void group_adopt_fault(gpurdma_group *group, const struct fault *fault);
void group_adopt_mates_fault(gpurdma_group *group);
void group_fail_here(gpurdma_group *group, enum cause cause, const char *text);
/* The node's posts differ. */
void group_fail_posts(gpurdma_group *group);
void group_fail_signatures(gpurdma_group *group, int rank, const struct signature *theirs);
void group_fail_block(gpurdma_group *group, int from, uint64_t sent, uint64_t expected);
/* A message to or from the rank has failed. */
void group_lose_rank(gpurdma_group *group, int rank, int status, const char *text);
void describe_loss(const gpurdma_group *group, int rank, int status, const char *text, struct fault *fault);
void group_judge_suspicion(gpurdma_group *group, uint64_t now);
void group_check_leaver(gpurdma_group *group);
void group_note_slow(gpurdma_group *group, const char *effect, const char *reason);

/* deadlines.c */
void group_set_deadline(gpurdma_group *group, struct collective_call *call, uint64_t timeout_ms);
/* The running collective is not a quick one. */
void group_note_stall(gpurdma_group *group);
void group_review_at(gpurdma_group *group, uint64_t when);
void group_review(struct alarm *alarm);
void group_compare_stalled(gpurdma_group *group);

/* notices.c */
struct notice notice_of(const gpurdma_group *group, enum notice_kind kind);
/* Never waits, and gives up silently. */
void notice_send(gpurdma_group *group, gpurdma_peer to, const struct notice *notice);
void notice_refuse(gpurdma_group *group, gpurdma_peer to, const struct fault *fault);
void listeners_start(gpurdma_group *group);
/* Posts those again that a daemon's absence has ended. */
void listeners_resume(gpurdma_group *group);
void farewells_send(gpurdma_group *group);

void fault_set(struct fault *fault, enum cause cause, int culprit, const char *format, ...)
    __attribute__((format(printf, 4, 5), cold));
void fault_claimed_twice(struct fault *fault, int rank);
