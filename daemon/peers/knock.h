/* Connects, sends a few bytes, and reads an answer of a known size and not a byte more. On the control
 * thread; it needs no lock. */
#pragma once

#include "daemon/peers/address.h"
#include "daemon/peers/preamble.h"

struct event_base;

/* Zero it to begin. */
struct knock {
    /* Without the lock. result is the socket, now the callee's, or a negative errno. */
    void (*done)(struct knock *knock, int result);
    struct data_opening opening; /* the ticket is sent only for PURPOSE_DATA */
    union {
        struct preamble preamble;
        struct ticket ticket;
    } answer;
    const struct nic *from; /* the interface to leave by, or NULL */
    size_t received;
    struct event *event; /* NULL unless it is under way */
};

/* Set done and opening first. If it fails, done is not called. */
int knock_start(struct knock *knock, struct event_base *events, const union endpoint *endpoint);
void knock_cancel(struct knock *knock);

/* Reads towards size bytes. Returns 0 once they are there, -EAGAIN, or another negative errno. */
int receive_exactly(int fd, void *bytes, size_t size, size_t *received);
/* For the first few bytes on a socket, which always have room. */
int send_opening(int fd, const void *bytes, size_t size);
