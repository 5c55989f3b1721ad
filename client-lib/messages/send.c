#include "client-lib/messages/send.h"

#include "client-lib/messages/departure.h"
#include "client-lib/messages/outbox.h"
#include "client-lib/messages/prefetch.h"
#include "client-lib/messages/thresholds.h"
#include "client-lib/streams/streams.h"

#define DOUBTS_MAX 255

_Static_assert(GPURDMA_CARRIED_MAX <= WHOLE_MAX && GPURDMA_BUFFERED_MAX <= WHOLE_MAX,
               "one record holds them");

static inline void send_succeed(struct progress *progress, struct send *send)
{
    struct local *local = send_local(send);
    payload_free(&send->payload);
    local->message_bytes = send->payload.bytes;
    if (!send->carried)
        local->bytes = send->payload.bytes;
    local_end(progress, local, CAUSE_NONE);
}

void send_end(struct send *send, enum cause cause)
{
    struct local *local = send_local(send);
    struct progress *progress = send->peer->endpoint->progress;
    list_remove(&send->link);
    if (unlikely(send->prefetch) && !prefetch_abandon(send, cause))
        return;
    if (likely(!cause)) {
        send_succeed(progress, send);
        return;
    }
    payload_free(&send->payload);
    local->message_bytes = send->payload.bytes;
    if (send->position || send->carried)
        local->flags |= GPURDMA_OUTCOME_UNKNOWN;
    peer_fail(send->peer, local, cause, "send to");
}

static void cancel_send(struct local *local, enum cause cause)
{
    struct send *send = (struct send *)local->room;
    struct peer *peer = send->peer;
    if (send->departure) {
        departure_fail(send->departure, cause, true);
        return;
    }
    if (send->position)
        cause = send->position <= pair_delivered(peer->pair) ? CAUSE_NONE : cause;
    send_end(send, cause);
    if (!list_empty(&peer->queue))
        outbox_pump(peer); /* the next may need less than this one did */
}

const struct payload *send_buffers(const struct local *local)
{
    const struct send *send = (const struct send *)local->room;
    return local->cancel == cancel_send && !send->position ? &send->payload : NULL;
}

static inline void await_delivery(struct send *send, uint64_t position)
{
    struct peer *peer = send->peer;
    send->position = position;
    list_append(&peer->delivering, &send->link);
    peer->chatty = peer->heard && !peer->doubts;
    peer->doubts -= peer->doubts > 0;
    peer->heard = false;
    if (list_empty(&peer->unconfirmed))
        list_append(&peer->endpoint->unconfirmed, &peer->unconfirmed);
    progress_rouse(peer->endpoint->progress);
}

/* Whether a send whose last record ends here has succeeded. */
static inline bool is_sent(struct peer *peer, uint64_t position, unsigned flags)
{
    if (position <= peer->pair->delivered)
        return true;
    if (flags & GPURDMA_BUFFERED)
        peer->promised = position;
    return flags & GPURDMA_BUFFERED;
}

void send_written(struct send *send, uint64_t position, bool urgent)
{
    struct peer *peer = send->peer;
    list_remove(&send->link);
    if (is_sent(peer, position, send->options.flags)) {
        send_end(send, CAUSE_NONE);
        return;
    }
    await_delivery(send, position);
    peer->chatty &= !urgent;
}

/* Waiting in vain for an answer costs a few round trips, so it is tried ever more seldom. */
static void learn_from_delivery(struct peer *peer)
{
    peer->chatty = false;
    peer->doubts = peer->heard ? 0 : peer->next_doubts;
    peer->next_doubts = peer->heard ? 0 : (uint8_t)MIN(2 * peer->next_doubts + 1, DOUBTS_MAX);
}

void sends_confirm(struct peer *peer)
{
    uint64_t delivered = pair_delivered(peer->pair);
    list_for_each (struct send, send, &peer->delivering, link) {
        if (send->position > delivered)
            return;
        local_prefetch(send->link.next);
        list_remove(&send->link);
        send_succeed(peer->endpoint->progress, send);
    }
    list_remove(&peer->unconfirmed);
    if (peer->chatty)
        learn_from_delivery(peer);
}

