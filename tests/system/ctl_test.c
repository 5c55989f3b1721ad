/* gpurdmactl's verbs in text and JSON, its exit codes, and the demo. */
#include <sys/mman.h>
#include <sys/stat.h>

#include "proto/keyfile.h"
#include "proto/shm.h"
#include "tests/support/support.h"

#define QUICK "--seconds", "0.02"
#define expect_in(text, part) expect_in_at(__LINE__, text, part)

static void expect_in_at(int line, const char *text, const char *part)
{
    if (!strstr(text, part))
        fail_at(__FILE__, line, "no '%s' in:\n%s", part, text);
}

static const char *const *ctl_command(const char *const *arguments)
{
    return words_join(WORDS(beside_program("../bin/gpurdmactl")), arguments);
}

static struct output ctl(const char *const *arguments)
{
    return run_program(ctl_command(arguments), NULL);
}

static const char *succeeded(struct output output)
{
    if (output.status || *output.err)
        fail_because("status %d: %s%s", output.status, output.out, output.err);
    return output.out;
}

static const char *text_of(const struct daemon *daemon, const char *const *arguments)
{
    return succeeded(daemon_ctl(daemon, arguments));
}

static json_t *json_of(const struct daemon *daemon, const char *const *arguments)
{
    return json_parse(text_of(daemon, words_join(arguments, WORDS("--json"))));
}

/* Runs the command in text and in JSON, and returns the name of its errno. */
static const char *expect_failure(int status, const char *part, const char *const *arguments)
{
    struct output text = ctl(arguments), json = ctl(words_join(WORDS("--json"), arguments));
    expect_in(text.err, part);
    assert_int_equal(text.status, status);
    assert_string_equal(text.out, "");
    assert_int_equal(json.status, status);
    expect_in(json_text_at(json_parse(json.out), "error"), part);
    return json_text_at(json_parse(json.out), "errno");
}

static void help_and_version_need_no_daemon(void)
{
    expect_in(succeeded(ctl(WORDS("--help"))), "keygen FILE");
    expect_in(succeeded(ctl(WORDS("bench", "-h"))), "--serve");
    assert_string_equal(succeeded(ctl(WORDS("--version"))), "gpurdmactl " GPURDMA_VERSION "\n");
    json_t *version = json_parse(succeeded(ctl(WORDS("--version", "--json"))));
    assert_string_equal(json_text_at(version, "version"), GPURDMA_VERSION);
    assert_int_equal(
        run_program(words_join(WORDS("sh", "-c", "\"$0\" --help >/dev/full"), ctl_command(NULL)), NULL)
            .status,
        1);
}

static void mistakes_exit_with_2(void)
{
    expect_failure(2, "unknown verb 'st?[2Jatus'", WORDS("st\033[2Jatus"));
    expect_failure(2, "unknown option '--bogus'", WORDS("status", "--bogus"));
    expect_failure(2, "--socket needs a value", WORDS("--socket"));
    expect_failure(2, "status takes no argument", WORDS("status", "now"));
    expect_failure(2, "peers does not take --count", WORDS("peers", "--count", "2"));
    expect_failure(2, "ping needs HOST:PORT", WORDS("ping"));
    expect_failure(2, "keygen needs FILE", WORDS("keygen"));
    expect_failure(2, "too many", WORDS("ping", "127.0.0.1:1", "127.0.0.1:2"));
    expect_failure(2, "--count takes", WORDS("ping", "127.0.0.1:1", "--count", "0"));
    expect_failure(2, "not for --serve", WORDS("bench", "--serve", "token"));
    expect_failure(2, "tcp or verbs", WORDS("bench", "--channel", "udp"));
    expect_failure(2, "--seconds takes", WORDS("bench", "--seconds", "nan"));
    for (const char *const *size = WORDS("", "7", "-1M", "64Q", "1e9", "0x10", "1MiBs", "99999T"); *size;
         size++)
        expect_failure(2, "--size takes", WORDS("bench", "--size", *size));
    expect_in(json_text_at(json_parse(ctl(WORDS("--bogus", "--json")).out), "error"), "--bogus");
}

static void keygen_makes_private_and_different_keys(void)
{
    const char *first = scratch_path("first"), *second = scratch_path("second");
    mode_t mask = umask(0);
    struct output output = ctl(WORDS("keygen", first));
    umask(mask);
    expect_in(succeeded(output), first);
    assert_string_equal(json_text_at(json_parse(succeeded(ctl(WORDS("--json", "keygen", second)))), "file"),
                        second);
    struct stat status;
    must_sys(stat(first, &status));
    assert_int_equal(status.st_mode & ALLPERMS, 0600);
    assert_int_equal(status.st_size, strlen("gpurdma-key-1 \n") + 64);
    assert_string_not_equal(file_text(first), file_text(second));
    uint8_t key[KEYFILE_KEY_BYTES];
    struct failure failure;
    must(keyfile_read(first, key, &failure));
}

