/* Layout changes by the agent's kernels, against a naive reference. */
#include "tests/support/layouts.h"
#include "tests/system/gpu_cases.h"

#ifdef HAVE_CUDA

#define STORE_BYTES (512 * KIB)
#define PACK (GPURDMA_PACK_SRC | GPURDMA_PACK_DST)
#define NO_PACK (GPURDMA_NO_PACK_SRC | GPURDMA_NO_PACK_DST)

enum route { ONE_GPU, TWO_GPUS, GPU_AND_HOST, OVER_TCP };

struct setup {
    enum route route;
    const char *switch_of_the_double;
};

static const struct setup one_gpu = {ONE_GPU, NULL}, two_gpus = {TWO_GPUS, NULL},
                          two_gpus_apart = {TWO_GPUS, "CUDA_DOUBLE_PEER=0"},
                          gpu_and_host = {GPU_AND_HOST, NULL}, over_tcp = {OVER_TCP, NULL};

/* The near store is on a GPU. */
struct rig {
    struct daemon *daemon;
    gpurdma_client *client;
    struct store *near, *far;
};

static struct store *store_on_second_gpu(gpurdma_client *client, size_t size)
{
    int count;
    must_cuda(cuda_driver()->cuDeviceGetCount(&count));
    if (count < 2)
        skip_because("needs two GPUs");
    struct buffer *buffer = scoped_alloc(sizeof(*buffer));
    *buffer = (struct buffer){.client = client, .kind = MEMORY_GPU, .size = size};
    must(gpurdma_alloc(client, 1, size, (void **)&buffer->address, &buffer->region));
    struct store *store = scoped_alloc(sizeof(*store));
    *store = (struct store){.region = buffer->region,
                            .buffer = buffer,
                            .kind = MEMORY_GPU,
                            .size = size,
                            .model = scoped_alloc(size)};
    store_renew(store);
    return store;
}

static struct rig rig_new(const struct setup *setup, size_t size)
{
    need_gpu();
    struct rig rig = {.daemon = setup->route == OVER_TCP ? daemon_start(NULL)
                                                         : local_daemon(WORDS(setup->switch_of_the_double))};
    rig.client = client_open(rig.daemon);
    rig.near = store_new(rig.client, rig.client, MEMORY_GPU, size);
    gpurdma_client *owner = setup->route == OVER_TCP ? client_open(daemon_start(NULL)) : rig.client;
    rig.far =
        setup->route == TWO_GPUS
            ? store_on_second_gpu(rig.client, size)
            : store_new(rig.client, owner, setup->route == GPU_AND_HOST ? MEMORY_SHARED : MEMORY_GPU, size);
    return rig;
}

static uint64_t kernels(const struct rig *rig)
{
    return daemon_counter(rig->daemon, "gpu_kernels");
}

/* From near to far and, with new bytes, back. The layouts need no region. */
static void check_both_ways(const struct rig *rig, struct gpurdma_layout *near, struct gpurdma_layout *far,
                            unsigned flags, unsigned chunk_bytes)
{
    uint64_t mark = cleanup_mark();
    const struct gpurdma_copy_opts *opts = OPTS(.flags = flags, .chunk_bytes = chunk_bytes);
    near->region = rig->near->region;
    far->region = rig->far->region;
    check_layout_copy(rig->client, far, STORES(rig->far), near, STORES(rig->near), opts);
    store_renew(rig->far);
    check_layout_copy(rig->client, near, STORES(rig->near), far, STORES(rig->far), opts);
    store_renew(rig->near);
    cleanup_to(mark);
}

static void check_random_pairs(const struct rig *rig, uint64_t seed, unsigned flags, uint64_t size_cap)
{
    for (unsigned pair = 0; pair < LAYOUT_KINDS * LAYOUT_KINDS; pair++) {
        uint64_t mark = cleanup_mark(), size = random_layout_size(&seed, size_cap), dice = random_next(&seed);
        struct gpurdma_layout near = random_layout(&seed, pair % LAYOUT_KINDS, size, STORES(rig->near));
        struct gpurdma_layout far = random_layout(&seed, pair / LAYOUT_KINDS, size, STORES(rig->far));
        check_both_ways(rig, &near, &far, flags, dice % 2 ? 0 : 1 + size / 9 + dice / 2 % size);
        cleanup_to(mark);
    }
}

