#include "daemon/engine/spread.h"

#include <errno.h>

#include "daemon/control/client.h"
#include "daemon/memory/staging.h"
#include "daemon/peers/link.h"
#include "daemon/remote/destination.h"

#define PARTS_EACH_MEMBER 256U
#define PARTS_EACH_CLIENT 2048U /* past these, a member has one at a time */
#define RELAYED_PARTS 8U
#define GATHERING_LIMIT (100 * MILLISECOND) /* members that take longer to resolve go alone */

typedef uint64_t member_set;
#define for_each_member(index, set)                                                                          \
    for (member_set rest_ = (set), index; rest_ && ((index) = (member_set)__builtin_ctzll(rest_), true);     \
         rest_ &= rest_ - 1)

struct spread {
    struct client *client;
    uint64_t part_limit;
    member_set present, started, moving, riding;
    bool gathering;
    struct list parts, ended;
    unsigned relayed_parts;
    struct task running;
    struct timer gathering_timer;
    unsigned count;
    struct {
        struct transfer *transfer;
        unsigned own_parts, shared_parts;
    } members[RING_FAN_OUT_MAX];
};

struct part {
    struct errand errand;
    struct spread *spread;
    struct list link;
    uint64_t position, size;
    member_set members;   /* those that still care */
    member_set sent_for;  /* of a relayed part, else 0 */
    bool waits_to_repeat; /* it has no transfer: the bytes are sent when its quarantine ends */
    struct ring_result result;
    struct timer quarantine;
};

static member_set only(uint64_t index)
{
    return (member_set)1 << index;
}

static member_set set_of(const struct transfer *transfer)
{
    return only(transfer->member_index);
}

static void queue_ended(struct part *part)
{
    timer_clear(part->spread->client->node, &part->quarantine);
    list_remove(&part->link);
    list_append(&part->spread->ended, &part->link);
    engine_defer(part->spread->client->node, &part->spread->running);
}

static void end_quarantine(struct timer *timer)
{
    queue_ended(container_of(timer, struct part, quarantine));
}

/* A relay that has fallen silent may still hold the chunk. Its bytes are not sent again until the nodes
 * behind it have had the time to give it up too, or they could land after their request had succeeded. */
static void note_result(struct errand *errand, const struct ring_result *result)
{
    struct part *part = container_of(errand, struct part, errand);
    struct node *node = part->spread->client->node;
    bool relay_is_lost = result->status == -EHOSTUNREACH; /* then most of the timeout has passed */
    part->result = *result;
    if (part->sent_for && result->cause && (result->flags & RING_OUTCOME_UNKNOWN) &&
        (part->members & part->spread->moving))
        timer_set(node, &part->quarantine, node->now + node->options.peer_timeout / (relay_is_lost ? 5 : 1));
    else
        queue_ended(part);
}

static struct part *new_part(struct spread *spread, member_set members, uint64_t position, uint64_t size)
{
    struct part *part = malloc(sizeof(*part));
    if (!part)
        return NULL;
    *part = (struct part){.errand.done = note_result,
                          .spread = spread,
                          .position = position,
                          .size = size,
                          .members = members,
                          .quarantine.fire = end_quarantine};
    list_append(&spread->parts, &part->link);
    spread->client->parts++;
    return part;
}

static struct order order_for(const struct transfer *member, uint64_t size)
{
    struct order order = {.request = member->request, .streaming = member->streaming};
    order.request.size = size;
    order.request.deadline = 0;
    return order;
}

static void fail_member(struct transfer *member, uint64_t position, enum cause cause)
{
    member->missing = MIN(member->missing, position);
    transfer_abort(member, cause);
}

/* Starts a part of at most size bytes. Returns how many, or 0 if the member has failed. */
static uint64_t start_own_part(struct spread *spread, uint64_t index, uint64_t position, uint64_t size)
{
    struct transfer *member = spread->members[index].transfer;
    struct side src = side_section(&member->src, position, &size);
    struct side dst = side_section(&member->dst, position, &size);
    struct part *part = new_part(spread, only(index), position, size);
    if (!part) {
        fail_member(member, position, CAUSE_NO_MEMORY);
        return 0;
    }
    struct order order = order_for(member, size);
    order.src = src;
    order.dst = dst;
    if (spread->part_limit)
        order.request.deadline = spread->client->node->now + spread->part_limit;
    spread->members[index].own_parts++;
    transfer_run(spread->client, &order, &part->errand);
    return size;
}

