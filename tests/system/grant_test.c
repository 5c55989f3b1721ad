/* Tokens, leases, watches, cancellation and deadlines. No refusal changes a byte or disturbs anyone. */
#include "proto/shm.h"
#include "proto/token.h"
#include "tests/support/support.h"

static void expect_no_harm(const struct scene *scene)
{
    scene_expect_service(scene);
    scene_expect_untouched(scene);
}

static int put_now(const struct scene *scene, gpurdma_region *dst, uint64_t offset, uint64_t size)
{
    return copy_now(scene->client, dst, offset, scene->near->region, 0, size, NULL);
}

static int get_now(const struct scene *scene, gpurdma_region *src, uint64_t offset, uint64_t size)
{
    return copy_now(scene->client, scene->near->region, 0, src, offset, size, NULL);
}

static gpurdma_region *attach_without_waiting(const struct scene *scene, const char *token)
{
    gpurdma_region *region;
    must(gpurdma_attach_set(scene->client, token, GPURDMA_ATTACH_NO_WAIT, &region, 1));
    return region;
}

static struct token fields_of(const char *text)
{
    struct token token;
    require(token_parse(text, &token) == CAUSE_NONE);
    return token;
}

static const char *forge(struct token token)
{
    char *text = scoped_alloc(TOKEN_TEXT_MAX);
    token_format(&token, text);
    return text;
}

static void bounds_hold_even_for_a_forged_size(const void *setting)
{
    struct scene scene = scene_new(setting, 64 * KIB + 1);
    struct token larger = fields_of(scene.token);
    larger.size = UINT64_MAX;
    gpurdma_region *regions[] = {scene.attached, attach_without_waiting(&scene, forge(larger)),
                                 attach(scene.client, forge(larger))};
    for (size_t i = 0; i < ARRAY_SIZE(regions); i++) {
        must_fail(ERANGE, put_now(&scene, regions[i], 1, scene.size));
        must_fail(ERANGE, get_now(&scene, regions[i], scene.size, 1));
        must_fail(ERANGE, put_now(&scene, regions[i], UINT64_MAX - 7, 16));
        gpurdma_request request;
        uint64_t to[] = {0, scene.size - KIB + 1}, from[] = {0, KIB};
        must_fail(ERANGE, gpurdma_copy_pages(regions[i], to, scene.near->region, from, 2, KIB, NULL, &request)
                              ?: result_of(scene.client, request));
        assert_int_equal(region_info(regions[i]).bytes, scene.size);
    }
    expect_no_harm(&scene);
}

static void made_up_nodes_leave_room_for_other_clients(void)
{
    struct scene scene = scene_new(&two_nodes, 4 * KIB);
    gpurdma_client *flooder = client_open(scene.near_daemon);
    struct token token = fields_of(scene.token);
    gpurdma_region *region, *first = NULL;
    for (unsigned i = 0; i < 2048; i++) {
        random_fill(&token.node, sizeof(token.node));
        snprintf(token.address, sizeof(token.address), "no port");
        must(gpurdma_attach_set(flooder, forge(token), GPURDMA_ATTACH_NO_WAIT, first ? &region : &first, 1));
    }
    random_fill(&token.node, sizeof(token.node));
    must_fail(EDQUOT, gpurdma_attach(flooder, forge(token), &region));

    struct daemon *newcomer = daemon_start(NULL);
    const char *offered =
        share(buffer_new(client_open(newcomer), MEMORY_SHARED, KIB, 1)->region, GPURDMA_READ);
    must_fail(EDQUOT, gpurdma_attach(flooder, offered, &region));
    attach(scene.client, offered);
    must(gpurdma_attach(flooder, offered, &region));
    must(gpurdma_release(first));
    wait_until(gpurdma_attach(flooder, forge(token), &region) != -EDQUOT);
}

static void access_holds_even_for_forged_rights(const void *setting)
{
    struct scene scene = scene_new(setting, 64 * KIB);
    for (unsigned access = GPURDMA_READ; access <= GPURDMA_WRITE; access++) {
        const char *honest = share(scene.far->region, access);
        struct token wider = fields_of(honest);
        wider.access = READ_WRITE;
        gpurdma_region *regions[] = {attach_without_waiting(&scene, forge(wider)),
                                     attach(scene.client, forge(wider)), attach(scene.client, honest)};
        for (size_t i = 0; i < ARRAY_SIZE(regions); i++) {
            must_fail(EACCES,
                      (access == GPURDMA_READ ? put_now : get_now)(&scene, regions[i], 0, scene.size));
            must_fail(EACCES, fetch_add_now(scene.client, regions[i], 0, 1, NULL));
            assert_int_equal(region_info(regions[i]).access, access);
        }
    }
    expect_no_harm(&scene);
}

