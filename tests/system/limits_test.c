/* The limits of docs/limits.md that no other test reaches: input at each works, and input past it is refused
 * with a text that names the limit. */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "proto/shm.h"
#include "tests/support/layouts.h"
#include "tests/support/party.h"
#include "tests/support/raw_calls.h"
#include "tests/support/support.h"

#define must_refuse(error, text, call) (must_fail(error, call), expect_text(gpurdma_last_error(), text))
#define SIZED(type, ...) (&(struct type){.size = sizeof(struct type), __VA_ARGS__})

static struct daemon *node;

static void expect_reply(const Ctl__Reply *reply, int error, const char *text)
{
    must_fail(error, reply->status);
    expect_text(reply->error, text);
}

static char *repeated(char letter, size_t count)
{
    return memset(scoped_alloc(count + 1), letter, count);
}

static void regions_tokens_and_attachments(void)
{
    enum { OWN = 262144, SET = 65536, ALL = 1048576 };
    gpurdma_client *client = client_open(node);
    struct gpurdma_range *ranges = scoped_alloc((OWN + 1) * sizeof(*ranges));
    gpurdma_region **regions = scoped_alloc((OWN + 1) * sizeof(void *)),
                   **attached = scoped_alloc(SET * sizeof(void *));
    char token[GPURDMA_TOKEN_MAX];
    for (size_t i = 0; i <= OWN; i++)
        ranges[i] = (struct gpurdma_range){&ranges[i], 1};
    must_refuse(E2BIG, "262144", gpurdma_register_batch(client, ranges, OWN + 1, 0, regions));
    must(gpurdma_register_batch(client, ranges, OWN, 0, regions));
    must_refuse(EDQUOT, "262144", gpurdma_register(client, ranges, 1, 0, &regions[OWN]));

    must_refuse(E2BIG, "65536", gpurdma_share_set(regions, SET + 1, GPURDMA_READ, token));
    for (size_t i = 0; i < ALL / SET; i++)
        must(gpurdma_share_set(regions, SET, GPURDMA_READ, token));
    must_refuse(EDQUOT, "1048576 regions in its tokens",
                gpurdma_share(regions[0], GPURDMA_READ, (char[GPURDMA_TOKEN_MAX]){0}));

    for (size_t i = 0; i < (ALL - OWN) / SET; i++)
        must(gpurdma_attach_set(client, token, 0, attached, SET));
    must_refuse(EDQUOT, "1048576", gpurdma_attach_set(client, token, 0, attached, SET));
}

static void sizes_of_regions(void)
{
    const uint64_t largest = 64 * MIB * MIB;
    gpurdma_client *client = client_open(node);
    gpurdma_region *region;
    int file = scoped_fd(open(scratch_file("file", ""), O_RDWR | O_CLOEXEC));
    must(gpurdma_register_file(client, file, 0, largest, &region));
    must_refuse(EINVAL, "64 TiB", gpurdma_register_file(client, file, 0, largest + 1, &region));

    struct raw_client *raw = raw_open(node);
    int sparse = scoped_fd(shm_create("sparse", largest));
    expect_reply(raw_register(raw, REGION_SPEC(1, largest, .shared = true), &sparse, 1), EDQUOT,
                 "MiB in all");
    need_address_space();
    must(raw_register(raw, REGION_SPEC(1, MIB * MIB, .shared = true), &sparse, 1)->status);
}

static void files_of_a_client(void)
{
    enum { FILES = 4096 };
    need_descriptors(3 * FILES);
    struct raw_client *raw = raw_open(node);
    int file = scoped_fd(shm_create("file", KIB));
    for (uint32_t handle = 1; handle <= FILES; handle++)
        must(raw_register(raw, REGION_SPEC(handle, 1, .file = true), &file, 1)->status);
    expect_reply(raw_register(raw, REGION_SPEC(FILES + 1, 1, .file = true), &file, 1), EDQUOT, "files");
}

