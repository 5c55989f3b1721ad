/* Messages to and from GPU memory, and the registrations that they leave behind. */
#include "tests/system/gpu_cases.h"

#ifdef HAVE_CUDA
#include <dlfcn.h>

#include "client-lib/messages/thresholds.h"
#include "tests/system/endpoint_cases.h"

#define ROOM (LARGEST_SIZE + KIB)

static void every_size_arrives(const void *setting)
{
    need_gpu();
    struct couple c = couple_new(setting, 0);
    struct buffer *sources[] = {buffer_new(c.a.client, MEMORY_GPU, ROOM, SEED),
                                unregistered(&c.a, MEMORY_MALLOC, ROOM, SEED)};
    struct buffer *targets[] = {buffer_new(c.b.client, MEMORY_GPU, ROOM, 0),
                                buffer_new(c.b.client, MEMORY_SHARED, ROOM, 0)};
    for (size_t i = 0; i < message_size_count; i++)
        for (unsigned way = 0; way < 6; way++)
            check_message(&c.a, sources[way / 4], SEED, &c.b, targets[way / 2 % 2], message_sizes[i],
                          way % 2);
    assert_int_equal(daemon_number(c.b.daemon, "grants"), 0);
}

static void any_gpu_memory_needs_no_registering(const void *setting)
{
    need_gpu();
    struct couple c = couple_new(setting, 0);
    for (enum memory kind = MEMORY_GPU_INTERIOR; kind < MEMORY_KINDS; kind++) {
        struct buffer *source = unregistered(&c.a, kind, ROOM, SEED),
                      *target = unregistered(&c.b, kind, ROOM, 0);
        const size_t sizes[] = {8, 200 * KIB, LARGEST_SIZE, LARGEST_SIZE};
        for (size_t i = 0; i < ARRAY_SIZE(sizes); i++)
            check_message(&c.a, source, SEED, &c.b, target, sizes[i], false);
    }
    gpurdma_endpoint_close(c.a.endpoint);
    gpurdma_endpoint_close(c.b.endpoint);
    assert_int_equal(daemon_number(c.a.daemon, "regions") + daemon_number(c.b.daemon, "regions"), 0);
}

/* Thirds of two buffers with the same offsets: the first's, the second's, the first's. */
static void alternate(struct buffer *const buffers[2], size_t bytes, struct gpurdma_range ranges[3])
{
    for (size_t i = 0; i < 3; i++)
        ranges[i] = (struct gpurdma_range){buffers[i % 2]->address + i * (bytes / 3), bytes / 3};
}

static void vectors_mix_memories_and_truncate(const void *setting)
{
    need_gpu();
    struct couple c = couple_new(setting, 0);
    struct buffer *sources[] = {buffer_new(c.a.client, MEMORY_GPU, ROOM, SEED),
                                unregistered(&c.a, MEMORY_MALLOC, ROOM, SEED)};
    struct buffer *targets[] = {buffer_new(c.b.client, MEMORY_SHARED, ROOM, 0),
                                buffer_new(c.b.client, MEMORY_GPU, ROOM, 0)};
    for (size_t bytes = 300; bytes < ROOM; bytes *= 19) {
        struct gpurdma_range ranges[3];
        gpurdma_request send, receive;
        size_t third = bytes / 3 - 10;
        buffer_fill(targets[0], OTHER_SEED);
        buffer_fill(targets[1], OTHER_SEED);
        alternate(sources, bytes, ranges);
        must(gpurdma_sendv(c.a.endpoint, c.a.other, 1, ranges, 3, NULL, &send));
        alternate(targets, 3 * third, ranges);
        must(gpurdma_recvv(c.b.endpoint, c.b.other, 1, GPURDMA_EXACT_TAG, ranges, 3, NULL, &receive));
        must(result_of(c.a.client, send));
        must_fail(EMSGSIZE, result_of(c.b.client, receive));
        for (size_t i = 0; i < 3; i++) {
            buffer_expect(targets[i % 2], i * third, third, SEED, i * third);
            buffer_expect(targets[i % 2], (i + 1) * third, 64, OTHER_SEED, (i + 1) * third);
        }
    }
}

