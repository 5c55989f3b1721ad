/* Runs, and the progress of their queue. */
#include "daemon/device/set.h"

#define QUEUE_RUNS_MAX 256U
#define QUEUE_RUNS_ASSURED 2U /* so that queues to a stuck peer hold up no other */
#define CLIENT_TRANSFERS_MAX 4096U

static void advance_later(struct task *task)
{
    queue_advance(container_of(task, struct device_queue, advancing));
}

void queue_init(struct device_queue *queue, struct device_set *set, uint32_t index)
{
    uint64_t slots_before = (uint64_t)index * set->depth;
    *queue = (struct device_queue){
        .set = set,
        .entries = (struct device_entry *)(set->base + set->map.entries) + slots_before,
        .progress = (uint64_t *)(set->base + set->map.progress + (uint64_t)index * DEVICE_LINE_BYTES),
        .values = set->map.values + slots_before * sizeof(uint64_t)};
    list_init(&queue->runs);
    task_init(&queue->advancing, advance_later);
}

void queue_fail(struct device_queue *queue, uint64_t entry, enum cause cause)
{
    if (queue->cause && queue->failed <= entry)
        return;
    queue->cause = cause;
    queue->failed = entry;
}

bool queue_has_room(const struct device_queue *queue)
{
    return queue->run_count < QUEUE_RUNS_ASSURED ||
           (queue->run_count < QUEUE_RUNS_MAX && queue->set->client->intake.held < CLIENT_TRANSFERS_MAX);
}

static void run_free(struct run *run)
{
    run->queue->run_count--;
    run->queue->data_runs -= !run->notifies;
    list_remove(&run->link);
    free(run);
}

/* A run that a stop has interrupted stays, for queue_park. */
static void run_ended(struct errand *errand, const struct ring_result *result)
{
    struct run *run = container_of(errand, struct run, errand);
    struct device_queue *queue = run->queue;
    if (result->cause != CAUSE_RETRY) {
        if (result->cause)
            queue_fail(queue, run->first, result->cause);
        else
            queue->set->client->bytes += result->value;
        run_free(run);
    }
    engine_defer(queue->set->client->node, &queue->advancing);
    set_attend(queue->set);
    set_let_go(queue->set);
}

struct run *run_new(struct device_queue *queue, bool notifies, uint16_t dst)
{
    struct run *run = malloc(sizeof(*run));
    if (!run)
        return NULL;
    *run = (struct run){.queue = queue,
                        .first = queue->taken,
                        .end = queue->taken + 1,
                        .notifies = notifies,
                        .dst = dst,
                        .errand.done = run_ended};
    list_append(&queue->runs, &run->link);
    queue->run_count++;
    queue->data_runs += !notifies;
    return run;
}

static void run_start(struct run *run, struct order *order)
{
    struct device_set *set = run->queue->set;
    order->request.priority = set->priority;
    run->started = true;
    set_hold(set);
    transfer_run(set->client, order, &run->errand);
}

/* The agent's kernels, and a library thread's CUDA calls, may have to wait for the very kernel that posted.
 */
static void keep_off_the_gpu(struct ring_request *request, const struct handle *handle, unsigned no_pack)
{
    const struct region *region = handle_region(handle);
    if (!region->gpu)
        return;
    request->copy_flags |= COPY_PLAIN | no_pack;
    request->avoid_channels |= region->ways & WAY_STAGED ? CHANNEL_STAGED : 0;
}

static bool list_pieces(struct client *client, struct order *order, const struct run_piece *pieces,
                        uint32_t count)
{
    size_t list_bytes = layout_bytes(LAYOUT_LIST, count);
    struct blob *blob = blob_new(client, 2 * list_bytes);
    if (!blob)
        return false;
    struct layout *dst = (void *)blob->words, *src = (void *)((uint8_t *)blob->words + list_bytes);
    bool dst_is_whole = true, src_is_whole = true;
    *dst = *src = (struct layout){.kind = LAYOUT_LIST, .count = count};
    for (uint64_t i = 0, begin = 0; i < count; begin = pieces[i++].end) {
        dst->words[2 * i] = pieces[i].dst;
        src->words[2 * i] = pieces[i].src;
        dst->words[2 * i + 1] = src->words[2 * i + 1] = pieces[i].end;
        dst_is_whole &= pieces[i].dst == pieces[0].dst + begin;
        src_is_whole &= pieces[i].src == pieces[0].src + begin;
    }
    order->dst.blob = order->src.blob = blob;
    if (!dst_is_whole)
        order->dst.extent = (struct extent){dst, 0};
    if (!src_is_whole)
        order->src.extent = (struct extent){src, 0};
    return true;
}

