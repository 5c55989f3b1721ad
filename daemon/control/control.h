/* The Unix socket on which clients arrive, and the daemon's orderly stop. */
#pragma once

#include "daemon/node.h"
#include "proto/cause.h"

struct control {
    struct node *node;
    struct list sockets;                          /* struct listening, open or closed */
    struct listening *main_socket, *admin_socket; /* the second may be NULL */
    int inherited_count;                          /* of sockets from the supervisor */
    struct deposit *deposits;
    struct strand strays; /* closes the connections that were turned away */
    uint64_t last_client_id;
    unsigned client_count;
    uint64_t descriptors_each, mapped_bytes_each; /* what one client's regions may hold */
    int own_pidfd;                                /* or -1 */

    enum { STOP_SETTLING, STOP_CLOSING_CLIENTS, STOP_CLOSING_POOL } stop_stage;
    bool stopped_cleanly;
    struct waiter stop_waiter;
    struct timer stop_timer;
    struct task exiting;
};

/* control.c, on the control thread. */
int control_open(struct node *node, struct failure *failure);
void control_stop_listening(struct node *node);
void control_close(struct node *node);

/* stop.c: settles what cannot be repeated, sends clients and peers off to wait, and ends the event loop. */
void node_stop(struct node *node);
