#include "client-lib/prepared.h"

#include <stdlib.h>

#include "client-lib/encoded.h"
#include "client-lib/streams/streams.h"

/* One for each region that a prepared copy names. */
struct use {
    struct list in_region;
    gpurdma_prepared *prepared;
    struct use *next; /* of the same copy */
};

struct gpurdma_prepared {
    struct use *uses;
    struct list link; /* under the client's mutex */
    bool stale;       /* a region was released, and its handle may be another's by now */
    struct encoded_copy copy;
};

/* With the mutex, as is the next. */
static bool add_use(gpurdma_prepared *prepared, gpurdma_region *region)
{
    struct list *uses = &region->uses;
    if (!list_empty(uses) && container_of(uses->prev, struct use, in_region)->prepared == prepared)
        return true;
    struct use *use = malloc(sizeof(*use));
    if (!use)
        return false;
    *use = (struct use){.prepared = prepared, .next = prepared->uses};
    list_append(uses, &use->in_region);
    prepared->uses = use;
    return true;
}

static bool enlist(gpurdma_prepared *prepared)
{
    gpurdma_client *client = prepared->copy.client;
    list_append(&client->prepared, &prepared->link);
    for (size_t side = 0; side <= prepared->copy.count; side++) {
        struct handle_list list = encoded_handles(&prepared->copy, side);
        for (size_t i = 0; i < handle_list_count(list); i++) {
            gpurdma_region *region = handles_find(&client->handles, handle_list_at(list, i));
            if (region && !add_use(prepared, region))
                return false;
        }
    }
    return true;
}

int gpurdma_prepare(const struct gpurdma_layout *const *dsts, size_t count, const struct gpurdma_layout *src,
                    gpurdma_prepared **prepared)
{
    if (!prepared)
        return fail_null("prepared");
    gpurdma_prepared *made = calloc(1, sizeof(*made));
    if (!made)
        return fail_memory();
    int status = encoded_init(&made->copy, dsts, count, src);
    if (status < 0) {
        free(made);
        return status;
    }
    gpurdma_client *client = made->copy.client;
    pthread_mutex_lock(&client->mutex);
    bool listed = enlist(made);
    pthread_mutex_unlock(&client->mutex);
    if (!listed) {
        gpurdma_prepared_close(made);
        return fail_memory();
    }
    *prepared = made;
    return 0;
}

int gpurdma_replay(gpurdma_prepared *prepared, const struct gpurdma_copy_opts *const *opts,
                   gpurdma_request *requests)
{
    int status = prepared ? client_check(prepared->copy.client) : fail_null("prepared");
    if (status < 0)
        return status;
    if (__atomic_load_n(&prepared->stale, __ATOMIC_RELAXED))
        return fail(-EINVAL, "a region of this prepared copy was released; free it, and prepare a new one");
    if (any_on_stream(opts, prepared->copy.count))
        return copy_on_stream(&prepared->copy, true, opts, requests);
    return encoded_submit(&prepared->copy, opts, requests);
}

static void delist(gpurdma_prepared *prepared)
{
    list_remove(&prepared->link);
    for (struct use *use = prepared->uses, *next; use; use = next) {
        next = use->next;
        list_remove(&use->in_region);
        free(use);
    }
}

static void destroy(gpurdma_prepared *prepared)
{
    encoded_free(&prepared->copy);
    free(prepared);
}

void gpurdma_prepared_close(gpurdma_prepared *prepared)
{
    if (!prepared || prepared->copy.client->forks != process_forks)
        return;
    gpurdma_client *client = prepared->copy.client;
    pthread_mutex_lock(&client->mutex);
    delist(prepared);
    pthread_mutex_unlock(&client->mutex);
    destroy(prepared);
    arena_trim(&client->requests.arena);
}

void prepared_drop_region(gpurdma_region *region)
{
    for (struct use *use; (use = list_pop(&region->uses, struct use, in_region));)
        __atomic_store_n(&use->prepared->stale, true, __ATOMIC_RELAXED);
}

void prepared_free_all(gpurdma_client *client)
{
    for (gpurdma_prepared *prepared; (prepared = list_pop(&client->prepared, gpurdma_prepared, link));) {
        delist(prepared);
        destroy(prepared);
    }
}
