/* Runs collectives on integers through Open MPI and through gpurdma, and counts those that gave the same
 * bytes. */
#include <gpurdma.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proto/basics.h"

#define ROOM (256 * KIB)

struct job {
    gpurdma_client *client;
    gpurdma_group *group;
    gpurdma_request request;
    int equal;
    uint8_t input[ROOM], ours[ROOM], theirs[ROOM];
};

struct type {
    unsigned ours;
    MPI_Datatype theirs;
};

static void check(int status, const char *what)
{
    if (status < 0) {
        fprintf(stderr, "%s: %s\n", what, gpurdma_last_error());
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static void compare(struct job *job, const char *what, int submitted)
{
    check(submitted, what);
    check(gpurdma_wait(job->client, job->request, -1), what);
    if (memcmp(job->ours, job->theirs, ROOM) != 0) {
        fprintf(stderr, "%s differs, after %d equal results\n", what, job->equal);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    job->equal++;
}

static void compare_reductions(struct job *job, struct type type, int count, unsigned ours, MPI_Op theirs)
{
    size_t size = (size_t)count;
    MPI_Allreduce(job->input, job->theirs, count, type.theirs, theirs, MPI_COMM_WORLD);
    compare(job, "allreduce",
            gpurdma_allreduce(job->group, job->ours, job->input, size, type.ours, ours, NULL, &job->request));
    MPI_Reduce(job->input + 8, job->theirs, count, type.theirs, theirs, 1, MPI_COMM_WORLD);
    compare(
        job, "reduce",
        gpurdma_reduce(job->group, job->ours, job->input + 8, size, type.ours, ours, 1, NULL, &job->request));
    MPI_Reduce_scatter_block(job->input, job->theirs, count, type.theirs, theirs, MPI_COMM_WORLD);
    compare(job, "reduce_scatter",
            gpurdma_reduce_scatter(job->group, job->ours, job->input, size, type.ours, ours, NULL,
                                   &job->request));
}

static void compare_moves(struct job *job, struct type type, int count)
{
    size_t size = (size_t)count;
    gpurdma_group *group = job->group;
    MPI_Allgather(job->input, count, type.theirs, job->theirs, count, type.theirs, MPI_COMM_WORLD);
    compare(job, "allgather",
            gpurdma_allgather(group, job->ours, job->input, size, type.ours, NULL, &job->request));
    MPI_Alltoall(job->input, count, type.theirs, job->theirs, count, type.theirs, MPI_COMM_WORLD);
    compare(job, "alltoall",
            gpurdma_alltoall(group, job->ours, job->input, size, type.ours, NULL, &job->request));
    MPI_Gather(job->input, count, type.theirs, job->theirs, count, type.theirs, 1, MPI_COMM_WORLD);
    compare(job, "gather",
            gpurdma_gather(group, job->ours, job->input, size, type.ours, 1, NULL, &job->request));
    MPI_Scatter(job->input, count, type.theirs, job->theirs, count, type.theirs, 1, MPI_COMM_WORLD);
    compare(job, "scatter",
            gpurdma_scatter(group, job->ours, job->input, size, type.ours, 1, NULL, &job->request));
    MPI_Bcast(job->theirs, count, type.theirs, 0, MPI_COMM_WORLD);
    compare(job, "broadcast",
            gpurdma_broadcast(group, job->ours, job->ours, size, type.ours, 0, NULL, &job->request));
}

static void compare_type(struct job *job, struct type type, int count)
{
    compare_reductions(job, type, count, GPURDMA_SUM, MPI_SUM);
    compare_reductions(job, type, count, GPURDMA_PRODUCT, MPI_PROD);
    compare_reductions(job, type, count, GPURDMA_MIN, MPI_MIN);
    compare_reductions(job, type, count, GPURDMA_MAX, MPI_MAX);
    compare_moves(job, type, count);
}

int main(int argc, char **argv)
{
    static struct job job;
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    check(gpurdma_open(NULL, &job.client), "open");
    check(gpurdma_group_join_env(job.client, NULL, NULL, &job.group), "join");
    for (size_t i = 0; i < ROOM; i++)
        job.input[i] = (uint8_t)((i + 1) * (i + 77 * (size_t)rank) * 0x9e3779b97f4a7c15U >> 56);
    const struct type types[] = {{GPURDMA_INT8, MPI_INT8_T},   {GPURDMA_UINT8, MPI_UINT8_T},
                                 {GPURDMA_INT32, MPI_INT32_T}, {GPURDMA_UINT32, MPI_UINT32_T},
                                 {GPURDMA_INT64, MPI_INT64_T}, {GPURDMA_UINT64, MPI_UINT64_T}};
    for (size_t i = 0; i < ARRAY_SIZE(types); i++)
        compare_type(&job, types[i], i % 2 ? 37 : 9001);
    if (rank == 0)
        printf("%d results are equal\n", job.equal);
    gpurdma_close(job.client);
    MPI_Finalize();
    return 0;
}
