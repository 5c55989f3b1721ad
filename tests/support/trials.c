/* The plain reference for collectives. Floating inputs are small enough for every order to give one result.
 */
#include <stdlib.h>
#include <string.h>

#include "tests/support/check.h"
#include "tests/support/ranks.h"

#define GUARD 16
#define PERIOD 251 /* of the inputs, so that the reference stays quick */

unsigned type_bytes(unsigned type)
{
    static const unsigned bytes[] = {0, 8, 4, 2, 2, 1, 1, 4, 4, 8, 8};
    return bytes[type];
}

static bool is_float(unsigned type)
{
    return type <= GPURDMA_BF16;
}

static bool is_signed(unsigned type)
{
    return type == GPURDMA_INT8 || type == GPURDMA_INT32 || type == GPURDMA_INT64;
}

static __int128 integer_load(const void *element, unsigned type)
{
    uint64_t bits = 0;
    unsigned shift = 64 - 8 * type_bytes(type);
    memcpy(&bits, element, type_bytes(type));
    return is_signed(type) ? (__int128)((int64_t)(bits << shift) >> shift) : (__int128)bits;
}

/* The half types, for zero and normal numbers. */
static uint16_t narrow(float value, unsigned type)
{
    uint32_t bits, shift = type == GPURDMA_FP16 ? 13 : 16;
    memcpy(&bits, &value, sizeof(bits));
    uint32_t size = bits & INT32_MAX;
    size = (size + (1U << (shift - 1)) - 1 + (size >> shift & 1)) >> shift;
    if (type == GPURDMA_FP16 && size)
        size -= (127 - 15) << 10;
    return (uint16_t)(bits >> 31 << 15 | size);
}

static float widen(uint16_t half, unsigned type)
{
    uint32_t size = half & INT16_MAX;
    size = type == GPURDMA_BF16 ? size << 16 : size ? (size + ((127 - 15) << 10)) << 13 : 0;
    uint32_t bits = (uint32_t)half >> 15 << 31 | size;
    float value;
    memcpy(&value, &bits, sizeof(value));
    return value;
}

void element_store(void *array, size_t index, unsigned type, long double value)
{
    union {
        double fp64;
        float fp32;
        uint16_t half;
        int64_t integer;
    } element;
    if (type == GPURDMA_FP64)
        element.fp64 = (double)value;
    else if (type == GPURDMA_FP32)
        element.fp32 = (float)value;
    else if (is_float(type))
        element.half = narrow((float)value, type);
    else
        element.integer = (int64_t)value;
    memcpy((char *)array + index * type_bytes(type), &element, type_bytes(type));
}

long double element_load(const void *array, size_t index, unsigned type)
{
    union {
        double fp64;
        float fp32;
        uint16_t half;
    } element;
    memcpy(&element, (const char *)array + index * type_bytes(type), type_bytes(type));
    if (!is_float(type))
        return (long double)integer_load(&element, type);
    return type == GPURDMA_FP64   ? element.fp64
           : type == GPURDMA_FP32 ? element.fp32
                                  : widen(element.half, type);
}

struct reference {
    const struct trial *trial;
    int ranks;
    size_t width;
    uint8_t inputs[RANKS_MAX][PERIOD * sizeof(uint64_t)], results[PERIOD * sizeof(uint64_t)];
};

static void draw_input(struct reference *reference, int rank, size_t index, uint64_t seed)
{
    static const long double factors[] = {1, -1, 2, 0.5L, 1.5L};
    uint64_t bits = (seed * 1000003 + (uint64_t)rank * 1009 + index + 1) * 0x9e3779b97f4a7c15U;
    bits = (bits ^ bits >> 31) * 0xd6e8feb86659fd93U;
    bits ^= bits >> 32;
    unsigned type = reference->trial->type;
    if (!is_float(type))
        memcpy(reference->inputs[rank] + index * reference->width, &bits, reference->width);
    else if (reference->trial->operation == GPURDMA_PRODUCT)
        element_store(reference->inputs[rank], index, type, factors[bits % ARRAY_SIZE(factors)]);
    else
        element_store(reference->inputs[rank], index, type, (long double)(bits % 511) - 255);
}

static void reduce_floats(struct reference *reference, size_t index)
{
    unsigned type = reference->trial->type, operation = reference->trial->operation;
    double result = (double)element_load(reference->inputs[0], index, type);
    for (int rank = 1; rank < reference->ranks; rank++) {
        double value = (double)element_load(reference->inputs[rank], index, type);
        result = operation == GPURDMA_PRODUCT ? result * value
                 : operation == GPURDMA_MIN   ? MIN(result, value)
                 : operation == GPURDMA_MAX   ? MAX(result, value)
                                              : result + value;
    }
    element_store(reference->results, index, type,
                  operation == GPURDMA_AVERAGE ? result / reference->ranks : result);
}

