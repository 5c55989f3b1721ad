#include "tests/support/party.h"

#include <stdlib.h>

#include "client-lib/messages/thresholds.h"
#include "gpu-agent/shuttle.h"
#include "tests/support/check.h"
#include "tests/support/pattern.h"

#define GREETING_TAG 0x67726565U
#define GUARD_SEED 977
#define GUARD_BYTES 64
#define AROUND(size) (size) - 1, (size), (size) + 1

const size_t message_sizes[] = {0,
                                1,
                                8,
                                AROUND(WHOLE_MAX),
                                AROUND(FRAGMENT_BYTES),
                                AROUND(FAR_FRAGMENT_BYTES),
                                AROUND(SHUTTLE_SLOT_BYTES),
                                AROUND(PUSH_MAX),
                                AROUND(HOST_COPY_MIN),
                                LARGEST_SIZE};
const size_t message_size_count = ARRAY_SIZE(message_sizes);

// NOLINTNEXTLINE(misc-redundant-expression): they are equal, until somebody changes one
_Static_assert(HOST_COPY_MIN < LARGEST_SIZE && GPU_COPY_MIN == PUSH_MAX + 1,
               "the sizes cross every threshold");

struct party party_beside(const struct party *party, uint64_t unmatched_bytes)
{
    struct party made = {.daemon = party->daemon, .client = party->client};
    struct gpurdma_endpoint_opts opts = {sizeof(opts), unmatched_bytes};
    must(gpurdma_endpoint_open(made.client, &opts, &made.endpoint));
    must(gpurdma_endpoint_address(made.endpoint, &made.address));
    return made;
}

struct party party_new(struct daemon *daemon, uint64_t unmatched_bytes)
{
    return party_beside(&(struct party){.daemon = daemon, .client = client_open(daemon)}, unmatched_bytes);
}

gpurdma_peer party_peer(const struct party *party, const struct party *other)
{
    gpurdma_peer peer;
    must(gpurdma_peer_of(party->endpoint, &other->address, &peer));
    return peer;
}

void parties_meet(struct party *a, struct party *b)
{
    a->other = party_peer(a, b);
    b->other = party_peer(b, a);
}

gpurdma_request party_send(const struct party *party, uint64_t tag, const void *buffer, size_t bytes,
                           const struct gpurdma_copy_opts *opts)
{
    gpurdma_request request;
    must(gpurdma_send(party->endpoint, party->other, tag, buffer, bytes, opts, &request));
    return request;
}

gpurdma_request party_recv(const struct party *party, uint64_t tag, void *buffer, size_t bytes,
                           const struct gpurdma_copy_opts *opts)
{
    gpurdma_request request;
    must(gpurdma_recv(party->endpoint, party->other, tag, GPURDMA_EXACT_TAG, buffer, bytes, opts, &request));
    return request;
}

struct gpurdma_envelope party_probe(const struct party *party, uint64_t tag, unsigned flags)
{
    struct gpurdma_envelope envelope = {.size = sizeof(envelope)};
    must(gpurdma_probe(party->endpoint, party->other, tag, GPURDMA_EXACT_TAG, 0, flags, PATIENCE_MS,
                       &envelope));
    return envelope;
}

static void greet(const struct party *from, const struct party *to)
{
    gpurdma_request receive = party_recv(to, GREETING_TAG, NULL, 0, NULL);
    must(result_of(from->client, party_send(from, GREETING_TAG, NULL, 0, NULL)));
    must(result_of(to->client, receive));
}

void parties_greet(const struct party *a, const struct party *b)
{
    greet(a, b);
    greet(b, a);
}

void check_message(const struct party *from, const struct buffer *source, uint64_t seed,
                   const struct party *to, const struct buffer *target, size_t bytes, bool late)
{
    size_t span = 1 + bytes + GUARD_BYTES;
    uint8_t *guard = must_alloc(span);
    pattern_fill(guard, span, GUARD_SEED, 0);
    buffer_write(target, 0, guard, span);
    free(guard);

    gpurdma_request receive = late ? 0 : party_recv(to, bytes, target->address + 1, span - 1, NULL);
    gpurdma_request send =
        party_send(from, bytes, source->address, bytes, OPTS(.flags = GPURDMA_WITH_DATA, .data = ~bytes));
    if (late) {
        require(party_probe(to, bytes, 0).bytes == bytes);
        receive = party_recv(to, bytes, target->address + 1, span - 1, NULL);
    }
    struct gpurdma_completion sent = completion_of(from->client, send),
                              got = completion_of(to->client, receive);
    if (sent.status || got.status)
        fail_because("%zu bytes from %s to %s memory: \"%s\", \"%s\"", bytes, memory_name(source->kind),
                     memory_name(target->kind), sent.cause, got.cause);
    require(sent.bytes == bytes && got.bytes == bytes && got.message_bytes == bytes);
    require(got.peer == to->other && got.tag == bytes && got.data == ~bytes && got.flags == GPURDMA_HAS_DATA);
    buffer_expect(target, 0, 1, GUARD_SEED, 0);
    buffer_expect(target, 1, bytes, seed, 0);
    buffer_expect(target, 1 + bytes, GUARD_BYTES, GUARD_SEED, 1 + bytes);
}

/* Two buffers that follow each other, from `done` on. */
static void next_ranges(const struct buffer *buffer, size_t done, size_t size, uint64_t *random,
                        struct gpurdma_range ranges[2])
{
    for (size_t i = 0; i < 2; done += ranges[i++].size) {
        size_t wanted = random_next(random) % (100 * KIB);
        ranges[i] = (struct gpurdma_range){buffer->address + done, MIN(wanted, size - done)};
    }
}

void check_pipe(const struct party *from, const struct buffer *source, uint64_t seed, const struct party *to,
                const struct buffer *target)
{
    struct gpurdma_range ranges[2];
    uint64_t random = seed, began = clock_now();
    for (size_t put = 0, got = 0; got < source->size;) {
        require(ms_since(began) < PATIENCE_MS);
        next_ranges(source, put, source->size, &random, ranges);
        put += (size_t)must((int)gpurdma_pipe_put(from->endpoint, from->other, ranges, 2));
        next_ranges(target, got, source->size, &random, ranges);
        got += (size_t)must((int)gpurdma_pipe_get(to->endpoint, to->other, ranges, 2));
    }
    buffer_expect(target, 0, source->size, seed, 0);
}
