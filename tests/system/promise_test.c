/* The six promises, with real processes killed and frozen. field_peers_test has the second, and frozen peers
 * against the third. */
#include <limits.h>

#include "tests/support/support.h"

#define DEAD_CLIENT_MS 1000
#define FENCE_MS 500
#define SILENT_PEER_MS 5000

/* 1. Every accepted request ends exactly once, and no call hangs because a process died. */

static void requests_end_once_when_their_target_is_killed(const void *setting)
{
    enum { COUNT = 3000 };
    struct scene scene = scene_new(setting, MIB);
    struct owner *victim = owner_start(scene.far_daemon, MEMORY_MALLOC, MIB, NEW_SEED);
    gpurdma_region *doomed = attach(scene.client, victim->token);
    gpurdma_queue *queue = gpurdma_default_queue(scene.client);
    uint8_t endings[COUNT] = {0};
    freeze(victim->pid);
    for (size_t i = 0; i < COUNT; i++)
        copy_start(i % 3 ? doomed : scene.attached, 0, scene.near->region, 0, i % 100 < 3 ? MIB : 100,
                   OPTS(.context = &endings[i]));
    struct gpurdma_completion done = {.size = sizeof(done)};
    for (size_t ended = 0; ended < COUNT; ended++) {
        if (ended == COUNT / 6)
            owner_kill(victim);
        assert_int_equal(gpurdma_queue_poll(queue, &done, 1, PATIENCE_MS), 1);
        size_t index = (uint8_t *)done.context - endings;
        assert_int_equal(done.status, index % 3 ? -EOWNERDEAD : 0);
        assert_int_equal(++endings[index], 1);
    }
    assert_int_equal(gpurdma_queue_poll(queue, &done, 1, A_WHILE_MS), 0);
    buffer_expect_all(scene.far, NEAR_SEED);
}

static void no_call_hangs_on_a_dead_daemon(void)
{
    struct scene scene = scene_new(&relayed, 16 * MIB);
    gpurdma_request request = scene_stalled(&scene, false, NULL);
    uint64_t began = clock_now();
    daemon_kill(scene.near_daemon);
    must_fail(ECONNRESET, result_of(scene.client, request));
    must(gpurdma_revoke(scene.far->region, scene.token));
    buffer_release(scene.far);
    buffer_release(scene.near);
    client_close(scene.client);
    assert_true(ms_since(began) < FENCE_MS + SLACK_MS);
}

/* 3. An ended request touches no memory, and a revoked grant reaches none. */

static void ended_get_writes_no_more(const void *setting)
{
    struct scene scene = scene_new(setting, 16 * MIB);
    for (int by_release = 0; by_release < 2; by_release++) {
        gpurdma_request request = scene_stalled(&scene, true, NULL);
        must(by_release ? gpurdma_release(scene.attached) : gpurdma_cancel(scene.client, request));
        must_fail(ECANCELED, result_of(scene.client, request));
        buffer_fill(scene.near, NEW_SEED);
        relay_stall(scene.relay, false);
        scene_expect_service(&scene);
        buffer_expect_all(scene.near, NEW_SEED);
    }
}

static void request_outlasts_its_deadline_while_its_daemon_is_frozen(void)
{
    struct scene scene = scene_new(&relayed, 16 * MIB);
    freeze(scene.near_daemon->pid);
    gpurdma_request request = scene_get(&scene, OPTS(.timeout_ms = 1));
    expect_running(scene.client, request);
    thaw(scene.near_daemon->pid);
    must_fail(ETIMEDOUT, result_of(scene.client, request));
}

static void revoke_stops_a_running_copy(const void *setting)
{
    struct scene scene = scene_new(setting, 48 * MIB);
    gpurdma_request request = scene_put(&scene, NULL);
    await_first_bytes(scene.far, NEAR_SEED);
    must(gpurdma_revoke(scene.far->region, scene.token));
    for (size_t at = scene.size; at; at -= MIB) /* backwards, to be ahead of a copy that goes on */
        memset(scene.far->address + at - MIB, 0, MIB);
    int result = result_of(scene.client, request);
    if (result != 0)
        must_fail(EKEYREVOKED, result);
    buffer_expect_all(scene.far, 0);
}

