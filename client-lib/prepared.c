#include "client-lib/prepared.h"

#include <stdlib.h>

#include "client-lib/encoded.h"
#include "client-lib/streams/streams.h"

struct gpurdma_prepared {
    struct list link; /* under the client's mutex */
    bool stale;       /* a region was released, and its handle may be another's by now */
    struct encoded_copy copy;
};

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
    list_append(&client->prepared, &made->link);
    pthread_mutex_unlock(&client->mutex);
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
    list_remove(&prepared->link);
    pthread_mutex_unlock(&client->mutex);
    destroy(prepared);
    arena_trim(&client->requests.arena);
}

void prepared_drop_region(const gpurdma_region *region)
{
    list_for_each (gpurdma_prepared, prepared, &region->client->prepared, link)
        if (!prepared->stale && encoded_uses(&prepared->copy, region->handle))
            __atomic_store_n(&prepared->stale, true, __ATOMIC_RELAXED);
}

void prepared_free_all(gpurdma_client *client)
{
    for (gpurdma_prepared *prepared; (prepared = list_pop(&client->prepared, gpurdma_prepared, link));)
        destroy(prepared);
}
