/* The board: a file that the conductor and all workers map. It tells who is there, what each has done to
 * whom, and which faults have struck, by a way that no fault touches. Nothing on it is locked, since anybody
 * may be killed at any moment. */
#pragma once

#include <gpurdma.h>
#include <stdatomic.h>
#include <sys/types.h>

#include "proto/basics.h"

#define NODES 4
#define SEATS 6    /* for workers; whoever dies in one is followed by another */
#define LIVES 1024 /* the latest workers, whose records are kept */
#define FAULTS_KEPT 4096
#define LOAN_CELLS 16
#define FATES_KEPT 4096

#define PEER_TIMEOUT_MS 5000
/* No call or request may take longer, whatever faults follow each other. */
#define HANG_MS 45000

enum fault_kind {
    FAULT_DAEMON_KILLED,
    FAULT_DAEMON_RESTARTED,
    FAULT_DAEMON_FROZEN,
    FAULT_AGENT_KILLED,
    FAULT_AGENT_FROZEN,
    FAULT_LINKS_CUT,
    FAULT_LINKS_FRAYED, /* cut again and again, each time after some bytes */
    FAULT_LINKS_STALLED,
    FAULT_CLIENT_KILLED,
    FAULT_CLIENT_CLOSED,
    FAULT_CLIENT_FROZEN,
    FAULT_KINDS
};

struct fault {
    enum fault_kind kind;
    unsigned node;
    unsigned life; /* 0 unless it strikes a client */
    uint64_t began;
    _Atomic uint64_t ended; /* 0 while it lasts */
};

enum work {
    WORK_PUT,
    WORK_GET,
    WORK_PAGES,
    WORK_THIRD_PARTY,
    WORK_SHARED,
    WORK_MALLOC,
    WORK_GPU,
    WORK_SIGNAL,
    WORK_ATOMIC,
    WORK_REVOCATION,
    WORK_REFUSAL,
    WORK_MESSAGE,
    WORK_COLLECTIVE,
    WORK_KINDS
};

enum outcome { OUTCOME_OPEN, OUTCOME_DONE, OUTCOME_FAILED, OUTCOME_UNKNOWN };

/* One request on a loan. No two write the same bytes, so a late write is told from a wrong one. */
struct cell {
    uint64_t offset, bytes; /* that it writes */
    unsigned pages;         /* which land in reverse order */
    uint64_t seed, position;
    bool counts; /* it adds cell_unit to the loan's tally, by a signal or an atomic */
    _Atomic enum outcome outcome;
};

enum loan_phase { LOAN_OPEN, LOAN_RECALLED, LOAN_REVOKED };

/* A token for some memory and a tally word. The memory begins with the pattern of the loan's serial. Its
 * first half is for reading, and its second for the cells. */
struct loan {
    _Atomic uint64_t serial; /* 0 while there is none */
    unsigned borrower, memory, access;
    uint64_t size, lease;
    char token[GPURDMA_TOKEN_MAX];
    _Atomic enum loan_phase phase;

    /* The borrower writes these. */
    _Atomic bool returned;
    _Atomic unsigned cell_count;
    struct cell cells[LOAN_CELLS];
};

enum activity { LENDING, BORROWING, SENDING, RECEIVING, COLLECTING, ACTIVITIES };

/* A worker process. */
struct life {
    unsigned number, seat, node;
    pid_t pid;
    struct gpurdma_address address;
    _Atomic bool ready, leaving, doomed, gone;
    _Atomic uint64_t last_seen[ACTIVITIES]; /* 0 unless it runs */
    _Atomic uint64_t served_at;             /* when its latest copy that succeeded was made */
    _Atomic unsigned broken_group;          /* the last one that has failed for it */
    _Atomic unsigned group;   /* the number of the group that it is called to, until it is done there */
    struct loan loans[SEATS]; /* by the borrower's seat */
    _Atomic uint8_t fates[SEATS][FATES_KEPT]; /* of its messages, by the receiver's seat and their number */
};

struct roster {
    unsigned number, size, lives[SEATS];
    uint64_t called_at;
};

struct board {
    uint64_t seed, began;
    bool has_gpu;
    char sockets[NODES][108], addresses[NODES][32];

    _Atomic uint32_t pulse; /* a futex that announces each rush */
    _Atomic uint64_t rush_until;

    _Atomic uint64_t last_serial;
    _Atomic uint64_t work[WORK_KINDS], bytes, errors_explained, silences_reported;
    struct roster roster; /* of the group that is to meet */
    _Atomic unsigned seats[SEATS];
    _Atomic unsigned fault_count;
    struct fault faults[FAULTS_KEPT];
    struct life lives[LIVES];
};

extern const char *const fault_names[FAULT_KINDS], *const work_names[WORK_KINDS];
extern const char *const activity_names[ACTIVITIES];

/* Makes the file if need be. */
struct board *board_map(const char *path);

static inline struct life *board_life(struct board *board, unsigned number)
{
    return &board->lives[number % LIVES];
}

static inline struct fault *board_fault(struct board *board, unsigned index)
{
    return &board->faults[index % FAULTS_KEPT];
}

/* Of the run, for people to read. */
static inline double board_seconds(const struct board *board, uint64_t time)
{
    return (double)(time - board->began) / SECOND;
}

/* A number that nobody else gets, also to seed a pattern. */
static inline uint64_t board_serial(struct board *board)
{
    return ++board->last_serial;
}

/* Each cell has four bits of the tally, so that it shows if one is counted twice. */
static inline uint64_t cell_unit(unsigned cell)
{
    return (uint64_t)1 << 4 * cell;
}

static inline unsigned cell_count_in(uint64_t tally, unsigned cell)
{
    return tally / cell_unit(cell) % 16;
}

/* Work is slow, to spare the machine, but for a rush around each fault, so that the fault meets requests. */
void board_start_rush(struct board *board, uint64_t milliseconds);
bool board_is_rushing(const struct board *board);
/* Ends early when a rush starts. */
void board_rest(struct board *board, uint64_t nanoseconds);

uint64_t random_below(uint64_t *state, uint64_t limit);
bool one_in(uint64_t *state, uint64_t count);
/* From 1 to the limit, with every order of magnitude, and large sizes more often. */
uint64_t random_size(uint64_t *state, uint64_t limit);
