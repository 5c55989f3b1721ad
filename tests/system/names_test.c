/* Publishing names and looking them up, on one node and across two. */
#include <pthread.h>

#include "tests/support/raw_client.h"
#include "tests/support/support.h"

static struct daemon *near, *far; /* for the cases that disturb no daemon */

static const char *new_token(gpurdma_client *client)
{
    return share(buffer_new(client, MEMORY_SHARED, 64, 1)->region, READ_WRITE);
}

static const char *at(const struct daemon *daemon, const char *name)
{
    return scoped_text("%s/%s", daemon->address, name);
}

static void expect_token(gpurdma_client *client, const char *name, const char *expected)
{
    char token[GPURDMA_TOKEN_MAX];
    must(gpurdma_lookup_token(client, name, 0, token));
    assert_string_equal(token, expected);
}

static void expect_error(int error, gpurdma_client *client, const char *name, int timeout_ms)
{
    char token[GPURDMA_TOKEN_MAX] = "untouched";
    must_fail(error, gpurdma_lookup_token(client, name, timeout_ms, token));
    assert_string_equal(token, "untouched");
}

static size_t names_at(const struct daemon *daemon)
{
    return json_array_size(json_at(daemon_report(daemon, "names"), "names"));
}

static bool is_awaited(const struct daemon *daemon, json_int_t count)
{
    return json_integer_value(json_at(daemon_report(daemon, "names"), "names.0.waiting")) == count;
}

struct waiting {
    pthread_t thread;
    gpurdma_client *client;
    const char *name;
    int status;
    char token[GPURDMA_TOKEN_MAX];
};

static void *wait_for_name(void *argument)
{
    struct waiting *waiting = argument;
    waiting->status = gpurdma_lookup_token(waiting->client, waiting->name, PATIENCE_MS, waiting->token);
    return NULL;
}

static struct waiting *waiting_start(gpurdma_client *client, const char *name)
{
    struct waiting *waiting = scoped_alloc(sizeof(*waiting));
    *waiting = (struct waiting){.client = client, .name = name};
    must(-pthread_create(&waiting->thread, NULL, wait_for_name, waiting));
    return waiting;
}

static void waiting_expect(struct waiting *waiting, const char *token)
{
    pthread_join(waiting->thread, NULL);
    must(waiting->status);
    assert_string_equal(waiting->token, token);
}

static void names_are_found_from_both_nodes(void)
{
    gpurdma_client *owner = client_open(far), *beside = client_open(far), *asker = client_open(near);
    const char *token = new_token(owner), *name = "models/a:1/caf\xc3\xa9";
    char address[GPURDMA_NODE_ADDRESS_MAX];
    must(gpurdma_node_address(owner, address));
    assert_string_equal(address, far->address);

    must(gpurdma_publish_token(owner, name, scoped_text(" %s\n", token)));
    must_fail(EEXIST, gpurdma_publish_token(owner, name, token));
    must_fail(EEXIST, gpurdma_publish_token(beside, name, token));
    must_fail(ENOENT, gpurdma_unpublish(beside, name));
    expect_token(beside, name, token);
    expect_token(beside, at(far, name), token);
    expect_token(asker, at(far, name), token);
    const char *alias = scoped_text("localhost%s/%s", strrchr(far->address, ':'), name);
    expect_token(asker, alias, token);
    expect_token(beside, alias, token);
    expect_error(ENOENT, asker, name, 0);
    struct gpurdma_address endpoint;
    must_fail(EINVAL, gpurdma_lookup_endpoint(asker, at(far, name), 0, &endpoint));

    json_t *report = daemon_report(far, "names");
    assert_string_equal(json_text_at(report, "names.0.name"), name);
    assert_string_equal(json_text_at(report, "names.0.kind"), "token");
    assert_int_equal(json_number_at(report, "names.0.pid"), getpid());
    require(strstr(daemon_ctl(far, WORDS("names")).out, name));
    require(!strstr(daemon_ctl(far, WORDS("--json", "names")).out, token));

    must(gpurdma_unpublish(owner, name));
    expect_error(ENOENT, asker, at(far, name), 0);
    must(gpurdma_publish_token(beside, name, token));
    client_close(beside);
    expect_error(ENOENT, owner, name, 0);
}

