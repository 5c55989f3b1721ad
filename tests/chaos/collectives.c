/* Joins each group whose roster names this worker, and runs collectives until they are done or one fails. */
#include <stdio.h>

#include "tests/chaos/area.h"
#include "tests/support/ranks.h"

#define ROUNDS 60
#define BLOCK_WORDS (96 * KIB)
#define COLLECTIVE_MS 130
#define JOIN_MS 7000
#define JOIN_MARGIN_MS 1100 /* rank 0 gives up that much earlier, to tell the others in time */

enum kind { ALLREDUCE, REDUCE_SCATTER, BROADCAST, ALLGATHER, ALLTOALL, KINDS };
static const char *const kind_names[] = {"an allreduce", "a reduce-scatter", "a broadcast", "an allgather",
                                         "an all-to-all"};

struct member {
    struct worker *worker;
    struct parties parties;
    unsigned number, rank, size;
    uint64_t called_at;
    uint64_t common; /* random numbers that all ranks draw alike */
    gpurdma_group *group;
    struct area input, output;
};

/* Rank r's input is the pattern of seed + r. */
struct round {
    enum kind kind;
    size_t count, bytes; /* of a block */
    unsigned root;
    uint64_t seed;
};

static int submit(struct member *member, const struct round *round, gpurdma_request *request)
{
    gpurdma_group *group = member->group;
    void *output = member->output.address, *input = member->input.address;
    switch (round->kind) {
    case ALLREDUCE:
        return gpurdma_allreduce(group, output, input, round->count, GPURDMA_UINT32, GPURDMA_SUM, NULL,
                                 request);
    case REDUCE_SCATTER:
        return gpurdma_reduce_scatter(group, output, input, round->count, GPURDMA_UINT32, GPURDMA_SUM, NULL,
                                      request);
    case BROADCAST:
        return gpurdma_broadcast(group, output, input, round->count, GPURDMA_UINT32, (int)round->root, NULL,
                                 request);
    case ALLGATHER:
        return gpurdma_allgather(group, output, input, round->count, GPURDMA_UINT32, NULL, request);
    default:
        return gpurdma_alltoall(group, output, input, round->count, GPURDMA_UINT32, NULL, request);
    }
}

static void check_sum(struct member *member, const struct round *round, uint64_t position)
{
    uint32_t *sum = must_alloc(round->bytes), *addend = must_alloc(round->bytes);
    for (unsigned rank = 0; rank < member->size; rank++) {
        pattern_fill(addend, round->bytes, round->seed + rank, position);
        for (size_t i = 0; i < round->count; i++)
            sum[i] += addend[i];
    }
    if (memcmp(area_read(&member->output, 0, round->bytes), sum, round->bytes) != 0)
        fail_because("wrong bytes in %s of %zu elements, in %s memory", kind_names[round->kind], round->count,
                     memory_name(member->output.kind));
    free(sum);
    free(addend);
}

static void check(struct member *member, const struct round *round)
{
    bool scatters = round->kind == REDUCE_SCATTER || round->kind == ALLTOALL;
    uint64_t position = scatters ? member->rank * round->bytes : 0;
    if (round->kind == ALLREDUCE || round->kind == REDUCE_SCATTER)
        check_sum(member, round, position);
    else if (round->kind == BROADCAST)
        area_expect(&member->output, 0, round->bytes, round->seed + round->root, 0, kind_names[round->kind]);
    else
        for (unsigned rank = 0; rank < member->size; rank++)
            area_expect(&member->output, rank * round->bytes, round->bytes, round->seed + rank, position,
                        kind_names[round->kind]);
}

/* A rank leaves a broken group, and its word on why may be lost with a link. */
static bool has_lost_a_rank(const struct member *member)
{
    for (unsigned i = 0; i < member->parties.count; i++)
        if (member->parties.others[i]->broken_group == member->number)
            return true;
    return false;
}

