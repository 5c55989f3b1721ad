#include "tests/support/trial_sets.h"

#include <string.h>

#include "tests/support/check.h"

static const unsigned acrosses[] = {GPURDMA_ACROSS_LATENCY, GPURDMA_ACROSS_BANDWIDTH};

/* Varies whatever a set does not go through itself. */
struct dice {
    uint64_t state;
};

static unsigned roll(struct dice *dice, unsigned sides)
{
    dice->state = dice->state * 6364136223846793005U + 1442695040888963407U;
    return (unsigned)(dice->state >> 33) % sides;
}

static struct trial draw(struct dice *dice, const struct ranks *ranks, enum holding first, enum holding last)
{
    struct trial trial = {0};
    trial.type = GPURDMA_FP64 + roll(dice, GPURDMA_UINT64);
    trial.operation = GPURDMA_SUM + roll(dice, GPURDMA_AVERAGE);
    trial.root = (int)roll(dice, (unsigned)ranks->count);
    trial.in_place = roll(dice, 2);
    trial.holding = first + roll(dice, last - first + 1);
    return trial;
}

static size_t count_for(const struct ranks *ranks, const struct trial *trial, size_t bytes)
{
    bool blocks = trial->kind != TRY_ALLREDUCE && trial->kind != TRY_REDUCE && trial->kind != TRY_BROADCAST;
    return bytes / type_bytes(trial->type) / (blocks ? (size_t)ranks->count : 1);
}

static unsigned across_count(struct ranks *ranks)
{
    return group_info(ranks->each[0].group).nodes > 1 ? ARRAY_SIZE(acrosses) : 1;
}

void try_types_and_operations(struct ranks *ranks, enum holding first, enum holding last)
{
    static const size_t sizes[] = {8, 200, 8 * KIB, 8 * KIB + 72, 70 * KIB};
    struct dice dice = {(uint64_t)ranks->count};
    for (unsigned type = GPURDMA_FP64; type <= GPURDMA_UINT64; type++) {
        for (unsigned operation = GPURDMA_SUM; operation <= GPURDMA_AVERAGE; operation++) {
            struct trial trial = draw(&dice, ranks, first, last);
            trial.kind = roll(&dice, TRY_REDUCE_SCATTER + 1);
            trial.type = type;
            trial.operation = operation;
            trial.count = count_for(ranks, &trial, sizes[roll(&dice, ARRAY_SIZE(sizes))]) ?: 1;
            trial_run(ranks, trial);
        }
    }
}

void try_algorithms(struct ranks *ranks, enum holding first, enum holding last)
{
    static const size_t counts[] = {0, 1, 17, 1001, 2999};
    struct dice dice = {(uint64_t)ranks->count};
    for (enum holding holding = first; holding <= last; holding++) {
        for (unsigned within = GPURDMA_AUTOMATIC; within <= GPURDMA_WITHIN_SLICES; within++) {
            for (enum trial_kind kind = TRY_ALLREDUCE; kind <= TRY_REDUCE_SCATTER; kind++) {
                struct trial trial = draw(&dice, ranks, holding, holding);
                trial.kind = kind;
                trial.within = within;
                trial.across = acrosses[(kind + holding) % across_count(ranks)];
                trial.count = counts[roll(&dice, ARRAY_SIZE(counts))];
                trial.count = MIN(trial.count, count_for(ranks, &trial, SMALL_ROOM - KIB));
                trial_run(ranks, trial);
            }
        }
    }
}

void try_moves(struct ranks *ranks, enum holding first, enum holding last)
{
    struct dice dice = {(uint64_t)ranks->count};
    for (enum trial_kind kind = TRY_BROADCAST; kind < TRY_KINDS; kind++) {
        trial_run(ranks, (struct trial){.kind = kind, .holding = first});
        for (enum holding holding = first; holding <= last; holding++) {
            const size_t sizes[] = {600, 30 * KIB, SMALL_ROOM - KIB};
            struct trial trial = draw(&dice, ranks, holding, holding);
            trial.kind = kind;
            for (size_t i = 0; i < ARRAY_SIZE(sizes); i++, trial.in_place = !trial.in_place) {
                trial.count = count_for(ranks, &trial, sizes[i]);
                trial_run(ranks, trial);
            }
        }
    }
}

