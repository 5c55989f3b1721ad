#include "daemon/config/options.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "daemon/base/log.h"
#include "daemon/config/keys.h"
#include "proto/message.h"

#define EXIT_USAGE 2
#define HELP_INDENT 30

struct argument {
    char name[64];
    const char *value;
};

static const char *const general_options[] = {"config", "check-config", "help", "version"};

static void describe_value(char *text, size_t size, const struct setting *setting)
{
    static const char *const names[] = {
        [SETTING_TEXT] = "TEXT", [SETTING_LIST] = "LIST", [SETTING_BOOLEAN] = "yes|no",
        [SETTING_CHOICE] = "",   [SETTING_NUMBER] = "N",  [SETTING_SIZE] = "SIZE",
        [SETTING_RATE] = "RATE", [SETTING_MODE] = "MODE", [SETTING_DURATION] = "TIME"};
    snprintf(text, size, "%s", setting->value_name ? setting->value_name : names[setting->type]);
    for (size_t i = 0; !setting->value_name && setting->choices && setting->choices[i]; i++)
        snprintf(text + strlen(text), size - strlen(text), "%s%s", i ? "|" : "", setting->choices[i]);
}

static void print_table(const struct setting_table *table)
{
    if (table->kind)
        printf("\nKeys of the file's sections [%s NAME]:\n", table->kind);
    for_each_setting (setting, table) {
        char value[80];
        describe_value(value, sizeof(value), setting);
        int width = printf("  %s%s %s", table->kind ? "" : "--", setting->name, value);
        printf("%*s %s", MAX(HELP_INDENT - width, 0), "", setting->help);
        if (setting->initial && *setting->initial)
            printf(" (%s)", setting->initial);
        puts(setting->needs_restart ? " *" : "");
    }
}

static void print_help(void)
{
    puts("Usage: gpurdmad [--config FILE] [--socket PATH] [--listen HOST:PORT --key-file FILE] [OPTION]...\n"
         "Moves GPU and host memory for the programs of this node. It stays in the foreground.\n\n"
         "  --config FILE                lines of 'key = value', with the settings below as keys\n"
         "  --check-config [FILE]        check the settings and exit; alone, those of " DEFAULT_CONFIG "\n"
         "  --help, --version\n\n"
         "Settings, with their defaults. A reload changes all but those marked *.");
    for (int named = 0; named < 2; named++)
        for (size_t i = 0; i < setting_table_count; i++)
            if ((setting_tables[i]->kind != NULL) == named)
                print_table(setting_tables[i]);
    puts("\nSIGHUP reloads. SIGTERM stops it for a restart, which clients and peers wait for. SIGINT stops "
         "it\n"
         "for good.");
}

/* Reads --name, --name=value or --name value at *at, and moves on. */
static int next_argument(const struct options *options, int *at, struct argument *argument,
                         struct failure *failure)
{
    const char *word = options->argv[(*at)++], *next = *at < options->argc ? options->argv[*at] : NULL;
    *argument = (struct argument){.name = "help"};
    if (!strcmp(word, "-h"))
        return 0;
    if (strncmp(word, "--", 2) != 0)
        return failure_set(failure, CAUSE_INVALID, "unexpected argument '%.100s'; see 'gpurdmad --help'",
                           word);
    size_t length = strcspn(word, "=");
    snprintf(argument->name, sizeof(argument->name), "%.*s", (int)length - 2, word + 2);

    struct nearest nearest = {.typed = argument->name};
    for (size_t i = 0; i < ARRAY_SIZE(general_options); i++)
        nearest_offer(&nearest, general_options[i]);
    keys_offer(&nearest, NULL);
    if (strcmp(nearest.word, argument->name) != 0 && !key_find(NULL, argument->name).setting)
        return failure_set(failure, CAUSE_INVALID,
                           "unknown option '%.*s'; the nearest is --%s, and 'gpurdmad --help' lists all",
                           (int)MIN(length, 100), word, nearest.word);
    if (word[length]) {
        argument->value = word + length + 1;
        return 0;
    }
    if (!strcmp(word, "--help") || !strcmp(word, "--version") ||
        (!strcmp(word, "--check-config") && (!next || *next == '-')))
        return 0;
    if (!next)
        return failure_set(failure, CAUSE_INVALID, "%s needs a value; see 'gpurdmad --help'", word);
    argument->value = options->argv[(*at)++];
    return 0;
}

enum purpose { TO_START, TO_CHECK, TO_RELOAD };

