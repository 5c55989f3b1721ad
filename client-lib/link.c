/* The control thread. It alone changes the link's state, so it reads that without the mutex. */
#include "client-lib/link.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "client-lib/client.h"
#include "client-lib/device/device.h"
#include "client-lib/greeting.h"
#include "client-lib/outage.h"
#include "client-lib/restate.h"

#define OPEN_TIMEOUT_S 10
#define STALL_TIME SECOND /* how long callers wait for a silent successor before they fail */
#define RETRY_MS_MIN 2
#define RETRY_MS_MAX 100

static bool is_closing(gpurdma_client *client)
{
    pthread_mutex_lock(&client->mutex);
    bool closing = client->link.closing;
    pthread_mutex_unlock(&client->mutex);
    return closing;
}

static void exclude_operations(gpurdma_client *client)
{
    pthread_mutex_lock(&client->mutex);
    client->link.busy = true;
    while (client->link.operations > 0)
        pthread_cond_wait(&client->changed, &client->mutex);
    pthread_mutex_unlock(&client->mutex);
}

static void await_lifelines(const struct link *link)
{
    for (size_t i = 0; i < ARRAY_SIZE(link->lifelines); i++) {
        struct pollfd polled = {.fd = link->lifelines[i], .events = POLLIN};
        while (polled.fd >= 0 && poll(&polled, 1, -1) <= 0)
            continue;
    }
}

static void close_lifelines(struct link *link)
{
    for (size_t i = 0; i < ARRAY_SIZE(link->lifelines); i++) {
        if (link->lifelines[i] >= 0)
            close(link->lifelines[i]);
        link->lifelines[i] = -1;
    }
}

/* A living daemon's lifelines never fire, so it is made to say goodbye. */
static void await_end(gpurdma_client *client)
{
    struct connection *connection = &client->link.connection;
    shutdown(connection->socket, SHUT_WR);
    while (!connection->ended)
        connection_pump(client, -1);
}

/* Ends the connection, and returns once nothing that it started touches the client's memory. */
static void disconnect(gpurdma_client *client, bool closed)
{
    struct link *link = &client->link;
    bool welcomed = link->lifelines[0] >= 0;
    if (welcomed && !closed)
        await_end(client);
    shutdown(link->connection.socket, SHUT_RDWR); /* a forked child may hold the socket open */
    exclude_operations(client);
    if (!closed && !link->connection.said_goodbye)
        await_lifelines(link);
    staged_stop(&client->staged);
}

static void settle(gpurdma_client *client)
{
    struct link *link = &client->link;
    disconnect(client, false);

    pthread_mutex_lock(&client->mutex);
    if (link->connection.said_goodbye && link->state != LINK_DOWN) {
        link->state = LINK_PARKED;
        link->parked_until = clock_now() + link->connection.wait_ms * MILLISECOND;
    }
    /* A daemon that is lost while being restated to has seen no request, so they stay as they are. */
    bool crashed = link->state == LINK_UP;
    if (crashed)
        link->state = LINK_DOWN;
    outage_begin(&client->requests, crashed);
    if (crashed || (client->devices_are_served && !link->connection.said_goodbye))
        devices_fail(client, CAUSE_DAEMON_LOST);
    client->devices_are_served = false;
    close_lifelines(link);
    connection_reset(&link->connection);
    link->busy = false;
    pthread_cond_broadcast(&client->changed);
    pthread_mutex_unlock(&client->mutex);
    if (crashed)
        progress_lose_daemon(&client->progress);
}

/* While parked, no daemon watches the clock. */
static void watch_clock(gpurdma_client *client)
{
    struct link *link = &client->link;
    if (link->state != LINK_PARKED)
        return;
    outage_expire(&client->requests);
    if (clock_now() < link->parked_until)
        return;
    pthread_mutex_lock(&client->mutex);
    link->state = LINK_DOWN;
    outage_give_up(&client->requests);
    devices_fail(client, CAUSE_DAEMON_LOST);
    pthread_cond_broadcast(&client->changed);
    pthread_mutex_unlock(&client->mutex);
    progress_lose_daemon(&client->progress);
}

static void report_stall(gpurdma_client *client)
{
    struct link *link = &client->link;
    pthread_mutex_lock(&client->mutex);
    link->stalled = true;
    snprintf(link->refusal, sizeof(link->refusal), "nothing answers on %s; check gpurdmad", link->path);
    pthread_cond_broadcast(&client->changed);
    pthread_mutex_unlock(&client->mutex);
}

/* A silent daemon is not hung up on: it has the rings, and might use them later, beside its successor. */
static void await_welcome(gpurdma_client *client, const struct call *hello)
{
    struct link *link = &client->link;
    uint64_t began = clock_now();
    while (!hello->ended && !is_closing(client)) {
        connection_pump(client, link->state == LINK_PARKED ? RETRY_MS_MIN
                                : link->stalled            ? -1
                                                           : RETRY_MS_MAX);
        if (hello->ended)
            break;
        watch_clock(client);
        if (!link->stalled && clock_now() - began > STALL_TIME)
            report_stall(client);
    }
}

