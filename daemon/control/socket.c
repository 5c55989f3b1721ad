#include "daemon/control/socket.h"

#include <errno.h>
#include <event2/event.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "daemon/control/call.h"
#include "daemon/control/disposal.h"

#ifndef SO_PEERPIDFD
#define SO_PEERPIDFD 77
#endif

#define CALL_BYTES_MAX (8 * MIB)
#define CALLS_EACH_TURN 64

struct client_socket {
    struct client *client;
    int fd, pidfd;
    struct event *readable, *writable, *death;
    struct message_reader reader;
    struct list sending;
    bool ended;   /* the client is gone */
    bool starved; /* its call waits for memory */

    /* With the lock. */
    struct list outbox;
    struct task attending;
    struct timer pause; /* for want of memory */
    bool hanging_up;
};

/* A client that does not read its replies gets no more calls read. */
static bool may_read(const struct client_socket *socket)
{
    const struct client *client = socket->client;
    return !client->registering && !client->disposals && !client->closing && !client->expelled &&
           !client->node->stopping && client->pending_count < CLIENT_CALLS_MAX &&
           list_empty(&socket->sending);
}

static void free_messages(struct list *messages)
{
    for (struct outgoing *message; (message = list_pop(messages, struct outgoing, link));)
        outgoing_free(message);
}

static void dispose_of_stray(struct message_reader *reader, const int *fds, size_t count)
{
    struct client *client = container_of(reader, struct client_socket, reader)->client;
    node_lock(client->node);
    dispose_of(client->node, client, fds, count);
    node_unlock(client->node);
}

static void free_socket(struct node *node, struct client_socket *socket)
{
    struct event *events[] = {socket->readable, socket->writable, socket->death};
    for (size_t i = 0; i < ARRAY_SIZE(events); i++)
        if (events[i])
            event_free(events[i]);
    dispose_of(node, socket->client, socket->reader.fds, socket->reader.fd_count);
    socket->reader.fd_count = 0;
    dispose_of_connection(node, socket->client, socket->fd);
    if (socket->pidfd >= 0)
        close(socket->pidfd);
    message_reader_free(&socket->reader);
    free_messages(&socket->sending);
    free_messages(&socket->outbox);
    free(socket);
}

/* A client that has shut only its sending half waits for the Goodbye. */
static void write_messages(struct client_socket *socket)
{
    for (struct outgoing *message; (message = list_first(&socket->sending, struct outgoing, link));) {
        int status = outgoing_send(message, socket->fd);
        if (status == -EAGAIN)
            return;
        socket->ended |= status < 0;
        list_remove(&message->link);
        outgoing_free(message);
    }
}

static void end_pause(struct timer *timer)
{
    socket_resume(container_of(timer, struct client_socket, pause)->client);
}

static void await_memory(struct client_socket *socket)
{
    struct node *node = socket->client->node;
    timer_set(node, &socket->pause, node->now + MESSAGE_RETRY_MS * MILLISECOND);
}

static void want(struct client_socket *socket, struct event *event, bool wanted)
{
    if (event && !wanted)
        event_del(event);
    else if (event && event_add(event, NULL) < 0)
        await_memory(socket);
}

/* Brings the socket in line with the client's state. It drops the lock for a while, and may free the socket.
 */
static void attend(struct task *task)
{
    struct client_socket *socket = container_of(task, struct client_socket, attending);
    struct client *client = socket->client;
    task_cancel(task);
    for (struct outgoing *message; (message = list_pop(&socket->outbox, struct outgoing, link));)
        list_append(&socket->sending, &message->link);
    bool hanging_up = socket->hanging_up;
    node_unlock(client->node);
    write_messages(socket);
    node_lock(client->node);

    if (hanging_up) {
        task_cancel(task);
        timer_clear(client->node, &socket->pause);
        client->socket = NULL;
        free_socket(client->node, socket);
        client_unref(client);
        return;
    }
    if (socket->ended)
        client_close(client, true);
    bool reads = !socket->ended && may_read(socket) && !timer_is_set(&socket->pause);
    if (reads && socket->starved)
        event_active(socket->readable, EV_READ, 0);
    want(socket, socket->readable, reads);
    want(socket, socket->writable, !list_empty(&socket->sending));
    want(socket, socket->death, !socket->ended);
}

