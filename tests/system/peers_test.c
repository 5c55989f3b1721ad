/* How daemons find, authenticate, keep and lose each other. */
#include <netinet/in.h>
#include <sys/resource.h>

#include "tests/support/rails.h"
#include "tests/support/support.h"
#include "tests/system/mock_peer.h"

#define SIZE (64 * KIB)
#define LINK_CONNECTIONS (1 + PRIORITY_COUNT)
#define HASTY WORDS("--peer-timeout", "1000")
/* Longer than any wait here, so that no time limit can stand in for what a case expects. */
#define PATIENT WORDS("--peer-timeout", "120000")
#define START(...) daemon_start(&(struct daemon_options){__VA_ARGS__})

/* A daemon with one client, whose buffer holds the seed's pattern. */
struct side {
    struct daemon *daemon;
    gpurdma_client *client;
    struct buffer *buffer;
    uint64_t seed;
    const char *token;
};

static struct side side_of(struct daemon *daemon)
{
    static uint64_t seed;
    struct side side = {.daemon = daemon, .client = client_open(daemon), .seed = ++seed};
    side.buffer = buffer_new(side.client, MEMORY_SHARED, SIZE, side.seed);
    side.token = share(side.buffer->region, READ_WRITE);
    return side;
}

static struct token token_of(const struct side *side)
{
    struct token token;
    require(token_parse(side->token, &token) == CAUSE_NONE);
    return token;
}

static void expect_get(const struct side *near, gpurdma_region *region, const struct side *far)
{
    struct buffer *copy = buffer_new(near->client, MEMORY_SHARED, SIZE, 0);
    must(copy_now(near->client, copy->region, 0, region, 0, SIZE, NULL));
    buffer_expect_all(copy, far->seed);
}

static void expect_reach(const struct side *near, const struct side *far)
{
    expect_get(near, attach(near->client, far->token), far);
}

static void expect_words(const char *text, const char *const *words)
{
    for (; *words; words++)
        if (!strstr(text, *words))
            fail_because("'%s' is missing in: %s", *words, text);
}

/* The side's token, as if its daemon were at another address. */
static const char *misaddressed(const struct side *side, const char *address)
{
    struct token token = token_of(side);
    char *text = scoped_alloc(TOKEN_TEXT_MAX);
    snprintf(token.address, sizeof(token.address), "%s", address);
    token_format(&token, text);
    return text;
}

static gpurdma_region *attach_without_waiting(gpurdma_client *client, const char *token)
{
    gpurdma_region *region;
    must(gpurdma_attach_set(client, token, GPURDMA_ATTACH_NO_WAIT, &region, 1));
    return region;
}

static void expect_refusal(const struct side *near, const struct side *far, const char *address, int error,
                           const char *const *words)
{
    gpurdma_region *region;
    must_fail(error, gpurdma_attach(near->client, misaddressed(far, address), &region));
    expect_words(gpurdma_last_error(), words_join(words, WORDS(address)));
}

static void wrong_key_is_told_on_both_sides(void)
{
    struct side near = side_of(START()), far = side_of(START());
    daemon_stop_for_restart(far.daemon);
    far.daemon->options.key_file = new_key_file();
    daemon_start_again(far.daemon);
    expect_refusal(&near, &far, far.daemon->address, EKEYREJECTED,
                   WORDS("another cluster key", "--key-file"));
    wait_until(strstr(daemon_log(far.daemon), "another cluster key"));
    struct output ping = daemon_ctl(near.daemon, WORDS("ping", far.daemon->address));
    require(ping.status != 0);
    expect_words(ping.err, WORDS("another cluster key"));
}

static void certificate_does_not_stand_in_for_the_key(void)
{
    struct side near = side_of(START()), far = side_of(START());
    expect_refusal(&near, &far, certified_port(), EKEYREJECTED, WORDS("--key-file"));
}

