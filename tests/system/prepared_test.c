/* Prepared copies, and the lives of requests whose sides span regions. */
#include "tests/support/layouts.h"
#include "tests/support/support.h"

#define LAYERS 4
#define PAGE (4 * KIB)

/* Three pages in each of the requester's layers go to a slice in each of the owner's. */
struct rig {
    struct scene scene;
    struct store *near[LAYERS], *far[LAYERS];
    gpurdma_region *sources[LAYERS], *targets[LAYERS];
    uint64_t pages[3];
    struct gpurdma_layout dst, src;
    gpurdma_prepared *prepared;
};

static struct rig *rig_new(const struct setting *setting)
{
    struct rig *rig = scoped_alloc(sizeof(*rig));
    *rig = (struct rig){.scene = scene_new(setting, PAGE), .pages = {5, 0, 2}};
    for (size_t i = 0; i < LAYERS; i++) {
        rig->near[i] = store_new(rig->scene.client, rig->scene.client, setting->near, 8 * PAGE);
        rig->far[i] = store_new(rig->scene.client, rig->scene.owner, setting->far, 16 * PAGE);
        rig->sources[i] = rig->near[i]->region;
        rig->targets[i] = rig->far[i]->region;
    }
    rig->src = *LAYOUT(PAGES, .regions = rig->sources, .region_count = LAYERS, .pages = rig->pages,
                       .count = 3, .page_stride = PAGE, .bytes = PAGE);
    rig->dst =
        *LAYOUT(PAGES, .regions = rig->targets, .region_count = LAYERS, .pages = rig->pages, .count = 3,
                .page_stride = 2 * PAGE, .bytes = 256, .dim_count = 1, .dims = {{16, 512}});
    const struct gpurdma_layout *dst = &rig->dst;
    must(gpurdma_prepare(&dst, 1, &rig->src, &rig->prepared));
    return rig;
}

static void renew_source(const struct rig *rig)
{
    for (size_t i = 0; i < LAYERS; i++)
        store_renew(rig->near[i]);
}

static gpurdma_request replay(const struct rig *rig, const struct gpurdma_copy_opts *opts)
{
    gpurdma_request request;
    must(gpurdma_replay(rig->prepared, &opts, &request));
    return request;
}

static void expect_unchanged(const struct rig *rig)
{
    stores_expect_models((struct stores){rig->far, LAYERS}, "the destination");
}

static void expect_arrival(const struct rig *rig, gpurdma_request request)
{
    must(result_of(rig->scene.client, request));
    model_copy(&rig->dst, (struct stores){rig->far, LAYERS}, &rig->src, (struct stores){rig->near, LAYERS});
    expect_unchanged(rig);
}

static void each_replay_has_its_own_signal_and_lease(const void *setting)
{
    struct rig *rig = rig_new(setting);
    const struct scene *scene = &rig->scene;
    for (uint64_t round = 0; round < 5; round++) {
        struct gpurdma_copy_opts *opts = OPTS(.signal = GPURDMA_SIGNAL_SET, .signal_region = scene->attached,
                                              .signal_offset = 8 * round, .signal_value = round);
        must(gpurdma_lease_open(scene->owner, &opts->lease));
        renew_source(rig);
        expect_arrival(rig, replay(rig, opts));

        gpurdma_request closing;
        must(gpurdma_lease_close(scene->owner, opts->lease, NULL, &closing));
        must(result_of(scene->owner, closing));
        renew_source(rig);
        opts->signal_value = 99;
        must_fail(ESTALE, result_of(scene->client, replay(rig, opts)));
        expect_unchanged(rig);
        assert_int_equal(buffer_word(scene->far, 8 * round), round);
    }
    expect_arrival(rig, replay(rig, NULL));
}

static void each_replay_has_its_own_deadline(void)
{
    struct rig *rig = rig_new(&one_node);
    daemon_stop_for_restart(rig->scene.near_daemon);
    gpurdma_request patient = replay(rig, OPTS(.timeout_ms = PATIENCE_MS));
    must_fail(ETIMEDOUT, result_of(rig->scene.client, replay(rig, OPTS(.timeout_ms = 20))));
    expect_unchanged(rig);
    daemon_start_again(rig->scene.near_daemon);
    expect_arrival(rig, patient);
}

static void replays_work_across_restarts(const void *setting)
{
    struct rig *rig = rig_new(setting);
    expect_arrival(rig, replay(rig, NULL));
    renew_source(rig);
    daemon_stop_for_restart(rig->scene.near_daemon);
    gpurdma_request parked = replay(rig, NULL);
    daemon_start_again(rig->scene.near_daemon);
    expect_arrival(rig, parked);
    renew_source(rig);
    daemon_restart(rig->scene.far_daemon);
    expect_arrival(rig, replay(rig, NULL));
}