/* 4. A token reaches its own region or fails. */

static void dead_owners_token_never_reaches_a_successor(const void *setting)
{
    struct scene scene = scene_new(setting, 64 * KIB);
    struct owner *first = owner_start(scene.far_daemon, scene.far->kind, scene.size, 0);
    gpurdma_region *stale = attach(scene.client, first->token), *region;
    gpurdma_request death;
    must(gpurdma_watch(stale, NULL, &death));
    owner_kill(first);
    must_fail(EOWNERDEAD, result_of(scene.client, death));
    struct owner *second = owner_start(scene.far_daemon, scene.far->kind, scene.size, NEW_SEED);
    attach(scene.client, second->token);
    must_fail(EOWNERDEAD, copy_now(scene.client, stale, 0, scene.near->region, 0, scene.size, NULL));
    must_fail(EOWNERDEAD, copy_now(scene.client, scene.near->region, 0, stale, 0, scene.size, NULL));
    must_fail(EOWNERDEAD, gpurdma_attach(scene.client, first->token, &region));
    assert_true(owner_holds(second, 0, scene.size, NEW_SEED, 0));
    scene_expect_untouched(&scene);
}

static void released_regions_token_never_reaches_the_next_at_its_address(const void *setting)
{
    struct scene scene = scene_new(setting, 64 * KIB);
    buffer_release(scene.far);
    must(gpurdma_register(scene.owner, scene.far->address + 1001, 2002, 0, &scene.far->region));
    gpurdma_region *part = buffer_attach(scene.client, scene.far, READ_WRITE);
    must_fail(EKEYREVOKED, copy_now(scene.client, scene.attached, 0, scene.near->region, 0, 100, NULL));
    must_fail(ERANGE, copy_now(scene.client, part, 0, scene.near->region, 0, 2003, NULL));
    scene_expect_untouched(&scene);
    must(copy_now(scene.client, part, 0, scene.near->region, 0, 2002, NULL));
    buffer_expect(scene.far, 0, 1001, FAR_SEED, 0);
    buffer_expect(scene.far, 1001, 2002, NEAR_SEED, 0);
    buffer_expect(scene.far, 3003, scene.size - 3003, FAR_SEED, 3003);
}

/* 5. A dead client's resources go within a second, and a silent peer is reported in time. */

static unsigned shared_mappings(pid_t pid)
{
    unsigned count = 0;
    for (const char *at = file_text(scoped_text("/proc/%d/maps", pid)); (at = strstr(at, "/memfd:")); at++)
        count++;
    return count;
}

static const char *resources(const struct daemon *daemon)
{
    json_t *status = daemon_report(daemon, "status");
    return scoped_text("%lu clients, %lu regions, %lu grants, %u mappings", json_number_at(status, "clients"),
                       json_number_at(status, "regions"), json_number_at(status, "grants"),
                       shared_mappings(daemon->pid));
}

static void check_resources_go(const struct setting *setting, bool forks)
{
    struct scene scene = scene_new(setting, MIB);
    const struct daemon *daemon = scene.far_daemon;
    scene_expect_service(&scene);
    const char *before = resources(daemon);
    unsigned descriptors = open_descriptors(daemon->pid);
    struct owner *owner = owner_start(daemon, setting->far, MIB, NEW_SEED);
    must(copy_now(scene.client, attach(scene.client, owner->token), 0, scene.near->region, 0, MIB, NULL));
    assert_string_not_equal(resources(daemon), before);
    pid_t heir = forks ? owner_fork(owner) : 0;
    owner_kill(owner);
    wait_within(DEAD_CLIENT_MS + SLACK_MS,
                open_descriptors(daemon->pid) <= descriptors && strcmp(resources(daemon), before) == 0);
    assert_true(!forks || pid_is_alive(heir));
}

static void dead_clients_resources_go(const void *setting)
{
    check_resources_go(setting, false);
}