static void keygen_overwrites_nothing(void)
{
    const char *existing = scratch_file("key", "precious"), *link = scratch_path("link");
    const char *target = scratch_path("target");
    expect_failure(1, "exists already", WORDS("keygen", existing));
    assert_string_equal(file_text(existing), "precious");
    must_sys(symlink(target, link));
    expect_failure(1, "exists already", WORDS("keygen", link));
    assert_int_equal(access(target, F_OK), -1);
    expect_failure(1, "No such file", WORDS("keygen", scoped_text("%s/key", target)));
}

static void without_a_daemon_every_verb_fails(void)
{
    const char *socket = scratch_path("none.sock");
    for (const char *const *verb =
             WORDS("status", "clients", "regions", "peers", "devices", "trace", "bench");
         *verb; verb++)
        assert_string_equal(expect_failure(1, socket, WORDS("--socket", socket, *verb)), "ECONNREFUSED");
}

static void status_is_the_default_and_reads_the_environment(void)
{
    struct daemon *daemon = daemon_start(NULL);
    const char *text =
        succeeded(run_program(ctl_command(NULL), WORDS(scoped_text("GPURDMA_SOCKET=%s", daemon->socket))));
    expect_in(text, daemon->address);
    expect_in(text, "\n  tcp_bytes_sent ");
    json_t *status = json_parse(succeeded(ctl(WORDS("status", "--json", "--socket", daemon->socket))));
    assert_int_equal(json_number_at(status, "pid"), daemon->pid);
    assert_string_equal(json_text_at(status, "version"), GPURDMA_VERSION);
}

static void status_gives_up_on_a_frozen_daemon(void)
{
    struct daemon *daemon = daemon_start(NULL);
    freeze(daemon->pid);
    struct output output = daemon_ctl(daemon, WORDS("status"));
    thaw(daemon->pid);
    assert_int_equal(output.status, 1);
    expect_in(output.err, "does not answer");
    text_of(daemon, WORDS("status"));
}

static void close_client(void *client)
{
    gpurdma_close(client);
}

static size_t count_of(const char *text, char character)
{
    size_t count = 0;
    for (; *text; text++)
        count += *text == character;
    return count;
}

static void job_labels_stay_text(void)
{
    struct daemon *daemon = daemon_start(NULL);
    struct gpurdma_open_opts opts = {
        .size = sizeof(opts), .socket = daemon->socket, .job = "%s\"},\\ 訓練\033[2J\n\xc2\x9b\xff"};
    gpurdma_client *client;
    must(gpurdma_open(&opts, &client));
    cleanup_add(close_client, client);
    const char *cleaned = "%s\"},\\ 訓練?[2J???", *text = text_of(daemon, WORDS("clients"));
    expect_in(text, cleaned);
    assert_int_equal(count_of(text, '\n'), 2);
    json_t *report = json_of(daemon, WORDS("clients"));
    assert_string_equal(json_text_at(report, "clients.0.job"), cleaned);
    assert_int_equal(json_number_at(report, "clients.0.pid"), getpid());
    assert_null(strchr(daemon_log(daemon), '\033'));
}

static void regions_show_their_ways_in_columns(void)
{
    struct daemon *daemon = daemon_start(NULL);
    assert_string_equal(text_of(daemon, WORDS("regions")), "no regions\n");
    buffer_new(client_open(daemon), MEMORY_MALLOC, 3 * MIB / 2, 1);
    const char *heading = text_of(daemon, WORDS("regions")), *row = strchrnul(heading, '\n') + 1;
    expect_in(heading, "1.5 MiB");
    assert_int_equal(strstr(heading, "WAYS") - heading, strstr(row, "staged") - row);
    json_t *report = json_of(daemon, WORDS("regions"));
    assert_int_equal(json_number_at(report, "regions.0.bytes"), 3 * MIB / 2);
    expect_in(row, json_text_at(report, "regions.0.why"));
}

static void devices_say_why_there_are_no_rails(void)
{
    struct daemon *daemon = daemon_start(NULL);
    const char *text = text_of(daemon, WORDS("devices"));
    json_t *report = json_of(daemon, WORDS("devices"));
    expect_in(text, "no RDMA rails");
    expect_in(text, json_text_at(report, "rail_note"));
    require(json_is_array(json_at(report, "rails")) && json_is_array(json_at(report, "gpus")));
}

