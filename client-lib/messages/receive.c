#include "client-lib/messages/receive.h"

#include <inttypes.h>

#include "client-lib/messages/incoming.h"
#include "client-lib/messages/outbox.h"
#include "client-lib/sized.h"
#include "client-lib/streams/streams.h"

/* Messages outlast their senders, so with this many budgets left behind, no new sender is let in. */
#define ORPHANED_BUDGETS_MAX 16

void receive_truncated(struct receive *receive, const struct peer *peer)
{
    struct local *local = receive_local(receive);
    char name[ADDRESS_TEXT_MAX];
    local_fail(receive->endpoint->progress, local, CAUSE_TRUNCATED,
               "a message from %s has %" PRIu64 " bytes, of which its buffer took %" PRIu64
               "; probe for the size first",
               address_describe(&peer->address, name), local->message_bytes, local->bytes);
}

void receive_fail(struct receive *receive, const struct peer *peer, enum cause cause)
{
    payload_free(&receive->payload);
    if (peer)
        peer_fail(peer, receive_local(receive), cause, "receive from");
    else
        local_end(receive->endpoint->progress, receive_local(receive), cause);
}

static void fail_posted(struct receive *receive, enum cause cause)
{
    receive_unpost(receive->endpoint, receive);
    receive_fail(receive, receive->from, cause);
}

static void cancel_receive(struct local *local, enum cause cause)
{
    struct receive *receive = (struct receive *)local->room;
    if (receive->incoming)
        incoming_cancel(receive->incoming, cause);
    else
        fail_posted(receive, cause);
}

const struct payload *receive_buffers(const struct local *local)
{
    return local->cancel == cancel_receive ? &((const struct receive *)local->room)->payload : NULL;
}

void receives_fail(struct peer *peer, enum cause cause)
{
    incoming_fail_all(peer, cause);
    list_for_each (struct receive, receive, &peer->endpoint->posted.entries, entry.link) {
        if (!peer->posted)
            return;
        if (receive->from == peer)
            fail_posted(receive, cause);
    }
}

void receives_cancel_posted(gpurdma_endpoint *endpoint)
{
    list_for_each (struct receive, receive, &endpoint->posted.entries, entry.link)
        fail_posted(receive, CAUSE_CANCELLED);
}

static uint64_t kept_bytes(const struct arrival *arrival)
{
    return arrival->kind == RECORD_OFFER ? 0 : arrival->bytes;
}

void arrival_keep(struct arrival *arrival)
{
    gpurdma_endpoint *endpoint = arrival->peer->endpoint;
    match_append(&endpoint->unmatched, &arrival->entry);
    endpoint->info.waiting_bytes += kept_bytes(arrival);
    progress_announce(endpoint->progress); /* to probes */
}

static void set_orphaned(gpurdma_endpoint *endpoint, uint64_t orphaned)
{
    endpoint->orphaned = orphaned;
    port_set_full(endpoint->port, orphaned >= ORPHANED_BUDGETS_MAX * endpoint->budgets[CREDIT_BYTES]);
}

void arrivals_orphan(struct peer *peer)
{
    const struct account *account = &peer->accounts[CREDIT_BYTES];
    set_orphaned(peer->endpoint, peer->endpoint->orphaned + account->taken - account->released);
}

void arrival_release_credit(const struct arrival *arrival)
{
    struct peer *peer = arrival->peer;
    bool offered = arrival->kind == RECORD_OFFER;
    uint64_t cost =
        offered ? 1 : arrival->bytes + (arrival->kind == RECORD_WHOLE ? WHOLE_OVERHEAD : PUSH_OVERHEAD);
    if (arrival->session == peer->session)
        credit_release(peer, offered ? CREDIT_OFFERS : CREDIT_BYTES, cost);
    else if (!offered)
        set_orphaned(peer->endpoint, peer->endpoint->orphaned - cost);
}

void arrival_withdraw(struct arrival *arrival)
{
    gpurdma_endpoint *endpoint = arrival->peer->endpoint;
    match_remove(arrival->claimed ? &endpoint->claimed : &endpoint->unmatched, &arrival->entry);
    endpoint->info.waiting_bytes -= kept_bytes(arrival);
    arrival_release_credit(arrival);
}

static void arrival_free(struct arrival *arrival)
{
    if (arrival->kind != RECORD_WHOLE) {
        incoming_free(incoming_of(arrival));
        return;
    }
    peer_unuse(arrival->peer);
    free(arrival);
}

void arrivals_free(gpurdma_endpoint *endpoint)
{
    struct match_queue *queues[] = {&endpoint->unmatched, &endpoint->claimed};
    for (size_t i = 0; i < ARRAY_SIZE(queues); i++) {
        list_for_each (struct arrival, arrival, &queues[i]->entries, entry.link) {
            arrival_withdraw(arrival);
            arrival_free(arrival);
        }
    }
}

