/* Fetch-add and compare-swap. */
#include "client-lib/streams/streams.h"
#include "client-lib/submit.h"

struct atomic {
    enum atomic_kind kind;
    uint64_t offset, operand, expected;
};

struct later_atomic {
    struct atomic atomic;
    uint64_t *previous;
};

static int start_on_stream(const struct stream_call *call, const struct gpurdma_range *buffers,
                           const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    (void)buffers;
    const struct later_atomic *later = call->arguments;
    struct atomic atomic = later->atomic;
    if (atomic.kind == ATOMIC_ADD)
        return gpurdma_fetch_add(call->object, atomic.offset, atomic.operand, later->previous, opts, request);
    return gpurdma_compare_swap(call->object, atomic.offset, atomic.expected, atomic.operand, later->previous,
                                opts, request);
}

static int submit_atomic(gpurdma_region *region, struct atomic atomic, uint64_t *previous,
                         const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    struct submission submission;
    int status = region_check(region, "region");
    if (status == 0)
        status =
            submission_init(&submission, region->client, RING_ATOMIC, opts_on_stream(opts) ? NULL : opts);
    if (status == 0)
        status =
            submission_set_word(&submission, region, atomic.offset, ACCESS_READ | ACCESS_WRITE, "atomic's");
    if (status < 0)
        return status;
    if (previous && !request)
        return fail(-EINVAL, "without a request nothing tells when 'previous' is set; pass both, or neither");
    if (opts_on_stream(opts)) {
        struct later_atomic later = {atomic, previous};
        struct stream_call call = {
            .start = start_on_stream, .object = region, .arguments = &later, .argument_bytes = sizeof(later)};
        return call_on_stream(region->client, &call, opts, request);
    }
    submission.entry.word_kind = atomic.kind;
    submission.entry.word_operand = atomic.operand;
    submission.entry.word_expected = atomic.expected;
    submission.previous = previous;
    return submit(region->client, &submission, request);
}

int gpurdma_fetch_add(gpurdma_region *region, uint64_t offset, uint64_t addend, uint64_t *previous,
                      const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    return submit_atomic(region, (struct atomic){ATOMIC_ADD, offset, addend, 0}, previous, opts, request);
}

int gpurdma_compare_swap(gpurdma_region *region, uint64_t offset, uint64_t expected, uint64_t desired,
                         uint64_t *previous, const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    struct atomic atomic = {ATOMIC_COMPARE_SWAP, offset, desired, expected};
    return submit_atomic(region, atomic, previous, opts, request);
}
