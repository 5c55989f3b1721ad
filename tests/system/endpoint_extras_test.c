/* Byte pipes, copies that carry a message, and the example. */
#include "client-lib/messages/records.h"
#include "tests/system/endpoint_cases.h"

#define MESSAGE(party, ...)                                                                                  \
    (&(struct gpurdma_message){.size = sizeof(struct gpurdma_message),                                       \
                               .endpoint = (party).endpoint,                                                 \
                               .to = (party).other,                                                          \
                               __VA_ARGS__})

static void a_pipe_carries_bytes_in_order(const void *setting)
{
    struct couple c = couple_new(setting, 0);
    struct buffer *here = unregistered(&c.a, MEMORY_MALLOC, 3 * MIB + 7, SEED);
    struct buffer *there = buffer_new(c.b.client, MEMORY_SHARED, here->size, 0);
    check_pipe(&c.a, here, SEED, &c.b, there);
    buffer_fill(there, OTHER_SEED);
    check_pipe(&c.b, there, OTHER_SEED, &c.a, here);
    expect_no_message(&c.b);
}

static int put_rest(const struct party *party, const struct buffer *buffer, size_t *done)
{
    struct gpurdma_range rest = {buffer->address + *done, buffer->size - *done};
    int bytes = (int)gpurdma_pipe_put(party->endpoint, party->other, &rest, 1);
    *done += bytes > 0 ? (size_t)bytes : 0;
    return bytes;
}

static int get_rest(const struct party *party, const struct buffer *buffer, size_t *done)
{
    struct gpurdma_range rest = {buffer->address + *done, MIN(buffer->size - *done, 50 * KIB)};
    int bytes = (int)gpurdma_pipe_get(party->endpoint, party->other, &rest, 1);
    *done += bytes > 0 ? (size_t)bytes : 0;
    return bytes;
}

static void a_full_pipe_stops_no_message_and_outlasts_its_writer(const void *setting)
{
    struct couple c = couple_new(setting, 0);
    struct buffer *source = buffer_new(c.a.client, MEMORY_MALLOC, MIB, SEED);
    struct buffer *target = buffer_new(c.b.client, MEMORY_MALLOC, MIB, 0);
    size_t put = 0, got = 0, back = 0;
    assert_int_equal(get_rest(&c.b, target, &got), 0);
    wait_until(must(put_rest(&c.a, source, &put)) == 0 && put == PIPE_WINDOW);
    parties_greet(&c.a, &c.b);
    assert_int_equal(put_rest(&c.a, source, &put), 0);
    gpurdma_endpoint_close(c.a.endpoint);
    must_fail(EOWNERDEAD, result_of(c.b.client, party_recv(&c.b, 1, NULL, 0, NULL)));
    must_fail(EOWNERDEAD, put_rest(&c.b, target, &back));
    while (got < put)
        require(get_rest(&c.b, target, &got) > 0);
    must_fail(EOWNERDEAD, get_rest(&c.b, target, &got));
    require(strstr(gpurdma_last_error(), "endpoint "));
    buffer_expect(target, 0, put, SEED, 0);
}

static struct gpurdma_layout whole_of(gpurdma_region *region, size_t bytes)
{
    return (struct gpurdma_layout){.size = sizeof(struct gpurdma_layout), .region = region, .bytes = bytes};
}

static void a_message_follows_its_copys_bytes(const void *setting)
{
    struct couple c = couple_new(setting, 0);
    struct buffer *near = buffer_new(c.a.client, MEMORY_SHARED, 8 * MIB, SEED);
    struct buffer *far = buffer_new(c.b.client, MEMORY_MALLOC, near->size, 0);
    gpurdma_region *attached = buffer_attach(c.a.client, far, READ_WRITE);
    uint8_t note[GPURDMA_CARRIED_MAX], got[GPURDMA_CARRIED_MAX];
    for (unsigned get = 0; get < 2; get++) {
        buffer_fill(get ? far : near, SEED + get);
        pattern_fill(note, sizeof(note), SEED, get);
        gpurdma_request receive = party_recv(&c.b, 5, got, sizeof(got), OPTS(.topic = 3));
        gpurdma_request copy =
            copy_start(get ? near->region : attached, 0, get ? attached : near->region, 0, near->size,
                       OPTS(.message = MESSAGE(c.a, .tag = 5, .buffer = note, .bytes = sizeof(note)),
                            .topic = 3, .flags = GPURDMA_WITH_DATA, .data = 99, .context = &c));
        memset(note, 0, sizeof(note));
        struct gpurdma_completion done = completion_of(c.b.client, receive);
        require(done.status == 0 && done.data == 99 && done.bytes == sizeof(got));
        buffer_expect_all(get ? near : far, SEED + get);
        assert_int_equal(pattern_match(got, sizeof(got), SEED, get), sizeof(got));
        done = completion_of(c.a.client, copy);
        require(done.status == 0 && done.bytes == near->size && done.context == &c);
    }
}

