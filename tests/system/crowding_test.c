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
        CASE(stopped_owners_words_leave_slots_for_others),
        CASE(regions_leave_descriptors_for_others),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
