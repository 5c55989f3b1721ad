#include <event2/event.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/channels/file/file.h"
#include "daemon/channels/gpu/gpu.h"
#include "daemon/channels/memcpy.h"
#include "daemon/channels/verbs/verbs.h"
#include "daemon/config/reload.h"
#include "daemon/control/control.h"
#include "daemon/control/listener.h"
#include "daemon/memory/grant.h"
#include "daemon/memory/staging.h"
#include "daemon/monitor/monitor.h"
#include "daemon/monitor/watchdog.h"
#include "daemon/pairs/pairs.h"
#include "daemon/planner/plan.h"

static const int handled_signals[] = {SIGTERM, SIGINT, SIGHUP};

/* SIGTERM is what a supervisor sends for a restart as well, whereas SIGINT is somebody's last word. */
static void handle_signal(evutil_socket_t number, short what, void *argument)
{
    (void)what;
    struct node *node = argument;
    struct failure failure;
    if (number == SIGHUP) {
        settings_reload(node, NULL, &failure);
        return;
    }
    sd_notify(false, "STOPPING=1");
    node_lock(node);
    if (number == SIGINT && !node->stopping)
        node->options.restart_wait = 0;
    log_info(node->options.restart_wait ? "stopping for a restart" : "stopping for good");
    node_stop(node);
    node_unlock(node);
}

static void raise_limit(int resource)
{
    struct rlimit limit;
    if (getrlimit(resource, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(resource, &limit);
    }
}

static int open_part(int status, const char *part, struct failure *failure)
{
    return status < 0 ? failure_set(failure, CAUSE_NO_MEMORY, "cannot set up %s: %s", part, strerror(-status))
                      : 0;
}

static int open_node(struct node *node, struct failure *failure)
{
    list_init(&node->clients);
    list_init(&node->links);
    list_init(&node->transfers);
    workers_open(node);
    node->started = node->now;
    if (!(node->events = event_base_new()) || !(node->pool = calloc(1, sizeof(*node->pool)))) {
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
    return open_part(engine_start(node), "the engine's thread", failure) ?: nics_start(node, failure);
}

static void close_node(struct node *node)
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
    verbs_close(node);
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
    mailbox_close(node);
    engine_close(node);
    /* A closed TLS stream lives on until its deferred callback has had its turn. */
    event_base_loop(node->events, EVLOOP_NONBLOCK);
    event_base_free(node->events);
}

static void serve(struct node *node)
{
    struct event *signals[ARRAY_SIZE(handled_signals)];
    for (size_t i = 0; i < ARRAY_SIZE(signals); i++)
        if ((signals[i] = evsignal_new(node->events, handled_signals[i], handle_signal, node)))
            event_add(signals[i], NULL);
    if (*node->listen)
        log_info("serving %s, and peers on %s with %u RDMA rails", node->options.socket, node->listen,
                 node->rail_count);
    else
        log_info("serving %s, for this node only", node->options.socket);
    listening_report_unused(node);
    sd_notifyf(false, "READY=1\nSTATUS=Serving %s, with %u RDMA rails",
               *node->listen ? node->listen : "this node only", node->rail_count);
    event_base_dispatch(node->events);
    for (size_t i = 0; i < ARRAY_SIZE(signals); i++) {
        if (signals[i])
            event_free(signals[i]);
        signal(handled_signals[i], SIG_IGN);
    }
}

int main(int argc, char **argv)
{
    static struct node node = {.lock = PTHREAD_MUTEX_INITIALIZER};
    static struct watchdog watchdog;
    log_open();
    options_read(&node.options, argc, argv);
    signal(SIGHUP, SIG_IGN); /* until there is something to reload */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    raise_limit(RLIMIT_NOFILE);
    raise_limit(RLIMIT_MEMLOCK);

    struct failure failure;
    node_lock(&node);
    if (open_node(&node, &failure) < 0) {
        log_error("%s", failure.text);
        control_stop_listening(&node);
        return EXIT_FAILURE;
    }
    watchdog_start(&watchdog, &node);
    node_unlock(&node);
    serve(&node);
    if (!node.control->stopped_cleanly)
        _exit(EXIT_FAILURE); /* something is stuck, and would hold up an orderly end */
    close_node(&node);
    options_free(&node.options, false);
    return EXIT_SUCCESS;
}
