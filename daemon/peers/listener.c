/* The sockets on which peers reach this daemon. */
#include <errno.h>
#include <netdb.h>
#include <stdlib.h>
#include <unistd.h>

#include "daemon/channels/tcp/tcp.h"
#include "daemon/peers/alarm.h"
#include "daemon/peers/lobby.h"
#include "daemon/peers/peers.h"

/* Few, so that those already accepted get their turn before a flood pushes them out. */
#define ACCEPTS_PER_TURN 8
#define ACCEPT_PAUSE (50 * MILLISECOND)

struct listener {
    struct lobby lobby;
    struct event *sockets[ENDPOINTS_MAX + TCP_RAILS_MAX];
    unsigned count;
    struct event *resume;
};

static void on_resume(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct listener *listener = context;
    for (unsigned i = 0; i < listener->count; i++)
        if (event_add(listener->sockets[i], NULL) < 0)
            alarm_set(listener->resume, ACCEPT_PAUSE);
}

/* The connection stays in the backlog, and would wake us again at once. */
static void pause_accepting(struct listener *listener)
{
    lobby_complain(&listener->lobby, "cannot accept a peer",
                   "out of descriptors or memory; raise LimitNOFILE= (ulimit -n)");
    for (unsigned i = 0; i < listener->count; i++)
        event_del(listener->sockets[i]);
    alarm_set(listener->resume, ACCEPT_PAUSE);
}

static void on_acceptable(int listening, short what, void *context)
{
    (void)what;
    struct listener *listener = context;
    for (unsigned i = 0; i < ACCEPTS_PER_TURN; i++) {
        union endpoint from;
        socklen_t size = sizeof(from);
        int fd = accept4(listening, &from.any, &size, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (fd < 0) {
            if (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM)
                pause_accepting(listener);
            return;
        }
        lobby_enter(&listener->lobby, fd, &from);
    }
}

/* Returns the socket, and fills in the port that it got. */
static int open_socket(union endpoint *endpoint, bool dual_stack)
{
    int fd = socket(endpoint->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -errno;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (endpoint->any.sa_family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){!dual_stack}, sizeof(int));
    tcp_tune_for(fd, endpoint);
    socklen_t size = endpoint_size(endpoint);
    if (bind(fd, &endpoint->any, size) == 0 && listen(fd, SOMAXCONN) == 0 &&
        getsockname(fd, &endpoint->any, &size) == 0)
        return fd;
    int status = -errno;
    close(fd);
    return status;
}

static int listen_on(struct listener *listener, union endpoint *endpoint, bool dual_stack)
{
    int fd = open_socket(endpoint, dual_stack);
    if (fd < 0)
        return fd;
    struct event *event =
        event_new(listener->lobby.node->events, fd, EV_READ | EV_PERSIST, on_acceptable, listener);
    if (!event) {
        close(fd);
        return -ENOMEM;
    }
    listener->sockets[listener->count++] = event;
    return event_add(event, NULL) == 0 ? 0 : -ENOMEM;
}

static bool is_absent(int status)
{
    return status == -EADDRNOTAVAIL || status == -EAFNOSUPPORT;
}

/* A name may also have addresses that this node lacks, such as IPv6 ones; one that it has is enough. */
static int listen_on_all(struct listener *listener, struct endpoints *endpoints, uint16_t *port)
{
    int status = 0;
    for (unsigned i = 0; i < endpoints->count; i++) {
        endpoint_set_port(&endpoints->at[i], *port);
        status = listen_on(listener, &endpoints->at[i], endpoints->count == 1);
        if (status == 0)
            *port = endpoint_port(&endpoints->at[i]);
        else if (!is_absent(status))
            return status;
    }
    return listener->count > 0 ? 0 : status;
}

static const char *remedy_for(int status)
{
    if (status == -EADDRINUSE)
        return "stop what listens there, or give --listen another port";
    if (status == -EACCES)
        return "give --listen a port above 1023";
    return is_absent(status) ? "give --listen an address of this node"
                             : "check --listen and the daemon's limits";
}

int listener_open(struct node *node, struct address *address, struct failure *failure)
{
    struct endpoints endpoints;
    int error = address_resolve(address, false, &endpoints);
    if (error)
        return failure_set(failure, CAUSE_INVALID,
                           "cannot listen on %s: %s; give --listen an address of this node",
                           node->options.listen, gai_strerror(error));

    int status = -ENOMEM;
    struct listener *listener = node->peers->listener = calloc(1, sizeof(*listener));
    if (listener) {
        lobby_open(&listener->lobby, node);
        listener->resume = evtimer_new(node->events, on_resume, listener);
        if (listener->resume)
            status = listen_on_all(listener, &endpoints, &address->port);
    }
    if (status == 0)
        return 0;
    listener_close(node);
    return failure_set(failure, CAUSE_INVALID, "cannot listen on %s: %s; %s", node->options.listen,
                       strerror(-status), remedy_for(status));
}

static bool covers(int fd, const union endpoint *endpoint)
{
    union endpoint own = endpoint_of_socket(fd), any = {.v6 = {.sin6_family = own.any.sa_family}};
    int v6_only = 1;
    getsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &v6_only, &(socklen_t){sizeof(v6_only)});
    return endpoint_same_host(&own, endpoint) ||
           (endpoint_same_host(&own, &any) && (own.any.sa_family == endpoint->any.sa_family || !v6_only));
}

int listener_cover(struct node *node, const union endpoint *endpoint)
{
    struct listener *listener = node->peers->listener;
    for (unsigned i = 0; i < listener->count; i++)
        if (covers(event_get_fd(listener->sockets[i]), endpoint))
            return 0;
    union endpoint own = *endpoint;
    return interfaces_are_named(&node->options.rails) ? listen_on(listener, &own, false) : -EADDRNOTAVAIL;
}

void listener_close(struct node *node)
{
    struct listener *listener = node->peers->listener;
    if (!listener)
        return;
    for (unsigned i = 0; i < listener->count; i++) {
        int fd = event_get_fd(listener->sockets[i]);
        event_free(listener->sockets[i]);
        close(fd);
    }
    event_drop(&listener->resume);
    lobby_close(&listener->lobby);
    free(listener);
    node->peers->listener = NULL;
}
