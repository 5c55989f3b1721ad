#include "client-lib/libfabric/endpoint.h"

#include "client-lib/libfabric/keys.h"
#include "client-lib/libfabric/messages.h"
#include "client-lib/libfabric/rma.h"

#define FLUSH_TIME (5 * SECOND)
#define DEFAULT_MIN_MULTI_RECV 64

int endpoint_peer(struct endpoint *endpoint, fi_addr_t address, gpurdma_peer *peer)
{
    struct av_entry *entry = av_at(endpoint->av, address);
    if (unlikely(!entry))
        return refuse(-FI_EINVAL, "the address is not in the address vector; insert it with fi_av_insert");
    if (unlikely(entry->user != endpoint->av_serial)) {
        int status = gpurdma_peer_of(endpoint->inner, &entry->address, &entry->peer);
        if (status < 0)
            return fabric_failure(status);
        entry->user = endpoint->av_serial;
    }
    *peer = entry->peer;
    return 0;
}

fi_addr_t endpoint_source(struct endpoint *endpoint, gpurdma_peer peer)
{
    struct gpurdma_address address;
    if (!(endpoint->caps & FI_SOURCE) || endpoint->closing || peer == GPURDMA_ANY_PEER ||
        gpurdma_peer_address(endpoint->inner, peer, &address) < 0)
        return FI_ADDR_NOTAVAIL;
    return av_find(endpoint->av, &address);
}

int endpoint_enter(struct endpoint *endpoint, const struct iovec *iov, size_t count, uint64_t unknown_flags)
{
    if (unlikely(!endpoint->enabled))
        return refuse(-FI_EOPBADSTATE, "the endpoint is not enabled; call fi_enable first");
    if (unlikely(count > IOV_LIMIT || (count && !iov)))
        return refuse(-FI_EINVAL, "the vector of buffers is missing, or longer than iov_limit");
    if (unlikely(unknown_flags))
        return refuse(-FI_EBADFLAGS, "this call does not take some of its flags");
    domain_lock(endpoint->domain);
    return 0;
}

ssize_t endpoint_leave(struct endpoint *endpoint, int status)
{
    domain_unlock(endpoint->domain);
    if (unlikely(status == -FI_EAGAIN))
        domain_progress(endpoint->domain);
    return status;
}

/* Only the library knows how to read GPU memory, so the endpoint sends the bytes to itself. */
static int gather_by_message(struct endpoint *endpoint, void *to, const struct iovec *iov, size_t count,
                             size_t bytes)
{
    gpurdma_client *client = endpoint->domain->client;
    struct gpurdma_range ranges[IOV_LIMIT];
    iov_to_ranges(ranges, iov, count);
    int status = endpoint->domain->own_queue ? 0 : gpurdma_queue_open(client, &endpoint->domain->own_queue);
    const struct gpurdma_copy_opts opts = op_opts(NULL, TOPIC_SELF, endpoint->domain->own_queue);
    gpurdma_request receive = 0, send = 0;
    if (status == 0)
        status = gpurdma_recv(endpoint->inner, endpoint->self, 0, 0, to, bytes, &opts, &receive);
    if (status < 0)
        return fabric_failure(status);
    status = gpurdma_sendv(endpoint->inner, endpoint->self, 0, ranges, count, &opts, &send);
    if (status == 0)
        status = gpurdma_wait(client, send, -1);
    if (status == 0)
        return fabric_failure(gpurdma_wait(client, receive, -1));
    status = fabric_failure(status);
    gpurdma_cancel(client, receive);
    gpurdma_wait(client, receive, -1);
    return status;
}

int endpoint_gather(struct endpoint *endpoint, void *to, const struct iovec *iov, size_t count, size_t bytes)
{
    if ((endpoint->caps & FI_HMEM) && bytes)
        return gather_by_message(endpoint, to, iov, count, bytes);
    uint8_t *next = to;
    for (size_t i = 0; i < count; i++)
        if (iov[i].iov_len)
            next = mempcpy(next, iov[i].iov_base, iov[i].iov_len);
    return 0;
}

