/* A worker is a process with one client, and a thread for each activity. */
#pragma once

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "tests/chaos/verdict.h"
#include "tests/support/buffer.h"
#include "tests/support/check.h"
#include "tests/support/child.h"
#include "tests/support/client.h"
#include "tests/support/pattern.h"

struct worker_plan {
    char board[256];
    unsigned life;
};

void worker_main(struct child *parent, const void *plan);

/* One thread's view. */
struct worker {
    struct board *board;
    struct life *self;
    gpurdma_client *client;
    gpurdma_endpoint *endpoint;
    enum activity activity;
    uint64_t random;
    uint64_t due;   /* when its next piece of work is */
    uint32_t pulse; /* the last one that it has seen */
};

void lend(struct worker *worker);
void borrow(struct worker *worker);
void send_messages(struct worker *worker);
void receive_messages(struct worker *worker);
void collect(struct worker *worker);

/* Shows the conductor that the thread does not hang. */
void worker_show_life(struct worker *worker);
/* The same, and whether it is to go on. */
bool worker_stays(struct worker *worker);
/* True about once in that time, and far more often in a rush. */
bool worker_is_due(struct worker *worker, unsigned mean_ms);
void worker_rest(struct worker *worker);
/* Returns a completion of the queue in a short while, or rests if nothing runs. */
bool worker_poll(struct worker *worker, gpurdma_queue *queue, bool running, struct gpurdma_completion *done);

/* The worker in that seat, or NULL. */
struct life *worker_in_seat(const struct worker *worker, unsigned seat);
enum memory worker_memory(const struct worker *worker, uint64_t choice);

/* Fails unless the status is 0, or a fault explains it. */
void worker_judge(struct worker *worker, const struct parties *parties, int status, uint64_t since,
                  const char *what, const char *cause);
/* For a call that concerns only this node: whether it has failed, for a good reason, and is to be repeated.
 */
bool worker_must_repeat(struct worker *worker, int status, uint64_t since, const char *what);
#define INSIST(worker, call)                                                                                 \
    for (uint64_t insisted_since = clock_now(); worker_must_repeat(worker, call, insisted_since, #call);)    \
    insisted_since = clock_now()

enum outcome outcome_of(const struct gpurdma_completion *done);
