/* Endpoints whose peers, or whose daemons, close, freeze, die or restart. */
#include "tests/system/endpoint_cases.h"

#define HUGE_SIZE (16 * MIB)
#define NAMED "endpoint "

struct errand {
    char socket[128];
    struct gpurdma_address parent;
    size_t bytes; /* that it sends, if any */
};

static void send_and_linger(struct child *parent, const void *argument)
{
    const struct errand *errand = argument;
    struct party self = party_beside(&(struct party){.client = client_open_socket(errand->socket)}, 0);
    must(gpurdma_peer_of(self.endpoint, &errand->parent, &self.other));
    if (errand->bytes)
        party_send(&self, 1, scoped_alloc(errand->bytes), errand->bytes, NULL);
    child_send(parent, &self.address, sizeof(self.address));
    child_hear(parent);
}

static struct child *start_other(struct party *party, const struct daemon *daemon, size_t bytes)
{
    struct errand errand = {.parent = party->address, .bytes = bytes};
    struct party other = {0};
    snprintf(errand.socket, sizeof(errand.socket), "%s", daemon->socket);
    struct child *child = child_start(send_and_linger, &errand, sizeof(errand), NULL);
    child_receive(child, &other.address, sizeof(other.address));
    party->other = party_peer(party, &other);
    return child;
}

static void a_death_ends_what_waits_for_it(const void *setting)
{
    uint8_t *buffer = scoped_alloc(LARGEST_SIZE);
    struct party self = party_new(daemons[0], 0);
    struct child *child = start_other(&self, daemons[is_far(setting)], 0);
    gpurdma_request anyone, receive = party_recv(&self, 1, buffer, 8, NULL);
    must(gpurdma_recv(self.endpoint, GPURDMA_ANY_PEER, 5, GPURDMA_EXACT_TAG, NULL, 0, NULL, &anyone));
    process_kill(child->process);
    expect_failure(&self, receive, EOWNERDEAD, NAMED);
    expect_failure(&self, party_recv(&self, 1, buffer, 8, NULL), EOWNERDEAD, NAMED);
    expect_failure(&self, party_send(&self, 1, buffer, 8, OPTS(.flags = GPURDMA_BUFFERED)), EOWNERDEAD,
                   NAMED);
    struct gpurdma_envelope envelope = {.size = sizeof(envelope)};
    must_fail(EOWNERDEAD, gpurdma_probe(self.endpoint, self.other, 0, 0, 0, 0, -1, &envelope));

    child = start_other(&self, daemons[is_far(setting)], LARGEST_SIZE);
    party_probe(&self, 1, 0);
    freeze(child->pid);
    receive = party_recv(&self, 1, buffer, LARGEST_SIZE, NULL);
    gpurdma_request send = party_send(&self, 2, buffer, LARGEST_SIZE, NULL);
    process_kill(child->process);
    expect_failure(&self, receive, EOWNERDEAD, NAMED);
    expect_failure(&self, send, EOWNERDEAD, NAMED);
    assert_int_equal(daemon_number(self.daemon, "grants"), 0);
    must_fail(EINPROGRESS, gpurdma_wait(self.client, anyone, 0));
}

static void a_frozen_sender_cannot_outstay_a_deadline(const void *setting)
{
    uint8_t *buffer = scoped_alloc(LARGEST_SIZE);
    struct party self = party_new(daemons[0], 0);
    struct child *child = start_other(&self, daemons[is_far(setting)], LARGEST_SIZE);
    party_probe(&self, 1, 0);
    freeze(child->pid);
    pattern_fill(buffer, LARGEST_SIZE, SEED, 0);
    expect_failure(&self, party_recv(&self, 1, buffer, LARGEST_SIZE, OPTS(.timeout_ms = 1)), ETIMEDOUT,
                   NAMED);
    assert_int_equal(daemon_number(self.daemon, "grants"), 0);
    thaw(child->pid);
    sleep_ms(A_WHILE_MS);
    assert_int_equal(pattern_match(buffer, LARGEST_SIZE, SEED, 0), LARGEST_SIZE);
}

