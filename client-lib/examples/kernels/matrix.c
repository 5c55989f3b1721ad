/* Rank 0's GPU multiplies a fixed matrix by the vectors that rank 1 streams from its host: in one running
 * kernel, and for comparison driven by its host. Rank 1 checks every result, and prints the times. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "rank.h"

#define BLOCKS_MAX 32U
#define SAMPLES (MATRIX_SLOTS + 1) /* batches that take turns, so that a slot's old results are wrong */
#define CELLS ((size_t)MATRIX_SIZE * MATRIX_SIZE)

enum { KERNELS_WORDS = 0, HOSTS_WORDS = MATRIX_SLOTS };

/* Small integers, so that the sums are exact in any order. */
static float factor(size_t row, size_t column)
{
    return (float)((row * 7 + column * 3) % 11) - 5;
}

static size_t batch_bytes(unsigned batch)
{
    return sizeof(float) * MATRIX_SIZE * batch;
}

static void serve(struct rank *rank, unsigned batch, unsigned rounds)
{
    static float matrix[CELLS];
    size_t bytes = batch_bytes(batch), slots_bytes = bytes * 2 * MATRIX_SLOTS;
    unsigned blocks = batch < BLOCKS_MAX ? batch : BLOCKS_MAX;
    rank_open(rank, 0, slots_bytes + sizeof(matrix) + MATRIX_SLOTS * sizeof(unsigned), 1);
    char *finished = (char *)rank->data + slots_bytes + sizeof(matrix);
    for (size_t i = 0; i < CELLS; i++)
        matrix[i] = factor(i % MATRIX_SIZE, i / MATRIX_SIZE);
    must_cuda(cuMemcpyHtoD((CUdeviceptr)rank->data + slots_bytes, matrix, sizeof(matrix)));

    rank_meet(rank);
    rank_launch(rank, "matrix_serve", blocks, MATRIX_SIZE,
                (void *[]){&rank->view, &rank->data, &batch, &rounds, &finished, &rank->outcome});
    rank_check_outcome(rank);

    rank_meet(rank);
    for (unsigned round = 0; round < rounds; round++) {
        unsigned slot = round % MATRIX_SLOTS;
        rank_await(rank, HOSTS_WORDS + slot, round / MATRIX_SLOTS + 1);
        rank_launch(rank, "matrix_multiply", blocks, MATRIX_SIZE, (void *[]){&rank->data, &batch, &slot});
        rank_put(rank, slot * bytes, (MATRIX_SLOTS + slot) * bytes, bytes, HOSTS_WORDS + slot);
    }
}

/* The feeder's data is the slots for results, then the samples, then what each should give. */
static void make_samples(float *samples, size_t vectors)
{
    float *expected = samples + vectors * MATRIX_SIZE;
    for (size_t i = 0; i < vectors * MATRIX_SIZE; i++)
        samples[i] = (float)(i * 2654435761U >> 16 & 15);
    for (size_t i = 0; i < vectors * MATRIX_SIZE; i++)
        for (size_t column = 0; column < MATRIX_SIZE; column++)
            expected[i] += factor(i % MATRIX_SIZE, column) * samples[i - i % MATRIX_SIZE + column];
}

/* Returns the time for each batch, from the first result on, which leaves out the launch. */
static double stream(struct rank *rank, unsigned batch, unsigned rounds, unsigned words)
{
    size_t bytes = batch_bytes(batch);
    char *results = memset(rank->data, 0, MATRIX_SLOTS * bytes);
    const char *expected = results + (MATRIX_SLOTS + SAMPLES) * bytes;
    double began = 0;
    rank_meet(rank);
    for (unsigned sent = 0, round = 0; round < rounds; round++) {
        for (; sent < rounds && sent < round + MATRIX_SLOTS - 1; sent++)
            rank_put(rank, sent % MATRIX_SLOTS * bytes, (MATRIX_SLOTS + sent % SAMPLES) * bytes, bytes,
                     words + sent % MATRIX_SLOTS);
        rank_await(rank, words + round % MATRIX_SLOTS, round / MATRIX_SLOTS + 1);
        if (memcmp(results + round % MATRIX_SLOTS * bytes, expected + round % SAMPLES * bytes, bytes) != 0)
            quit("a batch's results are wrong");
        began = round ? began : microseconds();
    }
    return (microseconds() - began) / (rounds - 1);
}

static void feed(struct rank *rank, unsigned batch, unsigned rounds)
{
    rank_open(rank, GPURDMA_HOST, (MATRIX_SLOTS + 2 * SAMPLES) * batch_bytes(batch), 0);
    make_samples((float *)((char *)rank->data + MATRIX_SLOTS * batch_bytes(batch)), (size_t)SAMPLES * batch);
    double in_kernel = stream(rank, batch, rounds, KERNELS_WORDS);
    double from_host = stream(rank, batch, rounds, HOSTS_WORDS);
    printf("a batch of %u, in us: kernel %.2f host %.2f\n", batch, in_kernel, from_host);
}

int main(int argc, char **argv)
{
    struct rank rank = {0};
    unsigned rounds = 1000, batch = 1;
    rank_parse(&rank, argc, argv, "[BATCHES [VECTORS_EACH]]", &rounds, &batch, 4096);
    if (rank.number == 0)
        serve(&rank, batch, rounds + 1);
    else
        feed(&rank, batch, rounds + 1);
    rank_close(&rank);
    return 0;
}
