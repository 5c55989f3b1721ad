/* The latest hops of copies that have several, to show how their stages overlap. */
#pragma once

#include <jansson.h>

struct chunk;
struct node;

/* The chunk has just finished its present step. */
void trace_step(const struct chunk *chunk);
json_t *trace_report(const struct node *node);
