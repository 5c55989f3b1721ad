/* Daemons that are restarted, that crash, and that stay away. */
#include "proto/message.h"
#include "tests/support/support.h"

#define ATTEMPTS 20

/* Which daemon goes; on one node they are the same. */
struct outage {
    const struct setting *setting;
    bool far;
};

static const struct setting impatient = {.two_daemons = true, .limits_ms = 1500};
static const struct outage only_daemon = {&one_node, false}, only_daemon_staged = {&one_node_staged, false};
static const struct outage requesters = {&two_nodes, false}, requesters_staged = {&two_nodes_staged, false};
static const struct outage owners = {&two_nodes, true}, owners_staged = {&two_nodes_staged, true};
static const struct outage requesters_relayed = {&relayed, false}, owners_relayed = {&relayed, true};
static const struct outage requesters_relayed_staged = {&relayed_staged, false};
static const struct outage owners_relayed_staged = {&relayed_staged, true};
static const struct outage requesters_impatient = {&impatient, false}, owners_impatient = {&impatient, true};

#define CASES_EACH_DAEMON(function)                                                                          \
    CASE_IN(function, only_daemon), CASE_IN(function, requesters), CASE_IN(function, owners)
#define CASES_EACH_DAEMON_STAGED(function)                                                                   \
    CASE_IN(function, only_daemon_staged), CASE_IN(function, requesters_staged),                             \
        CASE_IN(function, owners_staged)

static struct daemon *leaver(const struct scene *scene, const struct outage *outage)
{
    return outage->far ? scene->far_daemon : scene->near_daemon;
}

static int error_of(const struct outage *outage)
{
    return outage->far ? EHOSTUNREACH : ECONNRESET;
}

/* Returns whether the stop came before the copy's last bytes. The copy must succeed in any case. */
static bool restart_during_copy(const struct scene *scene, struct daemon *daemon, bool get, uint64_t seed)
{
    struct buffer *dst = get ? scene->near : scene->far,
                  *word = buffer_new(scene->owner, scene->far->kind, 8, 0);
    const struct gpurdma_copy_opts *add =
        OPTS(.signal_region = buffer_attach(scene->client, word, GPURDMA_WRITE), .signal = GPURDMA_SIGNAL_ADD,
             .signal_value = 1);
    buffer_fill(get ? scene->far : scene->near, seed);
    gpurdma_request request = get ? scene_get(scene, add) : scene_put(scene, add);
    await_first_bytes(dst, seed);
    daemon_stop_for_restart(daemon);
    bool interrupted = !buffer_holds(dst, scene->size - 64, 64, seed, scene->size - 64);
    daemon_start_again(daemon);
    struct gpurdma_completion done = completion_of(scene->client, request);
    must(done.status);
    assert_int_equal(done.bytes, scene->size);
    buffer_expect_all(dst, seed);
    assert_int_equal(buffer_word(word, 0), 1);
    return interrupted;
}

static void copy_succeeds_across_a_restart(const void *argument)
{
    const struct outage *outage = argument;
    struct scene scene = scene_new(outage->setting, 96 * MIB);
    uint64_t seed = 10;
    for (int get = 0; get < 2; get++)
        for (int attempt = 1; !restart_during_copy(&scene, leaver(&scene, outage), get, ++seed); attempt++)
            require(attempt < ATTEMPTS);
}

static void restart_near(const struct scene *scene)
{
    daemon_restart(scene->near_daemon);
}

static void restart_far(const struct scene *scene)
{
    daemon_restart(scene->far_daemon);
}

static void atomics_stay_exact_across_restarts(const void *argument)
{
    const struct outage *outage = argument;
    struct scene scene = scene_new(outage->setting, 4 * KIB);
    check_fetch_adds(&scene, 15000, 3700, outage->far ? restart_far : restart_near);
}

/* The addition is with the owner's thread, which cannot say before the stop whether it has made it. */
static void stopped_owners_atomic_never_happens_twice(const void *argument)
{
    const struct outage *outage = argument;
    struct scene scene = scene_new(outage->setting, 4 * KIB);
    struct owner *stopped = owner_start(scene.far_daemon, MEMORY_MALLOC, scene.size, 0);
    gpurdma_region *word = attach(scene.client, stopped->token);
    gpurdma_request addition;
    uint64_t sum;
    freeze(stopped->pid);
    must(gpurdma_fetch_add(word, 0, 1, NULL, NULL, &addition));
    must(fetch_add_now(scene.client, scene.attached, 0, 0, NULL)); /* it follows on the same way */
    daemon_restart(leaver(&scene, outage));
    thaw(stopped->pid);
    struct gpurdma_completion done = completion_of(scene.client, addition);
    must(fetch_add_now(scene.client, word, 0, 0, &sum));
    if (done.status)
        require((done.flags & GPURDMA_OUTCOME_UNKNOWN) && sum <= 1);
    else
        assert_int_equal(sum, 1);
}

