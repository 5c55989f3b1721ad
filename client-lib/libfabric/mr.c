#include "client-lib/libfabric/mr.h"

#include <sys/random.h>

#define RMA_ACCESS (FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE)

struct mr *mr_find(const struct domain *domain, uint64_t key)
{
    struct mr *mr;
    HASH_FIND(hh, domain->mrs, &key, sizeof(key), mr);
    return mr;
}

/* Once the release has returned, no peer touches the memory. */
static void mr_free(struct mr *mr)
{
    if (mr->region)
        gpurdma_release(mr->region);
    free(mr);
}

static int mr_close(struct fid *fid)
{
    struct mr *mr = container_of(fid, struct mr, fid.fid);
    struct domain *domain = mr->domain;
    domain_lock(domain);
    for (bool more = true; mr->users && more;) { /* they may have ended unnoticed */
        domain_unlock(domain);
        more = domain_progress(domain);
        domain_lock(domain);
    }
    bool busy = mr->users;
    if (!busy && mr->remote_access)
        HASH_DELETE(hh, domain->mrs, mr);
    domain_unlock(domain);
    if (busy)
        return refuse(-FI_EBUSY, "a read or a write is using the region; wait for it first");
    mr_free(mr);
    return domain_leave(domain, NULL);
}

static int mr_control(struct fid *fid, int command, void *argument)
{
    (void)fid, (void)argument;
    return command == FI_ENABLE ? 0 : -FI_ENOSYS;
}

static int add_key(struct mr *mr)
{
    struct domain *domain = mr->domain;
    if (mr_find(domain, mr->fid.key))
        return refuse(-FI_ENOKEY, "another region has the requested key; choose another");
    HASH_ADD(hh, domain->mrs, fid.key, sizeof(mr->fid.key), mr);
    return mr->hh.tbl ? 0 : -FI_ENOMEM;
}

static int set_up(struct mr *mr, uint64_t access)
{
    struct domain *domain = mr->domain;
    int status = 0;
    if ((access & RMA_ACCESS) && mr->size)
        status = gpurdma_register(domain->client, mr->address, mr->size, 0, &mr->region);
    if (status == 0 && mr->region && mr->remote_access)
        status = gpurdma_share(mr->region, mr->remote_access, mr->token);
    if (status < 0 || !mr->remote_access)
        return fabric_failure(status);
    if (domain->own_keys && getrandom(&mr->fid.key, sizeof(mr->fid.key), 0) < 0)
        return -errno;
    domain_lock(domain);
    status = add_key(mr);
    domain_unlock(domain);
    return status;
}

/* The library finds out for itself where the memory is. */
static int mr_regattr(struct fid *fid, const struct fi_mr_attr *attr, uint64_t flags, struct fid_mr **opened)
{
    static struct fi_ops fid_ops = FID_OPS(mr_close, NOT_OFFERED, mr_control);
    struct domain *domain = container_of(fid, struct domain, fid.fid);
    if (!attr || attr->iov_count > 1 || attr->offset)
        return refuse(-FI_EINVAL, "a region is one range of memory, with an offset of 0");
    if (flags & ~(FI_HMEM_DEVICE_ONLY | FI_HMEM_HOST_ALLOC))
        return -FI_EBADFLAGS;
    if (domain->hmem && attr->iface != FI_HMEM_SYSTEM && attr->iface != FI_HMEM_CUDA)
        return refuse(-FI_ENOSYS, "only host and CUDA memory can be registered");
    struct mr *mr = calloc(1, sizeof(*mr));
    if (!mr)
        return -FI_ENOMEM;
    mr->fid = (struct fid_mr){{FI_CLASS_MR, attr->context, &fid_ops}, mr, attr->requested_key};
    mr->domain = domain;
    if (attr->iov_count) {
        mr->address = attr->mr_iov->iov_base;
        mr->size = attr->mr_iov->iov_len;
    }
    mr->remote_access = (attr->access & FI_REMOTE_READ ? GPURDMA_READ : 0) |
                        (attr->access & FI_REMOTE_WRITE ? GPURDMA_WRITE : 0);
    int status = set_up(mr, attr->access);
    if (status < 0) {
        mr_free(mr);
        return status;
    }
    domain_join(domain);
    *opened = &mr->fid;
    return 0;
}

static int mr_regv(struct fid *fid, const struct iovec *iov, size_t count, uint64_t access, uint64_t offset,
                   uint64_t key, uint64_t flags, struct fid_mr **opened, void *context)
{
    const struct fi_mr_attr attr = {.mr_iov = iov,
                                    .iov_count = count,
                                    .access = access,
                                    .offset = offset,
                                    .requested_key = key,
                                    .context = context};
    return mr_regattr(fid, &attr, flags, opened);
}

static int mr_reg(struct fid *fid, const void *buffer, size_t bytes, uint64_t access, uint64_t offset,
                  uint64_t key, uint64_t flags, struct fid_mr **opened, void *context)
{
    return mr_regv(fid, &(struct iovec){(void *)buffer, bytes}, 1, access, offset, key, flags, opened,
                   context);
}

struct fi_ops_mr mr_ops = {sizeof(mr_ops), mr_reg, mr_regv, mr_regattr};
