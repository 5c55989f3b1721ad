#include <jansson.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "proto/basics.h"
#include "proto/text.h"

static void expect_clean(const char *text, size_t size, const char *expected)
{
    char *out = test_malloc(size);
    text_clean(out, size, text);
    assert_string_equal(out, expected);
    test_free(out);
}

static void text_stays_text(void **state)
{
    (void)state;
    expect_clean("\"%s\" \\ é 訓練 🚀", 64, "\"%s\" \\ é 訓練 🚀");
    expect_clean("", 64, "");
}

static void controls_are_replaced(void **state)
{
    (void)state;
    static const char right_to_left_override[] = {'\xe2', '\x80', '\xae', 0};
    expect_clean("a\n\t\033[2J\177", 64, "a???[2J?");
    expect_clean("\xc2\x9b-\xe2\x80\xa8", 64, "?-?");
    expect_clean(right_to_left_override, 64, "?");
}

static void each_byte_that_is_not_utf8_is_replaced(void **state)
{
    (void)state;
    expect_clean("\xc0\xaf", 64, "??");           /* overlong */
    expect_clean("\xed\xa0\x80", 64, "???");      /* a surrogate */
    expect_clean("\xf4\x90\x80\x80", 64, "????"); /* past the last character */
    expect_clean("\xe8\xa8x\xff\xe8", 64, "??x??");
}

static void a_cut_splits_no_character(void **state)
{
    (void)state;
    expect_clean("abc", 1, "");
    expect_clean("abc", 3, "ab");
    expect_clean("a訓b", 4, "a");
    expect_clean("a訓b", 5, "a訓");
}

/* jansson's own check of UTF-8 is the reference. */
static void any_bytes_become_utf8_also_in_place(void **state)
{
    (void)state;
    static const char bytes[] = "a\n\x80\x8f\x90\xa0\xbf\xc0\xc2\xdf\xe0\xe2\xed\xef\xf0\xf4\xf5\xff";
    unsigned short seed[3] = {1};
    for (int round = 0; round < 20000; round++) {
        char text[16] = "", out[16];
        for (size_t i = 0; i + 1 < sizeof(text); i++)
            text[i] = bytes[nrand48(seed) % (sizeof(bytes) - 1)];
        size_t size = 1 + nrand48(seed) % sizeof(out);
        text_clean(out, size, text);
        text_clean(text, size, text);
        assert_string_equal(text, out);
        assert_true(strlen(out) < size && !strchr(out, '\n'));
        json_t *string = json_string(out);
        assert_non_null(string);
        json_decref(string);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(text_stays_text),
        cmocka_unit_test(controls_are_replaced),
        cmocka_unit_test(each_byte_that_is_not_utf8_is_replaced),
        cmocka_unit_test(a_cut_splits_no_character),
        cmocka_unit_test(any_bytes_become_utf8_also_in_place),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
