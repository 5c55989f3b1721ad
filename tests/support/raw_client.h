/* A client without the library, and so without its checks: it writes its own calls and ring entries. */
#pragma once

#include "proto/control.pb-c.h"
#include "proto/message.h"
#include "proto/ring.h"
#include "tests/support/daemon.h"

struct raw_client {
    int socket, doorbell, rings_fd, arena;
    struct rings *rings;
    struct message_reader reader;
    uint64_t serial, last_id;
    uint32_t submitted, reaped;
};

/* raw_open is raw_connect and a hello that must succeed. */
struct raw_client *raw_open(const struct daemon *daemon);
struct raw_client *raw_connect(const struct daemon *daemon);
const Ctl__Reply *raw_hello(struct raw_client *raw, uint32_t oldest_version, uint32_t newest_version);

const Ctl__Reply *raw_call(struct raw_client *raw, Ctl__Call *call, const int *fds, size_t fd_count);
/* Registers shared memory under the handle, and returns it. */
uint8_t *raw_alloc(struct raw_client *raw, uint32_t handle, size_t size);
/* Returns the reply's status. */
int raw_attach(struct raw_client *raw, uint32_t handle, const char *token, uint32_t member);

/* Gives the request an id and puts it in the ring. */
void raw_submit(struct raw_client *raw, struct ring_request request);
/* Publishes what was submitted, and wakes the daemon. */
void raw_ring(struct raw_client *raw);
/* Waits for the next completion, and returns its request's id. */
uint64_t raw_reap(struct raw_client *raw);
/* All three; returns the status. */
int raw_request(struct raw_client *raw, struct ring_request request);
