#include "tests/device/party.h"

#include <string.h>
#include <unistd.h>

#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/gpu_memory.h"
#include "tests/support/scratch.h"

#ifdef HAVE_CUDA
#include "gpu-agent/driver.h"

extern const char kernel_image[];

static const char *const kernel_names[] = {"perform_script", "post_values", "make_round_trips", "write_value",
                                           "add_atomically"};
static CUfunction kernels[ARRAY_SIZE(kernel_names)];

/* The context stays current, and so alive, for good. */
void kernels_load(void)
{
    const struct cuda_driver *cuda = cuda_driver();
    CUmodule module;
    CUcontext context;
    if (kernels[0])
        return;
    must_cuda(cuda->cuDevicePrimaryCtxRetain(&context, 0));
    must_cuda(cuda->cuCtxSetCurrent(context));
    must_cuda(cuda->cuModuleLoadData(&module, kernel_image));
    for (size_t i = 0; i < ARRAY_SIZE(kernels); i++)
        must_cuda(cuda->cuModuleGetFunction(&kernels[i], module, kernel_names[i]));
}

void kernel_launch(const char *name, unsigned blocks, unsigned threads, void *stream, void **parameters)
{
    size_t i = 0;
    while (i + 1 < ARRAY_SIZE(kernels) && strcmp(kernel_names[i], name) != 0)
        i++;
    require(strcmp(kernel_names[i], name) == 0);
    must_cuda(
        cuda_driver()->cuLaunchKernel(kernels[i], blocks, 1, 1, threads, 1, 1, 0, stream, parameters, NULL));
}

/* Allocating pinned memory may wait for running kernels, so the results are cut from one lasting piece. */
static struct step_result *pinned_results(size_t count)
{
    enum { POOLED = 1 << 18 };
    static struct step_result *pool;
    static size_t used;
    if (!pool)
        must_cuda(cuda_driver()->cuMemHostAlloc((void **)&pool, POOLED * sizeof(*pool), 0));
    require(count <= POOLED / 8);
    used = (used + count > POOLED ? 0 : used) + count;
    return memset(pool + used - count, 0, count * sizeof(*pool));
}

static void start_kernel(struct performance *performance, size_t result_count)
{
    const struct device_party *party = performance->party;
    performance->results = pinned_results(result_count);
    must_cuda(cuda_driver()->cuStreamCreate((CUstream *)&performance->stream, CU_STREAM_NON_BLOCKING));
    kernel_launch(
        "perform_script", performance->blocks, performance->threads, performance->stream,
        (void *[]){(void *)&party->view, &performance->script, &party->data->address, &performance->results});
}

static bool kernel_has_ended(struct performance *performance)
{
    CUresult result = cuda_driver()->cuStreamQuery(performance->stream);
    if (result == CUDA_ERROR_NOT_READY)
        return false;
    must_cuda(result);
    must_cuda(cuda_driver()->cuStreamDestroy(performance->stream));
    return true;
}
#endif

struct host_thread {
    pthread_t thread;
    const struct performance *performance;
    unsigned id;
    bool joined;
};

struct device_party *device_party_new(const struct daemon *daemon, enum memory kind, size_t bytes)
{
    struct device_party *party = scoped_alloc(sizeof(*party));
    party->on_gpu = kind >= MEMORY_GPU;
#ifdef HAVE_CUDA
    if (party->on_gpu)
        kernels_load();
#endif
    party->client = client_open(daemon);
    party->data = buffer_new(party->client, kind, bytes, 0);
    party->words = buffer_new(party->client, MEMORY_SHARED, PARTY_WORDS * sizeof(uint64_t), 0);
    party->regions[OWN] = party->data->region;
    party->regions[OWN_WORDS] = party->words->region;
    return party;
}

void device_party_open(struct device_party *party, const struct device_party *other, unsigned queues,
                       unsigned depth)
{
    party->regions[FAR] = buffer_attach(party->client, other->data, READ_WRITE);
    party->regions[FAR_WORDS] = buffer_attach(party->client, other->words, GPURDMA_WRITE);
    struct gpurdma_device_opts opts = {.size = sizeof(opts),
                                       .device = party->on_gpu ? 0 : GPURDMA_HOST,
                                       .queue_count = queues,
                                       .depth = depth,
                                       .regions = party->regions,
                                       .region_count = PARTY_REGIONS,
                                       .notifications = party->words->region};
    must(gpurdma_device_open(party->client, &opts, &party->device, &party->view));
}

static void *run_host_thread(void *argument)
{
    const struct host_thread *self = argument;
    const struct performance *performance = self->performance;
    perform_on_host(&performance->party->view, &performance->script,
                    (uint64_t *)performance->party->data->address, performance->results,
                    self->id / performance->threads, self->id % performance->threads, performance->threads);
    return NULL;
}

