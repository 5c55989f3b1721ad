/* Values as people type them, and the default file against the tables. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "daemon/config/keys.h"
#include "daemon/config/typed.h"

#define REFUSED UINT64_MAX

static void quantities_have_their_values(void **state)
{
    (void)state;
    static const struct {
        enum setting_type type;
        const char *text;
        uint64_t value;
    } samples[] = {
        {SETTING_SIZE, "64M", 64 * MIB},
        {SETTING_SIZE, "64 MiB", 64 * MIB},
        {SETTING_SIZE, "1.5g", 1536 * MIB},
        {SETTING_SIZE, "64 mb", 64 * MIB},
        {SETTING_SIZE, "64 Mangoes", REFUSED},
        {SETTING_SIZE, "-1", REFUSED},
        {SETTING_SIZE, "1,5G", REFUSED},
        {SETTING_SIZE, "", REFUSED},
        {SETTING_SIZE, "99999999T", REFUSED},
        {SETTING_DURATION, "250", 250 * MILLISECOND},
        {SETTING_DURATION, "0.3 S", 300 * MILLISECOND},
        {SETTING_DURATION, "2 Minutes", 120 * SECOND},
        {SETTING_DURATION, "10us", 10 * MICROSECOND},
        {SETTING_DURATION, "0 days", REFUSED},
        {SETTING_DURATION, "1m30s", REFUSED},
        {SETTING_RATE, "500M", 500 * MIB},
        {SETTING_RATE, "500 MiB/s", 500 * MIB},
        {SETTING_RATE, "2 GB/s", 2048 * MIB},
        {SETTING_RATE, "10 Gbit/s", 1250000000},
        {SETTING_RATE, "10Gbps", 1250000000},
        {SETTING_RATE, "10 Gb/s", 1250000000},
        {SETTING_RATE, "10 GBPS", REFUSED},
        {SETTING_RATE, "10 5", REFUSED},
        {SETTING_RATE, "Unlimited", 0},
        {SETTING_NUMBER, "010", 10},
        {SETTING_NUMBER, "0x6a", 106},
        {SETTING_NUMBER, "1.5", REFUSED},
        {SETTING_NUMBER, "-3", REFUSED},
        {SETTING_NUMBER, "99999999999999999999", REFUSED},
        {SETTING_MODE, "660", 0660},
        {SETTING_MODE, "0660", 0660},
        {SETTING_MODE, "668", REFUSED},
        {SETTING_MODE, "4755", REFUSED},
    };
    for (size_t i = 0; i < ARRAY_SIZE(samples); i++) {
        uint64_t value = REFUSED;
        struct failure failure;
        int status = setting_parse(&(struct setting){.type = samples[i].type, .zero = "unlimited"}, &value,
                                   samples[i].text, &failure);
        if (value != samples[i].value || (status == 0) == (value == REFUSED))
            fail_msg("'%s' gave %llu, with status %d", samples[i].text, (unsigned long long)value, status);
    }
}

static void quotes_and_comments_are_taken_off(void **state)
{
    (void)state;
    static const char *const samples[][2] = {{" a b  # c", "a b"},
                                             {"\"a # b\" ; c", "a # b"},
                                             {"'a'#c", "a"},
                                             {"a#b;c", "a#b;c"},
                                             {"# c", ""},
                                             {"\"a", "\"a"},
                                             {"\"a\", \"b\" # c", "\"a\", \"b\""}};
    for (size_t i = 0; i < ARRAY_SIZE(samples); i++) {
        char text[32];
        snprintf(text, sizeof(text), "%s", samples[i][0]);
        assert_string_equal(typed_value(text), samples[i][1]);
    }
}

static void lists_split_at_commas_and_spaces(void **state)
{
    (void)state;
    struct setting setting = {.type = SETTING_LIST};
    struct text_list list = {0};
    struct failure failure;
    assert_int_equal(setting_parse(&setting, &list, "\"a\", b\tc,,", &failure), 0);
    assert_int_equal(list.count, 3);
    assert_string_equal(list.items[0], "a");
    assert_string_equal(list.items[2], "c");
    setting_free(&setting, &list);
}

static void expect_entry(const char *section, const struct setting *setting)
{
    char entry[160];
    snprintf(entry, sizeof(entry), "\n#%s = %s%s", setting->name, setting->initial ? setting->initial : "",
             setting->initial ? "\n" : "");
    const char *at = strstr(section, entry), *comment = at;
    if (!at) {
        fail_msg("systemd/gpurdmad.conf lacks the line: %s", entry + 1);
        return;
    }
    while (comment > section && strncmp(comment, "\n\n", 2) != 0)
        comment--;
    const char *mark = strstr(comment, "restart.\n");
    bool marked = mark && mark < at && memmem(comment, (size_t)(mark - comment), "eeds a", 6);
    if (marked != setting->needs_restart)
        fail_msg("systemd/gpurdmad.conf is wrong about whether %s needs a restart", setting->name);
}

/* The manual page is made from that file. */
static void default_file_has_every_setting_and_no_other(void **state)
{
    (void)state;
    char *text;
    struct failure failure;
    if (typed_read_file("systemd/gpurdmad.conf", &text, &failure) < 0) {
        puts("it runs only from the source's top folder");
        skip();
    }
    size_t settings = 0, entries = 0;
    for (size_t i = 0; i < setting_table_count; i++) {
        char heading[80];
        snprintf(heading, sizeof(heading), "[%s",
                 setting_tables[i]->kind ? setting_tables[i]->kind : "daemon");
        assert_non_null(strstr(text, heading));
        for_each_setting (setting, setting_tables[i])
            expect_entry(strstr(text, heading), setting);
        settings += setting_tables[i]->count;
    }
    for (const char *at = text; (at = strstr(at, "\n#")); at++)
        entries += at[2] >= 'a' && at[2] <= 'z';
    assert_int_equal(entries, settings);
    free(text);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(quantities_have_their_values),
        cmocka_unit_test(quotes_and_comments_are_taken_off),
        cmocka_unit_test(lists_split_at_commas_and_spaces),
        cmocka_unit_test(default_file_has_every_setting_and_no_other),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