static void damaged_and_invented_tokens_are_refused(const void *setting)
{
    struct scene scene = scene_new(setting, 4 * KIB);
    gpurdma_region *region = NULL, *pair[2];
    for (size_t i = strlen("gpurdma1."); scene.token[i]; i++) {
        char *text = scoped_text("%s", scene.token);
        text[i] = text[i] == 'A' ? 'B' : 'A';
        must_fail(EBADMSG, gpurdma_attach(scene.client, text, &region));
        text[i] = '\0';
        must_fail(EBADMSG, gpurdma_attach(scene.client, text, &region));
    }
    struct token guessed = fields_of(scene.token), longer = guessed;
    guessed.grant.bytes[15] ^= 1;
    must_fail(EKEYREVOKED, gpurdma_attach(scene.client, forge(guessed), &region));
    must_fail(EKEYREVOKED, put_now(&scene, attach_without_waiting(&scene, forge(guessed)), 0, 8));
    longer.count = 2;
    must_fail(ERANGE, gpurdma_attach_set(scene.client, forge(longer), 0, pair, 2));
    assert_null(region);
    expect_no_harm(&scene);
}

static void revoking_ends_one_token_only(const void *setting)
{
    struct scene scene = scene_new(setting, 64 * KIB);
    const char *other = share(scene.far->region, READ_WRITE);
    gpurdma_region *survivor = attach(scene.client, other), *region;
    assert_string_not_equal(other, scene.token);
    must(gpurdma_revoke(scene.far->region, scene.token));
    must_fail(EKEYREVOKED, put_now(&scene, scene.attached, 0, scene.size));
    must_fail(EKEYREVOKED, get_now(&scene, scene.attached, 0, scene.size));
    must_fail(EKEYREVOKED, fetch_add_now(scene.client, scene.attached, 0, 1, NULL));
    must_fail(EKEYREVOKED, gpurdma_attach(scene.client, scene.token, &region));
    assert_non_null(strstr(gpurdma_last_error(), "new token"));
    expect_no_harm(&scene);
    must(put_now(&scene, survivor, 0, scene.size));
    buffer_expect_all(scene.far, NEAR_SEED);
    buffer_release(scene.far);
    must_fail(EKEYREVOKED, get_now(&scene, survivor, 0, 8));
}

static void one_token_grants_an_ordered_set(const void *setting)
{
    enum { COUNT = 40 };
    struct scene scene = scene_new(setting, 64 * KIB);
    struct buffer *members[COUNT];
    gpurdma_region *own[COUNT], *attached[COUNT];
    char token[GPURDMA_TOKEN_MAX];
    for (size_t i = 0; i < COUNT; i++) {
        members[i] = buffer_new(scene.owner, i % 3 ? MEMORY_SHARED : MEMORY_MALLOC, 1000 + 100 * i, 0);
        own[i] = members[i]->region;
    }
    must(gpurdma_share_set(own, COUNT, READ_WRITE, token));
    assert_int_equal(gpurdma_token_regions(token), COUNT);
    must(gpurdma_attach_set(scene.client, token, 0, attached, COUNT));
    for (size_t i = 0; i < COUNT; i++) {
        must(copy_now(scene.client, attached[i], 0, scene.near->region, i, members[i]->size, NULL));
        must_fail(ERANGE, put_now(&scene, attached[i], 1, members[i]->size));
    }
    must(gpurdma_revoke(own[17], token));
    for (size_t i = 0; i < COUNT; i++) {
        must_fail(EKEYREVOKED, put_now(&scene, attached[i], 0, 100));
        buffer_expect(members[i], 0, members[i]->size, NEAR_SEED, i);
    }
}

static uint64_t open_lease(gpurdma_client *owner)
{
    uint64_t lease;
    must(gpurdma_lease_open(owner, &lease));
    return lease;
}

static void close_lease(gpurdma_client *owner, uint64_t lease)
{
    gpurdma_request request;
    must(gpurdma_lease_close(owner, lease, NULL, &request));
    must(result_of(owner, request));
}

