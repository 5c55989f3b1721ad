/* Other programs. They die with the thread that started them, and are killed by the cleanup. */
#pragma once

#include <sys/types.h>

#include "proto/basics.h"
#include "proto/list.h"

/* A list of arguments, or of "NAME=value" changes to the environment, where a bare "NAME" unsets. */
#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

struct process {
    pid_t pid;
    bool ended;
    int status; /* once ended: the exit status, or 128 + the signal */
    const char *name;
    const char *log; /* the file with its standard error, and its output unless that goes elsewhere */
    uint64_t mark;
    struct list link;
};

/* The program is looked for in PATH. The environment may be NULL. */
struct process *process_start(const char *const *argv, const char *const *environment);
/* The same, and gives it fd as its descriptor number as_fd. */
struct process *process_start_with(const char *const *argv, const char *const *environment, int fd,
                                   int as_fd);
/* Runs an ended process anew, with the same log. */
void process_start_again(struct process *process, const char *const *argv, const char *const *environment);
bool process_has_ended(struct process *process);
/* Returns the status. */
int process_wait(struct process *process);
void process_signal(struct process *process, int signal);
/* Returns once it is dead. */
void process_kill(struct process *process);

/* For any process. Freezing returns once every thread is stopped. */
void freeze(pid_t pid);
void thaw(pid_t pid);
bool pid_is_alive(pid_t pid); /* a zombie is not */
unsigned open_descriptors(pid_t pid);
unsigned running_threads(pid_t pid);

struct output {
    int status;
    char *out, *err;
};

/* Runs a program to its end. */
struct output run_program(const char *const *argv, const char *const *environment);

/* Joins two lists, either of which may be NULL, and copies their words. */
const char *const *words_join(const char *const *first, const char *const *second);

/* For after a failure. */
void processes_show_logs(void);
void processes_kill_since(uint64_t mark);
