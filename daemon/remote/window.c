/* Windows: staging slots that a peer reads or writes in place of a region which the network cannot reach. */
#include "daemon/memory/staging.h"
#include "daemon/peers/link.h"
#include "daemon/planner/plan.h"
#include "daemon/remote/serve.h"

#define WINDOWS_MAX (2 * WIRE_CALLS_MAX) /* on one lane */

struct served_window {
    struct lane *lane; /* NULL once the connection has ended */
    uint32_t id, call;
    bool writing;
    bool ready;      /* the peer has it, and no op is under way */
    bool committing; /* its bytes are on their way to the region */
    struct waiter waiter;
    struct target target; /* zero for a relay's */
    struct claim claim;
    struct pass pass;
    struct op op;
    uint64_t extent[];
};

static void free_window(struct served_window *window)
{
    if (window->lane)
        id_table_remove(&window->lane->windows, window->id);
    claim_release(&window->claim);
    region_unref(window->target.place.region);
    grant_unref(window->target.grant);
    free(window);
}

static void answer_and_free(struct served_window *window, enum cause cause)
{
    if (window->lane)
        lane_answer(window->lane, window->call, cause);
    free_window(window);
}

static void hand_over(struct served_window *window)
{
    struct lane *lane = window->lane;
    struct frame_window answer = {.frame = {FRAME_WINDOW, .length = sizeof(answer), .call = window->call},
                                  .window = window->id};
    if (lane->channel == CHANNEL_VERBS) {
        struct place slot = claim_place(&window->claim);
        uint64_t within;
        const struct key *key = keys_find(slot.region->keys[lane->rail], slot.extent.position, &within);
        answer.address = key->address + within;
        answer.rkey = key->rkey;
    }
    window->ready = true;
    lane_send(lane, &answer.frame);
}

static void after_staging(struct op *op)
{
    struct served_window *window = container_of(op, struct served_window, op);
    pass_leave(&window->pass);
    if (window->committing && !window->lane && --window->target.place.region->stray_commits == 0)
        engine_changed(window->target.place.region->node);
    if (!op->cause)
        window->target.place.region->node->counters.staged_bytes += op->size;
    if (op->cause || window->writing || !window->lane)
        answer_and_free(window, op->cause);
    else
        hand_over(window);
}

static void start_op(struct served_window *window)
{
    const struct target *target = &window->target;
    struct region *region = target->place.region;
    enum cause cause = pass_enter(&window->pass, region, target->grant, target->lease);
    if (cause)
        op_finish(region->node, &window->op, cause);
    else
        plan_staging_channel(region)->start(region->node, &window->op);
}

static void stage(struct served_window *window)
{
    struct op *op = &window->op;
    op->done = after_staging;
    op->src = window->writing ? claim_place(&window->claim) : window->target.place;
    op->dst = window->writing ? window->target.place : claim_place(&window->claim);
    start_op(window);
}

static void after_claim(struct op *op)
{
    struct served_window *window = container_of(op, struct served_window, op);
    enum cause cause = op->cause || !window->target.grant ? op->cause : window->target.grant->gate.closed;
    if (cause || !window->lane)
        answer_and_free(window, cause);
    else if (window->writing)
        hand_over(window);
    else
        stage(window);
}

static struct served_window *new_window(struct lane *lane, const struct frame_target *call,
                                        const struct target *target)
{
    bool writing = call->frame.type != FRAME_OPEN_READ, pack = call->frame.flags & FRAME_PACK;
    size_t extent_bytes = call->frame.length - sizeof(*call);
    struct served_window *window = malloc(sizeof(*window) + extent_bytes);
    if (!window)
        return NULL;
    *window = (struct served_window){.lane = lane,
                                     .id = id_table_add(&lane->windows, window, WINDOWS_MAX),
                                     .call = call->frame.call,
                                     .writing = writing,
                                     .target = *target,
                                     .op = {.done = after_claim,
                                            .kind = OP_COPY,
                                            .size = call->frame.size,
                                            .priority = lane->priority,
                                            .streaming = writing && (call->frame.flags & FRAME_STREAMING),
                                            .plain = call->frame.flags & FRAME_PLAIN,
                                            .pack_src = pack && !writing,
                                            .pack_dst = pack && writing}};
    if (!window->id) {
        free(window);
        return NULL;
    }
    memcpy(window->extent, call + 1, extent_bytes);
    if (target->place.extent.layout)
        window->target.place.extent.layout = (const struct layout *)&window->extent[1];
    if (target->place.region) {
        region_ref(target->place.region);
        grant_ref(target->grant);
    }
    return window;
}

