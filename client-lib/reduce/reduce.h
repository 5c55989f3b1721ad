/* Reductions in host memory. They do not depend on the thread's rounding mode or its flushing of denormals.
 */
#pragma once

#include "proto/reduction.h"

enum reduce_variant { REDUCE_PORTABLE, REDUCE_AVX2, REDUCE_AVX512, REDUCE_VARIANT_COUNT };

/* Takes the best variant that this CPU has. Streaming stores are fenced before it returns. */
void reduce_on_host(const struct reduction *reduction);

/* This CPU has all variants up to this one. */
enum reduce_variant reduce_best_variant(void);
void reduce_with_variant(enum reduce_variant variant, const struct reduction *reduction);
