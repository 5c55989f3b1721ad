#include "tests/vm/loopback.h"

#include <arpa/inet.h>
#include <sched.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

enum { RESOLVE_MS = 60000, READS_IN_FLIGHT = 16 };

static struct rdma_cm_id *expect_event(struct loopback *link, enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;
    assert_int_equal(rdma_get_cm_event(link->events, &event), 0);
    assert_string_equal(rdma_event_str(event->event), rdma_event_str(type));
    struct rdma_cm_id *id = event->id;
    rdma_ack_cm_event(event);
    return id;
}

static void listen_and_resolve(struct loopback *link)
{
    const char *rail = getenv("GUEST_ADDR0");
    struct sockaddr_in address = {.sin_family = AF_INET};
    assert_true(rail && inet_pton(AF_INET, rail, &address.sin_addr) == 1);
    assert_int_equal(rdma_create_id(link->events, &link->listener, NULL, RDMA_PS_TCP), 0);
    assert_int_equal(rdma_bind_addr(link->listener, (struct sockaddr *)&address), 0);
    assert_int_equal(rdma_listen(link->listener, 1), 0);
    assert_int_equal(rdma_create_id(link->events, &link->near, NULL, RDMA_PS_TCP), 0);
    assert_int_equal(rdma_resolve_addr(link->near, NULL, rdma_get_local_addr(link->listener), RESOLVE_MS), 0);
    expect_event(link, RDMA_CM_EVENT_ADDR_RESOLVED);
    assert_int_equal(rdma_resolve_route(link->near, RESOLVE_MS), 0);
    expect_event(link, RDMA_CM_EVENT_ROUTE_RESOLVED);
}

static struct ibv_cq *create_pair(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_qp_cap cap,
                                  int cq_size)
{
    struct ibv_cq *cq = ibv_create_cq(id->verbs, cq_size, NULL, NULL, 0);
    assert_non_null(cq);
    struct ibv_qp_init_attr attributes = {.send_cq = cq, .recv_cq = cq, .cap = cap, .qp_type = IBV_QPT_RC};
    assert_int_equal(rdma_create_qp(id, pd, &attributes), 0);
    return cq;
}

void loopback_open(struct loopback *link, struct ibv_qp_cap cap, int cq_size)
{
    struct rdma_conn_param parameters = {.responder_resources = READS_IN_FLIGHT,
                                         .initiator_depth = READS_IN_FLIGHT,
                                         .retry_count = 7,
                                         .rnr_retry_count = 7};
    link->events = rdma_create_event_channel();
    assert_non_null(link->events);
    listen_and_resolve(link);
    link->pd = ibv_alloc_pd(link->near->verbs);
    assert_non_null(link->pd);
    link->near_cq = create_pair(link->near, link->pd, cap, cq_size);
    assert_int_equal(rdma_connect(link->near, &parameters), 0);
    link->far = expect_event(link, RDMA_CM_EVENT_CONNECT_REQUEST);
    link->far_cq = create_pair(link->far, link->pd, cap, cq_size);
    assert_int_equal(rdma_accept(link->far, &parameters), 0);
    expect_event(link, RDMA_CM_EVENT_ESTABLISHED);
    expect_event(link, RDMA_CM_EVENT_ESTABLISHED);
}

static void close_end(struct rdma_cm_id *id, struct ibv_cq *cq)
{
    if (id->qp)
        rdma_destroy_qp(id);
    assert_int_equal(ibv_destroy_cq(cq), 0);
    assert_int_equal(rdma_destroy_id(id), 0);
}

void loopback_close(struct loopback *link)
{
    close_end(link->near, link->near_cq);
    close_end(link->far, link->far_cq);
    assert_int_equal(ibv_dealloc_pd(link->pd), 0);
    assert_int_equal(rdma_destroy_id(link->listener), 0);
    rdma_destroy_event_channel(link->events);
}

struct ibv_wc next_completion(struct ibv_cq *cq)
{
    struct ibv_wc completion;
    int count;
    while ((count = ibv_poll_cq(cq, 1, &completion)) == 0)
        sched_yield();
    assert_int_equal(count, 1);
    return completion;
}
