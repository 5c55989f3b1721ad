/* Each verb prints its result and returns 0, or returns a negative errno with the failure filled in. */
#pragma once

#include "client-lib/ctl/options.h"

int verb_status(const struct options *options, struct failure *failure);
int verb_clients(const struct options *options, struct failure *failure);
int verb_regions(const struct options *options, struct failure *failure);
int verb_names(const struct options *options, struct failure *failure);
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
