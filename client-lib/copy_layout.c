/* Copies with layouts, to one destination or to several. */
#include "client-lib/checks.h"
#include "client-lib/encoded.h"
#include "client-lib/streams/streams.h"

int gpurdma_fan_out(const struct gpurdma_layout *const *dsts, size_t count, const struct gpurdma_layout *src,
                    const struct gpurdma_copy_opts *const *opts, gpurdma_request *requests)
{
    struct encoded_copy copy;
    int status = encoded_init(&copy, dsts, count, src);
    if (status < 0)
        return status;
    status = any_on_stream(opts, count) ? copy_on_stream(&copy, false, opts, requests)
                                        : encoded_submit(&copy, opts, requests);
    encoded_free(&copy);
    return status;
}

int gpurdma_copy_layout(const struct gpurdma_layout *dst, const struct gpurdma_layout *src,
                        const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    return gpurdma_fan_out(&dst, 1, src, &opts, request);
}

static struct gpurdma_layout pages_at(gpurdma_region *region, const uint64_t *offsets, size_t count,
                                      uint64_t page_size)
{
    return (struct gpurdma_layout){.size = sizeof(struct gpurdma_layout),
                                   .kind = GPURDMA_LAYOUT_PAGES,
                                   .region = region,
                                   .bytes = page_size,
                                   .count = count,
                                   .pages = offsets,
                                   .page_stride = 1};
}

int gpurdma_copy_pages(gpurdma_region *dst, const uint64_t *dst_offsets, gpurdma_region *src,
                       const uint64_t *src_offsets, size_t count, uint64_t page_size,
                       const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    if (count == 0 || page_size == 0)
        return gpurdma_copy(dst, 0, src, 0, 0, opts, request);
    int status = check_sides(dst, src);
    if (status < 0)
        return status;
    if (!dst_offsets || !src_offsets)
        return fail_null(dst_offsets ? "src_offsets" : "dst_offsets");
    if (count == 1)
        return gpurdma_copy(dst, dst_offsets[0], src, src_offsets[0], page_size, opts, request);
    struct gpurdma_layout to = pages_at(dst, dst_offsets, count, page_size);
    struct gpurdma_layout from = pages_at(src, src_offsets, count, page_size);
    return gpurdma_copy_layout(&to, &from, opts, request);
}
