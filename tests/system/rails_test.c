/* TCP rails: striping, failover, fencing, draining, and the rails' threads. */
#include <sched.h>

#include "tests/support/rails.h"
#include "tests/support/support.h"

#define SIZE (16 * MIB + 4099)
#define TWO_RAILS "--interfaces", "rail0,rail1"

/* The far daemon is at end 1. */
struct rig {
    struct scene scene;
    struct cabling cabling;
    struct buffer *word; /* the owner's, which counts the signals */
    gpurdma_region *far_word;
    uint64_t seed, signals;
};

static void furnish(struct rig *rig, enum memory far, size_t size)
{
    struct scene *scene = &rig->scene;
    scene->size = size;
    scene->owner = client_open(scene->far_daemon);
    scene->client = client_open(scene->near_daemon);
    scene->far = buffer_new(scene->owner, far, size, FAR_SEED);
    scene->near = buffer_new(scene->client, MEMORY_SHARED, size, NEAR_SEED);
    scene->attached = buffer_attach(scene->client, scene->far, READ_WRITE);
    rig->word = buffer_new(scene->owner, MEMORY_SHARED, 8, 0);
    rig->far_word = buffer_attach(scene->client, rig->word, READ_WRITE);
    rig->seed = NEW_SEED;
}

static struct cabling cabling_or_skip(void)
{
    const char *problem = cabling_problem();
    if (problem)
        skip_because(problem);
    return cabling_new();
}

static void await_rail(const struct rig *rig, const char *name)
{
    wait_until(rail_number(rig->scene.near_daemon, name, "peers") == 1);
}

static struct rig rig_new(const char *const *arguments, enum memory far)
{
    struct rig rig = {.cabling = cabling_or_skip()};
    rig.scene.near_daemon = cabling_daemon(&rig.cabling, 0, arguments);
    rig.scene.far_daemon = cabling_daemon(&rig.cabling, 1, arguments);
    furnish(&rig, far, SIZE);
    await_rail(&rig, "rail0");
    await_rail(&rig, "rail1");
    return rig;
}

static gpurdma_request start_put(struct rig *rig)
{
    buffer_fill(rig->scene.near, ++rig->seed);
    return scene_put(&rig->scene,
                     OPTS(.signal = GPURDMA_SIGNAL_ADD, .signal_region = rig->far_word, .signal_value = 1));
}

/* The bytes are looked at as soon as the signal shows. */
static void finish_put(struct rig *rig, gpurdma_request put)
{
    rig->signals++;
    wait_until(buffer_word(rig->word, 0) >= rig->signals);
    buffer_expect_all(rig->scene.far, rig->seed);
    must(result_of(rig->scene.client, put));
    assert_int_equal(buffer_word(rig->word, 0), rig->signals);
}

static uint64_t sent_on(const struct rig *rig, const char *rail)
{
    return rail_number(rig->scene.near_daemon, rail, "bytes_sent");
}

static uint64_t put_and_count(struct rig *rig, const char *rail)
{
    uint64_t before = sent_on(rig, rail);
    finish_put(rig, start_put(rig));
    return sent_on(rig, rail) - before;
}

static void get_and_check(struct rig *rig)
{
    buffer_fill(rig->scene.far, ++rig->seed);
    must(result_of(rig->scene.client, scene_get(&rig->scene, NULL)));
    buffer_expect_all(rig->scene.near, rig->seed);
}

static const char *explanation(const struct scene *scene)
{
    const char *token = share(scene->far->region, READ_WRITE);
    return daemon_ctl(scene->near_daemon, WORDS("explain", "shared", token)).out;
}

static void drain(const struct daemon *daemon, const char *verb, const char *rail)
{
    struct output output = daemon_ctl(daemon, WORDS(verb, rail));
    if (output.status)
        fail_because("%s", output.err);
}

