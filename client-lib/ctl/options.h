/* The command line. */
#pragma once

#include "proto/basics.h"
#include "proto/cause.h"

/* The options that only some verbs take. */
enum {
    OPTION_COUNT = 1 << 8,
    OPTION_SERVE = 1 << 9,
    OPTION_GPU = 1 << 10,
    OPTION_SIZE = 1 << 11,
    OPTION_SECONDS = 1 << 12,
    OPTION_CHANNEL = 1 << 13,
};

struct options {
    const char *verb;
    const char *operand; /* or NULL */
    const char *socket;
    bool json, help, version;
    unsigned given; /* OPTION_* */
    int count;
    int device;
    uint64_t size; /* 0 if not given */
    double seconds;
    unsigned channel; /* CHANNEL_*, or 0 for any */
};

/* Reads every argument even after a mistake, so that a later --json applies to its report. */
int options_parse(int argc, char **argv, struct options *options, struct failure *failure);
/* The name of one of these OPTION_* bits. */
const char *option_name(unsigned bits);