static void ping_names_the_node_that_answers(void)
{
    struct daemon *near = daemon_start(NULL), *far = daemon_start(NULL);
    const char *node = json_text_at(daemon_report(far, "status"), "node");
    const char *text = text_of(near, WORDS("ping", far->address, "--count", "3"));
    expect_in(text, node);
    assert_int_equal(count_of(text, '\n'), 3);
    json_t *answer = json_of(near, WORDS("ping", far->address));
    assert_string_equal(json_text_at(answer, "node"), node);
    require(json_number_value(json_at(answer, "round_trip_us")) > 0);
}

static void peers_appear_once_a_token_names_them(void)
{
    struct daemon *near = daemon_start(NULL), *far = daemon_start(NULL);
    const char *node = json_text_at(daemon_report(far, "status"), "node");
    assert_string_equal(text_of(near, WORDS("peers")), "no peers\n");
    struct buffer *buffer = buffer_new(client_open(far), MEMORY_SHARED, MIB, 1);
    buffer_attach(client_open(near), buffer, READ_WRITE);
    const char *text = text_of(near, WORDS("peers"));
    expect_in(text, far->address);
    expect_in(text, "\ntcp ");
    assert_string_equal(json_text_at(json_of(near, WORDS("peers")), "peers.0.node"), node);
}

static void ping_names_what_is_wrong(void)
{
    struct daemon *near = daemon_start(NULL);
    struct daemon *far = daemon_start(&(struct daemon_options){.key_file = new_key_file()});
    const char *const *ping = WORDS("--socket", near->socket, "ping", far->address);
    assert_string_equal(expect_failure(1, "key", ping), "EKEYREJECTED");
    daemon_stop(far);
    assert_string_equal(expect_failure(1, far->address, ping), "EHOSTUNREACH");
}

static void trace_shows_the_hops_of_a_staged_copy(void)
{
    struct daemon *near = daemon_start(NULL), *far = daemon_start(NULL);
    assert_string_equal(text_of(near, WORDS("trace")), "no hops\n");
    gpurdma_client *client = client_open(near);
    struct buffer *source = buffer_new(client, MEMORY_MALLOC, 4 * MIB, 1);
    struct buffer *target = buffer_new(client_open(far), MEMORY_SHARED, 4 * MIB, 2);
    must(copy_now(client, buffer_attach(client, target, READ_WRITE), 0, source->region, 0, 4 * MIB, NULL));
    expect_in(text_of(near, WORDS("trace")), "network");
    json_t *report = json_of(near, WORDS("trace"));
    require(json_number_at(report, "hops.0.end_ns") >= json_number_at(report, "hops.0.start_ns"));
}

static void expect_results(json_t *report, uint64_t size, const char *channel)
{
    static const char *const figures[] = {"mib_per_s", "median_us", "copies_per_s"};
    assert_int_equal(json_array_size(json_at(report, "results")), 6);
    for (size_t i = 0; i < 6; i++) {
        json_t *result = json_array_get(json_at(report, "results"), i);
        assert_int_equal(json_number_at(result, "bytes"), i < 2 ? size : 8);
        assert_string_equal(json_text_at(result, "direction"), i % 2 ? "get" : "put");
        require(json_number_value(json_at(result, figures[i / 2])) > 0);
        if (channel)
            assert_string_equal(json_text_at(result, "path.0"), channel);
    }
}

static void bench_measures_within_a_node(void)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.local = true});
    expect_results(json_of(daemon, WORDS("bench", "--size", "1.5MiB", QUICK)), 3 * MIB / 2, "memcpy");
    expect_results(json_of(daemon, WORDS("bench", "--size=13", QUICK)), 13, "memcpy");
    const char *text = text_of(daemon, WORDS("bench", "--size", "64k", QUICK));
    for (const char *const *part = WORDS("64 KiB", "shared", "MiB/s", "p99", "million/s", "memcpy"); *part;
         part++)
        expect_in(text, *part);
}

static struct process *start_serving(const struct daemon *daemon, const char *const *options,
                                     const char **token)
{
    const char *const *arguments =
        WORDS("--socket", daemon->socket, "--json", "bench", "--serve", "--size=2M");
    struct process *server = process_start(ctl_command(words_join(arguments, options)), NULL);
    wait_until(strchr(file_text(server->log), '\n'));
    *token = json_text_at(json_parse(file_text(server->log)), "token");
    return server;
}

