/* Stopping and destroying: in which order, on which thread, and how long it may take. */
#include "tests/vm/shim/shim.h"

#include <errno.h>
#include <fcntl.h>
#include <rdma/rdma_cma.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <unistd.h>
#include <utlist.h>

static bool thread_is(const char *prefix)
{
    static __thread char name[16];
    if (!*name)
        prctl(PR_GET_NAME, name);
    return strncmp(name, prefix, strlen(prefix)) == 0;
}

bool on_rail_thread(void)
{
    return thread_is("rail ");
}

void check_slow_call(const char *call)
{
    if (on_rail_thread() || thread_is("engine"))
        violation("%s, which can be slow, on a thread that moves data", call);
}

void wait_as_on_a_dead_port(const char *call)
{
    check_slow_call(call);
    if (thread_is("worker"))
        violation("%s, which can take a minute, on one of the workers that everybody needs", call);
    const char *path = getenv("VERBS_SHIM_HOLD");
    int fd = path ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (fd < 0)
        return;
    TEMP_FAILURE_RETRY(flock(fd, LOCK_SH));
    close(fd);
}

EXPORT int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
    bool resets = (attr_mask & IBV_QP_STATE) && attr->qp_state == IBV_QPS_RESET;
    bool stops = resets || ((attr_mask & IBV_QP_STATE) && attr->qp_state == IBV_QPS_ERR);
    if (stops && getenv("VERBS_SHIM_UNSTOPPABLE"))
        return ENOMEM;
    if (resets) {
        pthread_mutex_lock(&shim_lock);
        struct pair *pair = pair_of(qp);
        if (pair)
            pair->reset = true;
        pthread_mutex_unlock(&shim_lock);
    }
    return REAL(ibv_modify_qp, "IBVERBS_1.1")(qp, attr, attr_mask);
}

EXPORT int rdma_create_qp(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    int status = REAL(rdma_create_qp, "RDMACM_1.0")(id, pd, qp_init_attr);
    pthread_mutex_lock(&shim_lock);
    struct pair *pair = status ? NULL : pair_of(id->qp);
    if (pair)
        pair->id = id;
    pthread_mutex_unlock(&shim_lock);
    return status;
}

EXPORT int rdma_destroy_id(struct rdma_cm_id *id)
{
    struct pair *pair;
    pthread_mutex_lock(&shim_lock);
    LL_SEARCH_SCALAR(pairs, pair, id, id);
    if (pair) {
        violation("an rdma_cm id is destroyed before its queue pair");
        pair->id = NULL;
    }
    pthread_mutex_unlock(&shim_lock);
    if (id->verbs) /* else it has never been on a port */
        wait_as_on_a_dead_port("rdma_destroy_id");
    return REAL(rdma_destroy_id, "RDMACM_1.0")(id);
}
