/* Contiguous copies. */
#include "client-lib/checks.h"
#include "client-lib/overlap.h"
#include "client-lib/streams/streams.h"
#include "client-lib/submit.h"

static __attribute__((noinline)) int copy_in_full(gpurdma_region *dst, uint64_t dst_offset,
                                                  gpurdma_region *src, uint64_t src_offset, uint64_t size,
                                                  const struct gpurdma_copy_opts *opts,
                                                  gpurdma_request *request)
{
    struct submission submission;
    int status = check_sides(dst, src);
    if (status == 0)
        status = check_range(dst, dst_offset, size, "destination");
    if (status == 0)
        status = check_range(src, src_offset, size, "source");
    if (status == 0)
        status = check_ranges_apart(dst, dst_offset, src, src_offset, size);
    if (status == 0 && opts_on_stream(opts)) {
        struct gpurdma_layout to = {.size = sizeof(to), .region = dst, .offset = dst_offset, .bytes = size};
        struct gpurdma_layout from = {
            .size = sizeof(from), .region = src, .offset = src_offset, .bytes = size};
        return gpurdma_copy_layout(&to, &from, opts, request);
    }
    if (status == 0)
        status = submission_init(&submission, dst->client, RING_COPY, opts);
    if (status < 0)
        return status;
    submission.entry.dst = dst->handle;
    submission.entry.src = src->handle;
    submission.entry.size = size;
    submission.entry.dst_at = dst_offset;
    submission.entry.src_at = src_offset;
    return submit(dst->client, &submission, request);
}

/* True only of copies that copy_in_full would accept. */
static inline bool is_plainly_valid(const gpurdma_region *dst, uint64_t dst_offset, const gpurdma_region *src,
                                    uint64_t src_offset, uint64_t size)
{
    if (!dst || !src || dst->client != src->client || dst->client->forks != process_forks)
        return false;
    if (!(dst->access & ACCESS_WRITE) || !(src->access & ACCESS_READ) || region_lost(dst) || region_lost(src))
        return false;
    if (!range_fits(dst_offset, size, dst->size) || !range_fits(src_offset, size, src->size))
        return false;
    uint64_t to = dst->base + dst_offset, from = src->base + src_offset;
    return dst->space != src->space || to + size <= from || from + size <= to;
}

/* The common case takes two atomic operations and one cache line of the ring; all else is copy_in_full's. */
int gpurdma_copy(gpurdma_region *dst, uint64_t dst_offset, gpurdma_region *src, uint64_t src_offset,
                 uint64_t size, const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    if (unlikely(opts || !is_plainly_valid(dst, dst_offset, src, src_offset, size)))
        return copy_in_full(dst, dst_offset, src, src_offset, size, opts, request);
    struct requests *requests = &dst->client->requests;
    yield_lock(&requests->lock);
    if (unlikely(requests->free_count == 0 || requests->mode != REQUESTS_LIVE)) {
        yield_unlock(&requests->lock);
        return copy_in_full(dst, dst_offset, src, src_offset, size, opts, request);
    }
    uint64_t id = submit_take_slot(requests, 0, request ? 0 : SLOT_UNREPORTED, NULL);
    struct ring_request *entry = ring_plain_part(requests->rings, ring_slot(id));
    entry->id = id;
    entry->op = RING_COPY;
    entry->flags = request ? 0 : RING_QUIET;
    entry->priority = PRIORITY_NORMAL;
    entry->queue = 0;
    entry->dst = dst->handle;
    entry->src = src->handle;
    entry->size = size;
    entry->dst_at = dst_offset;
    entry->src_at = src_offset;
    entry->dst_layout_bytes = entry->src_layout_bytes = 0;
    if (request)
        *request = id;
    else
        requests->self_freeing++;
    requests_post(requests, id);
    yield_unlock(&requests->lock);
    requests_rouse_daemon(requests);
    return 0;
}