static void closing_delivers_what_has_succeeded(const void *setting)
{
    enum { COUNT = 300, BYTES = 2000 };
    struct couple c = couple_new(setting, 0);
    struct buffer *large = buffer_new(c.a.client, MEMORY_SHARED, LARGEST_SIZE, SEED);
    uint8_t bytes[BYTES];
    gpurdma_request unmatched = party_send(&c.a, COUNT, large->address, LARGEST_SIZE, NULL);
    gpurdma_request posted = party_recv(&c.a, 1, NULL, 0, NULL);
    for (size_t i = 0; i < COUNT; i++) {
        pattern_fill(bytes, BYTES, SEED, i);
        must(gpurdma_send(c.a.endpoint, c.a.other, i, bytes, BYTES, OPTS(.flags = GPURDMA_BUFFERED), NULL));
    }
    gpurdma_endpoint_close(c.a.endpoint);
    must_fail(ECANCELED, gpurdma_wait(c.a.client, unmatched, 0));
    must_fail(ECANCELED, gpurdma_wait(c.a.client, posted, 0));
    expect_failure(&c.b, party_recv(&c.b, COUNT + 1, NULL, 0, NULL), EOWNERDEAD, NAMED);
    for (size_t i = 0; i < COUNT; i++) {
        must(result_of(c.b.client, party_recv(&c.b, i, bytes, BYTES, NULL)));
        assert_int_equal(pattern_match(bytes, BYTES, SEED, i), BYTES);
    }
    expect_no_message(&c.b);

    struct party late = party_beside(&c.b, 0);
    late.other = party_peer(&late, &c.a);
    expect_failure(&late, party_send(&late, 1, NULL, 0, NULL), EOWNERDEAD, NAMED);
}

static void only_a_buffered_send_succeeds_past_a_frozen_daemon(void)
{
    struct couple c = couple_new(&two_nodes, 0);
    parties_greet(&c.a, &c.b);
    freeze(c.b.daemon->pid);
    gpurdma_request plain = party_send(&c.a, 1, NULL, 0, NULL);
    gpurdma_request late = party_send(&c.a, 2, NULL, 0, OPTS(.timeout_ms = A_WHILE_MS));
    int buffered = result_of(c.a.client, party_send(&c.a, 3, NULL, 0, OPTS(.flags = GPURDMA_BUFFERED)));
    struct gpurdma_completion timed_out = completion_of(c.a.client, late);
    int running = gpurdma_wait(c.a.client, plain, 0);
    thaw(c.b.daemon->pid);
    require(buffered == 0 && running == -EINPROGRESS);
    require(timed_out.status == -ETIMEDOUT && (timed_out.flags & GPURDMA_OUTCOME_UNKNOWN));
    must(result_of(c.a.client, plain));
    party_probe(&c.b, 3, 0);
}

static gpurdma_peer visit(const struct party *server)
{
    struct party visitor = party_beside(server, 0);
    gpurdma_request receive;
    visitor.other = party_peer(&visitor, server);
    must(gpurdma_recv(server->endpoint, GPURDMA_ANY_PEER, 0, ANY_TAG, NULL, 0, NULL, &receive));
    must(result_of(visitor.client, party_send(&visitor, 1, NULL, 0, NULL)));
    gpurdma_endpoint_close(visitor.endpoint);
    struct party replier = *server;
    replier.other = completion_of(server->client, receive).peer;
    must_fail(EOWNERDEAD, result_of(server->client, party_recv(&replier, 1, NULL, 0, NULL)));
    return replier.other;
}

static void departed_strangers_do_not_pile_up(void)
{
    struct party server = party_new(daemons[0], 0);
    struct gpurdma_address address;
    gpurdma_peer stranger = visit(&server), named = visit(&server), forgotten = visit(&server), again,
                 latest = 0;
    must(gpurdma_peer_address(server.endpoint, forgotten, &address));
    must(gpurdma_peer_of(server.endpoint, &address, &again));
    must(gpurdma_peer_forget(server.endpoint, forgotten));
    must(gpurdma_peer_address(server.endpoint, named, &address));
    must(gpurdma_peer_of(server.endpoint, &address, &again));
    assert_int_equal(again, named);
    for (size_t i = 0; i < 1024; i++)
        latest = visit(&server);
    must(gpurdma_peer_address(server.endpoint, latest, &address));
    must(gpurdma_peer_address(server.endpoint, named, &address));
    must_fail(EOWNERDEAD, gpurdma_peer_address(server.endpoint, stranger, &address));
    must_fail(EOWNERDEAD, gpurdma_send(server.endpoint, forgotten, 0, NULL, 0, NULL, NULL));
}

