/* The configuration file: INI, with the settings as keys of the section [daemon] or before any section, the
 * planner's costs in [costs], and named sections such as [tenant NAME]. */
#include <ini.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "daemon/base/log.h"
#include "daemon/config/keys.h"
#include "daemon/config/options.h"
#include "daemon/config/typed.h"
#include "proto/number.h"

#define LINE_MAX_BYTES 4096
#define SECTIONS_MAX 1024
#define NAME_BYTES_MAX 63
#define NAME_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_."

struct reading {
    struct options *options;
    char *rest;
    int line;
    struct failure failure; /* without the place */

    char kind[64];                     /* of the current section, as typed */
    const struct setting_table *named; /* its table and struct, if it is a named one */
    void *section;
};

static void open_named(struct reading *reading, const struct setting_table *table, const char *name)
{
    struct named_sections *sections = options_area(reading->options, table);
    if (!*name || strlen(name) > NAME_BYTES_MAX || name[strspn(name, NAME_LETTERS)]) {
        failure_set(&reading->failure, CAUSE_INVALID,
                    "write [%s NAME], with 1 to %d letters, digits, '-', '_' and '.' as the name",
                    table->kind, NAME_BYTES_MAX);
        return;
    }
    reading->named = table;
    for (size_t i = 0; i < sections->count; i++) {
        reading->section = (char *)sections->items + i * table->section_size;
        if (!strcasecmp(*(char **)reading->section, name))
            return;
    }
    char *items = sections->count < SECTIONS_MAX
                      ? reallocarray(sections->items, sections->count + 1, table->section_size)
                      : NULL;
    if (items) {
        sections->items = items;
        reading->section = memset(items + sections->count++ * table->section_size, 0, table->section_size);
    }
    if (items && (*(char **)reading->section = strdup(name)))
        settings_set_defaults(table, reading->section, &reading->failure);
    else
        failure_set(&reading->failure, CAUSE_INVALID, "there is room for %d sections [%s NAME]", SECTIONS_MAX,
                    table->kind);
}

/* inih tells of no section that is empty, and cuts long names. */
static void open_section(struct reading *reading, const char *line)
{
    char heading[LINE_MAX_BYTES];
    snprintf(heading, sizeof(heading), "%.*s", (int)strcspn(line + 1, "]"), line + 1);
    char *kind = typed_trim(heading), *name = kind + strcspn(kind, " \t:\"");
    snprintf(reading->kind, sizeof(reading->kind), "%s", kind);
    reading->named = NULL;
    for (size_t i = 0; i < setting_table_count; i++) {
        const char *known = setting_tables[i]->kind;
        if (known && strlen(known) == (size_t)(name - kind) && !strncasecmp(kind, known, strlen(known))) {
            open_named(reading, setting_tables[i], typed_value(name + (*name == ':')));
            return;
        }
    }
}

static char *read_line(char *out, int size, void *argument)
{
    struct reading *reading = argument;
    if (reading->failure.cause || !reading->rest)
        return NULL;
    char *line = typed_trim(typed_next_line(&reading->rest));
    reading->line++;
    if (*line == '#' || *line == ';')
        *line = '\0';
    if (strlen(line) + 2 > (size_t)size) {
        failure_set(&reading->failure, CAUSE_INVALID, "the line is longer than %d bytes", size - 2);
        return NULL;
    }
    if (*line == '[' && strchr(line, ']')) {
        open_section(reading, line);
        if (*typed_value(strchr(line, ']') + 1))
            log_warning("line %d of the configuration: what follows the ']' is ignored", reading->line);
        *line = '\0';
    }
    snprintf(out, (size_t)size, "%s\n", line);
    return out;
}

