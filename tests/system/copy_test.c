/* Copies of host memory: the bytes, the paths, and what completions report. */
#include <pthread.h>

#include "tests/support/support.h"

#define OUTSTANDING 4096

static const char *expected_path(const struct buffer *src, const char *middle, const struct buffer *dst)
{
    return scoped_text("%s%s%s", src->kind == MEMORY_MALLOC ? "staged " : "", middle,
                       dst->kind == MEMORY_MALLOC ? " staged" : "");
}

static void check_every_pair(gpurdma_client *client, gpurdma_client *owner, const char *middle)
{
    for (unsigned pair = 0; pair < 4; pair++) {
        struct buffer *near = buffer_new(client, pair & 1 ? MEMORY_MALLOC : MEMORY_SHARED, 9 * MIB + 5, 1);
        struct buffer *far = buffer_new(owner, pair & 2 ? MEMORY_MALLOC : MEMORY_SHARED, 9 * MIB + 77, 2);
        assert_int_equal(region_info(near->region).ways, pair & 1 ? GPURDMA_WAY_STAGED : GPURDMA_WAY_SHARED);
        check_copies(&(struct matrix){near, far, .put_path = expected_path(near, middle, far),
                                      .get_path = expected_path(far, middle, near)});
    }
}

static void within_one_client(void)
{
    gpurdma_client *client = client_open(daemon_start(&(struct daemon_options){.local = true}));
    check_every_pair(client, client, "memcpy");
}

static void between_two_clients(void)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.local = true});
    gpurdma_client *client = client_open(daemon);
    check_every_pair(client, client_open(daemon), "memcpy");
}

static void across_two_daemons(void)
{
    gpurdma_client *client = client_open(daemon_start(NULL));
    check_every_pair(client, client_open(daemon_start(NULL)), "tcp");
}

static void within_one_region_and_through_its_own_token(const void *setting)
{
    struct scene scene = scene_new(setting, 3 * MIB);
    gpurdma_region *own = scene.near->region, *again = buffer_attach(scene.client, scene.near, READ_WRITE);
    must_fail(EINVAL, copy_now(scene.client, own, 100, own, 0, 101, NULL));
    must_fail(EINVAL, copy_now(scene.client, again, 0, own, 100, 101, NULL));
    scene_expect_untouched(&scene);
    must(copy_now(scene.client, own, MIB, own, 0, MIB, NULL));
    must(copy_now(scene.client, again, 2 * MIB, own, MIB, MIB, NULL));
    for (size_t third = 0; third < 3; third++)
        buffer_expect(scene.near, third * MIB, MIB, NEAR_SEED, 0);
}

static void between_two_attached_regions(void)
{
    struct scene scene = scene_new(&two_nodes, MIB);
    struct buffer *neighbour = buffer_new(client_open(scene.near_daemon), MEMORY_MALLOC, MIB, 0);
    struct buffer *stranger = buffer_new(scene.owner, MEMORY_SHARED, MIB, 0);
    must(copy_now(scene.client, buffer_attach(scene.client, neighbour, GPURDMA_WRITE), 0, scene.attached, 0,
                  MIB, NULL));
    buffer_expect_all(neighbour, FAR_SEED);
    gpurdma_region *also_remote = buffer_attach(scene.client, stranger, GPURDMA_WRITE);
    must(copy_now(scene.client, also_remote, 0, scene.attached, 0, MIB, NULL));
    buffer_expect_all(stranger, FAR_SEED);
}

