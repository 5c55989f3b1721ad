/* Priorities and shares, judged by the order in which the daemon began and ended requests. Queues are filled
 * while it is frozen, so that the test's own pace decides nothing. */
#include "tests/support/support.h"

#define COPY_BYTES MIB
#define QUEUE 192
#define OWNERS 4

static const struct setting one_node_gpu = {.near = MEMORY_GPU, .far = MEMORY_GPU};
static const struct setting two_nodes_gpu = {.two_daemons = true, .near = MEMORY_GPU, .far = MEMORY_GPU};

/* Every copy has run once, so connections and staging are there. */
static struct scene warm_scene(const struct setting *setting)
{
    if (setting->near == MEMORY_GPU && gpu_problem())
        skip_because(gpu_problem());
    struct scene scene = scene_new(setting, COPY_BYTES);
    for (int priority = GPURDMA_PRIORITY_BULK; priority <= GPURDMA_PRIORITY_URGENT; priority++)
        must(result_of(scene.client, scene_put(&scene, OPTS(.priority = priority))));
    return scene;
}

static void enqueue(const struct scene *scene, gpurdma_request *requests, size_t count, int priority)
{
    for (size_t i = 0; i < count; i++)
        requests[i] = scene_put(scene, OPTS(.priority = priority));
}

static struct gpurdma_completion success_of(gpurdma_client *client, gpurdma_request request)
{
    struct gpurdma_completion done = completion_of(client, request);
    must(done.status);
    return done;
}

static void collect_ends(gpurdma_client *client, const gpurdma_request *requests, uint64_t *ends)
{
    for (size_t i = 0; i < QUEUE; i++)
        ends[i] = success_of(client, requests[i]).finished_ns;
}

static size_t count_after(const uint64_t *ends, uint64_t when)
{
    size_t count = 0;
    for (size_t i = 0; i < QUEUE; i++)
        count += ends[i] > when;
    return count;
}

/* A round counts if the urgent copy came while the queue was running and still long. */
static void urgent_overtakes_a_bulk_queue(const void *argument)
{
    struct scene scene = warm_scene(argument);
    struct buffer *target = buffer_new(scene.owner, scene.setting->far, 64 * KIB, FAR_SEED);
    gpurdma_region *attached = buffer_attach(scene.client, target, GPURDMA_WRITE);
    gpurdma_request bulk[QUEUE];
    uint64_t ends[QUEUE];
    struct gpurdma_completion urgent;
    for (size_t round = 0, waiting = 0; waiting < QUEUE / 2; round++) {
        require(round < 20);
        freeze(scene.near_daemon->pid);
        gpurdma_request leader = scene_put(&scene, OPTS(.priority = GPURDMA_PRIORITY_BULK));
        enqueue(&scene, bulk, QUEUE, GPURDMA_PRIORITY_BULK);
        thaw(scene.near_daemon->pid);
        success_of(scene.client, leader);
        urgent = success_of(scene.client, copy_start(attached, 0, scene.near->region, 0, target->size,
                                                     OPTS(.priority = GPURDMA_PRIORITY_URGENT)));
        collect_ends(scene.client, bulk, ends);
        waiting = count_after(ends, urgent.started_ns);
    }
    assert_in_range(count_after(ends, urgent.finished_ns), count_after(ends, urgent.started_ns) / 2, QUEUE);
    buffer_expect_all(target, NEAR_SEED);
    buffer_expect_all(scene.far, NEAR_SEED);
}

static void bulk_moves_while_urgent_work_is_left(const void *argument)
{
    struct scene scene = warm_scene(argument);
    struct scene beside = scene; /* copies of two priorities run at once, and must not share a target */
    beside.attached = buffer_attach(
        scene.client, buffer_new(scene.far->client, scene.far->kind, COPY_BYTES, 0), GPURDMA_WRITE);
    must(result_of(scene.client, scene_put(&beside, NULL)));
    gpurdma_request urgent[2000], bulk[4];
    freeze(scene.near_daemon->pid);
    enqueue(&scene, urgent, ARRAY_SIZE(urgent), GPURDMA_PRIORITY_URGENT);
    enqueue(&beside, bulk, ARRAY_SIZE(bulk), GPURDMA_PRIORITY_BULK);
    thaw(scene.near_daemon->pid);
    uint64_t end = 0;
    for (size_t i = 0; i < ARRAY_SIZE(bulk); i++) {
        uint64_t finished = success_of(scene.client, bulk[i]).finished_ns;
        end = MAX(end, finished);
    }
    for (size_t i = ARRAY_SIZE(urgent); i-- > 0;)
        must(gpurdma_cancel(scene.client, urgent[i]));
    size_t later = 0;
    for (size_t i = 0; i < ARRAY_SIZE(urgent); i++) {
        struct gpurdma_completion done = completion_of(scene.client, urgent[i]);
        require(done.status == 0 ||
                done.status == (done.flags & GPURDMA_OUTCOME_UNKNOWN ? -EHOSTUNREACH : -ECANCELED));
        later += done.finished_ns > end;
    }
    assert_in_range(later, ARRAY_SIZE(urgent) / 4, ARRAY_SIZE(urgent));
}

