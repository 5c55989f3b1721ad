/* One connection to the daemon: calls go out from any thread, and one thread reads the replies. The socket
 * never blocks, so a frozen daemon holds up only those who wait for it. Guarded by client.mutex. */
#pragma once

#include <errno.h>
#include <gpurdma.h>

#include "proto/control.pb-c.h"
#include "proto/message.h"

/* The connection ended before the reply. It never reaches the caller: link_run runs the operation again. */
#define CALL_INTERRUPTED (-ERESTART)

struct call {
    struct list link;
    uint64_t serial;
    bool ended;
    struct message reply; /* without a body if it was interrupted */
    /* For one that nobody waits for: set it after call_start. The control thread calls it once the call has
     * ended, without the mutex, and before it settles after a daemon. */
    void (*sequel)(gpurdma_client *client, struct call *call);
};

struct connection {
    int socket; /* or -1 */
    int wake;   /* an eventfd that interrupts connection_pump; it outlives the socket */
    bool ended;
    bool pumped_by_caller; /* it is being set up, by the only thread that makes calls */
    bool starved;          /* a reply waits for memory. Hanging up instead could lose the Goodbye */
    bool said_goodbye;
    uint32_t wait_ms; /* of the Goodbye */
    uint64_t serial;
    size_t unanswered;
    struct list calls, outgoing;
    struct message_reader reader; /* the pumping thread's alone */
};

/* Initialises a Ctl__Call: CALL_OF(SET_QUEUE, set_queue, &body). */
#define CALL_OF(KIND, member, body)                                                                          \
    {                                                                                                        \
        .base = PROTOBUF_C_MESSAGE_INIT(&ctl__call__descriptor), .body_case = CTL__CALL__BODY_##KIND,        \
        .member = (body)                                                                                     \
    }

static inline const Ctl__Reply *reply_body(const struct message *reply)
{
    return (const Ctl__Reply *)reply->body;
}

/* With the mutex. Queues a call; if `call` is NULL, its reply is dropped. */
int call_start(gpurdma_client *client, Ctl__Call *body, const int *fds, size_t fd_count, struct call *call);
/* With the mutex. Gives up the socket and whatever is under way on it. */
void connection_reset(struct connection *connection);

/* The rest are called without the mutex. */

/* Returns 0 with a reply, whatever its status, which the caller frees. */
int call_exchange(gpurdma_client *client, Ctl__Call *body, const int *fds, size_t fd_count,
                  struct message *reply);
/* The same, but a refusal is a failure. `reply` may be NULL. */
int call_daemon(gpurdma_client *client, Ctl__Call *body, const int *fds, size_t fd_count,
                struct message *reply);
/* Returns a reply's status, and sets the last error if it is a refusal. */
int reply_status(const Ctl__Reply *reply);
int fail_bad_reply(void);

/* Sends and receives what it can, after waiting at most timeout_ms (-1: no limit) for the socket or `wake`.
 */
void connection_pump(gpurdma_client *client, int timeout_ms);
