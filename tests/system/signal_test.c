/* Signals and atomics, also while connections break. */
#include <pthread.h>
#include <sched.h>

#include "tests/support/support.h"

#define SIGNAL(region, offset, kind, value)                                                                  \
    OPTS(.signal_region = (region), .signal_offset = (offset), .signal = (kind), .signal_value = (value))

/* Three zeroed words, of which the middle one is used. */
struct word {
    struct buffer *buffer;
    gpurdma_region *region; /* as the requester names it */
};

enum { WORD_AT = 8 };

static struct word word_new(const struct scene *scene, bool far)
{
    struct buffer *beside = far ? scene->far : scene->near;
    struct buffer *buffer = buffer_new(beside->client, beside->kind, 24, 0);
    return (struct word){buffer, far ? buffer_attach(scene->client, buffer, GPURDMA_WRITE) : buffer->region};
}

static void expect_word(struct word word, uint64_t value)
{
    assert_int_equal(buffer_word(word.buffer, WORD_AT), value);
    assert_int_equal(buffer_word(word.buffer, 0) | buffer_word(word.buffer, 16), 0);
}

/* Spins, so that the bytes are looked at as early as a program could. */
static void await_word(struct word word, uint64_t value)
{
    for (uint64_t began = clock_now(); buffer_word(word.buffer, WORD_AT) != value; sched_yield())
        require(ms_since(began) < PATIENCE_MS);
}

static void signals_set_and_add_on_either_side(const void *setting)
{
    struct scene scene = scene_new(setting, 300 * KIB);
    for (int variant = 0; variant < 4; variant++) {
        struct word word = word_new(&scene, variant & 1);
        gpurdma_request (*copy)(const struct scene *, const struct gpurdma_copy_opts *) =
            variant & 2 ? scene_get : scene_put;
        must(result_of(scene.client, copy(&scene, SIGNAL(word.region, WORD_AT, GPURDMA_SIGNAL_ADD, 5))));
        expect_word(word, 5);
        must(result_of(scene.client,
                       copy(&scene, SIGNAL(word.region, WORD_AT, GPURDMA_SIGNAL_SET, UINT64_MAX - 1))));
        expect_word(word, UINT64_MAX - 1);
        must(result_of(scene.client, copy(&scene, SIGNAL(word.region, WORD_AT, GPURDMA_SIGNAL_ADD, 9))));
        expect_word(word, 7);
    }
    buffer_expect_all(scene.far, NEAR_SEED);
}

static void empty_copies_signal(const void *setting)
{
    struct scene scene = scene_new(setting, 4 * KIB);
    for (int far = 0; far < 2; far++) {
        struct word word = word_new(&scene, far);
        const struct gpurdma_copy_opts *add = SIGNAL(word.region, WORD_AT, GPURDMA_SIGNAL_ADD, 3);
        must(copy_now(scene.client, scene.attached, 0, scene.near->region, 0, 0, add));
        must(copy_now(scene.client, scene.near->region, scene.size, scene.attached, scene.size, 0, add));
        expect_word(word, 6);
    }
    must(copy_now(scene.client, scene.attached, 0, scene.near->region, 0, 0, NULL));
    scene_expect_untouched(&scene);
}

static void signal_never_comes_before_its_bytes(const void *setting)
{
    struct scene scene = scene_new(setting, 5 * MIB + 8);
    struct word words[] = {word_new(&scene, false), word_new(&scene, true)};
    for (uint64_t round = 10; round < 26; round++) {
        bool get = round & 2;
        struct word word = words[round & 1];
        struct buffer *src = get ? scene.far : scene.near, *dst = get ? scene.near : scene.far;
        buffer_fill(src, round);
        const struct gpurdma_copy_opts *set = SIGNAL(word.region, WORD_AT, GPURDMA_SIGNAL_SET, round);
        gpurdma_request request = get ? scene_get(&scene, set) : scene_put(&scene, set);
        await_word(word, round);
        buffer_expect(dst, scene.size - 64, 64, round, scene.size - 64);
        memset(src->address, 0, scene.size); /* the signal also says that the source is free */
        buffer_expect_all(dst, round);
        must(result_of(scene.client, request));
    }
}

