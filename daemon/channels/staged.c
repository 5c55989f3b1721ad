#include "daemon/channels/staged.h"

#include <sys/mman.h>
#include <unistd.h>

#include "daemon/control/client.h"
#include "proto/bounce.h"
#include "proto/shm.h"

static void wake_server(struct task *task)
{
    struct client *client = container_of(task, struct client, staged.waking);
    struct bounce *bounce = client->staged.bounce;
    __atomic_exchange_n(&bounce->posted, client->staged.posted, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&bounce->server_asleep, __ATOMIC_SEQ_CST))
        futex_wake_all(&bounce->posted);
    intake_activate(client);
    client->node->engine.gave_news = true;
}

static void describe_job(const struct op *op, struct bounce_job *job)
{
    bool reading = op->kind == OP_COPY && op->src.region->ways & WAY_STAGED;
    const struct place *own = reading ? &op->src : &op->dst;
    job->handle = own->region->handle;
    job->streaming = op->streaming;
    if (op->kind == OP_ATOMIC) {
        job->op = BOUNCE_ATOMIC;
        job->size = sizeof(uint64_t);
        job->slots_offset = 0;
        job->atomic_kind = op->word.kind;
        job->operand = op->word.operand;
        job->expected = op->word.expected;
    } else {
        job->op = reading ? BOUNCE_READ : BOUNCE_WRITE;
        job->size = op->size;
        job->slots_offset = (uint32_t)(reading ? op->dst : op->src).extent.position;
    }
    job->extent_bytes = (uint32_t)extent_encode(job->extent, own->extent, op->kind == OP_COPY ? op->size : 8);
}

static void post_waiting(struct client *client)
{
    struct staged *staged = &client->staged;
    for (struct op *op;
         staged->posted - staged->done < BOUNCE_JOBS && (op = list_pop(&staged->waiting, struct op, link));) {
        describe_job(op, &staged->bounce->jobs[staged->posted++ % BOUNCE_JOBS]);
        list_append(&staged->running, &op->link);
        engine_defer(client->node, &staged->waking);
    }
}

static void start(struct node *node, struct op *op)
{
    struct client *client = (op->dst.region->ways & WAY_STAGED ? op->dst : op->src).region->client;
    if (client->staged.abandoned) {
        op_finish(node, op, client->staged.abandoned);
        return;
    }
    list_append(&client->staged.waiting, &op->link);
    post_waiting(client);
}

const struct channel staged_channel = {CHANNEL_STAGED, start};

bool staged_poll(struct client *client)
{
    struct staged *staged = &client->staged;
    struct node *node = client->node;
    if (list_empty(&staged->running))
        return false;
    uint32_t count = __atomic_load_n(&staged->bounce->done, __ATOMIC_SEQ_CST) - staged->done;
    if (count == 0 || count > staged->posted - staged->done)
        return false;
    while (count--) {
        struct op *op = list_pop(&staged->running, struct op, link);
        struct bounce_job *job = &staged->bounce->jobs[staged->done++ % BOUNCE_JOBS];
        uint32_t cause = __atomic_load_n(&job->cause, __ATOMIC_RELAXED);
        op->word.previous = __atomic_load_n(&job->previous, __ATOMIC_RELAXED);
        node->counters.library_bytes += op->size;
        node->counters.atomics += op->kind == OP_ATOMIC;
        /* The client does not get to choose what others are told. */
        op_finish(node, op, !cause || cause == CAUSE_GPU_FAILED ? (enum cause)cause : CAUSE_STAGED_FAILED);
    }
    post_waiting(client);
    return true;
}

void staged_abandon(struct client *client, enum cause cause)
{
    struct staged *staged = &client->staged;
    staged_poll(client);
    staged->abandoned = cause;
    task_cancel(&staged->waking);
    /* A stopped thread may yet do these, so they count as unanswered. */
    list_for_each (struct op, posted, &staged->running, link)
        posted->word.serial = posted->kind == OP_ATOMIC;
    for (struct op *op; (op = list_pop(&staged->running, struct op, link)) ||
                        (op = list_pop(&staged->waiting, struct op, link));)
        op_finish(client->node, op, cause);
}

void staged_init(struct client *client)
{
    staging_init(&client->staged.slots, client->node);
    list_init(&client->staged.running);
    list_init(&client->staged.waiting);
    task_init(&client->staged.waking, wake_server);
}

int staged_open(struct client *client, int fd, struct failure *failure)
{
    struct staged *staged = &client->staged;
    struct region *region = NULL;
    if (staged->bounce || !shm_is_safe(fd, 0, sizeof(struct bounce))) {
        close(fd);
        return failure_set(failure, CAUSE_INVALID, "bounce memory is one memfd, sealed against shrinking");
    }
    struct bounce *bounce = shm_map(fd, 0, sizeof(*bounce));
    if (!bounce || !(region = region_new(client->node, sizeof(bounce->slots)))) {
        close(fd);
    } else if (region_map(region, fd, 0, failure) == 0 &&
               staging_open(&staged->slots, region, BOUNCE_SLOT_BYTES) == 0) {
        staged->bounce = bounce;
        return 0;
    }
    if (region)
        region_unmap(region);
    region_unref(region);
    if (bounce)
        munmap(bounce, sizeof(*bounce));
    return failure_set(failure, CAUSE_NO_MEMORY, "%s", cause_text(CAUSE_NO_MEMORY));
}

void staged_free(struct client *client)
{
    if (!client->staged.bounce)
        return;
    task_cancel(&client->staged.waking);
    munmap(client->staged.bounce, sizeof(struct bounce));
    staging_free(&client->staged.slots);
}
