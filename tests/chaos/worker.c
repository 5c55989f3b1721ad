#include "tests/chaos/worker.h"

#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "tests/support/census.h"
#include "tests/support/gpu_memory.h"

#define RUSH_FACTOR 24
#define RETRY_MS 20
/* Of the heap after a close: what the C library, OpenSSL and the CUDA driver keep for good. */
#define HEAP_KEPT (2 * MIB)

void worker_show_life(struct worker *worker)
{
    worker->self->last_seen[worker->activity] = clock_now();
}

bool worker_stays(struct worker *worker)
{
    worker_show_life(worker);
    return !worker->self->leaving;
}

bool worker_is_due(struct worker *worker, unsigned mean_ms)
{
    uint64_t now = clock_now(), mean = mean_ms * MILLISECOND;
    if (now < worker->due && worker->pulse == worker->board->pulse)
        return false;
    worker->pulse = worker->board->pulse;
    worker->due =
        now + random_below(&worker->random, 2 * mean / (board_is_rushing(worker->board) ? RUSH_FACTOR : 1));
    return true;
}

void worker_rest(struct worker *worker)
{
    uint64_t now = clock_now();
    if (now < worker->due && worker->pulse == worker->board->pulse)
        board_rest(worker->board, worker->due - now);
}

bool worker_poll(struct worker *worker, gpurdma_queue *queue, bool running, struct gpurdma_completion *done)
{
    int limit_ms = !running ? 0 : board_is_rushing(worker->board) ? 1 : 25;
    *done = (struct gpurdma_completion){.size = sizeof(*done)};
    if (must(gpurdma_queue_poll(queue, done, 1, limit_ms)))
        return true;
    if (!running)
        worker_rest(worker);
    return false;
}

struct life *worker_in_seat(const struct worker *worker, unsigned seat)
{
    struct life *life = board_life(worker->board, worker->board->seats[seat]);
    return life->ready && !life->gone ? life : NULL;
}

enum memory worker_memory(const struct worker *worker, uint64_t choice)
{
    return choice % (worker->board->has_gpu ? MEMORY_GPU_INTERIOR + 1 : MEMORY_MALLOC + 1);
}

void worker_judge(struct worker *worker, const struct parties *parties, int status, uint64_t since,
                  const char *what, const char *cause)
{
    if (status == 0)
        return;
    if (verdict_explains(worker->board, parties, status, since)) {
        worker->board->errors_explained++;
        return;
    }
    for (unsigned i = 0; i < parties->count; i++)
        fprintf(stderr, "party: worker %u on node %u\n", parties->others[i]->number,
                parties->others[i]->node);
    fail_because("no fault explains that %s of worker %u on node %u, from %.3f to %.3f s, gave %s: %s", what,
                 worker->self->number, worker->self->node, board_seconds(worker->board, since),
                 board_seconds(worker->board, clock_now()), strerrorname_np(-status), cause);
}

bool worker_must_repeat(struct worker *worker, int status, uint64_t since, const char *what)
{
    worker_judge(worker, &(struct parties){.self = worker->self}, status, since, what, gpurdma_last_error());
    if (status != 0)
        sleep_ms(RETRY_MS);
    return status != 0;
}

enum outcome outcome_of(const struct gpurdma_completion *done)
{
    if (done->status == 0)
        return OUTCOME_DONE;
    return done->flags & GPURDMA_OUTCOME_UNKNOWN ? OUTCOME_UNKNOWN : OUTCOME_FAILED;
}

static void *run_activity(void *argument)
{
    static void (*const activities[ACTIVITIES])(struct worker *) = {lend, borrow, send_messages,
                                                                    receive_messages, collect};
    struct worker *worker = argument;
    pthread_setname_np(pthread_self(), activity_names[worker->activity]);
    worker_show_life(worker);
    activities[worker->activity](worker);
    worker->self->last_seen[worker->activity] = 0;
    return NULL;
}

static void run_activities(const struct worker *model)
{
    struct worker workers[ACTIVITIES];
    pthread_t threads[ACTIVITIES];
    for (unsigned i = 0; i < ACTIVITIES; i++) {
        workers[i] = *model;
        workers[i].activity = i;
        workers[i].random = model->board->seed << 32 | (model->self->number * ACTIVITIES + i);
        require(pthread_create(&threads[i], NULL, run_activity, &workers[i]) == 0);
    }
    for (unsigned i = 0; i < ACTIVITIES; i++)
        pthread_join(threads[i], NULL);
}

static void open_client(struct worker *worker)
{
    struct gpurdma_open_opts opts = {.size = sizeof(opts),
                                     .socket = worker->board->sockets[worker->self->node]};
    for (;; sleep_ms(RETRY_MS)) {
        uint64_t since = clock_now();
        int status = gpurdma_open(&opts, &worker->client);
        if (status == 0)
            return;
        if (status != -ECONNREFUSED || !verdict_daemon_was_away(worker->board, worker->self, since))
            fail_because("gpurdma_open gave %s: %s", strerrorname_np(-status), gpurdma_last_error());
    }
}

void worker_main(struct child *parent, const void *argument)
{
    (void)parent;
    const struct worker_plan *plan = argument;
    struct worker worker = {.board = board_map(plan->board)};
    worker.self = board_life(worker.board, plan->life);
    if (worker.board->has_gpu)
        gpu_memory_delete(gpu_memory_new(MEMORY_GPU_INTERIOR, 1, &(uint8_t *){0}));
    struct census before = census_take(getpid());
    size_t heap = heap_in_use();
    unsigned threads = running_threads(getpid());

    open_client(&worker);
    INSIST(&worker, gpurdma_endpoint_open(worker.client, NULL, &worker.endpoint));
    must(gpurdma_endpoint_address(worker.endpoint, &worker.self->address));
    worker.self->ready = true;
    run_activities(&worker);
    gpurdma_close(worker.client);

    /* Each of the double's streams has a thread with memory on the heap. All but the default one end soon. */
    wait_until(running_threads(getpid()) <= threads + 1);
    if (heap_in_use() > heap + HEAP_KEPT)
        fail_because("the heap has grown from %zu to %zu bytes", heap, heap_in_use());
    census_await(getpid(), &before, CENSUS_ANY_MEMORY);
}
