/* Transposing between packed rows, and columns that each lie contiguous somewhere. Private to this folder. */
#pragma once

#include "proto/layout/move.h"

#define TRANSPOSE_COLUMNS_MAX 64

/* The element of row r and column c lies at packed + r * pitch + c * size, and at columns[c] + r * size. */
struct matrix {
    char *const *columns;
    size_t column_count;
    char *packed;
    size_t pitch, row_count;
    size_t size;
};

static inline bool is_transposable(uint64_t size)
{
    return size <= 16 && !(size & (size - 1));
}

/* A kernel takes a matrix whole, without regard to the cache. GATHER writes the rows, and the others the
 * columns. */
typedef void transpose_kernel(const struct matrix *matrix, enum direction direction);

transpose_kernel transpose_portable;
/* The fastest that this CPU can run. */
transpose_kernel *transpose_best(void);

/* Hands the kernel blocks that fit the cache. */
void transpose(const struct matrix *matrix, enum direction direction);
