/* A TCP relay on IPv4 loopback that breaks or stalls what passes through it. */
#pragma once

#include "tests/support/daemon.h"

struct relay;

struct relay *relay_start(void);
const char *relay_address(const struct relay *relay);
/* Where new connections go: 127.0.0.1:PORT. Until this is called they are dropped. */
void relay_forward_to(struct relay *relay, const char *address);
/* Starts a daemon that advertises the relay, which forwards to it. */
struct daemon *daemon_start_behind(struct relay *relay, const struct daemon_options *options);

/* Has the relay's thread show it all that it reads, which it may alter. */
void relay_tap(struct relay *relay, void (*tap)(void *context, uint8_t *bytes, size_t size), void *context);

/* Resets every connection, and returns how many there were. */
unsigned relay_cut(struct relay *relay);
/* From now on resets each connection once it has carried between half and all of so many bytes; 0 stops. */
void relay_cut_every(struct relay *relay, uint64_t bytes);
/* While stalled it holds all bytes and hang-ups back, as a dead link does. */
void relay_stall(struct relay *relay, bool stalled);
/* Stalls once so many more bytes have passed. */
void relay_stall_after(struct relay *relay, uint64_t bytes);

struct relay_state {
    uint64_t bytes; /* in both directions */
    unsigned accepted, cuts;
    bool stalled;
};

struct relay_state relay_state(struct relay *relay);
