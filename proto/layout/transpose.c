#include "proto/layout/transpose.h"

#define BLOCK_BYTES ((size_t)512) /* of each column */

/* Stores never stream: each column gets less than a cache line at a time, and putting whole lines together
 * in a buffer first is slower than prefetching them. */
void transpose(const struct matrix *matrix, enum direction direction)
{
    transpose_kernel *kernel = transpose_best();
    size_t size = matrix->size;
    char *columns[TRANSPOSE_COLUMNS_MAX];
    struct matrix block = *matrix;
    block.columns = columns;
    for (size_t row = 0; row < matrix->row_count; row += block.row_count) {
        block.row_count = MIN(BLOCK_BYTES / size, matrix->row_count - row);
        block.packed = matrix->packed + row * matrix->pitch;
        size_t beyond = (matrix->row_count - row - block.row_count) * size;
        for (size_t i = 0; i < matrix->column_count; i++) {
            columns[i] = matrix->columns[i] + row * size;
            for (size_t at = 0; at < MIN(beyond, BLOCK_BYTES); at += CACHE_LINE)
                __builtin_prefetch(columns[i] + BLOCK_BYTES + at);
        }
        kernel(&block, direction);
    }
}
