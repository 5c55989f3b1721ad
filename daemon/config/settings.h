/* One table of settings serves the command line and the configuration file. */
#pragma once

#include "daemon/node.h"
#include "proto/cause.h"

struct setting {
    const char *name; /* the option is --name, and the file's key is the same */
    const char *value, *help;
    const char *(*set)(struct options *options,
                       const char *text); /* returns NULL, or what it wants instead */
};

extern const struct setting settings[];
extern const size_t setting_count;

/* file.c */
int settings_read_file(struct options *options, const char *path, struct failure *failure);