static enum cause open_window(struct lane *lane, const struct frame_target *call)
{
    struct target target = {0};
    bool reading = call->frame.type == FRAME_OPEN_READ;
    if (call->frame.type != FRAME_OPEN_RELAY) {
        enum cause cause = serve_find_extent(lane, call, reading ? ACCESS_READ : ACCESS_WRITE, &target);
        if (cause)
            return cause;
    }
    struct region *region = target.place.region;
    if ((region && !plan_staging_channel(region)) || !call->frame.size ||
        call->frame.size > staging_slot_bytes(region ? region->ways : 0))
        return CAUSE_NO_PATH;
    struct served_window *window = new_window(lane, call, &target);
    if (!window)
        return CAUSE_NO_MEMORY;
    claim_take(&window->claim, region ? staging_for(region) : lane->link->node->pool,
               reading ? STAGING_SOURCE : STAGING_DESTINATION, &window->op);
    return CAUSE_NONE;
}

void window_open(struct lane *lane, const struct frame_target *call)
{
    enum cause cause = open_window(lane, call);
    if (cause)
        lane_answer(lane, call->frame.call, cause);
}

static struct served_window *find_ready(struct lane *lane, uint32_t id)
{
    struct served_window *window = id_table_find(&lane->windows, id);
    return window && window->ready ? window : NULL;
}

/* A chunk that is sent again must not overtake its first sending, which would then land after the request's
 * success. */
static void commit_in_turn(struct waiter *waiter)
{
    struct served_window *window = container_of(waiter, struct served_window, waiter);
    const struct region *region = window->target.place.region;
    if (!window->lane) {
        free_window(window);
    } else if (region->stray_commits) {
        engine_wait(region->node, waiter);
    } else {
        window->committing = true;
        stage(window);
    }
}

bool window_commit(struct lane *lane, const struct frame_target *call)
{
    struct served_window *window = find_ready(lane, call->window);
    if (!window || !window->writing || !window->target.grant)
        return false;
    window->ready = false;
    window->call = call->frame.call;
    waiter_init(&window->waiter, commit_in_turn);
    commit_in_turn(&window->waiter);
    return true;
}

bool window_take_slot(struct lane *lane, const struct frame_target *call, struct claim *slot)
{
    struct served_window *window = find_ready(lane, call->window);
    if (!window || window->target.grant || call->frame.size != window->op.size)
        return false;
    *slot = window->claim;
    window->claim = (struct claim){0};
    free_window(window);
    return true;
}

/* It needs no slot, but like a window it waits for a channel and may outlive its connection. */
void window_sync(struct lane *lane, const struct frame_target *call)
{
    struct target target;
    struct served_window *window = NULL;
    enum cause cause = serve_find_region(lane, call, ACCESS_WRITE, &target);
    if (!cause && !(target.place.region->ways & WAY_FILE))
        cause = CAUSE_INVALID;
    if (!cause && !(window = new_window(lane, call, &target)))
        cause = CAUSE_NO_MEMORY;
    if (!window) {
        lane_answer(lane, call->frame.call, cause);
        return;
    }
    window->op =
        (struct op){.done = after_staging, .kind = OP_SYNC, .priority = lane->priority, .dst = target.place};
    start_op(window);
}

bool window_drop(struct lane *lane, uint32_t id)
{
    struct served_window *window = find_ready(lane, id);
    if (window)
        free_window(window);
    return window;
}

bool window_find_place(struct lane *lane, const struct frame_target *call, unsigned access,
                       struct place *place)
{
    struct served_window *window = find_ready(lane, call->window);
    if (!window || window->writing != (access == ACCESS_WRITE) || call->frame.size != window->op.size)
        return false;
    *place = claim_place(&window->claim);
    return true;
}

void windows_drop_all(struct lane *lane)
{
    for (uint32_t id = 1; id <= lane->windows.capacity; id++) {
        struct served_window *window = id_table_find(&lane->windows, id);
        if (!window)
            continue;
        window->lane = NULL;
        if (window->ready)
            free_window(window);
        else if (window->committing)
            window->target.place.region->stray_commits++;
        else if (window->claim.waiting)
            claim_release(&window->claim);
    }
    id_table_free(&lane->windows);
}
