#include "client-lib/messages/exposure.h"

#include <unistd.h>

#include "client-lib/messages/registrations.h"

#define RETRY_US 10000

struct exposure {
    struct incoming *incoming;
    gpurdma_endpoint *endpoint;
    struct chore chore;
    bool is_open; /* else a chore is opening or closing it */
    char token[GPURDMA_TOKEN_MAX];
    size_t count;
    struct hold holds[ACCEPT_REGIONS_MAX];
};

/* With the lock. */
static void dissolve(struct exposure *exposure)
{
    for (size_t i = 0; i < exposure->count; i++)
        hold_drop(exposure->endpoint->client, &exposure->holds[i]);
    exposure->incoming->exposure = NULL;
    free(exposure);
}

static void close_token(struct chore *chore)
{
    struct exposure *exposure = container_of(chore, struct exposure, chore);
    struct incoming *incoming = exposure->incoming;
    struct progress *progress = exposure->endpoint->progress;
    while (gpurdma_revoke(exposure->holds[0].region, exposure->token) == -ENOMEM)
        usleep(RETRY_US);
    progress_lock(progress);
    dissolve(exposure);
    incoming_settle(incoming);
    progress_unlock(progress);
}

void exposure_end(struct exposure *exposure)
{
    if (!exposure->is_open)
        return;
    exposure->is_open = false;
    exposure->chore.run = close_token;
    progress_add_chore(exposure->endpoint->progress, &exposure->chore);
}

/* Whole buffers are registered, so that messages of other sizes find them again. */
static int share_buffers(struct exposure *exposure, struct accept_room *room)
{
    const struct receive *receive = exposure->incoming->receive;
    uint64_t bytes = exposure->incoming->expected;
    gpurdma_region *regions[ACCEPT_REGIONS_MAX];
    for (uint64_t offset = 0; offset < bytes; exposure->count++) {
        struct portion portion = payload_at(&receive->payload, offset);
        struct hold *hold = &exposure->holds[exposure->count];
        int status = hold_take(exposure->endpoint->client, hold, receive_local(receive),
                               (struct gpurdma_range){portion.address, portion.bytes}, FIT_EXACT);
        if (status < 0)
            return status;
        regions[exposure->count] = hold->region;
        room->sizes[exposure->count] = MIN(portion.bytes, bytes - offset);
        offset += portion.bytes;
    }
    return gpurdma_share_set(regions, exposure->count, GPURDMA_WRITE, exposure->token);
}

static void accept_with_token(struct exposure *exposure, struct accept_room *room)
{
    size_t token_bytes = strlen(exposure->token) + 1;
    room->record.regions = exposure->count;
    memcpy(room->sizes + exposure->count, exposure->token, token_bytes);
    incoming_accept(exposure->incoming, &room->record,
                    (uint32_t)(sizeof(room->record) + exposure->count * sizeof(uint64_t) + token_bytes));
}

static void open_token(struct chore *chore)
{
    struct exposure *exposure = container_of(chore, struct exposure, chore);
    struct incoming *incoming = exposure->incoming;
    struct progress *progress = exposure->endpoint->progress;
    struct accept_room room;
    bool shared = share_buffers(exposure, &room) == 0;
    progress_lock(progress);
    exposure->is_open = shared;
    if (!shared)
        dissolve(exposure);
    if (!incoming->listed)
        incoming_settle(incoming);
    else if (shared)
        accept_with_token(exposure, &room);
    else
        incoming_accept(incoming, NULL, 0);
    progress_unlock(progress);
}

struct exposure *exposure_begin(struct incoming *incoming)
{
    struct exposure *exposure = calloc(1, sizeof(*exposure));
    if (!exposure)
        return NULL;
    exposure->incoming = incoming;
    exposure->endpoint = incoming->receive->endpoint;
    exposure->chore.run = open_token;
    progress_add_chore(exposure->endpoint->progress, &exposure->chore);
    return exposure;
}
