/* The settings of rails and of the traffic between daemons. */
#pragma once

#include "daemon/config/settings.h"

enum rail_threads { THREADS_AUTO, THREADS_YES, THREADS_NO };

struct rail_options {
    struct text_list rdma_devices, interfaces;
    bool tcp_fallback, tcp_encryption;
    uint64_t traffic_class, service_level;
    const char *engine_cpus;
    unsigned threads; /* enum rail_threads */
};

extern const struct setting_table rail_settings;

/* Whether a pattern matches, and none that begins with '!'. Without any other, everything else is chosen. */
bool patterns_choose(const struct text_list *patterns, const char *name);
/* Whether the operator has said which interfaces carry data. */
bool interfaces_are_named(const struct rail_options *options);