static void closed_lease_stops_only_its_own_copies(const void *setting)
{
    struct scene scene = scene_new(setting, 600 * KIB);
    gpurdma_region *second_token = buffer_attach(scene.client, scene.far, READ_WRITE);
    uint64_t closing = open_lease(scene.owner), staying = open_lease(scene.owner);
    uint64_t anothers = open_lease(client_open(scene.far_daemon));
    must(result_of(scene.client, scene_put(&scene, OPTS(.lease = closing))));
    buffer_expect_all(scene.far, NEAR_SEED);
    close_lease(scene.owner, closing);
    buffer_fill(scene.far, FAR_SEED);
    const uint64_t refused[] = {closing, anothers, ~staying};
    for (size_t i = 0; i < ARRAY_SIZE(refused); i++) {
        const struct gpurdma_copy_opts *opts = OPTS(.lease = refused[i]);
        gpurdma_request request;
        must_fail(ESTALE, result_of(scene.client, scene_put(&scene, opts)));
        must_fail(ESTALE, copy_now(scene.client, scene.near->region, 0, second_token, 0, scene.size, opts));
        must(gpurdma_fetch_add(scene.attached, 0, 1, NULL, opts, &request));
        must_fail(ESTALE, result_of(scene.client, request));
    }
    expect_no_harm(&scene);
    must(result_of(scene.client, scene_put(&scene, OPTS(.lease = staying))));
    buffer_expect_all(scene.far, NEAR_SEED);
}

static void lease_closes_in_mid_copy_while_others_go_on(const void *setting)
{
    struct scene scene = scene_new(setting, 16 * MIB);
    struct buffer *other = buffer_new(scene.owner, scene.far->kind, scene.size, 0);
    gpurdma_region *other_attached = buffer_attach(scene.client, other, GPURDMA_WRITE);
    uint64_t lease = open_lease(scene.owner);
    gpurdma_request leased = scene_stalled(&scene, false, OPTS(.lease = lease));
    gpurdma_request plain = copy_start(other_attached, 0, scene.near->region, 0, scene.size, NULL);
    close_lease(scene.owner, lease);
    buffer_fill(scene.far, NEW_SEED);
    relay_stall(scene.relay, false);
    must_fail(ESTALE, result_of(scene.client, leased));
    must(result_of(scene.client, plain));
    buffer_expect_all(other, NEAR_SEED);
    buffer_expect_all(scene.far, NEW_SEED);
}

static gpurdma_request watch(gpurdma_region *region)
{
    gpurdma_request request;
    must(gpurdma_watch(region, NULL, &request));
    return request;
}

static void watch_ends_with_the_reason(const void *setting)
{
    struct scene scene = scene_new(setting, 4 * KIB);
    struct owner *dying = owner_start(scene.far_daemon, MEMORY_SHARED, KIB, 1);
    gpurdma_region *orphan = attach(scene.client, dying->token);
    gpurdma_request on_death = watch(orphan), on_revoke = watch(scene.attached),
                    unwanted = watch(scene.attached);
    must(gpurdma_cancel(scene.client, unwanted));
    must_fail(ECANCELED, result_of(scene.client, unwanted));
    expect_running(scene.client, on_death);
    owner_kill(dying);
    must_fail(EOWNERDEAD, result_of(scene.client, on_death));
    must_fail(EOWNERDEAD, result_of(scene.client, watch(orphan)));
    must_fail(EOWNERDEAD, put_now(&scene, orphan, 0, 8));
    must_fail(EINPROGRESS, gpurdma_wait(scene.client, on_revoke, 0));
    must(gpurdma_revoke(scene.far->region, scene.token));
    must_fail(EKEYREVOKED, result_of(scene.client, on_revoke));
    expect_no_harm(&scene);
}

static void cancel_and_deadline_end_a_wait_for_a_stopped_owner(const void *setting)
{
    struct scene scene = scene_new(setting, 2 * MIB);
    struct owner *stopped = owner_start(scene.far_daemon, MEMORY_MALLOC, scene.size, NEW_SEED);
    gpurdma_region *attached = attach(scene.client, stopped->token);
    freeze(stopped->pid);
    uint64_t began = clock_now();
    gpurdma_request timed = copy_start(scene.near->region, 0, attached, 0, MIB, OPTS(.timeout_ms = 300));
    gpurdma_request unwanted = copy_start(scene.near->region, MIB, attached, MIB, MIB, NULL);
    must_fail(ETIMEDOUT, result_of(scene.client, timed));
    assert_in_range(ms_since(began), 300, 300 + 500 + SLACK_MS);
    must(gpurdma_cancel(scene.client, unwanted));
    must_fail(ECANCELED, result_of(scene.client, unwanted));
    thaw(stopped->pid);
    must(copy_now(scene.client, buffer_new(scene.client, MEMORY_SHARED, MIB, 0)->region, 0, attached, 0, MIB,
                  OPTS(.timeout_ms = PATIENCE_MS)));
    expect_no_harm(&scene);
}

