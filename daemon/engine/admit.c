/* What a transfer needs before its first chunk: regions, a lane, a plan, a flow, and extents that fit. */
#include "daemon/control/client.h"
#include "daemon/engine/flow.h"
#include "daemon/engine/spread.h"
#include "daemon/peers/link.h"
#include "daemon/planner/stripes.h"
#include "daemon/remote/sweep.h"

#define FORWARDED_CHUNK_BYTES WIRE_CHUNK_MAX

static enum cause resolve_sides(struct transfer *transfer)
{
    struct node *node = transfer->client->node;
    const struct ring_request *request = &transfer->request;
    unsigned word_access = request->op == RING_ATOMIC ? ACCESS_READ | ACCESS_WRITE : ACCESS_WRITE;
    enum cause cause = side_resolve(node, &transfer->src, request->op == RING_COPY ? ACCESS_READ : 0);
    cause = graver_cause(cause, side_resolve(node, &transfer->dst, ACCESS_WRITE));
    return graver_cause(cause, side_resolve(node, &transfer->word, word_access));
}

/* The grant whose owner is the other party to the transfer, or NULL if it stays within one client. */
static const struct grant *counterpart(const struct transfer *transfer)
{
    if ((side_link(&transfer->src) && !side_link(&transfer->dst)) ||
        (side_grant(&transfer->src) && !side_grant(&transfer->dst)))
        return side_grant(&transfer->src);
    return side_grant(&transfer->dst) ? side_grant(&transfer->dst) : side_grant(&transfer->word);
}

/* The lease is the counterpart's, and guards the sides that it owns. They are entered once here, so that a
 * closed lease stops the copy before its first byte. */
static enum cause apply_lease(struct transfer *transfer, struct side *side, const struct grant *other)
{
    const struct grant *grant = side_grant(side);
    bool guarded =
        other ? grant && grant->link == other->link && grant->owner == other->owner : !!side->handle;
    side->lease = guarded ? transfer->request.lease : 0;
    if (!side->lease || side->region->remote)
        return CAUSE_NONE;
    const struct lease *lease = lease_find(side->region->client, side->lease);
    return lease && !lease->gate.closed ? CAUSE_NONE : CAUSE_LEASE_CLOSED;
}

/* The source's daemon plans and makes the copy, a chunk at a time. */
static enum cause plan_forwarding(struct transfer *transfer)
{
    struct link *link = side_link(&transfer->src);
    transfer->plan =
        (struct plan){.middle = &tcp_channel, .steps = {STEP_FORWARD}, .chunk_bytes = FORWARDED_CHUNK_BYTES};
    transfer->lane = link_lane(link, CHANNEL_TCP, transfer->request.priority);
    return link_networks(link) && transfer->lane->up ? CAUSE_NONE : CAUSE_RETRY;
}

static struct plan_query query_for(const struct transfer *transfer, unsigned networks)
{
    const struct ring_request *request = &transfer->request;
    const struct side *src = &transfer->src, *dst = &transfer->dst;
    bool relay = buffer_size(&transfer->riders);
    return (struct plan_query){
        .src = src->region,
        .dst = dst->region,
        .size = request->size,
        .src_piece_bytes =
            src->extent.layout ? extent_piece_bytes(src->extent, request->size) : request->size,
        .dst_piece_bytes =
            dst->extent.layout && !relay ? extent_piece_bytes(dst->extent, request->size) : request->size,
        .own_source = transfer_has_own_source(transfer),
        .dst_is_relay = relay,
        .networks = networks,
        .require = request->require_channels,
        .avoid = request->avoid_channels,
        .flags = request->copy_flags,
        .chunk_bytes = request->chunk_bytes};
}

static enum cause plan_data(struct transfer *transfer)
{
    const struct ring_request *request = &transfer->request;
    if (transfer->src.region->remote && transfer->dst.region->remote)
        return plan_forwarding(transfer);
    const struct side *remote = transfer->src.region->remote ? &transfer->src : &transfer->dst;
    struct link *link = side_link(remote);
    unsigned networks = link ? link_networks(link) : 0;
    if (link && !networks)
        return CAUSE_RETRY;
    struct plan_query query = query_for(transfer, networks);
    enum cause cause = plan_copy(transfer->client->node, &query, &transfer->plan);
    if (cause || !link)
        return cause;
    transfer->rail_count = (uint8_t)plan_stripe(&transfer->plan, &query, link, request->priority);
    if (query.dst_is_relay)
        transfer->plan.chunk_bytes = (uint32_t)request->size; /* its riders' extents are for the whole */
    bool windowed = remote == &transfer->src ? transfer->plan.before : transfer->plan.after;
    transfer->lane = link_lane(link, transfer->plan.middle->id, request->priority);
    transfer->lease_pending = transfer->plan.middle == &verbs_channel && !windowed && remote->lease;
    return transfer->lane->up ? CAUSE_NONE : CAUSE_RETRY;
}

/* Parts see to their own durability, and so does a member that has had its bytes moved by them. */
static enum cause plan_sync(struct transfer *transfer)
{
    const struct ring_request *request = &transfer->request;
    if (transfer->next == 0 && request->op == RING_COPY)
        transfer->sync_pending =
            (request->copy_flags & COPY_DURABLE) && (transfer->dst.region->ways & WAY_FILE);
    struct link *link = transfer->sync_pending ? side_link(&transfer->dst) : NULL;
    return !link || (link_networks(link) && link_lane(link, CHANNEL_TCP, request->priority)->up)
               ? CAUSE_NONE
               : CAUSE_RETRY;
}

