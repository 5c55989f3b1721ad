/* What an operator sees of a running daemon, and does to it. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <pty.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/support/expect.h"
#include "tests/support/support.h"

#define ODD_JOB "a\"b\\c\033[2J"
#define SCRAPE "GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n"

static gpurdma_client *open_job(const struct daemon *daemon, const char *job)
{
    gpurdma_client *client;
    must(gpurdma_open(
        &(struct gpurdma_open_opts){sizeof(struct gpurdma_open_opts), daemon->socket, .job = job}, &client));
    return client;
}

static gpurdma_region *new_region(gpurdma_client *client)
{
    void *bytes;
    gpurdma_region *region;
    must(gpurdma_alloc(client, GPURDMA_HOST, MIB, &bytes, &region));
    return region;
}

static json_t *ask(const struct daemon *daemon, const char *const *words)
{
    return json_parse(output_of_success(daemon_ctl(daemon, words_join(WORDS("--json"), words))));
}

static void expect_refusal(const struct daemon *daemon, const char *const *words, const char *message)
{
    struct output output = daemon_ctl(daemon, words);
    assert_int_equal(output.status, 1);
    expect_text(output.err, message);
}

static struct daemon *start_with_file(const char *file)
{
    return daemon_start(&(struct daemon_options){.arguments = WORDS("--config", file)});
}

static int dial(const char *address)
{
    struct sockaddr_in to = {AF_INET, htons((uint16_t)strtol(strchr(address, ':') + 1, NULL, 10)),
                             .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int fd = (int)must_sys(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    must_sys(connect(fd, (struct sockaddr *)&to, sizeof(to)));
    return fd;
}

/* Reads until the text has come, or with NULL until the end. */
static const char *read_until(int fd, const char *wanted)
{
    static char text[1 << 18];
    size_t used = 0;
    for (ssize_t got = 1; got > 0 && !(wanted && used && strstr(text, wanted)); text[used] = '\0') {
        require(poll(&(struct pollfd){fd, POLLIN, 0}, 1, PATIENCE_MS) == 1);
        got = read(fd, text + used, sizeof(text) - 1 - used);
        used += (size_t)MAX(got, 0);
    }
    expect_text(text, wanted ? wanted : "");
    return text;
}

static const char *http(const char *address, const char *request)
{
    int fd = dial(address);
    must_sys(write(fd, request, strlen(request)));
    const char *answer = read_until(fd, NULL);
    close(fd);
    return answer;
}

static void reload_takes_all_or_nothing_and_drops_nobody(void)
{
    const char *file = scratch_file("gpurdmad.conf", "log-level = info\n");
    struct daemon *daemon = start_with_file(file);
    gpurdma_client *client = client_open(daemon);
    struct buffer *from = buffer_new(client, MEMORY_SHARED, MIB, 1),
                  *to = buffer_new(client, MEMORY_SHARED, MIB, 2);
    uint64_t id = json_number_at(daemon_report(daemon, "clients"), "clients.0.client");

    file_write(file, "log-level = warning\nstaging-bytes = 8M\nadvertise = x:1\n[costs]\ntcp.chunk_ns = 7\n");
    json_t *answer = ask(daemon, WORDS("reload"));
    assert_true(json_equal(answer, json_parse("{\"changed\": [\"log-level\", \"[costs]\"], "
                                              "\"needs_restart\": [\"advertise\", \"staging-bytes\"]}")));
    expect_text(output_of_success(daemon_ctl(daemon, WORDS("reload"))),
                "until a restart: advertise,staging-bytes");

    char text[200];
    file_write(file, "log-level = debug\nverbz = no\n");
    expect_refusal(daemon, WORDS("reload"), "gpurdmad.conf:2: unknown key 'verbz'; the nearest is 'verbs'");
    snprintf(text, sizeof(text), "log-level = debug\nmetrics-listen = %s\n", daemon->address);
    file_write(file, text);
    expect_refusal(daemon, WORDS("reload"), "Address already in use");
    file_write(file, "metrics-listen = 127.0.0.1:0\n[tenant a]\nsocket = /proc/none/socket\n");
    expect_refusal(daemon, WORDS("reload"), "/proc/none/socket");
    assert_true(json_is_null(json_at(daemon_report(daemon, "status"), "metrics_listen")));
    assert_string_equal(json_text_at(ask(daemon, WORDS("log-level")), "log_level"), "warning");
    expect_text(daemon_log(daemon), "the old settings stay");

    must_sys(unlink(file));
    must_sys(mkfifo(file, 0600));
    expect_refusal(daemon, WORDS("reload"), "is a pipe");
    must_sys(unlink(file));
    file_write(file, "log-level = error\n");
    process_signal(daemon->process, SIGHUP);
    wait_until(!strcmp(json_text_at(daemon_report(daemon, "status"), "log_level"), "error"));
    must(copy_now(client, to->region, 0, from->region, 0, MIB, NULL));
    buffer_expect_all(to, 1);
    assert_int_equal(json_number_at(daemon_report(daemon, "clients"), "clients.0.client"), id);
}

