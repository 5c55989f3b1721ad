/* The life of a set of device queues, and how it is watched.
 *
 * A GPU can ring no doorbell. So a set is looked at in every turn while it is in use, which means that
 * entries come, runs end or a kernel waits, and for its spin time after that. From then on a timer looks, at
 * intervals that grow with the rest. */
#include "daemon/device/set.h"

#include <sys/mman.h>

#include "daemon/control/call.h"
#include "daemon/device/device.h"
#include "proto/shm.h"

#define CLIENT_BUDGET_EACH_TURN 2048 /* about a MiB; see drain.c */
#define NAP_MIN (20 * MICROSECOND)
#define NAP_MAX (3 * MILLISECOND) /* the engine's sleep rounds it up */
#define REST_EACH_NAP 32

struct closing {
    struct pending pending;
    struct device_set *set;
};

static uint64_t *alarms_of(const struct device_set *set)
{
    return (uint64_t *)(set->base + set->map.alarms);
}

void set_hold(struct device_set *set)
{
    set->running++;
    intake_hold(set->client);
}

void set_let_go(struct device_set *set)
{
    if (--set->running == 0 && set->closing)
        engine_changed(set->client->node);
    intake_let_go(set->client);
}

static bool is_served(const struct device_set *set)
{
    const struct client *client = set->client;
    return set->started && !set->closing && !client->closing && !client->expelled && !client->node->stopping;
}

void set_attend(struct device_set *set)
{
    set->used_at = set->client->node->now;
    if (is_served(set))
        poller_activate(set->client->node, &set->poller);
}

static bool look(struct device_set *set)
{
    uint64_t attention = __atomic_load_n((uint64_t *)set->base, __ATOMIC_RELAXED);
    int64_t budget = CLIENT_BUDGET_EACH_TURN / set->client->intake.device_set_count;
    bool progress = false;
    for (uint32_t left = set->queue_count; left && budget > 0; left--) {
        progress |= queue_drain(&set->queues[set->next_queue], &budget);
        set->next_queue = set->next_queue + 1 < set->queue_count ? set->next_queue + 1 : 0;
    }
    if (progress || attention != set->attention)
        set->used_at = set->client->node->now;
    set->attention = attention;
    return progress;
}

static bool poll_set(struct poller *poller)
{
    struct device_set *set = container_of(poller, struct device_set, poller);
    return is_served(set) && look(set);
}

/* On a core that a busy thread shares, spinning would only wait for that thread's time slices. */
static bool deserves_spinning(const struct device_set *set)
{
    const struct node *node = set->client->node;
    return node->now - set->used_at < set->spin_ns && spin_pays(&node->engine.spin, node->now);
}

static void take_nap(struct device_set *set)
{
    struct node *node = set->client->node;
    timer_set(node, &set->nap,
              node->now + MIN(NAP_MIN + (node->now - set->used_at) / REST_EACH_NAP, NAP_MAX));
}

/* On a crowded core one turn's work outlasts the engine's patience, so entries may well be left. */
static bool arm_set(struct poller *poller)
{
    struct device_set *set = container_of(poller, struct device_set, poller);
    if (!is_served(set))
        return true;
    if (deserves_spinning(set) || look(set))
        return false;
    take_nap(set);
    return true;
}

static void end_nap(struct timer *timer)
{
    struct device_set *set = container_of(timer, struct device_set, nap);
    if (!is_served(set))
        return;
    if (look(set) || deserves_spinning(set))
        poller_activate(set->client->node, &set->poller);
    else
        take_nap(set);
}

static void lose_region(struct device_region *region, enum cause cause)
{
    region->lost = cause;
    device_raise_region(alarms_of(region->set), (uint32_t)(region - region->set->regions), cause);
}

static void watch_ended(struct errand *errand, const struct ring_result *result)
{
    struct device_region *region = container_of(errand, struct device_region, watch);
    if (result->cause != CAUSE_RETRY)
        lose_region(region, result->cause);
    set_let_go(region->set);
}

static void take_region(struct device_set *set, struct device_region *region, uint32_t number)
{
    struct handle *handle = handle_find(&set->client->handles, number);
    *region = (struct device_region){set, handle ? handle_ref(handle) : NULL, .watch.done = watch_ended};
    if (!handle) {
        lose_region(region, CAUSE_RELEASED);
    } else if (!handle->own) {
        set_hold(set);
        transfer_watch(set->client, handle, &region->watch);
    }
}

static void set_free(struct device_set *set)
{
    struct intake *intake = &set->client->intake;
    for (uint32_t i = 0; set->started && i < set->queue_count; i++)
        queue_park(&set->queues[i]);
    for (uint32_t i = 0; i < set->region_count; i++)
        handle_unref(set->regions[i].handle);
    poller_deactivate(&set->poller);
    timer_clear(set->client->node, &set->nap);
    handle_unref(set->memory);
    munmap(set->base, set->map.bytes);
    list_remove(&set->link);
    intake->device_set_count--;
    intake->device_queue_count -= set->queue_count;
    free(set->regions);
    free(set);
}

void device_sets_close(struct client *client)
{
    list_for_each (struct device_set, set, &client->intake.device_sets, link)
        set_free(set);
}

static struct device_set *find_set(struct client *client, uint32_t number)
{
    list_for_each (struct device_set, set, &client->intake.device_sets, link)
        if (set->number == number)
            return set;
    return NULL;
}

