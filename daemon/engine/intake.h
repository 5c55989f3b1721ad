/* The daemon's side of a client's request rings (proto/ring.h). */
#pragma once

#include "daemon/engine/loop.h"
#include "proto/cause.h"
#include "proto/ring.h"

struct batch;
struct client;
struct errand;
struct handle;
struct transfer;

struct intake {
    struct rings *rings; /* NULL for a client without */
    int arena;
    struct watch doorbell;
    struct poller poller;
    struct task publishing, rousing;
    unsigned courtesies; /* turns left in which a client that is ringing may finish its call */

    uint32_t taken, completed; /* our own counts: those in the rings are the client's to spoil */
    uint32_t messages_read;
    bool awaits_message;
    uint64_t queues_to_wake;
    int queue_fds[RING_QUEUES];

    struct transfer **running; /* by slot */
    uint32_t running_count;
    uint32_t held; /* of those, the transfers of device queues */

    struct list device_sets;
    uint32_t device_set_count, device_queue_count;
};

/* Takes both descriptors. */
int intake_open(struct client *client, int rings_fd, int arena_fd, struct failure *failure);
/* Once every request has been reported: publishes the last results, and lets go of the rings. */
void intake_close(struct client *client);
/* Publishes the results so far, without waiting for the end of the turn. */
void intake_publish(struct client *client);
/* Takes fd, which may be -1. */
void intake_set_queue(struct client *client, unsigned queue, int fd);

/* Has the rings looked at: a control message has been dealt with, or the client has been given a job. */
void intake_activate(struct client *client);
/* Whether every submission that the ring had at that count has been taken. */
bool intake_has_taken(const struct client *client, uint32_t submitted);
uint32_t intake_submitted(const struct client *client);

static inline uint64_t intake_submission(const struct rings *rings, uint32_t position)
{
    return __atomic_load_n(&rings->submissions[position % RING_SUBMISSIONS], __ATOMIC_RELAXED);
}

/* For transfers. */
static inline void intake_complete(struct intake *intake, uint64_t id, const struct ring_result *result)
{
    intake->rings->results[ring_slot(id)] = *result;
    intake->rings->completions[intake->completed++ % RING_SLOTS] = id;
}

void intake_count(struct client *client, uint32_t completed, enum cause cause);
void intake_track(struct client *client, struct transfer *transfer);
void intake_untrack(struct client *client, struct transfer *transfer, enum cause cause);

/* A transfer that has no slot counts as running between these two, so a close or a stop waits for it. */
void intake_hold(struct client *client);
void intake_let_go(struct client *client);
/* submit.c has these two, which are like transfer_run. A signal is a copy of no bytes within an own region.
 */
void transfer_watch(struct client *client, struct handle *handle, struct errand *errand);
void transfer_signal(struct client *client, const struct ring_request *request, struct handle *word,
                     struct handle *own, struct errand *errand);

void intake_refuse(struct client *client, const struct ring_request *request, const struct batch *batch,
                   enum cause cause);
void intake_resubmit(struct client *client, const struct ring_request *request);
