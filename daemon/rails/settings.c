#include "daemon/rails/settings.h"

#include <fnmatch.h>
#include <string.h>
#include <strings.h>

#include "daemon/peers/link.h"
#include "daemon/rails/cpus.h"

#define FIELD(name) offsetof(struct rail_options, name)

bool patterns_choose(const struct text_list *patterns, const char *name)
{
    bool named = false, has_names = false;
    for (size_t i = 0; i < patterns->count; i++) {
        const char *pattern = patterns->items[i];
        if (*pattern == '!' && fnmatch(pattern + 1, name, 0) == 0)
            return false;
        if (*pattern != '!' && strcasecmp(pattern, "auto") != 0) {
            has_names = true;
            named |= fnmatch(pattern, name, 0) == 0;
        }
    }
    return named || !has_names;
}

bool interfaces_are_named(const struct rail_options *options)
{
    for (size_t i = 0; i < options->interfaces.count; i++)
        if (*options->interfaces.items[i] != '!' && strcasecmp(options->interfaces.items[i], "auto") != 0)
            return true;
    return false;
}

static const char *check_cpus(const char *text)
{
    cpu_set_t cpus;
    return cpus_parse(text, &cpus) ? NULL : "a list of CPUs, such as 2 or 4-7,12";
}

static const char *const thread_choices[] = {
    [THREADS_AUTO] = "auto", [THREADS_YES] = "yes", [THREADS_NO] = "no", NULL};

static const struct setting settings[] = {
    {"rdma-devices", SETTING_LIST, FIELD(rdma_devices), "auto", .value_name = "NAMES", .needs_restart = true,
     .help = "the RDMA devices that carry data, such as mlx5_* !mlx5_2"},
    {"interfaces", SETTING_LIST, FIELD(interfaces), "auto", .value_name = "NAMES", .needs_restart = true,
     .help = "the interfaces that carry TCP data, such as eth1 eth2; or none"},
    {"tcp-fallback", SETTING_BOOLEAN, FIELD(tcp_fallback), "yes",
     .help = "whether data takes the default TCP route once its rails are dead"},
    {"tcp-encryption", SETTING_BOOLEAN, FIELD(tcp_encryption), "no",
     .help = "whether TCP data is encrypted and authenticated"},
    {"traffic-class", SETTING_NUMBER, FIELD(traffic_class), "0", .most = 255, .needs_restart = true,
     .help = "of RoCE packets: the DSCP times 4; 0 is the device's own"},
    {"service-level", SETTING_NUMBER, FIELD(service_level), "0", .most = 15, .needs_restart = true,
     .help = "of RDMA connections; 0 is the route's own"},
    {"engine-cpus", SETTING_TEXT, FIELD(engine_cpus), .value_name = "CPUS", .check = check_cpus,
     .needs_restart = true, .help = "where the engine and the rails' threads run, such as 4-7"},
    {"rail-threads", SETTING_CHOICE, FIELD(threads), "auto", .choices = thread_choices,
     .value_name = "auto|yes|no", .help = "whether each rail has a thread for large copies"},
};

static int prepare(struct node *node, const struct options *next, void **prepared, struct failure *failure)
{
    return peers_read_keys(node, next->key_file, (struct keyring **)prepared, failure);
}

static void abandon(struct node *node, void *prepared)
{
    (void)node;
    OPENSSL_clear_free(prepared, sizeof(struct keyring));
}

static void commit(struct node *node, const struct options *old, void *prepared)
{
    peers_take_keys(node, prepared);
    abandon(node, prepared);
    nics_choose_threads(node);
    if (node->options.rails.tcp_encryption && !old->rails.tcp_encryption)
        list_for_each (struct link, link, &node->links, in_node)
            link_break_plain_lanes(link);
    engine_changed(node);
}

const struct setting_table rail_settings = {
    settings,           ARRAY_SIZE(settings), offsetof(struct options, rails),
    .prepare = prepare, .commit = commit,     .abandon = abandon};
