/* 8-byte messages between two processes. Every message is checked, and every send is known to be delivered.
 */
#include <stdio.h>

#include "tests/bench/nodes.h"
#include "tests/bench/ucx.h"
#include "tests/support/check.h"
#include "tests/support/child.h"
#include "tests/support/cleanup.h"
#include "tests/support/traffic.h"

#define WINDOW 2048U /* of sends, and of receives */
#define BATCH 64U

struct small_work {
    struct ucx_test ucx;
    bool one_node, stream, verbs;
    unsigned count;
};

struct orders {
    char socket[108];
    struct gpurdma_address address;
    bool stream;
};

struct rig {
    struct daemon *daemons[2];
    struct party party;
    struct child *partner;
};

static inline void check(int status)
{
    if (unlikely(status != 0))
        fail_because("a message failed: %s", gpurdma_last_error());
}

/* A send is retired after the next one is made, by when its answer has come. */
static void ping_pong(const struct party *party, uint64_t count, bool begins)
{
    gpurdma_request sends[2] = {0}, receive;
    uint64_t words[2], heard;
    for (uint64_t i = 0; i < count + !begins; i++) {
        if (begins || i > 0) {
            words[i % 2] = begins ? i : heard;
            check(gpurdma_send(party->endpoint, party->other, 0, &words[i % 2], sizeof(heard), NULL,
                               &sends[i % 2]));
        }
        if (sends[!(i % 2)])
            check(gpurdma_wait(party->client, sends[!(i % 2)], PATIENCE_MS));
        if (i == count)
            break;
        check(gpurdma_recv(party->endpoint, party->other, 0, GPURDMA_EXACT_TAG, &heard, sizeof(heard), NULL,
                           &receive));
        check(gpurdma_wait(party->client, receive, PATIENCE_MS));
        require(heard == i);
    }
    check(gpurdma_wait(party->client, sends[(count - begins) % 2], PATIENCE_MS));
}

static void start_batch(const struct party *party, uint64_t *words, uint64_t first, bool sends,
                        gpurdma_request *last)
{
    for (uint64_t i = 0; i < BATCH; i++) {
        gpurdma_request *request = i == BATCH - 1 ? last : NULL;
        words[i] = sends ? first + i : UINT64_MAX;
        check(sends ? gpurdma_send(party->endpoint, party->other, 0, &words[i], sizeof(*words), NULL, request)
                    : gpurdma_recv(party->endpoint, party->other, 0, GPURDMA_EXACT_TAG, &words[i],
                                   sizeof(*words), NULL, request));
    }
}

/* Messages keep their order, so a batch has ended when its last has. */
static void stream(const struct party *party, uint64_t count, bool sends)
{
    uint64_t words[WINDOW];
    gpurdma_request requests[WINDOW / BATCH];
    for (uint64_t first = 0; first < count + WINDOW; first += BATCH) {
        uint64_t *batch = &words[first % WINDOW];
        gpurdma_request *last = &requests[first % WINDOW / BATCH];
        if (first >= WINDOW) {
            check(gpurdma_wait(party->client, *last, PATIENCE_MS));
            for (uint64_t i = 0; i < BATCH; i++)
                require(batch[i] == first - WINDOW + i);
        }
        if (first < count)
            start_batch(party, batch, first, sends, last);
    }
}

static void be_partner(struct child *parent, const void *argument)
{
    const struct orders *orders = argument;
    struct party party = party_new(&(struct daemon){.socket = orders->socket}, 0);
    party_aim(&party, &orders->address);
    child_send(parent, &party.address, sizeof(party.address));
    for (;;) {
        uint64_t count = child_hear(parent);
        child_tell(parent, 0);
        (orders->stream ? stream : ping_pong)(&party, count, false);
        child_tell(parent, count);
    }
}