/* Returns whether to read on. */
static bool read_call(struct client_socket *socket)
{
    struct client *client = socket->client;
    struct message message;
    int status = message_read(&socket->reader, socket->fd, &ctl__call__descriptor, CALL_BYTES_MAX, &message);
    socket->starved = status == -ENOMEM;
    if (status == -EAGAIN)
        return false;

    node_lock(client->node);
    if (status == 0 && !client->closing && !client->node->stopping)
        call_dispatch(client, &message);
    else if (status == -ECONNRESET)
        socket->ended = true;
    else if (socket->starved)
        await_memory(socket);
    else if (status < 0)
        client_expel(client, "it sent a message that is malformed or too large");
    if (status == 0)
        dispose_of_rest(client, &message);
    /* A report is costly, so it ends the client's turn. */
    bool more = status == 0 && may_read(socket) &&
                ((const Ctl__Call *)message.body)->body_case != CTL__CALL__BODY_REPORT;
    node_unlock(client->node);
    if (status == 0)
        message_free(&message);
    return more;
}

static void handle_event(evutil_socket_t fd, short what, void *argument)
{
    struct client_socket *socket = argument;
    struct node *node = socket->client->node;
    if (fd == socket->pidfd)
        socket->ended = true;
    else if (what & EV_READ)
        for (int i = 0; i < CALLS_EACH_TURN && read_call(socket); i++)
            ;
    node_lock(node);
    attend(&socket->attending);
    node_unlock(node);
}

/* A forked child keeps the socket open, so the process itself is watched too. */
static int open_pidfd(int fd, pid_t pid)
{
    int pidfd;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERPIDFD, &pidfd, &(socklen_t){sizeof(pidfd)}) == 0)
        return pidfd;
    return pid > 0 ? (int)syscall(SYS_pidfd_open, pid, 0) : -1;
}

void socket_serve(struct node *node, int fd, struct listening *arrived_on)
{
    struct ucred peer;
    struct client_socket *socket = calloc(1, sizeof(*socket));
    if (!socket || getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof(peer)}) < 0) {
        free(socket);
        node_lock(node);
        dispose_of_connection(node, NULL, fd);
        node_unlock(node);
        return;
    }
    /* Otherwise a read would drop such a byte, and close its descriptors on this thread. */
    setsockopt(fd, SOL_SOCKET, SO_OOBINLINE, &(int){1}, sizeof(int));
    socket->fd = fd;
    socket->reader.discard = dispose_of_stray;
    socket->pause.fire = end_pause;
    socket->pidfd = open_pidfd(fd, peer.pid);
    list_init(&socket->sending);
    list_init(&socket->outbox);
    task_init(&socket->attending, attend);
    socket->readable = event_new(node->events, fd, EV_READ | EV_PERSIST, handle_event, socket);
    socket->writable = event_new(node->events, fd, EV_WRITE | EV_PERSIST, handle_event, socket);
    if (socket->pidfd >= 0)
        socket->death = event_new(node->events, socket->pidfd, EV_READ | EV_PERSIST, handle_event, socket);

    node_lock(node);
    bool watched = socket->readable && socket->writable && (socket->pidfd < 0 || socket->death);
    struct client *client = watched ? client_new(node, arrived_on, peer.pid, peer.uid) : NULL;
    if (client) {
        socket->client = client_ref(client);
        client->socket = socket;
        attend(&socket->attending);
    } else {
        free_socket(node, socket);
    }
    node_unlock(node);
}

static bool enqueue(struct client *client, const Ctl__Reply *reply, const int *fds, size_t fd_count)
{
    struct outgoing *message = outgoing_new(&reply->base, fds, fd_count);
    if (message) {
        list_append(&client->socket->outbox, &message->link);
        socket_resume(client);
    }
    return message;
}

void socket_send(struct client *client, const Ctl__Reply *reply, const int *fds, size_t fd_count)
{
    if (client->socket && !enqueue(client, reply, fds, fd_count))
        client_expel(client, "the daemon has no memory or descriptors for a reply");
}

int socket_pidfd(const struct client *client)
{
    return client->socket ? client->socket->pidfd : -1;
}

void socket_resume(struct client *client)
{
    if (client->socket)
        control_post(client->node, &client->socket->attending);
}

bool socket_hang_up(struct client *client, const Ctl__Reply *last_words)
{
    if (!client->socket)
        return true;
    return client->socket->hanging_up = enqueue(client, last_words, NULL, 0);
}