/* The later copy would take the layouts' memory if it were free. */
static void replays_outlive_the_prepared_copy(void)
{
    struct rig *rig = rig_new(&one_node);
    const struct scene *scene = &rig->scene;
    gpurdma_request replays[20], later;
    freeze(scene->near_daemon->pid);
    for (size_t i = 0; i < ARRAY_SIZE(replays); i++)
        replays[i] = replay(rig, NULL);
    gpurdma_prepared_close(rig->prepared);
    const uint64_t offsets[] = {16, 0};
    must(gpurdma_copy_pages(scene->attached, offsets, scene->near->region, offsets, 2, 8, NULL, &later));
    thaw(scene->near_daemon->pid);
    must(result_of(scene->client, later));
    for (size_t i = 0; i < ARRAY_SIZE(replays); i++)
        expect_arrival(rig, replays[i]);
}

static void a_released_region_ends_replays(void)
{
    struct rig *rig = rig_new(&one_node);
    const struct scene *scene = &rig->scene;
    buffer_release(scene->near);
    expect_arrival(rig, replay(rig, NULL));
    renew_source(rig);

    daemon_stop_for_restart(scene->near_daemon);
    gpurdma_request parked = replay(rig, NULL);
    must(gpurdma_release(rig->targets[LAYERS - 1]));
    must_fail(ECANCELED, result_of(scene->client, parked));
    daemon_start_again(scene->near_daemon);

    struct buffer *heir = buffer_new(scene->client, MEMORY_SHARED, 16 * PAGE, NEW_SEED); /* of the handle */
    must_fail(EINVAL, gpurdma_replay(rig->prepared, NULL, NULL));
    require(strstr(gpurdma_last_error(), "released"));
    buffer_expect_all(heir, NEW_SEED);
    expect_unchanged(rig);
}

static void a_fan_out_is_submitted_whole_or_not_at_all(void)
{
    struct scene scene = scene_new(&one_node, 2 * PAGE);
    struct gpurdma_layout first = *LAYOUT(CONTIGUOUS, .region = scene.attached, .bytes = PAGE),
                          second = first;
    const struct gpurdma_layout *src = LAYOUT(CONTIGUOUS, .region = scene.near->region, .bytes = PAGE);
    const struct gpurdma_layout *dsts[GPURDMA_FAN_OUT_MAX + 1] = {&first, &second};
    const struct gpurdma_copy_opts *opts[] = {NULL, OPTS(.priority = 2)};
    gpurdma_request requests[2] = {0};
    must_fail(EINVAL, gpurdma_fan_out(dsts, 0, src, NULL, requests));
    must_fail(E2BIG, gpurdma_fan_out(dsts, ARRAY_SIZE(dsts), src, NULL, requests));
    must_fail(EINVAL, gpurdma_fan_out(dsts, 2, src, opts, requests));
    second.offset = PAGE + 1;
    must_fail(ERANGE, gpurdma_fan_out(dsts, 2, src, NULL, requests));
    require(strstr(gpurdma_last_error(), "destination 1: "));
    second.offset = PAGE;

    gpurdma_request last = 0, request;
    while (gpurdma_copy(scene.attached, 0, scene.near->region, 0, 0, NULL, &request) == 0)
        last = request;
    must(result_of(scene.client, last));
    must_fail(EAGAIN, gpurdma_fan_out(dsts, 2, src, NULL, requests));
    require(!requests[0] && !requests[1]);
    struct gpurdma_completion done = {.size = sizeof(done)};
    assert_int_equal(gpurdma_queue_poll(gpurdma_default_queue(scene.client), &done, 1, PATIENCE_MS), 1);
    scene_expect_untouched(&scene);

    must(gpurdma_fan_out(dsts, 2, src, NULL, requests));
    for (size_t i = 0; i < 2; i++) {
        must(result_of(scene.client, requests[i]));
        buffer_expect(scene.far, i * PAGE, PAGE, NEAR_SEED, 0);
    }
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASES_EVERYWHERE(each_replay_has_its_own_signal_and_lease),
        CASE(each_replay_has_its_own_deadline),
        CASES_SHARED(replays_work_across_restarts),
        CASE(replays_outlive_the_prepared_copy),
        CASE(a_released_region_ends_replays),
        CASE(a_fan_out_is_submitted_whole_or_not_at_all),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
