/* Heartbeats. They run only while a connection is in use; the kernel's keep-alives watch over an idle one. */
#include "daemon/channels/tcp/stream.h"

static uint64_t period(const struct node *node)
{
    return node->options.peer_timeout / 10;
}

/* All connections beat together, so that many wake the engine no more often than one. */
void tcp_pulse_start(struct tcp_stream *stream)
{
    struct node *node = stream->node;
    timer_set(node, &stream->pulse.timer, (node->now / period(node) + 1) * period(node));
}

static void ping(struct tcp_stream *stream, uint8_t flags)
{
    stream->pulse.traffic -= sizeof(struct frame);
    tcp_send_frame(&stream->connection, &(struct frame){FRAME_PING, flags, .length = sizeof(struct frame)});
}

void tcp_pulse_hear(struct tcp_stream *stream, const struct frame *frame)
{
    stream->pulse.traffic -= frame->length;
    if (!(frame->flags & PING_ANSWER))
        ping(stream, PING_ANSWER);
    else if (stream->pulse.unanswered)
        stream->pulse.unanswered--;
}

static void rest(struct tcp_stream *stream)
{
    tcp_sender_rest(stream);
    tcp_receiver_rest(stream);
}

/* Silence is counted in beats, which a daemon that was stopped has missed. A side that only receives asks
 * too, since the sender's own questions wait behind its payload. */
static void beat(struct timer *timer)
{
    struct tcp_stream *stream = container_of(timer, struct tcp_stream, pulse.timer);
    struct tcp_pulse *pulse = &stream->pulse;
    struct lane *lane = stream->connection.lane;
    bool in_use = pulse->traffic || !list_empty(&lane->ops) || stream->carrier;
    pulse->silent_beats = pulse->heard || !pulse->unanswered ? 0 : pulse->silent_beats + 1;
    pulse->heard = false;
    pulse->traffic = 0;
    if (stream->node->now - stream->loaded_at > period(stream->node))
        tcp_close_idle_pipe(stream);
    if (pulse->silent_beats * period(stream->node) >= lane_patience(lane)) {
        lane_give_up(lane);
    } else if (in_use || pulse->unanswered) {
        tcp_pulse_start(stream);
        if (in_use) {
            pulse->unanswered++;
            ping(stream, 0);
        }
    } else {
        rest(stream);
    }
}

void tcp_pulse_init(struct tcp_stream *stream)
{
    stream->pulse.timer.fire = beat;
}
