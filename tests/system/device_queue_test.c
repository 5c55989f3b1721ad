/* Device queues, posted to by host threads that run the device header's own code. */
#include "proto/device_queue.h"
#include "tests/device/party.h"
#include "tests/support/raw_client.h"
#include "tests/support/support.h"

#define BYTES MIB
#define SHORT_NS (20 * MILLISECOND)

struct pair {
    struct daemon *near_daemon, *far_daemon;
    struct device_party *near, *far;
};

static struct pair pair_new(const struct setting *setting, unsigned queues, unsigned depth)
{
#ifdef __SANITIZE_THREAD__
    if (setting->near == MEMORY_MALLOC)
        skip_because(
            "only the daemon orders posting threads and the staged server, out of ThreadSanitizer's sight");
#endif
    const char *limit = scoped_text("%u", setting->limits_ms ?: PATIENCE_MS / 2);
    struct daemon_options options = {.arguments = WORDS("--peer-timeout", limit, "--restart-wait", limit)};
    struct pair pair = {.near_daemon = daemon_start(&options)};
    pair.far_daemon = setting->two_daemons ? daemon_start(&options) : pair.near_daemon;
    pair.near = device_party_new(pair.near_daemon, setting->near, BYTES);
    pair.far = device_party_new(pair.far_daemon, setting->far, BYTES);
    device_party_open(pair.near, pair.far, queues, depth);
    device_party_open(pair.far, pair.near, queues, depth);
    return pair;
}

static void expect_progress(const struct device_party *party, int status, uint64_t succeeded)
{
    uint64_t count = UINT64_MAX;
    assert_int_equal(gpurdma_device_status(party->device, 0, &count), status);
    assert_int_equal(count, succeeded);
}

static void expect_service(const struct pair *pair)
{
    uint64_t before = buffer_word(pair->far->words, 0);
    expect_success(perform(
        pair->near, SCRIPT(1, STEP(PUT_VALUE_NOTIFY, THREAD, TO_FAR, .size = 8), STEP(WAIT, THREAD)), 1, 1));
    assert_int_equal(buffer_word(pair->far->words, 0), before + 1);
}

static struct performance *start_waiting(const struct device_party *party, unsigned sender)
{
    return performance_start(party, SCRIPT(1, STEP(WAIT_SOME, THREAD, .word = 7, .sender = sender)), 1, 1);
}

static void data_precedes_its_notification(const void *setting)
{
    struct pair pair = pair_new(setting, 2, 8);
    static const uint64_t sizes[] = {8, 4 * KIB, 300 * KIB};
    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++)
        assert_int_equal(count_stale_words(pair.near, pair.far, BY_THREAD, 8, 2, 1, sizes[i]), 0);
}

static void threads_share_a_small_queue(const void *setting)
{
    enum { THREADS = 3, ROUNDS = 150 };
    struct pair pair = pair_new(setting, 1, 32);
    expect_success(perform(pair.near,
                           SCRIPT(ROUNDS, STEP(PUT_VALUE_NOTIFY, THREAD, TO_FAR, EACH(8),
                                               .round_stride = 8 * THREADS, .count = 3)),
                           1, THREADS));
    expect_success(
        perform(pair.near,
                SCRIPT(1, STEP(WAIT, THREAD), STEP(GET, THREAD, .dst = OWN, .src = FAR, EACH(8 * ROUNDS)),
                       STEP(WAIT_TICKET, THREAD), STEP(TEST, THREAD)),
                1, THREADS));
    for (unsigned round = 0; round < ROUNDS; round++)
        expect_round(pair.near->data, 8 * THREADS * round, THREADS, 8, round);
    expect_progress(pair.near, 0, 2 * THREADS * ROUNDS + THREADS);
    struct performance *resets = perform(pair.far, SCRIPT(2, STEP(RESET, THREAD)), 1, THREADS);
    assert_int_equal(sum_of(resets, 0), 3 * THREADS * ROUNDS);
    expect_status(perform(pair.far, SCRIPT(1, STEP(TEST_SOME, THREAD, .count = PARTY_WORDS)), 1, 1), 0,
                  -EINPROGRESS);
}

