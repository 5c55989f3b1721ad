#include "client-lib/groups/lane.h"

#include <stdlib.h>
#include <string.h>

#include "client-lib/groups/faults.h"
#include "client-lib/groups/traffic.h"
#include "client-lib/reduce/reduce.h"
#include "proto/layout/stream.h"

/* An output of this size has left the cache before it is read. */
#define STREAMING_BYTES (16 * MIB)

static struct step *add_step(struct lane *lane, enum step_kind kind, bool on_gpu)
{
    struct step *step = &lane->spare;
    if (lane->count == lane->capacity) {
        unsigned capacity = MAX(2 * lane->capacity, 16);
        struct step *steps = reallocarray(lane->steps, capacity, sizeof(*steps));
        if (!steps) {
            group_fail_here(lane->group, CAUSE_NO_MEMORY, cause_text(CAUSE_NO_MEMORY));
            return step;
        }
        lane->steps = steps;
        lane->capacity = capacity;
    }
    step = &lane->steps[lane->count++];
    step->kind = kind;
    step->on_gpu = on_gpu;
    return step;
}

static void add_copy(struct lane *lane, void *dst, const void *src, uint64_t bytes, bool on_gpu,
                     bool streaming)
{
    if (bytes == 0 || dst == src)
        return;
    struct step *step = add_step(lane, STEP_COPY, on_gpu);
    step->copy.dst = dst;
    step->copy.src = src;
    step->copy.bytes = bytes;
    step->copy.streaming = streaming;
}

static bool output_streams(const struct lane *lane)
{
    const struct collective_call *call = lane->group->run.call;
    return call->output_bytes >= STREAMING_BYTES && !call->in_place;
}

void lane_copy(struct lane *lane, void *dst, const void *src, uint64_t bytes, bool on_gpu)
{
    add_copy(lane, dst, src, bytes, on_gpu, false);
}

void lane_deliver(struct lane *lane, void *dst, const void *src, uint64_t bytes, bool on_gpu)
{
    add_copy(lane, dst, src, bytes, on_gpu, output_streams(lane));
}

void lane_reduce(struct lane *lane, const struct reduction *reduction, bool on_gpu)
{
    if (reduction->count == 0)
        return;
    struct step *step = add_step(lane, STEP_REDUCE, on_gpu);
    step->reduction = *reduction;
    if (on_gpu || !output_streams(lane))
        step->reduction.streamed_outputs = 0;
}

uint64_t lane_tick(struct lane *lane)
{
    return ++lane->tick;
}

void lane_post(struct lane *lane, uint64_t tick)
{
    if (lane->group->mate_count > 1)
        add_step(lane, STEP_POST, false)->sync.tick = tick;
}

void lane_wait(struct lane *lane, uint64_t tick, unsigned mates)
{
    mates &= ~(1U << lane->group->local);
    if (!mates)
        return;
    struct step *step = add_step(lane, STEP_WAIT, false);
    step->sync.tick = tick;
    step->sync.mates = mates;
}

void lane_barrier(struct lane *lane)
{
    uint64_t tick = lane_tick(lane);
    lane_post(lane, tick);
    lane_wait(lane, tick, all_mates(lane->group));
}

static struct step_message *add_message(struct lane *lane, enum step_kind kind, int rank, const void *buffer,
                                        uint64_t bytes)
{
    struct step_message *message = &add_step(lane, kind, false)->message;
    memset(message, 0, offsetof(struct step_message, invitation));
    message->lane = lane;
    message->rank = rank;
    message->buffer = (void *)buffer;
    message->bytes = message->total = bytes;
    message->tag = lane->tag;
    message->may_put = true;
    return message;
}

void lane_send(struct lane *lane, int to, unsigned stage, const void *buffer, uint64_t bytes)
{
    add_message(lane, STEP_SEND, to, buffer, bytes)->tag += stage;
}

void lane_receive(struct lane *lane, int from, unsigned stage, void *buffer, uint64_t bytes)
{
    add_message(lane, STEP_RECEIVE, from, buffer, bytes)->tag += stage;
}

