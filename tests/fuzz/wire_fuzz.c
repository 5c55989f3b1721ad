/* What a peer sends: its Hello, tickets, control messages, and the frames of data connections. */
#include "daemon/peers/ticket.h"
#include "tests/fuzz/script.h"

#define TELL(kind, member, type, name, ...)                                                                  \
    add_message(STEP_MESSAGE, 0, PEER_MESSAGE(kind, member, BODY(Peer__##type, peer__##name, __VA_ARGS__)))
#define REQUEST(...) ADD(STEP_REQUEST, 0, (struct ring_request){.flags = RING_OPTIONS, __VA_ARGS__})
#define MIRROR_HANDLE 0x0101010101010101 /* the first random bytes */

static const struct rig *rig;

void fuzz_open(void)
{
    rig = script_open();
}

void fuzz_one(const uint8_t *bytes, size_t size)
{
    script_play(bytes, size,
                ((1 << STEP_KINDS) - (1 << STEP_MESSAGE)) | 1 << STEP_CALL | 1 << STEP_REQUEST |
                    1 << STEP_PORT);
}

static void add_call(enum frame_type type, uint8_t grant, struct frame_target call, const void *body,
                     size_t size)
{
    uint8_t bytes[512];
    call.frame = (struct frame){type, .call = 1, .size = SAMPLE_BYTES};
    call.grant = grant_of(grant);
    memcpy(mempcpy(bytes, &call, sizeof(call)), body, size);
    add_step(STEP_FRAME, 0, bytes, sizeof(call) + size);
}

static void add_window_call(enum frame_type type)
{
    add_call(type, 0, (struct frame_target){.window = 1}, "", 0);
}

static void sow_calls(const struct sample *sample)
{
    const struct frame_target leased = {.lease = LEASE}, plain = {0};
    add_call(FRAME_WRITE, PLAIN, leased, sample->words, sample->size);
    add_call(FRAME_WRITE, BOUNDED, plain, sample->words, sample->size);
    add_call(FRAME_READ, READ_ONLY, plain, sample->words, sample->size);
    sow_steps();
    add_call(FRAME_OPEN_WRITE, STAGED, plain, sample->words, sample->size);
    add_window_call(FRAME_WRITE);
    add_window_call(FRAME_COMMIT);
    add_call(FRAME_OPEN_READ, STAGED, leased, sample->words, sample->size);
    add_window_call(FRAME_READ);
    add_window_call(FRAME_DROP);
    sow_steps();
}

static void sow_errands(void)
{
    struct {
        struct frame_destination header;
        char address[16];
        uint64_t offset;
    } to[] = {{{own_id, grant_of(STAGED), .address_bytes = 16, .extent_bytes = 8}, "", 64},
              {{peer_id, grant_of(FAR_GRANT), .address_bytes = 16, .extent_bytes = 8}, PEER_ADDRESS, 0},
              {{{"a third node"}, .address_bytes = 16, .extent_bytes = 8}, "127.0.0.1:3", 0}};
    for (size_t i = 0; i < 2; i++) {
        uint8_t body[sizeof(*to) + sizeof(uint64_t)] = {0};
        add_call(FRAME_FORWARD, READ_ONLY, (struct frame_target){0}, memcpy(body, &to[i], sizeof(*to)),
                 sizeof(body));
        sow_steps();
    }
    add_call(FRAME_OPEN_RELAY, 0, (struct frame_target){0}, "", 0);
    add_window_call(FRAME_WRITE);
    add_call(FRAME_RELAY, 0, (struct frame_target){.member = 3, .window = 1}, to, sizeof(to));
    sow_steps();
}

static void sow_words(void)
{
    for (uint64_t grant = PLAIN; grant <= STAGED; grant++)
        ADD(STEP_FRAME, 1,
            (struct frame_atomic){
                {{.type = FRAME_ATOMIC}, .grant = grant_of(grant)}, grant, 0, ATOMIC_ADD, 8, .operand = 1});
    add_call(FRAME_CHECK_LEASE, PLAIN, (struct frame_target){.lease = LEASE}, "", 0);
    add_call(FRAME_SYNC, PLAIN, (struct frame_target){0}, "", 0);
    ADD(STEP_LANE_BYTES, 2, (struct frame){FRAME_PING, .length = sizeof(struct frame)});
    sow_steps();
}

static void sow_answers(void)
{
    add_step(STEP_STALL, STALL_PEER, NULL, 0);
    REQUEST(.op = RING_COPY, .dst = PLAIN, .src = FAR_STAGED, .size = 20 * KIB);
    REQUEST(.op = RING_COPY, .dst = FAR_PLAIN, .src = STAGED, .size = KIB, .priority = 1,
            .word_handle = FAR_PLAIN, .word_kind = ATOMIC_SET);
    add_step(STEP_WAIT, 0, NULL, 0);
    ADD(STEP_FRAME, 0, (struct frame_window){{FRAME_WINDOW, .call = 1}, .window = 1});
    ADD(STEP_FRAME, 0, (struct frame){FRAME_DATA, .call = 1, .size = 20 * KIB});
    ADD(STEP_FRAME, 1, (struct frame){FRAME_DONE, .call = 1});
    ADD(STEP_FRAME, 1, (struct frame_value){.frame = {FRAME_VALUE, .call = 1}});
    sow_steps();
}

static void sow_pairs(void)
{
    struct {
        struct frame frame;
        struct pair_opening opening;
        struct pair_entry entry;
        uint64_t bytes[2];
    } entries = {{.type = FRAME_PAIRS},
                 {{.kind = ENTRY_OPEN}, 9, 9, 0, far_endpoint(), own_endpoint()},
                 {ENTRY_BYTES, ENTRY_URGENT, .bytes = 16, .handle = MIRROR_HANDLE, .arrived = 32},
                 {0}};
    ADD(STEP_PORT, PART_SENT, (uint64_t){64});
    ADD(STEP_FRAME, 1, entries);
    entries.opening.entry.kind = ENTRY_END;
    ADD(STEP_FRAME, 1, entries);
    sow_steps();
}

static void sow_grant_messages(void)
{
    struct grant_id ours = grant_of(SUBJECT_GRANT), theirs = grant_of(FAR_GRANT);
    add_step(STEP_STALL, STALL_PEER, NULL, 0);
    TELL(RESOLVE, resolve, Resolve, resolve, BYTES_OF(ours), 1);
    add_message(STEP_CALL, 0, CALL(REVOKE, revoke, BODY(Ctl__Revoke, ctl__revoke, BYTES_OF(ours))));
    add_step(STEP_WAIT, 60, NULL, 0);
    TELL(DRAINED, drained, Drained, drained, 1, true);
    TELL(FORGET, forget, Forget, forget, BYTES_OF(ours));
    sow_steps();

    Peer__RailKeys *keys =
        BODY(Peer__RailKeys, peer__rail_keys, 0, MIB, 1, &(uint64_t){8}, 1, &(uint32_t){8});
    Peer__Member *member = BODY(Peer__Member, peer__member, MIB, .ways = WAY_SHARED, .why = "why",
                                .n_keys = 1, .keys = &keys, .bounds_bytes = KIB);
    add_step(STEP_STALL, STALL_PEER, NULL, 0);
    TELL(DRAIN, drain, Drain, drain, 1, BYTES_OF(theirs), 0, CAUSE_REVOKED);
    REQUEST(.op = RING_COPY, .dst = FAR_PLAIN, .src = PLAIN, .size = KIB);
    add_step(STEP_WAIT, 0, NULL, 0);
    TELL(RESOLVED, resolved, Resolved, resolved, BYTES_OF(theirs), 0, 3, 1, 1, &member, 2);
    TELL(FENCE, fence, Fence, fence, 1);
    TELL(FENCED, fenced, Fence, fence, 1);
    sow_steps();
}

static void sow_sweeps(void)
{
    struct grant_id ours = grant_of(SUBJECT_GRANT), theirs = grant_of(FAR_GRANT);
    TELL(RESOLVE, resolve, Resolve, resolve, BYTES_OF(ours), 1);
    TELL(SWEEP, sweep, Sweep, sweep, BYTES_OF(ours), 1, 1);
    TELL(DRAIN, drain, Drain, drain, 1, BYTES_OF(theirs), .epoch = 2);
    sow_steps();

    add_step(STEP_STALL, STALL_PEER, NULL, 0);
    REQUEST(.op = RING_COPY, .dst = FAR_PLAIN, .src = FAR_STAGED, .size = KIB);
    add_step(STEP_WAIT, 0, NULL, 0);
    ADD(STEP_TICKET, 0, (struct ticket){SESSION_ID, 9, WIRE_VERSION, .channel = CHANNEL_TCP});
    add_step(STEP_WAIT, 0, NULL, 0);
    TELL(SWEPT, swept, Sweep, sweep, BYTES_OF(theirs), 2, 2);
    sow_steps();
}

static void sow_other_messages(void)
{
    Peer__Visit *visit = BODY(Peer__Visit, peer__visit, "job", 1, 8);
    add_message(STEP_CALL, 0, CALL(LOOKUP, lookup, BODY(Ctl__Lookup, ctl__lookup, PEER_ADDRESS, "far", -1)));
    TELL(NAMED, named, Named, named, 1, 0, 1, BYTES_OF(peer_id));
    TELL(LOOKUP, lookup, Lookup, lookup, 1, 0, "", "theirs", true, "default");
    TELL(WITHDRAW, withdraw, Withdraw, withdraw, 1);
    TELL(VISITS, visits, Visits, visits, 1, &visit);
    TELL(DRAINING, draining, Draining, draining, 1, 1);
    TELL(HEARTBEAT, heartbeat, Heartbeat, heartbeat, false);
    TELL(STOPPING, stopping, Stopping, stopping, 100);
    sow_steps();

    Peer__Hello hello = far_hello();
    Peer__Interface *interface = BODY(Peer__Interface, peer__interface, "eth0", "127.0.0.1:4");
    hello.n_interfaces = 1;
    hello.interfaces = &interface;
    hello.serial = 2;
    for (int resumes = 0; resumes < 2; resumes++) {
        hello.session = resumes ? SESSION_ID : 0;
        add_message(STEP_REDIAL, 0, PEER_MESSAGE(HELLO, hello, &hello));
        ADD(STEP_TICKET, 0, (struct ticket){SESSION_ID, 9, WIRE_VERSION, .channel = CHANNEL_TCP});
        ADD(STEP_LINE_BYTES, 0, (uint8_t[]){2, 0, 0, 0, 0x1a, 0});
        sow_steps();
    }
}

void fuzz_sow(void)
{
    for (size_t i = 0; i < ARRAY_SIZE(samples); i++)
        sow_calls(&samples[i]);
    sow_errands();
    sow_words();
    sow_answers();
    sow_pairs();
    const struct counters *counters = &rig->node.counters;
    invariant(!counters->failed_requests && counters->atomics && counters->relayed_bytes);
    invariant(counters->staged_bytes >= 2 * ARRAY_SIZE(samples) * SAMPLE_BYTES &&
              counters->pair_bytes_received == 16);
    sow_grant_messages();
    sow_other_messages();
    invariant(counters->fences == 1);
    sow_sweeps();
}