static void reduce_integers(struct reference *reference, size_t index)
{
    unsigned type = reference->trial->type, operation = reference->trial->operation;
    size_t at = index * reference->width;
    __int128 result = integer_load(reference->inputs[0] + at, type);
    for (int rank = 1; rank < reference->ranks; rank++) {
        __int128 value = integer_load(reference->inputs[rank] + at, type);
        result = operation == GPURDMA_PRODUCT ? (__int128)((uint64_t)result * (uint64_t)value)
                 : operation == GPURDMA_MIN   ? MIN(result, value)
                 : operation == GPURDMA_MAX   ? MAX(result, value)
                                              : result + value;
    }
    result /= operation == GPURDMA_AVERAGE ? reference->ranks : 1;
    memcpy(reference->results + at, &result, reference->width);
}

static void repeat(const struct reference *reference, uint8_t *to, const uint8_t *period, size_t first,
                   size_t count)
{
    for (size_t done = 0, run; done < count; done += run) {
        size_t at = (first + done) % PERIOD;
        run = MIN(PERIOD - at, count - done);
        memcpy(to + done * reference->width, period + at * reference->width, run * reference->width);
    }
}

/* One rank's call, in elements. */
struct part {
    size_t input_count, output_count, input_at, output_at;
    size_t counts[2][RANKS_MAX], offsets[2][RANKS_MAX]; /* [0] is the input's */
    struct buffer *input, *output;
};

static void lay_out_blocks(const struct reference *reference, int rank, struct part *part)
{
    const struct trial *trial = reference->trial;
    part->input_count = part->output_count = 0;
    for (int other = reference->ranks - 1; other >= 0; other--) {
        int skew = trial->in_place ? 1 : 2;
        part->counts[0][other] = trial->count * (size_t)((skew * rank + other + 1) % 4) / 3;
        part->counts[1][other] = trial->count * (size_t)((skew * other + rank + 1) % 4) / 3;
        part->offsets[0][other] = part->input_count;
        part->offsets[1][other] = part->output_count;
        part->input_count += part->counts[0][other];
        part->output_count += part->counts[1][other];
    }
}

static struct part part_of(const struct reference *reference, int rank)
{
    const struct trial *trial = reference->trial;
    enum trial_kind kind = trial->kind;
    size_t all = trial->count * (size_t)reference->ranks;
    struct part part = {
        .input_count =
            kind == TRY_REDUCE_SCATTER || kind == TRY_SCATTER || kind == TRY_ALLTOALL ? all : trial->count,
        .output_count =
            kind == TRY_ALLGATHER || kind == TRY_GATHER || kind == TRY_ALLTOALL ? all : trial->count,
    };
    if (rank != trial->root && (kind == TRY_BROADCAST || kind == TRY_SCATTER))
        part.input_count = 0;
    if (rank != trial->root && (kind == TRY_REDUCE || kind == TRY_GATHER))
        part.output_count = 0;
    if (kind == TRY_ALLTOALLV)
        lay_out_blocks(reference, rank, &part);
    if (trial->in_place && part.input_count && part.input_count < part.output_count)
        part.input_at = (size_t)rank * trial->count;
    if (trial->in_place && part.output_count && part.output_count < part.input_count)
        part.output_at = (size_t)rank * trial->count;
    return part;
}

static void expected_output(const struct reference *reference, const struct part *parts, int rank,
                            uint8_t *to)
{
    const struct trial *trial = reference->trial;
    const struct part *part = &parts[rank];
    size_t own = (size_t)rank * trial->count;
    if (trial->kind <= TRY_REDUCE_SCATTER) {
        repeat(reference, to, reference->results, trial->kind == TRY_REDUCE_SCATTER ? own : 0,
               part->output_count);
        return;
    }
    if (trial->kind == TRY_BROADCAST || trial->kind == TRY_SCATTER) {
        repeat(reference, to, reference->inputs[trial->root], trial->kind == TRY_SCATTER ? own : 0,
               trial->count);
        return;
    }
    for (int from = 0; from < reference->ranks && part->output_count; from++) {
        if (trial->kind == TRY_ALLTOALLV)
            repeat(reference, to + part->offsets[1][from] * reference->width, reference->inputs[from],
                   parts[from].offsets[0][rank], part->counts[1][from]);
        else
            repeat(reference, to + (size_t)from * trial->count * reference->width, reference->inputs[from],
                   trial->kind == TRY_ALLTOALL ? own : 0, trial->count);
    }
}

