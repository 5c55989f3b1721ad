/* mpi_timer COUNT ROUNDS prints the nanoseconds that an fp32 sum of COUNT elements takes. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/bench/addends.h"

static void sum(float *output, const float *input, int count, long rounds)
{
    for (long round = 0; round < rounds; round++)
        MPI_Allreduce(input, output, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

int main(int argc, char **argv)
{
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc != 3)
        return 2;
    int count = (int)strtol(argv[1], NULL, 10);
    long rounds = strtol(argv[2], NULL, 10);
    float *input = malloc((size_t)count * sizeof(float)), *output = calloc((size_t)count, sizeof(float));
    if (!input || !output)
        abort();
    addends_fill(input, (size_t)count, rank, 0);
    sum(output, input, count, warm_up_rounds(rounds));
    addends_fill(input, (size_t)count, rank, 1);
    MPI_Barrier(MPI_COMM_WORLD);
    double began = MPI_Wtime();
    sum(output, input, count, rounds);
    MPI_Barrier(MPI_COMM_WORLD);
    double seconds = MPI_Wtime() - began;
    bool right = addends_are_summed(output, (size_t)count, size, 1);
    if (rank == 0)
        printf("%.1f\n", seconds * 1e9 / (double)rounds);
    free(input);
    free(output);
    MPI_Finalize();
    return !right;
}
