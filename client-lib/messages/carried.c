#include "client-lib/messages/carried.h"

#include "client-lib/messages/send.h"
#include "client-lib/sized.h"

struct carrier {
    struct list link; /* in its endpoint's carriers */
    struct sequel sequel;
    gpurdma_client *client;
    struct local *local;
    gpurdma_request copy;
    gpurdma_endpoint *endpoint; /* NULL for a destination of a fan-out that has no message */
    gpurdma_peer to;
    uint64_t tag;
    struct payload payload;
    struct send_options options;
};

static int read_message(struct carrier *carrier, const struct gpurdma_message *theirs)
{
    struct gpurdma_message message;
    int status = sized_read(&message, sizeof(message), theirs, "gpurdma_message");
    if (status == 0)
        status = endpoint_check(message.endpoint);
    if (status < 0)
        return status;
    if (message.endpoint->client != carrier->client)
        return fail(-EINVAL, "the message's endpoint belongs to another client; open one on the copy's");
    if (message.bytes > GPURDMA_CARRIED_MAX)
        return fail(-EMSGSIZE, "a copy can carry %d bytes, not %zu; send the message after the copy instead",
                    GPURDMA_CARRIED_MAX, message.bytes);
    if ((status = payload_of(&carrier->payload, message.buffer, message.bytes)) < 0)
        return status;
    if (payload_on_gpu(&carrier->payload))
        return fail(-EINVAL, "a copy's message is in GPU memory; put it in host memory");
    struct peer *peer = peers_find(&message.endpoint->peers, message.to);
    /* The two endpoints meet while the copy runs. */
    if ((status = peer ? peer_connect(peer) : peers_refuse(&message.endpoint->peers, message.to)) < 0)
        return status;
    carrier->endpoint = message.endpoint;
    carrier->to = message.to;
    carrier->tag = message.tag;
    return payload_own(&carrier->payload);
}

static void carrier_free(struct carrier *carrier)
{
    list_remove(&carrier->link);
    payload_free(&carrier->payload);
    free(carrier);
}

static enum cause cause_of(const struct gpurdma_completion *completion)
{
    for (unsigned cause = CAUSE_INVALID; cause < CAUSE_COUNT; cause++)
        if (cause_status(cause) == completion->status)
            return cause;
    return CAUSE_NIC_FAILED;
}

static void after_copy(struct sequel *sequel, const struct gpurdma_completion *completion)
{
    struct carrier *carrier = container_of(sequel, struct carrier, sequel);
    struct progress *progress = &carrier->client->progress;
    struct local *local = carrier->local;
    gpurdma_endpoint *endpoint = carrier->endpoint;
    struct peer *peer = endpoint ? peers_find(&endpoint->peers, carrier->to) : NULL;
    local->bytes = completion->bytes;
    local->flags = (uint8_t)completion->flags;
    if (completion->status < 0) {
        local_fail(progress, local, cause_of(completion), "%s", completion->cause);
    } else if (peer) {
        send_carried(local, peer, &carrier->payload, carrier->options);
        carrier->payload.owned = false;
    } else {
        local->flags |= endpoint ? GPURDMA_OUTCOME_UNKNOWN : 0;
        local_end(progress, local, endpoint ? CAUSE_ENDPOINT_GONE : CAUSE_NONE);
    }
    carrier_free(carrier);
    if (endpoint && endpoint->closing)
        progress_announce(progress);
}

static struct carrier **carrier_in(struct local *local)
{
    return (struct carrier **)local->room;
}

/* The copy has the same deadline, and reports it by itself. */
static void cancel_copy(struct local *local, enum cause cause)
{
    struct carrier *carrier = *carrier_in(local);
    if (cause != CAUSE_DEADLINE)
        gpurdma_cancel(carrier->client, carrier->copy);
}

void carriers_cancel(gpurdma_endpoint *endpoint)
{
    list_for_each (struct carrier, carrier, &endpoint->carriers, link)
        cancel_copy(carrier->local, CAUSE_CANCELLED);
}