static int check_opening(struct client *client, const Ctl__Device *asked, struct failure *failure)
{
    const struct handle *memory = handle_find(&client->handles, asked->memory);
    if (asked->format != DEVICE_FORMAT)
        return failure_set(failure, CAUSE_VERSION,
                           "the device queues have format %u, and gpurdmad %s knows only %u; upgrade it",
                           asked->format, GPURDMA_VERSION, DEVICE_FORMAT);
    if (asked->number >= DEVICE_SETS_MAX ||
        asked->queues > DEVICE_QUEUES_MAX - client->intake.device_queue_count)
        return failure_set(failure, CAUSE_QUOTA, "a client may have %u device queues in %u sets; close some",
                           DEVICE_QUEUES_MAX, DEVICE_SETS_MAX);
    if (find_set(client, asked->number) || !asked->queues || !device_depth_is_valid(asked->depth) ||
        asked->region_count > DEVICE_REGIONS_MAX || asked->priority >= PRIORITY_COUNT || !memory ||
        memory->failure || !memory->own || !memory->own->base || memory->own->fd_offset ||
        memory->own->read_only ||
        memory->own->size < device_map(asked->queues, asked->depth, asked->region_count).bytes)
        return failure_set(
            failure, CAUSE_INVALID,
            "device queues need a new number, a valid shape, and a shared region that holds them");
    return 0;
}

static int open_set(struct client *client, const Ctl__Device *asked, struct failure *failure)
{
    if (check_opening(client, asked, failure) < 0)
        return cause_status(failure->cause);
    struct handle *memory = handle_find(&client->handles, asked->memory);
    struct device_map map = device_map(asked->queues, asked->depth, asked->region_count);
    struct device_set *set = malloc(sizeof(*set) + asked->queues * sizeof(struct device_queue));
    struct device_region *regions = calloc(asked->region_count + 1, sizeof(*regions));
    uint8_t *base = set && regions ? shm_map(memory->own->fd, 0, map.bytes) : NULL;
    if (!base) {
        free(set);
        free(regions);
        return failure_set(failure, CAUSE_NO_MEMORY, "%s", cause_text(CAUSE_NO_MEMORY));
    }
    *set = (struct device_set){.client = client,
                               .number = asked->number,
                               .depth = asked->depth,
                               .region_count = asked->region_count,
                               .queue_count = asked->queues,
                               .priority = (uint8_t)asked->priority,
                               .memory = handle_ref(memory),
                               .base = base,
                               .map = map,
                               .nap.fire = end_nap,
                               .spin_ns = MIN(asked->spin_us, DEVICE_SPIN_US_MAX) * MICROSECOND,
                               .regions = regions};
    poller_init(&set->poller, poll_set, arm_set);
    list_append(&client->intake.device_sets, &set->link);
    client->intake.device_set_count++;
    client->intake.device_queue_count += set->queue_count;
    return 0;
}

/* A queue goes on where its progress stands, which an earlier daemon may have left. */
static enum cause start_set(struct device_set *set, const Ctl__Device *asked)
{
    if (set->started || asked->n_regions != set->region_count)
        return CAUSE_INVALID;
    if (set->client->node->stopping)
        return CAUSE_NONE; /* its library tells the next daemon */
    for (uint32_t i = 0; i < set->queue_count; i++) {
        struct device_queue *queue = &set->queues[i];
        queue_init(queue, set, i);
        uint64_t progress = __atomic_load_n(queue->progress, __ATOMIC_ACQUIRE);
        queue->failed = queue->taken = progress >> DEVICE_STATUS_BITS;
        queue->cause = device_cause(progress);
    }
    for (uint32_t i = 0; i < set->region_count; i++)
        take_region(set, &set->regions[i], asked->regions[i]);
    set->started = true;
    set_attend(set);
    return CAUSE_NONE;
}

static bool answer_closing(struct pending *pending)
{
    struct device_set *set = container_of(pending, struct closing, pending)->set;
    if (set->running)
        return false;
    set_free(set);
    reply_cause(pending->client, pending->serial, CAUSE_NONE);
    return true;
}

static void free_closing(struct pending *pending)
{
    free(container_of(pending, struct closing, pending));
}

static void close_set(struct device_set *set, const struct call *call)
{
    struct closing *closing = malloc(sizeof(*closing));
    if (!closing) {
        client_expel(call->client, "the daemon has no memory to close its device queues");
        return;
    }
    closing->set = set;
    set->closing = true;
    for (uint32_t i = 0; set->started && i < set->queue_count; i++) {
        struct device_queue *queue = &set->queues[i];
        const struct run *run = list_first(&queue->runs, struct run, link);
        queue_fail(queue, run ? run->first : queue->taken, CAUSE_CANCELLED);
        queue_advance(queue);
    }
    for (uint32_t i = 0; i < set->region_count; i++)
        if (set->regions[i].watch.transfer)
            transfer_abort(set->regions[i].watch.transfer, CAUSE_CANCELLED);
    pending_start(&closing->pending, call, answer_closing, free_closing);
}

void call_device(const struct call *call)
{
    const Ctl__Device *asked = call->body->device;
    struct device_set *set = find_set(call->client, asked->number);
    struct failure failure = {0};
    if (asked->step == CTL__DEVICE__STEP__OPEN) {
        open_set(call->client, asked, &failure);
        reply_failure(call->client, call->serial, &failure);
    } else if (!set || set->closing || (unsigned)asked->step > CTL__DEVICE__STEP__CLOSE) {
        reply_cause(call->client, call->serial, CAUSE_INVALID);
    } else if (asked->step == CTL__DEVICE__STEP__START) {
        reply_cause(call->client, call->serial, start_set(set, asked));
    } else if (asked->step == CTL__DEVICE__STEP__WAKE) {
        set_attend(set);
        reply_cause(call->client, call->serial, CAUSE_NONE);
    } else {
        close_set(set, call);
    }
}
