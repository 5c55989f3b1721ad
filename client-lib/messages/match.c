#include "client-lib/messages/match.h"

#include <stdlib.h>

#include "proto/hash.h"

#define SHORT_QUEUE 8 /* is quicker to search than to hash */

struct bucket_key {
    uint64_t peer, tag;
    uint32_t topic, view;
};

struct match_bucket {
    struct bucket_key key;
    struct list nodes; /* oldest first */
    UT_hash_handle hh;
};

struct match_node {
    struct list link;
    struct match_entry *entry;
    struct match_bucket *bucket;
    struct match_node *next; /* of the same entry */
};

void match_init(struct match_queue *queue, uint64_t seed)
{
    /* View 0 has all of a topic in one bucket. It takes the receives for which no other view is left. */
    *queue = (struct match_queue){.seed = seed, .passed = &queue->entries, .view_count = 1};
    queue->views[0] = (struct match_view){.any_peer = true, .passed = &queue->entries};
    list_init(&queue->entries);
}

static struct match_entry *entry_at(struct list *link)
{
    return container_of(link, struct match_entry, link);
}

static uint64_t mix(uint64_t word)
{
    __uint128_t product = (__uint128_t)word * 0x9e3779b97f4a7c15U;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static struct bucket_key key_under(const struct match_queue *queue, unsigned view,
                                   const struct match_key *key)
{
    const struct match_view *under = &queue->views[view];
    return (struct bucket_key){under->any_peer ? 0 : key->peer, key->tag & under->mask, key->topic, view};
}

static unsigned hash_of(const struct match_queue *queue, const struct bucket_key *key)
{
    return (unsigned)mix(mix(mix(key->tag ^ queue->seed) ^ key->peer) ^ (key->topic << 8 | key->view));
}

static struct match_bucket *find_bucket(struct match_queue *queue, const struct bucket_key *key)
{
    struct match_bucket *bucket;
    unsigned hash = hash_of(queue, key);
    HASH_FIND_BYHASHVALUE(hh, queue->buckets, key, sizeof(*key), hash, bucket);
    return bucket;
}

static struct match_bucket *add_bucket(struct match_queue *queue, const struct bucket_key *key)
{
    struct match_bucket *bucket = malloc(sizeof(*bucket));
    if (!bucket)
        return NULL;
    bucket->key = *key;
    list_init(&bucket->nodes);
    unsigned hash = hash_of(queue, key);
    HASH_ADD_BYHASHVALUE(hh, queue->buckets, key, sizeof(*key), hash, bucket);
    if (bucket->hh.tbl)
        return bucket;
    free(bucket);
    return NULL;
}

static bool hash_entry(struct match_queue *queue, struct match_entry *entry, unsigned view)
{
    struct bucket_key key = key_under(queue, view, &entry->key);
    struct match_node *node = malloc(sizeof(*node));
    struct match_bucket *bucket = node ? find_bucket(queue, &key) ?: add_bucket(queue, &key) : NULL;
    if (!bucket) {
        free(node);
        return false;
    }
    *node = (struct match_node){.entry = entry, .bucket = bucket, .next = entry->nodes};
    list_append(&bucket->nodes, &node->link);
    entry->nodes = node;
    queue->views[view].nodes++;
    return true;
}

/* Takes the node out of its entry's chain, and frees it. */
static void drop_node(struct match_queue *queue, struct match_node **place)
{
    struct match_node *node = *place;
    struct match_bucket *bucket = node->bucket;
    struct match_view *view = &queue->views[bucket->key.view];
    if (view->passed == &node->entry->link)
        view->passed = view->passed->prev;
    view->nodes--;
    *place = node->next;
    list_remove(&node->link);
    free(node);
    if (list_empty(&bucket->nodes)) {
        HASH_DELETE(hh, queue->buckets, bucket); // NOLINT(clang-analyzer-core.NullDereference)
        free(bucket);
    }
}

void match_unhash(struct match_queue *queue, struct match_entry *entry)
{
    if (queue->passed == &entry->link)
        queue->passed = entry->link.prev;
    while (entry->nodes)
        drop_node(queue, &entry->nodes);
}

static int set_view(struct match_queue *queue, unsigned view, const struct match_key *receive)
{
    queue->views[view] =
        (struct match_view){.mask = receive->mask, .any_peer = !receive->peer, .passed = &queue->entries};
    queue->view_count = MAX(queue->view_count, view + 1);
    return (int)view;
}

/* The view of this receive's kind, or -1 if there is none and all are taken. */
static int view_for(struct match_queue *queue, const struct match_key *receive)
{
    unsigned unused = queue->view_count;
    for (unsigned i = 0; i < queue->view_count; i++) {
        const struct match_view *view = &queue->views[i];
        if (view->mask == receive->mask && view->any_peer == !receive->peer)
            return (int)i;
        if (i > 0 && !view->nodes)
            unused = MIN(unused, i);
    }
    return unused < MATCH_VIEWS ? set_view(queue, unused, receive) : -1;
}

static struct match_entry *oldest_hashed_receive(struct match_queue *receives, unsigned view,
                                                 const struct match_key *message)
{
    struct bucket_key key = key_under(receives, view, message);
    struct match_bucket *bucket = receives->views[view].nodes ? find_bucket(receives, &key) : NULL;
    if (bucket)
        list_for_each (struct match_node, node, &bucket->nodes, link)
            if (keys_match(&node->entry->key, message))
                return node->entry;
    return NULL;
}

struct match_entry *match_search_receives(struct match_queue *receives, const struct match_key *message)
{
    struct match_entry *oldest = NULL;
    for (unsigned view = 0; receives->buckets && view < receives->view_count; view++) {
        struct match_entry *entry = oldest_hashed_receive(receives, view, message);
        if (entry && (!oldest || entry->serial < oldest->serial))
            oldest = entry;
    }
    if (oldest)
        return oldest;
    bool hashing = receives->count > SHORT_QUEUE;
    for (struct list *link = receives->passed->next; link != &receives->entries; link = link->next) {
        struct match_entry *entry = entry_at(link);
        if (keys_match(&entry->key, message))
            return entry;
        if (!hashing)
            continue;
        int view = view_for(receives, &entry->key);
        hashing = hash_entry(receives, entry, view < 0 ? 0 : (unsigned)view);
        if (hashing)
            receives->passed = link;
    }
    return NULL;
}

static void empty_view(struct match_queue *messages, unsigned view)
{
    while (messages->views[view].nodes) {
        struct match_node **place = &entry_at(messages->views[view].passed)->nodes;
        while ((*place)->bucket->key.view != view)
            place = &(*place)->next;
        drop_node(messages, place);
    }
}

/* Masks that take turns must not keep hashing the queue anew, so a view stays until it has long been idle. */
static int take_idle_view(struct match_queue *messages, const struct match_key *receive)
{
    for (unsigned view = 1; view < MATCH_VIEWS; view++) {
        if (messages->searches - messages->views[view].used_at > 16 * (uint64_t)MATCH_VIEWS) {
            empty_view(messages, view);
            return set_view(messages, view, receive);
        }
    }
    return -1;
}

static struct match_entry *search_in_order(struct match_queue *messages, struct list *after,
                                           const struct match_key *receive)
{
    for (struct list *link = after->next; link != &messages->entries; link = link->next)
        if (keys_match(receive, &entry_at(link)->key))
            return entry_at(link);
    return NULL;
}

static struct match_entry *search_view(struct match_queue *messages, unsigned index,
                                       const struct match_key *receive)
{
    struct match_view *view = &messages->views[index];
    struct bucket_key key = key_under(messages, index, receive);
    struct match_bucket *bucket = find_bucket(messages, &key);
    view->used_at = messages->searches;
    if (bucket)
        return container_of(bucket->nodes.next, struct match_node, link)->entry;
    for (struct list *link; (link = view->passed->next) != &messages->entries; view->passed = link)
        if (keys_match(receive, &entry_at(link)->key) || !hash_entry(messages, entry_at(link), index))
            break;
    return search_in_order(messages, view->passed, receive);
}

struct match_entry *match_search_messages(struct match_queue *messages, const struct match_key *receive)
{
    if (messages->count <= SHORT_QUEUE)
        return search_in_order(messages, &messages->entries, receive);
    messages->searches++;
    int view = view_for(messages, receive);
    if (view < 0)
        view = take_idle_view(messages, receive);
    return view < 0 ? search_in_order(messages, &messages->entries, receive)
                    : search_view(messages, (unsigned)view, receive);
}
