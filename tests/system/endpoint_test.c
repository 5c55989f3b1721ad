/* Tagged messages in host memory: protocols, matching and flow control. */
#include <malloc.h>
#include <pthread.h>

#include "client-lib/messages/thresholds.h"
#include "tests/system/endpoint_cases.h"

#define MANY 100000U
#define SMALL_BUDGET (64 * KIB)

static const size_t one_of_each_protocol[] = {100, 100 * KIB, 500 * KIB, LARGEST_SIZE};

static void every_size_arrives(const void *setting)
{
    struct couple c = couple_new(setting, 0);
    struct buffer *sources[] = {buffer_new(c.a.client, MEMORY_SHARED, LARGEST_SIZE, SEED),
                                unregistered(&c.a, MEMORY_MALLOC, LARGEST_SIZE, SEED)};
    struct buffer *targets[] = {buffer_new(c.b.client, MEMORY_SHARED, LARGEST_SIZE + KIB, 0),
                                unregistered(&c.b, MEMORY_MALLOC, LARGEST_SIZE + KIB, 0)};
    for (size_t i = 0; i < message_size_count; i++)
        for (unsigned way = 0; way < 4; way++)
            check_message(&c.a, sources[way / 2], SEED, &c.b, targets[way / 2], message_sizes[i], way % 2);
    assert_int_equal(daemon_number(c.b.daemon, "grants"), 0);
}

static void an_endpoint_can_send_to_itself(void)
{
    struct party self = party_new(daemons[0], 0);
    parties_meet(&self, &self);
    struct buffer *source = buffer_new(self.client, MEMORY_MALLOC, LARGEST_SIZE, SEED);
    struct buffer *target = buffer_new(self.client, MEMORY_MALLOC, LARGEST_SIZE + KIB, 0);
    for (size_t i = 0; i < message_size_count; i++)
        check_message(&self, source, SEED, &self, target, message_sizes[i], i % 2);
}

static void a_short_buffer_is_never_overrun(const void *setting)
{
    struct couple c = couple_new(setting, 0);
    struct buffer *source = buffer_new(c.a.client, MEMORY_SHARED, LARGEST_SIZE, SEED);
    struct buffer *target = buffer_new(c.b.client, MEMORY_SHARED, LARGEST_SIZE, 0);
    for (size_t i = 0; i < 4 * ARRAY_SIZE(one_of_each_protocol); i++) {
        size_t bytes = one_of_each_protocol[i / 4], room = i & 1 ? bytes - 1 : 0;
        buffer_fill(target, OTHER_SEED);
        gpurdma_request receive = i & 2 ? 0 : party_recv(&c.b, 1, target->address, room, NULL);
        gpurdma_request send = party_send(&c.a, 1, source->address, bytes, NULL);
        if (!receive && party_probe(&c.b, 1, 0).bytes == bytes)
            receive = party_recv(&c.b, 1, target->address, room, NULL);
        struct gpurdma_completion done = completion_of(c.b.client, receive);
        require(done.status == -EMSGSIZE && done.bytes == room && done.message_bytes == bytes);
        must(result_of(c.a.client, send));
        buffer_expect(target, 0, room, SEED, 0);
        buffer_expect(target, room, LARGEST_SIZE - room, OTHER_SEED, room);
    }
}

static size_t cut(uint8_t *address, size_t bytes, size_t count, uint64_t *random,
                  struct gpurdma_range *ranges)
{
    for (size_t i = 0, left = bytes; i < count; left -= ranges[i++].size)
        ranges[i] = (struct gpurdma_range){address + bytes - left,
                                           i == count - 1 ? left : random_next(random) % (left / 8 + 1)};
    return count;
}

