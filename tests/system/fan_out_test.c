/* One source to many destinations, through their daemons' staging. */
#include "tests/support/fan.h"
#include "tests/support/support.h"

#define SIZE (5 * MIB + 4099)
#define LONG_SIZE (16 * MIB) /* more than a chain has under way */
#define NODES 3
#define LAST (NODES - 1)

static struct fan *chain_new(size_t size, bool wires)
{
    struct fan *fan = fan_new((struct fan_setting){.nodes = NODES, .size = size, .wires = wires});
    fan_add_to_each_node(fan, MEMORY_SHARED);
    return fan;
}

/* A relay that is kept waiting for a second is bypassed, which a crowded machine can bring about. So the copy
 * is made again until that has not happened, and then the counts are exact. */
static void expect_sent_once(struct fan *fan, size_t relays, void (*copy)(struct fan *fan))
{
    static const char *const names[] = {"tcp_bytes_sent", "relayed_bytes", "relay_bypasses"};
    uint64_t counts[1 + FAN_NODES_MAX][ARRAY_SIZE(names)] = {0},
                        before[1 + FAN_NODES_MAX][ARRAY_SIZE(names)] = {0};
    for (uint64_t bypasses = 1, attempt = 0; bypasses; attempt++) {
        require(attempt < 3);
        copy(fan);
        bypasses = 0;
        for (size_t i = 0; i <= fan->node_count; i++) {
            json_t *counters =
                json_at(daemon_report(i ? fan->nodes[i - 1].daemon : fan->home, "status"), "counters");
            for (size_t j = 0; j < ARRAY_SIZE(names); j++) {
                counts[i][j] = json_number_at(counters, names[j]) - before[i][j];
                before[i][j] += counts[i][j];
            }
            bypasses += counts[i][2];
        }
    }
    for (size_t i = 0; i <= fan->node_count; i++) {
        assert_int_equal(counts[i][0], i < fan->node_count ? fan->source->size : 0);
        assert_int_equal(counts[i][1], i && i <= relays ? fan->source->size : 0);
    }
}

static void copy_whole(struct fan *fan)
{
    fan_start(fan);
    fan_expect_all_arrive(fan);
}

static void each_node_sends_the_bytes_once(void)
{
    expect_sent_once(chain_new(SIZE, false), NODES - 1, copy_whole);
}

static void two_on_one_node_share_the_bytes(void)
{
    struct fan *fan = fan_new((struct fan_setting){.nodes = 1, .size = SIZE});
    fan_add_to_each_node(fan, MEMORY_SHARED);
    fan_add_to_each_node(fan, MEMORY_MALLOC);
    expect_sent_once(fan, 1, copy_whole);
}

static void six_of_mixed_kinds(const void *argument)
{
    const enum memory *kinds = argument; /* the source's, and that of some destinations */
    if (kinds[1] == MEMORY_GPU && gpu_problem())
        skip_because(gpu_problem());
    struct fan *fan = fan_new((struct fan_setting){.nodes = NODES, .size = SIZE, .source = kinds[0]});
    fan_add(fan, fan->home, kinds[1]);
    fan_add(fan, fan->nodes[2].daemon, kinds[1]);
    fan_add(fan, fan->nodes[0].daemon, MEMORY_SHARED);
    fan_add(fan, fan->nodes[1].daemon, MEMORY_MALLOC);
    fan_add(fan, fan->nodes[0].daemon, kinds[1]);
    fan_add(fan, fan->nodes[2].daemon, MEMORY_SHARED);
    expect_sent_once(fan, NODES, copy_whole);
}

enum { LAYERS = 5, PAGES = 96, PAGE = 8192 };

