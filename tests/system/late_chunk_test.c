/* Chunks that a peer has handed on, to a disk, a client or a third node, and whose answer never comes. None
 * lands after its request has succeeded or ended as cancelled. rails_test has those that are still on a wire.
 */
#include <sys/mman.h>

#include "proto/wire.h"
#include "tests/support/disk.h"
#include "tests/support/fan.h"
#include "tests/support/jam.h"
#include "tests/support/rails.h"
#include "tests/support/support.h"

#define SIZE (8 * KIB)
#define PATIENT "--peer-timeout", "600s", "--restart-wait", "60s"

/* A file that hangs, on the first node of a fan. */
struct jammed {
    struct fan *fan;
    const struct daemon *daemon;
    int fd;
    struct jam *jam;
};

static struct jammed jammed_new(size_t nodes)
{
    if (jam_problem())
        skip_because(jam_problem());
    struct fan *fan = fan_new(
        (struct fan_setting){.nodes = nodes, .size = SIZE, .wires = true, .arguments = WORDS(PATIENT)});
    struct jammed jammed = {fan, fan->nodes[0].daemon,
                            .fd = (int)must_sys(memfd_create("jammed", MFD_CLOEXEC))};
    fan_add_token(fan,
                  share(disk_register(client_open(jammed.daemon), jammed.fd, 0, 2 * SIZE), GPURDMA_WRITE));
    return jammed;
}

static void await_first_write(const struct jammed *jammed)
{
    for (uint64_t began = clock_now(); !file_threads(jammed->daemon) && ms_since(began) < PATIENCE_MS;)
        sleep_ms(10);
}

/* Had a second write been begun, either could come last. */
static void expect_no_second_write(const struct jammed *jammed, gpurdma_request request)
{
    gpurdma_client *client = jammed->fan->client;
    int status = gpurdma_wait(client, request, 2 * A_WHILE_MS);
    unsigned writes = file_threads(jammed->daemon);
    cleanup_now(jammed->jam);
    must_fail(EINPROGRESS, status);
    assert_int_equal(writes, 1);
    must(result_of(client, request));
    disk_expect(scoped_text("/proc/self/fd/%d", jammed->fd), 0, SIZE, NEAR_SEED, 0);
    close(jammed->fd);
}

struct mishap {
    enum { PUT, FORWARDED_WITHIN_A_NODE, FORWARDED, RELAYED } way;
    bool restart; /* of the requester's daemon; else the connections are cut */
};

static void repeated_write_waits_for_the_first(const void *argument)
{
    const struct mishap *mishap = argument;
    struct jammed jammed = jammed_new(mishap->way == FORWARDED ? 2 : 1);
    struct fan *fan = jammed.fan;
    const struct fan_node *called = &fan->nodes[fan->node_count - 1];
    gpurdma_region *source = fan->source->region;
    if (mishap->way == RELAYED)
        fan_add(fan, jammed.daemon, MEMORY_SHARED);
    else if (mishap->way != PUT)
        source = buffer_attach(fan->client,
                               buffer_new(client_open(called->daemon), MEMORY_SHARED, SIZE, NEAR_SEED),
                               GPURDMA_READ);

    jammed.jam = jam_start(jammed.fd);
    if (mishap->way == RELAYED)
        fan_start(fan);
    else
        fan->requests[0] = copy_start(fan->targets[0].attached, 0, source, 0, SIZE, NULL);
    await_first_write(&jammed);
    if (mishap->restart)
        daemon_restart(fan->home);
    else
        relay_cut(called->wire);
    expect_no_second_write(&jammed, fan->requests[0]);
    if (mishap->way == RELAYED)
        fan_expect_arrival(fan, 1);
}

/* The two are one batch, whose other request is run again when one is cancelled. */
static void cancelled_neighbours_write_is_waited_for(const void *setting)
{
    struct jammed jammed = jammed_new(1);
    struct fan *fan = jammed.fan;
    const struct daemon *home = ((const struct setting *)setting)->two_daemons ? fan->home : jammed.daemon;
    fan->client = client_open(home);
    gpurdma_region *source = buffer_new(fan->client, MEMORY_MALLOC, SIZE, NEAR_SEED)->region;
    gpurdma_region *file = attach(fan->client, fan->targets[0].token);
    jammed.jam = jam_start(jammed.fd);
    freeze(home->pid);
    gpurdma_request kept = copy_start(file, 0, source, 0, SIZE, NULL),
                    unwanted = copy_start(file, SIZE, source, 0, SIZE, NULL);
    thaw(home->pid);
    await_first_write(&jammed);
    gpurdma_cancel(fan->client, unwanted);
    int status = gpurdma_wait(fan->client, unwanted, home == jammed.daemon ? 1000 : PATIENCE_MS);
    expect_no_second_write(&jammed, kept);
    must_fail(home == jammed.daemon ? EINPROGRESS : EHOSTUNREACH, status);
}

