/* Finding the rails of a made-up RoCE card. The functions below stand in for the libraries', and bind an
 * address as the kernel does: to the port that has it as a GID of version 2. */
#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "daemon/channels/verbs/rail.h"
#include "daemon/channels/verbs/routes.h"

/* In the order of an mlx5 table, whose entry 0 reaches nobody. */
static const struct gid {
    unsigned device, version;
    const char *address;
} gids[] = {
    {0, 1, "[fe80::1]:0"},    {0, 2, "[fe80::1]:0"},     {0, 1, "169.254.0.1:0"},   {0, 2, "169.254.0.1:0"},
    {0, 1, "198.51.100.1:0"}, {0, 1, "[2001:db8::1]:0"}, {0, 2, "[2001:db8::1]:0"}, {0, 1, "192.0.2.1:0"},
    {0, 2, "192.0.2.1:0"},    {1, 1, "[fe80::2]:0"},     {1, 2, "[fe80::2]:0"},
};

static const char *const host_addresses[] = {"127.0.0.1:0",   "169.254.0.1:0",  "198.51.100.1:0",
                                             "203.0.113.1:0", "192.0.2.1:0",    "[fe80::1]:0",
                                             "[fe80::2]:0",   "[2001:db8::1]:0"};

static struct ibv_device devices[] = {{.name = "mlx5_0", .transport_type = IBV_TRANSPORT_IB},
                                      {.name = "mlx5_1", .transport_type = IBV_TRANSPORT_IB}};
static struct ibv_context contexts[] = {{.device = &devices[0]}, {.device = &devices[1]}};
static struct rdma_cm_id ids[ARRAY_SIZE(host_addresses)];
static unsigned ids_made, ids_destroyed;

static union endpoint endpoint_of(const char *text)
{
    union endpoint endpoint;
    assert_true(endpoint_parse(text, &endpoint));
    return endpoint;
}

int getifaddrs(struct ifaddrs **ifap)
{
    static union endpoint endpoints[ARRAY_SIZE(host_addresses)];
    static struct ifaddrs interfaces[ARRAY_SIZE(host_addresses) + 1]; /* the last has no address */
    for (size_t i = 0; i < ARRAY_SIZE(host_addresses); i++) {
        endpoints[i] = endpoint_of(host_addresses[i]);
        interfaces[i] = (struct ifaddrs){.ifa_next = &interfaces[i + 1], .ifa_addr = &endpoints[i].any};
    }
    *ifap = interfaces;
    return 0;
}

void freeifaddrs(struct ifaddrs *ifa)
{
    (void)ifa;
}

struct ibv_device **ibv_get_device_list(int *num_devices)
{
    (void)num_devices;
    static struct ibv_device *list[] = {&devices[0], &devices[1], NULL};
    return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
    (void)list;
}

enum ibv_fork_status ibv_is_fork_initialized(void)
{
    return IBV_FORK_UNNEEDED;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
    (void)context;
    *device_attr = (struct ibv_device_attr){.max_mr_size = MIB,
                                            .max_qp_wr = 64,
                                            .max_sge = 4,
                                            .max_cqe = 128,
                                            .max_qp_rd_atom = 1,
                                            .max_qp_init_rd_atom = 1};
    return 0;
}

int(ibv_query_port)(struct ibv_context *context, uint8_t port_num, struct _compat_ibv_port_attr *port_attr)
{
    (void)context, (void)port_num;
    *(struct ibv_port_attr *)port_attr =
        (struct ibv_port_attr){.state = IBV_PORT_ACTIVE, .link_layer = IBV_LINK_LAYER_ETHERNET};
    return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    static struct ibv_pd pd;
    pd.context = context;
    return &pd;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned access)
{
    (void)pd, (void)addr, (void)length, (void)iova, (void)access;
    errno = EIO;
    return NULL;
}