void lane_piece(struct lane *lane, enum step_kind kind, int rank, const void *buffer, uint64_t bytes,
                uint64_t total)
{
    struct step_message *message = add_message(lane, kind, rank, buffer, bytes);
    message->total = total;
    message->may_put = false;
}

void lane_settle(struct lane *lane)
{
    add_step(lane, STEP_SETTLE, false);
}

/* Whether the lane's work on the GPU has ended. */
static bool gpu_is_done(struct lane *lane)
{
    if (likely(lane->gpu == GPU_IDLE))
        return true;
    struct gpu_work *work = lane->group->gpu.work;
    struct failure failure;
    int status = lane->gpu == GPU_QUEUED ? gpu_work_mark(work, &lane->mark, &failure) : 0;
    if (status == 0)
        status = gpu_work_reached(work, lane->mark, &failure);
    if (status < 0)
        group_fail_here(lane->group, CAUSE_GPU_FAILED, failure.text);
    lane->gpu = status == 0 ? GPU_MARKED : GPU_IDLE;
    lane->group->must_poll |= status == 0;
    return status != 0;
}

static bool queue_on_gpu(struct lane *lane, const struct step *step)
{
    struct gpu_work *work = lane->group->gpu.work;
    struct failure failure;
    int status = step->kind == STEP_REDUCE
                     ? gpu_work_reduce(work, &step->reduction, &failure)
                     : gpu_work_copy(work, step->copy.dst, step->copy.src, step->copy.bytes, &failure);
    if (status == 0)
        lane->gpu = GPU_QUEUED;
    else if (status == -EAGAIN)
        lane->group->must_poll = true;
    else
        group_fail_here(lane->group, CAUSE_GPU_FAILED, failure.text);
    return status == 0;
}

static bool mates_have_posted(const struct lane *lane, struct step *step)
{
    for (unsigned mates = step->sync.mates; mates; mates = step->sync.mates &= mates - 1) {
        const struct page *page = lane->group->mates[__builtin_ctz(mates)].page;
        if (__atomic_load_n(&page->lanes[lane->index].tick, __ATOMIC_ACQUIRE) < step->sync.tick)
            return false;
    }
    return true;
}

static void copy_on_host(const struct step *step)
{
    if (!step->copy.streaming) {
        memcpy(step->copy.dst, step->copy.src, step->copy.bytes);
        return;
    }
    stream_copy(step->copy.dst, step->copy.src, step->copy.bytes);
    stream_fence();
}

static bool take_step(struct lane *lane, struct step *step)
{
    if (step->on_gpu)
        return queue_on_gpu(lane, step);
    if (step->kind == STEP_WAIT)
        return mates_have_posted(lane, step);
    if (!gpu_is_done(lane) || lane->group->fault.cause)
        return false;
    switch (step->kind) {
    case STEP_COPY:
        copy_on_host(step);
        return true;
    case STEP_REDUCE:
        reduce_on_host(&step->reduction);
        return true;
    case STEP_POST:
        __atomic_store_n(&lane->group->page->lanes[lane->index].tick, step->sync.tick, __ATOMIC_RELEASE);
        mates_wake(lane->group);
        return true;
    case STEP_SETTLE:
        return lane->messages == 0;
    default:
        return traffic_start(step);
    }
}

bool lane_advance(struct lane *lane)
{
    gpurdma_group *group = lane->group;
    uint64_t strides = group->strides;
    while (lane->next < lane->count && !group->fault.cause && take_step(lane, &lane->steps[lane->next])) {
        lane->next++;
        group->strides++;
    }
    if (lane->count > 0 && lane->next == lane->count && lane->messages == 0 && gpu_is_done(lane)) {
        lane->count = lane->next = 0;
        group->strides++;
    }
    return group->strides != strides;
}

void lane_abandon(struct lane *lane)
{
    bool ended = true;
    for (unsigned i = 0; i < lane->count; i++)
        if (lane->steps[i].kind == STEP_SEND || lane->steps[i].kind == STEP_RECEIVE)
            ended &= traffic_cancel(&lane->steps[i]);
    if (gpu_is_done(lane) && ended)
        lane->count = lane->next = lane->messages = 0;
}
