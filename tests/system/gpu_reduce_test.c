/* Reductions on the host, in every variant that this CPU has, and on a GPU, against one plain reference. */
#include <fenv.h>
#include <math.h>

#include "client-lib/reduce/reduce.h"
#include "gpu-agent/work.h"
#include "tests/support/gpu_memory.h"
#include "tests/support/support.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#define HALVES 65536U
#define ON_GPU REDUCE_VARIANT_COUNT

/* The reference. Doubles hold every value of the narrower types, and round sums, products and quotients of
 * floats as floats would. */

struct format {
    int exponent_bits, mantissa_bits;
};

static const struct format formats[] = {{11, 52}, {8, 23}, {5, 10}, {8, 7}};

static double decode(struct format format, uint64_t bits)
{
    int top = (1 << format.exponent_bits) - 1, exponent = (int)(bits >> format.mantissa_bits) & top;
    uint64_t one = 1ULL << format.mantissa_bits, mantissa = bits & (one - 1);
    double size = ldexp((double)(exponent ? one + mantissa : mantissa),
                        MAX(exponent, 1) - top / 2 - format.mantissa_bits);
    if (exponent == top)
        size = mantissa ? NAN : INFINITY;
    return bits >> (format.exponent_bits + format.mantissa_bits) & 1 ? -size : size;
}

static uint64_t encode(struct format format, double value)
{
    int top = (1 << format.exponent_bits) - 1;
    uint64_t one = 1ULL << format.mantissa_bits, infinity = top * one, size = infinity;
    if (isnan(value))
        return infinity | one / 2;
    if (!isinf(value)) {
        int exponent = value == 0 ? 1 : MIN(MAX(ilogb(value) + top / 2, 1), top + 1);
        double mantissa = rint(ldexp(fabs(value), format.mantissa_bits + top / 2 - exponent));
        size = exponent >= top ? infinity : (exponent - 1) * one + (uint64_t)mantissa;
    }
    return size | (uint64_t)(signbit(value) != 0) << (format.exponent_bits + format.mantissa_bits);
}

static size_t width_of(const struct reduction *reduction, unsigned partials, unsigned i)
{
    return partials >> i & 1 ? reduce_partial_bytes(reduction->type, reduction->op)
                             : reduce_type_bytes(reduction->type);
}

static __uint128_t element_of(const void *array, size_t width, size_t index)
{
    __uint128_t bits = 0;
    memcpy(&bits, (const char *)array + index * width, width);
    return bits;
}

static double combine_floats(unsigned op, double a, double b)
{
    if (op != REDUCE_MIN && op != REDUCE_MAX)
        return op == REDUCE_PRODUCT ? a * b : a + b;
    if (isnan(a) || isnan(b))
        return NAN;
    bool a_is_less = a == b ? signbit(a) != 0 : a < b;
    return a_is_less == (op == REDUCE_MIN) ? a : b;
}

static __uint128_t expected_float(const struct reduction *reduction, size_t index, unsigned output)
{
    struct format own = formats[reduction->type], sums = formats[MIN(reduction->type, REDUCE_FP32)];
    size_t own_width = reduce_type_bytes(reduction->type);
    double result = 0;
    for (unsigned i = 0; i < reduction->input_count; i++) {
        size_t width = width_of(reduction, reduction->partial_inputs, i);
        double value =
            decode(width == own_width ? own : sums, element_of(reduction->inputs[i], width, index));
        result = i ? decode(sums, encode(sums, combine_floats(reduction->op, result, value))) : value;
    }
    if (reduction->op == REDUCE_AVERAGE && !(reduction->partial_outputs >> output & 1))
        result = decode(sums, encode(sums, result / reduction->ranks));
    return encode(width_of(reduction, reduction->partial_outputs, output) == own_width ? own : sums, result);
}

static __int128_t extend(const struct reduction *reduction, __uint128_t bits, size_t width)
{
    size_t spare = 128 - 8 * width;
    bool is_signed = (reduction->type - REDUCE_INT8) % 2 == 0;
    return is_signed ? (__int128_t)(bits << spare) >> spare : (__int128_t)(bits << spare >> spare);
}

