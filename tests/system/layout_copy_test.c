/* Copies between layouts equal a naive reference, and leave every other byte alone. */
#include "proto/token.h"
#include "tests/support/layouts.h"
#include "tests/support/support.h"

#define STORE_BYTES (256 * KIB)
#define STORES_EACH 3 /* of one kind, on one side */
#define TRIALS_EACH 4 /* between two kinds of memory */

enum place { OWN, NEIGHBOUR, FAR, THIRD, PLACES };

static struct daemon *nodes[PLACES];

struct route {
    enum place dst, src;
    bool gpu; /* the pairs with GPU memory, or those without */
};

static void need_gpu(void)
{
    if (gpu_problem())
        skip_because(gpu_problem());
}

static gpurdma_client *owner_at(gpurdma_client *requester, enum place place)
{
    return place == OWN ? requester : client_open(nodes[place]);
}

static struct stores stores_of_a_kind(gpurdma_client *requester, gpurdma_client *owner, unsigned kind,
                                      size_t count, size_t size)
{
    struct store **each = scoped_alloc(count * sizeof(struct store *));
    for (size_t i = 0; i < count; i++)
        each[i] = store_new(requester, owner, kind, size);
    return (struct stores){each, count};
}

static gpurdma_region **regions_of(struct stores stores)
{
    gpurdma_region **regions = scoped_alloc(stores.count * sizeof(gpurdma_region *));
    for (size_t i = 0; i < stores.count; i++)
        regions[i] = stores.each[i]->region;
    return regions;
}

static void random_layouts_between_kinds(const void *argument)
{
    const struct route *route = argument;
    if (route->gpu)
        need_gpu();
    gpurdma_client *client = client_open(nodes[OWN]);
    gpurdma_client *dst_owner = owner_at(client, route->dst), *src_owner = owner_at(client, route->src);
    struct stores dsts[STORE_KINDS] = {0}, srcs[STORE_KINDS] = {0};
    for (unsigned kind = 0; kind < STORE_KINDS; kind++) {
        if (!route->gpu && store_kind_needs_gpu(kind))
            continue;
        dsts[kind] = stores_of_a_kind(client, dst_owner, kind, STORES_EACH, STORE_BYTES);
        srcs[kind] = stores_of_a_kind(client, src_owner, kind, STORES_EACH, STORE_BYTES);
    }
    struct trials trials = {client, .random = 1 + route->dst * PLACES + route->src};
    unsigned count = route->gpu ? TRIALS_EACH : LAYOUT_KINDS * LAYOUT_KINDS;
    for (unsigned to = 0; to < STORE_KINDS; to++)
        for (unsigned from = 0; from < STORE_KINDS; from++)
            for (unsigned i = 0; i < count; i++)
                if (route->gpu == (store_kind_needs_gpu(to) || store_kind_needs_gpu(from)))
                    check_random_layouts(&trials, dsts[to], srcs[from]);
    for (unsigned kind = 0; kind < STORE_KINDS; kind++)
        stores_expect_models(srcs[kind], "a source");
}

static void one_layout_spans_kinds_and_nodes(void)
{
    gpurdma_client *client = client_open(nodes[OWN]);
    struct store *each[2][PLACES * STORE_KINDS];
    size_t count = 0;
    for (enum place place = OWN; place < PLACES; place++) {
        gpurdma_client *owner = owner_at(client, place);
        for (unsigned kind = 0; kind < STORE_KINDS; kind++) {
            if (gpu_problem() && store_kind_needs_gpu(kind))
                continue;
            each[0][count] = store_new(client, owner, kind, STORE_BYTES / 4);
            each[1][count++] = store_new(client, owner, kind, STORE_BYTES / 4);
        }
    }
    struct trials trials = {client, .random = 100};
    for (int i = 0; i < 3 * LAYOUT_KINDS * LAYOUT_KINDS; i++)
        check_random_layouts(&trials, (struct stores){each[0], count}, (struct stores){each[1], count});
    stores_expect_models((struct stores){each[1], count}, "a source");
}

static uint64_t *shuffled(size_t count, size_t slots, uint64_t seed)
{
    uint64_t *indexes = scoped_alloc(count * sizeof(*indexes));
    random_offsets(indexes, count, slots, 1, seed);
    return indexes;
}

