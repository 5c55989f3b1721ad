/* Lends memory to every seat, checks what arrives there, takes it back, and watches that it stays untouched.
 */
#include "tests/chaos/area.h"

#define LOAN_BYTES_MAX (3 * MIB)
#define LOOK_MS 55

struct lending {
    struct loan *loan;
    struct area memory, word;
    unsigned recall_at; /* it is taken back as soon as so many cells have been begun */
    bool seen_whole[LOAN_CELLS];
    uint64_t tally; /* as it was at the revocation */
    uint64_t canary;
};

/* The last loan's memory stays under watch for as long as the next one lasts. */
struct account {
    struct lending open, past;
};

static uint64_t read_tally(const struct lending *lending)
{
    return __atomic_load_n((uint64_t *)lending->word.address, __ATOMIC_ACQUIRE);
}

static void offer(struct worker *worker, struct lending *lending, const struct life *borrower)
{
    uint64_t *random = &worker->random, serial = board_serial(worker->board);
    struct loan *loan = &worker->self->loans[borrower->seat];
    size_t size = 4 * KIB + random_size(random, LOAN_BYTES_MAX);
    *lending = (struct lending){
        .loan = loan,
        .memory = area_new(worker, worker_memory(worker, random_next(random)), size, true),
        .word = area_new(worker, one_in(random, 2) ? MEMORY_SHARED : MEMORY_MALLOC, sizeof(uint64_t), true),
        .recall_at = 1 + random_below(random, 2 * LOAN_CELLS)};
    area_fill(&lending->memory, 0, size, serial, 0);
    *loan = (struct loan){.borrower = borrower->number,
                          .memory = lending->memory.kind,
                          .access = one_in(random, 16) ? GPURDMA_READ : READ_WRITE,
                          .size = size};
    if (one_in(random, 5))
        INSIST(worker, gpurdma_lease_open(worker->client, &loan->lease));
    gpurdma_region *regions[] = {lending->memory.region, lending->word.region};
    INSIST(worker, gpurdma_share_set(regions, ARRAY_SIZE(regions), loan->access, loan->token));
    loan->serial = serial;
}

static bool is_whole(struct lending *lending, const struct cell *cell)
{
    const uint8_t *bytes = area_read(&lending->memory, cell->offset, cell->bytes);
    size_t page = cell->bytes / cell->pages;
    for (size_t i = 0; i < cell->pages; i++)
        if (pattern_match(bytes + (cell->pages - 1 - i) * page, page, cell->seed,
                          cell->position + i * page) != page)
            return false;
    return true;
}

static _Noreturn void fail_cell(const struct lending *lending, unsigned index, const char *what)
{
    const struct loan *loan = lending->loan;
    const struct cell *cell = &loan->cells[index];
    fail_because(
        "%s: cell %u of loan %lu to worker %u, %lu bytes in %u pages of %s memory, outcome %d, with a "
        "%s word and lease %lu",
        what, index, loan->serial, loan->borrower, cell->bytes, cell->pages, memory_name(loan->memory),
        cell->outcome, memory_name(lending->word.kind), loan->lease);
}

static void check_count(const struct lending *lending, unsigned index, enum outcome outcome, unsigned count)
{
    bool counts = lending->loan->cells[index].counts;
    if (count > counts)
        fail_cell(lending, index, "a signal or atomic has happened too often");
    if (outcome == OUTCOME_DONE && count < counts)
        fail_cell(lending, index, "a request has succeeded without its signal or atomic");
    if (outcome == OUTCOME_FAILED && count)
        fail_cell(lending, index, "a signal or atomic has happened though its request failed for certain");
}

/* A signal, or the borrower's word, makes it look at the bytes. */
static void inspect(struct lending *lending)
{
    struct loan *loan = lending->loan;
    for (unsigned i = 0; i < loan->cell_count; i++) {
        enum outcome outcome = loan->cells[i].outcome;
        unsigned count = cell_count_in(read_tally(lending), i);
        check_count(lending, i, outcome, count);
        if (lending->seen_whole[i] || (!count && outcome != OUTCOME_DONE))
            continue;
        if (!is_whole(lending, &loan->cells[i]))
            fail_cell(lending, i,
                      outcome == OUTCOME_DONE ? "wrong bytes after a put" : "wrong bytes at a signal");
        lending->seen_whole[i] = true;
    }
}

