/* Copies between two regions on other nodes, which the requester's node never carries. */
#include "tests/support/support.h"

#define SIZE (5 * MIB + 4099)
#define LONG_SIZE (48 * MIB) /* more than is under way at once */

struct trio_setting {
    bool one_peer;
    enum memory kind;
    size_t size;
    unsigned peer_timeout_ms;
};

struct party {
    struct daemon *daemon;
    struct relay *wire;
    struct buffer *buffer;
    const char *token;
    gpurdma_region *attached;
};

struct trio {
    struct daemon *home;
    gpurdma_client *client;
    struct party src, dst;
    size_t size;
};

static void join(struct trio *trio, struct party *party, enum memory kind, uint64_t seed, unsigned access)
{
    party->buffer = buffer_new(client_open(party->daemon), kind, trio->size, seed);
    party->token = share(party->buffer->region, access);
    party->attached = attach(trio->client, party->token);
}

static struct trio trio_new(struct trio_setting setting)
{
    if (setting.kind == MEMORY_GPU && gpu_problem())
        skip_because(gpu_problem());
    const char *limit = scoped_text("%u", setting.peer_timeout_ms ?: PATIENCE_MS / 2);
    struct daemon_options options = {.arguments = WORDS("--peer-timeout", limit, "--restart-wait", limit)};
    struct trio trio = {
        .size = setting.size ?: SIZE, .home = daemon_start(&options), .src.wire = relay_start()};
    trio.src.daemon = daemon_start_behind(trio.src.wire, &options);
    trio.dst = trio.src;
    if (!setting.one_peer) {
        trio.dst.wire = relay_start();
        trio.dst.daemon = daemon_start_behind(trio.dst.wire, &options);
    }
    trio.client = client_open(trio.home);
    join(&trio, &trio.src, setting.kind, NEAR_SEED, GPURDMA_READ);
    join(&trio, &trio.dst, setting.kind, FAR_SEED, GPURDMA_WRITE);
    return trio;
}

static gpurdma_request start(const struct trio *trio, const struct gpurdma_copy_opts *opts)
{
    return copy_start(trio->dst.attached, 0, trio->src.attached, 0, trio->size, opts);
}

static gpurdma_request start_stalled(const struct trio *trio, const struct gpurdma_copy_opts *opts)
{
    relay_stall_after(trio->dst.wire, 2 * MIB);
    gpurdma_request request = start(trio, opts);
    wait_until(relay_state(trio->dst.wire).stalled);
    return request;
}

static void expect_arrival(const struct trio *trio, gpurdma_request request)
{
    struct gpurdma_completion done = completion_of(trio->client, request);
    must(done.status);
    assert_int_equal(done.bytes, trio->size);
    buffer_expect_all(trio->dst.buffer, NEAR_SEED);
    assert_int_equal(daemon_counter(trio->home, "tcp_bytes_sent"), 0);
    assert_int_equal(daemon_counter(trio->home, "tcp_bytes_received"), 0);
}

static void the_bytes_go_straight(const void *argument)
{
    const struct trio_setting *setting = argument;
    struct trio trio = trio_new(*setting);
    expect_arrival(&trio, start(&trio, NULL));
    uint64_t on_the_wire = setting->one_peer ? 0 : SIZE;
    assert_int_equal(daemon_counter(trio.src.daemon, "tcp_bytes_sent"), on_the_wire);
    assert_int_equal(daemon_counter(trio.dst.daemon, "tcp_bytes_received"), on_the_wire);
}

static void pages_keep_their_order(void)
{
    enum { PAGE = 512, PAGES = 5000 };
    struct trio trio = trio_new((struct trio_setting){0});
    uint64_t *from = scoped_alloc(PAGES * sizeof(*from)), *to = scoped_alloc(PAGES * sizeof(*to));
    random_offsets(from, PAGES, SIZE / PAGE, PAGE, 1);
    random_offsets(to, PAGES, PAGES, 2UL * PAGE, 2);
    gpurdma_request request;
    must(gpurdma_copy_pages(trio.dst.attached, to, trio.src.attached, from, PAGES, PAGE, NULL, &request));
    must(result_of(trio.client, request));
    for (size_t i = 0; i < PAGES; i++) {
        buffer_expect(trio.dst.buffer, to[i], PAGE, NEAR_SEED, from[i]);
        buffer_expect(trio.dst.buffer, to[i] + PAGE, PAGE, FAR_SEED, to[i] + PAGE);
    }
}

