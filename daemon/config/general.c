/* The settings that belong to the daemon as a whole. */
#include <string.h>
#include <sys/un.h>

#include "daemon/base/log.h"
#include "daemon/node.h"
#include "daemon/peers/address.h"
#include "daemon/planner/planner.h"
#include "proto/keyfile.h"

#define FIELD(name) offsetof(struct options, name)

const char *options_check_address(const char *text)
{
    struct address address;
    return address_parse(text, &address) ? "HOST:PORT, such as node1:7471 or [::1]:7471" : NULL;
}

static const char *check_socket(const char *text)
{
    return strlen(text) < sizeof(((struct sockaddr_un *)0)->sun_path) ? NULL : "a path of 1 to 107 bytes";
}

static const struct setting settings[] = {
    {"socket", SETTING_TEXT, FIELD(socket), .value_name = "PATH", .check = check_socket,
     .needs_restart = true, .help = "where clients connect ($GPURDMA_SOCKET, else " DEFAULT_SOCKET ")"},
    {"socket-mode", SETTING_MODE, FIELD(socket_mode), "umask", .least = 0600, .zero = "umask",
     .needs_restart = true, .help = "that socket's permissions"},
    {"socket-group", SETTING_TEXT, FIELD(socket_group), .value_name = "GROUP", .needs_restart = true,
     .help = "that socket's group"},
    {"admin-socket", SETTING_TEXT, FIELD(admin_socket), .value_name = "PATH", .check = check_socket,
     .needs_restart = true, .help = "where operators connect (the socket's path and " ADMIN_SUFFIX ")"},
    {"listen", SETTING_TEXT, FIELD(listen), .value_name = "HOST:PORT", .check = options_check_address,
     .needs_restart = true, .help = "where peers connect; without it, only this node is served"},
    {"key-file", SETTING_TEXT, FIELD(key_file), .value_name = "FILE",
     .help = "the cluster key, from 'gpurdmactl keygen'"},
    {"advertise", SETTING_TEXT, FIELD(advertise), .value_name = "HOST:PORT", .check = options_check_address,
     .needs_restart = true, .help = "the address in tokens, if not the one listened on"},
    {"peer-timeout", SETTING_DURATION, FIELD(peer_timeout), "5s", .least = 100 * MILLISECOND,
     .most = 3600 * SECOND, .needs_restart = true, .help = "a silent peer is reported within this time"},
    {"restart-wait", SETTING_DURATION, FIELD(restart_wait), "5s", .most = 3600 * SECOND,
     .help = "how long others wait for a new daemon after SIGTERM"},
    {"staging-bytes", SETTING_SIZE, FIELD(staging_bytes), "64M", .least = 2 * MIB, .most = 64 * KIB * MIB,
     .needs_restart = true, .help = "the pool for GPU copies over the network"},
    {"verbs", SETTING_BOOLEAN, FIELD(verbs), "yes", .needs_restart = true,
     .help = "whether to use RDMA devices"},
    {"log-level", SETTING_CHOICE, FIELD(log_level), "info", .choices = log_level_names, .value_name = "LEVEL",
     .help = "error, warning, info or debug"},
    {"slow-request", SETTING_DURATION, FIELD(slow_request), "1s", .least = MICROSECOND, .most = 3600 * SECOND,
     .help = "a request that takes longer is kept for 'gpurdmactl recent'"},
};

static int check(const struct options *options, struct failure *failure)
{
    if (options->listen && !options->key_file)
        return failure_set(failure, CAUSE_INVALID,
                           "--listen needs --key-file; make one with 'gpurdmactl keygen FILE'");
    if (options->advertise && !options->listen)
        return failure_set(failure, CAUSE_INVALID, "--advertise needs --listen");
    if (!strcmp(options->socket, options->admin_socket))
        return failure_set(failure, CAUSE_INVALID, "--admin-socket needs another path than --socket");
    return 0;
}

int options_check_files(const struct options *options, struct failure *failure)
{
    uint8_t key[KEYFILE_KEY_BYTES];
    int status = options->listen ? keyfile_read(options->key_file, key, failure) : 0;
    explicit_bzero(key, sizeof(key));
    return status;
}

bool options_costs_differ(const struct options *options, const struct options *other)
{
    for (size_t row = 0; row < COST_CHANNELS; row++)
        for (size_t term = 0; term < COST_TERMS; term++)
            if (options->costs.measured[row][term] != other->costs.measured[row][term])
                return true;
    return false;
}

/* Costs that were calibrated since the start stay, unless the file's have changed. */
static void commit(struct node *node, const struct options *old, void *prepared)
{
    (void)prepared;
    log_set_level(node->options.log_level);
    if (options_costs_differ(old, &node->options))
        planner_set_costs(node, &node->options.costs);
}

const struct setting_table general_settings = {settings, ARRAY_SIZE(settings), .check = check,
                                               .commit = commit};