static void vectors_are_cut_anywhere(const void *setting)
{
    struct couple c = couple_new(setting, 0);
    struct buffer *source = unregistered(&c.a, MEMORY_MALLOC, LARGEST_SIZE, SEED);
    struct buffer *target = buffer_new(c.b.client, MEMORY_SHARED, LARGEST_SIZE, 0);
    const size_t counts[][2] = {{3, 5}, {1, 64}, {200, 2}, {2, 200}};
    struct gpurdma_range ranges[200];
    uint64_t random = 5;
    for (size_t i = 0; i < ARRAY_SIZE(one_of_each_protocol) * ARRAY_SIZE(counts); i++) {
        size_t bytes = one_of_each_protocol[i / ARRAY_SIZE(counts)];
        const size_t *count = counts[i % ARRAY_SIZE(counts)];
        gpurdma_request send, receive;
        buffer_fill(target, OTHER_SEED);
        must(gpurdma_sendv(c.a.endpoint, c.a.other, 1, ranges,
                           cut(source->address, bytes, count[0], &random, ranges), NULL, &send));
        must(gpurdma_recvv(c.b.endpoint, c.b.other, 1, GPURDMA_EXACT_TAG, ranges,
                           cut(target->address, bytes, count[1], &random, ranges), NULL, &receive));
        must(result_of(c.a.client, send));
        must(result_of(c.b.client, receive));
        buffer_expect(target, 0, bytes, SEED, 0);
    }
}

static void messages_of_any_size_keep_their_order(const void *setting)
{
    enum { COUNT = 48 };
    struct couple c = couple_new(setting, 0);
    struct buffer *source = buffer_new(c.a.client, MEMORY_SHARED, LARGEST_SIZE + COUNT, SEED);
    struct buffer *target = buffer_new(c.b.client, MEMORY_SHARED, LARGEST_SIZE, 0);
    gpurdma_request sends[COUNT], receive;
    size_t sizes[COUNT];
    uint64_t random = 3;
    for (size_t i = 0; i < COUNT; i++) {
        sizes[i] = message_sizes[random_next(&random) % message_size_count];
        sends[i] = party_send(&c.a, i, source->address + i, sizes[i], NULL);
    }
    for (size_t i = 0; i < COUNT; i++) {
        must(gpurdma_recv(c.b.endpoint, GPURDMA_ANY_PEER, 0, ANY_TAG, target->address, LARGEST_SIZE, NULL,
                          &receive));
        struct gpurdma_completion done = completion_of(c.b.client, receive);
        require(done.status == 0 && done.tag == i && done.bytes == sizes[i] && done.flags == 0);
        buffer_expect(target, 0, sizes[i], SEED, i);
        must(result_of(c.a.client, sends[i]));
    }
}

static uint64_t receive_word(const struct party *party, gpurdma_peer from, uint64_t tag, uint64_t mask,
                             unsigned topic)
{
    uint64_t word = 0;
    gpurdma_request request;
    must(gpurdma_recv(party->endpoint, from, tag, mask, &word, sizeof(word), OPTS(.topic = topic), &request));
    must(result_of(party->client, request));
    return word;
}

static void send_word(const struct party *party, uint64_t tag, unsigned topic, uint64_t word)
{
    must(result_of(party->client, party_send(party, tag, &word, sizeof(word), OPTS(.topic = topic))));
}

static void sources_masks_and_topics_choose(const void *setting)
{
    struct couple c = couple_new(setting, 0);
    struct party stranger = party_new(c.a.daemon, 0);
    stranger.other = party_peer(&stranger, &c.b);
    send_word(&c.a, 0x1234, 7, 1);
    send_word(&c.a, 0x1234, 0, 2);
    send_word(&c.a, 0x5634, 0, 3);
    send_word(&stranger, 0xff00, 0, 4);
    send_word(&c.a, 0xff00, 0, 5);
    assert_int_equal(receive_word(&c.b, c.b.other, 0xff00, GPURDMA_EXACT_TAG, 0), 5);
    assert_int_equal(receive_word(&c.b, GPURDMA_ANY_PEER, 0x56ee, 0xff00, 0), 3);
    assert_int_equal(receive_word(&c.b, c.b.other, 0, ANY_TAG, 0), 2);
    assert_int_equal(receive_word(&c.b, GPURDMA_ANY_PEER, 0, ANY_TAG, 7), 1);

    struct gpurdma_envelope envelope = {.size = sizeof(envelope)};
    struct gpurdma_address address;
    must(gpurdma_probe(c.b.endpoint, GPURDMA_ANY_PEER, 0, ANY_TAG, 0, 0, PATIENCE_MS, &envelope));
    must(gpurdma_peer_address(c.b.endpoint, envelope.peer, &address));
    assert_memory_equal(&address, &stranger.address, sizeof(address));
    assert_int_equal(party_peer(&c.b, &stranger), envelope.peer);
    assert_int_equal(receive_word(&c.b, envelope.peer, 0, ANY_TAG, 0), 4);
    expect_no_message(&c.b);
}

