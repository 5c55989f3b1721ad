/* What a transfer needs before its first chunk: regions, a lane, a plan, a flow, and extents that fit. */
#include <unistd.h>

#include "daemon/control/client.h"
#include "daemon/engine/flow.h"
#include "daemon/peers/link.h"

static enum cause resolve_side(struct node *node, struct side *side, unsigned access)
{
    if (!side->handle)
        return CAUSE_NONE;
    struct region *region;
    enum cause cause = handle_resolve(node, side->handle, access, &region);
    if (cause || region == side->region)
        return cause;
    region_unref(side->region);
    side->region = region_ref(region);
    return CAUSE_NONE;
}

/* A refusal outranks a wait. */
static enum cause graver(enum cause a, enum cause b)
{
    return a && (a != CAUSE_RETRY || !b) ? a : b;
}

static enum cause resolve_sides(struct transfer *transfer)
{
    struct node *node = transfer->client->node;
    const struct ring_request *request = &transfer->request;
    unsigned word_access = request->op == RING_ATOMIC ? ACCESS_READ | ACCESS_WRITE : ACCESS_WRITE;
    enum cause cause = resolve_side(node, &transfer->src, request->op == RING_COPY ? ACCESS_READ : 0);
    cause = graver(cause, resolve_side(node, &transfer->dst, ACCESS_WRITE));
    return graver(cause, resolve_side(node, &transfer->word, word_access));
}

static const struct grant *grant_of(const struct side *side)
{
    return side->handle ? side->handle->grant : NULL;
}

static struct link *link_of(const struct side *side)
{
    return grant_of(side) ? grant_of(side)->link : NULL;
}

/* The grant whose owner is the other party to the transfer, or NULL if it stays within one client. */
static const struct grant *counterpart(const struct transfer *transfer)
{
    if (link_of(&transfer->src) || (grant_of(&transfer->src) && !grant_of(&transfer->dst)))
        return grant_of(&transfer->src);
    return grant_of(&transfer->dst) ? grant_of(&transfer->dst) : grant_of(&transfer->word);
}

/* The lease is the counterpart's, and guards the sides that it owns. They are entered once here, so that a
 * closed lease stops the copy before its first byte. */
static enum cause apply_lease(struct transfer *transfer, struct side *side, const struct grant *other)
{
    const struct grant *grant = grant_of(side);
    bool guarded =
        other ? grant && grant->link == other->link && grant->owner == other->owner : !!side->handle;
    side->lease = guarded ? transfer->request.lease : 0;
    if (!side->lease || side->region->remote)
        return CAUSE_NONE;
    const struct lease *lease = lease_find(side->region->client, side->lease);
    return lease && !lease->gate.closed ? CAUSE_NONE : CAUSE_LEASE_CLOSED;
}

static struct link_rail *first_paired_rail(struct link *link)
{
    for (unsigned rail = 0; rail < link->node->rail_count; rail++)
        if (link->rails[rail].paired)
            return &link->rails[rail];
    return NULL;
}

static bool takes_work(const struct link *link)
{
    return !link || (link->state == LINK_UP && !link->probing && !link->ledger.peer_stopping);
}

static enum cause plan_data(struct transfer *transfer)
{
    const struct ring_request *request = &transfer->request;
    const struct side *remote = transfer->src.region->remote ? &transfer->src : &transfer->dst;
    struct link *link = link_of(remote);
    if (!takes_work(link))
        return CAUSE_RETRY;
    struct link_rail *rail = link ? first_paired_rail(link) : NULL;
    struct plan_query query = {.src = transfer->src.region,
                               .dst = transfer->dst.region,
                               .size = request->size,
                               .networks = CHANNEL_TCP | (rail ? CHANNEL_VERBS : 0),
                               .require = request->require_channels,
                               .avoid = request->avoid_channels};
    enum cause cause = plan_copy(&query, &transfer->plan);
    if (cause || !link)
        return cause;
    bool verbs = rail && transfer->plan.middle == &verbs_channel;
    bool windowed = remote == &transfer->src ? transfer->plan.before : transfer->plan.after;
    transfer->lane = verbs ? &rail->lanes[request->priority] : &link->tcp[request->priority];
    transfer->lease_pending = verbs && !windowed && remote->lease;
    return transfer->lane->up ? CAUSE_NONE : CAUSE_RETRY;
}

