/* A tile is a square of 16 bytes by 16 / size vectors. Interleaving its upper half with its lower half, as
 * often as its side has halvings, transposes it. AVX2 does two tiles at once, one below the other. */
#include "proto/layout/transpose.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define LANE ((size_t)16)
#define UNROLLED _Pragma("GCC unroll 16")

typedef void tile_mover(char *const *columns, size_t at, char *packed, size_t pitch, size_t size,
                        enum direction direction);

typedef uint8_t bytes16 __attribute__((vector_size(LANE)));
typedef uint16_t shorts8 __attribute__((vector_size(LANE)));
typedef uint32_t ints4 __attribute__((vector_size(LANE)));
typedef uint64_t longs2 __attribute__((vector_size(LANE)));

#define SHUFFLE(type, a, b, ...) ((bytes16)__builtin_shufflevector((type)(a), (type)(b), __VA_ARGS__))

ALWAYS_INLINE void zip(bytes16 a, bytes16 b, size_t size, bytes16 out[2])
{
    if (size == 1) {
        out[0] = SHUFFLE(bytes16, a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
        out[1] = SHUFFLE(bytes16, a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    } else if (size == 2) {
        out[0] = SHUFFLE(shorts8, a, b, 0, 8, 1, 9, 2, 10, 3, 11);
        out[1] = SHUFFLE(shorts8, a, b, 4, 12, 5, 13, 6, 14, 7, 15);
    } else if (size == 4) {
        out[0] = SHUFFLE(ints4, a, b, 0, 4, 1, 5);
        out[1] = SHUFFLE(ints4, a, b, 2, 6, 3, 7);
    } else {
        out[0] = SHUFFLE(longs2, a, b, 0, 2);
        out[1] = SHUFFLE(longs2, a, b, 1, 3);
    }
}

ALWAYS_INLINE void tile_portable(char *const *columns, size_t at, char *packed, size_t pitch, size_t size,
                                 enum direction direction)
{
    const size_t side = LANE / size;
    bytes16 tile[2][LANE];
    size_t now = 0;
    UNROLLED
    for (size_t i = 0; i < side; i++)
        memcpy(&tile[0][i], direction == GATHER ? columns[i] + at : packed + i * pitch, LANE);
    UNROLLED
    for (int round = 0; round < __builtin_ctzl(side); round++, now ^= 1) {
        UNROLLED
        for (size_t i = 0; i < side / 2; i++)
            zip(tile[now][i], tile[now][i + side / 2], size, &tile[now ^ 1][2 * i]);
    }
    UNROLLED
    for (size_t i = 0; i < side; i++)
        memcpy(direction == GATHER ? packed + i * pitch : columns[i] + at, &tile[now][i], LANE);
}

/* What no whole tile covers: the rows from first_row on, of the columns from first to end. */
static void move_rest(const struct matrix *matrix, size_t first, size_t end, size_t first_row,
                      enum direction direction)
{
    size_t size = matrix->size;
    for (size_t column = first; column < end && first_row < matrix->row_count; column++)
        exchange_row((struct row){.pieces = matrix->columns[column] + first_row * size,
                                  .packed = matrix->packed + first_row * matrix->pitch + column * size,
                                  .stride = size,
                                  .pitch = matrix->pitch,
                                  .size = size,
                                  .count = matrix->row_count - first_row},
                     direction);
}

/* All but the matrix are constants. move_tiles does `stacked` tiles at once. */
ALWAYS_INLINE void move_matrix(const struct matrix *matrix, size_t size, enum direction direction,
                               tile_mover *move_tiles, size_t stacked)
{
    const size_t side = LANE / size, pitch = matrix->pitch, rows = matrix->row_count / side * side;
    size_t first = 0;
    for (; rows && first + side <= matrix->column_count; first += side) {
        char *columns[LANE], *packed = matrix->packed + first * size;
        memcpy(columns, matrix->columns + first, side * sizeof(*columns));
        size_t row = 0;
        for (; row + stacked * side <= rows; row += stacked * side)
            move_tiles(columns, row * size, packed + row * pitch, pitch, size, direction);
        if (row < rows)
            tile_portable(columns, row * size, packed + row * pitch, pitch, size, direction);
    }
    if (rows < matrix->row_count)
        move_rest(matrix, 0, first, rows, direction);
    if (first < matrix->column_count)
        move_rest(matrix, first, matrix->column_count, 0, direction);
}

ALWAYS_INLINE void move_sized(const struct matrix *matrix, enum direction direction, tile_mover *move_tiles,
                              size_t stacked)
{
    if (matrix->size == 4)
        move_matrix(matrix, 4, direction, move_tiles, stacked);
    else if (matrix->size == 8)
        move_matrix(matrix, 8, direction, move_tiles, stacked);
    else if (matrix->size == 2)
        move_matrix(matrix, 2, direction, move_tiles, stacked);
    else if (matrix->size == 1)
        move_matrix(matrix, 1, direction, move_tiles, stacked);
    else
        move_matrix(matrix, LANE, direction, move_tiles, stacked);
}

void transpose_portable(const struct matrix *matrix, enum direction direction)
{
    if (direction == GATHER)
        move_sized(matrix, GATHER, tile_portable, 1);
    else
        move_sized(matrix, SCATTER, tile_portable, 1);
}

#ifdef __x86_64__
#define AVX2 __attribute__((target("avx2")))

AVX2 ALWAYS_INLINE void zip_lanes(__m256i a, __m256i b, size_t size, __m256i out[2])
{
    if (size == 1) {
        out[0] = _mm256_unpacklo_epi8(a, b);
        out[1] = _mm256_unpackhi_epi8(a, b);
    } else if (size == 2) {
        out[0] = _mm256_unpacklo_epi16(a, b);
        out[1] = _mm256_unpackhi_epi16(a, b);
    } else if (size == 4) {
        out[0] = _mm256_unpacklo_epi32(a, b);
        out[1] = _mm256_unpackhi_epi32(a, b);
    } else {
        out[0] = _mm256_unpacklo_epi64(a, b);
        out[1] = _mm256_unpackhi_epi64(a, b);
    }
}

AVX2 ALWAYS_INLINE void tiles_avx2(char *const *columns, size_t at, char *packed, size_t pitch, size_t size,
                                   enum direction direction)
{
    const size_t side = LANE / size;
    char *below = packed + side * pitch;
    __m256i tile[2][LANE];
    size_t now = 0;
    UNROLLED
    for (size_t i = 0; i < side; i++)
        tile[0][i] = direction == GATHER ? _mm256_loadu_si256((__m256i_u *)(columns[i] + at))
                                         : _mm256_loadu2_m128i((__m128i_u *)(below + i * pitch),
                                                               (__m128i_u *)(packed + i * pitch));
    UNROLLED
    for (int round = 0; round < __builtin_ctzl(side); round++, now ^= 1) {
        UNROLLED
        for (size_t i = 0; i < side / 2; i++)
            zip_lanes(tile[now][i], tile[now][i + side / 2], size, &tile[now ^ 1][2 * i]);
    }
    UNROLLED
    for (size_t i = 0; i < side; i++) {
        if (direction == GATHER)
            _mm256_storeu2_m128i((__m128i_u *)(below + i * pitch), (__m128i_u *)(packed + i * pitch),
                                 tile[now][i]);
        else
            _mm256_storeu_si256((__m256i_u *)(columns[i] + at), tile[now][i]);
    }
}

AVX2 static void transpose_avx2(const struct matrix *matrix, enum direction direction)
{
    if (direction == GATHER)
        move_sized(matrix, GATHER, tiles_avx2, 2);
    else
        move_sized(matrix, SCATTER, tiles_avx2, 2);
}
#endif

transpose_kernel *transpose_best(void)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2"))
        return transpose_avx2;
#endif
    return transpose_portable;
}
