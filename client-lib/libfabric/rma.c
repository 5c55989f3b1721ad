#include "client-lib/libfabric/rma.h"

#include "client-lib/libfabric/keys.h"
#include "client-lib/libfabric/mr.h"

#define RMA_FLAGS (TX_OP_FLAGS | FI_MORE | NO_ENTRY | FI_RMA | FI_READ | FI_WRITE)
#define POSTED_NOTICES 256
#define NO_SLOT (-1)
/* In a domain; few enough that one which had to wait finds room in the library. */
#define ACCESSES_MAX 2048U

struct access {
    struct op *op;
    struct key_name name;
    struct remote_key *key;
    struct key_waiter waiter;
    bool asked; /* the key's answer is younger than this access */
    uint64_t address, bytes;
    bool has_data;
    uint64_t data;

    int slot;
    size_t count;
    struct gpurdma_piece pieces[IOV_LIMIT];
    struct mr *mrs[IOV_LIMIT]; /* NULL where the piece's region was made for this access */
};

static void release_holdings(struct access *access)
{
    struct domain *domain = access->op->endpoint->domain;
    domain->accesses--;
    if (access->key)
        key_put(access->key);
    if (access->slot != NO_SLOT) {
        domain->slots.free[domain->slots.free_count++] = access->slot;
        return;
    }
    for (size_t i = 0; i < access->count; i++) {
        if (access->mrs[i])
            access->mrs[i]->users--;
        else
            gpurdma_release(access->pieces[i].region);
    }
}

static void access_end(struct access *access, int status, const char *cause)
{
    release_holdings(access);
    op_end(access->op, status, cause);
}

static int make_slots(struct domain *domain)
{
    void *bytes;
    int status = gpurdma_alloc(domain->client, GPURDMA_HOST, (size_t)INJECT_SLOTS * INJECT_BYTES, &bytes,
                               &domain->slots.region);
    if (status < 0)
        return fabric_failure(status);
    domain->slots.bytes = bytes;
    for (; domain->slots.free_count < INJECT_SLOTS; domain->slots.free_count++)
        domain->slots.free[domain->slots.free_count] = domain->slots.free_count;
    return 0;
}

static int copy_to_slot(struct access *access, const struct fi_msg_rma *message)
{
    struct endpoint *endpoint = access->op->endpoint;
    struct domain *domain = endpoint->domain;
    int status = domain->slots.region ? 0 : make_slots(domain);
    if (status < 0 || !domain->slots.free_count)
        return status < 0 ? status : -FI_EAGAIN;
    access->slot = domain->slots.free[--domain->slots.free_count];
    uint64_t offset = (uint64_t)access->slot * INJECT_BYTES;
    access->pieces[access->count++] = (struct gpurdma_piece){domain->slots.region, offset, access->bytes};
    return endpoint_gather(endpoint, domain->slots.bytes + offset, message->msg_iov, message->iov_count,
                           access->bytes);
}

static int add_piece(struct access *access, const struct iovec *buffer, struct mr *mr)
{
    struct gpurdma_piece piece = {.bytes = buffer->iov_len};
    if (mr && mr->region) {
        piece.region = mr->region;
        piece.offset = (uintptr_t)buffer->iov_base - (uintptr_t)mr->address;
        if (mr->domain != access->op->endpoint->domain || !range_fits(piece.offset, piece.bytes, mr->size))
            return refuse(-FI_EINVAL, "a buffer lies outside the region of its descriptor");
        mr->users++;
        access->mrs[access->count] = mr;
    } else {
        int status = gpurdma_register(access->op->endpoint->domain->client, buffer->iov_base, buffer->iov_len,
                                      0, &piece.region);
        if (status < 0)
            return fabric_failure(status);
    }
    access->pieces[access->count++] = piece;
    return 0;
}

static int hold_buffers(struct access *access, const struct fi_msg_rma *message, uint64_t flags)
{
    if (!access->bytes)
        return 0;
    bool writing = access->op->direction == WRITING, small = access->bytes <= INJECT_BYTES;
    if (writing && (flags & FI_INJECT))
        return small ? copy_to_slot(access, message)
                     : refuse(-FI_EMSGSIZE, "the write is longer than inject_size; leave out FI_INJECT");
    /* Copying a few bytes is much quicker than registering them. */
    if (writing && small && !(message->desc && message->desc[0])) {
        int status = copy_to_slot(access, message);
        if (status != -FI_EAGAIN || access->slot != NO_SLOT)
            return status;
    }
    int status = 0;
    for (size_t i = 0; i < message->iov_count && status == 0; i++)
        if (message->msg_iov[i].iov_len)
            status = add_piece(access, &message->msg_iov[i], message->desc ? message->desc[i] : NULL);
    return status;
}

