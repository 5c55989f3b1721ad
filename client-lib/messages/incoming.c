#include "client-lib/messages/incoming.h"

#include "client-lib/messages/exposure.h"
#include "client-lib/messages/outbox.h"
#include "client-lib/messages/thresholds.h"

/* Cancelling a receive that has its message would lose the message, so it first gets time to finish. */
#define GRACE_TIME (500 * MILLISECOND)

struct incoming *incoming_find(struct peer *peer, uint32_t id)
{
    struct incoming *incoming;
    HASH_FIND(hh, peer->incoming, &id, sizeof(id), incoming);
    return incoming;
}

static void delist(struct incoming *incoming)
{
    struct peer *peer = incoming->arrival.peer;
    if (incoming->listed)
        HASH_DELETE(hh, peer->incoming, incoming); // NOLINT(clang-analyzer-core.NullDereference)
    incoming->listed = false;
}

void incoming_free(struct incoming *incoming)
{
    delist(incoming);
    peer_unuse(incoming->arrival.peer);
    free(incoming->shadow);
    free(incoming);
}

/* Ends the receive if that is due and nothing writes to its buffers any more. */
static void incoming_settle(struct incoming *incoming)
{
    struct receive *receive = incoming->receive;
    if (!receive || incoming->listed)
        return;
    if (incoming->exposure)
        exposure_end(incoming->exposure);
    if (incoming->exposure || ferry_job_is_busy(&incoming->delivery))
        return;
    gpurdma_endpoint *endpoint = receive->endpoint;
    if (incoming->cancelled_by)
        alarm_clear(endpoint->progress, &incoming->grace);
    if (incoming->failure)
        receive_fail(receive, incoming->arrival.peer, incoming->failure);
    else
        receive_succeed(receive, incoming->arrival.peer);
    incoming_free(incoming);
    endpoint_finished_one(endpoint);
}

void incoming_fail(struct incoming *incoming, enum cause cause, bool tell_sender)
{
    if (tell_sender && incoming->listed)
        outbox_stop(incoming->arrival.peer, RECORD_REFUSE, incoming->id, cause);
    incoming->failure = incoming->failure ?: cause;
    delist(incoming);
    ferry_stop(&incoming->delivery);
    if (incoming->receive) {
        incoming_settle(incoming);
    } else if (!incoming->arrival.claimed) {
        arrival_withdraw(&incoming->arrival);
        incoming_free(incoming);
    }
}

void incoming_fail_all(struct peer *peer, enum cause cause)
{
    for (struct incoming *incoming = peer->incoming, *next; incoming; incoming = next) {
        next = incoming->hh.next;
        if (incoming->receive || !peer->pair)
            incoming_fail(incoming, cause, true);
    }
}

static void end_grace(struct alarm *alarm)
{
    struct incoming *incoming = container_of(alarm, struct incoming, grace);
    if (incoming->listed)
        incoming_fail(incoming, incoming->cancelled_by, true);
}

void incoming_cancel(struct incoming *incoming, enum cause cause)
{
    if (!incoming->listed)
        return;
    if (cause == CAUSE_RELEASED) {
        incoming_fail(incoming, cause, true);
    } else if (!incoming->cancelled_by) {
        incoming->cancelled_by = cause;
        incoming->grace.fire = end_grace;
        alarm_set(incoming->receive->endpoint->progress, &incoming->grace, clock_now() + GRACE_TIME);
    }
}

static void after_delivery(struct ferry_job *job)
{
    struct incoming *incoming = container_of(job, struct incoming, delivery);
    if (job->failed)
        incoming_fail(incoming, CAUSE_GPU_FAILED, true);
    else
        incoming_settle(incoming);
}

/* Lets the GPU have what has come. False without memory. */
static bool deliver_to_gpu(struct incoming *incoming)
{
    struct receive *receive = incoming->receive;
    if (!incoming->shadow && !(incoming->shadow = malloc(incoming->room)))
        return false;
    if (!incoming->delivery.moved)
        incoming->delivery = (struct ferry_job){.payload = &receive->payload,
                                                .shadow = incoming->shadow,
                                                .bytes = incoming->room,
                                                .to_payload = true,
                                                .moved = after_delivery};
    ferry_allow(&receive->endpoint->ferry, &incoming->delivery, incoming->got);
    return true;
}

static void advance(struct incoming *incoming, uint64_t bytes)
{
    incoming->got += bytes;
    if (incoming->delivery.moved)
        deliver_to_gpu(incoming);
    if (incoming->got == incoming->expected) {
        delist(incoming);
        incoming_settle(incoming);
    }
}

bool incoming_take_fragment(struct incoming *incoming, const void *bytes, uint32_t count)
{
    if (!incoming->accepted || incoming->copied || count > incoming->expected - incoming->got)
        return false;
    struct receive *receive = incoming->receive;
    uint64_t kept = incoming->got < incoming->room ? MIN(count, incoming->room - incoming->got) : 0;
    if (kept && !incoming->shadow && payload_on_gpu(&receive->payload) && !deliver_to_gpu(incoming)) {
        incoming_fail(incoming, CAUSE_NO_MEMORY, true);
        return true;
    }
    if (kept && incoming->shadow)
        memcpy(incoming->shadow + incoming->got, bytes, kept);
    else if (kept)
        payload_write(&receive->payload, incoming->got, bytes, kept);
    advance(incoming, count);
    return true;
}

