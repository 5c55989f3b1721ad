#include "client-lib/libfabric/cq.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

static struct cq *cq_of(struct fid_cq *fid)
{
    return container_of(fid, struct cq, fid);
}

static void announce(struct cq *cq)
{
    if (list_empty(&cq->bell))
        return;
    bell_ring_all(&cq->bell);
    list_remove(&cq->watcher.link);
}

void cq_add(struct cq *cq, struct op *op)
{
    list_remove(&op->link);
    list_append(&cq->ops, &op->link);
    __atomic_store_n(&cq->has_ops, true, __ATOMIC_RELAXED);
    announce(cq);
}

void cq_forget(struct cq *cq, const struct endpoint *endpoint)
{
    list_for_each (struct op, op, &cq->ops, link)
        if (op->endpoint == endpoint)
            op->recycle = NULL;
}

static void consume(struct cq *cq, struct op *op)
{
    if (op->recycle)
        op->recycle(op);
    else
        op_free(cq->domain, op);
    __atomic_store_n(&cq->has_ops, !list_empty(&cq->ops), __ATOMIC_RELAXED);
}

/* Each format is a prefix of the tagged one. */
static ssize_t take(struct cq *cq, uint8_t *entries, size_t capacity, fi_addr_t *sources)
{
    size_t count = 0;
    struct op *op;
    while ((op = list_first(&cq->ops, struct op, link)) && !op->status && count < capacity) {
        memcpy(entries + count * cq->entry_bytes, &op->entry, cq->entry_bytes);
        if (sources)
            sources[count] = op->source;
        count++;
        consume(cq, op);
    }
    return count ? (ssize_t)count : !op ? -FI_EAGAIN : op->status ? -FI_EAVAIL : 0;
}

static ssize_t cq_readfrom(struct fid_cq *fid, void *entries, size_t capacity, fi_addr_t *sources)
{
    struct cq *cq = cq_of(fid);
    if (!capacity || !__atomic_load_n(&cq->has_ops, __ATOMIC_RELAXED))
        domain_progress(cq->domain);
    if (!__atomic_load_n(&cq->has_ops, __ATOMIC_RELAXED))
        return -FI_EAGAIN;
    domain_lock(cq->domain);
    ssize_t count = take(cq, entries, capacity, sources);
    domain_unlock(cq->domain);
    return count;
}

static ssize_t cq_read(struct fid_cq *fid, void *entries, size_t capacity)
{
    return cq_readfrom(fid, entries, capacity, NULL);
}

/* The error data is the cause and the remedy, as text. */
static void describe_error(const struct cq *cq, const struct op *op, struct fi_cq_err_entry *error)
{
    memcpy(error, &op->entry, sizeof(op->entry));
    error->olen = op->overflow;
    error->err = -fabric_error(op->status);
    error->prov_errno = -op->status;
    bool has_size = cq->domain->fabric->fid.api_version >= FI_VERSION(1, 5);
    if (has_size && error->err_data_size && error->err_data) {
        snprintf(error->err_data, error->err_data_size, "%s", op->cause);
        error->err_data_size = strlen(error->err_data) + 1;
        return;
    }
    error->err_data = (char *)op->cause;
    if (has_size)
        error->err_data_size = 0; /* so that an entry can be used again without being cleared */
}

static ssize_t cq_readerr(struct fid_cq *fid, struct fi_cq_err_entry *error, uint64_t flags)
{
    (void)flags;
    struct cq *cq = cq_of(fid);
    domain_lock(cq->domain);
    struct op *op = list_first(&cq->ops, struct op, link);
    bool failed = op && op->status;
    if (failed) {
        if (op->status != -ENOMSG && op->status != -ECANCELED)
            FI_WARN(&provider, FI_LOG_CQ, "%s\n", op->cause);
        describe_error(cq, op, error);
        consume(cq, op);
    }
    domain_unlock(cq->domain);
    return failed ? 1 : -FI_EAGAIN;
}

struct reading {
    struct cq *cq;
    void *entries;
    size_t capacity;
    fi_addr_t *sources;
    ssize_t result;
};

static bool try_reading(void *argument)
{
    struct reading *reading = argument;
    reading->result = take(reading->cq, reading->entries, reading->capacity, reading->sources);
    if (reading->result != -FI_EAGAIN)
        return true;
    bool signalled = reading->cq->signalled;
    reading->cq->signalled = false;
    return signalled;
}

/* A threshold is only a hint, and is not taken. */
static ssize_t cq_sreadfrom(struct fid_cq *fid, void *entries, size_t capacity, fi_addr_t *sources,
                            const void *condition, int timeout_ms)
{
    (void)condition;
    struct reading reading = {cq_of(fid), entries, capacity, sources, -FI_EAGAIN};
    int status = domain_wait(reading.cq->domain, &reading.cq->bell, timeout_ms, try_reading, &reading);
    return status == 0 || status == -FI_ETIMEDOUT ? reading.result : status;
}

static ssize_t cq_sread(struct fid_cq *fid, void *entries, size_t capacity, const void *condition,
                        int timeout_ms)
{
    return cq_sreadfrom(fid, entries, capacity, NULL, condition, timeout_ms);
}

static int cq_signal(struct fid_cq *fid)
{
    struct cq *cq = cq_of(fid);
    domain_lock(cq->domain);
    cq->signalled = true;
    announce(cq);
    domain_unlock(cq->domain);
    return 0;
}

