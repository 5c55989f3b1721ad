#include "daemon/planner/estimate.h"

#define CHUNKS_IN_FLIGHT 8
#define BOUNCE_CHUNKS_IN_FLIGHT 6
#define ZERO_COPY_PIECE_MIN (4 * KIB)
#define ZERO_COPY_CHUNK_MIN (64 * KIB)
/* The two stages of a network hop work on the same chunk, the second this far behind the first. */
#define STREAM_LAG_BYTES (64 * KIB)

/* One end of a hop. A slot is the zeroed one, but for on_peer. */
struct end {
    double pieces; /* in one chunk, after the first */
    bool packed, gpu, file, on_peer;
};

struct model {
    const struct costs *costs;
    double bytes; /* of one chunk */
    bool zero_copy;
    struct estimate *estimate;
};

static double transfer_ns(const struct model *model, unsigned channel, enum cost_term rate)
{
    return model->bytes * (double)SECOND / (cost_of(model->costs, channel, rate) * (double)MIB);
}

static double occupy(const struct model *model, enum resource resource, bool on_peer, double ns)
{
    model->estimate->busy_ns[on_peer][resource] += ns;
    return ns;
}

static double streamed_ns(const struct model *model, double first, double second)
{
    return MAX(first, second) + MIN(first, second) * MIN(1.0, (double)STREAM_LAG_BYTES / model->bytes);
}

static double tcp_end_ns(const struct model *model, struct end end)
{
    double ns = cost_of(model->costs, CHANNEL_TCP, COST_CHUNK) +
                transfer_ns(model, CHANNEL_TCP, model->zero_copy ? COST_ZERO_COPY_RATE : COST_RATE) +
                end.pieces * cost_of(model->costs, CHANNEL_TCP, end.packed ? COST_PACK_PIECE : COST_PIECE);
    if (end.packed)
        ns += transfer_ns(model, CHANNEL_TCP, COST_PACK_RATE);
    return occupy(model, RESOURCE_ENGINE, end.on_peer, ns);
}

static double verbs_ns(const struct model *model, struct end src, struct end dst)
{
    double posting = cost_of(model->costs, CHANNEL_VERBS, COST_CHUNK) +
                     MAX(src.pieces, dst.pieces) * cost_of(model->costs, CHANNEL_VERBS, COST_PIECE);
    return streamed_ns(model, occupy(model, RESOURCE_ENGINE, false, posting),
                       occupy(model, RESOURCE_NIC, false, transfer_ns(model, CHANNEL_VERBS, COST_RATE)));
}

static double gpu_pieces_ns(const struct model *model, struct end end)
{
    enum cost_term term = !end.packed ? COST_PIECE : end.gpu ? COST_PACK_PIECE : COST_PACK_HOST_PIECE;
    return end.pieces * cost_of(model->costs, CHANNEL_GPU, term);
}

static double gpu_ns(const struct model *model, struct end src, struct end dst)
{
    double ns = cost_of(model->costs, CHANNEL_GPU, COST_CHUNK) +
                transfer_ns(model, CHANNEL_GPU, src.gpu && dst.gpu ? COST_DEVICE_RATE : COST_RATE) +
                MAX(gpu_pieces_ns(model, src), gpu_pieces_ns(model, dst));
    if (src.packed || dst.packed)
        ns += cost_of(model->costs, CHANNEL_GPU, COST_PACK_CHUNK) +
              transfer_ns(model, CHANNEL_GPU, COST_PACK_RATE);
    return occupy(model, RESOURCE_GPU, src.on_peer, ns);
}

static double thread_pieces_ns(const struct model *model, unsigned channel, struct end end)
{
    return end.pieces * cost_of(model->costs, channel, end.file ? COST_SEEK : COST_PIECE);
}

/* One thread walks both ends at once. */
static double thread_ns(const struct model *model, unsigned channel, struct end src, struct end dst)
{
    enum resource resource = model->costs->one_core      ? RESOURCE_ENGINE
                             : channel == CHANNEL_FILE   ? RESOURCE_DISK
                             : channel == CHANNEL_STAGED ? RESOURCE_LIBRARY
                                                         : RESOURCE_ENGINE;
    return occupy(model, resource, src.on_peer,
                  cost_of(model->costs, channel, COST_CHUNK) + transfer_ns(model, channel, COST_RATE) +
                      MAX(thread_pieces_ns(model, channel, src), thread_pieces_ns(model, channel, dst)));
}

