/* Memory registration, of host memory and of the CUDA double's dma-bufs. */
#include "tests/cuda/dmabuf.h"
#include "tests/vm/shim/shim.h"

#include <stdlib.h>
#include <utlist.h>

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

enum {
    DMABUF_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                    IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_RELAXED_ORDERING
};

static struct region *regions;

const struct region *region_of_key(const struct ibv_pd *pd, uint32_t lkey)
{
    const struct region *region = regions;
    while (region && (region->mr->lkey != lkey || region->mr->pd != pd))
        region = region->next;
    return region;
}

bool is_dmabuf_address(uint64_t address)
{
    for (const struct region *region = regions; region; region = region->next)
        if (region->dmabuf_view && address - region->iova < region->mr->length)
            return true;
    return false;
}

static struct ibv_mr *refuse(int error)
{
    errno = error;
    return NULL;
}

static struct ibv_mr *register_region(struct ibv_pd *pd, void *address, size_t length, struct region about)
{
    check_slow_call("a registration");
    if (length > lowered("VERBS_SHIM_MAX_MR", UINT64_MAX))
        return refuse(EINVAL);
    about.mr = REAL(ibv_reg_mr_iova2, "IBVERBS_1.8")(pd, address, length, about.iova, about.access);
    if (!about.mr)
        return NULL;
    struct region *region = must_allocate(1, sizeof *region);
    *region = about;
    pthread_mutex_lock(&shim_lock);
    LL_PREPEND(regions, region);
    pthread_mutex_unlock(&shim_lock);
    return about.mr;
}

EXPORT struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                                       unsigned access)
{
    return register_region(pd, addr, length, (struct region){.iova = iova, .access = access});
}

EXPORT struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, int access)
{
    return register_region(pd, addr, length, (struct region){.iova = iova, .access = access});
}

EXPORT struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
    return register_region(pd, addr, length, (struct region){.iova = (uintptr_t)addr, .access = access});
}

EXPORT struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova,
                                        int fd, int access)
{
    if (getenv("VERBS_SHIM_NO_DMABUF"))
        return refuse(EOPNOTSUPP);
    if ((iova - offset) % getpagesize() || (access & ~DMABUF_ACCESS)) {
        violation(
            "a dma-buf's iova and offset differ within the page, or its access flags are not permitted");
        return refuse(EINVAL);
    }
    void *view;
    int error = double_dmabuf_map(fd, offset, length, &view);
    if (error)
        return refuse(-error);

    struct ibv_mr *mr = register_region(pd, view, length,
                                        (struct region){.iova = iova, .access = access, .dmabuf_view = view});
    if (!mr) {
        error = errno;
        double_dmabuf_unmap(view, length);
        return refuse(error);
    }
    mr->addr = (void *)offset; /* as in libibverbs: no address that the CPU could use */
    return mr;
}

static struct region *take_region(const struct ibv_mr *mr)
{
    pthread_mutex_lock(&shim_lock);
    struct region *region;
    LL_SEARCH_SCALAR(regions, region, mr, mr);
    if (region) {
        LL_DELETE(regions, region);
        for (struct pair *pair = pairs; pair; pair = pair->next)
            flush_settle(pair, region);
    }
    pthread_mutex_unlock(&shim_lock);
    return region;
}

EXPORT int ibv_dereg_mr(struct ibv_mr *mr)
{
    check_slow_call("ibv_dereg_mr");
    struct region *region = take_region(mr);
    if (!region) {
        violation("ibv_dereg_mr of something that is not registered");
        return EINVAL;
    }
    void *view = region->dmabuf_view;
    size_t length = mr->length;
    free(region);
    if (view)
        mr->addr = view;
    int error = REAL(ibv_dereg_mr, "IBVERBS_1.1")(mr);
    if (view)
        double_dmabuf_unmap(view, length);
    return error;
}