static int bind_av(struct endpoint *endpoint, struct av *av)
{
    if (endpoint->av || av->domain != endpoint->domain)
        return -FI_EINVAL;
    endpoint->av = av;
    endpoint->av_serial = ++av->last_user;
    av->users++;
    list_append(&av->endpoints, &endpoint->in_av);
    return 0;
}

static void bind_side(struct side *side, struct cq *cq, uint64_t flags)
{
    side->cq = cq;
    side->selective = flags & FI_SELECTIVE_COMPLETION;
    cq->users++;
}

static int bind_cq(struct endpoint *endpoint, struct cq *cq, uint64_t flags)
{
    if (!(flags & (FI_SEND | FI_RECV)) || (flags & ~(FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION)))
        return -FI_EBADFLAGS;
    if (cq->domain != endpoint->domain || ((flags & FI_SEND) && endpoint->tx.cq) ||
        ((flags & FI_RECV) && endpoint->rx.cq))
        return -FI_EINVAL;
    if (flags & FI_SEND)
        bind_side(&endpoint->tx, cq, flags);
    if (flags & FI_RECV)
        bind_side(&endpoint->rx, cq, flags);
    return 0;
}

static int bind_counter(struct endpoint *endpoint, struct counter *counter, uint64_t flags)
{
    static const uint64_t bits[DIRECTIONS] = {FI_SEND, FI_RECV, FI_READ, FI_WRITE};
    if (flags & ~(FI_SEND | FI_RECV | FI_READ | FI_WRITE))
        return refuse(-FI_EBADFLAGS,
                      "counters count local operations only, since FI_RMA_EVENT is not offered");
    for (size_t i = 0; i < DIRECTIONS; i++)
        if (counter->domain != endpoint->domain || ((flags & bits[i]) && endpoint->counters[i]))
            return -FI_EINVAL;
    for (size_t i = 0; i < DIRECTIONS; i++) {
        if (flags & bits[i]) {
            endpoint->counters[i] = counter;
            counter->users++;
        }
    }
    return 0;
}

static int bind_object(struct endpoint *endpoint, struct fid *other, uint64_t flags)
{
    switch (other->fclass) {
    case FI_CLASS_AV:
        return bind_av(endpoint, container_of(other, struct av, fid.fid));
    case FI_CLASS_CQ:
        return bind_cq(endpoint, container_of(other, struct cq, fid.fid), flags);
    case FI_CLASS_CNTR:
        return bind_counter(endpoint, container_of(other, struct counter, fid.fid), flags);
    case FI_CLASS_EQ:
        return 0;
    default:
        return -FI_ENOSYS;
    }
}

static int endpoint_bind(struct fid *fid, struct fid *other, uint64_t flags)
{
    struct endpoint *endpoint = container_of(fid, struct endpoint, fid.fid);
    domain_lock(endpoint->domain);
    int status = endpoint->enabled ? -FI_EOPBADSTATE
                 : other           ? bind_object(endpoint, other, flags)
                                   : -FI_EINVAL;
    domain_unlock(endpoint->domain);
    return status;
}

static int enable(struct endpoint *endpoint)
{
    if (endpoint->enabled)
        return 0;
    if (!endpoint->av)
        return refuse(-FI_ENOAV, "the endpoint has no address vector; bind one first");
    if (((endpoint->caps & FI_SEND) && !endpoint->tx.cq && !endpoint->counters[SENDING]) ||
        ((endpoint->caps & FI_RECV) && !endpoint->rx.cq && !endpoint->counters[RECEIVING]))
        return refuse(-FI_ENOCQ, "the endpoint lacks a completion queue or a counter; bind one each way");
    int status = endpoint->caps & FI_RMA ? keys_serve(endpoint) : 0;
    if (status == 0 && (endpoint->caps & FI_RMA))
        status = notices_serve(endpoint);
    endpoint->enabled = status == 0;
    return status;
}