/* Asks for fragments instead of the planned copy that was due. */
static void incoming_fall_back(struct incoming *incoming, const char *why)
{
    endpoint_fall_back(incoming->receive->endpoint, receive_local(incoming->receive), why);
    incoming_accept(incoming, &(struct accept_record){.header.flags = RECORD_FELL_BACK},
                    sizeof(struct accept_record));
}

void incoming_unexposed(struct incoming *incoming)
{
    incoming->exposure = NULL;
    if (incoming->listed && !incoming->accepted)
        incoming_fall_back(incoming, incoming->obstacle);
    else
        incoming_settle(incoming);
}

bool incoming_take_outcome(struct incoming *incoming, bool placed)
{
    if (!incoming->copied)
        return false;
    if (placed) {
        incoming->receive->endpoint->info.copied++;
        advance(incoming, incoming->expected);
        return true;
    }
    /* Bytes of the failed copy could yet land on those of the fragments, so the token goes first. */
    incoming->accepted = incoming->copied = false;
    incoming->obstacle =
        incoming->obstacle ?: "the sender's copy was refused or failed; query its endpoint for why";
    if (incoming->exposure)
        exposure_end(incoming->exposure);
    else
        incoming_unexposed(incoming);
    return true;
}

void incoming_accept(struct incoming *incoming, struct accept_record *record, uint32_t bytes)
{
    record->header.kind = RECORD_ACCEPT;
    record->header.id = incoming->id;
    record->bytes = incoming->expected;
    incoming->accepted = true;
    incoming->copied = record->regions;
    outbox_note(incoming->arrival.peer, record, bytes);
    advance(incoming, 0);
}

static bool is_worth_a_copy(const struct incoming *incoming)
{
    const struct payload *payload = &incoming->receive->payload;
    if ((incoming->arrival.flags & RECORD_FROM_GPU) || payload_on_gpu(payload))
        return incoming->expected >= GPU_COPY_MIN;
    return !incoming->arrival.peer->pair->on_this_node && incoming->expected >= HOST_COPY_MIN;
}

static void take_over_shadow(struct incoming *incoming)
{
    const struct payload *payload = &incoming->receive->payload;
    if (payload_on_gpu(payload) && incoming->room) {
        deliver_to_gpu(incoming);
        return;
    }
    payload_write(payload, 0, incoming->shadow, MIN(incoming->got, incoming->room));
    free(incoming->shadow);
    incoming->shadow = NULL;
}

void incoming_match(struct incoming *incoming, struct receive *receive)
{
    receive_describe(receive, &incoming->arrival);
    receive->incoming = incoming;
    receive->endpoint->unfinished++;
    incoming->receive = receive;
    incoming->room = MIN(incoming->arrival.bytes, receive->payload.bytes);
    if (incoming->failure || incoming->accepted) {
        if (incoming->shadow && !incoming->failure)
            take_over_shadow(incoming);
        incoming_settle(incoming);
        return;
    }
    incoming->expected = incoming->room;
    if (!is_worth_a_copy(incoming))
        incoming_accept(incoming, &(struct accept_record){0}, sizeof(struct accept_record));
    else if ((incoming->arrival.flags & RECORD_FRAGMENTS_ONLY) || receive->payload.count > ACCEPT_REGIONS_MAX)
        incoming_fall_back(incoming, TOO_MANY_BUFFERS);
    else if (!(incoming->exposure = exposure_begin(incoming)))
        incoming_fall_back(incoming, cause_text(CAUSE_NO_MEMORY));
}

static struct incoming *incoming_new(const struct arrival *arrival, bool with_shadow)
{
    struct incoming *incoming = malloc(sizeof(*incoming));
    if (!incoming)
        return NULL;
    *incoming = (struct incoming){.arrival = *arrival,
                                  .accepted = arrival->kind != RECORD_OFFER,
                                  .expected = arrival->bytes,
                                  .room = arrival->bytes};
    if (with_shadow && !(incoming->shadow = malloc(arrival->bytes))) {
        free(incoming);
        return NULL;
    }
    arrival->peer->users++;
    return incoming;
}

bool incoming_begin(const struct arrival *arrival, uint32_t id)
{
    struct peer *peer = arrival->peer;
    bool is_expected = match_receive(&peer->endpoint->posted, &arrival->entry.key);
    struct incoming *incoming = incoming_new(arrival, arrival->kind == RECORD_PUSH && !is_expected);
    if (!incoming)
        return false;
    incoming->id = id;
    HASH_ADD(hh, peer->incoming, id, sizeof(id), incoming);
    if (!(incoming->listed = incoming->hh.tbl)) {
        incoming_free(incoming);
        return false;
    }
    if (is_expected) {
        arrival_release_credit(arrival);
        incoming_match(incoming, receives_take(peer->endpoint, &arrival->entry.key));
    } else {
        arrival_keep(&incoming->arrival);
    }
    return true;
}

void incoming_take_whole(struct receive *receive, const struct arrival *arrival, const void *bytes)
{
    struct incoming *incoming = incoming_new(arrival, true);
    if (!incoming) {
        receive_fail(receive, arrival->peer, CAUSE_NO_MEMORY);
        return;
    }
    memcpy(incoming->shadow, bytes, arrival->bytes);
    incoming->got = arrival->bytes;
    incoming_match(incoming, receive);
}
