#include "tests/support/raw_client.h"

#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "proto/process_order.h"
#include "proto/shm.h"
#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/raw_calls.h"

static void disconnect(void *object)
{
    struct raw_client *raw = object;
    close(raw->socket);
    close(raw->rings_fd);
    close(raw->arena);
    if (raw->doorbell >= 0)
        close(raw->doorbell);
    message_reader_free(&raw->reader);
}

struct raw_client *raw_connect(const struct daemon *daemon)
{
    struct raw_client *raw = scoped_alloc(sizeof(*raw));
    struct timeval patience = {.tv_sec = PATIENCE_MS / 1000};
    raw->socket = must(socket_connect(daemon->socket));
    must_sys(setsockopt(raw->socket, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience)));
    raw->doorbell = -1;
    raw->arena = must(shm_create("arena", MIB));
    raw->rings_fd = must(shm_create("rings", sizeof(struct rings)));
    raw->rings = scoped_map(raw->rings_fd, 0, sizeof(struct rings));
    return cleanup_add(disconnect, raw);
}

static void free_message(void *message)
{
    message_free(message);
}

static struct message *exchange(struct raw_client *raw, Ctl__Call *call, const int *fds, size_t fd_count)
{
    struct message *reply = scoped_alloc(sizeof(*reply));
    call->serial = ++raw->serial;
    __atomic_fetch_add(&raw->rings->messages_sent, 1, __ATOMIC_SEQ_CST);
    must(message_send(raw->socket, &call->base, fds, fd_count));
    must(message_read(&raw->reader, raw->socket, &ctl__reply__descriptor, MESSAGE_BYTES_MAX, reply));
    cleanup_add(free_message, reply);
    require(((Ctl__Reply *)reply->body)->serial == call->serial);
    return reply;
}

const Ctl__Reply *raw_call(struct raw_client *raw, Ctl__Call *call, const int *fds, size_t fd_count)
{
    return (Ctl__Reply *)exchange(raw, call, fds, fd_count)->body;
}

const Ctl__Reply *raw_hello(struct raw_client *raw, uint32_t oldest_version, uint32_t newest_version)
{
    Ctl__Hello hello = CTL__HELLO__INIT;
    hello.oldest_version = oldest_version;
    hello.newest_version = newest_version;
    hello.rings = true;
    Ctl__Call call = CTL__CALL__INIT;
    call.body_case = CTL__CALL__BODY_HELLO;
    call.hello = &hello;
    struct message *reply = exchange(raw, &call, (int[]){raw->rings_fd, raw->arena}, 2);
    raw->doorbell = message_take_fd(reply, 0);
    return (Ctl__Reply *)reply->body;
}

struct raw_client *raw_open(const struct daemon *daemon)
{
    struct raw_client *raw = raw_connect(daemon);
    must(raw_hello(raw, CONTROL_VERSION, CONTROL_VERSION)->status);
    return raw;
}

uint8_t *raw_alloc(struct raw_client *raw, uint32_t handle, size_t size)
{
    int fd = must(shm_create("region", size));
    uint8_t *address = scoped_map(fd, 0, size);
    must(raw_register(raw, REGION_SPEC(handle, size, .shared = true), &fd, 1)->status);
    close(fd);
    return address;
}

int raw_attach(struct raw_client *raw, uint32_t handle, const char *token, uint32_t member)
{
    Ctl__Attach attach = CTL__ATTACH__INIT;
    attach.token = (char *)token;
    attach.n_handles = attach.n_members = 1;
    attach.handles = &handle;
    attach.members = &member;
    attach.wait = true;
    Ctl__Call call = CTL__CALL__INIT;
    call.body_case = CTL__CALL__BODY_ATTACH;
    call.attach = &attach;
    return raw_call(raw, &call, NULL, 0)->status;
}

void raw_submit(struct raw_client *raw, struct ring_request request)
{
    request.id = ++raw->last_id;
    ring_write(raw->rings, ring_slot(request.id), &request);
    raw->rings->submissions[raw->submitted++ % RING_SUBMISSIONS] = request.id;
}

void raw_ring(struct raw_client *raw)
{
    process_order_release();
    __atomic_store_n(&raw->rings->submitted, raw->submitted, __ATOMIC_SEQ_CST);
    must_sys(eventfd_write(raw->doorbell, 1));
}

uint64_t raw_reap(struct raw_client *raw)
{
    wait_until(__atomic_load_n(&raw->rings->completed, __ATOMIC_SEQ_CST) != raw->reaped);
    process_order_acquire();
    return raw->rings->completions[raw->reaped++ % RING_SLOTS];
}

int raw_request(struct raw_client *raw, struct ring_request request)
{
    raw_submit(raw, request);
    raw_ring(raw);
    require(raw_reap(raw) == raw->last_id);
    return raw->rings->results[ring_slot(raw->last_id)].status;
}
