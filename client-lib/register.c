/* Makes own regions, and finds out what memory they are. */
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "client-lib/announce.h"
#include "client-lib/client.h"
#include "client-lib/mapping.h"
#include "client-lib/protection.h"
#include "gpu-agent/gpu.h"
#include "proto/file.h"
#include "proto/limits.h"

struct registration {
    gpurdma_region **regions;
    size_t count;
};

static int enrol(gpurdma_client *client, void *argument, bool online)
{
    (void)online;
    const struct registration *registration = argument;
    pthread_mutex_lock(&client->mutex);
    int status = handles_add(&client->handles, registration->regions, registration->count);
    pthread_mutex_unlock(&client->mutex);
    if (status < 0)
        return status;
    status = announce_all(client, registration->regions, registration->count);
    pthread_mutex_lock(&client->mutex);
    if (status != 0)
        handles_remove(&client->handles, registration->regions, registration->count);
    for (size_t i = 0; status == 0 && i < registration->count; i++)
        registration->regions[i]->lendable = !registration->regions[i]->file;
    pthread_mutex_unlock(&client->mutex);
    return status;
}

static void place(gpurdma_region *region, void *address, size_t size)
{
    region->address = address;
    region->base = (uintptr_t)address;
    region->size = size;
    region->access = ACCESS_READ | ACCESS_WRITE;
}

static int allocate(gpurdma_region *region, int device, size_t size)
{
    if (device == GPURDMA_HOST) {
        int status = mapping_new(region->client, size, &region->mapping);
        if (status == 0)
            place(region, region->mapping->address, size);
        return status;
    }
    void *address;
    struct failure failure;
    int status = gpu_alloc(device, size, &address, &region->gpu_memory, &failure);
    if (status < 0)
        return fail(status, "%s", failure.text);
    place(region, address, size);
    region->gpu = region->may_stage = true;
    return 0;
}

int gpurdma_alloc(gpurdma_client *client, int device, size_t size, void **address, gpurdma_region **region)
{
    int status = client_check(client);
    if (status < 0)
        return status;
    if (!address || !region)
        return fail_null(address ? "region" : "address");
    if (size == 0)
        return fail(-EINVAL, "the size is 0; a region needs at least one byte");
    if (device < GPURDMA_HOST)
        return fail(-EINVAL, "there is no device %d; pass GPURDMA_HOST or a CUDA ordinal", device);

    gpurdma_region *made = region_new(client);
    if (!made)
        return fail_memory();
    made->allocated = true;
    status = allocate(made, device, size);
    if (status == 0)
        status = link_run(client, 0, enrol, &(struct registration){&made, 1});
    if (status < 0) {
        region_free(made);
        return status;
    }
    *address = made->address;
    *region = made;
    return 0;
}

static int identify(gpurdma_region *region, unsigned flags, struct protections *protections)
{
    region->mapping = mapping_get(region->client, region->address, region->size);
    if (region->mapping)
        return 0;
    struct failure failure;
    int status = gpu_identify(region->address, region->size, &region->gpu_memory, &failure);
    if (status < 0)
        return fail(status, "%s", failure.text);
    region->gpu = region->gpu_memory != NULL;
    region->may_stage = !(flags & GPURDMA_REGISTER_NO_STAGED);
    if (region->gpu)
        return 0;

    int access = protections_access(protections, region->address, region->size);
    if (access < 0)
        return access;
    region->access = (uint8_t)access;
    if (!region->may_stage)
        return fail(-EOPNOTSUPP,
                    "the host memory at %p can only be staged; allocate it with gpurdma_alloc, or leave out "
                    "GPURDMA_REGISTER_NO_STAGED",
                    region->address);
    return 0;
}

static int describe(gpurdma_region *region, struct gpurdma_range range, unsigned flags,
                    struct protections *protections)
{
    if (!range.address)
        return fail_null("address");
    if (range.size == 0)
        return fail(-EINVAL, "the size is 0; a region needs at least one byte");
    if (!range_fits((uintptr_t)range.address, range.size, UINTPTR_MAX) || range.size >= REGION_SIZE_UNKNOWN)
        return fail(-ERANGE, "%zu bytes at %p overflow the address space; check the size", range.size,
                    range.address);
    place(region, range.address, range.size);
    return identify(region, flags, protections);
}

