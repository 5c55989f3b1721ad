/* Faults between peers that users of other transfer engines have met. */
#include "tests/support/party.h"
#include "tests/support/rails.h"
#include "tests/support/support.h"

#define FENCE_MS 500
#define SIGNAL_TO(region) .signal = GPURDMA_SIGNAL_ADD, .signal_region = (region), .signal_value = 1

static struct scene scene_or_skip(const struct setting *setting, size_t size)
{
    if ((setting->near == MEMORY_GPU || setting->far == MEMORY_GPU) && gpu_problem())
        skip_because(gpu_problem());
    return scene_new(setting, size);
}

/* A peer's daemon is killed and restarted on the same port 50 times. */

/* Copies of a region of one client into another's, and additions to a word there, all under way at once. */
struct volley {
    gpurdma_client *client;
    struct buffer *own, *word;
    gpurdma_region *other, *other_word;
    gpurdma_request requests[24];
    uint64_t added, maybe_added;
};

static struct volley volley_new(gpurdma_client *client, gpurdma_client *owner, enum memory kind)
{
    struct volley volley = {client, buffer_new(client, MEMORY_SHARED, 512 * KIB, NEAR_SEED),
                            .word = buffer_new(owner, MEMORY_SHARED, sizeof(uint64_t), 0)};
    volley.other = buffer_attach(client, buffer_new(owner, kind, volley.own->size, NEAR_SEED), READ_WRITE);
    volley.other_word = buffer_attach(client, volley.word, READ_WRITE);
    return volley;
}

static void volley_fire(struct volley *volley)
{
    gpurdma_region *own = volley->own->region, *other = volley->other;
    for (size_t i = 0; i < ARRAY_SIZE(volley->requests); i++)
        volley->requests[i] =
            copy_start(i % 2 ? own : other, 0, i % 2 ? other : own, 0, i % 3 ? 100 : volley->own->size,
                       OPTS(.priority = (int)(i / 8) - 1, SIGNAL_TO(volley->other_word)));
}

/* Each request succeeds or ends with the error, and its signal is given as it says. Returns how many failed.
 */
static unsigned volley_collect(struct volley *volley, int error)
{
    unsigned failed = 0;
    for (size_t i = 0; i < ARRAY_SIZE(volley->requests); i++) {
        struct gpurdma_completion done = completion_of(volley->client, volley->requests[i]);
        if (done.status && done.status != -error)
            fail_because("request %zu: %s", i, done.cause);
        failed += done.status != 0;
        volley->added += done.status == 0;
        volley->maybe_added += done.status && (done.flags & GPURDMA_OUTCOME_UNKNOWN);
    }
    assert_in_range(buffer_word(volley->word, 0), volley->added, volley->added + volley->maybe_added);
    buffer_expect_all(volley->own, NEAR_SEED);
    return failed;
}

static void await_service(const struct volley *volley)
{
    wait_until(copy_now(volley->client, volley->other, 0, volley->own->region, 0, 8, NULL) == 0);
}

static void survivor_outlives_fifty_kills(void)
{
    struct scene scene = scene_new(&two_nodes, 64 * KIB);
    gpurdma_client *bystander =
        client_open(daemon_start(&(struct daemon_options){.arguments = WORDS("--peer-timeout", "30s")}));
    struct volley out = volley_new(scene.client, scene.owner, MEMORY_MALLOC);
    struct volley in = volley_new(scene.owner, scene.client, MEMORY_MALLOC);
    struct volley beside = volley_new(scene.client, bystander, MEMORY_SHARED);
    unsigned failed = 0;
    for (uint64_t round = 0, random = 1; round < 50; round++) {
        /* So that either side gets to be the one that has dialled. */
        await_service(round % 2 ? &in : &out);
        await_service(round % 2 ? &out : &in);
        volley_fire(&in);
        volley_fire(&beside);
        volley_fire(&out);
        usleep(random_next(&random) % 2000);
        daemon_kill(scene.far_daemon);
        if (round % 10 == 0) /* so that the survivor gives the peer up, rather than meets its successor */
            must_fail(EHOSTUNREACH, fetch_add_now(scene.client, scene.attached, 0, 0, NULL));
        daemon_start_again(scene.far_daemon);
        failed += volley_collect(&out, EHOSTUNREACH) + volley_collect(&in, ECONNRESET);
        assert_int_equal(volley_collect(&beside, 0), 0);
    }
    require(failed > 0);
    await_service(&out);
    await_service(&in);
    scene_expect_service(&scene);
    wait_until(tcp_connections(scene.near_daemon) == 2 * (1 + PRIORITY_COUNT));
    assert_int_equal(daemon_number(scene.near_daemon, "requests_in_flight"), 0);
}

/* The receiving daemon is frozen. */

