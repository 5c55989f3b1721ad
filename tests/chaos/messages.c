/* Numbered messages from every seat to every seat. Each end notes a message's fate on the board, and
 * whichever comes second sees whether the two agree. */
#include "tests/chaos/area.h"

#define LETTERS 8
#define LETTERS_A_PEER 3
#define RECEIVES 4
#define LETTER_BYTES (5 * MIB / 4)
#define LETTER_MS 160
#define NUMBER_BITS 32 /* of a tag; above them is the sender's life */

enum { SUCCEEDED = 1, FAILED_FOR_CERTAIN = 2, RECEIVED = 4, MISSED = 8, IMPATIENT = 16 };

struct correspondent {
    struct life *life;
    gpurdma_peer peer;
    uint64_t sent, reached_at; /* when the latest send that succeeded began */
    unsigned running;
};

struct letter {
    struct area memory;
    gpurdma_request request; /* 0 while it is free */
    struct correspondent *to;
    uint64_t number, since;
    bool impatient;
};

struct sender {
    struct worker *worker;
    gpurdma_queue *queue;
    unsigned running;
    struct correspondent correspondents[SEATS];
    struct letter letters[LETTERS];
};

static uint64_t letter_seed(const struct life *from, const struct life *to, uint64_t number)
{
    return (uint64_t)from->number << 48 | (uint64_t)to->number << NUMBER_BITS | number;
}

static size_t letter_bytes(uint64_t seed)
{
    return random_size(&seed, one_in(&seed, 3) ? LETTER_BYTES : 32 * KIB) - 1;
}

static _Atomic uint8_t *fate_of(struct life *from, const struct life *to, uint64_t number)
{
    return &from->fates[to->seat][number % FATES_KEPT];
}

static void note_fate(struct life *from, const struct life *to, uint64_t number, uint8_t news)
{
    uint8_t fate = atomic_fetch_or(fate_of(from, to, number), news) | news;
    bool lost = fate & SUCCEEDED && fate & MISSED;
    if (lost || (fate & FAILED_FOR_CERTAIN && fate & RECEIVED))
        fail_because("message %lu from worker %u to worker %u, of %zu bytes, %s", number, from->number,
                     to->number, letter_bytes(letter_seed(from, to, number)),
                     lost ? "is lost though its send succeeded" : "came though its send failed for certain");
}

static struct parties parties_with(const struct worker *worker, const struct life *other)
{
    return (struct parties){.self = worker->self, .count = 1, .others = {other}, .mutual = true};
}

static struct area letter_memory(struct worker *worker, unsigned index)
{
    enum memory kind = worker_memory(worker, index);
    return area_new(worker, kind, LETTER_BYTES, kind != MEMORY_MALLOC || one_in(&worker->random, 2));
}

static void free_letters(struct letter *letters, unsigned count)
{
    for (unsigned i = 0; i < count; i++)
        area_free(&letters[i].memory);
}

static void finish_send(struct sender *sender, struct letter *letter, const struct gpurdma_completion *done)
{
    struct worker *worker = sender->worker;
    struct life *to = letter->to->life;
    enum outcome outcome = outcome_of(done);
    /* The buffer is ours again, and a library that still read it would deliver wrong bytes. */
    area_fill(&letter->memory, 0, letter_bytes(letter_seed(worker->self, to, letter->number)), 0, 0);
    note_fate(worker->self, to, letter->number,
              outcome == OUTCOME_DONE     ? SUCCEEDED
              : outcome == OUTCOME_FAILED ? FAILED_FOR_CERTAIN
                                          : 0);
    struct parties parties = parties_with(worker, to);
    if (done->status == 0)
        letter->to->reached_at = letter->since;
    /* A peer that was taken for gone stays so until it is heard from. */
    uint64_t since = done->status == -EOWNERDEAD ? MIN(letter->since, letter->to->reached_at) : letter->since;
    if (!(letter->impatient && done->status == -ETIMEDOUT) &&
        !(worker->self->leaving && done->status == -ECANCELED))
        worker_judge(worker, &parties, done->status, since, "a send", done->cause);
    letter->request = 0;
    letter->to->running--;
    sender->running--;
}

static struct correspondent *choose_correspondent(struct sender *sender)
{
    struct worker *worker = sender->worker;
    unsigned seat = random_below(&worker->random, SEATS);
    struct correspondent *to = &sender->correspondents[seat];
    struct life *life = worker_in_seat(worker, seat);
    if (life && life != to->life && !to->running) {
        if (to->life)
            must(gpurdma_peer_forget(worker->endpoint, to->peer));
        *to = (struct correspondent){.life = life, .reached_at = clock_now()};
        must(gpurdma_peer_of(worker->endpoint, &life->address, &to->peer));
    }
    return to->life && (!life || life == to->life) && to->running < LETTERS_A_PEER ? to : NULL;
}

static void start_send(struct sender *sender, struct letter *letter)
{
    struct worker *worker = sender->worker;
    struct correspondent *to = letter->to;
    letter->number = ++to->sent;
    letter->impatient = one_in(&worker->random, 12);
    uint64_t seed = letter_seed(worker->self, to->life, letter->number);
    uint64_t tag = (uint64_t)worker->self->number << NUMBER_BITS | letter->number;
    size_t bytes = letter_bytes(seed);
    area_fill(&letter->memory, 0, bytes, seed, 0);
    *fate_of(worker->self, to->life, letter->number) = letter->impatient ? IMPATIENT : 0;
    letter->since = clock_now();
    int status = gpurdma_send(worker->endpoint, to->peer, tag, letter->memory.address, bytes,
                              OPTS(.queue = sender->queue, .context = letter,
                                   .flags = one_in(&worker->random, 6) ? GPURDMA_UNTIL_MATCHED : 0,
                                   .timeout_ms = letter->impatient ? random_size(&worker->random, 300) : 0),
                              &letter->request);
    to->running++;
    sender->running++;
    if (status != 0)
        finish_send(sender, letter,
                    &(struct gpurdma_completion){.status = status, .cause = gpurdma_last_error()});
}

