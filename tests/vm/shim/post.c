/* Posting and polling. The provider sees the shim's own wr_id, which names a queue and a position in it. */
#include "tests/vm/shim/shim.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>
#include <utlist.h>

enum { SERIAL_SHIFT = 40, SLOW_POST_US = 20000 };
#define RECEIVE_BIT (1ULL << (SERIAL_SHIFT - 1))

#define REFUSE(error, ...) (violation(__VA_ARGS__), (error))

/* The id for the request that is ahead places after the last one posted. */
static uint64_t swap_id(const struct pair *pair, struct queue *queue, size_t ahead, uint64_t caller_id)
{
    uint64_t position = queue->posted + ahead;
    queue->caller_ids[position % queue->depth] = caller_id;
    return (uint64_t)pair->serial << SERIAL_SHIFT | (queue == &pair->receive ? RECEIVE_BIT : 0) | position;
}

static uint64_t taken(const struct queue *queue)
{
    return queue->posted - queue->freed;
}

static int check_room(const struct queue *queue, size_t ahead, int pieces)
{
    if (taken(queue) + ahead >= queue->depth)
        return REFUSE(ENOMEM, "queue overflow: all %u slots wait for a completion to be polled",
                      queue->depth);
    if ((unsigned)pieces > queue->max_sge)
        return REFUSE(EINVAL, "%d scatter entries, over the queue's limit of %u", pieces, queue->max_sge);
    return 0;
}

static int check_piece(const struct pair *pair, const struct ibv_send_wr *request,
                       const struct ibv_sge *piece)
{
    if ((request->send_flags & IBV_SEND_INLINE) && piece->length && is_dmabuf_address(piece->addr))
        return REFUSE(EINVAL, "inline send from GPU memory, which the CPU cannot read");
    if (request->opcode != IBV_WR_RDMA_READ)
        return 0;
    const struct region *sink = region_of_key(pair->qp->pd, piece->lkey);
    if (sink && !(sink->access & IBV_ACCESS_REMOTE_WRITE))
        return REFUSE(EINVAL, "the sink of an RDMA READ lacks REMOTE_WRITE, which iWARP needs");
    return 0;
}

static int check_send(const struct pair *pair, const struct ibv_send_wr *request, size_t ahead)
{
    if (pair->reset)
        return REFUSE(EINVAL, "a post to a queue pair that has been reset");
    int error = check_room(&pair->send, ahead, request->num_sge);
    uint64_t size = 0;
    for (int i = 0; !error && i < request->num_sge; i++) {
        error = check_piece(pair, request, &request->sg_list[i]);
        size += request->sg_list[i].length;
    }
    if (error)
        return error;
    if (request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM &&
        pair->qp->context->device->transport_type == IBV_TRANSPORT_IWARP)
        return REFUSE(EINVAL, "a write with immediate data, which iWARP lacks");
    if (size > pair->max_message)
        return REFUSE(EINVAL, "%" PRIu64 " bytes, over max_msg_sz of %" PRIu64, size, pair->max_message);
    if ((request->send_flags & IBV_SEND_INLINE) && size > pair->max_inline)
        return REFUSE(EINVAL, "%" PRIu64 " inline bytes, over the limit of %u", size, pair->max_inline);
    return 0;
}

/* When a connection fails every request completes, signalled or not, so each needs room. */
static void check_overrun(struct pair *poster, const struct ibv_cq *cq)
{
    uint64_t owed = 0;
    for (const struct pair *pair = pairs; pair; pair = pair->next)
        owed += (pair->send.cq == cq ? taken(&pair->send) : 0) +
                (pair->receive.cq == cq ? taken(&pair->receive) : 0);
    if (owed > (uint64_t)cq->cqe && !poster->overrun_reported) {
        violation("CQ overrun: %" PRIu64 " requests are outstanding on a CQ of %d", owed, cq->cqe);
        poster->overrun_reported = true;
    }
}

static void account_chain(struct pair *pair, const struct ibv_send_wr *chain, size_t count)
{
    uint64_t writes = 0; /* that no completion announces at the other side */
    for (size_t i = 0; i < count; i++) {
        flush_note_post(pair, &chain[i], pair->send.posted++);
        writes += chain[i].opcode == IBV_WR_RDMA_WRITE;
        pair->count.writes += chain[i].opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
        pair->count.reads += chain[i].opcode == IBV_WR_RDMA_READ;
        for (int piece = 0; on_rail_thread() && piece < chain[i].num_sge; piece++)
            pair->count.rail_thread_bytes += chain[i].sg_list[piece].length;
    }
    pair->count.chains++;
    pair->count.writes += writes;
    if (chain[count - 1].opcode != IBV_WR_RDMA_READ)
        pair->count.writes_without_read += writes;
    check_overrun(pair, pair->send.cq);
}

