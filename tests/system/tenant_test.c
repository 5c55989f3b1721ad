/* Tenants: their sockets, quotas and caps, what they see, and clients in great numbers. */
#include <sys/stat.h>

#include "tests/support/support.h"

struct rig {
    const char *file, *red, *blue;
    struct daemon *daemon;
};

static void write_terms(const struct rig *rig, const char *red_terms)
{
    const char *text = scoped_text("[tenant red]\nsocket = %s\n%s\n[tenant blue]\nsocket = %s\n", rig->red,
                                   red_terms, rig->blue);
    must_sys(rename(scratch_file("next.conf", text), rig->file));
}

static struct rig rig_start(const char *red_terms)
{
    struct rig rig = {scratch_path("tenants.conf"), scratch_path("red"), scratch_path("blue"), NULL};
    write_terms(&rig, red_terms);
    rig.daemon = daemon_start(&(struct daemon_options){.arguments = WORDS("--config", rig.file)});
    return rig;
}

static void reload(const struct rig *rig, const char *red_terms)
{
    write_terms(rig, red_terms);
    assert_int_equal(daemon_ctl(rig->daemon, WORDS("reload")).status, 0);
}

static int try_open(const char *socket)
{
    gpurdma_client *client = NULL;
    int status = gpurdma_open(
        &(struct gpurdma_open_opts){.size = sizeof(struct gpurdma_open_opts), .socket = socket}, &client);
    gpurdma_close(client);
    return status;
}

static int try_alloc(gpurdma_client *client, size_t size, gpurdma_region **region)
{
    void *address;
    return gpurdma_alloc(client, GPURDMA_HOST, size, &address, region);
}

static void clients_are_counted_by_tenant(void)
{
    struct rig rig = rig_start("max-clients = 2");
    gpurdma_client *first = client_open_socket(rig.red);
    client_open_socket(rig.red);
    must_fail(EDQUOT, try_open(rig.red));
    expect_text(gpurdma_last_error(), "max-clients raised in [tenant red]");
    must(try_open(rig.blue));
    must(try_open(rig.daemon->socket));
    client_close(first);
    client_open_socket(rig.red);
    must_fail(EDQUOT, try_open(rig.red));
    reload(&rig, "max-clients = 3");
    must(try_open(rig.red));
}

struct quota {
    const char *terms, *setting;
};

/* Each of these terms lets a tenant with two clients have three regions of 1 MiB. */
static void regions_share_a_quota(const void *argument)
{
    const struct quota *quota = argument;
    struct rig rig = rig_start(quota->terms);
    gpurdma_client *one = client_open_socket(rig.red), *two = client_open_socket(rig.red);
    gpurdma_region *first, *region;
    must(try_alloc(one, MIB, &first));
    must(try_alloc(one, MIB, &region));
    must(try_alloc(two, MIB, &region));
    must_fail(EDQUOT, try_alloc(two, MIB, &region));
    expect_text(gpurdma_last_error(), quota->setting);
    must(try_alloc(client_open_socket(rig.blue), 4 * MIB, &region));

    must(gpurdma_release(first));
    must(try_alloc(two, MIB, &region));
    daemon_restart(rig.daemon);
    wait_until(daemon_number(rig.daemon, "regions") == 4);
    must_fail(EDQUOT, try_alloc(two, MIB, &region));
}

static void a_users_own_section_goes_first(void)
{
    const char *text = scoped_text("[tenant all]\nmax-clients = 1\n[tenant me]\nuser = %u\nmax-clients = 2\n"
                                   "[tenant other]\nuser = %u\nmax-clients = 3\n",
                                   getuid(), getuid() + 1);
    struct daemon *daemon =
        daemon_start(&(struct daemon_options){.arguments = WORDS("--config", scratch_file("conf", text))});
    client_open(daemon);
    client_open(daemon);
    must_fail(EDQUOT, try_open(daemon->socket));
    expect_text(gpurdma_last_error(), "[tenant me]");
}

static void mistakes_in_sections_are_named(void)
{
    static const char *const rows[][2] = {
        {"[tenant a]\nweight = 3\n[tenant b]\nweight = 2\n", "the same users"},
        {"[tenant a]\nuser = no-such-user\n", "'no-such-user'"},
        {"[tenant a]\nweight = 0\n", "weight"},
        {"[tenant a]\nsocket-mode = 0666\n", "[daemon]"},
        {"[tenant admin]\nsocket = /nowhere\n", "another name"},
    };
    for (size_t i = 0; i < ARRAY_SIZE(rows); i++) {
        struct output output = run_program(WORDS(beside_program("../bin/gpurdmad"), "--check-config",
                                                 "--config", scratch_file("conf", rows[i][0])),
                                           NULL);
        assert_int_not_equal(output.status, 0);
        expect_text(output.err, rows[i][1]);
    }
}

