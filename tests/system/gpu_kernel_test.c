/* Kernels that use the device header, through real daemons. `make check-races` runs a part of this under
 * ThreadSanitizer. */
#include "tests/device/party.h"
#include "tests/system/gpu_cases.h"

#ifdef HAVE_CUDA

#define BYTES MIB
#define BLOCKS 2U
#define THREADS 40U /* a whole warp and a short one */
#define ALL_THREADS ((size_t)BLOCKS * THREADS)

struct pair {
    struct daemon *daemons[2];
    const char *trace;
    struct device_party *near, *far;
};

/* On the double, an agent's kernels, memsets, 2D and same-GPU copies never get their turn. */
static struct daemon *daemon_without_cores(const char *trace)
{
    const char *libraries = getenv("TEST_AGENT_LIBRARIES");
    need_gpu();
    return daemon_start(&(struct daemon_options){
        .arguments = WORDS("--staging-bytes", "64M"),
        .environment = WORDS("CUDA_DOUBLE_SM_DELAY_US=3600000000", "CUDA_DOUBLE_LATENCY_US=50",
                             scoped_text("CUDA_DOUBLE_TRACE=%s", trace),
                             libraries ? scoped_text("LD_LIBRARY_PATH=%s", libraries) : NULL)});
}

static struct pair pair_new(bool two_daemons, unsigned depth)
{
    struct pair pair = {.trace = scratch_file("trace", "")};
    pair.daemons[0] = daemon_without_cores(pair.trace);
    pair.daemons[1] = two_daemons ? daemon_without_cores(pair.trace) : pair.daemons[0];
    pair.near = device_party_new(pair.daemons[0], MEMORY_GPU, BYTES);
    pair.far = device_party_new(pair.daemons[1], MEMORY_GPU, BYTES);
    device_party_open(pair.near, pair.far, BLOCKS, depth);
    device_party_open(pair.far, pair.near, BLOCKS, depth);
    return pair;
}

static void expect_only_plain_copies(const struct pair *pair)
{
    if (!on_double())
        return;
    require(count_in_file(pair->trace, "begin HtoD") && count_in_file(pair->trace, "begin DtoH"));
    static const char *const forbidden[] = {"cuLaunchKernel", "cuMemcpyBatch", "cuMemcpy2D", "cuMemcpyPeer",
                                            "begin DtoD"};
    for (size_t i = 0; i < ARRAY_SIZE(forbidden); i++)
        assert_int_equal(count_in_file(pair->trace, forbidden[i]), 0);
}

/* Each scope puts values and scattered words, and gets them back to where they are checked at once. */
static void check_scope(const struct pair *pair, enum scope scope)
{
    enum { VALUES = 0, SCATTERED = 4096, BACK = 16384, ROUND_BYTES = 32768 };
    const uint64_t base = (uint64_t)scope * ROUND_BYTES + BYTES / 2;
    struct script *script =
        SCRIPT(1, STEP(PUT_VALUE, BLOCK, TO_FAR, .dst_offset = base + VALUES, EACH(8)),
               STEP(PUT_VALUE_NOTIFY, BLOCK, TO_FAR, .dst_offset = base + SCATTERED, .size = 8, .stride = 24,
                    .word = 8 + BLOCKS * scope),
               STEP(WAIT_TICKET, BLOCK),
               STEP(GET, BLOCK, .dst = OWN, .src = FAR, .dst_offset = base + BACK,
                    .src_offset = base + VALUES, EACH(8)),
               STEP(WAIT_TICKET, BLOCK), STEP(VERIFY, BLOCK, .dst_offset = base + BACK, .size = 8),
               STEP(GET, BLOCK, .dst = OWN, .src = FAR, .dst_offset = base + SCATTERED,
                    .src_offset = base + SCATTERED, .size = 8, .stride = 24),
               STEP(WAIT, BLOCK), STEP(TEST, BLOCK));
    for (unsigned i = 0; i < SCRIPT_STEPS; i++)
        script->steps[i].scope = scope;
    struct performance *performance = perform(pair->near, script, BLOCKS, THREADS);
    expect_success(performance);
    assert_int_equal(sum_of(performance, 5), 0);
    expect_round(pair->near->data, base + SCATTERED, ALL_THREADS, 24, 0);
    uint64_t groups = scope == BY_THREAD ? THREADS : scope == BY_WARP ? 2 : 1;
    for (size_t block = 0; block < BLOCKS; block++)
        assert_int_equal(buffer_word(pair->far->words, 8 * (8 + BLOCKS * scope + block)), groups);
}