static void neighbours_are_merged(void)
{
    enum { ROUNDS = 1000 };
    struct pair pair = pair_new(&two_nodes, 1, 0);
    expect_service(&pair);
    uint64_t atomics = daemon_counter(pair.far_daemon, "atomics");
    freeze(pair.near_daemon->pid);
    expect_success(perform(
        pair.near,
        SCRIPT(ROUNDS, STEP(PUT_VALUE_NOTIFY, THREAD, TO_FAR, .dst_offset = 8, .size = 3, .round_stride = 8)),
        1, 1));
    thaw(pair.near_daemon->pid);
    expect_success(perform(pair.near, SCRIPT(1, STEP(WAIT, THREAD)), 1, 1));
    for (unsigned round = 0; round < ROUNDS; round++)
        assert_int_equal(buffer_word(pair.far->data, 8 + 8 * round), SCRIPT_PATTERN(round, 0) & 0xffffff);
    assert_int_equal(buffer_word(pair.far->words, 0), ROUNDS + 1);
    assert_in_range(daemon_counter(pair.far_daemon, "atomics") - atomics, 1, 8);
    assert_int_equal(daemon_counter(pair.near_daemon, "device_entries"), 2 * ROUNDS + 2);
}

static void a_bad_entry_stops_its_queue_alone(const void *setting)
{
    static const struct {
        struct step step;
        int error;
    } bad[] = {
        {STEP(PUT, THREAD, TO_FAR, .dst_offset = BYTES - 7, .size = 8), ERANGE},
        {STEP(PUT, THREAD, TO_FAR, .src_offset = 1ULL << 32, .size = 8), ERANGE},
        {STEP(PUT, THREAD, TO_FAR, .dst_offset = 8, .src_offset = 8, .size = UINT64_MAX - 3), ERANGE},
        {STEP(PUT, THREAD, .dst = PARTY_REGIONS, .size = 8), EINVAL},
        {STEP(PUT, THREAD, .dst = 0x10000 + FAR, .size = 8), EINVAL},
        {STEP(PUT, THREAD, .dst = OWN, .src = OWN, .dst_offset = 4, .size = 8), EINVAL},
        {STEP(GET, THREAD, .dst = OWN, .src = FAR_WORDS, .size = 8), EACCES},
        {STEP(PUT_VALUE, THREAD, TO_FAR, .size = 9), EINVAL},
        {STEP(NOTIFY, THREAD, TO_FAR, .word = PARTY_WORDS), ERANGE},
        {STEP(NOTIFY, THREAD, TO_FAR, .word = 1ULL << 61), ERANGE},
    };
    struct pair pair = pair_new(setting, 2, 0);
    for (size_t i = 0; i < ARRAY_SIZE(bad); i++) {
        struct script *script =
            SCRIPT(1, STEP(NOTIFY, THREAD, TO_FAR), {0}, STEP(NOTIFY, THREAD, TO_FAR), STEP(WAIT, THREAD),
                   STEP(NOTIFY, THREAD, TO_FAR), STEP(WAIT_SOME, THREAD));
        script->steps[1] = bad[i].step;
        struct performance *performance = perform(pair.near, script, 1, 1);
        for (unsigned step = 3; step < 6; step++)
            expect_status(performance, step, -bad[i].error);
        expect_progress(pair.near, -bad[i].error, 1);
        require(strstr(gpurdma_last_error(), "queue 0 stopped at entry 1"));
        must(gpurdma_device_status(pair.near->device, 1, NULL));
        assert_int_equal(buffer_word(pair.far->words, 0), i + 1);
        must(gpurdma_device_reset(pair.near->device));
    }
    buffer_expect_all(pair.far->data, 0);
    expect_service(&pair);
}

