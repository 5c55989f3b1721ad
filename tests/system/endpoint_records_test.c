/* A peer whose records make no sense, and what the token of a receive reaches. */
#include "client-lib/grant.h"
#include "client-lib/messages/outbox.h"
#include "tests/system/endpoint_cases.h"

#define HEADER(kind, flags, id) ((uint64_t)(kind) | (uint64_t)(flags) << 8 | (uint64_t)(id) << 32)
#define WORDS_MAX 8
#define OFFER_ID 1 /* of the first long message on a pair */

struct nonsense {
    const char *what;
    uint32_t bytes;
    uint64_t words[WORDS_MAX];
};

static void write_by_hand(const struct party *party, const void *record, uint32_t bytes)
{
    progress_lock(party->endpoint->progress);
    outbox_note(peers_find(&party->endpoint->peers, party->other), record, bytes);
    progress_unlock(party->endpoint->progress);
}

/* The victim has an offer of its own out, and one of the writer's that it has not accepted. */
static void expect_the_pair_to_end(const struct couple *hosts, const struct nonsense *nonsense, int error)
{
    struct couple c = {party_beside(&hosts->a, 0), hosts->b};
    parties_meet(&c.a, &c.b);
    parties_greet(&c.a, &c.b);
    uint8_t *buffer = scoped_alloc(LARGEST_SIZE);
    gpurdma_request offered = party_send(&c.b, 1, buffer, LARGEST_SIZE, NULL);
    gpurdma_request posted = party_recv(&c.b, 2, NULL, 0, NULL);
    gpurdma_request theirs = party_send(&c.a, 3, buffer, LARGEST_SIZE, NULL);
    party_probe(&c.a, 1, 0);
    party_probe(&c.b, 3, 0);
    write_by_hand(&c.a, nonsense->words, nonsense->bytes);
    if (result_of(c.b.client, posted) != -error)
        fail_because("%s did not end the pair as it should", nonsense->what);
    expect_failure(&c.b, offered, error, "endpoint ");
    require(result_of(c.a.client, theirs) < 0);
    gpurdma_endpoint_close(c.a.endpoint);
}

static void nonsense_ends_its_pair_and_no_other(const void *setting)
{
    static const struct nonsense all[] = {
        {"half a header", 4, {RECORD_WHOLE}},
        {"an unknown kind", 8, {HEADER(200, 0, 0)}},
        {"a message without its tag", 8, {HEADER(RECORD_WHOLE, 0, 0)}},
        {"a message without its data", 16, {HEADER(RECORD_WHOLE, RECORD_HAS_DATA, 0)}},
        {"a short envelope", 24, {HEADER(RECORD_OFFER, 0, 9)}},
        {"an offer of too much", 32, {HEADER(RECORD_OFFER, 0, 9), 0, 0, UINT64_MAX}},
        {"an id that is in use", 32, {HEADER(RECORD_OFFER, 0, OFFER_ID), 0, 0, 1}},
        {"a push of nothing", 32, {HEADER(RECORD_PUSH, 0, 9)}},
        {"a push beyond its credit", 32, {HEADER(RECORD_PUSH, 0, 9), 0, 0, 1ULL << 40}},
        {"a fragment that nobody asked for", 16, {HEADER(RECORD_FRAGMENT, 0, OFFER_ID)}},
        {"a copy that nobody asked for", 8, {HEADER(RECORD_PLACED, 0, OFFER_ID)}},
        {"the failure of such a copy", 8, {HEADER(RECORD_UNPLACED, 0, OFFER_ID)}},
        {"an accept of more than was offered", 24, {HEADER(RECORD_ACCEPT, 0, OFFER_ID), LARGEST_SIZE + 1}},
        {"an accept without its token", 40, {HEADER(RECORD_ACCEPT, 0, OFFER_ID), 8, 1, 0, 8}},
        {"a token without an end", 48, {HEADER(RECORD_ACCEPT, 0, OFFER_ID), 8, 1, 0, 8, UINT64_MAX}},
        {"targets that do not add up", 48, {HEADER(RECORD_ACCEPT, 0, OFFER_ID), 8, 1, 0, 9}},
        {"too many targets", 48, {HEADER(RECORD_ACCEPT, 0, OFFER_ID), 8, 1ULL << 60}},
        {"a short stop", 8, {HEADER(RECORD_WITHDRAW, 0, OFFER_ID)}},
        {"a short credit", 16, {HEADER(RECORD_CREDIT, 0, 0)}},
        {"an empty piece of a pipe", 8, {HEADER(RECORD_PIPE, 0, 0)}},
    };
    struct couple c = couple_new(setting, 0);
    for (size_t i = 0; i < ARRAY_SIZE(all); i++)
        expect_the_pair_to_end(&c, &all[i], EPROTO);
    const uint64_t later = MESSAGES_VERSION + 1;
    expect_the_pair_to_end(&c,
                           &(struct nonsense){"a later version",
                                              sizeof(struct credit_record),
                                              {HEADER(RECORD_CREDIT, 0, 0), later | later << 32}},
                           EPROTONOSUPPORT);
    parties_greet(&c.a, &c.b);
    assert_int_equal(info_of(&c.b).waiting, 0);
}

