/* What the daemon reads in a client's memory: requests and their layouts, device queues, answers to staged
 * jobs, and the words of a pair. */
#include "tests/fuzz/script.h"

#define REQUEST(...) ADD(STEP_REQUEST, 0, (struct ring_request){.flags = RING_OPTIONS, __VA_ARGS__})
#define COPY(to, from, ...) REQUEST(.op = RING_COPY, .dst = (to), .src = (from), __VA_ARGS__)
#define POST(kind, to, from, ...)                                                                            \
    ADD(STEP_POST, 0,                                                                                        \
        (struct device_entry){.header = {.op = (kind), .dst = (to), .src = (from)}, __VA_ARGS__})

static const struct rig *rig;
static const uint32_t targets[] = {PLAIN, STAGED, THEIR_PLAIN, THEIR_STAGED, FAR_PLAIN, FAR_STAGED};

void fuzz_open(void)
{
    rig = script_open();
}

void fuzz_one(const uint8_t *bytes, size_t size)
{
    script_play(bytes, size,
                ((2 << STEP_ANSWER) - (1 << STEP_REQUEST)) | 1 << STEP_CALL | 1 << STEP_STALL |
                    1 << STEP_WAIT);
}

static void sow_requests(uint32_t target, const struct sample *sample)
{
    add_step(STEP_ARENA, 0, sample->words, sample->size);
    COPY(target, READ_ONLY, .size = SAMPLE_BYTES, .dst_layout_bytes = sample->size, .word_handle = target,
         .word_kind = ATOMIC_ADD);
    COPY(BOUNDED, target, .size = SAMPLE_BYTES, .src_layout_bytes = sample->size,
         .priority = PRIORITY_URGENT);
    sow_steps();
    COPY(target, THEIR_READ_ONLY, .size = REGION_BYTES, .chunk_bytes = 16 * KIB);
    REQUEST(.op = RING_ATOMIC, .word_handle = target, .word_kind = ATOMIC_COMPARE_SWAP, .word_offset = 8);
    sow_steps();
    for (uint64_t i = 0; i < 3; i++)
        ADD(STEP_REQUEST, 0,
            (struct ring_request){
                .op = RING_COPY, .dst = target, .src = READ_ONLY, .size = 8, .dst_at = 16 * i});
    sow_steps();
}

static void sow_spreads(void)
{
    struct {
        uint32_t count, repeat;
        struct section entries[2];
        uint64_t position;
    } sections = {2, 1, {{256, THEIR_PLAIN, 0}, {512, FAR_PLAIN, 0}}, 64};
    ADD(STEP_ARENA, 0, sections);
    ADD(STEP_REQUEST, 0,
        (struct ring_request){.op = RING_COPY,
                              .flags = RING_DST_SECTIONS,
                              .src = PLAIN,
                              .size = 512,
                              .dst_layout_bytes = sizeof(sections)});
    sow_steps();
    for (size_t i = 0; i < ARRAY_SIZE(targets); i++)
        COPY(targets[i], READ_ONLY, .size = REGION_BYTES, .fan_out = 1);
    sow_steps();
    COPY(FAR_PLAIN, FAR_STAGED, .size = KIB);
    COPY(THEIR_PLAIN, PLAIN, .size = KIB, .lease = LEASE);
    COPY(THEIR_BOUNDED, PLAIN, .size = BOUNDS_BYTES, .dst_at = BOUNDS_OFFSET);
    REQUEST(.op = RING_CLOSE_LEASE, .lease = LEASE);
    sow_steps();
}

static void sow_queues(uint32_t target)
{
    add_step(STEP_QUEUES, 0, NULL, 0);
    POST(DEVICE_PUT_VALUE, target, 0, .target = 8, .source = 5, .size = 8);
    POST(DEVICE_COPY, target, READ_ONLY, .target = 64, .size = 64);
    POST(DEVICE_COPY, target, READ_ONLY, .target = 256, .size = 20 * KIB);
    POST(DEVICE_NOTIFY, target, 0, .source = 1);
    add_step(STEP_WAIT, 1, NULL, 0);
    sow_steps();
}

static void sow_troubles(void)
{
    add_step(STEP_STALL, STALL_SUBJECT | STALL_PEER, NULL, 0);
    COPY(STAGED, PLAIN, .size = KIB);
    COPY(FAR_STAGED, PLAIN, .size = KIB);
    add_step(STEP_WAIT, 30, NULL, 0);
    add_step(STEP_CANCEL, 2, NULL, 0);
    add_message(STEP_CALL, 0, CALL(RELEASE, release, BODY(Ctl__Release, ctl__release, STAGED)));
    add_step(STEP_ANSWER, CAUSE_GPU_FAILED, NULL, 0);
    add_step(STEP_STALL, 0, NULL, 0);
    add_step(STEP_WAIT, 60, NULL, 0);
    add_step(STEP_REPEAT, 0, NULL, 0);
    sow_steps();
    ADD(STEP_PORT, PART_SENT, (uint64_t){64});
    ADD(STEP_PORT, PART_KINDS + PART_MIRROR, (struct mirror_words){.nonce = 2, .address = far_endpoint()});
    sow_steps();
}

void fuzz_sow(void)
{
    for (size_t i = 0; i < ARRAY_SIZE(targets); i++) {
        sow_requests(targets[i], &samples[(i + 1) % ARRAY_SIZE(samples)]);
        sow_queues(targets[i]);
    }
    sow_spreads();
    const struct counters *counters = &rig->node.counters;
    invariant(!counters->failed_requests && counters->device_entries == 4 * ARRAY_SIZE(targets));
    invariant(counters->library_bytes && counters->tcp_bytes_sent && counters->tcp_bytes_received);
    sow_troubles();
    invariant(counters->pair_frames_sent);
}
