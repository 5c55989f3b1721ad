#include "gpu-agent/agent/lane.h"

/* A call on a stream that holds about a thousand entries blocks, and would hold up every other lane. */
#define PIECES_ON_STREAM 768U
/* Within a GPU, 16 MiB take little longer than the gap between two copies. */
#define MERGED_BYTES_MAX (64 * MIB)
#define STEP_PIECES 8U /* the most that packer_queue puts on the stream */

CUresult lane_open(struct lane *lane, const struct cuda_driver *cuda, CUcontext context, int priority)
{
    *lane = (struct lane){.cuda = cuda, .context = context};
    list_init(&lane->link);
    list_init(&lane->waiting);
    list_init(&lane->queued);
    CUresult result = cuda->cuStreamCreateWithPriority(&lane->stream, CU_STREAM_NON_BLOCKING, priority);
    for (unsigned i = 0; i < LANE_MARKS && !result; i++)
        result = cuda->cuEventCreate(&lane->marks[i].event, CU_EVENT_DISABLE_TIMING);
    return result;
}

/* The same base means the same allocation, which one CUDA copy must not leave. */
static bool side_follows(const struct copy_side *side, CUdeviceptr base, CUdeviceptr end)
{
    return !side->cursor.layout && side->base == base && side->base + side->cursor.offset == end;
}

static bool ranges_overlap(CUdeviceptr a, CUdeviceptr b, uint64_t size)
{
    return a < b + size && b < a + size;
}

/* Whether the copy goes on where the only piece, which is first's, ends. */
static bool can_merge(const struct pieces *pieces, const struct copy *first, const struct copy *copy)
{
    uint64_t size = pieces->sizes[0], merged = size + copy->dst.cursor.left;
    return pieces->count == 1 && first->mergeable && merged <= MERGED_BYTES_MAX &&
           side_follows(&copy->dst, first->dst.base, pieces->dsts[0] + size) &&
           side_follows(&copy->src, first->src.base, pieces->srcs[0] + size) &&
           !ranges_overlap(pieces->dsts[0], pieces->srcs[0], merged);
}

static CUresult queue_singly(const struct lane *lane, const struct pieces *pieces)
{
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; i < pieces->count && !result; i++)
        result = lane->cuda->cuMemcpyAsync(pieces->dsts[i], pieces->srcs[i], pieces->sizes[i], lane->stream);
    return result;
}

static CUresult queue_pieces(const struct lane *lane, struct pieces *pieces, const struct copy *copy)
{
    if (copy->plain)
        return queue_singly(lane, pieces);
    if (copy->source_lane)
        return pieces_queue_between_gpus(lane->cuda, pieces, copy->context, copy->source_lane->context,
                                         lane->stream);
    return pieces_queue(lane->cuda, pieces, lane->stream);
}

static void leave_waiting(struct copy *copy, struct list *to)
{
    list_remove(&copy->link);
    list_append(to, &copy->link);
}

/* Both move the copies that they have queued to the end, or that have failed, to the list. */
static CUresult queue_by_engine(struct lane *lane, struct mark *mark, struct list *finished)
{
    struct copy *first = list_first(&lane->waiting, struct copy, link), *copy;
    struct pieces pieces;
    pieces_take(&pieces, &first->dst, &first->src);
    if (!first->dst.cursor.left)
        leave_waiting(first, finished);
    while (!list_empty(finished) && (copy = list_first(&lane->waiting, struct copy, link)) &&
           can_merge(&pieces, first, copy)) {
        pieces.sizes[0] += copy->dst.cursor.left;
        leave_waiting(copy, finished);
    }
    CUresult result = queue_pieces(lane, &pieces, first);
    if (result && list_empty(finished))
        leave_waiting(first, finished);
    mark->pieces = pieces.count;
    return result;
}

static CUresult queue_by_kernel(struct lane *lane, struct mark *mark, struct list *finished)
{
    CUresult result = packer_queue(lane);
    struct copy *copy;
    while ((copy = list_first(&lane->waiting, struct copy, link)) && !copy->dst.cursor.left)
        leave_waiting(copy, finished);
    if (result && copy && copy->begun)
        leave_waiting(copy, finished);
    mark->pieces = STEP_PIECES;
    return result;
}

/* A copy that fails also ends at its mark, since some of its pieces may be running. */
static CUresult queue_next(struct lane *lane)
{
    struct copy *copy = container_of(lane->waiting.next, struct copy, link);
    struct mark *mark = &lane->marks[lane->marks_set++ % LANE_MARKS];
    struct list finished;
    list_init(&finished);
    mark->ends_step = copy->by_kernel;
    CUresult result = (copy->by_kernel ? queue_by_kernel : queue_by_engine)(lane, mark, &finished);
    lane->pieces += mark->pieces;
    for (mark->ends = 0; (copy = list_pop(&finished, struct copy, link)); mark->ends++) {
        copy->result = result;
        list_append(&lane->queued, &copy->link);
    }
    return lane->cuda->cuEventRecord(mark->event, lane->stream);
}

static CUresult pass_marks(struct lane *lane, struct list *ended)
{
    for (; lane->marks_passed != lane->marks_set; lane->marks_passed++) {
        const struct mark *mark = &lane->marks[lane->marks_passed % LANE_MARKS];
        CUresult result = lane->cuda->cuEventQuery(mark->event);
        if (result)
            return result == CUDA_ERROR_NOT_READY ? CUDA_SUCCESS : result;
        lane->pieces -= mark->pieces;
        lane->workspace.steps_ended += mark->ends_step;
        for (unsigned i = 0; i < mark->ends; i++)
            list_append(ended, &list_pop(&lane->queued, struct copy, link)->link);
    }
    return CUDA_SUCCESS;
}

static bool can_queue(const struct lane *lane)
{
    const struct copy *next = list_first(&lane->waiting, struct copy, link);
    if (!next || (next->by_kernel && !workspace_has_room(&lane->workspace)))
        return false;
    return lane->marks_set - lane->marks_passed < LANE_MARKS && lane->pieces + PIECES_MAX <= PIECES_ON_STREAM;
}

CUresult lane_advance(struct lane *lane, struct list *ended)
{
    CUresult result = lane->cuda->cuCtxSetCurrent(lane->context);
    if (!result)
        result = pass_marks(lane, ended);
    while (!result && can_queue(lane))
        result = queue_next(lane);
    return result;
}
