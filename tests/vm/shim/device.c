/* Takes over each context's inline operations, and lowers the limits that the device reports. */
#include "tests/vm/shim/shim.h"

#include <stdio.h>
#include <stdlib.h>

pthread_mutex_t shim_lock = PTHREAD_MUTEX_INITIALIZER;
struct ibv_context_ops provider;
static struct verbs_context extended_provider;

uint64_t lowered(const char *variable, uint64_t ceiling)
{
    const char *text = getenv(variable);
    if (!text || !*text)
        return ceiling;
    char *end;
    uint64_t value = strtoull(text, &end, 10);
    if (*end || *text == '-') {
        violation("%s must be a plain decimal number", variable);
        abort();
    }
    return value < ceiling ? value : ceiling;
}

static void lower_device(struct ibv_device_attr *device)
{
    device->max_mr_size = lowered("VERBS_SHIM_MAX_MR", device->max_mr_size);
    device->max_qp_wr = lowered("VERBS_SHIM_MAX_QP_WR", device->max_qp_wr);
    device->max_sge = lowered("VERBS_SHIM_MAX_SGE", device->max_sge);
    device->max_sge_rd = lowered("VERBS_SHIM_MAX_SGE", device->max_sge_rd);
}

EXPORT int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
    int error = REAL(ibv_query_device, "IBVERBS_1.1")(context, device_attr);
    if (!error)
        lower_device(device_attr);
    return error;
}

static int query_device_ex(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
                           struct ibv_device_attr_ex *device, size_t size)
{
    int error = extended_provider.query_device_ex(context, input, device, size);
    if (!error)
        lower_device(&device->orig_attr);
    return error;
}

static int query_port(struct ibv_context *context, uint8_t number, struct ibv_port_attr *port, size_t size)
{
    int error = extended_provider.query_port(context, number, port, size);
    if (!error)
        port->max_msg_sz = lowered("VERBS_SHIM_MAX_MSG", port->max_msg_sz);
    return error;
}

/* Every device of a guest is rxe, so one copy of the provider's operations serves them all. */
EXPORT struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct ibv_context *context = REAL(ibv_open_device, "IBVERBS_1.1")(device);
    struct verbs_context *extended = context ? verbs_get_ctx(context) : NULL;
    if (!extended)
        return context;

    pthread_mutex_lock(&shim_lock);
    if (!provider.post_send) {
        provider = context->ops;
        extended_provider = *extended;
    }
    pthread_mutex_unlock(&shim_lock);

    if (getenv("VERBS_SHIM_IWARP"))
        context->device->transport_type = IBV_TRANSPORT_IWARP;
    context->ops.post_send = shim_post_send;
    context->ops.post_recv = shim_post_recv;
    context->ops.poll_cq = shim_poll_cq;
    extended->query_port = query_port;
    extended->query_device_ex = query_device_ex;
    return context;
}