static void chunks_follow_the_rails_speeds_and_drains(void)
{
    struct rig rig = rig_new(WORDS(TWO_RAILS, "--peer-timeout", "30s"), MEMORY_SHARED);
    const struct scene *scene = &rig.scene;
    require(strstr(explanation(scene), "striped over 2 rails") && strstr(explanation(scene), "rail1 (near)"));
    cabling_shape(&rig.cabling, 0, 100);
    cabling_shape(&rig.cabling, 1, 800);
    require(put_and_count(&rig, "rail0") > 0);
    wait_until(put_and_count(&rig, "rail1") > SIZE * 2 / 3);
    cabling_shape(&rig.cabling, 0, 4000);
    cabling_shape(&rig.cabling, 1, 4000);
    get_and_check(&rig);
    assert_int_equal(sent_on(&rig, "tcp"), 0);
    assert_int_equal(sent_on(&rig, "rail1"), rail_number(scene->far_daemon, "rail1", "bytes_received"));

    /* The peer's drain counts as much as our own. */
    drain(scene->far_daemon, "drain", "rail0");
    wait_until(strstr(explanation(scene), "rail rail0 is drained"));
    assert_int_equal(put_and_count(&rig, "rail1"), SIZE);
    drain(scene->far_daemon, "undrain", "rail0");
    wait_until(put_and_count(&rig, "rail0") > 0);
    gpurdma_request put = start_put(&rig);
    drain(scene->near_daemon, "drain", "rail1");
    finish_put(&rig, put);
    assert_int_equal(put_and_count(&rig, "rail0"), SIZE);
    assert_int_equal(rail_number(scene->near_daemon, "rail1", "bytes_in_flight"), 0);
    struct output refused = daemon_ctl(scene->near_daemon, WORDS("drain", "rail9"));
    require(refused.status && strstr(refused.err, "rail0, rail1"));
}

static bool a_put_uses_both_rails(struct rig *rig)
{
    uint64_t first = put_and_count(rig, "rail0");
    return first >= SIZE / 4 && first <= SIZE - SIZE / 4;
}

/* One chunk waits for a stopped client after it has crossed, and one before. */
static void a_stuck_chunk_does_not_make_its_rail_look_dead(void)
{
    struct rig rig = rig_new(WORDS(TWO_RAILS, "--peer-timeout", "30s"), MEMORY_SHARED);
    const struct scene *scene = &rig.scene;
    struct owner *owner = owner_start(scene->far_daemon, MEMORY_MALLOC, 64 * KIB, NEW_SEED);
    gpurdma_region *far = attach(scene->client, owner->token);
    struct buffer *own = buffer_new(scene->client, MEMORY_SHARED, 64 * KIB, NEW_SEED);
    for (int get = 0; get < 2; get++) {
        freeze(owner->pid);
        gpurdma_request stuck =
            copy_start(get ? own->region : far, 0, get ? far : own->region, 0, own->size, NULL);
        expect_running(scene->client, stuck);
        wait_until(a_put_uses_both_rails(&rig));
        thaw(owner->pid);
        must(result_of(scene->client, stuck));
    }
}

/* Cable 0 also has the control connection, and the additions. It is so slow that the cut finds it busy. */
static void survive_a_cut(struct rig *rig)
{
    const struct scene *scene = &rig->scene;
    enum { ADDS = 64 };
    struct buffer *sum = buffer_new(scene->owner, MEMORY_SHARED, 8, 0);
    gpurdma_region *far_sum = buffer_attach(scene->client, sum, READ_WRITE);
    gpurdma_request adds[ADDS];
    cabling_shape(&rig->cabling, 0, 2);
    gpurdma_request put = start_put(rig);
    wait_until(rail_number(scene->near_daemon, "rail0", "bytes_in_flight") > 0);
    for (unsigned i = 0; i < ADDS; i++) {
        if (i == ADDS / 2)
            cabling_run(&rig->cabling, 1, "ip link set rail0 down");
        must(gpurdma_fetch_add(far_sum, 0, 1, NULL, NULL, &adds[i]));
    }
    finish_put(rig, put);
    for (unsigned i = 0; i < ADDS; i++)
        must(result_of(scene->client, adds[i]));
    require(daemon_counter(scene->near_daemon, "retries") > 0);
    require(sent_on(rig, "rail1") + sent_on(rig, "rail0") < SIZE + SIZE / 4);
    buffer_attach(scene->client, sum, GPURDMA_READ); /* takes the control connection */
    get_and_check(rig);

    cabling_shape(&rig->cabling, 0, 4000);
    cabling_run(&rig->cabling, 1, "ip link set rail0 up");
    await_rail(rig, "rail0");
    wait_until(put_and_count(rig, "rail0") > 0);
    assert_int_equal(buffer_word(sum, 0), ADDS);
    const char *first = strstr(daemon_log(scene->near_daemon), ": connected");
    require(first && !strstr(first + 1, ": connected"));
}