static void take_cost(struct reading *reading, const char *key, const char *text)
{
    double number;
    const char *rest = parse_decimal(text, &number);
    const char *problem = costs_set(&reading->options->costs, key, rest && !*rest ? number : 0);
    if (!problem)
        return;
    struct nearest nearest = {.typed = key};
    for (unsigned row = 0; row < COST_CHANNELS; row++) {
        for (unsigned term = 0; term < COST_TERMS; term++) {
            char name[COST_NAME_MAX];
            snprintf(name, sizeof(name), "%s.%s", channel_name(1U << row), cost_term_name(term));
            if (cost_of(&reading->options->costs, 1U << row, term) > 0)
                nearest_offer(&nearest, name);
        }
    }
    if (nearest.distance)
        failure_set(&reading->failure, CAUSE_INVALID, "'%.60s' %s, and the nearest is '%s'", key, problem,
                    nearest.word);
    else
        failure_set(&reading->failure, CAUSE_INVALID, "'%.60s' %s", key, problem);
}

static void refuse_section(struct reading *reading, const char *key)
{
    struct nearest nearest = {.typed = reading->kind};
    nearest_offer(&nearest, "daemon");
    nearest_offer(&nearest, "costs");
    for (size_t i = 0; i < setting_table_count; i++) {
        char heading[sizeof(nearest.word)];
        if (setting_tables[i]->kind && snprintf(heading, sizeof(heading), "%s NAME", setting_tables[i]->kind))
            nearest_offer(&nearest, heading);
    }
    failure_set(&reading->failure, CAUSE_INVALID,
                "'%.60s' is in the unknown section [%s]; the nearest is [%s]", key, reading->kind,
                nearest.word);
}

static void refuse_key(struct reading *reading, const char *kind, const char *key)
{
    for (size_t i = 0; i < setting_table_count; i++) {
        const char *home = setting_tables[i]->kind;
        if (key_find(home, key).setting) {
            failure_set(&reading->failure, CAUSE_INVALID, "'%.60s' belongs in the section [%s%s]", key,
                        home ? home : "daemon", home ? " NAME" : "");
            return;
        }
    }
    struct nearest nearest = {.typed = key};
    keys_offer(&nearest, kind);
    failure_set(&reading->failure, CAUSE_INVALID,
                "unknown key '%.60s'; the nearest is '%s', and 'gpurdmad --help' lists all", key,
                nearest.word);
}

static void take_setting(struct reading *reading, const char *name, const char *text)
{
    const char *kind = reading->named ? reading->named->kind : NULL;
    struct setting_key key = key_find(kind, name);
    struct failure inner;
    if (!key.setting)
        refuse_key(reading, kind, name);
    else if (setting_parse(key.setting, kind ? reading->section : options_area(reading->options, key.table),
                           text, &inner) < 0)
        failure_set(&reading->failure, inner.cause, "%s %s", key.setting->name, inner.text);
    else if (key.setting->type == SETTING_DURATION && !text[strspn(text, "0123456789.")] &&
             text[strspn(text, "0.")])
        log_warning("line %d of the configuration: %s is read as %.20s ms; write %.20ss for seconds",
                    reading->line, key.setting->name, text, text);
}

static int take_entry(void *argument, const char *section, const char *key, const char *value)
{
    (void)section;
    struct reading *reading = argument;
    char copy[LINE_MAX_BYTES];
    snprintf(copy, sizeof(copy), "%s", value);
    const char *text = typed_value(copy);
    if (!strcasecmp(reading->kind, "costs"))
        take_cost(reading, key, text);
    else if (reading->named || !*reading->kind || !strcasecmp(reading->kind, "daemon"))
        take_setting(reading, key, text);
    else
        refuse_section(reading, key);
    return !reading->failure.cause;
}

int settings_read_file(struct options *options, const char *path, struct failure *failure)
{
    char *text;
    int status = typed_read_file(path, &text, failure);
    if (status < 0)
        return status;
    struct reading reading = {.options = options, .rest = text};
    ini_allow_multiline = false;
    ini_allow_inline_comments = false; /* it would find them within quotes */
    ini_max_line = LINE_MAX_BYTES;
    int bad_line = ini_parse_stream(read_line, &reading, take_entry, &reading);
    free(text);
    if (bad_line && (bad_line < reading.line || !reading.failure.cause))
        return failure_set(failure, CAUSE_INVALID, "%s:%d: write 'key = value', '[daemon]' or a comment",
                           path, bad_line);
    if (reading.failure.cause)
        return failure_set(failure, reading.failure.cause, "%s:%d: %s", path, reading.line,
                           reading.failure.text);
    return 0;
}
