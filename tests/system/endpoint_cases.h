/* What the endpoint tests share: two daemons that serve all cases, and two parties on one of them or both. */
#pragma once

#include "tests/support/party.h"
#include "tests/support/support.h"

enum { SEED = 11, OTHER_SEED };
#define ANY_TAG 0

static struct daemon *daemons[2];

static inline void start_daemons(void)
{
    for (size_t i = 0; i < ARRAY_SIZE(daemons); i++)
        daemons[i] = daemon_start(&(struct daemon_options){.arguments = WORDS("--peer-timeout", "30000")});
}

struct couple {
    struct party a, b;
};

static inline bool is_far(const void *setting)
{
    return ((const struct setting *)setting)->two_daemons;
}

/* The budget is b's. */
static inline struct couple couple_on(struct daemon *of_a, struct daemon *of_b, uint64_t unmatched_bytes)
{
    struct couple couple = {party_new(of_a, 0), party_new(of_b, unmatched_bytes)};
    parties_meet(&couple.a, &couple.b);
    return couple;
}

static inline struct couple couple_new(const void *setting, uint64_t unmatched_bytes)
{
    return couple_on(daemons[0], daemons[is_far(setting)], unmatched_bytes);
}

/* Memory that the library has never heard of. The cleanup closes clients only afterwards, so a case must
 * leave no request running on it. */
static inline struct buffer *unregistered(const struct party *party, enum memory kind, size_t size,
                                          uint64_t seed)
{
    struct buffer *buffer = buffer_new(party->client, kind, size, seed);
    buffer_release(buffer);
    return buffer;
}

static inline void expect_failure(const struct party *party, gpurdma_request request, int error,
                                  const char *text)
{
    struct gpurdma_completion done = completion_of(party->client, request);
    if (done.status != -error || !strstr(done.cause, text))
        fail_because("expected %s and \"%s\", got %d: %s", strerror(error), text, done.status, done.cause);
}

static inline struct gpurdma_endpoint_info info_of(const struct party *party)
{
    struct gpurdma_endpoint_info info = {.size = sizeof(info)};
    must(gpurdma_endpoint_query(party->endpoint, &info));
    return info;
}

static inline void expect_fallback(const struct party *party, gpurdma_request request, const char *why)
{
    struct gpurdma_completion done = completion_of(party->client, request);
    struct gpurdma_endpoint_info info = info_of(party);
    if (done.status || done.flags != GPURDMA_FELL_BACK || !strstr(info.why, why))
        fail_because("expected a fallback for \"%s\", got %d, flags %u: %s", why, done.status, done.flags,
                     info.why);
}

static inline void expect_no_message(const struct party *party)
{
    struct gpurdma_envelope envelope = {.size = sizeof(envelope)};
    must_fail(ENOMSG, gpurdma_probe(party->endpoint, GPURDMA_ANY_PEER, 0, ANY_TAG, 0, 0, 0, &envelope));
}
