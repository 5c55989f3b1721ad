/* The values that several reports have in common. */
#pragma once

#include <jansson.h>

#include "daemon/memory/region.h"

/* Untrusted text, cleaned; null if it is NULL or empty. */
json_t *json_text_or_null(const char *text);
json_t *json_node_name(const struct node_id *id);
void json_set_number(json_t *object, const char *key, uint64_t number);
json_t *json_bit_names(unsigned bits, const char *(*name)(unsigned));
/* The channels of a plan's path. */
json_t *json_path(uint32_t path);
/* "host", "gpu" or "file". */
const char *memory_kind(const struct region *region);