static void random_layouts(const void *setup)
{
    struct rig rig = rig_new(setup, STORE_BYTES);
    uint64_t seed = 10 * (uint64_t)((const struct setup *)setup)->route;
    check_random_pairs(&rig, seed + 1, NO_PACK, 4 * KIB);
    assert_int_equal(kernels(&rig), 0);
    check_random_pairs(&rig, seed + 2, PACK, STORE_BYTES);
    check_random_pairs(&rig, seed + 3, GPURDMA_PACK_SRC | GPURDMA_NO_PACK_DST, 4 * KIB);
    check_random_pairs(&rig, seed + 4, GPURDMA_NO_PACK_SRC | GPURDMA_PACK_DST, 4 * KIB);
    assert_true(kernels(&rig) > 0);
}

/* Some matrices, each read column by column. Its rows have a spare element. */
static struct gpurdma_layout by_columns(uint64_t element, uint64_t matrices, uint64_t rows, uint64_t columns)
{
    uint64_t pitch = (columns + 1) * element;
    return *LAYOUT(STRIDED, .offset = element, .bytes = element, .dim_count = 3,
                   .dims = {{matrices, rows * pitch}, {columns, element}, {rows, pitch}});
}

static void transposes(const void *setup)
{
    static const uint64_t elements[] = {1, 2, 4, 8, 12, 16};
    static const struct {
        uint64_t matrices, rows, columns;
    } shapes[] = {{1, 128, 128}, {1, 131, 197}, {1, 2, 4999}, {1, 4999, 5}, {7, 33, 70}};
    struct rig rig = rig_new(setup, STORE_BYTES);
    for (size_t i = 0; i < ARRAY_SIZE(elements) * ARRAY_SIZE(shapes); i++) {
        uint64_t element = elements[i / ARRAY_SIZE(shapes)],
                 matrices = shapes[i % ARRAY_SIZE(shapes)].matrices;
        uint64_t rows = shapes[i % ARRAY_SIZE(shapes)].rows, columns = shapes[i % ARRAY_SIZE(shapes)].columns;
        uint64_t line = rows * element, size = matrices * columns * line, before = kernels(&rig);
        struct gpurdma_layout turned = by_columns(element, matrices, rows, columns);
        check_both_ways(&rig, &turned, LAYOUT(CONTIGUOUS, .bytes = size), PACK, 0);
        assert_true(kernels(&rig) >= before + 2);
        check_both_ways(
            &rig, LAYOUT(STRIDED, .bytes = line, .dim_count = 1, .dims = {{size / line, line + element}}),
            &turned, PACK, (size / 3 & ~63) + i % 2);
    }
}

static void structs_and_arrays(const void *setup)
{
    static const uint64_t structs[][8] = {{4, 4, 4, 4, 4, 4, 4, 4}, {8, 16, 8}, {1, 2, 4, 8, 3}, {16, 16}};
    const uint64_t records = 5003;
    struct rig rig = rig_new(setup, STORE_BYTES);
    for (size_t i = 0; i < ARRAY_SIZE(structs); i++) {
        struct gpurdma_field arrays[8], members[8];
        size_t count = 0, bytes = 0;
        for (; count < 8 && structs[i][count]; bytes += structs[i][count++]) {
            uint64_t size = structs[i][count];
            arrays[count] = (struct gpurdma_field){bytes * (records + 13), size, size};
            members[count] = (struct gpurdma_field){64 - bytes - size, 64, size};
        }
        struct gpurdma_layout *of_arrays =
            LAYOUT(FIELDS, .fields = arrays, .count = count, .records = records);
        check_both_ways(&rig, of_arrays, LAYOUT(CONTIGUOUS, .bytes = bytes * records), PACK, 0);
        check_both_ways(&rig, LAYOUT(FIELDS, .fields = members, .count = count, .records = records),
                        of_arrays, PACK, 40000);
    }
    assert_true(kernels(&rig) >= 4 * ARRAY_SIZE(structs));
}

static struct gpurdma_layout shuffled_pages(uint64_t page_bytes, size_t count, uint64_t seed)
{
    uint64_t *pages = scoped_alloc(count * sizeof(*pages));
    random_offsets(pages, count, count + 1, 1, seed);
    return *LAYOUT(PAGES, .pages = pages, .count = count, .bytes = page_bytes, .page_stride = page_bytes);
}