static __uint128_t expected_integer(const struct reduction *reduction, size_t index, unsigned output)
{
    __int128_t result = 0;
    for (unsigned i = 0; i < reduction->input_count; i++) {
        size_t width = width_of(reduction, reduction->partial_inputs, i);
        __int128_t value = extend(reduction, element_of(reduction->inputs[i], width, index), width);
        if (i == 0 || (reduction->op == REDUCE_MIN && value < result) ||
            (reduction->op == REDUCE_MAX && value > result))
            result = value;
        else if (reduction->op == REDUCE_PRODUCT)
            result = (__int128_t)((__uint128_t)result * value);
        else if (reduction->op == REDUCE_SUM || reduction->op == REDUCE_AVERAGE)
            result += value;
    }
    bool divides = reduction->op == REDUCE_AVERAGE && !(reduction->partial_outputs >> output & 1);
    return divides ? result / reduction->ranks : result;
}

/* A reduction whose arrays all lie in one arena, so that a stray write shows too. */

struct trial {
    struct reduction reduction;
    char *arena;
    size_t size, capacity;
};

static uint64_t random_bits(void)
{
    static uint64_t state = 1;
    state ^= state << 13;
    state ^= state >> 7;
    state ^= state << 17;
    return state;
}

static unsigned below(unsigned limit)
{
    return (random_bits() >> 20) % limit;
}

static struct trial trial_new(struct reduction reduction)
{
    size_t capacity =
        (reduction.input_count + reduction.output_count) * (roundup(reduction.count * 16, 64) + 128);
    char *arena = aligned_alloc(64, capacity);
    require(arena);
    return (struct trial){reduction, memset(arena, 0x5a, capacity), 0, capacity};
}

static char *trial_array(struct trial *trial, size_t width, size_t misalignment)
{
    char *array = trial->arena + trial->size + misalignment;
    trial->size += roundup(misalignment + trial->reduction.count * width + 1, 64);
    return array;
}

static struct reduction moved_to(const struct trial *trial, char *arena)
{
    struct reduction moved = trial->reduction;
    for (unsigned i = 0; i < moved.input_count; i++)
        moved.inputs[i] = arena + ((const char *)moved.inputs[i] - trial->arena);
    for (unsigned i = 0; i < moved.output_count; i++)
        moved.outputs[i] = arena + ((char *)moved.outputs[i] - trial->arena);
    return moved;
}

static char *expected_arena(const struct trial *trial)
{
    const struct reduction *reduction = &trial->reduction;
    char *arena = memcpy(must_alloc(trial->size), trial->arena, trial->size);
    struct reduction moved = moved_to(trial, arena);
    for (unsigned output = 0; output < reduction->output_count; output++) {
        size_t width = width_of(reduction, reduction->partial_outputs, output);
        for (size_t i = 0; i < reduction->count; i++) {
            __uint128_t bits =
                (reduction->type < REDUCE_INT8 ? expected_float : expected_integer)(reduction, i, output);
            memcpy((char *)moved.outputs[output] + i * width, &bits, width);
        }
    }
    return arena;
}

static struct {
    struct gpu_work *work;
    char *scratch;
} gpu;

static void run_on_gpu(const struct trial *trial, char *arena)
{
    struct failure failure;
    struct reduction moved = moved_to(trial, gpu.scratch);
    uint64_t mark;
    gpu_memory_copy(gpu.scratch, arena, trial->size);
    must(gpu_work_reduce(gpu.work, &moved, &failure));
    must(gpu_work_mark(gpu.work, &mark, &failure));
    wait_until(must(gpu_work_reached(gpu.work, mark, &failure)));
    gpu_memory_copy(arena, gpu.scratch, trial->size);
}

/* As in a program that was built for fast mathematics, or that rounds for itself. */
static void run_in_an_unusual_mode(unsigned variant, const struct reduction *reduction)
{
    fenv_t usual;
    fegetenv(&usual);
    fesetround(FE_UPWARD);
#ifdef __x86_64__
    _mm_setcsr(_mm_getcsr() | 0x8040);
#endif
    reduce_with_variant(variant, reduction);
#ifdef __x86_64__
    require((_mm_getcsr() & 0xe040) == 0xc040);
#endif
    fesetenv(&usual);
}

