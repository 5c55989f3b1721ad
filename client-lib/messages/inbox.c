#include "client-lib/messages/inbox.h"

#include "client-lib/messages/departure.h"
#include "client-lib/messages/incoming.h"
#include "client-lib/messages/outbox.h"
#include "client-lib/messages/pipe.h"

#define BYTES_EACH_TURN PAIR_RING_BYTES

enum verdict {
    TAKEN,
    TAKEN_LAST, /* it has used up the posted receives, so the program gets a turn to post more */
    NO_MEMORY,  /* it stays for the next turn */
    NONSENSE,
    OTHER_VERSION,
};

/* The sender can still change a record, so whatever is checked is copied out of it first. */
struct record {
    struct record_header header;
    const uint8_t *start;
    uint32_t bytes;
};

static inline struct arrival arrival_of(struct peer *peer, struct record_header header, uint64_t tag)
{
    return (struct arrival){.entry.key = {peer->number, tag, GPURDMA_EXACT_TAG, header.topic},
                            .peer = peer,
                            .tag = tag,
                            .session = peer->session,
                            .kind = header.kind,
                            .flags = header.flags};
}

static enum verdict keep_whole(const struct arrival *arrival, const void *bytes)
{
    struct arrival *kept = malloc(sizeof(*kept) + arrival->bytes);
    if (!kept) {
        arrival->peer->accounts[CREDIT_BYTES].taken -= arrival->bytes + WHOLE_OVERHEAD;
        return NO_MEMORY;
    }
    *kept = *arrival;
    copy_bytes(kept + 1, bytes, arrival->bytes);
    kept->peer->users++;
    arrival_keep(kept);
    return TAKEN;
}

static __attribute__((noinline)) enum verdict match_whole(struct peer *peer, struct record_header header,
                                                          uint64_t tag, uint64_t data, const void *start,
                                                          uint64_t bytes)
{
    struct arrival arrival = arrival_of(peer, header, tag);
    arrival.data = data;
    arrival.bytes = bytes;
    if (!credit_take(peer, CREDIT_BYTES, bytes + WHOLE_OVERHEAD))
        return NONSENSE;
    struct receive *receive = receives_take(peer->endpoint, &arrival.entry.key);
    if (!receive)
        return keep_whole(&arrival, start);
    credit_release(peer, CREDIT_BYTES, bytes + WHOLE_OVERHEAD);
    receive_whole(receive, &arrival, start);
    return peer->endpoint->posted.count ? TAKEN : TAKEN_LAST;
}

/* Mostly the oldest receive matches, and has room in one host buffer. */
static inline enum verdict take_whole(struct peer *peer, struct record record)
{
    gpurdma_endpoint *endpoint = peer->endpoint;
    bool has_data = record.header.flags & RECORD_HAS_DATA;
    uint32_t lead = sizeof(struct whole_record) + (has_data ? sizeof(uint64_t) : 0);
    if (unlikely(record.bytes < lead))
        return NONSENSE;
    const struct whole_record *whole = (const struct whole_record *)record.start;
    uint64_t tag = __atomic_load_n(&whole->tag, __ATOMIC_RELAXED);
    uint64_t data = has_data ? *(const uint64_t *)(whole + 1) : 0, bytes = record.bytes - lead;
    struct receive *receive = list_first(&endpoint->posted.entries, struct receive, entry.link);
    struct match_key key = {peer->number, tag, GPURDMA_EXACT_TAG, record.header.topic};
    peer->heard = true;
    if (unlikely(!receive || !keys_match(&receive->entry.key, &key) || bytes > receive->payload.bytes ||
                 receive->payload.segments || payload_on_gpu(&receive->payload)))
        return match_whole(peer, record.header, tag, data, record.start + lead, bytes);
    if (unlikely(!credit_pass(peer, CREDIT_BYTES, bytes + WHOLE_OVERHEAD)))
        return NONSENSE;
    local_prefetch(receive->entry.link.next);
    receive_unpost(endpoint, receive);
    copy_bytes(receive->payload.address, record.start + lead, bytes);
    struct local *local = receive_local(receive);
    local->peer = key.peer;
    local->tag = tag;
    local->data = data;
    local->bytes = local->message_bytes = bytes;
    local->flags = has_data ? GPURDMA_HAS_DATA : 0;
    local_end(endpoint->progress, local, CAUSE_NONE);
    return endpoint->posted.count ? TAKEN : TAKEN_LAST;
}

/* A later version may have made the record longer. */
static bool copy_out(void *to, size_t bytes, struct record record)
{
    if (record.bytes < bytes)
        return false;
    memcpy(to, record.start, bytes);
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    return true;
}

static enum verdict take_envelope(struct peer *peer, struct record record)
{
    struct envelope_record envelope;
    if (!copy_out(&envelope, sizeof(envelope), record) || envelope.bytes > INT64_MAX ||
        incoming_find(peer, record.header.id))
        return NONSENSE;
    bool pushed = record.header.kind == RECORD_PUSH;
    enum credit kind = pushed ? CREDIT_BYTES : CREDIT_OFFERS;
    uint64_t cost = pushed ? envelope.bytes + PUSH_OVERHEAD : 1;
    if ((pushed && !envelope.bytes) || !credit_take(peer, kind, cost))
        return NONSENSE;
    struct arrival arrival = arrival_of(peer, record.header, envelope.tag);
    arrival.data = envelope.data;
    arrival.bytes = envelope.bytes;
    peer->heard = true;
    if (incoming_begin(&arrival, record.header.id))
        return TAKEN;
    peer->accounts[kind].taken -= cost;
    return NO_MEMORY;
}

