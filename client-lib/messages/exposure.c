/* The daemon is asked without a wait, so that one peer's slow revoke holds up no other. Chores do what cannot
 * be done so: registering, and outlasting a restart. */
#include "client-lib/messages/exposure.h"

#include <unistd.h>

#include "client-lib/grant.h"

#define RETRY_US 10000

struct exposure {
    struct incoming *incoming;
    struct progress *progress;
    struct chore chore;
    struct grant_call call;
    bool is_open; /* else it is being opened or closed */
    struct cover cover;
};

static void leave_to_chore(struct exposure *exposure, void (*run)(struct chore *))
{
    exposure->chore.run = run;
    progress_add_chore(exposure->progress, &exposure->chore);
}

static void closed(struct exposure *exposure)
{
    struct incoming *incoming = exposure->incoming;
    cover_drop(&exposure->cover);
    free(exposure);
    incoming_unexposed(incoming);
}

static void close_slowly(struct chore *chore)
{
    struct exposure *exposure = container_of(chore, struct exposure, chore);
    struct progress *progress = exposure->progress;
    while (gpurdma_revoke(exposure->cover.pieces[0].region, exposure->call.token) == -ENOMEM)
        usleep(RETRY_US);
    progress_lock(progress);
    closed(exposure);
    progress_unlock(progress);
}

static void after_revoke(struct grant_call *call, bool succeeded)
{
    struct exposure *exposure = container_of(call, struct exposure, call);
    struct progress *progress = exposure->progress;
    progress_lock(progress);
    if (succeeded)
        closed(exposure);
    else
        leave_to_chore(exposure, close_slowly);
    progress_unlock(progress);
}

void exposure_end(struct exposure *exposure)
{
    if (!exposure->is_open)
        return;
    exposure->is_open = false;
    exposure->call.done = after_revoke;
    if (!grant_revoke_soon(&exposure->call, exposure->cover.client))
        leave_to_chore(exposure, close_slowly);
}

/* The sender's copy then fails, and it sends fragments. */
static void evict(struct cover *cover)
{
    struct exposure *exposure = container_of(cover, struct exposure, cover);
    exposure->incoming->obstacle = REGION_RELEASED;
    exposure_end(exposure);
}

static void accept_with_token(const struct exposure *exposure)
{
    const struct cover *cover = &exposure->cover;
    size_t token_bytes = strlen(exposure->call.token) + 1;
    struct accept_room room;
    room.record = (struct accept_record){.regions = cover->count};
    for (size_t i = 0; i < cover->count; i++)
        room.targets[i] = (struct target){cover->pieces[i].offset, cover->pieces[i].bytes};
    memcpy(room.targets + cover->count, exposure->call.token, token_bytes);
    incoming_accept(exposure->incoming, &room.record,
                    (uint32_t)(sizeof(room.record) + cover->count * sizeof(struct target) + token_bytes));
}

static void opened(struct exposure *exposure)
{
    struct incoming *incoming = exposure->incoming;
    exposure->is_open = true;
    if (incoming->obstacle || !incoming->listed)
        exposure_end(exposure);
    else
        accept_with_token(exposure);
}

static void open_slowly(struct chore *chore)
{
    struct exposure *exposure = container_of(chore, struct exposure, chore);
    struct progress *progress = exposure->progress;
    struct cover *cover = &exposure->cover;
    int status = cover_complete(cover);
    if (status == 0)
        status = grant_share_pieces(cover->pieces, cover->count, GPURDMA_WRITE, exposure->call.token);
    progress_lock(progress);
    if (status == 0) {
        opened(exposure);
    } else {
        exposure->incoming->obstacle = gpurdma_last_error(); /* it is used at once */
        closed(exposure);
    }
    progress_unlock(progress);
}

static void after_share(struct grant_call *call, bool succeeded)
{
    struct exposure *exposure = container_of(call, struct exposure, call);
    struct progress *progress = exposure->progress;
    progress_lock(progress);
    if (succeeded)
        opened(exposure);
    else
        leave_to_chore(exposure, open_slowly);
    progress_unlock(progress);
}

struct exposure *exposure_begin(struct incoming *incoming)
{
    const struct receive *receive = incoming->receive;
    struct exposure *exposure = malloc(sizeof(*exposure));
    if (!exposure)
        return NULL;
    *exposure = (struct exposure){.incoming = incoming,
                                  .progress = receive->endpoint->progress,
                                  .call.done = after_share,
                                  .cover = {receive->endpoint->client, &receive->payload, incoming->expected,
                                            GPURDMA_WRITE, .evict = evict}};
    struct cover *cover = &exposure->cover;
    if (!cover_find(cover) || !grant_share_soon(&exposure->call, cover->pieces, cover->count, GPURDMA_WRITE))
        leave_to_chore(exposure, open_slowly);
    return exposure;
}
