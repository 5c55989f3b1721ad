/* Pinned slots, and a private stream that copies between them and one GPU in the order of the calls. For one
 * thread at a time. Every call leaves the thread's current context as it was. */
#pragma once

#include "proto/basics.h"

#define SHUTTLE_SLOTS 16U
#define SHUTTLE_SLOT_BYTES (64 * KIB)

struct gpu_shuttle;

/* These two may wait for the program's own work on the GPU. The first returns NULL on failure. */
struct gpu_shuttle *gpu_shuttle_new(int device);
void gpu_shuttle_free(struct gpu_shuttle *shuttle);

void *gpu_shuttle_slot(struct gpu_shuttle *shuttle, unsigned slot);
/* False if the copy has not been started. */
bool gpu_shuttle_start(struct gpu_shuttle *shuttle, unsigned slot, void *gpu, size_t bytes, bool to_gpu);

enum shuttle_state { SHUTTLE_RUNNING, SHUTTLE_DONE, SHUTTLE_FAILED };

/* Of the slot's latest copy. With `wait`, never SHUTTLE_RUNNING. */
enum shuttle_state gpu_shuttle_check(struct gpu_shuttle *shuttle, unsigned slot, bool wait);
