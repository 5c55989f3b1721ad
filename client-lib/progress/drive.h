/* What the progress thread and the waiting threads have in common. Under the progress lock. */
#pragma once

#include "client-lib/progress/progress.h"
#include "proto/spin.h"

/* Polls the drivers and runs the sequels that are due. Returns whether there was work. */
bool progress_drive(struct progress *progress);
/* Arms every driver. Returns false if one has to be polled on. */
bool progress_arm(struct progress *progress);
/* The program has polled for the last time, and will sleep on something else than the library. */
void progress_hand_over(struct progress *progress);
/* For a thread that has more work: passes on its news, and lets those in who wait for the lock. */
void progress_let_others_in(struct progress *progress);
/* Without the lock: lets others run, as befits one who has to poll and has had nothing to do for so long. */
void progress_give_way(struct spin *spin, uint64_t idle_since, uint64_t now);
