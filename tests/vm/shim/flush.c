/*
 * The completion of an RDMA READ into GPU memory does not mean that the GPU sees the bytes. They are pushed
 * in when the NIC next reads that memory, so a fenced request that sends from the same region must follow.
 */
#include "tests/vm/shim/shim.h"

#include <stdlib.h>
#include <utlist.h>

static bool is_flush(const struct ibv_send_wr *request)
{
    bool sends = request->opcode == IBV_WR_RDMA_WRITE || request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM ||
                 request->opcode == IBV_WR_SEND || request->opcode == IBV_WR_SEND_WITH_IMM;
    return sends && (request->send_flags & (IBV_SEND_FENCE | IBV_SEND_INLINE)) == IBV_SEND_FENCE;
}

void flush_note_post(struct pair *pair, const struct ibv_send_wr *request, uint64_t position)
{
    if (request->opcode != IBV_WR_RDMA_READ && !is_flush(request))
        return;
    for (int i = 0; i < request->num_sge; i++) {
        const struct region *region = region_of_key(pair->qp->pd, request->sg_list[i].lkey);
        if (!region || !region->dmabuf_view || !request->sg_list[i].length)
            continue;
        struct unflushed *owed;
        LL_SEARCH_SCALAR(pair->unflushed, owed, region, region);
        if (owed && is_flush(request)) {
            LL_DELETE(pair->unflushed, owed);
            free(owed);
        } else if (!owed && !is_flush(request)) {
            owed = must_allocate(1, sizeof *owed);
            *owed = (struct unflushed){.region = region, .first_read = position};
            LL_PREPEND(pair->unflushed, owed);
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
        *link = owed->next;
        free(owed);
    }
}