static void the_tokens_access_holds(void)
{
    struct trio trio = trio_new((struct trio_setting){0});
    must_fail(EACCES, copy_now(trio.client, trio.src.attached, 0, trio.dst.attached, 0, SIZE, NULL));
    must_fail(ERANGE, copy_now(trio.client, trio.dst.attached, 1, trio.src.attached, 0, SIZE, NULL));
    buffer_expect_all(trio.src.buffer, NEAR_SEED);
    buffer_expect_all(trio.dst.buffer, FAR_SEED);
}

static struct buffer *signal_to(const struct trio *trio, const struct party *party,
                                struct gpurdma_copy_opts *opts)
{
    struct buffer *word = buffer_new(party->buffer->client, MEMORY_SHARED, sizeof(uint64_t), 0);
    *opts = *OPTS(.signal_region = buffer_attach(trio->client, word, GPURDMA_WRITE),
                  .signal = GPURDMA_SIGNAL_ADD, .signal_value = 1);
    return word;
}

static void a_signal_on_either_peer_follows_the_bytes(void)
{
    struct trio trio = trio_new((struct trio_setting){0});
    const struct party *parties[] = {&trio.src, &trio.dst};
    for (size_t i = 0; i < ARRAY_SIZE(parties); i++) {
        struct gpurdma_copy_opts opts;
        struct buffer *word = signal_to(&trio, parties[i], &opts);
        buffer_fill(trio.dst.buffer, FAR_SEED);
        gpurdma_request request = start_stalled(&trio, &opts);
        expect_running(trio.client, request);
        assert_int_equal(buffer_word(word, 0), 0);
        relay_stall(trio.dst.wire, false);
        wait_until(buffer_word(word, 0));
        buffer_expect_all(trio.dst.buffer, NEAR_SEED);
        expect_arrival(&trio, request);
        assert_int_equal(buffer_word(word, 0), 1);
    }
}

static void the_destinations_lease_guards_it(const void *argument)
{
    struct trio trio = trio_new(*(const struct trio_setting *)argument);
    gpurdma_client *owner = trio.dst.buffer->client;
    uint64_t lease;
    gpurdma_request closing;
    must(gpurdma_lease_open(owner, &lease));
    expect_arrival(&trio, start(&trio, OPTS(.lease = lease)));
    must(gpurdma_lease_close(owner, lease, NULL, &closing));
    must(result_of(owner, closing));
    buffer_fill(trio.dst.buffer, NEW_SEED);
    must_fail(ESTALE, result_of(trio.client, start(&trio, OPTS(.lease = lease))));
    buffer_expect_all(trio.dst.buffer, NEW_SEED);
}

static void a_cancel_ends_it_without_its_signal(void)
{
    struct trio trio = trio_new((struct trio_setting){.size = LONG_SIZE});
    struct gpurdma_copy_opts opts;
    struct buffer *word = signal_to(&trio, &trio.src, &opts);
    gpurdma_request request = start_stalled(&trio, &opts);
    must(gpurdma_cancel(trio.client, request));
    struct gpurdma_completion done = completion_of(trio.client, request);
    must_fail(EHOSTUNREACH, done.status);
    require(done.flags & GPURDMA_OUTCOME_UNKNOWN);
    buffer_expect(trio.dst.buffer, 0, done.bytes, NEAR_SEED, 0);
    relay_stall(trio.dst.wire, false);
    expect_arrival(&trio, start(&trio, NULL));
    assert_int_equal(buffer_word(word, 0), 0);
}