/* A message that has come without the word has crossed ours, and is no answer. */
void sends_urge(gpurdma_endpoint *endpoint)
{
    list_for_each (struct peer, peer, &endpoint->unconfirmed, unconfirmed) {
        if (peer->chatty && !peer->heard)
            continue;
        peer->chatty = false;
        list_remove(&peer->unconfirmed);
        pair_urge(peer->pair);
    }
}

void sends_take_refusal(struct peer *peer, uint32_t id, enum cause cause)
{
    list_for_each (struct send, send, &peer->delivering, link) {
        if (id && send->id == id) {
            send_end(send, cause);
            return;
        }
    }
}

void sends_fail(struct peer *peer, enum cause cause)
{
    list_for_each (struct send, send, &peer->delivering, link)
        send_end(send, cause);
    list_remove(&peer->unconfirmed);
    while (peer->departures)
        departure_fail(peer->departures, cause, true);
    list_for_each (struct send, send, &peer->queue, link)
        send_end(send, cause);
}

static bool is_worth_flushing(const struct send *send)
{
    return ((send->options.flags & GPURDMA_BUFFERED) || send->carried) &&
           !(send->options.flags & GPURDMA_UNTIL_MATCHED) && send->payload.bytes <= PUSH_MAX;
}

bool sends_wind_down(struct peer *peer)
{
    if (!peer->pair)
        return true;
    list_for_each (struct send, send, &peer->queue, link)
        if (!is_worth_flushing(send))
            send_end(send, CAUSE_CANCELLED);
    departure_cancel_unless(peer, is_worth_flushing);
    outbox_pump(peer);
    bool delivered =
        list_empty(&peer->delivering) && MAX(peer->promised, peer->piped) <= pair_delivered(peer->pair);
    if (!delivered)
        pair_urge(peer->pair);
    return delivered && list_empty(&peer->queue) && !peer->departures;
}

static inline bool can_go_whole(const struct peer *peer, const struct payload *payload, unsigned flags)
{
    return payload->bytes <= WHOLE_MAX && !payload_on_gpu(payload) && !(flags & GPURDMA_UNTIL_MATCHED) &&
           payload->bytes + WHOLE_OVERHEAD <= credit_left(peer, CREDIT_BYTES);
}

static inline uint32_t whole_bytes(const struct payload *payload, unsigned flags)
{
    return (uint32_t)(sizeof(struct whole_record) + (flags & GPURDMA_WITH_DATA ? sizeof(uint64_t) : 0) +
                      payload->bytes);
}

/* Returns the record's end. */
static inline __attribute__((always_inline)) uint64_t
write_whole(struct peer *peer, struct whole_record *record, const struct payload *payload,
            struct send_options options, uint64_t tag, uint64_t data)
{
    bool has_data = options.flags & GPURDMA_WITH_DATA;
    uint64_t *rest = (uint64_t *)(record + 1);
    *record = (struct whole_record){{RECORD_WHOLE, has_data ? RECORD_HAS_DATA : 0, options.topic, 0, 0}, tag};
    if (has_data)
        *rest++ = data;
    payload_read(payload, 0, rest, payload->bytes);
    uint64_t position = pair_commit(peer->pair, whole_bytes(payload, options.flags));
    peer->allowances[CREDIT_BYTES].used += payload->bytes + WHOLE_OVERHEAD;
    return position;
}

enum outcome { BEGUN, NO_ROOM, NO_CREDIT, NOT_FETCHED };