static void bad_calls_post_nothing(void)
{
    struct pair pair = pair_new(&one_node, 1, 0);
    struct performance *performance =
        perform(pair.near,
                SCRIPT(1, STEP(WAIT_SOME, THREAD, .word = PARTY_WORDS - 1, .count = 2),
                       STEP(RESET, THREAD, .word = PARTY_WORDS),
                       STEP(WAIT_SOME, THREAD, .sender = 1 + PARTY_REGIONS)),
                1, 1);
    for (unsigned step = 0; step < 3; step++)
        expect_status(performance, step, -EINVAL);
    struct device_party other = *pair.near;
    other.view.queue_count = 0;
    expect_status(perform(&other, SCRIPT(1, STEP(NOTIFY, THREAD, TO_FAR)), 1, 1), 0, -EINVAL);
    other.view.format++;
    expect_status(perform(&other, SCRIPT(1, STEP(NOTIFY, THREAD, TO_FAR)), 1, 1), 0, -EPROTONOSUPPORT);
    expect_service(&pair);
    expect_progress(pair.near, 0, 2);
}

#define DEVICE_OPTS(...)                                                                                     \
    (&(struct gpurdma_device_opts){                                                                          \
        .size = sizeof(struct gpurdma_device_opts), .device = GPURDMA_HOST, __VA_ARGS__})

static void bad_options_and_limits(void)
{
    struct pair pair = pair_new(&one_node_staged, 1, 0);
    gpurdma_client *client = pair.near->client;
    gpurdma_device *device = NULL;
    struct gpurdma_device_view view;
    must_fail(EINVAL, gpurdma_device_open(client, NULL, &device, &view));
    must_fail(EINVAL, gpurdma_device_open(client, DEVICE_OPTS(.depth = 100), &device, &view));
    must_fail(EPROTONOSUPPORT, gpurdma_device_open(client, DEVICE_OPTS(.format = 2), &device, &view));
    must_fail(EINVAL, gpurdma_device_open(client, DEVICE_OPTS(.notifications = pair.near->data->region),
                                          &device, &view));
    must_fail(EINVAL,
              gpurdma_device_open(client, DEVICE_OPTS(.regions = pair.far->regions, .region_count = 1),
                                  &device, &view));
    must_fail(EDQUOT, gpurdma_device_open(client, DEVICE_OPTS(.queue_count = DEVICE_QUEUES_MAX, .depth = 4),
                                          &device, &view));
    must_fail(EINVAL, gpurdma_device_status(pair.near->device, 1, NULL));
    require(!device);
    for (unsigned sets = 1; sets < DEVICE_SETS_MAX; sets++)
        must(gpurdma_device_open(client, DEVICE_OPTS(.depth = 4), &device, &view));
    must_fail(EDQUOT, gpurdma_device_open(client, DEVICE_OPTS(.depth = 4), &device, &view));
    must(gpurdma_device_close(device));
    must(gpurdma_device_open(client, DEVICE_OPTS(.depth = 4), &device, &view));
    expect_service(&pair);
}

static int raw_device(struct raw_client *raw, Ctl__Device body)
{
    Ctl__Call call = CTL__CALL__INIT;
    call.body_case = CTL__CALL__BODY_DEVICE;
    call.device = &body;
    return raw_call(raw, &call, NULL, 0)->status;
}

#define RAW_DEVICE(what, ...)                                                                                \
    (Ctl__Device)                                                                                            \
    {                                                                                                        \
        PROTOBUF_C_MESSAGE_INIT(&ctl__device__descriptor), CTL__DEVICE__STEP__##what, __VA_ARGS__            \
    }

