#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "daemon/node.h"

#define ALARMS 200

/* The model is each alarm's due time, or 0. */
struct rig {
    struct node node;
    unsigned short random[3];
    uint64_t latest; /* of the alarms that have fired */
    unsigned fired;
    bool meddling; /* an alarm that fires sets or clears another */
    struct alarm {
        struct timer timer;
        struct rig *rig;
        uint64_t due;
    } alarms[ALARMS];
};

static void change_one(struct rig *rig)
{
    struct alarm *alarm = &rig->alarms[nrand48(rig->random) % ALARMS];
    alarm->due = nrand48(rig->random) % 4 ? rig->node.now + 1 + nrand48(rig->random) % 300 : 0;
    if (alarm->due)
        timer_set(&rig->node, &alarm->timer, alarm->due);
    else
        timer_clear(&rig->node, &alarm->timer);
}

static void ring(struct timer *timer)
{
    struct alarm *alarm = container_of(timer, struct alarm, timer);
    struct rig *rig = alarm->rig;
    assert_in_range(alarm->due, MAX(rig->latest, 1), rig->node.now);
    rig->latest = alarm->due;
    rig->fired++;
    alarm->due = 0;
    if (rig->meddling)
        change_one(rig);
}

static void expect_as_modelled(const struct rig *rig)
{
    uint64_t earliest = UINT64_MAX;
    for (size_t i = 0; i < ALARMS; i++) {
        const struct alarm *alarm = &rig->alarms[i];
        assert_int_equal(timer_is_set(&alarm->timer), alarm->due != 0);
        earliest = MIN(earliest, alarm->due ?: UINT64_MAX);
    }
    assert_true(earliest > rig->node.now);
    assert_int_equal(rig->node.engine.timers.least ? rig->node.engine.timers.least->key : UINT64_MAX,
                     earliest);
}

static void run_against_the_model(bool meddling)
{
    struct rig rig = {.random = {1, 2, 3}, .meddling = meddling};
    for (size_t i = 0; i < ALARMS; i++)
        rig.alarms[i] = (struct alarm){.timer.fire = ring, .rig = &rig};
    for (unsigned step = 0; step < 20000; step++) {
        change_one(&rig);
        if (step % 8 == 0) {
            rig.node.now += nrand48(rig.random) % 20;
            timers_fire_due(&rig.node);
        }
        expect_as_modelled(&rig);
    }
    assert_true(rig.fired > 1000);
}

static void timers_fire_once_in_order_and_never_early(void **state)
{
    (void)state;
    run_against_the_model(false);
}

static void a_firing_timer_may_set_and_clear_any(void **state)
{
    (void)state;
    run_against_the_model(true);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(timers_fire_once_in_order_and_never_early),
        cmocka_unit_test(a_firing_timer_may_set_and_clear_any),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
