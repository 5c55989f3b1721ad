/* Whether the faults so far explain an error. Only those count that struck a party of the request, in its
 * time, and that the manual allows to cause this error. */
#pragma once

#include "tests/chaos/board.h"

struct parties {
    const struct life *self;
    unsigned count;
    const struct life *others[SEATS];
    bool mutual; /* what fails for one of them fails for the others, as in messages and groups */
};

bool verdict_explains(struct board *board, const struct parties *parties, int status, uint64_t since);
/* The same for a client that cannot open, or a rank that is late. */
bool verdict_daemon_was_away(struct board *board, const struct life *self, uint64_t since);
bool verdict_anything_struck(struct board *board, const struct parties *parties, uint64_t since);
/* Whether another client of its node has just been frozen for so long that a group would not wait for it. */
bool verdict_mate_was_frozen(struct board *board, const struct life *self);
/* For how long the other's daemon was frozen within this time, if nothing else struck either of the two. */
uint64_t verdict_plain_silence_ms(struct board *board, const struct life *self, const struct life *other,
                                  uint64_t since, uint64_t until);