struct performance *performance_start(const struct device_party *party, const struct script *script,
                                      unsigned blocks, unsigned threads)
{
    size_t count = (size_t)blocks * threads;
    struct performance *performance = scoped_alloc(sizeof(*performance));
    *performance =
        (struct performance){.party = party, .script = *script, .blocks = blocks, .threads = threads};
    performance->script.timeout_ns = script->timeout_ns ?: PATIENCE_MS / 2 * MILLISECOND;
#ifdef HAVE_CUDA
    if (party->on_gpu) {
        start_kernel(performance, count * SCRIPT_STEPS);
        return performance;
    }
#endif
    performance->results = scoped_alloc(count * SCRIPT_STEPS * sizeof(struct step_result));
    performance->host_threads = scoped_alloc(count * sizeof(struct host_thread));
    for (unsigned id = 0; id < count; id++) {
        struct host_thread *thread = &performance->host_threads[id];
        *thread = (struct host_thread){.performance = performance, .id = id};
        must(-pthread_create(&thread->thread, NULL, run_host_thread, thread));
    }
    return performance;
}

bool performance_has_ended(struct performance *performance)
{
#ifdef HAVE_CUDA
    if (performance->stream && kernel_has_ended(performance))
        performance->stream = NULL;
#endif
    for (unsigned id = 0; performance->host_threads && id < performance->blocks * performance->threads;
         id++) {
        struct host_thread *thread = &performance->host_threads[id];
        if (!thread->joined && !(thread->joined = pthread_tryjoin_np(thread->thread, NULL) == 0))
            return false;
    }
    return !performance->stream;
}

struct performance *performance_finish(struct performance *performance)
{
    wait_until(performance_has_ended(performance));
    return performance;
}

struct performance *perform(const struct device_party *party, const struct script *script, unsigned blocks,
                            unsigned threads)
{
    return performance_finish(performance_start(party, script, blocks, threads));
}

void expect_status(const struct performance *performance, unsigned step, int status)
{
    unsigned stride = performance->script.steps[step].scope == BY_LEADER ? performance->threads : 1;
    for (size_t id = 0; id < (size_t)performance->blocks * performance->threads; id += stride) {
        int64_t seen = performance->results[id * SCRIPT_STEPS + step].status;
        if (seen != status)
            fail_because("step %u of thread %zu gave %ld, not %d", step, id, seen, status);
    }
}

void expect_success(const struct performance *performance)
{
    for (unsigned step = 0; step < SCRIPT_STEPS; step++)
        expect_status(performance, step, 0);
}

uint64_t sum_of(const struct performance *performance, unsigned step)
{
    uint64_t sum = 0;
    for (size_t id = 0; id < (size_t)performance->blocks * performance->threads; id++)
        sum += performance->results[id * SCRIPT_STEPS + step].sum;
    return sum;
}

uint64_t count_stale_words(const struct device_party *sender, const struct device_party *receiver,
                           enum scope scope, unsigned rounds, unsigned blocks, unsigned threads,
                           uint64_t bytes_each)
{
    struct script *checks = SCRIPT(rounds, STEP(WAIT_SOME, BLOCK), STEP(VERIFY, BLOCK, .size = bytes_each),
                                   STEP(RESET, BLOCK), STEP(NOTIFY, BLOCK, TO_FAR), STEP(WAIT, BLOCK));
    struct script *sends = SCRIPT(rounds, STEP(FILL, BLOCK, .size = bytes_each),
                                  STEP(PUT_NOTIFY, BLOCK, TO_FAR, EACH(bytes_each)), STEP(WAIT_SOME, BLOCK),
                                  STEP(RESET, BLOCK), STEP(WAIT, BLOCK));
    for (unsigned i = 0; i < SCRIPT_STEPS; i++)
        checks->steps[i].scope = sends->steps[i].scope = scope;
    struct performance *checking = performance_start(receiver, checks, blocks, threads);
    expect_success(perform(sender, sends, blocks, threads));
    expect_success(performance_finish(checking));
    require(sum_of(checking, 2) == (uint64_t)rounds * blocks * threads);
    return sum_of(checking, 1);
}

void expect_round(const struct buffer *buffer, size_t offset, size_t count, size_t stride, unsigned round)
{
    uint64_t *words = scoped_alloc(count * stride);
    buffer_read(buffer, offset, words, count * stride);
    for (size_t i = 0; i < count * stride / sizeof(*words); i++) {
        uint64_t expected =
            i * sizeof(*words) % stride ? 0 : SCRIPT_PATTERN(round, i * sizeof(*words) / stride);
        if (words[i] != expected)
            fail_because("word %zu is %#lx, not %#lx", i, words[i], expected);
    }
}

const char *run_example(const char *name, const struct daemon *first, const struct daemon *second,
                        const char *const *arguments)
{
    const char *folder = scratch_folder("ranks"), *program = beside_program(name); /* as in a GPU bundle */
    if (access(program, X_OK) != 0)
        program = beside_program(scoped_text("../examples/%s", name));
    struct process *ranks[2];
    for (size_t i = 0; i < ARRAY_SIZE(ranks); i++)
        ranks[i] = process_start(words_join(WORDS(program, i ? "1" : "0", folder), arguments),
                                 WORDS(scoped_text("GPURDMA_SOCKET=%s", (i ? second : first)->socket)));
    for (size_t i = 0; i < ARRAY_SIZE(ranks); i++)
        if (process_wait(ranks[i]) != 0)
            fail_because("rank %zu of %s ended with status %d: %s", i, name, ranks[i]->status,
                         file_text(ranks[i]->log));
    return file_text(ranks[1]->log);
}
