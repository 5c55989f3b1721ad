/* Filling frames with the entries of all the mirrors that have something to say. */
#include "daemon/control/client.h"
#include "daemon/pairs/mirror.h"

#define IN_FLIGHT_MAX (4 * MIB) /* bounds what a connection has to queue */
#define QUICK_BYTES (4 * KIB)   /* so little is often a question that is answered at once */
/* A program's answer takes longer than a daemon's, but less than an acknowledgement is held back. */
#define ANSWER_TIME (120 * MICROSECOND)

struct filling {
    struct lane *lane;
    struct frame *frame;
};

static struct filling begin(struct lane *lane)
{
    struct frame *frame = (struct frame *)lane->link->node->pairs->frame;
    *frame = (struct frame){FRAME_PAIRS, .length = sizeof(*frame)};
    return (struct filling){lane, frame};
}

static void finish(struct filling *filling)
{
    if (filling->frame->length == sizeof(struct frame))
        return;
    filling->lane->link->node->counters.pair_frames_sent++;
    lane_send(filling->lane, filling->frame);
    filling->frame->length = sizeof(struct frame);
}

static void *add(struct filling *filling, size_t size)
{
    if (filling->frame->length + size > FRAME_LENGTH_MAX)
        finish(filling);
    void *room = (uint8_t *)filling->frame + filling->frame->length;
    filling->frame->length += (uint32_t)size;
    return room;
}

void send_entry(struct lane *lane, const struct pair_entry *entry, size_t size)
{
    struct filling filling = begin(lane);
    memcpy(add(&filling, size), entry, size);
    finish(&filling);
}

static struct pair_entry tell(struct mirror *mirror, enum entry_kind kind)
{
    mirror->must_tell = false;
    list_remove(&mirror->in_owing);
    return (struct pair_entry){kind,
                               mirror->port->client ? 0 : ENTRY_CLOSED,
                               .handle = mirror->their_handle,
                               .position = mirror->sent,
                               .arrived = mirror->arrived,
                               .consumed = mirror->consumed};
}

static void add_opening(struct filling *filling, struct mirror *mirror)
{
    struct pair_opening *opening = add(filling, sizeof(*opening));
    *opening = (struct pair_opening){tell(mirror, ENTRY_OPEN), mirror->handle,        mirror->nonce,
                                     mirror->their_nonce,      mirror->port->address, mirror->address};
    mirror->must_open = false;
}

static void add_bytes(struct filling *filling, struct mirror *mirror, uint64_t wanted)
{
    struct trunk *trunk = mirror->trunk;
    struct node *node = trunk->link->node;
    uint64_t offset = mirror->sent % PAIR_RING_BYTES;
    uint64_t bytes = MIN(MIN(wanted, PAIR_RING_BYTES - offset),
                         FRAME_LENGTH_MAX - sizeof(struct frame) - sizeof(struct pair_entry));
    struct pair_entry *entry = add(filling, sizeof(*entry) + bytes);
    *entry = tell(mirror, ENTRY_BYTES);
    entry->bytes = (uint32_t)bytes;
    memcpy(entry + 1, mirror_ring(mirror, RING_OUT) + offset, bytes);
    mirror->sent += bytes;
    trunk->in_flight += bytes;
    node->counters.pair_bytes_sent += bytes;
    lane_count(filling->lane, bytes, 0);
    if (mirror->port->client)
        tenant_count_traffic(mirror->port->client->tenant, bytes);
    if ((mirror->urged > mirror->urge_told && mirror->sent >= mirror->urged) ||
        (bytes && trunk->in_flight >= IN_FLIGHT_MAX / 2)) {
        entry->flags |= ENTRY_URGENT;
        mirror->urge_told = mirror->sent;
    }
    if (bytes && !trunk->timed) {
        trunk->timed = mirror;
        trunk->timed_at = node->now;
        trunk->timed_position = mirror->sent;
    }
}

static bool may_send(const struct mirror *mirror)
{
    struct trunk *trunk = mirror->trunk;
    const struct client *client = mirror->port->client;
    uint64_t until = client ? tenant_capped_until(client->tenant) : 0;
    if (until && (!timer_is_set(&trunk->uncapping) || until < trunk->uncapping.node.key))
        timer_set(trunk->link->node, &trunk->uncapping, until);
    return !until && trunk->in_flight < IN_FLIGHT_MAX;
}

static bool has_bytes(const struct mirror *mirror)
{
    return mirror->sent < mirror->written && !mirror->unwanted;
}

/* Returns whether it has bytes left. */
static bool add_mirror(struct filling *filling, struct mirror *mirror)
{
    if (mirror->must_open)
        add_opening(filling, mirror);
    if (!mirror->their_handle)
        return false;
    while (has_bytes(mirror) && may_send(mirror))
        add_bytes(filling, mirror, mirror->written - mirror->sent);
    bool must_urge =
        mirror->urged > MAX(mirror->urge_told, mirror->delivered) && mirror->sent >= mirror->urged;
    if (mirror->must_tell || must_urge)
        add_bytes(filling, mirror, 0);
    return has_bytes(mirror);
}

void trunk_flush(struct task *task)
{
    struct trunk *trunk = container_of(task, struct trunk, flushing);
    trunk_follow_link(trunk);
    if (!trunk->lane)
        return;
    struct filling filling = begin(trunk->lane);
    uint64_t before = trunk->in_flight;
    struct list due;
    list_take(&due, &trunk->due);
    for (struct mirror *mirror; (mirror = list_pop(&due, struct mirror, in_due));)
        if (add_mirror(&filling, mirror))
            list_append(&trunk->due, &mirror->in_due);
    finish(&filling);
    if (trunk->in_flight > before && trunk->in_flight <= QUICK_BYTES)
        engine_await_answer_for(trunk->link->node, ANSWER_TIME);
    if (list_empty(&trunk->owing))
        timer_clear(trunk->link->node, &trunk->acknowledging);
}
