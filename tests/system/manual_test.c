/* The manuals and the completion, against what the programs take. It runs from the source's top folder. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "tests/support/expect.h"
#include "tests/support/support.h"

#define COMPLETION "client-lib/ctl/completion.bash"

static void need_source(void)
{
    if (access(COMPLETION, R_OK) < 0)
        skip_because("it runs only from the source's top folder");
}

/* What bash would offer for the last word, each with a space before and after. */
static char *complete(const char *program, const char *const *words)
{
    const char *script = ". " COMPLETION "; COMP_WORDS=(\"$0\" \"$@\"); COMP_CWORD=$#; \"_${0##*/}\" \"$0\"; "
                         "printf ' %s ' \"${COMPREPLY[*]}\"";
    return output_of_success(
        run_program(words_join(WORDS("bash", "-c", script, beside_program(program)), words), NULL));
}

static void expect_word(const char *text, const char *before, const char *word, const char *after)
{
    char wanted[100];
    snprintf(wanted, sizeof(wanted), "%s%s%s", before, word, after);
    if (!strstr(text, wanted))
        fail_because("'%s' is not in what begins: %.200s", wanted, text);
}

static void every_verb_is_in_the_manuals_and_the_completion(void)
{
    need_source();
    const char *page = file_text("docs/man/gpurdmactl.1.scd"), *reference = file_text("docs/gpurdmactl.md");
    const char *offered = complete("../bin/gpurdmactl", WORDS(""));
    char *help = output_of_success(run_program(WORDS(beside_program("../bin/gpurdmactl"), "--help"), NULL));
    unsigned verbs = 0;
    for (char *line = strstr(help, "Verbs:\n") + strlen("Verbs:\n"), verb[32]; *line == ' ';
         line = strchr(line, '\n') + 1) {
        require(sscanf(line, "%31s", verb) == 1);
        expect_word(page, "*", verb, "*");
        expect_word(reference, "`", verb, "");
        expect_word(offered, " ", verb, " ");
        verbs++;
    }
    assert_in_range(verbs, 20, 100);
    for (const char *line = page; (line = strstr(line, "\n*")); line++) {
        char verb[32];
        if (sscanf(line, "\n*%31[a-z-]", verb) == 1 && strncmp(verb, "gpurdma", 7) != 0 && *verb != '-')
            expect_word(offered, " ", verb, " ");
    }
}

static void every_option_of_the_daemon_is_completed(void)
{
    need_source();
    const char *offered = complete("../bin/gpurdmad", WORDS("--"));
    char *file = file_text("systemd/gpurdmad.conf"), key[32];
    for (const char *line = file; (line = strstr(line, "\n#")) && line[2] != '['; line++)
        if (sscanf(line, "\n#%31[a-z-]", key) == 1)
            expect_word(offered, " --", key, " ");
    expect_word(offered, " ", "--check-config", " ");
    output_of_success(run_program(
        WORDS(beside_program("../bin/gpurdmad"), "--check-config", "systemd/gpurdmad.conf"), NULL));
}

static void values_and_live_objects_are_completed(void)
{
    need_source();
    const char *ctl = "../bin/gpurdmactl";
    struct daemon *daemon = daemon_start(NULL);
    client_open(daemon);
    char id[32];
    snprintf(id, sizeof(id), " %llu ",
             (unsigned long long)json_number_at(daemon_report(daemon, "clients"), "clients.0.client"));
    assert_string_equal(complete(ctl, WORDS("--socket", daemon->socket, "kick", "")), id);
    assert_string_equal(complete(ctl, WORDS("--socket", daemon->socket, "drain", "tc")), " tcp ");
    assert_string_equal(complete(ctl, WORDS("--json", "top", "")), " job client peer rail visitor ");
    assert_string_equal(complete(ctl, WORDS("top", "--se")), " --seconds ");
    assert_string_equal(complete(ctl, WORDS("log-level", "w")), " warning ");
    assert_string_equal(complete(ctl, WORDS("bench", "--channel", "")), " tcp verbs ");
    assert_string_equal(complete("../bin/gpurdmad", WORDS("--verbs", "")), " yes no ");
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(every_verb_is_in_the_manuals_and_the_completion),
        CASE(every_option_of_the_daemon_is_completed),
        CASE(values_and_live_objects_are_completed),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
