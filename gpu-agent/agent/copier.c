#include "gpu-agent/agent/copier.h"

#include <sched.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "proto/shm.h"

#define SPIN_FOR_JOBS (50 * MICROSECOND)
#define SPIN_FOR_GPU (500 * MICROSECOND) /* longer than a chunk takes over PCIe */
#define LONGEST_NAP (2 * MILLISECOND)

static void log_failure(struct copier *copier, CUresult result)
{
    uint64_t now = clock_now();
    if (now - copier->logged_at < SECOND)
        return;
    copier->logged_at = now;
    fprintf(stderr, "gpurdma-agent: a copy failed with %s\n", cuda_error_name(result));
}

static void complete(struct copier *copier, struct list *ended)
{
    struct agent_ring *ring = copier->ring;
    pthread_mutex_lock(&copier->lock);
    uint32_t done = ring->done;
    for (struct copy *copy; (copy = list_pop(ended, struct copy, link));) {
        uint32_t number = copy - copier->copies;
        if (copy->result)
            log_failure(copier, copy->result);
        ring->jobs[number].cause = copy->result ? CAUSE_GPU_FAILED : CAUSE_NONE;
        ring->jobs[number].kernels = copy->kernels;
        ring->completions[done++ % AGENT_JOBS] = number;
    }
    __atomic_exchange_n(&ring->done, done, __ATOMIC_SEQ_CST);
    pthread_mutex_unlock(&copier->lock);
    if (__atomic_load_n(&ring->daemon_asleep, __ATOMIC_SEQ_CST) &&
        __atomic_exchange_n(&ring->daemon_asleep, 0, __ATOMIC_SEQ_CST))
        eventfd_write(copier->doorbell, 1);
}

static void copy_unpinned(const struct cuda_driver *cuda, struct copy *copy)
{
    exit_if_ruined(cuda->cuCtxSetCurrent(copy->context));
    while (copy->dst.cursor.left && !copy->result) {
        struct pieces pieces;
        pieces_take(&pieces, &copy->dst, &copy->src);
        copy->result = pieces_copy_unpinned(cuda, &pieces);
    }
    exit_if_ruined(cuda->cuStreamSynchronize(CU_STREAM_LEGACY));
}

static void *serve_unpinned(void *context)
{
    struct copier *copier = context;
    for (;;) {
        struct copy *copy;
        struct list ended;
        pthread_mutex_lock(&copier->lock);
        while (!(copy = list_pop(&copier->unpinned, struct copy, link)))
            pthread_cond_wait(&copier->unpinned_came, &copier->lock);
        pthread_mutex_unlock(&copier->lock);
        copy_unpinned(copier->gpus->cuda, copy);
        list_init(&ended);
        list_append(&ended, &copy->link);
        complete(copier, &ended);
    }
    return NULL;
}

static bool read_side(const struct agent_side *side, const uint64_t *encoded, uint32_t size,
                      struct copy_side *into)
{
    struct extent extent;
    if (side->extent_bytes > EXTENT_BYTES_MAX ||
        extent_decode(encoded, side->extent_bytes, size, side->size, &extent))
        return false;
    into->base = side->address;
    cursor_start(&into->cursor, extent, size);
    return true;
}

static bool is_ready(const struct gpus *gpus, int place)
{
    return place < 0 || __atomic_load_n(&gpus->all[place].open, __ATOMIC_ACQUIRE);
}

/* The daemon is trusted to leave a job alone while it runs, so the cursors may point into it. */
static bool read_job(const struct gpus *gpus, const struct agent_job *job, struct copy *copy)
{
    int highest = MAX(job->dst.place, job->src.place);
    return job->size && job->priority < PRIORITY_COUNT && highest >= 0 && highest < gpus->count &&
           is_ready(gpus, job->dst.place) && is_ready(gpus, job->src.place) &&
           read_side(&job->dst, job->extents, job->size, &copy->dst) &&
           read_side(&job->src, job->extents + job->dst.extent_bytes / sizeof(uint64_t), job->size,
                     &copy->src);
}

