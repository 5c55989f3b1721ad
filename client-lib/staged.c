#include "client-lib/staged.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client-lib/client.h"
#include "gpu-agent/gpu.h"
#include "proto/process_order.h"
#include "proto/shm.h"

static enum cause do_atomic(const gpurdma_region *region, struct bounce_job *job, struct extent extent)
{
    if (region->gpu || extent.layout || (region->base + extent.position) % sizeof(uint64_t) != 0)
        return CAUSE_BAD_WORD;
    if (job->atomic_kind < ATOMIC_SET || job->atomic_kind > ATOMIC_COMPARE_SWAP)
        return CAUSE_INVALID;
    uint64_t *word = (uint64_t *)((uint8_t *)region->address + extent.position);
    job->previous = atomic_apply(word, job->atomic_kind, job->operand, job->expected);
    return CAUSE_NONE;
}

static enum cause do_copy(struct staged *staged, const gpurdma_region *region, const struct bounce_job *job,
                          struct extent extent)
{
    if (!range_fits(job->slots_offset, job->size, sizeof(staged->bounce->slots)))
        return CAUSE_INVALID;
    uint8_t *packed = staged->bounce->slots + job->slots_offset;
    if (region->gpu) {
        if (!staged->stager)
            staged->stager = gpu_stager_new(staged->bounce->slots, sizeof(staged->bounce->slots));
        if (!staged->stager)
            return CAUSE_NO_MEMORY;
        return gpu_stager_copy(staged->stager, region->gpu_memory, extent, packed, job->size,
                               job->op == BOUNCE_WRITE);
    }
    struct cursor cursor;
    cursor_start(&cursor, extent, job->size);
    if (job->op == BOUNCE_WRITE)
        cursor_scatter(region->address, &cursor, packed, job->size, job->streaming);
    else
        cursor_gather(packed, region->address, &cursor, job->size);
    return CAUSE_NONE;
}

/* The job is a private copy. */
static enum cause do_job(struct staged *staged, const gpurdma_region *region, struct bounce_job *job)
{
    if (job->op < BOUNCE_READ || job->op > BOUNCE_ATOMIC)
        return CAUSE_INVALID;
    if (job->op != BOUNCE_READ && !(region->access & ACCESS_WRITE))
        return CAUSE_NO_WRITE;
    struct extent extent;
    uint64_t size = job->op == BOUNCE_ATOMIC ? sizeof(uint64_t) : job->size;
    enum cause cause = extent_decode(job->extent, job->extent_bytes, size, region->size, &extent);
    if (cause)
        return cause;
    return job->op == BOUNCE_ATOMIC ? do_atomic(region, job, extent) : do_copy(staged, region, job, extent);
}

/* Keeps the region from being released until the next call. Handle 0 only lets go of the last. */
static const gpurdma_region *hold_region(gpurdma_client *client, uint32_t handle)
{
    pthread_mutex_lock(&client->mutex);
    const gpurdma_region *region = handles_find(&client->handles, handle);
    if (region && !region->may_stage)
        region = NULL;
    client->staged.serving = region;
    if (client->staged.waiters > 0)
        pthread_cond_broadcast(&client->changed);
    pthread_mutex_unlock(&client->mutex);
    return region;
}

void staged_await_region(gpurdma_client *client, const gpurdma_region *region)
{
    client->staged.waiters++;
    while (client->staged.serving == region)
        pthread_cond_wait(&client->changed, &client->mutex);
    client->staged.waiters--;
}

static void serve(gpurdma_client *client, struct bounce_job *shared)
{
    struct bounce_job job;
    memcpy(&job, shared, offsetof(struct bounce_job, extent));
    if (job.extent_bytes > sizeof(job.extent)) {
        shared->cause = CAUSE_INVALID;
        return;
    }
    memcpy(job.extent, shared->extent, job.extent_bytes);
    process_order_acquire();
    const gpurdma_region *region = hold_region(client, job.handle);
    shared->cause = region ? do_job(&client->staged, region, &job) : CAUSE_STAGED_FAILED;
    shared->previous = job.previous;
    hold_region(client, 0);
    process_order_release();
}

