/* Turns a transfer's end into its requests' results. */
#include "daemon/control/client.h"
#include "daemon/engine/chunk.h"
#include "daemon/engine/spread.h"
#include "daemon/monitor/monitor.h"
#include "daemon/peers/link.h"

uint64_t transfer_bytes_in_place(const struct transfer *transfer)
{
    uint64_t bytes = MIN(transfer->next, transfer->missing);
    list_for_each (struct chunk, chunk, &transfer->chunks, in_transfer)
        bytes = MIN(bytes, chunk->position);
    return bytes;
}

const char *transfer_peer(const struct transfer *transfer)
{
    const struct side *sides[] = {&transfer->src, &transfer->dst, &transfer->word};
    for (size_t i = 0; i < ARRAY_SIZE(sides); i++)
        if (side_link(sides[i]))
            return side_link(sides[i])->address;
    return NULL;
}

/* Work that was finished before it could be stopped has succeeded. */
static enum cause final_cause(const struct transfer *transfer, uint64_t bytes)
{
    bool had_work = transfer->request.size || transfer->word.handle;
    if (had_work && transfer->checked && bytes == transfer->request.size && !transfer->sync_pending &&
        !transfer->word_pending)
        return CAUSE_NONE;
    return transfer->cause;
}

/* These causes may be one request's alone. */
static bool splits_batch(enum cause cause)
{
    return cause == CAUSE_CANCELLED || cause == CAUSE_RANGE || cause == CAUSE_OVERLAP ||
           cause == CAUSE_INVALID || cause == CAUSE_DISK_FULL || cause == CAUSE_FILE_SHORT ||
           cause == CAUSE_FILE_FAILED;
}

/* For this daemon's successor, and for the library in case it ends the request before there is one. */
static void mark_unsettled(const struct transfer *transfer)
{
    const struct batch *batch = transfer->batch;
    for (uint32_t i = 0; i < (batch ? batch->count : 1); i++) {
        uint32_t slot = ring_slot(batch ? batch->ids[i] : transfer->request.id);
        __atomic_fetch_or(&ring_plain_part(transfer->client->intake.rings, slot)->flags, RING_UNSETTLED,
                          __ATOMIC_RELAXED);
    }
}

static void run_singly(struct transfer *transfer, uint32_t index, uint64_t size, bool unsettled)
{
    struct ring_request request = transfer->request;
    request.flags |= unsettled ? RING_UNSETTLED : 0;
    request.id = transfer->batch->ids[index];
    request.size = size;
    request.src_at = transfer->batch->src->words[2 * index];
    request.dst_at = transfer->batch->dst->words[2 * index];
    intake_resubmit(transfer->client, &request);
}

static void report_failed_batch(struct transfer *transfer, struct ring_result result)
{
    struct client *client = transfer->client;
    const struct batch *batch = transfer->batch;
    bool split = splits_batch(transfer->cause) && !client->closing;
    uint32_t completed = 0;
    uint64_t begin = 0;
    result.value = 0;
    for (uint32_t i = 0; i < batch->count; i++) {
        uint64_t size = batch->src->words[2 * i + 1] - begin;
        begin += size;
        if (split && !(batch->ids[i] & RING_CANCEL)) {
            run_singly(transfer, i, size, result.flags & RING_OUTCOME_UNKNOWN);
        } else {
            intake_complete(&client->intake, batch->ids[i] & ~RING_CANCEL, &result);
            completed++;
        }
    }
    intake_count(client, completed, result.cause);
}

static struct ring_result result_of(const struct transfer *transfer)
{
    uint64_t bytes = transfer_bytes_in_place(transfer);
    enum cause cause = final_cause(transfer, bytes);
    bool missed_riders = buffer_size(&transfer->riders) && transfer->answer;
    bool unknown = (cause || missed_riders) && (transfer->unknown || chunks_may_land(transfer) ||
                                                (transfer->spread && spread_may_land(transfer)));
    /* Bytes can be sent again by the next daemon, but a word that may have changed cannot. */
    if (cause == CAUSE_RETRY && unknown && transfer->word_pending && bytes == transfer->request.size)
        cause = CAUSE_DAEMON_LOST;
    if (unknown && !transfer->parent)
        cause = cause_when_unknown(cause);
    bool answered = transfer->request.op == RING_ATOMIC || buffer_size(&transfer->riders);
    return (struct ring_result){.status = cause_status(cause),
                                .cause = (uint16_t)cause,
                                .flags = unknown ? RING_OUTCOME_UNKNOWN : 0,
                                .path = transfer->plan.path,
                                .value = answered ? transfer->answer : bytes,
                                .started = transfer->started,
                                .finished = clock_now()};
}

void transfer_report(struct transfer *transfer)
{
    struct client *client = transfer->client;
    struct ring_result result = result_of(transfer);
    transfer->reported = true;
    side_end_request(client->node, &transfer->src);
    side_end_request(client->node, &transfer->dst);
    side_end_request(client->node, &transfer->word);
    if (transfer->parent) {
        transfer->parent->transfer = NULL;
        transfer->parent->done(transfer->parent, &result);
        return;
    }
    if (unlikely(client->node->stopping) && (result.flags & RING_OUTCOME_UNKNOWN))
        mark_unsettled(transfer);
    intake_untrack(client, transfer, result.cause);
    if (result.cause == CAUSE_RETRY)
        return;
    client->bytes += transfer->request.op == RING_COPY ? result.value : 0;
    if (unlikely(result.cause || result.finished - result.started > client->node->options.slow_request) &&
        !(transfer->batch && splits_batch(result.cause)))
        recent_note(client, &transfer->request, &result, transfer->batch ? transfer->batch->count : 1,
                    transfer_peer(transfer));
    if (transfer->batch && result.cause) {
        report_failed_batch(transfer, result);
        return;
    }
    if (transfer->batch)
        batch_complete(transfer->batch, &client->intake, &result);
    else
        intake_complete(&client->intake, transfer->request.id, &result);
    intake_count(client, transfer->batch ? transfer->batch->count : 1, result.cause);
}
