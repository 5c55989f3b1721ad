/* Registering regions. The rails of one device share a registration, since each counts as locked memory. */
#include "daemon/base/log.h"
#include "daemon/channels/verbs/rail.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

/* Where the memory is: in the dma-buf from start on, or with an fd of -1 at that address. */
struct source {
    int fd;
    uint64_t start;
};

int pin_failure(struct failure *failure, const struct device *device, uint64_t size, int error)
{
    struct rlimit limit;
    if (error != ENOMEM && error != EPERM)
        return failure_set(failure, CAUSE_NIC_FAILED, "%s cannot register %" PRIu64 " bytes: %s",
                           device_name(device), size, strerror(error));
    if (getrlimit(RLIMIT_MEMLOCK, &limit) || limit.rlim_cur == RLIM_INFINITY)
        return failure_set(failure, CAUSE_NO_MEMORY,
                           "%s has no room to register %" PRIu64 " more bytes; release some regions",
                           device_name(device), size);
    return failure_set(failure, CAUSE_MEMLOCK,
                       "cannot pin %" PRIu64 " more bytes for %s, as the daemon may lock %" PRIu64
                       " bytes in all; raise LimitMEMLOCK= in its unit (or ulimit -l), or release regions",
                       size, device_name(device), (uint64_t)limit.rlim_cur);
}

static int dmabuf_failure(struct failure *failure, const struct device *device, int error)
{
    bool unsupported = error == EOPNOTSUPP || error == EPROTONOSUPPORT;
    return failure_set(failure, CAUSE_NIC_FAILED, "%s cannot register the dma-buf: %s; %s",
                       device_name(device), strerror(error),
                       unsupported ? "that takes a NIC and a kernel with dma-buf support"
                                   : "check the GPU's free BAR1 space and its PCIe path to the NIC");
}

static struct ibv_mr *register_segment(const struct region *region, struct ibv_pd *pd, int fd, uint64_t start,
                                       uint64_t length)
{
    /* Every write is followed by a read of the same place, and iWARP writes to a read's sink from afar. */
    int access = IBV_ACCESS_REMOTE_READ;
    if (!region->read_only)
        access |= IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
    /* The iova equals the offset, so the two agree within a page of any size. */
    if (fd >= 0)
        return ibv_reg_dmabuf_mr(pd, start, length, start, fd, access);
    return ibv_reg_mr_iova2(pd, (void *)start, length, start, access);
}

static void keys_free(struct keys *keys)
{
    for (uint32_t i = 0; i < keys->count; i++) {
        int error = keys->segments[i].mr ? ibv_dereg_mr(keys->segments[i].mr) : 0;
        if (error)
            log_error("cannot deregister memory, which stays pinned: %s", strerror(error));
    }
    free(keys);
}

/* Returns NULL with errno set. A device that has failed gets blank keys, so that the others go on. */
static struct keys *keys_make(const struct region *region, const struct device *device, struct source source)
{
    uint64_t segment_bytes = 1ULL << (63 - __builtin_clzll(MIN(device->limits.max_mr_size, 1ULL << 46)));
    struct keys *keys = malloc(sizeof(*keys) + (region->size / segment_bytes + 1) * sizeof(struct key));
    if (!keys)
        return NULL;
    *keys = (struct keys){.segment_bytes = segment_bytes};
    bool blank = __atomic_load_n(&device->failed, __ATOMIC_RELAXED);
    for (uint64_t done = 0; done < region->size; done += segment_bytes) {
        uint64_t start = source.start + done;
        if (blank) {
            keys->segments[keys->count++] = (struct key){0};
            continue;
        }
        struct ibv_mr *mr =
            register_segment(region, device->pd, source.fd, start, MIN(segment_bytes, region->size - done));
        if (!mr) {
            int error = errno;
            keys_free(keys);
            errno = error;
            return NULL;
        }
        keys->segments[keys->count++] = (struct key){start, mr->lkey, mr->rkey, mr};
    }
    return keys;
}

static void set_keys(struct region *region, const struct device *device, struct keys *keys)
{
    for (unsigned i = 0; i < region->node->rail_count; i++)
        if (region->node->verbs->rails[i].device == device)
            region->keys[i] = keys;
}

static int pin(struct region *region, struct source source, struct failure *failure)
{
    for (unsigned i = 0; i < region->node->rail_count; i++) {
        const struct device *device = region->node->verbs->rails[i].device;
        if (region->keys[i])
            continue;
        struct keys *keys = keys_make(region, device, source);
        if (!keys) {
            int error = errno;
            verbs_unpin(region);
            return source.fd < 0 ? pin_failure(failure, device, region->size, error)
                                 : dmabuf_failure(failure, device, error);
        }
        set_keys(region, device, keys);
    }
    return 0;
}

int verbs_pin(struct region *region, struct failure *failure)
{
    return pin(region, (struct source){-1, (uintptr_t)region->base}, failure);
}

int verbs_pin_dmabuf(struct region *region, int fd, uint64_t offset, struct failure *failure)
{
    if (!region->node->rail_count)
        return failure_set(failure, CAUSE_NO_PATH, "no rail could use a dma-buf: %s",
                           region->node->verbs->note);
    off_t size = lseek(fd, 0, SEEK_END);
    if (size < 0)
        return failure_set(failure, CAUSE_INVALID, "the descriptor is no dma-buf: %s", strerror(errno));
    if (!range_fits(offset, region->size, (uint64_t)size))
        return failure_set(failure, CAUSE_RANGE,
                           "%" PRIu64 " bytes at offset %" PRIu64 " do not fit a dma-buf of %" PRIu64,
                           region->size, offset, (uint64_t)size);
    return pin(region, (struct source){fd, offset}, failure);
}

void verbs_unpin(struct region *region)
{
    for (unsigned i = 0; i < region->node->rail_count; i++) {
        struct keys *keys = region->keys[i];
        if (!keys)
            continue;
        set_keys(region, region->node->verbs->rails[i].device, NULL);
        keys_free(keys);
    }
}
