/* The forms of fi_rma. */
#include "client-lib/libfabric/rma.h"

static ssize_t rma_read(struct fid_ep *ep, void *buffer, size_t bytes, void *desc, fi_addr_t peer,
                        uint64_t address, uint64_t key, void *context)
{
    const struct fi_msg_rma message = {.msg_iov = &(struct iovec){buffer, bytes},
                                       .iov_count = 1,
                                       .desc = &desc,
                                       .context = context,
                                       .addr = peer,
                                       .rma_iov = &(struct fi_rma_iov){address, bytes, key},
                                       .rma_iov_count = 1};
    return rma_start(endpoint_of(ep), READING, &message, endpoint_of(ep)->tx.op_flags);
}

static ssize_t rma_readv(struct fid_ep *ep, const struct iovec *iov, void **descs, size_t count,
                         fi_addr_t peer, uint64_t address, uint64_t key, void *context)
{
    const struct fi_msg_rma message = {.msg_iov = iov,
                                       .desc = descs,
                                       .iov_count = count,
                                       .context = context,
                                       .addr = peer,
                                       .rma_iov = &(struct fi_rma_iov){address, SIZE_MAX, key},
                                       .rma_iov_count = 1};
    return rma_start(endpoint_of(ep), READING, &message, endpoint_of(ep)->tx.op_flags);
}

static ssize_t rma_readmsg(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags)
{
    return rma_start(endpoint_of(ep), READING, message, flags);
}

static ssize_t rma_write(struct fid_ep *ep, const void *buffer, size_t bytes, void *desc, fi_addr_t peer,
                         uint64_t address, uint64_t key, void *context)
{
    const struct fi_msg_rma message = {.msg_iov = &(struct iovec){(void *)buffer, bytes},
                                       .iov_count = 1,
                                       .desc = &desc,
                                       .context = context,
                                       .addr = peer,
                                       .rma_iov = &(struct fi_rma_iov){address, bytes, key},
                                       .rma_iov_count = 1};
    return rma_start(endpoint_of(ep), WRITING, &message, endpoint_of(ep)->tx.op_flags);
}

static ssize_t rma_writev(struct fid_ep *ep, const struct iovec *iov, void **descs, size_t count,
                          fi_addr_t peer, uint64_t address, uint64_t key, void *context)
{
    const struct fi_msg_rma message = {.msg_iov = iov,
                                       .desc = descs,
                                       .iov_count = count,
                                       .context = context,
                                       .addr = peer,
                                       .rma_iov = &(struct fi_rma_iov){address, SIZE_MAX, key},
                                       .rma_iov_count = 1};
    return rma_start(endpoint_of(ep), WRITING, &message, endpoint_of(ep)->tx.op_flags);
}

static ssize_t rma_writemsg(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags)
{
    return rma_start(endpoint_of(ep), WRITING, message, flags);
}

static ssize_t rma_inject(struct fid_ep *ep, const void *buffer, size_t bytes, fi_addr_t peer,
                          uint64_t address, uint64_t key)
{
    const struct fi_msg_rma message = {.msg_iov = &(struct iovec){(void *)buffer, bytes},
                                       .iov_count = 1,
                                       .addr = peer,
                                       .rma_iov = &(struct fi_rma_iov){address, bytes, key},
                                       .rma_iov_count = 1};
    return rma_start(endpoint_of(ep), WRITING, &message, INJECTION);
}

static ssize_t rma_writedata(struct fid_ep *ep, const void *buffer, size_t bytes, void *desc, uint64_t data,
                             fi_addr_t peer, uint64_t address, uint64_t key, void *context)
{
    const struct fi_msg_rma message = {.msg_iov = &(struct iovec){(void *)buffer, bytes},
                                       .iov_count = 1,
                                       .desc = &desc,
                                       .context = context,
                                       .data = data,
                                       .addr = peer,
                                       .rma_iov = &(struct fi_rma_iov){address, bytes, key},
                                       .rma_iov_count = 1};
    return rma_start(endpoint_of(ep), WRITING, &message, endpoint_of(ep)->tx.op_flags | FI_REMOTE_CQ_DATA);
}

static ssize_t rma_injectdata(struct fid_ep *ep, const void *buffer, size_t bytes, uint64_t data,
                              fi_addr_t peer, uint64_t address, uint64_t key)
{
    const struct fi_msg_rma message = {.msg_iov = &(struct iovec){(void *)buffer, bytes},
                                       .iov_count = 1,
                                       .data = data,
                                       .addr = peer,
                                       .rma_iov = &(struct fi_rma_iov){address, bytes, key},
                                       .rma_iov_count = 1};
    return rma_start(endpoint_of(ep), WRITING, &message, INJECTION | FI_REMOTE_CQ_DATA);
}

struct fi_ops_rma rma_ops = {
    .size = sizeof(rma_ops),
    .read = rma_read,
    .readv = rma_readv,
    .readmsg = rma_readmsg,
    .write = rma_write,
    .writev = rma_writev,
    .writemsg = rma_writemsg,
    .inject = rma_inject,
    .writedata = rma_writedata,
    .injectdata = rma_injectdata,
};
