#include "daemon/remote/fence.h"

void fence_ask(struct lane *lane)
{
    Peer__Fence fence = PEER__FENCE__INIT;
    fence.ticket = lane->up_serial;
    lane->unfenced = true;
    lane->fence_held = false;
    ledger_send(lane->link, PEER__MESSAGE__BODY_FENCE, &fence.base);
    link_expect_answer(lane->link);
}

void fence_note_held(struct lane *lane)
{
    lane->unfenced = lane->lost_writes = false;
    lane->fence_held = true;
    engine_changed(lane->link->node);
}

void fences_ask_again(struct link *link)
{
    for (struct lane *lane = link_next_lane(link, NULL); lane; lane = link_next_lane(link, lane))
        if (lane->unfenced)
            fence_ask(lane);
}

void fence_serve(struct link *link, Peer__Fence *fence)
{
    for (struct lane *lane = link_next_lane(link, NULL); lane; lane = link_next_lane(link, lane)) {
        /* A later ticket may have been admitted for a connection that never took this one's place. */
        if (lane->ticket_serial != fence->ticket && !(lane->up && lane->up_serial == fence->ticket))
            continue;
        /* A dialer may not have read the answer yet, and must not take the connection when it does. */
        if (link->dialer)
            lane->ticket_serial = 0;
        lane_break(lane, "the peer has given it up");
    }
    ledger_send(link, PEER__MESSAGE__BODY_FENCED, &fence->base);
}

void fence_answered(struct link *link, const Peer__Fence *fenced)
{
    for (struct lane *lane = link_next_lane(link, NULL); lane; lane = link_next_lane(link, lane))
        if (lane->unfenced && lane->up_serial == fenced->ticket)
            fence_note_held(lane);
}