static unsigned mode_of(const char *path)
{
    struct stat status;
    must_sys(stat(path, &status));
    return status.st_mode & ALLPERMS;
}

static void reload_changes_what_listens_or_leaves_it_as_it_was(void)
{
    const char *guests = scratch_path("guests"), *wrong = "[tenant b]\nsocket = /proc/none/socket\n";
    const char *tenant = scoped_text("[tenant a]\nsocket = %s\n", guests);
    const char *file = scratch_file("gpurdmad.conf", scoped_text("metrics-listen = 127.0.0.1:0\n%s", tenant));
    struct daemon *daemon = start_with_file(file);
    const char *address = json_text_at(daemon_report(daemon, "status"), "metrics_listen");
    unsigned first_mode = mode_of(guests);

    /* The port that the exporter itself has. */
    const char *next = scoped_text("metrics-listen = %s\nrestart-wait = 7000\n%s", address, tenant);
    file_write(file, scoped_text("%ssocket-mode = 606\n%s", next, wrong));
    expect_refusal(daemon, WORDS("reload"), "/proc/none/socket");
    assert_int_equal(mode_of(guests), first_mode);
    expect_text(http(address, SCRAPE), " 200 ");

    file_write(file, scoped_text("%ssocket-mode = 606\n", next));
    ask(daemon, WORDS("reload"));
    assert_int_equal(mode_of(guests), 0606);
    expect_text(http(address, SCRAPE), " 200 ");
    expect_text(daemon_log(daemon), "line 2 of the configuration: restart-wait is read as 7000 ms");

    file_write(file, next);
    ask(daemon, WORDS("reload"));
    assert_int_equal(mode_of(guests), first_mode);
}

static void the_list_of_regions_is_bounded(void)
{
    static char bytes[4100];
    struct daemon *daemon = daemon_start(&(struct daemon_options){.local = true});
    gpurdma_client *client = client_open(daemon);
    gpurdma_region *region;
    for (size_t i = 0; i < sizeof(bytes); i++)
        must(gpurdma_register(client, bytes + i, 1, 0, &region));
    json_t *report = daemon_report(daemon, "regions");
    assert_int_equal(json_array_size(json_at(report, "regions")), 4096);
    assert_int_equal(json_number_at(report, "omitted"), 4);
}