static void a_kv_cache_is_split_by_heads(const void *place)
{
    enum { LAYERS = 60, SLOTS = 16, PAGES = 11, TOKENS = 16, TOKEN = 1024, SLICE = TOKEN / 4 };
    const size_t page = (size_t)TOKENS * TOKEN;
    gpurdma_client *client = client_open(nodes[OWN]), *owner = owner_at(client, *(const enum place *)place);
    struct stores whole = stores_of_a_kind(client, client, MEMORY_SHARED, LAYERS, SLOTS * page);
    struct stores split = stores_of_a_kind(client, owner, MEMORY_SHARED, LAYERS, SLOTS * page / 4);
    const struct gpurdma_layout *slices =
        LAYOUT(PAGES, .regions = regions_of(whole), .region_count = LAYERS,
               .pages = shuffled(PAGES, SLOTS, 1), .count = PAGES, .page_stride = page, .offset = SLICE,
               .bytes = SLICE, .dim_count = 1, .dims = {{TOKENS, TOKEN}});
    const struct gpurdma_layout *pages = LAYOUT(PAGES, .regions = regions_of(split), .region_count = LAYERS,
                                                .pages = shuffled(PAGES, SLOTS, 2), .count = PAGES,
                                                .page_stride = page / 4, .bytes = page / 4);
    check_layout_copy(client, slices, whole, pages, split, NULL);
    for (size_t i = 0; i < LAYERS; i++)
        store_renew(whole.each[i]);
    check_layout_copy(client, pages, split, slices, whole, NULL);
}

/* Large enough for many chunks, which cut records and rows anywhere. */
static void arrays_are_transposed(const void *place)
{
    enum { FIELDS = 8, ROWS = 1021, COLUMNS = 2056 };
    const uint64_t size = (uint64_t)ROWS * COLUMNS * 4, records = size / FIELDS / 4;
    gpurdma_client *client = client_open(nodes[OWN]), *owner = owner_at(client, *(const enum place *)place);
    struct store *near = store_new(client, client, MEMORY_SHARED, size);
    struct store *far = store_new(client, owner, MEMORY_SHARED, size);
    struct gpurdma_field structs[FIELDS], arrays[FIELDS];
    for (uint64_t i = 0; i < FIELDS; i++) {
        structs[i] = (struct gpurdma_field){4 * i, size / records, 4};
        arrays[i] = (struct gpurdma_field){4 * i * records, 4, 4};
    }
    const struct gpurdma_layout *in_order =
        LAYOUT(FIELDS, .region = near->region, .fields = structs, .count = FIELDS, .records = records);
    const struct gpurdma_layout *transposed[] = {
        LAYOUT(FIELDS, .region = far->region, .fields = arrays, .count = FIELDS, .records = records),
        LAYOUT(STRIDED, .region = far->region, .bytes = 4, .dim_count = 2,
               .dims = {{ROWS, 4}, {COLUMNS, (uint64_t)4 * ROWS}})};
    for (size_t i = 0; i < ARRAY_SIZE(transposed); i++) {
        check_layout_copy(client, transposed[i], STORES(far), in_order, STORES(near), NULL);
        store_renew(far);
        check_layout_copy(client, in_order, STORES(near), transposed[i], STORES(far), NULL);
    }
}

static void more_than_a_million_pieces(const void *place)
{
    const size_t count = 1100000, slot = 4;
    gpurdma_client *client = client_open(nodes[OWN]), *owner = owner_at(client, *(const enum place *)place);
    struct stores near = stores_of_a_kind(client, client, MEMORY_SHARED, 2, count * slot);
    struct store *far = store_new(client, owner, MEMORY_SHARED, count * slot);
    uint64_t *order = shuffled(count, count, 3);
    struct gpurdma_piece *pieces = scoped_alloc(count * sizeof(*pieces));
    for (size_t i = 0; i < count; i++)
        pieces[i] = (struct gpurdma_piece){near.each[i / 1000 % 2]->region, order[count - 1 - i] * slot,
                                           1 + 2 * (i % 2)};
    const struct gpurdma_layout *list = LAYOUT(PIECES, .pieces = pieces, .count = count);
    const struct gpurdma_layout *pages =
        LAYOUT(PAGES, .region = far->region, .pages = order, .count = count, .page_stride = slot, .bytes = 2);
    check_layout_copy(client, pages, STORES(far), list, near, NULL);
    store_renew(far);
    check_layout_copy(client, list, near, pages, STORES(far), NULL);
}

