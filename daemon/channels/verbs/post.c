/* Turning frames and ops into chains of work requests.
 *
 * A chain is made of groups. A group ends with the flush that makes its bytes visible, if they need one, and
 * only its last request is signalled:
 *  - after writes, a read of the last byte written, which proves placement on iWARP and pushes the bytes
 *    through PCIe into a GPU;
 *  - after reads into GPU memory, a fenced write from there, which makes the NIC read that memory. */
#include "daemon/channels/verbs/connection.h"

#define CHAIN_MAX 64
#define BATCH_MIN 32    /* free slots that are worth a post */
#define PAYLOAD_SLOTS 3 /* a request, the flush of the group before it, and that of its own */
#define GROUP_BYTES MIB
#define FENCED_GROUP_BYTES (4 * MIB) /* a fence idles the wire for a round trip */

enum flush_kind { FLUSH_NONE, FLUSH_WRITES, FLUSH_READS };

/* Requests with the same kind and target can share one. */
struct flush {
    enum flush_kind kind;
    uint64_t target; /* 0 for host memory */
    uint64_t address;
    uint32_t key;
    struct op *op;
};

struct chain {
    struct verbs_connection *connection;
    uint32_t count, capacity;
    uint32_t payload_requests;
    uint64_t group_bytes;
    struct flush flush; /* what the open group owes */
    struct ibv_send_wr requests[CHAIN_MAX];
    struct ibv_sge pieces[CHAIN_MAX][SGES_MAX];
};

static uint64_t next_position(const struct chain *chain)
{
    return chain->connection->send.posted + chain->count;
}

static struct ibv_send_wr *add_request(struct chain *chain, enum ibv_wr_opcode opcode, struct op *owner)
{
    uint64_t position = next_position(chain);
    struct ibv_send_wr *request = &chain->requests[chain->count];
    *request = (struct ibv_send_wr){
        .wr_id = position, .next = request + 1, .sg_list = chain->pieces[chain->count], .opcode = opcode};
    chain->connection->send.owners[position % SEND_DEPTH_MAX] = owner;
    chain->count++;
    return request;
}

static void aim(struct ibv_send_wr *request, uint64_t address, uint32_t rkey)
{
    request->wr.rdma.remote_addr = address;
    request->wr.rdma.rkey = rkey;
}

static void add_byte_read(struct chain *chain, uint64_t address, uint32_t rkey, struct op *owner)
{
    const struct queues *queues = &chain->connection->queues;
    struct ibv_send_wr *request = add_request(chain, IBV_WR_RDMA_READ, owner);
    request->sg_list[request->num_sge++] =
        (struct ibv_sge){(uintptr_t)queues->pinned->scratch, 1, queues->mr->lkey};
    aim(request, address, rkey);
}

static void add_fenced_byte_write(struct chain *chain, uint64_t address, uint32_t lkey, struct op *owner)
{
    const struct greeting *peer = &chain->connection->theirs;
    struct ibv_send_wr *request = add_request(chain, IBV_WR_RDMA_WRITE, owner);
    request->sg_list[request->num_sge++] = (struct ibv_sge){address, 1, lkey};
    request->send_flags = IBV_SEND_FENCE;
    aim(request, peer->scratch, peer->scratch_key);
}

static void end_group(struct chain *chain)
{
    const struct flush *flush = &chain->flush;
    if (flush->kind == FLUSH_WRITES)
        add_byte_read(chain, flush->address, flush->key, flush->op);
    else if (flush->kind == FLUSH_READS)
        add_fenced_byte_write(chain, flush->address, flush->key, flush->op);
    chain->connection->node->counters.verbs_flushes += flush->kind != FLUSH_NONE;
    chain->requests[chain->count - 1].send_flags |= IBV_SEND_SIGNALED;
    chain->flush = (struct flush){0};
    chain->group_bytes = 0;
}

static const struct place *local_place(const struct op *op)
{
    return op->kind == OP_WRITE ? &op->src : &op->dst;
}

/* Takes the next piece as far as its key reaches. ahead is the cursor after the whole piece. */
static void span_take(struct span *span, const struct cursor *ahead, uint64_t piece, uint64_t reach)
{
    span->left = MIN(piece, reach);
    if (piece <= reach)
        span->cursor = *ahead;
    else
        cursor_skip(&span->cursor, reach);
}

static void span_advance(struct span *span, uint64_t bytes)
{
    span->address += bytes;
    span->left -= bytes;
}

static void refill_local(struct span *span, const struct op *op)
{
    if (span->left)
        return;
    const struct keys *keys = local_place(op)->region->keys[op->lane->rail];
    struct cursor ahead = span->cursor;
    uint64_t offset = 0, within;
    uint64_t piece = cursor_next(&ahead, UINT64_MAX, &offset);
    const struct key *key = keys_find(keys, offset, &within);
    span->address = key->address + within;
    span->key = key->lkey;
    span_take(span, &ahead, piece, keys->segment_bytes - within);
}

static void refill_remote(struct span *span, const struct op *op)
{
    if (span->left)
        return;
    struct cursor ahead = span->cursor;
    uint64_t offset = 0;
    uint64_t piece = cursor_next(&ahead, UINT64_MAX, &offset);
    span_take(span, &ahead, piece, lane_remote_key(op, offset, &span->address, &span->key));
}

static void prepare_spans(struct send_queue *send, const struct op *op)
{
    if (!send->begun) {
        send->local.left = send->remote.left = 0;
        cursor_start(&send->local.cursor, local_place(op)->extent, op->size);
        cursor_start(&send->remote.cursor, op->kind == OP_WRITE ? op->dst.extent : op->src.extent, op->size);
        send->begun = true;
    }
    refill_local(&send->local, op);
    refill_remote(&send->remote, op);
}