static void a_message_between_neighbours_outlives_their_daemon(void)
{
    struct daemon *daemon = local_daemon(NULL);
    struct couple c = couple_on(daemon, daemon, 0);
    struct buffer *source = buffer_new(c.a.client, MEMORY_GPU, MIB, SEED);
    struct buffer *target = buffer_new(c.b.client, MEMORY_GPU, MIB, 0);
    freeze((pid_t)daemon_number(daemon, "agent.pid"));
    gpurdma_request send = party_send(&c.a, 1, source->address, MIB, NULL);
    gpurdma_request receive = party_recv(&c.b, 1, target->address, MIB, NULL);
    wait_until(daemon_number(daemon, "requests_in_flight") == 1);
    daemon_kill(daemon);
    expect_fallback(&c.a, send, "daemon");
    expect_fallback(&c.b, receive, "the sender");
    buffer_expect_all(target, SEED);
}

static void many_small_messages_share_the_blocks(void)
{
    enum { COUNT = 200, BYTES = 3001 };
    need_gpu();
    struct couple c = couple_new(&one_node, 0);
    struct buffer *source = buffer_new(c.a.client, MEMORY_GPU, (size_t)COUNT * BYTES, SEED);
    struct buffer *target = buffer_new(c.b.client, MEMORY_GPU, source->size, 0);
    gpurdma_request sends[COUNT], receives[COUNT];
    for (size_t i = 0; i < COUNT; i++) {
        sends[i] = party_send(&c.a, 1, source->address + i * BYTES, BYTES, NULL);
        receives[i] = party_recv(&c.b, 1, target->address + i * BYTES, BYTES, NULL);
    }
    for (size_t i = 0; i < COUNT; i++) {
        must(result_of(c.a.client, sends[i]));
        must(result_of(c.b.client, receives[i]));
    }
    buffer_expect_all(target, SEED);
    buffer_fill(source, OTHER_SEED);
    check_pipe(&c.a, source, OTHER_SEED, &c.b, target);
}

static void a_buffer_that_leaves_its_allocation_fails(void)
{
    need_double();
    struct couple c = couple_new(&one_node, 0);
    struct buffer *source = unregistered(&c.a, MEMORY_GPU_INTERIOR, KIB, SEED);
    struct buffer *target = buffer_new(c.b.client, MEMORY_SHARED, MIB, 0);
    for (size_t bytes = 200 * KIB; bytes < MIB; bytes *= 4) {
        gpurdma_request receive = party_recv(&c.b, 1, target->address, MIB, NULL);
        expect_failure(&c.a, party_send(&c.a, 1, source->address, bytes, NULL), EIO, "GPU");
        expect_failure(&c.b, receive, EIO, "GPU");
    }
}

static void pass(const struct couple *c, const void *source, void *target, size_t bytes)
{
    gpurdma_request send = party_send(&c->a, 1, source, bytes, NULL);
    must(result_of(c->b.client, party_recv(&c->b, 1, target, bytes, NULL)));
    must(result_of(c->a.client, send));
}

static void slices_share_a_registration_until_it_is_idle(void)
{
    enum { SLICES = 10, BYTES = GPU_COPY_MIN };
    need_gpu();
    struct couple c = couple_new(&two_nodes, 0);
    struct buffer *source = unregistered(&c.a, MEMORY_GPU_INTERIOR, BYTES + SLICES, SEED);
    struct buffer *target = unregistered(&c.b, MEMORY_GPU_INTERIOR, BYTES + SLICES, 0);
    for (size_t i = 0; i < SLICES; i++) {
        pass(&c, source->address + i, target->address + i, BYTES);
        require(daemon_number(c.a.daemon, "regions") <= 1 && daemon_number(c.b.daemon, "regions") <= 1);
    }
    assert_int_equal(info_of(&c.b).copied, SLICES);
    buffer_expect(target, 0, BYTES + SLICES - 1, SEED, 0);
    wait_until(daemon_number(c.a.daemon, "regions") + daemon_number(c.b.daemon, "regions") == 0);
}