static int begin_request(struct carrier *carrier, const struct submission *submission, bool reported)
{
    uint64_t deadline = submission->entry.deadline, now = deadline ? clock_now() : 0;
    struct gpurdma_copy_opts opts = {.context = submission->context,
                                     .queue = &carrier->client->requests.queues[submission->entry.queue],
                                     .timeout_ms =
                                         deadline ? (MAX(deadline, now) - now) / MILLISECOND + 1 : 0};
    int status = local_begin(&carrier->client->progress, &opts, reported, cancel_copy, &carrier->local);
    if (status < 0)
        return status;
    *carrier_in(carrier->local) = carrier;
    carrier->local->peer = carrier->to;
    carrier->local->tag = carrier->tag;
    carrier->local->data = submission->carried.data;
    return 0;
}

/* Makes the submission the library's own, with the carrier as its sequel. */
static int wrap(gpurdma_client *client, struct submission *submission, bool reported, struct carrier **made)
{
    struct carrier *carrier = malloc(sizeof(*carrier));
    if (!carrier)
        return fail_memory();
    const struct carried *carried = &submission->carried;
    *carrier = (struct carrier){.sequel.done = after_copy,
                                .client = client,
                                .options = {.flags = carried->flags, .topic = carried->topic}};
    list_init(&carrier->link);
    int status = carried->message ? read_message(carrier, carried->message) : 0;
    if (status == 0)
        status = begin_request(carrier, submission, reported);
    if (status < 0) {
        carrier_free(carrier);
        return status;
    }
    if (carrier->endpoint)
        list_append(&carrier->endpoint->carriers, &carrier->link);
    struct gpurdma_copy_opts inner = progress_opts(&client->progress, &carrier->sequel);
    submission->context = inner.context;
    submission->entry.queue = inner.queue->index;
    submission->carried.message = NULL;
    *made = carrier;
    return 0;
}

/* With the lock. Every copy is given an id, so a caller that takes none needs a carrier for each. */
static int submit_wrapped(gpurdma_client *client, const struct submission *submissions, size_t count,
                          gpurdma_request *ids)
{
    struct submission wrapped[RING_FAN_OUT_MAX];
    struct carrier *carriers[RING_FAN_OUT_MAX];
    gpurdma_request copies[RING_FAN_OUT_MAX];
    int status = 0;
    for (size_t i = 0; i < count; i++) {
        wrapped[i] = submissions[i];
        wrapped[i].no_wait = true;
        carriers[i] = NULL;
        if (status == 0 && (wrapped[i].carried.message || !ids))
            status = wrap(client, &wrapped[i], ids, &carriers[i]);
    }
    if (status == 0 && count)
        status = submit_together(client, wrapped, count, copies);
    for (size_t i = 0; i < count; i++) {
        if (status == 0 && ids)
            ids[i] = carriers[i] ? carriers[i]->local->id : copies[i];
        if (status == 0 && carriers[i]) {
            carriers[i]->copy = copies[i];
        } else if (carriers[i]) {
            local_discard(&client->progress, carriers[i]->local);
            carrier_free(carriers[i]);
        }
    }
    return status;
}

/* Carriers free their slots by themselves, so a caller that may wait is let wait for one of them. */
static bool has_room_or_no_hope(void *argument)
{
    gpurdma_client *client = argument;
    struct requests *requests = &client->requests;
    yield_lock(&requests->lock);
    bool over = requests->free_count >= RING_FAN_OUT_MAX ||
                requests->queues[INNER_QUEUE].unretired + requests->self_freeing < RING_SLOTS / 2;
    yield_unlock(&requests->lock);
    return over;
}

static int try_submit(gpurdma_client *client, const struct submission *submissions, size_t count,
                      gpurdma_request *ids)
{
    progress_lock(&client->progress);
    int status = submit_wrapped(client, submissions, count, ids);
    progress_unlock(&client->progress);
    return status;
}

int carried_submit(gpurdma_client *client, const struct submission *submissions, size_t count,
                   gpurdma_request *ids)
{
    bool no_wait = false;
    for (size_t i = 0; i < count; i++)
        no_wait |= submissions[i].no_wait;
    int status = progress_start(client);
    if (status == 0)
        status = try_submit(client, submissions, count, ids);
    if (no_wait || (status != -EAGAIN && status != -ECONNRESET))
        return status;
    if (status == -ECONNRESET && (status = link_revive(client, false)) < 0)
        return status;
    while (!progress_await(&client->progress, 1, has_room_or_no_hope, client))
        continue;
    return try_submit(client, submissions, count, ids);
}