static void check_variant(const struct trial *trial, unsigned variant, const char *expected)
{
    char *arena = aligned_alloc(64, trial->size);
    require(arena);
    struct reduction moved = moved_to(trial, memcpy(arena, trial->arena, trial->size));
    if (variant == ON_GPU)
        run_on_gpu(trial, arena);
    else if (below(2))
        run_in_an_unusual_mode(variant, &moved);
    else
        reduce_with_variant(variant, &moved);
    for (size_t at = 0; at < trial->size; at++)
        if (arena[at] != expected[at])
            fail_because(
                "variant %u, type %u, op %u, %u inputs (partial %#x), %u outputs (partial %#x), count "
                "%zu: byte %td of the first output is %#x, not %#x",
                variant, moved.type, moved.op, moved.input_count, moved.partial_inputs, moved.output_count,
                moved.partial_outputs, (size_t)moved.count, arena + at - (char *)moved.outputs[0],
                (uint8_t)arena[at], (uint8_t)expected[at]);
    free(arena);
}

static void check_and_free(struct trial *trial)
{
    char *expected = expected_arena(trial);
    if (gpu.work)
        check_variant(trial, ON_GPU, expected);
    for (unsigned variant = 0; !gpu.work && variant <= reduce_best_variant(); variant++)
        check_variant(trial, variant, expected);
    free(expected);
    free(trial->arena);
}

static uint64_t random_float(struct format format)
{
    uint64_t one = 1ULL << format.mantissa_bits, infinity = ((1ULL << format.exponent_bits) - 1) * one;
    uint64_t sign = (uint64_t)below(2) << (format.exponent_bits + format.mantissa_bits);
    uint64_t edges[] = {0, 0, 0, 1, one - 1, one, infinity - 1, infinity, infinity + 1, infinity + one - 1};
    switch (below(8)) {
    case 0:
        return sign | edges[below(ARRAY_SIZE(edges))];
    case 1:
        return random_bits();
    case 2:
        return sign | random_bits() % (2 * one);
    default:
        return sign | (encode(format, 0.25) + random_bits() % (4 * one));
    }
}

/* A wide partial is a sum of a few values, and so far from overflowing. */
static __uint128_t random_element(const struct reduction *reduction, size_t width)
{
    size_t own_width = reduce_type_bytes(reduction->type);
    if (reduction->type < REDUCE_INT8)
        return random_float(formats[width == own_width ? reduction->type : REDUCE_FP32]);
    uint64_t edge = ((uint64_t)below(2) << (8 * own_width - 1)) + below(3) - 1;
    __int128_t value = extend(reduction, below(3) ? random_bits() : edge, own_width);
    return width == own_width ? value : value * 3;
}

/* All aligned, all off by the same number of elements, or anywhere. */
static size_t misalignment(unsigned round, size_t width)
{
    return round % 3 == 2 ? below(64) : round % 3 * 3 * width;
}

static void try_at_random(unsigned type, unsigned op, unsigned round)
{
    static const unsigned counts[] = {700, 333, 150, 1, 2, 40, 0, 2100, 64, 17, 256, 31};
    struct trial trial =
        trial_new((struct reduction){.type = type,
                                     .op = op,
                                     .input_count = 1 + below(round % 5 ? 3 : REDUCE_INPUTS_MAX),
                                     .output_count = 1 + below(round % 7 == 5 ? REDUCE_OUTPUTS_MAX : 3),
                                     .partial_inputs = below(2) ? random_bits() : 0,
                                     .partial_outputs = below(2) ? random_bits() : 0,
                                     .ranks = 1 + below(20),
                                     .streamed_outputs = below(2) * below(1 << REDUCE_OUTPUTS_MAX),
                                     .count = counts[round % ARRAY_SIZE(counts)]});
    struct reduction *reduction = &trial.reduction;
    for (unsigned i = 0; i < reduction->input_count; i++) {
        size_t width = width_of(reduction, reduction->partial_inputs, i);
        char *input = trial_array(&trial, width, misalignment(round, width));
        for (size_t at = 0; at < reduction->count; at++)
            memcpy(input + at * width, &(__uint128_t){random_element(reduction, width)}, width);
        reduction->inputs[i] = input;
    }
    for (unsigned i = 0; i < reduction->output_count; i++) {
        size_t width = width_of(reduction, reduction->partial_outputs, i);
        bool in_place = i < reduction->input_count &&
                        width == width_of(reduction, reduction->partial_inputs, i) && below(2);
        reduction->outputs[i] =
            in_place ? (void *)reduction->inputs[i] : trial_array(&trial, width, misalignment(round, width));
    }
    check_and_free(&trial);
}

