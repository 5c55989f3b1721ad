/* The program's own messages between ranks. Each is a request around one of the endpoint's, so that it speaks
 * of ranks, and ends when the group breaks. */
#include "client-lib/groups/faults.h"
#include "client-lib/options.h"
#include "client-lib/streams/streams.h"

struct rank_message {
    struct sequel sequel;
    struct list link;
    gpurdma_group *group;
    gpurdma_request inner;
    int rank;
    enum cause cancelled;
};

_Static_assert(sizeof(struct rank_message) <= LOCAL_ROOM_BYTES, "a message lives in its request");

struct transfer {
    bool sends;
    int rank;
    uint64_t tag, mask;
    void *buffer;
    size_t bytes;
};

static int rank_of_peer(const gpurdma_group *group, gpurdma_peer peer)
{
    for (int rank = 0; rank < group->size; rank++)
        if (group->members[rank].peer == peer)
            return rank;
    return GPURDMA_ANY_RANK;
}

static void end_failed(struct rank_message *message, struct local *local,
                       const struct gpurdma_completion *completion)
{
    gpurdma_group *group = message->group;
    struct fault fault = group->fault;
    if (completion->status == -EMSGSIZE || message->cancelled) {
        local_end(group->progress, local,
                  completion->status == -EMSGSIZE ? CAUSE_TRUNCATED : message->cancelled);
        return;
    }
    if (!fault.cause)
        describe_loss(group, message->rank, completion->status, completion->cause, &fault);
    local_fail(group->progress, local, fault.cause, "%s", fault.text);
}

static void message_ended(struct sequel *sequel, const struct gpurdma_completion *completion)
{
    struct rank_message *message = container_of(sequel, struct rank_message, sequel);
    struct local *local = container_of(message, struct local, room);
    gpurdma_group *group = message->group;
    list_remove(&message->link);
    group->inner_requests--;
    if (message->rank == GPURDMA_ANY_RANK)
        message->rank = rank_of_peer(group, completion->peer);
    local->peer = (gpurdma_peer)message->rank;
    local->flags = (uint8_t)completion->flags;
    local->bytes = completion->bytes;
    local->message_bytes = completion->message_bytes;
    local->tag = completion->tag;
    local->data = completion->data;
    if (completion->status == 0)
        local_end(group->progress, local, CAUSE_NONE);
    else
        end_failed(message, local, completion);
}

static void cancel_message(struct local *local, enum cause cause)
{
    struct rank_message *message = (struct rank_message *)local->room;
    message->cancelled = cause;
    gpurdma_cancel(message->group->client, message->inner);
}

void group_messages_cancel(gpurdma_group *group)
{
    list_for_each (struct rank_message, message, &group->messages, link)
        gpurdma_cancel(group->client, message->inner);
}

static int start_inner(struct rank_message *message, const struct transfer *transfer,
                       const struct gpurdma_copy_opts *given)
{
    gpurdma_group *group = message->group;
    struct gpurdma_copy_opts opts = progress_opts(group->progress, &message->sequel);
    opts.topic = TOPIC_USER;
    if (given) {
        opts.flags |= given->flags;
        opts.priority = given->priority;
        opts.data = given->data;
    }
    gpurdma_peer peer = GPURDMA_ANY_PEER;
    if (transfer->rank != GPURDMA_ANY_RANK) {
        peer = group->members[transfer->rank].peer;
        group->members[transfer->rank].contacted = true;
    }
    if (transfer->sends)
        return gpurdma_send(group->endpoint, peer, transfer->tag, transfer->buffer, transfer->bytes, &opts,
                            &message->inner);
    return gpurdma_recv(group->endpoint, peer, transfer->tag, transfer->mask, transfer->buffer,
                        transfer->bytes, &opts, &message->inner);
}

static int start(gpurdma_group *group, const struct transfer *transfer, const struct gpurdma_copy_opts *opts,
                 gpurdma_request *request)
{
    struct local *local;
    int status = local_begin(group->progress, opts, request != NULL, cancel_message, &local);
    if (status < 0)
        return status;
    struct rank_message *message = (struct rank_message *)local->room;
    *message = (struct rank_message){.sequel = {message_ended}, .group = group, .rank = transfer->rank};
    if ((status = start_inner(message, transfer, opts)) < 0) {
        local_discard(group->progress, local);
        return status;
    }
    list_append(&group->messages, &message->link);
    group->inner_requests++;
    if (request)
        *request = local->id;
    return 0;
}

static int submit(gpurdma_group *group, struct transfer transfer, const struct gpurdma_copy_opts *opts,
                  gpurdma_request *request)
{
    struct gpurdma_copy_opts room;
    int status = group_check(group);
    if (status == 0 && (transfer.sends || transfer.rank != GPURDMA_ANY_RANK))
        status = group_check_rank(group, transfer.rank);
    if (status == 0 && opts_on_stream(opts)) {
        struct stream_message message = {transfer.sends ? STREAM_GROUP_SEND : STREAM_GROUP_RECV, group,
                                         (gpurdma_peer)transfer.rank, transfer.tag, transfer.mask};
        struct gpurdma_range buffer = {transfer.buffer, transfer.bytes};
        return message_on_stream(group->client, message, &buffer, 1, opts, request);
    }
    if (status < 0 || (status = options_read(group->client, &opts, &room)) < 0)
        return status;
    if (opts && (opts->topic || opts->signal || opts->message))
        return fail(-EINVAL, "a message between ranks has no topic, signal or second message; use its tag");
    progress_lock(group->progress);
    status = group_check_usable(group);
    if (status == 0)
        status = start(group, &transfer, opts, request);
    progress_unlock(group->progress);
    return status;
}

int gpurdma_group_send(gpurdma_group *group, int to, uint64_t tag, const void *buffer, size_t bytes,
                       const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    return submit(group, (struct transfer){true, to, tag, 0, (void *)buffer, bytes}, opts, request);
}

int gpurdma_group_recv(gpurdma_group *group, int from, uint64_t tag, uint64_t mask, void *buffer,
                       size_t bytes, const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    return submit(group, (struct transfer){false, from, tag, mask, buffer, bytes}, opts, request);
}
