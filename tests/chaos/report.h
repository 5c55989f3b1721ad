/* What a run leaves in the folder chaos/ of the build. */
#pragma once

#include "tests/chaos/faults.h"

/* Prints the counts of faults and of work, and keeps them in the file 'summary'. */
void report_success(const struct cluster *cluster, const struct havoc *havoc, uint64_t seconds);
/* Prints the seed and the latest faults, and keeps those, the logs and what the daemons say of themselves. */
void report_failure(const struct cluster *cluster);
