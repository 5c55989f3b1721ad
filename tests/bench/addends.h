/* What gpurdma and its peers sum in the collectives' rows. Each version of the inputs has another sum. */
#pragma once

#include "proto/basics.h"

static inline long warm_up_rounds(long rounds)
{
    return rounds / 10 + 1;
}

static inline void addends_fill(float *input, size_t count, int rank, unsigned version)
{
    for (size_t i = 0; i < count; i++)
        input[i] = (float)((i % 1021 + version) * (size_t)(rank + 1));
}

static inline bool addends_are_summed(const float *output, size_t count, int ranks, unsigned version)
{
    size_t factor = (size_t)ranks * (size_t)(ranks + 1) / 2;
    for (size_t i = 0; i < count; i++)
        if (output[i] != (float)((i % 1021 + version) * factor))
            return false;
    return true;
}
