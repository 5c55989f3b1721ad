/* Queues of receives and of messages, in which the oldest match is found in constant time.
 *
 * Entries are kept in order, and mostly the first one matches. Only those that a search has to pass over are
 * hashed, under a view: a mask, and whether the peer counts. */
#pragma once

#include "proto/list.h"

#define MATCH_VIEWS 16

/* A message has a peer and a full mask. A receive's peer is 0 for any. */
struct match_key {
    uint64_t peer, tag, mask;
    uint8_t topic;
};

struct match_entry {
    struct list link;
    struct match_key key;
    uint64_t serial;
    struct match_node *nodes;
};

struct match_view {
    uint64_t mask;
    bool any_peer;
    size_t nodes;
    struct list *passed; /* messages: the last entry that is hashed under this view, or the queue's head */
    uint64_t used_at;
};

struct match_queue {
    struct list entries;
    size_t count;
    uint64_t serial, searches, seed;
    struct list *passed; /* receives: the last entry that is hashed, or the head */
    struct match_bucket *buckets;
    unsigned view_count;
    struct match_view views[MATCH_VIEWS];
};

/* A queue holds nothing of its own once it is empty. */
void match_init(struct match_queue *queue, uint64_t seed);

static inline bool keys_match(const struct match_key *receive, const struct match_key *message)
{
    return ((receive->tag ^ message->tag) & receive->mask) == 0 && receive->topic == message->topic &&
           (!receive->peer || receive->peer == message->peer);
}

/* The entry's key is set. */
static inline void match_append(struct match_queue *queue, struct match_entry *entry)
{
    entry->serial = ++queue->serial;
    entry->nodes = NULL;
    queue->count++;
    list_append(&queue->entries, &entry->link);
}

void match_unhash(struct match_queue *queue, struct match_entry *entry);

static inline void match_remove(struct match_queue *queue, struct match_entry *entry)
{
    if (unlikely(entry->nodes))
        match_unhash(queue, entry);
    queue->count--;
    list_remove(&entry->link);
}

struct match_entry *match_search_receives(struct match_queue *receives, const struct match_key *message);
struct match_entry *match_search_messages(struct match_queue *messages, const struct match_key *receive);

/* These return the oldest entry that matches, or NULL. */
static inline struct match_entry *match_receive(struct match_queue *receives, const struct match_key *message)
{
    struct match_entry *first = list_first(&receives->entries, struct match_entry, link);
    return !first || keys_match(&first->key, message) ? first : match_search_receives(receives, message);
}

static inline struct match_entry *match_message(struct match_queue *messages, const struct match_key *receive)
{
    struct match_entry *first = list_first(&messages->entries, struct match_entry, link);
    return !first || keys_match(receive, &first->key) ? first : match_search_messages(messages, receive);
}