static int call(const struct trial *trial, const struct part *part, struct rank *rank)
{
    size_t width = type_bytes(trial->type), count = trial->count;
    void *out = part->output_count ? part->output->address + GUARD + part->output_at * width : NULL;
    const void *in = part->input_count ? part->input->address + GUARD + part->input_at * width : NULL;
    gpurdma_group *group = rank->group;
    gpurdma_request *request = &rank->request;
    switch (trial->kind) {
    case TRY_ALLREDUCE:
        return gpurdma_allreduce(group, out, in, count, trial->type, trial->operation, NULL, request);
    case TRY_REDUCE:
        return gpurdma_reduce(group, out, in, count, trial->type, trial->operation, trial->root, NULL,
                              request);
    case TRY_REDUCE_SCATTER:
        return gpurdma_reduce_scatter(group, out, in, count, trial->type, trial->operation, NULL, request);
    case TRY_BROADCAST:
        return gpurdma_broadcast(group, out, in, count, trial->type, trial->root, NULL, request);
    case TRY_ALLGATHER:
        return gpurdma_allgather(group, out, in, count, trial->type, NULL, request);
    case TRY_GATHER:
        return gpurdma_gather(group, out, in, count, trial->type, trial->root, NULL, request);
    case TRY_SCATTER:
        return gpurdma_scatter(group, out, in, count, trial->type, trial->root, NULL, request);
    case TRY_ALLTOALL:
        return gpurdma_alltoall(group, out, in, count, trial->type, NULL, request);
    default:
        return gpurdma_alltoallv(group, out, part->counts[1], part->offsets[1], in, part->counts[0],
                                 part->offsets[0], trial->type, NULL, request);
    }
}

/* What one of a rank's buffers holds before the collective, or after it. Free it. */
static uint8_t *image_of(const struct reference *reference, const struct part *parts, int rank,
                         const struct buffer *buffer, bool after, size_t *size)
{
    const struct part *part = &parts[rank];
    size_t count =
        MAX(buffer == part->input ? part->input_count : 0, buffer == part->output ? part->output_count : 0);
    *size = GUARD + count * reference->width + GUARD;
    require(*size <= buffer->size);
    uint8_t *image = memset(must_alloc(*size), 0xa5, *size);
    if (buffer == part->input)
        repeat(reference, image + GUARD + part->input_at * reference->width, reference->inputs[rank], 0,
               part->input_count);
    if (buffer == part->output && after)
        expected_output(reference, parts, rank, image + GUARD + part->output_at * reference->width);
    return image;
}

static void fill(const struct reference *reference, const struct part *parts, int rank, struct buffer *buffer)
{
    size_t size;
    uint8_t *image = image_of(reference, parts, rank, buffer, false, &size);
    buffer_write(buffer, 0, image, size);
    free(image);
}

static void check(const struct reference *reference, const struct part *parts, int rank,
                  const struct buffer *buffer, const struct gpurdma_completion *completion)
{
    size_t size, at = 0;
    uint8_t *image = image_of(reference, parts, rank, buffer, true, &size), *found = must_alloc(size);
    buffer_read(buffer, 0, found, size);
    if (memcmp(image, found, size) == 0)
        at = size;
    while (at < size && image[at] == found[at])
        at++;
    free(image);
    free(found);
    const struct trial *trial = reference->trial;
    if (completion->status < 0 || at < size)
        fail_because(
            "kind %d of %zu of type %u, operation %u, root %d, in place %d, holding %d, by %u and %u: on "
            "rank %d the %s has %zu right bytes of %zu. %s",
            trial->kind, trial->count, trial->type, trial->operation, trial->root, trial->in_place,
            trial->holding, trial->within, trial->across, rank,
            buffer == parts[rank].output ? "output" : "input", at, size, completion->cause);
}

static void reference_make(struct reference *reference)
{
    static uint64_t seed;
    seed++;
    for (size_t index = 0; index < PERIOD; index++) {
        for (int rank = 0; rank < reference->ranks; rank++)
            draw_input(reference, rank, index, seed);
        (is_float(reference->trial->type) ? reduce_floats : reduce_integers)(reference, index);
    }
}

void trial_run(struct ranks *ranks, struct trial trial)
{
    trial.type = trial.type ?: GPURDMA_FP32;
    trial.operation = trial.operation ?: GPURDMA_SUM;
    struct reference reference = {&trial, ranks->count, .width = type_bytes(trial.type)};
    struct part parts[RANKS_MAX];
    reference_make(&reference);
    for (int rank = 0; rank < reference.ranks; rank++) {
        parts[rank] = part_of(&reference, rank);
        parts[rank].output = rank_buffer(ranks, rank, trial.holding, true);
        parts[rank].input = rank_buffer(ranks, rank, trial.holding, trial.in_place);
        fill(&reference, parts, rank, parts[rank].output);
        if (!trial.in_place)
            fill(&reference, parts, rank, parts[rank].input);
    }
    struct gpurdma_algorithm algorithm = {sizeof(algorithm), trial.within, trial.across};
    for (int rank = 0; rank < reference.ranks; rank++) {
        must(gpurdma_group_force(ranks->each[rank].group, &algorithm));
        must(call(&trial, &parts[rank], &ranks->each[rank]));
    }
    ranks_await(ranks);
    for (int rank = 0; rank < reference.ranks; rank++) {
        check(&reference, parts, rank, parts[rank].output, &ranks->each[rank].completion);
        if (!trial.in_place)
            check(&reference, parts, rank, parts[rank].input, &ranks->each[rank].completion);
    }
}