/* Every half is widened; and every half, and the floats around each tie between two, are rounded. */
static void try_every_half(unsigned type, bool widening)
{
    struct trial trial = trial_new((struct reduction){.type = type,
                                                      .input_count = 1,
                                                      .output_count = 1,
                                                      .partial_inputs = !widening,
                                                      .partial_outputs = widening,
                                                      .count = widening ? HALVES : 4 * HALVES});
    char *input = trial_array(&trial, widening ? 2 : 4, 0);
    for (uint32_t half = 0; half < HALVES; half++) {
        uint32_t exact = encode(formats[REDUCE_FP32], decode(formats[type], half));
        uint32_t tie =
            encode(formats[REDUCE_FP32], (decode(formats[type], half) + decode(formats[type], half + 1)) / 2);
        if (widening)
            memcpy(input + 2 * (size_t)half, &half, 2);
        else
            memcpy(input + 16 * (size_t)half, (uint32_t[]){exact, tie - 1, tie, tie + 1}, 16);
    }
    trial.reduction.inputs[0] = input;
    trial.reduction.outputs[0] = trial_array(&trial, widening ? 4 : 2, 0);
    check_and_free(&trial);
}

static void try_everything(unsigned rounds)
{
    for (unsigned type = 0; type < REDUCE_TYPE_COUNT; type++)
        for (unsigned op = 0; op < REDUCE_OP_COUNT; op++)
            for (unsigned round = 0; round < rounds; round++)
                try_at_random(type, op, round);
    for (unsigned type = REDUCE_FP16; type <= REDUCE_BF16; type++) {
        try_every_half(type, true);
        try_every_half(type, false);
    }
}

static void the_host_matches_the_reference(void)
{
    try_everything(24);
}

static void the_gpu_matches_the_reference(void)
{
    struct gpu_pointer pointer;
    struct failure failure;
    uint8_t *address;
    if (gpu_problem())
        skip_because(gpu_problem());
    struct gpu_memory *memory = gpu_memory_new(MEMORY_GPU_INTERIOR, 64, &address);
    must(gpu_pointer_query(address, &pointer, &failure));
    must(gpu_work_new(&pointer, &gpu.work, &failure));
    must(gpu_work_alloc(gpu.work, 4 * MIB, (void **)&gpu.scratch, &failure));
    try_everything(8);
    gpu_work_free_scratch(gpu.work, gpu.scratch);
    gpu_work_free(gpu.work);
    gpu.work = NULL;
    gpu_memory_delete(memory);
}

static void halves_accumulate_in_fp32_and_averages_do_not_overflow(void)
{
    uint16_t big = 0x4380, one = 0x3f80, sum;
    for (unsigned place = 0; place < 5; place++) {
        struct reduction five = {
            .type = REDUCE_BF16, .input_count = 5, .output_count = 1, .count = 1, .outputs = {&sum}};
        for (unsigned i = 0; i < 5; i++)
            five.inputs[i] = i == place ? &big : &one;
        reduce_on_host(&five);
        assert_int_equal(sum, 0x4382); /* 260 */
    }
    int64_t a = INT64_MIN, b = INT64_MIN + 1, average;
    reduce_on_host(&(struct reduction){.type = REDUCE_INT64,
                                       .op = REDUCE_AVERAGE,
                                       .input_count = 2,
                                       .output_count = 1,
                                       .ranks = 2,
                                       .count = 1,
                                       .inputs = {&a, &b},
                                       .outputs = {&average}});
    require(average == INT64_MIN + 1);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(halves_accumulate_in_fp32_and_averages_do_not_overflow),
        CASE(the_host_matches_the_reference),
        CASE(the_gpu_matches_the_reference),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