static void expect_refusal(int error, const char *words, const struct gpurdma_layout *dst,
                           const struct gpurdma_layout *src)
{
    gpurdma_request request = 7;
    int status = gpurdma_copy_layout(dst, src, NULL, &request);
    if (status != -error || !strstr(gpurdma_last_error(), words) || request != 7)
        fail_because("expected %d with '%s', but got %d: %s", -error, words, status, gpurdma_last_error());
}

static void bad_layouts_are_refused_at_the_call(void)
{
    gpurdma_client *client = client_open(nodes[OWN]), *other = client_open(nodes[OWN]);
    struct store *big = store_new(client, client, MEMORY_SHARED, 1000);
    struct store *small = store_new(client, client, MEMORY_SHARED, 500);
    struct store *opposite = store_new(client, client, MEMORY_SHARED, 1000);
    gpurdma_region *region = big->region, *both[] = {big->region, small->region};
    gpurdma_region *foreign[] = {region, buffer_new(other, MEMORY_SHARED, 1000, 0)->region};
    const uint64_t vast = 1ULL << 32, pages[] = {0, 10}, vast_pages[] = {0, 1ULL << 62};
    const struct gpurdma_field fields[] = {{0, 5, 5}, {951, 5, 5}}, vast_field = {0, vast, 1};
    const struct gpurdma_piece pieces[] = {{region, 0, 50}, {small->region, 451, 50}, {NULL, 0, 100}};
    const struct {
        int error;
        const char *words;
        const struct gpurdma_layout *layout; /* of 100 bytes, where it has a size */
    } rows[] = {
        {EINVAL, " 101", LAYOUT(CONTIGUOUS, .region = region, .bytes = 101)},
        {EINVAL, "is NULL", NULL},
        {EINVAL, "sizeof", &(struct gpurdma_layout){0}},
        {EINVAL, "kind 5", &(struct gpurdma_layout){.size = sizeof(struct gpurdma_layout), .kind = 5}},
        {EINVAL, "NULL region", LAYOUT(CONTIGUOUS, .bytes = 100)},
        {EINVAL, "NULL region", LAYOUT(PIECES, .pieces = pieces + 2, .count = 1)},
        {EINVAL, "'pieces'", LAYOUT(PIECES, .count = 1)},
        {EINVAL, "'fields'", LAYOUT(FIELDS, .region = region, .count = 1, .records = 1)},
        {EINVAL, "'pages'", LAYOUT(PAGES, .region = region, .count = 1, .bytes = 100)},
        {EINVAL, "'regions'", LAYOUT(PAGES, .region_count = 1, .pages = pages, .count = 1, .bytes = 100)},
        {EINVAL, "different clients", LAYOUT(CONTIGUOUS, .region = foreign[1], .bytes = 100)},
        {EINVAL, "different clients",
         LAYOUT(PAGES, .regions = foreign, .region_count = 2, .pages = pages, .count = 1, .bytes = 50)},
        {ERANGE, "offset 901", LAYOUT(CONTIGUOUS, .region = region, .offset = 901, .bytes = 100)},
        {ERANGE, "1001 bytes",
         LAYOUT(STRIDED, .region = region, .bytes = 50, .dim_count = 1, .dims = {{2, 951}})},
        {ERANGE, "overflow",
         LAYOUT(STRIDED, .region = region, .bytes = 1, .dim_count = 2,
                .dims = {{.count = vast}, {.count = vast}})},
        {ERANGE, "overflow",
         LAYOUT(STRIDED, .region = region, .bytes = 50, .dim_count = 1, .dims = {{2, UINT64_MAX}})},
        {ERANGE, "field 1 of record 9",
         LAYOUT(FIELDS, .region = region, .fields = fields, .count = 2, .records = 10)},
        {ERANGE, "overflow",
         LAYOUT(FIELDS, .region = region, .fields = &vast_field, .count = 1, .records = vast + 1)},
        {ERANGE, "page 1: 25 bytes at offset 480",
         LAYOUT(PAGES, .regions = both, .region_count = 2, .pages = pages, .count = 2, .page_stride = 48,
                .bytes = 25)},
        {ERANGE, "overflow",
         LAYOUT(PAGES, .region = region, .pages = vast_pages, .count = 2, .page_stride = 4, .bytes = 50)},
        {ERANGE, "piece 1: 50 bytes at offset 451", LAYOUT(PIECES, .pieces = pieces, .count = 2)},
        {E2BIG, "5 dimensions, not 6", LAYOUT(STRIDED, .region = region, .bytes = 1, .dim_count = 6)},
        {E2BIG, "64 fields, not 65", LAYOUT(FIELDS, .region = region, .fields = fields, .count = 65)},
        {E2BIG, "pages, not 4194305", LAYOUT(PAGES, .region = region, .count = GPURDMA_PIECES_MAX + 1)},
        {E2BIG, "regions, not 4194305",
         LAYOUT(PAGES, .regions = both, .region_count = GPURDMA_PIECES_MAX + 1)},
        {E2BIG, "pieces, not 4194305", LAYOUT(PIECES, .pieces = pieces, .count = GPURDMA_PIECES_MAX + 1)},
    };
    const struct gpurdma_layout *good = LAYOUT(CONTIGUOUS, .region = opposite->region, .bytes = 100);
    for (size_t i = 0; i < ARRAY_SIZE(rows); i++) {
        expect_refusal(rows[i].error, rows[i].words, rows[i].layout, good);
        expect_refusal(rows[i].error, rows[i].words, good, rows[i].layout);
    }
    check_layout_copy(client, LAYOUT(PIECES, .region = region), STORES(big, small, opposite),
                      LAYOUT(PAGES, .regions = both, .region_count = 2, .bytes = 100), STORES(big, small),
                      NULL);
}

