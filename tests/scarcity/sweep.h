/* Tells a story again and again, while one program's first allocation fails, then its second, and so on. */
#pragma once

#include "tests/scarcity/ledger.h"
#include "tests/support/support.h"

enum victim { LIBRARY, NEAR_DAEMON, FAR_DAEMON, AGENT };

struct stage {
    struct daemon *near, *far; /* the same, unless the story has two nodes */
    struct ledger *ledger;     /* the victim's */
    int64_t turn;              /* which allocation fails */
    uint64_t lasts_ns;
    int tolerated; /* one more errno that a shortage may cause in this story */
};

struct story {
    void (*tell)(struct stage *stage);
    enum victim victim;
    bool two_nodes;
    bool cold; /* each telling has a new victim, for what a daemon does only once */
    /* For a costly story: only every stride-th allocation fails, and only alone, unless $TEST_THOROUGH is
     * set. */
    int stride;
};

/* After each telling, another client is served, and every descriptor, mapping, thread and block is back. */
void sweep(const void *story);
/* The daemon says why it cannot start, or serves. */
void sweep_daemon_start(void);

/* The story calls this once. Allocations count from here to its end, which includes its cleanup. */
void scarcity_begins(struct stage *stage);
void scarcity_ends(const struct stage *stage);

/* Makes a call that returns a negative errno, until it succeeds. A failure must be due to the shortage, say
 * so, and leave the output as it was. It ends the shortage. */
#define attempt_into(stage, output, call)                                                                    \
    for (struct attempt tried = attempt_begin(stage, &(output), sizeof(__typeof__(output)));                 \
         attempt_failed(&tried, __FILE__, __LINE__, #call, (call));)                                         \
    continue
#define attempt(stage, call) attempt_into(stage, (stage)->turn, call)

struct attempt {
    struct stage *stage;
    const void *output;
    size_t size;
    uint8_t before[GPURDMA_TOKEN_MAX];
    uint64_t began;
};

struct attempt attempt_begin(struct stage *stage, const void *output, size_t size);
bool attempt_failed(struct attempt *attempt, const char *file, int line, const char *call, int status);
