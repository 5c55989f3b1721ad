/* One daemon in each of two guests, with two rails between them. The first guest owns the memory, and the
 * second makes the requests, with a thread for each rail. The control connection is on rail 1. */
#include <netinet/ip.h>

#include "tests/vm/nodes.h"

#define PIECES 8
#define TRAFFIC_CLASS 96

static bool is_owner(void)
{
    const char *index = getenv("GUEST_INDEX");
    return index && strcmp(index, "0") == 0;
}

static const char *note_path(const char *name)
{
    return scoped_text("%s/%s", getenv("GUEST_SHARE"), name);
}

/* A note for the other guest, which sees all of it or nothing. */
static void tell(const char *name, const char *text)
{
    const char *draft = note_path(scoped_text("%s.draft", name));
    FILE *file = fopen(draft, "w");
    require(file && fputs(text, file) >= 0 && fclose(file) == 0);
    must_sys(rename(draft, note_path(name)));
}

static const char *hear(const char *name)
{
    const char *path = note_path(name);
    wait_within(2 * PATIENCE_MS, access(path, F_OK) == 0);
    return file_text(path);
}

static struct daemon *start_daemon(void)
{
    const char *key = note_path("key");
    if (is_owner()) {
        require(run_program(WORDS("cp", new_key_file(), key), NULL).status == 0);
        tell("key.ready", "");
    }
    hear("key.ready");
    const char *own_key = scratch_path("key");
    require(run_program(WORDS("install", "-m", "600", key, own_key), NULL).status == 0);
    return NODE(.listen = scoped_text("%s:0", getenv("GUEST_ADDR1")), .key_file = own_key,
                .arguments =
                    WORDS("--peer-timeout", "8000", "--service-level", "3", "--traffic-class",
                          scoped_text("%d", TRAFFIC_CLASS), "--rail-threads", is_owner() ? "no" : "yes"));
}

static struct daemon *daemon_here;

static uint64_t peers_on(unsigned rail)
{
    json_t *row = json_at(node_report(daemon_here, "rails"), scoped_text("rails.%u", rail));
    assert_string_equal(json_text_at(row, "name"), scoped_text("rxe%u:1", rail));
    return json_number_at(row, "peers");
}

/* Shares a buffer with pattern 1, and checks it once the requester says that it holds this pattern. */
static void own(const char *name, uint64_t final_seed)
{
    struct buffer *buffer = buffer_new(client_open(daemon_here), MEMORY_SHARED, SIZE, 1);
    tell(name, share(buffer->region, READ_WRITE));
    hear(scoped_text("%s.done", name));
    buffer_expect_all(buffer, final_seed);
    tell(scoped_text("%s.checked", name), "");
}

static void let_owner_check(const char *name)
{
    tell(scoped_text("%s.done", name), "");
    hear(scoped_text("%s.checked", name));
}

static void start_pieces(gpurdma_region *dst, gpurdma_region *src, gpurdma_request requests[PIECES])
{
    size_t piece = SIZE / PIECES + 1;
    for (size_t i = 0; i < PIECES; i++)
        requests[i] = copy_start(dst, i * piece, src, i * piece, MIN(piece, SIZE - i * piece), NULL);
}

static void finish_pieces(gpurdma_client *client, const gpurdma_request requests[PIECES])
{
    for (size_t i = 0; i < PIECES; i++) {
        struct gpurdma_completion done = completion_of(client, requests[i]);
        if (done.status)
            fail_because("a copy failed: %s", done.cause);
        assert_string_equal(path_text(&done), "verbs");
    }
}

static void copy_pieces(gpurdma_client *client, gpurdma_region *dst, gpurdma_region *src)
{
    gpurdma_request requests[PIECES];
    start_pieces(dst, src, requests);
    finish_pieces(client, requests);
}

static uint64_t bytes_sent_on(unsigned rail)
{
    return strtoull(file_text(scoped_text("/sys/class/net/eth%u/statistics/tx_bytes", rail)), NULL, 10);
}