static void overlap_is_found_across_regions(void)
{
    gpurdma_client *client = client_open(nodes[OWN]);
    struct stores layers = stores_of_a_kind(client, client, MEMORY_SHARED, 3, 1000);
    gpurdma_region **regions = regions_of(layers);
    gpurdma_region *alias = buffer_attach(client, layers.each[2]->buffer, READ_WRITE);
    const uint64_t from[] = {1, 4}, to[] = {5, 2};
    const struct gpurdma_layout *src = LAYOUT(PAGES, .regions = regions, .region_count = 3, .pages = from,
                                              .count = 2, .page_stride = 100, .bytes = 100);
    struct gpurdma_piece pieces[] = {{regions[0], 500, 500}, {alias, 499, 100}};
    expect_refusal(EINVAL, "overlap", LAYOUT(PIECES, .pieces = pieces, .count = 2), src);
    struct gpurdma_layout dst = *src;
    expect_refusal(EINVAL, "overlap", &dst, src);
    dst.pages = to;
    check_layout_copy(client, &dst, layers, src, layers, NULL);
}

/* With more pieces than are ever compared one by one. */
static void interleaved_sides_of_one_region_are_accepted(void)
{
    const uint64_t count = GPURDMA_PIECES_MAX + 1;
    gpurdma_client *client = client_open(nodes[OWN]);
    struct store *store = store_new(client, client, MEMORY_SHARED, 4 * count);
    struct gpurdma_layout even =
        *LAYOUT(STRIDED, .region = store->region, .bytes = 1, .dim_count = 1, .dims = {{count, 2}});
    struct gpurdma_layout other = even;
    other.offset = 2;
    expect_refusal(EINVAL, "overlap", &other, &even);
    other.offset = 2 * count - 2;
    expect_refusal(E2BIG, "interleaved", &other, &even);
    other.offset = 1;
    check_layout_copy(client, &other, STORES(store), &even, STORES(store), NULL);
}

/* The access in a token is only a hint, so the library believes this one. */
static gpurdma_region *attach_claiming_all_access(gpurdma_client *client, const char *text)
{
    struct token token;
    char altered[TOKEN_TEXT_MAX];
    gpurdma_region *region;
    require(token_parse(text, &token) == CAUSE_NONE);
    token.access = READ_WRITE;
    token_format(&token, altered);
    must(gpurdma_attach_set(client, altered, GPURDMA_ATTACH_NO_WAIT, &region, 1));
    return region;
}