static void endpoints_are_found_by_name(void)
{
    gpurdma_endpoint *endpoint;
    struct gpurdma_address own, found;
    must(gpurdma_endpoint_open(client_open(far), NULL, &endpoint));
    must(gpurdma_endpoint_address(endpoint, &own));
    must(gpurdma_publish_endpoint(endpoint, "server"));
    must_fail(EINVAL, gpurdma_publish_endpoint(NULL, "other"));
    gpurdma_client *asker = client_open(near);
    must(gpurdma_lookup_endpoint(asker, at(far, "server"), 0, &found));
    assert_memory_equal(&found, &own, sizeof(own));
    expect_error(EINVAL, asker, at(far, "server"), 0);
}

static void lookups_wait_and_share_one_link(void)
{
    enum { ASKERS = 8 };
    gpurdma_client *owner = client_open(far), *asker = client_open(near);
    uint64_t began = clock_now();
    expect_error(ENOENT, asker, at(far, "late"), 100);
    expect_error(ENOENT, owner, "late", 100);
    require(ms_since(began) >= 200);
    assert_int_equal(names_at(far), 0);

    struct waiting *waiting[ASKERS];
    for (size_t i = 0; i < ASKERS; i++)
        waiting[i] = waiting_start(i == 0 ? owner : i < 3 ? asker : client_open(near), at(far, "late"));
    wait_until(is_awaited(far, ASKERS));
    assert_int_equal(daemon_number(far, "peers"), 1);
    const char *token = new_token(asker); /* both clients' other calls go on */
    must(gpurdma_publish_token(owner, "late", token));
    for (size_t i = 0; i < ASKERS; i++)
        waiting_expect(waiting[i], token);
}

static void close_client(void *client)
{
    gpurdma_close(client);
}

static gpurdma_client *open_in(const struct daemon *daemon, const char *name_space)
{
    gpurdma_client *client;
    must(gpurdma_open(&(struct gpurdma_open_opts){sizeof(struct gpurdma_open_opts), .socket = daemon->socket,
                                                  .name_space = name_space},
                      &client));
    return cleanup_add(close_client, client);
}

static void namespaces_keep_names_apart(void)
{
    gpurdma_client *plain = client_open(far), *blue = open_in(far, "blue");
    const char *first = new_token(plain), *second = new_token(plain);
    must(gpurdma_publish_token(plain, "same", first));
    must(gpurdma_publish_token(blue, "same", second));
    setenv("GPURDMA_NAMESPACE", "blue", 1);
    gpurdma_client *by_default = client_open(near), *overruled = open_in(near, "");
    unsetenv("GPURDMA_NAMESPACE");
    expect_token(by_default, at(far, "same"), second);
    expect_token(overruled, at(far, "same"), first);
    expect_error(ENOENT, open_in(near, "green"), at(far, "same"), 0);
}

static void bad_names_are_refused(void)
{
    gpurdma_client *client = client_open(near), *unopened = NULL;
    const char *token = new_token(client), *longest = scoped_text("%0255d", 0);
    const char *const bad[] = {"", "host:1", "host:1/", "a\nb", "\xff", scoped_text("%s0", longest), NULL};
    for (size_t i = 0; i < ARRAY_SIZE(bad); i++) {
        must_fail(EINVAL, gpurdma_publish_token(client, bad[i], token));
        expect_error(EINVAL, client, bad[i], -1);
    }
    must_fail(EINVAL, gpurdma_publish_token(client, at(near, "name"), token));
    must_fail(EBADMSG, gpurdma_publish_token(client, "name", "no token"));
    const char *const addresses[] = {"a:b/c", ":1/c", "127.0.0.1:0/c", "127.0.0.1:65536/c", "a b:1/c"};
    for (size_t i = 0; i < ARRAY_SIZE(addresses); i++)
        expect_error(EINVAL, client, addresses[i], -1);
    must_fail(EINVAL, gpurdma_open(&(struct gpurdma_open_opts){sizeof(struct gpurdma_open_opts),
                                                               .socket = near->socket, .name_space = longest},
                                   &unopened));
    must(gpurdma_publish_token(client, longest, token));
    expect_token(client_open(far), at(near, longest), token);
}

static void names_and_lookups_are_capped(void)
{
    gpurdma_client *client = client_open(near);
    const char *token = new_token(client);
    int count = 0;
    while (gpurdma_publish_token(client, scoped_text("n%d", count), token) == 0)
        count++;
    assert_int_equal(count, 4096);
    must_fail(EDQUOT, gpurdma_publish_token(client, "more", token));
    must(gpurdma_publish_token(client_open(near), "more", token));
    assert_int_equal(json_number_at(daemon_report(near, "names"), "omitted"), 1);

    struct raw_client *raw = raw_open(near);
    Ctl__Lookup body = CTL__LOOKUP__INIT;
    body.address = (char *)far->address;
    body.name = "never";
    body.wait_ms = -1;
    Ctl__Call call = CTL__CALL__INIT;
    call.body_case = CTL__CALL__BODY_LOOKUP;
    call.lookup = &body;
    for (call.serial = 1000; call.serial < 1000 + 1024; call.serial++)
        must(message_send(raw->socket, &call.base, NULL, 0));
    assert_int_equal(raw_call(raw, &call, NULL, 0)->status, -EDQUOT);
    wait_until(is_awaited(far, 1024));
    cleanup_now(raw);
    wait_until(names_at(far) == 0);
}

