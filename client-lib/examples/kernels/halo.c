/* A halo exchange that overlaps computing with communication, checked against the whole domain on the CPU. */
#include <stdio.h>
#include <string.h>

#include "rank.h"

#define ALL_ROWS (2 * HALO_ROWS)

typedef float domain[HALO_PLANES][ALL_ROWS][HALO_WIDTH];
typedef float part[HALO_PLANES][2][HALO_ROWS + 2][HALO_WIDTH];

static void relax(domain next, domain now)
{
    for (unsigned p = 0; p < HALO_PLANES; p++)
        for (unsigned y = 0; y < ALL_ROWS; y++)
            for (unsigned x = 0; x < HALO_WIDTH; x++) {
                float beside = now[p][y][(x + 1) % HALO_WIDTH] + now[p][y][(x + HALO_WIDTH - 1) % HALO_WIDTH];
                float across = now[p][(y + ALL_ROWS - 1) % ALL_ROWS][x] + now[p][(y + 1) % ALL_ROWS][x];
                next[p][y][x] = (beside + across) * 0.25F;
            }
}

static const float *row_of(domain whole, unsigned plane, unsigned rank, unsigned row)
{
    return whole[plane][(rank * HALO_ROWS + row + ALL_ROWS - 1) % ALL_ROWS];
}

static void begin(struct rank *rank, domain whole, part own)
{
    for (unsigned p = 0; p < HALO_PLANES; p++) {
        for (unsigned y = 0; y < ALL_ROWS; y++)
            for (unsigned x = 0; x < HALO_WIDTH; x++)
                whole[p][y][x] = (float)(1 + (p * 31 + y * y * 17 + x * 5) % 97);
        for (unsigned y = 0; y < HALO_ROWS + 2; y++)
            memcpy(own[p][0][y], row_of(whole, p, rank->number, y), sizeof(own[p][0][y]));
    }
    must_cuda(cuMemcpyHtoD((CUdeviceptr)rank->data, own, sizeof(part)));
}

static void check(struct rank *rank, domain whole, part own, unsigned copy)
{
    must_cuda(cuMemcpyDtoH(own, (CUdeviceptr)rank->data, sizeof(part)));
    for (unsigned p = 0; p < HALO_PLANES; p++)
        for (unsigned y = 0; y < HALO_ROWS + 2; y++)
            for (unsigned x = 0; x < HALO_WIDTH; x++)
                if (own[p][copy][y][x] != row_of(whole, p, rank->number, y)[x])
                    quit("a cell differs from the CPU's");
}

int main(int argc, char **argv)
{
    static domain whole[2];
    static part own;
    struct rank rank = {0};
    unsigned steps = 1000;
    rank_parse(&rank, argc, argv, "[STEPS]", &steps, NULL, 0);
    rank_open(&rank, 0, sizeof(own), HALO_PLANES);
    begin(&rank, whole[0], own);

    rank_meet(&rank);
    double began = microseconds();
    rank_launch(&rank, "halo_relax", HALO_PLANES, HALO_THREADS,
                (void *[]){&rank.view, &rank.data, &steps, &rank.outcome});
    double took = microseconds() - began;
    rank_check_outcome(&rank);

    for (unsigned step = 0; step < steps; step++)
        relax(whole[(step + 1) % 2], whole[step % 2]);
    check(&rank, whole[steps % 2], own, steps % 2);
    printf("a step, in us: kernel %.2f\n", took / steps);
    rank_close(&rank);
    return 0;
}
