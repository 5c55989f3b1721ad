/* Endless streams of random bytes, one for each seed, that can be read from any position. Seed 0 is zeros. */
#pragma once

#include "proto/basics.h"

void pattern_fill(void *bytes, size_t size, uint64_t seed, uint64_t position);
/* Returns the index of the first byte that differs, or size. */
size_t pattern_match(const void *bytes, size_t size, uint64_t seed, uint64_t position);

uint64_t random_next(uint64_t *state);
/* Fills offsets with count different multiples of stride below slots * stride, in a seeded random order. */
void random_offsets(uint64_t *offsets, size_t count, size_t slots, uint64_t stride, uint64_t seed);
