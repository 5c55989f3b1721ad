/* The parts that a spread's members on other nodes share.
 *
 * One part takes their next chunk to the node with the lowest id, which runs a spread of its own for them,
 * and so on down a chain. Rising ids keep chains from waiting for each other's staging in a circle. What a
 * relay fails to deliver is sent again directly, so a member fails only for reasons of its own. */
#include "daemon/control/client.h"
#include "daemon/engine/parts.h"
#include "daemon/memory/staging.h"
#include "daemon/peers/link.h"
#include "daemon/remote/destination.h"

#define RELAYED_PARTS 8U

/* Drops the riders whose next bytes stay on this node, cuts size to what all can take in one chunk, and
 * returns the destination of the rider on the node with the lowest id. */
static struct side choose_relay(struct spread *spread, uint64_t position, uint64_t *size)
{
    struct side relay = {0};
    for_each_member (index, spread->riding) {
        uint64_t fit = *size;
        struct side dst = side_section(&spread->members[index].transfer->dst, position, &fit);
        const struct link *link = side_link(&dst);
        if (!link) {
            spread->riding &= ~only_member(index);
            continue;
        }
        *size = extent_fit(dst.extent, fit);
        if (!relay.handle || memcmp(&link->id, &side_link(&relay)->id, sizeof(link->id)) < 0)
            relay = dst;
    }
    return relay;
}

static bool list_riders(struct spread *spread, uint64_t position, uint64_t size, struct buffer *list)
{
    list->head = list->tail = 0;
    for_each_member (index, spread->riding) {
        const struct transfer *member = spread->members[index].transfer;
        struct side dst = side_section(&member->dst, position, &size);
        if (!destination_encode(list, member, dst.handle, dst.extent, size))
            return false;
    }
    return true;
}

/* Returns false if the riders had better go their own ways. */
static bool start_relayed_part(struct spread *spread, const struct transfer *first)
{
    uint64_t position = first->next, size = first->request.size - position;
    struct side src = side_section(&first->src, position, &size);
    if (side_link(&src))
        return false;
    size = extent_fit(src.extent,
                      MIN(size, staging_slot_bytes(src.handle->own ? src.handle->own->ways : WAY_STAGED)));
    struct side relay = choose_relay(spread, position, &size);
    if (!relay.handle || __builtin_popcountll(spread->riding) < 2)
        return false;

    struct buffer riders = {0};
    bool listed;
    while ((listed = list_riders(spread, position, size, &riders)) && size > 1 &&
           buffer_size(&riders) > FRAME_LENGTH_MAX - sizeof(struct frame_target))
        size /= 2;
    /* A handle of its own, so that the part goes on for the others when that rider's is released. */
    relay.handle =
        listed && buffer_size(&riders) <= FRAME_LENGTH_MAX - sizeof(struct frame_target)
            ? handle_new_attached(&relay.handle->grant_id, relay.handle->grant, relay.handle->member)
            : NULL;
    struct part *part = relay.handle ? part_new(spread, spread->riding, position, size) : NULL;
    if (!part) {
        handle_unref(relay.handle);
        buffer_free(&riders);
        return false;
    }
    part->sent_for = spread->riding;
    spread->relayed_parts++;
    for_each_member (index, spread->riding) {
        spread->members[index].transfer->next += size;
        spread->members[index].shared_parts++;
    }
    struct order order = part_order(first, size);
    order.request.copy_flags &= COPY_PACK_SRC | COPY_NO_PACK_SRC;
    order.request.lease = 0;
    order.src = src;
    order.dst = relay;
    order.riders = riders;
    transfer_run(spread->client, &order, &part->errand);
    handle_unref(relay.handle);
    return true;
}

void relaying_start_parts(struct spread *spread)
{
    while (spread->riding && spread->relayed_parts < RELAYED_PARTS) {
        const struct transfer *first = spread->members[__builtin_ctzll(spread->riding)].transfer;
        if (first->next == first->request.size || !start_relayed_part(spread, first))
            spread->riding = 0;
    }
}

/* Bytes that may still land have to be swept first, which would end a relay's own errand. So a relay leaves
 * them to the source. */
static void send_directly(struct spread *spread, const struct part *part, uint64_t index)
{
    struct transfer *member = spread->members[index].transfer;
    bool may_land = part->result.flags & RING_OUTCOME_UNKNOWN;
    spread->client->node->counters.relay_bypasses++;
    if (may_land && spread->part_limit) {
        member->unknown = true;
        member_fail(member, part->position, CAUSE_DEADLINE);
    } else if (!part_start_own(spread, index, part->position, part->size, may_land ? RING_UNSETTLED : 0)) {
        member->unknown |= may_land;
    }
}

void relaying_end_part(struct spread *spread, const struct part *part, uint64_t index)
{
    struct transfer *member = spread->members[index].transfer;
    bool missed = part->result.value >> __builtin_popcountll(part->sent_for & (only_member(index) - 1)) & 1;
    spread->members[index].shared_parts--;
    if (!member->plan.path)
        member->plan.path = part->result.path;
    if (!part->result.cause && !missed)
        return;
    if (member->cause) {
        member->unknown |= part->result.flags & RING_OUTCOME_UNKNOWN;
        return;
    }
    /* If the relay itself has failed, only those on its node have to get off. */
    uint64_t size = part->size;
    struct side dst = side_section(&member->dst, part->position, &size);
    if (!part->result.cause || side_link(&dst)->state != LINK_UP || part->result.cause == CAUSE_NO_PATH)
        spread->riding &= ~only_member(index);
    send_directly(spread, part, index);
}