static void close_lease(struct worker *worker, uint64_t lease)
{
    gpurdma_request request;
    must(gpurdma_lease_close(worker->client, lease, NULL, &request));
    must(gpurdma_wait(worker->client, request, -1));
}

static void audit(struct lending *lending)
{
    struct loan *loan = lending->loan;
    uint64_t at = 0;
    lending->tally = read_tally(lending);
    inspect(lending);
    for (unsigned i = 0; i < loan->cell_count; i++) {
        const struct cell *cell = &loan->cells[i];
        if (!cell->bytes) {
            lending->seen_whole[i] = true;
            continue;
        }
        bool whole = is_whole(lending, cell);
        if (lending->seen_whole[i] && !whole)
            fail_cell(lending, i, "wrong bytes have followed the right ones");
        lending->seen_whole[i] = whole;
        area_expect(&lending->memory, at, cell->offset - at, loan->serial, at, "a gap between puts");
        at = cell->offset + cell->bytes;
    }
    area_expect(&lending->memory, at, loan->size - at, loan->serial, at, "the rest of a loan");
}

static void take_back(struct worker *worker, struct lending *lending)
{
    struct loan *loan = lending->loan;
    loan->phase = LOAN_RECALLED;
    if (loan->lease)
        close_lease(worker, loan->lease);
    else if (area_is_callers(&lending->memory) && one_in(&worker->random, 2))
        area_release(&lending->memory);
    else
        must(gpurdma_revoke(lending->memory.region, loan->token));
    loan->phase = LOAN_REVOKED;
    audit(lending);
    lending->canary = board_serial(worker->board);
    area_fill(&lending->memory, 0, loan->size, lending->canary, 0);
}

/* Some requests have ended only after the revocation, and must agree with what it left. */
static void settle(const struct lending *lending)
{
    const struct loan *loan = lending->loan;
    for (unsigned i = 0; i < loan->cell_count; i++) {
        const struct cell *cell = &loan->cells[i];
        check_count(lending, i, cell->outcome, cell_count_in(lending->tally, i));
        if (cell->outcome == OUTCOME_DONE && cell->bytes && !lending->seen_whole[i])
            fail_cell(lending, i, "a put has succeeded whose bytes were not there at the revocation");
    }
}

static void forget(struct worker *worker, struct lending *lending)
{
    if (lending->canary) {
        area_expect(&lending->memory, 0, lending->memory.size, lending->canary, 0, "revoked memory");
        if (read_tally(lending) != lending->tally)
            fail_because("a revoked word has changed from %#lx to %#lx", lending->tally, read_tally(lending));
        worker->board->work[WORK_REVOCATION]++;
    }
    area_free(&lending->memory);
    area_free(&lending->word);
}

static void tend(struct worker *worker, struct account *account, unsigned seat)
{
    struct lending *lending = &account->open;
    struct loan *loan = lending->loan;
    if (!loan) {
        const struct life *borrower = worker_in_seat(worker, seat);
        if (borrower)
            offer(worker, lending, borrower);
        return;
    }
    bool over = loan->returned || board_life(worker->board, loan->borrower)->gone;
    if (loan->phase == LOAN_OPEN && (over || loan->cell_count >= lending->recall_at))
        take_back(worker, lending);
    if (loan->phase == LOAN_OPEN)
        inspect(lending);
    if (!over)
        return;
    settle(lending);
    loan->serial = 0;
    forget(worker, &account->past);
    *account = (struct account){.past = *lending};
}

void lend(struct worker *worker)
{
    struct account accounts[SEATS] = {0};
    while (worker_stays(worker)) {
        if (worker_is_due(worker, LOOK_MS))
            for (unsigned seat = 0; seat < SEATS && worker_stays(worker); seat++)
                tend(worker, &accounts[seat], seat);
        worker_rest(worker);
    }
    for (unsigned seat = 0; seat < SEATS; seat++) {
        forget(worker, &accounts[seat].open);
        forget(worker, &accounts[seat].past);
    }
}
