/* An operation: first a request of the library's, then its own entry in a completion queue. */
#pragma once

#include "client-lib/libfabric/domain.h"

struct endpoint;

enum direction { SENDING, RECEIVING, READING, WRITING, DIRECTIONS, INTERNAL = DIRECTIONS };

/* Messages of one topic never match the receives of another. */
enum topic { TOPIC_UNTAGGED, TOPIC_TAGGED, TOPIC_SELF, TOPIC_QUESTION, TOPIC_ANSWER, TOPIC_NOTICE };

struct op {
    struct list link; /* in its endpoint, a completion queue, or the spare ones */
    struct endpoint *endpoint;
    void (*done)(struct op *op, const struct gpurdma_completion *completion);
    gpurdma_request request; /* 0 unless it runs */
    enum direction direction;
    bool reported, injected;
    void *extra; /* its own, for free() */
    /* Optional: once its entry has been read, it is used again rather than freed. */
    void (*recycle)(struct op *op);

    struct fi_cq_tagged_entry entry;
    fi_addr_t source;
    size_t overflow;
    int status; /* 0 or a negative error of the library's */
    const char *cause;
};

/* Returns NULL if there are too many. The flags are the call's. */
struct op *op_new(struct endpoint *endpoint, enum direction direction, uint64_t flags, void *context,
                  void (*done)(struct op *, const struct gpurdma_completion *));
void op_free(struct domain *domain, struct op *op);
void ops_free_spare(struct domain *domain);

static inline struct gpurdma_copy_opts op_opts(struct op *op, enum topic topic, gpurdma_queue *queue)
{
    return (struct gpurdma_copy_opts){
        .size = sizeof(struct gpurdma_copy_opts), .context = op, .queue = queue, .topic = topic};
}

/* Takes the status of the call that should have started it, and frees it after a failure. */
int op_started(struct op *op, int status);
/* Counts it, and reports or frees it. The cause must outlive the domain. */
void op_end(struct op *op, int status, const char *cause);
/* A `done` that does just that. */
void op_done(struct op *op, const struct gpurdma_completion *completion);
