/* The GPU channel: gpurdma-agent, a child that holds the CUDA contexts, copies for the daemon.
 *
 * gpu_channel takes OP_COPY where one side or both have the ipc way and any other is shared. The agent gets
 * to know a shared region at its first op. Ops of one priority between the same two regions land in the order
 * of their start; others overlap. If the agent dies, a new one does its ops again, see trials.c. */
#pragma once

#include <jansson.h>

#include "daemon/channels/channel.h"
#include "proto/control.pb-c.h"

/* On the control thread, before the engine starts and after it has stopped. Opening starts no process. */
int agent_open(struct node *node);
void agent_close(struct node *node);
/* Kills the agent, and starts no other. That frees all its memory at once, whatever it is waiting for. */
void agent_dismiss(struct node *node);

/* Whether there is an agent program to start. */
bool agent_is_available(const struct node *node);
/* The read end of a pipe whose write end only the daemon and its agent hold. */
int agent_lifeline(const struct node *node);

/* done is called once, with the lock, on any thread, and never from within the call that it answers. */
struct agent_call {
    void (*done)(struct agent_call *call);
    struct failure failure; /* cause is CAUSE_NONE on success */
    struct task answer;     /* the channel's */
};

/* Opens a client's untrusted export as region->size bytes of the region. Takes the descriptors, one for each
 * chunk, and keeps what it needs of the export. */
void agent_import(struct region *region, const Ctl__GpuExport *export, const int *fds,
                  struct agent_call *call);
/* For a region with agent_memory and no ops: the agent closes it, and agent_memory becomes NULL. */
void agent_forget(struct region *region, struct agent_call *call);

/* {state, pid, restarts} */
json_t *agent_report(struct node *node);
/* Starts the agent if need be, and calls done with the keys gpus and gpu_note set in the object. */
void agent_list_gpus(struct node *node, json_t *object, struct agent_call *call);