static void leases_of_a_client(void)
{
    enum { LEASES = 1048576, AT_ONCE = 128 };
    struct raw_client *raw = raw_open(node);
    Ctl__Call *call = CALL(OPEN_LEASE, open_lease, BODY(Ctl__OpenLease, ctl__open_lease, 1));
    for (uint64_t *lease = &call->open_lease->lease; *lease <= LEASES;) {
        for (int i = 0; i < AT_ONCE; i++, ++*lease)
            must(message_send(raw->socket, &call->base, NULL, 0));
        for (int i = 0; i < AT_ONCE; i++) {
            struct message reply;
            must(message_read(&raw->reader, raw->socket, &ctl__reply__descriptor, KIB, &reply));
            must(((const Ctl__Reply *)reply.body)->status);
            message_free(&reply);
        }
    }
    expect_reply(raw_call(raw, call, NULL, 0), EDQUOT, "1048576 leases");
}

/* The ports share their memory and their socket, which spares this process the descriptors. */
static const Ctl__Reply *open_port(struct raw_client *raw, const int fds[2])
{
    uint8_t secret[ENDPOINT_SECRET_BYTES];
    random_fill(secret, sizeof(secret));
    return raw_call(
        raw, CALL(OPEN_PORT, open_port, BODY(Ctl__OpenPort, ctl__open_port, PAIR_VERSION, BYTES_OF(secret))),
        fds, 2);
}

static void endpoints_of_a_client_and_a_node(void)
{
    enum { EACH = 1024, ALL = 8192 };
    need_descriptors(2 * ALL + 100);
    need_address_space();
    struct daemon *daemon = daemon_start(NULL);
    int ends[2];
    must_sys(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends));
    scoped_fd(ends[0]);
    const int fds[] = {scoped_fd(shm_create("port", PORT_BYTES)), scoped_fd(ends[1])};
    for (int clients = 0; clients < ALL / EACH; clients++) {
        struct raw_client *raw = raw_open(daemon);
        for (int i = 0; i < EACH; i++)
            must(open_port(raw, fds)->status);
        expect_reply(open_port(raw, fds), EDQUOT, "1024 endpoints");
    }
    expect_reply(open_port(raw_open(daemon), fds), EDQUOT, "a node 8192");
}

static void copy_layouts(gpurdma_client *client, const struct gpurdma_layout *dst,
                         const struct gpurdma_layout *src)
{
    gpurdma_request request;
    must(gpurdma_copy_layout(dst, src, NULL, &request));
    must(result_of(client, request));
}

