/* The GPU channel: ops become jobs in the agent's ring. */
#include <errno.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include "daemon/channels/gpu/agent.h"
#include "proto/shm.h"

#define JOBS_KEPT_FOR_PLAIN 32U /* the others may all be stuck behind a kernel */

static struct agent *agent_of(struct agent_jobs *jobs)
{
    return container_of(jobs, struct agent, jobs);
}

/* Once a turn, so that the agent sees neighbouring jobs together and can merge them. */
static void publish(struct task *task)
{
    struct agent_jobs *jobs = container_of(task, struct agent_jobs, publish);
    struct agent_ring *ring = jobs->ring;
    __atomic_exchange_n(&ring->posted, jobs->posted, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&ring->agent_asleep, __ATOMIC_SEQ_CST) &&
        __atomic_exchange_n(&ring->agent_asleep, 0, __ATOMIC_SEQ_CST))
        futex_wake_all(&ring->posted);
    agent_of(jobs)->node->engine.gave_news = true;
}

/* An import that was opened again is checked again. */
static bool lies_in_import(const struct region *region)
{
    const struct agent_memory *memory = region->agent_memory;
    return range_fits(memory->offset, region->size, memory->import->mapping.size);
}

static struct agent_side describe_side(const struct place *place, uint32_t size, uint64_t *extent)
{
    const struct agent_memory *memory = place->region->agent_memory;
    return (struct agent_side){.address = memory->import->mapping.address + memory->offset,
                               .size = place->region->size,
                               .place = memory->import->mapping.place,
                               .extent_bytes = extent_encode(extent, place->extent, size)};
}

static void post(struct node *node, struct agent_jobs *jobs, struct op *op)
{
    uint32_t number = jobs->spare[--jobs->spare_count];
    struct agent_job *job = &jobs->ring->jobs[number];
    job->dst = describe_side(&op->dst, op->size, job->extents);
    job->src = describe_side(&op->src, op->size, job->extents + job->dst.extent_bytes / sizeof(uint64_t));
    job->size = op->size;
    job->priority = op->priority;
    job->plain = op->plain;
    job->pack_dst = op->pack_dst;
    job->pack_src = op->pack_src;
    jobs->ops[number] = op;
    list_append(&jobs->running, &op->link);
    jobs->ring->submissions[jobs->posted++ % AGENT_JOBS] = number;
    engine_defer(node, &jobs->publish);
    poller_activate(node, &jobs->poller);
}

static void start(struct node *node, struct op *op)
{
    struct agent_jobs *jobs = &node->agent->jobs;
    if (!trials_admit(&node->agent->trials, op) || !imports_are_ready(node->agent, op))
        return;
    if (!lies_in_import(op->dst.region) || !lies_in_import(op->src.region))
        op_finish(node, op, CAUSE_GPU_FAILED);
    else if (jobs->spare_count > (op->plain ? 0 : JOBS_KEPT_FOR_PLAIN))
        post(node, jobs, op);
    else
        fair_queue_push(op->plain ? &jobs->plain_backlog : &jobs->backlog, op->priority, &op->link);
}

const struct channel gpu_channel = {CHANNEL_GPU, start};

static void finish(struct node *node, struct agent_jobs *jobs, uint32_t number, enum cause cause)
{
    struct op *op = jobs->ops[number];
    if (!op)
        return;
    if (!cause) {
        node->counters.gpu_bytes += op->size;
        node->counters.gpu_kernels += jobs->ring->jobs[number].kernels;
    }
    jobs->ops[number] = NULL;
    jobs->spare[jobs->spare_count++] = number;
    list_remove(&op->link);
    op_finish(node, op, cause);
}

static bool collect(struct node *node, struct agent_jobs *jobs)
{
    const struct agent_ring *ring = jobs->ring;
    uint32_t count = __atomic_load_n(&ring->done, __ATOMIC_ACQUIRE) - jobs->done;
    for (uint32_t i = 0; i < MIN(count, AGENT_JOBS); i++) {
        uint32_t number = ring->completions[jobs->done++ % AGENT_JOBS] % AGENT_JOBS;
        finish(node, jobs, number, ring->jobs[number].cause ? CAUSE_GPU_FAILED : CAUSE_NONE);
    }
    return count;
}

