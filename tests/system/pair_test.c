/* The transport under endpoints: where its traffic goes, and what it lives through. */
#include <netinet/in.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "proto/pair.h"
#include "proto/shm.h"
#include "tests/support/raw_client.h"
#include "tests/support/support.h"
#include "tests/support/traffic.h"

#define SMALL 1000 /* bytes of a message that is one record */

struct couple {
    struct daemon *near_daemon, *far_daemon;
    struct relay *relay;
    struct party near, far;
};

static struct couple couple_new(const struct setting *setting)
{
    const char *limit = scoped_text("%u", setting->limits_ms ?: 60000);
    struct daemon_options options = {.local = !setting->two_daemons,
                                     .arguments = WORDS("--peer-timeout", limit, "--restart-wait", limit)};
    struct couple couple = {.relay = setting->relayed ? relay_start() : NULL};
    couple.far_daemon = couple.relay ? daemon_start_behind(couple.relay, &options) : daemon_start(&options);
    couple.near_daemon = setting->two_daemons ? daemon_start(&options) : couple.far_daemon;
    couple.near = party_new(couple.near_daemon, 0);
    couple.far = party_new(couple.far_daemon, 0);
    parties_meet(&couple.near, &couple.far);
    return couple;
}

static void one_node_needs_its_daemon_only_to_meet(void)
{
    struct couple couple = couple_new(&one_node);
    parties_greet(&couple.near, &couple.far);
    require(daemon_counter(couple.near_daemon, "introductions") >= 1);
    assert_int_equal(daemon_counter(couple.near_daemon, "pair_bytes_sent"), 0);
    freeze(couple.near_daemon->pid);
    parties_stream(&couple.near, &couple.far, (struct traffic){.count = 3000, SMALL});
    daemon_kill(couple.near_daemon);
    parties_stream(&couple.far, &couple.near, (struct traffic){.count = 3000, SMALL});

    daemon_start_again(couple.near_daemon);
    struct party newcomer = party_new(couple.near_daemon, 0);
    parties_meet(&newcomer, &couple.far);
    parties_greet(&newcomer, &couple.far);
}

static void two_nodes_share_frames_and_count_them(void)
{
    struct couple couple = couple_new(&two_nodes);
    parties_stream(&couple.near, &couple.far, (struct traffic){.count = 5000, SMALL});
    uint64_t sent = daemon_counter(couple.near_daemon, "pair_bytes_sent");
    require(sent > 5000 * SMALL / 3);
    assert_int_equal(daemon_counter(couple.far_daemon, "pair_bytes_received"), sent);
    assert_int_equal(daemon_counter(couple.far_daemon, "introductions"), 0);
    assert_int_equal(json_number_at(daemon_report(couple.near_daemon, "rails"), "rails.0.bytes_sent"), sent);
    assert_int_equal(json_number_at(daemon_report(couple.far_daemon, "rails"), "rails.0.bytes_received"),
                     sent);

    static const uint64_t word = 7;
    uint64_t frames = daemon_counter(couple.near_daemon, "pair_frames_sent");
    gpurdma_request sends[100];
    freeze(couple.near_daemon->pid);
    for (size_t i = 0; i < ARRAY_SIZE(sends); i++)
        sends[i] = word_send(&couple.near, &word);
    thaw(couple.near_daemon->pid);
    for (size_t i = 0; i < ARRAY_SIZE(sends); i++)
        must(result_of(couple.near.client, sends[i]));
    require(daemon_counter(couple.near_daemon, "pair_frames_sent") - frames < 10);
}

/* With the daemons stopped, both have written before either has heard of the other. */
static void crossing_connects_keep_order(const void *setting)
{
    struct couple couple = couple_new(setting);
    static const uint64_t words[] = {1, 2, 3, 4, 5, 6};
    const struct party *parties[] = {&couple.near, &couple.far};
    freeze(couple.near_daemon->pid);
    for (size_t i = 0; i < ARRAY_SIZE(words); i++) {
        if (i == ARRAY_SIZE(words) / 2)
            thaw(couple.near_daemon->pid);
        word_send(&couple.near, &words[i]);
        word_send(&couple.far, &words[i]);
    }
    for (size_t i = 0; i < 2 * ARRAY_SIZE(words); i++) {
        uint64_t word = 0;
        must(result_of(parties[i % 2]->client, word_receive(parties[i % 2], &word)));
        assert_int_equal(word, words[i / 2]);
    }
    party_aim(&couple.near, &couple.near.address);
    parties_stream(&couple.near, &couple.near, (struct traffic){.count = 2000, SMALL});
}

