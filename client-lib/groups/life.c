/* Opens and closes a group, and keeps what it needs meanwhile: its bell and its errands. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client-lib/groups/faults.h"
#include "client-lib/groups/traffic.h"
#include "client-lib/sized.h"
#include "client-lib/streams/streams.h"

#define JOIN_TIMEOUT_MS (5 * 60 * 1000)
#define TIMEOUT_MS (10 * 60 * 1000)
#define LAST_WORDS_MS 1000

static void ring(const struct mate *mate)
{
    eventfd_write(mate->bell, 1);
}

void mates_wake(gpurdma_group *group)
{
    /* Either this rank sees a mate asleep, or that mate's last look saw what this rank has stored. */
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    for (unsigned local = 0; local < group->mate_count; local++) {
        uint32_t *asleep = &group->mates[local].page->asleep;
        if (local != group->local && unlikely(__atomic_load_n(asleep, __ATOMIC_RELAXED)) &&
            __atomic_exchange_n(asleep, 0, __ATOMIC_RELAXED))
            ring(&group->mates[local]);
    }
}

void mates_alert(gpurdma_group *group, unsigned alert)
{
    for (unsigned local = 0; local < group->mate_count; local++)
        if (local != group->local &&
            !(__atomic_fetch_or(&group->mates[local].page->alerts, alert, __ATOMIC_ACQ_REL) & alert))
            ring(&group->mates[local]);
}

static void bell_rang(struct fd_watch *watch, uint32_t events)
{
    (void)watch;
    (void)events;
}

static void run_errand(struct chore *chore)
{
    gpurdma_group *group = container_of(chore, gpurdma_group, errand.chore);
    struct progress *progress = group->progress;
    group->errand.run(group);
    progress_lock(progress);
    group->errand.busy = false;
    if (group->errand.finish)
        group->errand.finish(group);
    progress_rouse(progress);
    progress_announce(progress);
    progress_unlock(progress);
}

static struct chore *errand_new(gpurdma_group *group, void (*run)(gpurdma_group *),
                                void (*finish)(gpurdma_group *))
{
    group->errand = (struct errand){.chore.run = run_errand, .run = run, .finish = finish, .busy = true};
    group->windows.failure.cause = CAUSE_NONE;
    return &group->errand.chore;
}

void errand_start(gpurdma_group *group, void (*run)(gpurdma_group *), void (*finish)(gpurdma_group *))
{
    progress_add_chore(group->progress, errand_new(group, run, finish));
}

void errand_start_on_gpu(gpurdma_group *group, void (*run)(gpurdma_group *), void (*finish)(gpurdma_group *))
{
    progress_add_gpu_chore(group->progress, errand_new(group, run, finish));
}

static void abort_locked(gpurdma_group *group)
{
    group_break(group, CAUSE_GROUP_ABORTED, group->rank, "rank %d aborted the group; form a new one",
                group->rank);
}

void gpurdma_group_abort(gpurdma_group *group)
{
    if (group_check(group) < 0)
        return;
    progress_lock(group->progress);
    abort_locked(group);
    progress_unlock(group->progress);
}

static bool has_no_work(void *argument)
{
    const gpurdma_group *group = argument;
    return list_empty(&group->calls) && list_empty(&group->messages) && !group->errand.busy;
}

static bool has_said_all(void *argument)
{
    return ((const gpurdma_group *)argument)->notices == 0;
}

static bool has_no_requests(void *argument)
{
    return ((const gpurdma_group *)argument)->inner_requests == 0;
}

static void end_work(gpurdma_group *group)
{
    progress_lock(group->progress);
    if (!list_empty(&group->calls) || !list_empty(&group->messages))
        abort_locked(group);
    group->closing = true;
    alarm_clear(group->progress, &group->alarm);
    progress_unlock(group->progress);
    progress_await(group->progress, -1, has_no_work, group);
}

static void say_farewell(gpurdma_group *group)
{
    progress_lock(group->progress);
    if (group->formed && !group->fault.cause)
        farewells_send(group);
    progress_unlock(group->progress);
    progress_await(group->progress, LAST_WORDS_MS, has_said_all, group);
}

static void fall_silent(gpurdma_group *group)
{
    progress_lock(group->progress);
    group->mute = true;
    progress_unlock(group->progress);
    gpurdma_endpoint_close(group->endpoint);
    progress_await(group->progress, -1, has_no_requests, group);
    progress_lock(group->progress);
    progress_remove_driver(group->progress, &group->driver);
    if (group->bell.fd >= 0)
        progress_unwatch(group->progress, &group->bell);
    progress_unlock(group->progress);
}

void mates_drop(gpurdma_group *group)
{
    for (unsigned local = 0; local < group->mate_count; local++) {
        struct mate *mate = &group->mates[local];
        if (mate->page && mate->page != group->page) {
            munmap(mate->page, HOST_SCRATCH_BYTES);
            close(mate->bell);
        }
    }
    free(group->mates);
    group->mates = NULL;
    group->mate_count = 0;
}

static void group_free(gpurdma_group *group)
{
    mates_drop(group);
    if (group->scratch_region)
        gpurdma_release(group->scratch_region);
    if (group->bell.fd >= 0)
        close(group->bell.fd);
    for (unsigned i = 0; i <= LANES; i++)
        free(group->lanes[i].steps);
    free(group->members);
    free(group->nodes);
    free(group->by_node);
    free(group);
}

