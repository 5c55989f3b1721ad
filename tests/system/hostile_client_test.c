/* A client that spoils its shared memory, passes the wrong descriptors or reads nothing harms only itself.
 * Meanwhile another's copies and messages succeed, and afterwards the daemon holds no more than before. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client-lib/messages/records.h"
#include "proto/bounce.h"
#include "proto/device_queue.h"
#include "proto/pair.h"
#include "proto/shm.h"
#include "tests/support/raw_calls.h"
#include "tests/support/support.h"
#include "tests/support/traffic.h"

#define SIZE (32 * KIB)
#define DEPTH 64
enum { OWN = 1, STAGED, QUEUES, READABLE };

/* The client that behaves, and what the daemon holds for it. */
struct neighbours {
    struct scene scene;
    struct party near, far;
    unsigned descriptors, mappings;
    uint64_t regions, grants;
};

static unsigned shared_mappings(const struct daemon *daemon)
{
    unsigned count = 0;
    for (const char *at = file_text(scoped_text("/proc/%d/maps", daemon->pid)); (at = strstr(at, "/memfd:"));
         at++)
        count += strncmp(at, "/memfd:gpurdma-pool", strlen("/memfd:gpurdma-pool")) != 0;
    return count;
}

static void expect_service(const struct neighbours *good)
{
    const struct scene *scene = &good->scene;
    buffer_fill(scene->near, NEAR_SEED);
    must(result_of(scene->client, scene_get(scene, NULL)));
    buffer_expect_all(scene->near, FAR_SEED);
    must(result_of(scene->client, scene_put(scene, NULL)));
    buffer_expect_all(scene->far, FAR_SEED);
    parties_stream(&good->near, &good->far, (struct traffic){.count = 50, .max_bytes = 2 * KIB});
    parties_stream(&good->far, &good->near, (struct traffic){.count = 50, .max_bytes = 2 * KIB});
}

static struct neighbours neighbours_new(const struct setting *setting)
{
    struct neighbours good = {.scene = scene_new(setting, SIZE)};
    struct daemon *daemon = good.scene.near_daemon;
    good.near = party_new(daemon, 0);
    good.far = party_new(good.scene.far_daemon, 0);
    parties_meet(&good.near, &good.far);
    expect_service(&good);
    good.regions = daemon_number(daemon, "regions");
    good.grants = daemon_number(daemon, "grants");
    good.descriptors = open_descriptors(daemon->pid);
    good.mappings = shared_mappings(daemon);
    return good;
}

/* The descriptors were counted while the lanes to a peer might still be coming up. */
static void expect_nothing_left(const struct neighbours *good)
{
    struct daemon *daemon = good->scene.near_daemon;
    unsigned late_lanes = good->scene.setting->two_daemons ? PRIORITY_COUNT - 1 : 0;
    wait_until(shared_mappings(daemon) == good->mappings);
    wait_until(open_descriptors(daemon->pid) <= good->descriptors + late_lanes);
    wait_until(daemon_number(daemon, "regions") == good->regions);
    assert_int_equal(daemon_number(daemon, "grants"), good->grants);
    assert_int_equal(daemon_number(daemon, "requests_in_flight"), 0);
    assert_int_equal(daemon_number(daemon, "staging.in_use_bytes"), 0);
    expect_service(good);
}

struct area {
    uint8_t *bytes;
    size_t size;
};

enum { RINGS, ARENA, BOUNCE, DEVICE, PORT, MAILBOX, AREAS };

struct vandal {
    struct raw_client *raw;
    struct raw_port port;
    struct area areas[AREAS];
    int bounce, device;
    uint64_t random, rounds;
};

static void open_queues(struct vandal *vandal)
{
    uint32_t regions[] = {OWN, STAGED, READABLE};
    uint64_t bytes = device_map(1, DEPTH, ARRAY_SIZE(regions)).bytes;
    vandal->device = scoped_fd(shm_create("queues", bytes));
    vandal->areas[DEVICE] = (struct area){scoped_map(vandal->device, 0, bytes), bytes};
    must(raw_register(vandal->raw, REGION_SPEC(QUEUES, bytes, .shared = true), &vandal->device, 1)->status);
    for (int step = CTL__DEVICE__STEP__OPEN; step <= CTL__DEVICE__STEP__START; step++)
        must(raw_call(vandal->raw,
                      CALL(DEVICE, device,
                           BODY(Ctl__Device, ctl__device, step, 0, DEVICE_FORMAT, QUEUES, 1, DEPTH,
                                ARRAY_SIZE(regions), .n_regions = ARRAY_SIZE(regions), .regions = regions)),
                      NULL, 0)
                 ->status);
}