/* A large message, of which the relay holds most back. */
struct stalled {
    struct relay *relay;
    struct party a, b;
    struct buffer *source, *target;
    gpurdma_request send, receive;
};

static struct stalled stall_a_message(enum memory kind)
{
    struct daemon_options options = {.arguments =
                                         WORDS("--peer-timeout", "30000", "--restart-wait", "30000")};
    struct relay *relay = relay_start();
    struct couple c = couple_on(daemon_start(&options), daemon_start_behind(relay, &options), 0);
    struct stalled s = {relay, c.a, c.b, .source = buffer_new(c.a.client, kind, HUGE_SIZE, SEED),
                        .target = buffer_new(c.b.client, kind, HUGE_SIZE, 0)};
    must(result_of(s.a.client, party_send(&s.a, 2, "early", 5, NULL)));
    relay_stall_after(relay, HUGE_SIZE / 4);
    s.send = party_send(&s.a, 1, s.source->address, HUGE_SIZE, NULL);
    s.receive = party_recv(&s.b, 1, s.target->address, HUGE_SIZE, NULL);
    wait_until(relay_state(relay).stalled);
    assert_int_equal(daemon_number(s.b.daemon, "grants"), 1);
    return s;
}

static bool gets_through(const struct party *from, const struct party *to)
{
    gpurdma_request receive = party_recv(to, 3, NULL, 0, NULL);
    int sent = result_of(from->client, party_send(from, 3, NULL, 0, NULL));
    if (sent < 0)
        must(gpurdma_cancel(to->client, receive));
    return result_of(to->client, receive) == 0 && sent == 0;
}

static void expect_recovery(const struct stalled *s)
{
    char early[8] = "";
    wait_until(gets_through(&s->a, &s->b) && gets_through(&s->b, &s->a));
    must(result_of(s->b.client, party_recv(&s->b, 2, early, sizeof(early), NULL)));
    assert_string_equal(early, "early");
    check_message(&s->a, s->source, SEED, &s->b, s->target, LARGEST_SIZE, false);
    assert_int_equal(daemon_number(s->b.daemon, "grants"), 0);
}

static const bool senders = true, receivers = false;

static void a_restart_fails_no_message(const void *of_sender)
{
    struct stalled s = stall_a_message(MEMORY_SHARED);
    struct daemon *daemon = *(const bool *)of_sender ? s.a.daemon : s.b.daemon;
    process_signal(daemon->process, SIGTERM);
    relay_stall(s.relay, false);
    assert_int_equal(process_wait(daemon->process), 0);
    gpurdma_request meanwhile = party_send(&s.a, 4, NULL, 0, NULL);
    daemon_start_again(daemon);
    must(result_of(s.a.client, s.send));
    must(result_of(s.a.client, meanwhile));
    must(result_of(s.b.client, s.receive));
    buffer_expect_all(s.target, SEED);
    expect_recovery(&s);
}

static void a_crash_fails_the_message_in_flight(const void *of_sender)
{
    struct stalled s = stall_a_message(MEMORY_SHARED);
    struct daemon *daemon = *(const bool *)of_sender ? s.a.daemon : s.b.daemon;
    daemon_kill(daemon);
    relay_cut(s.relay);
    relay_stall(s.relay, false);
    if (*(const bool *)of_sender)
        expect_failure(&s.a, s.send, ECONNRESET, NAMED);
    else
        expect_failure(&s.b, s.receive, ECONNRESET, NAMED);
    const struct party *orphan = *(const bool *)of_sender ? &s.a : &s.b;
    expect_failure(orphan, party_send(orphan, 9, NULL, 0, NULL), ECONNRESET, NAMED);
    daemon_start_again(daemon);
    if (*(const bool *)of_sender)
        expect_failure(&s.b, s.receive, EHOSTUNREACH, NAMED);
    else
        expect_failure(&s.a, s.send, EHOSTUNREACH, NAMED);
    expect_recovery(&s);
}

