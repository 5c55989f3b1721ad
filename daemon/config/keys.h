/* Finding a setting by the name that somebody typed. kind is that of named sections, or NULL for [daemon]. */
#pragma once

#include "daemon/config/settings.h"
#include "proto/nearest.h"

#ifndef DEFAULT_CONFIG
#define DEFAULT_CONFIG "/etc/gpurdma/gpurdmad.conf"
#endif

struct setting_key {
    const struct setting_table *table;
    const struct setting *setting; /* NULL if there is none */
};

/* Letter case does not matter, nor what stands between the words: key-file, key_file, KeyFile. */
struct setting_key key_find(const char *kind, const char *typed);
void keys_offer(struct nearest *nearest, const char *kind);
