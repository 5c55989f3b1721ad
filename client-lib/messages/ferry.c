#include "client-lib/messages/ferry.h"

#include "client-lib/progress/retire.h"
#include "client-lib/streams/courier.h"
#include "client-lib/streams/streams.h"

/* Stands for the device of bytes that a held stream has left in place. */
#define BY_DAEMON (GPURDMA_HOST - 1)

struct ferry_block {
    struct ferry_job *job;
    uint64_t bytes;
};

struct dock {
    struct list link;
    struct ferry *ferry;
    int device;
    struct gpu_shuttle *shuttle;
    struct courier *courier; /* in its place, if BY_DAEMON */
    struct chore building;
    bool is_building;
    struct list waiting; /* jobs, for the shuttle or for a slot */
    unsigned first, count;
    struct ferry_block blocks[SHUTTLE_SLOTS];
};

void ferry_init(struct ferry *ferry, struct progress *progress)
{
    *ferry = (struct ferry){.progress = progress};
    list_init(&ferry->jobs);
    list_init(&ferry->docks);
}

void ferry_free(struct ferry *ferry)
{
    for (struct dock *dock; (dock = list_pop(&ferry->docks, struct dock, link));) {
        gpu_shuttle_free(dock->shuttle);
        courier_free(dock->courier);
        free(dock);
    }
}

static void enlist(struct ferry *ferry, struct ferry_job *job)
{
    if (list_empty(&job->link) && job->started < job->allowed)
        list_append(&ferry->jobs, &job->link);
}

void ferry_allow(struct ferry *ferry, struct ferry_job *job, uint64_t bytes)
{
    if (!job->link.next)
        list_init(&job->link);
    job->allowed = MIN(bytes, job->bytes);
    enlist(ferry, job);
    progress_rouse(ferry->progress);
}

void ferry_stop(struct ferry_job *job)
{
    job->bytes = job->allowed = job->started;
    if (job->link.next)
        list_remove(&job->link);
}

static void fail_job(struct ferry_job *job)
{
    job->failed = true;
    ferry_stop(job);
}

static bool is_built(const struct dock *dock)
{
    return dock->shuttle || dock->courier;
}

static void *slot_of(const struct dock *dock, unsigned slot)
{
    return dock->courier ? courier_slot(dock->courier, slot) : gpu_shuttle_slot(dock->shuttle, slot);
}

static void build(struct chore *chore)
{
    struct dock *dock = container_of(chore, struct dock, building);
    struct ferry *ferry = dock->ferry;
    struct progress *progress = ferry->progress;
    struct courier *courier = dock->device == BY_DAEMON ? courier_new(progress_client(progress)) : NULL;
    struct gpu_shuttle *shuttle = dock->device == BY_DAEMON ? NULL : gpu_shuttle_new(dock->device);
    progress_lock(progress);
    dock->shuttle = shuttle;
    dock->courier = courier;
    dock->is_building = false;
    for (struct ferry_job *job; (job = list_pop(&dock->waiting, struct ferry_job, link));) {
        job->failed = !is_built(dock);
        list_append(&ferry->jobs, &job->link);
    }
    ferry->chores--;
    progress_announce(progress);
    progress_rouse(progress);
    progress_unlock(progress);
}

static struct dock *dock_of(struct ferry *ferry, int device)
{
    list_for_each (struct dock, dock, &ferry->docks, link)
        if (dock->device == device)
            return dock;
    struct dock *made = malloc(sizeof(*made));
    if (!made)
        return NULL;
    *made = (struct dock){.ferry = ferry, .device = device, .building.run = build};
    list_init(&made->waiting);
    list_append(&ferry->docks, &made->link);
    return made;
}

static bool has_slot(struct dock *dock)
{
    if (!is_built(dock) && !dock->is_building) {
        dock->is_building = true;
        dock->ferry->chores++;
        (dock->device == BY_DAEMON ? progress_add_chore : progress_add_gpu_chore)(dock->ferry->progress,
                                                                                  &dock->building);
    }
    return is_built(dock) && dock->count < SHUTTLE_SLOTS;
}