static void token_of_another_cluster_is_refused(void)
{
    struct side near = side_of(START()), far = side_of(START(.key_file = new_key_file()));
    gpurdma_region *region;
    must_fail(EXDEV, gpurdma_attach(near.client, far.token, &region));
    expect_words(gpurdma_last_error(), WORDS("another cluster", "--key-file"));
}

static void each_failure_to_reach_has_its_own_text(void)
{
    struct side near = side_of(START(.arguments = PATIENT)), far = side_of(START());
    static const char foreign[] = "HTTP/1.1 400 Bad Request\r\n\r\n";
    struct preamble future = {PREAMBLE_MAGIC, 7, 9, PURPOSE_CONTROL};
    expect_refusal(&near, &far, closed_port(), EHOSTUNREACH, WORDS("refused", "check that gpurdmad runs"));
    expect_refusal(&near, &far, canned_port(foreign, sizeof(foreign)), EHOSTUNREACH, WORDS("not a gpurdmad"));
    expect_refusal(&near, &far, canned_port("no", 2), EHOSTUNREACH, WORDS("not a gpurdmad"));
    expect_refusal(&near, &far, canned_port(&future, sizeof(future)), EPROTONOSUPPORT,
                   WORDS("7 to 9", scoped_text("%u to %u", WIRE_VERSION_OLDEST, WIRE_VERSION), "upgrade"));
    expect_refusal(&near, &far, START()->address, EHOSTUNREACH, WORDS("another daemon", "new token"));
    /* A name with an empty label is turned down without asking any server. */
    expect_refusal(&near, &far, "no..name:1", EHOSTUNREACH, WORDS("not found", "--advertise"));
    expect_reach(&near, &far);
}

static void listener_that_never_answers_is_given_up(void)
{
    struct side near = side_of(START(.arguments = HASTY)), far = side_of(START());
    expect_refusal(&near, &far, silent_port(), EHOSTUNREACH, WORDS("no answer", "firewall"));
    wait_until(tcp_connections(near.daemon) == 0);
}

static void false_addresses_being_dialled_fail_no_other_attach(void)
{
    struct side near = side_of(START(.arguments = PATIENT)), far = side_of(START());
    gpurdma_client *mistaken = client_open(near.daemon);
    for (unsigned i = 0; i < 40; i++)
        attach_without_waiting(mistaken, misaddressed(&far, silent_port()));
    wait_until(tcp_connections(near.daemon) > 1);
    expect_reach(&near, &far);
    wait_until(tcp_connections(near.daemon) == LINK_CONNECTIONS);
}

static void false_address_does_not_displace_the_true_one(void)
{
    struct side near = side_of(START()), far = side_of(START());
    gpurdma_region *region = attach(near.client, far.token), *other;
    daemon_stop(far.daemon);
    must_fail(EHOSTUNREACH, copy_now(near.client, near.buffer->region, 0, region, 0, SIZE, NULL));
    must_fail(EHOSTUNREACH,
              gpurdma_attach(client_open(near.daemon), misaddressed(&far, closed_port()), &other));
    daemon_start_again(far.daemon);
    wait_until(daemon_number(far.daemon, "grants") == 1);
    expect_get(&near, region, &far);
}

static void proxy_in_a_token_carries_no_data(void)
{
    struct side near = side_of(START()), far = side_of(START(.listen = "127.0.0.1:0"));
    struct relay *proxy = relay_start();
    relay_forward_to(proxy, far.daemon->address);
    attach(client_open(near.daemon), misaddressed(&far, relay_address(proxy)));
    expect_reach(&near, &far);
    assert_int_equal(relay_state(proxy).accepted, 1);
    require(relay_state(proxy).bytes < SIZE);
}