/* Returns the time until the partner has checked the last message. */
static uint64_t converse(const struct series *series, const struct rig *rig, uint64_t count)
{
    const struct small_work *work = series->work;
    child_tell(rig->partner, count);
    child_hear(rig->partner);
    uint64_t began = clock_now();
    (work->stream ? stream : ping_pong)(&rig->party, count, true);
    require(child_hear(rig->partner) == count);
    return clock_now() - began;
}

static void *prepare(const struct series *series)
{
    const struct small_work *work = series->work;
    struct daemon_options options = {.verbs = work->verbs,
                                     .arguments = work->verbs ? WORDS("--peer-timeout", "40000") : NULL};
    struct rig *rig = scoped_alloc(sizeof(*rig));
    rig->daemons[0] = daemon_start(&options);
    rig->party = party_new(rig->daemons[0], 0);
    move_to_node(series, 1);
    rig->daemons[1] = work->one_node ? rig->daemons[0] : daemon_start(&options);
    struct orders orders = {.address = rig->party.address, .stream = work->stream};
    snprintf(orders.socket, sizeof(orders.socket), "%s", rig->daemons[1]->socket);
    rig->partner = child_start(be_partner, &orders, sizeof(orders), NULL);
    move_to_node(series, 0);
    child_receive(rig->partner, &orders.address, sizeof(orders.address));
    party_aim(&rig->party, &orders.address);
    return rig;
}

/* Does a tenth of the work first, as UCX does, and returns how much the whole is. */
static unsigned warm_up(const struct series *series)
{
    const struct small_work *work = series->work;
    unsigned count = !series->rehearsal ? work->count : work->stream ? 10 * BATCH : 100;
    converse(series, series->rig, count / 10);
    return count;
}

/* Half the mean round trip, as UCX's figure is. */
static double measure_latency(const struct series *series)
{
    unsigned count = warm_up(series);
    return (double)converse(series, series->rig, count) / MICROSECOND / count / 2;
}

static double measure_rate(const struct series *series)
{
    unsigned count = warm_up(series);
    return (double)count * MICROSECOND / (double)converse(series, series->rig, count);
}

static uint64_t both_count(const struct rig *rig, const char *counter)
{
    return daemon_counter(rig->daemons[0], counter) + daemon_counter(rig->daemons[1], counter);
}

/* In a ping-pong no two messages can share a write. Both daemons' writes count, whatever they carry. */
static double measure_writes(const struct series *series)
{
    const struct rig *rig = series->rig;
    unsigned count = warm_up(series);
    uint64_t before = both_count(rig, "verbs_ring_writes");
    converse(series, rig, count);
    uint64_t writes = both_count(rig, "verbs_ring_writes") - before;
    require(series->rehearsal || writes >= 2 * (uint64_t)count);
    return (double)writes / count / 2;
}

static const struct small_work local_ping_pong = {
    {"tag_lat", 8, 500000, 1, MICROSECONDS}, .one_node = true, .count = 500000};
static const struct small_work remote_stream = {
    {"tag_bw", 8, 50000, 32, MILLION_PER_SECOND}, .stream = true, .count = 2000000};
static const struct small_work remote_ping_pong = {{"tag_lat", 8, 10000, 1, MICROSECONDS}, .count = 10000};
static const struct small_work verbs_ping_pong = {.verbs = true, .count = 300};

static const struct row rows[] = {
    {"one node, 8-byte ping-pong", MICROSECONDS, ON_HOST, 1.1, &ucx_shared_peer, &local_ping_pong, prepare,
     measure_latency},
    {"two daemons, stream of 8-byte messages", MILLION_PER_SECOND, ON_HOST, 30, &ucx_peer, &remote_stream,
     prepare, measure_rate},
    {"two daemons, 8-byte ping-pong", MICROSECONDS, ON_HOST, 1.7, &ucx_peer, &remote_ping_pong, prepare,
     measure_latency},
    {"RDMA writes per small message, in a guest", WRITES, IN_GUEST, 1.05, NULL, &verbs_ping_pong, prepare,
     measure_writes},
};

const struct rows small_message_rows = {rows, ARRAY_SIZE(rows)};
