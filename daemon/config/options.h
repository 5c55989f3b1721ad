/* The daemon's settings: defaults, then the configuration file, then the command line. */
#pragma once

#include "daemon/node.h"

/* Ends the process after --help or --version, and with status 2 and a message after a mistake. */
void options_read(struct options *options, int argc, char **argv);
void options_free(struct options *options);
