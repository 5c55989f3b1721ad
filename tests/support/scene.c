#include "tests/support/scene.h"

#include <errno.h>
#include <sched.h>

#include "tests/support/check.h"
#include "tests/support/cleanup.h"

#define ADDS_OUTSTANDING 1500

#define STAGED .near = MEMORY_MALLOC, .far = MEMORY_MALLOC
const struct setting one_node = {0}, one_node_staged = {STAGED};
const struct setting two_nodes = {.two_daemons = true}, two_nodes_staged = {.two_daemons = true, STAGED};
const struct setting relayed = {.two_daemons = true, .relayed = true};
const struct setting relayed_staged = {.two_daemons = true, .relayed = true, STAGED};

struct scene scene_new(const struct setting *setting, size_t size)
{
    const char *limit = scoped_text("%u", setting->limits_ms ?: PATIENCE_MS / 2);
    struct daemon_options options = {
        .arguments = words_join(WORDS("--peer-timeout", limit, "--restart-wait", limit), setting->arguments)};
    struct scene scene = {.setting = setting, .size = size, .relay = setting->relayed ? relay_start() : NULL};
    scene.far_daemon = scene.relay ? daemon_start_behind(scene.relay, &options) : daemon_start(&options);
    scene.near_daemon = setting->two_daemons ? daemon_start(&options) : scene.far_daemon;
    scene.owner = client_open(scene.far_daemon);
    scene.client = client_open(scene.near_daemon);
    scene.far = buffer_new(scene.owner, setting->far, size, FAR_SEED);
    scene.near = buffer_new(scene.client, setting->near, size, NEAR_SEED);
    scene.token = share(scene.far->region, READ_WRITE);
    scene.attached = attach(scene.client, scene.token);
    return scene;
}

gpurdma_request scene_put(const struct scene *scene, const struct gpurdma_copy_opts *opts)
{
    return copy_start(scene->attached, 0, scene->near->region, 0, scene->size, opts);
}

gpurdma_request scene_get(const struct scene *scene, const struct gpurdma_copy_opts *opts)
{
    return copy_start(scene->near->region, 0, scene->attached, 0, scene->size, opts);
}

gpurdma_request scene_stalled(const struct scene *scene, bool get, const struct gpurdma_copy_opts *opts)
{
    relay_stall_after(scene->relay, scene->size / 4);
    gpurdma_request request = get ? scene_get(scene, opts) : scene_put(scene, opts);
    wait_until(relay_state(scene->relay).stalled);
    return request;
}

void scene_expect_untouched(const struct scene *scene)
{
    buffer_expect_all(scene->near, NEAR_SEED);
    buffer_expect_all(scene->far, FAR_SEED);
}

void scene_expect_service(const struct scene *scene)
{
    uint64_t mark = cleanup_mark(), half = 100 * KIB;
    struct buffer *near = buffer_new(scene->client, scene->setting->near, 2 * half, NEAR_SEED);
    struct buffer *far = buffer_new(scene->owner, scene->setting->far, 2 * half, FAR_SEED);
    gpurdma_region *attached = buffer_attach(scene->client, far, READ_WRITE);
    must(copy_now(scene->client, attached, 0, near->region, 0, half, NULL));
    must(copy_now(scene->client, near->region, half, attached, half, half, NULL));
    buffer_expect(far, 0, half, NEAR_SEED, 0);
    buffer_expect(near, half, half, FAR_SEED, half);
    must(gpurdma_release(attached));
    cleanup_to(mark);
}

void expect_running(gpurdma_client *client, gpurdma_request request)
{
    must_fail(EINPROGRESS, gpurdma_wait(client, request, A_WHILE_MS));
}

void expect_unsettled(gpurdma_client *client, gpurdma_request request)
{
    struct gpurdma_completion done = completion_of(client, request);
    must_fail(EHOSTUNREACH, done.status);
    require(done.flags & GPURDMA_OUTCOME_UNKNOWN);
    expect_text(done.cause, "cancelled");
}

void await_first_bytes(const struct buffer *buffer, uint64_t seed)
{
    for (uint64_t began = clock_now(); !buffer_holds(buffer, 0, 8, seed, 0); sched_yield())
        require(ms_since(began) < PATIENCE_MS);
}

void check_fetch_adds(const struct scene *scene, size_t count, size_t interval,
                      void (*disturb)(const struct scene *scene))
{
    gpurdma_request *requests = scoped_alloc(count * sizeof(*requests));
    uint64_t *previous = scoped_alloc(count * sizeof(*previous)), first = buffer_word(scene->far, 0);
    bool *seen = scoped_alloc(count);
    for (size_t sent = 0, retired = 0; retired < count; retired++) {
        for (; sent < count && sent - retired < ADDS_OUTSTANDING; sent++) {
            if (disturb && sent && sent % interval == 0)
                disturb(scene);
            must(gpurdma_fetch_add(scene->attached, 0, 1, &previous[sent], NULL, &requests[sent]));
        }
        must(result_of(scene->client, requests[retired]));
        uint64_t rank = previous[retired] - first;
        if (rank >= count || seen[rank])
            fail_because("addition %zu saw the sum %lu, which is too large or was seen before", retired,
                         rank);
        seen[rank] = true;
    }
    if (buffer_word(scene->far, 0) - first != count)
        fail_because("%zu additions gave %lu", count, buffer_word(scene->far, 0) - first);
}
