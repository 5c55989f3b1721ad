/* A client in a process of its own that shares one buffer, to be killed, frozen or left asleep. */
#pragma once

#include "tests/support/buffer.h"
#include "tests/support/child.h"
#include "tests/support/daemon.h"

struct owner {
    pid_t pid;
    struct child *child;
    char token[GPURDMA_TOKEN_MAX]; /* to read and write */
};

struct owner *owner_start(const struct daemon *daemon, enum memory kind, size_t size, uint64_t seed);

/* As buffer_fill and buffer_holds. */
void owner_fill(struct owner *owner, uint64_t seed);
bool owner_holds(struct owner *owner, size_t offset, size_t size, uint64_t seed, uint64_t position);
void owner_revoke(struct owner *owner);
/* Returns once it sits in pause(), where it takes no orders until it is woken. */
void owner_sleep(struct owner *owner);
void owner_wake(struct owner *owner);
/* Forks a process that keeps the owner's descriptors until the cleanup, and returns its id. */
pid_t owner_fork(struct owner *owner);

/* Closes its client and exits. */
void owner_finish(struct owner *owner);
void owner_kill(struct owner *owner);
