/* The messages by which ranks look after their group. Each rank also awaits a farewell from each of its
 * mates, and a node's first rank from the next node's, so that somebody sees every death. */
#include <stdlib.h>

#include "client-lib/groups/faults.h"

#define LISTEN_AGAIN_AFTER (200 * MILLISECOND)

struct sent_notice {
    struct sequel sequel;
    gpurdma_group *group;
    struct notice notice;
};

struct notice notice_of(const gpurdma_group *group, enum notice_kind kind)
{
    struct notice notice;
    memset(&notice, 0, sizeof(notice));
    notice.version = GROUP_VERSION;
    notice.kind = kind;
    notice.rank = (uint32_t)group->rank;
    notice.size = (uint32_t)group->size;
    notice.sequence = group->run.call ? group->sequence : 0;
    notice.calls = group->call_count;
    if (group->run.call)
        notice.signature = group->run.call->signature;
    return notice;
}

static void notice_sent(struct sequel *sequel, const struct gpurdma_completion *completion)
{
    (void)completion;
    struct sent_notice *sent = container_of(sequel, struct sent_notice, sequel);
    sent->group->notices--;
    sent->group->inner_requests--;
    progress_announce(sent->group->progress);
    free(sent);
}

void notice_send(gpurdma_group *group, gpurdma_peer to, const struct notice *notice)
{
    struct sent_notice *sent = group->mute ? NULL : malloc(sizeof(*sent));
    if (!sent)
        return;
    *sent = (struct sent_notice){{notice_sent}, group, *notice};
    struct gpurdma_copy_opts opts = progress_opts(group->progress, &sent->sequel);
    opts.flags |= GPURDMA_BUFFERED;
    opts.topic = notice->kind == NOTICE_FAREWELL ? TOPIC_FAREWELL : TOPIC_NOTICE;
    gpurdma_request request;
    if (gpurdma_send(group->endpoint, to, 0, &sent->notice, sizeof(sent->notice), &opts, &request) < 0) {
        free(sent);
        return;
    }
    group->notices++;
    group->inner_requests++;
}

void notice_refuse(gpurdma_group *group, gpurdma_peer to, const struct fault *fault)
{
    struct notice notice = notice_of(group, NOTICE_FAULT);
    notice.fault = *fault;
    notice_send(group, to, &notice);
}

static void answer_roll_call(gpurdma_group *group, gpurdma_peer to)
{
    struct notice answer = notice_of(group, NOTICE_PRESENT);
    if (group->fault.cause)
        notice_refuse(group, to, &group->fault);
    else
        notice_send(group, to, &answer);
}

static void take_notice(gpurdma_group *group, const struct notice *notice, gpurdma_peer from)
{
    if (notice->kind == NOTICE_HELLO) {
        struct fault fault;
        fault_claimed_twice(&fault, (int)notice->rank);
        notice_refuse(group, from, &fault);
    }
    if (notice->version != GROUP_VERSION || notice->rank >= (uint32_t)group->size ||
        group->members[notice->rank].peer != from)
        return;
    if (notice->kind == NOTICE_FAULT) {
        group_adopt_fault(group, &notice->fault);
    } else if (notice->kind == NOTICE_STALLED) {
        group->stalled = *notice;
        group_compare_stalled(group);
    } else if (notice->kind == NOTICE_ROLL_CALL) {
        answer_roll_call(group, from);
    } else if (notice->kind == NOTICE_PRESENT) {
        group->members[notice->rank].present = true;
        group->members[notice->rank].calls = notice->calls;
    }
}

static void take_farewell(gpurdma_group *group, int rank, uint64_t finished)
{
    group->members[rank].left = true;
    if (group->leaver < 0 || finished < group->leaver_finished) {
        group->leaver = rank;
        group->leaver_finished = finished;
    }
    group_check_leaver(group);
}

static void listen_for(struct listener *listener);

static void listener_failed(struct listener *listener, int status, const char *text)
{
    gpurdma_group *group = listener->group;
    listener->ended = status == -EOWNERDEAD && listener->rank != GPURDMA_ANY_RANK;
    /* A daemon's absence does no harm to an idle group. */
    if (listener->ended || (status == -EHOSTUNREACH && group->run.call && listener->rank != GPURDMA_ANY_RANK))
        group_lose_rank(group, listener->rank, status, text);
    if (!listener->ended)
        group_review_at(group, clock_now() + LISTEN_AGAIN_AFTER);
}

static void heard(struct sequel *sequel, const struct gpurdma_completion *completion)
{
    struct listener *listener = container_of(sequel, struct listener, sequel);
    gpurdma_group *group = listener->group;
    group->inner_requests--;
    listener->posted = false;
    progress_announce(group->progress);
    if (group->mute)
        return;
    if (completion->status < 0) {
        listener_failed(listener, completion->status, completion->cause);
    } else if (listener->rank != GPURDMA_ANY_RANK) {
        listener->ended = true;
        take_farewell(group, listener->rank, listener->notice.sequence);
    } else {
        if (completion->bytes == sizeof(listener->notice))
            take_notice(group, &listener->notice, completion->peer);
        listen_for(listener);
    }
}

static void listen_for(struct listener *listener)
{
    gpurdma_group *group = listener->group;
    bool any = listener->rank == GPURDMA_ANY_RANK;
    struct gpurdma_copy_opts opts = progress_opts(group->progress, &listener->sequel);
    opts.topic = any ? TOPIC_NOTICE : TOPIC_FAREWELL;
    gpurdma_request request;
    int status = gpurdma_recv(group->endpoint, any ? GPURDMA_ANY_PEER : group->members[listener->rank].peer,
                              0, 0, &listener->notice, sizeof(listener->notice), &opts, &request);
    listener->posted = status == 0;
    group->inner_requests += listener->posted;
    if (status < 0)
        listener_failed(listener, status, gpurdma_last_error());
}

void listeners_resume(gpurdma_group *group)
{
    for (unsigned i = 0; i < group->listener_count; i++)
        if (!group->listeners[i].posted && !group->listeners[i].ended)
            listen_for(&group->listeners[i]);
}

static void add_listener(gpurdma_group *group, int rank)
{
    group->listeners[group->listener_count++] =
        (struct listener){.sequel = {heard}, .group = group, .rank = rank};
}

/* The rank of another node that awaits this one's farewell, or -1. */
static int far_watcher(const gpurdma_group *group)
{
    if (group->local != 0 || group->node_count == 1)
        return -1;
    return node_rank(group, (group->node + group->node_count - 1) % group->node_count, 0);
}

void listeners_start(gpurdma_group *group)
{
    add_listener(group, GPURDMA_ANY_RANK);
    for (unsigned local = 0; local < group->mate_count; local++)
        if (local != group->local)
            add_listener(group, group->mates[local].rank);
    if (far_watcher(group) >= 0) {
        add_listener(group, node_rank(group, (group->node + 1) % group->node_count, 0));
        group->members[far_watcher(group)].contacted = true;
    }
    listeners_resume(group);
}

void farewells_send(gpurdma_group *group)
{
    struct notice notice = notice_of(group, NOTICE_FAREWELL);
    notice.sequence = group->finished;
    for (int rank = 0; rank < group->size; rank++) {
        const struct member *member = &group->members[rank];
        if (rank != group->rank && !member->left &&
            (member->node == group->node || rank == far_watcher(group)))
            notice_send(group, member->peer, &notice);
    }
}
