#include "client-lib/groups/traffic.h"

#include <stdio.h>
#include <string.h>

#include "client-lib/groups/faults.h"

#define PUT_BYTES_MIN (128 * KIB)

static gpurdma_group *group_of(const struct step *step)
{
    return step->message.lane->group;
}

static bool has_invitation(const struct step *step)
{
    return step->message.may_put && step->message.bytes >= PUT_BYTES_MIN;
}

static struct gpurdma_copy_opts options_for(struct step *step, struct sequel *sequel, unsigned topic)
{
    struct gpurdma_copy_opts opts = progress_opts(group_of(step)->progress, sequel);
    opts.topic = topic;
    return opts;
}

/* A request that failed stays counted in its lane, which so waits until the group knows whom to blame. */
static void count_request(struct step *step, int status)
{
    step->message.lane->messages++;
    if (status < 0)
        group_lose_rank(group_of(step), step->message.rank, status, gpurdma_last_error());
    else
        group_of(step)->inner_requests++;
}

static bool count_end(struct step *step, const struct gpurdma_completion *completion)
{
    gpurdma_group *group = group_of(step);
    group->inner_requests--;
    progress_rouse(group->progress);
    if (completion->status < 0)
        group_lose_rank(group, step->message.rank, completion->status, completion->cause);
    if (completion->status < 0 || group->fault.cause)
        return false;
    step->message.lane->messages--;
    return true;
}

static void data_ended(struct sequel *sequel, const struct gpurdma_completion *completion)
{
    struct step *step = container_of(sequel, struct step, message.sequel);
    step->message.request = 0;
    bool arrived = step->kind == STEP_RECEIVE && (completion->status == 0 || completion->status == -EMSGSIZE);
    if (arrived && completion->data != step->message.total)
        group_fail_block(group_of(step), step->message.rank, completion->data, step->message.total);
    count_end(step, completion);
}

static void invitation_ended(struct sequel *sequel, const struct gpurdma_completion *completion)
{
    struct step *step = container_of(sequel, struct step, message.invitation_sequel);
    step->message.invitation_request = 0;
    step->message.invited = count_end(step, completion);
}

static bool lies_in(const gpurdma_region *region, const struct step_message *message, uint64_t *offset)
{
    if (!region)
        return false;
    *offset = (uintptr_t)message->buffer - (uintptr_t)region->address;
    return range_fits(*offset, message->bytes, region->size);
}

static void invite(struct step *step)
{
    gpurdma_group *group = group_of(step);
    struct step_message *message = &step->message;
    struct invitation *invitation = &message->invitation;
    const char *token = "";
    invitation->scratch = SCRATCH_KINDS;
    if (lies_in(group->scratch_region, message, &invitation->offset)) {
        invitation->scratch = SCRATCH_HOST;
        token = group->scratch_token;
    } else if (lies_in(group->gpu.region, message, &invitation->offset)) {
        invitation->scratch = SCRATCH_GPU;
        token = group->gpu.token;
    }
    size_t length = (size_t)snprintf(invitation->token, sizeof(invitation->token), "%s", token);
    struct gpurdma_copy_opts opts = options_for(step, &message->invitation_sequel, TOPIC_INVITATION);
    opts.flags |= GPURDMA_BUFFERED;
    count_request(step, gpurdma_send(group->endpoint, group->members[message->rank].peer, message->tag,
                                     invitation, offsetof(struct invitation, token) + length + 1, &opts,
                                     &message->invitation_request));
}

static bool start_receive(struct step *step)
{
    gpurdma_group *group = group_of(step);
    struct step_message *message = &step->message;
    struct gpurdma_copy_opts opts = options_for(step, &message->sequel, TOPIC_DATA);
    count_request(step,
                  gpurdma_recv(group->endpoint, group->members[message->rank].peer, message->tag,
                               GPURDMA_EXACT_TAG, message->buffer, message->bytes, &opts, &message->request));
    if (has_invitation(step))
        invite(step);
    return true;
}

