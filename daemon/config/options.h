/* The daemon's settings: defaults, then the configuration file, then the command line. */
#pragma once

#include "daemon/config/settings.h"
#include "daemon/planner/costs.h"
#include "daemon/rails/settings.h"

/* Only the control thread changes them, with the lock. */
struct options {
    const char *socket, *socket_group, *admin_socket;
    uint64_t socket_mode;                      /* 0 follows the umask */
    const char *listen, *advertise, *key_file; /* NULL if not given */
    uint64_t peer_timeout;                     /* ns within which a silent peer is reported */
    uint64_t restart_wait;                     /* ns that others wait for this daemon's successor */
    uint64_t staging_bytes;
    bool verbs;

    unsigned log_level;
    uint64_t slow_request; /* ns */
    const char *metrics_listen;

    unsigned agent;      /* enum agent_mode */
    uint64_t agent_idle; /* ns, or 0 */
    struct named_sections tenants;

    struct rail_options rails;
    struct costs costs;

    int argc; /* a reload reads the command line again */
    char **argv;
};

/* Ends the process after --help, --version or --check-config, and with status 2 after a mistake. */
void options_read(struct options *options, int argc, char **argv);
/* Reads the running daemon's files and command line again. Free next even after a failure. */
int options_read_again(struct options *next, const struct options *running, struct failure *failure);
int options_check(const struct options *options, struct failure *failure);
/* What a start would find wrong with the files that the settings name. */
int options_check_files(const struct options *options, struct failure *failure);
/* A setting's check. */
const char *options_check_address(const char *text);
bool options_costs_differ(const struct options *options, const struct options *other);
/* With shared, it leaves alone the values that need a restart. */
void options_free(struct options *options, bool shared);

static inline void *options_area(const struct options *options, const struct setting_table *table)
{
    return (char *)options + table->offset;
}