/* Scatters the source to each node's pages over several regions, in another order for each. */
static void copy_to_pages(struct fan *fan)
{
    struct buffer *layers[NODES][LAYERS];
    gpurdma_region *attached[NODES][LAYERS];
    uint64_t pages[NODES][PAGES];
    struct gpurdma_layout layouts[NODES];
    const struct gpurdma_layout *dsts[NODES];
    for (size_t i = 0; i < NODES; i++) {
        gpurdma_client *owner = client_open(fan->nodes[i].daemon);
        for (size_t layer = 0; layer < LAYERS; layer++) {
            layers[i][layer] =
                buffer_new(owner, layer % 2 ? MEMORY_MALLOC : MEMORY_SHARED, 2UL * PAGES * PAGE, FAR_SEED);
            attached[i][layer] = buffer_attach(fan->client, layers[i][layer], GPURDMA_WRITE);
        }
        random_offsets(pages[i], PAGES, PAGES, 2, i + 1);
        layouts[i] = (struct gpurdma_layout){.size = sizeof(layouts[i]),
                                             .kind = GPURDMA_LAYOUT_PAGES,
                                             .bytes = PAGE,
                                             .count = PAGES,
                                             .pages = pages[i],
                                             .page_stride = PAGE,
                                             .regions = attached[i],
                                             .region_count = LAYERS};
        dsts[i] = &layouts[i];
    }
    uint64_t size = fan->source->size, cut = size / 3 + 1;
    struct buffer *tail = buffer_new(fan->client, MEMORY_MALLOC, size, NEAR_SEED);
    struct gpurdma_piece pieces[] = {{fan->source->region, 0, cut}, {tail->region, cut, size - cut}};
    struct gpurdma_layout src = {
        .size = sizeof(src), .kind = GPURDMA_LAYOUT_PIECES, .count = 2, .pieces = pieces};
    must(gpurdma_fan_out(dsts, NODES, &src, NULL, fan->requests));
    for (size_t i = 0; i < NODES; i++) {
        must(result_of(fan->client, fan->requests[i]));
        for (size_t page = 0; page < (size_t)LAYERS * PAGES; page++) {
            uint64_t offset = pages[i][page % PAGES] * PAGE;
            buffer_expect(layers[i][page / PAGES], offset, PAGE, NEAR_SEED, page * PAGE);
            buffer_expect(layers[i][page / PAGES], offset + PAGE, PAGE, FAR_SEED, offset + PAGE);
        }
    }
}

static void layouts_over_many_regions(void)
{
    struct fan *fan = fan_new((struct fan_setting){.nodes = NODES, .size = (size_t)LAYERS * PAGES * PAGE});
    expect_sent_once(fan, NODES - 1, copy_to_pages);
}

static struct buffer *add_signal(struct fan *fan, size_t target, uint64_t value)
{
    struct buffer *word = buffer_new(fan->targets[target].buffer->client, MEMORY_SHARED, sizeof(uint64_t), 0);
    struct gpurdma_copy_opts *opts = &fan->targets[target].opts;
    opts->signal_region = buffer_attach(fan->client, word, GPURDMA_WRITE);
    opts->signal = GPURDMA_SIGNAL_ADD;
    opts->signal_value = value;
    return word;
}

static void each_has_its_own_signal_lease_and_context(void)
{
    struct fan *fan = chain_new(SIZE, false);
    fan_add(fan, fan->nodes[0].daemon, MEMORY_MALLOC);
    struct buffer *words[NODES + 1];
    for (size_t i = 0; i < ARRAY_SIZE(words); i++) {
        words[i] = add_signal(fan, i, i + 1);
        fan->targets[i].opts.context = words[i];
        must(gpurdma_lease_open(words[i]->client, &fan->targets[i].opts.lease));
    }
    for (size_t closed = 0; closed < NODES; closed++) {
        gpurdma_request closing;
        gpurdma_client *owner = words[closed]->client;
        must(gpurdma_lease_close(owner, fan->targets[closed].opts.lease, NULL, &closing));
        must(result_of(owner, closing));
        for (size_t i = 0; i < ARRAY_SIZE(words); i++)
            buffer_fill(fan->targets[i].buffer, FAR_SEED);
        fan_start(fan);
        must_fail(ESTALE, result_of(fan->client, fan->requests[closed]));
        for (size_t i = 0; i < ARRAY_SIZE(words); i++)
            if (i != closed)
                fan_expect_arrival(fan, i);
        buffer_expect_all(fan->targets[closed].buffer, FAR_SEED);
        must(gpurdma_lease_open(owner, &fan->targets[closed].opts.lease));
    }
    for (size_t i = 0; i < ARRAY_SIZE(words); i++)
        assert_int_equal(buffer_word(words[i], 0), (i + 1) * (i < NODES ? NODES - 1 : NODES));
}