static void await_invitation(struct step *step)
{
    gpurdma_group *group = group_of(step);
    struct step_message *message = &step->message;
    struct gpurdma_copy_opts opts = options_for(step, &message->invitation_sequel, TOPIC_INVITATION);
    message->awaits_invitation = true;
    count_request(step, gpurdma_recv(group->endpoint, group->members[message->rank].peer, message->tag,
                                     GPURDMA_EXACT_TAG, &message->invitation, sizeof(message->invitation),
                                     &opts, &message->invitation_request));
}

/* NULL if the message has to go as any other. */
static gpurdma_region *invited_region(struct step *step)
{
    gpurdma_group *group = group_of(step);
    struct invitation *invitation = &step->message.invitation;
    if (!step->message.invited || invitation->scratch >= SCRATCH_KINDS)
        return NULL;
    gpurdma_region **region = &group->members[step->message.rank].scratch[invitation->scratch];
    invitation->token[sizeof(invitation->token) - 1] = '\0';
    if (!*region)
        gpurdma_attach_set(group->client, invitation->token, GPURDMA_ATTACH_NO_WAIT, region, 1);
    return *region;
}

static gpurdma_region *source_region(const struct step *step, uint64_t *offset)
{
    const gpurdma_group *group = group_of(step);
    gpurdma_region *regions[] = {group->scratch_region, group->gpu.region, group->windows.input_region};
    for (size_t i = 0; i < ARRAY_SIZE(regions); i++)
        if (lies_in(regions[i], &step->message, offset))
            return regions[i];
    return NULL;
}

static int put_or_send(struct step *step)
{
    gpurdma_group *group = group_of(step);
    struct step_message *message = &step->message;
    gpurdma_peer peer = group->members[message->rank].peer;
    struct gpurdma_copy_opts opts = options_for(step, &message->sequel, TOPIC_DATA);
    opts.flags |= GPURDMA_WITH_DATA;
    opts.data = message->total;
    uint64_t offset = 0;
    gpurdma_region *target = invited_region(step), *source = target ? source_region(step, &offset) : NULL;
    if (!source) {
        opts.flags |= GPURDMA_BUFFERED;
        return gpurdma_send(group->endpoint, peer, message->tag, message->buffer, message->bytes, &opts,
                            &message->request);
    }
    /* An empty message ends the receive. */
    struct gpurdma_message landed = {
        .size = sizeof(landed), .endpoint = group->endpoint, .to = peer, .tag = message->tag};
    opts.message = &landed;
    return gpurdma_copy(target, message->invitation.offset, source, offset, message->bytes, &opts,
                        &message->request);
}

static bool start_send(struct step *step)
{
    if (has_invitation(step) && !step->message.invited) {
        if (!step->message.awaits_invitation)
            await_invitation(step);
        return false;
    }
    int status = put_or_send(step);
    if (status == -EAGAIN) {
        group_of(step)->must_poll = true;
        return false;
    }
    count_request(step, status);
    return true;
}

bool traffic_start(struct step *step)
{
    step->message.sequel.done = data_ended;
    step->message.invitation_sequel.done = invitation_ended;
    group_of(step)->members[step->message.rank].contacted = true;
    return step->kind == STEP_SEND ? start_send(step) : start_receive(step);
}

bool traffic_cancel(struct step *step)
{
    const struct step_message *message = &step->message;
    if (message->request)
        gpurdma_cancel(group_of(step)->client, message->request);
    if (message->invitation_request)
        gpurdma_cancel(group_of(step)->client, message->invitation_request);
    return !message->request && !message->invitation_request;
}

void traffic_detach(gpurdma_group *group)
{
    for (int rank = 0; rank < group->size; rank++)
        for (unsigned kind = 0; kind < SCRATCH_KINDS; kind++)
            if (group->members[rank].scratch[kind])
                gpurdma_release(group->members[rank].scratch[kind]);
}