/* Of one copy, as the interfaces count it. */
static bool a_put_uses_both_rails(const struct buffer *source, gpurdma_region *far)
{
    uint64_t before[] = {bytes_sent_on(0), bytes_sent_on(1)};
    must(copy_now(source->client, far, 0, source->region, 0, SIZE,
                  OPTS(.require_channels = GPURDMA_CHANNEL_VERBS)));
    return bytes_sent_on(0) - before[0] >= SIZE / 8 && bytes_sent_on(1) - before[1] >= SIZE / 8;
}

static void run(const char *const *command)
{
    require(run_program(command, NULL).status == 0);
}

static bool has_packet_of_class(int raw_socket)
{
    for (struct iphdr header; recv(raw_socket, &header, sizeof(header), MSG_DONTWAIT) > 0;)
        if (IPTOS_DSCP(header.tos) == TRAFFIC_CLASS)
            return true;
    return false;
}

static void bytes_cross_by_verbs(void)
{
    if (is_owner()) {
        own("cross", 2);
        return;
    }
    struct buffer *buffer = buffer_new(client_open(daemon_here), MEMORY_SHARED, SIZE, 0);
    const char *token = hear("cross");
    gpurdma_region *far;
    /* On a loaded host the first handshake can outlast the peer timeout, which the cuts need to be short. */
    wait_until(gpurdma_attach(buffer->client, token, &far) == 0);
    int raw_socket = must_sys(socket(AF_INET, SOCK_RAW | SOCK_CLOEXEC, IPPROTO_UDP));
    copy_pieces(buffer->client, buffer->region, far);
    require(has_packet_of_class(raw_socket));
    close(raw_socket);
    buffer_expect_all(buffer, 1);
    buffer_fill(buffer, 2);
    copy_pieces(buffer->client, far, buffer->region);
    require(node_counter(daemon_here, "verbs_bytes_read") >= SIZE);
    require(node_counter(daemon_here, "verbs_bytes_written") >= SIZE);
    require(node_counter(daemon_here, "tcp_bytes_sent") == 0);
    require(node_counter(daemon_here, "tcp_bytes_received") == 0);
    wait_until(queue_pairs_of(daemon_here->pid) == 2 * PRIORITY_COUNT);
    let_owner_check("cross");
}

/* Both requests begin on a rail that has just died. */
static void expect_fallback(const struct buffer *source, gpurdma_region *far)
{
    uint64_t first = buffer_word(source, 0), last = 0;
    gpurdma_request add, put = copy_start(far, 8, source->region, 8, SIZE - 8, NULL);
    must(gpurdma_fetch_add(far, 0, 1, NULL, NULL, &add));
    struct gpurdma_completion done = completion_of(source->client, put);
    must(done.status);
    assert_string_equal(path_text(&done), "tcp");
    must(result_of(source->client, add));
    must(fetch_add_now(source->client, far, 0, 0, &last));
    assert_int_equal(last, first + 1);
    require(node_counter(daemon_here, "tcp_bytes_sent") >= SIZE - 8);
}

/* Rail 0's packets go to a link address that nobody has, so that only the silence tells. Taking the interface
 * down would do lasting harm: soft-RoCE then connects no more, whatever the program. Then rail 1's go the
 * same way, but for those of TCP. */
