/* A peer's entries. Its daemon passes on positions that its client can falsify, so nonsense in them ends the
 * pair, never the connection. */
#include "daemon/pairs/mirror.h"

static void time_round_trip(struct mirror *mirror)
{
    struct trunk *trunk = mirror->trunk;
    if (trunk->timed != mirror || mirror->delivered < trunk->timed_position)
        return;
    uint64_t taken = trunk->link->node->now - trunk->timed_at;
    trunk->round_trip = trunk->round_trip ? MIN(trunk->round_trip, taken) : taken;
    trunk->timed = NULL;
}

/* How our direction stands. Returns whether that is news. */
static bool take_standing(struct mirror *mirror, const struct pair_entry *entry)
{
    struct trunk *trunk = mirror->trunk;
    bool delivers = entry->arrived > mirror->delivered, credits = entry->consumed > mirror->their_consumed;
    if (delivers) {
        trunk->in_flight -= MIN(entry->arrived, mirror->sent) - mirror->delivered;
        mirror->delivered = entry->arrived;
        mirror->sent = MAX(mirror->sent, mirror->delivered);
        shared_store(&mirror->words->mirror.delivered, mirror->delivered);
        time_round_trip(mirror);
        if (!list_empty(&trunk->due))
            engine_defer(trunk->link->node, &trunk->flushing);
    }
    if (credits) {
        mirror->their_consumed = entry->consumed;
        shared_store(&mirror->words->rings[RING_OUT].consumed, entry->consumed);
    }
    return delivers || credits;
}

/* What has come before is skipped. After a gap nothing is taken: the sender will repeat it. */
static bool take_bytes(struct mirror *mirror, const struct pair_entry *entry)
{
    uint64_t skipped = mirror->arrived - entry->position;
    if (entry->position > mirror->arrived || skipped >= entry->bytes)
        return false;
    const uint8_t *bytes = (const uint8_t *)(entry + 1) + skipped;
    uint64_t count = entry->bytes - skipped, offset = mirror->arrived % PAIR_RING_BYTES;
    uint64_t first = MIN(count, PAIR_RING_BYTES - offset);
    memcpy(mirror_ring(mirror, RING_IN) + offset, bytes, first);
    memcpy(mirror_ring(mirror, RING_IN), bytes + first, count - first);
    mirror->arrived += count;
    mirror->port->node->counters.pair_bytes_received += count;
    shared_store(&mirror->words->rings[RING_IN].written, mirror->arrived);
    return true;
}

static bool makes_sense(const struct mirror *mirror, const struct pair_entry *entry)
{
    return entry->arrived <= mirror->written && entry->consumed <= entry->arrived &&
           (entry->arrived | entry->position) % 8 == 0 &&
           (!entry->bytes || range_fits(entry->position, entry->bytes, mirror->consumed + PAIR_RING_BYTES));
}

/* What is on its way will never be acknowledged, and must not count against the link's other pairs. */
static void stop_sending(struct mirror *mirror)
{
    mirror->unwanted = true;
    trunk_rewind(mirror);
    engine_defer(mirror->port->node, &mirror->trunk->flushing);
}

static void take_entry(struct mirror *mirror, const struct pair_entry *entry)
{
    struct port *port = mirror->port;
    if (!makes_sense(mirror, entry)) {
        mirror_close(mirror, CAUSE_PROTOCOL);
        return;
    }
    bool news = take_standing(mirror, entry);
    if (port_takes_bytes(port)) {
        news |= take_bytes(mirror, entry);
        if (entry->flags & ENTRY_URGENT) {
            mirror->must_tell = true;
            trunk_schedule(mirror);
        } else if (entry->bytes) {
            trunk_owe(mirror);
        }
    }
    if (entry->flags & ENTRY_CLOSED)
        stop_sending(mirror);
    if (news) {
        engine_got_answer(port->node);
        port_announce(port, mirror->slot);
    }
    if (!port->client && (mirror->delivered == mirror->written || mirror->unwanted))
        mirror_close(mirror, CAUSE_ENDPOINT_GONE);
}

static struct mirror *find_by_handle(struct link *link, uint64_t handle)
{
    struct mirror *mirror;
    HASH_FIND(in_handles, link->node->pairs->by_handle, &handle, sizeof(handle), mirror);
    return mirror && mirror->trunk->link == link ? mirror : NULL;
}

/* Also in a port that lingers. */
static struct mirror *find_by_addresses(struct node *node, const struct pair_opening *opening)
{
    struct port *port;
    struct mirror *mirror = NULL;
    HASH_FIND(hh, node->pairs->by_id, &opening->to.endpoint, sizeof(opening->to.endpoint), port);
    if (port && address_equal(&port->address, &opening->to))
        HASH_FIND(in_addresses, port->by_address, &opening->from, sizeof(opening->from), mirror);
    return mirror;
}

