/* Sets of trials that host and GPU tests share. */
#pragma once

#include "tests/support/ranks.h"

struct placement {
    int ranks, daemons;
};

#define SMALL_ROOM (192 * KIB)
#define LARGE_ROOM (8 * MIB + 64 * KIB)

#define CASE_PLACED(function, ranks, daemons)                                                                \
    CASE_WITH(#function "/" #ranks "_on_" #daemons, function, (&(const struct placement){ranks, daemons}))

/* Each takes the holdings from first to last. The first three need SMALL_ROOM. */
void try_types_and_operations(struct ranks *ranks, enum holding first, enum holding last);
void try_algorithms(struct ranks *ranks, enum holding first, enum holding last);
void try_moves(struct ranks *ranks, enum holding first, enum holding last);
/* More chunks than there are lanes. */
void try_large(struct ranks *ranks, enum holding first, enum holding last);
/* Needs five ranks. */
void try_half_precision(struct ranks *ranks, enum holding holding);
/* Inputs whose sum depends on its order give the same bits on each rank, in each run and in each holding. */
void try_same_bits(struct ranks *ranks, enum holding first, enum holding last);
