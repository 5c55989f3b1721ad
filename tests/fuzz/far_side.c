#include <event2/event.h>
#include <unistd.h>

#include "daemon/peers/keys.h"
#include "daemon/peers/preamble.h"
#include "tests/fuzz/rig.h"

#define PAYLOAD_MAX (64 * KIB) /* a socket takes this much at once */
#define READ_BYTES (64 * KIB)

static const uint8_t zeros[PAYLOAD_MAX];

struct endpoint_address far_endpoint(void)
{
    struct endpoint_address address = {.node = peer_id};
    address_set_host(&address, "127.0.0.1", 2);
    address_seal(&address);
    return address;
}

Peer__Hello far_hello(void)
{
    return *BODY(Peer__Hello, peer__hello, WIRE_VERSION_OLDEST, WIRE_VERSION, .node = BYTES_OF(peer_id),
                 .wanted = BYTES_OF(own_id), .address = PEER_ADDRESS, .incarnation = 1, .serial = 1);
}

static int visit(struct rig *rig, const void *opening, size_t size)
{
    int daemon_end, socket = socket_pair(SOCK_STREAM, &daemon_end);
    send_bytes(socket, opening, size);
    lobby_enter(&rig->lobby, daemon_end, &(union endpoint){.v4.sin_family = AF_INET});
    event_base_loop(rig->node.events, EVLOOP_NONBLOCK);
    return socket;
}

void far_dial(struct rig *rig)
{
    struct far_side *peer = &rig->peer;
    struct preamble preamble = preamble_make(PURPOSE_CONTROL);
    hang_up(&peer->line);
    buffer_free(&peer->heard);
    peer->line = visit(rig, &preamble, sizeof(preamble));
    invariant(read(peer->line, &preamble, sizeof(preamble)) == sizeof(preamble));
}

void far_send(struct far_side *peer, const Peer__Message *message)
{
    uint8_t bytes[1024];
    invariant(peer__message__get_packed_size(message) <= sizeof(bytes) - sizeof(uint32_t));
    uint32_t size = peer__message__pack(message, bytes + sizeof(size));
    memcpy(bytes, &size, sizeof(size));
    send_bytes(peer->line, bytes, sizeof(size) + size);
}

struct ticket far_ticket(struct far_side *peer, unsigned priority)
{
    return (struct ticket){SESSION_ID, ++peer->serial, WIRE_VERSION, CHANNEL_TCP, .priority = priority};
}

void far_open_lane(struct rig *rig, struct ticket ticket)
{
    uint8_t mac[KEY_BYTES];
    invariant(keys_mac(zeros, &ticket, offsetof(struct ticket, mac), mac));
    memcpy(ticket.mac, mac, sizeof(ticket.mac));
    struct data_opening opening = {preamble_make(PURPOSE_DATA), ticket};

    unsigned priority = ticket.priority % PRIORITY_COUNT;
    int *lane = &rig->peer.lanes[priority];
    hang_up(lane);
    buffer_free(&rig->peer.frames[priority]);
    *lane = visit(rig, &opening, sizeof(opening));
    if (read(*lane, &ticket, sizeof(ticket)) != sizeof(ticket) || ticket.encrypted)
        hang_up(lane);
}

static bool has_payload(const struct frame *frame)
{
    return frame->type == FRAME_WRITE || frame->type == FRAME_DATA;
}

void far_send_frame(struct far_side *peer, unsigned priority, const void *frame, size_t size)
{
    struct frame header;
    const uint8_t *body = frame;
    take(&header, sizeof(header), &body, &size);
    header.length = sizeof(header) + roundup(size, 8);
    send_bytes(peer->lanes[priority], &header, sizeof(header));
    send_bytes(peer->lanes[priority], body, size);
    send_bytes(peer->lanes[priority], zeros, -size % 8);
    if (has_payload(&header))
        send_bytes(peer->lanes[priority], zeros, MIN(header.size, PAYLOAD_MAX));
}

