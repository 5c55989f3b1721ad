/* An intrusive pairing heap, so that inserting cannot fail. Zeroed nodes and heaps are ready for use. */
#pragma once

#include "proto/basics.h"

struct heap_node {
    uint64_t key;
    bool inserted;
    struct heap_node *child, *sibling, *prev;
};

struct heap {
    struct heap_node *least;
};

/* Inserting a node again moves it. */
void heap_insert(struct heap *heap, struct heap_node *node, uint64_t key);
/* Harmless if it is not inserted. */
void heap_remove(struct heap *heap, struct heap_node *node);
/* Removes and returns the least node if its key is at most limit. */
struct heap_node *heap_take_up_to(struct heap *heap, uint64_t limit);