static void frozen_peer_is_lost_and_found_again(void)
{
    struct side near = side_of(START(.arguments = WORDS("--peer-timeout", "3000"))), far = side_of(START());
    gpurdma_region *region = attach(near.client, far.token);
    freeze(far.daemon->pid);
    must_fail(EHOSTUNREACH, copy_now(near.client, near.buffer->region, 0, region, 0, SIZE, NULL));
    thaw(far.daemon->pid);
    expect_reach(&near, &far);
}

static void dead_peer_is_lost_without_the_timeout(void)
{
    struct side near = side_of(START(.arguments = PATIENT)), far = side_of(START());
    gpurdma_request watch;
    must(gpurdma_watch(attach(near.client, far.token), NULL, &watch));
    daemon_kill(far.daemon);
    must_fail(EHOSTUNREACH, result_of(near.client, watch));
}

static void restart_is_waited_for(void)
{
    struct side near = side_of(START()), far = side_of(START(.arguments = WORDS("--restart-wait", "60000")));
    gpurdma_region *region = attach(near.client, far.token);
    daemon_stop_for_restart(far.daemon);
    gpurdma_request get = copy_start(near.buffer->region, 0, region, 0, SIZE, NULL);
    must_fail(EINPROGRESS, gpurdma_wait(near.client, get, 500));
    daemon_start_again(far.daemon);
    must(result_of(near.client, get));
    buffer_expect_all(near.buffer, far.seed);
}

static void restart_is_not_waited_for_forever(void)
{
    struct side near = side_of(START()), far = side_of(START(.arguments = WORDS("--restart-wait", "300")));
    gpurdma_region *region = attach(near.client, far.token);
    daemon_stop_for_restart(far.daemon);
    must_fail(EHOSTUNREACH, copy_now(near.client, near.buffer->region, 0, region, 0, SIZE, NULL));
}

static void garbage_and_half_open_connections_disturb_nobody(void)
{
    struct side old = side_of(START()), fresh = side_of(START());
    struct side far = side_of(START(.arguments = PATIENT, .launcher = WORDS("prlimit", "--nofile=256")));
    gpurdma_region *region = attach(old.client, far.token);
    uint64_t random = 1;
    for (unsigned i = 0; i < 30; i++) {
        struct {
            struct preamble preamble;
            uint64_t noise[64];
        } garbage = {.preamble = preamble_make(i % 2 ? PURPOSE_DATA : PURPOSE_CONTROL)};
        for (size_t j = 0; j < ARRAY_SIZE(garbage.noise); j++)
            garbage.noise[j] = random_next(&random);
        int fd = i % 3 ? visit(far.daemon, &garbage, sizeof(garbage))
                       : visit(far.daemon, garbage.noise, sizeof(garbage.noise));
        shutdown(fd, SHUT_WR);
        bytes_until_closed(fd);
    }
    /* More than the daemon has descriptors: silent, cut short, and stuck before TLS. */
    struct preamble preamble = preamble_make(PURPOSE_CONTROL);
    for (unsigned i = 0; i < 450; i++)
        visit(far.daemon, &preamble, sizeof(preamble) * (i % 3) / 2);
    expect_reach(&fresh, &far);
    expect_get(&old, region, &far);
    require(tcp_connections(far.daemon) <= 256 / 4 + 2 * LINK_CONNECTIONS + 1);
}

static void strangers_are_sent_away_in_time(void)
{
    struct daemon *daemon = START(.arguments = HASTY);
    struct preamble preamble = preamble_make(PURPOSE_CONTROL);
    int silent = visit(daemon, "", 0), stuck = visit(daemon, &preamble, sizeof(preamble));
    require(bytes_until_closed(silent) == 0);
    require(bytes_until_closed(stuck) <= sizeof(preamble));
}