static void kernels_see_their_data_with_plain_copies_alone(const void *setting)
{
    struct pair pair = pair_new(((const struct setting *)setting)->two_daemons, 64);
    for (enum scope scope = BY_THREAD; scope <= BY_BLOCK; scope++)
        check_scope(&pair, scope);
    assert_int_equal(count_stale_words(pair.near, pair.far, BY_BLOCK, 4, BLOCKS, THREADS, 1024), 0);
    assert_int_equal(count_stale_words(pair.near, pair.far, BY_WARP, 4, BLOCKS, 32, 8), 0);
    assert_int_equal(count_stale_words(pair.near, pair.far, BY_THREAD, 4, BLOCKS, 1, 100 * KIB), 0);
    expect_only_plain_copies(&pair);
}

static void scopes_agree_on_results(void)
{
    struct pair pair = pair_new(false, 32);
    struct script *script = SCRIPT(
        1, STEP(PUT_VALUE, BLOCK, TO_FAR, EACH(8)), STEP(WAIT_SOME, BLOCK, .timeout_ns = MILLISECOND),
        STEP(TEST_SOME, WARP, .count = 100),
        STEP(PUT_VALUE_NOTIFY, BLOCK, .dst = FAR, EACH(8), .every = 3, .words = OWN_WORDS, .word = 90,
             .count = 5),
        STEP(WAIT_SOME, BLOCK, .word = 2, .count = 100), STEP(WAIT_SOME, WARP, .word = 2, .count = 100),
        STEP(WAIT, BLOCK), STEP(RESET, BLOCK, .word = 90),
        STEP(PUT, WARP, TO_FAR, .dst_offset = BYTES, .size = 8, .every = 32), STEP(WAIT, BLOCK));
    static const int statuses[] = {-E2BIG, -ETIMEDOUT, -EINPROGRESS, 0, 0, 0, 0, 0, 0, -ERANGE};
    struct performance *performance = perform(pair.near, script, 1, THREADS);
    for (unsigned step = 0; step < ARRAY_SIZE(statuses); step++)
        expect_status(performance, step, statuses[step]);
    assert_int_equal(sum_of(performance, 4), 90 * THREADS);
    assert_int_equal(sum_of(performance, 5), 90 * THREADS);
    assert_int_equal(sum_of(performance, 7), 5 * THREADS);
    uint64_t succeeded, words[THREADS];
    must_fail(ERANGE, gpurdma_device_status(pair.near->device, 0, &succeeded));
    assert_int_equal(succeeded, (THREADS + 2) / 3 + 1);
    buffer_read(pair.far->data, 0, words, sizeof(words));
    for (size_t i = 0; i < THREADS; i++)
        assert_int_equal(words[i], i % 3 ? 0 : SCRIPT_PATTERN(0, i));

    must(gpurdma_device_reset(pair.near->device));
    script = SCRIPT(5, STEP(PUT_VALUE, WARP, TO_FAR, EACH(8), .round_stride = 8 * ALL_THREADS),
                    STEP(WAIT_TICKET, WARP));
    script->queue_shift = 1; /* both blocks contend for one queue */
    expect_success(perform(pair.near, script, BLOCKS, THREADS));
    for (unsigned round = 0; round < 5; round++)
        expect_round(pair.far->data, round * 8 * ALL_THREADS, ALL_THREADS, 8, round);
}

