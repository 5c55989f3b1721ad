/* The transport under endpoints: where its traffic goes, and what it lives through. */
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include "proto/pair.h"
#include "tests/system/pair_cases.h"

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
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