static void answer_message(struct far_side *peer, const Peer__Message *message)
{
    Peer__Member *members[] = {BODY(Peer__Member, peer__member, REGION_BYTES, .ways = WAY_SHARED),
                               BODY(Peer__Member, peer__member, REGION_BYTES, .ways = WAY_STAGED)};
    if (message->body_case == PEER__MESSAGE__BODY_RESOLVE)
        far_send(peer, PEER_MESSAGE(RESOLVED, resolved,
                                    BODY(Peer__Resolved, peer__resolved, message->resolve->grant,
                                         .access = ACCESS_READ | ACCESS_WRITE, .n_members = 2,
                                         .members = members, .serial = message->resolve->serial)));
    else if (message->body_case == PEER__MESSAGE__BODY_DRAIN)
        far_send(peer,
                 PEER_MESSAGE(DRAINED, drained, BODY(Peer__Drained, peer__drained, message->drain->id)));
    else if (message->body_case == PEER__MESSAGE__BODY_FENCE)
        far_send(peer, PEER_MESSAGE(FENCED, fenced, message->fence));
}

static void take_messages(struct far_side *peer)
{
    for (uint32_t size; buffer_size(&peer->heard) >= sizeof(size);
         buffer_consume(&peer->heard, sizeof(size) + size)) {
        memcpy(&size, buffer_front(&peer->heard), sizeof(size));
        if (buffer_size(&peer->heard) < sizeof(size) + size)
            return;
        Peer__Message *message = peer__message__unpack(NULL, size, buffer_front(&peer->heard) + sizeof(size));
        invariant(message);
        if (!peer->stalled)
            answer_message(peer, message);
        peer__message__free_unpacked(message, NULL);
    }
}

static void answer_frame(struct far_side *peer, unsigned priority, const struct frame *call)
{
    static const uint8_t answers[UINT8_MAX + 1] = {
        [FRAME_WRITE] = FRAME_DONE,        [FRAME_READ] = FRAME_DATA,   [FRAME_OPEN_READ] = FRAME_WINDOW,
        [FRAME_OPEN_WRITE] = FRAME_WINDOW, [FRAME_COMMIT] = FRAME_DONE, [FRAME_ATOMIC] = FRAME_VALUE,
        [FRAME_CHECK_LEASE] = FRAME_DONE,  [FRAME_SYNC] = FRAME_DONE,   [FRAME_FORWARD] = FRAME_VALUE,
        [FRAME_OPEN_RELAY] = FRAME_WINDOW, [FRAME_RELAY] = FRAME_VALUE};
    struct frame_window answer = {.frame = {answers[call->type], .call = call->call, .size = call->size}};
    answer.window = answer.frame.type == FRAME_WINDOW;
    if (answer.frame.type)
        far_send_frame(peer, priority, &answer, sizeof(answer));
}

static void take_frames(struct far_side *peer, unsigned priority)
{
    struct buffer *input = &peer->frames[priority];
    for (struct frame frame; buffer_size(input) >= sizeof(frame);) {
        memcpy(&frame, buffer_front(input), sizeof(frame));
        invariant(frame.type && frame.length >= sizeof(frame) && frame.length <= FRAME_LENGTH_MAX);
        invariant(frame.length % 8 == 0 && frame.size <= WIRE_CHUNK_MAX);
        size_t size = frame.length + (has_payload(&frame) ? frame.size : 0);
        if (buffer_size(input) < size)
            return;
        buffer_consume(input, size);
        if (!peer->stalled)
            answer_frame(peer, priority, &frame);
    }
}

static bool receive(int socket, struct buffer *input)
{
    static uint8_t bytes[READ_BYTES];
    ssize_t got = socket >= 0 ? read(socket, bytes, sizeof(bytes)) : 0;
    return got > 0 && buffer_append(input, bytes, (size_t)got);
}

bool far_attend(struct far_side *peer)
{
    bool any = receive(peer->line, &peer->heard);
    take_messages(peer);
    for (unsigned priority = 0; priority < PRIORITY_COUNT; priority++) {
        any |= receive(peer->lanes[priority], &peer->frames[priority]);
        take_frames(peer, priority);
    }
    return any;
}

void far_disconnect(struct far_side *peer)
{
    hang_up(&peer->line);
    buffer_free(&peer->heard);
    for (unsigned priority = 0; priority < PRIORITY_COUNT; priority++) {
        hang_up(&peer->lanes[priority]);
        buffer_free(&peer->frames[priority]);
    }
    peer->serial = 0;
    peer->stalled = false;
}
