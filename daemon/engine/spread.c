/* A spread's members, and the parts that each has for itself. */
#include "daemon/control/client.h"
#include "daemon/engine/parts.h"

#define PARTS_EACH_MEMBER 256U
#define PARTS_EACH_CLIENT 2048U             /* past these, a member has one at a time */
#define GATHERING_LIMIT (100 * MILLISECOND) /* members that take longer to resolve go alone */

static member_set set_of(const struct transfer *transfer)
{
    return only_member(transfer->member_index);
}

static void note_result(struct errand *errand, const struct ring_result *result)
{
    struct part *part = container_of(errand, struct part, errand);
    part->result = *result;
    list_remove(&part->link);
    list_append(&part->spread->ended, &part->link);
    engine_defer(part->spread->client->node, &part->spread->running);
}

struct part *part_new(struct spread *spread, member_set members, uint64_t position, uint64_t size)
{
    struct part *part = malloc(sizeof(*part));
    if (!part)
        return NULL;
    *part = (struct part){
        .errand.done = note_result, .spread = spread, .position = position, .size = size, .members = members};
    list_append(&spread->parts, &part->link);
    spread->client->parts++;
    return part;
}

struct order part_order(const struct transfer *member, uint64_t size)
{
    struct order order = {.request = member->request, .streaming = member->streaming};
    order.request.size = size;
    order.request.deadline = 0;
    return order;
}

void member_fail(struct transfer *member, uint64_t position, enum cause cause)
{
    member->missing = MIN(member->missing, position);
    transfer_abort(member, cause);
}

uint64_t part_start_own(struct spread *spread, uint64_t index, uint64_t position, uint64_t size,
                        uint8_t flags)
{
    struct transfer *member = spread->members[index].transfer;
    struct side src = side_section(&member->src, position, &size);
    struct side dst = side_section(&member->dst, position, &size);
    struct part *part = part_new(spread, only_member(index), position, size);
    if (!part) {
        member_fail(member, position, CAUSE_NO_MEMORY);
        return 0;
    }
    struct order order = part_order(member, size);
    order.src = src;
    order.dst = dst;
    order.epoch = member->epoch;
    order.request.flags |= flags;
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
        uint64_t size = part_start_own(spread, index, member->next, member->request.size - member->next, 0);
        if (!size)
            return;
        member->next += size;
    }
}

static void end_own_part(struct spread *spread, const struct part *part, uint64_t index)
{
    struct transfer *member = spread->members[index].transfer;
    spread->members[index].own_parts--;
    member->unknown |= part->result.flags & RING_OUTCOME_UNKNOWN;
    if (!member->plan.path)
        member->plan.path = part->result.path;
    /* One that failed in its sync has all its bytes in place, and must not pass for finished. */
    if (part->result.cause)
        member_fail(member, part->position + MIN(part->result.value, part->size - 1), part->result.cause);
}

static void end_parts(struct spread *spread)
{
    for (struct part *part; (part = list_pop(&spread->ended, struct part, link));) {
        spread->relayed_parts -= part->sent_for != 0;
        for_each_member (index, part->members)
            (part->sent_for ? relaying_end_part : end_own_part)(spread, part, index);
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
        relaying_start_parts(spread);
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
            if (!(part->members & spread->moving) && part->errand.transfer)
                transfer_abort_soon(part->errand.transfer);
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