static void a_claimed_message_is_nobody_elses(const void *setting)
{
    struct couple c = couple_new(setting, 0);
    struct buffer *source = buffer_new(c.a.client, MEMORY_SHARED, LARGEST_SIZE, SEED);
    struct buffer *target = buffer_new(c.b.client, MEMORY_SHARED, LARGEST_SIZE, 0);
    for (size_t i = 0; i < 2 * ARRAY_SIZE(one_of_each_protocol); i++) {
        size_t bytes = one_of_each_protocol[i / 2], buffers = i % 2;
        gpurdma_request send = party_send(&c.a, 9, source->address, bytes, NULL), receive;
        struct gpurdma_envelope envelope = party_probe(&c.b, 9, GPURDMA_PROBE_CLAIM);
        require(envelope.claim && envelope.bytes == bytes && envelope.tag == 9 && envelope.peer == c.b.other);
        expect_no_message(&c.b);
        struct gpurdma_range range = {target->address, target->size};
        must(gpurdma_recv_claimed(c.b.endpoint, envelope.claim, &range, buffers, NULL, &receive));
        struct gpurdma_completion done = completion_of(c.b.client, receive);
        require(done.status == 0 && done.tag == 9 && done.bytes == bytes * buffers);
        buffer_expect(target, 0, done.bytes, SEED, 0);
        must(result_of(c.a.client, send));
        must_fail(EINVAL, gpurdma_recv_claimed(c.b.endpoint, envelope.claim, &range, 1, NULL, &receive));
    }
}

static void requests_can_be_cancelled_or_time_out(const void *setting)
{
    struct couple c = couple_new(setting, 0);
    struct buffer *source = buffer_new(c.a.client, MEMORY_SHARED, LARGEST_SIZE, SEED);
    uint64_t word = 0;
    gpurdma_request receive = party_recv(&c.b, 1, &word, sizeof(word), NULL);
    must(gpurdma_cancel(c.b.client, receive));
    must_fail(ECANCELED, result_of(c.b.client, receive));
    must_fail(ETIMEDOUT,
              result_of(c.b.client, party_recv(&c.b, 1, &word, sizeof(word), OPTS(.timeout_ms = 5))));
    send_word(&c.a, 1, 0, 77);
    require(receive_word(&c.b, c.b.other, 1, GPURDMA_EXACT_TAG, 0) == 77 && word == 0);

    gpurdma_request send = party_send(&c.a, 2, source->address, LARGEST_SIZE, NULL);
    uint64_t claim = party_probe(&c.b, 2, GPURDMA_PROBE_CLAIM).claim;
    must(gpurdma_cancel(c.a.client, send));
    must_fail(ECANCELED, result_of(c.a.client, send));
    send = party_send(&c.a, 3, source->address, LARGEST_SIZE, OPTS(.timeout_ms = 5));
    must_fail(ETIMEDOUT, result_of(c.a.client, send));
    parties_greet(&c.a, &c.b);
    expect_no_message(&c.b);
    must(gpurdma_recv_claimed(c.b.endpoint, claim, NULL, 0, NULL, &receive));
    expect_failure(&c.b, receive, ECANCELED, "gave the message up");
}

static void a_synchronous_send_waits_for_its_receive(const void *setting)
{
    struct couple c = couple_new(setting, 0);
    for (size_t bytes = 0; bytes <= sizeof(uint64_t); bytes += sizeof(uint64_t)) {
        uint64_t word = 42;
        gpurdma_request send = party_send(&c.a, 1, &word, bytes, OPTS(.flags = GPURDMA_UNTIL_MATCHED));
        parties_greet(&c.a, &c.b);
        must_fail(EINPROGRESS, gpurdma_wait(c.a.client, send, 0));
        assert_int_equal(receive_word(&c.b, c.b.other, 1, GPURDMA_EXACT_TAG, 0), bytes ? 42 : 0);
        must(result_of(c.a.client, send));
    }
}

static void retire(const struct party *party, size_t count)
{
    struct gpurdma_completion done[64] = {{.size = sizeof(done[0])}};
    for (int got; count; count -= (size_t)got) {
        got = must(gpurdma_queue_poll(gpurdma_default_queue(party->client), done,
                                      MIN(count, ARRAY_SIZE(done)), PATIENCE_MS));
        require(got > 0);
        for (int i = 0; i < got; i++)
            must(done[i].status);
    }
}

