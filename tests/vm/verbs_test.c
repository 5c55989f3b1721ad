/* Two daemons in one guest, over real queue pairs. */
#include "tests/vm/nodes.h"

#define PIPELINED OPTS(.require_channels = GPURDMA_CHANNEL_VERBS | GPURDMA_CHANNEL_GPU)

static struct daemon *common_near, *common_far;

static struct nodes common_nodes(void)
{
    return nodes_join(common_near, common_far);
}

static uint64_t staged_by_owner(const struct nodes *nodes)
{
    return json_number_at(counted_since(nodes->far, nodes->far_before), "staged_bytes");
}

static void the_rail_is_reported(void)
{
    json_t *report = daemon_report(common_near, "devices");
    assert_int_equal(json_array_size(json_at(report, "rails")), 1);
    assert_string_equal(json_text_at(report, "rails.0.name"), "rxe0");
    assert_string_equal(json_text_at(report, "rails.0.transport"), "roce");
    assert_string_equal(json_text_at(report, "rails.0.state"), "active");
    assert_int_equal(json_number_at(report, "rails.0.port"), 1);
    assert_int_equal(json_number_at(report, "rails.0.mtu"), 4096);
    require(json_number_at(report, "rails.0.max_message_bytes") > 0);
    require(strstr(json_text_at(report, "rails.0.addresses.0"), scoped_text("%s:", getenv("GUEST_ADDR0"))));
    require(json_is_null(json_at(report, "rail_note")));
}

/* The port's first GID is link-local, and so are two of its interface's three addresses. */
static void link_local_gids_are_passed_over(void)
{
    expect_text(file_text("/sys/class/infiniband/rxe0/ports/1/gids/0"), "fe80:");
    require(run_program(WORDS("ip", "address", "add", "169.254.0.1/16", "dev", "eth0"), NULL).status == 0);
    wait_until(
        run_program(WORDS("grep", "-rqs", "ffff:a9fe:0001", "/sys/class/infiniband/rxe0/ports/1/gids"), NULL)
            .status == 0);
    daemon_restart(common_far);
    json_t *addresses = json_at(node_report(common_far, "devices"), "rails.0.addresses");
    require(run_program(WORDS("ip", "address", "delete", "169.254.0.1/16", "dev", "eth0"), NULL).status == 0);
    assert_int_equal(json_array_size(addresses), 1);
    expect_text(json_text_at(addresses, "0"), getenv("GUEST_ADDR0"));
}

static void shared_memory_goes_straight_to_the_nic(void)
{
    struct nodes nodes = common_nodes();
    uint64_t moved = copy_all_ways(&nodes, MEMORY_SHARED, MEMORY_SHARED, 4 * MIB + 8191, ONE_HOP);
    json_t *counts = expect_only_verbs(&nodes, moved);
    expect_count(counts, "staged_bytes", 0);
    require(staged_by_owner(&nodes) == 0);
    require(json_number_at(counts, "verbs_inline") > 0);
}

static void staged_memory_goes_by_verbs(void)
{
    struct nodes nodes = common_nodes();
    struct matrix staged = {.put_path = "staged verbs staged", .get_path = "staged verbs staged"};
    expect_only_verbs(&nodes, copy_all_ways(&nodes, MEMORY_MALLOC, MEMORY_MALLOC, SIZE, staged));
}

static void gpu_to_gpu_direct(void)
{
    skip_without_gpu();
    struct nodes nodes = common_nodes();
    uint64_t moved = copy_all_ways(&nodes, MEMORY_GPU, MEMORY_GPU, SIZE, ONE_HOP);
    moved += copy_all_ways(&nodes, MEMORY_GPU_INTERIOR, MEMORY_GPU_INTERIOR, 300 * KIB, ONE_HOP);
    json_t *counts = expect_only_verbs(&nodes, moved);
    expect_count(counts, "staged_bytes", 0);
    require(staged_by_owner(&nodes) == 0);
    expect_count(counts, "verbs_inline", 0);
}

