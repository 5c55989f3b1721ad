#include "client-lib/libfabric/domain.h"

#include "client-lib/libfabric/endpoint.h"
#include "client-lib/libfabric/mr.h"

void domain_join(struct domain *domain)
{
    domain_lock(domain);
    domain->users++;
    domain_unlock(domain);
}

int domain_leave(struct domain *domain, const unsigned *object_users)
{
    domain_lock(domain);
    bool busy = object_users && *object_users;
    domain->users -= !busy;
    domain_unlock(domain);
    return busy ? refuse(-FI_EBUSY, "the object is in use; close the endpoints that are bound to it first")
                : 0;
}

static int domain_close(struct fid *fid)
{
    struct domain *domain = container_of(fid, struct domain, fid.fid);
    if (domain->users)
        return refuse(-FI_EBUSY, "the domain is in use; close its endpoints, queues and regions first");
    service_stop(domain);
    gpurdma_close(domain->client);
    ops_free_spare(domain);
    pthread_mutex_destroy(&domain->lock);
    __atomic_fetch_sub(&domain->fabric->users, 1, __ATOMIC_RELEASE);
    free(domain);
    return 0;
}

static int domain_bind(struct fid *fid, struct fid *other, uint64_t flags)
{
    (void)fid;
    if (other->fclass != FI_CLASS_EQ)
        return -FI_EINVAL;
    return flags & FI_REG_MR ? refuse(-FI_ENOSYS, "registration is synchronous; leave out FI_REG_MR") : 0;
}

int domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **opened, void *context)
{
    static struct fi_ops fid_ops = FID_OPS(domain_close, domain_bind, NOT_OFFERED);
    static struct fi_ops_domain ops = {.size = sizeof(ops),
                                       .av_open = av_open,
                                       .cq_open = cq_open,
                                       .endpoint = endpoint_open,
                                       .scalable_ep = NOT_OFFERED,
                                       .cntr_open = counter_open,
                                       .poll_open = NOT_OFFERED,
                                       .stx_ctx = NOT_OFFERED,
                                       .srx_ctx = NOT_OFFERED,
                                       .query_atomic = NOT_OFFERED,
                                       .query_collective = NOT_OFFERED};
    if (!info || !info->domain_attr || info_obstacle(info))
        return refuse(-FI_EINVAL, "the fi_info is not this provider's; take one from fi_getinfo");
    struct domain *domain = calloc(1, sizeof(*domain));
    if (!domain)
        return -FI_ENOMEM;
    int status = fabric_failure(gpurdma_open(NULL, &domain->client));
    if (status < 0) {
        free(domain);
        return status;
    }
    domain->fid = (struct fid_domain){{FI_CLASS_DOMAIN, context, &fid_ops}, &ops, &mr_ops};
    domain->fabric = container_of(fabric, struct fabric, fid);
    domain->hmem = info->caps & FI_HMEM;
    domain->virtual_addresses = info->domain_attr->mr_mode & (FI_MR_BASIC | FI_MR_VIRT_ADDR);
    domain->own_keys = info->domain_attr->mr_mode & (FI_MR_BASIC | FI_MR_PROV_KEY);
    domain->manual_progress = info->domain_attr->data_progress == FI_PROGRESS_MANUAL;
    domain->queue = gpurdma_default_queue(domain->client);
    pthread_mutex_init(&domain->lock, NULL);
    list_init(&domain->spare_ops);
    __atomic_fetch_add(&domain->fabric->users, 1, __ATOMIC_RELAXED);
    *opened = &domain->fid;
    return 0;
}
