/* The limits of docs/limits.md that only work which waits can reach: for a frozen peer, or for time to pass.
 */
#include <poll.h>

#include "proto/shm.h"
#include "proto/token.h"
#include "tests/support/layouts.h"
#include "tests/support/raw_client.h"
#include "tests/support/support.h"

static struct raw_client *silent_connection;
static struct daemon *silent_connections_daemon;

static struct daemon *patient_daemon(void)
{
    return daemon_start(&(struct daemon_options){.arguments = WORDS("--peer-timeout", "600s")});
}

static void expect_service(const struct daemon *daemon)
{
    gpurdma_client *client = client_open(daemon);
    struct buffer *from = buffer_new(client, MEMORY_SHARED, KIB, 1),
                  *to = buffer_new(client, MEMORY_SHARED, KIB, 0);
    must(copy_now(client, to->region, 0, from->region, 0, KIB, NULL));
    buffer_expect_all(to, 1);
}

static int attach_new_node(gpurdma_client *client, struct token token, unsigned flags)
{
    char text[GPURDMA_TOKEN_MAX];
    gpurdma_region *region;
    random_fill(&token.node, sizeof(token.node));
    token_format(&token, text);
    return gpurdma_attach_set(client, text, flags, &region, 1);
}

static void peers_of_a_client_and_a_node(void)
{
    enum { EACH = 2048, ALL = 16384 };
    need_descriptors(ALL + 200);
    struct daemon *near = patient_daemon(), *far = patient_daemon();
    struct token token;
    must(-(int)token_parse(share(buffer_new(client_open(far), MEMORY_SHARED, KIB, 0)->region, READ_WRITE),
                           &token));
    freeze(far->pid);
    for (int clients = 0; clients < ALL / EACH; clients++) {
        gpurdma_client *client = client_open(near);
        for (int i = 0; i < EACH; i++)
            must(attach_new_node(client, token, GPURDMA_ATTACH_NO_WAIT));
        must_fail(EDQUOT, attach_new_node(client, token, 0));
    }
    must_fail(EDQUOT, attach_new_node(client_open(near), token, 0));
    expect_text(gpurdma_last_error(), "peers");
    expect_service(near);
    thaw(far->pid);
}

static void layouts_that_wait_in_the_daemon(void)
{
    /* Each request holds a little over 8 bytes a page, so the 128th would pass 1 GiB. */
    enum { PAGES = 1 << 20, HELD = 127 };
    struct daemon *near = patient_daemon(), *far = patient_daemon();
    gpurdma_client *client = client_open(near);
    struct buffer *target = buffer_new(client_open(far), MEMORY_SHARED, 2 * PAGES, 0);
    gpurdma_region *sources[] = {buffer_new(client, MEMORY_SHARED, PAGES, 1)->region,
                                 buffer_new(client, MEMORY_SHARED, PAGES, 2)->region};
    uint64_t *pages = scoped_alloc(PAGES * sizeof(*pages));
    for (size_t i = 0; i < PAGES; i++)
        pages[i] = i ^ 1;
    const struct gpurdma_layout *dst =
        LAYOUT(CONTIGUOUS, .region = buffer_attach(client, target, READ_WRITE), .bytes = 2 * PAGES);
    const struct gpurdma_layout *src = LAYOUT(PAGES, .bytes = 1, .count = PAGES, .pages = pages,
                                              .page_stride = 1, .regions = sources, .region_count = 2);
    gpurdma_prepared *prepared;
    must(gpurdma_prepare(&dst, 1, src, &prepared));

    gpurdma_request requests[HELD + 1];
    freeze(far->pid);
    for (size_t i = 0; i <= HELD; i++)
        must(gpurdma_replay(prepared, NULL, &requests[i]));
    must_fail(EDQUOT, result_of(client, requests[HELD]));
    expect_text(gpurdma_last_error(), "layouts");
    expect_service(near);

    thaw(far->pid);
    for (size_t i = 0; i < HELD; i++)
        must(result_of(client, requests[i]));
    must(gpurdma_replay(prepared, NULL, requests));
    must(result_of(client, requests[0]));
    gpurdma_prepared_close(prepared);
}

static void a_connection_that_says_nothing_is_closed(void)
{
    struct pollfd hung_up = {silent_connection->socket, POLLRDHUP, 0};
    assert_int_equal(poll(&hung_up, 1, PATIENCE_MS), 1);
    expect_text(daemon_log(silent_connections_daemon), "connected and said nothing");
    expect_service(silent_connections_daemon);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(peers_of_a_client_and_a_node),
        CASE(layouts_that_wait_in_the_daemon),
        CASE(a_connection_that_says_nothing_is_closed),
    };
    /* Its 30 s pass while the other cases run. */
    silent_connections_daemon = daemon_start(NULL);
    silent_connection = raw_connect(silent_connections_daemon);
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