static bool start_block(struct dock *dock, struct ferry_job *job, struct portion portion)
{
    unsigned slot = (dock->first + dock->count) % SHUTTLE_SLOTS;
    if (job->to_payload)
        memcpy(slot_of(dock, slot), job->shadow + job->started, portion.bytes);
    if (dock->courier)
        courier_start(dock->courier, slot, portion.address, portion.bytes, job->to_payload);
    else if (!gpu_shuttle_start(dock->shuttle, slot, portion.address, portion.bytes, job->to_payload))
        return false;
    dock->blocks[slot] = (struct ferry_block){job, portion.bytes};
    dock->count++;
    dock->ferry->running++;
    job->device = dock->device;
    job->started += portion.bytes;
    return true;
}

static void move_on_host(struct ferry_job *job, struct portion portion)
{
    uint8_t *shadow = job->shadow + job->started;
    memcpy(job->to_payload ? portion.address : shadow, job->to_payload ? shadow : portion.address,
           portion.bytes);
    job->done = job->started += portion.bytes;
}

/* Takes one step with a job that is in no list. */
static void advance(struct ferry *ferry, struct ferry_job *job)
{
    struct portion portion = payload_at(job->payload, job->started);
    portion.bytes = MIN(MIN(portion.bytes, SHUTTLE_SLOT_BYTES), job->bytes - job->started);
    if (streams_region_in_place(progress_client(ferry->progress),
                                (struct gpurdma_range){portion.address, portion.bytes}))
        portion.device = BY_DAEMON;
    /* Blocks must end in order, which only those of one GPU do by themselves. */
    if (job->started + portion.bytes > job->allowed ||
        (job->done < job->started && portion.device != job->device))
        return;
    if (portion.device == GPURDMA_HOST) {
        move_on_host(job, portion);
        enlist(ferry, job);
        job->moved(job);
        return;
    }
    struct dock *dock = job->failed ? NULL : dock_of(ferry, portion.device);
    if (dock && !has_slot(dock)) {
        list_append(&dock->waiting, &job->link);
    } else if (dock && start_block(dock, job, portion)) {
        enlist(ferry, job);
    } else {
        fail_job(job);
        job->moved(job);
    }
}

static bool end_block(struct ferry *ferry, struct dock *dock)
{
    enum shuttle_state state = dock->courier ? courier_check(dock->courier, dock->first)
                                             : gpu_shuttle_check(dock->shuttle, dock->first, false);
    if (state == SHUTTLE_RUNNING)
        return false;
    struct ferry_block block = dock->blocks[dock->first];
    struct ferry_job *job = block.job;
    if (state == SHUTTLE_FAILED)
        fail_job(job);
    else if (!job->to_payload)
        memcpy(job->shadow + job->done, slot_of(dock, dock->first), block.bytes);
    job->done += block.bytes;
    dock->first = (dock->first + 1) % SHUTTLE_SLOTS;
    dock->count--;
    ferry->running--;
    enlist(ferry, job);
    job->moved(job);
    return true;
}

static bool serve_dock(struct ferry *ferry, struct dock *dock)
{
    bool worked = false;
    while (dock->count && end_block(ferry, dock))
        worked = true;
    for (struct ferry_job *job; is_built(dock) && dock->count < SHUTTLE_SLOTS &&
                                (job = list_pop(&dock->waiting, struct ferry_job, link));)
        advance(ferry, job);
    return worked;
}

bool ferry_poll(struct ferry *ferry)
{
    bool worked = false;
    list_for_each (struct dock, dock, &ferry->docks, link)
        worked |= serve_dock(ferry, dock);
    struct ferry_job *job;
    for (unsigned i = 0; i < 2 * SHUTTLE_SLOTS && (job = list_pop(&ferry->jobs, struct ferry_job, link));
         i++) {
        advance(ferry, job);
        worked = true;
    }
    return worked;
}