static void the_daemon_checks_what_the_library_would(void)
{
    enum { QUEUES = 64, DEPTH = 8 };
    struct pair pair = pair_new(&one_node, 1, 0);
    struct raw_client *raw = raw_open(pair.near_daemon);
    struct device_map map = device_map(QUEUES, DEPTH, 2);
    uint8_t *memory = raw_alloc(raw, 1, map.bytes);
    must_fail(EPROTONOSUPPORT,
              raw_device(raw, RAW_DEVICE(OPEN, .format = 2, .memory = 1, .queues = 1, .depth = DEPTH)));
    must_fail(EINVAL, raw_device(raw, RAW_DEVICE(OPEN, .format = 1, .memory = 1, .queues = QUEUES,
                                                 .depth = 2 * DEPTH)));
    must_fail(EINVAL,
              raw_device(raw, RAW_DEVICE(OPEN, .format = 1, .memory = 2, .queues = 1, .depth = DEPTH)));
    must_fail(EINVAL, raw_device(raw, RAW_DEVICE(WAKE, .number = 0)));
    must(raw_device(raw, RAW_DEVICE(OPEN, .format = 1, .memory = 1, .queues = QUEUES, .depth = DEPTH,
                                    .region_count = 2)));
    must_fail(EINVAL, raw_device(raw, RAW_DEVICE(START, .number = 0)));

    struct device_entry *entries = (struct device_entry *)(memory + map.entries);
    pattern_fill(entries, map.values - map.entries, NEW_SEED, 0);
    for (size_t i = 0; i < (size_t)QUEUES * DEPTH; i += DEPTH)
        entries[i].header = (union device_header){.tag = 1, .op = 1 + i / DEPTH % 3, .dst = i / DEPTH % 4};
    must(raw_device(raw, RAW_DEVICE(START, .n_regions = 2, .regions = (uint32_t[]){1, 9})));
    for (size_t queue = 0; queue < QUEUES; queue++)
        wait_until(device_cause(__atomic_load_n(
            (uint64_t *)(memory + map.progress + queue * DEVICE_LINE_BYTES), __ATOMIC_ACQUIRE)));
    must(raw_device(raw, RAW_DEVICE(CLOSE, .number = 0)));
    expect_service(&pair);
}

static void a_full_queue_waits_and_every_wait_times_out(void)
{
    struct pair pair = pair_new(&one_node, 1, 4);
    freeze(pair.near_daemon->pid);
    struct script *script =
        SCRIPT(1, STEP(PUT_NOTIFY, THREAD, TO_FAR, .size = 8), STEP(NOTIFY, THREAD, TO_FAR),
               STEP(TEST, THREAD), STEP(PUT_NOTIFY, THREAD, TO_FAR, .size = 8), STEP(WAIT, THREAD),
               STEP(WAIT_TICKET, THREAD), STEP(WAIT_SOME, THREAD));
    script->timeout_ns = SHORT_NS;
    struct performance *performance = perform(pair.near, script, 1, 1);
    expect_status(performance, 1, 0);
    expect_status(performance, 2, -EINPROGRESS);
    for (unsigned step = 3; step < 7; step++)
        expect_status(performance, step, -ETIMEDOUT);

    performance = performance_start(pair.near, SCRIPT(3, STEP(NOTIFY, THREAD, TO_FAR)), 1, 1);
    sleep_ms(50);
    require(!performance_has_ended(performance));
    thaw(pair.near_daemon->pid);
    expect_success(performance_finish(performance));
    wait_until(buffer_word(pair.far->words, 0) == 5);
    sleep_ms(50); /* now only the timer looks */
    expect_service(&pair);
    must(gpurdma_device_wake(pair.near->device));
    expect_progress(pair.near, 0, 8);
}

