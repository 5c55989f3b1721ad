/* The daemon trusts no client: one that does without the library gains nothing and harms only itself. */
#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>

#include "proto/layout/layout.h"
#include "proto/shm.h"
#include "tests/support/raw_client.h"
#include "tests/support/support.h"

#define SIZE (64 * KIB)
#define COPY(...) ((struct ring_request){.op = RING_COPY, .priority = PRIORITY_NORMAL, __VA_ARGS__})

enum { OWN = 1, READABLE, WRITABLE, NO_HANDLE };

struct intruder {
    struct raw_client *raw;
    uint8_t *memory;
};

static struct intruder intruder_new(const struct scene *scene, bool may_write)
{
    struct raw_client *raw = raw_open(scene->near_daemon);
    uint8_t *memory = raw_alloc(raw, OWN, SIZE);
    pattern_fill(memory, SIZE, NEW_SEED, 0);
    must(raw_attach(raw, READABLE, share(scene->far->region, GPURDMA_READ), 0));
    if (may_write)
        must(raw_attach(raw, WRITABLE, share(scene->far->region, GPURDMA_WRITE), 0));
    return (struct intruder){raw, memory};
}

static int fetch_add(struct raw_client *raw, uint32_t handle, uint64_t offset)
{
    return raw_request(raw, (struct ring_request){.op = RING_ATOMIC,
                                                  .flags = RING_OPTIONS,
                                                  .word_handle = handle,
                                                  .word_offset = offset,
                                                  .word_operand = 1,
                                                  .word_kind = ATOMIC_ADD});
}

static int put_two_pages(struct raw_client *raw, uint64_t second_offset, uint64_t size)
{
    struct {
        uint64_t position;
        uint32_t kind, count;
        uint64_t start, unit, offsets[2];
    } extent = {0, LAYOUT_PAGES, 2, 0, KIB, {0, second_offset}};
    _Static_assert(sizeof(extent) == 8 + sizeof(struct layout) + 16, "the encoding of two pages");
    require(pwrite(raw->arena, &extent, sizeof(extent), 0) == sizeof(extent));
    return raw_request(raw,
                       COPY(.dst = WRITABLE, .src = OWN, .size = size, .dst_layout_bytes = sizeof(extent)));
}

static void ring_entries_are_checked(const void *setting)
{
    struct scene scene = scene_new(setting, SIZE);
    struct intruder intruder = intruder_new(&scene, true);
    struct raw_client *raw = intruder.raw;
    must_fail(ERANGE, raw_request(raw, COPY(.dst = WRITABLE, .src = OWN, .size = SIZE, .dst_at = 1)));
    must_fail(ERANGE, raw_request(raw, COPY(.dst = WRITABLE, .src = OWN, .size = 16, .src_at = SIZE - 15)));
    must_fail(ERANGE,
              raw_request(raw, COPY(.dst = OWN, .src = READABLE, .size = 16, .src_at = UINT64_MAX - 7)));
    must_fail(ERANGE, raw_request(raw, COPY(.dst = OWN, .src = READABLE, .size = UINT64_MAX)));
    must_fail(EACCES, raw_request(raw, COPY(.dst = READABLE, .src = OWN, .size = 8)));
    must_fail(EACCES, raw_request(raw, COPY(.dst = OWN, .src = WRITABLE, .size = 8)));
    must_fail(EINVAL, raw_request(raw, COPY(.dst = NO_HANDLE, .src = OWN, .size = 8)));
    must_fail(EINVAL, raw_request(raw, COPY(.dst = OWN, .src = UINT32_MAX, .size = 8)));
    must_fail(EINVAL, raw_request(raw, COPY(.dst = OWN, .src = OWN, .size = 8, .dst_at = 7)));
    must_fail(EINVAL,
              raw_request(raw, (struct ring_request){.op = 200, .dst = WRITABLE, .src = OWN, .size = 8}));
    must_fail(EACCES, fetch_add(raw, READABLE, 0));
    must_fail(EACCES, fetch_add(raw, WRITABLE, 0));
    must_fail(ERANGE, fetch_add(raw, OWN, SIZE));
    must_fail(EINVAL, fetch_add(raw, OWN, 1));
    must_fail(ERANGE, put_two_pages(raw, SIZE - KIB + 1, 2 * KIB));
    assert_true(put_two_pages(raw, KIB, 3 * KIB) < 0);
    must_fail(ERANGE, raw_attach(raw, NO_HANDLE, scene.token, 1));
    scene_expect_service(&scene);
    scene_expect_untouched(&scene);
    assert_int_equal(pattern_match(intruder.memory, SIZE, NEW_SEED, 0), SIZE);

    must(put_two_pages(raw, SIZE - KIB, 2 * KIB));
    buffer_expect(scene.far, SIZE - KIB, KIB, NEW_SEED, KIB);
}