static int describe_all(gpurdma_client *client, const struct gpurdma_range *ranges, size_t count,
                        unsigned flags, gpurdma_region **regions)
{
    struct protections protections = {0};
    int status = 0;
    for (size_t i = 0; i < count && status == 0; i++) {
        regions[i] = region_new(client);
        status = regions[i] ? describe(regions[i], ranges[i], flags, &protections) : fail_memory();
        if (status < 0 && count > 1)
            error_format("range %zu: %s", i, gpurdma_last_error());
    }
    protections_free(&protections);
    return status;
}

int gpurdma_register_batch(gpurdma_client *client, const struct gpurdma_range *ranges, size_t count,
                           unsigned flags, gpurdma_region **regions)
{
    int status = client_check(client);
    if (status < 0)
        return status;
    if (flags & ~(unsigned)GPURDMA_REGISTER_NO_STAGED)
        return fail(-EINVAL, "the flags %#x are unknown; pass 0 or GPURDMA_REGISTER_NO_STAGED", flags);
    if (count == 0)
        return 0;
    if (!ranges || !regions)
        return fail_null(ranges ? "regions" : "ranges");
    if (count > CLIENT_REGIONS_MAX)
        return fail(-E2BIG,
                    "%zu ranges are more than the %u regions of a client; register fewer, larger ones", count,
                    CLIENT_REGIONS_MAX);

    gpurdma_region **made = calloc(count, sizeof(gpurdma_region *));
    if (!made)
        return fail_memory();
    status = describe_all(client, ranges, count, flags, made);
    if (status == 0)
        status = link_run(client, 0, enrol, &(struct registration){made, count});
    if (status == 0)
        memcpy(regions, made, count * sizeof(gpurdma_region *));
    for (size_t i = 0; i < count && status < 0; i++)
        region_free(made[i]);
    free(made);
    return status;
}

int gpurdma_register(gpurdma_client *client, void *address, size_t size, unsigned flags,
                     gpurdma_region **region)
{
    return gpurdma_register_batch(client, &(struct gpurdma_range){address, size}, 1, flags, region);
}

static int place_in_file(gpurdma_region *region, const struct file_facts *facts, uint64_t offset,
                         uint64_t size)
{
    if (size == 0 && offset >= facts->size)
        return fail(-EINVAL,
                    "the file has %" PRIu64 " bytes, so none from offset %" PRIu64
                    " on; pass the size that it is to get",
                    facts->size, offset);
    region->size = size ? size : facts->size - offset;
    if (!range_fits(offset, region->size, REGION_SIZE_UNKNOWN - 1))
        return fail(-ERANGE, "%" PRIu64 " bytes at offset %" PRIu64 " overflow a file; check both", size,
                    offset);
    bool can_grow = S_ISREG(facts->mode) && (facts->access & ACCESS_WRITE);
    if (!can_grow && !range_fits(offset, region->size, facts->size))
        return fail(-ERANGE,
                    "%" PRIu64 " bytes at offset %" PRIu64 " leave the file of %" PRIu64
                    " bytes, which cannot grow through this descriptor; check the offset and the size",
                    size, offset, facts->size);
    region->file = true;
    region->access = (uint8_t)facts->access;
    region->base = offset;
    /* Inode numbers are small and dense, so the devices are spread far apart. */
    region->space = ((facts->device + 1) * 0x9e3779b97f4a7c15U + facts->inode) | 1ULL << 63;
    return 0;
}

static int describe_file(gpurdma_region *region, int fd, uint64_t offset, uint64_t size)
{
    struct file_facts facts;
    struct failure failure;
    int status = file_examine(fd, &facts, &failure);
    if (status < 0)
        return fail(status, "%s", failure.text);
    if ((status = place_in_file(region, &facts, offset, size)) < 0)
        return status;
    region->fd = fcntl(fd, F_DUPFD_CLOEXEC, 0); /* for a restarted daemon */
    return region->fd < 0 ? fail_cause(CAUSE_NO_MEMORY) : 0;
}

int gpurdma_register_file(gpurdma_client *client, int fd, uint64_t offset, uint64_t size,
                          gpurdma_region **region)
{
    int status = client_check(client);
    if (status < 0)
        return status;
    if (!region)
        return fail_null("region");
    gpurdma_region *made = region_new(client);
    if (!made)
        return fail_memory();
    status = describe_file(made, fd, offset, size);
    if (status == 0)
        status = link_run(client, 0, enrol, &(struct registration){&made, 1});
    if (status == 0)
        *region = made;
    else
        region_free(made);
    return status;
}
