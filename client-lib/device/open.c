/* Checks the options of a set of device queues, and makes its memory. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client-lib/device/set.h"
#include "client-lib/mapping.h"
#include "client-lib/sized.h"
#include "proto/shm.h"

#define DEFAULT_DEPTH 4096U
#define DEFAULT_SPIN_US 10000U

_Static_assert(GPURDMA_DEVICE_FORMAT == DEVICE_FORMAT, "one format");

static int check_shape(const struct gpurdma_device_opts *opts)
{
    if (opts->format != DEVICE_FORMAT)
        return fail(-EPROTONOSUPPORT, "libgpurdma %s knows device queues of format %u, not %u; upgrade it",
                    GPURDMA_VERSION, DEVICE_FORMAT, opts->format);
    if (opts->device < GPURDMA_HOST)
        return fail(-EINVAL, "there is no device %d; pass GPURDMA_HOST or a CUDA ordinal", opts->device);
    if (opts->queue_count > DEVICE_QUEUES_MAX || opts->region_count > DEVICE_REGIONS_MAX)
        return fail(-E2BIG, "%u queues with %zu regions are too many; keep to %u and %u", opts->queue_count,
                    opts->region_count, DEVICE_QUEUES_MAX, DEVICE_REGIONS_MAX);
    if (!device_depth_is_valid(opts->depth))
        return fail(-EINVAL, "the depth is %u; choose a power of two from %u to %u", opts->depth,
                    DEVICE_DEPTH_MIN, DEVICE_DEPTH_MAX);
    if (opts->priority < GPURDMA_PRIORITY_BULK || opts->priority > GPURDMA_PRIORITY_URGENT)
        return fail(-EINVAL, "there is no priority %d; pass a GPURDMA_PRIORITY_*", opts->priority);
    if (opts->spin_us > DEVICE_SPIN_US_MAX)
        return fail(-EINVAL, "spin_us is %u; keep it within %u", opts->spin_us, DEVICE_SPIN_US_MAX);
    return opts->region_count && !opts->regions ? fail_null("regions") : 0;
}

static int check_region(gpurdma_client *client, gpurdma_region *region, size_t index)
{
    struct gpurdma_region_info info = {.size = sizeof(info)};
    if (!region || region->client != client)
        return fail(-EINVAL, "region %zu is NULL or another client's; pass one of this client's", index);
    if (!region->gpu && !region->attachment)
        return 0;
    int status = gpurdma_query(region, &info);
    if (status == 0 && info.device != GPURDMA_HOST && !(info.ways & (GPURDMA_WAY_DIRECT | GPURDMA_WAY_IPC)))
        return fail(-EOPNOTSUPP,
                    "region %zu is staged GPU memory, whose copies could wait for the kernel that asks for "
                    "them; allocate it with gpurdma_alloc (%s)",
                    index, info.why);
    return status;
}

static int check_regions(gpurdma_client *client, const struct gpurdma_device_opts *opts)
{
    const gpurdma_region *words = opts->notifications;
    if (words && (words->client != client || !words->mapping || words->base % sizeof(uint64_t) ||
                  words->size < sizeof(uint64_t)))
        return fail(-EINVAL,
                    "the notifications must be aligned 64-bit words in this client's own host memory; "
                    "allocate them with gpurdma_alloc and GPURDMA_HOST");
    int status = 0;
    for (size_t i = 0; i < opts->region_count && status == 0; i++)
        status = check_region(client, opts->regions[i], i);
    return status;
}

static size_t page_offset(const gpurdma_region *region)
{
    return region->base % (size_t)getpagesize();
}

static int map_notifications(gpurdma_device *set)
{
    const gpurdma_region *region = set->notifications;
    uint64_t begin = region->base - page_offset(region) - (uintptr_t)region->mapping->address;
    set->words.size = roundup(page_offset(region) + region->size, (size_t)getpagesize());
    set->words.host = shm_map(region->mapping->fd, begin, set->words.size);
    return set->words.host ? 0 : fail_system(errno, "map the notifications");
}

/* Fills in the addresses by which the posters reach everything. */
static int make_view(gpurdma_device *set, int device, struct gpurdma_device_view *view)
{
    struct queue_range ranges[QUEUE_RANGES] = {{set->memory->address, set->memory->mapping->size, 0},
                                               set->words};
    size_t queue_bytes = (size_t)view->queue_count * DEVICE_LINE_BYTES;
    size_t counter_bytes =
        roundup(queue_bytes + view->notification_count * sizeof(uint64_t), DEVICE_LINE_BYTES);
    if (device == GPURDMA_HOST) {
        if (!(set->host_counters = aligned_alloc(DEVICE_LINE_BYTES, counter_bytes)))
            return fail_memory();
        view->counters = (uintptr_t)memset(set->host_counters, 0, counter_bytes);
        for (size_t i = 0; i < QUEUE_RANGES; i++)
            ranges[i].on_gpu = (uintptr_t)ranges[i].host;
    } else {
        struct failure failure;
        if (queue_memory_new(device, ranges, counter_bytes, &view->counters, &set->gpu, &failure) < 0)
            return fail_with(&failure);
    }
    view->consumed = view->counters + queue_bytes;
    view->attention = ranges[0].on_gpu;
    view->alarms = ranges[0].on_gpu + set->map.alarms;
    view->progress = ranges[0].on_gpu + set->map.progress;
    view->entries = ranges[0].on_gpu + set->map.entries;
    view->notifications = set->notifications ? ranges[1].on_gpu + page_offset(set->notifications) : 0;
    return 0;
}

