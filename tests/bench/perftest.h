/* perftest's bandwidth programs as peers, over a guest's soft-RoCE device. */
#pragma once

#include "tests/bench/stream.h"

const char *perftest_problem(void);
/* Has the program move the work's size, count and window, and returns MiB/s. */
double perftest_rate(const struct series *series, const char *program, const struct stream_work *work);