static void post_backwards(const struct party *party, uint64_t *words)
{
    gpurdma_request request;
    for (uint64_t i = MANY; i-- > 0;)
        must(gpurdma_recv(party->endpoint, i % 3 ? party->other : GPURDMA_ANY_PEER, i,
                          i % 2 ? GPURDMA_EXACT_TAG : UINT32_MAX, &words[i], sizeof(*words), NULL, &request));
}

/* Searching in order would take 5,000 million comparisons each time. */
static void a_hundred_thousand_can_wait(const void *setting)
{
    struct couple c = couple_new(setting, 0);
    uint64_t *sent = scoped_alloc(MANY * sizeof(*sent)), *got = scoped_alloc(MANY * sizeof(*got));
    for (unsigned late = 0; late < 2; late++) {
        pattern_fill(sent, MANY * sizeof(*sent), SEED + late, 0);
        if (!late)
            post_backwards(&c.b, got);
        for (uint64_t i = 0; i < MANY; i++)
            party_send(&c.a, i, &sent[i], sizeof(*sent), NULL);
        retire(&c.a, MANY);
        if (late)
            post_backwards(&c.b, got);
        retire(&c.b, MANY);
        require(memcmp(sent, got, MANY * sizeof(*got)) == 0);
    }
}

static void a_deaf_receiver_delays_only_its_senders(const void *setting)
{
    enum { COUNT = 4000, BYTES = 4000 };
    struct couple c = couple_new(setting, SMALL_BUDGET);
    struct party c2 = party_beside(&c.a, 0), b2 = c.b, d = party_beside(&c.b, 0), a2 = c.a;
    struct buffer *source = buffer_new(c.a.client, MEMORY_MALLOC, BYTES + COUNT, SEED);
    struct buffer *target = buffer_new(c.b.client, MEMORY_MALLOC, BYTES, 0);
    gpurdma_request *sends = scoped_alloc(COUNT * sizeof(*sends));
    parties_meet(&c2, &b2);
    parties_meet(&a2, &d);
    parties_greet(&c.a, &c.b);
    size_t before = mallinfo2().uordblks, done = 0;
    for (size_t i = 0; i < COUNT; i++)
        sends[i] = party_send(&c.a, i, source->address + i, BYTES, NULL);
    party_probe(&c.b, 30, 0);
    parties_greet(&c2, &b2);
    parties_greet(&a2, &d);
    parties_greet(&a2, &d);
    require(mallinfo2().uordblks < before + COUNT * BYTES / 4);
    while (gpurdma_wait(c.a.client, sends[done], A_WHILE_MS) == 0)
        done++;
    require(done > 0 && done <= SMALL_BUDGET / BYTES);
    struct gpurdma_envelope envelope = {.size = sizeof(envelope)};
    must_fail(ENOMSG, gpurdma_probe(c.b.endpoint, c.b.other, 100, GPURDMA_EXACT_TAG, 0, 0, 0, &envelope));
    for (size_t i = 0; i < COUNT; i++) {
        must(result_of(c.b.client, party_recv(&c.b, i, target->address, BYTES, NULL)));
        buffer_expect(target, 0, BYTES, SEED, i);
    }
    retire(&c.a, COUNT - done);
}

struct talker {
    const struct couple *couple;
    uint64_t tag;
};

static void *talk(void *argument)
{
    const struct talker *talker = argument;
    const struct couple *c = talker->couple;
    uint8_t *sent = must_alloc(LARGEST_SIZE), *got = must_alloc(LARGEST_SIZE);
    for (size_t i = 0; i < message_size_count; i++) {
        size_t bytes = message_sizes[(i + talker->tag * 5) % message_size_count];
        pattern_fill(sent, bytes, SEED + talker->tag, i);
        gpurdma_request send = party_send(&c->a, talker->tag, sent, bytes, NULL);
        must(result_of(c->b.client, party_recv(&c->b, talker->tag, got, bytes, NULL)));
        must(result_of(c->a.client, send));
        require(memcmp(sent, got, bytes) == 0);
    }
    free(sent);
    free(got);
    return NULL;
}

