#pragma once

#include <stddef.h>

/* Copies untrusted text, cut to fit, with '?' for each control character and each byte that is not UTF-8, so
 * that it is safe in a log, in JSON and on a terminal. size is at least 1; out may be text. */
void text_clean(char *out, size_t size, const char *text);
