/* Two network namespaces with cables between them, and what daemons say about their rails and connections. */
#pragma once

#include "tests/support/daemon.h"

#define CABLES 3

/* Cable N is the interface railN at both ends, with the addresses 10.77.N.1 and 10.77.N.2. */
struct cabling {
    pid_t holders[2];
};

/* Why there are no such namespaces here, or NULL. */
const char *cabling_problem(void);
struct cabling cabling_new(void);
/* A prefix that runs a command at one end. */
const char *const *cabling_enter(const struct cabling *cabling, unsigned end);
/* Runs a shell command there, which must succeed. */
void cabling_run(const struct cabling *cabling, unsigned end, const char *command);
/* Limits both directions. */
void cabling_shape(const struct cabling *cabling, unsigned cable, unsigned megabits);
/* It listens on cable 0. */
struct daemon *cabling_daemon(const struct cabling *cabling, unsigned end, const char *const *arguments);

/* Of the rail with this name, such as "bytes_sent"; true is 1. */
uint64_t rail_number(const struct daemon *daemon, const char *rail, const char *key);
/* Less the one that listens. */
unsigned tcp_connections(const struct daemon *daemon);

/* Daemons that have each copied from every other, in each of the rounds so far. */
struct mesh {
    unsigned count;
    struct daemon **daemons;
};

struct mesh mesh_start(unsigned count, const char *const *arguments);
/* Gives each daemon one more client, and checks that it has four connections with each peer. */
void mesh_add_round(const struct mesh *mesh);
