/* How libgpurdma keeps requests: ids, limits, queues, threads, and the time between two daemons. */
#include <poll.h>
#include <pthread.h>

#include "tests/support/support.h"

#define REQUESTS_MAX 8192
#define SIZE ((size_t)4096)

struct rig {
    struct daemon *daemon;
    gpurdma_client *client;
    struct buffer *source, *target;
};

static struct rig rig_start(enum memory target_kind)
{
    struct rig rig = {.daemon = daemon_start(&(struct daemon_options){.local = true})};
    rig.client = client_open(rig.daemon);
    rig.source = buffer_new(rig.client, MEMORY_SHARED, SIZE, 1);
    rig.target = buffer_new(rig.client, target_kind, SIZE, 0);
    return rig;
}

static int rig_copy(const struct rig *rig, const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    return gpurdma_copy(rig->target->region, 8, rig->source->region, 8, 8, opts, request);
}

static gpurdma_request rig_submit(const struct rig *rig, const struct gpurdma_copy_opts *opts)
{
    return copy_start(rig->target->region, 8, rig->source->region, 8, 8, opts);
}

static int poll_one(gpurdma_queue *queue, int timeout_ms, struct gpurdma_completion *completion)
{
    completion->size = sizeof(*completion);
    return must(gpurdma_queue_poll(queue, completion, 1, timeout_ms));
}

static bool is_readable(int fd, int timeout_ms)
{
    return must_sys(poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, timeout_ms)) == 1;
}

static void a_request_is_retired_once(void)
{
    struct rig rig = rig_start(MEMORY_SHARED);
    freeze(rig.daemon->pid);
    gpurdma_request first = rig_submit(&rig, NULL);
    must_fail(EINPROGRESS, gpurdma_wait(rig.client, first, 0));
    must_fail(EINPROGRESS, gpurdma_wait(rig.client, first, 5));
    thaw(rig.daemon->pid);
    must(gpurdma_wait(rig.client, first, -1));
    must_fail(EINVAL, gpurdma_wait(rig.client, first, -1));

    gpurdma_request second = rig_submit(&rig, NULL);
    require(first != 0 && second != first);
    must_fail(EINVAL, gpurdma_wait(rig.client, first, -1));
    must_fail(EINVAL, gpurdma_cancel(rig.client, first));
    must_fail(EINVAL, gpurdma_wait(rig.client, 0, -1));
    must_fail(EINVAL, gpurdma_wait(rig.client, UINT64_MAX, -1));
    require(strstr(gpurdma_last_error(), "retired already"));
    must(result_of(rig.client, second));
}

static void the_limit_is_reported_and_lifted_by_retiring(void)
{
    struct rig rig = rig_start(MEMORY_SHARED);
    gpurdma_request *requests = scoped_alloc(REQUESTS_MAX * sizeof(*requests)), extra = 0;
    const uint64_t offsets[] = {0, 200};
    for (size_t i = 0; i < REQUESTS_MAX; i++)
        must(gpurdma_copy_pages(rig.target->region, offsets, rig.source->region, offsets, 2, 100, NULL,
                                &requests[i]));
    must_fail(EAGAIN, rig_copy(&rig, NULL, &extra));
    must_fail(EAGAIN, rig_copy(&rig, NULL, NULL));
    require(extra == 0 && strstr(gpurdma_last_error(), "retire"));
    must(result_of(rig.client, requests[0]));
    requests[0] = rig_submit(&rig, NULL);
    for (size_t i = 0; i < REQUESTS_MAX; i++)
        must(result_of(rig.client, requests[i]));
    buffer_expect(rig.target, 200, 100, 1, 200);
}

static void null_requests_free_themselves_and_report_only_failure(void)
{
    struct rig rig = rig_start(MEMORY_SHARED);
    struct gpurdma_copy_opts *counted = OPTS(.flags = GPURDMA_NO_WAIT, .signal = GPURDMA_SIGNAL_ADD,
                                             .signal_region = rig.target->region, .signal_value = 1);
    freeze(rig.daemon->pid);
    for (size_t i = 0; i < REQUESTS_MAX; i++)
        must(rig_copy(&rig, counted, NULL));
    must_fail(EAGAIN, rig_copy(&rig, counted, NULL));
    thaw(rig.daemon->pid);
    counted->flags = 0;
    for (size_t i = 0; i < 3 * REQUESTS_MAX; i++)
        must(rig_copy(&rig, i % 3 ? NULL : counted, NULL));
    wait_until(buffer_word(rig.target, 0) == 2 * REQUESTS_MAX);

    struct gpurdma_completion completion;
    gpurdma_queue *queue = gpurdma_default_queue(rig.client);
    must(rig_copy(&rig, OPTS(.require_channels = GPURDMA_CHANNEL_VERBS, .context = &rig), NULL));
    require(poll_one(queue, PATIENCE_MS, &completion) == 1);
    require(completion.status == -EOPNOTSUPP && completion.context == &rig && *completion.cause);
    require(poll_one(queue, 1, &completion) == 0);
}