static void restart_both(const struct scene *scene)
{
    process_signal(scene->near_daemon->process, SIGTERM);
    daemon_stop_for_restart(scene->far_daemon);
    assert_int_equal(process_wait(scene->near_daemon->process), 0);
    daemon_start_again(scene->near_daemon);
    daemon_start_again(scene->far_daemon);
}

static void atomics_stay_exact_when_both_restart_at_once(void)
{
    struct scene scene = scene_new(&two_nodes, 4 * KIB);
    check_fetch_adds(&scene, 15000, 3700, restart_both);
}

static void tokens_leases_and_watches_go_on(const void *argument)
{
    const struct outage *outage = argument;
    struct scene scene = scene_new(outage->setting, 64 * KIB);
    gpurdma_region *read_only = buffer_attach(scene.client, scene.far, GPURDMA_READ);
    const char *unused = share(scene.far->region, READ_WRITE),
               *revoked = share(scene.far->region, READ_WRITE);
    gpurdma_region *dead = attach(scene.client, revoked), *near = scene.near->region;
    gpurdma_request watch, closing;
    uint64_t open, closed;
    must(gpurdma_revoke(scene.far->region, revoked));
    must(gpurdma_lease_open(scene.owner, &open));
    must(gpurdma_lease_open(scene.owner, &closed));
    must(gpurdma_lease_close(scene.owner, closed, NULL, &closing));
    must(result_of(scene.owner, closing));
    must(gpurdma_watch(scene.attached, NULL, &watch));

    daemon_stop_for_restart(leaver(&scene, outage));
    gpurdma_request meanwhile = scene_get(&scene, OPTS(.lease = open));
    expect_running(scene.client, meanwhile);
    daemon_start_again(leaver(&scene, outage));
    must(result_of(scene.client, meanwhile));
    buffer_expect_all(scene.near, FAR_SEED);

    buffer_fill(scene.near, NEAR_SEED);
    must_fail(ESTALE, result_of(scene.client, scene_put(&scene, OPTS(.lease = closed))));
    must_fail(EACCES, copy_now(scene.client, read_only, 0, near, 0, scene.size, NULL));
    must_fail(EKEYREVOKED, copy_now(scene.client, dead, 0, near, 0, scene.size, NULL));
    scene_expect_untouched(&scene);
    must(copy_now(scene.client, attach(scene.client, unused), 0, near, 0, scene.size, NULL));
    buffer_expect_all(scene.far, NEAR_SEED);
    must_fail(EINPROGRESS, gpurdma_wait(scene.client, watch, 0));
    must(gpurdma_revoke(scene.far->region, scene.token));
    must_fail(EKEYREVOKED, result_of(scene.client, watch));
}

/* Requests may fail until the library and the link have found the new daemon. */
static void expect_same_handles_to_work(const struct scene *scene, int error)
{
    int result = 0;
    buffer_fill(scene->near, NEW_SEED);
    wait_until((result = copy_now(scene->client, scene->attached, 0, scene->near->region, 0, scene->size,
                                  NULL)) != -error);
    must(result);
    buffer_expect_all(scene->far, NEW_SEED);
    buffer_fill(scene->far, FAR_SEED);
    must(copy_now(scene->client, scene->near->region, 0, attach(scene->client, scene->token), 0, scene->size,
                  NULL));
    buffer_expect_all(scene->near, FAR_SEED);
}

static void crash_fails_requests_and_replays_none(const void *argument)
{
    const struct outage *outage = argument;
    struct scene scene = scene_new(outage->setting, 16 * MIB);
    struct buffer *word = buffer_new(scene.owner, MEMORY_SHARED, 8, 0);
    gpurdma_region *far_word = buffer_attach(scene.client, word, READ_WRITE);
    gpurdma_request put = scene_stalled(&scene, false, NULL), addition;
    /* Urgent, so that it is sent rather than queued behind the put. */
    must(gpurdma_fetch_add(far_word, 0, 1, NULL, OPTS(.priority = GPURDMA_PRIORITY_URGENT), &addition));
    wait_until(daemon_number(scene.near_daemon, "requests_in_flight") == 2);
    daemon_kill(leaver(&scene, outage));
    relay_cut(scene.relay);
    relay_stall(scene.relay, false);
    daemon_start_again(leaver(&scene, outage));
    must_fail(error_of(outage), result_of(scene.client, put));
    struct gpurdma_completion done = completion_of(scene.client, addition);
    must_fail(error_of(outage), done.status);
    assert_int_equal(done.flags, GPURDMA_OUTCOME_UNKNOWN);
    expect_same_handles_to_work(&scene, error_of(outage));
    assert_int_equal(buffer_word(word, 0), 0);
}