static void cut_rails_fail_no_request_and_are_taken_back(void)
{
    if (is_owner()) {
        own("cut", 4);
        return;
    }
    struct buffer *source = buffer_new(client_open(daemon_here), MEMORY_SHARED, SIZE, 2);
    gpurdma_region *far = attach(source->client, hear("cut"));
    wait_until(a_put_uses_both_rails(source, far));
    uint64_t retries = node_counter(daemon_here, "retries");

    const char *peer = getenv("GUEST_PEER0");
    struct process *cutting = process_start(WORDS("ip", "neighbour", "replace", peer, "dev", "eth0", "lladdr",
                                                  "02:00:00:00:00:99", "nud", "permanent"),
                                            NULL);
    buffer_fill(source, 3);
    wait_until((copy_pieces(source->client, far, source->region),
                node_counter(daemon_here, "retries") > retries && process_has_ended(cutting)));
    buffer_fill(source, 0);
    copy_pieces(source->client, source->region, far);
    buffer_expect_all(source, 3);

    run(WORDS("sh", "-ec",
              "ip neighbour add 192.0.2.1 dev eth1 lladdr 02:00:00:00:00:99 nud permanent;"
              "ip route add default via 192.0.2.1 dev eth1 onlink table 7; ip rule add ipproto udp table 7"));
    expect_fallback(source, far);
    require(strstr(daemon_log(daemon_here), "rail rxe0:1 no longer reaches"));
    run(WORDS("ip", "rule", "delete", "ipproto", "udp", "table", "7"));
    run(WORDS("ip", "neighbour", "delete", peer, "dev", "eth0"));
    buffer_fill(source, 4);
    wait_until(peers_on(0) == 1 && peers_on(1) == 1 && a_put_uses_both_rails(source, far));
    let_owner_check("cut");
}

static void own_through_a_dead_port(void)
{
    struct buffer *buffer = buffer_new(client_open(daemon_here), MEMORY_SHARED, SIZE, 1);
    tell("port", share(buffer->region, READ_WRITE));
    await_first_bytes(buffer, 5);
    run(WORDS("ip", "link", "set", "eth0", "down"));
    hear("port.done");
    buffer_expect_all(buffer, 5);
    node_hand_over(daemon_here);
    tell("port.checked", "");
    hear("successor.done");
    buffer_expect_all(buffer, 6);
    tell("successor.checked", "");
}

/* The owner's port goes down in mid-transfer, and stays so. Its daemon then restarts. The old process lingers
 * if a packet of one of its connections is still to leave, and nobody waits for it. */
static void a_successor_serves_after_a_port_has_died(void)
{
    if (is_owner()) {
        own_through_a_dead_port();
        return;
    }
    struct buffer *source = buffer_new(client_open(daemon_here), MEMORY_SHARED, SIZE, 5);
    gpurdma_region *far = attach(source->client, hear("port"));
    wait_until((copy_pieces(source->client, far, source->region), peers_on(0) == 0));
    let_owner_check("port");
    buffer_fill(source, 6);
    must(copy_now(source->client, far, 0, source->region, 0, SIZE, NULL));
    let_owner_check("successor");
}

/* Removing a device waits until every process has let go of it, which the daemon does when it ends. */
static void a_removed_device_fails_no_request(void)
{
    if (is_owner()) {
        run(WORDS("sh", "-c", "rdma link delete rxe1 >/dev/null 2>&1 &"));
        wait_until(strstr(daemon_log(daemon_here), "rxe1 is being removed"));
        own("removed", 7);
        return;
    }
    struct buffer *source = buffer_new(client_open(daemon_here), MEMORY_SHARED, SIZE, 7);
    gpurdma_request put =
        copy_start(attach(source->client, hear("removed")), 0, source->region, 0, SIZE, NULL);
    struct gpurdma_completion done = completion_of(source->client, put);
    must(done.status);
    assert_string_equal(path_text(&done), "tcp");
    let_owner_check("removed");
}

/* With a dead port, the daemon's end may take a minute. */
static void leave_to_the_kernel(void *daemon)
{
    struct process *process = ((struct daemon *)daemon)->process;
    process->ended = true;
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(bytes_cross_by_verbs), CASE(cut_rails_fail_no_request_and_are_taken_back),
        CASE(a_successor_serves_after_a_port_has_died), CASE(a_removed_device_fails_no_request)};
    daemon_here = start_daemon();
    cleanup_add(leave_to_the_kernel, daemon_here);
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
