/* A progress bar on standard error, if that is a terminal. */
#pragma once

#include "proto/basics.h"

struct progress {
    bool shown;
    uint64_t total, began, drawn;
};

struct progress progress_start(uint64_t total);
/* Call it as often as you like. */
void progress_update(struct progress *progress, uint64_t done);
/* Leaves the last state on its line. */
void progress_end(struct progress *progress, uint64_t done);
