#include "client-lib/messages/pipe.h"

#include "client-lib/messages/outbox.h"
#include "client-lib/messages/thresholds.h"
#include "gpu-agent/shuttle.h"

struct pipe {
    uint8_t *ring; /* PIPE_WINDOW bytes, once any have come */
    uint64_t written, read;
    uint32_t troubles; /* the peer's, as far as the program knows of them */
};

struct pipe_shuttle {
    struct list link;
    int device;
    struct gpu_shuttle *shuttle;
};

static struct pipe *pipe_of(struct peer *peer)
{
    if (!peer->pipe && (peer->pipe = calloc(1, sizeof(*peer->pipe))))
        peer->pipe->troubles = peer->troubles;
    return peer->pipe;
}

void pipe_free(struct pipe *pipe)
{
    if (pipe)
        free(pipe->ring);
    free(pipe);
}

bool pipe_prepare(struct peer *peer)
{
    struct pipe *pipe = pipe_of(peer);
    return pipe && (pipe->ring || (pipe->ring = malloc(PIPE_WINDOW)));
}

bool pipe_take(struct peer *peer, const void *bytes, uint32_t count)
{
    struct pipe *pipe = peer->pipe;
    uint64_t unread = pipe->written - pipe->read, at = pipe->written % PIPE_WINDOW;
    if (!count || count > PIPE_WINDOW - unread || !credit_take(peer, CREDIT_PIPE, count))
        return false;
    uint64_t first = MIN(count, PIPE_WINDOW - at);
    memcpy(pipe->ring + at, bytes, first);
    memcpy(pipe->ring, (const uint8_t *)bytes + first, count - first);
    pipe->written += count;
    peer->users += unread == 0;
    return true;
}

void pipe_drop_unread(struct peer *peer)
{
    struct pipe *pipe = peer->pipe;
    if (!pipe || pipe->read == pipe->written)
        return;
    pipe->read = pipe->written;
    peer_unuse(peer);
}

/* Copies without consuming, and returns how much. */
static uint64_t peek(const struct pipe *pipe, const struct payload *into)
{
    uint64_t bytes = MIN(into->bytes, pipe->written - pipe->read), at = pipe->read % PIPE_WINDOW;
    if (!bytes)
        return 0;
    uint64_t first = MIN(bytes, PIPE_WINDOW - at);
    payload_write(into, 0, pipe->ring + at, first);
    payload_write(into, first, pipe->ring, bytes - first);
    return bytes;
}

static void consume(struct peer *peer, uint64_t bytes)
{
    struct pipe *pipe = peer->pipe;
    const struct account *account = &peer->accounts[CREDIT_PIPE];
    pipe->read += bytes;
    if (peer->pair)
        credit_release(peer, CREDIT_PIPE, MIN(bytes, account->taken - account->released));
    if (peer->credit_due)
        outbox_pump(peer);
    if (pipe->read < pipe->written)
        return;
    if (!peer->pair) {
        free(pipe->ring);
        pipe->ring = NULL;
    }
    peer_unuse(peer);
}

static uint64_t write_records(struct peer *peer, const struct payload *from)
{
    uint64_t wanted = peer->pair ? MIN(from->bytes, credit_left(peer, CREDIT_PIPE)) : 0, sent = 0;
    while (sent < wanted) {
        uint32_t bytes = (uint32_t)MIN(wanted - sent, FRAGMENT_BYTES);
        struct record_header *header = pair_reserve(peer->pair, sizeof(*header) + bytes);
        if (!header)
            break;
        *header = (struct record_header){.kind = RECORD_PIPE};
        payload_read(from, sent, header + 1, bytes);
        peer->piped = pair_commit(peer->pair, sizeof(*header) + bytes);
        pair_flush(peer->pair);
        sent += bytes;
    }
    peer->allowances[CREDIT_PIPE].used += sent;
    return sent;
}

enum action { PUT, ROOM, GET, PEEK };

static uint64_t act(struct peer *peer, enum action action, const struct payload *payload)
{
    if (action == PUT)
        return write_records(peer, payload);
    if (action == ROOM)
        return peer->pair ? MIN(payload->bytes, credit_left(peer, CREDIT_PIPE)) : 0;
    uint64_t bytes = peek(peer->pipe, payload);
    if (bytes && action == GET)
        consume(peer, bytes);
    return bytes;
}

static int find_pipe(gpurdma_endpoint *endpoint, gpurdma_peer number, struct peer **peer)
{
    if (!(*peer = peers_find(&endpoint->peers, number)))
        return peers_refuse(&endpoint->peers, number);
    if (!pipe_of(*peer))
        return fail_memory();
    /* The program hears why a pair has ended before another is tried. */
    return (*peer)->pipe->troubles == (*peer)->troubles ? peer_connect(*peer) : 0;
}

static int report(struct peer *peer, enum action action, enum cause cause)
{
    peer->pipe->troubles = peer->troubles;
    return peer_fail_call(peer, cause, action >= GET ? "pipe from" : "pipe to");
}

static int64_t try_action(gpurdma_endpoint *endpoint, gpurdma_peer number, enum action action,
                          const struct payload *payload)
{
    struct peer *peer;
    int status = find_pipe(endpoint, number, &peer);
    if (status < 0)
        return status;
    if (peer_take_gap(peer, action >= GET ? GAP_GETS : GAP_PUTS))
        return report(peer, action, CAUSE_GAP);
    struct pipe *pipe = peer->pipe;
    uint64_t bytes = act(peer, action, payload);
    if (bytes && peer->pair)
        pipe->troubles = peer->troubles;
    if (bytes || (action >= GET && pipe->read < pipe->written) ||
        (!peer->gone && pipe->troubles == peer->troubles))
        return (int64_t)bytes;
    return report(peer, action, peer->trouble);
}

