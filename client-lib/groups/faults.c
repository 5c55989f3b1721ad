#include "client-lib/groups/faults.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "client-lib/groups/plans.h"
#include "proto/text.h"

/* A rank that is gone may have left because of another's fault, of which word is on its way. */
#define SUSPICION_TIME (250 * MILLISECOND)
#define CALL_TEXT_MAX 112

static void fault_format(struct fault *fault, enum cause cause, int culprit, const char *format,
                         va_list arguments)
{
    *fault = (struct fault){.cause = cause, .culprit = culprit};
    vsnprintf(fault->text, sizeof(fault->text), format, arguments);
}

void fault_set(struct fault *fault, enum cause cause, int culprit, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fault_format(fault, cause, culprit, format, arguments);
    va_end(arguments);
}

void fault_claimed_twice(struct fault *fault, int rank)
{
    fault_set(fault, CAUSE_NAME_TAKEN, rank,
              "rank %d was claimed twice; give each process a rank of its own, and each group its own name",
              rank);
}

/* Whoever may be waiting for this rank hears of the fault from it, and so before it is gone. */
static void spread(gpurdma_group *group, bool to_all)
{
    progress_rouse(group->progress);
    progress_announce(group->progress);
    if (!group->formed)
        return;
    group->page->fault = group->fault;
    __atomic_store_n(&group->page->broken, 1, __ATOMIC_RELEASE);
    mates_alert(group, ALERT_FAULT);
    group_messages_cancel(group);
    struct notice notice = notice_of(group, NOTICE_FAULT);
    notice.fault = group->fault;
    for (int rank = 0; rank < group->size; rank++) {
        const struct member *member = &group->members[rank];
        if (member->node != group->node && !member->left && (to_all || member->contacted))
            notice_send(group, member->peer, &notice);
    }
}

void group_break(gpurdma_group *group, enum cause cause, int culprit, const char *format, ...)
{
    if (group->fault.cause)
        return;
    va_list arguments;
    va_start(arguments, format);
    fault_format(&group->fault, cause, culprit, format, arguments);
    va_end(arguments);
    spread(group, true);
}

void group_adopt_fault(gpurdma_group *group, const struct fault *fault)
{
    if (group->fault.cause)
        return;
    struct fault *own = &group->fault;
    *own = *fault;
    own->text[sizeof(own->text) - 1] = '\0';
    text_clean(own->text, sizeof(own->text), own->text);
    if (own->cause == CAUSE_NONE || own->cause >= CAUSE_COUNT || own->cause == CAUSE_RETRY)
        own->cause = CAUSE_RANK_LOST;
    if (own->culprit < 0 || own->culprit >= group->size)
        own->culprit = -1;
    spread(group, false);
}

void group_adopt_mates_fault(gpurdma_group *group)
{
    for (unsigned local = 0; local < group->mate_count; local++)
        if (__atomic_load_n(&group->mates[local].page->broken, __ATOMIC_ACQUIRE))
            group_adopt_fault(group, &group->mates[local].page->fault);
}

void group_fail_here(gpurdma_group *group, enum cause cause, const char *text)
{
    group_break(group, cause, group->rank, "rank %d failed: %s", group->rank, text);
}

static const char *name_in(const char *const *names, size_t count, unsigned index)
{
    return index < count ? names[index] : "unknown";
}

static void describe_call(const struct signature *signature, char text[CALL_TEXT_MAX])
{
    static const char *const kinds[] = {"allreduce", "reduce",  "reduce_scatter", "broadcast", "allgather",
                                        "gather",    "scatter", "alltoall",       "alltoallv", "barrier"};
    static const char *const types[] = {"fp64",  "fp32",  "fp16",   "bf16",  "int8",
                                        "uint8", "int32", "uint32", "int64", "uint64"};
    static const char *const operations[] = {"sum", "product", "min", "max", "average"};
    unsigned kind = signature->kind;
    FILE *out = fmemopen(text, CALL_TEXT_MAX, "w");
    text[0] = '\0';
    if (!out)
        return;
    fputs(name_in(kinds, ARRAY_SIZE(kinds), kind), out);
    if (kind != BARRIER && kind != ALLTOALLV)
        fprintf(out, " of %" PRIu64, signature->count);
    if (kind != BARRIER)
        fprintf(out, " %s", name_in(types, ARRAY_SIZE(types), signature->type));
    if (is_reduction(kind))
        fprintf(out, ", %s", name_in(operations, ARRAY_SIZE(operations), signature->op));
    if (kind == REDUCE || kind == BROADCAST || kind == GATHER || kind == SCATTER)
        fprintf(out, ", root %u", signature->root);
    if (signature->within || signature->across)
        fprintf(out, ", by %s and %s", gpurdma_algorithm_name(signature->within),
                gpurdma_algorithm_name(signature->across));
    fclose(out);
}

