#include <event2/event.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "daemon/base/event_memory.h"
#include "daemon/base/log.h"
#include "daemon/config/reload.h"
#include "daemon/control/control.h"
#include "daemon/control/listener.h"
#include "daemon/monitor/watchdog.h"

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

static int catch_signals(struct node *node, struct event **signals, struct failure *failure)
{
    for (size_t i = 0; i < ARRAY_SIZE(handled_signals); i++)
        if (!(signals[i] = evsignal_new(node->events, handled_signals[i], handle_signal, node)) ||
            event_add(signals[i], NULL) < 0)
            return failure_set(failure, CAUSE_NO_MEMORY, "cannot catch signals: out of memory");
    return 0;
}

static void serve(struct node *node, struct event **signals)
{
    if (*node->listen)
        log_info("serving %s, and peers on %s with %u RDMA rails", node->options.socket, node->listen,
                 node->rail_count);
    else
        log_info("serving %s, for this node only", node->options.socket);
    listening_report_unused(node);
    sd_notifyf(false, "READY=1\nSTATUS=Serving %s, with %u RDMA rails",
               *node->listen ? node->listen : "this node only", node->rail_count);
    event_base_dispatch(node->events);
    for (size_t i = 0; i < ARRAY_SIZE(handled_signals); i++) {
        event_free(signals[i]);
        signal(handled_signals[i], SIG_IGN);
    }
}

int main(int argc, char **argv)
{
    static struct node node = {.lock = PTHREAD_MUTEX_INITIALIZER};
    static struct watchdog watchdog;
    log_open();
    event_memory_open();
    options_read(&node.options, argc, argv);
    signal(SIGHUP, SIG_IGN); /* until there is something to reload */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    raise_limit(RLIMIT_NOFILE);
    raise_limit(RLIMIT_MEMLOCK);

    struct failure failure;
    struct event *signals[ARRAY_SIZE(handled_signals)] = {0};
    node_lock(&node);
    if (node_open(&node, &failure) < 0 || node_start(&node, &failure) < 0 ||
        catch_signals(&node, signals, &failure) < 0) {
        log_error("%s", failure.text);
        control_stop_listening(&node);
        return EXIT_FAILURE;
    }
    watchdog_start(&watchdog, &node);
    node_unlock(&node);
    serve(&node, signals);
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): node_open has set it
    if (!node.control->stopped_cleanly)
        _exit(EXIT_FAILURE); /* something is stuck, and would hold up an orderly end */
    node_close(&node);
    options_free(&node.options, false);
    return EXIT_SUCCESS;
}
