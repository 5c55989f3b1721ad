/* Which network interfaces are TCP rails. */
#include <glob.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/peers/peers.h"

static bool has_entry(const char *interface, const char *pattern)
{
    char path[128];
    glob_t found;
    snprintf(path, sizeof(path), "/sys/class/net/%s/%s", interface, pattern);
    bool has = glob(path, GLOB_NOSORT, NULL, &found) == 0;
    globfree(&found);
    return has;
}

/* A wired device, or a bond or VLAN right on top of one: no bridge, tunnel or container's interface. */
static bool is_physical(const char *name)
{
    return (has_entry(name, "device") || has_entry(name, "lower_*/device")) && !has_entry(name, "bridge") &&
           !has_entry(name, "wireless");
}

static bool has_name(const struct node *node, const char *name)
{
    for (unsigned i = 0; i < node->nics->count; i++)
        if (strcmp(node->nics->at[i].name, name) == 0)
            return true;
    return false;
}

static bool is_chosen(const struct node *node, const struct ifaddrs *interface)
{
    const struct rail_options *options = &node->options.rails;
    return endpoint_is_routable(interface->ifa_addr) && interface->ifa_netmask &&
           !has_name(node, interface->ifa_name) &&
           patterns_choose(&options->interfaces, interface->ifa_name) &&
           (interfaces_are_named(options) || is_physical(interface->ifa_name));
}

static void add_interface(struct node *node, const struct ifaddrs *interface, uint16_t port)
{
    struct nics *nics = node->nics;
    const union endpoint *address = (const union endpoint *)interface->ifa_addr;
    if (interface_count(node) + 1 == TCP_RAILS_MAX) {
        log_warning("%s is beyond the limit of %d interfaces", interface->ifa_name, TCP_RAILS_MAX - 1);
        return;
    }
    struct nic *nic = &nics->at[nics->count];
    *nic = (struct nic){.channel = CHANNEL_TCP, .description = PEER__INTERFACE__INIT};
    snprintf(nic->name, sizeof(nic->name), "%s", interface->ifa_name);
    memcpy(&nic->endpoint, address, endpoint_size(address));
    endpoint_set_port(&nic->endpoint, port);
    endpoint_format(&nic->endpoint, nic->address);

    union endpoint mask = {0}, ones;
    memcpy(&mask, interface->ifa_netmask, endpoint_size(address));
    memset(&ones, 0xff, sizeof(ones));
    mask.any.sa_family = ones.any.sa_family = address->any.sa_family;
    nic->prefix_bits = endpoint_common_bits(&mask, &ones);

    int status = listener_cover(node, &nic->endpoint);
    if (status < 0) {
        log_line(interfaces_are_named(&node->options.rails) ? LOG_LEVEL_WARNING : LOG_LEVEL_DEBUG,
                 "interface %s carries no data: cannot listen on %s: %s", nic->name, nic->address,
                 strerror(-status));
        return;
    }
    nic->description.name = nic->name;
    nic->description.address = nic->address;
    nics->interfaces[interface_count(node)] = &nic->description;
    nics->count++;
}

static void warn_of_absent(const struct node *node)
{
    const struct text_list *patterns = &node->options.rails.interfaces;
    for (size_t i = 0; i < patterns->count; i++) {
        struct text_list one = {&patterns->items[i], 1};
        bool found = *one.items[0] == '!' || !strcasecmp(one.items[0], "none");
        for (unsigned rail = default_route(node) + 1; rail < node->nics->count; rail++)
            found |= patterns_choose(&one, node->nics->at[rail].name);
        if (!found)
            log_warning("no interface '%s' has an address; check 'interfaces' against 'ip address'",
                        one.items[0]);
    }
}

void interfaces_discover(struct node *node, const struct address *listen)
{
    bool named = interfaces_are_named(&node->options.rails);
    struct ifaddrs *interfaces;
    if (!named && !address_is_wildcard(listen))
        return;
    if (getifaddrs(&interfaces) < 0) {
        log_warning("cannot list the network interfaces, so TCP takes the default route only");
        return;
    }
    static const int families[] = {AF_INET, AF_INET6};
    for (size_t i = 0; i < ARRAY_SIZE(families); i++)
        for (const struct ifaddrs *interface = interfaces; interface; interface = interface->ifa_next)
            if (is_chosen(node, interface) && interface->ifa_addr->sa_family == families[i])
                add_interface(node, interface, listen->port);
    freeifaddrs(interfaces);
    if (named)
        warn_of_absent(node);
    else if (interface_count(node) == 1)
        node->nics->count--; /* it is the default route */
    for (unsigned rail = default_route(node) + 1; rail < node->nics->count; rail++)
        log_info("rail %s listens at %s", node->nics->at[rail].name, node->nics->at[rail].address);
}

unsigned interface_with(const struct node *node, const union endpoint *address)
{
    for (unsigned rail = default_route(node) + 1; rail < node->nics->count; rail++)
        if (endpoint_same_host(&node->nics->at[rail].endpoint, address))
            return rail;
    return 0;
}
