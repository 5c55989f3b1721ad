#include "daemon/engine/intake.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/control/client.h"
#include "daemon/control/disposal.h"
#include "daemon/device/device.h"
#include "daemon/engine/batch.h"
#include "daemon/engine/spread.h"
#include "daemon/monitor/monitor.h"
#include "proto/shm.h"

#define TAKEN_EACH_TURN BATCH_MAX
#define LAYOUT_BYTES_EACH_TURN (32 * MIB) /* enough to keep most fan-outs together */
#define COURTESIES 8U

/* One turn's requests of one client. */
struct gathering {
    uint32_t end;               /* the count of submissions at which it stops */
    struct ring_request latest; /* that was taken by itself, or first of a batch */
    struct spread *fan_out;     /* that it has joined */
    unsigned fan_out_count;
    uint64_t layout_bytes; /* that the turn's requests have had read at once */
};

static bool share_source(const struct ring_request *a, const struct ring_request *b)
{
    return a->fan_out == b->fan_out && a->size == b->size && a->src == b->src && a->src_at == b->src_at &&
           a->src_layout_bytes == b->src_layout_bytes && !((a->flags ^ b->flags) & RING_SRC_SECTIONS) &&
           a->priority == b->priority && a->require_channels == b->require_channels &&
           a->avoid_channels == b->avoid_channels;
}

static void choose_fan_out(struct client *client, struct gathering *gathering,
                           const struct ring_request *request)
{
    if (!request->fan_out || request->op != RING_COPY || !request->size) {
        gathering->fan_out = NULL;
    } else if (gathering->fan_out && gathering->fan_out_count < RING_FAN_OUT_MAX &&
               share_source(&gathering->latest, request)) {
        gathering->fan_out_count++;
    } else {
        gathering->fan_out = spread_new(client, 0);
        gathering->fan_out_count = 1;
    }
}

/* A handle from an attach that did not wait may be used before its message has been read. */
static bool must_await_message(const struct client *client, const struct ring_request *request)
{
    const struct handles *handles = &client->handles;
    if (!(request->flags & (RING_SRC_SECTIONS | RING_DST_SECTIONS)) &&
        (!request->src || handle_find(handles, request->src)) &&
        (!request->dst || handle_find(handles, request->dst)) &&
        (!request->word_handle || handle_find(handles, request->word_handle)))
        return false;
    uint32_t sent = __atomic_load_n(&client->intake.rings->messages_sent, __ATOMIC_RELAXED);
    return (int32_t)(sent - client->intake.messages_read) > 0;
}

/* Takes the next entry, and those that join it. Returns false if it has to stay in the ring. */
static bool take(struct client *client, struct gathering *gathering)
{
    struct intake *intake = &client->intake;
    uint64_t id = intake_submission(intake->rings, intake->taken);
    uint32_t slot = ring_slot(id);
    if (unlikely(id & RING_CANCEL)) {
        if (intake->running[slot])
            transfer_cancel(intake->running[slot], id & ~RING_CANCEL);
        intake->taken++;
        return true;
    }
    if (unlikely(intake->running[slot] || intake->running_count - intake->held >= RING_SLOTS)) {
        client_expel(client, "it submitted a request in a slot that is in use");
        return false;
    }
    /* The barriers keep the compiler from reading the client's memory again in place of the copy. */
    struct ring_request request;
    memcpy(&request, intake->rings->plain_lines[slot], RING_LINE_BYTES);
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    request.id = id;
    ring_read_options(intake->rings, slot, &request);
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    if ((intake->awaits_message = must_await_message(client, &request)))
        return false;
    if (request.fan_out || (request.flags & (RING_SRC_SECTIONS | RING_DST_SECTIONS))) {
        if (gathering->layout_bytes > LAYOUT_BYTES_EACH_TURN)
            return false;
        gathering->layout_bytes += (uint64_t)request.src_layout_bytes + request.dst_layout_bytes;
    }
    choose_fan_out(client, gathering, &request);
    gathering->latest = request;
    struct batch *batch = batch_gather(intake, &request, gathering->end - intake->taken);
    intake->taken += batch ? batch->count : 1;
    transfer_submit(client, &request, batch, gathering->fan_out);
    return true;
}

