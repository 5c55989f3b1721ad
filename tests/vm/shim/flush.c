/*
 * The completion of an RDMA READ into GPU memory does not mean that the GPU sees the bytes. They are pushed
 * in when the NIC next reads that memory, so a fenced request that sends from the same region must follow.
 */
#include "tests/vm/shim/shim.h"

#include <stdlib.h>

static bool is_flush(const struct ibv_send_wr *request)
{
    bool sends = request->opcode == IBV_WR_RDMA_WRITE || request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM ||
                 request->opcode == IBV_WR_SEND || request->opcode == IBV_WR_SEND_WITH_IMM;
    return sends && (request->send_flags & (IBV_SEND_FENCE | IBV_SEND_INLINE)) == IBV_SEND_FENCE;
}

static void forget(struct unflushed **link)
{
    struct unflushed *owed = *link;
    *link = owed->next;
    free(owed);
}

void flush_note_post(struct pair *pair, const struct ibv_send_wr *request, uint64_t position)
{
    if (request->opcode != IBV_WR_RDMA_READ && !is_flush(request))
        return;
    for (int i = 0; i < request->num_sge; i++) {
        const struct region *region = region_of_key(pair->qp->pd, request->sg_list[i].lkey);
        if (!region || !region->dmabuf_view || !request->sg_list[i].length)
            continue;
        struct unflushed **link = &pair->unflushed;
        while (*link && (*link)->region != region)
            link = &(*link)->next;
        if (*link && is_flush(request)) {
            forget(link);
        } else if (!*link && !is_flush(request)) {
            *link = must_allocate(1, sizeof **link);
            **link = (struct unflushed){.region = region, .first_read = position};
        }
    }
}

/* A broken connection can flush nothing, and whoever broke it must not call the read done. */
static bool is_due(const struct pair *pair, const struct unflushed *owed)
{
    return !pair->broken && owed->first_read < pair->send.freed;
}

void flush_note_completion(struct pair *pair)
{
    const struct unflushed *owed = pair->unflushed;
    while (owed && !is_due(pair, owed))
        owed = owed->next;
    pair->count.completions_before_flush += owed != NULL;
}

void flush_settle(struct pair *pair, const struct region *region)
{
    for (struct unflushed **link = &pair->unflushed; *link;) {
        struct unflushed *owed = *link;
        if (region && owed->region != region) {
            link = &owed->next;
            continue;
        }
        if (is_due(pair, owed))
            violation("an RDMA READ into GPU memory completed, and no fenced request flushed that region");
        forget(link);
    }
}
