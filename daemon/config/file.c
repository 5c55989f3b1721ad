/* The configuration file: INI, with the settings as keys of the section [daemon] or before any section,
 * and the planner's costs in the section [costs]. */
#include <ctype.h>
#include <ini.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "daemon/config/settings.h"
#include "proto/number.h"

#define LINE_MAX_BYTES 1024

struct reading {
    struct options *options;
    const char *path;
    FILE *file;
    int line;
    struct failure *failure;
};

static char *read_line(char *line, int size, void *argument)
{
    struct reading *reading = argument;
    if (reading->failure->cause || !fgets(line, size, reading->file))
        return NULL;
    reading->line++;
    if (strchr(line, '\n') || feof(reading->file))
        return line;
    failure_set(reading->failure, CAUSE_INVALID,
                "%s:%d: the line is too long or is not text; save the file as UTF-8", reading->path,
                reading->line);
    return NULL;
}

static const struct setting *find_setting(const char *key)
{
    char name[32];
    size_t length = 0;
    for (; key[length] && length + 1 < sizeof(name); length++)
        name[length] = (char)(key[length] == '_' ? '-' : tolower((unsigned char)key[length]));
    name[length] = '\0';
    for (size_t i = 0; i < setting_count; i++)
        if (strcmp(name, settings[i].name) == 0)
            return &settings[i];
    return NULL;
}

static void unquote(char *out, size_t size, const char *value)
{
    size_t length = strlen(value);
    bool quoted = length >= 2 && (*value == '"' || *value == '\'') && value[length - 1] == *value;
    snprintf(out, size, "%.*s", (int)(quoted ? length - 2 : length), value + quoted);
}

static void take_cost(struct reading *reading, const char *key, const char *text)
{
    double number;
    const char *rest = parse_decimal(text, &number);
    const char *problem = costs_set(&reading->options->costs, key, rest && !*rest ? number : 0);
    if (problem)
        failure_set(reading->failure, CAUSE_INVALID, "%s:%d: '%s' %s", reading->path, reading->line, key,
                    problem);
}

static int take_entry(void *argument, const char *section, const char *key, const char *value)
{
    struct reading *reading = argument;
    const struct setting *setting = find_setting(key);
    char text[LINE_MAX_BYTES];
    const char *wanted;
    unquote(text, sizeof(text), value);
    if (strcasecmp(section, "costs") == 0)
        take_cost(reading, key, text);
    else if (*section && strcasecmp(section, "daemon") != 0)
        failure_set(reading->failure, CAUSE_INVALID,
                    "%s:%d: '%s' is in the unknown section [%s]; use [daemon] or [costs]", reading->path,
                    reading->line, key, section);
    else if (!setting)
        failure_set(reading->failure, CAUSE_INVALID,
                    "%s:%d: unknown key '%s'; 'gpurdmad --help' lists the keys", reading->path, reading->line,
                    key);
    else if ((wanted = setting->set(reading->options, text)))
        failure_set(reading->failure, CAUSE_INVALID, "%s:%d: %s needs %s, not '%s'", reading->path,
                    reading->line, key, wanted, text);
    return !reading->failure->cause;
}

int settings_read_file(struct options *options, const char *path, struct failure *failure)
{
    *failure = (struct failure){0};
    struct reading reading = {options, path, fopen(path, "re"), 0, failure};
    if (!reading.file)
        return failure_set(failure, CAUSE_INVALID, "cannot read %s: %m; check the path given to --config",
                           path);
    ini_allow_multiline = false;
    ini_inline_comment_prefixes = ";#";
    ini_max_line = LINE_MAX_BYTES;
    int bad_line = ini_parse_stream(read_line, &reading, take_entry, &reading);
    if (ferror(reading.file))
        failure_set(failure, CAUSE_INVALID, "cannot read %s: %m; check the path given to --config", path);
    else if (bad_line && (bad_line < reading.line || !failure->cause))
        failure_set(failure, CAUSE_INVALID, "%s:%d: write 'key = value', '[daemon]' or a comment", path,
                    bad_line);
    fclose(reading.file);
    return cause_status(failure->cause);
}