/* The relays' owners overwrite what has come while the last node still lacks most of it, and again on their
 * signals. */
static void a_relay_never_reads_a_receivers_region(void)
{
    struct fan *fan = chain_new(4 * MIB, true);
    struct buffer *words[] = {add_signal(fan, 0, 1), add_signal(fan, 1, 1)};
    fan_start_stalled(fan, LAST);
    for (size_t i = 0; i < LAST; i++) {
        await_first_bytes(fan->targets[i].buffer, NEAR_SEED);
        buffer_fill(fan->targets[i].buffer, NEW_SEED);
    }
    relay_stall(fan->nodes[LAST].wire, false);
    for (size_t i = 0; i < LAST; i++) {
        wait_until(buffer_word(words[i], 0));
        buffer_fill(fan->targets[i].buffer, NEW_SEED);
    }
    fan_expect_arrival(fan, LAST);
    for (size_t i = 0; i < LAST; i++) {
        must(result_of(fan->client, fan->requests[i]));
        buffer_expect_all(fan->targets[i].buffer, NEW_SEED);
    }
}

static void expect_all_but(struct fan *fan, size_t failed)
{
    for (size_t i = 0; i < fan->count; i++)
        if (i != failed)
            fan_expect_arrival(fan, i);
}

static void one_is_revoked(const void *argument)
{
    size_t victim = *(const size_t *)argument;
    struct fan *fan = chain_new(LONG_SIZE, true);
    struct fan_target *target = &fan->targets[victim];
    size_t stalled = victim ? 0 : LAST;
    fan_start_stalled(fan, stalled);
    must(gpurdma_revoke(target->buffer->region, target->token));
    buffer_fill(target->buffer, NEW_SEED);
    relay_stall(fan->nodes[stalled].wire, false);
    must_fail(EKEYREVOKED, result_of(fan->client, fan->requests[victim]));
    expect_all_but(fan, victim);
    buffer_expect_all(target->buffer, NEW_SEED);
}

static void one_is_cancelled(const void *argument)
{
    size_t victim = *(const size_t *)argument;
    struct fan *fan = chain_new(LONG_SIZE, true);
    struct buffer *word = add_signal(fan, victim, 1);
    fan_start_stalled(fan, 0);
    must(gpurdma_cancel(fan->client, fan->requests[victim]));
    expect_unsettled(fan->client, fan->requests[victim]);
    relay_stall(fan->nodes[0].wire, false);
    expect_all_but(fan, victim);
    assert_int_equal(buffer_word(word, 0), 0);
}

static void one_is_detached(void)
{
    struct fan *fan = chain_new(LONG_SIZE, true);
    fan_start_stalled(fan, 0);
    must(gpurdma_release(fan->targets[0].attached));
    expect_unsettled(fan->client, fan->requests[0]);
    relay_stall(fan->nodes[0].wire, false);
    expect_all_but(fan, 0);
}

static void one_misses_its_deadline(void)
{
    struct fan *fan = chain_new(SIZE, true);
    fan->targets[1].opts.timeout_ms = 50;
    relay_stall(fan->nodes[0].wire, true);
    relay_stall(fan->nodes[1].wire, true);
    fan_start(fan);
    must_fail(ETIMEDOUT, result_of(fan->client, fan->requests[1]));
    relay_stall(fan->nodes[0].wire, false);
    relay_stall(fan->nodes[1].wire, false);
    expect_all_but(fan, 1);
}

