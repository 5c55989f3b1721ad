/* Reads a queue's entries. Each is copied and checked; then it is carried out at once, if it is small and
 * stays within this node's shared memory, or joins its neighbours in a run. */
#include "daemon/device/set.h"

#define AT_ONCE_BYTES_MAX (16 * KIB)
#define MERGED_PIECE_MAX (32 * KIB)
#define MERGED_BYTES_MAX (256 * KIB) /* a notification among them waits for all */
#define BYTES_EACH_COST 256U         /* the budget counts entries, and this many bytes as one more */
#define RUN_COST 16
#define PREFETCHED_ENTRIES 16U
#define FROM_VALUES UINT32_MAX

/* The region that an entry has named last. Nothing closes while a queue is drained. */
struct reach {
    uint32_t index;
    struct region *region;
};

struct drain {
    struct device_queue *queue;
    struct node *node;
    int64_t budget;
    struct reach dst, src, word;

    /* Notifications join each other only within one run of data, which therefore begins before them. */
    struct run *data, *notice;
    uint32_t data_src; /* an index, or FROM_VALUES */
    uint32_t piece_count;
    struct run_piece pieces[BATCH_MAX];
};

static enum cause resolve(struct drain *drain, struct reach *reach, uint32_t index, unsigned access)
{
    const struct device_set *set = drain->queue->set;
    struct region *region;
    if (index >= set->region_count)
        return CAUSE_INVALID;
    const struct device_region *named = &set->regions[index];
    enum cause cause =
        named->lost ? named->lost : handle_resolve(drain->node, named->handle, access, &region);
    if (cause)
        return cause;
    if (region->gate.closed)
        return region->gate.closed;
    if (handle_bounds(named->handle).bytes)
        return CAUSE_RANGE;
    if (region->gpu && !(region->ways & (WAY_DIRECT | WAY_IPC)))
        return CAUSE_NO_PATH;
    *reach = (struct reach){index, region};
    return CAUSE_NONE;
}

/* CAUSE_RETRY leaves the entry in the queue: the region is being resolved. */
static inline enum cause reach_range(struct drain *drain, struct reach *reach, uint32_t index,
                                     unsigned access, uint64_t offset, uint64_t size)
{
    enum cause cause =
        likely(reach->region && reach->index == index) ? CAUSE_NONE : resolve(drain, reach, index, access);
    return cause ? cause : range_fits(offset, size, reach->region->size) ? CAUSE_NONE : CAUSE_RANGE;
}

static inline void close_runs(struct drain *drain)
{
    const struct device_set *set = drain->queue->set;
    drain->notice = NULL;
    if (likely(!drain->data))
        return;
    struct handle *src = drain->data_src == FROM_VALUES ? set->memory : set->regions[drain->data_src].handle;
    run_copy(drain->data, src, drain->pieces, drain->piece_count);
    drain->data = NULL;
}

static bool can_join(const struct drain *drain, const struct device_entry *entry, uint32_t src)
{
    const struct device_queue *queue = drain->queue;
    if (!drain->data || drain->data->dst != entry->header.dst || drain->data_src != src ||
        entry->size > MERGED_PIECE_MAX || drain->piece_count == BATCH_MAX ||
        drain->pieces[drain->piece_count - 1].end > MERGED_BYTES_MAX - entry->size)
        return false;
    /* Values lie in their own slots' part of the memory, and so do not wrap around. */
    if (src == FROM_VALUES)
        return !((drain->data->first ^ queue->taken) & queue->set->depth);
    return drain->dst.region != drain->src.region;
}

static enum cause open_run(struct drain *drain, struct run **run, bool notifies, uint16_t dst)
{
    if (drain->queue->cause || !queue_has_room(drain->queue))
        return CAUSE_RETRY;
    drain->budget -= RUN_COST;
    return (*run = run_new(drain->queue, notifies, dst)) ? CAUSE_NONE : CAUSE_NO_MEMORY;
}

/* Returns where in the set's memory the value lies. */
static uint64_t pack_value(const struct drain *drain, const struct device_entry *entry, uint64_t position)
{
    const struct device_queue *queue = drain->queue;
    uint64_t at =
        queue->values + (drain->data->first & (queue->set->depth - 1)) * sizeof(uint64_t) + position;
    memcpy(queue->set->base + at, &entry->source, sizeof(uint64_t));
    return at;
}

static enum cause gather(struct drain *drain, const struct device_entry *entry, uint32_t src)
{
    if (!can_join(drain, entry, src)) {
        close_runs(drain);
        enum cause cause = open_run(drain, &drain->data, false, entry->header.dst);
        if (cause)
            return cause;
        drain->data_src = src;
        drain->piece_count = 0;
    }
    uint32_t count = drain->piece_count;
    uint64_t position = count ? drain->pieces[count - 1].end : 0;
    uint64_t length = position - (count > 1 ? drain->pieces[count - 2].end : 0);
    struct run_piece piece = {entry->target,
                              src == FROM_VALUES ? pack_value(drain, entry, position) : entry->source,
                              position + entry->size};
    if (count && piece.dst == drain->pieces[count - 1].dst + length &&
        piece.src == drain->pieces[count - 1].src + length)
        drain->pieces[count - 1].end = piece.end;
    else
        drain->pieces[drain->piece_count++] = piece;
    drain->data->end = drain->queue->taken + 1;
    return CAUSE_NONE;
}

static inline void copy_at_once(struct drain *drain, const struct device_entry *entry, const void *bytes)
{
    uint8_t *to = drain->dst.region->base + entry->target;
    close_runs(drain);
    if (likely(entry->size == sizeof(uint64_t)))
        memmove(to, bytes, sizeof(uint64_t));
    else
        memmove(to, bytes, entry->size);
    drain->node->counters.memcpy_bytes += entry->size;
    drain->queue->set->client->bytes += entry->size;
    drain->budget -= (int64_t)(entry->size / BYTES_EACH_COST);
}

