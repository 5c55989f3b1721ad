/* Measures rows and prints them. */
#pragma once

#include "tests/bench/row.h"

#define PAIRS_DEFAULT 5
#define PAIRS_MAX 99

struct method {
    unsigned pairs; /* fewer than the default give figures, but no verdict */
    bool rehearsal, pinned_only, verbose;
};

void print_heading(void);
void measure_row(const struct row *row, const struct method *method);
void print_not_measured(const struct row *row, const char *reason);

/* Sorts the figures; a share of 0.5 gives their median. */
double quantile(double *figures, unsigned count, double share);
