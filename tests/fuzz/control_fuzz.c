/* A client's calls on the Unix socket, with their framing and their descriptors. */
#include "tests/fuzz/script.h"

#define SEND(passed, kind, member, type, name, ...)                                                          \
    add_message(STEP_CALL, passed, CALL(kind, member, BODY(Ctl__##type, ctl__##name, __VA_ARGS__)))
#define TWO(first, second) ((first) + 16 * (second))

static const struct rig *rig;
static const uint8_t secret[GRANT_SECRET_BYTES] = {99};

void fuzz_open(void)
{
    rig = script_open();
}

void fuzz_one(const uint8_t *bytes, size_t size)
{
    script_play(bytes, size,
                1 << STEP_CALL | 1 << STEP_BABBLE | 1 << STEP_NEWCOMER | 1 << STEP_REQUEST | 1 << STEP_NOTE |
                    1 << STEP_STALL | 1 << STEP_WAIT);
}

static void add_region(unsigned passed, Ctl__RegionSpec *spec)
{
    SEND(passed, ADD, add, Register, register, 1, &spec);
}

static void sow_regions(void)
{
    Ctl__VmmChunk *chunk = BODY(Ctl__VmmChunk, ctl__vmm_chunk, MIB);
    add_region(PASS_MEMORY,
               BODY(Ctl__RegionSpec, ctl__region_spec, 20, MIB, .shared = true, .shared_offset = 8));
    add_region(PASS_MEMORY, BODY(Ctl__RegionSpec, ctl__region_spec, 21, MIB, .file = true, .file_offset = 8));
    add_region(TWO(PASS_MEMORY, PASS_MEMORY),
               BODY(Ctl__RegionSpec, ctl__region_spec, 22, MIB, .gpu = true, .dmabuf = true,
                    .may_stage = true, .why = "why",
                    .export = BODY(Ctl__GpuExport, ctl__gpu_export, BYTES_OF(own_id), .n_chunks = 1,
                                   .chunks = &chunk)));
    SEND(0, EXPLAIN, explain, Explain, explain, 22, 21, KIB, KIB, 8, 8, .json = true);
    SEND(0, RELEASE, release, Release, release, 20);
    sow_steps();
    SEND(0, EXPLAIN, explain, Explain, explain, FAR_STAGED, PLAIN, KIB, KIB, .avoid_channels = CHANNEL_VERBS);
    SEND(0, QUERY, query, Query, query, THEIR_PLAIN);
    sow_steps();
}

static void sow_grants(void)
{
    char token[TOKEN_TEXT_MAX];
    struct grant_id id = grant_of(secret[0]);
    uint32_t handles[] = {PLAIN, STAGED}, numbers[] = {30, 31}, members[] = {1, 0};
    uint64_t bounds[] = {0, 8, 16, 64};
    token_of(rig, secret[0], token);
    SEND(0, SHARE, share, Share, share, .n_handles = 2, .handles = handles, .access = 3,
         .secret = BYTES_OF(secret), .n_bounds = 4, .bounds = bounds);
    SEND(0, ATTACH, attach, Attach, attach, token, 2, numbers, 2, members, true);
    SEND(0, OPEN_LEASE, open_lease, OpenLease, open_lease, LEASE + 1);
    ADD(STEP_REQUEST, 0, (struct ring_request){.op = RING_WATCH, .src = 30});
    SEND(0, REVOKE, revoke, Revoke, revoke, BYTES_OF(id));
    SEND(0, RELEASE, release, Release, release, 30);
    sow_steps();

    add_step(STEP_STALL, STALL_PEER, NULL, 0);
    ADD(STEP_REQUEST, 0, (struct ring_request){.op = RING_COPY, .dst = FAR_PLAIN, .src = PLAIN, .size = 8});
    SEND(0, RELEASE, release, Release, release, PLAIN);
    SEND(0, CLOSE, close, Close, close, );
    sow_steps();
}

static void sow_names(void)
{
    SEND(0, LOOKUP, lookup, Lookup, lookup, "", "ours", 20);
    SEND(0, PUBLISH, publish, Publish, publish, "ours", 1, BYTES_OF(secret));
    SEND(0, UNPUBLISH, unpublish, Unpublish, unpublish, "ours");
    SEND(0, LOOKUP, lookup, Lookup, lookup, PEER_ADDRESS, "far", 5);
    SEND(0, LOOKUP, lookup, Lookup, lookup, "[::1]:3", "far", -1);
    SEND(0, PING, ping, Ping, ping, "name:3");
    add_step(STEP_WAIT, 1, NULL, 0);
    sow_steps();
}

static void sow_descriptors(void)
{
    SEND(TWO(PASS_MEMORY, PASS_UNSEALED), DEPOSIT, deposit, Deposit, deposit, BYTES_OF(own_id));
    SEND(0, FETCH, fetch, Deposit, deposit, BYTES_OF(own_id));
    SEND(0, DEPOSIT, deposit, Deposit, deposit, BYTES_OF(own_id));
    SEND(PASS_STREAM, SET_QUEUE, set_queue, SetQueue, set_queue, 1);
    SEND(TWO(PASS_MEMORY, PASS_PACKETS), OPEN_PORT, open_port, OpenPort, open_port, PAIR_VERSION,
         BYTES_OF(secret));
    sow_steps();

    uint32_t regions[] = {PLAIN, FAR_PLAIN};
    for (int step = CTL__DEVICE__STEP__OPEN; step <= CTL__DEVICE__STEP__CLOSE; step++)
        SEND(0, DEVICE, device, Device, device, step, 1, DEVICE_FORMAT, QUEUE_MEMORY, 1, 4, 2, 1, 10, 2,
             regions);
    sow_steps();

    ADD(STEP_NOTE, 0, (struct note){NOTE_MEET, .address = own_endpoint()});
    ADD(STEP_NOTE, 0, (struct note){NOTE_REFUSAL, .address = far_endpoint()});
    sow_steps();
}

static void sow_operators(void)
{
    static char *const topics[] = {"status", "clients", "regions", "peers",  "trace",   "transfers", "graph",
                                   "rails",  "tenants", "usage",   "recent", "metrics", "devices",   "names"};
    for (size_t i = 0; i < ARRAY_SIZE(topics); i++) {
        SEND(0, REPORT, report, Report, report, topics[i]);
        sow_steps();
    }
    Ctl__Cost *cost = BODY(Ctl__Cost, ctl__cost, "tcp.latency_ns", 20);
    add_step(STEP_NEWCOMER, 1, NULL, 0);
    SEND(TWO(PASS_MEMORY, PASS_MEMORY), HELLO, hello, Hello, hello, 1, 1, .job = "job", .name_space = "space",
         .rings = true, .restating = true);
    SEND(PASS_MEMORY, SET_BOUNCE, set_bounce, SetBounce, set_bounce, );
    SEND(0, RESTATED, restated, Restated, restated, );
    SEND(0, SET_COSTS, set_costs, SetCosts, set_costs, 1, &cost);
    SEND(0, OPERATE, operate, Operate, operate, "log-level", "error");
    SEND(0, OPERATE, operate, Operate, operate, "undrain", "tcp");
    sow_steps();
}

void fuzz_sow(void)
{
    sow_regions();
    sow_grants();
    sow_names();
    sow_descriptors();
    sow_operators();
    ADD(STEP_BABBLE, 0, (uint8_t[]){4, 0, 0, 0, 0, 0, 0, 0, 8, 1, 0x62, 0});
    sow_steps();
    invariant(rig->node.counters.failed_requests == 2); /* the two that were revoked and released */
}
