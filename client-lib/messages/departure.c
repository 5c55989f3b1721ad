#include "client-lib/messages/departure.h"

#include "client-lib/messages/outbox.h"
#include "client-lib/messages/placement.h"
#include "client-lib/messages/thresholds.h"

struct departure *departure_find(struct peer *peer, uint32_t id)
{
    struct departure *departure;
    HASH_FIND(hh, peer->departures, &id, sizeof(id), departure);
    return departure;
}

static void delist(struct departure *departure)
{
    struct peer *peer = departure->send->peer;
    HASH_DELETE(hh, peer->departures, departure); // NOLINT(clang-analyzer-core.NullDereference)
    list_remove(&departure->link);
}

static struct send *dissolve(struct departure *departure)
{
    struct send *send = departure->send;
    send->departure = NULL;
    endpoint_finished_one(send->peer->endpoint);
    free(departure->fetch.shadow);
    free(departure);
    return send;
}

static void end_if_quiet(struct departure *departure)
{
    if (departure->placement || ferry_job_is_busy(&departure->fetch))
        return;
    struct peer *peer = departure->send->peer;
    enum cause cause = departure->failure;
    send_end(dissolve(departure), cause);
    peer_unuse(peer);
}

void departure_fail(struct departure *departure, enum cause cause, bool tell_receiver)
{
    if (departure->failure)
        return;
    struct send *send = departure->send;
    departure->failure = cause;
    delist(departure);
    if (tell_receiver)
        outbox_stop(send->peer, RECORD_WITHDRAW, departure->id, cause);
    /* An empty message's receive needs no more than the envelope. */
    if (send->payload.bytes == 0)
        send_local(send)->flags |= GPURDMA_OUTCOME_UNKNOWN;
    ferry_stop(&departure->fetch);
    if (departure->placement)
        placement_stop(departure->placement);
    end_if_quiet(departure);
}

void departure_cancel_unless(struct peer *peer, bool (*is_spared)(const struct send *send))
{
    for (struct departure *departure = peer->departures, *next; departure; departure = next) {
        next = departure->hh.next;
        if (!is_spared(departure->send))
            departure_fail(departure, CAUSE_CANCELLED, true);
    }
}

static void finish(struct departure *departure, uint64_t position)
{
    struct peer *peer = departure->send->peer;
    bool urgent = departure->wanted > PUSH_MAX;
    departure->send->id = departure->id;
    delist(departure);
    send_written(dissolve(departure), position, urgent);
    peer_unuse(peer);
}

static void join_streams(struct departure *departure)
{
    if (list_empty(&departure->link))
        list_append(&departure->send->peer->streams, &departure->link);
}

static void after_fetch(struct ferry_job *job)
{
    struct departure *departure = container_of(job, struct departure, fetch);
    if (departure->failure) {
        end_if_quiet(departure);
    } else if (job->failed) {
        departure_fail(departure, CAUSE_GPU_FAILED, true);
    } else {
        join_streams(departure);
        outbox_pump(departure->send->peer);
    }
}

/* It may end the send. */
static void stream(struct departure *departure)
{
    struct send *send = departure->send;
    departure->state = DEPARTURE_STREAMING;
    if (!payload_on_gpu(&send->payload)) {
        join_streams(departure);
        return;
    }
    uint8_t *shadow = malloc(departure->wanted);
    if (!shadow) {
        departure_fail(departure, CAUSE_NO_MEMORY, true);
        return;
    }
    departure->fetch = (struct ferry_job){
        .payload = &send->payload, .shadow = shadow, .bytes = departure->wanted, .moved = after_fetch};
    ferry_allow(&send->peer->endpoint->ferry, &departure->fetch, departure->wanted);
}

static struct departure *departure_new(struct send *send)
{
    struct peer *peer = send->peer;
    struct departure *departure = malloc(sizeof(*departure));
    if (!departure)
        return NULL;
    while (++peer->next_id == 0 || departure_find(peer, peer->next_id))
        continue;
    *departure = (struct departure){.id = peer->next_id, .send = send, .wanted = send->payload.bytes};
    list_init(&departure->link);
    HASH_ADD(hh, peer->departures, id, sizeof(departure->id), departure);
    if (!departure->hh.tbl) {
        free(departure);
        return NULL;
    }
    list_remove(&send->link);
    send->departure = departure;
    peer->users++;
    peer->endpoint->unfinished++;
    return departure;
}

static uint8_t envelope_flags(const struct send *send)
{
    return (send->options.flags & GPURDMA_WITH_DATA ? RECORD_HAS_DATA : 0) |
           (payload_on_gpu(&send->payload) ? RECORD_FROM_GPU : 0) |
           (send->payload.count > ACCEPT_REGIONS_MAX ? RECORD_FRAGMENTS_ONLY : 0);
}

