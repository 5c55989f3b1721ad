#include "client-lib/encoded.h"

#include <inttypes.h>
#include <stdlib.h>

#include "client-lib/checks.h"
#include "client-lib/layout.h"
#include "client-lib/overlap.h"
#include "client-lib/submit.h"

_Static_assert(GPURDMA_FAN_OUT_MAX == RING_FAN_OUT_MAX, "the public limit is the ring's");

/* Names the destination if there are several. */
static int fail_destination(int status, size_t index, size_t count)
{
    return count > 1 ? fail(status, "destination %zu: %s", index, gpurdma_last_error()) : status;
}

static int read_destination(struct side *dst, const struct gpurdma_layout *layout, const struct side *src)
{
    int status = side_read(dst, layout, ACCESS_WRITE);
    if (status == 0)
        status = check_sides(dst->region, src->region);
    if (status == 0 && dst->size != src->size)
        return fail(-EINVAL,
                    "the destination layout has %" PRIu64 " bytes and the source layout %" PRIu64
                    "; give both the same number",
                    dst->size, src->size);
    return status;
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

/* Encodes the side at an offset in the arena, and moves that on. */
static int encode(const struct block *block, uint64_t *at, struct side *side, struct encoded_side *encoded)
{
    int status = side_encode(side, block ? block_at(block, *at) : NULL);
    *encoded = (struct encoded_side){.at = side->encoded_bytes ? *at : side->extent.position,
                                     .layout_bytes = side->encoded_bytes,
                                     .handle = side->sections ? 0 : side->region->handle};
    *at += side_room(side);
    return status;
}

static int encode_all(struct encoded_copy *copy, struct side *dsts, struct side *src)
{
    uint64_t at = copy->block ? copy->block->offset : 0;
    int status = encode(copy->block, &at, src, &copy->src);
    for (size_t i = 0; i < copy->count && status == 0; i++) {
        status = encode(copy->block, &at, &dsts[i], &copy->dsts[i]);
        if (status == 0)
            status = check_sides_apart(&dsts[i], src);
        if (status < 0)
            return fail_destination(status, i, copy->count);
    }
    return status;
}

/* The sides are the source, then each destination. */
static int init_with(struct encoded_copy *copy, struct side *sides, const struct gpurdma_layout *const *dsts,
                     size_t count, const struct gpurdma_layout *src)
{
    int status = side_read(sides, src, ACCESS_READ);
    if (status < 0)
        return status;
    size_t room = side_room(sides);
    for (size_t i = 0; i < count; i++) {
        status = read_destination(&sides[1 + i], dsts[i], sides);
        if (status < 0)
            return fail_destination(status, i, count);
        room += side_room(&sides[1 + i]);
    }
    copy->client = sides->region->client;
    copy->block = NULL;
    copy->size = sides->size;
    copy->count = count;
    if (room)
        status = take_block(&copy->client->requests, room, &copy->block);
    if (status == 0)
        status = encode_all(copy, sides + 1, sides);
    if (status < 0)
        encoded_free(copy);
    return status;
}

int encoded_init(struct encoded_copy *copy, const struct gpurdma_layout *const *dsts, size_t count,
                 const struct gpurdma_layout *src)
{
    if (!dsts)
        return fail_null("dsts");
    if (count == 0)
        return fail(-EINVAL, "the count of destinations is 0; give at least one");
    if (count > RING_FAN_OUT_MAX)
        return fail(-E2BIG, "a fan-out can have %u destinations, not %zu; split it into several",
                    RING_FAN_OUT_MAX, count);
    struct side pair[2], *sides = count == 1 ? pair : calloc(1 + count, sizeof(*sides));
    if (!sides)
        return fail_memory();
    int status = init_with(copy, sides, dsts, count, src);
    if (sides != pair)
        free(sides);
    return status;
}

void encoded_free(const struct encoded_copy *copy)
{
    if (copy->block)
        arena_give(&copy->client->requests.arena, copy->block);
}

static void describe(struct submission *submission, const struct encoded_copy *copy, struct encoded_side dst)
{
    struct ring_request *entry = &submission->entry;
    submission->block = copy->block;
    entry->flags |= (dst.handle ? 0 : RING_DST_SECTIONS) | (copy->src.handle ? 0 : RING_SRC_SECTIONS);
    entry->size = copy->size;
    entry->dst = dst.handle;
    entry->dst_at = dst.at;
    entry->dst_layout_bytes = dst.layout_bytes;
    entry->src = copy->src.handle;
    entry->src_at = copy->src.at;
    entry->src_layout_bytes = copy->src.layout_bytes;
}

int encoded_submit(const struct encoded_copy *copy, const struct gpurdma_copy_opts *const *opts,
                   gpurdma_request *requests)
{
    struct submission submissions[RING_FAN_OUT_MAX];
    for (size_t i = 0; i < copy->count; i++) {
        int status = submission_init(&submissions[i], copy->client, RING_COPY, opts ? opts[i] : NULL);
        if (status < 0)
            return fail_destination(status, i, copy->count);
        describe(&submissions[i], copy, copy->dsts[i]);
    }
    if (copy->block)
        block_share(copy->block, (uint32_t)copy->count);
    int status = submit_together(copy->client, submissions, copy->count, requests);
    for (size_t i = 0; status < 0 && i < copy->count; i++)
        encoded_free(copy);
    return status;
}

bool handle_list_has(struct handle_list list, uint32_t handle)
{
    for (size_t i = 0; i < handle_list_count(list); i++)
        if (handle_list_at(list, i) == handle)
            return true;
    return false;
}

struct handle_list encoded_handles(const struct encoded_copy *copy, size_t index)
{
    struct encoded_side side = index < copy->count ? copy->dsts[index] : copy->src;
    return (struct handle_list){side.handle, side.handle ? NULL : block_at(copy->block, side.at)};
}

static struct layout_summary summarize(const struct side *side)
{
    uint64_t bytes = side->sections ? side->sections->entries[0].end : side->size;
    return (struct layout_summary){side->size, side->region, bytes, extent_piece_bytes(side->extent, bytes)};
}

int layouts_summarize(const struct gpurdma_layout *dst, const struct gpurdma_layout *src,
                      struct layout_summary *dst_summary, struct layout_summary *src_summary)
{
    struct encoded_copy copy;
    struct side sides[2];
    int status = init_with(&copy, sides, &dst, 1, src);
    if (status < 0)
        return status;
    *src_summary = summarize(&sides[0]);
    *dst_summary = summarize(&sides[1]);
    encoded_free(&copy);
    return 0;
}