static void a_cut_rail_loses_nothing_and_is_taken_back(void)
{
    struct rig rig = rig_new(WORDS(TWO_RAILS, "--rail-threads", "no"), MEMORY_SHARED);
    survive_a_cut(&rig);
    require(!rail_number(rig.scene.near_daemon, "rail1", "thread"));
}

static void so_it_is_with_threads_encryption_and_windows(void)
{
    struct rig rig =
        rig_new(WORDS(TWO_RAILS, "--rail-threads", "yes", "--tcp-encryption", "yes"), MEMORY_MALLOC);
    survive_a_cut(&rig);
    require(rail_number(rig.scene.near_daemon, "rail1", "thread"));
    require(rail_number(rig.scene.far_daemon, "rail1", "thread"));
}

static void the_default_route_is_the_last_resort(void)
{
    struct rig rigs[2];
    gpurdma_request puts[2];
    for (int allowed = 0; allowed < 2; allowed++) {
        const char *const *arguments =
            WORDS("--interfaces", "rail* !rail0", "--tcp-fallback", allowed ? "yes" : "no");
        struct rig *rig = &rigs[allowed];
        *rig = (struct rig){.cabling = cabling_or_skip()};
        rig->scene.near_daemon = cabling_daemon(&rig->cabling, 0, arguments);
        rig->scene.far_daemon = cabling_daemon(&rig->cabling, 1, arguments);
        furnish(rig, MEMORY_SHARED, MIB);
        assert_int_equal(put_and_count(rig, "tcp"), 0);
        cabling_run(&rig->cabling, 1, "ip link set rail1 down; ip link set rail2 down");
        puts[allowed] = start_put(rig);
    }
    finish_put(&rigs[1], puts[1]);
    assert_int_equal(sent_on(&rigs[1], "tcp"), MIB);
    must_fail(EHOSTUNREACH, result_of(rigs[0].scene.client, puts[0]));
    /* Either may be the first to give up. */
    require(strstr(daemon_log(rigs[0].scene.near_daemon), "tcp-fallback") ||
            strstr(daemon_log(rigs[0].scene.far_daemon), "tcp-fallback"));
    assert_int_equal(sent_on(&rigs[0], "tcp"), 0);
}

/* In the daemon's view, cables 0 and 1 have a device, and cable 2 is a bridge over one. */
static void only_physical_interfaces_are_found_unasked(void)
{
    static const char disguise[] =
        "mount -t tmpfs none /sys/class/net && cd /sys/class/net && "
        "mkdir -p rail0/device rail1/device rail2/bridge rail2/lower_x/device && exec \"$@\"";
    struct rig rig = {.cabling = cabling_or_skip()};
    for (unsigned end = 0; end < 2; end++)
        *(end ? &rig.scene.far_daemon : &rig.scene.near_daemon) = daemon_start(&(struct daemon_options){
            .listen = "0.0.0.0:0",
            .advertise = scoped_text("10.77.0.%u:0", end + 1),
            .launcher = words_join(cabling_enter(&rig.cabling, end),
                                   WORDS("unshare", "-m", "sh", "-c", disguise, "sh"))});
    furnish(&rig, MEMORY_SHARED, SIZE);
    await_rail(&rig, "rail0");
    await_rail(&rig, "rail1");
    assert_int_equal(json_array_size(json_at(daemon_report(rig.scene.near_daemon, "rails"), "rails")), 3);
    assert_int_equal(put_and_count(&rig, "tcp"), 0);
    require(sent_on(&rig, "rail0") > 0 && sent_on(&rig, "rail1") > 0);
}

