/* The owner's side of a peer's calls. */
#pragma once

#include "daemon/memory/grant.h"
#include "daemon/memory/staging.h"
#include "daemon/remote/lane.h"

/* What a call names, found and checked. Nothing in it is held yet. */
struct target {
    struct grant *grant; /* NULL for a window */
    struct place place;  /* its extent points into the frame */
    uint64_t lease;
};

/* Finds the region, and makes the peer a holder of the lease. The extent is left to the caller. */
enum cause serve_find_region(struct lane *lane, const struct frame_target *call, unsigned access,
                             struct target *target);
/* The same, and decodes the extent that follows. */
enum cause serve_find_extent(struct lane *lane, const struct frame_target *call, unsigned access,
                             struct target *target);
/* For a TCP WRITE or READ: finds mapped bytes, in a region or a window, and enters their gates. */
enum cause serve_enter(struct lane *lane, const struct frame_target *call, unsigned access,
                       struct place *place, struct pass *pass);
/* Any other call. Returns false if the peer broke the protocol. */
bool serve_call(struct lane *lane, const struct frame *frame);

/* window.c */
void window_open(struct lane *lane, const struct frame_target *call);
bool window_commit(struct lane *lane, const struct frame_target *call);
bool window_drop(struct lane *lane, uint32_t id);
bool window_find_place(struct lane *lane, const struct frame_target *call, unsigned access,
                       struct place *place);
/* Frees a relay's window, whose slot becomes the caller's. */
bool window_take_slot(struct lane *lane, const struct frame_target *call, struct claim *slot);
void window_sync(struct lane *lane, const struct frame_target *call);
void windows_drop_all(struct lane *lane);

/* errands.c */
bool errand_forward(struct lane *lane, const struct frame_target *call);
bool errand_relay(struct lane *lane, const struct frame_target *call);
void errands_drop_all(struct lane *lane);
