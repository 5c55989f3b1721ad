#include "client-lib/messages/placement.h"

#include <stdio.h>

#include "client-lib/messages/registrations.h"

struct placement {
    gpurdma_endpoint *endpoint;
    struct departure *departure;
    struct chore chore;
    struct sequel sequel;
    gpurdma_request copy; /* once submitted */
    uint64_t bytes;
    char token[GPURDMA_TOKEN_MAX];
    size_t source_count, target_count;
    struct hold holds[ACCEPT_REGIONS_MAX];
    struct gpurdma_piece sources[ACCEPT_REGIONS_MAX], targets[ACCEPT_REGIONS_MAX];
};

static const uint64_t *sizes_of(const struct accept_record *record)
{
    return (const uint64_t *)(record + 1);
}

static const char *token_of(const struct accept_record *record)
{
    return (const char *)(sizes_of(record) + record->regions);
}

bool placement_is_sound(const struct accept_record *record, uint32_t bytes)
{
    const char *end = (const char *)record + bytes;
    if (record->regions > ACCEPT_REGIONS_MAX || token_of(record) >= end || end[-1] != '\0')
        return false;
    uint64_t left = record->bytes;
    for (size_t i = 0; i < record->regions; i++)
        if (__builtin_sub_overflow(left, sizes_of(record)[i], &left))
            return false;
    return left == 0;
}

static void detach(struct chore *chore)
{
    struct placement *placement = container_of(chore, struct placement, chore);
    struct progress *progress = placement->endpoint->progress;
    for (size_t i = 0; i < placement->target_count && placement->targets[i].region; i++)
        gpurdma_release(placement->targets[i].region);
    progress_lock(progress);
    endpoint_finished_one(placement->endpoint);
    progress_unlock(progress);
    free(placement);
}

static void end(struct placement *placement, int status)
{
    gpurdma_endpoint *endpoint = placement->endpoint;
    for (size_t i = 0; i < placement->source_count; i++)
        hold_drop(endpoint->client, &placement->holds[i]);
    departure_placement_ended(placement->departure, status);
    placement->chore.run = detach;
    progress_add_chore(endpoint->progress, &placement->chore);
}

static void after_copy(struct sequel *sequel, const struct gpurdma_completion *completion)
{
    end(container_of(sequel, struct placement, sequel), completion->status);
}

static int hold_sources(struct placement *placement, const struct send *send)
{
    for (uint64_t offset = 0; offset < placement->bytes; placement->source_count++) {
        if (placement->source_count == ACCEPT_REGIONS_MAX)
            return -E2BIG;
        struct portion portion = payload_at(&send->payload, offset);
        struct gpurdma_range range = {portion.address, MIN(portion.bytes, placement->bytes - offset)};
        struct hold *hold = &placement->holds[placement->source_count];
        int status = hold_take(placement->endpoint->client, hold, send_local(send), range, FIT_WITHIN);
        if (status < 0)
            return status;
        placement->sources[placement->source_count] =
            (struct gpurdma_piece){hold->region, hold->offset, range.size};
        offset += range.size;
    }
    return 0;
}

static int attach_targets(struct placement *placement)
{
    gpurdma_region *regions[ACCEPT_REGIONS_MAX];
    int status = gpurdma_attach_set(placement->endpoint->client, placement->token, GPURDMA_ATTACH_NO_WAIT,
                                    regions, placement->target_count);
    for (size_t i = 0; status == 0 && i < placement->target_count; i++)
        placement->targets[i].region = regions[i];
    return status;
}

static struct gpurdma_layout list_of(const struct gpurdma_piece *pieces, size_t count)
{
    return (struct gpurdma_layout){
        .size = sizeof(struct gpurdma_layout), .kind = GPURDMA_LAYOUT_LIST, .pieces = pieces, .count = count};
}

static int submit_copy(struct placement *placement)
{
    struct gpurdma_layout dst = list_of(placement->targets, placement->target_count);
    struct gpurdma_layout src = list_of(placement->sources, placement->source_count);
    struct gpurdma_copy_opts opts = progress_opts(placement->endpoint->progress, &placement->sequel);
    opts.priority = (int)placement->departure->send->options.priority;
    return gpurdma_copy_layout(&dst, &src, &opts, &placement->copy);
}

static void prepare(struct chore *chore)
{
    struct placement *placement = container_of(chore, struct placement, chore);
    struct progress *progress = placement->endpoint->progress;
    int status = hold_sources(placement, placement->departure->send);
    if (status == 0)
        status = attach_targets(placement);
    progress_lock(progress);
    if (status == 0)
        status = placement->departure->failure ? -ECANCELED : submit_copy(placement);
    if (status < 0)
        end(placement, status);
    progress_unlock(progress);
}

struct placement *placement_begin(struct departure *departure, const struct accept_record *record)
{
    struct placement *placement = calloc(1, sizeof(*placement));
    if (!placement)
        return NULL;
    placement->endpoint = departure->send->peer->endpoint;
    placement->departure = departure;
    placement->chore.run = prepare;
    placement->sequel.done = after_copy;
    placement->bytes = record->bytes;
    placement->target_count = record->regions;
    for (size_t i = 0; i < record->regions; i++)
        placement->targets[i].bytes = sizes_of(record)[i];
    snprintf(placement->token, sizeof(placement->token), "%s", token_of(record));
    placement->endpoint->unfinished++;
    progress_add_chore(placement->endpoint->progress, &placement->chore);
    return placement;
}

void placement_stop(struct placement *placement)
{
    if (placement->copy)
        gpurdma_cancel(placement->endpoint->client, placement->copy);
}
