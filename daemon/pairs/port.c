/* Clients' ports: their addresses, their lines and their memory. */
#include <errno.h>
#include <openssl/sha.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <unistd.h>

#include "daemon/control/call.h"
#include "daemon/control/disposal.h"
#include "daemon/memory/grant.h"
#include "daemon/pairs/mirror.h"
#include "daemon/peers/address.h"
#include "proto/shm.h"

#define CLIENT_PORTS_MAX 1024U
#define PORTS_MAX 8192U
#define NOTES_EACH_TURN 16
#define LINGER_MAX (30 * SECOND)

static bool port_is_closed(const struct port *port)
{
    return !port->client || shared_load(&port->words->closed);
}

/* A library that says that it closes is held to its word, since its senders wait to be told. */
bool port_takes_bytes(const struct port *port)
{
    if (!port_is_closed(port))
        return true;
    if (port->client)
        shutdown(port->line.fd, SHUT_RD);
    return false;
}

enum cause port_find(struct node *node, const struct endpoint_address *address, struct port **port)
{
    struct pairs *pairs = node->pairs;
    struct port *found;
    HASH_FIND(hh, pairs->by_id, &address->endpoint, sizeof(address->endpoint), found);
    if (found && !port_is_closed(found) && address_equal(address, &found->address)) {
        *port = found;
        return CAUSE_NONE;
    }
    if (node->stopping)
        return CAUSE_RETRY;
    if (found || !registry_awaits_restating(node))
        return CAUSE_ENDPOINT_GONE;
    for (size_t i = 0; i < MIN(pairs->closed_count, CLOSED_PORTS_KEPT); i++)
        if (memcmp(&pairs->closed[i], &address->endpoint, sizeof(address->endpoint)) == 0)
            return CAUSE_ENDPOINT_GONE;
    return CAUSE_RETRY;
}

bool port_tell(struct port *port, const struct note *note, const int *fds, size_t fd_count)
{
    if (!note_send(port->line.fd, note, fds, fd_count))
        return false;
    shared_store(&port->words->notes, 1);
    return true;
}

void port_announce(struct port *port, uint32_t slot)
{
    if (!port->client)
        return;
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    if (slot_set_mark(&port->words->news, slot))
        note_send(port->line.fd, &(struct note){.kind = NOTE_BELL}, NULL, 0);
    port->node->engine.gave_news = true;
    /* An answer is likely, and need not ring. */
    shared_store(&port->words->work.taker_asleep, 0);
    poller_activate(port->node, &port->poller);
}

static void free_port(struct port *port)
{
    while (port->by_slot)
        mirror_free(port->by_slot); // NOLINT(clang-analyzer-unix.Malloc): it leaves the table first
    HASH_DEL(port->node->pairs->by_id, port);
    timer_clear(port->node, &port->linger);
    list_remove(&port->in_pairs);
    port->node->pairs->port_count--;
    munmap(port->words, PORT_BYTES);
    free(port);
}

static void end_lingering(struct timer *timer)
{
    struct port *port = container_of(timer, struct port, linger);
    while (port->by_slot)
        mirror_close(port->by_slot, CAUSE_ENDPOINT_GONE); // NOLINT(clang-analyzer-unix.Malloc): as above
    free_port(port);
}

void port_free_if_done(struct port *port)
{
    if (!port->client && !port->by_slot)
        timer_set(port->node, &port->linger, port->node->now);
}

static void attend_all_slots(struct port *port)
{
    uint32_t used = MIN(shared_load(&port->words->slots_used), PORT_SLOTS);
    for (uint32_t slot = 0; slot < used; slot++)
        mirror_attend(port, slot);
    mirrors_adopt(port);
}

static void close_port(struct port *port)
{
    struct node *node = port->node;
    struct pairs *pairs = node->pairs;
    struct tenant *tenant = port->client->tenant;
    if (!node->stopping)
        attend_all_slots(port);
    port->client->mirror_count -= HASH_CNT(in_slots, port->by_slot);
    tenant_refund(tenant, QUOTA_PINNED_BYTES, HASH_CNT(in_slots, port->by_slot) * MIRROR_BYTES);
    tenant_refund(tenant, QUOTA_DESCRIPTORS, PORT_DESCRIPTORS);
    port->client->port_count--;
    list_remove(&port->in_client);
    close(port->memory);
    poller_deactivate(&port->poller);
    engine_unwatch(node, &port->line);
    shutdown(port->line.fd, SHUT_RDWR);
    dispose_of(node, port->client, &port->line.fd, 1);
    port->client = NULL;
    if (node->stopping) { /* its pairs go on under the next daemon */
        free_port(port);
        return;
    }
    pairs->closed[pairs->closed_count++ % CLOSED_PORTS_KEPT] = port->address.endpoint;
    timer_set(node, &port->linger, node->now + (port->by_slot ? LINGER_MAX : 0));
    struct mirror *mirror, *next;
    HASH_ITER (in_slots, port->by_slot, mirror, next) {
        tenant_count_traffic(tenant, mirror->written - mirror->sent);
        mirror->urged = mirror->written;
        mirror->must_tell = true;
        if (mirror->delivered == mirror->written || mirror->unwanted)
            mirror_close(mirror, CAUSE_ENDPOINT_GONE);
        else
            trunk_schedule(mirror);
    }
}