/* layout_copy_test has the refusals. */
static void layouts_at_their_limits(void)
{
    gpurdma_client *client = client_open(node);
    struct buffer *from = buffer_new(client, MEMORY_SHARED, GPURDMA_PIECES_MAX, 1),
                  *to = buffer_new(client, MEMORY_SHARED, from->size, 0);
    struct gpurdma_field fields[GPURDMA_FIELDS_MAX];
    for (size_t i = 0; i < ARRAY_SIZE(fields); i++)
        fields[i] = (struct gpurdma_field){2 * i, 0, 1};
    copy_layouts(
        client,
        LAYOUT(FIELDS, .region = to->region, .fields = fields, .count = ARRAY_SIZE(fields), .records = 1),
        LAYOUT(CONTIGUOUS, .region = from->region, .bytes = ARRAY_SIZE(fields)));
    buffer_expect(to, 2 * (ARRAY_SIZE(fields) - 1), 1, 1, ARRAY_SIZE(fields) - 1);
    copy_layouts(client,
                 LAYOUT(STRIDED, .region = to->region, .bytes = 1, .dim_count = GPURDMA_DIMS_MAX,
                        .dims = {{2, 243}, {2, 81}, {2, 27}, {2, 9}, {2, 3}}),
                 LAYOUT(CONTIGUOUS, .region = from->region, .bytes = 32));
    buffer_expect(to, 243 + 81 + 27 + 9 + 3, 1, 1, 31);

    uint64_t *pages = scoped_alloc(GPURDMA_PIECES_MAX * sizeof(*pages));
    for (size_t i = 0; i < GPURDMA_PIECES_MAX; i++)
        pages[i] = i ^ 1;
    gpurdma_request request;
    must(gpurdma_copy_pages(to->region, pages, from->region, pages, GPURDMA_PIECES_MAX, 1, NULL, &request));
    must(result_of(client, request));
    buffer_expect_all(to, 1);

    const struct gpurdma_layout *dsts[GPURDMA_FAN_OUT_MAX + 1];
    struct gpurdma_layout layouts[ARRAY_SIZE(dsts)];
    gpurdma_request requests[ARRAY_SIZE(dsts)];
    const struct gpurdma_layout *src = LAYOUT(CONTIGUOUS, .region = from->region, .offset = KIB, .bytes = 8);
    for (size_t i = 0; i < ARRAY_SIZE(dsts); i++) {
        layouts[i] = *LAYOUT(CONTIGUOUS, .region = to->region, .offset = 8 * i, .bytes = 8);
        dsts[i] = &layouts[i];
    }
    must_refuse(E2BIG, "64 destinations", gpurdma_fan_out(dsts, ARRAY_SIZE(dsts), src, NULL, requests));
    must(gpurdma_fan_out(dsts, GPURDMA_FAN_OUT_MAX, src, NULL, requests));
    for (size_t i = 0; i < GPURDMA_FAN_OUT_MAX; i++) {
        must(result_of(client, requests[i]));
        buffer_expect(to, 8 * i, 8, 1, KIB);
    }
}

static int try_open(const char *job, const char *name_space)
{
    gpurdma_client *client = NULL;
    int status = gpurdma_open(SIZED(gpurdma_open_opts, node->socket, job, name_space), &client);
    gpurdma_close(client);
    return status;
}

static void lengths_of_texts(void)
{
    must(try_open(repeated('j', 63), repeated('n', 63)));
    must_refuse(EINVAL, "63", try_open(repeated('j', 64), NULL));
    must_refuse(EINVAL, "63", try_open(NULL, repeated('n', 64)));
    struct party party = party_new(node, 0);
    must(gpurdma_publish_endpoint(party.endpoint, repeated('x', 255)));
    must_refuse(EINVAL, "255", gpurdma_publish_endpoint(party.endpoint, repeated('x', 256)));
}

static void messages_and_their_options(void)
{
    struct party a = party_new(node, 64 * KIB), b = party_new(node, MIB * MIB);
    gpurdma_endpoint *endpoint;
    must_refuse(EINVAL, "64 KiB",
                gpurdma_endpoint_open(a.client, SIZED(gpurdma_endpoint_opts, 64 * KIB - 1), &endpoint));
    must_refuse(EINVAL, "1 TiB",
                gpurdma_endpoint_open(a.client, SIZED(gpurdma_endpoint_opts, MIB * MIB + 1), &endpoint));
    parties_meet(&a, &b);

    struct buffer *buffer = buffer_new(a.client, MEMORY_SHARED, 8 * KIB, 1);
    struct gpurdma_message *message =
        SIZED(gpurdma_message, a.endpoint, a.other, 0, buffer->address, GPURDMA_CARRIED_MAX);
    gpurdma_request request = party_recv(&b, 0, scoped_alloc(8 * KIB), 8 * KIB, OPTS(.topic = 255));
    must(copy_now(a.client, buffer->region, 0, buffer->region, 8, 8, OPTS(.message = message, .topic = 255)));
    assert_int_equal(completion_of(b.client, request).bytes, GPURDMA_CARRIED_MAX);
    message->bytes++;
    must_refuse(EMSGSIZE, "4096",
                copy_now(a.client, buffer->region, 0, buffer->region, 8, 8, OPTS(.message = message)));
    must_refuse(EINVAL, "255", gpurdma_send(a.endpoint, a.other, 0, NULL, 0, OPTS(.topic = 256), NULL));
    must_refuse(E2BIG, "4194304",
                gpurdma_sendv(a.endpoint, a.other, 0, &(struct gpurdma_range){0}, GPURDMA_PIECES_MAX + 1,
                              NULL, NULL));

    for (size_t i = 0; i < 1048576; i++)
        party_recv(&b, 0, NULL, 0, NULL);
    must_refuse(EAGAIN, "1048576", gpurdma_recv(b.endpoint, b.other, 0, 0, NULL, 0, NULL, &request));
}

