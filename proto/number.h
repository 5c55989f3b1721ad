/* Numbers as people type them. */
#pragma once

#include "proto/basics.h"

/* Reads digits with an optional fraction. Returns what follows them, or NULL if there are none. */
const char *parse_decimal(const char *text, double *number);
/* 4096, 64M, 64 MiB, 1.5g: every unit is a power of 1024. */
bool parse_size(const char *text, uint64_t least, uint64_t most, uint64_t *size);
/* For people: "1.5 MiB". */
void format_size(char *text, size_t size, double bytes);