static void dead_clients_resources_go_though_its_child_keeps_the_socket(const void *setting)
{
    check_resources_go(setting, true);
}

static void check_silence_is_reported(const struct daemon_options *options, uint64_t limit_ms, bool dead_link)
{
    struct relay *relay = relay_start();
    struct daemon *far_daemon = daemon_start_behind(relay, options);
    struct buffer *far = buffer_new(client_open(far_daemon), MEMORY_SHARED, KIB, FAR_SEED);
    gpurdma_client *client = client_open(daemon_start(options));
    struct buffer *near = buffer_new(client, MEMORY_SHARED, KIB, NEAR_SEED);
    gpurdma_region *attached = buffer_attach(client, far, READ_WRITE);
    gpurdma_request watch;
    must(gpurdma_watch(attached, NULL, &watch));
    must(copy_now(client, attached, 0, near->region, 0, 8, NULL));
    if (dead_link)
        relay_stall(relay, true);
    else
        freeze(far_daemon->pid);
    uint64_t began = clock_now();
    struct gpurdma_completion put = completion_of(client, copy_start(attached, 0, near->region, 0, 8, NULL));
    must_fail(EHOSTUNREACH, put.status);
    must_fail(EHOSTUNREACH, result_of(client, watch));
    assert_true(ms_since(began) < limit_ms + SLACK_MS);
    assert_int_equal(put.flags, GPURDMA_OUTCOME_UNKNOWN);
    relay_stall(relay, false);
    thaw(far_daemon->pid);
    wait_until(copy_now(client, attached, 0, near->region, 0, KIB, NULL) == 0);
    buffer_expect_all(far, NEAR_SEED);
}

static void frozen_peer_is_reported_within_five_seconds(void)
{
    check_silence_is_reported(NULL, SILENT_PEER_MS, false);
}

static void dead_link_is_reported_within_the_configured_time(void)
{
    check_silence_is_reported(&(struct daemon_options){.arguments = WORDS("--peer-timeout", "1500")}, 1500,
                              true);
}

/* 6. One client's mistake, flood or death fails no other's request. raw_client_test has the mistakes. */

struct flood {
    char socket[PATH_MAX], token[GPURDMA_TOKEN_MAX];
    enum memory kind;
};

/* Keeps as many copies outstanding as the library takes. */
static void flood(struct child *parent, const void *argument)
{
    const struct flood *plan = argument;
    gpurdma_client *client = client_open_socket(plan->socket);
    gpurdma_region *own = buffer_new(client, plan->kind, MIB, NEW_SEED)->region,
                   *far = attach(client, plan->token);
    struct gpurdma_completion done = {.size = sizeof(done)};
    gpurdma_request request;
    for (uint64_t count = 0, began = clock_now(); ms_since(began) < 2 * PATIENCE_MS; count++) {
        while (gpurdma_copy(count % 2 ? own : far, 0, count % 2 ? far : own, 0, MIB, NULL, &request) ==
               -EAGAIN)
            must(gpurdma_queue_poll(gpurdma_default_queue(client), &done, 1, -1));
        if (count == 4096)
            child_tell(parent, count);
    }
}

static void flood_and_death_fail_no_other_request(const void *setting)
{
    struct scene scene = scene_new(setting, MIB);
    struct flood plan = {.kind = scene.near->kind};
    snprintf(plan.socket, sizeof(plan.socket), "%s", scene.near_daemon->socket);
    must(gpurdma_share(buffer_new(scene.owner, scene.far->kind, MIB, 0)->region, READ_WRITE, plan.token));
    struct child *flooder = child_start(flood, &plan, sizeof(plan), NULL);
    child_hear(flooder);
    check_copies(&(struct matrix){.near = scene.near, .far = scene.far});
    assert_true(daemon_number(scene.near_daemon, "requests_in_flight") > 1000);
    gpurdma_request requests[32];
    buffer_fill(scene.near, NEAR_SEED);
    for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
        requests[i] = scene_put(&scene, NULL);
    process_kill(flooder->process);
    for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
        must(result_of(scene.client, requests[i]));
    buffer_expect_all(scene.far, NEAR_SEED);
    wait_until(daemon_number(scene.near_daemon, "requests_in_flight") == 0);
}

