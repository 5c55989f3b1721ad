/* Two daemons in one guest, over real queue pairs. */
#include "tests/support/support.h"

#define SIZE (2 * MIB + 8191)
#define PAGE ((size_t)4096)
#define BY_VERBS OPTS(.require_channels = GPURDMA_CHANNEL_VERBS)
/* Left to itself, the planner packs the tests' tiny pages through the pool. */
#define UNPACKED OPTS(.flags = GPURDMA_NO_PACK_SRC | GPURDMA_NO_PACK_DST)
#define PIPELINED OPTS(.require_channels = GPURDMA_CHANNEL_VERBS | GPURDMA_CHANNEL_GPU)

/* near makes the requests, and far owns the other side. */
struct nodes {
    struct daemon *near, *far;
    gpurdma_client *requester, *owner;
    json_t *near_before, *far_before; /* their counters when the case began; NULL for zeros */
};

/* Starting daemons is slow in a guest, so the cases that leave them unharmed share these. */
static struct daemon *common_near, *common_far;

/* An emulated machine can stand still for seconds, which must not pass for a lost peer. */
static struct daemon *start_daemon(const char *const *environment, const char *const *launcher)
{
    return daemon_start(&(struct daemon_options){
        .verbs = true,
        .arguments = WORDS("--peer-timeout", "40000", "--restart-wait", "40000", "--staging-bytes", "16M"),
        .environment = environment,
        .launcher = launcher});
}

static struct nodes join(struct daemon *near, struct daemon *far)
{
    gpurdma_client *requester = client_open(near);
    return (struct nodes){near, far, requester, .owner = client_open(far)};
}

static struct nodes start_nodes(const char *const *environment)
{
    struct daemon *near = start_daemon(environment, NULL);
    return join(near, start_daemon(environment, NULL));
}

static void need_gpu(void)
{
    if (gpu_problem())
        skip_because(gpu_problem());
}

static json_t *counters_of(const struct daemon *daemon)
{
    return json_at(daemon_report(daemon, "status"), "counters");
}

static struct nodes common_nodes(void)
{
    struct nodes nodes = join(common_near, common_far);
    nodes.near_before = counters_of(common_near);
    nodes.far_before = counters_of(common_far);
    return nodes;
}

/* What the daemon has counted since then. */
static json_t *counted_since(const struct daemon *daemon, json_t *before)
{
    json_t *counters = counters_of(daemon), *value;
    const char *name;
    json_object_foreach (before, name, value)
        json_integer_set(json_at(counters, name), json_number_at(counters, name) - json_integer_value(value));
    return counters;
}

static void expect_count(json_t *counters, const char *name, uint64_t expected)
{
    uint64_t found = json_number_at(counters, name);
    if (found != expected)
        fail_because("%s is %lu, not %lu", name, found, expected);
}

/* So many bytes went each way by verbs, and none by TCP. Returns the requester's counts. */
static json_t *expect_only_verbs(const struct nodes *nodes, uint64_t bytes)
{
    json_t *counts = counted_since(nodes->near, nodes->near_before);
    expect_count(counts, "verbs_bytes_written", bytes);
    expect_count(counts, "verbs_bytes_read", bytes);
    expect_count(counts, "tcp_bytes_sent", 0);
    expect_count(counts, "tcp_bytes_received", 0);
    return counts;
}

static uint64_t staged_by_owner(const struct nodes *nodes)
{
    return json_number_at(counted_since(nodes->far, nodes->far_before), "staged_bytes");
}

static uint64_t copy_all_ways(const struct nodes *nodes, enum memory near, enum memory far, size_t size,
                              struct matrix matrix)
{
    matrix.near = buffer_new(nodes->requester, near, size, 1);
    matrix.far = buffer_new(nodes->owner, far, size, 2);
    matrix.uses |= GPURDMA_CHANNEL_VERBS;
    matrix.avoids |= GPURDMA_CHANNEL_TCP;
    return check_copies(&matrix);
}

static const struct matrix one_hop = {.opts = UNPACKED, .put_path = "verbs", .get_path = "verbs"};
static const struct matrix pipeline = {.put_path = "gpu verbs gpu", .get_path = "gpu verbs gpu"};

/* Adds up one of the shim's counters over the queue pairs of daemons that have stopped. */
static uint64_t shim_total(const char *file, const char *name)
{
    uint64_t total = 0;
    char *rest = file_text(file);
    for (const char *line; (line = strsep(&rest, "\n")) && *line;)
        total += json_number_at(json_parse(line), name);
    return total;
}

static void stop_nodes(const struct nodes *nodes)
{
    client_close(nodes->requester);
    client_close(nodes->owner);
    daemon_stop(nodes->near);
    daemon_stop(nodes->far);
}