static uint64_t arrived_before_end(const struct pairs *pairs, const struct pair_opening *opening)
{
    for (size_t i = 0; opening->to_nonce && i < MIN(pairs->ended_count, ENDED_PAIRS_KEPT); i++)
        if (pairs->ended[i].nonce == opening->to_nonce && pairs->ended[i].their_nonce == opening->from_nonce)
            return pairs->ended[i].arrived;
    return 0;
}

static void answer_with_end(struct lane *lane, const struct pair_opening *opening, enum cause cause)
{
    struct pair_opening end = {{ENTRY_END, .cause = (uint16_t)cause, .handle = opening->from_handle,
                                .arrived = arrived_before_end(lane->link->node->pairs, opening)},
                               .from = opening->to,
                               .to = opening->from};
    send_entry(lane, &end.entry, sizeof(end));
}

static void knock(struct lane *lane, const struct pair_opening *opening)
{
    struct port *port = NULL;
    enum cause cause = port_find(lane->link->node, &opening->to, &port);
    if (!cause && !opening->to_nonce)
        port->knocks += port_tell(port, &(struct note){NOTE_KNOCK, .address = opening->from}, NULL, 0);
    else if (cause != CAUSE_RETRY)
        answer_with_end(lane, opening, cause ?: CAUSE_PAIR_LOST);
}

static void take_opening(struct lane *lane, const struct pair_opening *opening)
{
    struct mirror *mirror = find_by_addresses(lane->link->node, opening);
    if (!mirror) {
        knock(lane, opening);
    } else if (opening->to_nonce && opening->to_nonce != mirror->nonce) { /* theirs is of an earlier pair */
        answer_with_end(lane, opening, CAUSE_PAIR_LOST);
    } else if (mirror->their_nonce && mirror->their_nonce != opening->from_nonce) { /* ours is */
        mirror_end(mirror, CAUSE_ENDPOINT_GONE);
    } else {
        mirror->their_nonce = opening->from_nonce;
        shared_store(&mirror->words->mirror.their_nonce, opening->from_nonce);
        if (mirror->their_handle != opening->from_handle)
            trunk_rewind(mirror);
        mirror->their_handle = opening->from_handle;
        mirror->must_open |= opening->entry.handle != mirror->handle;
        trunk_schedule(mirror);
        take_entry(mirror, &opening->entry);
    }
}

static void take_end(struct link *link, const struct pair_opening *end)
{
    const struct pair_entry *entry = &end->entry;
    struct mirror *mirror =
        entry->handle ? find_by_handle(link, entry->handle) : find_by_addresses(link->node, end);
    if (!mirror ||
        (!entry->handle && mirror->their_nonce != (entry->kind == ENTRY_END ? end->from_nonce : 0)))
        return;
    if (makes_sense(mirror, entry))
        take_standing(mirror, entry);
    mirror_end(mirror, entry->cause && entry->cause != CAUSE_RETRY ? entry->cause : CAUSE_ENDPOINT_GONE);
}

static bool take_addressed(struct lane *lane, const struct pair_opening *opening)
{
    unsigned kind = opening->entry.kind;
    if (opening->entry.bytes || (kind != ENTRY_OPEN && kind != ENTRY_END && kind != ENTRY_REFUSAL))
        return false;
    /* A daemon vouches for the addresses of its own node only. */
    if (!address_is_on(&opening->from, &lane->link->id))
        return false;
    if (kind != ENTRY_OPEN)
        take_end(lane->link, opening);
    else if (address_verify(&opening->from) == CAUSE_NONE)
        take_opening(lane, opening);
    return true;
}

bool pairs_receive(struct lane *lane, const struct frame *frame)
{
    lane->link->node->counters.pair_frames_received++;
    for (size_t at = sizeof(*frame), size; at < frame->length; at += size) {
        const struct pair_entry *entry = (const void *)((const uint8_t *)frame + at);
        if (frame->length - at < sizeof(*entry))
            return false;
        size = entry->kind == ENTRY_BYTES ? sizeof(*entry) + entry->bytes : sizeof(struct pair_opening);
        if (size % 8 || size > frame->length - at)
            return false;
        struct mirror *mirror = entry->kind == ENTRY_BYTES ? find_by_handle(lane->link, entry->handle) : NULL;
        lane_count(lane, 0, entry->bytes);
        if (mirror)
            take_entry(mirror, entry);
        else if (entry->kind != ENTRY_BYTES && !take_addressed(lane, (const struct pair_opening *)entry))
            return false;
    }
    return true;
}