uint32_t intake_submitted(const struct client *client)
{
    return client->intake.rings ? __atomic_load_n(&client->intake.rings->submitted, __ATOMIC_SEQ_CST) : 0;
}

bool intake_has_taken(const struct client *client, uint32_t submitted)
{
    return (int32_t)(client->intake.taken - submitted) >= 0;
}

static bool take_submissions(struct client *client)
{
    struct intake *intake = &client->intake;
    uint32_t waiting = __atomic_load_n(&intake->rings->submitted, __ATOMIC_SEQ_CST) - intake->taken;
    if (!waiting || intake->awaits_message || client->closing || client->expelled || client->node->stopping)
        return false;
    if (waiting > RING_SUBMISSIONS) {
        client_expel(client, "its submission ring is corrupt");
        return false;
    }
    struct gathering gathering = {.end = intake->taken + MIN(waiting, TAKEN_EACH_TURN)};
    while (intake->taken != gathering.end && take(client, &gathering))
        continue;
    if (client->releases)
        engine_changed(client->node);
    return true;
}

static bool poll_rings(struct poller *poller)
{
    struct client *client = container_of(poller, struct client, intake.poller);
    bool progress = staged_poll(client);
    return take_submissions(client) || progress;
}

static bool arm_doorbell(struct poller *poller)
{
    struct client *client = container_of(poller, struct client, intake.poller);
    /* The store comes before the looks, as the client's comes before its look at this flag. */
    __atomic_store_n(&client->intake.rings->daemon_asleep, 1, __ATOMIC_SEQ_CST);
    return !poll_rings(poller);
}

void intake_activate(struct client *client)
{
    struct intake *intake = &client->intake;
    if (!intake->rings)
        return;
    intake->awaits_message = false;
    poller_activate(client->node, &intake->poller);
}

static void rouse(struct task *task)
{
    struct client *client = container_of(task, struct client, intake.rousing);
    struct intake *intake = &client->intake;
    struct engine *engine = &client->node->engine;
    if (__atomic_load_n(&intake->rings->ringing, __ATOMIC_RELAXED) && intake->courtesies &&
        spin_pays(&engine->spin, client->node->now)) {
        intake->courtesies--;
        engine_postpone(client->node, task);
        engine->gave_news = true;
    } else {
        intake_activate(client);
    }
}

static void answer_doorbell(struct watch *watch, uint32_t events)
{
    (void)events;
    struct client *client = container_of(watch, struct client, intake.doorbell);
    client->intake.courtesies = COURTESIES;
    rouse(&client->intake.rousing);
}

static void publish(struct task *task)
{
    struct client *client = container_of(task, struct client, intake.publishing);
    struct intake *intake = &client->intake;
    struct rings *rings = intake->rings;
    __atomic_exchange_n(&rings->completed, intake->completed, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&rings->sleepers, __ATOMIC_SEQ_CST))
        futex_wake_all(&rings->completed);
    uint64_t due = intake->queues_to_wake & __atomic_load_n(&rings->armed_queues, __ATOMIC_SEQ_CST);
    intake->queues_to_wake = 0;
    if (due)
        __atomic_fetch_and(&rings->armed_queues, ~due, __ATOMIC_SEQ_CST);
    for (; due; due &= due - 1)
        send(intake->queue_fds[__builtin_ctzll(due)], "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    /* Its next request is likely to follow. */
    poller_activate(client->node, &intake->poller);
    client->node->engine.gave_news = true;
}

void intake_publish(struct client *client)
{
    struct task *publishing = &client->intake.publishing;
    if (list_empty(&publishing->link))
        return;
    task_cancel(publishing);
    publish(publishing);
}

void intake_count(struct client *client, uint32_t completed, enum cause cause)
{
    client->requests += completed;
    client->failed_requests += cause ? completed : 0;
    client->node->counters.requests += completed;
    client->node->counters.failed_requests += cause ? completed : 0;
}

static void announce(struct client *client, const struct ring_request *request, enum cause cause)
{
    if (cause || !(request->flags & RING_QUIET))
        client->intake.queues_to_wake |= 1ULL << (request->queue % RING_QUEUES);
    engine_defer(client->node, &client->intake.publishing);
}

