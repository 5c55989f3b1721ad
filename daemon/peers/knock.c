#include "daemon/peers/knock.h"

#include <errno.h>
#include <unistd.h>

#include "daemon/channels/tcp/tcp.h"
#include "daemon/peers/alarm.h"
#include "daemon/rails/nics.h"

int receive_exactly(int fd, void *bytes, size_t size, size_t *received)
{
    while (*received < size) {
        ssize_t count = recv(fd, (char *)bytes + *received, size - *received, 0);
        if (count <= 0)
            return count == 0 ? -ECONNRESET : -errno;
        *received += count;
    }
    return 0;
}

int send_opening(int fd, const void *bytes, size_t size)
{
    ssize_t count = send(fd, bytes, size, MSG_NOSIGNAL);
    if (count < 0)
        return -errno;
    return (size_t)count == size ? 0 : -ENOBUFS;
}

static bool is_data(const struct knock *knock)
{
    return knock->opening.preamble.purpose == PURPOSE_DATA;
}

void knock_cancel(struct knock *knock)
{
    if (!knock->event)
        return;
    int fd = event_get_fd(knock->event);
    event_drop(&knock->event);
    close(fd);
}

static void fail(struct knock *knock, int status)
{
    knock_cancel(knock);
    knock->done(knock, status);
}

static void on_answer(int fd, short what, void *context)
{
    (void)what;
    struct knock *knock = context;
    size_t size = is_data(knock) ? sizeof(knock->answer.ticket) : sizeof(knock->answer.preamble);
    int status = receive_exactly(fd, &knock->answer, size, &knock->received);
    if (status == 0) {
        event_drop(&knock->event);
        knock->done(knock, fd);
    } else if (status != -EAGAIN) {
        fail(knock, status);
    }
}

/* A port that nobody listens on can be picked as the local one, and TCP then connects the socket to itself.
 */
static bool is_connected_to_itself(int fd)
{
    union endpoint near = {0}, far = {0};
    socklen_t near_size = sizeof(near), far_size = sizeof(far);
    return getsockname(fd, &near.any, &near_size) == 0 && getpeername(fd, &far.any, &far_size) == 0 &&
           memcmp(&near.any, &far.any, near_size) == 0;
}

static void on_connected(int fd, short what, void *context)
{
    (void)what;
    struct knock *knock = context;
    size_t size = is_data(knock) ? sizeof(knock->opening) : sizeof(knock->opening.preamble);
    /* If connecting failed, sending tells why. */
    int status = is_connected_to_itself(fd) ? -ECONNREFUSED : send_opening(fd, &knock->opening, size);
    if (status == 0) {
        event_assign(knock->event, event_get_base(knock->event), fd, EV_READ | EV_PERSIST, on_answer, knock);
        status = event_add(knock->event, NULL) == 0 ? 0 : -ENOMEM;
    }
    if (status < 0)
        fail(knock, status);
}

/* The address alone would leave the choice of interface to the routing table. An older kernel lets only a
 * privileged daemon choose. */
static int leave_by(int fd, const struct nic *nic)
{
    union endpoint source = nic->endpoint;
    endpoint_set_port(&source, 0);
    setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, nic->name, (socklen_t)strcspn(nic->name, ":"));
    setsockopt(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, &(int){1}, sizeof(int));
    return bind(fd, &source.any, endpoint_size(&source)) == 0 ? 0 : -errno;
}

int knock_start(struct knock *knock, struct event_base *events, const union endpoint *endpoint)
{
    int fd = socket(endpoint->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -errno;
    /* So that the local port, which may be a restarting neighbour's own, can still be listened on. */
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (is_data(knock))
        tcp_tune(fd);
    tcp_tune_for(fd, endpoint);

    int status = knock->from ? leave_by(fd, knock->from) : 0;
    if (status == 0 && connect(fd, &endpoint->any, endpoint_size(endpoint)) < 0 && errno != EINPROGRESS)
        status = -errno;
    if (status == 0) {
        knock->received = 0;
        knock->event = event_new(events, fd, EV_WRITE, on_connected, knock);
        if (knock->event && event_add(knock->event, NULL) == 0)
            return 0;
        event_drop(&knock->event);
        status = -ENOMEM;
    }
    close(fd);
    return status;
}