static void a_lost_sender_ends_the_waits_for_it(const void *setting)
{
    struct pair pair = pair_new(setting, 1, 0);
    struct performance *for_far = start_waiting(pair.near, 1 + FAR),
                       *for_anyone = start_waiting(pair.near, 0);
    struct performance *for_another = start_waiting(pair.near, 1 + OWN);
    expect_success(
        perform(pair.far, SCRIPT(1, STEP(NOTIFY, THREAD, TO_FAR, .word = 3), STEP(WAIT, THREAD)), 1, 1));
    client_close(pair.far->client);
    expect_status(performance_finish(for_far), 0, -EOWNERDEAD);
    expect_status(performance_finish(for_anyone), 0, -EOWNERDEAD);

    struct performance *last_word = perform(
        pair.near,
        SCRIPT(1, STEP(WAIT_SOME, THREAD, .count = 5), STEP(NOTIFY, THREAD, .words = OWN_WORDS, .word = 7)),
        1, 1);
    expect_success(last_word);
    assert_int_equal(sum_of(last_word, 0), 3);
    expect_success(performance_finish(for_another));
    expect_status(
        perform(pair.near, SCRIPT(1, STEP(PUT, THREAD, TO_FAR, .size = 8), STEP(WAIT, THREAD)), 1, 1), 1,
        -EOWNERDEAD);
}

static void a_dead_daemon_releases_both_ends(void)
{
    struct pair pair = pair_new(&(struct setting){.two_daemons = true, .limits_ms = 1500}, 1, 0);
    struct performance *near = start_waiting(pair.near, 0), *far = start_waiting(pair.far, 0);
    daemon_kill(pair.near_daemon);
    expect_status(performance_finish(near), 0, -ECONNRESET);
    expect_status(performance_finish(far), 0, -EHOSTUNREACH);
    expect_progress(pair.near, -ECONNRESET, 0);

    daemon_start_again(pair.near_daemon);
    wait_until(gpurdma_device_reset(pair.near->device) == 0);
    expect_success(
        perform(pair.near, SCRIPT(1, STEP(NOTIFY, THREAD, .words = OWN_WORDS), STEP(WAIT, THREAD)), 1, 1));
    near = start_waiting(pair.near, 1 + OWN);
    daemon_stop(pair.near_daemon);
    expect_status(performance_finish(near), 0, -ECONNRESET);
}

/* The far daemon is frozen, so the stop finds a copy under way, a local put done behind it, and notifications
 * that wait for both. */
static void a_restart_repeats_nothing_that_was_done(void)
{
    struct pair pair = pair_new(&two_nodes, 1, 0);
    expect_service(&pair);
    buffer_fill(pair.near->data, NEW_SEED);
    freeze(pair.far_daemon->pid);
    expect_success(perform(pair.near,
                           SCRIPT(1, STEP(PUT_NOTIFY, THREAD, TO_FAR, .size = BYTES / 2),
                                  STEP(PUT_VALUE_NOTIFY, THREAD, .dst = OWN, .dst_offset = BYTES - 8,
                                       .size = 8, .words = OWN_WORDS)),
                           1, 1));
    wait_until(buffer_word(pair.near->data, BYTES - 8) == SCRIPT_PATTERN(0, 0));
    assert_int_equal(buffer_word(pair.near->words, 0), 0);
    daemon_stop_for_restart(pair.near_daemon);
    buffer_fill(pair.near->data, NEW_SEED);
    thaw(pair.far_daemon->pid);
    daemon_start_again(pair.near_daemon);
    expect_success(perform(pair.near, SCRIPT(1, STEP(WAIT, THREAD)), 1, 1));
    buffer_expect_all(pair.near->data, NEW_SEED);
    buffer_expect(pair.far->data, 0, BYTES / 2, NEW_SEED, 0);
    assert_int_equal(buffer_word(pair.near->words, 0), 1);
    assert_int_equal(buffer_word(pair.far->words, 0), 2);
}

