/* gpurdmad's command line and configuration file. */
#include <string.h>
#include <unistd.h>

#include "tests/support/support.h"

static void expect_refusal(const char *const *arguments, int status, const char *message)
{
    struct output output = run_program(words_join(WORDS(beside_program("../bin/gpurdmad")), arguments), NULL);
    assert_int_equal(output.status, status);
    if (!strstr(output.err, message))
        fail_because("'%s' is not in: %s", message, output.err);
}

static void file_is_read_as_typed_and_the_command_line_wins(void)
{
    const char *file =
        scratch_file("gpurdmad.conf", "\xEF\xBB\xBF# a comment\r\n"
                                      "[Daemon]\r\n"
                                      "  Advertise = \"localhost:1\"   ; where peers find us\r\n"
                                      "socket=/nonexistent/overridden\r\n"
                                      "peer_timeout = 2 s\r\n"
                                      "staging-bytes = 8 MiB # small\r\n"
                                      "verbs = False");
    struct daemon *daemon = daemon_start(&(struct daemon_options){.arguments = WORDS("--config", file)});
    assert_string_equal(json_text_at(daemon_report(daemon, "status"), "advertise"), "localhost:1");

    gpurdma_client *client = client_open(daemon);
    struct daemon *peer = daemon_start(NULL);
    struct buffer *far = buffer_new(client_open(peer), MEMORY_SHARED, MIB, FAR_SEED);
    struct buffer *near = buffer_new(client, MEMORY_SHARED, MIB, NEAR_SEED);
    must(copy_now(client, buffer_attach(client, far, GPURDMA_WRITE), 0, near->region, 0, MIB,
                  OPTS(.require_channels = GPURDMA_CHANNEL_MEMCPY, .flags = GPURDMA_NO_PACK_DST)));
    assert_int_equal(daemon_number(daemon, "staging.bytes"), 8 * MIB);
}

static void mistakes_in_the_file_name_their_line(void)
{
    static const struct {
        const char *text, *message;
    } mistakes[] = {
        {"verbs = no\nlisten_on = x\n", ":2: unknown key 'listen_on'"},
        {"\n\npeer-timeout = soon\n", ":3: peer-timeout needs 100 ms to 3600 s, such as 5s, not 'soon'"},
        {"[demon]\nverbs = no\n", ":2: 'verbs' is in the unknown section [demon]"},
        {"[Deamon]\nverbs = no\n", "the nearest is [daemon]"},
        {"[tenants a]\nweight = 2\n", "the nearest is [tenant NAME]"},
        {"\r\rStaging = 8M\r", ":3: unknown key 'Staging'; the nearest is 'staging-bytes'"},
        {"log-level = Wraning\n",
         ":1: log-level needs error, warning, info or debug, not 'Wraning'; the nearest is 'warning'"},
        {"verbs = flase\n", "the nearest is 'false'"},
        {"weight = 2\n", ":1: 'weight' belongs in the section [tenant NAME]"},
        {"[tenant]\n", ":1: write [tenant NAME]"},
        {"[tenant \"a\"]\nweight = 0\n", ":2: weight needs 1 to 1000"},
        {"[costs]\ntcp.latency = 5\n", "the nearest is 'tcp.latency_ns'"},
        {"listen = 7471\n", ":1: listen needs HOST:PORT"},
        {"verbs\n", ":1: write 'key = value'"},
    };
    for (size_t i = 0; i < ARRAY_SIZE(mistakes); i++)
        expect_refusal(WORDS("--config", scratch_file("bad.conf", mistakes[i].text)), 2, mistakes[i].message);
    expect_refusal(WORDS("--config", scratch_path("absent")), 2, "No such file");
}

static void check_config_starts_nothing(void)
{
    const char *file =
        scratch_file("gpurdmad.conf", "KeyFile\u00A0= \u201C/no such # key\u201D\nlisten: x:1\n");
    expect_refusal(WORDS("--check-config", file), 2, "cannot read the key file /no such # key:");
    const char *wide = scratch_path("wide.conf");
    run_program(WORDS("iconv", "-f", "UTF-8", "-t", "UTF-16", "-o", wide, file), NULL);
    expect_refusal(WORDS("--check-config", wide), 2, "cannot read the key file /no such # key:");
    expect_refusal(WORDS("--check-config", beside_program("../bin/gpurdmactl")), 2, "gpurdmactl is ");

    const char *socket = scratch_path("socket");
    expect_refusal(
        WORDS("--config", file, "--key-file", new_key_file(), "--socket", socket, "--check-config"), 0, "");
    assert_int_equal(access(socket, F_OK), -1);
}

static void mistakes_on_the_command_line_name_the_remedy(void)
{
    expect_refusal(WORDS("--listen", "127.0.0.1:0"), 2, "gpurdmactl keygen");
    expect_refusal(WORDS("--staging-bytes", "1K"), 2, "2 MiB to 64 GiB");
    expect_refusal(WORDS("--frobnicate"), 2, "unknown option '--frobnicate'");
    expect_refusal(WORDS("--socket"), 2, "--socket needs a value");
}

static void socket_in_use_and_other_files_are_left_alone(void)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.local = true});
    expect_refusal(WORDS("--socket", daemon->socket), 1, "another gpurdmad serves");
    assert_int_equal(daemon_number(daemon, "pid"), daemon->pid);

    const char *file = scratch_file("precious", "data");
    expect_refusal(WORDS("--socket", file), 1, "is not a socket");
    assert_string_equal(file_text(file), "data");
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(file_is_read_as_typed_and_the_command_line_wins),
        CASE(mistakes_in_the_file_name_their_line),
        CASE(check_config_starts_nothing),
        CASE(mistakes_on_the_command_line_name_the_remedy),
        CASE(socket_in_use_and_other_files_are_left_alone),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