static void releasing_a_region_cancels_its_message(void)
{
    struct stalled s = stall_a_message(MEMORY_SHARED);
    buffer_release(s.target);
    relay_stall(s.relay, false);
    must_fail(ECANCELED, result_of(s.b.client, s.receive));
    expect_failure(&s.a, s.send, ECANCELED, "gave the message up");
}

static void deregistering_fails_no_message(const void *of_sender)
{
    struct stalled s = stall_a_message(MEMORY_MALLOC);
    bool sender = *(const bool *)of_sender;
    buffer_release(sender ? s.source : s.target);
    relay_stall(s.relay, false);
    expect_fallback(&s.a, s.send, sender ? "released" : "");
    expect_fallback(&s.b, s.receive, sender ? "the sender" : "released");
    buffer_expect_all(s.target, SEED);
}

/* A race on purpose. */
__attribute__((no_sanitize("thread"), noinline)) static bool has_begun_to_fill(const volatile uint8_t *target)
{
    return *target;
}

static struct couple couple_behind(struct relay *relay)
{
    struct daemon_options options = {.arguments = WORDS("--peer-timeout", "60s", "--interfaces", "none")};
    struct couple c = couple_on(daemon_start(&options), daemon_start_behind(relay, &options), 0);
    must(result_of(c.a.client,
                   party_send(&c.a, 2, "early", 5, NULL))); /* so that it dials, through the relay */
    must(result_of(c.b.client, party_recv(&c.b, 2, scoped_alloc(5), 5, NULL)));
    parties_greet(&c.a, &c.b);
    return c;
}

/* All of the message is in the sender's ring, so its last bytes still arrive. */
static void a_receive_that_fails_halfway_fails_its_send(void)
{
    const size_t bytes = 200 * KIB;
    struct relay *relay = relay_start();
    struct couple c = couple_behind(relay);
    uint8_t *source = memset(scoped_alloc(bytes), 1, bytes), *target = scoped_alloc(bytes);
    gpurdma_request receive = party_recv(&c.b, 1, target, bytes, NULL);
    relay_stall_after(relay, bytes / 2);
    gpurdma_request send = party_send(&c.a, 1, source, bytes, NULL);
    wait_until(relay_state(relay).stalled && has_begun_to_fill(target));
    must(gpurdma_cancel(c.b.client, receive));
    must_fail(ECANCELED, result_of(c.b.client, receive));
    relay_stall(relay, false);
    must_fail(ECANCELED, result_of(c.a.client, send));
    parties_greet(&c.a, &c.b);
}

static void drop_what_is_held(struct relay *relay)
{
    relay_cut(relay);
    relay_stall(relay, false);
}

static void a_buffered_send_outlasts_a_close_in_an_outage(void)
{
    struct relay *relay = relay_start();
    struct couple c = couple_behind(relay);
    char *bytes = scoped_alloc(5);
    gpurdma_request receive = party_recv(&c.b, 1, bytes, 5, NULL);
    relay_stall(relay, true);
    must(result_of(c.a.client, party_send(&c.a, 1, "last", 5, OPTS(.flags = GPURDMA_BUFFERED))));
    gpurdma_endpoint_close(c.a.endpoint);
    wait_until(daemon_number(c.a.daemon, "clients") > 0); /* a call, by which the daemon has seen the close */
    drop_what_is_held(relay);
    must(result_of(c.b.client, receive));
    assert_string_equal(bytes, "last");
    must_fail(EOWNERDEAD, result_of(c.b.client, party_recv(&c.b, 1, NULL, 0, NULL)));
}

static void a_send_succeeds_though_its_receivers_last_word_is_lost(void)
{
    struct relay *relay = relay_start();
    struct couple c = couple_behind(relay);
    gpurdma_request receive = party_recv(&c.b, 1, NULL, 0, NULL);
    /* The message waits in the socket of a frozen daemon, whose answers then meet the stall. */
    freeze(c.b.daemon->pid);
    uint64_t before = relay_state(relay).bytes;
    static char bytes[4 * KIB];
    gpurdma_request send = party_send(&c.a, 1, bytes, sizeof(bytes), NULL);
    wait_until(relay_state(relay).bytes > before + sizeof(bytes) + 64);
    relay_stall(relay, true);
    thaw(c.b.daemon->pid);
    must_fail(EMSGSIZE, result_of(c.b.client, receive));
    gpurdma_endpoint_close(c.b.endpoint);
    wait_until(daemon_number(c.b.daemon, "clients") > 0);
    drop_what_is_held(relay);
    must(result_of(c.a.client, send));
}

