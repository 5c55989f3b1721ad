#include "client-lib/messages/placement.h"

#include <stdio.h>

struct placement {
    gpurdma_endpoint *endpoint;
    struct departure *departure;
    struct chore chore;
    struct sequel sequel;
    gpurdma_request copy; /* once submitted */
    bool stopped;
    char token[GPURDMA_TOKEN_MAX];
    size_t target_count;
    struct gpurdma_piece targets[ACCEPT_REGIONS_MAX];
    struct cover cover;
};

static const struct target *targets_of(const struct accept_record *record)
{
    return (const struct target *)(record + 1);
}

static const char *token_of(const struct accept_record *record)
{
    return (const char *)(targets_of(record) + record->regions);
}

bool placement_is_sound(const struct accept_record *record, uint32_t bytes)
{
    const char *end = (const char *)record + bytes;
    if (record->regions > ACCEPT_REGIONS_MAX || token_of(record) >= end || end[-1] != '\0')
        return false;
    uint64_t left = record->bytes;
    for (size_t i = 0; i < record->regions; i++)
        if (__builtin_sub_overflow(left, targets_of(record)[i].bytes, &left))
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

static void end(struct placement *placement, int status, const char *why)
{
    struct departure *departure = placement->departure;
    /* A copy that was stopped may end as unreachable too, if the peer did not confirm that in time. */
    bool needs_daemon =
        !departure->failure && !placement->stopped && !departure->send->peer->pair->on_this_node;
    cover_drop(&placement->cover);
    if (status == 0)
        departure_placed(departure);
    else if (needs_daemon && (status == -ECONNRESET || status == -EHOSTUNREACH))
        departure_lost(departure, status == -ECONNRESET ? CAUSE_DAEMON_LOST : CAUSE_UNREACHABLE);
    else
        departure_fall_back(departure, placement->stopped ? REGION_RELEASED : why);
    placement->chore.run = detach;
    progress_add_chore(placement->endpoint->progress, &placement->chore);
}

static void after_copy(struct sequel *sequel, const struct gpurdma_completion *completion)
{
    end(container_of(sequel, struct placement, sequel), completion->status, completion->cause);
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
    return (struct gpurdma_layout){.size = sizeof(struct gpurdma_layout),
                                   .kind = GPURDMA_LAYOUT_PIECES,
                                   .pieces = pieces,
                                   .count = count};
}

static int submit_copy(struct placement *placement)
{
    struct gpurdma_layout dst = list_of(placement->targets, placement->target_count);
    struct gpurdma_layout src = list_of(placement->cover.pieces, placement->cover.count);
    struct gpurdma_copy_opts opts = progress_opts(placement->endpoint->progress, &placement->sequel);
    opts.priority = (int)placement->departure->send->options.priority;
    return gpurdma_copy_layout(&dst, &src, &opts, &placement->copy);
}

/* With the lock, and the status of covering the source. */
static void start(struct placement *placement, int status)
{
    if (status == 0)
        status = placement->stopped ? -ECANCELED : attach_targets(placement);
    if (status == 0)
        status = submit_copy(placement);
    if (status < 0)
        end(placement, status, gpurdma_last_error());
}

static void start_slowly(struct chore *chore)
{
    struct placement *placement = container_of(chore, struct placement, chore);
    struct progress *progress = placement->endpoint->progress;
    int status = cover_complete(&placement->cover);
    progress_lock(progress);
    start(placement, status);
    progress_unlock(progress);
}

void placement_stop(struct placement *placement)
{
    placement->stopped = true;
    if (placement->copy)
        gpurdma_cancel(placement->endpoint->client, placement->copy);
}

static void evict(struct cover *cover)
{
    placement_stop(container_of(cover, struct placement, cover));
}

void placement_begin(struct departure *departure, const struct accept_record *record)
{
    gpurdma_endpoint *endpoint = departure->send->peer->endpoint;
    struct placement *placement = departure->placement = malloc(sizeof(*placement));
    if (!placement) {
        departure_fall_back(departure, cause_text(CAUSE_NO_MEMORY));
        return;
    }
    *placement = (struct placement){
        .endpoint = endpoint,
        .departure = departure,
        .chore.run = start_slowly,
        .sequel.done = after_copy,
        .target_count = record->regions,
        .cover = {endpoint->client, &departure->send->payload, record->bytes, GPURDMA_READ, .evict = evict}};
    for (size_t i = 0; i < record->regions; i++)
        placement->targets[i] =
            (struct gpurdma_piece){NULL, targets_of(record)[i].offset, targets_of(record)[i].bytes};
    snprintf(placement->token, sizeof(placement->token), "%s", token_of(record));
    endpoint->unfinished++;
    if (cover_find(&placement->cover))
        start(placement, 0);
    else
        progress_add_chore(endpoint->progress, &placement->chore);
}
