#include "client-lib/checks.h"

#include <inttypes.h>

#include "client-lib/attach.h"
#include "client-lib/client.h"
#include "client-lib/grant.h"

int check_access(const gpurdma_region *region, unsigned access, const char *role)
{
    if (region_lost(region))
        return fail_lost(region);
    unsigned missing = access & ~(unsigned)region->access;
    if (!missing)
        return 0;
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

/* An attached token of the client's own stops standing for its addresses when it is revoked. */
static bool is_stale_alias(const gpurdma_region *region)
{
    if (!region->attachment || region->space != 0)
        return false;
    pthread_mutex_lock(&region->client->mutex);
    bool stale = !grants_region(region->client, &region->attachment->token.grant, region->member);
    pthread_mutex_unlock(&region->client->mutex);
    return stale;
}

static int check_overlap(const gpurdma_region *dst, struct extent to, const gpurdma_region *src,
                         struct extent from, uint64_t size)
{
    if (size == 0 || dst->space != src->space || dst->base >= src->base + src->size ||
        src->base >= dst->base + dst->size)
        return 0;
    enum cause cause = extents_overlap(dst->base, to, src->base, from, size);
    if (cause == CAUSE_NO_MEMORY)
        return fail_memory();
    if (cause == CAUSE_NONE || is_stale_alias(dst) || is_stale_alias(src))
        return 0;
    if (to.layout || from.layout)
        return fail_cause(CAUSE_OVERLAP);
    return fail(-EINVAL, "%" PRIu64 " bytes from offset %" PRIu64 " to offset %" PRIu64 ": %s", size,
                from.position, to.position, cause_text(CAUSE_OVERLAP));
}

int check_placement(const gpurdma_region *dst, struct extent to, const gpurdma_region *src,
                    struct extent from, uint64_t size)
{
    int status = check_overlap(dst, to, src, from, size);
    if (status == 0 && dst->remote && src->remote)
        return fail_cause(CAUSE_BOTH_REMOTE);
    return status;
}