static void no_success_while_the_receiving_daemon_is_frozen(const void *setting)
{
    static const size_t sizes[] = {0, 8, 4 * KIB, 200 * KIB}; /* inline, buffered, and lent to the socket */
    struct scene scene = scene_or_skip(setting, sizes[ARRAY_SIZE(sizes) - 1]);
    struct buffer *word = buffer_new(scene.client, MEMORY_SHARED, sizeof(uint64_t), 0);
    struct buffer *far_word = buffer_new(scene.owner, MEMORY_SHARED, sizeof(uint64_t), 0);
    gpurdma_region *attached_word = buffer_attach(scene.client, far_word, READ_WRITE);
    gpurdma_request requests[ARRAY_SIZE(sizes)];
    scene_expect_service(&scene);
    freeze(scene.far_daemon->pid);
    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++)
        requests[i] = copy_start(scene.attached, 0, scene.near->region, 0, sizes[i],
                                 OPTS(SIGNAL_TO(sizes[i] ? word->region : attached_word)));
    expect_running(scene.client, requests[0]);
    for (size_t i = 1; i < ARRAY_SIZE(sizes); i++)
        must_fail(EINPROGRESS, gpurdma_wait(scene.client, requests[i], 0));
    require(!buffer_word(word, 0) && !buffer_word(far_word, 0));
    scene_expect_untouched(&scene);
    thaw(scene.far_daemon->pid);
    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++)
        must(result_of(scene.client, requests[i]));
    freeze(scene.far_daemon->pid);
    buffer_expect_all(scene.far, NEAR_SEED);
    thaw(scene.far_daemon->pid);
}

/* A daemon is frozen in mid-copy, and the owner revokes and refills the region. */

/* The relay holds bytes that were sent before the owner took its memory back, and delivers them after. */
static void refill_behind_a_frozen_peer(const struct scene *scene, bool get, bool release)
{
    gpurdma_request request = scene_stalled(scene, get, NULL);
    freeze(scene->near_daemon->pid);
    uint64_t began = clock_now();
    if (release)
        buffer_release(scene->far);
    else
        must(gpurdma_revoke(scene->far->region, scene->token));
    assert_true(ms_since(began) < FENCE_MS + SLACK_MS);
    buffer_fill(scene->far, NEW_SEED);
    relay_stall(scene->relay, false);
    thaw(scene->near_daemon->pid);
    int result = result_of(scene->client, request);
    if (!get || result != 0) /* all of a get may have been on its way already */
        must_fail(EKEYREVOKED, result);
    scene_expect_service(scene);
    buffer_expect_all(scene->far, NEW_SEED);
}

static void frozen_writer_cannot_write_after_revoke(const void *setting)
{
    struct scene scene = scene_or_skip(setting, 32 * MIB);
    refill_behind_a_frozen_peer(&scene, false, false);
}

static void frozen_writer_cannot_write_after_release(void)
{
    static const struct setting setting = {.two_daemons = true, .relayed = true, .far = MEMORY_MALLOC};
    struct scene scene = scene_new(&setting, 32 * MIB);
    refill_behind_a_frozen_peer(&scene, false, true);
}

static void frozen_reader_cannot_read_after_revoke(const void *setting)
{
    struct scene scene = scene_or_skip(setting, 32 * MIB);
    refill_behind_a_frozen_peer(&scene, true, false);
    uint8_t *seen = scoped_alloc(scene.size);
    buffer_read(scene.near, 0, seen, scene.size);
    for (size_t at = 0; at < scene.size; at += 512)
        require(pattern_match(seen + at, 16, NEW_SEED, at) < 16);
}

/* A later chunk overtakes an earlier one. */

struct race {
    enum memory far;
    bool get;
};

static struct scene scene_on_two_rails(const struct cabling *cabling, enum memory far)
{
    const char *const *arguments = WORDS("--interfaces", "rail0,rail1", "--peer-timeout", "600s");
    struct scene scene = {.near_daemon = cabling_daemon(cabling, 0, arguments), .size = 16 * MIB};
    scene.far_daemon = cabling_daemon(cabling, 1, arguments);
    scene.client = client_open(scene.near_daemon);
    scene.owner = client_open(scene.far_daemon);
    scene.near = buffer_new(scene.client, MEMORY_SHARED, scene.size, NEAR_SEED);
    scene.far = buffer_new(scene.owner, far, scene.size, FAR_SEED);
    scene.attached = buffer_attach(scene.client, scene.far, READ_WRITE);
    wait_until(tcp_connections(scene.near_daemon) >= 1 + 3 * PRIORITY_COUNT);
    wait_until(rail_number(scene.near_daemon, "rail1", "peers") == 1);
    return scene;
}

