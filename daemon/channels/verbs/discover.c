/* Finding the rails. rdma_cm tells which port carries an IP address, and later picks the GID for it. */
#include "daemon/channels/verbs/rail.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LISTEN_BACKLOG 1024

void rails_note(struct verbs *verbs, const char *format, ...)
{
    char text[sizeof(verbs->note)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    size_t used = strlen(verbs->note);
    if (!strstr(verbs->note, text) && used + strlen(text) + 2 < sizeof(verbs->note))
        stpcpy(stpcpy(verbs->note + used, used ? "; " : ""), text);
}

int rail_of(const struct node *node, const struct rdma_cm_id *id)
{
    for (unsigned i = 0; i < node->rail_count; i++) {
        const struct rail *rail = &node->verbs->rails[i];
        if (rail->device->context == id->verbs && rail->port == id->port_num)
            return (int)i;
    }
    return -1;
}

static bool has_reliable_connections(const struct ibv_device *device)
{
    return device->transport_type == IBV_TRANSPORT_IB || device->transport_type == IBV_TRANSPORT_IWARP;
}

/* Returns why the device is of no use, or NULL. */
static const char *device_open(struct device *device)
{
    const struct ibv_device_attr *limits = &device->limits;
    if (ibv_query_device(device->context, &device->limits))
        return "does not tell its limits";
    if (limits->max_qp_rd_atom < 1 || limits->max_qp_init_rd_atom < 1)
        return "has no RDMA reads";
    if (limits->max_qp_wr < QUEUE_DEPTH_MIN || limits->max_cqe < 2 * QUEUE_DEPTH_MIN || limits->max_sge < 1 ||
        limits->max_mr_size < MIB)
        return "has queues or registrations that are too small";
    device->pd = ibv_alloc_pd(device->context);
    return device->pd ? NULL : "gives no protection domain";
}

static struct device *device_get(struct node *node, struct ibv_context *context)
{
    struct verbs *verbs = node->verbs;
    for (unsigned i = 0; i < verbs->device_count; i++)
        if (verbs->devices[i].context == context)
            return &verbs->devices[i];
    struct device device = {.node = node, .context = context};
    const char *flaw = device_open(&device);
    if (flaw) {
        rails_note(verbs, "%s %s", device_name(&device), flaw);
        return NULL;
    }
    verbs->devices[verbs->device_count] = device;
    return &verbs->devices[verbs->device_count++];
}

static enum transport transport_of(const struct ibv_device *device, const struct ibv_port_attr *port)
{
    if (device->transport_type == IBV_TRANSPORT_IWARP)
        return TRANSPORT_IWARP;
    return port->link_layer == IBV_LINK_LAYER_ETHERNET ? TRANSPORT_ROCE : TRANSPORT_INFINIBAND;
}

static struct rail *rail_add(struct node *node, const struct rdma_cm_id *id)
{
    struct verbs *verbs = node->verbs;
    const char *name = ibv_get_device_name(id->verbs->device);
    struct ibv_port_attr port;
    if (node->rail_count == RAILS_MAX) {
        rails_note(verbs, "%s is beyond the limit of %d rails", name, RAILS_MAX);
        return NULL;
    }
    if (ibv_query_port(id->verbs, id->port_num, &port)) {
        rails_note(verbs, "%s does not tell its port's state", name);
        return NULL;
    }
    struct device *device = device_get(node, id->verbs);
    if (!device)
        return NULL;

    struct rail *rail = &verbs->rails[node->rail_count];
    *rail = (struct rail){.device = device,
                          .port = id->port_num,
                          .transport = transport_of(id->verbs->device, &port),
                          .max_message = port.max_msg_sz ? port.max_msg_sz : UINT32_MAX,
                          .state = port,
                          .description = PEER__RAIL__INIT};
    wrecker_init(&rail->wrecker);
    snprintf(rail->name, sizeof(rail->name), "%s:%u", name, rail->port);
    rail->description.name = rail->name;
    rail->description.transport = rail->transport;
    rail->description.addresses = rail->address_list;
    verbs->descriptions[node->rail_count++] = &rail->description;
    return rail;
}

static void rail_add_listener(struct rail *rail, struct rdma_cm_id *id)
{
    unsigned index = rail->address_count++;
    rail->listeners[index] = id;
    memcpy(&rail->endpoints[index], &id->route.addr.src_storage, sizeof(union endpoint));
    endpoint_format(&rail->endpoints[index], rail->addresses[index]);
    rail->address_list[index] = rail->addresses[index];
    rail->description.n_addresses = rail->address_count;
}

static bool is_chosen(const struct node *node, struct ibv_device *device)
{
    return patterns_choose(&node->options.rails.rdma_devices, ibv_get_device_name(device));
}

int rail_set_traffic_class(const struct node *node, struct rdma_cm_id *id)
{
    uint8_t class = (uint8_t)node->options.rails.traffic_class;
    return class ? rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &class, sizeof(class)) : 0;
}