/* A pipe would be empty the second time, or hold up the control thread. */
static int take_file(struct options *options, const char *path, enum purpose purpose, struct failure *failure)
{
    struct stat status;
    if (purpose == TO_RELOAD && stat(path, &status) == 0 && S_ISFIFO(status.st_mode))
        return failure_set(failure, CAUSE_INVALID, "%s is a pipe, and cannot be read again; restart instead",
                           path);
    return settings_read_file(options, path, failure);
}

static int take_general(struct options *options, enum purpose *purpose, struct failure *failure)
{
    for (int at = 1; at < options->argc;) {
        struct argument argument;
        if (next_argument(options, &at, &argument, failure) < 0)
            return -EINVAL;
        if (!strcmp(argument.name, "help")) {
            print_help();
            exit(EXIT_SUCCESS);
        }
        if (!strcmp(argument.name, "version")) {
            puts("gpurdmad " GPURDMA_VERSION);
            exit(EXIT_SUCCESS);
        }
        bool checks = !strcmp(argument.name, "check-config");
        if (checks)
            *purpose = TO_CHECK;
        const char *file = checks && !argument.value && options->argc == 2 ? DEFAULT_CONFIG : argument.value;
        if (file && (checks || !strcmp(argument.name, "config")) &&
            take_file(options, file, *purpose, failure) < 0)
            return -EINVAL;
    }
    return 0;
}

/* A pass of their own, so that they override the file wherever --config stands. */
static int take_settings(struct options *options, struct failure *failure)
{
    for (int at = 1; at < options->argc;) {
        struct argument argument;
        struct failure inner;
        if (next_argument(options, &at, &argument, failure) < 0)
            return -EINVAL;
        struct setting_key key = key_find(NULL, argument.name);
        if (key.setting &&
            setting_parse(key.setting, options_area(options, key.table), argument.value, &inner))
            return failure_set(failure, inner.cause, "--%s %s", key.setting->name, inner.text);
    }
    return 0;
}

static int name_sockets(struct options *options, struct failure *failure)
{
    char *admin;
    if (!options->socket)
        options->socket = strdup(socket_path(NULL));
    if (options->socket && !options->admin_socket && asprintf(&admin, "%s" ADMIN_SUFFIX, options->socket) > 0)
        options->admin_socket = admin;
    return options->socket && options->admin_socket ? 0
                                                    : failure_set(failure, CAUSE_NO_MEMORY, "out of memory");
}

int options_check(const struct options *options, struct failure *failure)
{
    for (size_t i = 0; i < setting_table_count; i++)
        if (setting_tables[i]->check && setting_tables[i]->check(options, failure) < 0)
            return -EINVAL;
    return 0;
}

static int load(struct options *options, int argc, char **argv, enum purpose *purpose,
                struct failure *failure)
{
    *options = (struct options){.argc = argc, .argv = argv};
    for (size_t i = 0; i < setting_table_count; i++) {
        const struct setting_table *table = setting_tables[i];
        if (!table->kind && settings_set_defaults(table, options_area(options, table), failure) < 0)
            return -EINVAL;
    }
    if (take_general(options, purpose, failure) || take_settings(options, failure) ||
        name_sockets(options, failure))
        return -EINVAL;
    return options_check(options, failure);
}

void options_read(struct options *options, int argc, char **argv)
{
    struct failure failure;
    enum purpose purpose = TO_START;
    if (load(options, argc, argv, &purpose, &failure) < 0 ||
        (purpose == TO_CHECK && options_check_files(options, &failure) < 0)) {
        log_error("%s", failure.text);
        exit(EXIT_USAGE);
    }
    if (purpose == TO_CHECK) {
        puts("the settings are valid");
        exit(EXIT_SUCCESS);
    }
    log_set_level(options->log_level);
}

int options_read_again(struct options *next, const struct options *running, struct failure *failure)
{
    enum purpose purpose = TO_RELOAD;
    return load(next, running->argc, running->argv, &purpose, failure);
}

static void free_sections(const struct setting_table *table, struct named_sections *sections)
{
    for (size_t i = 0; i < sections->count; i++) {
        void *section = (char *)sections->items + i * table->section_size;
        for_each_setting (setting, table)
            setting_free(setting, section);
        free(*(char **)section);
    }
    free(sections->items);
}

void options_free(struct options *options, bool shared)
{
    for (size_t i = 0; i < setting_table_count; i++) {
        const struct setting_table *table = setting_tables[i];
        if (table->kind) {
            free_sections(table, options_area(options, table));
            continue;
        }
        for_each_setting (setting, table)
            if (!shared || !setting->needs_restart)
                setting_free(setting, options_area(options, table));
    }
}