static void await_job(struct bounce *bounce, uint32_t done, struct spin *spin)
{
    for (uint64_t began = 0; __atomic_load_n(&bounce->posted, __ATOMIC_SEQ_CST) == done;) {
        uint64_t now = clock_now();
        began = began ? began : now;
        if (now - began < YIELD_TIME && spin_pays(spin, now)) {
            spin_yield(spin);
            continue;
        }
        /* Ordered before the kernel's look at `posted`. */
        __atomic_store_n(&bounce->server_asleep, 1, __ATOMIC_SEQ_CST);
        futex_wait(&bounce->posted, done, UINT64_MAX);
        __atomic_store_n(&bounce->server_asleep, 0, __ATOMIC_RELAXED);
    }
}

static void *server_thread(void *argument)
{
    gpurdma_client *client = argument;
    struct bounce *bounce = client->staged.bounce;
    struct spin spin = {0};
    for (uint32_t done = 0; !__atomic_load_n(&client->staged.stopping, __ATOMIC_SEQ_CST);) {
        await_job(bounce, done, &spin);
        if (__atomic_load_n(&client->staged.stopping, __ATOMIC_SEQ_CST))
            break;
        serve(client, &bounce->jobs[done % BOUNCE_JOBS]);
        __atomic_exchange_n(&bounce->done, ++done, __ATOMIC_SEQ_CST);
        requests_rouse_daemon(&client->requests);
    }
    return NULL;
}

static int make_bounce(struct staged *staged)
{
    int fd = shm_create("gpurdma-bounce", sizeof(struct bounce));
    if (fd < 0)
        return fail_system(-fd, "create the memory for staging");
    struct bounce *bounce = shm_map(fd, 0, sizeof(struct bounce));
    if (!bounce) {
        int status = fail_system(errno, "map the memory for staging");
        close(fd);
        return status;
    }
    staged->fd = fd;
    staged->bounce = bounce;
    return 0;
}

static int start(gpurdma_client *client)
{
    struct staged *staged = &client->staged;
    int status = staged->bounce ? 0 : make_bounce(staged);
    if (!staged->bounce)
        return status;
    staged->bounce->posted = staged->bounce->done = staged->bounce->server_asleep = 0;
    staged->stopping = false;
    status = thread_start(&staged->thread, "gpurdma-staged", server_thread, client);
    if (status < 0)
        return status;
    staged->running = true;

    Ctl__SetBounce body = CTL__SET_BOUNCE__INIT;
    Ctl__Call call = CALL_OF(SET_BOUNCE, set_bounce, &body);
    status = call_daemon(client, &call, &staged->fd, 1, NULL);
    if (status != 0)
        staged_stop(staged);
    return status;
}

int staged_start(gpurdma_client *client)
{
    pthread_mutex_lock(&client->setup);
    int status = client->staged.running ? 0 : start(client);
    pthread_mutex_unlock(&client->setup);
    return status;
}

void staged_stop(struct staged *staged)
{
    if (!staged->running)
        return;
    __atomic_store_n(&staged->stopping, true, __ATOMIC_SEQ_CST);
    /* Changing the word also stops a thread that is on its way to sleep. */
    __atomic_fetch_add(&staged->bounce->posted, 1, __ATOMIC_SEQ_CST);
    futex_wake_all(&staged->bounce->posted);
    pthread_join(staged->thread, NULL);
    staged->running = false;
}

void staged_free(struct staged *staged, bool forked)
{
    if (!staged->bounce)
        return;
    if (!forked) {
        if (staged->stager)
            gpu_stager_free(staged->stager);
        munmap(staged->bounce, sizeof(struct bounce));
    }
    close(staged->fd);
}