static unsigned mapped_ports(const struct daemon *daemon)
{
    unsigned count = 0;
    const char *at = file_text(scoped_text("/proc/%d/maps", daemon->pid));
    for (; (at = strstr(at, "gpurdma-port")); at++)
        count++;
    return count;
}

/* More than are ever polled, so that most have to ring. */
static void one_endpoint_serves_many(const void *setting)
{
    enum { MANY = 100 };
    struct couple couple = couple_new(setting);
    struct party *many = scoped_alloc(MANY * sizeof(*many));
    for (size_t i = 0; i < MANY; i++)
        many[i] = party_beside(&couple.near, 0);
    for (size_t i = 0; i < (size_t)3 * MANY; i++) {
        parties_meet(&many[i * 7 % MANY], &couple.far);
        parties_greet(&many[i * 7 % MANY], &couple.far);
    }
    unsigned before = open_descriptors(couple.near_daemon->pid);
    for (size_t i = 0; i < MANY; i++)
        gpurdma_endpoint_close(many[i].endpoint);
    wait_until(open_descriptors(couple.near_daemon->pid) <= before - MANY);
    wait_until(mapped_ports(couple.near_daemon) <= 2);
}

static void broken_connections_lose_and_repeat_nothing(void)
{
    struct couple couple = couple_new(&relayed);
    uint64_t word = 0;
    /* The near daemon has to be the one that dials. */
    must(result_of(couple.near.client, word_send(&couple.near, &word)));
    must(result_of(couple.far.client, word_receive(&couple.far, &word)));
    relay_cut_every(couple.relay, 600 * KIB);
    parties_stream(&couple.near, &couple.far, (struct traffic){.count = 6000, SMALL});
    parties_stream(&couple.far, &couple.near, (struct traffic){.count = 600, 20000});
    require(relay_state(couple.relay).cuts >= 5);
}

static void restart(void *daemon)
{
    daemon_restart(daemon);
}

static void restarts_fail_nothing(void)
{
    struct couple couple = couple_new(&two_nodes);
    struct daemon *daemons[] = {couple.near_daemon, couple.far_daemon};
    for (size_t i = 0; i < ARRAY_SIZE(daemons); i++)
        parties_stream(&couple.near, &couple.far,
                       (struct traffic){.count = 3000, SMALL, .interval = 1100, restart, daemons[i]});
}

static void crash(void *daemon)
{
    daemon_kill(daemon);
    daemon_start_again(daemon);
    wait_until(daemon_number(daemon, "clients") >= 1);
}

static bool exchange_succeeds(const struct couple *couple)
{
    static const uint64_t word = 1;
    return result_of(couple->near.client, word_send(&couple->near, &word)) == 0;
}

static void a_crash_repeats_nothing(const void *of_the_sender)
{
    struct couple couple = couple_new(&two_nodes);
    struct daemon *daemon = of_the_sender ? couple.near_daemon : couple.far_daemon;
    unsigned failed = parties_stream(&couple.near, &couple.far,
                                     (struct traffic){.count = 3000, SMALL, true, 1600, crash, daemon});
    require(failed < 1400);
    wait_until(exchange_succeeds(&couple));
}

static void a_frozen_peer_interrupts_until_it_is_back(void)
{
    struct couple couple = couple_new(&(struct setting){.two_daemons = true, .limits_ms = 1000});
    static const uint64_t words[] = {1, 2};
    uint64_t word = 0;
    parties_greet(&couple.near, &couple.far);
    freeze(couple.far_daemon->pid);
    gpurdma_request received = word_receive(&couple.near, &word);
    struct gpurdma_completion done = completion_of(couple.near.client, word_send(&couple.near, &words[0]));
    must_fail(EHOSTUNREACH, done.status);
    require(done.flags & GPURDMA_OUTCOME_UNKNOWN);
    must_fail(EHOSTUNREACH, result_of(couple.near.client, received));

    thaw(couple.far_daemon->pid);
    wait_until(result_of(couple.near.client, word_send(&couple.near, &words[1])) == 0);
    for (size_t i = 0; i < ARRAY_SIZE(words); i++) {
        wait_until(result_of(couple.far.client, word_receive(&couple.far, &word)) == 0);
        assert_int_equal(word, words[i]);
    }
}

struct invitation {
    char socket[108];
    struct gpurdma_address address;
};

/* Its own child outlives it, with every descriptor. */
static void say_a_word(struct child *parent, const void *argument)
{
    const struct invitation *invitation = argument;
    struct party party = party_new(&(struct daemon){.socket = invitation->socket}, 0);
    static const uint64_t word = 42;
    party_aim(&party, &invitation->address);
    must(result_of(party.client, word_send(&party, &word)));
    if (must_sys(fork()) == 0) {
        poll(&(struct pollfd){.fd = parent->socket, .events = POLLIN}, 1, PATIENCE_MS);
        _exit(0);
    }
    child_send(parent, &party.address, sizeof(party.address));
    pause();
}

