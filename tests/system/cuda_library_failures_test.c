/* Each CUDA call of the library's set-up paths fails in its turn. A call that fails once gives a clear error
 * or a way round that says why, leaks nothing, and works the next time. A lasting fault hangs nothing. */
#include "tests/system/stream_cases.h"
#include "tests/system/turn_cases.h"

#ifdef HAVE_CUDA
#include <limits.h>

#include "gpu-agent/gpu.h"
#include "tests/support/layouts.h"
#include "tests/support/party.h"
#include "tests/support/ranks.h"

#define SIZE (320 * KIB) /* beyond the largest message that needs no registration */
#define MEMORY_POOL MEMORY_KINDS

/* One round's belongings. */
struct stage {
    const struct turns *turns;
    enum memory kind;
    gpurdma_client *client;
    struct buffer *host, *gpu, *other;
    gpurdma_region *region;
    uint8_t *address;
    struct party party;
    struct lane *lane;
    gpurdma_group *group;
    gpurdma_device *device;
    struct gpu_memory *memory;
    struct gpu_offer offer;
    uint64_t seed;
};

/* Only `act` runs while calls may fail. It returns a negative errno, and leaves the text as the last error.
 */
struct play {
    const char *name;
    void (*prepare)(struct stage *stage); /* before each act */
    int (*act)(struct stage *stage);
    void (*finish)(struct stage *stage, bool succeeded); /* after each act: checks it, and lets go */
    enum memory kind;
    const char *setting;
};

static void expect_reason(const struct stage *stage, const char *why)
{
    if (!stage->turns->failed[0])
        fail_because("no call has failed, and yet: %s", why);
    expect_text(why, TURN_ERROR_NAME);
}

static void expect_gpu_holds(const struct stage *stage, size_t size, uint64_t seed)
{
    buffer_expect(&(struct buffer){.kind = MEMORY_GPU, .address = stage->address, .size = SIZE}, 0, size,
                  seed, 0);
}

static void prepare_host(struct stage *stage)
{
    stage->host = buffer_new(stage->client, MEMORY_SHARED, SIZE, ++stage->seed);
    stage->region = NULL;
}

static int upload(const struct stage *stage)
{
    static const uint64_t halves[] = {SIZE / 2, 0};
    gpurdma_request request;
    return gpurdma_copy_pages(stage->region, halves, stage->host->region, halves, 2, SIZE / 2,
                              OPTS(.flags = GPURDMA_NO_PACK_SRC | GPURDMA_NO_PACK_DST), &request)
               ?: result_of(stage->client, request);
}

static int allocate(struct stage *stage)
{
    return gpurdma_alloc(stage->client, 0, SIZE, (void **)&stage->address, &stage->region) ?: upload(stage);
}

static void finish_region(struct stage *stage, bool succeeded)
{
    if (!stage->region)
        return;
    struct gpurdma_region_info info = region_info(stage->region);
    bool is_staged = stage->kind == MEMORY_MANAGED || stage->kind == MEMORY_POOL;
    bool is_slowed = !succeeded || !strcmp(stage->turns->failed, "cuMemHostRegister") ||
                     !strcmp(stage->turns->failed, "cuCtxSetFlags");
    require(info.device == 0);
    if ((!is_staged && !(info.ways & GPURDMA_WAY_IPC)) || (is_slowed && stage->seed == 1))
        expect_reason(stage, info.why);
    if (succeeded)
        expect_gpu_holds(stage, SIZE, stage->seed);
    must(gpurdma_release(stage->region));
}

static void free_pooled(void *address)
{
    gpu_enter();
    CUDA(cuMemFree((uintptr_t)address));
    gpu_leave();
}

static void delete_memory(void *memory)
{
    gpu_memory_delete(memory);
}

static void prepare_memory(struct stage *stage)
{
    prepare_host(stage);
    if (stage->kind != MEMORY_POOL) {
        cleanup_add(delete_memory, gpu_memory_new(stage->kind, SIZE, &stage->address));
        return;
    }
    gpu_enter();
    CUDA(cuMemAllocAsync((CUdeviceptr *)&stage->address, SIZE, NULL));
    gpu_leave();
    cleanup_add(free_pooled, stage->address);
}

static int register_and_copy(struct stage *stage)
{
    return gpurdma_register(stage->client, stage->address, SIZE, 0, &stage->region) ?: upload(stage);
}