static void bench_measures_against_a_peer(void)
{
    struct daemon *near = daemon_start(NULL), *far = daemon_start(NULL);
    const char *token;
    struct process *server = start_serving(far, NULL, &token);
    json_t *report = json_of(near, WORDS("bench", token, "--channel", "tcp", QUICK));
    expect_results(report, 2 * MIB, "tcp");
    require(json_is_true(json_at(report, "regions.1.remote")));
    require(daemon_counter(far, "tcp_bytes_received") >=
            json_number_at(report, "results.0.copies") * 2 * MIB);

    const char *const *bench = WORDS("--socket", near->socket, "bench", token);
    expect_failure(1, "lower --size", words_join(bench, WORDS("--size", "3M")));
    assert_string_equal(expect_failure(1, "path", words_join(bench, WORDS("--channel", "verbs"))),
                        "EOPNOTSUPP");
    process_signal(server, SIGINT);
    assert_int_equal(process_wait(server), 0);
    expect_failure(1, "token", bench);
}

static void bench_measures_gpu_memory(void)
{
    if (gpu_problem())
        skip_because(gpu_problem());
    struct daemon *near = daemon_start(NULL), *far = daemon_start(NULL);
    const char *token;
    start_serving(far, WORDS("--gpu", "0"), &token);
    json_t *report = json_of(near, WORDS("bench", token, "--gpu", "0", QUICK));
    expect_results(report, 2 * MIB, "gpu");
    assert_string_equal(json_text_at(report, "regions.0.memory"), "gpu");
    assert_string_equal(json_text_at(report, "regions.1.memory"), "gpu");
}

static void bench_refuses_bad_tokens(void)
{
    struct daemon *daemon = daemon_start(NULL);
    struct buffer *buffer = buffer_new(client_open(daemon), MEMORY_SHARED, MIB, 1);
    const char *const *bench = WORDS("--socket", daemon->socket, "bench");
    expect_failure(1, "damaged", words_join(bench, WORDS("gpurdma1.AAAA")));
    expect_failure(1, "reading and writing", words_join(bench, WORDS(share(buffer->region, GPURDMA_READ))));
    buffer_expect_all(buffer, 1);
}

static void unmap_two_mib(void *address)
{
    munmap(address, 2 * MIB);
}

/* Both halves of this region are the same memory, so it cannot hold what is put into it. */
static void bench_notices_wrong_bytes(void)
{
    int fd = must(shm_create("halves", MIB));
    char *address = cleanup_add(unmap_two_mib, shm_map(fd, 0, 2 * MIB));
    require(mmap(address + MIB, MIB, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) != MAP_FAILED);
    close(fd);
    struct daemon *daemon = daemon_start(NULL);
    gpurdma_region *region;
    must(gpurdma_register(client_open(daemon), address, 2 * MIB, 0, &region));
    expect_failure(1, "is not what was copied",
                   WORDS("--socket", daemon->socket, "bench", share(region, READ_WRITE), QUICK));
}

static void the_demo_moves_a_buffer(void)
{
    if (access("scripts/demo", X_OK))
        skip_because("scripts/demo is only in the source tree");
    const char *text = succeeded(run_program(WORDS("scripts/demo", beside_program("..")), NULL));
    expect_in(text, gpu_problem() ? "sender: host memory" : "sender: GPU memory");
    for (const char *const *part = WORDS("\npath: ", "MiB/s", "bytes are correct"); *part; part++)
        expect_in(text, *part);
    struct output output = run_program(WORDS("scripts/demo", scratch_folder("empty")), NULL);
    assert_int_equal(output.status, 1);
    expect_in(output.err, "make demo");
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(help_and_version_need_no_daemon),
        CASE(mistakes_exit_with_2),
        CASE(keygen_makes_private_and_different_keys),
        CASE(keygen_overwrites_nothing),
        CASE(without_a_daemon_every_verb_fails),
        CASE(status_is_the_default_and_reads_the_environment),
        CASE(status_gives_up_on_a_frozen_daemon),
        CASE(job_labels_stay_text),
        CASE(regions_show_their_ways_in_columns),
        CASE(devices_say_why_there_are_no_rails),
        CASE(ping_names_the_node_that_answers),
        CASE(peers_appear_once_a_token_names_them),
        CASE(ping_names_what_is_wrong),
        CASE(trace_shows_the_hops_of_a_staged_copy),
        CASE(bench_measures_within_a_node),
        CASE(bench_measures_against_a_peer),
        CASE(bench_measures_gpu_memory),
        CASE(bench_refuses_bad_tokens),
        CASE(bench_notices_wrong_bytes),
        CASE(the_demo_moves_a_buffer),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