static void signal_waits_for_a_stopped_source(const void *setting)
{
    struct scene scene = scene_new(setting, MIB);
    struct owner *source = owner_start(scene.far_daemon, MEMORY_MALLOC, MIB, NEW_SEED);
    gpurdma_region *attached = attach(scene.client, source->token);
    struct word word = word_new(&scene, false);
    freeze(source->pid);
    gpurdma_request request = copy_start(scene.near->region, 0, attached, 0, MIB,
                                         SIGNAL(word.region, WORD_AT, GPURDMA_SIGNAL_SET, 1));
    expect_running(scene.client, request);
    expect_word(word, 0);
    thaw(source->pid);
    await_word(word, 1);
    buffer_expect_all(scene.near, NEW_SEED);
    must(result_of(scene.client, request));
}

static void failed_copy_gives_no_signal_and_bad_signal_no_copy(const void *setting)
{
    struct scene scene = scene_new(setting, 64 * KIB);
    struct word word = word_new(&scene, true);
    gpurdma_region *near = scene.near->region,
                   *read_only = buffer_attach(scene.client, word.buffer, GPURDMA_READ);
    must_fail(EINVAL, copy_now(scene.client, scene.attached, 0, near, 0, KIB,
                               SIGNAL(word.region, 4, GPURDMA_SIGNAL_SET, 1)));
    must_fail(ERANGE, copy_now(scene.client, scene.attached, 0, near, 0, KIB,
                               SIGNAL(word.region, 24, GPURDMA_SIGNAL_SET, 1)));
    must_fail(EACCES, copy_now(scene.client, scene.attached, 0, near, 0, KIB,
                               SIGNAL(read_only, WORD_AT, GPURDMA_SIGNAL_SET, 1)));
    must(gpurdma_revoke(scene.far->region, scene.token));
    must_fail(EKEYREVOKED, copy_now(scene.client, scene.attached, 0, near, 0, KIB,
                                    SIGNAL(word.region, WORD_AT, GPURDMA_SIGNAL_SET, 1)));
    scene_expect_service(&scene);
    scene_expect_untouched(&scene);
    expect_word(word, 0);
}

static uint64_t compare_swap(const struct scene *scene, uint64_t offset, uint64_t expected, uint64_t desired)
{
    uint64_t previous;
    gpurdma_request request;
    must(gpurdma_compare_swap(scene->attached, offset, expected, desired, &previous, NULL, &request));
    must(result_of(scene->client, request));
    return previous;
}

static void atomics_return_the_previous_value(const void *setting)
{
    struct scene scene = scene_new(setting, 4 * KIB);
    uint64_t last = scene.size - 8, first = buffer_word(scene.far, last), previous = 0;
    must(fetch_add_now(scene.client, scene.attached, last, 1ULL << 63 | 7, &previous));
    assert_int_equal(previous, first);
    must(fetch_add_now(scene.client, scene.attached, last, 1ULL << 63, NULL));
    assert_int_equal(compare_swap(&scene, last, first, 1), first + 7);
    assert_int_equal(buffer_word(scene.far, last), first + 7);
    assert_int_equal(compare_swap(&scene, last, first + 7, 2), first + 7);
    assert_int_equal(buffer_word(scene.far, last), 2);
    buffer_expect(scene.far, 0, last, FAR_SEED, 0);
}

static void atomics_need_a_word_and_both_rights(const void *setting)
{
    struct scene scene = scene_new(setting, 4 * KIB + 4);
    uint64_t previous = 42;
    must_fail(EINVAL, fetch_add_now(scene.client, scene.attached, 4, 1, &previous));
    must_fail(ERANGE, fetch_add_now(scene.client, scene.attached, 4 * KIB, 1, &previous));
    must_fail(ERANGE, fetch_add_now(scene.client, scene.attached, UINT64_MAX - 7, 1, &previous));
    for (unsigned access = GPURDMA_READ; access <= GPURDMA_WRITE; access++)
        must_fail(EACCES, fetch_add_now(scene.client, buffer_attach(scene.client, scene.far, access), 0, 1,
                                        &previous));
    assert_int_equal(previous, 42);
    scene_expect_untouched(&scene);
}

struct rival {
    uint64_t *word, additions;
    bool stop;
};

