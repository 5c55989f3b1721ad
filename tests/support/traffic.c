#include "tests/support/traffic.h"

#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/pattern.h"

#define WINDOW 128U

void party_aim(struct party *party, const struct gpurdma_address *address)
{
    must(gpurdma_peer_of(party->endpoint, address, &party->other));
}

gpurdma_request word_send(const struct party *party, const uint64_t *word)
{
    return party_send(party, 0, word, sizeof(*word), NULL);
}

gpurdma_request word_receive(const struct party *party, uint64_t *word)
{
    return party_recv(party, 0, word, sizeof(*word), NULL);
}

struct streaming {
    const struct party *from, *to;
    struct traffic traffic;
    uint8_t *sources, *sink;
    gpurdma_request sends[WINDOW];
    bool *arrived;
    uint64_t next; /* every message before it has come, or never will */
};

static size_t size_of(const struct streaming *streaming, uint64_t number)
{
    return random_next(&number) % (streaming->traffic.max_bytes + 1);
}

static void send_one(struct streaming *streaming, unsigned number)
{
    const struct party *from = streaming->from;
    uint8_t *source = streaming->sources + (size_t)(number % WINDOW) * streaming->traffic.max_bytes;
    size_t size = size_of(streaming, number);
    pattern_fill(source, size, number + 1, 0);
    must(gpurdma_send(from->endpoint, from->other, number, source, size, NULL,
                      &streaming->sends[number % WINDOW]));
}

static void receive_through(struct streaming *streaming, unsigned number)
{
    const struct party *to = streaming->to;
    while (streaming->next <= number) {
        gpurdma_request request;
        must(gpurdma_recv(to->endpoint, GPURDMA_ANY_PEER, 0, 0, streaming->sink, streaming->traffic.max_bytes,
                          NULL, &request));
        struct gpurdma_completion done = completion_of(to->client, request);
        if (done.status != 0 && streaming->traffic.may_fail)
            continue;
        must(done.status);
        require(done.peer == to->other && done.tag >= streaming->next && done.tag < streaming->traffic.count);
        require(done.bytes == size_of(streaming, done.tag));
        require(pattern_match(streaming->sink, done.bytes, done.tag + 1, 0) == done.bytes);
        streaming->arrived[done.tag] = true;
        streaming->next = done.tag + 1;
    }
    require(streaming->arrived[number]);
}

/* Returns whether its send succeeded. Where it must, the receive goes first, since a large send waits for it.
 */
static bool finish_one(struct streaming *streaming, unsigned number)
{
    if (!streaming->traffic.may_fail)
        receive_through(streaming, number);
    int status = result_of(streaming->from->client, streaming->sends[number % WINDOW]);
    if (status != 0 && streaming->traffic.may_fail)
        return false;
    must(status);
    receive_through(streaming, number);
    return true;
}

unsigned parties_stream(const struct party *from, const struct party *to, struct traffic traffic)
{
    struct streaming streaming = {from,
                                  to,
                                  traffic,
                                  scoped_alloc((size_t)WINDOW * traffic.max_bytes),
                                  scoped_alloc(traffic.max_bytes),
                                  .arrived = scoped_alloc(traffic.count)};
    unsigned failed = 0;
    for (unsigned sent = 0, finished = 0; finished < traffic.count; finished++) {
        for (; sent < traffic.count && sent - finished < WINDOW; sent++) {
            if (traffic.disturb && sent && sent % traffic.interval == 0)
                traffic.disturb(traffic.argument);
            send_one(&streaming, sent);
        }
        failed += !finish_one(&streaming, finished);
    }
    return failed;
}