static void threads_share_an_endpoint(const void *setting)
{
    struct couple c = couple_new(setting, 0);
    struct talker talkers[4];
    pthread_t threads[ARRAY_SIZE(talkers)];
    for (size_t i = 0; i < ARRAY_SIZE(talkers); i++) {
        talkers[i] = (struct talker){&c, i};
        require(pthread_create(&threads[i], NULL, talk, &talkers[i]) == 0);
    }
    for (size_t i = 0; i < ARRAY_SIZE(talkers); i++)
        pthread_join(threads[i], NULL);
}

static void large_messages_use_the_programs_regions(void)
{
    struct couple c = couple_new(&two_nodes, 0);
    struct buffer *source = buffer_new(c.a.client, MEMORY_SHARED, 2 * LARGEST_SIZE, SEED);
    struct buffer *target = buffer_new(c.b.client, MEMORY_SHARED, LARGEST_SIZE, 0);
    for (size_t offset = 0; offset < 2; offset++) {
        gpurdma_request send = party_send(&c.a, 1, source->address + 5, LARGEST_SIZE - 9, NULL);
        must(result_of(c.b.client,
                       party_recv(&c.b, 1, target->address + offset, LARGEST_SIZE - offset, NULL)));
        must(result_of(c.a.client, send));
        buffer_expect(target, offset, LARGEST_SIZE - 9, SEED, 5);
        assert_int_equal(daemon_number(c.a.daemon, "regions"), 1);
        assert_int_equal(daemon_number(c.b.daemon, "grants"), 0);
        assert_int_equal(daemon_number(c.b.daemon, "regions"), 1);
    }
    require(info_of(&c.a).copied == 2 && info_of(&c.b).copied == 2 && info_of(&c.b).fell_back == 0);
    buffer_release(target);
    assert_int_equal(daemon_number(c.b.daemon, "regions"), 0);
}

static void a_slower_way_is_reported(void)
{
    const char *terms = scratch_file("terms.conf", "[tenant all]\nmax-regions = 1\n");
    struct couple c = couple_on(daemons[0],
                                daemon_start(&(struct daemon_options){
                                    .arguments = WORDS("--config", terms, "--peer-timeout", "30000")}),
                                0);
    struct buffer *free_side = buffer_new(c.a.client, MEMORY_SHARED, LARGEST_SIZE, SEED);
    struct buffer *capped = unregistered(&c.b, MEMORY_MALLOC, LARGEST_SIZE, 0);
    buffer_new(c.b.client, MEMORY_SHARED, 1, 0);

    gpurdma_request send = party_send(&c.a, 1, free_side->address, LARGEST_SIZE, NULL);
    expect_fallback(&c.b, party_recv(&c.b, 1, capped->address, LARGEST_SIZE, NULL), "max-regions");
    expect_fallback(&c.a, send, "the receiver");
    buffer_expect_all(capped, SEED);

    buffer_fill(capped, OTHER_SEED);
    send = party_send(&c.b, 1, capped->address, LARGEST_SIZE, NULL);
    expect_fallback(&c.a, party_recv(&c.a, 1, free_side->address, LARGEST_SIZE, NULL), "the sender");
    expect_fallback(&c.b, send, "max-regions");
    buffer_expect_all(free_side, OTHER_SEED);
    require(info_of(&c.a).fell_back == 2 && info_of(&c.b).fell_back == 2 && info_of(&c.b).copied == 0);
}

static void freeing_memory_cancels_the_messages_in_it(const void *setting)
{
    struct couple c = couple_new(setting, 0);
    struct buffer *buffer = buffer_new(c.a.client, MEMORY_SHARED, LARGEST_SIZE, SEED);
    uint64_t word = 0;
    gpurdma_request offered = party_send(&c.a, 1, buffer->address, LARGEST_SIZE, NULL);
    gpurdma_request posted = party_recv(&c.a, 2, buffer->address + LARGEST_SIZE - 1, 1, NULL);
    gpurdma_request elsewhere = party_recv(&c.a, 2, &word, sizeof(word), NULL);
    buffer_release(buffer);
    must_fail(ECANCELED, gpurdma_wait(c.a.client, offered, 0));
    must_fail(ECANCELED, gpurdma_wait(c.a.client, posted, 0));
    send_word(&c.b, 2, 0, 7);
    must(result_of(c.a.client, elsewhere));
    assert_int_equal(word, 7);
}

