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

static void handle_events(struct watch *watch, uint32_t events)
{
    struct tcp_stream *stream = container_of(watch, struct tcp_stream, watch);
    if (events & EPOLLOUT && stream->sender.blocked) {
        stream->sender.blocked = false;
        engine_watch(stream->node, watch, EPOLLIN);
        engine_defer(stream->node, &stream->sender.flushing);
    }
    const char *problem = events & ~(uint32_t)EPOLLOUT ? tcp_receive(stream) : NULL;
    if (problem)
        lane_break(stream->connection.lane, problem);
}

static bool look_for_input(struct watch *watch)
{
    struct tcp_stream *stream = container_of(watch, struct tcp_stream, watch);
    const char *problem = tcp_receive(stream);
    bool heard = problem || stream->heard_at == stream->node->now;
    if (problem)
        lane_break(stream->connection.lane, problem);
    return heard;
}

static void beat(struct timer *timer)
{
    struct tcp_stream *stream = container_of(timer, struct tcp_stream, heartbeat);
    struct node *node = stream->node;
    uint64_t silence_limit = node->options.peer_timeout / 10 * 8;
    /* It may be this process that was stopped, so look before blaming the peer. */
    const char *problem = node->now - stream->heard_at > silence_limit ? tcp_receive(stream) : NULL;
    if (problem || node->now - stream->heard_at > silence_limit) {
        lane_break(stream->connection.lane, problem ? problem : "the peer is silent");
        return;
    }
    if (!stream->sender.spoke)
        tcp_send_frame(&stream->connection, &(struct frame){FRAME_PING, .length = sizeof(struct frame)});
    stream->sender.spoke = false;
    tcp_close_idle_pipe(stream);
    timer_set(node, timer, node->now + node->options.peer_timeout / 10);
}

static void destroy(struct connection *connection)
{
    struct tcp_stream *stream = container_of(connection, struct tcp_stream, connection);
    engine_unwatch(stream->node, &stream->watch);
    timer_clear(stream->node, &stream->heartbeat);
    /* Disconnecting resets at once and drops what is queued, which may be a client's own pages. Closing would
     * not while a child that is about to exec shares the descriptor. */
    (void)connect(stream->watch.fd, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr));
    close(stream->watch.fd);
    tcp_sender_free(stream);
    tcp_receiver_free(stream);
    free(stream);
}

static const struct connection_ops tcp_ops = {tcp_send_frame, tcp_start, destroy};

void tcp_tune(int fd)
{
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    /* If this process dies, nothing more is sent from its clients' pages. */
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1}, sizeof(struct linger));
}

/* Within one kernel nothing is ever congested, and a pacing algorithm such as BBR only costs time. */
static void tune_for_loopback(int fd)
{
    struct sockaddr_in6 peer = {0};
    if (getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){sizeof(peer)}) < 0)
        return;
    const struct in6_addr *v6 = &peer.sin6_addr;
    uint32_t v4 = peer.sin6_family == AF_INET ? ((struct sockaddr_in *)&peer)->sin_addr.s_addr
                  : IN6_IS_ADDR_V4MAPPED(v6)  ? v6->s6_addr32[3]
                                              : 0;
    if (ntohl(v4) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET ||
        (peer.sin6_family == AF_INET6 && IN6_IS_ADDR_LOOPBACK(v6)))
        setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", strlen("reno"));
}

int tcp_adopt(struct lane *lane, int fd)
{
    struct node *node = lane->link->node;
    struct tcp_stream *stream = calloc(1, sizeof(*stream));
    if (stream) {
        stream->watch = (struct watch){fd, handle_events, look_for_input};
        stream->receiver.frame = malloc(FRAME_LENGTH_MAX);
    }
    if (!stream || !stream->receiver.frame || engine_watch(node, &stream->watch, EPOLLIN) < 0) {
        free(stream ? stream->receiver.frame : NULL);
        free(stream);
        close(fd);
        /* The peer may have been told already that the old connection is gone. */
        lane_break(lane, "out of memory");
        return -ENOMEM;
    }
    stream->connection.ops = &tcp_ops;
    stream->node = node;
    stream->heard_at = node->now;
    stream->heartbeat.fire = beat;
    timer_set(node, &stream->heartbeat, node->now + node->options.peer_timeout / 10);
    tcp_sender_init(stream);
    tune_for_loopback(fd);
    /* The bands of the usual queueing disciplines: bulk, best effort, interactive. */
    static const int bands[PRIORITY_COUNT] = {2, 0, 6};
    setsockopt(fd, SOL_SOCKET, SO_PRIORITY, &bands[lane->priority], sizeof(int));
    lane_attach(lane, &stream->connection);
    lane_set_up(lane);
    return 0;
}
