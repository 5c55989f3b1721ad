/* A node is a daemon and its client. In a pinned series each node has one core, as each of the peer's
 * processes has. */
#pragma once

#include "tests/bench/row.h"
#include "tests/support/buffer.h"
#include "tests/support/client.h"

/* Moves this thread, and so the threads and processes that it starts from now on, to node 0 or 1. */
void move_to_node(const struct series *series, unsigned node);

struct end {
    enum memory kind;
    size_t size;
};

/* A requester on node 0 with the near buffer, and another client with the far one. */
struct two_ends {
    gpurdma_client *client;
    struct buffer *src, *dst;
    gpurdma_region *from, *to; /* the same, as the requester names them */
};

#define SOURCE_SEED 1

struct route {
    bool one_node, get, verbs;
};

struct two_ends two_ends_new(const struct series *series, struct route route, struct end src, struct end dst);

/* idle_rows.c: in ns, of all its threads. */
uint64_t processor_time(pid_t pid);

/* Waits for a request, which must have moved size bytes. */
void await_bytes(gpurdma_client *client, gpurdma_request request, uint64_t size);

/* For a peer that is a server on node 1 and a client on node 0. run_pair returns the client's output. */
const char *unused_port(void);
const char *run_pair(const struct series *series, const char *port, const char *const *server,
                     const char *const *client, const char *const *environment);
/* The program's path if PATH has it, else NULL. */
const char *find_in_path(const char *program);