static int put(const struct buffer *source, const struct gpurdma_layout *dst, uint64_t bytes,
               const struct gpurdma_copy_opts *opts)
{
    struct gpurdma_layout src = {.size = sizeof(src), .region = source->region, .bytes = bytes};
    gpurdma_request request;
    must(gpurdma_copy_layout(dst, &src, opts, &request));
    return result_of(source->client, request);
}

#define LAYOUT(...) (&(struct gpurdma_layout){.size = sizeof(struct gpurdma_layout), __VA_ARGS__})
#define LIST(...)                                                                                            \
    LAYOUT(.kind = GPURDMA_LAYOUT_PIECES, .pieces = (struct gpurdma_piece[]){__VA_ARGS__}, .count = 2)

static void a_token_for_pieces_reaches_nothing_else(const void *setting)
{
    enum { SIZE = 4096, FIRST = 1024, SECOND_AT = 3072, BYTES = 512 };
    struct couple c = couple_new(setting, 0);
    struct buffer *source = buffer_new(c.a.client, MEMORY_SHARED, SIZE, SEED);
    struct buffer *target = buffer_new(c.b.client, MEMORY_SHARED, SIZE, OTHER_SEED);
    const struct gpurdma_piece pieces[] = {{target->region, FIRST, BYTES},
                                           {target->region, SECOND_AT, BYTES}};
    char token[GPURDMA_TOKEN_MAX];
    must_fail(ERANGE,
              grant_share_pieces(&(struct gpurdma_piece){target->region, SIZE, 1}, 1, GPURDMA_WRITE, token));
    must(grant_share_pieces(pieces, 2, GPURDMA_WRITE, token));
    gpurdma_region *far[2];
    must(gpurdma_attach_set(c.a.client, token, 0, far, 2));

    const struct gpurdma_layout *outside[] = {
        LAYOUT(.region = far[0], .offset = FIRST - 1, .bytes = 16),
        LAYOUT(.region = far[0], .offset = FIRST + BYTES - 15, .bytes = 16),
        LAYOUT(.region = far[0], .offset = SECOND_AT, .bytes = 16),
        LIST({far[0], FIRST, 8}, {far[0], 0, 8}),
        LIST({far[0], FIRST, 8}, {far[1], FIRST, 8}),
        LAYOUT(.kind = GPURDMA_LAYOUT_STRIDED, .region = far[0], .offset = FIRST, .bytes = 8, .dim_count = 1,
               .dims = {{2, BYTES}}),
        LAYOUT(.kind = GPURDMA_LAYOUT_PAGES, .regions = far, .region_count = 2, .pages = (uint64_t[]){1},
               .count = 1, .page_stride = FIRST, .bytes = 8),
    };
    for (size_t i = 0; i < ARRAY_SIZE(outside); i++)
        must_fail(ERANGE, put(source, outside[i], 16, NULL));
    must_fail(ERANGE, put(source, LAYOUT(.region = far[0], .offset = FIRST), 0,
                          OPTS(.signal = GPURDMA_SIGNAL_SET, .signal_region = far[0])));
    gpurdma_request neighbours[8];
    freeze(c.a.daemon->pid); /* so that they become one transfer */
    for (size_t i = 0; i < ARRAY_SIZE(neighbours); i++)
        must(gpurdma_copy(far[0], 16 * i, source->region, 0, 8, NULL, &neighbours[i]));
    thaw(c.a.daemon->pid);
    for (size_t i = 0; i < ARRAY_SIZE(neighbours); i++)
        must_fail(ERANGE, result_of(c.a.client, neighbours[i]));
    buffer_expect_all(target, OTHER_SEED);

    must(put(source, LIST({far[0], FIRST, BYTES}, {far[1], SECOND_AT, BYTES}), 2 * (uint64_t)BYTES, NULL));
    buffer_expect(target, FIRST, BYTES, SEED, 0);
    buffer_expect(target, SECOND_AT, BYTES, SEED, BYTES);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASES_SHARED(nonsense_ends_its_pair_and_no_other),
        CASES_SHARED(a_token_for_pieces_reaches_nothing_else),
    };
    start_daemons();
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
