/* Real daemons from ../bin, and what gpurdmactl says about them. */
#pragma once

#include <jansson.h>

#include "tests/support/process.h"

struct daemon_options {
    bool local;         /* no --listen */
    bool verbs;         /* without this, --verbs no */
    const char *listen; /* default: port 0 of $TEST_LISTEN_HOST, else of $GUEST_ADDR0, else of 127.0.0.1 */
    const char *advertise;
    const char *key_file;           /* default: one key for the whole program */
    const char *const *arguments;   /* WORDS("--peer-timeout", "1000") */
    const char *const *environment; /* WORDS("NAME=value") */
    const char *const *launcher;    /* a command that execs the daemon: WORDS("prlimit", "--memlock=0") */
};

struct daemon {
    pid_t pid;
    const char *socket;
    const char *address; /* HOST:PORT where it listens, kept across restarts; NULL if local */
    struct process *process;
    struct daemon_options options;
};

/* Returns once it serves. The options may be NULL. The cleanup stops it as daemon_stop does.
 * $TEST_LOG_LEVEL becomes its --log-level. */
struct daemon *daemon_start(const struct daemon_options *options);
/* SIGINT and SIGTERM. Both wait for the end, and fail unless the status is 0. */
void daemon_stop(struct daemon *daemon);
void daemon_stop_for_restart(struct daemon *daemon);
void daemon_kill(struct daemon *daemon);
/* Starts an ended daemon again, with the same socket and address. */
void daemon_start_again(struct daemon *daemon);
/* daemon_stop_for_restart, then daemon_start_again. */
void daemon_restart(struct daemon *daemon);
char *daemon_log(const struct daemon *daemon);

/* Returns the path of a new cluster key. */
const char *new_key_file(void);

/* Runs gpurdmactl --socket ... with the arguments. */
struct output daemon_ctl(const struct daemon *daemon, const char *const *arguments);
/* The answer to gpurdmactl --json VERB, which the cleanup frees. */
json_t *daemon_report(const struct daemon *daemon, const char *verb);
/* A number from a fresh status: "clients", "agent.pid", "staging.in_use_bytes". */
uint64_t daemon_number(const struct daemon *daemon, const char *path);
/* daemon_number of "counters.NAME". */
uint64_t daemon_counter(const struct daemon *daemon, const char *name);

json_t *json_parse(const char *text);
/* Follow a path such as "peers.0.state". json_at returns NULL where the others fail. */
json_t *json_at(json_t *json, const char *path);
uint64_t json_number_at(json_t *json, const char *path);
const char *json_text_at(json_t *json, const char *path);
