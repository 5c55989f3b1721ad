/* Turns a transfer's end into its requests' results. */
#include "daemon/control/client.h"
#include "daemon/engine/chunk.h"
#include "daemon/engine/spread.h"

uint64_t transfer_bytes_in_place(const struct transfer *transfer)
{
    uint64_t bytes = MIN(transfer->next, transfer->missing);
    list_for_each (struct chunk, chunk, &transfer->chunks, in_transfer)
        bytes = MIN(bytes, chunk->position);
    return bytes;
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

static void report_batch(struct transfer *transfer, struct ring_result *result)
{
    const struct batch *batch = transfer->batch;
    struct ring_request request = transfer->request;
    bool split = splits_batch(result->cause) && !transfer->client->closing;
    uint64_t begin = 0;
    for (uint32_t i = 0; i < batch->count; i++) {
        uint64_t end = batch->src->words[2 * i + 1];
        request.id = batch->ids[i] & ~RING_CANCEL;
        request.size = end - begin;
        begin = end;
        if (unlikely(split && request.id == batch->ids[i])) {
            request.src_at = batch->src->words[2 * i];
            request.dst_at = batch->dst->words[2 * i];
            intake_resubmit(transfer->client, &request);
            continue;
        }
        result->value = result->cause ? 0 : request.size;
        intake_complete(transfer->client, request.id, result);
    }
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
    intake_untrack(client, transfer, result.cause);
    if (result.cause == CAUSE_RETRY)
        return;
    client->bytes += transfer->request.op == RING_COPY ? result.value : 0;
    if (transfer->batch)
        report_batch(transfer, &result);
    else
        intake_complete(client, transfer->request.id, &result);
}