struct rdma_event_channel *rdma_create_event_channel(void)
{
    static struct rdma_event_channel channel;
    return &channel;
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context,
                   enum rdma_port_space ps)
{
    *id = &ids[ids_made++];
    **id = (struct rdma_cm_id){.channel = channel, .context = context, .ps = ps};
    return 0;
}

int rdma_destroy_id(struct rdma_cm_id *id)
{
    (void)id;
    ids_destroyed++;
    return 0;
}

int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *addr)
{
    const union endpoint *wanted = (const union endpoint *)addr, loopback = endpoint_of("127.0.0.1:0");
    memcpy(&id->route.addr.src_storage, wanted, endpoint_size(wanted));
    for (const struct gid *gid = gids; gid < gids + ARRAY_SIZE(gids); gid++) {
        union endpoint own = endpoint_of(gid->address);
        if (gid->version == 2 && endpoint_same_host(&own, wanted)) {
            id->verbs = &contexts[gid->device];
            id->port_num = 1;
        }
    }
    errno = ENODEV;
    return id->verbs || endpoint_same_host(wanted, &loopback) ? 0 : -1;
}

int rdma_listen(struct rdma_cm_id *id, int backlog)
{
    (void)id, (void)backlog;
    return 0;
}

static struct verbs verbs;
static struct node node = {.verbs = &verbs};

static int discover(void **state)
{
    (void)state;
    rails_discover(&node);
    return 0;
}

static void only_routable_gids_of_version_2_are_offered(void **state)
{
    (void)state;
    assert_int_equal(node.rail_count, 1);
    const Peer__Rail *offered = verbs_rails(&node)[0];
    assert_string_equal(offered->name, "mlx5_0:1");
    assert_int_equal(offered->n_addresses, 2);
    assert_string_equal(offered->addresses[0], "192.0.2.1:0");
    assert_string_equal(offered->addresses[1], "[2001:db8::1]:0");
    assert_int_equal(ids_made - ids_destroyed, 2);
    assert_non_null(strstr(verbs.note, "mlx5_1 has no IP address"));
    assert_non_null(strstr(verbs.note, "not link-local"));
}

static void routes_keep_to_one_family_and_begin_with_the_closest(void **state)
{
    (void)state;
    char *addresses[] = {"203.0.113.2:1", "nonsense", "[2001:db8::2]:1"};
    Peer__Rail rail = {
        .transport = TRANSPORT_ROCE, .n_addresses = ARRAY_SIZE(addresses), .addresses = addresses};
    struct routes routes;
    struct route route;
    routes_init(&routes, &(Peer__Hello){.n_rails = 1, .rails = (Peer__Rail *[]){&rail}});
    const sa_family_t families[] = {AF_INET6, AF_INET};
    for (size_t i = 0; i < ARRAY_SIZE(families); i++) {
        assert_true(routes_best(&routes, &node, 1, 1, &route));
        assert_int_equal(route_source(&node, route)->any.sa_family, families[i]);
        assert_int_equal(route_target(&routes, route)->any.sa_family, families[i]);
        routes_mark(&routes, route, true);
    }
    assert_false(routes_best(&routes, &node, 1, 1, &route));
}

static void a_failed_device_stands_in_the_way_of_no_registration(void **state)
{
    (void)state;
    struct region region = {.node = &node, .size = MIB + 1};
    struct failure failure;
    assert_true(verbs_pin(&region, &failure) < 0);
    assert_null(region.keys[0]);
    verbs.devices[0].failed = true;
    assert_int_equal(verbs_pin(&region, &failure), 0);
    assert_true(region.keys[0] && region.keys[0]->count == 2);
    verbs_unpin(&region);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_routable_gids_of_version_2_are_offered),
        cmocka_unit_test(routes_keep_to_one_family_and_begin_with_the_closest),
        cmocka_unit_test(a_failed_device_stands_in_the_way_of_no_registration),
    };
    return cmocka_run_group_tests(tests, discover, NULL);
}