static enum outcome begin(struct peer *peer, struct send *send)
{
    const struct payload *payload = &send->payload;
    unsigned flags = send->options.flags;
    if (send->prefetch)
        return NOT_FETCHED;
    if (can_go_whole(peer, payload, flags)) {
        struct whole_record *record = pair_reserve(peer->pair, whole_bytes(payload, flags));
        if (!record)
            return NO_ROOM;
        const struct local *local = send_local(send);
        send_written(send, write_whole(peer, record, payload, send->options, local->tag, local->data), false);
        return BEGUN;
    }
    bool eager = payload->bytes <= PUSH_MAX && !(flags & GPURDMA_UNTIL_MATCHED);
    bool pushed = eager && payload->bytes + PUSH_OVERHEAD <= credit_left(peer, CREDIT_BYTES);
    /* An offer waits for its receive, which an eager message must not do just for being early. */
    if (!pushed && ((eager && !peer->greeted) || !credit_left(peer, CREDIT_OFFERS)))
        return NO_CREDIT;
    return departure_begin(send, pushed) ? BEGUN : NO_ROOM;
}

bool sends_write(struct peer *peer)
{
    enum outcome outcome = BEGUN;
    for (struct send *send; outcome == BEGUN && (send = list_first(&peer->queue, struct send, link));)
        outcome = begin(peer, send);
    return outcome != NO_ROOM;
}

static inline struct send *make_send(struct local *local, struct peer *peer, const struct payload *payload,
                                     struct send_options options)
{
    struct send *send = (struct send *)local->room;
    *send = (struct send){.peer = peer, .payload = *payload, .options = options};
    return send;
}

static void enqueue(struct send *send)
{
    struct peer *peer = send->peer;
    bool first = list_empty(&peer->queue);
    list_append(&peer->queue, &send->link);
    if (!peer->pair)
        send_end(send, peer->trouble ?: CAUSE_NO_MEMORY);
    else if (peer_take_gap(peer, GAP_SENDS))
        send_end(send, CAUSE_GAP);
    else if (payload_on_gpu(&send->payload) && send->payload.bytes <= WHOLE_MAX &&
             !(send->options.flags & GPURDMA_UNTIL_MATCHED) && prefetch_begin(send))
        return;
    else if (first)
        outbox_pump(peer);
}

void send_carried(struct local *local, struct peer *peer, const struct payload *payload,
                  struct send_options options)
{
    struct send *send = make_send(local, peer, payload, options);
    send->carried = true;
    local->cancel = cancel_send;
    peer_connect(peer);
    enqueue(send);
}

static inline void describe_request(struct local *local, const struct peer *peer, uint64_t tag,
                                    const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    local->peer = peer->number;
    local->tag = tag;
    local->data = opts ? opts->data : 0;
    if (request)
        *request = local->id;
}

/* Takes the payload. */
static int send_in_turn(struct peer *peer, uint64_t tag, struct payload *payload,
                        const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    struct send_options options = send_options_of(opts);
    struct local *local;
    int status = peer_connect(peer);
    if (status == 0 && (options.flags & GPURDMA_BUFFERED) && payload->bytes <= GPURDMA_BUFFERED_MAX &&
        !payload_on_gpu(payload))
        status = payload_own(payload);
    if (status == 0)
        status = local_begin(peer->endpoint->progress, opts, request, cancel_send, &local);
    if (status != 0)
        return status;
    describe_request(local, peer, tag, opts, request);
    enqueue(make_send(local, peer, payload, options));
    return 0;
}

