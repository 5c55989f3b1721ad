/* The forms of fi_msg and fi_tagged. Their descriptors are not needed: the library takes any memory. */
#include "client-lib/libfabric/messages.h"

static ssize_t untagged_recv(struct fid_ep *ep, void *buffer, size_t bytes, void *desc, fi_addr_t from,
                             void *context)
{
    (void)desc;
    const struct fi_msg_tagged message = {
        .msg_iov = &(struct iovec){buffer, bytes}, .iov_count = 1, .addr = from, .context = context};
    return message_receive(endpoint_of(ep), TOPIC_UNTAGGED, &message, endpoint_of(ep)->rx.op_flags);
}

static ssize_t untagged_recvv(struct fid_ep *ep, const struct iovec *iov, void **descs, size_t count,
                              fi_addr_t from, void *context)
{
    const struct fi_msg_tagged message = {
        .msg_iov = iov, .desc = descs, .iov_count = count, .addr = from, .context = context};
    return message_receive(endpoint_of(ep), TOPIC_UNTAGGED, &message, endpoint_of(ep)->rx.op_flags);
}

static ssize_t untagged_recvmsg(struct fid_ep *ep, const struct fi_msg *given, uint64_t flags)
{
    const struct fi_msg_tagged message = {.msg_iov = given->msg_iov,
                                          .iov_count = given->iov_count,
                                          .addr = given->addr,
                                          .context = given->context,
                                          .data = given->data};
    return message_receive(endpoint_of(ep), TOPIC_UNTAGGED, &message, flags);
}

static ssize_t untagged_send(struct fid_ep *ep, const void *buffer, size_t bytes, void *desc, fi_addr_t to,
                             void *context)
{
    (void)desc;
    const struct fi_msg_tagged message = {
        .msg_iov = &(struct iovec){(void *)buffer, bytes}, .iov_count = 1, .addr = to, .context = context};
    return message_send(endpoint_of(ep), TOPIC_UNTAGGED, &message, endpoint_of(ep)->tx.op_flags);
}

static ssize_t untagged_sendv(struct fid_ep *ep, const struct iovec *iov, void **descs, size_t count,
                              fi_addr_t to, void *context)
{
    const struct fi_msg_tagged message = {
        .msg_iov = iov, .desc = descs, .iov_count = count, .addr = to, .context = context};
    return message_send(endpoint_of(ep), TOPIC_UNTAGGED, &message, endpoint_of(ep)->tx.op_flags);
}

static ssize_t untagged_sendmsg(struct fid_ep *ep, const struct fi_msg *given, uint64_t flags)
{
    const struct fi_msg_tagged message = {.msg_iov = given->msg_iov,
                                          .iov_count = given->iov_count,
                                          .addr = given->addr,
                                          .context = given->context,
                                          .data = given->data};
    return message_send(endpoint_of(ep), TOPIC_UNTAGGED, &message, flags);
}

static ssize_t untagged_inject(struct fid_ep *ep, const void *buffer, size_t bytes, fi_addr_t to)
{
    const struct fi_msg_tagged message = {
        .msg_iov = &(struct iovec){(void *)buffer, bytes}, .iov_count = 1, .addr = to};
    return message_send(endpoint_of(ep), TOPIC_UNTAGGED, &message, INJECTION);
}

static ssize_t untagged_senddata(struct fid_ep *ep, const void *buffer, size_t bytes, void *desc,
                                 uint64_t data, fi_addr_t to, void *context)
{
    (void)desc;
    const struct fi_msg_tagged message = {.msg_iov = &(struct iovec){(void *)buffer, bytes},
                                          .iov_count = 1,
                                          .addr = to,
                                          .context = context,
                                          .data = data};
    return message_send(endpoint_of(ep), TOPIC_UNTAGGED, &message,
                        endpoint_of(ep)->tx.op_flags | FI_REMOTE_CQ_DATA);
}

static ssize_t untagged_injectdata(struct fid_ep *ep, const void *buffer, size_t bytes, uint64_t data,
                                   fi_addr_t to)
{
    const struct fi_msg_tagged message = {
        .msg_iov = &(struct iovec){(void *)buffer, bytes}, .iov_count = 1, .addr = to, .data = data};
    return message_send(endpoint_of(ep), TOPIC_UNTAGGED, &message, INJECTION | FI_REMOTE_CQ_DATA);
}

struct fi_ops_msg untagged_ops = {
    .size = sizeof(untagged_ops),
    .recv = untagged_recv,
    .recvv = untagged_recvv,
    .recvmsg = untagged_recvmsg,
    .send = untagged_send,
    .sendv = untagged_sendv,
    .sendmsg = untagged_sendmsg,
    .inject = untagged_inject,
    .senddata = untagged_senddata,
    .injectdata = untagged_injectdata,
};