static void queues_keep_their_own_completions(void)
{
    struct rig rig = rig_start(MEMORY_SHARED);
    gpurdma_queue *queues[63] = {gpurdma_default_queue(rig.client)}, *extra;
    for (size_t i = 1; i < ARRAY_SIZE(queues); i++)
        must(gpurdma_queue_open(rig.client, &queues[i]));
    must_fail(EDQUOT, gpurdma_queue_open(rig.client, &extra));
    must_fail(EINVAL, gpurdma_queue_close(queues[0]));
    for (size_t i = 0; i < 3 * ARRAY_SIZE(queues); i++)
        rig_submit(&rig, OPTS(.queue = queues[i % 63], .context = queues[i % 63]));
    must_fail(EBUSY, gpurdma_queue_close(queues[1]));

    for (size_t i = 0; i < ARRAY_SIZE(queues); i++) {
        struct gpurdma_completion batch[2] = {{.size = sizeof(batch[0])}};
        for (int left = 3; left > 0;) {
            int count = must(gpurdma_queue_poll(queues[i], batch, 2, PATIENCE_MS));
            require(count > 0 && count <= MIN(left, 2));
            for (int j = 0; j < count; j++)
                require(batch[j].context == queues[i] && batch[j].status == 0 && batch[j].bytes == 8);
            left -= count;
        }
        require(gpurdma_queue_poll(queues[i], batch, 2, 0) == 0);
    }
    must(gpurdma_queue_close(queues[1]));
    must_fail(EINVAL, rig_copy(&rig, OPTS(.queue = queues[1]), NULL));
    must(gpurdma_queue_open(rig.client, &extra));
}

/* Follows the descriptor's protocol until one request is retired. */
static struct gpurdma_completion retire_by_descriptor(gpurdma_queue *queue)
{
    struct gpurdma_completion completion, none;
    do
        require(is_readable(must(gpurdma_queue_fd(queue)), PATIENCE_MS));
    while (poll_one(queue, 0, &completion) == 0);
    require(poll_one(queue, 0, &none) == 0);
    return completion;
}

static void the_descriptor_wakes_for_every_completion(void)
{
    struct rig rig = rig_start(MEMORY_SHARED);
    gpurdma_queue *queue;
    must(gpurdma_queue_open(rig.client, &queue));
    for (int round = 0; round < 2000; round++) {
        gpurdma_request request = rig_submit(&rig, OPTS(.queue = queue));
        require(retire_by_descriptor(queue).request == request);
    }
    /* A last byte may be on its way, which the daemon has sent before it answers a call. */
    region_info(rig.source->region);
    require(poll_one(queue, 0, &(struct gpurdma_completion){0}) == 0);
    must(result_of(rig.client, rig_submit(&rig, NULL)));
    require(!is_readable(gpurdma_queue_fd(queue), 0));

    daemon_restart(rig.daemon);
    rig_submit(&rig, OPTS(.queue = queue));
    must(retire_by_descriptor(queue).status);

    freeze(rig.daemon->pid);
    rig_submit(&rig, OPTS(.queue = queue));
    daemon_kill(rig.daemon);
    struct gpurdma_completion lost = retire_by_descriptor(queue);
    require(lost.status == -ECONNRESET && (lost.flags & GPURDMA_OUTCOME_UNKNOWN));
    must(gpurdma_queue_close(queue));
}

enum { THREADS = 8, ROUNDS = 200 };

/* Uses the rings, the control socket and the staged server at once. */
static void *work(void *argument)
{
    const struct rig *rig = argument;
    for (uint64_t round = 1; round <= ROUNDS; round++) {
        uint64_t words[2] = {0}, previous = UINT64_MAX;
        gpurdma_region *region, *attached;
        char token[GPURDMA_TOKEN_MAX];
        must(gpurdma_register(rig->client, words, sizeof(words), 0, &region));
        must(gpurdma_share(region, READ_WRITE, token));
        must(gpurdma_attach_set(rig->client, token, round % 2 ? GPURDMA_ATTACH_NO_WAIT : 0, &attached, 1));
        gpurdma_request copy = copy_start(attached, 0, rig->source->region, round, sizeof(words), NULL);
        must(fetch_add_now(rig->client, rig->target->region, 0, 1, &previous));
        must(gpurdma_wait(rig->client, copy, -1));
        require(previous < THREADS * ROUNDS &&
                pattern_match(words, sizeof(words), 1, round) == sizeof(words));
        must(gpurdma_release(attached));
        must(gpurdma_release(region));
    }
    return NULL;
}

