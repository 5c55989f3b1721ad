#include "daemon/remote/serve.h"

#include "daemon/memory/bounds.h"
#include "daemon/pairs/pairs.h"
#include "daemon/peers/link.h"
#include "daemon/remote/atomics.h"
#include "daemon/remote/holder.h"

enum cause serve_find_region(struct lane *lane, const struct frame_target *call, unsigned access,
                             struct target *target)
{
    *target = (struct target){.lease = call->lease};
    enum cause cause = grant_lookup(lane->link->node, &call->grant, &target->grant);
    /* A peer calls only on grants that it has resolved in this session, so there is nothing to wait for. */
    if (cause)
        return cause == CAUSE_RETRY ? CAUSE_UNKNOWN_GRANT : cause;
    if ((cause = grant_member(target->grant, call->member, access, &target->place.region)) || !call->lease)
        return cause;
    struct lease *lease = lease_find(target->grant->client, call->lease);
    if (!lease || lease->gate.closed)
        return CAUSE_LEASE_CLOSED;
    return holder_add(lane->link, &lease->gate, NULL, lease->id);
}

enum cause serve_find_extent(struct lane *lane, const struct frame_target *call, unsigned access,
                             struct target *target)
{
    enum cause cause = serve_find_region(lane, call, access, target);
    if (cause)
        return cause;
    if (!call->frame.size || call->frame.size > WIRE_CHUNK_MAX ||
        call->frame.length - sizeof(*call) > EXTENT_BYTES_MAX)
        return CAUSE_INVALID;
    cause = extent_decode(call + 1, call->frame.length - sizeof(*call), call->frame.size,
                          target->place.region->size, &target->place.extent);
    return cause
               ?: bounds_check(target->grant->members[call->member].bounds, target->place.extent,
                               call->frame.size);
}

enum cause serve_enter(struct lane *lane, const struct frame_target *call, unsigned access,
                       struct place *place, struct pass *pass)
{
    struct node *node = lane->link->node;
    node->engine.active_at[lane->priority] = node->now;
    struct target target = {0};
    enum cause cause;
    if (call->window)
        cause = window_find_place(lane, call, access, &target.place) ? CAUSE_NONE : CAUSE_INVALID;
    else
        cause = serve_find_extent(lane, call, access, &target);
    if (cause)
        return cause;
    if (!(target.place.region->ways & WAY_SHARED))
        return CAUSE_NO_PATH;
    *place = target.place;
    return pass_enter(pass, place->region, target.grant, target.lease);
}

bool serve_call(struct lane *lane, const struct frame *frame)
{
    if (frame->type == FRAME_PAIRS)
        return pairs_receive(lane, frame);
    if (frame->length < sizeof(struct frame_target))
        return false;
    const struct frame_target *call = (const struct frame_target *)frame;
    struct target target;
    switch (frame->type) {
    case FRAME_OPEN_READ:
    case FRAME_OPEN_WRITE:
    case FRAME_OPEN_RELAY:
        window_open(lane, call);
        return true;
    case FRAME_COMMIT:
        return window_commit(lane, call);
    case FRAME_DROP:
        return window_drop(lane, call->window);
    case FRAME_SYNC:
        window_sync(lane, call);
        return true;
    case FRAME_FORWARD:
        return errand_forward(lane, call);
    case FRAME_RELAY:
        return errand_relay(lane, call);
    case FRAME_ATOMIC:
        return frame->length >= sizeof(struct frame_atomic) &&
               atomics_serve(lane, (const struct frame_atomic *)frame);
    case FRAME_CHECK_LEASE:
        lane_answer(lane, frame->call, serve_find_region(lane, call, 0, &target));
        return true;
    default:
        return false;
    }
}