/* Returns whether a rail has taken the id. */
static bool listen_at(struct node *node, struct rdma_cm_id *id, struct sockaddr *address)
{
    if (rdma_bind_addr(id, address) || !id->verbs || !has_reliable_connections(id->verbs->device) ||
        !is_chosen(node, id->verbs->device))
        return false;
    if (rail_set_traffic_class(node, id) || rdma_listen(id, LISTEN_BACKLOG)) {
        rails_note(node->verbs, "%s cannot listen: %s", ibv_get_device_name(id->verbs->device),
                   strerror(errno));
        return false;
    }
    int known = rail_of(node, id);
    struct rail *rail = known < 0 ? rail_add(node, id) : &node->verbs->rails[known];
    if (!rail || rail->address_count == RAIL_ADDRESSES_MAX)
        return false;
    rail_add_listener(rail, id);
    return true;
}

static void listen_everywhere(struct node *node)
{
    struct ifaddrs *interfaces;
    if (getifaddrs(&interfaces)) {
        rails_note(node->verbs, "cannot list the network interfaces: %s", strerror(errno));
        return;
    }
    for (struct ifaddrs *interface = interfaces; interface; interface = interface->ifa_next) {
        struct rdma_cm_id *id;
        if (!endpoint_is_routable(interface->ifa_addr))
            continue;
        if (rdma_create_id(node->verbs->cm, &id, NULL, RDMA_PS_TCP))
            rails_note(node->verbs, "rdma_cm gives no identifier: %s", strerror(errno));
        else if (!listen_at(node, id, interface->ifa_addr))
            rdma_destroy_id(id);
    }
    freeifaddrs(interfaces);
}

static void explain_if_unused(struct verbs *verbs, struct ibv_device *device)
{
    const char *name = ibv_get_device_name(device);
    char mention[IBV_SYSFS_NAME_MAX + 2];
    for (unsigned i = 0; i < verbs->device_count; i++)
        if (strcmp(device_name(&verbs->devices[i]), name) == 0)
            return;
    snprintf(mention, sizeof(mention), "%s ", name);
    if (!has_reliable_connections(device))
        rails_note(verbs, "%s has no reliable connections", name);
    else if (!strstr(verbs->note, mention))
        rails_note(verbs,
                   "%s has no IP address that peers can reach: give its interface one that is not "
                   "link-local, and restart the daemon",
                   name);
}

static void use_devices(struct node *node, struct ibv_device **devices)
{
    struct verbs *verbs = node->verbs;
    if (ibv_is_fork_initialized() == IBV_FORK_DISABLED && ibv_fork_init()) {
        rails_note(verbs, "libibverbs cannot keep registered memory safe from fork");
        return;
    }
    verbs->cm = rdma_create_event_channel();
    if (!verbs->cm) {
        rails_note(verbs, "cannot open rdma_cm: %s; load the rdma_ucm module and allow /dev/infiniband",
                   strerror(errno));
        return;
    }
    listen_everywhere(node);
    for (; *devices; devices++)
        if (is_chosen(node, *devices))
            explain_if_unused(verbs, *devices);
    if (!node->rail_count && !verbs->note[0])
        rails_note(verbs, "rdma-devices chooses none of this node's RDMA devices; see 'ibv_devices'");
}

void rails_discover(struct node *node)
{
    /* mlx5 would copy small reads to their sink on the CPU, which cannot reach GPU memory. */
    setenv("MLX5_SCATTER_TO_CQE", "0", 1);
    /* Else nothing that was made on a device can be freed once the device is removed. */
    setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1", 1);
    struct ibv_device **devices = ibv_get_device_list(NULL);
    if (devices && *devices)
        use_devices(node, devices);
    else
        rails_note(node->verbs, "this node has no RDMA device");
    if (devices)
        ibv_free_device_list(devices);
}
