#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "proto/token.h"

static struct token example(size_t address_length)
{
    struct token token = {.cluster = 0x0123456789abcdef, .size = UINT64_MAX - 5, .count = 3, .access = 2};
    unsigned short seed[3] = {address_length};
    for (size_t i = 0; i < sizeof(token.node.bytes); i++) {
        token.node.bytes[i] = nrand48(seed);
        token.grant.bytes[i] = nrand48(seed);
    }
    for (size_t i = 0; i < address_length; i++)
        token.address[i] = '!' + nrand48(seed) % ('~' - '!' + 1);
    return token;
}

static enum cause round_trip(struct token token, struct token *parsed)
{
    char text[TOKEN_TEXT_MAX];
    token_format(&token, text);
    return token_parse(text, parsed);
}

static void fields_survive_with_any_address_length(void **state)
{
    (void)state;
    for (size_t length = 0; length < ADDRESS_MAX; length++) {
        struct token token = example(length), parsed;
        assert_int_equal(round_trip(token, &parsed), CAUSE_NONE);
        assert_int_equal(parsed.cluster, token.cluster);
        assert_memory_equal(&parsed.node, &token.node, sizeof(token.node));
        assert_memory_equal(&parsed.grant, &token.grant, sizeof(token.grant));
        assert_int_equal(parsed.size, token.size);
        assert_int_equal(parsed.count, token.count);
        assert_int_equal(parsed.access, token.access);
        assert_string_equal(parsed.address, token.address);
    }
}

/* Three lengths in a row give each count of unused bits in the last digit. */
static void every_changed_character_and_every_cut_is_caught(void **state)
{
    (void)state;
    for (size_t length = 14; length < 17; length++) {
        struct token token = example(length), parsed = {.count = 99};
        char text[TOKEN_TEXT_MAX];
        token_format(&token, text);
        for (char *at = text; *at; at++) {
            char original = *at;
            for (int change = 1; change < 256; change++) {
                *at = (char)(original ^ change);
                assert_int_not_equal(token_parse(text, &parsed), CAUSE_NONE);
            }
            *at = original;
        }
        assert_int_equal(parsed.count, 99);
    }
}

static void only_white_space_may_surround_it(void **state)
{
    (void)state;
    struct token token = example(ADDRESS_MAX - 1), parsed;
    char text[TOKEN_TEXT_MAX], longer[3 * TOKEN_TEXT_MAX];
    token_format(&token, text);
    snprintf(longer, sizeof(longer), " \t%s\r\n", text);
    assert_int_equal(token_parse(longer, &parsed), CAUSE_NONE);
    snprintf(longer, sizeof(longer), "%s x", text);
    assert_int_equal(token_parse(longer, &parsed), CAUSE_TOKEN_DAMAGED);
    snprintf(longer, sizeof(longer), "%s%s", text, text + strlen("gpurdma1."));
    assert_int_equal(token_parse(longer, &parsed), CAUSE_TOKEN_DAMAGED);
}

static void a_later_format_is_told_from_damage(void **state)
{
    (void)state;
    struct token parsed;
    assert_int_equal(token_parse("gpurdma2.anything", &parsed), CAUSE_VERSION);
    assert_int_equal(token_parse("gpurdma10.", &parsed), CAUSE_VERSION);
    static const char *const damaged[] = {"",          "gpurdma", "gpurdma.", "gpurdma0.AAAA",
                                          "gpurdma1.", "gpurdma2"};
    for (size_t i = 0; i < ARRAY_SIZE(damaged); i++)
        assert_int_equal(token_parse(damaged[i], &parsed), CAUSE_TOKEN_DAMAGED);
}

static void a_good_checksum_does_not_excuse_bad_fields(void **state)
{
    (void)state;
    struct token tokens[] = {example(9), example(9), example(9), example(9)}, parsed;
    tokens[0].address[3] = '\033';
    tokens[1].address[3] = '\x9b';
    tokens[2].count = 0;
    tokens[3].count = GRANT_REGIONS_MAX + 1;
    for (size_t i = 0; i < ARRAY_SIZE(tokens); i++)
        assert_int_equal(round_trip(tokens[i], &parsed), CAUSE_TOKEN_DAMAGED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(fields_survive_with_any_address_length),
        cmocka_unit_test(every_changed_character_and_every_cut_is_caught),
        cmocka_unit_test(only_white_space_may_surround_it),
        cmocka_unit_test(a_later_format_is_told_from_damage),
        cmocka_unit_test(a_good_checksum_does_not_excuse_bad_fields),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
