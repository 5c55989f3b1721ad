/* Large messages between two daemons. The receiver is a thread on node 1, with a client of its own. */
#include <pthread.h>
#include <stdio.h>

#include "tests/bench/perftest.h"
#include "tests/bench/stream.h"
#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/gpu_memory.h"
#include "tests/support/party.h"

#ifdef HAVE_CUDA
#include "gpu-agent/driver.h"
#endif

enum { MESSAGE_TAG, ANSWER_TAG };

/* One side's buffer, and for an unpipelined transfer the GPU memory that is copied to or from it whole. */
struct side {
    struct party party;
    struct buffer *buffer, *behind;
};

struct flow {
    struct stream stream; /* for its work, its offsets and its check */
    struct side sender, receiver;
    unsigned count;
};

static void *receive_all(void *argument)
{
    const struct flow *flow = argument;
    const struct stream_work *work = &flow->stream.work;
    const struct side *side = &flow->receiver;
    gpurdma_request requests[STREAM_WINDOW_MAX] = {0};
    for (unsigned i = 0; i < flow->count + work->window; i++) {
        unsigned slot = i % work->window;
        uint8_t *place = side->buffer->address + slot * work->size;
        if (i >= work->window) {
            await_bytes(side->party.client, requests[slot], work->size);
            if (side->behind)
                gpu_memory_copy(side->behind->address, place, work->size);
            if (work->window == 1 || i == flow->count + work->window - 1)
                must(gpurdma_send(side->party.endpoint, side->party.other, ANSWER_TAG, NULL, 0, NULL, NULL));
        }
        if (i < flow->count)
            requests[slot] = party_recv(&side->party, MESSAGE_TAG, place, work->size, NULL);
    }
    return NULL;
}

/* With a window of one, each message has been received before the next begins. */
static void send_all(struct flow *flow)
{
    const struct stream_work *work = &flow->stream.work;
    const struct side *side = &flow->sender;
    gpurdma_request requests[STREAM_WINDOW_MAX] = {0};
    for (unsigned i = 0; i < flow->count + work->window; i++) {
        unsigned slot = i % work->window;
        if (i >= work->window) {
            await_bytes(side->party.client, requests[slot], work->size);
            if (work->window == 1 || i == flow->count + work->window - 1)
                await_bytes(side->party.client, party_recv(&side->party, ANSWER_TAG, NULL, 0, NULL), 0);
        }
        if (i >= flow->count)
            continue;
        uint64_t offset = stream_next_source(&flow->stream, slot);
        if (side->behind)
            gpu_memory_copy(side->buffer->address + offset, side->behind->address + offset, work->size);
        requests[slot] =
            party_send(&side->party, MESSAGE_TAG, side->buffer->address + offset, work->size, NULL);
    }
}

static uint64_t time_messages(const struct series *series, struct flow *flow, unsigned count)
{
    pthread_t receiver;
    flow->count = count;
    move_to_node(series, 1);
    require(pthread_create(&receiver, NULL, receive_all, flow) == 0);
    move_to_node(series, 0);
    uint64_t began = clock_now();
    send_all(flow);
    uint64_t took = clock_now() - began;
    pthread_join(receiver, NULL);
    return took;
}

/* Returns the microseconds that one message takes. */
static double flow_run(const struct series *series, struct flow *flow)
{
    const struct stream_work *work = &flow->stream.work;
    time_messages(series, flow, work->window);
    uint64_t took = time_messages(series, flow, work->count);
    stream_check(&flow->stream, flow->receiver.behind ?: flow->receiver.buffer);
    return (double)took / MICROSECOND / work->count;
}

static struct flow *flow_new(const struct series *series, const struct stream_work *wanted)
{
    struct flow *flow = scoped_alloc(sizeof(*flow));
    struct stream_work *work = &flow->stream.work;
    struct daemon_options options = {.verbs = wanted->route.verbs,
                                     .arguments = WORDS("--peer-timeout", "40000")};
    *work = *wanted;
    if (series->rehearsal) {
        work->size = MIN(work->size, 4 * MIB);
        work->count = work->window + 1;
    }
    move_to_node(series, 1);
    struct party receiver = party_new(daemon_start(&options), 0);
    struct buffer *target = buffer_new(receiver.client, work->dst, work->size * work->window, 0);
    move_to_node(series, 0);
    struct party sender = party_new(work->route.one_node ? receiver.daemon : daemon_start(&options), 0);
    parties_meet(&sender, &receiver);
    flow->sender =
        (struct side){sender, buffer_new(sender.client, work->src, work->size + MIB, SOURCE_SEED), NULL};
    flow->receiver = (struct side){receiver, target, NULL};
    return flow;
}