/* The default route and the control connection go through the relay, and the rail lo goes round it. */
static struct rig rig_with_held_chunk(gpurdma_request *put)
{
    struct daemon_options options = {.listen = "127.0.0.1:0", .arguments = WORDS("--interfaces", "lo")};
    struct rig rig = {.scene.relay = relay_start()};
    rig.scene.near_daemon = daemon_start(&options);
    /* So that nothing but the fence makes it give the connection up. */
    options.arguments = words_join(options.arguments, WORDS("--peer-timeout", "600s"));
    rig.scene.far_daemon = daemon_start_behind(rig.scene.relay, &options);
    furnish(&rig, MEMORY_SHARED, 8 * KIB);
    await_rail(&rig, "lo");
    drain(rig.scene.near_daemon, "drain", "lo");
    wait_until(put_and_count(&rig, "tcp") > 0);
    relay_stall(rig.scene.relay, true);
    *put = start_put(&rig);
    wait_until(rail_number(rig.scene.near_daemon, "tcp", "bytes_in_flight") > 0);
    return rig;
}

static void a_late_chunk_does_not_land(void)
{
    gpurdma_request puts[2];
    struct rig rigs[2] = {rig_with_held_chunk(&puts[0])};
    rigs[1] = rig_with_held_chunk(&puts[1]);
    must(gpurdma_cancel(rigs[1].scene.client, puts[1]));
    struct gpurdma_completion cancelled = completion_of(rigs[1].scene.client, puts[1]);
    must_fail(ECANCELED, cancelled.status);
    assert_int_equal(cancelled.flags, 0);
    for (int i = 1; i >= 0; i--) {
        const struct scene *scene = &rigs[i].scene;
        if (i == 0)
            finish_put(&rigs[0], puts[0]);
        buffer_fill(scene->far, FAR_SEED);
        relay_stall(scene->relay, false);
        wait_until(rail_number(scene->near_daemon, "tcp", "peers") == 1);
        sleep_ms(A_WHILE_MS);
        buffer_expect_all(scene->far, FAR_SEED);
        assert_int_equal(buffer_word(rigs[i].word, 0), rigs[i].signals);
    }
}

/* The relay holds a put until it has been cancelled and its connection given up, or until it has ended. */
static unsigned cancel_behind_a_stall(struct scene *scene, bool to_the_end)
{
    wait_until(rail_number(scene->near_daemon, "tcp", "peers") == 1);
    relay_stall(scene->relay, true);
    gpurdma_request put = scene_put(scene, NULL);
    wait_until(rail_number(scene->near_daemon, "tcp", "bytes_in_flight") > 0);
    must(gpurdma_cancel(scene->client, put));
    wait_until(rail_number(scene->near_daemon, "tcp", "peers") == 0);
    relay_stall(scene->relay, to_the_end);
    struct gpurdma_completion done = completion_of(scene->client, put);
    must_fail(done.flags & GPURDMA_OUTCOME_UNKNOWN ? EHOSTUNREACH : ECANCELED, done.status);
    relay_stall(scene->relay, false);
    return done.flags;
}

static void on_one_rail_a_cancelled_put_is_fenced_or_flagged(void)
{
    struct daemon_options options = {.arguments = WORDS("--peer-timeout", "600s")};
    struct rig rig = {.scene.relay = relay_start()};
    struct scene *scene = &rig.scene;
    scene->far_daemon = daemon_start_behind(scene->relay, &options);
    scene->near_daemon = daemon_start(&options);
    furnish(&rig, MEMORY_SHARED, 8 * KIB);
    assert_int_equal(cancel_behind_a_stall(scene, true), GPURDMA_OUTCOME_UNKNOWN);
    wait_until(cancel_behind_a_stall(scene, false) == 0);
    buffer_fill(scene->far, FAR_SEED);
    wait_until(rail_number(scene->near_daemon, "tcp", "peers") == 1);
    buffer_expect_all(scene->far, FAR_SEED);
}