static void staged_target_asleep_in_pause_is_served(const void *setting)
{
    struct scene scene = scene_new(setting, 10 * MIB);
    struct owner *sleeper = owner_start(scene.far_daemon, MEMORY_MALLOC, scene.size, NEW_SEED);
    gpurdma_region *attached = attach(scene.client, sleeper->token);
    size_t half = scene.size / 2;
    owner_sleep(sleeper);
    must(copy_now(scene.client, scene.near->region, half, attached, half, half, NULL));
    must(copy_now(scene.client, attached, 0, scene.near->region, 0, half, NULL));
    must(fetch_add_now(scene.client, attached, 0, 0, NULL));
    owner_wake(sleeper);
    buffer_expect(scene.near, half, half, NEW_SEED, half);
    assert_true(owner_holds(sleeper, 0, half, NEAR_SEED, 0));
    owner_finish(sleeper);
}

/* Several targets are stopped, and more is asked of each than any staging memory holds. */
static void stopped_staged_targets_hold_up_nobody_else(const void *setting)
{
    enum { TARGETS = 5 };
    const size_t part = 8 * MIB;
    struct scene scene = scene_new(setting, 2 * MIB);
    struct buffer *source = buffer_new(scene.client, scene.near->kind, part, NEAR_SEED), *sinks[TARGETS];
    struct owner *stopped[TARGETS];
    gpurdma_request puts[TARGETS], gets[TARGETS];
    for (size_t i = 0; i < TARGETS; i++) {
        stopped[i] = owner_start(scene.far_daemon, MEMORY_MALLOC, 2 * part, NEW_SEED);
        sinks[i] = buffer_new(scene.client, scene.near->kind, part, 0);
        gpurdma_region *attached = attach(scene.client, stopped[i]->token);
        freeze(stopped[i]->pid);
        puts[i] = copy_start(attached, 0, source->region, 0, part, NULL);
        gets[i] = copy_start(sinks[i]->region, 0, attached, part, part, NULL);
    }
    expect_running(scene.client, puts[0]);
    check_copies(&(struct matrix){.near = scene.near, .far = scene.far});
    check_copies(&(struct matrix){.near = scene.far, .far = scene.near});
    for (size_t i = 0; i < TARGETS; i++) {
        must_fail(EINPROGRESS, gpurdma_wait(scene.client, puts[i], 0));
        thaw(stopped[i]->pid);
        must(result_of(scene.client, puts[i]));
        must(result_of(scene.client, gets[i]));
        assert_true(owner_holds(stopped[i], 0, part, NEAR_SEED, 0));
        buffer_expect(sinks[i], 0, part, NEW_SEED, part);
    }
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASES_EVERYWHERE(requests_end_once_when_their_target_is_killed),
        CASE(no_call_hangs_on_a_dead_daemon),
        CASE_IN(ended_get_writes_no_more, relayed),
        CASE_IN(ended_get_writes_no_more, relayed_staged),
        CASE(request_outlasts_its_deadline_while_its_daemon_is_frozen),
        CASES_EVERYWHERE(revoke_stops_a_running_copy),
        CASES_SHARED(dead_owners_token_never_reaches_a_successor),
        CASE_IN(released_regions_token_never_reaches_the_next_at_its_address, one_node_staged),
        CASE_IN(released_regions_token_never_reaches_the_next_at_its_address, two_nodes_staged),
        CASES_EVERYWHERE(dead_clients_resources_go),
        CASES_SHARED(dead_clients_resources_go_though_its_child_keeps_the_socket),
        CASE(frozen_peer_is_reported_within_five_seconds),
        CASE(dead_link_is_reported_within_the_configured_time),
        CASES_EVERYWHERE(flood_and_death_fail_no_other_request),
        CASES_SHARED(staged_target_asleep_in_pause_is_served),
        CASES_EVERYWHERE(stopped_staged_targets_hold_up_nobody_else),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