static void *prepare(const struct series *series)
{
    return flow_new(series, series->work);
}

static double measure_rate(const struct series *series)
{
    struct flow *flow = series->rig;
    double rate = (double)flow->stream.work.size / MIB / flow_run(series, flow) * 1e6;
    if (flow->stream.work.route.verbs)
        require(daemon_counter(flow->sender.party.daemon, "verbs_bytes_written") >=
                flow->stream.work.size * flow->stream.work.count);
    return rate;
}

struct gpu_rig {
    struct flow *gpu, *host, *unpipelined;
};

#ifdef HAVE_CUDA
static void unpin(void *address)
{
    gpu_enter();
    must_cuda(cuda_driver()->cuMemHostUnregister(address));
    gpu_leave();
}

static void pin(const struct buffer *buffer)
{
    gpu_enter();
    must_cuda(cuda_driver()->cuMemHostRegister(buffer->address, buffer->size, 0));
    gpu_leave();
    cleanup_add(unpin, buffer->address);
}
#else
static void pin(const struct buffer *buffer)
{
    (void)buffer;
}
#endif

static void *prepare_gpu(const struct series *series)
{
    struct gpu_rig *rig = scoped_alloc(sizeof(*rig));
    struct stream_work on_host = *(const struct stream_work *)series->work;
    on_host.src = on_host.dst = MEMORY_SHARED;
    *rig = (struct gpu_rig){flow_new(series, series->work), flow_new(series, &on_host),
                            flow_new(series, &on_host)};
    struct side *sender = &rig->unpipelined->sender, *receiver = &rig->unpipelined->receiver;
    sender->behind = buffer_new(sender->party.client, MEMORY_GPU, sender->buffer->size, SOURCE_SEED);
    receiver->behind = buffer_new(receiver->party.client, MEMORY_GPU, receiver->buffer->size, 0);
    buffer_fill(sender->buffer, 0);
    pin(sender->buffer);
    pin(receiver->buffer);
    return rig;
}

static double measure_gpu(const struct series *series)
{
    const struct gpu_rig *rig = series->rig;
    double unpipelined = flow_run(series, rig->unpipelined);
    if (!series->rehearsal)
        snprintf(series->note, NOTE_MAX, "unpipelined (copy to pinned memory, send, copy): %.0f us",
                 unpipelined);
    return flow_run(series, rig->gpu);
}

static double measure_host(const struct series *series, unsigned setting)
{
    (void)setting;
    return flow_run(series, ((const struct gpu_rig *)series->rig)->host);
}

static double measure_reads(const struct series *series, unsigned setting)
{
    (void)setting;
    return perftest_rate(series, "ib_read_bw", &((const struct flow *)series->rig)->stream.work);
}

static const struct peer host_to_host = {.name = "host to host", .measure = measure_host};
static const struct peer reads = {
    .name = "ib_read_bw", .problem = perftest_problem, .measure = measure_reads};

static const struct stream_work over_tcp = {
    {"tag_bw", 64 * MIB, 16, 2, MIB_PER_SECOND}, .size = 64 * MIB, .count = 16, .window = 2};
static const struct stream_work over_verbs = {.route.verbs = true, .size = 4 * MIB, .count = 16, .window = 3};
static const struct stream_work between_gpus = {
    .src = MEMORY_GPU, .dst = MEMORY_GPU, .size = 4 * MIB, .count = 200, .window = 1};

static const struct row rows[] = {
    {"two daemons, 64 MiB messages", MIB_PER_SECOND, ON_HOST, 1.1, &ucx_peer, &over_tcp, prepare,
     measure_rate},
    {"verbs, 4 MiB messages, in a guest", MIB_PER_SECOND, IN_GUEST, 0.9, &reads, &over_verbs, prepare,
     measure_rate},
    {"4 MiB message, GPU to GPU across two daemons", MICROSECONDS, ON_GPU, 1.15, &host_to_host, &between_gpus,
     prepare_gpu, measure_gpu},
};

const struct rows large_message_rows = {rows, ARRAY_SIZE(rows)};
