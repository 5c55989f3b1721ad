/* A setting's value, from the text that people type. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "daemon/config/settings.h"
#include "proto/nearest.h"
#include "proto/number.h"

#define NO_BOUND ((uint64_t)1 << 62)
#define LIST_SEPARATORS ", \t"

static void *field_of(const struct setting *setting, const void *values)
{
    return (char *)values + setting->offset;
}

static int refuse(struct failure *failure, const char *wanted, const char *text)
{
    return failure_set(failure, CAUSE_INVALID, "needs %s, not '%.100s'", wanted, text);
}

/* Returns 0 for an unknown unit. */
static double time_unit(const char *unit)
{
    static const struct {
        const char *names[6];
        uint64_t ns;
    } units[] = {
        {{"us", "usec", "µs", "microsecond", "microseconds"}, MICROSECOND},
        {{"", "ms", "msec", "millisecond", "milliseconds"}, MILLISECOND},
        {{"s", "sec", "secs", "second", "seconds"}, SECOND},
        {{"m", "min", "mins", "minute", "minutes"}, 60 * SECOND},
        {{"h", "hr", "hour", "hours"}, 3600 * SECOND},
    };
    for (size_t i = 0; i < ARRAY_SIZE(units); i++)
        for (const char *const *name = units[i].names; *name; name++)
            if (!strcasecmp(unit, *name))
                return (double)units[i].ns;
    return 0;
}

/* Bits come in powers of 1000, as on a link's label, and bytes in powers of 1024, as sizes do. */
static double rate_unit(const char *unit)
{
    static const char prefixes[] = "kKmMgGtT";
    const char *prefix = *unit ? strchr(prefixes, *unit) : NULL, *rest = unit + (prefix != NULL);
    if (!strcasecmp(rest, "bit") || !strcasecmp(rest, "bit/s") || !strcmp(rest, "bps") ||
        !strcmp(rest, "b/s")) {
        double bits = 1;
        for (ptrdiff_t i = prefix ? (prefix - prefixes) / 2 + 1 : 0; i > 0; i--)
            bits *= 1000;
        return bits / 8;
    }
    char size[16];
    size_t length = strlen(unit);
    if (length >= 2 && !strcasecmp(unit + length - 2, "/s"))
        length -= 2;
    uint64_t bytes;
    snprintf(size, sizeof(size), "1%.*s", (int)MIN(length, 8), unit);
    return !strchr("0123456789.", size[1] ? size[1] : ' ') && parse_size(size, 1, NO_BOUND, &bytes)
               ? (double)bytes
               : 0;
}

static bool parse_with_unit(const char *text, double (*unit_of)(const char *), uint64_t *value)
{
    double number;
    const char *rest = parse_decimal(text, &number);
    double unit = rest ? unit_of(rest + strspn(rest, " \t")) : 0;
    if (unit <= 0 || number * unit > (double)NO_BOUND || (number > 0 && number * unit < 1))
        return false;
    *value = (uint64_t)(number * unit + 0.5);
    return true;
}

static bool parse_whole(const char *text, int base, uint64_t *value)
{
    bool hex = base == 10 && !strncasecmp(text, "0x", 2);
    char *end;
    *value = strtoull(text, &end, hex ? 16 : base);
    return *text >= '0' && *text <= '9' && !*end;
}

static bool parse_quantity(enum setting_type type, const char *text, uint64_t *value)
{
    if (type == SETTING_SIZE)
        return parse_size(text, 0, NO_BOUND, value);
    if (type == SETTING_DURATION || type == SETTING_RATE)
        return parse_with_unit(text, type == SETTING_RATE ? rate_unit : time_unit, value);
    return parse_whole(text, type == SETTING_MODE ? 8 : 10, value);
}

static void format_bound(char *text, size_t size, enum setting_type type, uint64_t value)
{
    if (value && (type == SETTING_SIZE || type == SETTING_RATE)) {
        format_size(text, size, (double)value);
        strncat(text, type == SETTING_RATE ? "/s" : "", size - strlen(text) - 1);
    } else if (value && type == SETTING_DURATION) {
        snprintf(text, size, value < SECOND ? "%g ms" : "%g s",
                 (double)value / (double)(value < SECOND ? MILLISECOND : SECOND));
    } else {
        snprintf(text, size, type == SETTING_MODE ? "%#llo" : "%llu", (unsigned long long)value);
    }
}

static int set_quantity(const struct setting *setting, uint64_t *field, const char *text,
                        struct failure *failure)
{
    static const char *const examples[] = {[SETTING_NUMBER] = " as a whole number",
                                           [SETTING_SIZE] = ", such as 64M",
                                           [SETTING_DURATION] = ", such as 5s",
                                           [SETTING_RATE] = ", such as 500 MiB/s or 10 Gbit/s",
                                           [SETTING_MODE] = ", such as 0660"};
    uint64_t value = 0, most = setting->type == SETTING_MODE ? 0777 : setting->most;
    if ((setting->zero && !strcasecmp(text, setting->zero)) ||
        (parse_quantity(setting->type, text, &value) && value >= setting->least &&
         value <= (most ? most : NO_BOUND))) {
        *field = value;
        return 0;
    }
    char low[32], high[32], wanted[200];
    format_bound(low, sizeof(low), setting->type, setting->least);
    format_bound(high, sizeof(high), setting->type, most);
    snprintf(wanted, sizeof(wanted), "%s %s %s%s%s%s", low, most ? "to" : "or", most ? high : "more",
             examples[setting->type], setting->zero ? ", or " : "", setting->zero ? setting->zero : "");
    return refuse(failure, wanted, text);
}