/* Returns the send's result once the receiver has seen the sender go. */
static int leave_a_message(const struct party *receiver, const struct party *host, size_t bytes)
{
    struct party sender = party_beside(host, 0), watcher = *receiver;
    sender.other = party_peer(&sender, receiver);
    int status = result_of(sender.client, party_send(&sender, 1, scoped_alloc(bytes), bytes, NULL));
    watcher.other = party_peer(receiver, &sender);
    gpurdma_endpoint_close(sender.endpoint);
    if (status == 0)
        must_fail(EOWNERDEAD, result_of(watcher.client, party_recv(&watcher, 2, NULL, 0, NULL)));
    return status;
}

static void messages_of_departed_senders(const void *setting)
{
    enum { BUDGET = 64 * KIB, BUDGETS = 16, BYTES = BUDGET / 2 - 512 };
    struct party receiver = party_new(node, BUDGET), friend = party_new(node, 0);
    struct party host =
        party_new(((const struct setting *)setting)->two_daemons ? daemon_start(NULL) : node, 0);
    parties_meet(&receiver, &friend);
    parties_greet(&receiver, &friend);
    for (int i = 0; i < 2 * BUDGETS; i++)
        must(leave_a_message(&receiver, &host, BYTES));
    must_refuse(EDQUOT, "unreceived messages", leave_a_message(&receiver, &host, BYTES));
    parties_greet(&receiver, &friend);

    gpurdma_request request;
    must(gpurdma_recv(receiver.endpoint, GPURDMA_ANY_PEER, 1, GPURDMA_EXACT_TAG, scoped_alloc(BYTES), BYTES,
                      NULL, &request));
    must(result_of(receiver.client, request));
    must(leave_a_message(&receiver, &host, BYTES));
}

static int try_device(gpurdma_client *client, const struct gpurdma_device_opts *opts)
{
    gpurdma_device *device;
    struct gpurdma_device_view view;
    return gpurdma_device_open(client, opts, &device, &view) ?: gpurdma_device_close(device);
}

#define QUEUES(...) SIZED(gpurdma_device_opts, GPURDMA_HOST, __VA_ARGS__)

static void shapes_of_device_queues(void)
{
    gpurdma_client *client = client_open(node);
    gpurdma_region *regions[4097] = {buffer_new(client, MEMORY_SHARED, KIB, 0)->region};
    for (size_t i = 1; i < ARRAY_SIZE(regions); i++)
        regions[i] = regions[0];
    must(try_device(client,
                    QUEUES(.queue_count = 4096, .depth = 4, .regions = regions, .region_count = 4096)));
    must(try_device(client, QUEUES(.depth = 65536, .spin_us = 1000000)));
    must_refuse(E2BIG, "4096", try_device(client, QUEUES(.queue_count = 4097)));
    must_refuse(E2BIG, "4096", try_device(client, QUEUES(.regions = regions, .region_count = 4097)));
    must_refuse(EINVAL, "65536", try_device(client, QUEUES(.depth = 131072)));
    must_refuse(EINVAL, "1000000", try_device(client, QUEUES(.spin_us = 1000001)));
}