static __attribute__((noinline)) void take_arrival(struct receive *receive, struct arrival *arrival)
{
    struct peer *peer = arrival->peer;
    arrival_withdraw(arrival);
    if (arrival->kind == RECORD_WHOLE) {
        receive_whole(receive, arrival, arrival + 1);
        arrival_free(arrival);
    } else {
        incoming_match(incoming_of(arrival), receive);
    }
    if (unlikely(peer->credit_due))
        outbox_pump(peer);
}

static inline __attribute__((always_inline)) int
begin_receive(gpurdma_endpoint *endpoint, const struct payload *payload, const struct gpurdma_copy_opts *opts,
              gpurdma_request *request, struct receive **receive)
{
    struct local *local;
    int status = local_begin(endpoint->progress, opts, request, cancel_receive, &local);
    if (unlikely(status < 0))
        return status;
    *receive = (struct receive *)local->room;
    (*receive)->payload = *payload;
    (*receive)->endpoint = endpoint;
    (*receive)->incoming = NULL;
    (*receive)->drops = false;
    if (request)
        *request = local->id;
    return 0;
}

/* Contact is made even with a peer that has sent nothing, or its death would go unnoticed. */
static inline int find_source(gpurdma_endpoint *endpoint, gpurdma_peer from, struct peer **peer)
{
    *peer = NULL;
    if (from == GPURDMA_ANY_PEER)
        return 0;
    if (unlikely(!(*peer = peers_find(&endpoint->peers, from))))
        return peers_refuse(&endpoint->peers, from);
    return likely((*peer)->pair) ? 0 : peer_connect(*peer);
}

static inline __attribute__((always_inline)) int post(gpurdma_endpoint *endpoint, const struct match_key *key,
                                                      const struct payload *payload,
                                                      const struct gpurdma_copy_opts *opts,
                                                      gpurdma_request *request)
{
    struct peer *from;
    struct receive *receive;
    int status = find_source(endpoint, key->peer, &from);
    if (likely(status >= 0))
        status = begin_receive(endpoint, payload, opts, request, &receive);
    if (unlikely(status < 0))
        return status;
    struct match_entry *waiting =
        endpoint->unmatched.count
            ? match_message(&endpoint->unmatched,
                            &(struct match_key){key->peer, key->tag, key->mask, key->topic})
            : NULL;
    if (waiting) {
        take_arrival(receive, container_of(waiting, struct arrival, entry));
    } else if (from && unlikely(from->gone)) {
        receive_fail(receive, from, from->trouble);
    } else {
        receive->entry.key = *key;
        receive->from = from;
        if (from)
            from->posted++;
        match_append(&endpoint->posted, &receive->entry);
    }
    return 0;
}

static inline __attribute__((always_inline)) int
receive_into(gpurdma_endpoint *endpoint, struct match_key key, const struct payload *payload,
             const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    struct gpurdma_copy_opts room;
    int status = opts ? endpoint_read_options(endpoint, &opts, &room) : 0;
    if (likely(status == 0)) {
        key.topic = opts ? (uint8_t)opts->topic : 0;
        progress_lock(endpoint->progress);
        status = post(endpoint, &key, payload, opts, request);
        progress_unlock(endpoint->progress);
    }
    if (unlikely(status < 0))
        payload_free(payload);
    return status;
}

int gpurdma_recv(gpurdma_endpoint *endpoint, gpurdma_peer from, uint64_t tag, uint64_t mask, void *buffer,
                 size_t bytes, const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    struct payload payload;
    int status = endpoint_check(endpoint);
    if (unlikely(status == 0 && opts_on_stream(opts)))
        return message_on_stream(endpoint->client,
                                 (struct stream_message){STREAM_RECV, endpoint, from, tag, mask},
                                 &(struct gpurdma_range){buffer, bytes}, 1, opts, request);
    if (likely(status == 0))
        status = payload_of(&payload, buffer, bytes);
    if (unlikely(status < 0))
        return status;
    return receive_into(endpoint, (struct match_key){from, tag, mask, 0}, &payload, opts, request);
}

int gpurdma_recvv(gpurdma_endpoint *endpoint, gpurdma_peer from, uint64_t tag, uint64_t mask,
                  const struct gpurdma_range *buffers, size_t count, const struct gpurdma_copy_opts *opts,
                  gpurdma_request *request)
{
    if (count == 1 && buffers)
        return gpurdma_recv(endpoint, from, tag, mask, buffers->address, buffers->size, opts, request);
    struct payload payload;
    int status = endpoint_check(endpoint);
    if (unlikely(status == 0 && opts_on_stream(opts)))
        return message_on_stream(endpoint->client,
                                 (struct stream_message){STREAM_RECV, endpoint, from, tag, mask}, buffers,
                                 count, opts, request);
    if (status == 0)
        status = payload_of_vector(&payload, buffers, count);
    if (status < 0)
        return status;
    return receive_into(endpoint, (struct match_key){from, tag, mask, 0}, &payload, opts, request);
}