static void traffic_shows_by_job_client_peer_and_rail(void)
{
    const char *file = scratch_file("gpurdmad.conf", "");
    struct daemon *daemon = start_with_file(file), *peer = daemon_start(NULL);
    assert_true(json_is_null(json_at(daemon_report(daemon, "status"), "metrics_listen")));
    file_write(file, "metrics-listen = 127.0.0.1:0\n");
    ask(daemon, WORDS("reload"));
    const char *address = json_text_at(daemon_report(daemon, "status"), "metrics_listen");

    struct buffer *far = buffer_new(client_open(peer), MEMORY_SHARED, MIB, 1);
    gpurdma_client *clients[] = {open_job(daemon, ODD_JOB), open_job(daemon, ODD_JOB)};
    for (size_t i = 0; i < ARRAY_SIZE(clients); i++)
        must(copy_now(clients[i], attach(clients[i], share(far->region, READ_WRITE)), 0,
                      new_region(clients[i]), 0, MIB, NULL));
    gpurdma_close(clients[0]);

    int idle[40]; /* more than the daemon keeps */
    for (size_t i = 0; i < ARRAY_SIZE(idle); i++)
        idle[i] = dial(address);
    char line[300];
    const char *text = http(address, SCRAPE);
    expect_text(text, "HTTP/1.1 200 OK\r\n");
    snprintf(line, sizeof(line),
             "# TYPE gpurdma_job_bytes_total counter\ngpurdma_job_bytes_total{job_name="
             "\"a\\\"b\\\\c?[2J\",uid=\"%u\",socket_name=\"default\"} 2097152\n",
             getuid());
    expect_text(text, line);
    expect_text(text, "tenant=\"\"} 1048576\n");
    expect_text(text, "\ngpurdma_tcp_sent_bytes_total 2097152\n");
    expect_text(text, "\ngpurdma_rail_sent_bytes_total{rail=\"tcp\"");
    snprintf(line, sizeof(line), "gpurdma_peer_sent_bytes_total{peer=\"%s\",node=\"%s\"} 2097152\n",
             peer->address, json_text_at(daemon_report(peer, "status"), "node"));
    expect_text(text, line);
    expect_text(output_of_success(daemon_ctl(daemon, WORDS("metrics"))), line);
    assert_string_equal(read_until(idle[0], NULL), "");
    for (size_t i = 0; i < ARRAY_SIZE(idle); i++)
        close(idle[i]);
    expect_text(http(address, "GET / HTTP/1.0\n\n"), " 404 ");
    expect_text(http(address, "POST /metrics HTTP/1.0\n\n"), " 405 ");
    expect_text(http(address, scoped_text("GET /%8187s", "")), " 431 ");

    json_t *top = ask(daemon, WORDS("top", "--seconds", "0.01"));
    assert_int_equal(json_number_at(top, "jobs.0.bytes"), 2 * MIB);
    assert_int_equal(json_number_at(top, "jobs.0.clients"), 1);
    assert_true(json_real_value(json_at(top, "jobs.0.bytes_per_s")) == 0);
    assert_int_equal(json_number_at(top, "clients.0.bytes"), MIB);
    assert_int_equal(json_number_at(top, "peers.0.bytes_sent"), 2 * MIB);
    assert_int_equal(json_number_at(top, "rails.0.bytes_sent"), 2 * MIB);
    text = output_of_success(daemon_ctl(daemon, WORDS("top", "job", "--seconds", "0.01")));
    expect_text(text, "a\"b\\c?[2J");
    expect_no_text(text, "peers");
    gpurdma_close(clients[1]);
}

static void top_gives_the_rate_between_samples(void)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.local = true});
    gpurdma_client *client = client_open(daemon);
    gpurdma_region *from = new_region(client), *to = new_region(client);
    int ends[2];
    must_sys(pipe2(ends, O_CLOEXEC));
    process_start_with(WORDS(beside_program("../bin/gpurdmactl"), "--socket", daemon->socket, "--json", "top",
                             "client", "--seconds", "0.05", "--count", "100000"),
                       NULL, ends[1], STDOUT_FILENO);
    close(ends[1]);
    FILE *frames = fdopen(ends[0], "r");
    char line[4096];
    require(frames && fgets(line, sizeof(line), frames));
    must(copy_now(client, to, 0, from, 0, MIB, NULL));
    while (!json_number_at(json_parse(line), "clients.0.bytes"))
        require(fgets(line, sizeof(line), frames));
    json_t *frame = json_parse(line);
    double bytes =
        json_real_value(json_at(frame, "clients.0.bytes_per_s")) * json_real_value(json_at(frame, "seconds"));
    assert_int_equal((uint64_t)(bytes + 0.5), MIB);
    fclose(frames);
}

