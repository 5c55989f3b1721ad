#include "client-lib/requests.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client-lib/error.h"
#include "proto/process_order.h"
#include "proto/shm.h"

#define LOOKS_PER_YIELD 8
#define WAKES_BEFORE_NAPPING 8U
#define PREFETCHED_COMPLETIONS 12U

int requests_init(struct requests *requests, gpurdma_client *client)
{
    requests->rings_fd = requests->doorbell = -1;
    for (uint32_t i = 0; i < RING_SLOTS; i++)
        requests->free_slots[i] = (uint16_t)(RING_SLOTS - 1 - i);
    requests->free_count = RING_SLOTS;
    for (uint32_t i = 0; i < RING_QUEUES; i++) {
        struct slot *head = &requests->slots[RING_SLOTS + i];
        head->next = head->prev = (uint16_t)(RING_SLOTS + i);
        requests->queues[i] = (struct gpurdma_queue){.client = client,
                                                     .index = (uint8_t)i,
                                                     .used = i == 0 || i == INNER_QUEUE,
                                                     .read_fd = -1,
                                                     .write_fd = -1};
    }

    int status = arena_init(&requests->arena);
    if (status < 0)
        return status;
    requests->rings_fd = shm_create("gpurdma-rings", sizeof(struct rings));
    if (requests->rings_fd < 0)
        return fail_system(-requests->rings_fd, "create the request rings");
    requests->rings = shm_map(requests->rings_fd, 0, sizeof(struct rings));
    return requests->rings ? 0 : fail_system(errno, "map the request rings");
}

void requests_free(struct requests *requests, bool forked)
{
    for (uint32_t i = 0; i < RING_SLOTS && requests->free_count < RING_SLOTS; i++)
        if (requests->slots[i].state == SLOT_RUNNING && (requests->slots[i].flags & SLOT_BLOCK))
            arena_give(&requests->arena, requests->slots[i].block);
    arena_free(&requests->arena, forked);
    for (uint32_t i = 0; i < RING_QUEUES; i++) {
        if (requests->queues[i].read_fd >= 0) {
            close(requests->queues[i].read_fd);
            close(requests->queues[i].write_fd);
        }
    }
    if (requests->rings && !forked)
        munmap(requests->rings, sizeof(struct rings));
    if (requests->rings_fd >= 0)
        close(requests->rings_fd);
    if (requests->doorbell >= 0)
        close(requests->doorbell);
}

static inline void finish(struct requests *requests, uint32_t index)
{
    struct slot *slot = &requests->slots[index];
    if (unlikely(slot->flags & SLOT_BLOCK))
        arena_give(&requests->arena, slot->block);
    if (slot->flags & SLOT_UNREPORTED) {
        requests->self_freeing -= ring_plain_part(requests->rings, index)->op != RING_WATCH;
        if (requests->rings->results[index].status == 0) {
            requests_free_slot(requests, index);
            return;
        }
    }
    uint16_t head = (uint16_t)(RING_SLOTS + slot->queue);
    uint16_t last = requests->slots[head].prev;
    slot->state = SLOT_DONE;
    slot->next = head;
    slot->prev = last;
    requests->slots[last].next = (uint16_t)index;
    requests->slots[head].prev = (uint16_t)index;
}

void requests_reap(struct requests *requests)
{
    const struct rings *rings = requests->rings;
    /* Sequentially consistent, since it is also the second look after arming a queue. */
    uint32_t completed = __atomic_load_n(&rings->completed, __ATOMIC_SEQ_CST);
    process_order_acquire();
    for (uint32_t next = requests->reaped; next != completed; next++) {
        if (completed - next > PREFETCHED_COMPLETIONS) {
            uint64_t soon = rings->completions[(next + PREFETCHED_COMPLETIONS) % RING_SLOTS];
            __builtin_prefetch(&requests->slots[ring_slot(soon)], 1);
        }
        uint64_t id = rings->completions[next % RING_SLOTS];
        const struct slot *slot = &requests->slots[ring_slot(id)];
        if (likely(slot->id == id && slot->state == SLOT_RUNNING))
            finish(requests, ring_slot(id));
    }
    requests->reaped = completed;
}