static void collect_send(struct sender *sender)
{
    struct gpurdma_completion done;
    for (const struct letter *letter = sender->letters; letter < sender->letters + LETTERS; letter++)
        if (letter->request && ms_since(letter->since) > HANG_MS)
            fail_because("message %lu from worker %u to worker %u hangs, with %zu bytes of %s memory",
                         letter->number, sender->worker->self->number, letter->to->life->number,
                         letter_bytes(letter_seed(sender->worker->self, letter->to->life, letter->number)),
                         memory_name(letter->memory.kind));
    if (!worker_poll(sender->worker, sender->queue, sender->running, &done))
        return;
    struct letter *letter = done.context;
    if (!letter || letter->request != done.request)
        fail_because("send %lu has ended twice, or was never made", done.request);
    finish_send(sender, letter, &done);
}

void send_messages(struct worker *worker)
{
    struct sender sender = {.worker = worker};
    INSIST(worker, gpurdma_queue_open(worker->client, &sender.queue));
    for (unsigned i = 0; i < LETTERS; i++)
        sender.letters[i].memory = letter_memory(worker, i);
    while (worker_stays(worker)) {
        struct letter *letter = &sender.letters[random_below(&worker->random, LETTERS)];
        if (worker_is_due(worker, LETTER_MS) && !letter->request &&
            (letter->to = choose_correspondent(&sender)))
            start_send(&sender, letter);
        collect_send(&sender);
    }
    for (unsigned i = 0; i < LETTERS; i++)
        if (sender.letters[i].request)
            must(gpurdma_cancel(worker->client, sender.letters[i].request));
    while (sender.running)
        collect_send(&sender);
    free_letters(sender.letters, LETTERS);
    must(gpurdma_queue_close(sender.queue));
}

struct receiver {
    struct worker *worker;
    struct letter letters[RECEIVES];
    struct {
        unsigned life;
        uint64_t number;
    } latest[LIVES];
};

static void post(struct worker *worker, struct letter *letter)
{
    letter->since = clock_now();
    must(gpurdma_recv(worker->endpoint, GPURDMA_ANY_PEER, 0, 0, letter->memory.address, LETTER_BYTES, NULL,
                      &letter->request));
}

/* Receives are looked at in the order of their posting, in which each sender's numbers must rise. */
static void check_order(struct receiver *receiver, struct life *from, uint64_t number)
{
    const struct life *self = receiver->worker->self;
    typeof(receiver->latest[0]) *latest = &receiver->latest[from->number % LIVES];
    if (latest->life != from->number)
        *latest = (typeof(*latest)){.life = from->number};
    if (number <= latest->number)
        fail_because("message %lu of worker %u came after its message %lu", number, from->number,
                     latest->number);
    while (++latest->number < number)
        note_fate(from, self, latest->number, MISSED);
}

static void check_letter(struct receiver *receiver, struct letter *letter,
                         const struct gpurdma_completion *done)
{
    struct worker *worker = receiver->worker;
    struct life *from = board_life(worker->board, done->tag >> NUMBER_BITS);
    uint64_t number = (uint32_t)done->tag, seed = letter_seed(from, worker->self, number);
    struct gpurdma_address address;
    if (!done->tag)
        fail_because("a receive from any peer gave %d without a message: %s", done->status, done->cause);
    must(gpurdma_peer_address(worker->endpoint, done->peer, &address));
    require(memcmp(&address, &from->address, sizeof(address)) == 0);
    check_order(receiver, from, number);
    note_fate(from, worker->self, number, done->status == 0 ? RECEIVED : MISSED);
    struct parties parties = parties_with(worker, from);
    if (!(done->status == -ECANCELED && *fate_of(from, worker->self, number) & IMPATIENT))
        worker_judge(worker, &parties, done->status, letter->since, "a receive", done->cause);
    if (done->status != 0)
        return;
    require(done->bytes == letter_bytes(seed));
    area_expect(&letter->memory, 0, done->bytes, seed, 0, "a message");
    worker->board->work[WORK_MESSAGE]++;
    worker->board->bytes += done->bytes;
}

void receive_messages(struct worker *worker)
{
    struct receiver receiver = {.worker = worker};
    for (unsigned i = 0; i < RECEIVES; i++) {
        receiver.letters[i].memory = letter_memory(worker, i);
        post(worker, &receiver.letters[i]);
    }
    for (unsigned oldest = 0; worker_stays(worker);) {
        struct letter *letter = &receiver.letters[oldest % RECEIVES];
        struct gpurdma_completion done = {.size = sizeof(done)};
        if (gpurdma_wait_completion(worker->client, letter->request, 100, &done) == -EINPROGRESS)
            continue;
        check_letter(&receiver, letter, &done);
        post(worker, letter);
        oldest++;
    }
    for (unsigned i = 0; i < RECEIVES; i++)
        must(gpurdma_cancel(worker->client, receiver.letters[i].request));
    for (unsigned i = 0; i < RECEIVES; i++)
        (void)gpurdma_wait(worker->client, receiver.letters[i].request, -1);
    free_letters(receiver.letters, RECEIVES);
}