/* Runs of puts and runs of gets, of 1 to 61 bytes, in 64-byte cells taken in random order. */
static void thousands_of_small_requests_outstanding(const void *setting)
{
    enum { CELL = 64 };
    struct scene scene = scene_new(setting, OUTSTANDING * CELL);
    gpurdma_request requests[OUTSTANDING];
    uint64_t cells[OUTSTANDING];
    random_offsets(cells, OUTSTANDING, OUTSTANDING, CELL, 1);
    for (size_t i = 0; i < OUTSTANDING; i++) {
        bool get = i / 300 % 2;
        gpurdma_region *near = scene.near->region, *far = scene.attached;
        requests[i] =
            copy_start(get ? near : far, cells[i], get ? far : near, cells[i] + 3, 1 + i % 61, NULL);
    }
    for (size_t i = OUTSTANDING; i--;) {
        bool get = i / 300 % 2;
        size_t size = 1 + i % 61, end = cells[i] + size;
        struct gpurdma_completion done = completion_of(scene.client, requests[i]);
        assert_int_equal(done.status, 0);
        assert_int_equal(done.bytes, size);
        buffer_expect(get ? scene.near : scene.far, cells[i], size, get ? FAR_SEED : NEAR_SEED, cells[i] + 3);
        buffer_expect(get ? scene.near : scene.far, end, CELL - size, get ? NEAR_SEED : FAR_SEED, end);
    }
}

static void priorities_run_side_by_side(const void *setting)
{
    struct scene scene = scene_new(setting, 12 * MIB);
    gpurdma_request requests[12];
    for (int i = 0; i < 12; i++)
        requests[i] = copy_start(scene.attached, i * MIB, scene.near->region, i * MIB, MIB,
                                 OPTS(.priority = GPURDMA_PRIORITY_BULK + i % 3));
    for (int i = 0; i < 12; i++)
        must(result_of(scene.client, requests[i]));
    buffer_expect_all(scene.far, NEAR_SEED);
}

static void completion_tells_what_happened(const void *setting)
{
    struct scene scene = scene_new(setting, 4 * MIB + 1);
    uint64_t before = clock_now();
    gpurdma_request request = scene_put(&scene, OPTS(.context = &scene));
    struct gpurdma_completion done = completion_of(scene.client, request);
    assert_int_equal(done.status, 0);
    assert_int_equal(done.flags, 0);
    assert_string_equal(done.cause, "");
    assert_ptr_equal(done.context, &scene);
    assert_int_equal(done.bytes, scene.size);
    assert_string_equal(path_text(&done), scene.setting->two_daemons ? "tcp" : "memcpy");
    assert_in_range(done.started_ns, before, done.finished_ns - 1);
    assert_in_range(done.finished_ns, before, clock_now());
}

static void channels_can_be_forced_and_avoided(const void *setting)
{
    struct scene scene = scene_new(setting, 64 * KIB);
    unsigned middle = scene.setting->two_daemons ? GPURDMA_CHANNEL_TCP : GPURDMA_CHANNEL_MEMCPY;
    unsigned used = middle | (scene.near->kind == MEMORY_MALLOC ? GPURDMA_CHANNEL_STAGED : 0);
    unsigned unused = (2 * GPURDMA_CHANNEL_STAGED - 1) & ~used;
    /* Shared memory can be packed on its way to the network. */
    unsigned optional = used == GPURDMA_CHANNEL_TCP ? GPURDMA_CHANNEL_MEMCPY : 0;
    for (unsigned channel = 1; channel <= GPURDMA_CHANNEL_STAGED; channel *= 2) {
        if (channel == optional)
            continue;
        const struct gpurdma_copy_opts *opts =
            OPTS(.require_channels = channel & unused, .avoid_channels = channel & used);
        must_fail(EOPNOTSUPP,
                  copy_now(scene.client, scene.attached, 0, scene.near->region, 0, scene.size, opts));
    }
    scene_expect_untouched(&scene);
    check_copies(&(struct matrix){scene.near, scene.far,
                                  OPTS(.require_channels = used, .avoid_channels = unused), .uses = used,
                                  .avoids = unused});
    if (optional)
        check_copies(&(struct matrix){scene.near, scene.far, OPTS(.require_channels = optional),
                                      .uses = used | optional});
}

