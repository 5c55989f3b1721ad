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

void cover_drop(struct cover *cover)
{
    gpurdma_client *client = cover->client;
    uint64_t now = clock_now();
    while (cover->count) {
        struct hold *hold = &cover->holds[--cover->count];
        struct registration *entry = hold->registration;
        list_remove(&hold->link);
        entry->used_at = now;
        list_remove(&entry->link);
        list_append(&client->registrations.entries, &entry->link);
    }
    trim(client);
    watch_idleness(client, now);
    progress_announce(&client->progress);
}

static bool fits(const gpurdma_region *region, struct gpurdma_range range, unsigned access)
{
    return !region_lost(region) && (region->access & access) &&
           range_fits((uintptr_t)range.address - region->base, range.size, region->size);
}

static bool is_current(const struct registration *entry)
{
    struct gpu_allocation now;
    return !entry->id ||
           (gpu_find_allocation(entry->region->address, entry->region->size, &now) && now.id == entry->id);
}

/* Whatever lies where this range does and has gone stale is given up on the way. */
static struct registration *find_kept(gpurdma_client *client, struct gpurdma_range range, unsigned access)
{
    list_for_each (struct registration, entry, &client->registrations.entries, link) {
        if (entry->unwanted || !overlaps(entry, (uintptr_t)range.address, range.size))
            continue;
        entry->unwanted = region_lost(entry->region) || !is_current(entry);
        if (!entry->unwanted && fits(entry->region, range, access))
            return entry;
    }
    return NULL;
}

static gpurdma_region *find_own(gpurdma_client *client, struct gpurdma_range range, unsigned access)
{
    gpurdma_region *found = NULL;
    pthread_mutex_lock(&client->mutex);
    for (uint32_t handle = 1; handle <= client->handles.highest && !found; handle++) {
        gpurdma_region *region = handles_find(&client->handles, handle);
        if (region && region->lendable && fits(region, range, access))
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

/* GPU memory is taken by the allocation, which then serves every other part of it too. */
static int register_anew(gpurdma_client *client, struct registration *entry, struct gpurdma_range range)
{
    struct gpu_allocation allocation = {0};
    if (gpu_find_allocation(range.address, range.size, &allocation))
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

static void enlist(gpurdma_client *client, struct registration *entry)
{
    entry->start = entry->region->base;
    entry->end = entry->start + entry->region->size;
    list_init(&entry->holds);
    list_append(&client->registrations.entries, &entry->link);
}

static struct registration *borrow(gpurdma_client *client, struct gpurdma_range range, unsigned access)
{
    gpurdma_region *region = client->registrations.registering ? NULL : find_own(client, range, access);
    struct registration *entry = region ? malloc(sizeof(*entry)) : NULL;
    if (entry) {
        *entry = (struct registration){.region = region, .borrowed = true};
        enlist(client, entry);
    }
    return entry;
}

static struct gpurdma_range next_range(const struct cover *cover)
{
    struct portion portion = payload_at(cover->payload, cover->covered);
    return (struct gpurdma_range){portion.address, MIN(portion.bytes, cover->bytes - cover->covered)};
}

static void extend(struct cover *cover, struct registration *entry, struct gpurdma_range range)
{
    struct hold *hold = &cover->holds[cover->count];
    *hold = (struct hold){.registration = entry, .cover = cover};
    list_append(&entry->holds, &hold->link);
    cover->pieces[cover->count++] =
        (struct gpurdma_piece){entry->region, (uintptr_t)range.address - entry->start, range.size};
    cover->covered += range.size;
}

bool cover_find(struct cover *cover)
{
    while (cover->covered < cover->bytes && cover->count < ACCEPT_REGIONS_MAX) {
        struct gpurdma_range range = next_range(cover);
        struct registration *entry =
            find_kept(cover->client, range, cover->access) ?: borrow(cover->client, range, cover->access);
        if (!entry)
            break;
        extend(cover, entry, range);
    }
    return cover->covered == cover->bytes;
}

/* With the lock, which it gives up meanwhile. */
static int register_next(struct cover *cover)
{
    gpurdma_client *client = cover->client;
    if (cover->count == ACCEPT_REGIONS_MAX)
        return fail(-E2BIG, "%s", TOO_MANY_BUFFERS);
    struct gpurdma_range range = next_range(cover);
    struct registration *entry = calloc(1, sizeof(*entry));
    if (!entry)
        return fail_memory();
    release_unwanted(client);
    client->registrations.registering = true;
    progress_unlock(&client->progress);
    int status = register_anew(client, entry, range);
    progress_lock(&client->progress);
    client->registrations.registering = false;
    if (status < 0) {
        free(entry);
        return status;
    }
    enlist(client, entry);
    extend(cover, entry, range);
    return 0;
}

int cover_complete(struct cover *cover)
{
    int status = 0;
    progress_lock(&cover->client->progress);
    while (status == 0 && !cover_find(cover))
        status = register_next(cover);
    progress_unlock(&cover->client->progress);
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
                hold->cover->evict(hold->cover);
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