static void every_kind_of_copy_can_carry_one(const void *setting)
{
    struct couple c = couple_new(setting, 0);
    struct party self = c.a;
    struct buffer *near = buffer_new(c.a.client, MEMORY_SHARED, MIB, SEED), *fars[3];
    struct gpurdma_layout src = whole_of(near->region, MIB), layouts[3];
    const struct gpurdma_layout *dsts[] = {&layouts[0], &layouts[1], &layouts[2]};
    self.other = party_peer(&self, &self);
    for (size_t i = 0; i < ARRAY_SIZE(fars); i++) {
        fars[i] = buffer_new(c.b.client, MEMORY_SHARED, MIB, 0);
        layouts[i] = whole_of(buffer_attach(c.a.client, fars[i], READ_WRITE), MIB);
    }
    const struct gpurdma_copy_opts *opts[] = {OPTS(.message = MESSAGE(c.a, .tag = 1)), NULL,
                                              OPTS(.message = MESSAGE(self, .tag = 2))};
    gpurdma_request requests[3];
    gpurdma_prepared *prepared;
    must(gpurdma_prepare(dsts, 3, &src, &prepared));
    for (unsigned replay = 0; replay < 2; replay++) {
        buffer_fill(near, SEED + replay);
        must(replay ? gpurdma_replay(prepared, opts, NULL) : gpurdma_fan_out(dsts, 3, &src, opts, requests));
        must(result_of(c.b.client, party_recv(&c.b, 1, NULL, 0, NULL)));
        buffer_expect_all(fars[0], SEED + replay);
        must(result_of(self.client, party_recv(&self, 2, NULL, 0, NULL)));
        buffer_expect_all(fars[2], SEED + replay);
        for (size_t i = 0; !replay && i < ARRAY_SIZE(requests); i++)
            must(result_of(c.a.client, requests[i]));
        wait_until(buffer_holds(fars[1], 0, MIB, SEED + replay, 0));
    }

    const uint64_t to[] = {0, 8 * KIB}, from[] = {KIB, 2 * KIB};
    must(gpurdma_copy_pages(layouts[0].region, to, near->region, from, 2, KIB, opts[0], NULL));
    must(result_of(c.b.client, party_recv(&c.b, 1, NULL, 0, NULL)));
    buffer_expect(fars[0], 8 * KIB, KIB, SEED + 1, 2 * KIB);

    /* More than the ring has slots. */
    enum { MANY = 20000 };
    for (size_t i = 0; i < MANY; i++)
        must(gpurdma_copy(layouts[0].region, 0, near->region, 0, 0, opts[0], NULL));
    for (size_t i = 0; i < MANY; i++)
        must(result_of(c.b.client, party_recv(&c.b, 1, NULL, 0, NULL)));
    parties_greet(&c.a, &c.b);
    expect_no_message(&c.b);
}

static void a_failed_copy_sends_nothing(void)
{
    struct couple c = couple_new(&two_nodes, 0);
    struct buffer *near = buffer_new(c.a.client, MEMORY_SHARED, MIB, SEED);
    struct buffer *far = buffer_new(c.b.client, MEMORY_SHARED, MIB, 0);
    const char *token = share(far->region, READ_WRITE);
    gpurdma_region *attached = attach(c.a.client, token);
    const struct gpurdma_copy_opts *opts = OPTS(.message = MESSAGE(c.a, .tag = 1));
    gpurdma_request request = 0;
    must_fail(EINVAL, gpurdma_fetch_add(attached, 0, 1, NULL, opts, &request));
    must_fail(EINVAL, gpurdma_send(c.a.endpoint, c.a.other, 0, NULL, 0, opts, &request));
    must_fail(EINVAL, gpurdma_copy(attached, 0, near->region, 0, 1, OPTS(.message = MESSAGE(c.b)), &request));
    must_fail(EMSGSIZE,
              gpurdma_copy(attached, 0, near->region, 0, 1,
                           OPTS(.message = MESSAGE(c.a, .buffer = near->address, .bytes = 4097)), &request));
    require(!request);
    buffer_expect_all(far, 0);
    must(gpurdma_revoke(far->region, token));
    expect_failure(&c.a, copy_start(attached, 0, near->region, 0, MIB, opts), EKEYREVOKED, "token");
    parties_greet(&c.a, &c.b);
    expect_no_message(&c.b);
}

static void the_example_runs(void)
{
    const char *program = beside_program("../examples/messages");
    struct process *server =
        process_start(WORDS(program, "serve"), WORDS(scoped_text("GPURDMA_SOCKET=%s", daemons[1]->socket)));
    wait_until(strchr(file_text(server->log), '\n'));
    char *rest = file_text(server->log);
    struct output output = run_program(WORDS(program, "call", strsep(&rest, "\n")),
                                       WORDS(scoped_text("GPURDMA_SOCKET=%s", daemons[0]->socket)));
    require(output.status == 0 && strstr(output.out, "16777216 bytes"));
    assert_int_equal(process_wait(server), 0);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASES_SHARED(a_pipe_carries_bytes_in_order),
        CASES_SHARED(a_full_pipe_stops_no_message_and_outlasts_its_writer),
        CASES_SHARED(a_message_follows_its_copys_bytes),
        CASES_SHARED(every_kind_of_copy_can_carry_one),
        CASE(a_failed_copy_sends_nothing),
        CASE(the_example_runs),
    };
    start_daemons();
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
