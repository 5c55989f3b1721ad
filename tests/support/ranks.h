/* A whole group in this process, with a client for each rank, and collectives checked against a reference. */
#pragma once

#include "tests/support/buffer.h"
#include "tests/support/client.h"

#define RANKS_MAX 20

#define GROUP_OPTS(...) (&(struct gpurdma_group_opts){.size = sizeof(struct gpurdma_group_opts), __VA_ARGS__})

enum holding { HELD_SHARED, HELD_MALLOC, HELD_GPU, HELD_GPU_REGISTERED, HELD_GPU_UNREGISTERED, HELD_MIXED };

struct rank {
    gpurdma_client *client;
    gpurdma_group *group;
    gpurdma_request request;
    struct gpurdma_completion completion;
    struct buffer *buffers[HELD_MIXED][2];
};

struct ranks {
    int count;
    size_t room; /* of each buffer */
    struct rank each[RANKS_MAX];
};

/* One call of gpurdma_group_join, on a thread of its own. */
struct joiner {
    gpurdma_client *client;
    const char *name;
    int rank, size;
    struct gpurdma_group_opts opts;
    int status;
    gpurdma_group *group;
    char error[512];
};

void join_all(struct joiner *joiners, int count);

/* Rank r is a client of daemon r modulo their number. The options may be NULL. */
struct ranks *ranks_new(int count, struct daemon *const *daemons, int daemon_count, size_t room,
                        const struct gpurdma_group_opts *opts);
/* Drives all ranks until those with a request have their completion. */
void ranks_await(struct ranks *ranks);
struct gpurdma_group_info group_info(gpurdma_group *group);

enum trial_kind {
    TRY_ALLREDUCE,
    TRY_REDUCE,
    TRY_REDUCE_SCATTER,
    TRY_BROADCAST,
    TRY_ALLGATHER,
    TRY_GATHER,
    TRY_SCATTER,
    TRY_ALLTOALL,
    TRY_ALLTOALLV, /* its blocks have 0 to count elements, and lie in reverse order */
    TRY_KINDS
};

struct trial {
    enum trial_kind kind;
    unsigned type, operation;
    size_t count;
    int root;
    bool in_place;
    enum holding holding; /* HELD_MIXED gives each buffer of each rank another */
    unsigned within, across;
};

unsigned type_bytes(unsigned type);
void element_store(void *array, size_t index, unsigned type, long double value);
long double element_load(const void *array, size_t index, unsigned type);

/* Checks each rank's output, the bytes around it, and that its input is unchanged. */
void trial_run(struct ranks *ranks, struct trial trial);
/* For a test that calls by itself. It is made on first need. */
struct buffer *rank_buffer(struct ranks *ranks, int rank, enum holding holding, bool output);