static int find_choice(const char *const *choices, const char *wanted, const char *text, unsigned *index,
                       struct failure *failure)
{
    struct nearest nearest = {.typed = text};
    for (unsigned i = 0; choices[i]; i++) {
        if (!strcasecmp(text, choices[i])) {
            *index = i;
            return 0;
        }
        nearest_offer(&nearest, choices[i]);
    }
    if (!*text)
        return refuse(failure, wanted, text);
    return failure_set(failure, CAUSE_INVALID, "needs %s, not '%.100s'; the nearest is '%s'", wanted, text,
                       nearest.word);
}

static int set_choice(const char *const *choices, unsigned *field, const char *text, struct failure *failure)
{
    char wanted[160] = "";
    for (size_t i = 0; choices[i]; i++) {
        const char *joint = choices[i + 1] ? ", " : " or ";
        snprintf(wanted + strlen(wanted), sizeof(wanted) - strlen(wanted), "%s%s", i ? joint : "",
                 choices[i]);
    }
    return find_choice(choices, wanted, text, field, failure);
}

static int set_boolean(bool *field, const char *text, struct failure *failure)
{
    static const char *const words[] = {"no", "yes", "false",    "true",    "off",     "on",     "0", "1",
                                        "n",  "y",   "disabled", "enabled", "disable", "enable", NULL};
    unsigned index = 0;
    int status = find_choice(words, "yes or no", text, &index, failure);
    if (status == 0)
        *field = index % 2;
    return status;
}

static int copy_text(const struct setting *setting, const char *text, size_t length, char **out,
                     struct failure *failure)
{
    char *copy = strndup(text, length);
    if (!copy)
        return failure_set(failure, CAUSE_NO_MEMORY, "does not fit in memory");
    const char *wanted = !*copy ? "a value" : NULL;
    if (wanted || (setting->check && (wanted = setting->check(copy)))) {
        refuse(failure, wanted, copy);
        free(copy);
        return -EINVAL;
    }
    *out = copy;
    return 0;
}

static void free_list(struct text_list *list)
{
    for (size_t i = 0; i < list->count; i++)
        free(list->items[i]);
    free(list->items);
    *list = (struct text_list){0};
}

static int set_list(const struct setting *setting, struct text_list *field, const char *text,
                    struct failure *failure)
{
    struct text_list list = {calloc(strlen(text) / 2 + 1, sizeof(char *)), 0};
    if (!list.items)
        return failure_set(failure, CAUSE_NO_MEMORY, "does not fit in memory");
    while (*(text += strspn(text, LIST_SEPARATORS "\"'"))) {
        size_t length = strcspn(text, LIST_SEPARATORS "\"'");
        int status = copy_text(setting, text, length, &list.items[list.count], failure);
        if (status < 0) {
            free_list(&list);
            return status;
        }
        list.count++;
        text += length;
    }
    free_list(field);
    *field = list;
    return 0;
}

static int set_text(const struct setting *setting, char **field, const char *text, struct failure *failure)
{
    char *old = *field;
    int status = copy_text(setting, text, strlen(text), field, failure);
    if (status == 0)
        free(old);
    return status;
}

int setting_parse(const struct setting *setting, void *values, const char *text, struct failure *failure)
{
    void *field = field_of(setting, values);
    switch (setting->type) {
    case SETTING_TEXT:
        return set_text(setting, field, text, failure);
    case SETTING_LIST:
        return set_list(setting, field, text, failure);
    case SETTING_BOOLEAN:
        return set_boolean(field, text, failure);
    case SETTING_CHOICE:
        return set_choice(setting->choices, field, text, failure);
    default:
        return set_quantity(setting, field, text, failure);
    }
}

static size_t field_size(enum setting_type type)
{
    static const size_t sizes[] = {[SETTING_TEXT] = sizeof(char *),
                                   [SETTING_LIST] = sizeof(struct text_list),
                                   [SETTING_BOOLEAN] = sizeof(bool),
                                   [SETTING_CHOICE] = sizeof(unsigned)};
    return type < ARRAY_SIZE(sizes) ? sizes[type] : sizeof(uint64_t);
}

static bool lists_equal(const struct text_list *list, const struct text_list *other)
{
    bool equal = list->count == other->count;
    for (size_t i = 0; equal && i < list->count; i++)
        equal = !strcmp(list->items[i], other->items[i]);
    return equal;
}

bool setting_equal(const struct setting *setting, const void *values, const void *other)
{
    const void *left = field_of(setting, values), *right = field_of(setting, other);
    if (setting->type == SETTING_LIST)
        return lists_equal(left, right);
    if (setting->type == SETTING_TEXT && *(char *const *)left && *(char *const *)right)
        return !strcmp(*(char *const *)left, *(char *const *)right);
    return !memcmp(left, right, field_size(setting->type));
}

void setting_share(const struct setting *setting, void *values, const void *from)
{
    setting_free(setting, values);
    memcpy(field_of(setting, values), field_of(setting, from), field_size(setting->type));
}

void setting_free(const struct setting *setting, void *values)
{
    void *field = field_of(setting, values);
    if (setting->type == SETTING_LIST)
        free_list(field);
    else if (setting->type == SETTING_TEXT)
        free(*(char **)field);
}

int settings_set_defaults(const struct setting_table *table, void *values, struct failure *failure)
{
    struct failure inner;
    for_each_setting (setting, table)
        if (setting->initial && setting_parse(setting, values, setting->initial, &inner) < 0)
            return failure_set(failure, inner.cause, "the default of %s %s", setting->name, inner.text);
    return 0;
}