void run_copy(struct run *run, struct handle *src, const struct run_piece *pieces, uint32_t count)
{
    struct device_set *set = run->queue->set;
    struct order order = {.request.size = pieces[count - 1].end,
                          .dst = {set->regions[run->dst].handle, .extent.position = pieces[0].dst},
                          .src = {src, .extent.position = pieces[0].src},
                          .streaming = pieces[count - 1].end >= 8 * MIB};
    if (count > 1 && !list_pieces(set->client, &order, pieces, count)) {
        queue_fail(run->queue, run->first, CAUSE_NO_MEMORY);
        run_free(run);
        return;
    }
    keep_off_the_gpu(&order.request, order.dst.handle, COPY_NO_PACK_DST);
    keep_off_the_gpu(&order.request, order.src.handle, COPY_NO_PACK_SRC);
    run_start(run, &order);
    blob_unref(order.src.blob);
}

static void run_notify(struct run *run)
{
    struct device_set *set = run->queue->set;
    struct ring_request request = {.op = RING_COPY,
                                   .priority = set->priority,
                                   .word_kind = ATOMIC_ADD,
                                   .word_offset = run->word * sizeof(uint64_t),
                                   .word_operand = run->count};
    run->started = true;
    set_hold(set);
    transfer_signal(set->client, &request, set->regions[run->dst].handle, set->memory, &run->errand);
}

static bool follows_failure(const struct run *run)
{
    return run->queue->cause && run->first >= run->queue->failed;
}

static void drop_runs_after_failure(struct device_queue *queue)
{
    list_for_each (struct run, run, &queue->runs, link) {
        if (!follows_failure(run))
            continue;
        if (run->errand.transfer)
            transfer_abort(run->errand.transfer, CAUSE_CANCELLED);
        else
            run_free(run);
    }
}

static void start_notifications(struct device_queue *queue)
{
    list_for_each (struct run, run, &queue->runs, link) {
        if (!run->notifies || follows_failure(run))
            return;
        if (!run->started)
            run_notify(run);
    }
}

static uint64_t succeeded(const struct device_queue *queue)
{
    const struct run *run = list_first(&queue->runs, struct run, link);
    uint64_t count = run ? run->first : queue->taken;
    return queue->cause ? MIN(count, queue->failed) : count;
}

static void publish(const struct device_queue *queue, enum cause cause)
{
    /* Whoever sees the count sees the data. */
    __atomic_store_n(queue->progress,
                     succeeded(queue) << DEVICE_STATUS_BITS | (cause ? device_status(cause) : 0),
                     __ATOMIC_RELEASE);
}

void queue_advance(struct device_queue *queue)
{
    const struct client *client = queue->set->client;
    if (!client->node->stopping && !client->closing)
        start_notifications(queue);
    if (queue->cause)
        drop_runs_after_failure(queue);
    publish(queue, queue->run_count ? CAUSE_NONE : queue->cause);
}

static void mark_done(const struct device_queue *queue, uint64_t from, uint64_t to, bool notifications)
{
    for (uint64_t number = from; number < to; number++) {
        uint64_t *word = &queue_entry(queue, number)->header.word;
        union device_header header = {__atomic_load_n(word, __ATOMIC_RELAXED)};
        if ((header.op == DEVICE_NOTIFY) != notifications)
            continue;
        header.op = DEVICE_DONE;
        __atomic_store_n(word, header.word, __ATOMIC_RELAXED);
    }
}

static void mark_outside_runs(const struct device_queue *queue, bool notifications)
{
    uint64_t from = succeeded(queue);
    list_for_each (struct run, run, &queue->runs, link) {
        if (run->notifies == notifications) {
            mark_done(queue, from, run->first, notifications);
            from = run->end;
        }
    }
    mark_done(queue, from, queue->taken, notifications);
}

void queue_park(struct device_queue *queue)
{
    task_cancel(&queue->advancing);
    if (!queue->cause) {
        mark_outside_runs(queue, false);
        mark_outside_runs(queue, true);
    }
    publish(queue, queue->cause);
    list_for_each (struct run, run, &queue->runs, link)
        run_free(run);
}
