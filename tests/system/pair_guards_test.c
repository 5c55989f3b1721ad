/* Pairs whose other side talks nonsense, ends in a crowd, or passes a limit. */
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "proto/pair.h"
#include "proto/shm.h"
#include "tests/support/raw_client.h"
#include "tests/system/pair_cases.h"

/* A port without the library, and so without its manners. */
struct raw_port {
    int line;
    uint8_t *memory;
    struct gpurdma_address address;
};

static void close_raw_port(void *port)
{
    close(((struct raw_port *)port)->line);
    munmap(((struct raw_port *)port)->memory, PORT_BYTES);
}

static const Ctl__Reply *state_port(struct raw_client *raw, int memory, int line)
{
    uint8_t secret[ENDPOINT_SECRET_BYTES];
    random_fill(secret, sizeof(secret));
    Ctl__OpenPort body = CTL__OPEN_PORT__INIT;
    body.version = PAIR_VERSION;
    body.secret = (ProtobufCBinaryData){sizeof(secret), secret};
    Ctl__Call call = CTL__CALL__INIT;
    call.body_case = CTL__CALL__BODY_OPEN_PORT;
    call.open_port = &body;
    return raw_call(raw, &call, (int[]){memory, line}, 2);
}

static struct raw_port *raw_port_open(const struct daemon *daemon)
{
    struct raw_client *raw = raw_open(daemon);
    struct raw_port *port = scoped_alloc(sizeof(*port));
    int ends[2], memory = must(shm_create("raw", PORT_BYTES)), unsealed = must_sys(memfd_create("raw", 0));
    must_sys(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends));
    must_sys(ftruncate(unsealed, PORT_BYTES));
    must_fail(EINVAL, state_port(raw, unsealed, ends[1])->status);
    must_fail(EINVAL, state_port(raw, memory, memory)->status);
    const Ctl__Reply *reply = state_port(raw, memory, ends[1]);
    must(reply->status);
    memcpy(&port->address, reply->port_address.data, sizeof(port->address));
    port->line = ends[0];
    port->memory = shm_map(memory, 0, PORT_BYTES);
    close(unsealed);
    close(memory);
    close(ends[1]);
    return cleanup_add(close_raw_port, port);
}

/* Returns the next note of this kind, and in fds any descriptors. */
static struct note await_note(const struct raw_port *port, enum note_kind kind, int fds[MEETING_FDS])
{
    struct note note = {0};
    while (note.kind != kind) {
        alignas(struct cmsghdr) char control[CMSG_SPACE(MEETING_FDS * sizeof(int))] = {0};
        struct msghdr message = {.msg_iov = &(struct iovec){&note, sizeof(note)},
                                 .msg_iovlen = 1,
                                 .msg_control = control,
                                 .msg_controllen = sizeof(control)};
        require(poll(&(struct pollfd){.fd = port->line, .events = POLLIN}, 1, PATIENCE_MS) == 1);
        require(recvmsg(port->line, &message, MSG_CMSG_CLOEXEC) == sizeof(note));
        memcpy(fds, CMSG_DATA((struct cmsghdr *)control), MEETING_FDS * sizeof(int));
    }
    return note;
}

static void nonsense_on_one_node_ends_only_its_pair(const void *by_ringing)
{
    struct couple couple = couple_new(&one_node);
    struct raw_port *port = raw_port_open(couple.near_daemon);
    uint64_t word = 0;
    party_aim(&couple.near, &port->address);
    gpurdma_request received = word_receive(&couple.near, &word);
    int fds[MEETING_FDS];
    unsigned side = await_note(port, NOTE_MEETING, fds).side;
    require(ftruncate(fds[MEETING_MEMORY], 0) < 0);
    uint8_t *memory = shm_map(fds[MEETING_MEMORY], 0, PAIR_BYTES);
    uint64_t head = by_ringing ? 0 : record_head(0, UINT32_MAX);
    memcpy(memory + PAIR_WORDS_BYTES + side * PAIR_RING_BYTES, &head, sizeof(head));
    shared_store(&((struct pair_words *)memory)->sides[side].joined, 1);
    static const char bells[1000];
    must_sys(write(fds[MEETING_SOCKET], bells, by_ringing ? sizeof(bells) : 1));
    must_fail(EPROTO, result_of(couple.near.client, received));
    munmap(memory, PAIR_BYTES);
    for (size_t i = 0; i < MEETING_FDS; i++)
        close(fds[i]);
    parties_meet(&couple.near, &couple.far);
    parties_greet(&couple.near, &couple.far);
}

static void mark_work(const struct raw_port *port, uint32_t slot)
{
    slot_set_mark(&((struct port_words *)port->memory)->work, slot);
    note_send(port->line, &(struct note){.kind = NOTE_BELL}, NULL, 0);
}

static struct pair_words *begin_pair(const struct raw_port *port, uint32_t slot,
                                     const struct gpurdma_address *address)
{
    struct pair_words *words = (struct pair_words *)(port->memory + slot_offset(slot));
    memcpy(&words->mirror.address, address, sizeof(*address));
    shared_store(&words->mirror.nonce, 1);
    mark_work(port, slot);
    return words;
}