static void the_rail_is_reported(void)
{
    json_t *report = daemon_report(common_near, "devices");
    assert_int_equal(json_array_size(json_at(report, "rails")), 1);
    assert_string_equal(json_text_at(report, "rails.0.name"), "rxe0");
    assert_string_equal(json_text_at(report, "rails.0.transport"), "roce");
    assert_string_equal(json_text_at(report, "rails.0.state"), "active");
    assert_int_equal(json_number_at(report, "rails.0.mtu"), 4096);
    require(strstr(json_text_at(report, "rails.0.addresses.0"), scoped_text("%s:", getenv("GUEST_ADDR0"))));
    require(json_is_null(json_at(report, "rail_note")));
}

static void shared_memory_goes_straight_to_the_nic(void)
{
    struct nodes nodes = common_nodes();
    uint64_t moved = copy_all_ways(&nodes, MEMORY_SHARED, MEMORY_SHARED, 4 * MIB + 8191, one_hop);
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
    need_gpu();
    struct nodes nodes = common_nodes();
    uint64_t moved = copy_all_ways(&nodes, MEMORY_GPU, MEMORY_GPU, SIZE, one_hop);
    moved += copy_all_ways(&nodes, MEMORY_GPU_INTERIOR, MEMORY_GPU_INTERIOR, 300 * KIB, one_hop);
    json_t *counts = expect_only_verbs(&nodes, moved);
    expect_count(counts, "staged_bytes", 0);
    require(staged_by_owner(&nodes) == 0);
    expect_count(counts, "verbs_inline", 0);
}

static void gpu_to_gpu_pipelined_on_request(void)
{
    need_gpu();
    struct nodes nodes = common_nodes();
    struct matrix matrix = {.opts = PIPELINED, .uses = GPURDMA_CHANNEL_GPU};
    uint64_t moved = copy_all_ways(&nodes, MEMORY_GPU, MEMORY_GPU, MIB + 8191, matrix);
    json_t *counts = expect_only_verbs(&nodes, moved);
    require(json_number_at(counts, "staged_bytes") + staged_by_owner(&nodes) >= 2 * moved);
}

