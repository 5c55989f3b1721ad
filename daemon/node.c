/* Opening and closing a daemon's parts, in their order. */
#include "daemon/node.h"

#include <event2/event.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/channels/file/file.h"
#include "daemon/channels/gpu/gpu.h"
#include "daemon/channels/memcpy.h"
#include "daemon/channels/verbs/verbs.h"
#include "daemon/control/control.h"
#include "daemon/memory/grant.h"
#include "daemon/memory/staging.h"
#include "daemon/monitor/monitor.h"
#include "daemon/pairs/pairs.h"
#include "daemon/planner/plan.h"

#define CALLBACKS_EACH_TURN 1024

static int open_part(int status, const char *part, struct failure *failure)
{
    return status < 0 ? failure_set(failure, CAUSE_NO_MEMORY, "cannot set up %s: %s", part, strerror(-status))
                      : 0;
}

/* It looks at its sockets now and then, even if alarm_set keeps an event active. */
static struct event_base *new_event_base(void)
{
    struct event_config *config = event_config_new();
    if (!config)
        return NULL;
    event_config_set_max_dispatch_interval(config, NULL, CALLBACKS_EACH_TURN, 0);
    struct event_base *events = event_base_new_with_config(config);
    event_config_free(config);
    return events;
}

int node_open(struct node *node, struct failure *failure)
{
    list_init(&node->clients);
    list_init(&node->links);
    list_init(&node->transfers);
    index_init(&node->index);
    workers_open(node);
    if (!(node->events = new_event_base()) || !(node->pool = calloc(1, sizeof(*node->pool)))) {
        failure_set(failure, CAUSE_NO_MEMORY, "out of memory or descriptors");
        return -1;
    }
    staging_init(node->pool, node);
    if (open_part(engine_open(node), "the engine", failure) ||
        open_part(mailbox_open(node), "the mailbox", failure) ||
        open_part(planner_open(node), "the planner", failure) ||
        open_part(registry_open(node), "the registry", failure) ||
        open_part(files_open(node), "the file channel", failure) ||
        open_part(memcpy_open(node), "memcpy", failure) || control_open(node, failure) ||
        monitor_open(node, failure) || open_part(agent_open(node), "the GPU channel", failure) ||
        open_part(verbs_open(node), "the verbs channel", failure) ||
        open_part(nics_open(node), "the rails", failure) || peers_open(node, failure) ||
        pairs_open(node, failure))
        return -1;
    return 0;
}

int node_start(struct node *node, struct failure *failure)
{
    if (open_part(workers_start(node), "a worker thread", failure))
        return -1;
    int status = open_part(engine_start(node), "the engine's thread", failure) ?: nics_start(node, failure);
    /* Opening the devices can take seconds, which must not count against those who are to come back. */
    node->started = node->now = clock_now();
    registry_begin_grace(node);
    return status;
}

void node_close(struct node *node)
{
    engine_stop(node);
    workers_close(node);
    files_close(node);
    node_lock(node);
    mailbox_drain(node);
    pairs_close(node);
    peers_close(node);
    mailbox_drain(node);
    nics_close(node);
    agent_close(node);
    mailbox_drain(node);
    monitor_close(node);
    control_close(node);
    memcpy_close(node);
    registry_close(node);
    planner_close(node);
    staging_free(node->pool);
    free(node->pool);
    free(node->trace);
    node_unlock(node);
    /* The kernel may hold this up, so the ports and the sockets' locks are already free for a successor. */
    verbs_close(node);
    mailbox_close(node);
    engine_close(node);
    /* A closed TLS stream lives on until its deferred callback has had its turn. */
    event_base_loop(node->events, EVLOOP_NONBLOCK);
    event_base_free(node->events);
}
