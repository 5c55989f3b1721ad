#include "client-lib/messages/registrations.h"

#include <stdlib.h>

#include "client-lib/client.h"
#include "gpu-agent/locate.h"

#define KEPT_MAX 128
#define KEPT_BYTES_MAX (16384 * MIB)
#define IDLE_TIME SECOND

struct registration {
    struct list link, holds;
    gpurdma_region *region;
    uintptr_t start, end;
    uint64_t id; /* of its GPU allocation, or 0 */
    uint64_t used_at;
    bool borrowed; /* the region is the program's */
    bool unwanted; /* it goes once nothing holds it */
    bool leaving;  /* a thread is releasing it */
};

static bool overlaps(const struct registration *entry, uintptr_t start, uint64_t size)
{
    return entry->start < start + size && start < entry->end;
}

static bool is_free(const struct registration *entry)
{
    return list_empty(&entry->holds) && !entry->leaving;
}

static struct registration *first_unwanted(const struct list *entries)
{
    /* The analyser does not see that a freed entry has left the list. */
    // NOLINTBEGIN(clang-analyzer-unix.Malloc)
    list_for_each (struct registration, entry, entries, link)
        if (entry->unwanted && is_free(entry))
            return entry;
    // NOLINTEND(clang-analyzer-unix.Malloc)
    return NULL;
}

/* With the lock, which it gives up meanwhile. */
static void release_unwanted(gpurdma_client *client)
{
    for (struct registration *entry; (entry = first_unwanted(&client->registrations.entries));) {
        entry->leaving = true;
        if (!entry->borrowed) {
            progress_unlock(&client->progress);
            gpurdma_release(entry->region);
            progress_lock(&client->progress);
        }
        list_remove(&entry->link);
        free(entry);
        progress_announce(&client->progress);
    }
}

static void sweep(struct chore *chore)
{
    gpurdma_client *client = container_of(chore, gpurdma_client, registrations.sweep);
    progress_lock(&client->progress);
    client->registrations.sweep_due = false;
    release_unwanted(client);
    progress_unlock(&client->progress);
}

static void sweep_soon(gpurdma_client *client)
{
    if (!client->registrations.sweep_due)
        progress_add_chore(&client->progress, &client->registrations.sweep);
    client->registrations.sweep_due = true;
}

static void watch_idleness(gpurdma_client *client, uint64_t now)
{
    if (!client->registrations.idle_is_set)
        alarm_set(&client->progress, &client->registrations.idle, now + IDLE_TIME / 2);
    client->registrations.idle_is_set = true;
}

static void expire(struct alarm *alarm)
{
    gpurdma_client *client = container_of(alarm, gpurdma_client, registrations.idle);
    uint64_t now = clock_now();
    client->registrations.idle_is_set = false;
    list_for_each (struct registration, entry, &client->registrations.entries, link) {
        if (!is_free(entry))
            continue;
        entry->unwanted |= now - entry->used_at >= IDLE_TIME;
        if (entry->unwanted)
            sweep_soon(client);
        else
            watch_idleness(client, now);
    }
}

void registrations_init(struct registrations *registrations)
{
    *registrations = (struct registrations){.idle.fire = expire, .sweep.run = sweep};
    list_init(&registrations->entries);
}

static void trim(gpurdma_client *client)
{
    struct list *entries = &client->registrations.entries;
    uint64_t count = 0, bytes = 0;
    for (struct list *link = entries->prev; link != entries; link = link->prev) {
        struct registration *entry = container_of(link, struct registration, link);
        if (!is_free(entry))
            continue;
        bytes += entry->borrowed ? 0 : entry->end - entry->start;
        entry->unwanted |= ++count > KEPT_MAX || (count > 1 && bytes > KEPT_BYTES_MAX);
        if (entry->unwanted)
            sweep_soon(client);
    }
}

void hold_drop(gpurdma_client *client, struct hold *hold)
{
    struct registration *entry = hold->registration;
    if (!entry)
        return;
    list_remove(&hold->link);
    hold->registration = NULL;
    entry->used_at = clock_now();
    list_remove(&entry->link);
    list_append(&client->registrations.entries, &entry->link);
    trim(client);
    watch_idleness(client, entry->used_at);
    progress_announce(&client->progress);
}

static bool fits(const gpurdma_region *region, struct gpurdma_range range, enum fit fit)
{
    if (region_lost(region))
        return false;
    if (fit == FIT_EXACT)
        return region->address == range.address && region->size == range.size &&
               (region->access & ACCESS_WRITE);
    return range_fits((uintptr_t)range.address - region->base, range.size, region->size);
}

static bool is_current(const struct registration *entry)
{
    struct gpu_allocation now;
    return !entry->id ||
           (gpu_find_allocation(entry->region->address, entry->region->size, &now) && now.id == entry->id);
}