static int rejoin(gpurdma_client *client)
{
    struct call hello;
    int status = greeting_send(client, true, &hello);
    if (status != 0)
        return status;
    await_welcome(client, &hello);
    status = greeting_accept(client, &hello);
    if (status == 0) {
        exclude_operations(client);
        status = restate(client);
    }
    if (status != 0)
        settle(client);
    return status;
}

static void attempt(gpurdma_client *client)
{
    struct link *link = &client->link;
    pthread_mutex_lock(&client->mutex);
    link->attempts_begun++;
    pthread_mutex_unlock(&client->mutex);

    int status = link->kicked
                     ? fail(-ECONNREFUSED, "an operator has kicked this client; close it, and ask why")
                     : rejoin(client);

    pthread_mutex_lock(&client->mutex);
    bool explained = status != 0 && status != CALL_INTERRUPTED;
    snprintf(link->refusal, sizeof(link->refusal), "%s", explained ? gpurdma_last_error() : "");
    link->attempts_ended++;
    link->stalled = false;
    pthread_cond_broadcast(&client->changed);
    pthread_mutex_unlock(&client->mutex);
}

static void rest(gpurdma_client *client, int milliseconds)
{
    struct link *link = &client->link;
    pthread_mutex_lock(&client->mutex);
    bool urged = link->closing || link->attempts_wanted > link->attempts_begun;
    pthread_mutex_unlock(&client->mutex);
    if (!urged)
        connection_pump(client, milliseconds);
}

/* Returns false if the client is closed first. */
static bool reconnect(gpurdma_client *client)
{
    struct link *link = &client->link;
    for (int delay = RETRY_MS_MIN; link->state != LINK_UP;) {
        watch_clock(client);
        rest(client, delay);
        if (is_closing(client))
            return false;
        attempt(client);
        if (link->state == LINK_DOWN)
            delay = MIN(2 * delay, RETRY_MS_MAX);
    }
    return true;
}

static void take_leave(gpurdma_client *client)
{
    struct connection *connection = &client->link.connection;
    Ctl__Close body = CTL__CLOSE__INIT;
    Ctl__Call call = CALL_OF(CLOSE, close, &body);
    pthread_mutex_lock(&client->mutex);
    connection->pumped_by_caller = true;
    pthread_mutex_unlock(&client->mutex);
    disconnect(client, call_daemon(client, &call, NULL, 0, NULL) == 0);
}

static void *control_thread(void *argument)
{
    gpurdma_client *client = argument;
    do {
        while (!client->link.connection.ended) {
            if (is_closing(client)) {
                take_leave(client);
                return NULL;
            }
            connection_pump(client, -1);
        }
        settle(client);
    } while (reconnect(client));
    return NULL;
}

void link_init(struct link *link)
{
    link->lifelines[0] = link->lifelines[1] = -1;
    link->connection.socket = link->connection.wake = -1;
    list_init(&link->connection.calls);
    list_init(&link->connection.outgoing);
}

static int join(gpurdma_client *client)
{
    struct call hello;
    int status = greeting_send(client, false, &hello);
    if (status != 0)
        return status;
    for (uint64_t deadline = clock_now() + OPEN_TIMEOUT_S * SECOND; !hello.ended;) {
        if (clock_now() >= deadline)
            return fail(-ETIMEDOUT, "the daemon at %s has not answered in %d s; check that it is not stopped",
                        client->link.path, OPEN_TIMEOUT_S);
        connection_pump(client, RETRY_MS_MAX);
    }
    return greeting_accept(client, &hello);
}

/* Reconnecting must find the same socket after a chdir, unless the whole path would be too long for one. */
static char *stable_path(const char *path)
{
    char folder[sizeof(((struct sockaddr_un *)NULL)->sun_path)], *whole;
    if (path[0] == '/' || !getcwd(folder, sizeof(folder)) ||
        strlen(folder) + strlen(path) + 2 > sizeof(folder))
        return strdup(path);
    return asprintf(&whole, "%s/%s", folder, path) < 0 ? NULL : whole;
}

int link_open(gpurdma_client *client, const char *path, const char *job)
{
    struct link *link = &client->link;
    snprintf(link->job, sizeof(link->job), "%s", job);
    link->path = stable_path(path);
    if (!link->path)
        return fail_memory();
    link->connection.wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (link->connection.wake < 0)
        return fail_system(errno, "create an eventfd");
    int status = join(client);
    if (status != 0)
        return status;
    link->connection.pumped_by_caller = false;
    return thread_start(&link->thread, "gpurdma-control", control_thread, client);
}

void link_close(gpurdma_client *client)
{
    pthread_mutex_lock(&client->mutex);
    client->link.closing = true;
    eventfd_write(client->link.connection.wake, 1);
    pthread_mutex_unlock(&client->mutex);
    pthread_join(client->link.thread, NULL);
}

void link_free(struct link *link)
{
    close_lifelines(link);
    connection_reset(&link->connection);
    if (link->connection.wake >= 0)
        close(link->connection.wake);
    free(link->path);
}
