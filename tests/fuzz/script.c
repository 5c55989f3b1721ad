#include "tests/fuzz/script.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "daemon/peers/ticket.h"

#define MARKER "\xfe--\xfe"
#define MARKER_BYTES (sizeof(MARKER) - 1)
#define STEPS_MAX 64

struct action {
    unsigned choice;
    const uint8_t *body;
    size_t size;
};

static struct rig rig;
static struct buffer draft;

#define BODY_AS(value, action) take(&(value), sizeof(value), &(action).body, &(action).size)

static int open_passed(enum passed kind)
{
    int ends[2] = {-1, -1};
    if (kind == PASS_MEMORY)
        ends[0] = dup(rig.spare);
    else if (kind == PASS_UNSEALED)
        ends[0] = memfd_create("unsealed", 0);
    else if (kind == PASS_PIPE)
        invariant(pipe(ends) == 0);
    else if (kind == PASS_STREAM || kind == PASS_PACKETS)
        ends[0] = socket_pair(kind == PASS_STREAM ? SOCK_STREAM : SOCK_SEQPACKET, &ends[1]);
    else if (kind == PASS_FOLDER)
        ends[0] = open("/", O_RDONLY | O_DIRECTORY);
    hang_up(&ends[1]);
    return ends[0];
}

static void call(struct action action)
{
    Ctl__Call *body = ctl__call__unpack(NULL, action.size, action.body);
    if (!body)
        return;
    int fds[2];
    size_t count = 0;
    for (unsigned digits = action.choice; digits; digits /= 16)
        count += (fds[count] = open_passed(digits % 16 % PASS_KINDS)) >= 0;
    caller_send(&rig.subject, body, fds, count);
    while (count)
        close(fds[--count]);
    ctl__call__free_unpacked(body, NULL);
    rig_run(&rig);
}

static void babble(struct action action)
{
    send_bytes(rig.subject.socket, action.body, action.size);
}

static void come_anew(struct action action)
{
    rig.subject.stalled = rig.bystander.stalled = rig.peer.stalled = false;
    rig_end(&rig);
    caller_connect(&rig.subject, &rig, action.choice % 2);
}

static void request(struct action action)
{
    struct ring_request entry;
    BODY_AS(entry, action);
    caller_submit(&rig.subject, entry);
}

static void cancel(struct action action)
{
    caller_submit_id(&rig.subject, action.choice | RING_CANCEL);
}

static void repeat(struct action action)
{
    if (rig.subject.last_id)
        caller_submit_id(&rig.subject, 1 + action.choice % rig.subject.last_id);
}

static void write_arena(struct action action)
{
    uint64_t at = action.choice * ARENA_STEP;
    invariant(pwrite(rig.subject.arena, action.body, MIN(action.size, ARENA_BYTES - at), (off_t)at) >= 0);
}

static void open_queues(struct action action)
{
    memcpy(rig.subject.queues.bytes, action.body, MIN(action.size, KIB));
    caller_open_queues(&rig.subject);
    rig_run(&rig);
}

static void post(struct action action)
{
    struct device_entry entry;
    BODY_AS(entry, action);
    caller_post(&rig.subject, action.choice % QUEUES, entry);
}

static void change_port(struct action action)
{
    static const size_t offsets[] = {[PART_SENT] = offsetof(struct pair_words, rings[RING_OUT].written),
                                     [PART_RECEIVED] = offsetof(struct pair_words, rings[RING_IN].consumed),
                                     [PART_MIRROR] = offsetof(struct pair_words, mirror),
                                     [PART_ANSWERS] = offsetof(struct pair_words, mirror.their_nonce)};
    uint8_t *port = rig.subject.port.bytes;
    unsigned slot = action.choice / PART_KINDS % 2;
    caller_open_port(&rig.subject);
    memcpy(port + slot_offset(slot) + offsets[action.choice % PART_KINDS], action.body,
           MIN(action.size, 256));
    slot_set_mark(&((struct port_words *)port)->work, slot);
    note_send(rig.subject.notes, &(struct note){.kind = NOTE_BELL}, NULL, 0);
    rig_run(&rig);
}

