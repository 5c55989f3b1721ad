/* The library against its record, and the check itself against a toy library. It runs from the source's top
 * folder. */
#include "tests/support/expect.h"
#include "tests/support/support.h"

#define TOY_HEADER                                                                                           \
    "enum { GPURDMA_FIRST = 1, GPURDMA_SECOND };\n"                                                          \
    "struct gpurdma_opts { unsigned long size; unsigned flags; int priority; /* opts */ };\n"                \
    "struct gpurdma_piece { long offset; /* piece */ };\n"                                                   \
    "int gpurdma_one(const struct gpurdma_opts *opts, int count) BODY\n"                                     \
    "int gpurdma_two(const struct gpurdma_piece *piece) BODY\n"

/* Builds the toy in $1 with the sed script $2 applied, and checks it with the options that follow. */
#define BUILD_AND_CHECK                                                                                      \
    "toy=$1; sed -e \"$2\" \"$toy/original\" >\"$toy/changed\"; shift 2\n"                                   \
    "sed 's/BODY/;/g' \"$toy/changed\" >\"$toy/include/gpurdma.h\"\n"                                        \
    "{ echo '#include <gpurdma.h>'; sed -n 's/BODY/{ return 0; }/gp' \"$toy/changed\"; } >\"$toy/toy.c\"\n"  \
    "cc -g -shared -fPIC -I\"$toy/include\" -o \"$toy/toy.so\" \"$toy/toy.c\"\n"                             \
    "tests/abi/check \"$@\" \"$toy/toy.so\" \"$toy/include\" \"$toy\" 2>&1"

static void need_tools(void)
{
    if (run_program(WORDS("sh", "-c", "command -v abidiff && command -v clang"), NULL).status)
        skip_because("a tool is missing: run scripts/install-deps test");
}

static void the_library_keeps_its_recorded_interface(void)
{
    need_tools();
    struct output output = run_program(
        WORDS("tests/abi/check", beside_program("../lib/libgpurdma.so"), "client-lib/include", "tests/abi"),
        NULL);
    if (output.status != 0)
        fail_because("%s%s", output.out, output.err);
}

static struct output check_toy(const char *toy, const char *change, const char *const *options)
{
    return run_program(words_join(WORDS("bash", "-ec", BUILD_AND_CHECK, "-", toy, change), options), NULL);
}

static const char *recorded_toy(void)
{
    need_tools();
    const char *toy = scratch_folder("toy");
    output_of_success(run_program(
        WORDS("sh", "-ec", "mkdir \"$0/include\"; printf %s \"$1\" >\"$0/original\"", toy, TOY_HEADER),
        NULL));
    output_of_success(check_toy(toy, "", WORDS("--record")));
    return toy;
}

static void additions_pass(void)
{
    output_of_success(check_toy(recorded_toy(),
                                "s|/. opts ./|long deadline;|; s/SECOND/SECOND, GPURDMA_THIRD/\n"
                                "$a int gpurdma_three(void) BODY",
                                NULL));
}

static void breaks_fail_and_are_not_recorded(void)
{
    static const struct {
        const char *change, *named;
    } breaks[] = {
        {"/gpurdma_two/d", "gpurdma_two"},
        {"s/int count/long count/", "gpurdma_one"},
        {"s/FIRST = 1,/FIRST = 1, GPURDMA_BETWEEN,/", "GPURDMA_SECOND = 2"},
        {"s|/. piece ./|long bytes;|", "gpurdma_piece"},
        {"s|int priority; /. opts ./|float priority; long deadline;|", "int priority"},
    };
    const char *toy = recorded_toy();
    for (size_t i = 0; i < ARRAY_SIZE(breaks); i++) {
        struct output output = check_toy(toy, breaks[i].change, WORDS("--record"));
        assert_int_equal(output.status, 1);
        expect_text(output.out, breaks[i].named);
    }
    output_of_success(check_toy(toy, "", NULL));
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(the_library_keeps_its_recorded_interface),
        CASE(additions_pass),
        CASE(breaks_fail_and_are_not_recorded),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
