#include "client-lib/submit.h"

int gpurdma_watch(gpurdma_region *region, const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    struct submission submission;
    int status = region_check(region, "region");
    if (status == 0)
        status = submission_init(&submission, region->client, RING_WATCH, opts);
    if (status < 0)
        return status;
    if (!region->attachment)
        return fail(-EINVAL, "the region is this client's own; watch a region from gpurdma_attach");
    submission.entry.src = region->handle;
    return submit(region->client, &submission, request);
}