/* The flush that the op's next request needs, with the address at which that request starts. */
static struct flush flush_for(const struct send_queue *send, struct op *op)
{
    bool into_gpu = !(op->kind == OP_WRITE && op->window.id) && op->dst.region->gpu;
    if (op->kind == OP_WRITE)
        return (struct flush){FLUSH_WRITES, into_gpu ? (uintptr_t)op->dst.region : 0, send->remote.address,
                              send->remote.key, op};
    if (into_gpu)
        return (struct flush){FLUSH_READS, send->local.key, send->local.address, send->local.key, op};
    return (struct flush){0};
}

/* Gathers local pieces for as much of the remote piece as one request can carry, and returns how much. */
static uint64_t gather(struct verbs_connection *connection, struct ibv_send_wr *request, const struct op *op)
{
    struct span *local = &connection->send.local;
    int most = op->kind == OP_WRITE ? (int)connection->queues.sges : 1; /* iWARP reads into one piece */
    uint64_t wanted = MIN(connection->send.remote.left, connection->max_request), size = 0;
    while (size < wanted && request->num_sge < most) {
        refill_local(local, op);
        uint64_t length = MIN(local->left, wanted - size);
        request->sg_list[request->num_sge++] = (struct ibv_sge){local->address, length, local->key};
        span_advance(local, length);
        size += length;
    }
    return size;
}

static uint64_t add_payload(struct chain *chain, struct op *op)
{
    struct verbs_connection *connection = chain->connection;
    struct counters *counters = &connection->node->counters;
    struct span *remote = &connection->send.remote;
    bool writes = op->kind == OP_WRITE;
    struct ibv_send_wr *request = add_request(chain, writes ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ, op);
    uint64_t size = gather(connection, request, op);
    aim(request, remote->address, remote->key);
    span_advance(remote, size);
    if (writes && size <= connection->queues.max_inline && !op->src.region->gpu) {
        request->send_flags = IBV_SEND_INLINE;
        counters->verbs_inline++;
    }
    *(writes ? &counters->verbs_bytes_written : &counters->verbs_bytes_read) += size;
    chain->payload_requests++;
    return size;
}

static void add_to_group(struct chain *chain, struct op *op)
{
    struct send_queue *send = &chain->connection->send;
    struct flush flush = flush_for(send, op);
    if (chain->group_bytes && (flush.kind != chain->flush.kind || flush.target != chain->flush.target))
        end_group(chain);
    uint64_t size = add_payload(chain, op);
    flush.address += size - 1;
    chain->flush = flush;
    chain->group_bytes += size;
    if (!send->remote.left && !send->remote.cursor.left) {
        *op_end(op) = next_position(chain);
        list_remove(&op->link);
        list_append(&send->flying, &op->link);
        send->begun = false;
    }
    if (chain->group_bytes >= (flush.kind == FLUSH_READS ? FENCED_GROUP_BYTES : GROUP_BYTES))
        end_group(chain);
}

static void add_ops(struct chain *chain)
{
    struct send_queue *send = &chain->connection->send;
    struct op *op;
    while (chain->count + PAYLOAD_SLOTS <= chain->capacity &&
           (op = list_first(&send->waiting, struct op, link))) {
        prepare_spans(send, op);
        add_to_group(chain, op);
    }
}

static void add_messages(struct chain *chain)
{
    struct verbs_connection *connection = chain->connection;
    while (chain->count < chain->capacity && stream_has_message(connection))
        stream_fill_request(connection, add_request(chain, IBV_WR_SEND, NULL));
}

/* Returns whether the caller may go on with the connection. */
static bool submit(struct chain *chain)
{
    struct verbs_connection *connection = chain->connection;
    struct node *node = connection->node;
    struct send_queue *send = &connection->send;
    struct ibv_send_wr *bad;
    end_group(chain);
    chain->requests[chain->count - 1].next = NULL;
    if (send->posted == send->freed)
        send->progress_at = node->now;
    send->posted += chain->count;
    node->counters.verbs_posts += chain->payload_requests != 0;
    node->counters.verbs_work_requests += chain->payload_requests;
    if (!connection->porter)
        poller_activate(node, &connection->poller);
    struct porter *porter = porter_step_out(connection);
    send->refused = ibv_post_send(connection->qp, chain->requests, &bad) != 0;
    return porter_step_in(porter);
}

/* Returns whether to try another. */
static bool post_chain(struct verbs_connection *connection)
{
    struct send_queue *send = &connection->send;
    uint32_t depth = connection->queues.depth, room = depth - (uint32_t)(send->posted - send->freed);
    if (send->refused)
        connection_lose(connection, "the queue pair takes no request");
    if (connection->lost)
        return false;
    struct chain chain; /* its arrays are too large to clear */
    chain.connection = connection;
    chain.capacity = MIN(room, CHAIN_MAX);
    chain.count = chain.payload_requests = 0;
    chain.group_bytes = 0;
    chain.flush = (struct flush){0};

    add_messages(&chain);
    if (room >= MIN(BATCH_MIN, depth / 2))
        add_ops(&chain);
    if (send->wants_heartbeat && !chain.count && room == depth)
        add_byte_read(&chain, connection->theirs.scratch, connection->theirs.scratch_key, NULL);
    send->wants_heartbeat = false;
    return chain.count && submit(&chain);
}

void connection_post(struct verbs_connection *connection)
{
    while (post_chain(connection))
        ;
}
