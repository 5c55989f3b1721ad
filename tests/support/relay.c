#include "tests/support/relay.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/pattern.h"

#define CONNECTIONS_MAX 128

/* A socket, and the bytes read from it that the other end has not taken yet. */
struct end {
    int socket;
    size_t sent, size;
    uint8_t bytes[64 * 1024];
};

struct connection {
    struct end ends[2];
    uint64_t allowance; /* bytes until it is cut */
};

struct relay {
    const char *address;
    int listener, wake;
    pthread_t thread;
    pthread_mutex_t lock; /* over all that follows */
    bool stopping;
    uint16_t target_port;
    uint64_t cut_every, stall_at, random;
    void (*tap)(void *context, uint8_t *bytes, size_t size);
    void *tap_context;
    struct relay_state state;
    struct connection *connections[CONNECTIONS_MAX];
};

static struct sockaddr_in loopback(uint16_t port)
{
    return (struct sockaddr_in){
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
}

static uint64_t next_allowance(struct relay *relay)
{
    uint64_t most = relay->cut_every;
    return most ? most - random_next(&relay->random) % (most / 2 + 1) : UINT64_MAX;
}

static void drop(struct relay *relay, size_t index, bool cut)
{
    struct connection *connection = relay->connections[index];
    struct linger reset = {.l_onoff = cut};
    for (int side = 0; side < 2; side++) {
        setsockopt(connection->ends[side].socket, SOL_SOCKET, SO_LINGER, &reset, sizeof(reset));
        close(connection->ends[side].socket);
    }
    free(connection);
    relay->connections[index] = NULL;
    relay->state.cuts += cut;
}

static void admit(struct relay *relay)
{
    int sockets[2] = {accept4(relay->listener, NULL, NULL, SOCK_CLOEXEC), -1};
    if (sockets[0] < 0)
        return;
    struct sockaddr_in target = loopback(relay->target_port);
    sockets[1] = must_sys(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (!relay->target_port || connect(sockets[1], (struct sockaddr *)&target, sizeof(target)) < 0) {
        close(sockets[0]);
        close(sockets[1]);
        return;
    }
    size_t index = 0;
    while (relay->connections[index])
        require(++index < CONNECTIONS_MAX);
    struct connection *connection = relay->connections[index] = must_alloc(sizeof(*connection));
    connection->allowance = next_allowance(relay);
    for (int side = 0; side < 2; side++) {
        connection->ends[side].socket = sockets[side];
        setsockopt(sockets[side], IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    }
    relay->state.accepted++;
}

/* Returns false once the connection has ended. */
static bool pump(struct relay *relay, struct connection *connection, int side)
{
    struct end *from = &connection->ends[side];
    if (from->sent == from->size) {
        ssize_t got = recv(from->socket, from->bytes, sizeof(from->bytes), MSG_DONTWAIT);
        if (got <= 0)
            return got < 0 && errno == EAGAIN;
        if (relay->tap)
            relay->tap(relay->tap_context, from->bytes, got);
        from->size = got;
        from->sent = 0;
    }
    size_t size = MIN(from->size - from->sent, connection->allowance);
    ssize_t sent =
        send(connection->ends[!side].socket, from->bytes + from->sent, size, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0)
        return errno == EAGAIN;
    from->sent += sent;
    connection->allowance -= sent;
    relay->state.bytes += sent;
    relay->state.stalled = relay->state.bytes >= relay->stall_at;
    return connection->allowance > 0;
}

static void pump_all(struct relay *relay)
{
    for (size_t i = 0; i < CONNECTIONS_MAX; i++)
        for (int side = 0; side < 2 && relay->connections[i] && !relay->state.stalled; side++)
            if (!pump(relay, relay->connections[i], side))
                drop(relay, i, relay->connections[i]->allowance == 0);
}

static size_t list_waits(const struct relay *relay, struct pollfd *waits)
{
    size_t count = 0;
    waits[count++] = (struct pollfd){.fd = relay->wake, .events = POLLIN};
    waits[count++] = (struct pollfd){.fd = relay->listener, .events = POLLIN};
    for (size_t i = 0; i < CONNECTIONS_MAX && !relay->state.stalled; i++) {
        for (int side = 0; side < 2 && relay->connections[i]; side++) {
            const struct end *ends = relay->connections[i]->ends;
            bool holding = ends[side].sent < ends[side].size;
            waits[count++] = (struct pollfd){.fd = ends[holding ? !side : side].socket,
                                             .events = holding ? POLLOUT : POLLIN};
        }
    }
    return count;
}

static void *serve(void *argument)
{
    struct relay *relay = argument;
    struct pollfd waits[2 + 2 * CONNECTIONS_MAX];
    eventfd_t wakes;
    pthread_mutex_lock(&relay->lock);
    while (!relay->stopping) {
        size_t count = list_waits(relay, waits);
        pthread_mutex_unlock(&relay->lock);
        poll(waits, count, -1);
        pthread_mutex_lock(&relay->lock);
        if (waits[0].revents)
            eventfd_read(relay->wake, &wakes);
        if (waits[1].revents)
            admit(relay);
        pump_all(relay);
    }
    pthread_mutex_unlock(&relay->lock);
    return NULL;
}

static void unlock_and_wake(struct relay *relay)
{
    pthread_mutex_unlock(&relay->lock);
    eventfd_write(relay->wake, 1);
}

static void stop(void *object)
{
    struct relay *relay = object;
    pthread_mutex_lock(&relay->lock);
    relay->stopping = true;
    unlock_and_wake(relay);
    pthread_join(relay->thread, NULL);
    relay_cut(relay);
    close(relay->listener);
    close(relay->wake);
}

struct relay *relay_start(void)
{
    struct relay *relay = scoped_alloc(sizeof(*relay));
    struct sockaddr_in address = loopback(0);
    socklen_t length = sizeof(address);
    relay->stall_at = UINT64_MAX;
    relay->wake = must_sys(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    relay->listener = must_sys(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    must_sys(bind(relay->listener, (struct sockaddr *)&address, length));
    must_sys(listen(relay->listener, CONNECTIONS_MAX));
    must_sys(getsockname(relay->listener, (struct sockaddr *)&address, &length));
    relay->address = scoped_text("127.0.0.1:%u", ntohs(address.sin_port));
    pthread_mutex_init(&relay->lock, NULL);
    require(pthread_create(&relay->thread, NULL, serve, relay) == 0);
    return cleanup_add(stop, relay);
}

const char *relay_address(const struct relay *relay)
{
    return relay->address;
}

void relay_forward_to(struct relay *relay, const char *address)
{
    static const char host[] = "127.0.0.1:";
    require(strncmp(address, host, strlen(host)) == 0);
    pthread_mutex_lock(&relay->lock);
    relay->target_port = strtoul(address + strlen(host), NULL, 10);
    unlock_and_wake(relay);
}

struct daemon *daemon_start_behind(struct relay *relay, const struct daemon_options *options)
{
    struct daemon_options behind = options ? *options : (struct daemon_options){0};
    behind.listen = "127.0.0.1:0";
    behind.advertise = relay->address;
    struct daemon *daemon = daemon_start(&behind);
    relay_forward_to(relay, daemon->address);
    return daemon;
}

void relay_tap(struct relay *relay, void (*tap)(void *context, uint8_t *bytes, size_t size), void *context)
{
    pthread_mutex_lock(&relay->lock);
    relay->tap = tap;
    relay->tap_context = context;
    unlock_and_wake(relay);
}

unsigned relay_cut(struct relay *relay)
{
    pthread_mutex_lock(&relay->lock);
    unsigned before = relay->state.cuts;
    for (size_t i = 0; i < CONNECTIONS_MAX; i++)
        if (relay->connections[i])
            drop(relay, i, true);
    unsigned count = relay->state.cuts - before;
    unlock_and_wake(relay);
    return count;
}

void relay_cut_every(struct relay *relay, uint64_t bytes)
{
    pthread_mutex_lock(&relay->lock);
    relay->cut_every = bytes;
    for (size_t i = 0; i < CONNECTIONS_MAX; i++)
        if (relay->connections[i])
            relay->connections[i]->allowance = next_allowance(relay);
    unlock_and_wake(relay);
}

void relay_stall(struct relay *relay, bool stalled)
{
    pthread_mutex_lock(&relay->lock);
    relay->state.stalled = stalled;
    relay->stall_at = UINT64_MAX;
    unlock_and_wake(relay);
}

void relay_stall_after(struct relay *relay, uint64_t bytes)
{
    pthread_mutex_lock(&relay->lock);
    relay->stall_at = relay->state.bytes + bytes;
    unlock_and_wake(relay);
}

struct relay_state relay_state(struct relay *relay)
{
    pthread_mutex_lock(&relay->lock);
    struct relay_state state = relay->state;
    pthread_mutex_unlock(&relay->lock);
    return state;
}