static uint32_t mark_slots(struct intake *intake, const struct transfer *transfer, struct transfer *mark)
{
    const struct batch *batch = transfer->batch;
    struct transfer **running = intake->running;
    running[ring_slot(transfer->request.id)] = mark;
    for (uint32_t i = 0; batch && i < batch->count; i++)
        running[ring_slot(batch->ids[i])] = mark;
    return batch ? batch->count : 1;
}

void intake_track(struct client *client, struct transfer *transfer)
{
    client->intake.running_count += mark_slots(&client->intake, transfer, transfer);
}

void intake_untrack(struct client *client, struct transfer *transfer, enum cause cause)
{
    client->intake.running_count -= mark_slots(&client->intake, transfer, NULL);
    announce(client, &transfer->request, cause);
    if (client->closing || client->node->stopping)
        engine_changed(client->node);
}

void intake_hold(struct client *client)
{
    client->intake.held++;
    client->intake.running_count++;
}

void intake_let_go(struct client *client)
{
    client->intake.held--;
    client->intake.running_count--;
    if (client->closing || client->node->stopping)
        engine_changed(client->node);
}

void intake_refuse(struct client *client, const struct ring_request *request, const struct batch *batch,
                   enum cause cause)
{
    uint64_t now = client->node->now;
    struct ring_result result = {cause_status(cause), (uint16_t)cause, .started = now, .finished = now};
    for (uint32_t i = 0; i < (batch ? batch->count : 1); i++)
        intake_complete(&client->intake, batch ? batch->ids[i] : request->id, &result);
    intake_count(client, batch ? batch->count : 1, cause);
    if (cause)
        recent_note(client, request, &result, batch ? batch->count : 1, NULL);
    announce(client, request, cause);
}

void intake_resubmit(struct client *client, const struct ring_request *request)
{
    if (!client->node->stopping)
        transfer_submit(client, request, NULL, NULL);
}

void intake_set_queue(struct client *client, unsigned queue, int fd)
{
    int *place = &client->intake.queue_fds[queue];
    dispose_of(client->node, client, place, 1);
    *place = fd;
}

int intake_open(struct client *client, int rings_fd, int arena_fd, struct failure *failure)
{
    struct intake *intake = &client->intake;
    *intake = (struct intake){.arena = arena_fd, .messages_read = intake->messages_read};
    intake->doorbell = (struct watch){.fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), .ready = answer_doorbell};
    memset(intake->queue_fds, -1, sizeof(intake->queue_fds));
    poller_init(&intake->poller, poll_rings, arm_doorbell);
    task_init(&intake->publishing, publish);
    task_init(&intake->rousing, rouse);
    list_init(&intake->device_sets);

    /* Only shared memory has seals, and a read of any other file could block the engine. */
    bool sound = shm_is_safe(rings_fd, 0, sizeof(struct rings)) && fcntl(arena_fd, F_GET_SEALS) >= 0;
    /* The client can make its doorbell block, so it is edge-triggered and never read. */
    if (sound && intake->doorbell.fd >= 0 && (intake->running = calloc(RING_SLOTS, sizeof(void *))) &&
        engine_watch(client->node, &intake->doorbell, EPOLLIN | EPOLLET) == 0)
        intake->rings = shm_map(rings_fd, 0, sizeof(struct rings));
    close(rings_fd);
    if (intake->rings)
        return 0;

    engine_unwatch(client->node, &intake->doorbell);
    close(intake->doorbell.fd);
    close(arena_fd);
    free(intake->running);
    if (!sound)
        return failure_set(failure, CAUSE_INVALID,
                           "the rings must be a memfd that is sealed against shrinking");
    return failure_set(failure, CAUSE_NO_MEMORY,
                       "the daemon is out of memory or descriptors; raise LimitNOFILE=");
}

void intake_close(struct client *client)
{
    struct intake *intake = &client->intake;
    if (!intake->rings)
        return;
    intake_publish(client);
    device_sets_close(client);
    task_cancel(&intake->rousing);
    poller_deactivate(&intake->poller);
    engine_unwatch(client->node, &intake->doorbell);
    close(intake->doorbell.fd);
    close(intake->arena);
    for (unsigned queue = 0; queue < RING_QUEUES; queue++)
        intake_set_queue(client, queue, -1);
    munmap(intake->rings, sizeof(struct rings));
    intake->rings = NULL;
    free(intake->running);
}
