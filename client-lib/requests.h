/* A client's requests: the library's side of proto/ring.h. Everything here is under requests.lock. */
#pragma once

#include <gpurdma.h>

#include "client-lib/arena.h"
#include "proto/cause.h"
#include "proto/process_order.h"
#include "proto/ring.h"
#include "proto/spin.h"

#define INNER_QUEUE (RING_QUEUES - 1) /* of the requests that the library makes for itself */

enum slot_state { SLOT_FREE, SLOT_RUNNING, SLOT_DONE };

enum {
    SLOT_UNREPORTED = 1, /* the caller took no id: success frees the slot */
    SLOT_BLOCK = 2,      /* it holds `block` */
    SLOT_PREVIOUS = 4,   /* it holds `previous` */
    SLOT_CANCELLED = 8,
    SLOT_NO_BYTES = 16, /* it is no copy */
};

struct slot {
    uint64_t id;
    void *context;
    union {
        struct block *block;
        uint64_t *previous;
    };
    uint16_t next, prev; /* in its queue's list of finished requests */
    uint8_t state;
    uint8_t flags;
    uint8_t queue;
};

struct gpurdma_queue {
    gpurdma_client *client;
    uint32_t unretired;
    uint8_t index;
    bool used;
    bool locals_first;     /* under the progress lock */
    int read_fd, write_fd; /* -1 until gpurdma_queue_fd; the daemon has a copy of write_fd */
};

enum request_mode {
    REQUESTS_LIVE,
    REQUESTS_PARKED,  /* accepted, and kept for the next daemon */
    REQUESTS_REFUSED, /* there is no daemon, and no request runs */
};

/* The threads asleep on rings.completed. See requests_wake. */
struct sleepers {
    uint32_t round;
    uint32_t current, overdue; /* fell asleep in this round, and in earlier ones */
};

struct requests {
    struct yield_lock lock;
    enum request_mode mode;
    struct rings *rings;
    uint32_t submitted, reaped;
    uint32_t free_count;
    uint32_t self_freeing; /* running unreported requests that will end without anyone's help */
    uint32_t empty_looks;
    uint32_t fan_out; /* the number of the latest */
    int rings_fd;
    int doorbell; /* keeps its number across restarts, so it is used without the lock */
    struct sleepers sleepers;
    struct spin spin;
    struct arena arena;
    struct gpurdma_queue queues[RING_QUEUES];
    uint16_t free_slots[RING_SLOTS];             /* a stack, so that slots are reused while in the cache */
    struct slot slots[RING_SLOTS + RING_QUEUES]; /* the last are the heads of the queues' lists */
};

/* Without the lock. requests_free also undoes a failed requests_init. */
int requests_init(struct requests *requests, gpurdma_client *client);
void requests_free(struct requests *requests, bool forked);

/* Takes in what the daemon has completed. */
void requests_reap(struct requests *requests);
/* Ends a running request that no daemon has; follow with requests_wake. */
void requests_end(struct requests *requests, uint32_t index, enum cause cause, uint8_t flags);
/* Releases the lock, and wakes every waiting thread and the descriptor of every queue that has something. */
void requests_wake(struct requests *requests);
void queue_signal(const struct gpurdma_queue *queue);
/* Without the lock: empties a queue's descriptor. */
void queue_drain(int fd);
/* Asks for a byte at the queue's next completion, and tells whether one came before that. */
bool requests_arm_queue(struct requests *requests, unsigned queue);
/* Gives up the lock until the daemon completes something, requests_wake is called, or the time is up. */
void requests_sleep(struct requests *requests, uint64_t timeout);

/* Without the lock: a hint that spares it, and is right about this thread's own requests. */
static inline __attribute__((no_sanitize("thread"))) bool queue_may_have_requests(const gpurdma_queue *queue)
{
    return *(const volatile uint32_t *)&queue->unretired;
}

/* One thread's wait for completions. Set timeout_ms and zero the rest. */
struct patience {
    int timeout_ms;
    uint64_t began;
};

/* Gives up the lock for a while, and returns with it held; false once the time is up. */
bool requests_pause(struct requests *requests, struct patience *patience);

void requests_ring_doorbell(struct requests *requests);

/* Call after a sequentially consistent store, which the daemon looks at again after setting the flag. */
static inline void requests_rouse_daemon(struct requests *requests)
{
    if (unlikely(__atomic_load_n(&requests->rings->daemon_asleep, __ATOMIC_SEQ_CST)))
        requests_ring_doorbell(requests);
}

/* Puts an id in the ring, where the daemon finds it after requests_publish. */
static inline void requests_append(struct requests *requests, uint64_t id)
{
    requests->rings->submissions[requests->submitted++ % RING_SUBMISSIONS] = id;
}

/* Follow with requests_rouse_daemon, which needs no lock. */
static inline void requests_publish(struct requests *requests)
{
    process_order_release();
    __atomic_exchange_n(&requests->rings->submitted, requests->submitted, __ATOMIC_SEQ_CST);
}

static inline void requests_post(struct requests *requests, uint64_t id)
{
    requests_append(requests, id);
    requests_publish(requests);
}

/* The queue's oldest finished request, or RING_SLOTS or more if it has none. */
static inline uint32_t requests_first_done(const struct requests *requests, unsigned queue)
{
    return requests->slots[RING_SLOTS + queue].next;
}

static inline void requests_free_slot(struct requests *requests, uint32_t index)
{
    struct slot *slot = &requests->slots[index];
    slot->state = SLOT_FREE;
    requests->queues[slot->queue].unretired--;
    requests->free_slots[requests->free_count++] = (uint16_t)index;
}

/* An atomic's previous value goes to the caller as the request is retired. */
static inline void slot_give_previous(const struct slot *slot, const struct ring_result *result)
{
    if (unlikely(slot->flags & SLOT_PREVIOUS) && result->status == 0)
        *slot->previous = result->value;
}

/* Retires a finished request. Its ring entries stay valid until the lock is released. */
static inline void requests_retire(struct requests *requests, uint32_t index)
{
    struct slot *slot = &requests->slots[index];
    slot_give_previous(slot, &requests->rings->results[index]);
    requests->slots[slot->prev].next = slot->next;
    requests->slots[slot->next].prev = slot->prev;
    requests_free_slot(requests, index);
}