static void accepting_resumes_once_there_are_descriptors(void)
{
    struct side near = side_of(START()), far = side_of(START());
    struct rlimit limit;
    must_sys(prlimit(far.daemon->pid, RLIMIT_NOFILE, NULL, &limit));
    must_sys(prlimit(far.daemon->pid, RLIMIT_NOFILE, &(struct rlimit){1, limit.rlim_max}, NULL));
    visit(far.daemon, "", 0);
    wait_until(strstr(daemon_log(far.daemon), "LimitNOFILE"));
    must_sys(prlimit(far.daemon->pid, RLIMIT_NOFILE, &limit, NULL));
    expect_reach(&near, &far);
}

static struct side side_for_mocks(void)
{
    return side_of(START(.listen = "127.0.0.1:0", .key_file = new_key_file(), .arguments = PATIENT));
}

static bool is_admitted(const struct daemon *daemon, struct data_opening opening)
{
    struct ticket answer;
    ssize_t size = recv(visit(daemon, &opening, sizeof(opening)), &answer, sizeof(answer), MSG_WAITALL);
    if (size == 0 || (size < 0 && errno == ECONNRESET))
        return false;
    require(size == sizeof(answer) && answer.is_answer && answer.serial == opening.ticket.serial);
    return true;
}

static void forged_and_replayed_tickets_are_refused(void)
{
    struct side side = side_for_mocks();
    struct token token = token_of(&side);
    Peer__Hello hello = mock_hello(&token.node);
    struct mock_peer *mock = mock_dial(side.daemon);
    require(mock_greet(mock, &hello)->session == mock->secret.id);

    for (size_t byte = 0; byte < sizeof(struct ticket); byte++) {
        struct data_opening forged = mock_opening(mock, 5, PRIORITY_NORMAL);
        ((uint8_t *)&forged.ticket)[byte] ^= 1;
        require(!is_admitted(side.daemon, forged));
    }
    require(!is_admitted(side.daemon, mock_opening(mock, 5, PRIORITY_COUNT)));
    require(is_admitted(side.daemon, mock_opening(mock, 5, PRIORITY_NORMAL)));
    require(!is_admitted(side.daemon, mock_opening(mock, 5, PRIORITY_NORMAL)));
    require(!is_admitted(side.daemon, mock_opening(mock, 4, PRIORITY_NORMAL)));
    require(is_admitted(side.daemon, mock_opening(mock, 6, PRIORITY_NORMAL)));

    struct mock_peer *successor = mock_dial(side.daemon);
    hello.incarnation++;
    require(mock_greet(successor, &hello)->session == successor->secret.id);
    require(!is_admitted(side.daemon, mock_opening(mock, 7, PRIORITY_NORMAL)));
    require(is_admitted(side.daemon, mock_opening(successor, 1, PRIORITY_NORMAL)));
}

static void overtaken_hello_leaves_the_session_alone(void)
{
    struct side side = side_for_mocks();
    struct token token = token_of(&side);
    Peer__Hello hello = mock_hello(&token.node);
    hello.serial = 2;
    uint64_t session = mock_greet(mock_dial(side.daemon), &hello)->session;
    hello.serial = 1;
    require(mock_greet(mock_dial(side.daemon), &hello)->verdict == PEER__VERDICT__CROSSED);
    hello.serial = 3;
    hello.session = session;
    require(session != 0 && mock_greet(mock_dial(side.daemon), &hello)->session == session);
}

static void peer_without_a_common_version_gets_no_session(void)
{
    struct side side = side_for_mocks();
    struct token token = token_of(&side);
    Peer__Hello hello = mock_hello(&token.node);
    hello.oldest_version = hello.newest_version = WIRE_VERSION + 1;
    const Peer__Hello *answer = mock_greet(mock_dial(side.daemon), &hello);
    require(answer->verdict == PEER__VERDICT__REFUSED && answer->session == 0);
    require(answer->newest_version == WIRE_VERSION);
    hello.oldest_version = WIRE_VERSION;
    require(mock_greet(mock_dial(side.daemon), &hello)->verdict == PEER__VERDICT__ACCEPTED);
}