static void crash_of_the_only_daemon(void)
{
    struct scene scene = scene_new(&one_node_staged, MIB);
    freeze(scene.near_daemon->pid);
    gpurdma_request request = scene_put(&scene, NULL);
    daemon_kill(scene.near_daemon);
    must_fail(ECONNRESET, result_of(scene.client, request));
    must_fail(ECONNRESET, copy_now(scene.client, scene.attached, 0, scene.near->region, 0, 8, NULL));
    daemon_start_again(scene.near_daemon);
    scene_expect_untouched(&scene);
    expect_same_handles_to_work(&scene, ECONNRESET);
}

static void daemon_that_stays_away_is_given_up(const void *argument)
{
    const struct outage *outage = argument;
    struct scene scene = scene_new(outage->setting, MIB);
    uint64_t wait_ms = outage->setting->limits_ms, began = clock_now();
    daemon_stop_for_restart(leaver(&scene, outage));
    uint64_t stopped = clock_now();
    must_fail(error_of(outage), copy_now(scene.client, scene.attached, 0, scene.near->region, 0, MIB, NULL));
    assert_true(ms_since(began) >= wait_ms);
    assert_true(ms_since(stopped) < 2 * wait_ms + SLACK_MS);
    daemon_start_again(leaver(&scene, outage));
    scene_expect_untouched(&scene);
    expect_same_handles_to_work(&scene, error_of(outage));
}

static void final_stop_is_not_waited_for(const void *argument)
{
    const struct outage *outage = argument;
    struct scene scene = scene_new(outage->setting, MIB);
    gpurdma_request watch;
    must(gpurdma_watch(scene.attached, NULL, &watch));
    daemon_stop(leaver(&scene, outage));
    uint64_t began = clock_now();
    must_fail(error_of(outage), result_of(scene.client, watch));
    assert_true(ms_since(began) < SLACK_MS);
}

static bool accepts_clients(const struct daemon *daemon)
{
    int socket = socket_connect(daemon->socket);
    if (socket >= 0)
        close(socket);
    return socket >= 0;
}

/* Starts a stopped daemon, and returns whether it was frozen between making its socket and its first thread.
 */
static bool freeze_while_starting(struct daemon *daemon)
{
    process_start_again(daemon->process,
                        WORDS(beside_program("../bin/gpurdmad"), "--socket", daemon->socket, "--verbs", "no"),
                        NULL);
    daemon->pid = daemon->process->pid;
    for (uint64_t began = clock_now(); !accepts_clients(daemon);)
        require(ms_since(began) < PATIENCE_MS);
    freeze(daemon->pid);
    return strstr(file_text(scoped_text("/proc/%d/status", daemon->pid)), "Threads:\t1\n");
}

static void a_slow_start_leaves_owners_their_time(void)
{
    enum { GRACE_MS = 2000 };
    struct daemon *daemon = daemon_start(&(struct daemon_options){.local = true});
    struct owner *owner = owner_start(daemon, MEMORY_SHARED, KIB, FAR_SEED);
    freeze(owner->pid);
    for (int attempt = 0; attempt == 0 || !freeze_while_starting(daemon); attempt++) {
        require(attempt < 10 * ATTEMPTS);
        daemon_kill(daemon);
    }
    sleep_ms(GRACE_MS);
    uint64_t resumed = clock_now();
    thaw(daemon->pid);
    gpurdma_region *region;
    must_fail(EKEYREVOKED, gpurdma_attach(client_open(daemon), owner->token, &region));
    assert_true(ms_since(resumed) >= GRACE_MS);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASES_EACH_DAEMON(copy_succeeds_across_a_restart),
        CASES_EACH_DAEMON_STAGED(copy_succeeds_across_a_restart),
        CASES_EACH_DAEMON(atomics_stay_exact_across_restarts),
        CASES_EACH_DAEMON_STAGED(atomics_stay_exact_across_restarts),
        CASES_EACH_DAEMON(stopped_owners_atomic_never_happens_twice),
        CASE(atomics_stay_exact_when_both_restart_at_once),
        CASES_EACH_DAEMON(tokens_leases_and_watches_go_on),
        CASE_IN(crash_fails_requests_and_replays_none, requesters_relayed),
        CASE_IN(crash_fails_requests_and_replays_none, requesters_relayed_staged),
        CASE_IN(crash_fails_requests_and_replays_none, owners_relayed),
        CASE_IN(crash_fails_requests_and_replays_none, owners_relayed_staged),
        CASE(crash_of_the_only_daemon),
        CASE(a_slow_start_leaves_owners_their_time),
        CASE_IN(daemon_that_stays_away_is_given_up, requesters_impatient),
        CASE_IN(daemon_that_stays_away_is_given_up, owners_impatient),
        CASES_EACH_DAEMON(final_stop_is_not_waited_for),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
