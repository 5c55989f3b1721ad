/* What the planner tells people. The JSON is described in docs/planner.md, and is the caller's. */
#pragma once

#include <jansson.h>

#include "daemon/planner/plan.h"

/* The copy as a whole has copy_bytes; the query is its first pair of regions. Returns NULL with *cause set if
 * there is no path, or no memory. */
json_t *plan_explain(const struct node *node, const struct plan_query *query, uint64_t copy_bytes,
                     enum cause *cause);
/* explain_text.c: the same for reading. The caller frees it. Returns NULL when out of memory. */
char *explanation_text(const json_t *explanation);

/* graph.c: this node's kinds of memory, and the channels between them with their costs. */
json_t *graph_report(struct node *node);
