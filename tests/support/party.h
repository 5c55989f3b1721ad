/* Endpoints that talk to each other, and requests that must be accepted. */
#pragma once

#include "tests/support/buffer.h"
#include "tests/support/client.h"

struct party {
    struct daemon *daemon;
    gpurdma_client *client;
    gpurdma_endpoint *endpoint;
    struct gpurdma_address address;
    gpurdma_peer other;
};

/* A new client with an endpoint; unmatched_bytes may be 0. */
struct party party_new(struct daemon *daemon, uint64_t unmatched_bytes);
/* Another endpoint of the same client. */
struct party party_beside(const struct party *party, uint64_t unmatched_bytes);
gpurdma_peer party_peer(const struct party *party, const struct party *other);
/* Makes each the other's `other`. */
void parties_meet(struct party *a, struct party *b);

/* To and from `other`, with an exact tag. */
gpurdma_request party_send(const struct party *party, uint64_t tag, const void *buffer, size_t bytes,
                           const struct gpurdma_copy_opts *opts);
gpurdma_request party_recv(const struct party *party, uint64_t tag, void *buffer, size_t bytes,
                           const struct gpurdma_copy_opts *opts);
/* Waits for a message from `other` with this tag, and leaves it there unless the flags claim it. */
struct gpurdma_envelope party_probe(const struct party *party, uint64_t tag, unsigned flags);

/* A message goes each way, so all that was written before has been read. */
void parties_greet(const struct party *a, const struct party *b);

/* Sends the start of one buffer into the other, one byte from its start, and checks every byte of that. The
 * source has this seed's pattern. If `late`, the receive is posted only once the message waits. */
void check_message(const struct party *from, const struct buffer *source, uint64_t seed,
                   const struct party *to, const struct buffer *target, size_t bytes, bool late);

/* Sizes on both sides of each change of protocol, ending with the largest. */
#define LARGEST_SIZE (2 * MIB + 13)
extern const size_t message_sizes[];
extern const size_t message_size_count;

/* Passes the whole source through the pipe into the target, in pieces of seeded sizes, and checks it. */
void check_pipe(const struct party *from, const struct buffer *source, uint64_t seed, const struct party *to,
                const struct buffer *target);