static void one_bad_entry_in_a_batch_fails_alone(const void *setting)
{
    enum { COUNT = 64, BAD = 29, CELL = 16 };
    struct scene scene = scene_new(setting, SIZE);
    struct raw_client *raw = intruder_new(&scene, true).raw;
    for (uint64_t i = 1; i <= COUNT; i++)
        raw_submit(raw, COPY(.dst = WRITABLE, .src = OWN, .size = CELL, .src_at = i * CELL,
                             .dst_at = i == BAD ? SIZE - 1 : i * CELL));
    raw_ring(raw);
    for (uint64_t i = 1; i <= COUNT; i++) {
        uint64_t id = raw_reap(raw);
        assert_int_equal(raw->rings->results[ring_slot(id)].status, id == BAD ? -ERANGE : 0);
        buffer_expect(scene.far, id * CELL, CELL, id == BAD ? FAR_SEED : NEW_SEED, id * CELL);
    }
    buffer_expect(scene.far, SIZE - 8, 8, FAR_SEED, SIZE - 8);
}

static int register_descriptor(struct raw_client *raw, int fd)
{
    Ctl__RegionSpec spec = CTL__REGION_SPEC__INIT, *specs = &spec;
    spec.handle = OWN;
    spec.size = SIZE;
    spec.shared = true;
    Ctl__Register add = CTL__REGISTER__INIT;
    add.n_regions = 1;
    add.regions = &specs;
    Ctl__Call call = CTL__CALL__INIT;
    call.body_case = CTL__CALL__BODY_ADD;
    call.add = &add;
    int status = raw_call(raw, &call, &fd, 1)->status;
    close(fd);
    return status;
}

/* Touching either would kill the daemon with SIGBUS. */
static void memory_that_is_short_or_can_shrink_is_refused(void)
{
    struct raw_client *raw = raw_open(daemon_start(NULL));
    int unsealed = must_sys(memfd_create("unsealed", MFD_CLOEXEC));
    must_sys(ftruncate(unsealed, SIZE));
    must_fail(EINVAL, register_descriptor(raw, unsealed));
    must_fail(EINVAL, register_descriptor(raw, must(shm_create("short", SIZE / 2))));
    must(register_descriptor(raw, must(shm_create("sound", SIZE))));
}

static void versions_are_agreed_or_refused(void)
{
    struct scene scene = scene_new(&one_node, SIZE);
    const Ctl__Reply *refusal =
        raw_hello(raw_connect(scene.near_daemon), CONTROL_VERSION + 1, CONTROL_VERSION + 5);
    must_fail(EPROTONOSUPPORT, refusal->status);
    assert_non_null(strstr(refusal->error, "upgrade"));
    const Ctl__Reply *welcome =
        raw_hello(raw_connect(scene.near_daemon), CONTROL_VERSION, CONTROL_VERSION + 5);
    must(welcome->status);
    assert_int_equal(welcome->welcome->version, CONTROL_VERSION);
    scene_expect_service(&scene);
}

/* Mostly near a limit, where a check could be off. */
static uint64_t plausible(uint64_t *random)
{
    static const uint64_t near[] = {0, 0, 8, 4 * KIB, SIZE, UINT64_MAX};
    uint64_t choice = random_next(random);
    return choice % 8 == 0 ? choice : near[choice / 8 % ARRAY_SIZE(near)] + (choice >> 32) % 3 * 8 - 8;
}