/* Ops that are larger than the scratch, and more of them than one launch takes. */
static void large_copies(const void *setup)
{
    struct rig rig = rig_new(setup, 10 * MIB);
    struct gpurdma_layout large = shuffled_pages(4 * KIB, 2400, 1),
                          small = shuffled_pages(512, 8 * 2400UL, 2);
    check_both_ways(&rig, &large, LAYOUT(CONTIGUOUS, .offset = 3, .bytes = 4 * KIB * 2400), PACK, 0);
    check_both_ways(&rig, &large, &small, PACK, 0);
    struct gpurdma_layout turned = by_columns(4, 1, 1200, 2048);
    check_both_ways(&rig, &turned, &large, PACK, 0);
}

static void tiny_pieces_are_packed_by_default_and_large_ones_are_not(const void *setup)
{
    struct rig rig = rig_new(setup, 16 * MIB);
    check_both_ways(&rig, LAYOUT(STRIDED, .bytes = 6 * MIB, .dim_count = 1, .dims = {{2, 8 * MIB}}),
                    LAYOUT(CONTIGUOUS, .bytes = 12 * MIB), 0, 0);
    assert_int_equal(kernels(&rig), 0);
    struct gpurdma_layout tiny = shuffled_pages(64, 4096, 1);
    check_both_ways(&rig, &tiny, LAYOUT(CONTIGUOUS, .bytes = 256 * KIB), 0, 0);
    assert_true(kernels(&rig) >= 2);
}

static void copies_are_right_without_kernels(const void *failure)
{
    need_double();
    struct rig rig = rig_new(&(struct setup){ONE_GPU, failure}, STORE_BYTES);
    struct gpurdma_layout turned = by_columns(4, 1, 20, 30);
    check_both_ways(&rig, &turned, LAYOUT(CONTIGUOUS, .bytes = 2400), PACK, 0);
    assert_int_equal(kernels(&rig), 0);
    expect_text(daemon_log(rig.daemon), "no kernels on GPU-");
}

static void a_refused_launch_fails_its_copy_alone(void)
{
    need_double();
    struct rig rig = rig_new(&(struct setup){ONE_GPU, "CUDA_DOUBLE_FAIL=cuLaunchKernel=2@1"}, STORE_BYTES);
    struct gpurdma_layout turned = by_columns(4, 1, 20, 30);
    struct gpurdma_layout *flat = LAYOUT(CONTIGUOUS, .region = rig.far->region, .bytes = 2400);
    gpurdma_request request;
    turned.region = rig.near->region;
    must(gpurdma_copy_layout(flat, &turned, OPTS(.flags = PACK), &request));
    assert_int_equal(result_of(rig.client, request), -EIO);
    check_both_ways(&rig, &turned, flat, PACK, 0);
    assert_int_equal(daemon_number(rig.daemon, "agent.restarts"), 0);
}

#define ON_EVERY_ROUTE(function)                                                                             \
    CASE_IN(function, one_gpu), CASE_IN(function, two_gpus), CASE_IN(function, gpu_and_host),                \
        CASE_IN(function, over_tcp)

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        ON_EVERY_ROUTE(random_layouts),
        ON_EVERY_ROUTE(transposes),
        ON_EVERY_ROUTE(structs_and_arrays),
        ON_EVERY_ROUTE(large_copies),
        CASE_IN(structs_and_arrays, two_gpus_apart),
        CASE_IN(tiny_pieces_are_packed_by_default_and_large_ones_are_not, one_gpu),
        CASE_IN(tiny_pieces_are_packed_by_default_and_large_ones_are_not, gpu_and_host),
        CASE_WITH("copies_on_a_gpu_that_the_image_does_not_suit", copies_are_right_without_kernels,
                  "CUDA_DOUBLE_FAIL=cuModuleLoadData=209"),
        CASE_WITH("copies_without_room_for_tables", copies_are_right_without_kernels,
                  "CUDA_DOUBLE_FAIL=cuMemHostAlloc=2"),
        CASE(a_refused_launch_fails_its_copy_alone),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}

#endif
