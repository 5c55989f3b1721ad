/* The life of a queue pair. It gets exactly the capacities that it asks for. */
#include "tests/vm/shim/shim.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>
#include <utlist.h>

struct pair *pairs;
static uint32_t last_serial;

struct pair *pair_of(const struct ibv_qp *qp)
{
    struct pair *pair;
    LL_SEARCH_SCALAR(pairs, pair, qp, qp);
    return pair;
}

static bool within_limits(const struct ibv_qp_cap *wanted)
{
    uint64_t requests = lowered("VERBS_SHIM_MAX_QP_WR", UINT32_MAX);
    uint64_t pieces = lowered("VERBS_SHIM_MAX_SGE", UINT32_MAX);
    return wanted->max_send_wr <= requests && wanted->max_recv_wr <= requests &&
           wanted->max_send_sge <= pieces && wanted->max_recv_sge <= pieces &&
           wanted->max_inline_data <= lowered("VERBS_SHIM_MAX_INLINE", UINT32_MAX);
}

static struct queue make_queue(struct ibv_cq *cq, uint32_t depth, uint32_t max_sge)
{
    return (struct queue){
        .cq = cq, .depth = depth, .max_sge = max_sge, .caller_ids = must_allocate(depth, sizeof(uint64_t))};
}

static void add_pair(struct ibv_qp *qp, const struct ibv_qp_cap *cap, uint64_t max_message)
{
    struct pair *pair = must_allocate(1, sizeof *pair);
    pair->qp = qp;
    pair->creator = getpid();
    pair->max_inline = cap->max_inline_data;
    pair->max_message = max_message;
    pair->break_after = lowered("VERBS_SHIM_BREAK_EVERY", UINT64_MAX);
    pair->send = make_queue(qp->send_cq, cap->max_send_wr, cap->max_send_sge);
    pair->receive = make_queue(qp->recv_cq, cap->max_recv_wr, cap->max_recv_sge);
    pthread_mutex_lock(&shim_lock);
    pair->serial = ++last_serial;
    LL_PREPEND(pairs, pair);
    pthread_mutex_unlock(&shim_lock);
}

/* rdma_create_qp comes here too. */
EXPORT struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    struct ibv_qp_cap wanted = qp_init_attr->cap;
    struct ibv_port_attr port;
    check_slow_call("ibv_create_qp");
    if (qp_init_attr->srq)
        violation("the shim does not model shared receive queues");
    if (qp_init_attr->srq || !within_limits(&wanted) || ibv_query_port(pd->context, 1, &port)) {
        errno = EINVAL;
        return NULL;
    }
    struct ibv_qp *qp = REAL(ibv_create_qp, "IBVERBS_1.1")(pd, qp_init_attr);
    if (!qp)
        return NULL;
    qp_init_attr->cap = wanted;
    add_pair(qp, &wanted, port.max_msg_sz);
    return qp;
}

static void conclude(struct pair *pair)
{
    flush_settle(pair, NULL);
    report_counters(pair);
}

EXPORT int ibv_destroy_qp(struct ibv_qp *qp)
{
    wait_as_on_a_dead_port("ibv_destroy_qp");
    pthread_mutex_lock(&shim_lock);
    struct pair *pair = pair_of(qp);
    if (pair) {
        LL_DELETE(pairs, pair);
        conclude(pair);
        free(pair->send.caller_ids);
        free(pair->receive.caller_ids);
        free(pair);
    }
    pthread_mutex_unlock(&shim_lock);
    return REAL(ibv_destroy_qp, "IBVERBS_1.1")(qp);
}

__attribute__((destructor)) static void conclude_at_exit(void)
{
    /* In a forked child the lock may belong to a thread that is not there. */
    if (pthread_mutex_trylock(&shim_lock))
        return;
    for (struct pair *pair = pairs; pair; pair = pair->next)
        if (pair->creator == getpid())
            conclude(pair);
    pthread_mutex_unlock(&shim_lock);
}
