#include "client-lib/libfabric/cq.h"

static struct counter *counter_of(struct fid_cntr *fid)
{
    return container_of(fid, struct counter, fid);
}

void counter_count(struct counter *counter, int status)
{
    if (status)
        counter->failures++;
    else
        counter->successes++;
    bell_ring(&counter->bell);
}

static uint64_t read_value(struct counter *counter, const uint64_t *value)
{
    domain_progress(counter->domain);
    domain_lock(counter->domain);
    uint64_t read = *value;
    domain_unlock(counter->domain);
    return read;
}

static int change_value(struct counter *counter, uint64_t *value, bool adding, uint64_t operand)
{
    domain_lock(counter->domain);
    *value = adding ? *value + operand : operand;
    bell_ring(&counter->bell);
    domain_unlock(counter->domain);
    return 0;
}

static uint64_t counter_read(struct fid_cntr *fid)
{
    return read_value(counter_of(fid), &counter_of(fid)->successes);
}

static uint64_t counter_readerr(struct fid_cntr *fid)
{
    return read_value(counter_of(fid), &counter_of(fid)->failures);
}

static int counter_add(struct fid_cntr *fid, uint64_t value)
{
    return change_value(counter_of(fid), &counter_of(fid)->successes, true, value);
}

static int counter_set(struct fid_cntr *fid, uint64_t value)
{
    return change_value(counter_of(fid), &counter_of(fid)->successes, false, value);
}

static int counter_adderr(struct fid_cntr *fid, uint64_t value)
{
    return change_value(counter_of(fid), &counter_of(fid)->failures, true, value);
}

static int counter_seterr(struct fid_cntr *fid, uint64_t value)
{
    return change_value(counter_of(fid), &counter_of(fid)->failures, false, value);
}

struct awaited {
    const struct counter *counter;
    uint64_t threshold, failures;
    bool reached;
};

static bool is_reached_or_failed(void *argument)
{
    struct awaited *awaited = argument;
    awaited->reached = awaited->counter->successes >= awaited->threshold;
    return awaited->reached || awaited->counter->failures != awaited->failures;
}

static int counter_wait(struct fid_cntr *fid, uint64_t threshold, int timeout_ms)
{
    struct counter *counter = counter_of(fid);
    domain_lock(counter->domain);
    struct awaited awaited = {counter, threshold, counter->failures, false};
    domain_unlock(counter->domain);
    int status = domain_wait(counter->domain, &counter->bell, timeout_ms, is_reached_or_failed, &awaited);
    return status < 0 || awaited.reached ? status : -FI_EAVAIL;
}

static int counter_close(struct fid *fid)
{
    struct counter *counter = container_of(fid, struct counter, fid.fid);
    int status = domain_leave(counter->domain, &counter->users);
    if (status == 0)
        free(counter);
    return status;
}

int counter_open(struct fid_domain *domain, struct fi_cntr_attr *attr, struct fid_cntr **opened,
                 void *context)
{
    static struct fi_ops fid_ops = FID_OPS(counter_close, NOT_OFFERED, NOT_OFFERED);
    static struct fi_ops_cntr ops = {sizeof(ops), counter_read, counter_readerr, counter_add,
                                     counter_set, counter_wait, counter_adderr,  counter_seterr};
    if (attr && (attr->events != FI_CNTR_EVENTS_COMP || attr->flags ||
                 (attr->wait_obj > FI_WAIT_UNSPEC && attr->wait_obj != FI_WAIT_YIELD)))
        return refuse(-FI_ENOSYS, "a counter counts completions, without flags, and waits by FI_WAIT_UNSPEC");
    struct counter *counter = malloc(sizeof(*counter));
    if (!counter)
        return -FI_ENOMEM;
    *counter = (struct counter){.fid = {{FI_CLASS_CNTR, context, &fid_ops}, &ops},
                                .domain = container_of(domain, struct domain, fid)};
    list_init(&counter->bell);
    domain_join(counter->domain);
    *opened = &counter->fid;
    return 0;
}
