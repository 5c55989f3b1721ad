/* Two queue pairs of this process, connected to each other by rdma_cm on the guest's first rail. */
#ifndef TESTS_VM_LOOPBACK_H
#define TESTS_VM_LOOPBACK_H

#include <rdma/rdma_cma.h>

struct loopback {
    struct rdma_event_channel *events;
    struct rdma_cm_id *listener, *near, *far;
    struct ibv_pd *pd;
    struct ibv_cq *near_cq, *far_cq;
};

/* These fail the cmocka case when something goes wrong. */
void loopback_open(struct loopback *link, struct ibv_qp_cap cap, int cq_size);
void loopback_close(struct loopback *link);
struct ibv_wc next_completion(struct ibv_cq *cq);

#endif
