/* Local requests, as those see them who wait for them. Under the progress lock. */
#pragma once

#include <stdlib.h>

#include "client-lib/client.h"
#include "client-lib/sized.h"

#define LOCAL_BLOCK 256U

void locals_init(struct locals *locals);
void locals_free(struct locals *locals);
/* A failure's text that lasts as long as the client. Past a number of different ones, only its cause's. */
const char *local_lasting_text(struct locals *locals, const struct local *local) __attribute__((cold));

static inline gpurdma_client *progress_client(struct progress *progress)
{
    return container_of(progress, gpurdma_client, progress);
}

static inline struct local *locals_at(const struct locals *locals, uint32_t index)
{
    return &locals->blocks[index / LOCAL_BLOCK][index % LOCAL_BLOCK];
}

static inline struct local *locals_find_unretired(const struct locals *locals, gpurdma_request request)
{
    uint32_t index = request % LOCALS_MAX;
    if (index >= locals->count)
        return NULL;
    struct local *local = locals_at(locals, index);
    return local->id == request && local->state != SLOT_FREE ? local : NULL;
}

/* One that has ended. */
static inline void local_retire(struct locals *locals, struct local *local)
{
    if (unlikely(local->text)) {
        free(local->text);
        local->text = NULL;
    }
    list_remove(&local->link);
    local_free(locals, local);
}

/* Describes a finished request in a caller's struct of `size` bytes. */
static inline void local_describe(struct locals *locals, const struct local *local, void *theirs, size_t size)
{
    struct gpurdma_completion room, *completion = likely(size == sizeof(room)) ? theirs : &room;
    completion->size = sizeof(room);
    completion->request = local->id;
    completion->context = local->context;
    completion->status = local->cause ? cause_status(local->cause) : 0;
    completion->flags = local->flags;
    completion->cause = local->cause ? local_lasting_text(locals, local) : "";
    completion->bytes = local->bytes;
    completion->started_ns = completion->finished_ns = 0;
    memset(completion->path, 0, sizeof(completion->path));
    completion->peer = local->peer;
    completion->tag = local->tag;
    completion->data = local->data;
    completion->message_bytes = local->message_bytes;
    if (unlikely(completion == &room))
        sized_write(theirs, size, &room, sizeof(room));
}
