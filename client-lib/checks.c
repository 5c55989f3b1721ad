#include "client-lib/checks.h"

#include <inttypes.h>

#include "client-lib/client.h"

int check_access(const gpurdma_region *region, unsigned access, const char *role)
{
    if (region_lost(region))
        return fail_lost(region);
    unsigned missing = access & ~(unsigned)region->access;
    if (!missing)
        return 0;
    if (!region->attachment && region->file)
        return fail(-EACCES, "the %s file is not open for %s; open it with O_RDWR, and register it again",
                    role, missing & ACCESS_WRITE ? "writing" : "reading");
    if (!region->attachment)
        return fail(-EACCES, "the %s region at %p is read-only memory; register memory that is writable",
                    role, region->address);
    return fail(-EACCES, "the %s region cannot be %s: %s", role, missing & ACCESS_WRITE ? "written" : "read",
                cause_text(missing & ACCESS_WRITE ? CAUSE_NO_WRITE : CAUSE_NO_READ));
}

int check_range(const gpurdma_region *region, uint64_t offset, uint64_t size, const char *role)
{
    if (range_fits(offset, size, region->size))
        return 0;
    if (region->size == REGION_SIZE_UNKNOWN)
        return fail(-ERANGE, "%" PRIu64 " bytes at offset %" PRIu64 " overflow the %s region; check both",
                    size, offset, role);
    return fail(-ERANGE,
                "%" PRIu64 " bytes at offset %" PRIu64 " leave the %s region of %" PRIu64
                " bytes; check the offset and the size",
                size, offset, role, region->size);
}

int check_sides(const gpurdma_region *dst, const gpurdma_region *src)
{
    int status = region_check(dst, "dst");
    if (status == 0)
        status = region_check(src, "src");
    if (status < 0)
        return status;
    if (dst->client != src->client)
        return fail(-EINVAL, "the source and the destination belong to different clients; share one, and "
                             "attach its token in the other's client");
    status = check_access(dst, ACCESS_WRITE, "destination");
    return status < 0 ? status : check_access(src, ACCESS_READ, "source");
}
