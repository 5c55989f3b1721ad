/* Changing the cluster key under load, and encrypted TCP data. */
#include <sys/socket.h>
#include <sys/stat.h>

#include "tests/support/support.h"
#include "tests/system/mock_peer.h"

#define SIZE (2 * MIB + 77)
#define PATIENT WORDS("--peer-timeout", "30s")

static struct scene scene_between(struct daemon *near, struct daemon *far)
{
    struct scene scene = {.near_daemon = near, .far_daemon = far, .size = SIZE};
    scene.owner = client_open(far);
    scene.client = client_open(near);
    scene.far = buffer_new(scene.owner, MEMORY_SHARED, SIZE, FAR_SEED);
    scene.near = buffer_new(scene.client, MEMORY_SHARED, SIZE, NEAR_SEED);
    scene.token = share(scene.far->region, READ_WRITE);
    scene.attached = attach(scene.client, scene.token);
    return scene;
}

static const char *copy_of(const char *key_file)
{
    return scratch_file("key", file_text(key_file));
}

static struct daemon *start_with_key(const char *key_file)
{
    return daemon_start(&(struct daemon_options){.key_file = copy_of(key_file), .arguments = PATIENT});
}

static struct output give_key(const struct daemon *daemon, const char *key_file)
{
    must_sys(rename(copy_of(key_file), daemon->options.key_file));
    return daemon_ctl(daemon, WORDS("reload"));
}

static struct output rekey(const char *step, const char *key_file)
{
    return run_program(WORDS(beside_program("../bin/gpurdmactl"), "rekey", step, key_file), NULL);
}

static void expect_reach(const struct daemon *from, const struct daemon *to)
{
    require(daemon_ctl(from, WORDS("ping", to->address, "--count", "1")).status == 0);
}

static void the_key_changes_without_a_pause(void)
{
    const char *key = new_key_file();
    struct daemon *daemons[] = {start_with_key(key), start_with_key(key)}, *left_behind = start_with_key(key);
    struct scene scene = scene_between(daemons[0], daemons[1]);
    gpurdma_client *stale = client_open(left_behind);
    gpurdma_request watch;
    must(gpurdma_watch(attach(stale, scene.token), NULL, &watch));

    uint64_t seed = NEW_SEED;
    for (const char *const *step = WORDS("add", "use", "drop"); *step; step++) {
        require(rekey(*step, key).status == 0);
        for (int i = 0; i < 2; i++) {
            buffer_fill(scene.near, ++seed);
            gpurdma_request put = scene_put(&scene, NULL);
            require(give_key(daemons[i], key).status == 0);
            expect_reach(daemons[0], daemons[1]);
            expect_reach(daemons[1], daemons[0]);
            must(result_of(scene.client, put));
            buffer_expect_all(scene.far, seed);
            buffer_attach(scene.client, scene.far, GPURDMA_READ);
        }
    }
    assert_int_equal(daemon_counter(daemons[0], "retries"), 0);

    /* A daemon that never had the old key takes the old token, and one that has only that is cut off. */
    attach(client_open(start_with_key(key)), scene.token);
    must_fail(EHOSTUNREACH, result_of(stale, watch));
    gpurdma_region *region;
    must_fail(EKEYREJECTED, gpurdma_attach(stale, scene.token, &region));

    struct output refused = give_key(daemons[0], new_key_file());
    require(refused.status && strstr(refused.err, "rekey"));
    expect_reach(daemons[0], daemons[1]);
}

static void rekey_refuses_steps_out_of_order(void)
{
    const char *key = new_key_file(), *before = file_text(key);
    require(rekey("use", key).status && rekey("drop", key).status && rekey("other", key).status);
    assert_string_equal(file_text(key), before);
    must_sys(chmod(key, 0640));
    require(rekey("add", key).status == 0 && strstr(rekey("add", key).err, "already"));
    require(strncmp(file_text(key), before, strlen(before)) == 0);
    struct stat status;
    must_sys(stat(key, &status));
    assert_int_equal(status.st_mode & 0777, 0640);

    require(strstr(rekey("drop", key).err, "rekey use"));
    require(rekey("use", key).status == 0 && strstr(rekey("use", key).err, "already"));
    require(rekey("drop", key).status == 0 && !strstr(file_text(key), before));
}

/* The relay's thread writes it. */
struct tap {
    uint8_t sample[16];
    bool seen;
    int flips; /* of a bit in a large read, still to be made */
};