void try_large(struct ranks *ranks, enum holding first, enum holding last)
{
    struct dice dice = {(uint64_t)ranks->count};
    for (enum holding holding = first; holding <= last; holding++) {
        for (unsigned i = 0; i < TRY_KINDS + 2; i++) {
            struct trial trial = draw(&dice, ranks, holding, holding);
            trial.kind = i < TRY_KINDS ? i : TRY_ALLREDUCE;
            trial.within = i < TRY_KINDS ? GPURDMA_AUTOMATIC : GPURDMA_WITHIN_SHARED_BUFFER + i - TRY_KINDS;
            trial.across = i == TRY_KINDS ? GPURDMA_ACROSS_LATENCY : GPURDMA_AUTOMATIC;
            trial.type = roll(&dice, 2) ? GPURDMA_BF16 : GPURDMA_INT64;
            trial.count = count_for(ranks, &trial, ranks->room - 1000);
            trial_run(ranks, trial);
        }
    }
}

/* Sums what the test has put into the inputs. */
static void sum(struct ranks *ranks, enum holding holding, size_t count, unsigned type, unsigned way)
{
    struct gpurdma_algorithm algorithm = {sizeof(algorithm), way / 2, acrosses[way % 2]};
    for (int rank = 0; rank < ranks->count; rank++) {
        must(gpurdma_group_force(ranks->each[rank].group, &algorithm));
        must(gpurdma_allreduce(ranks->each[rank].group, rank_buffer(ranks, rank, holding, true)->address,
                               rank_buffer(ranks, rank, holding, false)->address, count, type, GPURDMA_SUM,
                               NULL, &ranks->each[rank].request));
    }
    ranks_await(ranks);
    for (int rank = 0; rank < ranks->count; rank++)
        must(ranks->each[rank].completion.status);
}

#define WAYS (2 * (GPURDMA_WITHIN_SLICES + 1))

void try_half_precision(struct ranks *ranks, enum holding holding)
{
    enum { RANKS = 5 };
    for (unsigned way = 0; way < WAYS; way++) {
        uint16_t values[RANKS];
        for (int rank = 0; rank < RANKS; rank++) {
            for (int place = 0; place < RANKS; place++)
                element_store(values, (size_t)place, GPURDMA_BF16, place == rank ? 256 : 1);
            buffer_write(rank_buffer(ranks, rank, holding, false), 0, values, sizeof(values));
        }
        sum(ranks, holding, RANKS, GPURDMA_BF16, way);
        for (int rank = 0; rank < RANKS; rank++) {
            buffer_read(rank_buffer(ranks, rank, holding, true), 0, values, sizeof(values));
            for (size_t place = 0; place < RANKS; place++)
                require(element_load(values, place, GPURDMA_BF16) == 260);
        }
    }
}

void try_same_bits(struct ranks *ranks, enum holding first, enum holding last)
{
    enum { COUNT = 3001 };
    uint32_t values[COUNT], expected[COUNT];
    for (unsigned way = 0; way < WAYS; way++) {
        for (enum holding holding = first; holding <= last; holding++) {
            struct dice dice = {way};
            for (int rank = 0; rank < ranks->count; rank++) {
                for (size_t i = 0; i < COUNT; i++)
                    element_store(values, i, GPURDMA_FP32,
                                  (roll(&dice, 1 << 30) - 5e8L) / (1 + roll(&dice, 999)));
                buffer_write(rank_buffer(ranks, rank, holding, false), 0, values, sizeof(values));
            }
            sum(ranks, holding, COUNT, GPURDMA_FP32, way);
            if (holding == first)
                buffer_read(rank_buffer(ranks, 0, holding, true), 0, expected, sizeof(expected));
            for (int rank = 0; rank < ranks->count; rank++) {
                buffer_read(rank_buffer(ranks, rank, holding, true), 0, values, sizeof(values));
                require(memcmp(values, expected, sizeof(values)) == 0);
            }
        }
    }
}
