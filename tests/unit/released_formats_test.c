/* What users keep from the first release must always be read whole. It runs from the source's top folder. */
#include <inttypes.h>
#include <limits.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

#include "daemon/config/keys.h"
#include "daemon/config/options.h"
#include "daemon/config/typed.h"
#include "proto/keyfile.h"
#include "proto/message.h"
#include "proto/token.h"

#define FOLDER "tests/compatibility/"
#define VALUE_MAX 128

/* A key, and what it must be read as. Numbers are bytes, nanoseconds, and bytes a second. */
typedef const char *const meaning[2];

static meaning daemon_meanings[] = {
    {"socket", "/run/example/clients.sock"},
    {"socket-mode", "660"},
    {"socket-group", "root"},
    {"admin-socket", "/run/example/operators #1.sock"},
    {"listen", "[::1]:7471"},
    {"advertise", "node1.example:7472"},
    {"key-file", "/etc/example/cluster.key"},
    {"peer-timeout", "120000000000"},
    {"restart-wait", "1500000000"},
    {"staging-bytes", "268435456"},
    {"verbs", "no"},
    {"log-level", "debug"},
    {"slow-request", "250000"},
    {"rdma-devices", "<mlx5_*><!mlx5_2>"},
    {"interfaces", "<eth1><eth2>"},
    {"tcp-fallback", "no"},
    {"tcp-encryption", "yes"},
    {"traffic-class", "106"},
    {"service-level", "3"},
    {"engine-cpus", "0"},
    {"rail-threads", "yes"},
    {"metrics-listen", "127.0.0.1:9471"},
    {"agent", "early"},
    {"agent-idle", "750000000"},
    {NULL},
};

static meaning research_meanings[] = {
    {"socket", "/run/example/research.sock"},
    {"socket-mode", "666"},
    {"socket-group", "root"},
    {"user", "4242"},
    {"max-clients", "256"},
    {"max-regions", "1000"},
    {"max-pinned-bytes", "1610612736"},
    {"max-descriptors", "5000"},
    {"weight", "3"},
    {"bandwidth", "1250000000"},
    {NULL},
};

static meaning others_meanings[] = {{"max-clients", "0"}, {"bandwidth", "524288000"}, {NULL}};

static void describe(const struct setting *setting, const void *values, char text[VALUE_MAX])
{
    const void *value = (const char *)values + setting->offset;
    const struct text_list *list = value;
    *text = '\0';
    if (setting->type == SETTING_TEXT)
        snprintf(text, VALUE_MAX, "%s", *(const char *const *)value ?: "");
    else if (setting->type == SETTING_BOOLEAN)
        snprintf(text, VALUE_MAX, "%s", *(const bool *)value ? "yes" : "no");
    else if (setting->type == SETTING_CHOICE)
        snprintf(text, VALUE_MAX, "%s", setting->choices[*(const unsigned *)value]);
    else if (setting->type == SETTING_MODE)
        snprintf(text, VALUE_MAX, "%" PRIo64, *(const uint64_t *)value);
    else if (setting->type != SETTING_LIST)
        snprintf(text, VALUE_MAX, "%" PRIu64, *(const uint64_t *)value);
    else
        for (size_t i = 0; i < list->count; i++)
            snprintf(text + strlen(text), VALUE_MAX - strlen(text), "<%s>", list->items[i]);
}

/* The tenant counts from 0, and is -1 for [daemon]. */
static void expect_meanings(const struct options *options, int tenant, meaning *meanings)
{
    for (; (*meanings)[0]; meanings++) {
        char text[VALUE_MAX] = "an unknown key";
        struct setting_key key = key_find(tenant < 0 ? NULL : "tenant", (*meanings)[0]);
        if (key.setting)
            describe(key.setting,
                     tenant < 0 ? options_area(options, key.table)
                                : (char *)options->tenants.items + tenant * key.table->section_size,
                     text);
        if (strcmp(text, (*meanings)[1]) != 0)
            fail_msg("%s is read as %s, not as %s", (*meanings)[0], text, (*meanings)[1]);
    }
}

static char *fixture(const char *path)
{
    char *text;
    struct failure failure;
    if (typed_read_file(path, &text, &failure) < 0)
        fail_msg("%s", failure.text);
    return text;
}