static struct ring_request random_request(uint64_t *random)
{
    uint8_t dice[12];
    pattern_fill(dice, sizeof(dice), random_next(random), 0);
    struct ring_request request = {.op = dice[0] % 4 ? RING_COPY : dice[0] / 4 % 6,
                                   .flags = dice[1] % 4,
                                   .priority = dice[2] % 4,
                                   .queue = dice[3],
                                   .dst = 1 + dice[4] % 3,
                                   .src = 1 + dice[5] % 3,
                                   .word_handle = dice[6] % 4,
                                   .word_kind = dice[7] % 5,
                                   .dst_layout_bytes = dice[8] < 32 ? dice[9] : 0,
                                   .src_layout_bytes = dice[10] < 32 ? dice[11] : 0};
    uint64_t *numbers[] = {&request.size, &request.dst_at, &request.src_at, &request.word_offset,
                           &request.word_operand};
    for (size_t i = 0; i < ARRAY_SIZE(numbers); i++)
        *numbers[i] = plausible(random);
    return request;
}

/* Submits wild requests, and then overwrites them, or the whole rings, under the daemon's hands. */
static void scribble(struct raw_client *raw, uint64_t seed)
{
    for (int i = 0; i < 3000; i++)
        raw_submit(raw, random_request(&seed));
    raw_ring(raw);
    raw_reap(raw);
    if (seed % 2) {
        pattern_fill(raw->rings, sizeof(*raw->rings), seed, 0);
        raw->submitted += seed % 3 ? 500 : (uint32_t)seed;
    } else {
        for (int i = 0; i < 3000; i++) {
            struct ring_request request = random_request(&seed);
            ring_write(raw->rings, random_next(&seed) % 3000, &request);
            raw->rings->submissions[raw->submitted++] = random_next(&seed) & (RING_CANCEL | (RING_SLOTS - 1));
        }
    }
    raw_ring(raw);
}

static void scribbling_on_the_rings_harms_nobody_else(const void *setting)
{
    struct scene scene = scene_new(setting, SIZE);
    uint64_t clients = daemon_number(scene.near_daemon, "clients");
    for (uint64_t seed = 1; seed <= 12; seed++) {
        uint64_t mark = cleanup_mark();
        scribble(intruder_new(&scene, false).raw, seed);
        scene_expect_service(&scene);
        cleanup_to(mark);
    }
    wait_until(daemon_number(scene.near_daemon, "clients") == clients);
    scene_expect_untouched(&scene);
}

static void garbage_and_unread_replies_harm_nobody_else(void)
{
    struct scene scene = scene_new(&one_node, SIZE);
    struct raw_client *babbler = raw_open(scene.near_daemon), *deaf = raw_open(scene.near_daemon);
    struct raw_client *mute = raw_connect(scene.near_daemon);
    require(write(babbler->socket, scene.near->address, KIB) == KIB);
    require(write(mute->socket, "\x40\0\0", 3) == 3);
    Ctl__Report report = CTL__REPORT__INIT;
    report.topic = "status";
    Ctl__Call call = CTL__CALL__INIT;
    call.body_case = CTL__CALL__BODY_REPORT;
    call.report = &report;
    must_sys(fcntl(deaf->socket, F_SETFL, O_NONBLOCK));
    /* The daemon must stop reading or hang up, rather than keep all the replies. */
    while (poll(&(struct pollfd){.fd = deaf->socket, .events = POLLOUT}, 1, A_WHILE_MS) == 1 &&
           message_send(deaf->socket, &call.base, NULL, 0) == 0)
        require(++call.serial < 300000);
    scene_expect_service(&scene);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASES_EVERYWHERE(ring_entries_are_checked),
        CASES_SHARED(one_bad_entry_in_a_batch_fails_alone),
        CASE(memory_that_is_short_or_can_shrink_is_refused),
        CASE(versions_are_agreed_or_refused),
        CASES_EVERYWHERE(scribbling_on_the_rings_harms_nobody_else),
        CASE(garbage_and_unread_replies_harm_nobody_else),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