static struct child *start_speaker(struct couple *couple)
{
    struct invitation invitation = {.address = couple->near.address};
    snprintf(invitation.socket, sizeof(invitation.socket), "%s", couple->far_daemon->socket);
    struct child *child = child_start(say_a_word, &invitation, sizeof(invitation), NULL);
    struct gpurdma_address address;
    child_receive(child, &address, sizeof(address));
    party_aim(&couple->near, &address);
    return child;
}

static void a_death_ends_the_pair_after_its_records(const void *setting)
{
    struct couple couple = couple_new(setting);
    uint64_t word = 0;
    process_kill(start_speaker(&couple)->process);
    must(result_of(couple.near.client, word_receive(&couple.near, &word)));
    assert_int_equal(word, 42);
    must_fail(EOWNERDEAD, result_of(couple.near.client, word_receive(&couple.near, &word)));
    must_fail(EOWNERDEAD, result_of(couple.near.client, word_send(&couple.near, &word)));

    parties_meet(&couple.near, &couple.far);
    parties_greet(&couple.near, &couple.far);
    gpurdma_endpoint_close(couple.far.endpoint);
    must_fail(EOWNERDEAD, result_of(couple.near.client, word_send(&couple.near, &word)));
    struct party stranger = party_beside(&couple.near, 0);
    party_aim(&stranger, &couple.far.address);
    must_fail(EOWNERDEAD, result_of(stranger.client, word_send(&stranger, &word)));
}

static void a_stopped_receiver_stalls_no_other_pair(const void *setting)
{
    struct couple couple = couple_new(setting);
    struct child *child = start_speaker(&couple);
    freeze(child->pid);
    static const uint8_t bytes[SMALL];
    gpurdma_request last = 0;
    for (uint64_t i = 0; i < 2 * PAIR_RING_BYTES / SMALL; i++)
        must(gpurdma_send(couple.near.endpoint, couple.near.other, 0, bytes, SMALL, NULL, &last));
    parties_meet(&couple.near, &couple.far);
    parties_stream(&couple.near, &couple.far, (struct traffic){.count = 2000, SMALL});
    must_fail(EINPROGRESS, gpurdma_wait(couple.near.client, last, 0));
    process_kill(child->process);
    must_fail(EOWNERDEAD, result_of(couple.near.client, last));
}

static void every_damaged_address_is_refused(void)
{
    struct couple couple = couple_new(&one_node);
    for (size_t bit = 0; bit < 8 * sizeof(struct gpurdma_address); bit++) {
        struct gpurdma_address address = couple.far.address;
        address.bytes[bit / 8] ^= 1 << bit % 8;
        gpurdma_peer peer;
        must_fail(EBADMSG, gpurdma_peer_of(couple.near.endpoint, &address, &peer));
    }
    struct party elsewhere = party_new(daemon_start(NULL), 0);
    static const uint64_t word = 1;
    party_aim(&elsewhere, &couple.far.address);
    struct gpurdma_completion done = completion_of(elsewhere.client, word_send(&elsewhere, &word));
    require(done.status < 0 && strstr(done.cause, "--listen"));
}

static void pass_word(const struct party *from, const struct party *to)
{
    uint64_t word = 5, heard = 0;
    must(result_of(from->client, word_send(from, &word)));
    must(result_of(to->client, word_receive(to, &heard)));
    assert_int_equal(heard, word);
}

static void reach_through(const char *host)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.listen = scoped_text("%s:0", host)});
    struct party near = party_new(daemon_start(NULL), 0), far = party_new(daemon, 0);
    parties_meet(&near, &far);
    pass_word(&near, &far);
    pass_word(&far, &near);
}

static void an_ipv6_address_is_reached(void)
{
    int probe = socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct sockaddr_in6 loopback = {AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT};
    bool usable = probe >= 0 && bind(probe, (struct sockaddr *)&loopback, sizeof(loopback)) == 0;
    close(probe);
    if (!usable)
        skip_because("this machine has no IPv6 loopback address");
    reach_through("[::1]");
}

/* Both are 127.0.0.1 to the resolver, which needs no name server for them. */
static void long_host_names_are_reached(void)
{
    const char *fitting = "127.0.0.00000000000000000001", *longer = "127.0.0.000000000000000000001";
    assert_int_equal(strlen(fitting), sizeof(((struct endpoint_address *)0)->host));
    reach_through(fitting);
    reach_through(longer);
}

