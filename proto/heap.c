#include "proto/heap.h"

/* Both are roots. */
static struct heap_node *meld(struct heap_node *a, struct heap_node *b)
{
    if (!a || !b)
        return a ? a : b;
    struct heap_node *first = b->key < a->key ? b : a;
    struct heap_node *second = first == a ? b : a;
    second->prev = first;
    second->sibling = first->child;
    if (first->child)
        first->child->prev = second;
    first->child = second;
    return first;
}

static struct heap_node *take_first(struct heap_node **siblings)
{
    struct heap_node *first = *siblings;
    if (first) {
        *siblings = first->sibling;
        first->sibling = first->prev = NULL;
    }
    return first;
}

static struct heap_node *meld_siblings(struct heap_node *siblings)
{
    struct heap_node *pairs = NULL;
    while (siblings) {
        struct heap_node *a = take_first(&siblings);
        struct heap_node *pair = meld(a, take_first(&siblings));
        pair->sibling = pairs;
        pairs = pair;
    }
    struct heap_node *root = NULL;
    while (pairs)
        root = meld(root, take_first(&pairs));
    return root;
}

void heap_remove(struct heap *heap, struct heap_node *node)
{
    if (!node->inserted)
        return;
    if (node == heap->least) {
        heap->least = NULL;
    } else {
        *(node->prev->child == node ? &node->prev->child : &node->prev->sibling) = node->sibling;
        if (node->sibling)
            node->sibling->prev = node->prev;
    }
    heap->least = meld(heap->least, meld_siblings(node->child));
    node->child = node->sibling = node->prev = NULL;
    node->inserted = false;
}

void heap_insert(struct heap *heap, struct heap_node *node, uint64_t key)
{
    heap_remove(heap, node);
    node->key = key;
    node->inserted = true;
    heap->least = meld(heap->least, node);
}

struct heap_node *heap_take_up_to(struct heap *heap, uint64_t limit)
{
    struct heap_node *least = heap->least;
    if (!least || least->key > limit)
        return NULL;
    heap_remove(heap, least);
    return least;
}