/* Returns the words of a pair with the endpoint, which the ring that this side writes follows at *ring. */
static struct pair_words *meet(const struct raw_port *port, const struct party *other, uint8_t **ring,
                               int *bell)
{
    struct note note = {.kind = NOTE_MEET};
    int fds[MEETING_FDS];
    memcpy(&note.address, &other->address, sizeof(note.address));
    do
        note_send(port->line, &note, NULL, 0);
    while (poll(&(struct pollfd){.fd = port->line, .events = POLLIN}, 1, 10 * A_WHILE_MS) == 0);
    unsigned side = raw_port_await(port, NOTE_MEETING, fds).side;
    struct pair_words *words = scoped_map(fds[MEETING_MEMORY], 0, PAIR_BYTES);
    shared_store(&words->sides[side].joined, 1);
    *ring = (uint8_t *)words + PAIR_WORDS_BYTES + side * PAIR_RING_BYTES;
    *bell = fds[MEETING_SOCKET];
    return words;
}

static void open_mailbox(struct vandal *vandal, const struct neighbours *good)
{
    struct pair_words *words;
    vandal->port = raw_port_new(vandal->raw);
    if (good->scene.setting->two_daemons) {
        words = scoped_map(vandal->port.memory, slot_offset(0), PAIR_BYTES);
        memcpy(&words->mirror.address, &good->far.address, sizeof(words->mirror.address));
        shared_store(&words->mirror.nonce, 1);
        raw_port_mark(&vandal->port, 0);
        wait_until(shared_load(&words->mirror.their_nonce));
    } else {
        words = meet(&vandal->port, &good->near, &(uint8_t *){NULL}, &(int){0});
    }
    vandal->areas[PORT] = (struct area){(uint8_t *)vandal->port.words, sizeof(struct port_words)};
    vandal->areas[MAILBOX] = (struct area){(uint8_t *)words, PAIR_BYTES};
}

static struct vandal *vandal_new(const struct neighbours *good, const char *readable, uint64_t seed)
{
    struct vandal *vandal = scoped_alloc(sizeof(*vandal));
    struct raw_client *raw = vandal->raw = raw_open(good->scene.near_daemon);
    vandal->random = seed;
    vandal->bounce = scoped_fd(shm_create("bounce", sizeof(struct bounce)));
    vandal->areas[RINGS] = (struct area){(uint8_t *)raw->rings, sizeof(struct rings)};
    vandal->areas[ARENA] = (struct area){scoped_map(raw->arena, 0, 4 * KIB), 4 * KIB};
    vandal->areas[BOUNCE] =
        (struct area){scoped_map(vandal->bounce, 0, sizeof(struct bounce)), sizeof(struct bounce)};
    raw_alloc(raw, OWN, SIZE);
    must(raw_call(raw, CALL(SET_BOUNCE, set_bounce, BODY(Ctl__SetBounce, ctl__set_bounce, )), &vandal->bounce,
                  1)
             ->status);
    must(raw_register(raw, REGION_SPEC(STAGED, SIZE, .may_stage = true), NULL, 0)->status);
    must(raw_attach(raw, READABLE, readable, 0));
    open_queues(vandal);
    open_mailbox(vandal, good);
    return vandal;
}

/* Sound work, so that there is something to spoil. */
static void work(struct vandal *vandal)
{
    static const uint64_t pages[] = {0, 2ULL << 32 | LAYOUT_PAGES, 0, KIB, 4 * KIB, 0};
    struct bounce *bounce = (struct bounce *)vandal->areas[BOUNCE].bytes;
    uint64_t dice = random_next(&vandal->random), number = vandal->rounds;
    memcpy(vandal->areas[ARENA].bytes, pages, sizeof(pages));
    raw_submit(vandal->raw, (struct ring_request){.op = RING_COPY,
                                                  .flags = RING_OPTIONS,
                                                  .dst = dice & 1 ? OWN : STAGED,
                                                  .src = READABLE,
                                                  .size = 2 * KIB,
                                                  .src_layout_bytes = dice & 2 ? sizeof(pages) : 0});
    shared_store(&bounce->done, shared_load(&bounce->posted));

    struct device_entry *entry =
        (struct device_entry *)(vandal->areas[DEVICE].bytes + device_map(1, DEPTH, 3).entries) +
        number % DEPTH;
    union device_header header = {
        .tag = device_tag(number, DEPTH), .op = DEVICE_COPY, .dst = dice >> 2 & 1, .src = 2};
    entry->target = entry->source = 0;
    entry->size = KIB;
    shared_store(&entry->header.word, header.word);
}