static void gpu_to_gpu_pipelined_on_request(void)
{
    skip_without_gpu();
    struct nodes nodes = common_nodes();
    struct matrix matrix = {.opts = PIPELINED, .uses = GPURDMA_CHANNEL_GPU};
    uint64_t moved = copy_all_ways(&nodes, MEMORY_GPU, MEMORY_GPU, SIZE, matrix);
    json_t *counts = expect_only_verbs(&nodes, moved);
    require(json_number_at(counts, "staged_bytes") + staged_by_owner(&nodes) >= 2 * moved);
}

static void scattered_pages_are_posted_in_chains(void)
{
    enum { COUNT = 1500, SLOTS = 2048, PIECE = 1000, STRIDE = 1024 }; /* the gaps keep pages from merging */
    struct nodes nodes = common_nodes();
    struct buffer *source = buffer_new(nodes.requester, MEMORY_SHARED, SLOTS * STRIDE, 1);
    struct buffer *target = buffer_new(nodes.owner, MEMORY_SHARED, SLOTS * STRIDE, 2);
    struct buffer *back = buffer_new(nodes.requester, MEMORY_SHARED, SLOTS * STRIDE, 3);
    gpurdma_region *far = buffer_attach(nodes.requester, target, READ_WRITE);
    uint64_t to[COUNT], from[COUNT];
    gpurdma_request request;
    random_offsets(to, COUNT, SLOTS, STRIDE, 1);
    random_offsets(from, COUNT, SLOTS, STRIDE, 2);
    must(gpurdma_copy_pages(far, to, source->region, from, COUNT, PIECE, UNPACKED, &request));
    must(result_of(nodes.requester, request));
    must(gpurdma_copy_pages(back->region, from, far, to, COUNT, PIECE, UNPACKED, &request));
    must(result_of(nodes.requester, request));
    for (size_t i = 0; i < COUNT; i++) {
        buffer_expect(target, to[i], PIECE, 1, from[i]);
        buffer_expect(back, from[i], PIECE, 1, from[i]);
    }
    json_t *counters = expect_only_verbs(&nodes, COUNT * PIECE);
    uint64_t requests = json_number_at(counters, "verbs_work_requests");
    uint64_t posts = json_number_at(counters, "verbs_posts");
    if (requests < 2 * COUNT || requests < 16 * posts)
        fail_because("%lu work requests went in %lu posts", requests, posts);
}

static void a_signal_follows_its_bytes(void)
{
    enum { ROUNDS = 6 };
    struct nodes nodes = common_nodes();
    struct buffer *source = buffer_new(nodes.requester, MEMORY_SHARED, SIZE, 1);
    struct buffer *target = buffer_new(nodes.owner, MEMORY_SHARED, SIZE, 0);
    struct buffer *word = buffer_new(nodes.owner, MEMORY_SHARED, sizeof(uint64_t), 0);
    gpurdma_region *far = buffer_attach(nodes.requester, target, READ_WRITE);
    const struct gpurdma_copy_opts *opts =
        OPTS(.require_channels = GPURDMA_CHANNEL_VERBS, .signal = GPURDMA_SIGNAL_ADD, .signal_value = 1,
             .signal_region = buffer_attach(nodes.requester, word, READ_WRITE));
    for (uint64_t round = 1; round <= ROUNDS; round++) {
        buffer_fill(source, round);
        gpurdma_request request = copy_start(far, 0, source->region, 0, SIZE, opts);
        wait_until(buffer_word(word, 0) == round);
        buffer_expect(target, SIZE - PAGE, PAGE, round, SIZE - PAGE);
        buffer_expect_all(target, round);
        must(result_of(nodes.requester, request));
    }
    assert_int_equal(buffer_word(word, 0), ROUNDS);
}

static void a_closed_lease_stops_one_sided_copies(void)
{
    struct nodes nodes = common_nodes();
    check_a_closed_lease(&nodes);
}

