/* A common reduction without partials is one pass through registers. Any other goes block by block through
 * the first-level cache: widen, fold, finish, write. */
#include "client-lib/reduce/reduce.h"

#include <stdalign.h>

#ifdef __x86_64__
#include <cpuid.h>
#include <xmmintrin.h>
#endif

#include "client-lib/reduce/averages.h"

#define BLOCK_BYTES 2048U
#define BLOCKS_AHEAD 2U

/* The floating-point control register: rounding, the flushing of denormals, traps. */
#if defined(__x86_64__)
#define FLOAT_MODE_DEFAULT 0x1f80U
#define FLOAT_MODE_FLAGS 0x3fU
#define float_mode _mm_getcsr
#define set_float_mode _mm_setcsr
#define fence_streaming_stores _mm_sfence
#elif defined(__aarch64__)
#define FLOAT_MODE_DEFAULT 0U
#define FLOAT_MODE_FLAGS 0U
#define fence_streaming_stores() (void)0

static unsigned float_mode(void)
{
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return (unsigned)mode;
}

static void set_float_mode(uint64_t mode)
{
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
#else
#define FLOAT_MODE_DEFAULT 0U
#define FLOAT_MODE_FLAGS 0U
#define float_mode() 0U
#define set_float_mode(mode) (void)(mode)
#define fence_streaming_stores() (void)0
#endif

static const struct variant *const variants[REDUCE_VARIANT_COUNT] = {
    &portable_loops,
#ifdef __x86_64__
    &avx2_loops,
    &avx512_loops,
#endif
};

static enum reduce_variant best_variant;
/* On these cores streaming stores are slow, and a second output does better through the cache. */
static bool streams_one_output;

__attribute__((constructor)) static void find_best_variant(void)
{
#ifdef __x86_64__
    unsigned eax, ebx, ecx, edx;
    __builtin_cpu_init();
    if (!__builtin_cpu_supports("avx2") || !__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !(ecx & bit_F16C))
        return;
    streams_one_output = __builtin_cpu_is("skylake-avx512") || __builtin_cpu_is("cascadelake");
    bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    best_variant = wide ? REDUCE_AVX512 : REDUCE_AVX2;
#endif
}

enum reduce_variant reduce_best_variant(void)
{
    return best_variant;
}

static unsigned aligned_outputs(const struct fold *fold, size_t at)
{
    unsigned aligned = 0;
    for (unsigned i = 0; i < fold->output_count; i++)
        aligned |= (unsigned)(((uintptr_t)fold->outputs[i] + at) % STREAM_ALIGNMENT == 0) << i;
    return aligned;
}

/* The vectors begin where the first output is aligned, if an element does. */
static inline void run_fold(const struct variant *loops, unsigned type, unsigned op, struct fold *fold,
                            size_t bytes)
{
    fold_loop *scalar = scalar_loops.folds[type][op];
    if (bytes < FOLD_STEP_BYTES) {
        scalar(fold, 0, bytes);
        return;
    }
    size_t head = -(uintptr_t)fold->outputs[0] % STREAM_ALIGNMENT;
    if (head & (reduce_type_bytes(type) - 1) || bytes < head + FOLD_STEP_BYTES)
        head = 0;
    size_t tail = bytes - (bytes - head) % FOLD_STEP_BYTES;
    if (fold->streamed)
        fold->streamed &= aligned_outputs(fold, head);
    if (streams_one_output)
        fold->streamed &= -fold->streamed;
    if (head)
        scalar(fold, 0, head);
    loops->folds[type][op](fold, head, tail);
    if (tail < bytes)
        scalar(fold, tail, bytes);
}

static void convert(const struct variant *loops, enum conversion conversion, char *dst, const char *src,
                    size_t count)
{
    size_t whole = count - count % CONVERT_STEP, wide = whole * sizeof(float), narrow = wide / 2;
    bool widens = conversion == FROM_FP16 || conversion == FROM_BF16;
    if (whole)
        loops->conversions[conversion](dst, src, whole);
    if (whole < count)
        scalar_loops.conversions[conversion](dst + (widens ? wide : narrow), src + (widens ? narrow : wide),
                                             count - whole);
}

static bool is_half(unsigned type)
{
    return type == REDUCE_FP16 || type == REDUCE_BF16;
}

/* A reduction that goes block by block. */
struct blocks {
    const struct variant *loops;
    const struct reduction *reduction;
    unsigned partial_inputs, partial_outputs;
    size_t data_bytes, sum_bytes; /* of an element */
    size_t first, count;          /* the block's elements */
    alignas(STREAM_ALIGNMENT) char widened[REDUCE_INPUTS_MAX][BLOCK_BYTES], sums[BLOCK_BYTES];
};

/* Otherwise memory would idle while a block is worked on. */
static void prefetch_ahead(const struct blocks *blocks, const char *block, size_t element_bytes)
{
    size_t bytes = blocks->count * element_bytes;
    if (blocks->first + (BLOCKS_AHEAD + 1) * blocks->count > blocks->reduction->count)
        return;
    for (size_t at = 0; at < bytes; at += STREAM_ALIGNMENT)
        __builtin_prefetch(block + BLOCKS_AHEAD * bytes + at);
}

static const void *block_input(struct blocks *blocks, unsigned i)
{
    const char *input = blocks->reduction->inputs[i];
    unsigned type = blocks->reduction->type;
    if (blocks->partial_inputs >> i & 1 || blocks->sum_bytes == blocks->data_bytes)
        return input + blocks->first * blocks->sum_bytes;
    input += blocks->first * blocks->data_bytes;
    prefetch_ahead(blocks, input, blocks->data_bytes);
    if (is_half(type))
        convert(blocks->loops, type == REDUCE_FP16 ? FROM_FP16 : FROM_BF16, blocks->widened[i], input,
                blocks->count);
    else
        integer_averages[type].widen(blocks->widened[i], input, blocks->count);
    return blocks->widened[i];
}

static unsigned sum_type(const struct blocks *blocks)
{
    unsigned type = blocks->reduction->type;
    if (type >= REDUCE_INT8)
        return blocks->sum_bytes == sizeof(uint32_t) ? REDUCE_UINT32 : REDUCE_UINT64;
    return is_half(type) ? REDUCE_FP32 : type;
}

static void fold_into_sums(struct blocks *blocks, const void *const *inputs, unsigned count, unsigned op)
{
    struct fold fold = {inputs, (void *[]){blocks->sums}, count, 1, 0, blocks->reduction->ranks};
    if (blocks->sum_bytes == sizeof(__uint128_t))
        sum_128_bits(&fold, 0, blocks->count * blocks->sum_bytes);
    else
        run_fold(blocks->loops, sum_type(blocks), op, &fold, blocks->count * blocks->sum_bytes);
}

static void write_block(const struct blocks *blocks, const void *block, unsigned chosen, size_t element_bytes)
{
    const struct reduction *reduction = blocks->reduction;
    void *outputs[REDUCE_OUTPUTS_MAX];
    struct fold copy = {&block, outputs, 1, 0, 0, 0};
    for (unsigned i = 0; i < reduction->output_count; i++) {
        if (!(chosen >> i & 1))
            continue;
        copy.streamed |= (reduction->streamed_outputs >> i & 1U) << copy.output_count;
        outputs[copy.output_count++] = (char *)reduction->outputs[i] + blocks->first * element_bytes;
    }
    if (copy.output_count)
        run_fold(blocks->loops, element_bytes < sizeof(uint32_t) ? REDUCE_UINT8 : REDUCE_UINT32, REDUCE_SUM,
                 &copy, blocks->count * element_bytes);
}

/* Returns where the final values are. */
static const void *finish_block(struct blocks *blocks)
{
    const struct reduction *reduction = blocks->reduction;
    char *finals = blocks->widened[0];
    if (reduction->type >= REDUCE_INT8) {
        integer_averages[reduction->type].divide(finals, blocks->sums, blocks->count, reduction->ranks);
        return finals;
    }
    if (reduction->op == REDUCE_AVERAGE)
        fold_into_sums(blocks, (const void *[]){blocks->sums}, 1, REDUCE_AVERAGE);
    if (!is_half(reduction->type))
        return blocks->sums;
    convert(blocks->loops, reduction->type == REDUCE_FP16 ? TO_FP16 : TO_BF16, finals, blocks->sums,
            blocks->count);
    return finals;
}

static void reduce_block(struct blocks *blocks)
{
    const struct reduction *reduction = blocks->reduction;
    const void *inputs[REDUCE_INPUTS_MAX];
    for (unsigned i = 0; i < reduction->input_count; i++)
        inputs[i] = block_input(blocks, i);
    fold_into_sums(blocks, inputs, reduction->input_count,
                   reduction->op == REDUCE_AVERAGE ? REDUCE_SUM : reduction->op);
    write_block(blocks, blocks->sums, blocks->partial_outputs, blocks->sum_bytes);
    if (~blocks->partial_outputs & ((1U << reduction->output_count) - 1))
        write_block(blocks, finish_block(blocks), ~blocks->partial_outputs, blocks->data_bytes);
}

static __attribute__((noinline)) void reduce_in_blocks(const struct variant *loops,
                                                       const struct reduction *reduction)
{
    struct blocks blocks; /* not zeroed, as it is large */
    bool partials_differ = reduce_partials_differ(reduction->type, reduction->op);
    blocks.loops = loops;
    blocks.reduction = reduction;
    blocks.partial_inputs = partials_differ ? reduction->partial_inputs : 0;
    blocks.partial_outputs = partials_differ ? reduction->partial_outputs : 0;
    blocks.data_bytes = reduce_type_bytes(reduction->type);
    blocks.sum_bytes = reduce_partial_bytes(reduction->type, REDUCE_AVERAGE);
    for (blocks.first = 0; blocks.first < reduction->count; blocks.first += blocks.count) {
        blocks.count = MIN(reduction->count - blocks.first, BLOCK_BYTES / blocks.sum_bytes);
        reduce_block(&blocks);
    }
}

static void reduce(const struct variant *loops, const struct reduction *reduction)
{
    unsigned type = reduction->type, op = reduction->op, all_outputs = (1U << reduction->output_count) - 1;
    unsigned partial_outputs = reduction->partial_outputs & all_outputs;
    if (op == REDUCE_AVERAGE && type <= REDUCE_FP32 && partial_outputs == all_outputs)
        op = REDUCE_SUM;
    bool has_partials = partial_outputs || reduction->partial_inputs & ((1U << reduction->input_count) - 1);
    if (!loops->folds[type][op] || (op == REDUCE_AVERAGE && partial_outputs) ||
        (is_half(type) && has_partials)) {
        reduce_in_blocks(loops, reduction);
        return;
    }
    struct fold fold = {reduction->inputs,       reduction->outputs,          reduction->input_count,
                        reduction->output_count, reduction->streamed_outputs, reduction->ranks};
    run_fold(loops, type, op, &fold, reduction->count * reduce_type_bytes(type));
}

void reduce_with_variant(enum reduce_variant variant, const struct reduction *reduction)
{
    unsigned mode = float_mode();
    bool is_unusual = (mode & ~FLOAT_MODE_FLAGS) != FLOAT_MODE_DEFAULT;
    if (unlikely(is_unusual))
        set_float_mode(FLOAT_MODE_DEFAULT);
    reduce(variants[variant], reduction);
    if (unlikely(is_unusual))
        set_float_mode(mode);
    if (reduction->streamed_outputs)
        fence_streaming_stores();
}

void reduce_on_host(const struct reduction *reduction)
{
    reduce_with_variant(best_variant, reduction);
}
