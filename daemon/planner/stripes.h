/* Fitting a plan to a link's rails, of which the search knows nothing. */
#pragma once

#include <jansson.h>

#include "daemon/planner/plan.h"

struct link;

/* Shortens the chunks until each rail can have one. Returns the number of rails that the copy will use. */
unsigned plan_stripe(struct plan *plan, const struct plan_query *query, const struct link *link,
                     unsigned priority);
/* Adds the key "rails" to a described plan, and the reasons for them. */
void stripes_explain(json_t *described, json_t *reasons, const struct plan *plan,
                     const struct plan_query *query);
