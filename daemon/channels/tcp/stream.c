#include "daemon/channels/tcp/stream.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

int tcp_fill_iovecs(struct iovec *iovecs, int capacity, const uint8_t *base, struct cursor *cursor,
                    uint64_t *bytes)
{
    int count = 0;
    uint64_t filled = 0, offset, length;
    while (count < capacity && filled < *bytes && (length = cursor_next(cursor, *bytes - filled, &offset))) {
        iovecs[count++] = (struct iovec){(void *)(base + offset), length};
        filled += length;
    }
    *bytes = filled;
    return count;
}

void tcp_set_blocked(struct tcp_stream *stream, bool blocked)
{
    stream->sender.blocked = blocked;
    if (stream->carrier)
        carrier_watch(stream);
    else
        engine_watch(stream->node, &stream->watch, tcp_wanted_events(stream));
}

void tcp_break(struct tcp_stream *stream, const char *why)
{
    if (!stream->destroyed)
        lane_break(stream->connection.lane, why);
}

static void handle_events(struct watch *watch, uint32_t events)
{
    struct tcp_stream *stream = container_of(watch, struct tcp_stream, watch);
    if (events & EPOLLOUT && stream->sender.blocked) {
        tcp_set_blocked(stream, false);
        tcp_flush_soon(stream);
    }
    const char *problem = events & ~(uint32_t)EPOLLOUT ? tcp_receive(stream) : NULL;
    if (problem)
        tcp_break(stream, problem);
}

static bool look_for_input(struct watch *watch)
{
    struct tcp_stream *stream = container_of(watch, struct tcp_stream, watch);
    const char *problem = tcp_receive(stream);
    bool heard = problem || stream->heard_at == stream->node->now;
    if (problem)
        tcp_break(stream, problem);
    return heard;
}

static void free_parts(struct tcp_stream *stream)
{
    tcp_sender_free(stream);
    tcp_receiver_free(stream);
}

static void destroy(struct connection *connection)
{
    struct tcp_stream *stream = container_of(connection, struct tcp_stream, connection);
    bool ours_to_free = !stream->carrier || carrier_let_go(stream);
    stream->destroyed = true;
    engine_unwatch(stream->node, &stream->watch);
    timer_clear(stream->node, &stream->pulse.timer);
    /* Disconnecting resets at once and drops what is queued, which may be a client's own pages. Closing would
     * not while a child that is about to exec shares the descriptor. */
    (void)connect(stream->watch.fd, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr));
    close(stream->watch.fd);
    free_parts(stream);
    if (ours_to_free)
        free(stream);
}

static const struct connection_ops tcp_ops = {tcp_send_frame, tcp_start, destroy};

void tcp_tune(int fd)
{
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    /* If this process dies, nothing more is sent from its clients' pages. */
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1}, sizeof(struct linger));
}

static bool is_loopback(const union endpoint *endpoint)
{
    const struct in6_addr *v6 = &endpoint->v6.sin6_addr;
    if (endpoint->any.sa_family == AF_INET6 && !IN6_IS_ADDR_V4MAPPED(v6))
        return IN6_IS_ADDR_LOOPBACK(v6);
    uint32_t v4 = endpoint->any.sa_family == AF_INET ? endpoint->v4.sin_addr.s_addr : v6->s6_addr32[3];
    return ntohl(v4) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

/* Within one kernel nothing is ever congested, and a pacing algorithm such as BBR only costs time. */
void tcp_tune_for(int fd, const union endpoint *endpoint)
{
    if (is_loopback(endpoint))
        setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", strlen("reno"));
}

static void keep_alive(int fd, uint64_t peer_timeout)
{
    int seconds = (int)(peer_timeout / SECOND) + 1;
    setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &(int){2 * seconds}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPINTVL, &(int){seconds / 3 + 1}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPCNT, &(int){3}, sizeof(int));
}

static struct tcp_stream *stream_new(struct node *node, int fd, const struct tcp_keys *keys)
{
    struct tcp_stream *stream = malloc(sizeof(*stream));
    if (!stream)
        return NULL;
    *stream = (struct tcp_stream){
        .connection.ops = &tcp_ops, .node = node, .watch = {fd, handle_events, look_for_input}};
    list_init(&stream->in_carrier);
    list_init(&stream->in_flushes);
    tcp_pulse_init(stream);
    tcp_sender_init(stream);
    if ((!keys || (cipher_open(&stream->sender.cipher, keys->sending, true) &&
                   cipher_open(&stream->receiver.cipher, keys->receiving, false))) &&
        engine_watch(node, &stream->watch, EPOLLIN) == 0)
        return stream;
    free_parts(stream);
    free(stream);
    return NULL;
}

int tcp_adopt(struct lane *lane, int fd, const struct tcp_keys *keys)
{
    struct tcp_stream *stream = stream_new(lane->link->node, fd, keys);
    if (!stream) {
        close(fd);
        /* The peer may have been told already that the old connection is gone. */
        lane_break(lane, "out of memory");
        return -ENOMEM;
    }
    keep_alive(fd, stream->node->options.peer_timeout);
    union endpoint own = endpoint_of_socket(fd);
    tcp_tune_for(fd, &own); /* for one that came to a wildcard address */
    /* The bands of the usual queueing disciplines: bulk, best effort, interactive. */
    static const int bands[PRIORITY_COUNT] = {2, 0, 6};
    setsockopt(fd, SOL_SOCKET, SO_PRIORITY, &bands[lane->priority], sizeof(int));
    lane_attach(lane, &stream->connection);
    lane->encrypted = keys;
    lane_set_up(lane);
    return 0;
}