void gpurdma_group_close(gpurdma_group *group)
{
    if (!group || group->client->forks != process_forks)
        return;
    streams_forget(group->client, group, CAUSE_CANCELLED);
    end_work(group);
    views_close(group);
    say_farewell(group);
    windows_close(group);
    fall_silent(group);
    gpu_side_free(group);
    traffic_detach(group);
    group_free(group);
}

static void close_driver(struct driver *driver)
{
    gpurdma_group_close(container_of(driver, gpurdma_group, driver));
}

static uint64_t nanoseconds(uint64_t ms, uint64_t otherwise)
{
    return MIN(ms ? ms : otherwise, TIMEOUT_MS_MAX) * MILLISECOND;
}

static gpurdma_group *group_new(gpurdma_client *client, int rank, int size,
                                const struct gpurdma_group_opts *opts)
{
    gpurdma_group *group = calloc(1, sizeof(*group));
    if (!group)
        return NULL;
    group->driver = (struct driver){.poll = group_poll, .arm = group_arm, .close = close_driver};
    group->client = client;
    group->progress = &client->progress;
    group->rank = rank;
    group->size = size;
    group->flags = opts->flags;
    group->timeout = nanoseconds(opts->timeout_ms, TIMEOUT_MS);
    group->join_timeout = nanoseconds(opts->join_timeout_ms, JOIN_TIMEOUT_MS);
    group->bell = (struct fd_watch){-1, bell_rang};
    group->alarm.fire = group_review;
    group->leaver = -1;
    list_init(&group->calls);
    list_init(&group->messages);
    for (unsigned i = 0; i <= LANES; i++) {
        group->lanes[i].group = group;
        group->lanes[i].index = i;
    }
    group->members = calloc((size_t)size, sizeof(*group->members));
    group->nodes = calloc((size_t)size, sizeof(*group->nodes));
    group->by_node = calloc((size_t)size, sizeof(*group->by_node));
    if (group->members && group->nodes && group->by_node)
        return group;
    group_free(group);
    return NULL;
}

static int equip(gpurdma_group *group)
{
    void *scratch;
    int status =
        gpurdma_alloc(group->client, GPURDMA_HOST, HOST_SCRATCH_BYTES, &scratch, &group->scratch_region);
    if (status < 0)
        return status;
    group->page = scratch;
    /* It is watched edge-triggered, so it need never be read. */
    if ((group->bell.fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        return fail_system(errno, "create a group's eventfd");
    if ((status = gpurdma_endpoint_open(group->client, NULL, &group->endpoint)) < 0)
        return status;
    progress_lock(group->progress);
    status = progress_watch(group->progress, &group->bell);
    if (status == 0)
        progress_add_driver(group->progress, &group->driver);
    progress_unlock(group->progress);
    if (status < 0)
        gpurdma_endpoint_close(group->endpoint);
    return status;
}

int gpurdma_group_open(gpurdma_client *client, int rank, int size, const struct gpurdma_group_opts *opts,
                       gpurdma_group **group)
{
    struct gpurdma_group_opts options;
    int status = client_check(client);
    if (status < 0 || (status = sized_read(&options, sizeof(options), opts, "gpurdma_group_opts")) < 0)
        return status;
    if (!group)
        return fail_null("group");
    if (size < 1 || size > GPURDMA_RANKS_MAX)
        return fail(-EINVAL, "a group cannot have %d ranks; it has 1 to %d", size, GPURDMA_RANKS_MAX);
    if (rank < 0 || rank >= size)
        return fail(-EINVAL, "there is no rank %d in a group of %d; ranks count from 0", rank, size);
    if (options.flags & ~(unsigned)GPURDMA_GROUP_NO_MAPPING || options.reserved)
        return fail(-EINVAL, "the flags %#x are unknown; pass 0 or GPURDMA_GROUP_NO_MAPPING", options.flags);
    if ((status = progress_start(client)) < 0)
        return status;
    gpurdma_group *made = group_new(client, rank, size, &options);
    if (!made)
        return fail_memory();
    if ((status = equip(made)) < 0) {
        group_free(made);
        return status;
    }
    *group = made;
    return 0;
}

int gpurdma_group_address(gpurdma_group *group, struct gpurdma_address *address)
{
    int status = group_check(group);
    return status < 0 ? status : gpurdma_endpoint_address(group->endpoint, address);
}

int gpurdma_group_query(gpurdma_group *group, struct gpurdma_group_info *info)
{
    int status = group_check(group);
    if (status < 0)
        return status;
    if (!info)
        return fail_null("info");
    if ((status = sized_check(info, "gpurdma_group_info")) < 0)
        return status;
    progress_lock(group->progress);
    struct gpurdma_group_info facts = {
        .rank = group->rank,
        .ranks = group->size,
        .status = cause_status(group->fault.cause),
        .culprit = group->fault.cause ? group->fault.culprit : -1,
        .scratch_bytes = HOST_SCRATCH_BYTES + (group->gpu.place.id ? GPU_SCRATCH_BYTES : 0),
    };
    if (group->formed) {
        facts.node = (int)group->node;
        facts.nodes = (int)group->node_count;
        facts.local_rank = (int)group->local;
        facts.local_ranks = (int)group->mate_count;
    }
    snprintf(facts.why, sizeof(facts.why), "%s", group->fault.cause ? group->fault.text : group->why);
    progress_unlock(group->progress);
    sized_write(info, info->size, &facts, sizeof(facts));
    return 0;
}
