/* The latest hops of copies that have several, to show how their stages overlap. */
#pragma once

#include <jansson.h>

struct chunk;
struct node;
struct tenant;

/* The chunk has just finished its present step. */
void trace_step(const struct chunk *chunk);
json_t *trace_report(struct node *node, const struct tenant *viewer);