/* The calls succeed, since only the daemon can tell. */
static void expect_late_refusal(gpurdma_client *client, int error, gpurdma_region *const *layers,
                                size_t count, gpurdma_region *near)
{
    const uint64_t pages[] = {0, 3};
    const struct gpurdma_layout *paged =
        LAYOUT(PAGES, .regions = layers, .region_count = count, .pages = pages, .count = 2,
               .page_stride = 16 * KIB, .bytes = 16 * KIB);
    const struct gpurdma_layout *flat = LAYOUT(CONTIGUOUS, .region = near, .bytes = count * 32 * KIB);
    struct gpurdma_piece *pieces = scoped_alloc(count * sizeof(*pieces));
    for (size_t i = 0; i < count; i++)
        pieces[i] = (struct gpurdma_piece){layers[i], 32 * KIB, 32 * KIB};
    const struct gpurdma_layout *far[] = {paged, LAYOUT(PIECES, .pieces = pieces, .count = count)};
    for (size_t i = 0; i < ARRAY_SIZE(far); i++) {
        gpurdma_request put, get;
        must(gpurdma_copy_layout(far[i], flat, NULL, &put));
        must_fail(error, result_of(client, put));
        must(gpurdma_copy_layout(flat, far[i], NULL, &get));
        must_fail(error, result_of(client, get));
    }
}

static void a_bad_last_region_stops_the_whole_copy(const void *place)
{
    enum { COUNT = 20 };
    gpurdma_client *client = client_open(nodes[OWN]), *owner = owner_at(client, *(const enum place *)place);
    struct store *near = store_new(client, client, MEMORY_SHARED, MIB), *each[COUNT];
    for (size_t i = 0; i < COUNT; i++)
        each[i] = store_new(owner, owner, MEMORY_SHARED, 64 * KIB - (i == COUNT - 1));
    struct stores far = {each, COUNT};
    gpurdma_region *layers[COUNT];
    char token[GPURDMA_TOKEN_MAX];
    must(gpurdma_share_set(regions_of(far), COUNT, READ_WRITE, token));
    must(gpurdma_attach_set(client, token, GPURDMA_ATTACH_NO_WAIT, layers, COUNT));
    expect_late_refusal(client, ERANGE, layers, COUNT, near->region);

    const char *revoked = share(each[0]->region, READ_WRITE);
    layers[COUNT - 1] = attach(client, revoked);
    must(gpurdma_revoke(each[0]->region, revoked));
    gpurdma_request watch;
    must(gpurdma_watch(layers[COUNT - 1], NULL, &watch));
    must_fail(EKEYREVOKED, result_of(client, watch));
    expect_late_refusal(client, EKEYREVOKED, layers + 1, COUNT - 1, near->region);

    layers[COUNT - 1] = attach_claiming_all_access(client, share(each[0]->region, GPURDMA_READ));
    const uint64_t page = 0;
    gpurdma_request put;
    must(gpurdma_copy_layout(LAYOUT(PAGES, .regions = layers + 1, .region_count = COUNT - 1, .pages = &page,
                                    .count = 1, .bytes = KIB),
                             LAYOUT(CONTIGUOUS, .region = near->region, .bytes = (COUNT - 1) * KIB), NULL,
                             &put));
    must_fail(EACCES, result_of(client, put));
    stores_expect_models(far, "after the refusals");
    stores_expect_models(STORES(near), "after the refusals");
}

#define ROUTES(name, dst, src)                                                                               \
    CASE_WITH("random_layouts_in_host_memory_and_files/" name, random_layouts_between_kinds,                 \
              (&(struct route){dst, src, false})),                                                           \
        CASE_WITH("random_layouts_with_gpu_memory/" name, random_layouts_between_kinds,                      \
                  (&(struct route){dst, src, true}))
#define NEAR_AND_FAR(function) CASE_IN(function, same_node), CASE_IN(function, other_node)

int main(int argc, char **argv)
{
    static const enum place same_node = NEIGHBOUR, other_node = FAR;
    nodes[OWN] = nodes[NEIGHBOUR] = daemon_start(NULL);
    nodes[FAR] = daemon_start(NULL);
    nodes[THIRD] = daemon_start(NULL);
    const struct test_case cases[] = {
        ROUTES("local", NEIGHBOUR, OWN),
        ROUTES("put", FAR, OWN),
        ROUTES("get", OWN, FAR),
        ROUTES("within_a_peer", FAR, FAR),
        ROUTES("between_peers", THIRD, FAR),
        CASE(one_layout_spans_kinds_and_nodes),
        NEAR_AND_FAR(a_kv_cache_is_split_by_heads),
        NEAR_AND_FAR(arrays_are_transposed),
        NEAR_AND_FAR(more_than_a_million_pieces),
        CASE(bad_layouts_are_refused_at_the_call),
        CASE(overlap_is_found_across_regions),
        CASE(interleaved_sides_of_one_region_are_accepted),
        NEAR_AND_FAR(a_bad_last_region_stops_the_whole_copy),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