static void unknown_messages_are_ignored_and_malformed_ones_are_not(void)
{
    static const uint8_t field_1000[] = {3, 0, 0, 0, 0xc2, 0x3e, 0};
    static const uint8_t malformed[][6] = {{2, 0, 0, 0, 0x0a, 0x7f}, {1, 0, 0, 4 /* 64 MiB + 1 */}};
    struct side side = side_for_mocks();
    struct token token = token_of(&side);
    Peer__Hello hello = mock_hello(&token.node);
    Peer__Resolve resolve = PEER__RESOLVE__INIT;
    resolve.grant = (ProtobufCBinaryData){sizeof(token.grant.bytes), token.grant.bytes};
    Peer__Message question = PEER__MESSAGE__INIT;
    question.body_case = PEER__MESSAGE__BODY_RESOLVE;
    question.resolve = &resolve;

    for (size_t i = 0; i < ARRAY_SIZE(malformed); i++, hello.serial++) {
        struct mock_peer *mock = mock_dial(side.daemon);
        mock_greet(mock, &hello);
        mock_write(mock, field_1000, sizeof(field_1000));
        mock_send(mock, &question);
        require(mock_await(mock, PEER__MESSAGE__BODY_RESOLVED)->resolved->n_members == 1);
        mock_write(mock, malformed[i], sizeof(malformed[i]));
        bytes_until_closed(mock->fd);
    }
}

static void answer_resolve(struct mock_peer *mock, const Peer__Resolve *resolve, uint64_t size)
{
    Peer__Member member = PEER__MEMBER__INIT, *members = &member;
    Peer__Resolved resolved = PEER__RESOLVED__INIT;
    Peer__Message message = PEER__MESSAGE__INIT;
    member.size = size;
    resolved.grant = resolve->grant;
    resolved.serial = resolve->serial;
    resolved.access = READ_WRITE;
    resolved.n_members = 1;
    resolved.members = &members;
    message.body_case = PEER__MESSAGE__BODY_RESOLVED;
    message.resolved = &resolved;
    mock_send(mock, &message);
}

/* The owner has forgotten the holder that the first answer made, and would not have it drain. */
static void answer_to_a_forgotten_resolve_is_not_taken(void)
{
    struct side side = side_for_mocks();
    struct token token = token_of(&side);
    Peer__Hello hello = mock_hello(&token.node);
    struct mock_peer *mock = mock_dial(side.daemon);
    mock_greet(mock, &hello);
    char text[TOKEN_TEXT_MAX];
    struct token mocks = token;
    memcpy(mocks.node.bytes, hello.node.data, sizeof(mocks.node.bytes));
    token_format(&mocks, text);

    gpurdma_region *region = attach_without_waiting(side.client, text);
    const Peer__Resolve *stale = mock_await(mock, PEER__MESSAGE__BODY_RESOLVE)->resolve;
    must(gpurdma_release(region));
    mock_await(mock, PEER__MESSAGE__BODY_FORGET);
    region = attach_without_waiting(side.client, text);
    const Peer__Resolve *fresh = mock_await(mock, PEER__MESSAGE__BODY_RESOLVE)->resolve;
    answer_resolve(mock, stale, SIZE / 2);
    answer_resolve(mock, fresh, SIZE / 4);
    assert_int_equal(region_info(region).bytes, SIZE / 4);
}

static void require_ipv6(void)
{
    struct sockaddr_in6 address = {.sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT};
    int fd = socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        skip_because("this kernel has no IPv6");
    bool bound = bind(fd, (struct sockaddr *)&address, sizeof(address)) == 0;
    close(fd);
    if (!bound)
        skip_because("loopback has no IPv6 address");
}

static void is_reached_at(const void *argument)
{
    const char *listen = argument;
    if (listen[0] == '[')
        require_ipv6();
    struct side near = side_of(START()), far = side_of(START(.listen = listen));
    require(strncmp(token_of(&far).address, listen, strlen(listen) - 1) == 0);
    expect_reach(&near, &far);
    require(daemon_ctl(near.daemon, WORDS("ping", far.daemon->address)).status == 0);
    expect_reach(&far, &near);
}