static void expect_nothing_more(const struct buffer *buffer)
{
    sleep_ms(A_WHILE_MS);
    buffer_expect_all(buffer, NEW_SEED);
}

/* The source's daemon reaches the destination's through a wire that holds the first sending, and by the rail
 * lo, which the second takes. */
static void forwarded_chunk_does_not_land_after_its_repetition(void)
{
    struct relay *to_source = relay_start(), *to_destination = relay_start();
    struct daemon *home = daemon_start(&(struct daemon_options){.arguments = WORDS(PATIENT)});
    struct daemon *source =
        daemon_start_behind(to_source, &(struct daemon_options){.arguments = WORDS("--interfaces", "lo")});
    struct daemon *destination = daemon_start_behind(
        to_destination, &(struct daemon_options){.arguments = WORDS("--interfaces", "lo", PATIENT)});
    gpurdma_client *client = client_open(home);
    struct buffer *from = buffer_new(client_open(source), MEMORY_SHARED, SIZE, NEAR_SEED);
    struct buffer *to = buffer_new(client_open(destination), MEMORY_SHARED, SIZE, FAR_SEED);
    /* So the destination's daemon dials the requester's, and that link has no wire. */
    buffer_attach(to->client, buffer_new(client, MEMORY_SHARED, SIZE, 0), GPURDMA_READ);
    gpurdma_region *src = buffer_attach(client, from, GPURDMA_READ),
                   *dst = buffer_attach(client, to, GPURDMA_WRITE);
    must(copy_now(client, dst, 0, src, 0, SIZE, NULL));
    require(daemon_ctl(source, WORDS("drain", "lo")).status == 0);
    wait_until(copy_now(client, dst, 0, src, 0, SIZE, NULL) == 0 &&
               rail_number(source, "tcp", "bytes_sent") > 0);

    relay_stall(to_destination, true);
    gpurdma_request request = copy_start(dst, 0, src, 0, SIZE, NULL);
    wait_until(rail_number(source, "tcp", "bytes_in_flight") > 0);
    require(daemon_ctl(source, WORDS("undrain", "lo")).status == 0);
    relay_cut(to_source);
    must(result_of(client, request));
    buffer_expect_all(to, NEAR_SEED);
    buffer_fill(to, NEW_SEED);
    relay_stall(to_destination, false);
    expect_nothing_more(to);
}

struct ambush {
    pid_t pid;
    bool sprung;
};

/* The frame follows an answer, so it begins a read. */
static void freeze_at_relay_frame(void *context, uint8_t *bytes, size_t size)
{
    struct ambush *ambush = context;
    struct frame frame = {0};
    memcpy(&frame, bytes, MIN(size, sizeof(frame)));
    if (ambush->sprung || frame.type != FRAME_RELAY || frame.size != SIZE)
        return;
    kill(ambush->pid, SIGSTOP);
    sleep_ms(A_WHILE_MS);
    __atomic_store_n(&ambush->sprung, true, __ATOMIC_RELEASE);
}

/* It reads the order to pass its chunk on long after it has been given up, and has not heard of that. */
static void relay_that_wakes_up_passes_nothing_on(void)
{
    struct fan *fan = fan_new((struct fan_setting){
        .nodes = 2, .size = SIZE, .wires = true, .arguments = WORDS("--peer-timeout", "2500")});
    const struct fan_node *relay = &fan->nodes[0];
    struct ambush *ambush = scoped_alloc(sizeof(*ambush));
    fan_add_to_each_node(fan, MEMORY_SHARED);
    ambush->pid = relay->daemon->pid;
    relay_tap(relay->wire, freeze_at_relay_frame, ambush);
    fan_start(fan);
    wait_until(__atomic_load_n(&ambush->sprung, __ATOMIC_ACQUIRE));
    relay_tap(relay->wire, NULL, NULL);
    relay_stall(relay->wire, true);
    fan_expect_arrival(fan, 1);
    struct gpurdma_completion lost = completion_of(fan->client, fan->requests[0]);
    must_fail(EHOSTUNREACH, lost.status);
    require(lost.flags & GPURDMA_OUTCOME_UNKNOWN);

    buffer_fill(fan->targets[1].buffer, NEW_SEED);
    thaw(relay->daemon->pid);
    wait_until(daemon_counter(relay->daemon, "relayed_bytes") == SIZE);
    wait_until(daemon_number(relay->daemon, "staging.in_use_bytes") == 0);
    expect_nothing_more(fan->targets[1].buffer);
}

