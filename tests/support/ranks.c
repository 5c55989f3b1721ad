#include "tests/support/ranks.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>

#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/scratch.h"

static void *join(void *argument)
{
    struct joiner *joiner = argument;
    joiner->opts.size = sizeof(joiner->opts);
    joiner->opts.join_timeout_ms = joiner->opts.join_timeout_ms ?: PATIENCE_MS;
    joiner->status = gpurdma_group_join(joiner->client, joiner->name, joiner->rank, joiner->size,
                                        &joiner->opts, &joiner->group);
    snprintf(joiner->error, sizeof(joiner->error), "%s", joiner->status ? gpurdma_last_error() : "");
    return NULL;
}

void join_all(struct joiner *joiners, int count)
{
    pthread_t threads[RANKS_MAX];
    for (int i = 0; i < count; i++)
        must(-pthread_create(&threads[i], NULL, join, &joiners[i]));
    for (int i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
}

struct ranks *ranks_new(int count, struct daemon *const *daemons, int daemon_count, size_t room,
                        const struct gpurdma_group_opts *opts)
{
    struct ranks *ranks = scoped_alloc(sizeof(*ranks));
    struct joiner joiners[RANKS_MAX];
    ranks->count = count;
    ranks->room = room;
    for (int rank = 0; rank < count; rank++)
        joiners[rank] =
            (struct joiner){client_open(daemons[rank % daemon_count]),
                            daemon_count > 1 ? scoped_text("%s/ranks", daemons[0]->address) : "ranks", rank,
                            count, .opts = opts ? *opts : *GROUP_OPTS()};
    join_all(joiners, count);
    for (int rank = 0; rank < count; rank++) {
        if (joiners[rank].status < 0)
            fail_because("rank %d could not join: %s", rank, joiners[rank].error);
        ranks->each[rank] = (struct rank){.client = joiners[rank].client, .group = joiners[rank].group};
    }
    return ranks;
}

void ranks_await(struct ranks *ranks)
{
    uint64_t began = clock_now();
    for (int running = -1; running != 0;) {
        running = 0;
        /* Soon it leaves the work to the library's threads, so that both ways of waiting are tried. */
        int timeout_ms = ms_since(began) > 2 ? 1 : 0;
        for (struct rank *rank = ranks->each; rank < ranks->each + ranks->count; rank++) {
            if (!rank->request)
                continue;
            rank->completion.size = sizeof(rank->completion);
            if (gpurdma_wait_completion(rank->client, rank->request, timeout_ms, &rank->completion) ==
                -EINPROGRESS)
                running++;
            else
                rank->request = 0;
        }
        if (ms_since(began) > PATIENCE_MS)
            fail_because("a collective does not end on %d ranks", running);
    }
}

struct gpurdma_group_info group_info(gpurdma_group *group)
{
    struct gpurdma_group_info info = {.size = sizeof(info)};
    must(gpurdma_group_query(group, &info));
    return info;
}

struct buffer *rank_buffer(struct ranks *ranks, int rank, enum holding holding, bool output)
{
    static const enum memory kinds[] = {MEMORY_SHARED, MEMORY_MALLOC, MEMORY_GPU, MEMORY_GPU_INTERIOR,
                                        MEMORY_GPU_INTERIOR};
    if (holding == HELD_MIXED)
        holding = (unsigned)(2 * rank + 3 * output + 1) % (gpu_problem() ? HELD_GPU : HELD_MIXED);
    struct buffer **buffer = &ranks->each[rank].buffers[holding][output];
    if (*buffer)
        return *buffer;
    *buffer = buffer_new(ranks->each[rank].client, kinds[holding], ranks->room, 0);
    if (holding == HELD_MALLOC || holding == HELD_GPU_UNREGISTERED)
        buffer_release(*buffer);
    return *buffer;
}