static int control_op_flags(struct endpoint *endpoint, int command, uint64_t *flags)
{
    uint64_t way = *flags & (FI_TRANSMIT | FI_RECV);
    if (way != FI_TRANSMIT && way != FI_RECV)
        return -FI_EINVAL;
    struct side *side = way == FI_RECV ? &endpoint->rx : &endpoint->tx;
    if (command == FI_GETOPSFLAG)
        *flags = side->op_flags;
    else if (*flags & ~way & ~(way == FI_RECV ? RX_OP_FLAGS : TX_OP_FLAGS))
        return -FI_EBADFLAGS;
    else
        side->op_flags = *flags & ~way;
    return 0;
}

static int endpoint_control(struct fid *fid, int command, void *argument)
{
    struct endpoint *endpoint = container_of(fid, struct endpoint, fid.fid);
    int status = -FI_ENOSYS;
    domain_lock(endpoint->domain);
    if (command == FI_ENABLE)
        status = enable(endpoint);
    else if (command == FI_GETOPSFLAG || command == FI_SETOPSFLAG)
        status = control_op_flags(endpoint, command, argument);
    domain_unlock(endpoint->domain);
    return status;
}

/* Only receives can be cancelled. One that has its message already goes on. */
static ssize_t endpoint_cancel(fid_t fid, void *context)
{
    struct endpoint *endpoint = container_of(fid, struct endpoint, fid.fid);
    domain_lock(endpoint->domain);
    list_for_each (struct op, op, &endpoint->ops, link) {
        if (context && op->entry.op_context == context && op->direction == RECEIVING) {
            receive_cancel(op);
            break;
        }
    }
    domain_unlock(endpoint->domain);
    return 0;
}

static int endpoint_getopt(fid_t fid, int level, int name, void *value, size_t *size)
{
    struct endpoint *endpoint = container_of(fid, struct endpoint, fid.fid);
    static const int p2p = FI_HMEM_P2P_ENABLED;
    bool multi = name == FI_OPT_MIN_MULTI_RECV;
    if (level != FI_OPT_ENDPOINT || (!multi && name != FI_OPT_FI_HMEM_P2P))
        return -FI_ENOPROTOOPT;
    size_t room = *size;
    *size = multi ? sizeof(endpoint->min_multi_recv) : sizeof(p2p);
    if (room < *size)
        return -FI_ETOOSMALL;
    memcpy(value, multi ? (const void *)&endpoint->min_multi_recv : &p2p, *size);
    return 0;
}

/* The planner chooses the way to GPU memory, so it can be neither demanded nor forbidden. */
static int endpoint_setopt(fid_t fid, int level, int name, const void *value, size_t size)
{
    struct endpoint *endpoint = container_of(fid, struct endpoint, fid.fid);
    if (level != FI_OPT_ENDPOINT || (name != FI_OPT_MIN_MULTI_RECV && name != FI_OPT_FI_HMEM_P2P))
        return -FI_ENOPROTOOPT;
    if (size != (name == FI_OPT_MIN_MULTI_RECV ? sizeof(size_t) : sizeof(int)))
        return -FI_EINVAL;
    if (name == FI_OPT_FI_HMEM_P2P) {
        int wanted = *(const int *)value;
        return wanted == FI_HMEM_P2P_ENABLED || wanted == FI_HMEM_P2P_PREFERRED ? 0 : -FI_EOPNOTSUPP;
    }
    domain_lock(endpoint->domain);
    endpoint->min_multi_recv = *(const size_t *)value;
    domain_unlock(endpoint->domain);
    return 0;
}

static int endpoint_getname(fid_t fid, void *name, size_t *size)
{
    struct gpurdma_address address;
    int status = gpurdma_endpoint_address(container_of(fid, struct endpoint, fid.fid)->inner, &address);
    if (status < 0)
        return fabric_failure(status);
    size_t room = *size;
    if (room)
        memcpy(name, &address, MIN(room, sizeof(address)));
    *size = sizeof(address);
    return room < sizeof(address) ? -FI_ETOOSMALL : 0;
}

/* With the lock, which it gives up for a while. */
static void let_ops_end(struct domain *domain)
{
    domain_unlock(domain);
    if (!domain_progress(domain))
        nanosleep(&(struct timespec){.tv_nsec = 50 * MICROSECOND}, NULL);
    domain_lock(domain);
}