static bool poll_ring(struct poller *poller)
{
    struct agent_jobs *jobs = container_of(poller, struct agent_jobs, poller);
    struct node *node = agent_of(jobs)->node;
    if (!collect(node, jobs))
        return false;
    while (jobs->spare_count > JOBS_KEPT_FOR_PLAIN && !fair_queue_is_empty(&jobs->backlog))
        post(node, jobs, fair_queue_pop(&jobs->backlog, struct op, link));
    while (jobs->spare_count && !fair_queue_is_empty(&jobs->plain_backlog))
        post(node, jobs, fair_queue_pop(&jobs->plain_backlog, struct op, link));
    return true;
}

static bool arm(struct poller *poller)
{
    struct agent_jobs *jobs = container_of(poller, struct agent_jobs, poller);
    __atomic_store_n(&jobs->ring->daemon_asleep, 1, __ATOMIC_SEQ_CST);
    return __atomic_load_n(&jobs->ring->done, __ATOMIC_SEQ_CST) == jobs->done;
}

static void doorbell_rang(struct watch *watch, uint32_t events)
{
    struct agent_jobs *jobs = container_of(watch, struct agent_jobs, doorbell);
    eventfd_t count;
    (void)events;
    eventfd_read(watch->fd, &count);
    poller_activate(agent_of(jobs)->node, &jobs->poller);
}

static void make_all_spare(struct agent_jobs *jobs)
{
    memset(jobs->ops, 0, sizeof(jobs->ops));
    for (jobs->spare_count = 0; jobs->spare_count < AGENT_JOBS; jobs->spare_count++)
        jobs->spare[jobs->spare_count] = AGENT_JOBS - 1 - jobs->spare_count;
}

void jobs_init(struct agent *agent)
{
    struct agent_jobs *jobs = &agent->jobs;
    jobs->ring_fd = -1;
    jobs->doorbell = (struct watch){.fd = -1, .ready = doorbell_rang};
    poller_init(&jobs->poller, poll_ring, arm);
    task_init(&jobs->publish, publish);
    fair_queue_init(&jobs->backlog);
    fair_queue_init(&jobs->plain_backlog);
    list_init(&jobs->running);
    make_all_spare(jobs);
}

/* What one attempt has made is kept for the next, and for all agents. */
int jobs_make_ring(struct agent *agent)
{
    struct agent_jobs *jobs = &agent->jobs;
    if (jobs->ring_fd < 0)
        jobs->ring_fd = shm_create("gpurdma-agent-ring", sizeof(struct agent_ring));
    if (jobs->ring_fd < 0)
        return jobs->ring_fd;
    if (!jobs->ring)
        jobs->ring = shm_map(jobs->ring_fd, 0, sizeof(struct agent_ring));
    if (!jobs->ring)
        return -errno;
    if (jobs->doorbell.fd < 0)
        jobs->doorbell.fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return jobs->doorbell.fd < 0 ? -errno : engine_watch(agent->node, &jobs->doorbell, EPOLLIN);
}

void jobs_lose(struct agent *agent, struct list *posted, struct list *unposted)
{
    struct agent_jobs *jobs = &agent->jobs;
    list_init(posted);
    list_init(unposted);
    if (!jobs->ring)
        return;
    collect(agent->node, jobs);
    list_take(posted, &jobs->running);
    make_all_spare(jobs);
    for (struct op *op; (op = fair_queue_pop(&jobs->backlog, struct op, link));)
        list_append(unposted, &op->link);
    for (struct op *op; (op = fair_queue_pop(&jobs->plain_backlog, struct op, link));)
        list_append(unposted, &op->link);
    jobs->posted = jobs->done = jobs->ring->posted = jobs->ring->done = 0;
}

void jobs_free(struct agent *agent)
{
    struct agent_jobs *jobs = &agent->jobs;
    poller_deactivate(&jobs->poller);
    task_cancel(&jobs->publish);
    if (jobs->doorbell.fd >= 0) {
        engine_unwatch(agent->node, &jobs->doorbell);
        close(jobs->doorbell.fd);
    }
    if (jobs->ring)
        munmap(jobs->ring, sizeof(struct agent_ring));
    if (jobs->ring_fd >= 0)
        close(jobs->ring_fd);
}