static void the_cache_is_bounded(void)
{
    enum { BUFFERS = 50, MESSAGES = 3, BYTES = GPU_COPY_MIN / BUFFERS + 1, KEPT_MAX = 128 };
    need_gpu();
    struct couple c = couple_new(&one_node, 0);
    struct buffer *target = buffer_new(c.b.client, MEMORY_SHARED, (size_t)BUFFERS * BYTES, 0);
    struct gpurdma_range ranges[MESSAGES][BUFFERS];
    for (size_t i = 0; i < (size_t)MESSAGES * BUFFERS; i++)
        ranges[i / BUFFERS][i % BUFFERS] =
            (struct gpurdma_range){unregistered(&c.a, MEMORY_GPU_INTERIOR, BYTES, SEED)->address, BYTES};
    for (size_t i = 0; i < MESSAGES; i++) {
        gpurdma_request send, receive = party_recv(&c.b, 1, target->address, target->size, NULL);
        must(gpurdma_sendv(c.a.endpoint, c.a.other, 1, ranges[i], BUFFERS, NULL, &send));
        must(result_of(c.a.client, send));
        must(result_of(c.b.client, receive));
    }
    /* What is too much goes before anything new is registered. */
    pass(&c, unregistered(&c.a, MEMORY_GPU_INTERIOR, target->size, SEED)->address, target->address,
         target->size);
    require(daemon_number(c.a.daemon, "regions") <= KEPT_MAX + 2);
    assert_int_equal(info_of(&c.a).copied, MESSAGES + 1);
    gpurdma_endpoint_close(c.a.endpoint);
}

/* Host messages behind them wait their turn, and cancelled ones leave no gap. */
static void small_gpu_messages_are_one_record_and_keep_their_order(void)
{
    enum { COUNT = 60, RECORD_BYTES = 32 };
    need_gpu();
    struct couple c = couple_new(&two_nodes, 0);
    struct buffer *sources[] = {buffer_new(c.a.client, MEMORY_GPU, COUNT + 8, SEED),
                                buffer_new(c.a.client, MEMORY_SHARED, COUNT + 8, SEED)};
    struct buffer *target = buffer_new(c.b.client, MEMORY_SHARED, 8, 0);
    parties_greet(&c.a, &c.b);
    uint64_t before = daemon_counter(c.a.daemon, "pair_bytes_sent");
    gpurdma_request sends[COUNT];
    for (size_t i = 0; i < COUNT; i++) {
        sends[i] = party_send(&c.a, 1, sources[i % 2]->address + i, 8, NULL);
        if (i % 10 == 0)
            must(gpurdma_cancel(c.a.client, sends[i]));
    }
    for (size_t i = 0; i < COUNT; i++) {
        struct gpurdma_completion done = completion_of(c.a.client, sends[i]);
        require(done.status == 0 || i % 10 == 0);
        if (done.status && !(done.flags & GPURDMA_OUTCOME_UNKNOWN))
            continue;
        must(result_of(c.b.client, party_recv(&c.b, 1, target->address, 8, NULL)));
        buffer_expect(target, 0, 8, SEED, i);
    }
    require(daemon_counter(c.a.daemon, "pair_bytes_sent") - before <= (COUNT + 4) * RECORD_BYTES);
}

struct reallocation {
    char socket[128];
};