/* Whatever lies where this range does and has gone stale is given up on the way. */
static struct registration *find_kept(gpurdma_client *client, struct gpurdma_range range, enum fit fit)
{
    list_for_each (struct registration, entry, &client->registrations.entries, link) {
        if (entry->unwanted || !overlaps(entry, (uintptr_t)range.address, range.size))
            continue;
        entry->unwanted = region_lost(entry->region) || !is_current(entry);
        if (!entry->unwanted && fits(entry->region, range, fit))
            return entry;
    }
    return NULL;
}

static gpurdma_region *find_own(gpurdma_client *client, struct gpurdma_range range, enum fit fit)
{
    gpurdma_region *found = NULL;
    pthread_mutex_lock(&client->mutex);
    for (uint32_t handle = 1; handle <= client->handles.highest && !found; handle++) {
        gpurdma_region *region = handles_find(&client->handles, handle);
        if (region && region->lendable && fits(region, range, fit))
            found = region;
    }
    pthread_mutex_unlock(&client->mutex);
    return found;
}

static bool stop_lending(gpurdma_region *region)
{
    pthread_mutex_lock(&region->client->mutex);
    bool was_lendable = region->lendable;
    region->lendable = false;
    pthread_mutex_unlock(&region->client->mutex);
    return was_lendable;
}

/* A source takes its whole allocation, which then serves every other part of it too. */
static int register_anew(gpurdma_client *client, struct registration *entry, struct gpurdma_range range,
                         enum fit fit)
{
    struct gpu_allocation allocation = {0};
    if (gpu_find_allocation(range.address, range.size, &allocation) && fit == FIT_WITHIN)
        range = (struct gpurdma_range){allocation.address, allocation.size};
    int status = gpurdma_register(client, range.address, range.size, 0, &entry->region);
    if (status < 0)
        return status;
    stop_lending(entry->region);
    entry->id = allocation.id;
    /* Nothing would tell when other memory is freed. */
    entry->unwanted = !entry->id && !entry->region->mapping;
    return 0;
}

/* With the lock, which it may give up meanwhile. */
static int add_entry(gpurdma_client *client, struct gpurdma_range range, enum fit fit,
                     struct registration **added)
{
    struct registration *entry = calloc(1, sizeof(*entry));
    if (!entry)
        return fail_memory();
    release_unwanted(client);
    entry->region = find_own(client, range, fit);
    entry->borrowed = entry->region;
    if (!entry->region) {
        progress_unlock(&client->progress);
        int status = register_anew(client, entry, range, fit);
        progress_lock(&client->progress);
        if (status < 0) {
            free(entry);
            return status;
        }
    }
    entry->start = entry->region->base;
    entry->end = entry->start + entry->region->size;
    list_init(&entry->holds);
    list_append(&client->registrations.entries, &entry->link);
    *added = entry;
    return 0;
}

int hold_take(gpurdma_client *client, struct hold *hold, struct local *local, struct gpurdma_range range,
              enum fit fit)
{
    progress_lock(&client->progress);
    struct registration *entry = find_kept(client, range, fit);
    int status = entry ? 0 : add_entry(client, range, fit, &entry);
    if (status == 0) {
        *hold = (struct hold){.registration = entry,
                              .local = local,
                              .region = entry->region,
                              .offset = (uintptr_t)range.address - entry->start};
        list_append(&entry->holds, &hold->link);
    }
    progress_unlock(&client->progress);
    return status;
}

struct forgetting {
    gpurdma_client *client;
    const gpurdma_region *region;
};

/* Also waits for other threads' releases, since the memory may be freed next. */
static bool is_let_go(void *argument)
{
    const struct forgetting *forgetting = argument;
    list_for_each (struct registration, entry, &forgetting->client->registrations.entries, link)
        if (entry->leaving || (entry->region == forgetting->region && !list_empty(&entry->holds)))
            return false;
    return true;
}

static void let_go(gpurdma_client *client, const gpurdma_region *region, uintptr_t start, uint64_t size)
{
    bool any = false;
    progress_lock(&client->progress);
    list_for_each (struct registration, entry, &client->registrations.entries, link) {
        if (!overlaps(entry, start, size))
            continue;
        any = entry->unwanted = true;
        if (entry->region == region)
            list_for_each (struct hold, hold, &entry->holds, link)
                hold->local->cancel(hold->local, CAUSE_RELEASED);
    }
    release_unwanted(client);
    progress_unlock(&client->progress);
    if (any)
        progress_await(&client->progress, -1, is_let_go, &(struct forgetting){client, region});
}

void registrations_forget(gpurdma_region *region)
{
    if (stop_lending(region) && progress_is_started(&region->client->progress))
        let_go(region->client, region, region->base, region->size);
}

void registrations_flush(gpurdma_client *client)
{
    let_go(client, NULL, 0, UINT64_MAX);
}
