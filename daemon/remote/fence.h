/* Fencing one connection. What was sent on it may lie in a dead rail's queues, and arrive once that is back.
 * So before it is sent another way, the peer destroys its end, and says so over the control connection. */
#pragma once

#include "daemon/peers/link.h"

/* Sets lane->unfenced until the answer, the lane's next connection, or the session's end. */
void fence_ask(struct lane *lane);
void fence_note_held(struct lane *lane);
void fences_ask_again(struct link *link);
void fence_serve(struct link *link, Peer__Fence *fence);
void fence_answered(struct link *link, const Peer__Fence *fenced);