/* Freeing what the agent has imported leaves the old memory alive for it, which the double reports. */
static void reallocate(struct child *parent, const void *argument)
{
    const char *socket = ((const struct reallocation *)argument)->socket;
    struct couple c = {party_beside(&(struct party){.client = client_open_socket(socket)}, 0),
                       party_beside(&(struct party){.client = client_open_socket(socket)}, 0)};
    parties_meet(&c.a, &c.b);
    uint8_t *first = NULL;
    uint64_t reused = 0;
    for (uint64_t seed = 1; seed <= 4; seed++) {
        struct buffer source = {.kind = MEMORY_GPU_INTERIOR, .size = ROOM}, target = source;
        source.gpu = gpu_memory_new(source.kind, ROOM, &source.address);
        target.gpu = gpu_memory_new(target.kind, ROOM, &target.address);
        reused += first == source.address;
        first = source.address;
        buffer_fill(&source, seed);
        check_message(&c.a, &source, seed, &c.b, &target, LARGEST_SIZE, false);
        gpu_memory_delete(target.gpu);
        gpu_memory_delete(source.gpu);
    }
    child_tell(parent, reused);
    cleanup_to(0);
}

static void new_memory_at_an_old_address_is_noticed(void)
{
    need_gpu();
    const char *const *environment = WORDS("CUDA_DOUBLE_VIOLATIONS");
    struct reallocation argument;
    snprintf(argument.socket, sizeof(argument.socket), "%s", local_daemon(environment)->socket);
    struct child *child = child_start(reallocate, &argument, sizeof(argument), environment);
    uint64_t reused = child_hear(child);
    child_finish(child);
    if (!reused)
        skip_because("the driver gave no address out twice");
}

static void send_with_an_old_driver(struct child *parent, const void *socket)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    CUcontext context;
    CUdeviceptr address;
    (void)parent;
    require(library);
    must_cuda(((PFN_cuInit_v2000)dlsym(library, "cuInit"))(0));
    must_cuda(((PFN_cuDevicePrimaryCtxRetain_v7000)dlsym(library, "cuDevicePrimaryCtxRetain"))(&context, 0));
    must_cuda(((PFN_cuCtxSetCurrent_v4000)dlsym(library, "cuCtxSetCurrent"))(context));
    must_cuda(((PFN_cuMemAlloc_v3020)dlsym(library, "cuMemAlloc_v2"))(&address, 8));
    gpurdma_client *client = client_open_socket(socket);
    struct party party = party_beside(&(struct party){.client = client}, 0);
    gpurdma_region *region;
    party.other = party_peer(&party, &party);
    must_fail(EOPNOTSUPP, gpurdma_register(client, (void *)address, 8, 0, &region));
    expect_text(gpurdma_last_error(), "only CUDA 11.8");
    must_fail(EIO, result_of(client, party_send(&party, 0, (void *)address, 8, NULL)));
    must(result_of(client, party_send(&party, 0, buffer_new(client, MEMORY_SHARED, 8, 1)->address, 8, NULL)));
}

/* The program's own CUDA works, so its GPU memory must not pass for host memory. */
static void a_driver_that_is_too_old_is_named(void)
{
    need_double();
    const char *socket = local_daemon(NULL)->socket;
    child_finish(
        child_start(send_with_an_old_driver, socket, strlen(socket) + 1, WORDS("CUDA_DOUBLE_VERSION=11080")));
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASES_SHARED(every_size_arrives),
        CASES_SHARED(any_gpu_memory_needs_no_registering),
        CASES_SHARED(vectors_mix_memories_and_truncate),
        CASE(a_message_between_neighbours_outlives_their_daemon),
        CASE(many_small_messages_share_the_blocks),
        CASE(a_buffer_that_leaves_its_allocation_fails),
        CASE(slices_share_a_registration_until_it_is_idle),
        CASE(the_cache_is_bounded),
        CASE(small_gpu_messages_are_one_record_and_keep_their_order),
        CASE(new_memory_at_an_old_address_is_noticed),
        CASE(a_driver_that_is_too_old_is_named),
    };
    start_daemons();
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
#endif
