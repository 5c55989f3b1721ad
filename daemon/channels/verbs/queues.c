#include "daemon/channels/verbs/queues.h"

#include <errno.h>
#include <event2/util.h>
#include <string.h>
#include <sys/mman.h>

#define INLINE_WISH 128

int queues_post_receive(const struct queues *queues, uint32_t buffer)
{
    struct ibv_sge piece = {(uintptr_t)queues->pinned->received + (size_t)buffer * SLOT_BYTES, SLOT_BYTES,
                            queues->mr->lkey};
    struct ibv_recv_wr request = {.wr_id = RECEIVE_ID | buffer, .sg_list = &piece, .num_sge = 1}, *bad;
    return -ibv_post_recv(queues->qp, &request, &bad);
}

static int make_pinned(struct queues *queues, const struct device *device)
{
    void *memory =
        mmap(NULL, sizeof(struct pinned), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return -errno;
    queues->pinned = memory;
    queues->mr = ibv_reg_mr(device->pd, memory, sizeof(struct pinned),
                            IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);
    return queues->mr ? 0 : -errno;
}

/* It has room for every request, since all of them complete when a connection fails. */
static int make_cq(struct queues *queues, const struct device *device, void *owner)
{
    queues->channel = ibv_create_comp_channel(device->context);
    if (!queues->channel || evutil_make_socket_nonblocking(queues->channel->fd))
        return -errno;
    queues->cq = ibv_create_cq(device->context, queues->depth + queues->receives, owner, queues->channel, 0);
    return queues->cq ? 0 : -errno;
}

/* No query tells how much a device can inline, so ask for less until it agrees. */
static int make_qp(struct queues *queues, const struct device *device, struct rdma_cm_id *id, void *owner)
{
    for (queues->max_inline = INLINE_WISH;; queues->max_inline = queues->max_inline / 32 * 16) {
        struct ibv_qp_init_attr wish = {.qp_context = owner,
                                        .send_cq = queues->cq,
                                        .recv_cq = queues->cq,
                                        .qp_type = IBV_QPT_RC,
                                        .cap = {.max_send_wr = queues->depth,
                                                .max_recv_wr = queues->receives,
                                                .max_send_sge = queues->sges,
                                                .max_recv_sge = 1,
                                                .max_inline_data = queues->max_inline}};
        if (rdma_create_qp(id, device->pd, &wish) == 0) {
            queues->qp = id->qp;
            return 0;
        }
        if (!queues->max_inline)
            return -errno;
    }
}

int queues_make(struct queues *queues, const struct device *device, struct rdma_cm_id *id, void *owner,
                struct failure *failure)
{
    int longest = MIN(device->limits.max_qp_wr, device->limits.max_cqe / 2);
    queues->depth = MIN(longest, SEND_DEPTH_MAX);
    queues->receives = MIN(longest, RECEIVES_MAX);
    queues->sges = MIN(device->limits.max_sge, SGES_MAX);

    int error = make_pinned(queues, device);
    if (error)
        return pin_failure(failure, device, sizeof(struct pinned), -error);
    error = make_cq(queues, device, owner);
    if (!error)
        error = make_qp(queues, device, id, owner);
    for (uint32_t i = 0; !error && i < queues->receives; i++)
        error = queues_post_receive(queues, i);
    if (error)
        return failure_set(failure, CAUSE_NIC_FAILED, "%s gives no queue pair: %s%s", device_name(device),
                           strerror(-error), error == -ENOMEM ? "; check LimitMEMLOCK=" : "");
    return 0;
}

void queues_free(struct queues *queues)
{
    if (queues->qp)
        ibv_destroy_qp(queues->qp);
    if (queues->cq)
        ibv_destroy_cq(queues->cq);
    if (queues->channel)
        ibv_destroy_comp_channel(queues->channel);
    if (queues->mr)
        ibv_dereg_mr(queues->mr);
    if (queues->pinned)
        munmap(queues->pinned, sizeof(struct pinned));
}