static void a_notification_before_its_data_is_caught(void)
{
    struct pair pair = pair_new(false, 0);
    struct performance *checking =
        performance_start(pair.far,
                          SCRIPT(1, STEP(WAIT_SOME, BLOCK), STEP(VERIFY, BLOCK, .size = 64),
                                 STEP(NOTIFY, BLOCK, TO_FAR), STEP(WAIT, BLOCK)),
                          1, THREADS);
    expect_success(
        perform(pair.near,
                SCRIPT(1, STEP(FILL, BLOCK, .size = 64), STEP(NOTIFY, BLOCK, TO_FAR), STEP(WAIT_SOME, BLOCK),
                       STEP(PUT, BLOCK, TO_FAR, EACH(64)), STEP(WAIT, BLOCK)),
                1, THREADS));
    assert_int_equal(sum_of(performance_finish(checking), 1), 8 * THREADS);
    expect_round(pair.far->data, 0, 8 * THREADS, 8, 0);
}

static void start_stuck_packing(gpurdma_client *client, unsigned count)
{
    struct buffer *gpu = buffer_new(client, MEMORY_GPU, BYTES, 0),
                  *host = buffer_new(client, MEMORY_SHARED, BYTES, 0);
    struct gpurdma_layout scattered = {.size = sizeof(scattered),
                                       .kind = GPURDMA_LAYOUT_STRIDED,
                                       .region = gpu->region,
                                       .bytes = 8,
                                       .dim_count = 1,
                                       .dims = {{64, 16}}};
    struct gpurdma_layout packed = {.size = sizeof(packed), .region = host->region, .bytes = 512};
    for (unsigned i = 0; i < count; i++)
        must(gpurdma_copy_layout(i % 2 ? &packed : &scattered, i % 2 ? &scattered : &packed,
                                 OPTS(.flags = GPURDMA_PACK_SRC | GPURDMA_PACK_DST), NULL));
}

static void another_clients_stuck_kernels_hold_up_nothing(void)
{
    need_double();
    struct pair pair = pair_new(false, 0);
    start_stuck_packing(client_open(pair.daemons[0]), 400); /* more than the agent's ring holds */
    wait_until(count_in_file(pair.trace, "begin kernel"));
    assert_int_equal(count_stale_words(pair.near, pair.far, BY_BLOCK, 2, BLOCKS, THREADS, 64), 0);
    assert_int_equal(count_in_file(pair.trace, "end kernel"), 0);
    daemon_kill(pair.daemons[0]);
}

static void spinning_kernels_are_released(void)
{
    struct pair pair = pair_new(false, 0);
    struct script *wait = SCRIPT(1, STEP(WAIT_SOME, BLOCK, .sender = 1 + OWN, .timeout_ns = UINT64_MAX));
    struct performance *waiting = performance_start(pair.near, wait, BLOCKS, THREADS);
    must(gpurdma_device_close(pair.near->device));
    expect_status(performance_finish(waiting), 0, -ECANCELED);

    device_party_open(pair.near, pair.far, BLOCKS, 0);
    waiting = performance_start(pair.far, wait, BLOCKS, THREADS);
    client_close(pair.far->client);
    expect_status(performance_finish(waiting), 0, -ECANCELED);
    expect_status(perform(pair.near, SCRIPT(1, STEP(WAIT_SOME, WARP)), BLOCKS, THREADS), 0, -EOWNERDEAD);

    waiting = performance_start(pair.near, wait, BLOCKS, THREADS);
    daemon_kill(pair.daemons[0]);
    expect_status(performance_finish(waiting), 0, -ECONNRESET);
}

static void staged_gpu_regions_are_refused(void)
{
    struct daemon *daemon = daemon_without_cores(scratch_file("trace", ""));
    gpurdma_client *client = client_open(daemon);
    struct buffer *others = buffer_new(client_open(daemon), MEMORY_MANAGED, 4 * KIB, 0);
    gpurdma_region *regions[] = {buffer_new(client, MEMORY_MANAGED, 4 * KIB, 0)->region,
                                 buffer_attach(client, others, READ_WRITE)};
    gpurdma_device *device;
    struct gpurdma_device_view view;
    for (size_t i = 0; i < ARRAY_SIZE(regions); i++) {
        struct gpurdma_device_opts opts = {.size = sizeof(opts), .regions = &regions[i], .region_count = 1};
        must_fail(EOPNOTSUPP, gpurdma_device_open(client, &opts, &device, &view));
        require(strstr(gpurdma_last_error(), "staged"));
    }
    must_fail(EINVAL, gpurdma_device_open(client,
                                          &(struct gpurdma_device_opts){
                                              .size = sizeof(struct gpurdma_device_opts), .device = 99},
                                          &device, &view));
}