static double hop_ns(const struct model *model, unsigned channel, struct end src, struct end dst)
{
    double latency = cost_of(model->costs, channel, COST_LATENCY);
    switch (channel) {
    case CHANNEL_TCP:
        return latency + streamed_ns(model, tcp_end_ns(model, src), tcp_end_ns(model, dst));
    case CHANNEL_VERBS:
        return latency + verbs_ns(model, src, dst);
    case CHANNEL_GPU:
        return latency + gpu_ns(model, src, dst);
    default:
        if (model->costs->one_core) /* where the wait is a switch to the thread and back */
            occupy(model, RESOURCE_ENGINE, src.on_peer, latency);
        return latency + thread_ns(model, channel, src, dst);
    }
}

static double round_trips_ns(const struct model *model, unsigned network, unsigned count)
{
    double work = count * cost_of(model->costs, network, COST_CHUNK);
    occupy(model, RESOURCE_ENGINE, true, work);
    return occupy(model, RESOURCE_ENGINE, false, work) + count * cost_of(model->costs, network, COST_LATENCY);
}

static struct end region_end(const struct model *model, const struct plan_query *query,
                             const struct region *region, uint64_t piece_bytes, bool packed)
{
    bool scattered = piece_bytes && piece_bytes < query->size;
    double pieces = scattered ? model->bytes / (double)piece_bytes - 1 : 0;
    return (struct end){MAX(pieces, 0), packed, region->gpu, region->ways & WAY_FILE, region->remote};
}

static void estimate_hops(const struct model *model, const struct plan_query *query, const struct plan *plan)
{
    double *ns = model->estimate->hop_ns;
    unsigned middle = plan->middle->id;
    struct end src = region_end(model, query, query->src, query->src_piece_bytes, plan->pack_src);
    struct end dst = region_end(model, query, query->dst, query->dst_piece_bytes, plan->pack_dst);
    struct end src_slot = {.on_peer = src.on_peer}, dst_slot = {.on_peer = dst.on_peer};

    ns[HOP_MIDDLE] = hop_ns(model, middle, plan->before ? src_slot : src, plan->after ? dst_slot : dst);
    if (plan->before)
        ns[HOP_BEFORE] = hop_ns(model, plan->before->id, src, src_slot);
    if (plan->after && !query->dst_is_relay)
        ns[HOP_AFTER] = hop_ns(model, plan->after->id, dst_slot, dst);
    if (plan->before && src.on_peer)
        ns[HOP_BEFORE] += round_trips_ns(model, middle, 1);
    if (plan->after && dst.on_peer)
        ns[HOP_AFTER] += round_trips_ns(model, middle, 2); /* to open the window, and to commit it */
}

static double find_busiest(struct estimate *estimate)
{
    double most = 0;
    for (int on_peer = 0; on_peer < 2; on_peer++) {
        for (int resource = 0; resource < RESOURCE_COUNT; resource++) {
            if (estimate->busy_ns[on_peer][resource] <= most)
                continue;
            most = estimate->busy_ns[on_peer][resource];
            estimate->busiest = resource;
            estimate->busiest_on_peer = on_peer;
        }
    }
    return most;
}

bool plan_is_zero_copy(const struct plan_query *query, const struct plan *plan)
{
    uint64_t piece_bytes = query->src_piece_bytes ? query->src_piece_bytes : query->size;
    return plan->middle == &tcp_channel && query->own_source && !plan->before && !plan->pack_src &&
           piece_bytes >= ZERO_COPY_PIECE_MIN && MIN(query->size, plan->chunk_bytes) >= ZERO_COPY_CHUNK_MIN;
}

void plan_estimate(const struct costs *costs, const struct plan_query *query, const struct plan *plan,
                   struct estimate *estimate)
{
    bool bounces = plan->before == &staged_channel || plan->after == &staged_channel;
    *estimate = (struct estimate){.in_flight = bounces ? BOUNCE_CHUNKS_IN_FLIGHT : CHUNKS_IN_FLIGHT};
    double size = (double)MAX(query->size, 1);
    struct model model = {costs, MIN(size, plan->chunk_bytes), plan_is_zero_copy(query, plan), estimate};
    estimate_hops(&model, query, plan);

    double passage =
        estimate->hop_ns[HOP_BEFORE] + estimate->hop_ns[HOP_MIDDLE] + estimate->hop_ns[HOP_AFTER];
    double busiest = find_busiest(estimate);
    double pace = MAX(busiest, passage / estimate->in_flight);
    estimate->waits_for_latency = pace > busiest || (size <= model.bytes && passage > 2 * busiest);
    estimate->ns = passage + (size / model.bytes - 1) * pace;
}