static ssize_t tagged_recv(struct fid_ep *ep, void *buffer, size_t bytes, void *desc, fi_addr_t from,
                           uint64_t tag, uint64_t ignore, void *context)
{
    (void)desc;
    const struct fi_msg_tagged message = {.msg_iov = &(struct iovec){buffer, bytes},
                                          .iov_count = 1,
                                          .addr = from,
                                          .tag = tag,
                                          .ignore = ignore,
                                          .context = context};
    return message_receive(endpoint_of(ep), TOPIC_TAGGED, &message,
                           endpoint_of(ep)->rx.op_flags & ~FI_MULTI_RECV);
}

static ssize_t tagged_recvv(struct fid_ep *ep, const struct iovec *iov, void **descs, size_t count,
                            fi_addr_t from, uint64_t tag, uint64_t ignore, void *context)
{
    const struct fi_msg_tagged message = {.msg_iov = iov,
                                          .desc = descs,
                                          .iov_count = count,
                                          .addr = from,
                                          .tag = tag,
                                          .ignore = ignore,
                                          .context = context};
    return message_receive(endpoint_of(ep), TOPIC_TAGGED, &message,
                           endpoint_of(ep)->rx.op_flags & ~FI_MULTI_RECV);
}

static ssize_t tagged_recvmsg(struct fid_ep *ep, const struct fi_msg_tagged *message, uint64_t flags)
{
    return message_receive(endpoint_of(ep), TOPIC_TAGGED, message, flags);
}

static ssize_t tagged_send(struct fid_ep *ep, const void *buffer, size_t bytes, void *desc, fi_addr_t to,
                           uint64_t tag, void *context)
{
    (void)desc;
    const struct fi_msg_tagged message = {.msg_iov = &(struct iovec){(void *)buffer, bytes},
                                          .iov_count = 1,
                                          .addr = to,
                                          .tag = tag,
                                          .context = context};
    return message_send(endpoint_of(ep), TOPIC_TAGGED, &message, endpoint_of(ep)->tx.op_flags);
}

static ssize_t tagged_sendv(struct fid_ep *ep, const struct iovec *iov, void **descs, size_t count,
                            fi_addr_t to, uint64_t tag, void *context)
{
    const struct fi_msg_tagged message = {
        .msg_iov = iov, .desc = descs, .iov_count = count, .addr = to, .tag = tag, .context = context};
    return message_send(endpoint_of(ep), TOPIC_TAGGED, &message, endpoint_of(ep)->tx.op_flags);
}

static ssize_t tagged_sendmsg(struct fid_ep *ep, const struct fi_msg_tagged *message, uint64_t flags)
{
    return message_send(endpoint_of(ep), TOPIC_TAGGED, message, flags);
}

static ssize_t tagged_inject(struct fid_ep *ep, const void *buffer, size_t bytes, fi_addr_t to, uint64_t tag)
{
    const struct fi_msg_tagged message = {
        .msg_iov = &(struct iovec){(void *)buffer, bytes}, .iov_count = 1, .addr = to, .tag = tag};
    return message_send(endpoint_of(ep), TOPIC_TAGGED, &message, INJECTION);
}

static ssize_t tagged_senddata(struct fid_ep *ep, const void *buffer, size_t bytes, void *desc, uint64_t data,
                               fi_addr_t to, uint64_t tag, void *context)
{
    (void)desc;
    const struct fi_msg_tagged message = {.msg_iov = &(struct iovec){(void *)buffer, bytes},
                                          .iov_count = 1,
                                          .addr = to,
                                          .tag = tag,
                                          .context = context,
                                          .data = data};
    return message_send(endpoint_of(ep), TOPIC_TAGGED, &message,
                        endpoint_of(ep)->tx.op_flags | FI_REMOTE_CQ_DATA);
}

static ssize_t tagged_injectdata(struct fid_ep *ep, const void *buffer, size_t bytes, uint64_t data,
                                 fi_addr_t to, uint64_t tag)
{
    const struct fi_msg_tagged message = {.msg_iov = &(struct iovec){(void *)buffer, bytes},
                                          .iov_count = 1,
                                          .addr = to,
                                          .tag = tag,
                                          .data = data};
    return message_send(endpoint_of(ep), TOPIC_TAGGED, &message, INJECTION | FI_REMOTE_CQ_DATA);
}

struct fi_ops_tagged tagged_ops = {
    .size = sizeof(tagged_ops),
    .recv = tagged_recv,
    .recvv = tagged_recvv,
    .recvmsg = tagged_recvmsg,
    .send = tagged_send,
    .sendv = tagged_sendv,
    .sendmsg = tagged_sendmsg,
    .inject = tagged_inject,
    .senddata = tagged_senddata,
    .injectdata = tagged_injectdata,
};
