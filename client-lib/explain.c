#include <string.h>

#include "client-lib/calls.h"
#include "client-lib/layout.h"
#include "client-lib/submit.h"

struct question {
    const gpurdma_region *dst, *src;
    Ctl__Explain body;
    char *answer;
};

static int ask(gpurdma_client *client, void *argument, bool online)
{
    (void)online;
    struct question *question = argument;
    if (region_lost(question->dst) || region_lost(question->src))
        return fail_lost(region_lost(question->dst) ? question->dst : question->src);
    Ctl__Call call = CALL_OF(EXPLAIN, explain, &question->body);
    struct message reply;
    int status = call_daemon(client, &call, NULL, 0, &reply);
    if (status != 0)
        return status;
    if (!*reply_body(&reply)->explanation)
        status = fail_bad_reply();
    else if (!(question->answer = strdup(reply_body(&reply)->explanation)))
        status = fail_memory();
    message_free(&reply);
    return status;
}

static void describe_copy(Ctl__Explain *body, const struct layout_summary *dst,
                          const struct layout_summary *src, const struct ring_request *entry)
{
    body->dst = dst->region->handle;
    body->src = src->region->handle;
    body->size = MIN(dst->region_bytes, src->region_bytes);
    body->copy_bytes = src->size;
    body->dst_piece_bytes = dst->piece_bytes;
    body->src_piece_bytes = src->piece_bytes;
    body->require_channels = entry->require_channels;
    body->avoid_channels = entry->avoid_channels;
    body->copy_flags = entry->copy_flags;
    body->chunk_bytes = entry->chunk_bytes;
}

int gpurdma_explain(const struct gpurdma_layout *dst, const struct gpurdma_layout *src,
                    const struct gpurdma_copy_opts *opts, unsigned flags, char **text)
{
    if (!text)
        return fail_null("text");
    if (flags & ~(unsigned)GPURDMA_EXPLAIN_JSON)
        return fail(-EINVAL, "the flags %#x are unknown; pass 0 or GPURDMA_EXPLAIN_JSON", flags);
    struct layout_summary to, from;
    struct submission submission;
    int status = layouts_summarize(dst, src, &to, &from);
    if (status == 0)
        status = submission_init(&submission, from.region->client, RING_COPY, opts);
    if (status != 0)
        return status;

    struct question question = {to.region, from.region, CTL__EXPLAIN__INIT, NULL};
    describe_copy(&question.body, &to, &from, &submission.entry);
    question.body.json = flags & GPURDMA_EXPLAIN_JSON;
    status = link_run(from.region->client, 0, ask, &question);
    if (status == 0)
        *text = question.answer;
    return status;
}