static void top_is_live_on_a_terminal_and_outlasts_a_restart(void)
{
    struct daemon *daemon = daemon_start(NULL);
    int screen, terminal;
    must_sys(openpty(&screen, &terminal, NULL, NULL, NULL));
    struct process *top =
        process_start_with(WORDS("sh", "-c", "exec \"$0\" --socket \"$1\" top --seconds 0.05 <&1",
                                 beside_program("../bin/gpurdmactl"), daemon->socket),
                           WORDS("TERM=xterm"), terminal, STDOUT_FILENO);
    read_until(screen, "clients: 0");
    daemon_stop_for_restart(daemon);
    read_until(screen, "no daemon serves");
    daemon_start_again(daemon);
    must_sys(write(screen, "r", 1));
    read_until(screen, "q quit\r\n\r\n\r\nrails: ");
    must_sys(write(screen, "q", 1));
    read_until(screen, "\033[?1049l");
    assert_int_equal(process_wait(top), 0);
    struct termios modes;
    must_sys(tcgetattr(terminal, &modes));
    assert_true(modes.c_lflag & ECHO);
    close(screen);
    close(terminal);
}

static void slow_and_failed_requests_are_kept(void)
{
    struct daemon *daemon =
        daemon_start(&(struct daemon_options){.arguments = WORDS("--slow-request", "1us")});
    struct daemon *peer = daemon_start(NULL);
    gpurdma_client *client = client_open(daemon);
    struct buffer *far = buffer_new(client_open(peer), MEMORY_SHARED, MIB, 1);
    const char *token = share(far->region, READ_WRITE);
    gpurdma_region *near = new_region(client), *attached = attach(client, token);
    expect_text(output_of_success(daemon_ctl(daemon, WORDS("recent"))), "slow:\nnone");
    must(copy_now(client, attached, 0, near, 0, MIB, NULL));
    must(gpurdma_revoke(far->region, token));
    int status = 0;
    for (int i = 0; i < 3; i++)
        status = copy_now(client, attached, 0, near, 0, MIB, NULL);

    json_t *recent = daemon_report(daemon, "recent");
    assert_int_equal(json_array_size(json_at(recent, "slow")), 1);
    assert_int_equal(json_number_at(recent, "slow.0.bytes"), MIB);
    assert_string_equal(json_text_at(recent, "slow.0.peer"), peer->address);
    assert_int_equal(json_number_at(recent, "failed.0.count"), 3);
    assert_string_equal(json_text_at(recent, "failed.0.errno"), strerrorname_np(-status));
    assert_int_equal(json_number_at(daemon_report(daemon, "clients"), "clients.0.failed_requests"), 3);
}

static void kicked_client_stays_away(void)
{
    struct daemon *daemon = daemon_start(NULL);
    gpurdma_client *client = client_open(daemon), *other = client_open(daemon);
    gpurdma_region *region = new_region(client), *own = new_region(other);
    gpurdma_region *attached = attach(other, share(region, READ_WRITE));
    char id[32];
    snprintf(id, sizeof(id), "%llu",
             (unsigned long long)json_number_at(daemon_report(daemon, "clients"), "clients.0.client"));
    expect_refusal(daemon, WORDS("kick", "999"), "there is no client '999'");
    expect_text(output_of_success(daemon_ctl(daemon, WORDS("kick", id))), "kicked client");

    wait_until(copy_now(client, region, 0, region, 8, 8, NULL) && strstr(gpurdma_last_error(), "kicked"));
    assert_int_not_equal(copy_now(other, own, 0, attached, 0, 8, NULL), 0);
    daemon_restart(daemon);
    must(copy_now(other, own, 0, own, 8, 8, NULL));
    assert_int_not_equal(copy_now(client, region, 0, region, 8, 8, NULL), 0);
    assert_int_equal(daemon_number(daemon, "clients"), 1);
}

