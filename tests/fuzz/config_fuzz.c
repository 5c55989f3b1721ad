/* The configuration file, read and checked as for a reload. Nothing that it names is opened. */
#include <stdio.h>
#include <string.h>

#include "daemon/config/options.h"
#include "tests/fuzz/fuzz.h"

static unsigned accepted;

static bool is_in_range(const struct setting *setting, const void *values)
{
    const void *field = (const char *)values + setting->offset;
    if (setting->type == SETTING_TEXT) {
        const char *text = *(char *const *)field;
        return !text || !setting->check || !setting->check(text);
    }
    if (setting->type < SETTING_NUMBER)
        return true;
    uint64_t value = *(const uint64_t *)field;
    return (!value && setting->zero) ||
           (value >= setting->least && (!setting->most || value <= setting->most));
}

static void check_table(const struct setting_table *table, const struct options *options)
{
    const struct named_sections *sections = options_area(options, table);
    for (size_t i = 0; i < (table->kind ? sections->count : 1); i++) {
        const void *values =
            table->kind ? (char *)sections->items + i * table->section_size : options_area(options, table);
        for_each_setting (setting, table)
            invariant(is_in_range(setting, values));
    }
}

void fuzz_open(void)
{
}

void fuzz_one(const uint8_t *bytes, size_t size)
{
    char *arguments[] = {"gpurdmad", "--config", (char *)as_file(bytes, size)};
    struct options options, running = {.argc = ARRAY_SIZE(arguments), .argv = arguments};
    struct failure failure = {0};
    if (options_read_again(&options, &running, &failure) == 0) {
        for (size_t i = 0; i < setting_table_count; i++)
            check_table(setting_tables[i], &options);
        accepted++;
    } else {
        invariant(failure.cause && *failure.text);
    }
    options_free(&options, false);
}

static void sow_setting(const struct setting_table *table, const struct setting *setting)
{
    char text[256];
    int size = snprintf(text, sizeof(text), "[%s%s]\n%s = %s\n", table->kind ?: "daemon",
                        table->kind ? " a" : "", setting->name, setting->initial ?: "1");
    seed(text, (size_t)size);
}

void fuzz_sow(void)
{
    static const char *const texts[] = {
        "\xef\xbb\xbfListen = \"[::1]:7471\" # a comment\r\nkey_file = \xe2\x80\x9ckey\xe2\x80\x9d\n; "
        "another\n",
        "peer-timeout = 1.5 min\nstaging-bytes = 2 GiB\ninterfaces = eth*, !eth0\nengine-cpus = 0-1,4\n",
        "[tenant a]\nsocket = a\nsocket-mode = 0660\nbandwidth = 10 Gbit/s\n[tenant: \"b\"]\nuser = "
        "0\nweight = 0x10\n",
        "[costs]\ntcp.latency_ns = 20\n"};
    for (size_t i = 0; i < ARRAY_SIZE(texts); i++)
        seed(texts[i], strlen(texts[i]));
    static const char wide[] = "\xff\xfev\0e\0r\0b\0s\0=\0n\0o\0";
    seed(wide, sizeof(wide) - 1);
    invariant(accepted == ARRAY_SIZE(texts) + 1);
    for (size_t i = 0; i < setting_table_count; i++)
        for_each_setting (setting, setting_tables[i])
            sow_setting(setting_tables[i], setting);
}
