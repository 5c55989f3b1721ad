/* Opening and closing a port, and stating it to each daemon. */
#include "client-lib/pairs/port.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client-lib/pairs/restate.h"
#include "proto/shm.h"

#define INTRODUCTION_PATIENCE (2 * SECOND) /* of a port that closes */

/* With the mutex. The port takes up the new line when the daemon first speaks on it. */
static int state_port(struct port *port, struct call *pending)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return fail_system(errno, "create an endpoint's socket");
    port_drop_fd(port, &port->next_line);
    port->next_line = ends[0];
    Ctl__OpenPort body = CTL__OPEN_PORT__INIT;
    body.version = PAIR_VERSION;
    body.secret = (ProtobufCBinaryData){sizeof(port->secret), port->secret};
    Ctl__Call call = CALL_OF(OPEN_PORT, open_port, &body);
    int fds[] = {port->memory, ends[1]};
    int status =
        epoll_ctl(port->events.fd, EPOLL_CTL_ADD, ends[0], &(struct epoll_event){.events = EPOLLIN}) < 0
            ? fail_system(errno, "watch an endpoint's socket")
            : call_start(port->client, &call, fds, ARRAY_SIZE(fds), pending);
    close(ends[1]);
    return status;
}

int ports_restate(gpurdma_client *client)
{
    list_for_each (struct port, port, &client->ports, in_client) {
        int status = state_port(port, NULL);
        if (status != 0)
            return status;
    }
    return 0;
}

static int take_address(struct port *port, const struct message *reply)
{
    if (!reply->body)
        return CALL_INTERRUPTED;
    int status = reply_status(reply_body(reply));
    if (status < 0)
        return status;
    const ProtobufCBinaryData *address = &reply_body(reply)->port_address;
    if (address->len != sizeof(port->address))
        return fail_bad_reply();
    memcpy(&port->address, address->data, sizeof(port->address));
    return 0;
}

static int state_first(gpurdma_client *client, void *argument, bool online)
{
    (void)online;
    struct port *port = argument;
    struct call call = {0};
    pthread_mutex_lock(&client->mutex);
    int status = state_port(port, &call);
    while (status == 0 && !call.ended)
        pthread_cond_wait(&client->changed, &client->mutex);
    if (status == 0)
        status = take_address(port, &call.reply);
    if (status == 0)
        list_append(&client->ports, &port->in_client);
    pthread_mutex_unlock(&client->mutex);
    if (call.reply.body)
        message_free(&call.reply);
    return status;
}

static int make_resources(struct port *port)
{
    port->memory = shm_create("gpurdma-port", PORT_BYTES);
    if (port->memory < 0)
        return fail_system(-port->memory, "create an endpoint's memory");
    if (!(port->words = shm_map(port->memory, 0, PAIR_WORDS_BYTES)))
        return fail_system(errno, "map an endpoint's memory");
    port->events.fd = epoll_create1(EPOLL_CLOEXEC);
    return port->events.fd < 0 ? fail_system(errno, "create an epoll descriptor") : 0;
}

static void port_free(struct port *port)
{
    pthread_mutex_lock(&port->client->mutex);
    list_remove(&port->in_client);
    pthread_mutex_unlock(&port->client->mutex);
    port_drop_fd(port, &port->line);
    port_drop_fd(port, &port->next_line);
    if (port->events.fd >= 0)
        close(port->events.fd);
    if (port->words)
        munmap(port->words, PAIR_WORDS_BYTES);
    if (port->memory >= 0)
        close(port->memory);
    free(port->slots);
    free(port);
}

static int start_watching(struct port *port)
{
    progress_lock(port->progress);
    int status = progress_watch(port->progress, &port->events);
    if (status == 0)
        port_look(port);
    progress_unlock(port->progress);
    return status;
}

int port_open(gpurdma_client *client, struct port **port)
{
    int status = progress_start(client);
    if (status < 0)
        return status;
    struct port *made = malloc(sizeof(*made));
    if (!made)
        return fail_memory();
    *made = (struct port){.client = client, .progress = &client->progress, .events.fd = -1};
    list_init(&made->watched);
    list_init(&made->pairs);
    list_init(&made->asking);
    list_init(&made->in_client);
    line_init(made);
    random_fill(made->secret, sizeof(made->secret));
    status = make_resources(made);
    if (status == 0)
        status = link_run(client, 0, state_first, made);
    if (status == 0)
        status = start_watching(made);
    if (status != 0) {
        port_free(made);
        return status;
    }
    *port = made;
    return 0;
}

static bool awaits_introduction(struct port *port)
{
    port_look(port);
    list_for_each (struct pair_state, state, &port->asking, in_asking)
        if (state->pair.out.told)
            return port->line >= 0;
    return false;
}

void port_close(struct port *port)
{
    progress_lock(port->progress);
    for (uint64_t end = clock_now() + INTRODUCTION_PATIENCE;
         awaits_introduction(port) && clock_now() < end;) {
        progress_unlock(port->progress);
        poll(&(struct pollfd){.fd = port->events.fd, .events = POLLIN}, 1, 1);
        progress_lock(port->progress);
    }
    shared_publish(&port->words->closed, 1);
    progress_unwatch(port->progress, &port->events);
    alarm_clear(port->progress, &port->retry);
    list_for_each (struct pair_state, state, &port->pairs, in_port)
        pair_free(state);
    progress_unlock(port->progress);
    port_free(port);
}

const struct gpurdma_address *port_address(const struct port *port)
{
    return &port->given;
}