struct attempt {
    gpurdma_endpoint *endpoint;
    gpurdma_peer number;
    enum action action;
    const struct payload *payload;
    int64_t result;
};

static bool has_result(void *argument)
{
    struct attempt *attempt = argument;
    attempt->result = try_action(attempt->endpoint, attempt->number, attempt->action, attempt->payload);
    return attempt->result != 0;
}

/* A caller's loop thus drives the endpoint, and gives way to those that it waits for. */
static int64_t on_host(gpurdma_endpoint *endpoint, gpurdma_peer number, enum action action,
                       const struct payload *payload)
{
    struct attempt attempt = {endpoint, number, action, payload, 0};
    progress_await(endpoint->progress, 0, has_result, &attempt);
    return attempt.result;
}

static struct gpu_shuttle *shuttle_of(gpurdma_endpoint *endpoint, int device)
{
    list_for_each (struct pipe_shuttle, kept, &endpoint->pipe_shuttles, link)
        if (kept->device == device)
            return kept->shuttle;
    struct pipe_shuttle *made = malloc(sizeof(*made));
    if (!made || !(made->shuttle = gpu_shuttle_new(device))) {
        free(made);
        return NULL;
    }
    made->device = device;
    list_append(&endpoint->pipe_shuttles, &made->link);
    return made->shuttle;
}

void pipe_shuttles_free(gpurdma_endpoint *endpoint)
{
    for (struct pipe_shuttle *kept; (kept = list_pop(&endpoint->pipe_shuttles, struct pipe_shuttle, link));) {
        gpu_shuttle_free(kept->shuttle);
        free(kept);
    }
}

static bool move_portion(gpurdma_endpoint *endpoint, struct portion portion, uint8_t *shadow, bool to_payload)
{
    if (portion.device == GPURDMA_HOST) {
        memcpy(to_payload ? portion.address : shadow, to_payload ? shadow : portion.address, portion.bytes);
        return true;
    }
    struct gpu_shuttle *shuttle = shuttle_of(endpoint, portion.device);
    if (shuttle && to_payload)
        memcpy(gpu_shuttle_slot(shuttle, 0), shadow, portion.bytes);
    if (!shuttle || !gpu_shuttle_start(shuttle, 0, portion.address, portion.bytes, to_payload) ||
        gpu_shuttle_check(shuttle, 0, true) != SHUTTLE_DONE)
        return false;
    if (!to_payload)
        memcpy(shadow, gpu_shuttle_slot(shuttle, 0), portion.bytes);
    return true;
}

static int move_shadow(gpurdma_endpoint *endpoint, const struct payload *payload,
                       const struct payload *shadow, bool to_payload)
{
    for (uint64_t offset = 0; offset < shadow->bytes;) {
        struct portion portion = payload_at(payload, offset);
        portion.bytes = MIN(MIN(portion.bytes, SHUTTLE_SLOT_BYTES), shadow->bytes - offset);
        if (!move_portion(endpoint, portion, shadow->address + offset, to_payload))
            return fail(-EIO, "the GPU copy at %p failed; check the size, and that the memory is not freed",
                        (void *)portion.address);
        offset += portion.bytes;
    }
    return 0;
}

/* The GPU is waited for without the progress lock, and bytes are consumed only once they have reached it. */
static int64_t through_shadow(gpurdma_endpoint *endpoint, gpurdma_peer number, enum action action,
                              const struct payload *payload, struct payload *shadow)
{
    int64_t bytes = on_host(endpoint, number, action == PUT ? ROOM : PEEK, shadow);
    if (bytes <= 0)
        return bytes;
    shadow->bytes = (uint64_t)bytes;
    int status = move_shadow(endpoint, payload, shadow, action == GET);
    return status < 0 ? status : on_host(endpoint, number, action, shadow);
}

static int64_t on_gpu(gpurdma_endpoint *endpoint, gpurdma_peer number, enum action action,
                      const struct payload *payload)
{
    struct payload shadow = {.bytes = MIN(payload->bytes, PIPE_WINDOW), .count = 1, .device = GPURDMA_HOST};
    if (!(shadow.address = malloc(shadow.bytes)))
        return fail_memory();
    pthread_mutex_lock(&endpoint->pipe_mutex);
    int64_t result = through_shadow(endpoint, number, action, payload, &shadow);
    pthread_mutex_unlock(&endpoint->pipe_mutex);
    free(shadow.address);
    return result;
}

static int64_t transfer(gpurdma_endpoint *endpoint, gpurdma_peer number, enum action action,
                        const struct gpurdma_range *buffers, size_t count)
{
    struct payload payload;
    int status = endpoint_check(endpoint);
    if (status == 0)
        status = payload_of_vector(&payload, buffers, count);
    if (status < 0)
        return status;
    int64_t result = payload_on_gpu(&payload) ? on_gpu(endpoint, number, action, &payload)
                                              : on_host(endpoint, number, action, &payload);
    payload_free(&payload);
    return result;
}

int64_t gpurdma_pipe_put(gpurdma_endpoint *endpoint, gpurdma_peer to, const struct gpurdma_range *buffers,
                         size_t count)
{
    return transfer(endpoint, to, PUT, buffers, count);
}

int64_t gpurdma_pipe_get(gpurdma_endpoint *endpoint, gpurdma_peer from, const struct gpurdma_range *buffers,
                         size_t count)
{
    return transfer(endpoint, from, GET, buffers, count);
}
