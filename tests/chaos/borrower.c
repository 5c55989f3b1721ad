/* Copies and atomics on the loans of all seats, several at once. */
#include "tests/chaos/area.h"
#include "tests/support/scene.h"

#define ERRANDS 12
#define ERRANDS_A_LOAN 3
#define ERRAND_BYTES (3 * MIB / 2)
#define PAGES_MAX 48
#define MARGIN 32
#define ERRAND_MS 85

enum deed { PUT, GET, THIRD_PARTY, ATOMIC };
static const char *const deed_names[] = {"a put", "a get", "a third-party copy", "an atomic"};

struct holding {
    struct life *owner;
    struct loan *loan; /* NULL while it has none */
    gpurdma_region *regions[2];
    uint64_t filled; /* up to here the loan's memory has been given to cells */
    unsigned running, refusals;
};

struct errand {
    struct area memory;
    uint64_t canary, canary_bytes; /* what the memory was left with when its last request ended */

    gpurdma_request request; /* 0 while it is free */
    enum deed deed;
    struct holding *target, *source; /* the second only for a third-party copy */
    unsigned cell, pages;
    uint64_t bytes, from; /* where it reads in a loan */
    uint64_t since, previous, must_see;
    int impatience; /* the error that it has asked for */
    bool forbidden;
};

struct borrower {
    struct worker *worker;
    gpurdma_queue *queue;
    unsigned running;
    struct holding holdings[SEATS];
    struct errand errands[ERRANDS];
};

static bool is_recalled(const struct holding *holding, int status)
{
    return holding && holding->loan->phase != LOAN_OPEN &&
           status == (holding->loan->lease ? -ESTALE : -EKEYREVOKED);
}

static struct parties parties_of(const struct worker *worker, const struct holding *one,
                                 const struct holding *other)
{
    return (struct parties){
        .self = worker->self, .count = other ? 2 : 1, .others = {one->owner, other ? other->owner : NULL}};
}

static void take_up(struct worker *worker, struct holding *holding, unsigned seat)
{
    struct life *owner = worker_in_seat(worker, seat);
    struct loan *loan = owner ? &owner->loans[worker->self->seat] : NULL;
    /* In this order: a loan that is not returned is not withdrawn either. */
    if (!loan || loan->returned || !loan->serial || loan->borrower != worker->self->number)
        return;
    struct holding taken = {.owner = owner, .loan = loan, .filled = loan->size / 2};
    unsigned flags = one_in(&worker->random, 4) ? 0 : GPURDMA_ATTACH_NO_WAIT;
    uint64_t since = clock_now();
    int status = gpurdma_attach_set(worker->client, loan->token, flags, taken.regions, 2);
    struct parties parties = parties_of(worker, &taken, NULL);
    if (!is_recalled(&taken, status))
        worker_judge(worker, &parties, status, since, "an attach", gpurdma_last_error());
    if (status == 0)
        *holding = taken;
}

static void give_back(struct holding *holding)
{
    for (size_t i = 0; i < ARRAY_SIZE(holding->regions); i++)
        must(gpurdma_release(holding->regions[i]));
    holding->loan->returned = true;
    holding->loan = NULL;
}

/* A dead token is tried a few times first. */
static bool is_used_up(const struct holding *holding)
{
    return holding->loan->cell_count == LOAN_CELLS || holding->refusals >= 2;
}

static struct holding *choose_holding(struct borrower *borrower)
{
    unsigned seat = random_below(&borrower->worker->random, SEATS);
    struct holding *holding = &borrower->holdings[seat];
    if (holding->loan && is_used_up(holding) && !holding->running)
        give_back(holding);
    if (!holding->loan)
        take_up(borrower->worker, holding, seat);
    return holding->loan && !is_used_up(holding) && holding->running < ERRANDS_A_LOAN ? holding : NULL;
}

static bool is_dead(const struct holding *holding)
{
    return holding && holding->loan->phase == LOAN_REVOKED;
}