static void a_frozen_writer_cannot_touch_revoked_memory(void)
{
    struct nodes nodes = common_nodes();
    check_a_frozen_writer(&nodes);
}

static void a_frozen_reader_never_sees_what_follows_a_revocation(void)
{
    struct nodes nodes = common_nodes();
    check_a_frozen_reader(&nodes);
}

/* The pool is made first, and must leave room for a client's bounce slots. */
static void exhausted_locked_memory_is_named_and_smaller_work_goes_on(void)
{
    const char *const *unprivileged =
        WORDS("prlimit", "--memlock=8388608", "setpriv", "--bounding-set=-all", "--inh-caps=-all");
    struct nodes nodes = nodes_join(NODE(.launcher = unprivileged), common_far);
    void *address;
    gpurdma_region *region;
    must_fail(ENOBUFS, gpurdma_alloc(nodes.requester, GPURDMA_HOST, 16 * MIB, &address, &region));
    const char *text = gpurdma_last_error();
    if (!strstr(text, "LimitMEMLOCK=") || !strstr(text, "16777216") || !strstr(text, "8388608"))
        fail_because("the error is \"%s\"", text);
    uint64_t moved = copy_all_ways(&nodes, MEMORY_SHARED, MEMORY_SHARED, 300 * KIB, ONE_HOP);
    moved += copy_all_ways(&nodes, MEMORY_SHARED, MEMORY_SHARED, 64 * KIB,
                           (struct matrix){.opts = OPTS(.flags = GPURDMA_PACK_SRC)});
    require(json_number_at(node_report(nodes.near, "status"), "staging.bytes") > 0);
    moved += copy_all_ways(&nodes, MEMORY_MALLOC, MEMORY_SHARED, 64 * KIB, (struct matrix){0});
    expect_only_verbs(&nodes, moved);
}

/* The starved daemon is dialled. Were it to wait for the rail, that would take its peer timeout. */
static void without_room_for_a_queue_pair_copies_take_tcp(void)
{
    const char *const *starving =
        WORDS("prlimit", "--memlock=65536", "setpriv", "--bounding-set=-all", "--inh-caps=-all");
    struct daemon *starved = NODE(.launcher = starving, .arguments = WORDS("--peer-timeout", "600000"));
    struct buffer *ends[] = {buffer_new(client_open(common_near), MEMORY_SHARED, PAGE, 0),
                             buffer_new(client_open(starved), MEMORY_SHARED, PAGE, 0)};
    for (size_t i = 0; i < ARRAY_SIZE(ends); i++) {
        buffer_fill(ends[i], i + 1);
        gpurdma_region *other = buffer_attach(ends[i]->client, ends[!i], READ_WRITE);
        struct gpurdma_completion done =
            completion_of(ends[i]->client, copy_start(other, 0, ends[i]->region, 0, PAGE, NULL));
        must(done.status);
        assert_string_equal(path_text(&done), "tcp");
        buffer_expect_all(ends[!i], i + 1);
    }
    expect_text(daemon_log(starved), "LimitMEMLOCK=");
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(the_rail_is_reported),
        CASE(link_local_gids_are_passed_over),
        CASE(shared_memory_goes_straight_to_the_nic),
        CASE(staged_memory_goes_by_verbs),
        CASE(gpu_to_gpu_direct),
        CASE(gpu_to_gpu_pipelined_on_request),
        CASE(scattered_pages_are_posted_in_chains),
        CASE(a_signal_follows_its_bytes),
        CASE(a_closed_lease_stops_one_sided_copies),
        CASE(a_frozen_writer_cannot_touch_revoked_memory),
        CASE(a_frozen_reader_never_sees_what_follows_a_revocation),
        CASE(exhausted_locked_memory_is_named_and_smaller_work_goes_on),
        CASE(without_room_for_a_queue_pair_copies_take_tcp),
    };
    common_near = NODE();
    common_far = NODE();
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