/* As when a job is killed. They have more in flight than a link allows, and nobody takes it. */
static void pairs_that_end_together_stall_no_other(void)
{
    enum { PAIRS = 20 };
    struct couple couple = couple_new(&two_nodes);
    struct daemon *daemons[] = {couple.near_daemon, couple.far_daemon};
    struct raw_port *ports[PAIRS][2];
    struct pair_words *words[PAIRS][2];
    parties_greet(&couple.near, &couple.far);
    for (size_t i = 0; i < PAIRS; i++) {
        for (size_t side = 0; side < 2; side++)
            ports[i][side] = raw_port_open(daemons[side]);
        for (size_t side = 0; side < 2; side++)
            words[i][side] = begin_pair(ports[i][side], 0, &ports[i][!side]->address);
    }
    for (size_t i = 0; i < PAIRS; i++)
        wait_until(shared_load(&words[i][0]->mirror.their_nonce) &&
                   shared_load(&words[i][1]->mirror.their_nonce));
    for (size_t i = 0; i < PAIRS; i++) {
        for (size_t side = 0; side < 2; side++)
            shared_store(&((struct port_words *)ports[i][side]->memory)->closed, 1);
        for (size_t side = 0; side < 2; side++)
            shared_store(&words[i][side]->rings[RING_OUT].written, PAIR_RING_BYTES);
        for (size_t side = 0; side < 2; side++)
            mark_work(ports[i][side], 0);
    }
    for (size_t i = 0; i < PAIRS; i++)
        wait_within(20000,
                    shared_load(&words[i][0]->mirror.ended) && shared_load(&words[i][1]->mirror.ended));
    parties_greet(&couple.near, &couple.far);
}

static void nonsense_between_nodes_ends_only_its_pair(void)
{
    struct couple couple = couple_new(&two_nodes);
    struct raw_port *port = raw_port_open(couple.near_daemon);
    for (uint32_t slot = 0; slot < 3; slot++) {
        struct party victim = party_beside(&couple.far, 0);
        uint64_t word = 0;
        party_aim(&victim, &port->address);
        gpurdma_request received = word_receive(&victim, &word);
        struct pair_words *words = begin_pair(port, slot, &victim.address);
        wait_until(shared_load(&words->mirror.their_nonce));
        /* Bytes that are no record, more than the ring holds, and more consumed than has come. */
        pattern_fill((uint8_t *)words + PAIR_WORDS_BYTES, 64, NEW_SEED, 0);
        if (slot < 2)
            shared_store(&words->rings[RING_OUT].written, slot ? 2 * PAIR_RING_BYTES : 64);
        else
            shared_store(&words->rings[RING_IN].consumed, PAIR_RING_BYTES);
        mark_work(port, slot);
        must_fail(EPROTO, result_of(victim.client, received));
    }
    pattern_fill(port->memory + slot_offset(3), sizeof(struct pair_words), NEW_SEED, 0);
    ((struct pair_words *)(port->memory + slot_offset(3)))->mirror.ended = 0;
    mark_work(port, 3);
    parties_stream(&couple.near, &couple.far, (struct traffic){.count = 1000, SMALL});
}

static void a_client_has_a_limit_of_endpoints(void)
{
    enum { CLIENT_PORTS_MAX = 1024 };
    need_descriptors(4 * CLIENT_PORTS_MAX);
    need_address_space();
    struct couple couple = couple_new(&one_node);
    struct raw_client *raw = raw_open(couple.near_daemon);
    int memory = must(shm_create("gpurdma-port", PORT_BYTES)), ends[2];
    must_sys(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends));
    for (unsigned i = 0; i < CLIENT_PORTS_MAX; i++)
        must(state_port(raw, memory, ends[1])->status);
    must_fail(EDQUOT, state_port(raw, memory, ends[1])->status);
    must(try_endpoint(couple.near.client));
    close(ends[0]);
    close(ends[1]);
    close(memory);
    wait_until(mapped_ports(couple.near_daemon) == 3);
}

/* The daemon is stopped, so that they all still wait for their introductions. */
static void an_endpoint_has_a_limit_of_peers(void)
{
    struct couple couple = couple_new(&one_node);
    struct endpoint_address address;
    uint64_t word;
    memcpy(&address, &couple.far.address, sizeof(address));
    freeze(couple.near_daemon->pid);
    for (uint32_t i = 0; i <= PORT_SLOTS; i++) {
        struct gpurdma_address given;
        memcpy(&address.endpoint, &i, sizeof(i));
        address_seal(&address);
        memcpy(&given, &address, sizeof(given));
        party_aim(&couple.near, &given);
        if (i < PORT_SLOTS)
            word_receive(&couple.near, &word);
    }
    must_fail(EDQUOT, gpurdma_send(couple.near.endpoint, couple.near.other, 0, NULL, 0, NULL, NULL));
    expect_text(gpurdma_last_error(), "8192 peers");
    thaw(couple.near_daemon->pid);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE_WITH("nonsense_on_one_node_ends_only_its_pair/record", nonsense_on_one_node_ends_only_its_pair,
                  NULL),
        CASE_WITH("nonsense_on_one_node_ends_only_its_pair/bells", nonsense_on_one_node_ends_only_its_pair,
                  "yes"),
        CASE(pairs_that_end_together_stall_no_other),
        CASE(a_client_has_a_limit_of_endpoints),
        CASE(an_endpoint_has_a_limit_of_peers),
        CASE(nonsense_between_nodes_ends_only_its_pair),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
