/* Between the bytes of a grid or of fields in a region, and their packed form. Private to this folder. */
#pragma once

#include "proto/layout/entries.h"
#include "proto/layout/move.h"

void exchange_grid(char *base, struct extent extent, char *packed, uint64_t size, enum direction direction);
void exchange_fields(char *base, struct extent extent, char *packed, uint64_t size, enum direction direction);