static void spoil(struct vandal *vandal, void *bytes, size_t size)
{
    uint64_t dice = random_next(&vandal->random), at = dice % size;
    pattern_fill((uint8_t *)bytes + at, MIN(size - at, 1ULL << (dice >> 32) % 12), dice | 1, 0);
}

/* The counts of the rings come last, since they get it disconnected. */
static void spoil_something(struct vandal *vandal, bool counts_too)
{
    struct raw_client *raw = vandal->raw;
    struct bounce *bounce = (struct bounce *)vandal->areas[BOUNCE].bytes;
    uint32_t slot = ring_slot(raw->last_id);
    const struct area hot[] = {{raw->rings->plain_lines[slot], RING_LINE_BYTES},
                               {raw->rings->option_lines[slot], RING_LINE_BYTES},
                               {vandal->areas[ARENA].bytes, 48},
                               {(uint8_t *)&bounce->posted, 3 * 64},
                               {(uint8_t *)&bounce->jobs[vandal->rounds % BOUNCE_JOBS], 64},
                               {(uint8_t *)raw->rings->results, sizeof(raw->rings->results)},
                               {vandal->areas[MAILBOX].bytes + PAIR_WORDS_BYTES, 256},
                               {vandal->areas[MAILBOX].bytes, sizeof(struct pair_words)},
                               {(uint8_t *)raw->rings, 4 * RING_LINE_BYTES}};
    uint64_t dice = random_next(&vandal->random);
    struct area area = dice % 2 ? hot[dice / 2 % (ARRAY_SIZE(hot) - !counts_too)]
                                : vandal->areas[!counts_too + dice / 2 % (AREAS - !counts_too)];
    spoil(vandal, area.bytes, area.size);
    if (dice % 61 == 0) {
        int fds[] = {vandal->bounce, vandal->device, raw->arena, vandal->port.memory, raw->rings_fd};
        fallocate(fds[dice / 61 % (ARRAY_SIZE(fds) - !counts_too)],
                  FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 8 * MIB);
    }
}

#define GENTLE_ROUNDS 400
#define ROUNDS 600

static void *vandalize(void *argument)
{
    struct vandal *vandal = argument;
    for (; vandal->rounds < ROUNDS; shared_store(&vandal->rounds, vandal->rounds + 1)) {
        work(vandal);
        raw_ring(vandal->raw);
        for (int i = 0; vandal->rounds >= DEPTH / 2 && i < 3; i++)
            spoil_something(vandal, vandal->rounds >= GENTLE_ROUNDS);
        raw_port_mark(&vandal->port, 0);
        usleep(50);
    }
    return NULL;
}

static void scribbling_everywhere_harms_nobody_else(const void *setting)
{
    struct neighbours good = neighbours_new(setting);
    const struct scene *scene = &good.scene;
    const char *readable = share(scene->far->region, GPURDMA_READ);
    good.grants += !scene->setting->two_daemons;
    for (uint64_t seed = 1; seed <= 6; seed++) {
        uint64_t mark = cleanup_mark();
        struct vandal *vandal = vandal_new(&good, readable, seed);
        pthread_t thread;
        require(pthread_create(&thread, NULL, vandalize, vandal) == 0);
        do {
            expect_service(&good);
            sleep_ms(5);
        } while (shared_load(&vandal->rounds) < ROUNDS);
        pthread_join(thread, NULL);
        cleanup_to(mark);
    }
    expect_nothing_left(&good);
    assert_true(daemon_counter(scene->near_daemon, "device_entries") > 0);
    assert_true(daemon_counter(scene->near_daemon, "library_bytes") > 0);
}

/* Well framed, and with small numbers, so that many get past the first check. */
static uint64_t write_record(uint8_t *ring, uint64_t position, uint64_t *random)
{
    uint64_t dice = random_next(random), *words = (uint64_t *)(ring + position);
    uint32_t count = dice % 8 ? 4 + dice / 8 % 3 : 1 + dice / 8 % 8;
    struct record_header header = {(dice >> 16) % (RECORD_UNPLACED + 1), (dice >> 24) % 16, 0, 0,
                                   (dice >> 32) % 3};
    memcpy(&words[1], &header, sizeof(header));
    for (uint32_t i = 2; i <= count; i++) {
        uint64_t value = random_next(random);
        words[i] = value % 8 ? value / 8 % 5 * 8 : value;
    }
    shared_store(&words[0], record_head(position, count * sizeof(uint64_t)));
    return position + roundup(RECORD_HEAD_BYTES + count * sizeof(uint64_t), 64); /* each has its own lines */
}