static const char *cq_strerror(struct fid_cq *fid, int error, const void *data, char *buffer, size_t size)
{
    (void)fid;
    const char *text = data ? data : fi_strerror(error);
    if (!buffer || !size)
        return text;
    if (buffer != text)
        snprintf(buffer, size, "%s", text);
    return buffer;
}

int cq_trywait(struct fid *fid)
{
    struct cq *cq = container_of(fid, struct cq, fid.fid);
    if (cq->wait_fd < 0)
        return refuse(-FI_EINVAL, "the completion queue has no descriptor; open it with FI_WAIT_FD");
    while (domain_progress(cq->domain))
        if (__atomic_load_n(&cq->has_ops, __ATOMIC_RELAXED))
            return -FI_EAGAIN;
    domain_lock(cq->domain);
    eventfd_t count;
    eventfd_read(cq->watcher.fd, &count);
    bool empty = list_empty(&cq->ops);
    list_remove(&cq->watcher.link);
    list_append(&cq->bell, &cq->watcher.link);
    domain_unlock(cq->domain);
    return empty ? 0 : -FI_EAGAIN;
}

static int cq_control(struct fid *fid, int command, void *argument)
{
    const struct cq *cq = container_of(fid, struct cq, fid.fid);
    if (command == FI_GETWAITOBJ)
        *(enum fi_wait_obj *)argument = cq->wait_fd < 0 ? FI_WAIT_UNSPEC : FI_WAIT_FD;
    else if (command != FI_GETWAIT)
        return -FI_ENOSYS;
    else if (cq->wait_fd < 0)
        return -FI_ENODATA;
    else
        *(int *)argument = cq->wait_fd;
    return 0;
}

static void cq_free(struct cq *cq)
{
    if (cq->wait_fd >= 0)
        close(cq->wait_fd);
    if (cq->watcher.fd >= 0)
        close(cq->watcher.fd);
    free(cq);
}

static int cq_close(struct fid *fid)
{
    struct cq *cq = container_of(fid, struct cq, fid.fid);
    int status = domain_leave(cq->domain, &cq->users);
    if (status < 0)
        return status;
    domain_lock(cq->domain);
    list_for_each (struct op, op, &cq->ops, link)
        op_free(cq->domain, op);
    domain_unlock(cq->domain);
    cq_free(cq);
    return 0;
}

static int make_descriptor(struct cq *cq)
{
    int queue_fd = gpurdma_queue_fd(cq->domain->queue);
    if (queue_fd < 0)
        return fabric_failure(queue_fd);
    struct epoll_event readable = {.events = EPOLLIN};
    if ((cq->wait_fd = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
        (cq->watcher.fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0 ||
        epoll_ctl(cq->wait_fd, EPOLL_CTL_ADD, queue_fd, &readable) < 0 ||
        epoll_ctl(cq->wait_fd, EPOLL_CTL_ADD, cq->watcher.fd, &readable) < 0)
        return -errno;
    list_append(&cq->bell, &cq->watcher.link);
    return 0;
}

int cq_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **opened, void *context)
{
    static struct fi_ops fid_ops = FID_OPS(cq_close, NOT_OFFERED, cq_control);
    static struct fi_ops_cq ops = {sizeof(ops), cq_read,      cq_readfrom, cq_readerr,
                                   cq_sread,    cq_sreadfrom, cq_signal,   cq_strerror};
    static const size_t entry_bytes[] = {[FI_CQ_FORMAT_CONTEXT] = sizeof(struct fi_cq_entry),
                                         [FI_CQ_FORMAT_MSG] = sizeof(struct fi_cq_msg_entry),
                                         [FI_CQ_FORMAT_DATA] = sizeof(struct fi_cq_data_entry),
                                         [FI_CQ_FORMAT_TAGGED] = sizeof(struct fi_cq_tagged_entry)};
    if (!attr || attr->format >= ARRAY_SIZE(entry_bytes) || (attr->flags & ~FI_AFFINITY))
        return refuse(-FI_EINVAL, "the completion queue's format or flags are unknown");
    if (attr->wait_obj == FI_WAIT_SET || attr->wait_obj == FI_WAIT_MUTEX_COND ||
        attr->wait_obj > FI_WAIT_YIELD)
        return refuse(-FI_ENOSYS, "that wait object is not offered; use FI_WAIT_UNSPEC or FI_WAIT_FD");
    struct cq *cq = malloc(sizeof(*cq));
    if (!cq)
        return -FI_ENOMEM;
    if (attr->format == FI_CQ_FORMAT_UNSPEC)
        attr->format = FI_CQ_FORMAT_CONTEXT;
    *cq = (struct cq){.fid = {{FI_CLASS_CQ, context, &fid_ops}, &ops},
                      .domain = container_of(domain, struct domain, fid),
                      .entry_bytes = entry_bytes[attr->format],
                      .wait_fd = -1,
                      .watcher.fd = -1};
    list_init(&cq->ops);
    list_init(&cq->bell);
    list_init(&cq->watcher.link);
    int status = attr->wait_obj == FI_WAIT_FD ? make_descriptor(cq) : 0;
    if (status < 0) {
        cq_free(cq);
        return status;
    }
    domain_join(cq->domain);
    *opened = &cq->fid;
    return 0;
}