/* Whether the daemon answers a call of these bytes, or hangs up. */
static bool is_answered(const uint8_t *bytes, uint32_t size)
{
    struct raw_client *raw = raw_open(node);
    send(raw->socket, &(struct message_header){size, 0}, sizeof(struct message_header), MSG_NOSIGNAL);
    send(raw->socket, bytes, size, MSG_NOSIGNAL);
    struct message message;
    if (message_read(&raw->reader, raw->socket, &ctl__reply__descriptor, MIB, &message) < 0)
        return false;
    bool answered = !((const Ctl__Reply *)message.body)->goodbye;
    message_free(&message);
    return answered;
}

static void sizes_of_calls(void)
{
    enum { LARGEST = 8 * MIB, FRAMING = 12, SPECS = 1000000 };
    uint8_t *bytes = scoped_alloc(2 * LARGEST);
    for (uint32_t size = LARGEST; size <= LARGEST + 1; size++) {
        Ctl__Call *call = CALL(REPORT, report, BODY(Ctl__Report, ctl__report, repeated('t', size - FRAMING)));
        assert_int_equal(ctl__call__pack(call, bytes), size);
        assert_int_equal(is_answered(bytes, size), size == LARGEST);
    }

    /* Small when packed, and far larger when not. */
    Ctl__RegionSpec **specs = scoped_alloc(SPECS * sizeof(void *)), *empty = REGION_SPEC(0);
    for (size_t i = 0; i < SPECS; i++)
        specs[i] = empty;
    assert_false(is_answered(
        bytes, ctl__call__pack(CALL(ADD, add, BODY(Ctl__Register, ctl__register, SPECS, specs)), bytes)));
    expect_text(daemon_log(node), "malformed or too large");
}

static void pings_of_a_client(void)
{
    struct daemon *silent = daemon_start(NULL);
    struct raw_client *raw = raw_open(node);
    Ctl__Call *ping = CALL(PING, ping, BODY(Ctl__Ping, ctl__ping, (char *)silent->address));
    freeze(silent->pid);
    for (int i = 0; i < 16; i++)
        must(message_send(raw->socket, &ping->base, NULL, 0));
    expect_reply(raw_call(raw, ping, NULL, 0), EDQUOT, "16 calls");
    thaw(silent->pid);
}

static void expect_settings(const char *text, const char *complaint)
{
    struct output output = run_program(
        WORDS(beside_program("../bin/gpurdmad"), "--check-config", scratch_file("conf", text)), NULL);
    assert_int_equal(output.status, complaint ? 2 : 0);
    expect_text(complaint ? output.err : output.out, complaint ?: "valid");
}

static void sizes_of_settings(void)
{
    expect_settings(repeated('\n', MIB), NULL);
    expect_settings(repeated('\n', MIB + 1), "1 MiB");
    expect_settings(scoped_text("socket-group=%s", repeated('g', 4094 - strlen("socket-group="))), NULL);
    expect_settings(scoped_text("socket-group=%s", repeated('g', 4095 - strlen("socket-group="))), "4094");
    expect_settings(scoped_text("socket=%s", repeated('s', 107)), NULL);
    expect_settings(scoped_text("socket=%s", repeated('s', 108)), "107");
    expect_settings("metrics-listen = [%eth0]:1", "HOST:PORT");
    expect_settings(scoped_text("[tenant %s]", repeated('t', 63)), NULL);
    expect_settings(scoped_text("[tenant %s]", repeated('t', 64)), "63");

    char *sections = scoped_alloc(64 * KIB), *end = sections;
    for (int i = 0; i < 1024; i++)
        end += sprintf(end, "[tenant t%d]\nsocket = s%d\n", i, i);
    expect_settings(sections, NULL);
    expect_settings(scoped_text("%s[tenant more]", sections), "1024");
}