/* Only a request that moves no bytes holds its word to the required channels. */
static enum cause plan_word(struct transfer *transfer)
{
    const struct ring_request *request = &transfer->request;
    const struct region *region = transfer->word.region;
    if (!range_fits(request->word_offset, sizeof(uint64_t), region->size))
        return CAUSE_RANGE;
    if (!region_is_word(region, request->word_offset))
        return CAUSE_BAD_WORD;

    struct link *link = link_of(&transfer->word);
    const struct channel *channel = region->ways & WAY_SHARED ? &memcpy_channel : &staged_channel;
    if (link) {
        if (!takes_work(link))
            return CAUSE_RETRY;
        struct link_rail *rail = first_paired_rail(link);
        bool verbs =
            rail && !(request->avoid_channels & CHANNEL_VERBS) && !(request->require_channels & CHANNEL_TCP);
        channel = verbs ? &verbs_channel : &tcp_channel;
        transfer->word_lane = verbs ? &rail->lanes[request->priority] : &link->tcp[request->priority];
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

enum cause transfer_admit(struct transfer *transfer)
{
    if (transfer->request.op == RING_CLOSE_LEASE)
        return await_lease_closing(transfer);
    enum cause cause = resolve_sides(transfer);
    if (cause)
        return cause;
    if (transfer->request.op == RING_WATCH)
        return CAUSE_RETRY; /* until it is aborted */

    const struct grant *other = counterpart(transfer);
    if ((cause = apply_lease(transfer, &transfer->src, other)) ||
        (cause = apply_lease(transfer, &transfer->dst, other)) ||
        (cause = apply_lease(transfer, &transfer->word, other)))
        return cause;
    if (transfer->word_pending && (cause = plan_word(transfer)))
        return cause;
    if (transfer->next < transfer->request.size && (cause = plan_data(transfer)))
        return cause;
    transfer->checked = false;
    transfer->flow = flow_get(transfer->client, other);
    return transfer->flow ? CAUSE_NONE : CAUSE_NO_MEMORY;
}

static enum cause fetch_layout(struct transfer *transfer, struct side *side, uint32_t bytes)
{
    uint64_t size = transfer->request.size;
    if (bytes > sizeof(uint64_t) + layout_bytes(LAYOUT_LIST, LAYOUT_ENTRIES_MAX))
        return CAUSE_TOO_BIG;
    /* No entry is empty, so a longer layout would only serve to take the daemon's memory. */
    if (bytes > sizeof(uint64_t) + layout_bytes(LAYOUT_LIST, MIN(size, LAYOUT_ENTRIES_MAX)))
        return size ? CAUSE_INVALID : CAUSE_NONE;
    if (!(side->encoded = malloc(bytes)))
        return CAUSE_NO_MEMORY;
    if (pread(transfer->client->intake.arena, side->encoded, bytes, (off_t)side->extent.position) != bytes)
        return CAUSE_INVALID;
    return extent_decode(side->encoded, bytes, size, side->region->size, &side->extent);
}

static enum cause check_side(struct transfer *transfer, struct side *side, uint32_t layout_bytes)
{
    if (layout_bytes && !side->encoded)
        return fetch_layout(transfer, side, layout_bytes);
    return extent_check(side->extent, transfer->request.size, side->region->size);
}

enum cause transfer_check(struct transfer *transfer)
{
    struct side *src = &transfer->src, *dst = &transfer->dst;
    transfer->checked = true;
    if (transfer->request.op != RING_COPY)
        return CAUSE_NONE;
    if (transfer->batch) {
        src->extent = (struct extent){transfer->batch->src, 0};
        dst->extent = (struct extent){transfer->batch->dst, 0};
    }
    enum cause cause;
    if ((cause = check_side(transfer, src, transfer->request.src_layout_bytes)) ||
        (cause = check_side(transfer, dst, transfer->request.dst_layout_bytes)))
        return cause;
    if (src->region != dst->region || !transfer->request.size)
        return CAUSE_NONE;
    return extents_overlap(0, src->extent, 0, dst->extent, transfer->request.size);
}