static void look_and_flip(void *context, uint8_t *bytes, size_t size)
{
    struct tap *tap = context;
    if (memmem(bytes, size, tap->sample, sizeof(tap->sample)))
        __atomic_store_n(&tap->seen, true, __ATOMIC_RELAXED);
    if (size > 8 * KIB && __atomic_load_n(&tap->flips, __ATOMIC_RELAXED) > 0) {
        __atomic_fetch_sub(&tap->flips, 1, __ATOMIC_RELAXED);
        bytes[size / 2] ^= 1;
    }
}

/* A put and a get, large and small, of bytes that repeat the sample. */
static bool payload_shows(const struct scene *scene, struct tap *tap)
{
    __atomic_store_n(&tap->seen, false, __ATOMIC_RELAXED);
    for (size_t i = 0; i < SIZE; i++)
        scene->near->address[i] = tap->sample[i % sizeof(tap->sample)];
    must(result_of(scene->client, scene_put(scene, NULL)));
    must(result_of(scene->client, scene_get(scene, NULL)));
    must(copy_now(scene->client, scene->attached, 0, scene->near->region, 0, 64, NULL));
    require(memcmp(scene->near->address, scene->far->address, SIZE) == 0);
    return __atomic_load_n(&tap->seen, __ATOMIC_RELAXED);
}

/* Only one of the two asks for it. */
static void encryption_hides_and_guards_the_payload(const void *dialer_asks)
{
    static struct tap tap = {.sample = "a secret payload"};
    const char *config = scratch_file("config", "[daemon]\n");
    const char *const *asking = words_join(PATIENT, WORDS("--config", config));
    struct relay *relay = relay_start();
    relay_tap(relay, look_and_flip, &tap);
    struct daemon *far =
        daemon_start_behind(relay, &(struct daemon_options){.arguments = dialer_asks ? PATIENT : asking});
    struct daemon *near = daemon_start(&(struct daemon_options){.arguments = dialer_asks ? asking : PATIENT});
    struct scene scene = scene_between(near, far);
    require(payload_shows(&scene, &tap));

    must_sys(rename(scratch_file("config", "[daemon]\ntcp-encryption = yes\n"), config));
    require(daemon_ctl(dialer_asks ? near : far, WORDS("reload")).status == 0);
    buffer_attach(scene.client, scene.far, GPURDMA_READ); /* by now both know that the plain lanes are gone */
    require(!payload_shows(&scene, &tap));

    for (int get = 0; get < 2; get++) {
        buffer_fill(get ? scene.far : scene.near, NEW_SEED + get);
        __atomic_store_n(&tap.flips, 1, __ATOMIC_RELAXED);
        must(result_of(scene.client, get ? scene_get(&scene, NULL) : scene_put(&scene, NULL)));
        buffer_expect_all(get ? scene.near : scene.far, NEW_SEED + get);
        assert_int_equal(daemon_counter(get ? near : far, "tcp_forgeries"), 1);
    }
}

static void a_peer_cannot_have_a_plain_connection(void)
{
    struct daemon *daemon = daemon_start(
        &(struct daemon_options){.listen = "127.0.0.1:0",
                                 .key_file = new_key_file(),
                                 .arguments = words_join(PATIENT, WORDS("--tcp-encryption", "yes"))});
    struct token token;
    require(token_parse(share(buffer_new(client_open(daemon), MEMORY_SHARED, 8, 0)->region, GPURDMA_READ),
                        &token) == CAUSE_NONE);
    Peer__Hello hello = mock_hello(&token.node);
    struct mock_peer *mock = mock_dial(daemon);
    mock_greet(mock, &hello);

    struct data_opening opening = mock_opening(mock, 1, PRIORITY_NORMAL);
    struct ticket answer;
    int fd = visit(daemon, &opening, sizeof(opening));
    require(recv(fd, &answer, sizeof(answer), MSG_WAITALL) == sizeof(answer) && answer.encrypted);
    struct frame pings[4] = {{FRAME_PING, .length = sizeof(struct frame)}};
    must_sys(send(fd, pings, sizeof(pings), MSG_NOSIGNAL));
    assert_int_equal(bytes_until_closed(fd), 0);
    assert_int_equal(daemon_counter(daemon, "tcp_forgeries"), 1);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(the_key_changes_without_a_pause),
        CASE(rekey_refuses_steps_out_of_order),
        CASE_WITH("encryption_hides_and_guards_the_payload/dialer", encryption_hides_and_guards_the_payload,
                  "yes"),
        CASE_WITH("encryption_hides_and_guards_the_payload/acceptor", encryption_hides_and_guards_the_payload,
                  NULL),
        CASE(a_peer_cannot_have_a_plain_connection),
    };
    signal(SIGPIPE, SIG_IGN);
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