static void dispatch(struct copier *copier, const struct agent_job *job, struct copy *copy)
{
    int dst = job->dst.place, src = job->src.place;
    struct gpu *gpu = &copier->gpus->all[dst >= 0 ? dst : src];
    enum direction direction = src < 0 ? HOST_TO_GPU : dst < 0 ? GPU_TO_HOST : GPU_TO_GPU;
    copy->context = gpu->context;
    if (dst == AGENT_UNPINNED || src == AGENT_UNPINNED) {
        pthread_mutex_lock(&copier->lock);
        list_append(&copier->unpinned, &copy->link);
        pthread_cond_signal(&copier->unpinned_came);
        pthread_mutex_unlock(&copier->lock);
        return;
    }
    /* To or from the host, a chunk that ends early lets the next stage begin. */
    copy->mergeable = direction == GPU_TO_GPU;
    if (direction == GPU_TO_GPU && src != dst)
        copy->source_lane = &copier->gpus->all[src].lanes[direction][job->priority];
    copy->host_side = src < 0 ? &copy->src : dst < 0 ? &copy->dst : NULL;
    copy->plain = job->plain && direction != GPU_TO_GPU;
    struct lane *lane = &(copy->plain ? gpu->plain_lanes : gpu->lanes)[direction][job->priority];
    if (!copy->plain &&
        ((job->pack_dst && copy->dst.cursor.layout) || (job->pack_src && copy->src.cursor.layout))) {
        exit_if_ruined(lane->cuda->cuCtxSetCurrent(lane->context));
        copy->by_kernel = packer_accepts(lane, copy);
    }
    if (list_empty(&lane->link))
        list_append(job->priority == PRIORITY_URGENT ? copier->lanes.next : &copier->lanes, &lane->link);
    list_append(&lane->waiting, &copy->link);
}

static bool take_jobs(struct copier *copier, struct list *ended)
{
    const struct agent_ring *ring = copier->ring;
    uint32_t first = copier->taken, posted = __atomic_load_n(&ring->posted, __ATOMIC_ACQUIRE);
    if (posted != first) /* a job's number may have come back from the unpinned thread */
        (void)__atomic_load_n(&ring->done, __ATOMIC_ACQUIRE);
    for (; copier->taken != posted; copier->taken++) {
        uint32_t number = ring->submissions[copier->taken % AGENT_JOBS] % AGENT_JOBS;
        struct copy *copy = &copier->copies[number];
        *copy = (struct copy){0};
        if (read_job(copier->gpus, &ring->jobs[number], copy)) {
            dispatch(copier, &ring->jobs[number], copy);
        } else {
            copy->result = CUDA_ERROR_INVALID_VALUE;
            list_append(ended, &copy->link);
        }
    }
    return posted != first;
}

/* Returns whether anything moved. */
static bool turn(struct copier *copier)
{
    struct list ended;
    list_init(&ended);
    bool moved = take_jobs(copier, &ended);
    list_for_each (struct lane, lane, &copier->lanes, link) {
        unsigned passed = lane->marks_passed;
        exit_if_ruined(lane_advance(lane, &ended));
        moved |= lane->marks_passed != passed;
        if (lane_is_idle(lane))
            list_remove(&lane->link);
    }
    if (!list_empty(&ended))
        complete(copier, &ended);
    return moved;
}

static void sleep_for_jobs(struct copier *copier, uint64_t timeout)
{
    struct agent_ring *ring = copier->ring;
    __atomic_store_n(&ring->agent_asleep, 1, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&ring->posted, __ATOMIC_SEQ_CST) == copier->taken)
        futex_wait(&ring->posted, copier->taken, timeout);
    __atomic_store_n(&ring->agent_asleep, 0, __ATOMIC_RELAXED);
}

/* Events wake nobody, so a slow GPU is looked at after naps that grow with the wait. */
static void *feed_lanes(void *context)
{
    struct copier *copier = context;
    uint64_t moved_at = 0;
    prctl(PR_SET_TIMERSLACK, 5 * MICROSECOND);
    for (;;) {
        if (turn(copier))
            moved_at = clock_now();
        uint64_t waited = clock_now() - moved_at;
        bool gpu_busy = !list_empty(&copier->lanes);
        if (waited < (gpu_busy ? SPIN_FOR_GPU : SPIN_FOR_JOBS))
            sched_yield();
        else
            sleep_for_jobs(copier, gpu_busy ? MIN(waited / 8, LONGEST_NAP) : UINT64_MAX);
    }
    return NULL;
}

int copier_start(struct copier *copier, const struct gpus *gpus, struct agent_ring *ring, int doorbell)
{
    pthread_t thread;
    *copier = (struct copier){.gpus = gpus,
                              .ring = ring,
                              .doorbell = doorbell,
                              .lock = PTHREAD_MUTEX_INITIALIZER,
                              .unpinned_came = PTHREAD_COND_INITIALIZER};
    list_init(&copier->lanes);
    list_init(&copier->unpinned);
    int error = pthread_create(&thread, NULL, feed_lanes, copier);
    return error ? -error : -pthread_create(&thread, NULL, serve_unpinned, copier);
}
