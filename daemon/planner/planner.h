/* The planner's state: the costs in force, and the plans that they have led to. */
#pragma once

#include "daemon/planner/search.h"

const struct costs *planner_costs(const struct node *node);
/* Forgets the cached plans. Running transfers keep theirs. */
void planner_set_costs(struct node *node, const struct costs *costs);
/* The query that is searched in this one's stead, so that copies of similar sizes share a plan. */
struct plan_query plan_query_rounded(const struct plan_query *query);
