/* The matching queues against a search in order. */
#include "client-lib/messages/match.h"

#include <stdlib.h>

#include "tests/support/cases.h"

#define ENTRIES 400

struct world {
    unsigned random;
    unsigned masks;
    bool of_receives;
    struct match_queue queue;
    struct match_entry entries[ENTRIES];
    uint64_t ages[ENTRIES]; /* 0 while not queued */
};

static uint64_t below(struct world *world, uint64_t limit)
{
    return (uint64_t)rand_r(&world->random) % limit;
}

static struct match_key random_key(struct world *world, bool receive)
{
    struct match_key key = {1 + below(world, 3), below(world, 256), UINT64_MAX, (uint8_t)below(world, 2)};
    if (receive) {
        key.peer = below(world, 4);
        key.mask = below(world, 50) ? ~below(world, world->masks) : 0;
    }
    return key;
}

static struct match_entry *oldest_match(struct world *world, const struct match_key *key)
{
    size_t oldest = ENTRIES;
    for (size_t i = 0; i < ENTRIES; i++) {
        const struct match_key *receive = world->of_receives ? &world->entries[i].key : key;
        const struct match_key *message = world->of_receives ? key : &world->entries[i].key;
        if (world->ages[i] && (receive->tag & receive->mask) == (message->tag & receive->mask) &&
            receive->topic == message->topic && (receive->peer == 0 || receive->peer == message->peer) &&
            (oldest == ENTRIES || world->ages[i] < world->ages[oldest]))
            oldest = i;
    }
    return oldest < ENTRIES ? &world->entries[oldest] : NULL;
}

static void drop(struct world *world, size_t index)
{
    if (world->ages[index])
        match_remove(&world->queue, &world->entries[index]);
    world->ages[index] = 0;
}

static void step(struct world *world, uint64_t now)
{
    size_t index = below(world, ENTRIES);
    bool growing = now / 4000 % 2 == 0;
    if (below(world, 100) < (growing ? 50 : 1) && !world->ages[index]) {
        world->entries[index].key = random_key(world, world->of_receives);
        world->ages[index] = now;
        match_append(&world->queue, &world->entries[index]);
    } else if (below(world, growing ? 20 : 2) == 0) {
        drop(world, index);
    } else {
        struct match_key key = random_key(world, !world->of_receives);
        struct match_entry *found =
            world->of_receives ? match_receive(&world->queue, &key) : match_message(&world->queue, &key);
        assert_ptr_equal(found, oldest_match(world, &key));
        if (found && below(world, 2))
            drop(world, (size_t)(found - world->entries));
    }
}

static void the_oldest_match_is_found(void **state)
{
    (void)state;
    const unsigned masks[] = {1, 3, 12, 200};
    for (unsigned round = 0; round < 2 * ARRAY_SIZE(masks); round++) {
        struct world *world = calloc(1, sizeof(*world));
        *world = (struct world){.random = round + 1, .masks = masks[round / 2], .of_receives = round % 2};
        match_init(&world->queue, round);
        for (uint64_t now = 1; now < 20000; now++)
            step(world, now);
        for (size_t i = 0; i < ENTRIES; i++)
            drop(world, i);
        assert_true(world->queue.count == 0 && !world->queue.buckets);
        free(world);
    }
}

/* Whatever has been hashed is never searched in order again. */
static void one_search_hashes_all_that_it_passes(void **state)
{
    (void)state;
    struct world *world = calloc(1, sizeof(*world));
    struct match_key absent = {0, ENTRIES, UINT32_MAX, 0};
    match_init(&world->queue, 1);
    for (size_t i = 0; i < ENTRIES; i++) {
        world->entries[i].key = (struct match_key){1, i, UINT64_MAX, 0};
        world->ages[i] = i + 1;
        match_append(&world->queue, &world->entries[i]);
    }
    assert_null(match_message(&world->queue, &absent));
    assert_int_equal(world->queue.views[1].nodes, ENTRIES);
    assert_ptr_equal(world->queue.views[1].passed, &world->entries[ENTRIES - 1].link);
    for (size_t i = 0; i < ENTRIES; i++)
        drop(world, i);
    free(world);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_oldest_match_is_found),
                                       cmocka_unit_test(one_search_hashes_all_that_it_passes)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