void requests_end(struct requests *requests, uint32_t index, enum cause cause, uint8_t flags)
{
    uint64_t now = clock_now();
    if (cause && (ring_plain_part(requests->rings, index)->flags & RING_UNSETTLED)) {
        cause = cause_when_unknown(cause);
        flags |= RING_OUTCOME_UNKNOWN;
    }
    requests->rings->results[index] = (struct ring_result){
        .status = cause_status(cause), .cause = cause, .flags = flags, .started = now, .finished = now};
    finish(requests, index);
}

void queue_signal(const struct gpurdma_queue *queue)
{
    /* If the socket is full, it is readable already. */
    (void)send(queue->write_fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

void queue_drain(int fd)
{
    char bytes[64];
    while (recv(fd, bytes, sizeof(bytes), MSG_DONTWAIT) == (ssize_t)sizeof(bytes))
        continue;
}

bool requests_arm_queue(struct requests *requests, unsigned queue)
{
    __atomic_fetch_or(&requests->rings->armed_queues, 1ULL << queue, __ATOMIC_SEQ_CST);
    requests_reap(requests);
    return requests_first_done(requests, queue) < RING_SLOTS;
}

void requests_wake(struct requests *requests)
{
    for (unsigned i = 0; i < RING_QUEUES; i++)
        if (requests->queues[i].write_fd >= 0 && requests_first_done(requests, i) < RING_SLOTS)
            queue_signal(&requests->queues[i]);

    /* The futex word is the daemon's and has not changed, so a thread on its way to sleep can miss a wake-up.
     * Hence it is repeated until all those of this round are back. */
    struct sleepers *sleepers = &requests->sleepers;
    sleepers->overdue += sleepers->current;
    sleepers->current = 0;
    sleepers->round++;
    for (unsigned tries = 0; sleepers->overdue > 0; tries++) {
        yield_unlock(&requests->lock);
        futex_wake_all(&requests->rings->completed);
        if (tries < WAKES_BEFORE_NAPPING)
            sched_yield();
        else
            nanosleep(&(struct timespec){.tv_nsec = 20 * MICROSECOND}, NULL);
        yield_lock(&requests->lock);
    }
    yield_unlock(&requests->lock);
}

static void publish_sleepers(struct requests *requests)
{
    uint32_t count = requests->sleepers.current + requests->sleepers.overdue;
    /* Ordered before the kernel's look at `completed`. */
    __atomic_store_n(&requests->rings->sleepers, count, __ATOMIC_SEQ_CST);
}

void requests_sleep(struct requests *requests, uint64_t timeout)
{
    struct sleepers *sleepers = &requests->sleepers;
    uint32_t round = sleepers->round, seen = requests->reaped;
    sleepers->current++;
    publish_sleepers(requests);
    yield_unlock(&requests->lock);
    futex_wait(&requests->rings->completed, seen, timeout);
    yield_lock(&requests->lock);
    if (round == sleepers->round)
        sleepers->current--;
    else
        sleepers->overdue--;
    publish_sleepers(requests);
}

static void give_way(struct requests *requests)
{
    yield_unlock(&requests->lock);
    spin_yield(&requests->spin);
    yield_lock(&requests->lock);
}

bool requests_pause(struct requests *requests, struct patience *patience)
{
    if (patience->timeout_ms == 0) {
        /* A caller's polling loop must not starve a daemon on the same core. */
        if (++requests->empty_looks % LOOKS_PER_YIELD != 0 || patience->began)
            return false;
        patience->began = 1;
        give_way(requests);
        return true;
    }
    uint64_t now = clock_now();
    if (!patience->began)
        patience->began = now;
    uint64_t waited = now - patience->began;
    uint64_t limit = patience->timeout_ms < 0 ? UINT64_MAX : (uint64_t)patience->timeout_ms * MILLISECOND;
    if (waited >= limit)
        return false;
    if (waited < YIELD_TIME && spin_pays(&requests->spin, now))
        give_way(requests);
    else
        requests_sleep(requests, limit == UINT64_MAX ? limit : limit - waited);
    return true;
}

void requests_ring_doorbell(struct requests *requests)
{
    struct rings *rings = requests->rings;
    if (!__atomic_exchange_n(&rings->daemon_asleep, 0, __ATOMIC_SEQ_CST))
        return;
    __atomic_store_n(&rings->ringing, 1, __ATOMIC_RELAXED);
    eventfd_write(requests->doorbell, 1);
    __atomic_store_n(&rings->ringing, 0, __ATOMIC_RELAXED);
}