enum { PIPE_BYTES = 256 * KIB };

static int put_bytes(const struct party *party, char byte, size_t count)
{
    static char bytes[PIPE_BYTES];
    struct gpurdma_range from = {memset(bytes, byte, count), count};
    return (int)gpurdma_pipe_put(party->endpoint, party->other, &from, 1);
}

static int get_bytes(const struct party *party, char *bytes, size_t count)
{
    return (int)gpurdma_pipe_get(party->endpoint, party->other, &(struct gpurdma_range){bytes, count}, 1);
}

static int send_nothing(const struct party *party, uint64_t tag, unsigned flags)
{
    return result_of(party->client, party_send(party, tag, NULL, 0, OPTS(.flags = flags)));
}

static void sleep_through_a_restart(struct child *parent, const void *argument)
{
    const struct errand *errand = argument;
    struct party self = party_beside(&(struct party){.client = client_open_socket(errand->socket)}, 0);
    must(gpurdma_peer_of(self.endpoint, &errand->parent, &self.other));
    require(put_bytes(&self, 'o', KIB) == KIB);
    must(send_nothing(&self, 1, 0));
    gpurdma_request pending = party_recv(&self, 1, NULL, 0, NULL);
    child_send(parent, &self.address, sizeof(self.address));
    bool loses_a_send = child_hear(parent); /* the daemon is away by now */
    if (loses_a_send)
        must(send_nothing(&self, 4, GPURDMA_BUFFERED));
    require(put_bytes(&self, 'l', 1) == 1);
    child_tell(parent, 0);

    must_fail(EHOSTUNREACH, result_of(self.client, pending));
    must(result_of(self.client, party_recv(&self, 2, NULL, 0, NULL)));
    if (loses_a_send)
        must_fail(EPIPE, send_nothing(&self, 3, GPURDMA_BUFFERED));
    must_fail(EPIPE, put_bytes(&self, 'n', 1));
    for (int left = PIPE_BYTES; left > 0;) /* all of the new credit, while the old bytes are unread */
        left -= must(put_bytes(&self, 'n', (size_t)left));
    must(send_nothing(&self, 3, 0));
    must_fail(EPIPE, get_bytes(&self, (char[1]){0}, 1)); /* though no byte ever came */
    child_hear(parent);
}

static void come_back_after_a_restart(bool loses_a_send)
{
    struct daemon *daemon =
        daemon_start(&(struct daemon_options){.arguments = WORDS("--restart-wait", "60s")});
    struct party self = party_new(daemons[0], 0), other = {0};
    struct errand errand = {.parent = self.address};
    snprintf(errand.socket, sizeof(errand.socket), "%s", daemon->socket);
    struct child *child = child_start(sleep_through_a_restart, &errand, sizeof(errand), NULL);
    child_receive(child, &other.address, sizeof(other.address));
    self.other = party_peer(&self, &other);
    gpurdma_request pending = party_recv(&self, 3, NULL, 0, NULL);
    daemon_stop_for_restart(daemon);
    child_tell(child, loses_a_send);
    child_hear(child);
    freeze(child->pid);
    daemon_start_again(daemon);
    expect_failure(&self, pending, EOWNERDEAD, NAMED);

    thaw(child->pid);
    wait_until(send_nothing(&self, 2, 0) == 0);
    must(result_of(self.client, party_recv(&self, 3, NULL, 0, NULL)));
    must_fail(EPIPE, put_bytes(&self, 'n', 1));
    assert_int_equal(put_bytes(&self, 'n', 1), 1);

    /* The gap is still reported once the new pair has ended too. */
    pending = party_recv(&self, 3, NULL, 0, NULL);
    child_tell(child, 0);
    child_finish(child);
    expect_failure(&self, pending, EOWNERDEAD, NAMED);
    char *bytes = scoped_alloc(PIPE_BYTES + 2);
    must_fail(EPIPE, get_bytes(&self, bytes, 1));
    expect_text(gpurdma_last_error(), "agree with the peer");
    assert_int_equal(get_bytes(&self, bytes, PIPE_BYTES + 1), PIPE_BYTES);
    assert_int_equal(strspn(bytes, "n"), PIPE_BYTES);
    must_fail(EOWNERDEAD, get_bytes(&self, bytes, 1));
}