bool departure_begin(struct send *send, bool pushed)
{
    struct peer *peer = send->peer;
    struct envelope_record *record = pair_reserve(peer->pair, sizeof(*record));
    if (!record)
        return false;
    struct departure *departure = departure_new(send);
    if (!departure) {
        send_end(send, CAUSE_NO_MEMORY);
        return true;
    }
    const struct local *local = send_local(send);
    uint8_t flags = envelope_flags(send);
    *record = (struct envelope_record){
        {pushed ? RECORD_PUSH : RECORD_OFFER, flags, send->options.topic, 0, departure->id},
        local->tag,
        flags & RECORD_HAS_DATA ? local->data : 0,
        send->payload.bytes};
    pair_commit(peer->pair, sizeof(*record));
    if (pushed) {
        peer->allowances[CREDIT_BYTES].used += send->payload.bytes + PUSH_OVERHEAD;
        stream(departure);
    } else {
        peer->allowances[CREDIT_OFFERS].used++;
    }
    return true;
}

bool departure_write_next(struct peer *peer)
{
    struct departure *departure = list_first(&peer->streams, struct departure, link);
    if (!departure)
        return false;
    const uint8_t *shadow = departure->fetch.shadow;
    bool placed = departure->state == DEPARTURE_PLACED;
    uint64_t ready = shadow ? departure->fetch.done : departure->wanted;
    uint32_t bytes = (uint32_t)MIN(ready - departure->sent,
                                   peer->pair->on_this_node ? FRAGMENT_BYTES : FAR_FRAGMENT_BYTES);
    struct record_header *header = pair_reserve(peer->pair, sizeof(*header) + bytes);
    if (!header)
        return false;
    *header = (struct record_header){.kind = placed ? RECORD_PLACED : RECORD_FRAGMENT, .id = departure->id};
    if (shadow)
        memcpy(header + 1, shadow + departure->sent, bytes);
    else
        payload_read(&departure->send->payload, departure->sent, header + 1, bytes);
    uint64_t position = pair_commit(peer->pair, sizeof(*header) + bytes);
    pair_flush(peer->pair);
    departure->sent += bytes;
    if (departure->sent == departure->wanted)
        finish(departure, position);
    else if (departure->sent == ready)
        list_remove(&departure->link);
    return true;
}

bool departure_accept(struct departure *departure, const struct accept_record *record, uint32_t bytes)
{
    struct peer *peer = departure->send->peer;
    struct local *local = send_local(departure->send);
    if (departure->state != DEPARTURE_OFFERED || record->bytes > departure->wanted ||
        (record->regions && !placement_is_sound(record, bytes)))
        return false;
    departure->wanted = record->bytes;
    if (!record->bytes) {
        delist(departure);
        send_end(dissolve(departure), CAUSE_NONE);
        peer_unuse(peer);
    } else if (record->regions) {
        departure->state = DEPARTURE_COPYING;
        placement_begin(departure, record);
    } else {
        if ((record->header.flags & RECORD_FELL_BACK) && !(local->flags & GPURDMA_FELL_BACK))
            endpoint_fall_back(peer->endpoint, local,
                               departure->send->payload.count > ACCEPT_REGIONS_MAX
                                   ? TOO_MANY_BUFFERS
                                   : "the receiver could not take a copy; query its endpoint for why");
        stream(departure);
    }
    return true;
}

/* Returns whether the send goes on. */
static bool outlives_placement(struct departure *departure)
{
    departure->placement = NULL;
    if (!departure->failure)
        return true;
    end_if_quiet(departure);
    return false;
}

void departure_placed(struct departure *departure)
{
    struct peer *peer = departure->send->peer;
    if (!outlives_placement(departure))
        return;
    peer->endpoint->info.copied++;
    departure->state = DEPARTURE_PLACED;
    departure->sent = departure->wanted;
    join_streams(departure);
    outbox_pump(peer);
}

void departure_fall_back(struct departure *departure, const char *why)
{
    struct peer *peer = departure->send->peer;
    if (!outlives_placement(departure))
        return;
    endpoint_fall_back(peer->endpoint, send_local(departure->send), why);
    departure->state = DEPARTURE_OFFERED;
    outbox_note(peer, &(struct record_header){.kind = RECORD_UNPLACED, .id = departure->id},
                sizeof(struct record_header));
}

void departure_lost(struct departure *departure, enum cause cause)
{
    if (outlives_placement(departure))
        departure_fail(departure, cause, true);
}