static void add_to_host_memory(struct child *parent, const void *argument)
{
    (void)parent, (void)argument;
    void *word;
    kernels_load();
    must_cuda(cuda_driver()->cuMemHostAlloc(&word, sizeof(unsigned), 0));
    kernel_launch("add_atomically", 1, THREADS, NULL, (void *[]){&word});
    require(cuda_driver()->cuStreamSynchronize(NULL) == CUDA_ERROR_LAUNCH_FAILED);
}

static void the_double_flags_atomics_on_host_memory(void)
{
    need_double();
    const char *violations = scratch_file("violations", "");
    child_finish(child_start(add_to_host_memory, NULL, 0,
                             WORDS(scoped_text("CUDA_DOUBLE_VIOLATIONS=%s", violations))));
    assert_int_equal(count_in_file(violations, "atomic operation is on host memory"), 1);
}

#ifdef __SANITIZE_THREAD__
static const struct setting one_daemon = {0};

struct delivery {
    char socket[108];
    bool data_first;
};

/* ThreadSanitizer cannot see into a daemon, so this thread delivers in its place. */
static void deliver(struct child *parent, const void *argument)
{
    (void)parent;
    const struct delivery *delivery = argument;
    struct device_party *party =
        device_party_new(&(struct daemon){.socket = delivery->socket}, MEMORY_SHARED, 4 * KIB);
    device_party_open(party, party, 1, 0);
    struct performance *checking =
        performance_start(party,
                          SCRIPT(1, STEP(WAIT_SOME, THREAD), STEP(VERIFY, THREAD, .size = 8),
                                 STEP(NOTIFY, THREAD, .words = OWN_WORDS, .word = 1)),
                          1, 1);
    volatile uint64_t *data = (uint64_t *)party->data->address;
    if (delivery->data_first)
        *data = SCRIPT_PATTERN(0, 0);
    __atomic_fetch_add((uint64_t *)party->view.notifications, 1, __ATOMIC_RELEASE);
    wait_until(buffer_word(party->words, 8));
    if (!delivery->data_first)
        *data = SCRIPT_PATTERN(0, 0);
    require(sum_of(performance_finish(checking), 1) == !delivery->data_first);
}

static void the_sanitizer_catches_a_notification_before_its_data(void)
{
    struct delivery delivery = {0};
    snprintf(delivery.socket, sizeof(delivery.socket), "%s", daemon_start(NULL)->socket);
    for (int data_first = 0; data_first < 2; data_first++) {
        delivery.data_first = data_first;
        struct child *child = child_start(deliver, &delivery, sizeof(delivery),
                                          WORDS("TSAN_OPTIONS=exitcode=0", "UBSAN_OPTIONS="));
        child_finish(child);
        assert_int_equal(count_in_file(child->process->log, "SUMMARY: ThreadSanitizer: data race"),
                         !data_first);
    }
}
#endif

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(scopes_agree_on_results),
        CASE(a_notification_before_its_data_is_caught),
#ifdef __SANITIZE_THREAD__
        CASE_IN(kernels_see_their_data_with_plain_copies_alone, one_daemon),
        CASE(the_sanitizer_catches_a_notification_before_its_data),
#else
        CASES_SHARED(kernels_see_their_data_with_plain_copies_alone),
        CASE(another_clients_stuck_kernels_hold_up_nothing),
        CASE(spinning_kernels_are_released),
        CASE(staged_gpu_regions_are_refused),
        CASE(the_double_flags_atomics_on_host_memory),
#endif
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}

#endif