static void a_stopped_owner_holds_up_only_its_own(const void *argument)
{
    struct fan *fan = chain_new(LONG_SIZE, false);
    struct owner *owner =
        owner_start(fan->nodes[*(const size_t *)argument].daemon, MEMORY_MALLOC, LONG_SIZE, FAR_SEED);
    fan_add_token(fan, owner->token);
    freeze(owner->pid);
    fan_start(fan);
    expect_all_but(fan, NODES);
    must_fail(EINPROGRESS, gpurdma_wait(fan->client, fan->requests[NODES], 0));
    thaw(owner->pid);
    fan_expect_arrival(fan, NODES);
    require(owner_holds(owner, 0, LONG_SIZE, NEAR_SEED, 0));
}

struct mishap {
    size_t node;
    bool frozen; /* else killed */
};

/* The last node's wire stalls first, so that the relays have chunks in hand. */
static void a_lost_relay_is_bypassed(const void *argument)
{
    const struct mishap *mishap = argument;
    struct fan *fan = fan_new((struct fan_setting){
        .nodes = NODES, .size = LONG_SIZE, .wires = true, .arguments = WORDS("--peer-timeout", "2500")});
    fan_add_to_each_node(fan, MEMORY_SHARED);
    struct daemon *lost = fan->nodes[mishap->node].daemon;
    fan_start_stalled(fan, LAST);
    if (mishap->frozen)
        freeze(lost->pid);
    else
        daemon_kill(lost);
    relay_stall(fan->nodes[LAST].wire, false);
    expect_all_but(fan, mishap->node);
    must_fail(EHOSTUNREACH, result_of(fan->client, fan->requests[mishap->node]));
    require(daemon_counter(mishap->node ? fan->nodes[0].daemon : fan->home, "relay_bypasses") > 0);

    buffer_fill(fan->targets[LAST].buffer, NEW_SEED);
    if (mishap->frozen) {
        thaw(lost->pid);
        wait_until(daemon_number(lost, "staging.in_use_bytes") == 0);
    }
    sleep_ms(A_WHILE_MS);
    buffer_expect_all(fan->targets[LAST].buffer, NEW_SEED);
}

/* The relay gives up on a node that is silent for a while. What it had sent may yet land there, so that
 * node's request must not succeed before its daemon has swept it, while the others do. */
static void bytes_that_may_still_land_are_swept(void)
{
    struct fan *fan = fan_new((struct fan_setting){
        .nodes = NODES, .size = LONG_SIZE, .wires = true, .arguments = WORDS("--peer-timeout", "600s")});
    fan_add_to_each_node(fan, MEMORY_SHARED);
    fan_start_stalled(fan, LAST);
    expect_all_but(fan, LAST);
    require(daemon_counter(fan->home, "relay_bypasses") > 0);
    must_fail(EINPROGRESS, gpurdma_wait(fan->client, fan->requests[LAST], 0));
    relay_stall(fan->nodes[LAST].wire, false);
    fan_expect_arrival(fan, LAST);
    require(daemon_counter(fan->nodes[LAST].daemon, "sweeps") > 0);
}

/* NODES stands for the source's daemon. */
static void a_clean_restart_fails_none(const void *argument)
{
    size_t node = *(const size_t *)argument;
    struct fan *fan = chain_new(LONG_SIZE, true);
    struct buffer *words[NODES];
    for (size_t i = 0; i < NODES; i++)
        words[i] = add_signal(fan, i, 1);
    struct daemon *daemon = node == NODES ? fan->home : fan->nodes[node].daemon;
    fan_start_stalled(fan, LAST);
    process_signal(daemon->process, SIGTERM);
    relay_stall(fan->nodes[LAST].wire, false);
    assert_int_equal(process_wait(daemon->process), 0);
    daemon_start_again(daemon);
    fan_expect_all_arrive(fan);
    for (size_t i = 0; i < NODES; i++)
        assert_int_equal(buffer_word(words[i], 0), 1);
}