static bool is_moved_in_parts(const struct transfer *transfer)
{
    return transfer->spread || (transfer->next == 0 && (transfer->src.spanned || transfer->dst.spanned));
}

static enum cause join_spread(struct transfer *transfer)
{
    if (!transfer->spread) {
        struct spread *spread = spread_new(transfer->client, 0);
        if (!spread)
            return CAUSE_NO_MEMORY;
        spread_add(spread, transfer);
    }
    return transfer_check(transfer);
}

/* Only a request that moves no bytes holds its word to the required channels. */
static enum cause plan_word(struct transfer *transfer)
{
    const struct ring_request *request = &transfer->request;
    const struct region *region = transfer->word.region;
    if (!range_fits(request->word_offset, sizeof(uint64_t), region->size) ||
        handle_bounds(transfer->word.handle).bytes)
        return CAUSE_RANGE;
    if (!region_is_word(region, request->word_offset))
        return CAUSE_BAD_WORD;

    struct link *link = side_link(&transfer->word);
    const struct channel *channel = region->ways & WAY_SHARED ? &memcpy_channel : &staged_channel;
    if (link) {
        unsigned networks = link_networks(link);
        if (!networks)
            return CAUSE_RETRY;
        bool verbs = (networks & ~request->avoid_channels & CHANNEL_VERBS) &&
                     !(request->require_channels & CHANNEL_TCP);
        channel = verbs ? &verbs_channel : &tcp_channel;
        transfer->word_lane = link_lane(link, channel->id, request->priority);
    }
    if (request->size)
        return CAUSE_NONE;
    transfer->plan.path = path_append(0, channel);
    bool allowed = !(request->avoid_channels & channel->id) && !(request->require_channels & ~channel->id);
    return allowed ? CAUSE_NONE : CAUSE_NO_PATH;
}

static enum cause await_lease_closing(struct transfer *transfer)
{
    struct lease *lease = lease_find(transfer->client, transfer->request.lease);
    if (!lease)
        return CAUSE_NONE;
    lease_close(lease);
    return CAUSE_RETRY;
}

static bool lacks_layouts(const struct transfer *transfer)
{
    const struct ring_request *request = &transfer->request;
    return request->size && ((request->src_layout_bytes && !transfer->src.blob) ||
                             (request->dst_layout_bytes && !transfer->dst.blob));
}

enum cause transfer_admit(struct transfer *transfer)
{
    if (transfer->request.op == RING_CLOSE_LEASE)
        return await_lease_closing(transfer);
    enum cause cause = resolve_sides(transfer);
    if (cause)
        return cause;
    if (transfer->request.op == RING_WATCH)
        return CAUSE_RETRY; /* until it is aborted */
    if ((cause = sweep_admit(transfer)))
        return cause;

    const struct grant *other = counterpart(transfer);
    if ((cause = apply_lease(transfer, &transfer->src, other)) ||
        (cause = apply_lease(transfer, &transfer->dst, other)) ||
        (cause = apply_lease(transfer, &transfer->word, other)))
        return cause;
    if (transfer->word_pending && (cause = plan_word(transfer)))
        return cause;
    if (is_moved_in_parts(transfer))
        return join_spread(transfer);
    /* The bounds are checked before planning looks at the pieces, unless the layouts have yet to be fetched.
     */
    transfer->checked = false;
    if (!lacks_layouts(transfer) && (cause = transfer_check(transfer)))
        return cause;
    if ((cause = plan_sync(transfer)) ||
        (transfer->next < transfer->request.size && (cause = plan_data(transfer))))
        return cause;
    transfer->flow = flow_get(transfer->client, other);
    return transfer->flow ? CAUSE_NONE : CAUSE_NO_MEMORY;
}

static enum cause check_side(struct transfer *transfer, struct side *side, uint32_t layout_bytes)
{
    uint64_t size = transfer->request.size;
    if (layout_bytes && !side->blob)
        return size ? side_fetch_layout(side, transfer->client, layout_bytes, size) : CAUSE_NONE;
    return side_check(side, size);
}

enum cause transfer_check(struct transfer *transfer)
{
    const struct ring_request *request = &transfer->request;
    struct side *src = &transfer->src, *dst = &transfer->dst;
    bool plan_again = lacks_layouts(transfer) && !transfer->spread;
    enum cause cause;
    transfer->checked = true;
    if (request->op != RING_COPY)
        return CAUSE_NONE;
    if ((cause = check_side(transfer, src, request->src_layout_bytes)) ||
        (cause = check_side(transfer, dst, request->dst_layout_bytes)))
        return cause;
    /* The library finds every overlap but that between two tokens for one region. It spoils only the copy's
     * own bytes, so it is looked for as far as that is quick. */
    if (src->region == dst->region && request->size && !src->spanned && !dst->spanned &&
        extents_overlap(0, src->extent, 0, dst->extent, request->size) == CAUSE_OVERLAP)
        return CAUSE_OVERLAP;
    return plan_again ? plan_data(transfer) : CAUSE_NONE;
}
