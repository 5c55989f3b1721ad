/* Copies on a stream, and in a graph. */
#include <stdlib.h>
#include <string.h>

#include "client-lib/sized.h"
#include "client-lib/streams/deferred.h"
#include "client-lib/submit.h"

struct saved_message {
    struct gpurdma_message message;
    uint8_t bytes[];
};

/* Side 0 is the source, and the others are the destinations. */
struct saved_copy {
    struct encoded_copy copy;
    struct {
        bool is_bounced;
        uint64_t offset;
        struct saved_message *carried;
    } sides[];
};

static struct encoded_side *side_of(struct encoded_copy *copy, size_t side)
{
    return side ? &copy->dsts[side - 1] : &copy->src;
}

static struct handle_list handles_of(const struct encoded_copy *copy, struct encoded_side side)
{
    return (struct handle_list){side.handle, side.handle ? NULL : block_at(copy->block, side.at)};
}

static int start_copy(struct deferred *deferred, const struct gpurdma_copy_opts *const *opts,
                      gpurdma_request *requests)
{
    struct saved_copy *saved = deferred->payload;
    struct encoded_copy copy = saved->copy;
    const struct gpurdma_copy_opts *chosen[GPURDMA_FAN_OUT_MAX];
    for (size_t side = 0; side <= saved->copy.count; side++)
        if (saved->sides[side].is_bounced)
            *side_of(&copy, side) = (struct encoded_side){.at = saved->sides[side].offset,
                                                          .handle = deferred->bounce->region->handle};
    copy.count = 0;
    for (size_t i = 0; i < saved->copy.count; i++) {
        chosen[copy.count] = opts[i];
        copy.dsts[copy.count] = copy.dsts[i];
        copy.count += opts[i] != NULL;
    }
    return encoded_submit(&copy, chosen, requests);
}

static bool side_uses(const struct encoded_copy *copy, struct encoded_side side, const void *object)
{
    struct handle_list list = handles_of(copy, side);
    for (size_t i = 0; i < handle_list_count(list); i++)
        if (handles_find(&copy->client->handles, handle_list_at(list, i)) == object)
            return true;
    return false;
}

static bool copy_uses(const struct deferred *deferred, const void *object)
{
    struct saved_copy *saved = deferred->payload;
    bool uses = false;
    for (size_t i = 0; i < deferred->part_count; i++) {
        const struct gpurdma_copy_opts *opts = &deferred->parts[i].opts;
        uses |= (opts->signal && opts->signal_region == object) ||
                (opts->message && opts->message->endpoint == object);
    }
    pthread_mutex_lock(&saved->copy.client->mutex);
    for (size_t side = 0; side <= saved->copy.count && !uses; side++)
        uses = side_uses(&saved->copy, *side_of(&saved->copy, side), object);
    pthread_mutex_unlock(&saved->copy.client->mutex);
    return uses;
}

static void free_copy(struct deferred *deferred)
{
    struct saved_copy *saved = deferred->payload;
    encoded_free(&saved->copy);
    for (size_t side = 0; side <= saved->copy.count; side++)
        free(saved->sides[side].carried);
}

static const struct deferred_kind copy_kind = {start_copy, copy_uses, free_copy};

static const gpurdma_region *region_of(gpurdma_client *client, uint32_t handle)
{
    pthread_mutex_lock(&client->mutex);
    const gpurdma_region *region = handles_find(&client->handles, handle);
    pthread_mutex_unlock(&client->mutex);
    return region;
}

/* A region that is direct as well may still take the staged way, to a peer that the NIC does not reach. */
static bool needs_bounce(gpurdma_client *client, struct handle_list list)
{
    for (size_t i = 0; i < handle_list_count(list); i++) {
        const gpurdma_region *region = region_of(client, handle_list_at(list, i));
        if (region && region->gpu_memory && __atomic_load_n(&region->ways, __ATOMIC_RELAXED) & WAY_STAGED)
            return true;
    }
    return false;
}

static struct extent extent_of(const struct encoded_copy *copy, struct encoded_side side)
{
    if (!side.layout_bytes)
        return (struct extent){.position = side.at};
    const struct sections *sections = handles_of(copy, side).sections;
    size_t skip = sections ? sizeof(*sections) + sections->count * sizeof(struct section) : 0;
    const uint64_t *position = block_at(copy->block, side.at + skip);
    bool has_layout = side.layout_bytes > skip + sizeof(*position);
    return (struct extent){has_layout ? (const struct layout *)(position + 1) : NULL, *position};
}

