#include "gpu-agent/agent/launch.h"

#define WARP_THREADS 32U
#define SEGMENT_BYTES_MAX 2048U /* four vectors for each thread of a warp */
#define SHORT_SEGMENT_ROUNDS 4U
#define TILED_PIECE_BYTES_MAX 32U /* longer pieces fill the memory's sectors in any order */
#define TILED_ROWS_MIN 4U

static uint32_t floor_log2(uint32_t value)
{
    return 31 - __builtin_clz(value | 1);
}

static void plan_teams(struct move *move, const struct walk_traits *dst, const struct walk_traits *src)
{
    const struct walk *finer = dst->piece_bytes < src->piece_bytes ? &move->dst : &move->src;
    uint32_t shift = floor_log2(MIN(MIN(dst->piece_bytes, src->piece_bytes), SEGMENT_BYTES_MAX));
    uint32_t segment = 1U << shift;
    move->teams.segment_shift = shift;
    move->teams.team_shift = floor_log2(MIN(segment / VECTOR_BYTES, WARP_THREADS));
    move->teams.phase = finer->skip % segment;
    move->teams.rounds = segment < SEGMENT_BYTES_MAX ? SHORT_SEGMENT_ROUNDS : 1;
    uint32_t block_bytes = (BLOCK_THREADS >> move->teams.team_shift) * move->teams.rounds * segment;
    move->blocks = howmany(move->size + move->teams.phase, block_bytes);
}

static uint32_t tiled_pitch(const struct walk_traits *side, uint32_t size)
{
    return side->piece_bytes <= TILED_PIECE_BYTES_MAX && side->pitch <= size / TILED_ROWS_MIN ? side->pitch
                                                                                              : 0;
}

static void orient(struct walk *walk, const struct walk_traits *traits, uint32_t pitch)
{
    walk->period = divisor_of(walk_period(walk, traits, pitch));
    walk->downwards = traits->pitch == pitch;
}

/* Returns the base-2 logarithm of the element's size. */
static uint32_t plan_tiles(struct move *move, const struct walk_traits *dst, const struct walk_traits *src,
                           uint32_t pitch)
{
    uint32_t element_shift = __builtin_ctz(dst->bits | src->bits | move->size | pitch | VECTOR_BYTES);
    uint32_t columns = pitch >> element_shift, tile_shift = floor_log2(TILE_ELEMENTS(1U << element_shift));
    uint32_t column_shift =
        MIN(floor_log2(columns - 1) + 1, MIN(tile_shift / 2, floor_log2(TILE_COLUMNS_MAX)));
    move->tiles.pitch = divisor_of(pitch);
    move->tiles.per_row = divisor_of(howmany(columns, 1U << column_shift));
    move->tiles.column_shift = column_shift;
    move->tiles.row_shift = tile_shift - column_shift;
    move->blocks =
        move->tiles.per_row.value * howmany(howmany(move->size, pitch), 1U << move->tiles.row_shift);
    orient(&move->dst, dst, pitch);
    orient(&move->src, src, pitch);
    return element_shift;
}

/* Where the sides want different pitches, scattered writes are the greater evil. */
static enum kernel plan(struct move *move, const struct walk_traits *dst, const struct walk_traits *src)
{
    uint32_t pitch = tiled_pitch(dst, move->size) ?: tiled_pitch(src, move->size);
    if (pitch)
        return KERNEL_copy_tiles_1 + plan_tiles(move, dst, src, pitch);
    plan_teams(move, dst, src);
    return KERNEL_copy_pieces;
}

uint32_t launch_add(struct launch *launch, const struct copy_side *dst, const struct copy_side *src,
                    uint64_t size)
{
    if (launch->move_count == LAUNCH_MOVES_MAX)
        return 0;
    struct move *move = &launch->moves.all[launch->move_count];
    struct tables tables = launch->tables;
    struct walk_traits to = walk_describe(&move->dst, dst->base, cursor_extent(&dst->cursor), size, &tables);
    struct walk_traits from =
        walk_describe(&move->src, src->base, cursor_extent(&src->cursor), to.size, &tables);
    move->size = from.size;
    enum kernel kernel = plan(move, &to, &from);
    if (launch->move_count && kernel != launch->kernel)
        return 0;
    launch->kernel = kernel;
    launch->tables = tables;
    launch->blocks = MAX(launch->blocks, move->blocks);
    launch->move_count++;
    return move->size;
}

CUresult launch_queue(const struct cuda_driver *cuda, struct launch *launch, const CUfunction *kernels,
                      CUstream stream)
{
    return cuda->cuLaunchKernel(kernels[launch->kernel], launch->blocks, launch->move_count, 1, BLOCK_THREADS,
                                1, 1, 0, stream, (void *[]){&launch->moves}, NULL);
}