/* Returns once the owner's thread has been given the bytes. */
static gpurdma_request put_to_stopped(const struct scene *scene, gpurdma_region *region, uint64_t offset)
{
    uint64_t mark = cleanup_mark();
    const char *name = scene->setting->two_daemons ? "tcp_bytes_received" : "memcpy_bytes";
    uint64_t before = daemon_counter(scene->far_daemon, name);
    gpurdma_request put = copy_start(region, offset, scene->near->region, 0, SIZE, NULL);
    wait_until(daemon_counter(scene->far_daemon, name) >= before + SIZE);
    must(result_of(scene->client, scene_put(scene, NULL)));
    cleanup_to(mark);
    return put;
}

static void cancelled_write_that_may_land_says_so(const void *setting)
{
    struct scene scene = scene_new(setting, SIZE);
    struct owner *stopped = owner_start(scene.far_daemon, MEMORY_MALLOC, 2 * SIZE, NEW_SEED);
    gpurdma_region *region = attach(scene.client, stopped->token),
                   *released = attach(scene.client, stopped->token);
    freeze(stopped->pid);
    gpurdma_request puts[] = {put_to_stopped(&scene, region, 0), put_to_stopped(&scene, released, SIZE)};
    must(gpurdma_cancel(scene.client, puts[0]));
    must(gpurdma_release(released));
    for (size_t i = 0; i < ARRAY_SIZE(puts); i++)
        expect_unsettled(scene.client, puts[i]);
    thaw(stopped->pid);
    wait_until(owner_holds(stopped, 0, SIZE, NEAR_SEED, 0));
}

/* The library cancels one, and the next daemon the other, which it has not begun. */
static void so_does_one_that_a_stopped_daemon_had_sent(void)
{
    struct scene scene = scene_new(&two_nodes, SIZE);
    struct owner *stopped = owner_start(scene.far_daemon, MEMORY_MALLOC, 2 * SIZE, NEW_SEED);
    gpurdma_region *region = attach(scene.client, stopped->token);
    freeze(stopped->pid);
    gpurdma_request puts[] = {put_to_stopped(&scene, region, 0), put_to_stopped(&scene, region, SIZE)};
    daemon_stop_for_restart(scene.near_daemon);
    gpurdma_request unsent = scene_put(&scene, NULL);
    must(gpurdma_cancel(scene.client, unsent));
    must_fail(ECANCELED, result_of(scene.client, unsent));
    must(gpurdma_cancel(scene.client, puts[0]));
    expect_unsettled(scene.client, puts[0]);
    daemon_start_again(scene.near_daemon);
    must(result_of(scene.client, scene_put(&scene, NULL)));
    must(gpurdma_cancel(scene.client, puts[1]));
    expect_unsettled(scene.client, puts[1]);
    thaw(stopped->pid);
    wait_until(owner_holds(stopped, SIZE, SIZE, NEAR_SEED, 0));
}

#define MISHAPS(title, way)                                                                                  \
    CASE_WITH("repeated_write_waits_for_the_first/" title "_cut", repeated_write_waits_for_the_first,        \
              (&(struct mishap){way, false})),                                                               \
        CASE_WITH("repeated_write_waits_for_the_first/" title "_restart",                                    \
                  repeated_write_waits_for_the_first, (&(struct mishap){way, true}))

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        MISHAPS("put", PUT),
        MISHAPS("forwarded_within_a_node", FORWARDED_WITHIN_A_NODE),
        MISHAPS("forwarded", FORWARDED),
        MISHAPS("relayed", RELAYED),
        CASES_SHARED(cancelled_neighbours_write_is_waited_for),
        CASE(forwarded_chunk_does_not_land_after_its_repetition),
        CASE(relay_that_wakes_up_passes_nothing_on),
        CASES_SHARED(cancelled_write_that_may_land_says_so),
        CASE(so_does_one_that_a_stopped_daemon_had_sent),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