static void break_when_due(struct pair *pair)
{
    if (pair->broken || !pair->break_after || pair->send.posted < pair->break_after)
        return;
    pair->broken = true;
    if (ibv_modify_qp(pair->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE))
        violation("the shim could not break a queue pair");
}

/* Posts the first count requests of chain, and returns in count how many the provider took. */
static int forward_sends(struct pair *pair, const struct ibv_send_wr *chain, size_t *count)
{
    struct ibv_send_wr *copies = must_allocate(*count, sizeof *copies);
    for (size_t i = 0; i < *count; i++, chain = chain->next) {
        copies[i] = *chain;
        copies[i].wr_id = swap_id(pair, &pair->send, i, chain->wr_id);
        copies[i].next = i + 1 < *count ? &copies[i + 1] : NULL;
    }
    struct ibv_send_wr *bad = NULL;
    int error = provider.post_send(pair->qp, copies, &bad);
    if (error && bad)
        *count = bad - copies;
    if (*count)
        account_chain(pair, copies, *count);
    free(copies);
    break_when_due(pair);
    return error;
}

static int post_sends(struct pair *pair, struct ibv_send_wr *chain, size_t *count)
{
    int refusal = 0;
    for (const struct ibv_send_wr *request = chain; request && !refusal; request = request->next) {
        refusal = check_send(pair, request, *count);
        *count += !refusal;
    }
    int error = *count ? forward_sends(pair, chain, count) : 0;
    return error ? error : refusal;
}

static int unknown_pair(void)
{
    return REFUSE(EINVAL, "a post to a queue pair that is destroyed, or that ibv_create_qp did not make");
}

int shim_post_send(struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr **bad)
{
    size_t count = 0;
    if (on_rail_thread() && getenv("VERBS_SHIM_SLOW_RAIL_THREAD"))
        usleep(SLOW_POST_US);
    pthread_mutex_lock(&shim_lock);
    struct pair *pair = pair_of(qp);
    int error = pair ? post_sends(pair, chain, &count) : unknown_pair();
    pthread_mutex_unlock(&shim_lock);
    if (error)
        for (*bad = chain; count && *bad; count--)
            *bad = (*bad)->next;
    return error;
}

static int post_receive(struct pair *pair, struct ibv_recv_wr request)
{
    int error = check_room(&pair->receive, 0, request.num_sge);
    if (error)
        return error;
    request.wr_id = swap_id(pair, &pair->receive, 0, request.wr_id);
    request.next = NULL;
    struct ibv_recv_wr *bad;
    error = provider.post_recv(pair->qp, &request, &bad);
    if (error)
        return error;
    pair->receive.posted++;
    check_overrun(pair, pair->receive.cq);
    return 0;
}

int shim_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *chain, struct ibv_recv_wr **bad)
{
    int error = 0;
    pthread_mutex_lock(&shim_lock);
    struct pair *pair = pair_of(qp);
    for (; chain && !error; chain = chain->next) {
        error = pair ? post_receive(pair, *chain) : unknown_pair();
        if (error)
            *bad = chain;
    }
    pthread_mutex_unlock(&shim_lock);
    return error;
}

/* False for a destroyed queue pair's completion: mlx5 purges those, and rxe does not. */
static bool accept_completion(struct ibv_wc *completion)
{
    struct pair *pair;
    LL_SEARCH_SCALAR(pairs, pair, serial, completion->wr_id >> SERIAL_SHIFT);
    if (!pair)
        return false;
    struct queue *queue = completion->wr_id & RECEIVE_BIT ? &pair->receive : &pair->send;
    uint64_t position = completion->wr_id & (RECEIVE_BIT - 1);
    completion->wr_id = queue->caller_ids[position % queue->depth];
    if (position >= queue->freed)
        queue->freed = position + 1;
    pair->count.rail_thread_completions += on_rail_thread();
    if (queue == &pair->send) {
        pair->broken |= completion->status != IBV_WC_SUCCESS;
        flush_note_completion(pair);
    }
    return true;
}

static int accept_completions(struct ibv_wc *completions, int count)
{
    int kept = 0;
    pthread_mutex_lock(&shim_lock);
    for (int i = 0; i < count; i++)
        if (accept_completion(&completions[i]))
            completions[kept++] = completions[i];
    pthread_mutex_unlock(&shim_lock);
    return kept;
}

int shim_poll_cq(struct ibv_cq *cq, int capacity, struct ibv_wc *completions)
{
    int kept = 0;
    int found = 0;
    /* Keeps one CQ's completions in order, without making idle pollers fight over shim_lock. */
    pthread_mutex_lock(&cq->mutex);
    while (kept < capacity && (found = provider.poll_cq(cq, capacity - kept, completions + kept)) > 0)
        kept += accept_completions(completions + kept, found);
    pthread_mutex_unlock(&cq->mutex);
    return kept ? kept : found;
}