static void sockets_come_and_go_with_a_reload(void)
{
    struct rig rig = rig_start("max-regions = 1");
    gpurdma_client *client = client_open_socket(rig.red);
    const char *old = rig.red;
    rig.red = scratch_path("crimson");
    reload(&rig, "socket-mode = 0660");
    struct stat made;
    must_sys(stat(rig.red, &made));
    assert_int_equal(made.st_mode & 0777, 0660);
    must(try_open(rig.red));
    must_fail(ECONNREFUSED, try_open(old));

    gpurdma_region *region;
    must(try_alloc(client, KIB, &region));
    must_fail(EDQUOT, try_alloc(client, KIB, &region));
}

static json_t *report_on(const char *socket, const char *verb)
{
    struct output output =
        run_program(WORDS(beside_program("../bin/gpurdmactl"), "--socket", socket, "--json", verb), NULL);
    assert_int_equal(output.status, 0);
    return json_at(json_parse(output.out), verb);
}

static void tenants_see_only_their_own(void)
{
    static const char *const verbs[] = {"clients", "regions", "names", "transfers"};
    struct rig rig = rig_start("");
    gpurdma_client *red = client_open_socket(rig.red), *blue = client_open_socket(rig.blue);
    const char *token = share(buffer_new(red, MEMORY_SHARED, KIB, 1)->region, GPURDMA_READ);
    gpurdma_request watch;
    must(gpurdma_publish_token(red, "pool", token));
    must(gpurdma_watch(attach(red, token), NULL, &watch));
    wait_until(json_array_size(report_on(rig.red, "transfers")) == 1);
    for (size_t i = 0; i < ARRAY_SIZE(verbs); i++) {
        assert_int_equal(json_array_size(report_on(rig.red, verbs[i])), 1);
        assert_int_equal(json_array_size(report_on(rig.blue, verbs[i])), i == 0);
        assert_int_equal(json_array_size(report_on(rig.daemon->socket, verbs[i])), i == 0 ? 2 : 1);
    }
    assert_string_equal(json_text_at(report_on(rig.red, "tenants"), "0.tenant"), "red");
    assert_int_equal(json_array_size(report_on(rig.red, "tenants")), 1);
    must(gpurdma_publish_token(blue, "pool", token));

    struct output refused =
        run_program(WORDS(beside_program("../bin/gpurdmactl"), "--socket", rig.red, "reload"), NULL);
    assert_int_not_equal(refused.status, 0);
    expect_text(refused.err, "admin socket");
}

/* Only a lower bound on time, which no load on the machine can break. */
static void a_cap_holds_back_only_its_tenant(void)
{
    enum { COPIES = 64, EACH = 64 * KIB };
    struct rig rig = rig_start("bandwidth = 8 MiB/s");
    struct buffer *far = buffer_new(client_open(daemon_start(NULL)), MEMORY_SHARED, (size_t)COPIES * EACH, 0);
    gpurdma_client *clients[] = {client_open_socket(rig.red), client_open_socket(rig.red),
                                 client_open_socket(rig.blue)};
    gpurdma_region *from[3], *to[3];
    for (size_t i = 0; i < 3; i++) {
        from[i] = buffer_new(clients[i], MEMORY_SHARED, far->size, 1)->region;
        to[i] = buffer_attach(clients[i], far, GPURDMA_WRITE);
    }
    uint64_t began = clock_now();
    gpurdma_request requests[COPIES];
    for (size_t i = 0; i < COPIES; i++)
        requests[i] = copy_start(to[i % 2], i * EACH, from[i % 2], i * EACH, EACH, NULL);
    for (size_t i = 0; i < COPIES; i++)
        must(result_of(clients[i % 2], requests[i]));
    require(ms_since(began) >= 470);
    buffer_expect_all(far, 1);

    reload(&rig, "bandwidth = 64 KiB/s");
    gpurdma_request slow = copy_start(to[0], 0, from[0], 0, far->size, OPTS(.chunk_bytes = EACH));
    must(copy_now(clients[2], to[2], 0, from[2], 0, far->size, NULL));
    must_fail(EINPROGRESS, gpurdma_wait(clients[0], slow, 0));
    reload(&rig, "");
    must(result_of(clients[0], slow));
}

