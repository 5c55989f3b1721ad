/* Each verb prints its result and returns 0, or returns a negative errno with the failure filled in. */
#pragma once

#include <jansson.h>

#include "client-lib/ctl/options.h"

int verb_status(const struct options *options, struct failure *failure);
int verb_clients(const struct options *options, struct failure *failure);
int verb_regions(const struct options *options, struct failure *failure);
int verb_names(const struct options *options, struct failure *failure);
int verb_rails(const struct options *options, struct failure *failure);
int verb_tenants(const struct options *options, struct failure *failure);
int verb_recent(const struct options *options, struct failure *failure);
int verb_metrics(const struct options *options, struct failure *failure);
int verb_top(const struct options *options, struct failure *failure);
int verb_doctor(const struct options *options, struct failure *failure);
int verb_reload(const struct options *options, struct failure *failure);
int verb_log_level(const struct options *options, struct failure *failure);
int verb_kick(const struct options *options, struct failure *failure);
int verb_drain(const struct options *options, struct failure *failure);
int verb_peers(const struct options *options, struct failure *failure);
int verb_devices(const struct options *options, struct failure *failure);
int verb_trace(const struct options *options, struct failure *failure);
int verb_ping(const struct options *options, struct failure *failure);
int verb_rekey(const struct options *options, struct failure *failure);
int verb_keygen(const struct options *options, struct failure *failure);
int verb_bench(const struct options *options, struct failure *failure);
int verb_cp(const struct options *options, struct failure *failure);
int verb_transfers(const struct options *options, struct failure *failure);
int verb_topology(const struct options *options, struct failure *failure);
int verb_explain(const struct options *options, struct failure *failure);
int verb_calibrate(const struct options *options, struct failure *failure);

/* A verb's result when it has printed why it failed. */
#define VERB_FAILED_QUIETLY 1

void print_rails(json_t *answer);
