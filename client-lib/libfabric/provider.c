/* The entry point, the fabric, and errors. */
#include "client-lib/libfabric/provider.h"

#include "client-lib/libfabric/cq.h"

ssize_t not_offered(void)
{
    return -FI_ENOSYS;
}

int fabric_error(int status)
{
    switch (-status) {
    case EMSGSIZE:
        return -FI_ETRUNC;
    case EOWNERDEAD:
        return -FI_ENOTCONN;
    case EPIPE:
        return -FI_ECONNABORTED;
    case EKEYREVOKED:
        return -FI_EKEYREJECTED;
    case ERANGE:
        return -FI_EACCES;
    case EBADMSG:
        return -FI_EINVAL;
    case EDQUOT:
        return -FI_ENOSPC;
    default:
        return status;
    }
}

int refuse(int error, const char *text)
{
    FI_WARN(&provider, FI_LOG_CORE, "%s\n", text);
    return error;
}

int fabric_failure(int status)
{
    return status >= 0 || status == -EAGAIN ? status : refuse(fabric_error(status), gpurdma_last_error());
}

static int fabric_close(struct fid *fid)
{
    struct fabric *fabric = container_of(fid, struct fabric, fid.fid);
    if (__atomic_load_n(&fabric->users, __ATOMIC_ACQUIRE))
        return refuse(-FI_EBUSY, "the fabric is in use; close its domains and event queues first");
    free(fabric);
    return 0;
}

static int fabric_trywait(struct fid_fabric *fabric, struct fid **fids, int count)
{
    (void)fabric;
    int status = 0;
    for (int i = 0; i < count && status == 0; i++)
        status = fids[i]->fclass == FI_CLASS_CQ ? cq_trywait(fids[i]) : -FI_EINVAL;
    return status;
}

static int fabric_open(struct fi_fabric_attr *attr, struct fid_fabric **opened, void *context)
{
    static struct fi_ops fid_ops = FID_OPS(fabric_close, NOT_OFFERED, NOT_OFFERED);
    static struct fi_ops_fabric ops = {.size = sizeof(ops),
                                       .domain = domain_open,
                                       .passive_ep = NOT_OFFERED,
                                       .eq_open = eq_open,
                                       .wait_open = NOT_OFFERED,
                                       .trywait = fabric_trywait};
    if (attr->name && strcmp(attr->name, PROVIDER_NAME) != 0)
        return -FI_ENODATA;
    struct fabric *fabric = calloc(1, sizeof(*fabric));
    if (!fabric)
        return -FI_ENOMEM;
    fabric->fid = (struct fid_fabric){{FI_CLASS_FABRIC, context, &fid_ops}, &ops, attr->api_version};
    *opened = &fabric->fid;
    return 0;
}

struct fi_provider provider = {
    .version = FI_VERSION(0, 1),
    .fi_version = FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION),
    .name = PROVIDER_NAME,
    .getinfo = info_get,
    .fabric = fabric_open,
};

FI_EXT_INI;
FI_EXT_INI
{
    return &provider;
}
