/* Devices with low limits, which the shim makes of soft-RoCE. */
#include "tests/vm/nodes.h"

#define MESSAGE_MAX 50000
#define REGISTRATION_MAX 1100000

static struct daemon *near, *far;
static const char *counters_file;

static void a_refused_dmabuf_falls_back_and_says_why(void)
{
    skip_without_gpu();
    struct nodes nodes = nodes_join(near, far);
    struct buffer *buffer = buffer_new(nodes.requester, MEMORY_GPU, PAGE, 1);
    struct gpurdma_region_info info = region_info(buffer->region);
    assert_int_equal(info.ways, GPURDMA_WAY_IPC);
    expect_text(info.why, "rxe0 cannot register the dma-buf");
    struct matrix pipeline = {.put_path = "gpu verbs gpu", .get_path = "gpu verbs gpu"};
    expect_only_verbs(&nodes, copy_all_ways(&nodes, MEMORY_GPU, MEMORY_GPU, SIZE, pipeline));
}

/* Regions of exactly this size are put and got back whole. */
static uint64_t put_and_get_whole(const struct nodes *nodes, size_t size)
{
    uint64_t mark = cleanup_mark();
    struct buffer *own = buffer_new(nodes->requester, MEMORY_SHARED, size, NEAR_SEED);
    struct buffer *target = buffer_new(nodes->owner, MEMORY_SHARED, size, FAR_SEED);
    gpurdma_region *attached = buffer_attach(nodes->requester, target, READ_WRITE);
    must(copy_now(nodes->requester, attached, 0, own->region, 0, size, BY_VERBS));
    buffer_expect_all(target, NEAR_SEED);
    buffer_fill(target, NEW_SEED);
    must(copy_now(nodes->requester, own->region, 0, attached, 0, size, BY_VERBS));
    buffer_expect_all(own, NEW_SEED);
    must(gpurdma_release(attached));
    cleanup_to(mark);
    return size;
}

/* The daemon cuts at the powers of two below the limits, so those are edges too. */
static void sizes_around_the_largest_message_and_registration(void)
{
    const size_t edges[] = {32 * KIB, MESSAGE_MAX, MIB, REGISTRATION_MAX};
    struct nodes nodes = nodes_join(near, far);
    assert_int_equal(json_number_at(node_report(near, "devices"), "rails.0.max_message_bytes"), MESSAGE_MAX);
    uint64_t moved = 0;
    for (size_t i = 0; i < ARRAY_SIZE(edges); i++)
        for (size_t size = edges[i] - 1; size <= edges[i] + 1; size++)
            moved += put_and_get_whole(&nodes, size);
    expect_count(expect_only_verbs(&nodes, moved), "staged_bytes", 0);
}

/* The shim counts once the daemons have stopped, so this case comes last of those that share them. */
static void low_device_limits_split_the_work(void)
{
    struct nodes nodes = nodes_join(near, far);
    struct matrix windows = {.size_cap = 400 * KIB};
    uint64_t moved = copy_all_ways(&nodes, MEMORY_SHARED, MEMORY_SHARED, SIZE, ONE_HOP);
    moved += copy_all_ways(&nodes, MEMORY_SHARED, MEMORY_MALLOC, SIZE, windows);
    expect_only_verbs(&nodes, moved);
    uint64_t written = node_counter(near, "verbs_bytes_written");
    daemon_stop(near);
    daemon_stop(far);
    require(shim_total(counters_file, "writes") >= written / MESSAGE_MAX);
    require(shim_total(counters_file, "writes_without_read") == 0);
}

static void gpu_reads_are_flushed_in_every_segment(void)
{
    skip_without_gpu();
    const char *file = scratch_path("counters");
    struct daemon *reader =
        NODE(.environment = WORDS("VERBS_SHIM_MAX_MR=1048576", scoped_text("VERBS_SHIM_COUNTERS=%s", file)));
    struct nodes nodes =
        nodes_join(reader, NODE(.environment = WORDS("VERBS_SHIM_MAX_MR=2097152", "VERBS_SHIM_MAX_QP_WR=8")));
    expect_only_verbs(&nodes, copy_all_ways(&nodes, MEMORY_GPU, MEMORY_GPU, MIB + SIZE, ONE_HOP));
    daemon_stop(reader);
    require(shim_total(file, "reads") > 0);
    require(shim_total(file, "completions_before_flush") == 0);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(a_refused_dmabuf_falls_back_and_says_why),
        CASE(sizes_around_the_largest_message_and_registration),
        CASE(low_device_limits_split_the_work),
        CASE(gpu_reads_are_flushed_in_every_segment),
    };
    counters_file = scratch_path("counters");
    const char *const *limits =
        WORDS(scoped_text("VERBS_SHIM_MAX_MSG=%d", MESSAGE_MAX),
              scoped_text("VERBS_SHIM_MAX_MR=%d", REGISTRATION_MAX), "VERBS_SHIM_MAX_QP_WR=8",
              "VERBS_SHIM_MAX_SGE=2", "VERBS_SHIM_MAX_INLINE=0", "VERBS_SHIM_NO_DMABUF=1",
              scoped_text("VERBS_SHIM_COUNTERS=%s", counters_file));
    near = NODE(.environment = limits);
    far = NODE(.environment = limits);
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
