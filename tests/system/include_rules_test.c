/* The part of make lint that keeps the folders apart. It runs from the source's top folder. */
#include "tests/support/support.h"

struct include {
    const char *file, *header;
};

static struct output check(struct include include)
{
    const char *script = "check=$PWD/scripts/check-includes; cd \"$0\"; mkdir -p \"${1%/*}\"\n"
                         "echo \"#include $2\" >\"$1\"; \"$check\" \"$1\"";
    return run_program(WORDS("sh", "-ec", script, scratch_folder("tree"), include.file, include.header),
                       NULL);
}

static void allowed_includes_pass(void)
{
    static const struct include allowed[] = {
        {"daemon/a.c", "\"proto/a.h\""},         {"daemon/a.c", "<systemd/sd-daemon.h>"},
        {"client-lib/a.c", "\"gpu-agent/a.h\""}, {"client-lib/ctl/a.c", "<gpurdma.h>"},
        {"gpu-agent/a.c", "<cuda.h>"},           {"tests/unit/a.c", "\"daemon/a.h\""},
    };
    for (size_t i = 0; i < ARRAY_SIZE(allowed); i++)
        assert_int_equal(check(allowed[i]).status, 0);
}

static void other_includes_are_named(void)
{
    static const struct include refused[] = {
        {"proto/a.c", "\"daemon/a.h\""},
        {"proto/a.c", "<gpurdma.h>"},
        {"daemon/a.c", "\"gpu-agent/a.h\""},
        {"daemon/a.c", "<cuda.h>"},
        {"daemon/a.c", "\"../client-lib/a.h\""},
        {"gpu-agent/a.c", "\"client-lib/a.h\""},
        {"client-lib/a.c", "\"tests/support/a.h\""},
        {"client-lib/a.c", "\"client-lib/ctl/a.h\""},
        {"client-lib/ctl/a.c", "\"client-lib/a.h\""},
        {"client-lib/include/a.h", "\"proto/a.h\""},
    };
    for (size_t i = 0; i < ARRAY_SIZE(refused); i++) {
        struct output output = check(refused[i]);
        assert_int_equal(output.status, 1);
        expect_text(output.err, refused[i].file);
    }
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {CASE(allowed_includes_pass), CASE(other_includes_are_named)};
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