static void expect_costs(const struct costs *costs, const char *file)
{
    unsigned found = 0;
    for (unsigned row = 0; row < COST_CHANNELS; row++) {
        for (unsigned term = 0; term < COST_TERMS; term++) {
            char line[VALUE_MAX];
            snprintf(line, sizeof(line), "\n%s.%s = %.1f\n", channel_name(1U << row), cost_term_name(term),
                     cost_of(costs, 1U << row, term));
            found += strstr(file, line) != NULL;
        }
    }
    assert_int_equal(found, 32);
}

static void read_options(struct options *options, int argc, char **argv)
{
    struct failure failure;
    if (options_read_again(options, &(struct options){.argc = argc, .argv = argv}, &failure) < 0)
        fail_msg("%s", failure.text);
}

static void the_configuration_file_is_read_whole(void **state)
{
    (void)state;
    struct options options;
    char *file = fixture(FOLDER "version-1.conf");
    read_options(&options, 3, (char *[]){"gpurdmad", "--config", FOLDER "version-1.conf", NULL});
    expect_meanings(&options, -1, daemon_meanings);
    assert_int_equal(options.tenants.count, 2);
    expect_meanings(&options, 0, research_meanings);
    expect_meanings(&options, 1, others_meanings);
    expect_costs(&options.costs, file);
    options_free(&options, false);
    free(file);
}

/* By way of a private copy, since git keeps no mode that a daemon would accept. */
static struct keyfile load_key(const char *path)
{
    char *text = fixture(path), copy[PATH_MAX];
    snprintf(copy, sizeof(copy), "%s/key.XXXXXX", getenv("TMPDIR") ?: "/tmp");
    int fd = mkstemp(copy);
    assert_int_equal(write(fd, text, strlen(text)), strlen(text));
    close(fd);
    free(text);
    struct keyfile file;
    struct failure failure;
    int status = keyfile_load(copy, &file, &failure);
    unlink(copy);
    if (status < 0)
        fail_msg("%s", failure.text);
    return file;
}

static void expect_counting(const uint8_t key[KEYFILE_KEY_BYTES], unsigned first)
{
    for (unsigned i = 0; i < KEYFILE_KEY_BYTES; i++)
        assert_int_equal(key[i], first + i);
}

static void the_key_files_are_read_whole(void **state)
{
    (void)state;
    struct keyfile plain = load_key(FOLDER "version-1.key");
    assert_true(plain.count == 1 && !plain.has_next);
    expect_counting(plain.keys[0], 0);
    assert_int_equal(keyfile_cluster(&plain), 0xff8c2fa61d76f861); /* tokens hold it */

    struct keyfile rekeying = load_key(FOLDER "version-1-rekeying.key");
    assert_true(rekeying.count == 2 && rekeying.has_next);
    expect_counting(rekeying.keys[0], KEYFILE_KEY_BYTES);
    expect_counting(rekeying.keys[1], 0);
    assert_int_equal(keyfile_cluster(&rekeying), 0x0123456789abcdef);
}

static void a_token_is_read_whole(void **state)
{
    (void)state;
    struct token token;
    assert_int_equal(
        token_parse("gpurdma1."
                    "782riWdFIwF0aGUgbm9kZSdzIGlkLi4udGhlIGdyYW50J3MgaWQuLgAAUAAAAAAAAwAAAAJub2RlMS5leGFtcGxl"
                    "Ojc0NzEziU0x",
                    &token),
        CAUSE_NONE);
    assert_true(token.cluster == 0x0123456789abcdef && token.size == 5 * MIB && token.count == 3 &&
                token.access == 2);
    assert_memory_equal(token.node.bytes, "the node's id...", sizeof(token.node.bytes));
    assert_memory_equal(token.grant.bytes, "the grant's id..", sizeof(token.grant.bytes));
    assert_string_equal(token.address, "node1.example:7471");
}

int main(void)
{
    const struct CMUnitTest cases[] = {
        cmocka_unit_test(the_configuration_file_is_read_whole),
        cmocka_unit_test(the_key_files_are_read_whole),
        cmocka_unit_test(a_token_is_read_whole),
    };
    return cmocka_run_group_tests(cases, NULL, NULL);
}