/* What the owner writes after the revocation is neither overwritten nor passed on. */
static void a_revocation_ends_it(const void *argument)
{
    struct trio trio = trio_new((struct trio_setting){.size = LONG_SIZE});
    const struct party *party = *(const bool *)argument ? &trio.src : &trio.dst;
    gpurdma_request request = start_stalled(&trio, NULL);
    must(gpurdma_revoke(party->buffer->region, party->token));
    buffer_fill(party->buffer, NEW_SEED);
    relay_stall(trio.dst.wire, false);
    must_fail(EKEYREVOKED, result_of(trio.client, request));
    sleep_ms(A_WHILE_MS);
    buffer_expect_all(party->buffer, NEW_SEED);
    for (size_t at = 0; party == &trio.src && at < LONG_SIZE; at += 4 * KIB)
        require(!buffer_holds(trio.dst.buffer, at, sizeof(uint64_t), NEW_SEED, at));
}

static void it_survives_broken_connections(const void *argument)
{
    struct trio trio = trio_new((struct trio_setting){.size = LONG_SIZE});
    struct gpurdma_copy_opts opts;
    struct buffer *word = signal_to(&trio, &trio.dst, &opts);
    gpurdma_request request = start_stalled(&trio, &opts);
    require(relay_cut(*(const bool *)argument ? trio.src.wire : trio.dst.wire) > 0);
    relay_stall(trio.dst.wire, false);
    expect_arrival(&trio, request);
    assert_int_equal(buffer_word(word, 0), 1);
}

static void it_survives_a_clean_restart(const void *argument)
{
    struct trio trio = trio_new((struct trio_setting){.size = LONG_SIZE});
    struct daemon *daemon = *(const bool *)argument ? trio.src.daemon : trio.dst.daemon;
    gpurdma_request request = start_stalled(&trio, NULL);
    process_signal(daemon->process, SIGTERM);
    relay_stall(trio.dst.wire, false);
    assert_int_equal(process_wait(daemon->process), 0);
    daemon_start_again(daemon);
    expect_arrival(&trio, request);
}

static void a_killed_peer_fails_it(const void *argument)
{
    struct trio trio = trio_new((struct trio_setting){.size = LONG_SIZE, .peer_timeout_ms = 2000});
    gpurdma_request request = start_stalled(&trio, NULL);
    daemon_kill(*(const bool *)argument ? trio.src.daemon : trio.dst.daemon);
    relay_stall(trio.dst.wire, false);
    struct gpurdma_completion done = completion_of(trio.client, request);
    must_fail(EHOSTUNREACH, done.status);
    require(done.flags & GPURDMA_OUTCOME_UNKNOWN);
    buffer_expect(trio.dst.buffer, 0, done.bytes, NEAR_SEED, 0);
}

int main(int argc, char **argv)
{
    static const struct trio_setting two_peers = {0}, one_peer = {.one_peer = true};
    static const struct trio_setting staged = {.kind = MEMORY_MALLOC}, gpu = {.kind = MEMORY_GPU};
    static const struct trio_setting one_peer_staged = {.one_peer = true, .kind = MEMORY_MALLOC};
    static const bool source = true, destination = false;
    const struct test_case cases[] = {
        CASE_IN(the_bytes_go_straight, two_peers),
        CASE_IN(the_bytes_go_straight, staged),
        CASE_IN(the_bytes_go_straight, gpu),
        CASE_IN(the_bytes_go_straight, one_peer),
        CASE_IN(the_bytes_go_straight, one_peer_staged),
        CASE(pages_keep_their_order),
        CASE(the_tokens_access_holds),
        CASE(a_signal_on_either_peer_follows_the_bytes),
        CASE_IN(the_destinations_lease_guards_it, two_peers),
        CASE_IN(the_destinations_lease_guards_it, one_peer),
        CASE(a_cancel_ends_it_without_its_signal),
        CASE_IN(a_revocation_ends_it, source),
        CASE_IN(a_revocation_ends_it, destination),
        CASE_IN(it_survives_broken_connections, source),
        CASE_IN(it_survives_broken_connections, destination),
        CASE_IN(it_survives_a_clean_restart, source),
        CASE_IN(it_survives_a_clean_restart, destination),
        CASE_IN(a_killed_peer_fails_it, source),
        CASE_IN(a_killed_peer_fails_it, destination),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