/* A daemon asks for a dma-buf only if it has an RDMA NIC, so this goes below the library. */
static int offer_dmabuf(struct stage *stage)
{
    struct failure failure;
    stage->memory = NULL;
    if (gpu_identify(stage->address, SIZE, &stage->memory, &failure) == 0)
        gpu_offer_make(stage->memory, true, true, &stage->offer);
    else if (!stage->turns->lasting)
        expect_reason(stage, failure.text);
    return 0;
}

static void finish_offer(struct stage *stage, bool succeeded)
{
    (void)succeeded;
    if (!stage->memory)
        return;
    if (stage->offer.dmabuf < 0 || !stage->offer.export)
        expect_reason(stage, stage->offer.why);
    gpu_offer_free(&stage->offer);
    gpu_memory_free(stage->memory);
}

static const size_t sizes[] = {8, 70000, SIZE};

static struct buffer *unregistered(const struct stage *stage, enum memory kind, uint64_t seed)
{
    struct buffer *buffer = buffer_new(stage->client, kind, SIZE, seed);
    buffer_release(buffer);
    return buffer;
}

static void prepare_endpoint(struct stage *stage)
{
    stage->gpu = unregistered(stage, MEMORY_GPU_VMM, ++stage->seed);
    stage->other = unregistered(stage, MEMORY_GPU_INTERIOR, 0);
    if (stage->party.endpoint)
        return;
    stage->party.client = stage->client;
    stage->party = party_beside(&stage->party, 0);
    stage->party.other = party_peer(&stage->party, &stage->party);
}

/* One side's failure may reach the other as the loss of the message; the text that counts names the GPU. */
static int pass_message(const struct stage *stage, uint64_t tag, size_t bytes)
{
    const struct party *party = &stage->party;
    gpurdma_request receive, send;
    int status = gpurdma_recv(party->endpoint, party->other, tag, GPURDMA_EXACT_TAG, stage->other->address,
                              bytes, NULL, &receive);
    if (status < 0)
        return status;
    status = gpurdma_send(party->endpoint, party->other, tag, stage->gpu->address, bytes, NULL, &send)
                 ?: result_of(party->client, send);
    if (status == 0)
        return result_of(party->client, receive);
    gpurdma_cancel(party->client, receive);
    return status;
}

static int pass_messages(struct stage *stage)
{
    int status = 0;
    for (size_t i = 0; i < ARRAY_SIZE(sizes) && status == 0; i++)
        status = pass_message(stage, stage->seed * ARRAY_SIZE(sizes) + i, sizes[i]);
    return status;
}

static void finish_messages(struct stage *stage, bool succeeded)
{
    if (succeeded)
        buffer_expect_all(stage->other, stage->seed);
    gpurdma_endpoint_close(stage->party.endpoint);
    stage->party.endpoint = NULL;
}

/* Small, through scratch, and from region to region. Each adds the mate's zeros. */
static int reduce_three_ways(gpurdma_client *client, gpurdma_group *group, const struct buffer *loose,
                             const struct buffer *registered)
{
    const struct buffer *buffers[] = {loose, loose, registered};
    int status = 0;
    for (size_t i = 0; i < ARRAY_SIZE(buffers) && status == 0; i++) {
        gpurdma_request request;
        status = gpurdma_allreduce(group, buffers[i]->address + SIZE / 2, buffers[i]->address,
                                   i ? SIZE / 2 / sizeof(uint64_t) : 1, GPURDMA_UINT64, GPURDMA_SUM, NULL,
                                   &request)
                     ?: result_of(client, request);
    }
    return status;
}

static void be_the_mate(struct child *parent, const void *socket)
{
    struct stage stage = {.client = client_open_socket(socket)};
    const struct buffer *loose = unregistered(&stage, MEMORY_GPU_INTERIOR, 0),
                        *registered = buffer_new(stage.client, MEMORY_GPU, SIZE, 0);
    (void)parent;
    for (;;) {
        if (gpurdma_group_join(stage.client, "turns", 1, 2, NULL, &stage.group) < 0)
            continue;
        reduce_three_ways(stage.client, stage.group, loose, registered);
        gpurdma_group_close(stage.group);
    }
}

static void prepare_group(struct stage *stage)
{
    stage->other = unregistered(stage, MEMORY_GPU_INTERIOR, ++stage->seed);
    stage->gpu = buffer_new(stage->client, MEMORY_GPU_VMM, SIZE, stage->seed);
    must(gpurdma_group_join(stage->client, "turns", 0, 2, GROUP_OPTS(.join_timeout_ms = PATIENCE_MS),
                            &stage->group));
}

static int reduce(struct stage *stage)
{
    return reduce_three_ways(stage->client, stage->group, stage->other, stage->gpu);
}