/* The source changes right after each put, which shows if a socket still holds its pages. */
static void large_puts_are_zero_copy_and_replies_are_not(void)
{
    struct scene scene = scene_new(&two_nodes, 32 * MIB + 4321);
    for (uint64_t seed = 10; seed < 13; seed++) {
        buffer_fill(scene.near, seed);
        must(result_of(scene.client, scene_put(&scene, NULL)));
        memset(scene.near->address, 0, scene.size);
        buffer_expect_all(scene.far, seed);
    }
    must(result_of(scene.client, scene_get(&scene, NULL)));
    buffer_expect_all(scene.near, 12);
    assert_int_equal(daemon_counter(scene.near_daemon, "tcp_bytes_sent"), 3 * scene.size);
    assert_int_equal(daemon_counter(scene.far_daemon, "tcp_bytes_sent"), scene.size);
    assert_in_range(daemon_counter(scene.near_daemon, "tcp_zero_copy_bytes"), 2 * scene.size, 3 * scene.size);
    assert_int_equal(daemon_counter(scene.far_daemon, "tcp_zero_copy_bytes"), 0);
    assert_int_equal(daemon_counter(scene.near_daemon, "staged_bytes"), 0);
    assert_int_equal(daemon_counter(scene.far_daemon, "staged_bytes"), 0);
}

/* Each side's staging is then wanted by its own requests and by the other's. */
static void both_sides_put_and_get_at_once(const void *setting)
{
    const size_t part = 6 * MIB;
    struct scene scene = scene_new(setting, 4 * part);
    gpurdma_region *back = buffer_attach(scene.owner, scene.near, READ_WRITE);
    gpurdma_request put = copy_start(scene.attached, 0, scene.near->region, 0, part, NULL);
    gpurdma_request put_back = copy_start(back, part, scene.far->region, part, part, NULL);
    gpurdma_request get = copy_start(scene.near->region, 2 * part, scene.attached, 2 * part, part, NULL);
    gpurdma_request get_back = copy_start(scene.far->region, 3 * part, back, 3 * part, part, NULL);
    must(result_of(scene.client, put));
    must(result_of(scene.client, get));
    must(result_of(scene.owner, put_back));
    must(result_of(scene.owner, get_back));
    for (size_t i = 0; i < 4; i++) {
        uint64_t seed = i == 0 || i == 3 ? NEAR_SEED : FAR_SEED;
        buffer_expect(scene.near, i * part, part, seed, i * part);
        buffer_expect(scene.far, i * part, part, seed, i * part);
    }
}

struct worker {
    const struct scene *scene;
    size_t offset, size;
    pthread_t thread;
};

static void *put_piece_by_piece(void *argument)
{
    const struct worker *worker = argument;
    const struct scene *scene = worker->scene;
    for (size_t at = worker->offset; at < worker->offset + worker->size; at += KIB) {
        must(copy_now(scene->client, scene->attached, at, scene->near->region, at, KIB, NULL));
        buffer_expect(scene->far, at, KIB, NEAR_SEED, at);
    }
    return NULL;
}

static void threads_share_a_client(const void *setting)
{
    struct scene scene = scene_new(setting, MIB);
    struct worker workers[4];
    for (size_t i = 0; i < 4; i++) {
        workers[i] = (struct worker){&scene, i * MIB / 4, .size = MIB / 4};
        require(pthread_create(&workers[i].thread, NULL, put_piece_by_piece, &workers[i]) == 0);
    }
    for (size_t i = 0; i < 4; i++)
        pthread_join(workers[i].thread, NULL);
    buffer_expect_all(scene.far, NEAR_SEED);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(within_one_client),
        CASE(between_two_clients),
        CASE(across_two_daemons),
        CASE_IN(within_one_region_and_through_its_own_token, one_node),
        CASE_IN(within_one_region_and_through_its_own_token, one_node_staged),
        CASE(between_two_attached_regions),
        CASES_EVERYWHERE(thousands_of_small_requests_outstanding),
        CASES_EVERYWHERE(priorities_run_side_by_side),
        CASES_SHARED(completion_tells_what_happened),
        CASES_EVERYWHERE(channels_can_be_forced_and_avoided),
        CASE(large_puts_are_zero_copy_and_replies_are_not),
        CASES_EVERYWHERE(both_sides_put_and_get_at_once),
        CASES_EVERYWHERE(threads_share_a_client),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