static void random_records_end_only_their_pair(void)
{
    struct neighbours good = neighbours_new(&one_node);
    uint64_t mark = cleanup_mark(), random = 1;
    struct raw_client *raw = raw_open(good.scene.near_daemon);
    uint8_t *large = scoped_alloc(LARGEST_SIZE), small[16];
    struct party victim = party_beside(&good.near, 0);
    for (int round = 0; round < 200; round++) {
        uint64_t inner = cleanup_mark(), position = 0;
        struct raw_port port = raw_port_new(raw);
        uint8_t *ring;
        int bell;
        meet(&port, &victim, &ring, &bell);
        party_aim(&victim, &port.address);
        gpurdma_request requests[] = {party_send(&victim, 0, large, LARGEST_SIZE, NULL),
                                      party_recv(&victim, 0, small, sizeof(small), NULL),
                                      party_recv(&victim, 1ULL << 40, NULL, 0, NULL)};
        for (int i = 0; i < 12; i++)
            position = write_record(ring, position, &random);
        shared_store((uint64_t *)(ring + position), record_head(position, UINT32_MAX));
        must_sys(send(bell, "", 1, MSG_NOSIGNAL) < 0 && errno != EPIPE ? -1 : 0);
        result_of(victim.client, requests[0]);
        result_of(victim.client, requests[1]);
        require(result_of(victim.client, requests[2]) < 0);
        cleanup_to(inner);
    }
    gpurdma_endpoint_close(victim.endpoint);
    cleanup_to(mark);
    expect_nothing_left(&good);
}

enum wrong { UNSEALED, SHORT, PIPE, STREAM, FOLDER, WRONG_KINDS };

