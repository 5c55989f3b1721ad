/* What the examples' kernels and their hosts agree on. */
#pragma once

/* Every example's table of regions. */
enum { OWN_DATA, PEER_DATA, PEER_WORDS, REGION_COUNT };

#define PATIENCE_NS 60000000000ULL

/* A kernel's first error, and how many wrong values it saw. */
struct outcome {
    int status;
    unsigned wrong;
};

#define PING_PONG_THREADS 64

#define MATRIX_SIZE 128
#define MATRIX_SLOTS 4 /* for batches; all but one may be under way */

/* Each rank has half of the rows of every plane, between two ghost rows. */
#define HALO_THREADS 64
#define HALO_PLANES 3
#define HALO_ROWS 16
#define HALO_WIDTH 256
#define HALO_CELLS ((HALO_ROWS + 2) * HALO_WIDTH)