void pairs_close_client(struct client *client)
{
    list_for_each (struct port, port, &client->ports, in_client)
        close_port(port);
}

static bool poll_port(struct poller *poller)
{
    struct port *port = container_of(poller, struct port, poller);
    if (!slot_set_any(&port->words->work))
        return false;
    slot_set_take(&port->words->work, mirror_attend, port);
    mirrors_adopt(port);
    return true;
}

static bool arm_port(struct poller *poller)
{
    struct port *port = container_of(poller, struct port, poller);
    shared_publish(&port->words->work.taker_asleep, 1);
    return !slot_set_any(&port->words->work);
}

/* No note has descriptors, but those that find no room would be closed by the kernel, on this thread. */
static ssize_t receive_note(struct port *port, struct note *note)
{
    union fd_batch control;
    struct iovec piece = {note, sizeof(*note)};
    struct msghdr header = {
        .msg_iov = &piece, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof(control)};
    ssize_t got = recvmsg(port->line.fd, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    const int *fds;
    size_t count = got < 0 ? 0 : fds_received(&header, &fds);
    if (count)
        dispose_of(port->node, port->client, fds, count);
    return count ? 0 : got;
}

static void read_line(struct watch *watch, uint32_t events)
{
    (void)events;
    struct port *port = container_of(watch, struct port, line);
    poller_activate(port->node, &port->poller);
    for (int i = 0; i < NOTES_EACH_TURN; i++) {
        struct note note;
        ssize_t got = receive_note(port, &note);
        if (got < 0 && (errno == EAGAIN || errno == EINTR))
            return;
        if (got != sizeof(note)) {
            close_port(port);
            return;
        }
        if (note.kind == NOTE_MEET)
            introduce(port, &note.address);
        else if (note.kind == NOTE_REFUSAL)
            pass_refusal(port, &note);
        else
            return; /* a bell, which seldom has anything behind it */
    }
}

static bool has_option(int fd, int name, int expected)
{
    int value;
    return getsockopt(fd, SOL_SOCKET, name, &value, &(socklen_t){sizeof(value)}) == 0 && value == expected;
}

static int check_call(const struct call *call, struct failure *failure)
{
    const Ctl__OpenPort *body = call->body->open_port;
    const struct pairs *pairs = call->client->node->pairs;
    const int *fds = call->message->fds;
    if (body->version != PAIR_VERSION)
        return failure_set(
            failure, CAUSE_VERSION,
            "the library's endpoints are of version %u, and the daemon's of %u; upgrade the older",
            body->version, PAIR_VERSION);
    if (body->secret.len != ENDPOINT_SECRET_BYTES || call->message->fd_count != 2 ||
        !shm_is_safe(fds[0], 0, PORT_BYTES) || !has_option(fds[1], SO_DOMAIN, AF_UNIX) ||
        !has_option(fds[1], SO_TYPE, SOCK_SEQPACKET))
        return failure_set(failure, CAUSE_INVALID,
                           "a port needs a secret, a sealed memfd and a packet socket");
    if (call->client->port_count >= CLIENT_PORTS_MAX || pairs->port_count >= PORTS_MAX)
        return failure_set(failure, CAUSE_QUOTA, "a client may have %u endpoints, and a node %u; close some",
                           CLIENT_PORTS_MAX, PORTS_MAX);
    *failure = pairs->no_address;
    return failure->cause ? cause_status(failure->cause)
                          : tenant_afford(call->client->tenant, QUOTA_DESCRIPTORS, PORT_DESCRIPTORS, failure);
}

static int choose_address(const struct call *call, struct endpoint_address *address, struct failure *failure)
{
    struct pairs *pairs = call->client->node->pairs;
    uint8_t digest[SHA256_DIGEST_LENGTH];
    SHA256(call->body->open_port->secret.data, ENDPOINT_SECRET_BYTES, digest);
    *address = pairs->address;
    memcpy(&address->endpoint, digest, sizeof(address->endpoint));
    address_seal(address);
    struct port *twin;
    HASH_FIND(hh, pairs->by_id, &address->endpoint, sizeof(address->endpoint), twin);
    return twin ? failure_set(failure, CAUSE_INVALID, "a port with this secret is open already") : 0;
}

static struct port *make_port(const struct call *call, const struct endpoint_address *address)
{
    struct node *node = call->client->node;
    struct port *port = malloc(sizeof(*port));
    if (!port)
        return NULL;
    *port = (struct port){.node = node,
                          .client = call->client,
                          .address = *address,
                          .words = shm_map(call->message->fds[0], 0, PORT_BYTES),
                          .line = {call->message->fds[1], read_line},
                          .linger.fire = end_lingering};
    if (port->words && engine_watch(node, &port->line, EPOLLIN) == 0)
        HASH_ADD(hh, node->pairs->by_id, address.endpoint, sizeof(address->endpoint), port);
    if (!port->hh.tbl) {
        engine_unwatch(node, &port->line);
        if (port->words)
            munmap(port->words, PORT_BYTES);
        free(port);
        return NULL;
    }
    port->memory = message_take_fd(call->message, 0);
    message_take_fd(call->message, 1);
    madvise(port->words, PORT_BYTES, MADV_NOHUGEPAGE);
    madvise(port->words, PORT_BYTES, MADV_DONTDUMP);
    poller_init(&port->poller, poll_port, arm_port);
    list_append(&node->pairs->ports, &port->in_pairs);
    node->pairs->port_count++;
    list_append(&call->client->ports, &port->in_client);
    call->client->port_count++;
    tenant_charge(call->client->tenant, QUOTA_DESCRIPTORS, PORT_DESCRIPTORS);
    return port;
}

void call_open_port(const struct call *call)
{
    struct failure failure;
    struct note hello = {.kind = NOTE_HELLO};
    struct port *port = NULL;
    if (check_call(call, &failure) == 0 && choose_address(call, &hello.address, &failure) == 0 &&
        !(port = make_port(call, &hello.address)))
        failure_set(&failure, CAUSE_NO_MEMORY, "%s", cause_text(CAUSE_NO_MEMORY));
    if (!port) {
        /* A library that restates does not read the reply. */
        hello.cause = (uint16_t)failure.cause;
        if (failure.cause != CAUSE_INVALID && call->message->fd_count == 2)
            note_send(call->message->fds[1], &hello, NULL, 0);
        reply_failure(call->client, call->serial, &failure);
        return;
    }
    slot_set_clear(&port->words->work);
    attend_all_slots(port);
    poller_activate(port->node, &port->poller);
    port_tell(port, &hello, NULL, 0);
    Ctl__Reply reply = CTL__REPLY__INIT;
    reply.port_address = (ProtobufCBinaryData){sizeof(port->address), (uint8_t *)&port->address};
    reply_send(call->client, call->serial, &reply);
}

/* A name too long for an address is replaced by what it resolves to. */
static bool set_host(struct endpoint_address *own, const char *advertised)
{
    struct address address;
    struct endpoints endpoints;
    char numeric[ADDRESS_MAX];
    if (address_parse(advertised, &address) < 0)
        return false;
    if (address_set_host(own, address.host, address.port))
        return true;
    if (address_resolve(&address, false, &endpoints) != 0)
        return false;
    endpoint_format(&endpoints.at[0], numeric);
    return address_parse(numeric, &address) == 0 && address_set_host(own, address.host, address.port);
}

int pairs_open(struct node *node, struct failure *failure)
{
    struct pairs *pairs = node->pairs = calloc(1, sizeof(*pairs));
    if (!pairs)
        return failure_set(failure, CAUSE_NO_MEMORY, "%s", cause_text(CAUSE_NO_MEMORY));
    list_init(&pairs->ports);
    pairs->address.node = node->id;
    if (*node->advertise && !set_host(&pairs->address, node->advertise))
        failure_set(
            &pairs->no_address, CAUSE_NOT_LISTENING,
            "the name in %s is too long for an endpoint's address, and does not resolve; give gpurdmad "
            "a numeric --advertise, or a name of at most %zu characters",
            node->advertise, sizeof(pairs->address.host));
    return 0;
}

void pairs_close(struct node *node)
{
    list_for_each (struct port, port, &node->pairs->ports, in_pairs)
        free_port(port);
    free(node->pairs);
    node->pairs = NULL;
}
