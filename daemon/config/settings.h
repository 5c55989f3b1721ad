/* Settings are typed entries in tables, which serve the command line, the file, --help and reloads.
 *
 * An area keeps its values in a struct of its own, which is a member of struct options, and describes them in
 * a setting_table, which is listed in tables.c. */
#pragma once

#include "proto/basics.h"
#include "proto/cause.h"

struct node;
struct options;

enum setting_type {
    SETTING_TEXT,     /* const char *, NULL if it is not given */
    SETTING_LIST,     /* struct text_list: items apart by commas or spaces */
    SETTING_BOOLEAN,  /* bool */
    SETTING_CHOICE,   /* unsigned, an index into choices */
    SETTING_NUMBER,   /* uint64_t, like all below */
    SETTING_SIZE,     /* bytes */
    SETTING_DURATION, /* ns */
    SETTING_RATE,     /* bytes a second */
    SETTING_MODE,     /* a file's permissions, in octal */
};

struct text_list {
    char **items;
    size_t count;
};

struct setting {
    const char *name; /* the file's key; in [daemon], the option is --name */
    enum setting_type type;
    size_t offset;       /* in the area's struct */
    const char *initial; /* the default, as people would type it; NULL leaves zeroes */
    const char *help;
    const char *value_name;                 /* for --help, if the type does not say enough */
    uint64_t least, most;                   /* a most of 0 is no bound */
    const char *zero;                       /* a word such as "unlimited" that stands for 0, or NULL */
    const char *const *choices;             /* ends with NULL */
    const char *(*check)(const char *text); /* of a text or an item: NULL, or what it wants instead */
    bool needs_restart;                     /* a reload keeps the running value; not in named sections */
};

/* The sections [KIND NAME] of one kind, in the file's order. Each struct begins with `const char *name`. */
struct named_sections {
    void *items;
    size_t count;
};

struct setting_table {
    const struct setting *settings;
    size_t count;
    size_t offset;       /* in struct options: of the area's struct, or of its struct named_sections */
    const char *kind;    /* of named sections; NULL for keys of [daemon] */
    size_t section_size; /* of a named section's struct */

    /* All hooks may be NULL. This one judges the settings together, and changes nothing: it also serves
     * --check-config. */
    int (*check)(const struct options *options, struct failure *failure);
    /* A reload runs on the control thread. Without the lock, prepare does all that can fail, while
     * node->options is still the old. If any area fails, those that have prepared abandon, also without the
     * lock. Else, with the lock, node->options is replaced and all commit. The old texts, lists and sections
     * are then freed, but for those that need a restart. */
    int (*prepare)(struct node *node, const struct options *next, void **prepared, struct failure *failure);
    void (*commit)(struct node *node, const struct options *old, void *prepared);
    void (*abandon)(struct node *node, void *prepared);
};

/* tables.c */
extern const struct setting_table *const setting_tables[];
extern const size_t setting_table_count;

// NOLINTBEGIN(bugprone-macro-parentheses)
#define for_each_setting(setting, table)                                                                     \
    for (const struct setting *setting = (table)->settings; setting < (table)->settings + (table)->count;    \
         setting++)
// NOLINTEND(bugprone-macro-parentheses)

/* values.c. In all of them, values is the area's struct. */

/* The failure's text is what follows the setting's name: "needs ...". */
int setting_parse(const struct setting *setting, void *values, const char *text, struct failure *failure);
bool setting_equal(const struct setting *setting, const void *values, const void *other);
/* Both then hold the same value, and only one may free it. */
void setting_share(const struct setting *setting, void *values, const void *from);
void setting_free(const struct setting *setting, void *values);
int settings_set_defaults(const struct setting_table *table, void *values, struct failure *failure);

/* file.c */
int settings_read_file(struct options *options, const char *path, struct failure *failure);