static int start_copy(struct access *access, uint64_t offset, const struct gpurdma_copy_opts *opts)
{
    struct gpurdma_layout near = {.size = sizeof(near)};
    if (access->count == 1) {
        near.region = access->pieces[0].region;
        near.offset = access->pieces[0].offset;
        near.bytes = access->bytes;
    } else {
        near.kind = GPURDMA_LAYOUT_PIECES;
        near.pieces = access->pieces;
        near.count = access->count;
    }
    const struct gpurdma_layout far = {
        .size = sizeof(far), .region = access->key->region, .offset = offset, .bytes = access->bytes};
    bool writing = access->op->direction == WRITING;
    return gpurdma_copy_layout(writing ? &far : &near, writing ? &near : &far, opts, &access->op->request);
}

static int check_rights(const struct access *access, const char **cause)
{
    const struct key_answer *answer = &access->key->answer;
    *cause = "the target's region does not allow this access; register it with FI_REMOTE_READ or _WRITE";
    if (!(answer->access & (access->op->direction == WRITING ? GPURDMA_WRITE : GPURDMA_READ)))
        return -EACCES;
    *cause = "the range leaves the target's region; check the address against the target's mr_mode";
    return range_fits(access->address - answer->base, access->bytes, answer->size) ? 0 : -ERANGE;
}

/* A key that may stand for another region by now can need a second try, which must not wait for the program.
 */
static int submit(struct access *access)
{
    struct op *op = access->op;
    struct endpoint *endpoint = op->endpoint;
    struct domain *domain = endpoint->domain;
    bool settled = access->asked || access->key->answer.lasting || domain->manual_progress;
    struct gpurdma_copy_opts opts = op_opts(op, TOPIC_NOTICE, settled ? NULL : domain->service.queue);
    const struct gpurdma_message notice = {
        .size = sizeof(notice), .endpoint = endpoint->inner, .to = access->name.peer, .tag = access->bytes};
    if (access->has_data) {
        opts.flags = GPURDMA_WITH_DATA;
        opts.data = access->data;
    }
    if (!access->bytes)
        return gpurdma_send(endpoint->inner, notice.to, 0, NULL, 0, &opts, &op->request);
    opts.message = access->has_data ? &notice : NULL;
    return start_copy(access, access->address - access->key->answer.base, &opts);
}

static int await_key(struct access *access)
{
    int status = key_get(access->op->endpoint, access->name, &access->key);
    if (status == 0 && !access->key->known) {
        access->asked = true;
        list_append(&access->key->waiters, &access->waiter.link);
    }
    return status;
}

/* Returns false if the failure stands. */
static bool ask_again(struct access *access, int status)
{
    struct endpoint *endpoint = access->op->endpoint;
    struct remote_key *key = access->key;
    if (status != -EKEYREVOKED && status != -EOWNERDEAD && status != -EACCES && status != -ERANGE)
        return false;
    bool worthwhile = !access->asked && !key->answer.lasting && !endpoint->closing;
    if (worthwhile || status == -EKEYREVOKED || status == -EOWNERDEAD)
        key_expire(endpoint, key);
    if (!worthwhile)
        return false;
    access->key = NULL;
    key_put(key);
    access->asked = true;
    return await_key(access) == 0;
}

/* Ends the access, or has it wait, unless it returns an error of the library's call. */
static int proceed(struct access *access)
{
    while (access->key->known) {
        const char *cause;
        int status = check_rights(access, &cause);
        if (status == 0 && (access->bytes || access->has_data))
            return submit(access);
        if (status == 0 || !ask_again(access, status)) {
            access_end(access, status, cause);
            break;
        }
    }
    return 0;
}

static void proceed_later(struct access *access)
{
    int status = access->op->endpoint->closing ? -ECANCELED : proceed(access);
    if (status == 0)
        return;
    if (status != -ECANCELED)
        fabric_failure(status);
    access_end(access, status, "the copy could not be started; run with FI_LOG_LEVEL=warn to see why");
}

static void on_key(struct key_waiter *waiter, int status, const char *cause)
{
    struct access *access = container_of(waiter, struct access, waiter);
    if (status < 0)
        access_end(access, status, cause);
    else
        proceed_later(access);
}