static void threads_share_a_client_across_restarts(void)
{
    struct rig rig = rig_start(MEMORY_MALLOC);
    pthread_t threads[THREADS];
    for (size_t i = 0; i < THREADS; i++)
        require(pthread_create(&threads[i], NULL, work, &rig) == 0);
    for (uint64_t quarter = 1; quarter < 4; quarter++) {
        wait_until(buffer_word(rig.target, 0) >= quarter * THREADS * ROUNDS / 4);
        daemon_restart(rig.daemon);
    }
    for (size_t i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    require(buffer_word(rig.target, 0) == THREADS * ROUNDS);
}

struct waiter {
    gpurdma_client *client;
    gpurdma_request request;
    int result;
    pthread_t thread;
};

static void *wait_for_good(void *argument)
{
    struct waiter *waiter = argument;
    waiter->result = gpurdma_wait(waiter->client, waiter->request, -1);
    return NULL;
}

static void a_crash_wakes_every_waiter(void)
{
    struct rig rig = rig_start(MEMORY_MALLOC);
    const char *token = share(rig.source->region, GPURDMA_READ),
               *revoked = share(rig.source->region, READ_WRITE);
    struct buffer *spare = buffer_new(rig.client, MEMORY_SHARED, SIZE, 0);
    uint64_t lease;
    must(gpurdma_lease_open(rig.client, &lease));
    freeze(rig.daemon->pid);
    struct waiter waiters[THREADS];
    for (size_t i = 0; i < THREADS; i++) {
        waiters[i] = (struct waiter){.client = rig.client, .request = rig_submit(&rig, NULL)};
        require(pthread_create(&waiters[i].thread, NULL, wait_for_good, &waiters[i]) == 0);
    }
    daemon_kill(rig.daemon);
    for (size_t i = 0; i < THREADS; i++)
        pthread_join(waiters[i].thread, NULL);
    for (size_t i = 0; i < THREADS; i++)
        require(waiters[i].result == -ECONNRESET);

    gpurdma_request request;
    gpurdma_region *region;
    must_fail(ECONNRESET, rig_copy(&rig, NULL, &request));
    require(strstr(gpurdma_last_error(), rig.daemon->socket));
    must_fail(ECONNRESET, gpurdma_attach(rig.client, token, &region));
    buffer_release(spare);
    must(gpurdma_revoke(rig.source->region, revoked));
    must(gpurdma_lease_close(rig.client, lease, NULL, &request));
    must(gpurdma_wait(rig.client, request, 0));
    must_fail(ESTALE, gpurdma_lease_close(rig.client, lease, NULL, &request));

    daemon_start_again(rig.daemon);
    must(copy_now(rig.client, rig.target->region, 0, attach(rig.client, token), 0, SIZE, NULL));
    buffer_expect_all(rig.target, 1);
    must_fail(EKEYREVOKED, gpurdma_attach(rig.client, revoked, &region));
}

static void parked_requests_can_still_end(void)
{
    struct rig rig = rig_start(MEMORY_MALLOC);
    struct buffer *spare = buffer_new(rig.client, MEMORY_SHARED, SIZE, 0);
    const char *token = share(rig.source->region, GPURDMA_READ);
    daemon_stop_for_restart(rig.daemon);

    gpurdma_region *attached;
    gpurdma_request kept, cancelled = rig_submit(&rig, NULL), late = rig_submit(&rig, OPTS(.timeout_ms = 1));
    gpurdma_request released = copy_start(spare->region, 0, rig.source->region, 0, SIZE, NULL);
    must(gpurdma_attach_set(rig.client, token, GPURDMA_ATTACH_NO_WAIT, &attached, 1));
    const uint64_t offsets[] = {100, 300};
    must(gpurdma_copy_pages(rig.target->region, offsets, attached, offsets, 2, 100, NULL, &kept));
    must(gpurdma_cancel(rig.client, cancelled));
    buffer_release(spare);
    must_fail(ECANCELED, result_of(rig.client, cancelled));
    must_fail(ECANCELED, result_of(rig.client, released));
    must_fail(ETIMEDOUT, result_of(rig.client, late));
    must_fail(EINPROGRESS, gpurdma_wait(rig.client, kept, 0));

    daemon_start_again(rig.daemon);
    must(result_of(rig.client, kept));
    buffer_expect(rig.target, 0, 100, 0, 0);
    buffer_expect(rig.target, 300, 100, 1, 300);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(a_request_is_retired_once),
        CASE(the_limit_is_reported_and_lifted_by_retiring),
        CASE(null_requests_free_themselves_and_report_only_failure),
        CASE(queues_keep_their_own_completions),
        CASE(the_descriptor_wakes_for_every_completion),
        CASE(threads_share_a_client_across_restarts),
        CASE(a_crash_wakes_every_waiter),
        CASE(parked_requests_can_still_end),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