/* A client of its own, which fails one request and leaves. */
static void fail_once(const char *socket, const char *job)
{
    uint64_t mark = cleanup_mark();
    struct raw_client *raw = raw_connect(&(struct daemon){.socket = socket});
    raw_submit(raw, (struct ring_request){0});
    raw->rings->submitted = raw->submitted;
    must(raw_call(raw,
                  CALL(HELLO, hello,
                       BODY(Ctl__Hello, ctl__hello, CONTROL_VERSION, CONTROL_VERSION, .job = (char *)job,
                            .rings = true)),
                  (int[]){raw->rings_fd, raw->arena}, 2)
             ->status);
    raw_reap(raw);
    cleanup_to(mark);
}

static json_t *report(const char *socket, char *topic)
{
    struct raw_client *raw = raw_open(&(struct daemon){.socket = socket});
    return json_parse(
        raw_call(raw, CALL(REPORT, report, BODY(Ctl__Report, ctl__report, topic)), NULL, 0)->json);
}

static void one_tenant_pushes_out_no_rows_of_another(void)
{
    const char *quiet = scratch_path("quiet");
    struct daemon *daemon = daemon_start(&(struct daemon_options){
        .arguments =
            WORDS("--config", scratch_file("conf", scoped_text("[tenant quiet]\nsocket = %s\n", quiet)))});
    fail_once(quiet, "precious");
    for (int i = 0; i < 1100; i++)
        fail_once(daemon->socket, scoped_text("job %d", i));
    wait_until(daemon_number(daemon, "clients") == 0);
    assert_int_equal(json_array_size(json_at(report(daemon->socket, "recent"), "failed")), 255);
    assert_int_equal(json_array_size(json_at(report(daemon->socket, "usage"), "jobs")), 1023);
    assert_string_equal(json_text_at(report(quiet, "recent"), "failed.0.job"), "precious");
    assert_string_equal(json_text_at(report(quiet, "usage"), "jobs.0.job"), "precious");
}

static void scrapes_take_turns(void)
{
    enum { SCRAPES = 4, PAUSE_MS = 100 };
    static const char request[] = "GET /metrics HTTP/1.0\n\n";
    struct daemon *daemon =
        daemon_start(&(struct daemon_options){.arguments = WORDS("--metrics-listen", "127.0.0.1:0")});
    const char *port = strchr(json_text_at(daemon_report(daemon, "status"), "metrics_listen"), ':') + 1;
    struct sockaddr_in address = {.sin_family = AF_INET,
                                  .sin_port = htons(strtoul(port, NULL, 10)),
                                  .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    uint64_t began = clock_now();
    for (int i = 0; i < SCRAPES; i++) {
        char answer[16] = "";
        int fd = scoped_fd(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
        must_sys(connect(fd, (struct sockaddr *)&address, sizeof(address)));
        must_sys(write(fd, request, strlen(request)));
        must_sys(recv(fd, answer, sizeof(answer) - 1, MSG_WAITALL));
        expect_text(answer, " 200 ");
    }
    assert_true(ms_since(began) >= (SCRAPES - 1) * PAUSE_MS * 3 / 4); /* libevent's clock is coarse */
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(regions_tokens_and_attachments),
        CASE(sizes_of_regions),
        CASE(files_of_a_client),
        CASE(leases_of_a_client),
        CASE(endpoints_of_a_client_and_a_node),
        CASE(layouts_at_their_limits),
        CASE(lengths_of_texts),
        CASE(messages_and_their_options),
        CASES_SHARED(messages_of_departed_senders),
        CASE(shapes_of_device_queues),
        CASE(sizes_of_calls),
        CASE(pings_of_a_client),
        CASE(sizes_of_settings),
        CASE(one_tenant_pushes_out_no_rows_of_another),
        CASE(scrapes_take_turns),
    };
    node = daemon_start(&(struct daemon_options){.arguments = WORDS("--peer-timeout", "60s")});
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