static void choose_deed(struct borrower *borrower, struct errand *errand)
{
    static const enum deed deeds[] = {PUT, PUT, PUT, GET, GET, THIRD_PARTY, THIRD_PARTY, ATOMIC};
    uint64_t *random = &borrower->worker->random;
    struct holding *target = errand->target, *source = &borrower->holdings[random_below(random, SEATS)];
    uint64_t room = target->loan->size - target->filled;
    errand->deed = deeds[random_below(random, ARRAY_SIZE(deeds))];
    if (errand->deed != ATOMIC && room < 2 * MARGIN)
        errand->deed = GET;
    /* A copy can name only one lease. */
    if (errand->deed == THIRD_PARTY &&
        (!source->loan || is_used_up(source) || source->loan->lease || target->loan->lease))
        errand->deed = PUT;
    errand->source = errand->deed == THIRD_PARTY ? source : NULL;

    uint64_t readable = (errand->source ?: target)->loan->size / 2;
    uint64_t limit =
        MIN(errand->deed == GET ? readable : MIN(readable, room - MARGIN), ERRAND_BYTES - MARGIN);
    uint64_t bytes = random_size(random, limit);
    errand->pages = one_in(random, 4) ? 1 + random_below(random, MIN(bytes, PAGES_MAX)) : 1;
    errand->bytes = errand->deed == ATOMIC ? 0 : bytes - bytes % errand->pages;
    errand->from = random_below(random, readable - errand->bytes + 1);
}

/* Tells the owner what to expect. */
static struct cell *announce(struct worker *worker, struct errand *errand)
{
    struct holding *target = errand->target;
    struct loan *loan = target->loan;
    errand->cell = loan->cell_count;
    struct cell *cell = &loan->cells[errand->cell];
    *cell = (struct cell){.pages = 1, .counts = errand->deed == ATOMIC || one_in(&worker->random, 2)};
    errand->forbidden = loan->access != READ_WRITE && (errand->deed != GET || cell->counts);
    if (errand->deed == PUT || errand->deed == THIRD_PARTY) {
        cell->offset = target->filled + random_below(&worker->random, MARGIN);
        cell->bytes = errand->forbidden ? 0 : errand->bytes;
        cell->pages = errand->pages;
        cell->seed = errand->source ? errand->source->loan->serial : board_serial(worker->board);
        cell->position = errand->from;
        target->filled = cell->offset + cell->bytes;
    }
    errand->must_see = 0;
    for (unsigned i = 0; i < errand->cell; i++)
        if (loan->cells[i].counts && loan->cells[i].outcome == OUTCOME_DONE)
            errand->must_see += cell_unit(i);
    loan->cell_count++;
    return cell;
}

static int copy(struct errand *errand, gpurdma_region *dst, uint64_t to, gpurdma_region *src, uint64_t from,
                const struct gpurdma_copy_opts *opts)
{
    if (errand->pages == 1)
        return gpurdma_copy(dst, to, src, from, errand->bytes, opts, &errand->request);
    uint64_t page = errand->bytes / errand->pages, dst_offsets[PAGES_MAX], src_offsets[PAGES_MAX];
    for (unsigned i = 0; i < errand->pages; i++) {
        dst_offsets[i] = to + (errand->pages - 1 - i) * page;
        src_offsets[i] = from + i * page;
    }
    return gpurdma_copy_pages(dst, dst_offsets, src, src_offsets, errand->pages, page, opts,
                              &errand->request);
}

static int submit(struct errand *errand, const struct cell *cell, struct gpurdma_copy_opts *opts)
{
    gpurdma_region *far = errand->target->regions[0], *word = errand->target->regions[1];
    if (errand->deed == ATOMIC)
        return gpurdma_fetch_add(word, 0, cell_unit(errand->cell), &errand->previous, opts, &errand->request);
    if (cell->counts) {
        opts->signal = GPURDMA_SIGNAL_ADD;
        opts->signal_region = word;
        opts->signal_value = cell_unit(errand->cell);
    }
    if (errand->deed == GET)
        return copy(errand, errand->memory.region, 0, far, errand->from, opts);
    if (errand->deed == PUT)
        return copy(errand, far, cell->offset, errand->memory.region, 0, opts);
    return copy(errand, far, cell->offset, errand->source->regions[0], errand->from, opts);
}

static void check_canary(struct errand *errand)
{
    area_expect(&errand->memory, 0, errand->canary_bytes, errand->canary, 0,
                "the memory of an ended request");
}

static void set_canary(struct worker *worker, struct errand *errand)
{
    errand->canary = board_serial(worker->board);
    errand->canary_bytes = errand->bytes + MARGIN;
    area_fill(&errand->memory, 0, errand->canary_bytes, errand->canary, 0);
}

