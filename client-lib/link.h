/* A client's tie to whichever daemon serves its socket, kept up by the control thread across restarts.
 *
 * Whatever changes the things that a daemon is told runs as an operation. Operations overlap each other, but
 * never the control thread's settling after one daemon or its restating to the next. */
#pragma once

#include <pthread.h>

#include "client-lib/calls.h"
#include "proto/naming.h"
#include "proto/token.h"

#define JOB_MAX 64

enum link_state {
    LINK_UP,
    LINK_PARKED, /* the daemon said goodbye, and its successor is not overdue */
    LINK_DOWN,
};

struct link {
    struct connection connection;
    enum link_state state;
    bool busy; /* settling or restating */
    bool closing;
    unsigned operations;

    uint64_t attempts_begun, attempts_ended, attempts_wanted; /* to reconnect */
    bool stalled;      /* the present attempt has waited long for its Welcome */
    bool kicked;       /* it never reconnects */
    char refusal[400]; /* why the last attempt failed */

    /* Of the last Welcome. */
    struct node_id node;
    char address[ADDRESS_MAX];
    bool wants_dmabuf, wants_ipc;

    /* The control thread's own. */
    pthread_t thread;
    int lifelines[2];
    uint64_t parked_until;
    char *path;
    char job[JOB_MAX];
    char name_space[NAME_SPACE_MAX];
};

void link_init(struct link *link);
/* Connects, and starts the control thread. */
int link_open(gpurdma_client *client, const char *path, const char *job);
/* Returns once no daemon and no library thread touches the client's memory. */
void link_close(gpurdma_client *client);
void link_free(struct link *link);

enum {
    LINK_OFFLINE_TOO = 1, /* the operation can do without a daemon */
    LINK_NO_WAIT = 2,     /* -EAGAIN rather than wait until it may run */
};

/* If it returns CALL_INTERRUPTED it must have changed nothing, and is run again. */
typedef int link_operation(gpurdma_client *client, void *argument, bool online);
int link_run(gpurdma_client *client, unsigned flags, link_operation *operation, void *argument);
/* For a submission that found no daemon: tries to reconnect, and returns 0 if it is worth another try. */
int link_revive(gpurdma_client *client, bool no_wait);

/* With the mutex. */
static inline bool link_online(const struct link *link)
{
    return link->state == LINK_UP && !link->connection.ended;
}