/* When either client has ended its queue, the other has done half of its own. The first one deals its copies
 * out to that many owners. */
static void expect_equal_shares(const struct setting *setting, size_t owners)
{
    struct scene scenes[1 + OWNERS] = {warm_scene(setting)};
    gpurdma_client *rival = client_open(scenes[0].near_daemon);
    struct buffer *source = buffer_new(rival, MEMORY_SHARED, COPY_BYTES, NEAR_SEED);
    for (size_t i = 1; i <= owners; i++) {
        struct buffer *far =
            buffer_new(client_open(scenes[0].far_daemon), MEMORY_SHARED, COPY_BYTES, FAR_SEED);
        scenes[i] = (struct scene){
            .near = source, .size = COPY_BYTES, .attached = buffer_attach(rival, far, GPURDMA_WRITE)};
        success_of(rival, scene_put(&scenes[i], NULL));
    }
    gpurdma_request requests[2][QUEUE];
    uint64_t ends[2][QUEUE], last[2] = {0};
    freeze(scenes[0].near_daemon->pid);
    for (size_t i = 0; i < QUEUE; i++)
        requests[0][i] = scene_put(&scenes[1 + i % owners], NULL);
    enqueue(&scenes[0], requests[1], QUEUE, GPURDMA_PRIORITY_NORMAL);
    thaw(scenes[0].near_daemon->pid);
    collect_ends(rival, requests[0], ends[0]);
    collect_ends(scenes[0].client, requests[1], ends[1]);
    for (size_t i = 0; i < 2UL * QUEUE; i++)
        last[i % 2] = MAX(last[i % 2], ends[i % 2][i / 2]);
    assert_in_range(count_after(ends[0], last[1]), 0, QUEUE / 2);
    assert_in_range(count_after(ends[1], last[0]), 0, QUEUE / 2);
}

static void two_clients_get_equal_shares(const void *argument)
{
    expect_equal_shares(argument, 1);
}

static void more_owners_bring_no_larger_share(const void *argument)
{
    expect_equal_shares(argument, OWNERS);
}

struct crossing {
    struct buffer *src, *dst;
    gpurdma_client *client;
    gpurdma_request request;
    gpurdma_region *from, *to;
};

/* The bits of the number choose the requester's node, put or get, and the memory on each side. */
static struct crossing crossing_new(gpurdma_client *const *clients, unsigned number, enum memory odd)
{
    gpurdma_client *client = clients[number & 1];
    bool get = number & 2;
    struct buffer *near = buffer_new(client, number & 4 ? odd : MEMORY_MALLOC, 4 * MIB, 100 + number);
    struct buffer *far =
        buffer_new(clients[~number & 1], number & 8 ? odd : MEMORY_MALLOC, 4 * MIB, 200 + number);
    gpurdma_region *attached = buffer_attach(client, far, READ_WRITE);
    return get ? (struct crossing){far, near, client, .from = attached, .to = near->region}
               : (struct crossing){near, far, client, .from = near->region, .to = attached};
}

static void a_tiny_pool_serves_both_directions(const void *argument)
{
    const struct setting *setting = argument;
    if (setting->near == MEMORY_GPU && gpu_problem())
        skip_because(gpu_problem());
    struct daemon_options options = {.arguments = WORDS("--peer-timeout", "40000", "--staging-bytes", "2M")};
    struct daemon *daemons[] = {daemon_start(&options), daemon_start(&options)};
    gpurdma_client *clients[] = {client_open(daemons[0]), client_open(daemons[1])};
    struct crossing crossings[16];
    for (unsigned i = 0; i < ARRAY_SIZE(crossings); i++)
        crossings[i] = crossing_new(clients, i, setting->near);
    for (unsigned i = 0; i < ARRAY_SIZE(crossings); i++)
        crossings[i].request = copy_start(crossings[i].to, 0, crossings[i].from, 0, crossings[i].src->size,
                                          OPTS(.priority = (int)(i % 3) - 1));
    for (unsigned i = 0; i < ARRAY_SIZE(crossings); i++) {
        success_of(crossings[i].client, crossings[i].request);
        buffer_expect_all(crossings[i].dst, (i & 2 ? 200 : 100) + i);
    }
    for (size_t i = 0; i < ARRAY_SIZE(daemons); i++)
        wait_until(daemon_number(daemons[i], "staging.in_use_bytes") == 0);
}

#define CASES_ON_EVERY_HOP(function)                                                                         \
    CASES_EVERYWHERE(function), CASE_IN(function, one_node_gpu), CASE_IN(function, two_nodes_gpu)

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASES_ON_EVERY_HOP(urgent_overtakes_a_bulk_queue),
        CASES_ON_EVERY_HOP(bulk_moves_while_urgent_work_is_left),
        CASES_SHARED(two_clients_get_equal_shares),
        CASES_SHARED(more_owners_bring_no_larger_share),
        CASE_IN(a_tiny_pool_serves_both_directions, two_nodes_staged),
        CASE_IN(a_tiny_pool_serves_both_directions, two_nodes_gpu),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