static void a_refused_dmabuf_falls_back_and_says_why(void)
{
    need_gpu();
    struct nodes nodes = start_nodes(WORDS("VERBS_SHIM_NO_DMABUF=1"));
    struct buffer *buffer = buffer_new(nodes.requester, MEMORY_GPU, PAGE, 1);
    struct gpurdma_region_info info = region_info(buffer->region);
    assert_int_equal(info.ways, GPURDMA_WAY_IPC);
    if (!strstr(info.why, "rxe0 cannot register the dma-buf"))
        fail_because("the reason is \"%s\"", info.why);
    uint64_t moved = copy_all_ways(&nodes, MEMORY_GPU, MEMORY_GPU, SIZE, pipeline);
    expect_only_verbs(&nodes, moved);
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

static void low_device_limits_split_the_work(void)
{
    const char *file = scratch_path("counters");
    struct nodes nodes = start_nodes(WORDS(
        "VERBS_SHIM_MAX_MSG=50000", "VERBS_SHIM_MAX_MR=1500000", "VERBS_SHIM_MAX_QP_WR=8",
        "VERBS_SHIM_MAX_SGE=2", "VERBS_SHIM_MAX_INLINE=0", scoped_text("VERBS_SHIM_COUNTERS=%s", file)));
    struct matrix windows = {.size_cap = 400 * KIB};
    uint64_t moved = copy_all_ways(&nodes, MEMORY_SHARED, MEMORY_SHARED, SIZE, one_hop);
    moved += copy_all_ways(&nodes, MEMORY_SHARED, MEMORY_MALLOC, SIZE, windows);
    expect_only_verbs(&nodes, moved);
    stop_nodes(&nodes);
    require(shim_total(file, "writes") >= moved / 50000);
    require(shim_total(file, "writes_without_read") == 0);
}

static void gpu_reads_are_flushed_in_every_segment(void)
{
    need_gpu();
    const char *file = scratch_path("counters");
    struct daemon *near =
        start_daemon(WORDS("VERBS_SHIM_MAX_MR=1048576", scoped_text("VERBS_SHIM_COUNTERS=%s", file)), NULL);
    struct daemon *far = start_daemon(WORDS("VERBS_SHIM_MAX_MR=2097152", "VERBS_SHIM_MAX_QP_WR=8"), NULL);
    struct nodes nodes = join(near, far);
    expect_only_verbs(&nodes, copy_all_ways(&nodes, MEMORY_GPU, MEMORY_GPU, SIZE, one_hop));
    stop_nodes(&nodes);
    require(shim_total(file, "reads") > 0);
    require(shim_total(file, "completions_before_flush") == 0);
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

static void atomics_happen_once_while_queue_pairs_break(void)
{
    enum { BATCH = 50, TOTAL = 100 * BATCH };
    const char *file = scratch_path("counters");
    struct nodes nodes =
        start_nodes(WORDS("VERBS_SHIM_BREAK_EVERY=13", scoped_text("VERBS_SHIM_COUNTERS=%s", file)));
    struct buffer *word = buffer_new(nodes.owner, MEMORY_SHARED, sizeof(uint64_t), 0);
    gpurdma_region *far = buffer_attach(nodes.requester, word, READ_WRITE);
    bool *seen = scoped_alloc(TOTAL);
    for (unsigned done = 0; done < TOTAL; done += BATCH) {
        gpurdma_request requests[BATCH];
        uint64_t previous[BATCH];
        for (unsigned i = 0; i < BATCH; i++)
            must(gpurdma_fetch_add(far, 0, 1, &previous[i], BY_VERBS, &requests[i]));
        for (unsigned i = 0; i < BATCH; i++) {
            must(result_of(nodes.requester, requests[i]));
            require(previous[i] < TOTAL && !seen[previous[i]]);
            seen[previous[i]] = true;
        }
    }
    assert_int_equal(buffer_word(word, 0), TOTAL);
    stop_nodes(&nodes);
    require(shim_total(file, "broken") >= 5);
}

static void copy_in_pieces(gpurdma_client *client, gpurdma_region *dst, gpurdma_region *src, size_t size)
{
    enum { PIECE = 20011, BATCH = 32 };
    for (size_t offset = 0; offset < size;) {
        gpurdma_request requests[BATCH];
        unsigned count = 0;
        for (; count < BATCH && offset < size; offset += PIECE)
            requests[count++] = copy_start(dst, offset, src, offset, MIN(PIECE, size - offset), BY_VERBS);
        while (count)
            must(result_of(client, requests[--count]));
    }
}

static void put_and_get_back(const struct nodes *nodes, enum memory kind)
{
    struct buffer *source = buffer_new(nodes->requester, MEMORY_SHARED, SIZE, 1);
    struct buffer *target = buffer_new(nodes->owner, kind, SIZE, 2);
    struct buffer *back = buffer_new(nodes->requester, MEMORY_SHARED, SIZE, 3);
    gpurdma_region *far = buffer_attach(nodes->requester, target, READ_WRITE);
    json_t *before = counters_of(nodes->near);
    copy_in_pieces(nodes->requester, far, source->region, SIZE);
    buffer_expect_all(target, 1);
    copy_in_pieces(nodes->requester, back->region, far, SIZE);
    buffer_expect_all(back, 1);
    json_t *counts = counted_since(nodes->near, before);
    require(json_number_at(counts, "retries") > 0);
    expect_count(counts, "tcp_bytes_sent", 0);
}

/* The queue is short, so that work is waiting when it breaks. */
static void copies_survive_breaking_queue_pairs(void)
{
    struct nodes nodes = start_nodes(WORDS("VERBS_SHIM_BREAK_EVERY=47", "VERBS_SHIM_MAX_QP_WR=8"));
    put_and_get_back(&nodes, MEMORY_SHARED);
    put_and_get_back(&nodes, MEMORY_MALLOC);
}

enum { FLOOD = 200 };

/* Puts the whole source again and again, and returns once the first put has landed. */
static void flood(const struct buffer *source, gpurdma_region *far, const struct gpurdma_copy_opts *opts,
                  gpurdma_request requests[FLOOD])
{
    must(copy_now(source->client, far, 0, source->region, 0, source->size, opts));
    for (unsigned i = 0; i < FLOOD; i++)
        requests[i] = copy_start(far, 0, source->region, 0, source->size, opts);
    must(result_of(source->client, requests[0]));
}

/* Some of the flood must have been stopped, with this error and no other. */
static void expect_flood_cut_short(gpurdma_client *client, const gpurdma_request requests[FLOOD], int error)
{
    unsigned stopped = 0;
    for (unsigned i = 1; i < FLOOD; i++) {
        int result = result_of(client, requests[i]);
        if (result)
            must_fail(error, result);
        stopped += result != 0;
    }
    require(stopped > 0);
}

static void a_closed_lease_stops_one_sided_copies(void)
{
    struct nodes nodes = common_nodes();
    struct buffer *source = buffer_new(nodes.requester, MEMORY_SHARED, SIZE, 1);
    struct buffer *target = buffer_new(nodes.owner, MEMORY_SHARED, SIZE, 2);
    gpurdma_region *far = buffer_attach(nodes.requester, target, READ_WRITE);
    gpurdma_request requests[FLOOD], closing;
    uint64_t lease;
    must(gpurdma_lease_open(nodes.owner, &lease));
    const struct gpurdma_copy_opts *leased = OPTS(.lease = lease, .require_channels = GPURDMA_CHANNEL_VERBS);
    flood(source, far, leased, requests);

    must(gpurdma_lease_close(nodes.owner, lease, NULL, &closing));
    must(result_of(nodes.owner, closing));
    buffer_fill(target, 3);
    expect_flood_cut_short(nodes.requester, requests, ESTALE);
    must_fail(ESTALE, copy_now(nodes.requester, far, 0, source->region, 0, SIZE, leased));
    buffer_expect_all(target, 3);

    must(copy_now(nodes.requester, far, 0, source->region, 0, SIZE, BY_VERBS));
    buffer_expect_all(target, 1);
}

/* The frozen daemon's queue pair goes on writing what was posted, until the owner fences it. */
static void a_frozen_writer_cannot_touch_revoked_memory(void)
{
    struct nodes nodes = start_nodes(NULL);
    struct buffer *source = buffer_new(nodes.requester, MEMORY_SHARED, SIZE, 1);
    struct buffer *target = buffer_new(nodes.owner, MEMORY_SHARED, SIZE, 2);
    const char *token = share(target->region, READ_WRITE);
    gpurdma_region *far = attach(nodes.requester, token);
    gpurdma_request requests[FLOOD];
    flood(source, far, BY_VERBS, requests);

    freeze(nodes.near->pid);
    must(gpurdma_revoke(target->region, token));
    buffer_fill(target, 3);
    require(daemon_counter(nodes.far, "fences") > 0);
    thaw(nodes.near->pid);
    expect_flood_cut_short(nodes.requester, requests, EKEYREVOKED);
    buffer_expect_all(target, 3);

    far = buffer_attach(nodes.requester, target, READ_WRITE);
    must(copy_now(nodes.requester, far, 0, source->region, 0, SIZE, BY_VERBS));
    buffer_expect_all(target, 1);
}

static void exhausted_locked_memory_is_named(void)
{
    const char *const *confined =
        WORDS("prlimit", "--memlock=8388608", "setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock");
    struct daemon *near = start_daemon(NULL, confined);
    struct nodes nodes = join(near, start_daemon(NULL, NULL));
    void *address;
    gpurdma_region *region;
    must_fail(ENOBUFS, gpurdma_alloc(nodes.requester, GPURDMA_HOST, 16 * MIB, &address, &region));
    const char *text = gpurdma_last_error();
    if (!strstr(text, "LimitMEMLOCK=") || !strstr(text, "16777216") || !strstr(text, "8388608"))
        fail_because("the error is \"%s\"", text);
    uint64_t moved = copy_all_ways(&nodes, MEMORY_SHARED, MEMORY_SHARED, 300 * KIB, one_hop);
    expect_only_verbs(&nodes, moved);
}

static bool has_queue_pairs(const struct daemon *daemon)
{
    struct output output = run_program(WORDS("rdma", "resource", "show", "qp"), NULL);
    require(output.status == 0);
    return strstr(output.out, scoped_text(" pid %d ", daemon->pid)) != NULL;
}

static void no_queue_pair_outlives_its_session(void)
{
    struct nodes nodes = start_nodes(NULL);
    struct buffer *source = buffer_new(nodes.requester, MEMORY_SHARED, PAGE, 1);
    struct buffer *target = buffer_new(nodes.owner, MEMORY_SHARED, PAGE, 2);
    gpurdma_region *far = buffer_attach(nodes.requester, target, READ_WRITE);
    must(copy_now(nodes.requester, far, 0, source->region, 0, PAGE, BY_VERBS));
    require(has_queue_pairs(nodes.near));

    daemon_restart(nodes.far);
    must(copy_now(nodes.requester, far, 0, source->region, 0, PAGE, BY_VERBS));
    client_close(nodes.owner);
    daemon_stop(nodes.far);
    wait_until(!has_queue_pairs(nodes.near));
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(the_rail_is_reported),
        CASE(shared_memory_goes_straight_to_the_nic),
        CASE(staged_memory_goes_by_verbs),
        CASE(gpu_to_gpu_direct),
        CASE(gpu_to_gpu_pipelined_on_request),
        CASE(a_refused_dmabuf_falls_back_and_says_why),
        CASE(scattered_pages_are_posted_in_chains),
        CASE(low_device_limits_split_the_work),
        CASE(gpu_reads_are_flushed_in_every_segment),
        CASE(a_signal_follows_its_bytes),
        CASE(atomics_happen_once_while_queue_pairs_break),
        CASE(copies_survive_breaking_queue_pairs),
        CASE(a_closed_lease_stops_one_sided_copies),
        CASE(a_frozen_writer_cannot_touch_revoked_memory),
        CASE(exhausted_locked_memory_is_named),
        CASE(no_queue_pair_outlives_its_session),
    };
    common_near = start_daemon(NULL, NULL);
    common_far = start_daemon(NULL, NULL);
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
