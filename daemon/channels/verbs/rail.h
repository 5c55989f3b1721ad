/* The node's RDMA devices and their rails. All but their state and threads is fixed once verbs_open returns.
 */
#pragma once

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include "daemon/channels/verbs/verbs.h"
#include "daemon/channels/verbs/wrecker.h"
#include "daemon/peers/address.h"

#define RAIL_ADDRESSES_MAX 4
#define QUEUE_DEPTH_MIN 8

/* As in a Hello. */
enum transport { TRANSPORT_INFINIBAND = 1, TRANSPORT_ROCE, TRANSPORT_IWARP };

struct device {
    struct node *node;
    struct ibv_context *context; /* librdmacm's */
    struct ibv_device_attr limits;
    struct ibv_pd *pd;
    struct event *alarms;
    bool failed; /* for good; workers read it without the lock */
};

struct rail {
    struct device *device;
    uint8_t port;
    enum transport transport;
    uint32_t max_message;
    struct ibv_port_attr state;
    struct wrecker wrecker;

    unsigned address_count;
    struct rdma_cm_id *listeners[RAIL_ADDRESSES_MAX];
    union endpoint endpoints[RAIL_ADDRESSES_MAX];
    char addresses[RAIL_ADDRESSES_MAX][ADDRESS_MAX];
    char *address_list[RAIL_ADDRESSES_MAX];
    char name[IBV_SYSFS_NAME_MAX + 8];
    Peer__Rail description;
};

struct verbs {
    struct rdma_event_channel *cm;
    struct event *cm_event;
    struct list connections; /* until they are torn down */
    uint64_t break_turn;     /* the latest turn of the engine in which one was given up */

    unsigned device_count;
    struct device devices[RAILS_MAX];
    struct rail rails[RAILS_MAX];
    Peer__Rail *descriptions[RAILS_MAX];
    char note[400]; /* why there are no rails, or fewer than devices */
};

static inline const char *device_name(const struct device *device)
{
    return ibv_get_device_name(device->context->device);
}

/* Returns the rail's number, or -1. Needs no lock. */
int rail_of(const struct node *node, const struct rdma_cm_id *id);
/* Before the id listens, or resolves its route. Needs no lock. */
int rail_set_traffic_class(const struct node *node, struct rdma_cm_id *id);
/* Fills in the devices and rails, or the note. */
void rails_discover(struct node *node);
void rails_note(struct verbs *verbs, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* On the control thread, without the lock. Its rails carry nothing from then on. */
void device_fail(struct device *device, const char *what);
/* libevent's callbacks, for a device's asynchronous events and for the node's rdma_cm events. */
void device_on_alarm(int fd, short events, void *argument);
void cm_on_event(int fd, short events, void *argument);

/* For the errno of a failed registration of host memory. Needs no lock. */
int pin_failure(struct failure *failure, const struct device *device, uint64_t size, int error);
