/* Makes soft-RoCE as strict as hardware. It is preloaded, so its state is the process's. */
#ifndef TESTS_VM_SHIM_SHIM_H
#define TESTS_VM_SHIM_SHIM_H

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define REAL(name, version) ((__typeof__(&(name)))dlvsym(RTLD_NEXT, #name, version))

/* Guards the lists of regions and queue pairs, and all that is in them. */
extern pthread_mutex_t shim_lock;
/* The provider's own operations, before the shim took their place. */
extern struct ibv_context_ops provider;

struct region {
    struct ibv_mr *mr;
    uint64_t iova;
    unsigned access;
    void *dmabuf_view; /* NULL for host memory */
    struct region *next;
};

/* A slot stays taken until its own completion, or a later one of its queue, has been polled. */
struct queue {
    struct ibv_cq *cq;
    uint64_t *caller_ids;
    uint64_t posted, freed;
    uint32_t depth, max_sge;
};

/* RDMA READs into GPU memory, the first of them at first_read, that no flush follows yet. */
struct unflushed {
    const struct region *region;
    uint64_t first_read;
    struct unflushed *next;
};

struct pair {
    struct ibv_qp *qp;
    uint32_t serial, max_inline;
    uint64_t max_message, break_after;
    pid_t creator;
    const struct rdma_cm_id *id;
    bool broken, reset, overrun_reported;
    struct queue send, receive;
    struct unflushed *unflushed;
    struct {
        uint64_t chains, writes, reads, writes_without_read, completions_before_flush;
        uint64_t rail_thread_bytes, rail_thread_completions;
    } count;
    struct pair *next;
};

/* report.c */
__attribute__((format(printf, 1, 2))) void violation(const char *format, ...);
void report_counters(const struct pair *pair);
void *must_allocate(size_t count, size_t size);

/* device.c: the environment variable's value where it is set and lower than ceiling. */
uint64_t lowered(const char *variable, uint64_t ceiling);

/* region.c */
const struct region *region_of_key(const struct ibv_pd *pd, uint32_t lkey);
bool is_dmabuf_address(uint64_t address);

/* pair.c */
extern struct pair *pairs;
struct pair *pair_of(const struct ibv_qp *qp);

/* post.c */
int shim_post_send(struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr **bad);
int shim_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *chain, struct ibv_recv_wr **bad);
int shim_poll_cq(struct ibv_cq *cq, int capacity, struct ibv_wc *completions);

/* teardown.c */
bool on_rail_thread(void);
void check_slow_call(const char *call);
void wait_as_on_a_dead_port(const char *call);

/* flush.c */
void flush_note_post(struct pair *pair, const struct ibv_send_wr *request, uint64_t position);
void flush_note_completion(struct pair *pair);
/* Reports the flushes still owed to region, or to any if it is NULL, and forgets them. */
void flush_settle(struct pair *pair, const struct region *region);

#endif