static void senders_that_come_and_go_get_less_room(void)
{
    enum { BUDGET = 512 * KIB, BYTES = 200 * KIB, VISITS = 21 };
    struct party server = party_new(daemons[0], BUDGET);
    uint8_t *bytes = scoped_alloc(BYTES);
    for (size_t i = 0; i <= VISITS + 1; i++) {
        struct party visitor = party_beside(&server, 0);
        parties_meet(&visitor, &server);
        gpurdma_request send = party_send(&visitor, 1, bytes, BYTES, NULL);
        party_probe(&server, 1, 0);
        if (i < VISITS)
            must(result_of(visitor.client, send));
        gpurdma_endpoint_close(visitor.endpoint);
        if (i >= VISITS)
            must_fail(ECANCELED, result_of(visitor.client, send));
    }
    wait_until(info_of(&server).waiting == VISITS);
    assert_int_equal(info_of(&server).waiting_bytes, VISITS * BYTES);
}

static void bad_arguments_are_refused(void)
{
    struct couple c = couple_new(&one_node, 0);
    struct gpurdma_envelope envelope = {.size = sizeof(envelope)};
    struct gpurdma_address damaged = c.b.address;
    gpurdma_endpoint *endpoint = NULL;
    gpurdma_request request = 0;
    gpurdma_peer peer = 0;
    char byte = 0;
    damaged.bytes[20] ^= 1;
    must_fail(EBADMSG, gpurdma_peer_of(c.a.endpoint, &damaged, &peer));
    must_fail(EINVAL, gpurdma_endpoint_open(c.a.client, &(struct gpurdma_endpoint_opts){16, 100}, &endpoint));
    must_fail(EINVAL, gpurdma_send(NULL, c.a.other, 0, &byte, 1, NULL, &request));
    must_fail(EINVAL, gpurdma_send(c.a.endpoint, GPURDMA_ANY_PEER, 0, &byte, 1, NULL, &request));
    must_fail(EINVAL, gpurdma_send(c.a.endpoint, 99, 0, &byte, 1, NULL, &request));
    must_fail(EINVAL, gpurdma_send(c.a.endpoint, c.a.other, 0, NULL, 1, NULL, &request));
    must_fail(ERANGE, gpurdma_send(c.a.endpoint, c.a.other, 0, &byte, SIZE_MAX, NULL, &request));
    must_fail(EINVAL, gpurdma_send(c.a.endpoint, c.a.other, 0, &byte, 1, OPTS(.topic = 256), &request));
    must_fail(EINVAL, gpurdma_send(c.a.endpoint, c.a.other, 0, &byte, 1, OPTS(.signal = 1), &request));
    must_fail(EINVAL, gpurdma_sendv(c.a.endpoint, c.a.other, 0, NULL, 2, NULL, &request));
    must_fail(EINVAL, gpurdma_recv(c.a.endpoint, 99, 0, 0, &byte, 1, NULL, &request));
    must_fail(EINVAL, gpurdma_probe(c.a.endpoint, 99, 0, 0, 0, 0, 0, &envelope));
    must_fail(EINVAL, gpurdma_probe(c.a.endpoint, c.a.other, 0, 0, 0, 2, 0, &envelope));
    must_fail(EINVAL, (int)gpurdma_pipe_get(c.a.endpoint, GPURDMA_ANY_PEER, NULL, 0));
    require(!request && !peer && !endpoint);
    parties_greet(&c.a, &c.b);
    expect_no_message(&c.b);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASES_SHARED(every_size_arrives),
        CASE(an_endpoint_can_send_to_itself),
        CASES_SHARED(a_short_buffer_is_never_overrun),
        CASES_SHARED(vectors_are_cut_anywhere),
        CASES_SHARED(messages_of_any_size_keep_their_order),
        CASES_SHARED(sources_masks_and_topics_choose),
        CASES_SHARED(a_claimed_message_is_nobody_elses),
        CASES_SHARED(requests_can_be_cancelled_or_time_out),
        CASES_SHARED(a_synchronous_send_waits_for_its_receive),
        CASES_SHARED(a_hundred_thousand_can_wait),
        CASES_SHARED(a_deaf_receiver_delays_only_its_senders),
        CASES_SHARED(threads_share_an_endpoint),
        CASE(large_messages_use_the_programs_regions),
        CASE(a_slower_way_is_reported),
        CASES_SHARED(freeing_memory_cancels_the_messages_in_it),
        CASE(senders_that_come_and_go_get_less_room),
        CASE(bad_arguments_are_refused),
    };
    start_daemons();
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
