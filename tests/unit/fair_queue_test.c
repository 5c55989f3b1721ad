#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "daemon/base/fair_queue.h"

#define TURN (FAIR_QUEUE_PATIENCE + 1)

struct item {
    unsigned priority;
    struct list link;
};

static void push(struct fair_queue *queue, struct item *item)
{
    fair_queue_push(queue, item->priority, &item->link);
}

static struct item *pop(struct fair_queue *queue)
{
    return fair_queue_pop(queue, struct item, link);
}

static void the_highest_goes_first_and_equals_in_order(void **state)
{
    struct item items[] = {
        {.priority = 0}, {.priority = 1}, {.priority = 2}, {.priority = 1}, {.priority = 2}};
    static const size_t order[] = {2, 4, 1, 3, 0};
    struct fair_queue queue;
    (void)state;
    fair_queue_init(&queue);
    for (size_t i = 0; i < ARRAY_SIZE(items); i++)
        push(&queue, &items[i]);
    for (size_t i = 0; i < ARRAY_SIZE(order); i++) {
        assert_false(fair_queue_is_empty(&queue));
        assert_ptr_equal(pop(&queue), &items[order[i]]);
    }
    assert_true(fair_queue_is_empty(&queue));
    assert_null(pop(&queue));
}

static void entries_can_be_put_back_and_removed(void **state)
{
    struct item items[3] = {0};
    struct fair_queue queue;
    (void)state;
    fair_queue_init(&queue);
    for (size_t i = 0; i < ARRAY_SIZE(items); i++)
        push(&queue, &items[i]);
    fair_queue_put_back(&queue, 0, &pop(&queue)->link);
    list_remove(&items[1].link);
    assert_ptr_equal(pop(&queue), &items[0]);
    assert_ptr_equal(pop(&queue), &items[2]);
    assert_null(pop(&queue));
}

/* The priorities in the mask never run out of work. */
static void expect_turns(unsigned mask, unsigned bulk, unsigned normal, unsigned urgent)
{
    struct item items[PRIORITY_COUNT];
    unsigned turns[PRIORITY_COUNT] = {0};
    struct fair_queue queue;
    fair_queue_init(&queue);
    for (unsigned priority = 0; priority < PRIORITY_COUNT; priority++) {
        items[priority].priority = priority;
        if (mask >> priority & 1)
            push(&queue, &items[priority]);
    }
    for (unsigned i = 0; i < bulk + normal + urgent; i++) {
        struct item *item = pop(&queue);
        turns[item->priority]++;
        push(&queue, item);
    }
    assert_int_equal(turns[0], bulk);
    assert_int_equal(turns[1], normal);
    assert_int_equal(turns[2], urgent);
}

static void no_priority_starves(void **state)
{
    (void)state;
    expect_turns(3, 100, 100 * (TURN - 1), 0);
    expect_turns(5, 100, 0, 100 * (TURN - 1));
    expect_turns(6, 0, 100, 100 * (TURN - 1));
    expect_turns(7, 100, 100 * (TURN - 1), 100 * TURN * (TURN - 1));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_highest_goes_first_and_equals_in_order),
        cmocka_unit_test(entries_can_be_put_back_and_removed),
        cmocka_unit_test(no_priority_starves),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
