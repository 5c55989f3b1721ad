/* Each CUDA call of a new agent fails in its turn: at its start, its first imports, copies and kernels. A
 * region that falls back says why, a copy is right or fails clearly, nothing leaks, and all works the next
 * time. */
#include "tests/system/turn_cases.h"

#ifdef HAVE_CUDA

#define SIZE (64 * KIB)
#define PAGES 16U

struct stage {
    struct daemon *daemon;
    struct turns *turns;
    gpurdma_client *client;
    bool may_fail;
    size_t log_read;
};

/* What the daemon has logged since the last call. */
static const char *news(struct stage *stage)
{
    const char *log = daemon_log(stage->daemon), *unread = log + stage->log_read;
    stage->log_read = strlen(log);
    return unread;
}

static struct buffer *checked(const struct stage *stage, struct buffer *buffer)
{
    struct gpurdma_region_info info = region_info(buffer->region);
    if (!(info.ways & GPURDMA_WAY_IPC) && !(stage->may_fail && strstr(info.why, "CUDA_ERROR_")))
        fail_because("after %s, a region is staged: %s", stage->turns->failed, info.why);
    return buffer;
}

static struct buffer *gpu_buffer(const struct stage *stage, enum memory kind)
{
    return checked(stage, buffer_new(stage->client, kind, SIZE, 0));
}

/* With flags, page by page and backwards, so that no two pages merge. */
static void copy(const struct stage *stage, const struct buffer *dst, const struct buffer *src,
                 unsigned flags)
{
    static uint64_t seed;
    uint64_t offsets[PAGES];
    gpurdma_request request;
    for (size_t i = 0; i < PAGES; i++)
        offsets[i] = (PAGES - 1 - i) * (SIZE / PAGES);
    buffer_fill(src, ++seed);
    must(gpurdma_copy_pages(dst->region, offsets + (flags ? 0 : PAGES - 1), src->region,
                            offsets + (flags ? 0 : PAGES - 1), flags ? PAGES : 1, flags ? SIZE / PAGES : SIZE,
                            OPTS(.flags = flags), &request));
    int status = result_of(stage->client, request);
    if (status == -EIO && stage->may_fail && !stage->turns->lasting) {
        expect_text(gpurdma_last_error(), "see the daemon's log");
        expect_text(daemon_log(stage->daemon) + stage->log_read, TURN_ERROR_NAME);
        return;
    }
    must(status);
    buffer_expect_all(dst, seed);
}

static void use_one_gpu(const struct stage *stage)
{
    struct buffer *vmm = gpu_buffer(stage, MEMORY_GPU_VMM), *legacy = gpu_buffer(stage, MEMORY_GPU_INTERIOR),
                  *host = buffer_new(stage->client, MEMORY_SHARED, SIZE, 0);
    copy(stage, vmm, host, 0);
    copy(stage, host, legacy, GPURDMA_NO_PACK_SRC | GPURDMA_NO_PACK_DST);
    copy(stage, legacy, vmm, GPURDMA_PACK_SRC | GPURDMA_PACK_DST);
    copy(stage, host, vmm, GPURDMA_PACK_SRC | GPURDMA_NO_PACK_DST);
    copy(stage, vmm, host, GPURDMA_PACK_SRC | GPURDMA_PACK_DST);
}

static void release_region(void *region)
{
    must(gpurdma_release(region));
}

static void use_two_gpus(const struct stage *stage)
{
    struct buffer *first = gpu_buffer(stage, MEMORY_GPU), second = {.kind = MEMORY_GPU, .size = SIZE};
    must(gpurdma_alloc(stage->client, 1, SIZE, (void **)&second.address, &second.region));
    cleanup_add(release_region, second.region);
    checked(stage, &second);
    copy(stage, &second, first, 0);
    copy(stage, first, &second, GPURDMA_PACK_SRC | GPURDMA_PACK_DST);
}

static bool agent_serves(const struct stage *stage, struct buffer **kept)
{
    if (*kept)
        buffer_free(*kept);
    *kept = buffer_new(stage->client, MEMORY_GPU_INTERIOR, 1, 0);
    return region_info((*kept)->region).ways & GPURDMA_WAY_IPC;
}

/* Returns what the agent still has of CUDA when the round's regions are gone. One more keeps it from leaving.
 */
static uint64_t play_round(struct stage *stage, void (*use)(const struct stage *), bool may_fail)
{
    struct turns *turns = stage->turns;
    struct buffer *kept = NULL;
    uint64_t mark = cleanup_mark();
    if ((stage->may_fail = may_fail)) {
        turn_begin(turns);
        use(stage);
        turn_end(turns);
        printf("round %u: %s fails\n%s", turns->round, turns->failed, news(stage));
    }
    wait_until(agent_serves(stage, &kept));
    uint64_t inner_mark = cleanup_mark();
    stage->may_fail = false;
    use(stage);
    /* The agent keeps the client's bounce slots, so every round has it open them. */
    copy(stage, gpu_buffer(stage, MEMORY_GPU), buffer_new(stage->client, MEMORY_MALLOC, SIZE, 0), 0);
    cleanup_to(inner_mark);
    cleanup_now(kept);
    cleanup_to(mark);
    wait_until(!pid_is_alive(turns->pid));
    return turn_objects(turns);
}

static void sweep(struct stage *stage, void (*use)(const struct stage *))
{
    uint64_t objects = play_round(stage, use, false);
    uint32_t first = stage->turns->round;
    do {
        if (play_round(stage, use, true) > objects)
            fail_because("the agent leaks after %s", stage->turns->failed);
    } while (stage->turns->failed[0]);
    require(stage->turns->round > first + 1);
}

static void each_call_fails(const void *lasting)
{
    need_double();
    const char *path = turns_file();
    struct stage stage = {.turns = turns_map(path)};
    stage.daemon = daemon_start(&(struct daemon_options){
        .local = true,
        .arguments = WORDS("--agent-idle", "10ms", "--staging-bytes", "4M"),
        .environment = WORDS(scoped_text("CUDA_DOUBLE_TURNS=%s", path), "CUDA_DOUBLE_LATENCY_US=0")});
    stage.client = client_open(stage.daemon);
    if (lasting)
        turns_make_lasting(stage.turns);
    sweep(&stage, use_one_gpu);
    sweep(&stage, use_two_gpus);
    printf("%u calls failed\n", stage.turns->round - 2);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {CASE_WITH("each_call_fails_once", each_call_fails, NULL),
                                      CASE_WITH("each_call_faults", each_call_fails, "lasting")};
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}

#endif