/* A failed get may have brought any part of its bytes, but no others: above all none from after a revocation.
 */
static void check_get(struct errand *errand, bool whole)
{
    const uint8_t *bytes = area_read(&errand->memory, 0, errand->canary_bytes);
    uint64_t page = errand->bytes / errand->pages, seed = errand->target->loan->serial;
    for (uint64_t at = 0; at < errand->bytes;) {
        uint64_t left = page - at % page,
                 from = errand->from + (errand->pages - 1 - at / page) * page + at % page;
        uint64_t right = pattern_match(bytes + at, left, seed, from);
        if (!right && !whole)
            right = pattern_match(bytes + at, left, errand->canary, at);
        if (!right)
            fail_because(
                "wrong bytes after a get that %s: byte %lu of %lu, in %u pages, from %s to %s memory",
                whole ? "succeeded" : "failed", at, errand->bytes, errand->pages,
                memory_name(errand->target->loan->memory), memory_name(errand->memory.kind));
        at += right;
    }
    require(pattern_match(bytes + errand->bytes, MARGIN, errand->canary, errand->bytes) == MARGIN);
}

static void check_previous(const struct errand *errand)
{
    if ((errand->previous & errand->must_see) != errand->must_see ||
        cell_count_in(errand->previous, errand->cell))
        fail_because("the atomic of cell %u found %#lx, when %#lx had been added", errand->cell,
                     errand->previous, errand->must_see);
}

static void check_silence_was_reported(struct worker *worker, const struct errand *errand, uint64_t ended,
                                       int status)
{
    uint64_t silence =
        verdict_plain_silence_ms(worker->board, worker->self, errand->target->owner, errand->since, ended);
    if (errand->deed != THIRD_PARTY && silence > PEER_TIMEOUT_MS + SLACK_MS)
        fail_because("%s has waited %lu ms for the frozen daemon of node %u", deed_names[errand->deed],
                     silence, errand->target->owner->node);
    worker->board->silences_reported += silence && status == -EHOSTUNREACH;
}

static void count_work(struct board *board, const struct errand *errand, const struct cell *cell)
{
    static const enum work works[] = {WORK_PUT, WORK_GET, WORK_THIRD_PARTY, WORK_ATOMIC};
    board->work[works[errand->deed]]++;
    if (errand->deed == ATOMIC)
        return;
    board->work[WORK_PAGES] += errand->pages > 1;
    board->work[WORK_SIGNAL] += cell->counts;
    board->work[area_work(errand->target->loan->memory)]++;
    board->bytes += errand->bytes;
}

static void judge(struct worker *worker, const struct errand *errand, const struct gpurdma_completion *done)
{
    if (errand->forbidden && done->status == 0)
        fail_because("%s has succeeded with a token of worker %u that was revoked, dead or read-only",
                     deed_names[errand->deed], errand->target->owner->number);
    bool refused = is_recalled(errand->target, done->status) || is_recalled(errand->source, done->status) ||
                   (done->status == -EACCES && errand->target->loan->access != READ_WRITE);
    struct parties parties = parties_of(worker, errand->target, errand->source);
    /* What is cancelled while its bytes may still land does not claim to be cancelled. */
    bool gave_up = errand->impatience == -ECANCELED && done->status == -EHOSTUNREACH &&
                   outcome_of(done) == OUTCOME_UNKNOWN;
    if (refused)
        worker->board->work[WORK_REFUSAL]++;
    else if (done->status != errand->impatience && !gave_up)
        worker_judge(worker, &parties, done->status, errand->since, deed_names[errand->deed], done->cause);
    if (done->finished_ns)
        check_silence_was_reported(worker, errand, done->finished_ns, done->status);
}

static void count_running(struct borrower *borrower, const struct errand *errand, int change)
{
    borrower->running += change;
    errand->target->running += change;
    if (errand->source)
        errand->source->running += change;
}