static void cancel_and_deadline_end_a_wait_for_a_frozen_peer(const void *setting)
{
    struct scene scene = scene_new(setting, 24 * MIB);
    struct buffer *word = buffer_new(scene.owner, MEMORY_SHARED, 8, 0);
    gpurdma_region *far_word = buffer_attach(scene.client, word, READ_WRITE);
    freeze(scene.far_daemon->pid);
    uint64_t began = clock_now();
    gpurdma_request timed = scene_put(&scene, OPTS(.timeout_ms = 300, .signal_region = far_word,
                                                   .signal = GPURDMA_SIGNAL_SET, .signal_value = 1));
    gpurdma_request unwanted = scene_put(&scene, NULL);
    struct gpurdma_completion late = completion_of(scene.client, timed);
    assert_in_range(ms_since(began), 300, 300 + 500 + SLACK_MS);
    assert_int_equal(late.status, -ETIMEDOUT);
    assert_int_equal(late.bytes, 0);
    assert_non_null(strstr(late.cause, "deadline"));
    must(gpurdma_cancel(scene.client, unwanted));
    struct gpurdma_completion cancelled = completion_of(scene.client, unwanted);
    must_fail(cancelled.flags & GPURDMA_OUTCOME_UNKNOWN ? EHOSTUNREACH : ECANCELED, cancelled.status);
    thaw(scene.far_daemon->pid);
    scene_expect_service(&scene);
    assert_int_equal(buffer_word(word, 0), 0);
}

static void abandoned_atomic_is_flagged_if_it_may_happen(void)
{
    struct scene scene = scene_new(&two_nodes, 4 * KIB);
    uint64_t first = buffer_word(scene.far, 0);
    gpurdma_request request;
    must(fetch_add_now(scene.client, scene.attached, 0, 0, NULL));
    freeze(scene.far_daemon->pid);
    must(gpurdma_fetch_add(scene.attached, 0, 1, NULL, OPTS(.timeout_ms = 200), &request));
    struct gpurdma_completion done = completion_of(scene.client, request);
    assert_int_equal(done.status, -ETIMEDOUT);
    thaw(scene.far_daemon->pid);
    must(fetch_add_now(scene.client, scene.attached, 0, 10, NULL));
    assert_in_range(buffer_word(scene.far, 0) - first, 10, done.flags & GPURDMA_OUTCOME_UNKNOWN ? 11 : 10);
}

/* The daemon finds the requests all at once, and so moves them as batches. */
static void cancelling_some_small_requests_spares_their_neighbours(const void *setting)
{
    enum { COUNT = 600, CELL = 32, EVERY = 97 };
    struct scene scene = scene_new(setting, COUNT * CELL);
    struct owner *stopped = owner_start(scene.far_daemon, MEMORY_MALLOC, scene.size, NEW_SEED);
    gpurdma_region *attached = attach(scene.client, stopped->token);
    gpurdma_request requests[COUNT];
    freeze(stopped->pid);
    freeze(scene.near_daemon->pid);
    for (size_t i = 0; i < COUNT; i++)
        requests[i] = copy_start(scene.near->region, i * CELL, attached, i * CELL, CELL, NULL);
    thaw(scene.near_daemon->pid);
    expect_running(scene.client, requests[0]);
    for (size_t i = 0; i < COUNT; i += EVERY)
        must(gpurdma_cancel(scene.client, requests[i]));
    for (size_t i = 0; i < COUNT; i += EVERY)
        must_fail(ECANCELED, result_of(scene.client, requests[i]));
    thaw(stopped->pid);
    for (size_t i = 0; i < COUNT; i++)
        if (i % EVERY)
            must(result_of(scene.client, requests[i]));
    for (size_t i = 0; i < COUNT; i++)
        buffer_expect(scene.near, i * CELL, CELL, i % EVERY ? NEW_SEED : NEAR_SEED, i * CELL);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(made_up_nodes_leave_room_for_other_clients),
        CASES_EVERYWHERE(bounds_hold_even_for_a_forged_size),
        CASES_EVERYWHERE(access_holds_even_for_forged_rights),
        CASES_SHARED(damaged_and_invented_tokens_are_refused),
        CASES_EVERYWHERE(revoking_ends_one_token_only),
        CASES_SHARED(one_token_grants_an_ordered_set),
        CASES_EVERYWHERE(closed_lease_stops_only_its_own_copies),
        CASE_IN(lease_closes_in_mid_copy_while_others_go_on, relayed),
        CASE_IN(lease_closes_in_mid_copy_while_others_go_on, relayed_staged),
        CASES_SHARED(watch_ends_with_the_reason),
        CASES_EVERYWHERE(cancel_and_deadline_end_a_wait_for_a_stopped_owner),
        CASE_IN(cancel_and_deadline_end_a_wait_for_a_frozen_peer, two_nodes),
        CASE_IN(cancel_and_deadline_end_a_wait_for_a_frozen_peer, two_nodes_staged),
        CASE(abandoned_atomic_is_flagged_if_it_may_happen),
        CASES_SHARED(cancelling_some_small_requests_spares_their_neighbours),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
