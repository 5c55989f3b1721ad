/* What the provider does not do. libfabric calls through these tables without looking. */
#include "client-lib/libfabric/provider.h"

#include <poll.h>
#include <rdma/fi_collective.h>

struct fi_ops_atomic no_atomics = {
    .size = sizeof(no_atomics),
    .write = NOT_OFFERED,
    .writev = NOT_OFFERED,
    .writemsg = NOT_OFFERED,
    .inject = NOT_OFFERED,
    .readwrite = NOT_OFFERED,
    .readwritev = NOT_OFFERED,
    .readwritemsg = NOT_OFFERED,
    .compwrite = NOT_OFFERED,
    .compwritev = NOT_OFFERED,
    .compwritemsg = NOT_OFFERED,
    .writevalid = NOT_OFFERED,
    .readwritevalid = NOT_OFFERED,
    .compwritevalid = NOT_OFFERED,
};

struct fi_ops_collective no_collectives = {
    .size = sizeof(no_collectives),
    .barrier = NOT_OFFERED,
    .broadcast = NOT_OFFERED,
    .alltoall = NOT_OFFERED,
    .allreduce = NOT_OFFERED,
    .allgather = NOT_OFFERED,
    .reduce_scatter = NOT_OFFERED,
    .reduce = NOT_OFFERED,
    .scatter = NOT_OFFERED,
    .gather = NOT_OFFERED,
    .msg = NOT_OFFERED,
    .barrier2 = NOT_OFFERED,
};

/* Programs open an event queue as a matter of course. It stays empty, since there are no connections and
 * every control call finishes before it returns. */
struct eq {
    struct fid_eq fid;
    struct fabric *fabric;
};

static int eq_close(struct fid *fid)
{
    struct eq *eq = container_of(fid, struct eq, fid.fid);
    __atomic_fetch_sub(&eq->fabric->users, 1, __ATOMIC_RELEASE);
    free(eq);
    return 0;
}

static ssize_t eq_sread(struct fid_eq *eq, uint32_t *event, void *buffer, size_t size, int timeout_ms,
                        uint64_t flags)
{
    (void)eq, (void)event, (void)buffer, (void)size, (void)flags;
    poll(NULL, 0, timeout_ms);
    return -FI_EAGAIN;
}

static ssize_t eq_read(struct fid_eq *eq, uint32_t *event, void *buffer, size_t size, uint64_t flags)
{
    (void)eq, (void)event, (void)buffer, (void)size, (void)flags;
    return -FI_EAGAIN;
}

static ssize_t eq_readerr(struct fid_eq *eq, struct fi_eq_err_entry *entry, uint64_t flags)
{
    (void)eq, (void)entry, (void)flags;
    return -FI_EAGAIN;
}

static const char *eq_strerror(struct fid_eq *eq, int error, const void *data, char *buffer, size_t size)
{
    (void)eq, (void)data;
    if (buffer && size)
        snprintf(buffer, size, "%s", fi_strerror(error));
    return fi_strerror(error);
}

int eq_open(struct fid_fabric *fabric, struct fi_eq_attr *attr, struct fid_eq **opened, void *context)
{
    static struct fi_ops fid_ops = FID_OPS(eq_close, NOT_OFFERED, NOT_OFFERED);
    static struct fi_ops_eq ops = {sizeof(ops), eq_read, eq_readerr, NOT_OFFERED, eq_sread, eq_strerror};
    if (attr &&
        ((attr->flags & FI_WRITE) || (attr->wait_obj != FI_WAIT_NONE && attr->wait_obj != FI_WAIT_UNSPEC)))
        return refuse(-FI_ENOSYS, "an event queue takes no events and has no wait object of a given kind");
    struct eq *eq = malloc(sizeof(*eq));
    if (!eq)
        return -FI_ENOMEM;
    *eq = (struct eq){{{FI_CLASS_EQ, context, &fid_ops}, &ops}, container_of(fabric, struct fabric, fid)};
    __atomic_fetch_add(&eq->fabric->users, 1, __ATOMIC_RELAXED);
    *opened = &eq->fid;
    return 0;
}
