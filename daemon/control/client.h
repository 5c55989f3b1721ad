/* A program that is connected to the daemon. */
#pragma once

#include <sys/types.h>

#include "daemon/channels/staged.h"
#include "daemon/engine/intake.h"
#include "daemon/memory/handle.h"
#include "daemon/names/names.h"
#include "daemon/tenants/tenant.h"
#include "proto/control.pb-c.h"
#include "proto/message.h"

#define CLIENTS_MAX 16384U
#define CLIENT_CALLS_MAX 4096U /* unanswered; more wait in the socket */

struct client {
    struct node *node;
    struct list in_node;
    unsigned refs;
    uint64_t id;

    /* The tenant. */
    struct listening *arrived_on; /* NULL for a proxy */
    struct tenant *tenant;        /* NULL for a proxy */
    pid_t pid;
    uid_t uid;
    char job[64];

    struct client_socket *socket; /* NULL once it is closed */
    bool greeted, restating;
    bool registering; /* later calls may depend on it, so they wait in the socket */
    bool closing, closed, expelled, kicked;
    uint64_t close_serial; /* of its Close call, or 0 */
    struct list pending;   /* calls that wait for their answer */
    unsigned pending_count, releases;
    struct waiter farewell;
    struct task expulsion;
    struct timer greeting;
    struct strand file_work, closing_work; /* for its files, and for what is disposed of */
    unsigned disposals;

    struct intake intake;
    uint64_t charged[QUOTA_COUNT]; /* to its tenant, for itself; its regions have their own */
    struct staged staged;
    struct handles handles;
    struct flow *flows;
    struct list grants, leases, deposits, transfers, ports;
    size_t deposited; /* descriptors */
    struct client_names names;
    size_t granted_members, lease_count, layout_bytes;
    unsigned parts;                     /* of its spreads */
    uint64_t descriptors, mapped_bytes; /* that its regions hold */
    unsigned port_count, mirror_count;
    unsigned unreleased; /* regions */
    uint64_t requests, failed_requests, bytes;
};

struct client *client_new(struct node *node, struct listening *arrived_on, pid_t pid, uid_t uid);
/* One that stands for a peer. It has no socket, rings or regions, and is not among the node's clients. */
struct client *client_new_proxy(struct node *node, const char *address);

static inline struct client *client_ref(struct client *client)
{
    client->refs++;
    return client;
}

void client_unref(struct client *client);
/* Charges its tenant with something that the client keeps until it is closed. */
int client_charge(struct client *client, enum quota quota, uint64_t amount, struct failure *failure);
/* Ends its requests and releases all that it has, then answers its Close or says Goodbye, and hangs up. If it
 * is dead, or the daemon is stopping, its library thread is not waited for. */
void client_close(struct client *client, bool dead);
/* It broke the protocol. Safe from within any callback. */
void client_expel(struct client *client, const char *why);
void client_end_restating(struct client *client);