static void publish_and_stay(struct child *parent, const void *socket)
{
    gpurdma_client *client = client_open_socket(socket);
    must(gpurdma_publish_token(client, "mortal", new_token(client)));
    child_hear(parent);
}

static void name_vanishes_with_a_killed_client(void)
{
    struct child *child = child_start(publish_and_stay, far->socket, strlen(far->socket) + 1, NULL);
    gpurdma_client *asker = client_open(near);
    char token[GPURDMA_TOKEN_MAX];
    must(gpurdma_lookup_token(asker, at(far, "mortal"), -1, token));
    attach(asker, token);
    process_kill(child->process);
    wait_until(gpurdma_lookup_token(asker, at(far, "mortal"), 0, token) == -ENOENT);
}

static void crash_and_start(struct daemon *daemon)
{
    daemon_kill(daemon);
    daemon_start_again(daemon);
}

static void names_and_lookups_outlive_daemons(void)
{
    struct daemon *daemons[] = {daemon_start(NULL), daemon_start(NULL)}, *home = daemons[1];
    gpurdma_client *asker = client_open(daemons[0]), *owner = client_open(home);
    const char *token = new_token(owner);
    struct waiting *remote = waiting_start(asker, at(home, "late")), *local = waiting_start(owner, "late");
    for (unsigned round = 0; round < 4; round++) {
        wait_until(is_awaited(home, 2));
        (round < 2 ? daemon_restart : crash_and_start)(daemons[round % 2]);
    }
    wait_until(is_awaited(home, 2));
    must(gpurdma_publish_token(owner, "late", token));
    waiting_expect(remote, token);
    waiting_expect(local, token);

    must(gpurdma_publish_token(owner, "taken back", token));
    daemon_stop_for_restart(home);
    must(gpurdma_unpublish(owner, "taken back"));
    expect_error(ECONNRESET, owner, "late", 50);
    daemon_start_again(home);
    expect_token(asker, at(home, "late"), token);
    assert_int_equal(names_at(home), 1);
}

static void lookup_waits_for_a_daemon_to_start(void)
{
    struct daemon *home = daemon_start(NULL);
    gpurdma_client *asker = client_open(near);
    daemon_stop(home);
    expect_error(EHOSTUNREACH, asker, at(home, "name"), 0);
    expect_error(EHOSTUNREACH, asker, at(home, "name"), 50);
    require(strstr(gpurdma_last_error(), home->address));
    struct waiting *waiting = waiting_start(asker, at(home, "name"));
    sleep_ms(A_WHILE_MS);
    daemon_start_again(home);
    const char *token = new_token(asker);
    must(gpurdma_publish_token(client_open(home), "name", token));
    waiting_expect(waiting, token);
}

static void hopeless_lookups_end_at_once(void)
{
    struct daemon *stranger = daemon_start(&(struct daemon_options){.key_file = new_key_file()});
    expect_error(EKEYREJECTED, client_open(near), at(stranger, "name"), -1);
    gpurdma_client *alone = client_open(daemon_start(&(struct daemon_options){.local = true}));
    expect_error(EHOSTUNREACH, alone, at(far, "name"), -1);
    char address[GPURDMA_NODE_ADDRESS_MAX];
    must(gpurdma_node_address(alone, address));
    assert_string_equal(address, "");
}

int main(int argc, char **argv)
{
    near = daemon_start(NULL);
    far = daemon_start(NULL);
    const struct test_case cases[] = {
        CASE(names_and_lookups_outlive_daemons), CASE(lookup_waits_for_a_daemon_to_start),
        CASE(hopeless_lookups_end_at_once),      CASE(bad_names_are_refused),
        CASE(names_and_lookups_are_capped),      CASE(names_are_found_from_both_nodes),
        CASE(endpoints_are_found_by_name),       CASE(lookups_wait_and_share_one_link),
        CASE(namespaces_keep_names_apart),       CASE(name_vanishes_with_a_killed_client),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
