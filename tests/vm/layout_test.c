/* Layouts over real queue pairs. */
#include "tests/support/layouts.h"
#include "tests/vm/nodes.h"

static struct daemon *near, *far;

static void random_layouts_between(const unsigned kinds[3], uint64_t seed)
{
    gpurdma_client *client = client_open(near), *owner = client_open(far);
    struct store *here[3], *there[3];
    for (size_t i = 0; i < 3; i++) {
        here[i] = store_new(client, client, kinds[i], 64 * KIB);
        there[i] = store_new(client, owner, kinds[i], 64 * KIB);
    }
    struct trials trials = {client, seed, .require_channels = GPURDMA_CHANNEL_VERBS};
    for (int i = 0; i < LAYOUT_KINDS * LAYOUT_KINDS; i++)
        check_random_layouts(&trials, (struct stores){there, 3}, (struct stores){here, 3});
    for (int i = 0; i < LAYOUT_KINDS * LAYOUT_KINDS; i++)
        check_random_layouts(&trials, (struct stores){here, 3}, (struct stores){there, 3});
    assert_int_equal(node_counter(near, "tcp_bytes_sent") + node_counter(near, "tcp_bytes_received"), 0);
}

static void random_layouts_in_host_memory_and_files(void)
{
    random_layouts_between((unsigned[]){MEMORY_SHARED, MEMORY_MALLOC, STORE_FILE}, 1);
}

static void random_layouts_with_gpu_memory(void)
{
    skip_without_gpu();
    random_layouts_between((unsigned[]){MEMORY_GPU, MEMORY_GPU_VMM, MEMORY_SHARED}, 2);
}

struct usage {
    uint64_t work_requests, staged_here, staged_there;
};

static struct usage usage_now(void)
{
    return (struct usage){node_counter(near, "verbs_work_requests"), node_counter(near, "staged_bytes"),
                          node_counter(far, "staged_bytes")};
}

/* Puts every other piece of one region to every other piece of another, and gets them back. */
static struct usage usage_of_pieces(uint64_t count, uint64_t bytes)
{
    gpurdma_client *client = client_open(near);
    struct store *here = store_new(client, client, MEMORY_SHARED, 2 * count * bytes);
    struct store *there = store_new(client, client_open(far), MEMORY_SHARED, 2 * count * bytes);
    struct gpurdma_layout local = *LAYOUT(STRIDED, .region = here->region, .bytes = bytes, .dim_count = 1,
                                          .dims = {{count, 2 * bytes}});
    struct gpurdma_layout remote = local;
    remote.region = there->region;
    struct usage before = usage_now();
    check_layout_copy(client, &remote, STORES(there), &local, STORES(here), BY_VERBS);
    store_renew(there);
    check_layout_copy(client, &local, STORES(here), &remote, STORES(there), BY_VERBS);
    struct usage after = usage_now();
    return (struct usage){after.work_requests - before.work_requests, after.staged_here - before.staged_here,
                          after.staged_there - before.staged_there};
}

static void tiny_pieces_are_packed(void)
{
    const uint64_t count = 8192, bytes = 16;
    struct usage usage = usage_of_pieces(count, bytes);
    assert_in_range(usage.work_requests, 2, count / 64);
    require(usage.staged_here >= 2 * count * bytes && usage.staged_there >= 2 * count * bytes);
}

static void large_pieces_are_not_packed(void)
{
    const uint64_t count = 8;
    struct usage usage = usage_of_pieces(count, 128 * KIB);
    require(usage.work_requests >= 2 * count);
    assert_int_equal(usage.staged_here + usage.staged_there, 0);
}

int main(int argc, char **argv)
{
    near = NODE();
    far = NODE();
    const struct test_case cases[] = {
        CASE(random_layouts_in_host_memory_and_files),
        CASE(random_layouts_with_gpu_memory),
        CASE(tiny_pieces_are_packed),
        CASE(large_pieces_are_not_packed),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
