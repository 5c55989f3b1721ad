/* One daemon in each of two guests, with two rails between them. The first guest owns the memory, and the
 * second makes the requests. Copies prefer rail 0, and the control connection is on rail 1. */
#include "tests/support/support.h"

#define SIZE (4 * MIB + 8191)
#define PIECES 16

static bool is_owner(void)
{
    const char *index = getenv("GUEST_INDEX");
    return index && strcmp(index, "0") == 0;
}

static const char *note_path(const char *name)
{
    return scoped_text("%s/%s", getenv("GUEST_SHARE"), name);
}

/* A note for the other guest, which sees all of it or nothing. */
static void tell(const char *name, const char *text)
{
    const char *draft = note_path(scoped_text("%s.draft", name));
    FILE *file = fopen(draft, "w");
    require(file && fputs(text, file) >= 0 && fclose(file) == 0);
    must_sys(rename(draft, note_path(name)));
}

static const char *hear(const char *name)
{
    const char *path = note_path(name);
    wait_within(2 * PATIENCE_MS, access(path, F_OK) == 0);
    return file_text(path);
}

static struct daemon *start_daemon(void)
{
    const char *key = note_path("key");
    if (is_owner()) {
        require(run_program(WORDS("cp", new_key_file(), key), NULL).status == 0);
        tell("key.ready", "");
    }
    hear("key.ready");
    const char *own_key = scratch_path("key");
    require(run_program(WORDS("install", "-m", "600", key, own_key), NULL).status == 0);
    return daemon_start(&(struct daemon_options){.verbs = true,
                                                 .listen = scoped_text("%s:0", getenv("GUEST_ADDR1")),
                                                 .key_file = own_key,
                                                 .arguments = WORDS("--peer-timeout", "16000")});
}

static struct daemon *daemon_here;

/* Shares a buffer with pattern 1, and checks it once the requester says that it holds this pattern. */
static void own(const char *name, uint64_t final_seed)
{
    struct buffer *buffer = buffer_new(client_open(daemon_here), MEMORY_SHARED, SIZE, 1);
    tell(name, share(buffer->region, READ_WRITE));
    hear(scoped_text("%s.done", name));
    buffer_expect_all(buffer, final_seed);
    tell(scoped_text("%s.checked", name), "");
}

static void let_owner_check(const char *name)
{
    tell(scoped_text("%s.done", name), "");
    hear(scoped_text("%s.checked", name));
}

static void start_pieces(gpurdma_region *dst, gpurdma_region *src, gpurdma_request requests[PIECES])
{
    size_t piece = SIZE / PIECES + 1;
    for (size_t i = 0; i < PIECES; i++)
        requests[i] = copy_start(dst, i * piece, src, i * piece, MIN(piece, SIZE - i * piece), NULL);
}

static void finish_pieces(gpurdma_client *client, const gpurdma_request requests[PIECES])
{
    for (size_t i = 0; i < PIECES; i++) {
        struct gpurdma_completion done = completion_of(client, requests[i]);
        if (done.status)
            fail_because("a copy failed: %s", done.cause);
        assert_string_equal(path_text(&done), "verbs");
    }
}

static void copy_pieces(gpurdma_client *client, gpurdma_region *dst, gpurdma_region *src)
{
    gpurdma_request requests[PIECES];
    start_pieces(dst, src, requests);
    finish_pieces(client, requests);
}

static uint64_t bytes_sent_on_rail_0(void)
{
    return strtoull(file_text("/sys/class/net/eth0/statistics/tx_bytes"), NULL, 10);
}

static bool a_put_uses_rail_0(const struct buffer *source, gpurdma_region *far)
{
    uint64_t before = bytes_sent_on_rail_0();
    copy_pieces(source->client, far, source->region);
    return bytes_sent_on_rail_0() - before >= SIZE / PIECES;
}

static void set_rail_0(const char *state)
{
    require(run_program(WORDS("ip", "link", "set", "eth0", state), NULL).status == 0);
}

static void bytes_cross_by_verbs(void)
{
    if (is_owner()) {
        own("cross", 2);
        return;
    }
    struct buffer *buffer = buffer_new(client_open(daemon_here), MEMORY_SHARED, SIZE, 0);
    gpurdma_region *far = attach(buffer->client, hear("cross"));
    copy_pieces(buffer->client, buffer->region, far);
    buffer_expect_all(buffer, 1);
    buffer_fill(buffer, 2);
    copy_pieces(buffer->client, far, buffer->region);
    require(daemon_counter(daemon_here, "verbs_bytes_read") >= SIZE);
    require(daemon_counter(daemon_here, "verbs_bytes_written") >= SIZE);
    require(daemon_counter(daemon_here, "tcp_bytes_sent") == 0);
    require(daemon_counter(daemon_here, "tcp_bytes_received") == 0);
    let_owner_check("cross");
}

/* The owner cuts the rail, so the requester's port stays up and only the silence tells. */
static void own_and_cut(void)
{
    struct buffer *buffer = buffer_new(client_open(daemon_here), MEMORY_SHARED, SIZE, 1);
    tell("cut", share(buffer->region, READ_WRITE));
    hear("cut.now");
    set_rail_0("down");
    tell("cut.made", "");
    hear("cut.done");
    buffer_expect_all(buffer, 3);
    tell("cut.checked", "");
    set_rail_0("up"); /* or the daemon's exit waits for packets that cannot leave */
}

static void a_cut_rail_fails_no_request(void)
{
    if (is_owner()) {
        own_and_cut();
        return;
    }
    struct buffer *source = buffer_new(client_open(daemon_here), MEMORY_SHARED, SIZE, 2);
    gpurdma_region *far = attach(source->client, hear("cut"));
    wait_until(a_put_uses_rail_0(source, far));
    uint64_t retries = daemon_counter(daemon_here, "retries");

    tell("cut.now", "");
    const char *made = note_path("cut.made");
    wait_until((copy_pieces(source->client, far, source->region), access(made, F_OK) == 0));
    buffer_fill(source, 3);
    copy_pieces(source->client, far, source->region);
    require(daemon_counter(daemon_here, "retries") > retries);
    let_owner_check("cut");
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {CASE(bytes_cross_by_verbs), CASE(a_cut_rail_fails_no_request)};
    daemon_here = start_daemon();
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