static bool has_bytes_after_a_gap(const struct buffer *buffer, uint64_t seed)
{
    bool gap = false;
    for (size_t at = 0; at < buffer->size; at += 64 * KIB) {
        if (!buffer_holds(buffer, at, 16, seed, at))
            gap = true;
        else if (gap)
            return true;
    }
    return false;
}

/* The second rail loses every packet for a while. Signals and messages take the first. */
static void nothing_is_told_before_an_overtaken_chunk(const void *argument)
{
    const struct race *race = argument;
    if (cabling_problem())
        skip_because(cabling_problem());
    struct cabling cabling = cabling_new();
    struct scene scene = scene_on_two_rails(&cabling, race->far);
    struct party sender =
        party_beside(&(struct party){.daemon = scene.near_daemon, .client = scene.client}, 0);
    struct party receiver =
        party_beside(&(struct party){.daemon = scene.far_daemon, .client = scene.owner}, 0);
    parties_meet(&sender, &receiver);
    parties_greet(&sender, &receiver);
    struct buffer *word = buffer_new(scene.owner, MEMORY_SHARED, sizeof(uint64_t), 0);
    gpurdma_region *attached_word = buffer_attach(scene.client, word, READ_WRITE);
    const struct buffer *dst = race->get ? scene.near : scene.far;
    uint64_t seed = race->get ? FAR_SEED : NEAR_SEED, note = 7, *heard = scoped_alloc(sizeof(*heard));
    gpurdma_request receive = party_recv(&receiver, 1, heard, sizeof(*heard), NULL);
    struct gpurdma_message message = {sizeof(message), sender.endpoint, sender.other, 1, &note, sizeof(note)};
    const struct gpurdma_copy_opts *opts = OPTS(SIGNAL_TO(attached_word), .message = &message);

    cabling_run(&cabling, 0, "tc qdisc add dev rail1 root pfifo limit 0");
    gpurdma_request copy = race->get ? scene_get(&scene, opts) : scene_put(&scene, opts);
    wait_until(has_bytes_after_a_gap(dst, seed) &&
               !rail_number(scene.near_daemon, "rail0", "bytes_in_flight"));
    expect_running(scene.owner, receive);
    parties_greet(&sender, &receiver);
    require(!buffer_holds(dst, 0, scene.size, seed, 0));
    assert_int_equal(buffer_word(word, 0), 0);
    must_fail(EINPROGRESS, gpurdma_wait(scene.owner, receive, 0));
    must_fail(EINPROGRESS, gpurdma_wait(scene.client, copy, 0));

    cabling_run(&cabling, 0, "tc qdisc del dev rail1 root");
    int received = -EINPROGRESS;
    wait_until(buffer_word(word, 0) || (received = gpurdma_wait(scene.owner, receive, 0)) != -EINPROGRESS);
    buffer_expect_all(dst, seed);
    must(received == -EINPROGRESS ? result_of(scene.owner, receive) : received);
    must(result_of(scene.client, copy));
    require(*heard == note && buffer_word(word, 0) == 1);
}

#define BEHIND_A_RELAY(kind) .two_daemons = true, .relayed = true, .near = (kind), .far = (kind)
#define CASES_FROZEN(function)                                                                               \
    CASE_IN(function, relayed), CASE_IN(function, relayed_staged), CASE_IN(function, relayed_gpu),           \
        CASE_IN(function, encrypted), CASE_IN(function, encrypted_staged), CASE_IN(function, encrypted_gpu)

int main(int argc, char **argv)
{
    const char *const *encryption = WORDS("--tcp-encryption", "yes", "--rail-threads", "yes");
    const struct setting relayed_gpu = {BEHIND_A_RELAY(MEMORY_GPU)};
    const struct setting encrypted = {BEHIND_A_RELAY(MEMORY_SHARED), .arguments = encryption};
    const struct setting encrypted_staged = {BEHIND_A_RELAY(MEMORY_MALLOC), .arguments = encryption};
    const struct setting encrypted_gpu = {BEHIND_A_RELAY(MEMORY_GPU), .arguments = encryption};
    static const struct race put = {MEMORY_SHARED, false}, staged_put = {MEMORY_MALLOC, false},
                             get = {MEMORY_SHARED, true};
    const struct test_case cases[] = {
        CASE(survivor_outlives_fifty_kills),
        CASES_EVERYWHERE(no_success_while_the_receiving_daemon_is_frozen),
        CASE_IN(no_success_while_the_receiving_daemon_is_frozen, encrypted_gpu),
        CASES_FROZEN(frozen_writer_cannot_write_after_revoke),
        CASE(frozen_writer_cannot_write_after_release),
        CASES_FROZEN(frozen_reader_cannot_read_after_revoke),
        CASE_IN(nothing_is_told_before_an_overtaken_chunk, put),
        CASE_IN(nothing_is_told_before_an_overtaken_chunk, staged_put),
        CASE_IN(nothing_is_told_before_an_overtaken_chunk, get),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