static int open_wrong(enum wrong kind)
{
    int ends[2] = {-1, -1};
    if (kind == UNSEALED)
        must_sys(ftruncate(ends[0] = memfd_create("unsealed", MFD_CLOEXEC), (off_t)PORT_BYTES));
    else if (kind == SHORT)
        ends[0] = shm_create("short", KIB);
    else if (kind == FOLDER)
        ends[0] = open(scratch_folder("folder"), O_RDONLY | O_CLOEXEC);
    else
        must_sys(kind == PIPE ? pipe2(ends, O_CLOEXEC)
                              : socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
    if (ends[1] >= 0)
        scoped_fd(ends[1]);
    return scoped_fd(ends[0]);
}

static int try_hello(const struct daemon *daemon, const int *fds, size_t count)
{
    return raw_call(raw_connect(daemon),
                    CALL(HELLO, hello,
                         BODY(Ctl__Hello, ctl__hello, CONTROL_VERSION, CONTROL_VERSION, .rings = true)),
                    fds, count)
        ->status;
}

static void wrong_descriptors_are_refused_and_closed(void)
{
    struct neighbours good = neighbours_new(&one_node);
    const struct daemon *daemon = good.scene.near_daemon;
    uint64_t mark = cleanup_mark();
    struct raw_client *raw = raw_open(daemon);
    int sound = scoped_fd(shm_create("sound", PORT_BYTES)), many[300];
    uint8_t secret[ENDPOINT_SECRET_BYTES] = {0};
    Ctl__Call *bounce = CALL(SET_BOUNCE, set_bounce, BODY(Ctl__SetBounce, ctl__set_bounce, ));
    Ctl__Call *port =
        CALL(OPEN_PORT, open_port, BODY(Ctl__OpenPort, ctl__open_port, PAIR_VERSION, BYTES_OF(secret)));

    for (enum wrong kind = 0; kind < WRONG_KINDS; kind++) {
        int wrong = open_wrong(kind);
        must_fail(EINVAL, try_hello(daemon, (int[]){wrong, sound}, 2));
        must_fail(EINVAL, raw_call(raw, bounce, &wrong, 1)->status);
        must_fail(EINVAL, raw_register(raw, REGION_SPEC(OWN, SIZE, .shared = true), &wrong, 1)->status);
        must_fail(EINVAL, raw_call(raw, port, (int[]){sound, wrong}, 2)->status);
        if (kind < PIPE)
            continue;
        must_fail(EINVAL, try_hello(daemon, (int[]){sound, wrong}, 2));
        require(raw_register(raw, REGION_SPEC(OWN, SIZE, .file = true), &wrong, 1)->status < 0);
    }
    for (size_t i = 0; i < ARRAY_SIZE(many); i++)
        many[i] = sound;
    for (size_t count = 0; count <= ARRAY_SIZE(many); count += ARRAY_SIZE(many) / 2) {
        must_fail(EINVAL, try_hello(daemon, many, count));
        must_fail(EINVAL, raw_register(raw, REGION_SPEC(OWN, SIZE, .shared = true), many, count)->status);
        must_fail(EINVAL, raw_call(raw, port, many, count)->status);
    }
    cleanup_to(mark);
    expect_nothing_left(&good);
}

/* Only the arena may shrink, since the daemon does not map it. */
static void a_shrunken_arena_fails_its_own_request(void)
{
    struct neighbours good = neighbours_new(&one_node);
    struct raw_client *raw = raw_connect(good.scene.near_daemon);
    must_sys(dup3(open_wrong(UNSEALED), raw->arena, O_CLOEXEC));
    must(raw_hello(raw, CONTROL_VERSION, CONTROL_VERSION)->status);
    raw_alloc(raw, OWN, SIZE);
    struct ring_request copy = {
        .op = RING_COPY, .dst = OWN, .src = OWN, .dst_at = 8, .size = 8, .src_layout_bytes = 8};
    must(raw_request(raw, copy));
    must_sys(ftruncate(raw->arena, 0));
    must_fail(EINVAL, raw_request(raw, copy));
    expect_service(&good);
}

/* Its doorbell is full and blocks, and so does the socket of a queue. Then it asks for descriptors, and reads
 * no reply. */
static void reading_nothing_holds_up_nobody(void)
{
    struct neighbours good = neighbours_new(&one_node);
    uint64_t mark = cleanup_mark();
    struct raw_client *raw = raw_open(good.scene.near_daemon);
    int queue = open_wrong(STREAM), memory = open_wrong(SHORT);
    raw_alloc(raw, OWN, SIZE);
    while (send(queue, raw->rings, KIB, MSG_DONTWAIT) > 0)
        continue;
    must(
        raw_call(raw, CALL(SET_QUEUE, set_queue, BODY(Ctl__SetQueue, ctl__set_queue, 0)), &queue, 1)->status);
    raw->rings->armed_queues = 1;
    must(raw_request(raw,
                     (struct ring_request){.op = RING_COPY, .dst = OWN, .src = OWN, .dst_at = 8, .size = 8}));
    must_sys(eventfd_write(raw->doorbell, UINT64_MAX - 2));
    must_sys(fcntl(raw->doorbell, F_SETFL, 0));

    uint8_t secret[16] = {0};
    Ctl__Deposit *deposit = BODY(Ctl__Deposit, ctl__deposit, BYTES_OF(secret));
    must(raw_call(raw, CALL(DEPOSIT, deposit, deposit), &memory, 1)->status);
    must_sys(fcntl(raw->socket, F_SETFL, O_NONBLOCK));
    for (unsigned sent = 0;
         poll(&(struct pollfd){.fd = raw->socket, .events = POLLOUT}, 1, A_WHILE_MS) == 1 &&
         message_send(raw->socket, &CALL(FETCH, fetch, deposit)->base, NULL, 0) == 0;)
        require(++sent < 100000);
    assert_in_range(open_descriptors(good.scene.near_daemon->pid), good.descriptors, good.descriptors + 100);
    expect_service(&good);
    cleanup_to(mark);
    expect_nothing_left(&good);
}

static void marks_on_empty_slots_cost_no_memory(void)
{
    struct raw_port port = raw_port_new(raw_open(daemon_start(NULL)));
    struct pair_words *last = scoped_map(port.memory, slot_offset(PORT_SLOTS - 1), PAIR_BYTES);
    shared_store(&last->mirror.nonce, 1);
    shared_store(&port.words->slots_used, PORT_SLOTS);
    for (uint32_t slot = 0; slot < PORT_SLOTS; slot++)
        raw_port_mark(&port, slot);
    wait_until(shared_load(&last->mirror.ended) == CAUSE_ADDRESS_DAMAGED);
    struct stat status;
    must_sys(fstat(port.memory, &status));
    assert_in_range(status.st_blocks * 512, 1, 8 * MIB);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASES_SHARED(scribbling_everywhere_harms_nobody_else),
        CASE(random_records_end_only_their_pair),
        CASE(wrong_descriptors_are_refused_and_closed),
        CASE(a_shrunken_arena_fails_its_own_request),
        CASE(reading_nothing_holds_up_nobody),
        CASE(marks_on_empty_slots_cost_no_memory),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
