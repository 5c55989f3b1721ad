/* Descriptors whose closing blocks, passed in every way that a client has. Only that client waits. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tests/support/raw_calls.h"
#include "tests/support/support.h"

#define MORE_THAN_THE_WORKERS 40

static ssize_t try_to_pass(int socket, const void *bytes, size_t size, int fd, int flags)
{
    union fd_batch control = {.header = {CMSG_LEN(sizeof(fd)), SOL_SOCKET, SCM_RIGHTS}};
    struct iovec piece = {(void *)bytes, size};
    memcpy(control.bytes + CMSG_LEN(0), &fd, sizeof(fd));
    struct msghdr header = {.msg_iov = &piece,
                            .msg_iovlen = 1,
                            .msg_control = &control,
                            .msg_controllen = CMSG_SPACE(sizeof(fd))};
    return sendmsg(socket, &header, flags);
}

static void pass(int socket, const void *bytes, size_t size, int fd)
{
    must_sys(try_to_pass(socket, bytes, size, fd, 0));
}

/* Whoever closes it last waits for its unsent bytes, until the listener is closed. */
static int lingering_socket(int listener)
{
    struct sockaddr_in address;
    int fd = must_sys(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    must_sys(getsockname(listener, (struct sockaddr *)&address, &(socklen_t){sizeof(address)}));
    must_sys(setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){4 * KIB}, sizeof(int)));
    must_sys(connect(fd, (struct sockaddr *)&address, sizeof(address)));
    for (const void *bytes = scoped_alloc(64 * KIB); send(fd, bytes, 64 * KIB, MSG_DONTWAIT) > 0;)
        continue;
    must_sys(setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 2 * PATIENCE_MS / 1000},
                        sizeof(struct linger)));
    return fd;
}

/* Inside another, where no option can be taken off it. */
static int wrapped(int fd)
{
    int ends[2];
    must_sys(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
    pass(ends[0], "", 1, fd);
    close(fd);
    close(ends[0]);
    return ends[1];
}

struct culprit {
    struct raw_client *raw;
    struct raw_port port;
    int fd;
};

static void send_call(const struct culprit *culprit, Ctl__Call *call, size_t copies)
{
    must(message_send(culprit->raw->socket, &call->base, (int[]){culprit->fd, culprit->fd}, copies));
}

static void as_bounce(const struct culprit *culprit)
{
    send_call(culprit, CALL(SET_BOUNCE, set_bounce, BODY(Ctl__SetBounce, ctl__set_bounce, )), 1);
}

static void register_as(const struct culprit *culprit, Ctl__RegionSpec *spec)
{
    send_call(culprit, CALL(ADD, add, BODY(Ctl__Register, ctl__register, 1, &spec)), 1);
}

static void as_memory(const struct culprit *culprit)
{
    register_as(culprit, REGION_SPEC(1, KIB, .shared = true));
}

static void as_a_file(const struct culprit *culprit)
{
    register_as(culprit, REGION_SPEC(1, KIB, .file = true));
}

static void as_a_replaced_queue(const struct culprit *culprit)
{
    send_call(culprit, CALL(SET_QUEUE, set_queue, BODY(Ctl__SetQueue, ctl__set_queue, 0)), 1);
    send_call(culprit, CALL(SET_QUEUE, set_queue, BODY(Ctl__SetQueue, ctl__set_queue, 0)), 0);
}

static void unasked(const struct culprit *culprit)
{
    send_call(culprit, CALL(RESTATED, restated, BODY(Ctl__Restated, ctl__restated, )), 2);
}

static void in_a_malformed_call(const struct culprit *culprit)
{
    pass(culprit->raw->socket, &(struct message_header){UINT32_MAX, 1}, sizeof(struct message_header),
         culprit->fd);
}

static void in_half_a_call(const struct culprit *culprit)
{
    pass(culprit->raw->socket, "", 1, culprit->fd);
    must_sys(shutdown(culprit->raw->socket, SHUT_WR));
}

static void out_of_band(const struct culprit *culprit)
{
    if (try_to_pass(culprit->raw->socket, "", 1, culprit->fd, MSG_OOB) < 0) /* not every kernel has it */
        pass(culprit->raw->socket, "", 1, culprit->fd);
    must_sys(shutdown(culprit->raw->socket, SHUT_WR));
}

static void behind_the_last_call(const struct culprit *culprit)
{
    send_call(culprit, CALL(CLOSE, close, BODY(Ctl__Close, ctl__close, )), 0);
    unasked(culprit);
}

static void in_a_note(const struct culprit *culprit)
{
    pass(culprit->port.line, &(struct note){.kind = NOTE_BELL}, sizeof(struct note), culprit->fd);
}

static void others_are_served(const void *argument)
{
    void (*commit)(const struct culprit *) = argument;
    struct scene scene = scene_new(&one_node, 4 * KIB);
    struct daemon *daemon = scene.near_daemon;
    unsigned descriptors = open_descriptors(daemon->pid);
    uint64_t mark = cleanup_mark(), clients = daemon_number(daemon, "clients");
    struct culprit *culprits = scoped_alloc(MORE_THAN_THE_WORKERS * sizeof(*culprits));
    for (size_t i = 0; i < MORE_THAN_THE_WORKERS; i++)
        culprits[i].port = raw_port_new(culprits[i].raw = raw_open(daemon));

    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int listener = scoped_fd(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    must_sys(setsockopt(listener, SOL_SOCKET, SO_RCVBUF, &(int){KIB}, sizeof(int)));
    must_sys(bind(listener, (struct sockaddr *)&address, sizeof(address)));
    must_sys(listen(listener, MORE_THAN_THE_WORKERS));
    freeze(daemon->pid); /* so that its close is the last */
    for (size_t i = 0; i < MORE_THAN_THE_WORKERS; i++) {
        culprits[i].fd = wrapped(lingering_socket(listener));
        commit(&culprits[i]);
        close(culprits[i].fd);
    }
    thaw(daemon->pid);

    wait_until(running_threads(daemon->pid) > MORE_THAN_THE_WORKERS);
    raw_alloc(raw_open(daemon), 1, 4 * KIB);
    must(result_of(scene.client, scene_put(&scene, NULL)));
    cleanup_to(mark);
    wait_until(daemon_number(daemon, "clients") == clients);
    wait_until(open_descriptors(daemon->pid) <= descriptors);
}

#define WAY(function) CASE_WITH(#function, others_are_served, function)

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        WAY(as_bounce), WAY(as_memory),           WAY(as_a_file),      WAY(as_a_replaced_queue),
        WAY(unasked),   WAY(in_a_malformed_call), WAY(in_half_a_call), WAY(behind_the_last_call),
        WAY(in_a_note), WAY(out_of_band),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