/* Here and below, a record for an unknown message has crossed that message's end. */
static enum verdict take_bytes(struct peer *peer, struct record record)
{
    struct incoming *incoming = incoming_find(peer, record.header.id);
    if (!incoming)
        return TAKEN;
    bool sound = record.header.kind != RECORD_FRAGMENT
                     ? incoming_take_outcome(incoming, record.header.kind == RECORD_PLACED)
                     : incoming_take_fragment(incoming, record.start + sizeof(record.header),
                                              record.bytes - sizeof(record.header));
    return !sound ? NONSENSE : peer->incoming || peer->endpoint->posted.count ? TAKEN : TAKEN_LAST;
}

static enum verdict take_accept(struct peer *peer, struct record record)
{
    struct accept_room room;
    if (record.bytes < sizeof(room.record) || record.bytes > sizeof(room))
        return NONSENSE;
    copy_out(&room, record.bytes, record);
    struct departure *departure = departure_find(peer, record.header.id);
    return !departure || departure_accept(departure, &room.record, record.bytes) ? TAKEN : NONSENSE;
}

/* The other side's cause, as this side's program should hear of it. */
static enum cause cause_from_afar(uint64_t cause)
{
    if (cause == CAUSE_DAEMON_LOST || (cause < CAUSE_COUNT && cause_status((unsigned)cause) == -EHOSTUNREACH))
        return CAUSE_PEER_CRASHED;
    return cause == CAUSE_GPU_FAILED ? CAUSE_GPU_FAILED : CAUSE_MESSAGE_ABANDONED;
}

static enum verdict take_stop(struct peer *peer, struct record record)
{
    struct stop_record stop;
    if (!copy_out(&stop, sizeof(stop), record))
        return NONSENSE;
    bool by_sender = record.header.kind == RECORD_WITHDRAW;
    struct incoming *incoming = by_sender ? incoming_find(peer, record.header.id) : NULL;
    struct departure *departure = by_sender ? NULL : departure_find(peer, record.header.id);
    if (incoming)
        incoming_fail(incoming, cause_from_afar(stop.cause), false);
    if (departure)
        departure_fail(departure, cause_from_afar(stop.cause), false);
    else if (!by_sender)
        sends_take_refusal(peer, record.header.id, cause_from_afar(stop.cause));
    return TAKEN;
}

static enum verdict take_credit(struct peer *peer, struct record record)
{
    struct credit_record credit;
    if (!copy_out(&credit, sizeof(credit), record))
        return NONSENSE;
    if (credit.oldest_version > MESSAGES_VERSION || credit.newest_version < MESSAGES_VERSION)
        return OTHER_VERSION;
    for (unsigned kind = 0; kind < CREDIT_KINDS; kind++)
        peer->allowances[kind].limit = MAX(peer->allowances[kind].limit, credit.limits[kind]);
    peer->greeted = true;
    return TAKEN;
}

static enum verdict take_pipe(struct peer *peer, struct record record)
{
    uint32_t bytes = record.bytes - sizeof(record.header);
    if (!pipe_prepare(peer))
        return NO_MEMORY;
    return pipe_take(peer, record.start + sizeof(record.header), bytes) ? TAKEN : NONSENSE;
}

static __attribute__((noinline)) enum verdict take_other(struct peer *peer, struct record record)
{
    switch (record.header.kind) {
    case RECORD_CREDIT:
        return take_credit(peer, record);
    case RECORD_PUSH:
    case RECORD_OFFER:
        return take_envelope(peer, record);
    case RECORD_ACCEPT:
        return take_accept(peer, record);
    case RECORD_FRAGMENT:
    case RECORD_PLACED:
    case RECORD_UNPLACED:
        return take_bytes(peer, record);
    case RECORD_WITHDRAW:
    case RECORD_REFUSE:
        return take_stop(peer, record);
    case RECORD_PIPE:
        return take_pipe(peer, record);
    default:
        return NONSENSE;
    }
}

static inline enum verdict take(struct peer *peer, const void *start, uint32_t bytes)
{
    struct record record = {.start = start, .bytes = bytes};
    if (unlikely(bytes < sizeof(record.header)))
        return NONSENSE;
    uint64_t word = __atomic_load_n((const uint64_t *)start, __ATOMIC_RELAXED);
    memcpy(&record.header, &word, sizeof(word));
    return likely(record.header.kind == RECORD_WHOLE) ? take_whole(peer, record) : take_other(peer, record);
}

enum cause inbox_read(struct peer *peer)
{
    struct pair *pair = peer->pair;
    uint64_t end = pair->in.position + BYTES_EACH_TURN;
    enum verdict verdict = TAKEN;
    const void *start;
    for (uint32_t bytes; verdict == TAKEN && pair->in.position < end && (start = pair_peek(pair, &bytes));) {
        verdict = take(peer, start, bytes);
        if (likely(verdict <= TAKEN_LAST))
            pair_consume(pair, bytes);
    }
    return verdict == NONSENSE ? CAUSE_PROTOCOL : verdict == OTHER_VERSION ? CAUSE_VERSION : CAUSE_NONE;
}