static void bad_addresses_are_refused_at_the_start(void)
{
    const char *key = new_key_file();
    const char *const *const cases[] = {
        WORDS("HOST:PORT", "--listen", "127.0.0.1"),
        WORDS("HOST:PORT", "--listen", "::1:7000"),
        WORDS("HOST:PORT", "--listen", "127.0.0.1:65536"),
        WORDS("another port", "--listen", silent_port()),
        WORDS("address of this node", "--listen", "no..name:0"),
        WORDS("wildcard", "--listen", "127.0.0.1:0", "--advertise", "0.0.0.0:7000"),
    };
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        const char *const *command =
            WORDS(beside_program("../bin/gpurdmad"), "--socket", scratch_path("sock"), "--key-file", key);
        struct output output = run_program(words_join(command, cases[i] + 1), NULL);
        require(output.status != 0);
        expect_words(output.err, WORDS(cases[i][0]));
    }
}

/* Two sides, each dialled through its relay. */
struct pair {
    struct relay *relays[2];
    struct side sides[2];
};

static struct pair pair_start(void)
{
    struct pair pair;
    for (int i = 0; i < 2; i++) {
        pair.relays[i] = relay_start();
        pair.sides[i] =
            side_of(daemon_start_behind(pair.relays[i], &(struct daemon_options){.arguments = PATIENT}));
    }
    return pair;
}

static void expect_one_session(const struct pair *pair)
{
    for (int i = 0; i < 2; i++) {
        const struct daemon *daemon = pair->sides[i].daemon;
        wait_until(tcp_connections(daemon) == LINK_CONNECTIONS);
        const char *first = strstr(daemon_log(daemon), ": connected");
        require(first && !strstr(first + 1, ": connected"));
    }
}

static void dial_at_once(void)
{
    struct pair pair = pair_start();
    gpurdma_request adds[2];
    for (int i = 0; i < 2; i++) {
        gpurdma_region *region;
        relay_stall(pair.relays[!i], true);
        must(gpurdma_attach_set(pair.sides[i].client, pair.sides[!i].token, GPURDMA_ATTACH_NO_WAIT, &region,
                                1));
        must(gpurdma_fetch_add(region, 0, 1, NULL, NULL, &adds[i]));
    }
    wait_until(relay_state(pair.relays[0]).accepted > 0 && relay_state(pair.relays[1]).accepted > 0);
    for (int i = 0; i < 2; i++)
        relay_stall(pair.relays[i], false);
    for (int i = 0; i < 2; i++)
        must(result_of(pair.sides[i].client, adds[i]));
    expect_one_session(&pair);
}

static void simultaneous_dials_make_one_session(void)
{
    for (unsigned round = 0; round < 30; round++) {
        uint64_t mark = cleanup_mark();
        dial_at_once();
        cleanup_to(mark);
    }
}

static void cut_connections_fail_no_request(void)
{
    enum { ROUNDS = 100 };
    struct pair pair = pair_start();
    uint64_t words[2] = {buffer_word(pair.sides[0].buffer, 0), buffer_word(pair.sides[1].buffer, 0)};
    for (unsigned round = 0; round < ROUNDS; round++) {
        gpurdma_request adds[2];
        gpurdma_region *regions[2];
        /* A new token each time, so that every request needs the control connection. */
        for (int i = 0; i < 2; i++) {
            const char *token = share(pair.sides[!i].buffer->region, READ_WRITE);
            must(gpurdma_attach_set(pair.sides[i].client, token, GPURDMA_ATTACH_NO_WAIT, &regions[i], 1));
            must(gpurdma_fetch_add(regions[i], 0, 1, NULL, NULL, &adds[i]));
        }
        for (int i = 0; round > 0 && i < 2; i++)
            relay_cut(pair.relays[i]);
        for (int i = 0; i < 2; i++) {
            must(result_of(pair.sides[i].client, adds[i]));
            must(gpurdma_release(regions[i]));
        }
    }
    require(relay_state(pair.relays[0]).cuts + relay_state(pair.relays[1]).cuts >= ROUNDS);
    for (int i = 0; i < 2; i++)
        require(buffer_word(pair.sides[i].buffer, 0) == words[i] + ROUNDS);
    expect_one_session(&pair);
}