static void finish_group(struct stage *stage, bool succeeded)
{
    struct gpurdma_group_info info = group_info(stage->group);
    const char *failed = stage->turns->failed;
    if (stage->seed == 1 && !strncmp(failed, "cuModule", strlen("cuModule")))
        require(succeeded && info.why[0]);
    if (info.why[0])
        expect_reason(stage, info.why);
    if (succeeded) {
        buffer_expect(stage->other, SIZE / 2, SIZE / 2, stage->seed, 0);
        buffer_expect(stage->gpu, SIZE / 2, SIZE / 2, stage->seed, 0);
    }
    gpurdma_group_close(stage->group);
}

static void prepare_stream(struct stage *stage)
{
    prepare_host(stage);
    stage->gpu = buffer_new(stage->client, stage->kind, SIZE, 0);
    stage->lane = stage->lane ?: lane_new();
}

static int copy_on_stream(struct stage *stage)
{
    return copy_now(stage->client, stage->gpu->region, 0, stage->host->region, 0, SIZE, ON(stage->lane));
}

static void finish_stream(struct stage *stage, bool succeeded)
{
    lane_finish(stage->lane);
    if (succeeded)
        buffer_expect_all(stage->gpu, stage->seed);
}

static void prepare_capture(struct stage *stage)
{
    prepare_stream(stage);
    CUDA(cuStreamBeginCapture(stage->lane->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
}

static int capture(struct stage *stage)
{
    const struct gpurdma_layout *dst = LAYOUT(CONTIGUOUS, .region = stage->gpu->region, .bytes = SIZE);
    const struct gpurdma_copy_opts *opts = ON(stage->lane);
    gpurdma_prepared *prepared;
    must(gpurdma_prepare(&dst, 1, LAYOUT(CONTIGUOUS, .region = stage->host->region, .bytes = SIZE),
                         &prepared));
    return gpurdma_replay(prepared, &opts, NULL);
}

static void finish_capture(struct stage *stage, bool succeeded)
{
    CUgraphExec instance = lane_end_capture(stage->lane);
    if (succeeded) {
        CUDA(cuGraphLaunch(instance, stage->lane->stream));
        finish_stream(stage, true);
    }
    CUDA(cuGraphExecDestroy(instance));
}

static int open_queues(struct stage *stage)
{
    struct gpurdma_device_opts opts = {
        .size = sizeof(opts), .depth = 4, .notifications = stage->host->region};
    struct gpurdma_device_view view;
    stage->device = NULL;
    return gpurdma_device_open(stage->client, &opts, &stage->device, &view)
               ?: gpurdma_device_reset(stage->device);
}

static void finish_queues(struct stage *stage, bool succeeded)
{
    if (succeeded)
        must(gpurdma_device_status(stage->device, 0, NULL));
    if (stage->device)
        must(gpurdma_device_close(stage->device));
}

static const struct play plays[] = {
    {"alloc", prepare_host, allocate, finish_region, MEMORY_GPU, NULL},
    {"alloc_without_vmm", prepare_host, allocate, finish_region, MEMORY_GPU, "CUDA_DOUBLE_VMM=0"},
    {"register_interior", prepare_memory, register_and_copy, finish_region, MEMORY_GPU_INTERIOR, NULL},
    {"register_vmm", prepare_memory, register_and_copy, finish_region, MEMORY_GPU_VMM, NULL},
    {"register_managed", prepare_memory, register_and_copy, finish_region, MEMORY_MANAGED, NULL},
    {"register_pool", prepare_memory, register_and_copy, finish_region, MEMORY_POOL, NULL},
    {"offer_dmabuf", prepare_memory, offer_dmabuf, finish_offer, MEMORY_GPU_INTERIOR, NULL},
    {"messages", prepare_endpoint, pass_messages, finish_messages, MEMORY_GPU, NULL},
    {"collectives", prepare_group, reduce, finish_group, MEMORY_GPU, NULL},
    {"stream", prepare_stream, copy_on_stream, finish_stream, MEMORY_MANAGED, NULL},
    {"graph", prepare_capture, capture, finish_capture, MEMORY_MANAGED, NULL},
    {"device_queues", prepare_host, open_queues, finish_queues, MEMORY_GPU, NULL},
};

struct script {
    size_t play;
    char socket[PATH_MAX], turns[PATH_MAX];
};

static CUcontext current_context(void)
{
    CUcontext context = NULL;
    cuda_driver()->cuCtxGetCurrent(&context);
    return context;
}

/* Returns whether it has succeeded. */
static bool act_once(const struct play *play, struct stage *stage, struct turns *turns)
{
    play->prepare(stage);
    turn_begin(turns);
    int status = play->act(stage);
    bool has_failed = turn_end(turns);
    const char *text = status < 0 ? gpurdma_last_error() : "it succeeds";
    printf("%s, round %u: %s fails: %s\n", play->name, turns->round, turns->failed, text);
    fflush(stdout);
    if (status < 0 && (!has_failed || status == -ERANGE || !(strstr(text, "CUDA") || strstr(text, "GPU"))))
        fail_because("%s is no clear error", text);
    if (!turns->lasting)
        play->finish(stage, status == 0);
    return status == 0;
}

static void play_round(const struct script *script, struct turns *turns, bool may_fail)
{
    const struct play *play = &plays[script->play];
    uint64_t mark = cleanup_mark();
    struct stage stage = {turns, play->kind, .client = client_open_socket(script->socket)};
    if (!may_fail || !act_once(play, &stage, turns)) {
        play->prepare(&stage);
        must(play->act(&stage));
        play->finish(&stage, true);
    }
    cleanup_to(mark);
}

static void play_all_rounds(struct child *parent, const void *argument)
{
    const struct script *script = argument;
    struct turns *turns = turns_map(script->turns);
    play_round(script, turns, false); /* the double makes some things once */
    do {
        gpu_enter();
        CUDA(cuCtxSetFlags(0));
        gpu_leave();
        uint64_t objects = turn_objects(turns);
        unsigned descriptors = open_descriptors(getpid());
        play_round(script, turns, true);
        require(turn_objects(turns) == objects && !current_context());
        wait_until(open_descriptors(getpid()) <= descriptors);
        child_tell(parent, turns->failed[0] != '\0');
    } while (turns->failed[0]);
}

static void play_one_round(struct child *parent, const void *argument)
{
    const struct script *script = argument;
    (void)parent;
    play_round(script, turns_map(script->turns), true);
}

/* The test's own CUDA calls would fail too, so nothing is cleaned up but the client. */
static void play_until_the_fault(struct child *parent, const void *argument)
{
    const struct script *script = argument;
    struct turns *turns = turns_map(script->turns);
    const struct play *play = &plays[script->play];
    struct stage stage = {turns, play->kind, .client = client_open_socket(script->socket)};
    (void)parent;
    act_once(play, &stage, turns);
    client_close(stage.client);
    _exit(0);
}

static void run_play(const struct play *play, child_body *body)
{
    need_double();
    const char *socket = local_daemon(WORDS("CUDA_DOUBLE_LATENCY_US=0"))->socket, *path = turns_file();
    struct turns *turns = turns_map(path);
    struct script script = {.play = (size_t)(play - plays)};
    snprintf(script.socket, sizeof(script.socket), "%s", socket);
    snprintf(script.turns, sizeof(script.turns), "%s", path);
    if (body == play_until_the_fault)
        turns_make_lasting(turns);
    if (play->act == reduce)
        child_start(be_the_mate, socket, strlen(socket) + 1, WORDS("CUDA_DOUBLE_LATENCY_US=0"));
    do {
        uint64_t mark = cleanup_mark();
        struct child *child = child_start(
            body, &script, sizeof(script),
            WORDS(scoped_text("CUDA_DOUBLE_TURNS=%s", path), "CUDA_DOUBLE_LATENCY_US=0", play->setting));
        while (body == play_all_rounds && child_hear(child))
            continue;
        child_finish(child);
        cleanup_to(mark);
    } while (turns->failed[0]);
    require(turns->round > 2);
    printf("%u calls failed\n", turns->round - 1);
}

static void fails_once(const void *play)
{
    run_play(play, play_all_rounds);
}

/* Nothing has started CUDA before. */
static void fails_in_a_new_process(const void *play)
{
    run_play(play, play_one_round);
}

static void faults(const void *play)
{
    run_play(play, play_until_the_fault);
}

int main(int argc, char **argv)
{
    struct test_case cases[2 * ARRAY_SIZE(plays) + 1], *next = cases;
    *next++ = CASE_WITH("first_alloc_fails_once", fails_in_a_new_process, plays);
    for (const struct play *play = plays; play < plays + ARRAY_SIZE(plays); play++) {
        *next++ = CASE_WITH(scoped_text("%s_fails_once", play->name), fails_once, play);
        *next++ = CASE_WITH(scoped_text("%s_faults", play->name), faults, play);
    }
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}

#endif