/* The first client has enough to do for an hour. The others copy to the same node and to another. */
static void clients_take_turns_under_a_cap(void)
{
    enum { EACH = 16 * KIB };
    struct rig rig = rig_start("bandwidth = 1 MiB/s");
    gpurdma_client *owners[] = {client_open(daemon_start(NULL)), client_open(daemon_start(NULL))};
    for (size_t i = 0; i < 3; i++) {
        gpurdma_client *client = client_open_socket(rig.red);
        struct buffer *far = buffer_new(owners[i / 2], MEMORY_SHARED, i ? 4 * EACH : 2 * MIB, 0);
        gpurdma_region *from = buffer_new(client, MEMORY_SHARED, far->size, 1)->region,
                       *to = buffer_attach(client, far, GPURDMA_WRITE);
        for (size_t copy = 0; !i && copy < 1800; copy++)
            copy_start(to, 0, from, 0, far->size, OPTS(.chunk_bytes = EACH));
        if (i)
            must(copy_now(client, to, 0, from, 0, far->size, OPTS(.chunk_bytes = EACH)));
        else
            await_first_bytes(far, 1);
    }
}

static void a_job_is_seen_on_the_node_that_it_copies_to(void)
{
    struct daemon *near = daemon_start(NULL), *peer = daemon_start(NULL);
    struct buffer *far = buffer_new(client_open(peer), MEMORY_SHARED, 3 * MIB, 0);
    gpurdma_client *client;
    must(gpurdma_open(
        &(struct gpurdma_open_opts){sizeof(struct gpurdma_open_opts), near->socket, "decode", NULL},
        &client));
    gpurdma_region *source;
    must(try_alloc(client, far->size, &source));
    must(copy_now(client, buffer_attach(client, far, GPURDMA_WRITE), 0, source, 0, far->size, NULL));
    gpurdma_close(client);
    const char *const *top = WORDS("--json", "top", "visitor", "--seconds", "0.05", "--count", "1");
    json_t *seen;
    wait_until((seen = json_at(json_parse(daemon_ctl(peer, top).out), "visitors.0")) &&
               json_number_at(seen, "bytes") == far->size);
    assert_string_equal(json_text_at(seen, "job"), "decode");
    assert_string_equal(json_text_at(seen, "peer"), near->address);
}

static uint64_t connections(const struct daemon *daemon)
{
    return json_array_size(json_at(daemon_report(daemon, "peers"), "peers.0.connections"));
}

static void a_thousand_clients_share_the_connections(void)
{
    enum { CLIENTS = 1000, DESCRIPTORS_EACH = 5 };
    need_descriptors(CLIENTS * 12);

    struct daemon *near = daemon_start(NULL), *peer = daemon_start(NULL);
    struct buffer *far = buffer_new(client_open(peer), MEMORY_SHARED, (size_t)CLIENTS * 8, 0);
    const char *token = share(far->region, GPURDMA_WRITE);
    uint64_t lanes = 0;
    unsigned near_before = 0, peer_before = 0;
    for (size_t i = 0; i < CLIENTS; i++) {
        gpurdma_client *client = client_open(near);
        struct buffer *source = buffer_new(client, MEMORY_SHARED, far->size, 3);
        must(copy_now(client, attach(client, token), i * 8, source->region, i * 8, 8, NULL));
        if (i != CLIENTS / 10)
            continue;
        lanes = connections(near);
        near_before = open_descriptors(near->pid);
        peer_before = open_descriptors(peer->pid);
    }
    buffer_expect_all(far, 3);
    assert_int_equal(daemon_number(near, "clients"), CLIENTS);
    assert_int_equal(connections(near), lanes);
    require(open_descriptors(peer->pid) <= peer_before);
    require(open_descriptors(near->pid) <= near_before + (CLIENTS - CLIENTS / 10) * DESCRIPTORS_EACH);
}

int main(int argc, char **argv)
{
    static const struct quota regions = {"max-regions = 3", "max-regions"},
                              bytes = {"max-pinned-bytes = 3M", "max-pinned-bytes"},
                              descriptors = {"max-descriptors = 11", "max-descriptors"};
    const struct test_case cases[] = {
        CASE(clients_are_counted_by_tenant),
        CASE_WITH("regions_are_limited", regions_share_a_quota, &regions),
        CASE_WITH("pinned_bytes_are_limited", regions_share_a_quota, &bytes),
        CASE_WITH("descriptors_are_limited", regions_share_a_quota, &descriptors),
        CASE(a_users_own_section_goes_first),
        CASE(mistakes_in_sections_are_named),
        CASE(sockets_come_and_go_with_a_reload),
        CASE(tenants_see_only_their_own),
        CASE(a_cap_holds_back_only_its_tenant),
        CASE(clients_take_turns_under_a_cap),
        CASE(a_job_is_seen_on_the_node_that_it_copies_to),
        CASE(a_thousand_clients_share_the_connections),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
