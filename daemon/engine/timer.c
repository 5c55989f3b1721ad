#include "daemon/node.h"

/* Both are roots. */
static struct timer *meld(struct timer *a, struct timer *b)
{
    if (!a || !b)
        return a ? a : b;
    struct timer *first = b->when < a->when ? b : a;
    struct timer *second = first == a ? b : a;
    second->prev = first;
    second->sibling = first->child;
    if (first->child)
        first->child->prev = second;
    first->child = second;
    return first;
}

static struct timer *take_first(struct timer **siblings)
{
    struct timer *first = *siblings;
    if (first) {
        *siblings = first->sibling;
        first->sibling = first->prev = NULL;
    }
    return first;
}

static struct timer *meld_siblings(struct timer *siblings)
{
    struct timer *pairs = NULL;
    while (siblings) {
        struct timer *a = take_first(&siblings);
        struct timer *pair = meld(a, take_first(&siblings));
        pair->sibling = pairs;
        pairs = pair;
    }
    struct timer *root = NULL;
    while (pairs)
        root = meld(root, take_first(&pairs));
    return root;
}

void timer_clear(struct node *node, struct timer *timer)
{
    if (!timer->place)
        return;
    struct timer **root = &node->engine.timers;
    if (timer == *root) {
        *root = NULL;
    } else {
        *(timer->prev->child == timer ? &timer->prev->child : &timer->prev->sibling) = timer->sibling;
        if (timer->sibling)
            timer->sibling->prev = timer->prev;
    }
    *root = meld(*root, meld_siblings(timer->child));
    timer->child = timer->sibling = timer->prev = NULL;
    timer->place = 0;
}

void timer_set(struct node *node, struct timer *timer, uint64_t when)
{
    timer_clear(node, timer);
    timer->when = when;
    timer->place = 1;
    node->engine.timers = meld(node->engine.timers, timer);
}

void timers_fire_due(struct node *node)
{
    for (struct timer *timer; (timer = node->engine.timers) && timer->when <= node->now;) {
        timer_clear(node, timer);
        timer->fire(timer);
    }
}
