/* Queue pairs that break, that cannot be stopped, and that the kernel is slow to destroy. */
#include <fcntl.h>
#include <sys/file.h>
#include <sys/wait.h>

#include "tests/vm/nodes.h"

static void atomics_happen_once_while_queue_pairs_break(void)
{
    enum { BATCH = 50, TOTAL = 100 * BATCH };
    const char *file = scratch_path("counters");
    const char *const *fragile =
        WORDS("VERBS_SHIM_BREAK_EVERY=13", scoped_text("VERBS_SHIM_COUNTERS=%s", file));
    struct daemon *near = NODE(.environment = fragile);
    struct nodes nodes = nodes_join(near, NODE(.environment = fragile));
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
    daemon_stop(nodes.near);
    daemon_stop(nodes.far);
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
    struct buffer *source = buffer_new(nodes->requester, MEMORY_SHARED, MIB + SIZE, 1);
    struct buffer *target = buffer_new(nodes->owner, kind, MIB + SIZE, 2);
    struct buffer *back = buffer_new(nodes->requester, MEMORY_SHARED, MIB + SIZE, 3);
    gpurdma_region *far = buffer_attach(nodes->requester, target, READ_WRITE);
    json_t *before = counters_of(nodes->near);
    copy_in_pieces(nodes->requester, far, source->region, MIB + SIZE);
    buffer_expect_all(target, 1);
    copy_in_pieces(nodes->requester, back->region, far, MIB + SIZE);
    buffer_expect_all(back, 1);
    json_t *counts = counted_since(nodes->near, before);
    require(json_number_at(counts, "retries") > 0);
    expect_count(counts, "tcp_bytes_sent", 0);
}

/* The queue is short, so that work is waiting when it breaks. One daemon's rail has a thread. */
static void copies_survive_breaking_queue_pairs(void)
{
    const char *file = scratch_path("counters");
    const char *const *fragile = WORDS("VERBS_SHIM_BREAK_EVERY=47", "VERBS_SHIM_MAX_QP_WR=8");
    struct daemon *plain = NODE(.environment = fragile, .arguments = WORDS("--rail-threads", "no"));
    struct daemon *threaded =
        NODE(.environment = words_join(fragile, WORDS(scoped_text("VERBS_SHIM_COUNTERS=%s", file))),
             .arguments = WORDS("--rail-threads", "yes"));
    const struct nodes ways[] = {nodes_join(plain, threaded), nodes_join(threaded, plain)};
    for (size_t i = 0; i < ARRAY_SIZE(ways); i++) {
        put_and_get_back(&ways[i], MEMORY_SHARED);
        put_and_get_back(&ways[i], MEMORY_MALLOC);
    }
    daemon_stop(threaded);
    require(shim_total(file, "rail_thread_bytes") >= SIZE);
}

static void a_daemon_that_cannot_fence_ends(void)
{
    struct daemon *near = NODE();
    struct nodes nodes = nodes_join(near, NODE(.environment = WORDS("VERBS_SHIM_UNSTOPPABLE=1")));
    struct buffer *source = buffer_new(nodes.requester, MEMORY_SHARED, PAGE, NEAR_SEED);
    struct buffer *target = buffer_new(nodes.owner, MEMORY_SHARED, PAGE, FAR_SEED);
    const char *token = share(target->region, READ_WRITE);
    must(copy_now(nodes.requester, attach(nodes.requester, token), 0, source->region, 0, PAGE, BY_VERBS));
    freeze(near->pid);
    must(gpurdma_revoke(target->region, token));
    require(queue_pairs_of(nodes.far->pid) == 0);
    thaw(near->pid);
    assert_int_equal(process_wait(nodes.far->process), EXIT_FAILURE);
    expect_text(daemon_log(nodes.far), "cannot stop a queue pair");
}

static void add_ones(gpurdma_client *client, gpurdma_region *word, unsigned count)
{
    for (gpurdma_request request; count--;) {
        must(gpurdma_fetch_add(word, 0, 1, NULL, BY_VERBS, &request));
        must(result_of(client, request));
    }
}

/* While the test holds a file's lock, the far daemon's calls to destroy a connection do not return. */
static void a_stuck_teardown_holds_up_neither_service_nor_successor(void)
{
    const char *hold = scratch_file("hold", "");
    struct daemon *near = NODE();
    struct nodes nodes = nodes_join(
        near,
        NODE(.environment = WORDS("VERBS_SHIM_BREAK_EVERY=3", scoped_text("VERBS_SHIM_HOLD=%s", hold))));
    int lock = must_sys(open(hold, O_RDONLY | O_CLOEXEC));
    must_sys(flock(lock, LOCK_EX));
    struct buffer *source = buffer_new(nodes.requester, MEMORY_SHARED, PAGE, NEAR_SEED);
    struct buffer *target = buffer_new(nodes.owner, MEMORY_SHARED, PAGE, FAR_SEED);
    gpurdma_region *far = buffer_attach(nodes.requester, target, READ_WRITE);
    wait_until((add_ones(nodes.requester, far, 4), queue_pairs_of(nodes.far->pid) > PRIORITY_COUNT + 1));
    buffer_free(buffer_new(nodes.owner, MEMORY_SHARED, PAGE, FAR_SEED));

    nodes.far->options.environment = NULL;
    pid_t old = node_hand_over(nodes.far);
    must(copy_now(nodes.requester, far, 0, source->region, 0, PAGE, BY_VERBS));
    buffer_expect_all(target, NEAR_SEED);
    require(pid_is_alive(old) && queue_pairs_of(near->pid) > 0);
    close(lock);
    int status;
    wait_until(waitpid(old, &status, WNOHANG) == old);
    assert_int_equal(status, 0);

    /* And no queue pair outlives its session. */
    client_close(nodes.owner);
    daemon_stop(nodes.far);
    wait_until(queue_pairs_of(near->pid) == 0);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(atomics_happen_once_while_queue_pairs_break),
        CASE(copies_survive_breaking_queue_pairs),
        CASE(a_daemon_that_cannot_fence_ends),
        CASE(a_stuck_teardown_holds_up_neither_service_nor_successor),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