static void judge(struct member *member, int status, const char *what)
{
    if (status != -EOWNERDEAD || !has_lost_a_rank(member))
        worker_judge(member->worker, &member->parties, status, member->called_at, what, gpurdma_last_error());
}

static int run_round(struct member *member)
{
    struct worker *worker = member->worker;
    struct round round = {.kind = random_below(&member->common, KINDS)};
    round.count = random_size(&member->common, BLOCK_WORDS);
    round.bytes = round.count * sizeof(uint32_t);
    round.root = random_below(&member->common, member->size);
    round.seed = random_next(&member->common);
    unsigned blocks = round.kind == REDUCE_SCATTER || round.kind == ALLTOALL ? member->size : 1;
    area_fill(&member->input, 0, blocks * round.bytes, round.seed + member->rank, 0);
    gpurdma_request request;
    int status = submit(member, &round, &request);
    if (status == 0)
        status = gpurdma_wait(worker->client, request, -1);
    judge(member, status, kind_names[round.kind]);
    if (status != 0) {
        worker->self->broken_group = member->number;
    } else {
        check(member, &round);
        worker->board->work[WORK_COLLECTIVE] += member->rank == 0;
    }
    return status;
}

static int join(struct member *member, const struct life *root)
{
    struct worker *worker = member->worker;
    char name[GPURDMA_NAME_MAX];
    snprintf(name, sizeof(name), "%s/group %u", worker->board->addresses[root->node], member->number);
    int status = gpurdma_group_join(worker->client, name, (int)member->rank, (int)member->size,
                                    GROUP_OPTS(.join_timeout_ms = JOIN_MS), &member->group);
    /* At its deadline a join names what it was waiting for: a rank, its own daemon or that of rank 0. */
    bool late = ms_since(member->called_at) >= JOIN_MS - JOIN_MARGIN_MS &&
                (status == -ETIMEDOUT || status == -ECONNRESET || status == -EHOSTUNREACH);
    if (!late || !verdict_anything_struck(worker->board, &member->parties, member->called_at))
        judge(member, status, "a join");
    if (status != 0)
        worker->self->broken_group = member->number;
    return status;
}

/* Ranks of a node may map each other's buffers, and touch them after a fault, so each group has its own. */
static void run_rounds(struct member *member)
{
    struct worker *worker = member->worker;
    uint64_t alike = random_next(&member->common);
    enum memory kind =
        worker_memory(worker, (one_in(&member->common, 2) ? alike : random_next(&worker->random)) % 3);
    size_t size = member->size * BLOCK_WORDS * sizeof(uint32_t);
    member->input = area_new(worker, kind, size, false);
    member->output = area_new(worker, kind, size, false);
    for (unsigned done = 0; done < ROUNDS && worker_stays(worker);) {
        if (!worker_is_due(worker, COLLECTIVE_MS))
            worker_rest(worker);
        else if (run_round(member) == 0)
            done++;
        else
            break;
    }
    gpurdma_group_close(member->group);
    area_free(&member->input);
    area_free(&member->output);
}

/* A roster stays as it is until all whom it names are done or gone. */
static void attend(struct worker *worker, unsigned number)
{
    const struct roster roster = worker->board->roster;
    struct member member = {.worker = worker,
                            .parties = {.self = worker->self, .mutual = true},
                            .number = number,
                            .size = roster.size,
                            .called_at = roster.called_at,
                            .common = worker->board->seed + ((uint64_t)number << 32)};
    for (unsigned rank = 0; rank < roster.size; rank++) {
        if (roster.lives[rank] == worker->self->number)
            member.rank = rank;
        else
            member.parties.others[member.parties.count++] = board_life(worker->board, roster.lives[rank]);
    }
    if (join(&member, board_life(worker->board, roster.lives[0])) == 0)
        run_rounds(&member);
}

void collect(struct worker *worker)
{
    while (worker_stays(worker)) {
        unsigned number = worker->self->group;
        if (number) {
            attend(worker, number);
            worker->self->group = 0;
        }
        board_rest(worker->board, COLLECTIVE_MS * MILLISECOND);
    }
}