static void a_program_that_slept_through_a_restart_comes_back(void)
{
    come_back_after_a_restart(false);
}

static void a_buffered_send_that_was_lost_fails_the_next(void)
{
    come_back_after_a_restart(true);
}

static void a_silent_node_is_reported_and_comes_back(void)
{
    struct daemon_options options = {.arguments = WORDS("--peer-timeout", "1500")};
    struct couple c = couple_on(daemon_start(&options), daemon_start(&options), 0);
    struct buffer *source = buffer_new(c.a.client, MEMORY_SHARED, LARGEST_SIZE, SEED);
    struct buffer *target = buffer_new(c.a.client, MEMORY_SHARED, LARGEST_SIZE, OTHER_SEED);
    wait_until(gets_through(&c.a, &c.b));
    gpurdma_request theirs = party_send(&c.b, 5, scoped_alloc(LARGEST_SIZE), LARGEST_SIZE, NULL);
    party_probe(&c.a, 5, 0);
    freeze(c.b.daemon->pid);
    gpurdma_request requests[] = {
        party_send(&c.a, 1, NULL, 0, NULL), party_send(&c.a, 2, source->address, LARGEST_SIZE, NULL),
        party_recv(&c.a, 4, NULL, 0, NULL), party_recv(&c.a, 5, target->address, LARGEST_SIZE, NULL)};
    for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
        expect_failure(&c.a, requests[i], EHOSTUNREACH, NAMED);
    assert_int_equal(daemon_number(c.a.daemon, "grants"), 0);
    thaw(c.b.daemon->pid);
    require(result_of(c.b.client, theirs) < 0);
    wait_until(gets_through(&c.a, &c.b) && gets_through(&c.b, &c.a));
    buffer_expect_all(target, OTHER_SEED);
}

static void neighbours_need_no_daemon(void)
{
    struct daemon *daemon = daemon_start(NULL);
    struct couple c = couple_on(daemon, daemon, 0);
    struct buffer *source = unregistered(&c.a, MEMORY_MALLOC, LARGEST_SIZE, SEED);
    struct buffer *target = unregistered(&c.b, MEMORY_MALLOC, LARGEST_SIZE + KIB, 0);
    parties_greet(&c.a, &c.b);
    daemon_kill(daemon);
    check_message(&c.a, source, SEED, &c.b, target, LARGEST_SIZE, true);
    daemon_start_again(daemon);
    parties_greet(&c.a, &c.b);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASES_SHARED(a_death_ends_what_waits_for_it),
        CASES_SHARED(a_frozen_sender_cannot_outstay_a_deadline),
        CASES_SHARED(closing_delivers_what_has_succeeded),
        CASE(only_a_buffered_send_succeeds_past_a_frozen_daemon),
        CASE(departed_strangers_do_not_pile_up),
        CASE_IN(a_restart_fails_no_message, senders),
        CASE_IN(a_restart_fails_no_message, receivers),
        CASE_IN(a_crash_fails_the_message_in_flight, senders),
        CASE_IN(a_crash_fails_the_message_in_flight, receivers),
        CASE(releasing_a_region_cancels_its_message),
        CASE_IN(deregistering_fails_no_message, senders),
        CASE_IN(deregistering_fails_no_message, receivers),
        CASE(a_receive_that_fails_halfway_fails_its_send),
        CASE(a_buffered_send_outlasts_a_close_in_an_outage),
        CASE(a_send_succeeds_though_its_receivers_last_word_is_lost),
        CASE(a_program_that_slept_through_a_restart_comes_back),
        CASE(a_buffered_send_that_was_lost_fails_the_next),
        CASE(a_silent_node_is_reported_and_comes_back),
        CASE(neighbours_need_no_daemon),
    };
    start_daemons();
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