/* A destination is loaded too, so that a failed copy leaves it as it was. */
static int bounce_section(struct deferred *deferred, const gpurdma_region *region, struct cursor cursor,
                          uint64_t at, bool written)
{
    int status = 0;
    if (!region || !region->gpu_memory)
        return fail(-EOPNOTSUPP,
                    "on a stream, a layout with a staged GPU region can have only this client's GPU "
                    "regions; split the copy");
    for (uint64_t offset, size; status == 0 && (size = cursor_next(&cursor, UINT64_MAX, &offset)); at += size)
        status = deferred_add_transfer(
            deferred, (struct gpu_transfer){(uint8_t *)region->address + offset, at, size, true, written});
    return status;
}

static int bounce_if_staged(struct deferred *deferred, size_t side)
{
    struct saved_copy *saved = deferred->payload;
    struct encoded_copy *copy = &saved->copy;
    struct handle_list list = handles_of(copy, *side_of(copy, side));
    if (!copy->size || !needs_bounce(copy->client, list))
        return 0;
    if (side && (deferred->parts[side - 1].opts.signal || deferred->parts[side - 1].opts.message))
        return fail(-EOPNOTSUPP,
                    "on a stream, a signal or a message would come before the bytes of a staged GPU "
                    "destination; put it on an empty copy that follows this one");
    saved->sides[side].is_bounced = true;
    saved->sides[side].offset = deferred_reserve(deferred, copy->size);
    struct extent extent = extent_of(copy, *side_of(copy, side));
    int status = 0;
    uint64_t start = 0;
    for (size_t i = 0; i < handle_list_count(list) && status == 0; i++) {
        uint64_t end = list.sections ? list.sections->entries[i].end : copy->size;
        struct cursor cursor;
        cursor_start(&cursor, extent_after(extent, list.sections && list.sections->repeat ? 0 : start),
                     end - start);
        status = bounce_section(deferred, region_of(copy->client, handle_list_at(list, i)), cursor,
                                saved->sides[side].offset + start, side > 0);
        start = end;
    }
    return status;
}

static int save_message(struct gpurdma_copy_opts *opts, struct saved_message **carried)
{
    struct gpurdma_message message;
    int status = sized_read(&message, sizeof(message), opts->message, "gpurdma_message");
    if (status < 0)
        return status;
    if (message.bytes > GPURDMA_CARRIED_MAX)
        return fail(-EMSGSIZE, "a copy can carry a message of %d bytes, not %zu; send it after the copy",
                    GPURDMA_CARRIED_MAX, message.bytes);
    if (message.bytes && !message.buffer)
        return fail_null("message->buffer");
    if (!(*carried = malloc(sizeof(**carried) + message.bytes)))
        return fail_memory();
    if (message.bytes)
        message.buffer = memcpy((*carried)->bytes, message.buffer, message.bytes);
    message.size = sizeof(message);
    (*carried)->message = message;
    opts->message = &(*carried)->message;
    return 0;
}

static int check_destination(struct deferred *deferred, size_t index)
{
    struct saved_copy *saved = deferred->payload;
    struct gpurdma_copy_opts *opts = &deferred->parts[index].opts, plain = *opts;
    struct submission unused;
    plain.message = NULL;
    int status = submission_init(&unused, saved->copy.client, RING_COPY, &plain);
    return status == 0 && opts->message ? save_message(opts, &saved->sides[1 + index].carried) : status;
}

int copy_on_stream(const struct encoded_copy *copy, bool is_prepared,
                   const struct gpurdma_copy_opts *const *opts, gpurdma_request *requests)
{
    struct deferred *deferred;
    struct saved_copy *saved;
    int status =
        deferred_new(copy->client, &copy_kind, sizeof(*saved) + (1 + copy->count) * sizeof(*saved->sides),
                     opts, copy->count, &deferred);
    if (status < 0)
        return status;
    saved = deferred->payload;
    saved->copy = *copy;
    if (copy->block)
        block_share(copy->block, 1);
    if (!is_prepared)
        status = deferred_refuse_capture(deferred);
    else if (requests && deferred_is_captured(deferred))
        status =
            fail(-EINVAL, "a copy in a graph runs any number of times, so it has no request; pass NULL, and "
                          "poll its queue for failures");
    for (size_t i = 0; i < copy->count && status == 0; i++)
        status = check_destination(deferred, i);
    for (size_t side = 0; side <= copy->count && status == 0; side++)
        status = bounce_if_staged(deferred, side);
    return deferred_submit(deferred, status, requests);
}
