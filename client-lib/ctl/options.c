#include "client-lib/ctl/options.h"

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <gpurdma.h>
#include <stdlib.h>
#include <string.h>

#include "proto/message.h"

#include "proto/number.h"

enum { WORD = 1, SOCKET, JSON, VERSION, HELP = 'h', MISSING_VALUE = ':' };

static const struct option table[] = {
    {"socket", required_argument, NULL, SOCKET},
    {"json", no_argument, NULL, JSON},
    {"help", no_argument, NULL, HELP},
    {"version", no_argument, NULL, VERSION},
    {"count", required_argument, NULL, OPTION_COUNT},
    {"serve", no_argument, NULL, OPTION_SERVE},
    {"gpu", required_argument, NULL, OPTION_GPU},
    {"size", required_argument, NULL, OPTION_SIZE},
    {"seconds", required_argument, NULL, OPTION_SECONDS},
    {"channel", required_argument, NULL, OPTION_CHANNEL},
    {"src-piece", required_argument, NULL, OPTION_SRC_PIECE},
    {"dst-piece", required_argument, NULL, OPTION_DST_PIECE},
    {"dot", no_argument, NULL, OPTION_DOT},
    {"folder", required_argument, NULL, OPTION_FOLDER},
    {"root", required_argument, NULL, OPTION_ROOT},
    {"durable", no_argument, NULL, OPTION_DURABLE},
    {"src-offset", required_argument, NULL, OPTION_SRC_OFFSET},
    {"dst-offset", required_argument, NULL, OPTION_DST_OFFSET},
    {"priority", required_argument, NULL, OPTION_PRIORITY},
    {0},
};

const char *option_name(unsigned bits)
{
    for (const struct option *option = table; option->name; option++)
        if (option->val >= OPTION_COUNT && (option->val & bits))
            return option->name;
    return "";
}

bool parse_integer(const char *text, long min, long max, int *value)
{
    char *end;
    long number = strtol(text, &end, 10);
    if (!isdigit((unsigned char)*text) || *end || number < min || number > max)
        return false;
    *value = (int)number;
    return true;
}

static bool parse_seconds(const char *text, double *seconds)
{
    const char *rest = parse_decimal(text, seconds);
    return rest && (!*rest || !strcmp(rest, "s")) && *seconds > 0 && *seconds <= 86400;
}

static bool parse_channel(const char *text, unsigned *channel)
{
    *channel = strcasecmp(text, channel_name(CHANNEL_TCP)) ? CHANNEL_VERBS : CHANNEL_TCP;
    return !strcasecmp(text, channel_name(*channel));
}

static bool parse_priority(const char *text, int *priority)
{
    for (int known = 0; known < PRIORITY_COUNT; known++) {
        *priority = known - PRIORITY_NORMAL;
        if (!strcasecmp(text, priority_name(known)))
            return true;
    }
    return false;
}

/* Returns NULL, or what the option wants instead. */
static const char *take_value(struct options *options, int option, const char *text)
{
    switch (option) {
    case OPTION_COUNT:
        return parse_integer(text, 1, 1000000, &options->count) ? NULL : "a number from 1 to 1000000";
    case OPTION_GPU:
        return parse_integer(text, 0, DEVICE_MAX, &options->device) ? NULL
                                                                    : "a CUDA device ordinal, such as 0";
    case OPTION_SIZE:
        return parse_size(text, 1, MIB * MIB, &options->size)
                   ? NULL
                   : "1 byte to 1 TiB, such as 4096, 64M or 1.5GiB";
    case OPTION_SECONDS:
        return parse_seconds(text, &options->seconds) ? NULL : "a time of up to a day, such as 2 or 0.5";
    case OPTION_CHANNEL:
        return parse_channel(text, &options->channel) ? NULL : "tcp or verbs";
    case OPTION_SRC_PIECE:
    case OPTION_DST_PIECE:
        return parse_size(text, 1, KIB * MIB,
                          option == OPTION_SRC_PIECE ? &options->src_piece : &options->dst_piece)
                   ? NULL
                   : "1 byte to 1 GiB, such as 256 or 16K";
    case OPTION_SRC_OFFSET:
    case OPTION_DST_OFFSET:
        return parse_size(text, 0, KIB * MIB * MIB,
                          option == OPTION_SRC_OFFSET ? &options->src_offset : &options->dst_offset)
                   ? NULL
                   : "0 to 1024 TiB, such as 4096 or 64M";
    case OPTION_PRIORITY:
        return parse_priority(text, &options->priority) ? NULL : "bulk, normal or urgent";
    case OPTION_FOLDER:
    case OPTION_ROOT:
        *(option == OPTION_ROOT ? &options->root : &options->folder) = text;
        return *text ? NULL : "a folder's path";
    default:
        return NULL;
    }
}

static int take_word(struct options *options, const char *word, struct failure *failure)
{
    if (options->second_operand)
        return failure_set(failure, CAUSE_INVALID, "one argument too many: '%.60s'", word);
    *(!options->verb      ? &options->verb
      : !options->operand ? &options->operand
                          : &options->second_operand) = word;
    return 0;
}

static int take_option(struct options *options, int option, const char *argument, struct failure *failure)
{
    switch (option) {
    case WORD:
        return take_word(options, optarg, failure);
    case SOCKET:
        options->socket = optarg;
        return *optarg ? 0 : failure_set(failure, CAUSE_INVALID, "--socket needs a path");
    case JSON:
        options->json = true;
        return 0;
    case HELP:
        options->help = true;
        return 0;
    case VERSION:
        options->version = true;
        return 0;
    case MISSING_VALUE:
        return failure_set(failure, CAUSE_INVALID, "%s needs a value", argument);
    case '?':
        return failure_set(failure, CAUSE_INVALID, "unknown option '%.60s'", argument);
    default:
        options->given |= option;
        const char *wanted = take_value(options, option, optarg);
        if (!wanted)
            return 0;
        return failure_set(failure, CAUSE_INVALID, "--%s takes %s, not '%.60s'", option_name(option), wanted,
                           optarg);
    }
}

int options_parse(int argc, char **argv, struct options *options, struct failure *failure)
{
    *options =
        (struct options){.socket = socket_path(NULL), .count = 1, .device = GPURDMA_HOST, .seconds = 1};
    struct failure later;
    int error = 0, option;
    for (int at = optind; (option = getopt_long(argc, argv, "-:h", table, NULL)) != -1; at = optind)
        if (take_option(options, option, argv[at], error ? &later : failure))
            error = -EINVAL;
    for (; !error && optind < argc; optind++) /* after "--" */
        error = take_word(options, argv[optind], failure);
    if (!options->verb)
        options->verb = "status";
    return error;
}