struct claim {
    int rank;
    struct signature signature;
};

static void fail_claims(gpurdma_group *group, struct claim odd, struct claim other, int culprit)
{
    char odd_text[CALL_TEXT_MAX], other_text[CALL_TEXT_MAX];
    describe_call(&odd.signature, odd_text);
    describe_call(&other.signature, other_text);
    group_break(group, CAUSE_RANKS_DISAGREE, culprit,
                "collective %" PRIu64
                " is %s on rank %d, but %s on rank %d; all ranks must make the same calls",
                group->sequence, odd_text, odd.rank, other_text, other.rank);
}

void group_fail_signatures(gpurdma_group *group, int rank, const struct signature *theirs)
{
    fail_claims(group, (struct claim){rank, *theirs}, (struct claim){group->rank, group->run.call->signature},
                -1);
}

void group_fail_posts(gpurdma_group *group)
{
    struct claim claims[NODE_RANKS_MAX] = {0};
    for (unsigned local = 0; local < group->mate_count; local++)
        claims[local] = (struct claim){group->mates[local].rank, post_of(group, local)->signature};
    unsigned usual = 0, most = 0, odd = 0;
    for (unsigned local = 0; local < group->mate_count; local++) {
        unsigned votes = 0;
        for (unsigned other = 0; other < group->mate_count; other++)
            votes += signatures_equal(&claims[local].signature, &claims[other].signature);
        usual = votes > most ? local : usual;
        most = MAX(most, votes);
    }
    while (odd + 1 < group->mate_count && signatures_equal(&claims[odd].signature, &claims[usual].signature))
        odd++;
    fail_claims(group, claims[odd], claims[usual], 2 * most > group->mate_count ? claims[odd].rank : -1);
}

void group_fail_block(gpurdma_group *group, int from, uint64_t sent, uint64_t expected)
{
    group_break(group, CAUSE_RANKS_DISAGREE, -1,
                "in collective %" PRIu64 ", rank %d sends %" PRIu64
                " bytes to rank %d, which expects %" PRIu64 "; make their counts agree",
                group->sequence, from, sent, group->rank, expected);
}

void describe_loss(const gpurdma_group *group, int rank, int status, const char *text, struct fault *fault)
{
    if (status == -EOWNERDEAD || status == -EKEYREVOKED)
        fault_set(fault, CAUSE_RANK_LOST, rank, "rank %d has died or left; form a new group", rank);
    else if (status == -EHOSTUNREACH || status == -EPIPE)
        fault_set(fault, CAUSE_UNREACHABLE, rank, "rank %d is unreachable from rank %d: %s", rank,
                  group->rank, text);
    else if (status == -ECONNRESET)
        fault_set(fault, CAUSE_DAEMON_LOST, group->rank,
                  "rank %d has lost its daemon; start gpurdmad there, and form a new group", group->rank);
    else
        fault_set(fault, CAUSE_NIC_FAILED, -1, "a message between rank %d and rank %d failed: %s",
                  group->rank, rank, text);
}

void group_lose_rank(gpurdma_group *group, int rank, int status, const char *text)
{
    group->members[rank].left |= status == -EOWNERDEAD;
    if (group->fault.cause || group->suspicion.cause)
        return;
    describe_loss(group, rank, status, text, &group->suspicion);
    group->suspicion_at = clock_now() + SUSPICION_TIME;
    group->suspicion_strides = group->strides;
    group_review_at(group, group->suspicion_at);
}

void group_judge_suspicion(gpurdma_group *group, uint64_t now)
{
    if (!group->suspicion.cause)
        return;
    /* A rank that ended without closing the group may have done its part of this collective. */
    if (now >= group->suspicion_at && group->run.call && group->strides != group->suspicion_strides) {
        group->suspicion_at = now + SUSPICION_TIME;
        group->suspicion_strides = group->strides;
    }
    if (now < group->suspicion_at)
        group_review_at(group, group->suspicion_at);
    else
        group_break(group, group->suspicion.cause, group->suspicion.culprit, "%s", group->suspicion.text);
}

void group_check_leaver(gpurdma_group *group)
{
    if (group->run.call && group->sequence > group->leaver_finished)
        group_break(group, CAUSE_RANK_LOST, group->leaver,
                    "rank %d has left the group before collective %" PRIu64 "; form a new group",
                    group->leaver, group->sequence);
}

void group_note_slow(gpurdma_group *group, const char *effect, const char *reason)
{
    snprintf(group->why, sizeof(group->why), "%s: %s", effect, reason);
}
