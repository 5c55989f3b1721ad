#include "client-lib/libfabric/op.h"

#include "client-lib/libfabric/endpoint.h"

#define OPS_MAX (1U << 20)

struct op *op_new(struct endpoint *endpoint, enum direction direction, uint64_t flags, void *context,
                  void (*done)(struct op *, const struct gpurdma_completion *))
{
    struct domain *domain = endpoint->domain;
    struct op *op = list_pop(&domain->spare_ops, struct op, link);
    if (!op) {
        if (domain->op_count == OPS_MAX || !(op = malloc(sizeof(*op))))
            return NULL;
        domain->op_count++;
    }
    op->endpoint = endpoint;
    op->done = done;
    op->request = 0;
    op->direction = direction;
    op->reported = !(flags & NO_ENTRY) && direction != INTERNAL &&
                   ((flags & FI_COMPLETION) || !endpoint_side(endpoint, direction)->selective);
    op->injected = flags & NO_ENTRY;
    op->extra = NULL;
    op->recycle = NULL;
    op->entry = (struct fi_cq_tagged_entry){.op_context = context};
    op->source = FI_ADDR_NOTAVAIL;
    op->overflow = 0;
    endpoint->injections += op->injected;
    list_append(&endpoint->ops, &op->link);
    return op;
}

static void settle_injection(struct op *op)
{
    if (op->injected)
        op->endpoint->injections--;
    op->injected = false;
}

void op_free(struct domain *domain, struct op *op)
{
    settle_injection(op);
    if (op->extra)
        free(op->extra);
    list_remove(&op->link);
    list_append(domain->spare_ops.next, &op->link); /* the warmest is used first */
}

void ops_free_spare(struct domain *domain)
{
    for (struct op *op; (op = list_pop(&domain->spare_ops, struct op, link));)
        free(op);
}

int op_started(struct op *op, int status)
{
    if (likely(status == 0))
        return 0;
    op_free(op->endpoint->domain, op);
    return fabric_failure(status);
}

void op_end(struct op *op, int status, const char *cause)
{
    struct endpoint *endpoint = op->endpoint;
    struct cq *cq = endpoint_side(endpoint, op->direction)->cq;
    if (op->direction != INTERNAL && endpoint->counters[op->direction] && !endpoint->closing)
        counter_count(endpoint->counters[op->direction], status);
    if (!cq || endpoint->closing || !(op->reported || status)) {
        op_free(endpoint->domain, op);
        return;
    }
    settle_injection(op);
    op->status = status;
    op->cause = cause;
    cq_add(cq, op);
}

void op_done(struct op *op, const struct gpurdma_completion *completion)
{
    op_end(op, completion->status, completion->cause);
}