/* Cuts the first dial after one flight more each time, until the request gets through before the cut. */
static void cut_handshake_fails_no_request(void)
{
    uint64_t bytes = 0;
    unsigned rounds = 0;
    for (bool ended = false; !ended; rounds++) {
        uint64_t mark = cleanup_mark();
        struct pair pair = pair_start();
        gpurdma_client *client = pair.sides[0].client;
        struct relay *relay = pair.relays[1];
        gpurdma_region *region;
        gpurdma_request add;
        relay_stall_after(relay, bytes + 1);
        must(gpurdma_attach_set(client, pair.sides[1].token, GPURDMA_ATTACH_NO_WAIT, &region, 1));
        must(gpurdma_fetch_add(region, 0, 1, NULL, NULL, &add));
        int result;
        wait_until((result = gpurdma_wait(client, add, 0)) != -EINPROGRESS || relay_state(relay).stalled);
        bytes = relay_state(relay).bytes;
        relay_cut(relay);
        relay_stall(relay, false);
        ended = result != -EINPROGRESS;
        must(ended ? result : result_of(client, add));
        cleanup_to(mark);
    }
    require(rounds > 7);
}

static void connections_do_not_grow_with_clients(void)
{
    struct pair pair = pair_start();
    for (unsigned i = 0; i < 20; i++) {
        struct side near = side_of(pair.sides[0].daemon), far = side_of(pair.sides[1].daemon);
        expect_reach(&near, &far);
        expect_reach(&far, &near);
    }
    expect_one_session(&pair);
    require(relay_state(pair.relays[0]).accepted + relay_state(pair.relays[1]).accepted == LINK_CONNECTIONS);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(wrong_key_is_told_on_both_sides),
        CASE(certificate_does_not_stand_in_for_the_key),
        CASE(token_of_another_cluster_is_refused),
        CASE(each_failure_to_reach_has_its_own_text),
        CASE(listener_that_never_answers_is_given_up),
        CASE(false_addresses_being_dialled_fail_no_other_attach),
        CASE(false_address_does_not_displace_the_true_one),
        CASE(proxy_in_a_token_carries_no_data),
        CASE(frozen_peer_is_lost_and_found_again),
        CASE(dead_peer_is_lost_without_the_timeout),
        CASE(restart_is_waited_for),
        CASE(restart_is_not_waited_for_forever),
        CASE(garbage_and_half_open_connections_disturb_nobody),
        CASE(strangers_are_sent_away_in_time),
        CASE(accepting_resumes_once_there_are_descriptors),
        CASE(forged_and_replayed_tickets_are_refused),
        CASE(overtaken_hello_leaves_the_session_alone),
        CASE(peer_without_a_common_version_gets_no_session),
        CASE(unknown_messages_are_ignored_and_malformed_ones_are_not),
        CASE(answer_to_a_forgotten_resolve_is_not_taken),
        CASE_WITH("is_reached_by_ipv6", is_reached_at, "[::1]:0"),
        CASE_WITH("is_reached_by_host_name", is_reached_at, "localhost:0"),
        CASE(bad_addresses_are_refused_at_the_start),
        CASE(simultaneous_dials_make_one_session),
        CASE(cut_connections_fail_no_request),
        CASE(cut_handshake_fails_no_request),
        CASE(connections_do_not_grow_with_clients),
    };
    signal(SIGPIPE, SIG_IGN);
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
