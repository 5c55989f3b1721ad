/* One client, or one stopped owner, cannot take all there is of something that others need. */
#include <errno.h>
#include <stdlib.h>

#include "tests/support/support.h"

static void copy_in_tiny_chunks_leaves_turns_for_others(void)
{
    struct scene scene = scene_new(&one_node, 256 * MIB);
    gpurdma_request endless = scene_put(&scene, OPTS(.chunk_bytes = 1));
    await_first_bytes(scene.far, NEAR_SEED);

    struct buffer *from = buffer_new(scene.owner, MEMORY_SHARED, 4 * MIB, NEW_SEED);
    struct buffer *to = buffer_new(scene.owner, MEMORY_SHARED, 4 * MIB, 0);
    must(copy_now(scene.owner, to->region, 0, from->region, 0, to->size, NULL));
    buffer_expect_all(to, NEW_SEED);

    must(gpurdma_cancel(scene.client, endless));
    must_fail(ECANCELED, result_of(scene.client, endless));
}

/* Both are in one flow, whose share of each turn the urgent one uses up. */
static void urgent_copy_in_tiny_chunks_leaves_turns_for_bulk(void)
{
    struct scene scene = scene_new(&one_node, 64 * MIB);
    gpurdma_request endless = scene_put(&scene, OPTS(.chunk_bytes = 1, .priority = GPURDMA_PRIORITY_URGENT));
    await_first_bytes(scene.far, NEAR_SEED);
    uint64_t half = scene.size / 2;
    must(copy_now(scene.client, scene.attached, half, scene.near->region, 0, MIB,
                  OPTS(.priority = GPURDMA_PRIORITY_BULK)));
    must(gpurdma_cancel(scene.client, endless));
    struct gpurdma_completion done = completion_of(scene.client, endless);
    must_fail(ECANCELED, done.status);
    require(done.bytes < half);
    buffer_expect(scene.far, half, MIB, NEAR_SEED, 0);
}

static uint64_t transfers_of(const struct daemon *daemon)
{
    json_t *report = daemon_report(daemon, "transfers");
    return json_array_size(json_at(report, "transfers")) + json_number_at(report, "omitted");
}

/* Every piece lies in another region than the one before, and so is a part. */
static void a_clients_parts_are_capped(void)
{
    enum { REQUESTS = 24, PIECES = 250, PIECE = 16, BYTES = PIECES * PIECE, PARTS_MAX = 2048 };
    struct scene scene = scene_new(&one_node, BYTES);
    struct owner *stopped = owner_start(scene.far_daemon, MEMORY_MALLOC, (size_t)REQUESTS * BYTES, NEW_SEED);
    gpurdma_region *twin = buffer_new(scene.client, MEMORY_SHARED, BYTES, NEAR_SEED)->region;
    struct gpurdma_piece pieces[PIECES];
    for (size_t i = 0; i < PIECES; i++)
        pieces[i] = (struct gpurdma_piece){i % 2 ? twin : scene.near->region, i * PIECE, PIECE};
    struct gpurdma_layout src = {
        .size = sizeof(src), .kind = GPURDMA_LAYOUT_PIECES, .count = PIECES, .pieces = pieces};
    struct gpurdma_layout dst = {
        .size = sizeof(dst), .region = attach(scene.client, stopped->token), .bytes = BYTES};
    gpurdma_request requests[REQUESTS];
    freeze(stopped->pid);
    for (size_t i = 0; i < REQUESTS; i++, dst.offset += BYTES)
        must(gpurdma_copy_layout(&dst, &src, NULL, &requests[i]));
    wait_until(daemon_number(scene.near_daemon, "requests_in_flight") == REQUESTS);
    /* Past the cap, each request still has one part. */
    assert_in_range(transfers_of(scene.near_daemon) - REQUESTS, PARTS_MAX, PARTS_MAX + REQUESTS);

    thaw(stopped->pid);
    for (size_t i = 0; i < REQUESTS; i++) {
        must(result_of(scene.client, requests[i]));
        require(owner_holds(stopped, i * BYTES, BYTES, NEAR_SEED, 0));
    }
}

/* Together they ask for more atomics than a link has slots. */
static void stopped_owners_words_leave_slots_for_others(void)
{
    enum { CLIENTS = 12, EACH_PRIORITY = 32 };
    struct scene scene = scene_new(&two_nodes, 4 * KIB);
    struct owner *stopped = owner_start(scene.far_daemon, MEMORY_MALLOC, 4 * KIB, NEW_SEED);
    gpurdma_region *word = attach(scene.client, stopped->token);
    uint64_t first, last;
    must(fetch_add_now(scene.client, word, 0, 0, &first));
    freeze(stopped->pid);

    gpurdma_client *clients[CLIENTS];
    gpurdma_request requests[CLIENTS][3 * EACH_PRIORITY];
    for (size_t i = 0; i < CLIENTS; i++) {
        gpurdma_region *attached = attach(clients[i] = client_open(scene.near_daemon), stopped->token);
        for (int j = 0; j < 3 * EACH_PRIORITY; j++)
            must(gpurdma_fetch_add(attached, 0, 1, NULL, OPTS(.priority = j % 3 - 1), &requests[i][j]));
    }
    wait_until(daemon_number(scene.near_daemon, "requests_in_flight") == CLIENTS * 3 * EACH_PRIORITY);
    must(fetch_add_now(scene.client, scene.attached, 0, 1, &last));

    thaw(stopped->pid);
    for (size_t i = 0; i < CLIENTS; i++)
        for (int j = 0; j < 3 * EACH_PRIORITY; j++)
            must(result_of(clients[i], requests[i][j]));
    must(fetch_add_now(scene.client, word, 0, 0, &last));
    assert_int_equal(last - first, CLIENTS * 3 * EACH_PRIORITY);
}

static void regions_leave_descriptors_for_others(void)
{
    struct daemon *daemon =
        daemon_start(&(struct daemon_options){.local = true, .launcher = WORDS("prlimit", "--nofile=200")});
    gpurdma_client *greedy = client_open(daemon);
    struct buffer *whole = buffer_new(greedy, MEMORY_SHARED, MIB, NEAR_SEED);
    gpurdma_region *last = NULL;
    size_t count = 1;
    int status;
    while ((status = gpurdma_register(greedy, whole->address + count, 1, 0, &last)) == 0)
        count++;
    must_fail(EDQUOT, status);
    assert_int_equal(count, 100);

    gpurdma_client *other = client_open(daemon);
    struct buffer *to = buffer_new(other, MEMORY_SHARED, MIB, 0);
    must(copy_now(other, to->region, 0, buffer_attach(other, whole, GPURDMA_READ), 0, MIB, NULL));
    buffer_expect_all(to, NEAR_SEED);
    must(gpurdma_release(last));
    must(gpurdma_register(greedy, whole->address, 1, 0, &last));
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(copy_in_tiny_chunks_leaves_turns_for_others),
        CASE(urgent_copy_in_tiny_chunks_leaves_turns_for_bulk),
        CASE(a_clients_parts_are_capped),
        CASE(stopped_owners_words_leave_slots_for_others),
        CASE(regions_leave_descriptors_for_others),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