static struct match_key claim_key(uint64_t claim)
{
    return (struct match_key){.tag = claim, .mask = GPURDMA_EXACT_TAG};
}

static int take_claimed(gpurdma_endpoint *endpoint, uint64_t claim, const struct payload *payload, bool drop,
                        const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    struct match_key key = claim_key(claim);
    struct match_entry *entry = match_message(&endpoint->claimed, &key);
    if (!entry)
        return fail(-EINVAL,
                    "claim %" PRIu64 " is received already, or is not this endpoint's; receive each once",
                    claim);
    struct receive *receive;
    int status = begin_receive(endpoint, payload, opts, request, &receive);
    if (status < 0)
        return status;
    receive->drops = drop;
    take_arrival(receive, container_of(entry, struct arrival, entry));
    return 0;
}

int gpurdma_recv_claimed(gpurdma_endpoint *endpoint, uint64_t claim, const struct gpurdma_range *buffers,
                         size_t count, const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    struct gpurdma_copy_opts room;
    struct payload payload;
    int status = endpoint_check(endpoint);
    if (unlikely(status == 0 && opts_on_stream(opts)))
        return message_on_stream(endpoint->client,
                                 (struct stream_message){STREAM_RECV_CLAIMED, endpoint, 0, claim, 0}, buffers,
                                 count, opts, request);
    if (status == 0)
        status = endpoint_read_options(endpoint, &opts, &room);
    if (status == 0)
        status = payload_of_vector(&payload, buffers, count);
    if (status != 0)
        return status;
    progress_lock(endpoint->progress);
    status = take_claimed(endpoint, claim, &payload, count == 0, opts, request);
    progress_unlock(endpoint->progress);
    if (status < 0)
        payload_free(&payload);
    return status;
}

struct probe {
    gpurdma_endpoint *endpoint;
    struct match_key key;
    bool claim, begun;
    uint32_t troubles; /* the peer's when the probe began */
    int status;
    struct gpurdma_envelope envelope;
};

static uint64_t claim_arrival(gpurdma_endpoint *endpoint, struct arrival *arrival)
{
    uint64_t claim = arrival->entry.serial;
    match_remove(&endpoint->unmatched, &arrival->entry);
    arrival->claimed = true;
    arrival->entry.key = claim_key(claim);
    match_append(&endpoint->claimed, &arrival->entry);
    return claim;
}

static bool probe_has_failed(struct probe *probe)
{
    struct peer *from = peers_find(&probe->endpoint->peers, probe->key.peer);
    if (from && (from->gone || (probe->begun && from->troubles != probe->troubles)))
        probe->status = peer_fail_call(from, from->trouble, "probe of");
    else
        probe->status = find_source(probe->endpoint, probe->key.peer, &from);
    probe->troubles = from ? from->troubles : 0;
    probe->begun = true;
    return probe->status < 0;
}

static bool probe_is_over(void *argument)
{
    struct probe *probe = argument;
    struct match_entry *entry = match_message(&probe->endpoint->unmatched, &probe->key);
    if (!entry)
        return probe_has_failed(probe);
    struct arrival *arrival = container_of(entry, struct arrival, entry);
    probe->envelope =
        (struct gpurdma_envelope){.peer = arrival->peer->number,
                                  .tag = arrival->tag,
                                  .data = arrival->data,
                                  .bytes = arrival->bytes,
                                  .flags = arrival->flags & RECORD_HAS_DATA ? GPURDMA_HAS_DATA : 0,
                                  .claim = probe->claim ? claim_arrival(probe->endpoint, arrival) : 0};
    return true;
}

int gpurdma_probe(gpurdma_endpoint *endpoint, gpurdma_peer from, uint64_t tag, uint64_t mask, unsigned topic,
                  unsigned flags, int timeout_ms, struct gpurdma_envelope *envelope)
{
    int status = endpoint_check(endpoint);
    if (status == 0)
        status = envelope ? sized_check(envelope, "gpurdma_envelope") : fail_null("envelope");
    if (status < 0)
        return status;
    if (flags & ~(unsigned)GPURDMA_PROBE_CLAIM)
        return fail(-EINVAL, "the flags %#x are unknown; pass 0 or GPURDMA_PROBE_CLAIM", flags);
    if (topic > UINT8_MAX)
        return fail(-EINVAL, "the topic %u is too high; use 0 to %d", topic, UINT8_MAX);
    struct probe probe = {.endpoint = endpoint, .key = {from, tag, mask, (uint8_t)topic}, .claim = flags};
    if (!progress_await(endpoint->progress, timeout_ms, probe_is_over, &probe)) {
        error_point("no such message has come; probe again, or for longer");
        return -ENOMSG;
    }
    if (probe.status == 0)
        sized_write(envelope, envelope->size, &probe.envelope, sizeof(probe.envelope));
    return probe.status;
}