static struct couple tenant_couple(const char *terms)
{
    const char *socket = scratch_path("tenant");
    const char *file =
        scratch_file("tenant.conf", scoped_text("[tenant red]\nsocket = %s\n%s\n", socket, terms));
    struct couple couple = {.near_daemon =
                                daemon_start(&(struct daemon_options){.arguments = WORDS("--config", file)}),
                            .far_daemon = daemon_start(NULL)};
    couple.near = party_new(&(struct daemon){.socket = socket}, 0);
    couple.far = party_new(couple.far_daemon, 0);
    parties_meet(&couple.near, &couple.far);
    return couple;
}

static int try_endpoint(gpurdma_client *client)
{
    gpurdma_endpoint *endpoint;
    return gpurdma_endpoint_open(client, NULL, &endpoint);
}

static void quotas_count_endpoints_and_pairs(void)
{
    struct couple couple = tenant_couple("max-pinned-bytes = 768 KiB\nmax-descriptors = 9");
    static const uint64_t word = 1;
    parties_greet(&couple.near, &couple.far);
    struct party second = party_beside(&couple.near, 0), outsider = party_beside(&couple.far, 0);
    must_fail(EDQUOT, try_endpoint(couple.near.client));
    expect_text(gpurdma_last_error(), "max-descriptors");

    parties_meet(&second, &outsider);
    must_fail(EDQUOT, result_of(second.client, word_send(&second, &word)));
    must_fail(EDQUOT, result_of(outsider.client, word_send(&outsider, &word)));
    parties_greet(&couple.near, &couple.far);

    gpurdma_endpoint_close(couple.near.endpoint);
    wait_until(try_endpoint(couple.near.client) == 0);
    pass_word(&second, &outsider);
}

static void the_bandwidth_cap_holds_messages_back(void)
{
    enum { COUNT = 2 * MIB / SMALL };
    struct couple couple = tenant_couple("bandwidth = 8 MiB/s");
    static const uint8_t bytes[SMALL];
    gpurdma_request last = 0;
    uint64_t began = clock_now();
    for (unsigned i = 0; i < COUNT; i++)
        must(gpurdma_send(couple.near.endpoint, couple.near.other, 0, bytes, SMALL, NULL, &last));
    must(result_of(couple.near.client, last));
    require(ms_since(began) >= 200);
}

/* It waits only for requests that it has cancelled, which needs no poll. */
static void a_program_that_never_has_to_wait_still_receives(void)
{
    struct couple couple = couple_new(&one_node);
    const struct party *busy = &couple.near;
    static const uint64_t word = 9;
    uint64_t heard = 0;
    parties_greet(&couple.near, &couple.far);
    gpurdma_request received = word_receive(busy, &heard), sent = 0;
    for (uint64_t began = clock_now(); !sent || gpurdma_wait(couple.far.client, sent, 0) != 0;) {
        gpurdma_request idle = party_recv(busy, 1, NULL, 0, NULL);
        must(gpurdma_cancel(busy->client, idle));
        must_fail(ECANCELED, gpurdma_wait(busy->client, idle, 0));
        if (!sent && ms_since(began) >= 20)
            sent = party_send(&couple.far, 0, &word, sizeof(word), OPTS(.flags = GPURDMA_UNTIL_MATCHED));
        require(ms_since(began) < PATIENCE_MS);
    }
    must(result_of(busy->client, received));
    assert_int_equal(heard, word);
}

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
    struct rlimit limit;
    must_sys(getrlimit(RLIMIT_NOFILE, &limit));
    if (limit.rlim_max < 4 * CLIENT_PORTS_MAX)
        skip_because("the hard limit on descriptors is too low");
    must_sys(setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max}));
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
        CASE(one_node_needs_its_daemon_only_to_meet),
        CASE(two_nodes_share_frames_and_count_them),
        CASES_SHARED(crossing_connects_keep_order),
        CASES_SHARED(one_endpoint_serves_many),
        CASE(broken_connections_lose_and_repeat_nothing),
        CASE(restarts_fail_nothing),
        CASE_WITH("a_crash_repeats_nothing/sender", a_crash_repeats_nothing, "yes"),
        CASE_WITH("a_crash_repeats_nothing/receiver", a_crash_repeats_nothing, NULL),
        CASE(a_frozen_peer_interrupts_until_it_is_back),
        CASES_SHARED(a_death_ends_the_pair_after_its_records),
        CASES_SHARED(a_stopped_receiver_stalls_no_other_pair),
        CASE(every_damaged_address_is_refused),
        CASE(an_ipv6_address_is_reached),
        CASE(long_host_names_are_reached),
        CASE(quotas_count_endpoints_and_pairs),
        CASE(the_bandwidth_cap_holds_messages_back),
        CASE(a_program_that_never_has_to_wait_still_receives),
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