static void start_own_parts(struct spread *spread, uint64_t index)
{
    struct transfer *member = spread->members[index].transfer;
    while (member->next < member->request.size &&
           spread->members[index].own_parts <
               (spread->client->parts < PARTS_EACH_CLIENT ? PARTS_EACH_MEMBER : 1)) {
        uint64_t size = start_own_part(spread, index, member->next, member->request.size - member->next);
        if (!size)
            return;
        member->next += size;
    }
}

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
            spread->riding &= ~only(index);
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
        if (!destination_encode(list, &member->request, dst.handle, dst.extent, size))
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
    struct part *part = relay.handle ? new_part(spread, spread->riding, position, size) : NULL;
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
    struct order order = order_for(first, size);
    order.request.copy_flags &= COPY_PACK_SRC | COPY_NO_PACK_SRC;
    order.request.lease = 0;
    order.src = src;
    order.dst = relay;
    order.riders = riders;
    transfer_run(spread->client, &order, &part->errand);
    handle_unref(relay.handle);
    return true;
}

static void start_relayed_parts(struct spread *spread)
{
    while (spread->riding && spread->relayed_parts < RELAYED_PARTS) {
        const struct transfer *first = spread->members[__builtin_ctzll(spread->riding)].transfer;
        if (first->next == first->request.size || !start_relayed_part(spread, first))
            spread->riding = 0;
    }
}

static void end_own_part(struct spread *spread, const struct part *part, uint64_t index)
{
    struct transfer *member = spread->members[index].transfer;
    spread->members[index].own_parts--;
    if (part->waits_to_repeat && !member->cause) {
        start_own_part(spread, index, part->position, part->size);
        return;
    }
    member->unknown |= part->result.flags & RING_OUTCOME_UNKNOWN;
    if (!member->plan.path)
        member->plan.path = part->result.path;
    /* One that failed in its sync has all its bytes in place, and must not pass for finished. */
    if (part->result.cause)
        fail_member(member, part->position + MIN(part->result.value, part->size - 1), part->result.cause);
}

/* A relay gave up on bytes that may still be on their way. Within the peer timeout they have landed, or their
 * receiver has closed that connection. Only the source waits for that: a relay would hold up the others. */
static void repeat_later(struct spread *spread, const struct part *missed, uint64_t index)
{
    struct transfer *member = spread->members[index].transfer;
    struct node *node = spread->client->node;
    struct part *part =
        spread->part_limit ? NULL : new_part(spread, only(index), missed->position, missed->size);
    if (!part) {
        member->unknown = true;
        fail_member(member, missed->position, spread->part_limit ? CAUSE_DEADLINE : CAUSE_NO_MEMORY);
        return;
    }
    part->waits_to_repeat = true;
    part->result.flags = RING_OUTCOME_UNKNOWN;
    spread->members[index].own_parts++;
    timer_set(node, &part->quarantine, node->now + node->options.peer_timeout);
}

static void end_relayed_part(struct spread *spread, const struct part *part, uint64_t index)
{
    struct transfer *member = spread->members[index].transfer;
    bool missed = part->result.value >> __builtin_popcountll(part->sent_for & (only(index) - 1)) & 1;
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
        spread->riding &= ~only(index);
    spread->client->node->counters.relay_bypasses++;
    if (!part->result.cause && (part->result.flags & RING_OUTCOME_UNKNOWN))
        repeat_later(spread, part, index);
    else
        start_own_part(spread, index, part->position, part->size);
}

static void end_parts(struct spread *spread)
{
    for (struct part *part; (part = list_pop(&spread->ended, struct part, link));) {
        spread->relayed_parts -= part->sent_for != 0;
        for_each_member (index, part->members)
            (part->sent_for ? end_relayed_part : end_own_part)(spread, part, index);
        spread->client->parts--;
        free(part);
    }
}

static void end_gathering(struct spread *spread)
{
    spread->gathering = false;
    spread->riding = __builtin_popcountll(spread->moving) > 1 ? spread->moving : 0;
    timer_clear(spread->client->node, &spread->gathering_timer);
    /* Latecomers go alone, unless the limit on parts has passed for them already. */
    for_each_member (index, spread->present & ~spread->started) {
        if (spread->part_limit)
            transfer_abort(spread->members[index].transfer, CAUSE_DEADLINE);
        else
            spread_leave(spread->members[index].transfer);
    }
}