static void *add_locally(void *argument)
{
    struct rival *rival = argument;
    for (; !__atomic_load_n(&rival->stop, __ATOMIC_RELAXED); rival->additions++) {
        __atomic_fetch_add(rival->word, 1, __ATOMIC_RELAXED);
        if (rival->additions % 4096 == 0)
            sched_yield();
    }
    return NULL;
}

static void stop_rival(void *object)
{
    __atomic_store_n(&((struct rival *)object)->stop, true, __ATOMIC_RELAXED);
}

static void join_thread(void *thread)
{
    pthread_join(*(pthread_t *)thread, NULL);
}

static void atomics_hold_against_the_owners_own(const void *setting)
{
    enum { ADDITIONS = 4000 };
    struct scene scene = scene_new(setting, 4 * KIB);
    struct rival *rival = scoped_alloc(sizeof(*rival));
    pthread_t *thread = scoped_alloc(sizeof(*thread));
    gpurdma_request requests[ADDITIONS];
    uint64_t first = buffer_word(scene.far, 0), mark = cleanup_mark();
    rival->word = (uint64_t *)scene.far->address;
    require(pthread_create(thread, NULL, add_locally, rival) == 0);
    cleanup_add(join_thread, thread);
    cleanup_add(stop_rival, rival);
    wait_until(buffer_word(scene.far, 0) != first);
    for (size_t i = 0; i < ADDITIONS; i++)
        must(gpurdma_fetch_add(scene.attached, 0, 1, NULL, NULL, &requests[i]));
    for (size_t i = 0; i < ADDITIONS; i++)
        must(result_of(scene.client, requests[i]));
    cleanup_to(mark);
    assert_int_equal(buffer_word(scene.far, 0) - first, ADDITIONS + rival->additions);
}

static void cut_control_too(const struct scene *scene)
{
    relay_cut(scene->relay);
}

static void fetch_adds_stay_exact_while_connections_break(const void *setting)
{
    struct scene scene = scene_new(setting, 4 * KIB);
    relay_cut_every(scene.relay, 400 * KIB);
    check_fetch_adds(&scene, 100000, 12000, cut_control_too);
    assert_true(relay_state(scene.relay).cuts >= 25);
    assert_true(daemon_counter(scene.far_daemon, "repeated_atomics") > 0);
}

static void copies_and_signals_survive_broken_connections(const void *setting)
{
    struct scene scene = scene_new(setting, 12 * MIB);
    struct word word = word_new(&scene, true);
    const struct gpurdma_copy_opts *add = SIGNAL(word.region, WORD_AT, GPURDMA_SIGNAL_ADD, 1);
    relay_cut_every(scene.relay, 8 * MIB);
    check_copies(&(struct matrix){.near = scene.near, .far = scene.far});
    for (uint64_t round = 1; round <= 4; round++) {
        bool get = round % 2;
        buffer_fill(get ? scene.far : scene.near, round + 10);
        gpurdma_request request = scene_stalled(&scene, get, add);
        relay_cut(scene.relay);
        relay_stall(scene.relay, false);
        await_word(word, round);
        buffer_expect_all(get ? scene.near : scene.far, round + 10);
        must(result_of(scene.client, request));
    }
    scene_expect_service(&scene);
    expect_word(word, 4);
    assert_true(daemon_counter(scene.near_daemon, "retries") >= 4);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASES_EVERYWHERE(signals_set_and_add_on_either_side),
        CASES_EVERYWHERE(empty_copies_signal),
        CASES_EVERYWHERE(signal_never_comes_before_its_bytes),
        CASES_SHARED(signal_waits_for_a_stopped_source),
        CASES_EVERYWHERE(failed_copy_gives_no_signal_and_bad_signal_no_copy),
        CASES_EVERYWHERE(atomics_return_the_previous_value),
        CASES_EVERYWHERE(atomics_need_a_word_and_both_rights),
        CASES_EVERYWHERE(atomics_hold_against_the_owners_own),
        CASE_IN(fetch_adds_stay_exact_while_connections_break, relayed),
        CASE_IN(fetch_adds_stay_exact_while_connections_break, relayed_staged),
        CASE_IN(copies_and_signals_survive_broken_connections, relayed),
        CASE_IN(copies_and_signals_survive_broken_connections, relayed_staged),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