static void broken_connections_fail_none(void)
{
    struct fan *fan = chain_new(LONG_SIZE, true);
    fan_start_stalled(fan, LAST);
    for (size_t i = 0; i < NODES; i++)
        require(relay_cut(fan->nodes[i].wire) > 0);
    relay_stall(fan->nodes[LAST].wire, false);
    fan_expect_all_arrive(fan);
}

static void opposite_fan_outs_with_tiny_pools(const void *argument)
{
    enum memory kind = *(const enum memory *)argument;
    if (kind == MEMORY_GPU && gpu_problem())
        skip_because(gpu_problem());
    struct fan *first =
        fan_new((struct fan_setting){.nodes = NODES,
                                     .size = SIZE,
                                     .arguments = WORDS("--peer-timeout", "40000", "--staging-bytes", "2M")});
    struct daemon *daemons[] = {first->home, first->nodes[0].daemon, first->nodes[1].daemon,
                                first->nodes[2].daemon};
    struct fan fans[ARRAY_SIZE(daemons)] = {0};
    for (size_t i = 0; i < ARRAY_SIZE(fans); i++) {
        fans[i].client = client_open(daemons[i]);
        fans[i].source = buffer_new(fans[i].client, kind, SIZE, NEAR_SEED);
        for (size_t j = 1; j < ARRAY_SIZE(daemons); j++)
            fan_add(&fans[i], daemons[(i + j) % ARRAY_SIZE(daemons)], kind);
    }
    for (size_t i = 0; i < ARRAY_SIZE(fans); i++)
        fan_start(&fans[i]);
    for (size_t i = 0; i < ARRAY_SIZE(fans); i++)
        fan_expect_all_arrive(&fans[i]);
    for (size_t i = 0; i < ARRAY_SIZE(daemons); i++)
        wait_until(daemon_number(daemons[i], "staging.in_use_bytes") == 0);
}

int main(int argc, char **argv)
{
    static const enum memory staged[] = {MEMORY_MALLOC, MEMORY_MALLOC}, gpu[] = {MEMORY_GPU, MEMORY_GPU};
    static const size_t first = 0, middle = 1, last = LAST, source = NODES;
    static const struct mishap first_killed = {0, false}, first_frozen = {0, true}, middle_frozen = {1, true};
    const struct test_case cases[] = {
        CASE(each_node_sends_the_bytes_once),
        CASE(two_on_one_node_share_the_bytes),
        CASE_IN(six_of_mixed_kinds, staged),
        CASE_IN(six_of_mixed_kinds, gpu),
        CASE(layouts_over_many_regions),
        CASE(each_has_its_own_signal_lease_and_context),
        CASE(a_relay_never_reads_a_receivers_region),
        CASE_IN(one_is_revoked, first),
        CASE_IN(one_is_revoked, last),
        CASE_IN(one_is_cancelled, first),
        CASE(one_is_detached),
        CASE(one_misses_its_deadline),
        CASE_IN(a_stopped_owner_holds_up_only_its_own, first),
        CASE_IN(a_lost_relay_is_bypassed, first_killed),
        CASE_IN(a_lost_relay_is_bypassed, first_frozen),
        CASE_IN(a_lost_relay_is_bypassed, middle_frozen),
        CASE(bytes_that_may_still_land_are_swept),
        CASE_IN(a_clean_restart_fails_none, source),
        CASE_IN(a_clean_restart_fails_none, first),
        CASE_IN(a_clean_restart_fails_none, middle),
        CASE(broken_connections_fail_none),
        CASE_IN(opposite_fan_outs_with_tiny_pools, staged),
        CASE_IN(opposite_fan_outs_with_tiny_pools, gpu),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