/* Connections are destroyed under the threads, by cuts and by the end of the regions that they work on. */
static void threads_let_go_of_memory(void)
{
    struct daemon_options options = {.arguments = WORDS("--rail-threads", "yes", "--peer-timeout", "30s")};
    struct rig rig = {.scene.relay = relay_start()};
    struct scene *scene = &rig.scene;
    scene->far_daemon = daemon_start_behind(scene->relay, &options);
    scene->near_daemon = daemon_start(&options);
    furnish(&rig, MEMORY_SHARED, SIZE);
    relay_cut_every(scene->relay, 12 * MIB);
    finish_put(&rig, start_put(&rig));
    get_and_check(&rig);
    relay_cut_every(scene->relay, 0);
    require(relay_state(scene->relay).cuts >= 2 && rail_number(scene->far_daemon, "tcp", "thread"));

    for (unsigned round = 0; round < 4; round++) {
        const char *token = share(scene->far->region, READ_WRITE);
        scene->attached = attach(scene->client, token);
        buffer_fill(scene->near, ++rig.seed);
        gpurdma_request put = scene_put(scene, NULL);
        await_first_bytes(scene->far, rig.seed);
        if (round % 2)
            freeze(scene->near_daemon->pid);
        must(gpurdma_revoke(scene->far->region, token));
        buffer_fill(scene->far, FAR_SEED);
        thaw(scene->near_daemon->pid);
        result_of(scene->client, put);
        buffer_expect_all(scene->far, FAR_SEED);
    }
}

static void the_engine_keeps_to_its_cpus(void)
{
    int cpu = sched_getcpu();
    struct daemon *daemon =
        daemon_start(&(struct daemon_options){.arguments = WORDS("--engine-cpus", scoped_text("%d", cpu))});
    const char *script = scoped_text("cat $(grep -l '^Name:.engine' /proc/%d/task/*/status)", daemon->pid);
    wait_until(strstr(run_program(WORDS("sh", "-c", scoped_text("%s </dev/null", script)), NULL).out,
                      scoped_text("Cpus_allowed_list:\t%d\n", cpu)));
    static const char *const wrong[] = {"3-1", "1,,2", "two", "1023"};
    for (size_t i = 0; i < ARRAY_SIZE(wrong); i++) {
        struct output output = run_program(WORDS(beside_program("../bin/gpurdmad"), "--socket",
                                                 scratch_path("sock"), "--engine-cpus", wrong[i]),
                                           NULL);
        require(output.status && strstr(output.err, "engine-cpus"));
    }
}

/* The benchmark of idle links checks the same with 32 daemons, whose handshakes take long. */
static void all_to_all_connections_do_not_grow_with_clients(void)
{
    struct mesh mesh = mesh_start(8, WORDS("--peer-timeout", "60s"));
    for (unsigned round = 0; round < 3; round++)
        mesh_add_round(&mesh);
    for (unsigned i = 0; i < mesh.count; i++)
        assert_int_equal(daemon_number(mesh.daemons[i], "peers"), mesh.count - 1);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(chunks_follow_the_rails_speeds_and_drains),
        CASE(a_stuck_chunk_does_not_make_its_rail_look_dead),
        CASE(a_cut_rail_loses_nothing_and_is_taken_back),
        CASE(so_it_is_with_threads_encryption_and_windows),
        CASE(the_default_route_is_the_last_resort),
        CASE(only_physical_interfaces_are_found_unasked),
        CASE(a_late_chunk_does_not_land),
        CASE(on_one_rail_a_cancelled_put_is_fenced_or_flagged),
        CASE(threads_let_go_of_memory),
        CASE(the_engine_keeps_to_its_cpus),
        CASE(all_to_all_connections_do_not_grow_with_clients),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
