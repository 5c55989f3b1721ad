/* Checks of what programs print. */
#pragma once

#include "tests/support/process.h"

void expect_no_text(const char *text, const char *part);
/* Returns the standard output. */
char *output_of_success(struct output output);
/* Replaces a file's contents. */
void file_write(const char *path, const char *contents);