static int make_set(gpurdma_device *set, const struct gpurdma_device_opts *opts,
                    struct gpurdma_device_view *view)
{
    void *address;
    ctl__device__init(&set->shape);
    view->format = set->shape.format = opts->format;
    view->queue_count = set->shape.queues = opts->queue_count;
    view->depth = set->shape.depth = opts->depth;
    view->region_count = set->shape.region_count = (uint32_t)opts->region_count;
    view->notification_count = opts->notifications ? opts->notifications->size / sizeof(uint64_t) : 0;
    set->shape.priority = (uint32_t)(opts->priority - GPURDMA_PRIORITY_BULK);
    set->shape.spin_us = opts->spin_us;
    set->map = device_map(view->queue_count, view->depth, view->region_count);
    set->notifications = opts->notifications;

    if (!(set->handles = calloc(opts->region_count + 1, sizeof(uint32_t))))
        return fail_memory();
    for (size_t i = 0; i < opts->region_count; i++)
        set->handles[i] = opts->regions[i]->handle;
    int status = gpurdma_alloc(set->client, GPURDMA_HOST, set->map.bytes, &address, &set->memory);
    if (status == 0 && set->notifications)
        status = map_notifications(set);
    return status == 0 ? make_view(set, opts->device, view) : status;
}

void set_free(gpurdma_device *set, bool forked)
{
    if (set->gpu && !forked)
        queue_memory_free(set->gpu);
    if (set->words.host && !forked)
        munmap(set->words.host, set->words.size);
    free(set->host_counters);
    free(set->handles);
    free(set);
}

static int read_options(gpurdma_client *client, const struct gpurdma_device_opts *given,
                        struct gpurdma_device_opts *opts)
{
    int status = given ? sized_read(opts, sizeof(*opts), given, "gpurdma_device_opts") : fail_null("opts");
    if (status < 0)
        return status;
    opts->format = opts->format ?: 1;
    opts->queue_count = opts->queue_count ?: 1;
    opts->depth = opts->depth ?: DEFAULT_DEPTH;
    opts->spin_us = opts->spin_us ?: DEFAULT_SPIN_US;
    status = check_shape(opts);
    return status < 0 ? status : check_regions(client, opts);
}

int gpurdma_device_open(gpurdma_client *client, const struct gpurdma_device_opts *opts,
                        gpurdma_device **device, struct gpurdma_device_view *view)
{
    struct gpurdma_device_opts options;
    struct gpurdma_device_view made = {0};
    int status = client_check(client);
    if (status < 0)
        return status;
    if (!device || !view)
        return fail_null(device ? "view" : "device");
    if ((status = read_options(client, opts, &options)) < 0)
        return status;
    gpurdma_device *set = calloc(1, sizeof(*set));
    if (!set)
        return fail_memory();
    set->client = client;
    status = make_set(set, &options, &made);
    if (status == 0)
        status = set_enrol(set);
    if (status < 0) {
        gpurdma_region *memory = set->memory;
        set_free(set, false);
        if (memory)
            gpurdma_release(memory);
        return status;
    }
    *device = set;
    *view = made;
    return 0;
}
