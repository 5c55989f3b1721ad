/* A client's part of stream order: one driver, under the progress lock. */
#pragma once

#include "client-lib/streams/pinned.h"

struct streams {
    struct driver driver;
    gpurdma_client *client;
    struct list deferred; /* all, in the order of their calls */
    struct list polled;   /* those that no other one precedes on their stream */
    struct list signal_waits;
    struct pinned pinned;
    bool starting; /* a request is having its turn, so the call that is made now waits for no other */
    bool closing;

    /* A GPU that has faulted reaches no gate any more, so it is asked now and then. */
    struct alarm check_due;
    struct chore check;
    enum { CHECK_IDLE, CHECK_DUE, CHECK_RUNNING } check_state;
};

/* Without the lock. Makes the client's on first need. */
int streams_get(gpurdma_client *client, struct streams **streams);
void streams_check_soon(struct streams *streams);