static void stop_gathering(struct timer *timer)
{
    struct spread *spread = container_of(timer, struct spread, gathering_timer);
    end_gathering(spread);
    engine_defer(spread->client->node, &spread->running);
}

static void release_finished(struct spread *spread)
{
    for_each_member (index, spread->present & spread->started) {
        struct transfer *member = spread->members[index].transfer;
        if (member->cause) {
            transfer_advance(member);
        } else if (member->next == member->request.size && !spread->members[index].own_parts &&
                   !spread->members[index].shared_parts) {
            spread_leave(member);
            transfer_resume(member);
        }
    }
}

static void run(struct task *task)
{
    struct spread *spread = container_of(task, struct spread, running);
    if (spread->gathering && spread->started == spread->present)
        end_gathering(spread);
    end_parts(spread);
    if (!spread->gathering) {
        start_relayed_parts(spread);
        for_each_member (index, spread->moving & ~spread->riding)
            start_own_parts(spread, index);
    }
    release_finished(spread);
    if (spread->present || !list_empty(&spread->parts) || !list_empty(&spread->ended))
        return;
    task_cancel(task);
    timer_clear(spread->client->node, &spread->gathering_timer);
    client_unref(spread->client);
    free(spread);
}

struct spread *spread_new(struct client *client, uint64_t part_limit)
{
    struct spread *spread = calloc(1, sizeof(*spread));
    if (!spread)
        return NULL;
    spread->client = client_ref(client);
    spread->part_limit = part_limit;
    spread->gathering = true;
    spread->gathering_timer.fire = stop_gathering;
    list_init(&spread->parts);
    list_init(&spread->ended);
    task_init(&spread->running, run);
    timer_set(client->node, &spread->gathering_timer,
              client->node->now + (part_limit ? part_limit : GATHERING_LIMIT));
    engine_defer(client->node, &spread->running);
    return spread;
}

void spread_add(struct spread *spread, struct transfer *transfer)
{
    transfer->spread = spread;
    transfer->member_index = (uint8_t)spread->count++;
    spread->members[transfer->member_index].transfer = transfer;
    spread->present |= set_of(transfer);
}

void spread_start(struct transfer *transfer)
{
    struct spread *spread = transfer->spread;
    spread->started |= set_of(transfer);
    spread->moving |= set_of(transfer);
    engine_defer(spread->client->node, &spread->running);
}

/* Its parts are aborted at the end of the turn, since ending one transfer must not free another. */
void spread_withdraw(struct transfer *transfer)
{
    struct spread *spread = transfer->spread;
    spread->moving &= ~set_of(transfer);
    spread->riding &= ~set_of(transfer);
    struct list *lists[] = {&spread->parts, &spread->ended};
    for (size_t i = 0; i < ARRAY_SIZE(lists); i++) {
        list_for_each (struct part, part, lists[i], link) {
            if (part->members & set_of(transfer))
                transfer->missing = MIN(transfer->missing, part->position);
            if (part->members & spread->moving)
                continue;
            if (part->errand.transfer)
                transfer_abort_soon(part->errand.transfer);
            else if (timer_is_set(&part->quarantine))
                queue_ended(part);
        }
    }
}

/* A shared part goes on for the others, who keep the source in use. */
bool spread_holds_report(const struct transfer *transfer)
{
    const struct spread *spread = transfer->spread;
    if (spread->members[transfer->member_index].own_parts)
        return true;
    if (!spread->members[transfer->member_index].shared_parts)
        return false;
    list_for_each (struct part, part, &spread->parts, link)
        if ((part->members & set_of(transfer)) && !(part->members & spread->moving))
            return true;
    return !transfer->out_of_patience;
}

bool spread_may_land(const struct transfer *transfer)
{
    return transfer->spread->members[transfer->member_index].shared_parts;
}

void spread_leave(struct transfer *transfer)
{
    struct spread *spread = transfer->spread;
    member_set others = ~set_of(transfer);
    if (spread_may_land(transfer)) {
        list_for_each (struct part, part, &spread->parts, link)
            part->members &= others;
        list_for_each (struct part, part, &spread->ended, link)
            part->members &= others;
    }
    spread->present &= others;
    spread->started &= others;
    spread->moving &= others;
    spread->riding &= others;
    transfer->spread = NULL;
    engine_defer(spread->client->node, &spread->running);
}
