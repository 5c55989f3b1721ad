/* make install and the Debian packages, up to an upgrade under load. It runs from the source's top folder. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/support/support.h"

#define SLOW_STEP_MS 1060000

/* Returns all that it printed. Its arguments are $1, $2 and so on. */
static char *shell(const char *script, const char *const *arguments)
{
    struct process *process =
        process_start(words_join(WORDS("bash", "-euo", "pipefail", "-c", script, "-"), arguments),
                      WORDS("MAKEFLAGS", "MAKELEVEL", "LD_LIBRARY_PATH", "GPURDMA_SOCKET"));
    wait_within(SLOW_STEP_MS, process_has_ended(process));
    if (process->status)
        fail_because("status %d from: %s", process->status, script);
    return file_text(process->log);
}

static void need(const char *program)
{
    if (run_program(WORDS("sh", "-c", "command -v \"$0\"", program), NULL).status)
        skip_because("a tool is missing: run scripts/install-deps build packages");
}

static const char *packages(void)
{
    static bool made;
    need("dh");
    if (!made)
        shell("DEB_BUILD_OPTIONS=noautodbgsym DPKG_DEB_COMPRESSOR_TYPE=gzip make deb", NULL);
    made = true;
    return beside_program("../deb");
}

static void installs_anywhere_and_uninstalls(void)
{
    need("scdoc");
    const char *root = scratch_folder("a root");
    shell("make install DESTDIR=\"$1\" PREFIX=/opt/g; diff -r client-lib/include \"$1/opt/g/include\"\n"
          "grep -q '^ExecStart=/opt/g/bin/gpurdmad ' \"$1/opt/g/lib/systemd/system/gpurdmad.service\"",
          WORDS(root));
    assert_string_equal(shell("\"$1/opt/g/bin/gpurdmactl\" --version", WORDS(root)),
                        "gpurdmactl " GPURDMA_VERSION "\n");

    const char *launcher = "shift; exec \"$0/opt/g/bin/gpurdmad\" \"$@\"";
    struct daemon *daemon =
        daemon_start(&(struct daemon_options){.local = true, .launcher = WORDS("sh", "-c", launcher, root)});
    assert_int_equal(!strcmp(json_text_at(daemon_report(daemon, "status"), "agent.state"), "missing"),
                     run_program(WORDS("test", "-e", beside_program("../bin/gpurdma-agent")), NULL).status);
    daemon_stop(daemon);

    assert_string_equal(
        shell("file=$1/etc/gpurdma/gpurdmad.conf; echo 'verbs = no' >\"$file\"\n"
              "make -s install DESTDIR=\"$1\" PREFIX=/opt/g; make -s uninstall DESTDIR=\"$1\" "
              "PREFIX=/opt/g\nfind \"$1\" ! -type d -printf '%P '; cat \"$file\"",
              WORDS(root)),
        "etc/gpurdma/gpurdmad.conf verbs = no\n");
}

static void lintian_finds_no_error(void)
{
    need("lintian");
    shell("lintian --allow-root --fail-on error \"$1\"/*.deb; test -e \"$1/gpurdma_$2\"_*.deb",
          WORDS(packages(), GPURDMA_VERSION));
}

static void exposure_is_rated_2_5_or_better(void)
{
    need("systemd-analyze");
    printf("%s", shell("dpkg -x \"$1\"/gpurdma_*.deb \"$2\"\n"
                       "systemd-analyze security --offline=yes --threshold=25 "
                       "\"$2/lib/systemd/system/gpurdmad.service\" | tail -n 1",
                       WORDS(packages(), scratch_folder("root"))));
}

/* The script finds only stand-ins for the system's tools. */
static void upgrade_restarts_only_a_daemon_that_would_come_back(void)
{
    const char *script =
        "tools=$1; tool() { printf '#!/bin/sh\\n%s\\n' \"$2\" >\"$tools/$1\"; chmod +x \"$tools/$1\"; }\n"
        "tool systemctl \"$2\"; tool setpriv \"$3\"; tool deb-systemd-invoke 'echo \"$@\" >&2'\n"
        "PATH=$tools debian/gpurdma.postinst configure 0.0.1";
    const char *tools = scratch_folder("tools");
    assert_string_equal(shell(script, WORDS(tools, "true", "true")), "try-restart gpurdmad.service\n");
    assert_string_equal(shell(script, WORDS(tools, "false", "true")), "");
    const char *refused = shell(script, WORDS(tools, "true", "exit 2"));
    expect_text(refused, "The old gpurdmad goes on running");
    assert_null(strstr(refused, "try-restart"));
}

static void package_is_upgraded_under_a_verified_transfer(void)
{
    need("systemctl");
    if (run_program(WORDS("scripts/guest", "prepare"), NULL).status)
        skip_because("there are no guests: see scripts/guest prepare");
    const char *share = scratch_folder("share");
    const char *story =
        shell("tests/package/prepare \"$1\" \"$2\"\n"
              "exec scripts/guest one --init systemd --timeout 1000 --share \"$2\" -- tests/package/in-guest",
              WORDS(packages(), share));
    printf("%s", story);
    expect_text(story, "rounds were right");
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(installs_anywhere_and_uninstalls),
        CASE(lintian_finds_no_error),
        CASE(exposure_is_rated_2_5_or_better),
        CASE(upgrade_restarts_only_a_daemon_that_would_come_back),
        CASE(package_is_upgraded_under_a_verified_transfer),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
