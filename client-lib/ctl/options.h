/* The command line. */
#pragma once

#include "proto/basics.h"
#include "proto/cause.h"

#define DEVICE_MAX 1023

/* The options that only some verbs take. */
enum {
    OPTION_COUNT = 1 << 8,
    OPTION_SERVE = 1 << 9,
    OPTION_GPU = 1 << 10,
    OPTION_SIZE = 1 << 11,
    OPTION_SECONDS = 1 << 12,
    OPTION_CHANNEL = 1 << 13,
    OPTION_SRC_PIECE = 1 << 14,
    OPTION_DST_PIECE = 1 << 15,
    OPTION_DOT = 1 << 16,
    OPTION_FOLDER = 1 << 17,
    OPTION_DURABLE = 1 << 18,
    OPTION_SRC_OFFSET = 1 << 19,
    OPTION_DST_OFFSET = 1 << 20,
    OPTION_PRIORITY = 1 << 21,
    OPTION_ROOT = 1 << 22,
};

struct options {
    const char *verb;
    const char *operand, *second_operand; /* or NULL */
    const char *socket;
    bool json, help, version;
    unsigned given; /* OPTION_* */
    int count;
    int device;
    uint64_t size; /* 0 if not given */
    uint64_t src_offset, dst_offset;
    int priority; /* GPURDMA_PRIORITY_* */
    double seconds;
    unsigned channel;              /* CHANNEL_*, or 0 for any */
    uint64_t src_piece, dst_piece; /* 0 if not given */
    const char *folder, *root;     /* or NULL */
};

/* Reads every argument even after a mistake, so that a later --json applies to its report. */
int options_parse(int argc, char **argv, struct options *options, struct failure *failure);
/* The name of one of these OPTION_* bits. */
const char *option_name(unsigned bits);
bool parse_integer(const char *text, long min, long max, int *value);
