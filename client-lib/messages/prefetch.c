#include "client-lib/messages/prefetch.h"

#include "client-lib/messages/outbox.h"

struct prefetch {
    struct ferry_job job;
    struct send *send;
    enum cause failure;
};

static void dissolve(struct send *send)
{
    free(send->prefetch->job.shadow);
    free(send->prefetch);
    send->prefetch = NULL;
    endpoint_finished_one(send->peer->endpoint);
    peer_unuse(send->peer);
}

bool prefetch_abandon(struct send *send, enum cause cause)
{
    struct prefetch *prefetch = send->prefetch;
    prefetch->failure = prefetch->failure ?: cause;
    ferry_stop(&prefetch->job);
    if (ferry_job_is_busy(&prefetch->job))
        return false;
    dissolve(send);
    return true;
}

static void after_move(struct ferry_job *job)
{
    struct prefetch *prefetch = container_of(job, struct prefetch, job);
    struct send *send = prefetch->send;
    struct peer *peer = send->peer;
    if (prefetch->failure || job->failed) {
        send_end(send, prefetch->failure ?: CAUSE_GPU_FAILED);
    } else if (!ferry_job_is_busy(job)) {
        payload_replace(&send->payload, job->shadow);
        job->shadow = NULL;
        dissolve(send);
    }
    outbox_pump(peer);
}

bool prefetch_begin(struct send *send)
{
    gpurdma_endpoint *endpoint = send->peer->endpoint;
    struct prefetch *prefetch = malloc(sizeof(*prefetch));
    uint8_t *shadow = prefetch ? malloc(send->payload.bytes) : NULL;
    if (!shadow) {
        free(prefetch);
        return false;
    }
    *prefetch = (struct prefetch){.job = {.payload = &send->payload,
                                          .shadow = shadow,
                                          .bytes = send->payload.bytes,
                                          .moved = after_move},
                                  .send = send};
    send->prefetch = prefetch;
    send->peer->users++;
    endpoint->unfinished++;
    ferry_allow(&endpoint->ferry, &prefetch->job, send->payload.bytes);
    return true;
}