static void finish(struct borrower *borrower, struct errand *errand, const struct gpurdma_completion *done)
{
    struct worker *worker = borrower->worker;
    struct holding *target = errand->target;
    struct cell *cell = &target->loan->cells[errand->cell];
    if (errand->deed == GET)
        check_get(errand, done->status == 0);
    if (errand->deed == PUT || errand->deed == GET)
        set_canary(worker, errand);
    cell->outcome = outcome_of(done);
    judge(worker, errand, done);
    if (done->status == 0 && errand->deed == ATOMIC)
        check_previous(errand);
    if (done->status == 0) {
        count_work(worker->board, errand, cell);
        worker->self->served_at = MAX(worker->self->served_at, errand->since);
    }
    target->refusals += done->status != 0 && (is_dead(target) || target->owner->gone);
    errand->request = 0;
    count_running(borrower, errand, -1);
}

static void start(struct borrower *borrower, struct errand *errand)
{
    struct worker *worker = borrower->worker;
    uint64_t *random = &worker->random;
    choose_deed(borrower, errand);
    const struct cell *cell = announce(worker, errand);
    if (errand->deed == PUT || errand->deed == GET)
        check_canary(errand);
    if (errand->deed == PUT)
        area_fill(&errand->memory, 0, errand->bytes, cell->seed, cell->position);
    if (errand->deed == GET)
        set_canary(worker, errand);
    errand->forbidden |= is_dead(errand->target) || is_dead(errand->source);
    errand->impatience = !one_in(random, 8) ? 0 : one_in(random, 2) ? -ECANCELED : -ETIMEDOUT;
    errand->since = clock_now();
    int status = submit(
        errand, cell,
        OPTS(.queue = borrower->queue, .context = errand, .lease = errand->target->loan->lease,
             .priority = (int)random_below(random, 3) - 1, .chunk_bytes = one_in(random, 3) ? 32 * KIB : 0,
             .timeout_ms = errand->impatience == -ETIMEDOUT ? random_size(random, 300) : 0));
    count_running(borrower, errand, 1);
    if (status != 0)
        finish(borrower, errand,
               &(struct gpurdma_completion){.status = status, .cause = gpurdma_last_error()});
}

static void start_some(struct borrower *borrower)
{
    uint64_t *random = &borrower->worker->random;
    for (unsigned left = 1 + random_below(random, 3); left; left--) {
        struct errand *errand = &borrower->errands[random_below(random, ERRANDS)];
        if (!errand->request && (errand->target = choose_holding(borrower)))
            start(borrower, errand);
    }
}

static void watch_running(struct borrower *borrower)
{
    for (struct errand *errand = borrower->errands; errand < borrower->errands + ERRANDS; errand++) {
        if (!errand->request)
            continue;
        if (errand->impatience == -ECANCELED && one_in(&borrower->worker->random, 2))
            must(gpurdma_cancel(borrower->worker->client, errand->request));
        if (ms_since(errand->since) > HANG_MS)
            fail_because("%s of %lu bytes hangs: from worker %u with %s memory to worker %u with %s memory",
                         deed_names[errand->deed], errand->bytes, borrower->worker->self->number,
                         memory_name(errand->memory.kind), errand->target->owner->number,
                         memory_name(errand->target->loan->memory));
    }
}

static void collect_one(struct borrower *borrower)
{
    struct gpurdma_completion done;
    watch_running(borrower);
    if (!worker_poll(borrower->worker, borrower->queue, borrower->running, &done))
        return;
    struct errand *errand = done.context;
    if (!errand || errand->request != done.request)
        fail_because("request %lu has ended twice, or was never made", done.request);
    finish(borrower, errand, &done);
}

void borrow(struct worker *worker)
{
    struct borrower borrower = {.worker = worker};
    INSIST(worker, gpurdma_queue_open(worker->client, &borrower.queue));
    for (unsigned i = 0; i < ERRANDS; i++)
        borrower.errands[i].memory = area_new(worker, worker_memory(worker, i), ERRAND_BYTES, true);
    while (worker_stays(worker)) {
        if (worker_is_due(worker, ERRAND_MS))
            start_some(&borrower);
        collect_one(&borrower);
    }
    for (unsigned i = 0; i < ERRANDS; i++)
        if (!borrower.errands[i].impatience)
            borrower.errands[i].impatience = -ECANCELED;
    while (borrower.running)
        collect_one(&borrower);
    for (unsigned i = 0; i < ERRANDS; i++) {
        check_canary(&borrower.errands[i]);
        area_free(&borrower.errands[i].memory);
    }
    must(gpurdma_queue_close(borrower.queue));
}