static inline enum cause take_value(struct drain *drain, const struct device_entry *entry)
{
    if (unlikely(entry->size - 1 >= sizeof(uint64_t)))
        return CAUSE_INVALID;
    enum cause cause =
        reach_range(drain, &drain->dst, entry->header.dst, ACCESS_WRITE, entry->target, entry->size);
    if (unlikely(cause))
        return cause;
    if (!drain->dst.region->base)
        return gather(drain, entry, FROM_VALUES);
    copy_at_once(drain, entry, &entry->source);
    return CAUSE_NONE;
}

static enum cause take_copy(struct drain *drain, const struct device_entry *entry)
{
    if (!entry->size)
        return CAUSE_INVALID;
    enum cause cause = graver_cause(
        reach_range(drain, &drain->dst, entry->header.dst, ACCESS_WRITE, entry->target, entry->size),
        reach_range(drain, &drain->src, entry->header.src, ACCESS_READ, entry->source, entry->size));
    if (cause)
        return cause;
    const struct region *dst = drain->dst.region, *src = drain->src.region;
    if (dst == src && entry->target < entry->source + entry->size &&
        entry->source < entry->target + entry->size)
        return CAUSE_OVERLAP;
    if (!dst->base || !src->base || entry->size > AT_ONCE_BYTES_MAX)
        return gather(drain, entry, entry->header.src);
    copy_at_once(drain, entry, src->base + entry->source);
    return CAUSE_NONE;
}

static enum cause take_notification(struct drain *drain, const struct device_entry *entry)
{
    struct device_queue *queue = drain->queue;
    uint64_t offset = entry->target * sizeof(uint64_t);
    if (entry->source - 1 >= UINT32_MAX)
        return CAUSE_INVALID;
    if (entry->target > UINT64_MAX / sizeof(uint64_t))
        return CAUSE_RANGE;
    enum cause cause =
        reach_range(drain, &drain->word, entry->header.dst, ACCESS_WRITE, offset, sizeof(uint64_t));
    if (cause)
        return cause;
    const struct region *region = drain->word.region;
    if (!region_is_word(region, offset))
        return CAUSE_BAD_WORD;
    if (region->base && !queue->data_runs) {
        drain->notice = NULL;
        atomic_apply((uint64_t *)(region->base + offset), ATOMIC_ADD, entry->source, 0);
        drain->node->counters.atomics++;
        return CAUSE_NONE;
    }
    struct run *notice = drain->notice;
    if (!notice || notice->dst != entry->header.dst || notice->word != entry->target) {
        if ((cause = open_run(drain, &drain->notice, true, entry->header.dst)))
            return cause;
        notice = drain->notice;
    }
    notice->word = entry->target;
    notice->count += entry->source;
    notice->end = queue->taken + 1;
    return CAUSE_NONE;
}

static inline enum cause take(struct drain *drain, const struct device_entry *entry)
{
    if (unlikely(entry->header.reserved))
        return CAUSE_INVALID;
    switch (entry->header.op) {
    case DEVICE_PUT_VALUE:
        return take_value(drain, entry);
    case DEVICE_COPY:
        return take_copy(drain, entry);
    case DEVICE_NOTIFY:
        return take_notification(drain, entry);
    case DEVICE_DONE:
        return CAUSE_NONE;
    default:
        return CAUSE_INVALID;
    }
}

static inline bool read_entry(const struct device_queue *queue, struct device_entry *copy)
{
    struct device_entry *entry = queue_entry(queue, queue->taken);
    copy->header.word = __atomic_load_n(&entry->header.word, __ATOMIC_ACQUIRE);
    if (copy->header.tag != device_tag(queue->taken, queue->set->depth))
        return false;
    copy->target = __atomic_load_n(&entry->target, __ATOMIC_RELAXED);
    copy->source = __atomic_load_n(&entry->source, __ATOMIC_RELAXED);
    copy->size = __atomic_load_n(&entry->size, __ATOMIC_RELAXED);
    return true;
}

/* No honest poster is a whole lap ahead of the progress, and a run's values rely on that. */
static uint64_t last_allowed(const struct device_queue *queue)
{
    const struct run *run = list_first(&queue->runs, struct run, link);
    return (run ? run->first : queue->taken) + queue->set->depth - 1;
}

static __attribute__((noinline)) bool take_all(struct device_queue *queue, struct device_entry entry,
                                               int64_t *budget)
{
    struct client *client = queue->set->client;
    uint64_t first = queue->taken, last = last_allowed(queue);
    struct drain drain; /* its pieces are not worth zeroing */
    memset(&drain, 0, offsetof(struct drain, pieces));
    drain.queue = queue;
    drain.node = client->node;
    drain.budget = *budget;

    enum cause cause = CAUSE_NONE;
    while (queue->taken <= last && !(cause = take(&drain, &entry))) {
        queue->taken++;
        __builtin_prefetch(queue_entry(queue, queue->taken + PREFETCHED_ENTRIES));
        if (--drain.budget <= 0 || queue->cause || !read_entry(queue, &entry))
            break;
    }
    close_runs(&drain);
    if (cause && cause != CAUSE_RETRY)
        queue_fail(queue, queue->taken, cause);
    *budget = drain.budget;
    if (queue->taken == first && !queue->cause)
        return false;
    client->node->counters.device_entries += queue->taken - first;
    queue_advance(queue);
    return true;
}

bool queue_drain(struct device_queue *queue, int64_t *budget)
{
    struct device_entry entry;
    return !queue->cause && read_entry(queue, &entry) && take_all(queue, entry, budget);
}