static void on_copied(struct op *op, const struct gpurdma_completion *completion)
{
    struct access *access = op->extra;
    bool untouched = !completion->bytes && !(completion->flags & GPURDMA_OUTCOME_UNKNOWN);
    if (completion->status && untouched && ask_again(access, completion->status))
        proceed_later(access);
    else
        access_end(access, completion->status, completion->cause);
}

static int check_call(struct endpoint *endpoint, const struct fi_msg_rma *message, gpurdma_peer *peer)
{
    if (!(endpoint->caps & FI_RMA))
        return refuse(-FI_EOPNOTSUPP, "the endpoint was opened without FI_RMA");
    if (message->rma_iov_count != 1 || !message->rma_iov ||
        message->rma_iov->len < iov_bytes(message->msg_iov, message->iov_count))
        return refuse(-FI_EINVAL, "give one remote range, with room for all the local buffers");
    if (endpoint->domain->accesses == ACCESSES_MAX)
        return -FI_EAGAIN;
    return endpoint_peer(endpoint, message->addr, peer);
}

static int begin_access(struct endpoint *endpoint, enum direction direction, const struct fi_msg_rma *message,
                        uint64_t flags)
{
    gpurdma_peer peer = GPURDMA_ANY_PEER;
    int status = check_call(endpoint, message, &peer);
    if (status != 0)
        return status;
    struct access *access = malloc(sizeof(*access));
    struct op *op = access ? op_new(endpoint, direction, flags, message->context, on_copied) : NULL;
    if (!op) {
        free(access);
        return -FI_EAGAIN;
    }
    endpoint->domain->accesses++;
    op->extra = access;
    op->entry.flags = FI_RMA | (direction == WRITING ? FI_WRITE : FI_READ);
    *access = (struct access){.op = op,
                              .name = {peer, message->rma_iov->key},
                              .waiter.resume = on_key,
                              .address = message->rma_iov->addr,
                              .bytes = iov_bytes(message->msg_iov, message->iov_count),
                              .has_data = flags & FI_REMOTE_CQ_DATA,
                              .data = message->data,
                              .slot = NO_SLOT};
    status = hold_buffers(access, message, flags);
    if (status == 0)
        status = fabric_failure(await_key(access));
    if (status == 0)
        status = fabric_failure(proceed(access));
    if (status != 0) {
        release_holdings(access);
        op_free(endpoint->domain, op);
    }
    return status;
}

ssize_t rma_start(struct endpoint *endpoint, enum direction direction, const struct fi_msg_rma *message,
                  uint64_t flags)
{
    uint64_t known = RMA_FLAGS | (direction == WRITING ? FI_REMOTE_CQ_DATA : 0);
    int status = endpoint_enter(endpoint, message->msg_iov, message->iov_count, flags & ~known);
    return status < 0 ? status : endpoint_leave(endpoint, begin_access(endpoint, direction, message, flags));
}

/* A notice's op is posted again once the program has read it, so unread ones hold back their writers. */
static void await_notice(struct op *op)
{
    struct endpoint *endpoint = op->endpoint;
    list_remove(&op->link);
    list_append(&endpoint->ops, &op->link);
    const struct gpurdma_copy_opts opts = op_opts(op, TOPIC_NOTICE, NULL);
    op_started(op, gpurdma_recv(endpoint->inner, GPURDMA_ANY_PEER, 0, 0, NULL, 0, &opts, &op->request));
}

static void on_notice(struct op *op, const struct gpurdma_completion *completion)
{
    struct endpoint *endpoint = op->endpoint;
    if (endpoint->closing) {
        op_free(endpoint->domain, op);
    } else if (completion->status || !endpoint->rx.cq) {
        await_notice(op);
    } else {
        op->entry = (struct fi_cq_tagged_entry){.flags = FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA,
                                                .len = completion->tag,
                                                .data = completion->data};
        op->source = endpoint_source(endpoint, completion->peer);
        op->status = 0;
        cq_add(endpoint->rx.cq, op);
    }
}

int notices_serve(struct endpoint *endpoint)
{
    for (int i = 0; i < POSTED_NOTICES; i++) {
        struct op *op = op_new(endpoint, INTERNAL, 0, NULL, on_notice);
        if (!op)
            return -FI_ENOMEM;
        op->recycle = await_notice;
        await_notice(op);
    }
    return 0;
}