static void streams_go_on_across_restarts(const void *setting)
{
    enum { ROUNDS = 400 };
    struct pair pair = pair_new(setting, 1, 16);
    struct performance *waiting = start_waiting(pair.near, 0);
    for (uint64_t i = 0; i < 2; i++) {
        struct performance *stream =
            performance_start(pair.near,
                              SCRIPT(ROUNDS,
                                     STEP(PUT_VALUE_NOTIFY, THREAD, TO_FAR, .dst_offset = i * 8 * ROUNDS,
                                          .size = 8, .round_stride = 8),
                                     STEP(NOTIFY, THREAD, TO_FAR, .word = 1)),
                              1, 1);
        wait_until(buffer_word(pair.far->data, i * 8 * ROUNDS));
        daemon_restart(i ? pair.far_daemon : pair.near_daemon);
        expect_success(performance_finish(stream));
    }
    expect_success(perform(pair.near, SCRIPT(1, STEP(WAIT, THREAD)), 1, 1));
    for (unsigned i = 0; i < 2 * ROUNDS; i++)
        expect_round(pair.far->data, 8 * i, 1, 8, i % ROUNDS);
    assert_int_equal(buffer_word(pair.far->words, 0), 2 * ROUNDS);
    assert_int_equal(buffer_word(pair.far->words, 8), 2 * ROUNDS);
    expect_success(perform(pair.far, SCRIPT(1, STEP(NOTIFY, THREAD, TO_FAR, .word = 7)), 1, 1));
    expect_success(performance_finish(waiting));
}

static void a_released_regions_number_reaches_no_other(void)
{
    struct pair pair = pair_new(&one_node, 1, 0);
    struct script *put = SCRIPT(1, STEP(PUT_VALUE, THREAD, .dst = OWN, .size = 8), STEP(WAIT, THREAD));
    buffer_release(pair.near->data);
    struct buffer *successor = buffer_new(pair.near->client, MEMORY_SHARED, BYTES, NEW_SEED);
    expect_status(perform(pair.near, put, 1, 1), 1, -ECANCELED);
    daemon_restart(pair.near_daemon);
    must(gpurdma_device_reset(pair.near->device));
    struct performance *waiting = start_waiting(pair.near, 1 + FAR);
    buffer_release(pair.near->words);
    expect_status(performance_finish(waiting), 0, -ECANCELED);
    expect_status(perform(pair.near, put, 1, 1), 1, -ECANCELED);
    buffer_expect_all(successor, NEW_SEED);
}

static void closing_cancels_what_is_under_way(void)
{
    struct pair pair = pair_new(&two_nodes, 1, 0);
    expect_service(&pair);
    freeze(pair.far_daemon->pid);
    expect_success(perform(pair.near, SCRIPT(4, STEP(PUT_NOTIFY, THREAD, TO_FAR, .size = BYTES)), 1, 1));
    wait_until(daemon_counter(pair.near_daemon, "device_entries") == 10);
    must(gpurdma_device_close(pair.near->device));
    thaw(pair.far_daemon->pid);
    device_party_open(pair.near, pair.far, 1, 0);
    expect_service(&pair);
    assert_int_equal(buffer_word(pair.far->words, 0), 2);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASES_SHARED(data_precedes_its_notification),
        CASE_IN(data_precedes_its_notification, one_node_staged),
        CASES_SHARED(threads_share_a_small_queue),
        CASE(neighbours_are_merged),
        CASES_SHARED(a_bad_entry_stops_its_queue_alone),
        CASE(bad_calls_post_nothing),
        CASE(bad_options_and_limits),
        CASE(the_daemon_checks_what_the_library_would),
        CASE(a_full_queue_waits_and_every_wait_times_out),
        CASES_SHARED(a_lost_sender_ends_the_waits_for_it),
        CASE(a_dead_daemon_releases_both_ends),
        CASE(a_restart_repeats_nothing_that_was_done),
        CASES_SHARED(streams_go_on_across_restarts),
        CASE(a_released_regions_number_reaches_no_other),
        CASE(closing_cancels_what_is_under_way),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