static void unbind_all(struct endpoint *endpoint)
{
    if (endpoint->av)
        endpoint->av->users--;
    if (endpoint->tx.cq)
        endpoint->tx.cq->users--;
    if (endpoint->rx.cq)
        endpoint->rx.cq->users--;
    for (size_t i = 0; i < DIRECTIONS; i++)
        if (endpoint->counters[i])
            endpoint->counters[i]->users--;
}

/* Operations are dropped without a completion, but injected ones, which nobody can wait for, get some time.
 */
static int endpoint_close(struct fid *fid)
{
    struct endpoint *endpoint = container_of(fid, struct endpoint, fid.fid);
    struct domain *domain = endpoint->domain;
    domain_lock(domain);
    for (uint64_t limit = clock_now() + FLUSH_TIME; endpoint->injections && clock_now() < limit;)
        let_ops_end(domain);
    endpoint->closing = true;
    list_remove(&endpoint->in_av);
    if (endpoint->rx.cq)
        cq_forget(endpoint->rx.cq, endpoint);
    list_for_each (struct op, op, &endpoint->ops, link)
        if (op->request)
            gpurdma_cancel(domain->client, op->request);
    domain_unlock(domain);
    gpurdma_endpoint_close(endpoint->inner);

    domain_lock(domain);
    while (!list_empty(&endpoint->ops))
        let_ops_end(domain);
    keys_forget(endpoint);
    unbind_all(endpoint);
    domain->users--;
    domain_unlock(domain);
    free(endpoint);
    return 0;
}

static int open_inner(struct endpoint *endpoint)
{
    struct gpurdma_address address;
    int status = gpurdma_endpoint_open(endpoint->domain->client, NULL, &endpoint->inner);
    if (status < 0)
        return fabric_failure(status);
    status = gpurdma_endpoint_address(endpoint->inner, &address);
    if (status == 0)
        status = gpurdma_peer_of(endpoint->inner, &address, &endpoint->self);
    if ((status = fabric_failure(status)) < 0)
        gpurdma_endpoint_close(endpoint->inner);
    return status;
}

int endpoint_open(struct fid_domain *domain, struct fi_info *info, struct fid_ep **opened, void *context)
{
    static struct fi_ops fid_ops = FID_OPS(endpoint_close, endpoint_bind, endpoint_control);
    static struct fi_ops_ep ops = {sizeof(ops), endpoint_cancel, endpoint_getopt, endpoint_setopt,
                                   NOT_OFFERED, NOT_OFFERED,     NOT_OFFERED,     NOT_OFFERED};
    static struct fi_ops_cm cm = {sizeof(cm),  NOT_OFFERED, endpoint_getname, NOT_OFFERED, NOT_OFFERED,
                                  NOT_OFFERED, NOT_OFFERED, NOT_OFFERED,      NOT_OFFERED, NOT_OFFERED};
    if (!info || info_obstacle(info))
        return refuse(-FI_EINVAL, "the fi_info is not this provider's; take one from fi_getinfo");
    struct endpoint *endpoint = malloc(sizeof(*endpoint));
    if (!endpoint)
        return -FI_ENOMEM;
    *endpoint = (struct endpoint){.fid = {.fid = {FI_CLASS_EP, context, &fid_ops},
                                          .ops = &ops,
                                          .cm = &cm,
                                          .msg = &untagged_ops,
                                          .rma = &rma_ops,
                                          .tagged = &tagged_ops,
                                          .atomic = &no_atomics,
                                          .collective = &no_collectives},
                                  .domain = container_of(domain, struct domain, fid),
                                  .caps = info->caps,
                                  .tx.op_flags = info->tx_attr ? info->tx_attr->op_flags : 0,
                                  .rx.op_flags = info->rx_attr ? info->rx_attr->op_flags : 0,
                                  .min_multi_recv = DEFAULT_MIN_MULTI_RECV};
    list_init(&endpoint->ops);
    list_init(&endpoint->turns);
    list_init(&endpoint->in_av);
    int status = open_inner(endpoint);
    if (status < 0) {
        free(endpoint);
        return status;
    }
    domain_join(endpoint->domain);
    *opened = &endpoint->fid;
    return 0;
}