static void note(struct action action)
{
    caller_open_port(&rig.subject);
    send_bytes(rig.subject.notes, action.body, action.size);
    rig_run(&rig);
}

static void set_answer(struct action action)
{
    rig.subject.staged_answer = action.choice;
}

static void tell(struct action action)
{
    uint32_t size = action.size;
    send_bytes(rig.peer.line, &size, sizeof(size));
    send_bytes(rig.peer.line, action.body, size);
    rig_run(&rig);
}

static void babble_on_line(struct action action)
{
    send_bytes(rig.peer.line, action.body, action.size);
}

static void send_frame(struct action action)
{
    far_send_frame(&rig.peer, action.choice % PRIORITY_COUNT, action.body, action.size);
    rig_run(&rig);
}

static void babble_on_lane(struct action action)
{
    send_bytes(rig.peer.lanes[action.choice % PRIORITY_COUNT], action.body, action.size);
}

static void redial(struct action action)
{
    far_dial(&rig);
    tell(action);
}

static void show_ticket(struct action action)
{
    struct ticket ticket;
    BODY_AS(ticket, action);
    far_open_lane(&rig, ticket);
}

static void stall(struct action action)
{
    rig.subject.stalled = action.choice & STALL_SUBJECT;
    rig.bystander.stalled = action.choice & STALL_BYSTANDER;
    rig.peer.stalled = action.choice & STALL_PEER;
}

static void pass_time(struct action action)
{
    clock_skip(action.choice * 10 * MILLISECOND);
    rig_run(&rig);
}

static void (*const actors[STEP_KINDS])(struct action) = {
    [STEP_CALL] = call,          [STEP_BABBLE] = babble,
    [STEP_NEWCOMER] = come_anew, [STEP_REQUEST] = request,
    [STEP_CANCEL] = cancel,      [STEP_REPEAT] = repeat,
    [STEP_ARENA] = write_arena,  [STEP_QUEUES] = open_queues,
    [STEP_POST] = post,          [STEP_PORT] = change_port,
    [STEP_NOTE] = note,          [STEP_ANSWER] = set_answer,
    [STEP_MESSAGE] = tell,       [STEP_LINE_BYTES] = babble_on_line,
    [STEP_FRAME] = send_frame,   [STEP_LANE_BYTES] = babble_on_lane,
    [STEP_REDIAL] = redial,      [STEP_TICKET] = show_ticket,
    [STEP_STALL] = stall,        [STEP_WAIT] = pass_time};

const struct rig *script_open(void)
{
    rig_open(&rig);
    return &rig;
}

void script_play(const uint8_t *bytes, size_t size, uint32_t kinds)
{
    rig_begin(&rig);
    for (int steps = 0; size && steps < STEPS_MAX; steps++) {
        const uint8_t *marker = memmem(bytes, size, MARKER, MARKER_BYTES);
        size_t length = marker ? (size_t)(marker - bytes) : size;
        if (length >= 2 && kinds >> bytes[0] % STEP_KINDS & 1)
            actors[bytes[0] % STEP_KINDS]((struct action){bytes[1], bytes + 2, length - 2});
        length = MIN(length + MARKER_BYTES, size);
        bytes += length;
        size -= length;
    }
    rig_end(&rig);
}

void add_step(enum step kind, unsigned choice, const void *body, size_t size)
{
    invariant(buffer_append(&draft, (uint8_t[]){kind, choice}, 2) &&
              (!size || buffer_append(&draft, body, size)) && buffer_append(&draft, MARKER, MARKER_BYTES));
}

void add_message(enum step kind, unsigned choice, const void *message)
{
    uint8_t bytes[1024];
    invariant(protobuf_c_message_get_packed_size(message) <= sizeof(bytes));
    add_step(kind, choice, bytes, protobuf_c_message_pack(message, bytes));
}

void sow_steps(void)
{
    seed(buffer_front(&draft), buffer_size(&draft));
    buffer_free(&draft);
}
