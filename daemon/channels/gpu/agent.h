/* The daemon's record of its agent. Private to this folder.
 *
 * The process and its socket belong to the control thread, and the ring's poller runs on the engine. */
#pragma once

#include <limits.h>

#include "daemon/base/fair_queue.h"
#include "daemon/channels/gpu/gpu.h"
#include "proto/agent.pb-c.h"
#include "proto/agent_ring.h"
#include "proto/message.h"

/* A call to the agent. It must stay as it is until answered, which happens once, on the control thread. If
 * no agent can answer, the reply says so. */
struct agent_request {
    struct list link;
    Agt__Call call;
    const int *fds;
    size_t fd_count;
    unsigned agents_lost; /* that had it and never answered */
    void (*answered)(struct agent_request *request, const Agt__Reply *reply);
};

enum import_state { IMPORT_CLOSED, IMPORT_OPENING, IMPORT_OPEN, IMPORT_CLOSING };

/* Memory that the agent has open, and what it takes to open it again in the next agent. */
struct import {
    struct agent *agent;
    struct list link;
    enum import_state state;
    unsigned users;             /* regions */
    struct list arrivals;       /* struct agent_memory: regions that wait to be checked against it */
    struct list ops;            /* that wait for it to open */
    struct agent_side mapping;  /* while it is open */
    struct agent_call *closing; /* answered once it is gone */
    struct agent_request request;
    struct work freeing;
    union {
        Agt__OpenGpu gpu;
        Agt__OpenHost host;
        Agt__Close close;
    } message;
    uint8_t uuid[16];
    int *fds; /* one for each VMM chunk */
    size_t chunk_count;
    bool shareable; /* it is in the tree of imports */
    size_t key_bytes;
    uint64_t key[]; /* a GPU's: the chunks' sizes, then their name or the IPC handle */
};

/* One region's part of an import. */
struct agent_memory {
    struct list link;
    struct import *import;
    uint64_t offset;
    struct region *region; /* these two only while it arrives */
    struct agent_call *call;
};

struct agent_jobs {
    struct agent_ring *ring; /* NULL until the first agent starts */
    int ring_fd;
    struct watch doorbell;
    struct poller poller;
    struct task publish;
    uint32_t posted, done;
    struct op *ops[AGENT_JOBS];
    struct list running; /* the same, in the order of posting */
    uint32_t spare[AGENT_JOBS], spare_count;
    struct fair_queue backlog; /* ops beyond the ring; the engine bounds how many there are */
    struct fair_queue plain_backlog;
};

struct trials {
    struct list suspects, held; /* ops */
    unsigned running;           /* of the party that is on trial */
};

enum agent_mode { AGENT_ON_NEED, AGENT_EARLY, AGENT_OFF };
enum agent_state { AGENT_STOPPED, AGENT_STARTING, AGENT_RUNNING, AGENT_ENDING };

struct agent {
    struct node *node;
    char program[PATH_MAX]; /* empty if there is none */
    int lifeline[2];

    enum agent_state state;
    pid_t pid;
    int exit_status;
    unsigned lives;         /* how many agents have run */
    uint64_t started_at;    /* the last one */
    uint64_t pause;         /* between that and the next start */
    uint64_t refused_until; /* it could not start, and until then calls fail at once */
    uint64_t refusal;       /* how long that was; 0 once one has started */
    struct failure failure; /* why it ended or could not start */
    struct task advance;
    struct event *restart;
    struct work reaping;

    int socket;
    struct event *readable, *writable;
    struct message_reader reader;
    struct outgoing *outgoing;
    struct list unsent, unanswered;
    uint64_t serial;
    struct agent_request greeting;
    Agt__Hello hello;
    int hello_fds[2];

    struct list imports, memories;
    void *import_tree; /* of tsearch */
    struct agent_jobs jobs;
    struct trials trials;

    struct agent_request early;
    Agt__ListGpus early_listing;
    struct timer idle_timer;
    struct task leaving;
};

/* spawn.c; neither needs the lock. */
void agent_find_program(char program[PATH_MAX]);
/* Returns the daemon's end of the socket, or a negative errno. Call it on a thread that lives as long as the
 * daemon, since the agent dies with that thread. */
int agent_spawn(const char *program, int lifeline, pid_t *pid);

/* life.c, on the control thread. Ends the agent, whose work goes to the next once it is reaped. */
void agent_lose(struct agent *agent);

/* requests.c. Asking starts an agent if need be. The others are for the control thread. */
void agent_ask(struct agent *agent, struct agent_request *request);
int requests_connect(struct agent *agent, int socket);
void requests_disconnect(struct agent *agent);
void requests_send(struct agent *agent); /* drops the lock for a while */
void requests_fail(struct agent *agent);
/* Keeps for the next agent those that mean something to it. */
void requests_keep(struct agent *agent);
void agent_answer(struct agent *agent, struct agent_call *call);

/* imports.c */
/* Whether the agent has both of the op's regions open. If not, the op has ended, or is started again later.
 */
bool imports_are_ready(struct agent *agent, struct op *op);
void imports_lose(struct agent *agent);
void imports_free(struct agent *agent);

/* jobs.c */
void jobs_init(struct agent *agent);
int jobs_make_ring(struct agent *agent);
/* Moves the ops that the agent had, and those that waited for room, to the two lists. */
void jobs_lose(struct agent *agent, struct list *posted, struct list *unposted);
void jobs_free(struct agent *agent);

/* trials.c */
void trials_init(struct trials *trials);
/* Whether the op may run now. If not, it is started again later. */
bool trials_admit(struct trials *trials, struct op *op);
/* Takes the ops of jobs_lose. */
void trials_begin(struct agent *agent, struct list *posted, struct list *unposted);

/* hours.c */
void hours_begin(struct agent *agent);
/* The agent has answered, which it does last before it is idle. */
void hours_note_activity(struct agent *agent);
void hours_end(struct agent *agent);