/* Returns false if the message has to wait its turn. It is on its way before its request is made. */
static inline __attribute__((always_inline)) bool send_at_once(struct progress *progress, struct peer *peer,
                                                               uint64_t tag, const struct payload *payload,
                                                               const struct gpurdma_copy_opts *opts,
                                                               gpurdma_request *request)
{
    struct send_options options = send_options_of(opts);
    struct whole_record *record;
    if (unlikely(!peer->pair || peer->gaps & GAP_SENDS || !list_empty(&peer->queue) ||
                 !can_go_whole(peer, payload, options.flags) || !local_is_at_hand(progress, opts) ||
                 !(record = pair_reserve(peer->pair, whole_bytes(payload, options.flags)))))
        return false;
    uint64_t position = write_whole(peer, record, payload, options, tag, opts ? opts->data : 0);
    pair_flush(peer->pair);
    payload_free(payload);
    bool sent = is_sent(peer, position, options.flags);
    if (sent && !request)
        return true;
    struct local *local = local_take(progress, opts, request, cancel_send);
    describe_request(local, peer, tag, opts, request);
    if (sent) {
        local->bytes = local->message_bytes = payload->bytes;
        local_end(progress, local, CAUSE_NONE);
    } else {
        await_delivery(make_send(local, peer,
                                 &(struct payload){.bytes = payload->bytes, .device = GPURDMA_HOST}, options),
                       position);
    }
    return true;
}

static __attribute__((noinline)) int send_payload(gpurdma_endpoint *endpoint, gpurdma_peer to, uint64_t tag,
                                                  struct payload *payload,
                                                  const struct gpurdma_copy_opts *opts,
                                                  gpurdma_request *request)
{
    struct gpurdma_copy_opts room;
    int status = opts ? endpoint_read_options(endpoint, &opts, &room) : 0;
    if (likely(status == 0)) {
        progress_lock(endpoint->progress);
        struct peer *peer = peers_find(&endpoint->peers, to);
        if (unlikely(!peer))
            status = peers_refuse(&endpoint->peers, to);
        else if (!send_at_once(endpoint->progress, peer, tag, payload, opts, request))
            status = send_in_turn(peer, tag, payload, opts, request);
        progress_unlock(endpoint->progress);
    }
    if (unlikely(status < 0))
        payload_free(payload);
    return status;
}

/* The commonest send, for which most of the code folds away. */
static inline bool send_plainly(gpurdma_endpoint *endpoint, gpurdma_peer to, uint64_t tag, const void *buffer,
                                size_t bytes, gpurdma_request *request)
{
    struct progress *progress = endpoint->progress;
    struct payload payload = payload_in_host(buffer, bytes);
    progress_lock(progress);
    struct peer *peer = peers_find(&endpoint->peers, to);
    bool sent = likely(peer) && send_at_once(progress, peer, tag, &payload, NULL, request);
    progress_unlock(progress);
    return sent;
}

int gpurdma_send(gpurdma_endpoint *endpoint, gpurdma_peer to, uint64_t tag, const void *buffer, size_t bytes,
                 const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    struct payload payload;
    int status = endpoint_check(endpoint);
    if (likely(status == 0 && !opts && is_plainly_host_memory(buffer) &&
               send_plainly(endpoint, to, tag, buffer, bytes, request)))
        return 0;
    if (unlikely(status == 0 && opts_on_stream(opts)))
        return message_on_stream(endpoint->client, (struct stream_message){STREAM_SEND, endpoint, to, tag, 0},
                                 &(struct gpurdma_range){(void *)buffer, bytes}, 1, opts, request);
    if (likely(status == 0))
        status = payload_of(&payload, buffer, bytes);
    return unlikely(status < 0) ? status : send_payload(endpoint, to, tag, &payload, opts, request);
}

int gpurdma_sendv(gpurdma_endpoint *endpoint, gpurdma_peer to, uint64_t tag,
                  const struct gpurdma_range *buffers, size_t count, const struct gpurdma_copy_opts *opts,
                  gpurdma_request *request)
{
    if (count == 1 && buffers)
        return gpurdma_send(endpoint, to, tag, buffers->address, buffers->size, opts, request);
    struct payload payload;
    int status = endpoint_check(endpoint);
    if (unlikely(status == 0 && opts_on_stream(opts)))
        return message_on_stream(endpoint->client, (struct stream_message){STREAM_SEND, endpoint, to, tag, 0},
                                 buffers, count, opts, request);
    if (status == 0)
        status = payload_of_vector(&payload, buffers, count);
    return status < 0 ? status : send_payload(endpoint, to, tag, &payload, opts, request);
}
