#include "daemon/config/options.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/log.h"
#include "daemon/config/settings.h"
#include "proto/message.h"

#define EXIT_USAGE 2
#define OPTIONS_MAX 32

/* A setting's code is its index, from FIRST_SETTING on. */
enum { CONFIG = 256, HELP, VERSION, FIRST_SETTING };

static void print_help(void)
{
    puts("Usage: gpurdmad [--config FILE] [--socket PATH] [--listen HOST:PORT --key-file FILE] [OPTION]...\n"
         "Moves GPU and host memory for the programs of this node. It stays in the foreground.\n\n"
         "  --config FILE             lines of 'key = value', with the options below as keys");
    for (size_t i = 0; i < setting_count; i++)
        printf("  --%s %-*s %s\n", settings[i].name, 22 - (int)strlen(settings[i].name), settings[i].value,
               settings[i].help);
    puts("  --help, --version\n\n"
         "SIGTERM stops it for a restart, which clients and peers wait for. SIGINT stops it for good.");
}

static void list_options(struct option *list)
{
    *list++ = (struct option){"config", required_argument, NULL, CONFIG};
    *list++ = (struct option){"help", no_argument, NULL, HELP};
    *list++ = (struct option){"version", no_argument, NULL, VERSION};
    for (size_t i = 0; i < setting_count; i++)
        *list++ = (struct option){settings[i].name, required_argument, NULL, FIRST_SETTING + (int)i};
    *list = (struct option){0};
}

static int take_general(struct options *options, int code, const char *word, struct failure *failure)
{
    if (code == HELP)
        print_help();
    else if (code == VERSION)
        puts("gpurdmad " GPURDMA_VERSION);
    else if (code == CONFIG)
        return settings_read_file(options, optarg, failure);
    else if (code == ':')
        return failure_set(failure, CAUSE_INVALID, "%s needs a value; see 'gpurdmad --help'", word);
    else
        return failure_set(failure, CAUSE_INVALID, "unknown option '%s'; see 'gpurdmad --help'", word);
    exit(EXIT_SUCCESS);
}

static int take_setting(struct options *options, const struct setting *setting, struct failure *failure)
{
    const char *wanted = setting->set(options, optarg);
    return wanted
               ? failure_set(failure, CAUSE_INVALID, "--%s needs %s, not '%s'", setting->name, wanted, optarg)
               : 0;
}

/* The settings go in a second pass, so that they override the file wherever --config stands. */
static int take_arguments(struct options *options, int argc, char **argv, bool take_settings,
                          struct failure *failure)
{
    struct option list[OPTIONS_MAX];
    list_options(list);
    optind = 0;
    int status = 0;
    for (int code, at = 1; !status && (code = getopt_long(argc, argv, "+:", list, NULL)) != -1; at = optind) {
        if (code >= FIRST_SETTING && take_settings)
            status = take_setting(options, &settings[code - FIRST_SETTING], failure);
        else if (code < FIRST_SETTING && !take_settings)
            status = take_general(options, code, argv[at], failure);
    }
    if (!status && optind < argc)
        return failure_set(failure, CAUSE_INVALID, "unexpected argument '%s'; see 'gpurdmad --help'",
                           argv[optind]);
    return status;
}

static int complete(struct options *options, struct failure *failure)
{
    if (options->listen && !options->key_file)
        return failure_set(failure, CAUSE_INVALID,
                           "--listen needs --key-file; make one with 'gpurdmactl keygen FILE'");
    if (options->advertise && !options->listen)
        return failure_set(failure, CAUSE_INVALID, "--advertise needs --listen");
    if (!options->socket && !(options->socket = strdup(socket_path(NULL))))
        return failure_set(failure, CAUSE_NO_MEMORY, "out of memory");
    return 0;
}

void options_read(struct options *options, int argc, char **argv)
{
    *options = (struct options){
        .peer_timeout = 5 * SECOND, .restart_wait = 5 * SECOND, .staging_bytes = 64 * MIB, .verbs = true};
    struct failure failure;
    if (take_arguments(options, argc, argv, false, &failure) ||
        take_arguments(options, argc, argv, true, &failure) || complete(options, &failure)) {
        log_error("%s", failure.text);
        exit(EXIT_USAGE);
    }
}

void options_free(struct options *options)
{
    free((char *)options->socket);
    free((char *)options->listen);
    free((char *)options->advertise);
    free((char *)options->key_file);
}
