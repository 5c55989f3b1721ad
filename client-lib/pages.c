/* Copies of scattered pages. */
#include <inttypes.h>
#include <string.h>

#include "client-lib/checks.h"
#include "client-lib/submit.h"

typedef uint64_t word_pair __attribute__((vector_size(16)));

/* An encoded extent (proto/layout/layout.h). */
static size_t encoded_bytes(size_t count)
{
    return sizeof(uint64_t) + layout_bytes(LAYOUT_PAGES, count);
}

/* Copies the offsets, and tells whether none exceeds `last`, which is below 2^63. An offset that does sets
 * the top bit of itself or of the difference, and that test needs no more than any CPU's vector instructions.
 */
static bool copy_offsets(uint64_t *out, const uint64_t *offsets, size_t count, uint64_t last)
{
    word_pair seen = {0}, lasts = {last, last};
    size_t i = 0;
#pragma GCC unroll 4
    for (; i + 2 <= count; i += 2) {
        word_pair pair;
        memcpy(&pair, offsets + i, sizeof(pair));
        memcpy(out + i, &pair, sizeof(pair));
        seen |= pair | (lasts - pair);
    }
    if (i < count) {
        out[i] = offsets[i];
        seen[0] |= out[i] | (last - out[i]);
    }
    return (seen[0] | seen[1]) >> 63 == 0;
}

struct side {
    const gpurdma_region *region;
    const uint64_t *offsets;
    const char *role;
};

static int fail_page(struct side side, size_t count, uint64_t page_size)
{
    size_t i = 0;
    while (i < count - 1 && range_fits(side.offsets[i], page_size, side.region->size))
        i++;
    check_range(side.region, side.offsets[i], page_size, side.role);
    return fail(-ERANGE, "page %zu: %s", i, gpurdma_last_error());
}

static int encode(void *out, struct side side, size_t count, uint64_t page_size, struct extent *extent)
{
    uint64_t *position = out;
    struct layout *layout = (struct layout *)(position + 1);
    *position = 0;
    *layout = (struct layout){.kind = LAYOUT_PAGES, .count = (uint32_t)count, .unit = page_size};
    *extent = (struct extent){.layout = layout};
    if (page_size > side.region->size ||
        !copy_offsets(layout->words, side.offsets, count, side.region->size - page_size))
        return fail_page(side, count, page_size);
    return 0;
}

static int describe(struct submission *submission, struct side dst, struct side src, size_t count,
                    uint64_t page_size)
{
    struct ring_request *entry = &submission->entry;
    const struct block *block = submission->block;
    size_t bytes = encoded_bytes(count);
    entry->dst = dst.region->handle;
    entry->src = src.region->handle;
    entry->size = count * page_size;
    entry->dst_at = block->offset;
    entry->src_at = block->offset + bytes;
    entry->dst_layout_bytes = entry->src_layout_bytes = (uint32_t)bytes;

    struct extent to = {0}, from = {0};
    int status = encode(block->address, dst, count, page_size, &to);
    if (status == 0)
        status = encode((uint8_t *)block->address + bytes, src, count, page_size, &from);
    return status < 0 ? status : check_placement(dst.region, to, src.region, from, entry->size);
}

static int take_block(struct requests *requests, size_t size, struct block **block)
{
    /* Finished requests give their blocks back, also for a caller that never waits. */
    yield_lock(&requests->lock);
    requests_reap(requests);
    yield_unlock(&requests->lock);
    int status = arena_take(&requests->arena, size, block);
    arena_trim(&requests->arena);
    return status;
}

static int check_pages(const uint64_t *dst_offsets, const uint64_t *src_offsets, size_t count,
                       uint64_t page_size)
{
    if (!dst_offsets || !src_offsets)
        return fail_null(dst_offsets ? "src_offsets" : "dst_offsets");
    if (count > LAYOUT_ENTRIES_MAX)
        return fail(-E2BIG, "a copy can have %u pages, not %zu; split it into several", LAYOUT_ENTRIES_MAX,
                    count);
    if (page_size > UINT64_MAX / count)
        return fail(-ERANGE, "%zu pages of %" PRIu64 " bytes overflow 64 bits; check the page size", count,
                    page_size);
    return 0;
}

int gpurdma_copy_pages(gpurdma_region *dst, const uint64_t *dst_offsets, gpurdma_region *src,
                       const uint64_t *src_offsets, size_t count, uint64_t page_size,
                       const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    if (count == 0 || page_size == 0)
        return gpurdma_copy(dst, 0, src, 0, 0, opts, request);
    int status = check_sides(dst, src);
    if (status == 0)
        status = check_pages(dst_offsets, src_offsets, count, page_size);
    if (status < 0)
        return status;
    if (count == 1)
        return gpurdma_copy(dst, dst_offsets[0], src, src_offsets[0], page_size, opts, request);

    gpurdma_client *client = dst->client;
    struct submission submission;
    status = submission_init(&submission, client, RING_COPY, opts);
    if (status == 0)
        status = take_block(&client->requests, 2 * encoded_bytes(count), &submission.block);
    if (status < 0)
        return status;
    status = describe(&submission, (struct side){dst, dst_offsets, "destination"},
                      (struct side){src, src_offsets, "source"}, count, page_size);
    if (status == 0)
        status = submit(client, &submission, request);
    if (status < 0)
        arena_give(&client->requests.arena, submission.block);
    return status;
}