static void log_level_and_drain_take_effect(void)
{
    struct daemon *daemon = daemon_start(NULL);
    expect_refusal(daemon, WORDS("log-level", "warn"), "the nearest is 'warning'");
    ask(daemon, WORDS("log-level", "ERROR"));
    ask(daemon, WORDS("drain", "tcp"));
    assert_true(json_is_true(json_at(daemon_report(daemon, "rails"), "rails.0.drained")));
    assert_true(json_is_false(json_at(ask(daemon, WORDS("undrain", "tcp")), "rails.0.drained")));
    expect_refusal(daemon, WORDS("drain", "none"), "tcp");
    expect_no_text(daemon_log(daemon), "drain");
}

static void users_see_their_own_and_cannot_steer(void)
{
    const char *admin = scratch_path("elsewhere"), *guests = scratch_path("guests");
    char text[400];
    snprintf(text, sizeof(text),
             "admin-socket = %s\nslow-request = 1us\nsocket-mode = 606\n[tenant guests]\nsocket = %s\n",
             admin, guests);
    struct daemon *daemon = start_with_file(scratch_file("gpurdmad.conf", text));
    assert_int_equal(mode_of(admin), 0600);
    assert_int_equal(mode_of(daemon->socket), 0606);

    gpurdma_client *client = client_open_socket(guests);
    struct buffer *from = buffer_new(client, MEMORY_MALLOC, MIB, 1),
                  *to = buffer_new(client, MEMORY_MALLOC, MIB, 2);
    gpurdma_request watch;
    must(copy_now(client, to->region, 0, from->region, 0, MIB, NULL));
    must(gpurdma_watch(buffer_attach(client, to, GPURDMA_READ), NULL, &watch));
    static const char *const lists[][2] = {{"transfers", "transfers.0"},
                                           {"clients", "clients.0"},
                                           {"regions", "regions.0"},
                                           {"trace", "hops.0"},
                                           {"recent", "slow.0"}};
    for (size_t i = 0; i < ARRAY_SIZE(lists); i++) {
        wait_until(json_at(ask(daemon, WORDS("--socket", guests, lists[i][0])), lists[i][1]));
        assert_non_null(json_at(ask(daemon, WORDS("--socket", admin, lists[i][0])), lists[i][1]));
        assert_null(json_at(ask(daemon, WORDS(lists[i][0])), lists[i][1]));
    }
    expect_text(output_of_success(daemon_ctl(daemon, WORDS("--socket", guests, "metrics"))),
                "tenant=\"guests\"");
    expect_no_text(output_of_success(daemon_ctl(daemon, WORDS("metrics"))), "guests");
    expect_text(output_of_success(daemon_ctl(daemon, WORDS("--socket", admin, "tenants"))), "1 / -");
    expect_refusal(daemon, WORDS("reload"), admin);
    expect_refusal(daemon, WORDS("kick", "1"), "needs the admin socket");
    ask(daemon, WORDS("--socket", admin, "reload"));
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(reload_takes_all_or_nothing_and_drops_nobody),
        CASE(reload_changes_what_listens_or_leaves_it_as_it_was),
        CASE(the_list_of_regions_is_bounded),
        CASE(traffic_shows_by_job_client_peer_and_rail),
        CASE(top_gives_the_rate_between_samples),
        CASE(top_is_live_on_a_terminal_and_outlasts_a_restart),
        CASE(slow_and_failed_requests_are_kept),
        CASE(kicked_client_stays_away),
        CASE(log_level_and_drain_take_effect),
        CASE(users_see_their_own_and_cannot_steer),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
