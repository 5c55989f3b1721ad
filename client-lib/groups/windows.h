/* How ranks of a node reach each other's buffers: an owner opens a window on a region, and each mate maps a
 * view of it. Both stay for later collectives, until the region is released. */
#pragma once

#include "client-lib/groups/format.h"

/* The owner's side of a struct window. */
struct opening {
    gpurdma_region *region;    /* NULL if the slot is free */
    uintptr_t address, origin; /* of the region, and of what is exported */
    uint64_t size;
    uint64_t id; /* 0 if the region cannot be exported */
    uint64_t used;
    struct secret secret;
    bool deposited;
    bool found_no_daemon; /* so a later collective tries again */
};

struct windows {
    struct opening openings[WINDOWS_MAX];
    uint64_t last_id;
    uint64_t draining; /* a bit for each retired window that a mate may still hold */
    bool views_stale;
    unsigned closings;            /* of imports, on the thread for GPU chores */
    gpurdma_region *input_region; /* of the running collective, or NULL */

    /* The errand's. */
    struct opening made;
    struct window window;
    struct mapping *mapping;
    struct failure failure;
};

struct view {
    uint64_t id;
    uint8_t *base; /* NULL if it was refused */
    uint64_t size;
    struct gpu_import *import;
    unsigned imports; /* that one, and its slot's earlier ones that are still being closed; under the lock */
};

/* Made when the first GPU buffer comes, in its context. */
struct gpu_side {
    struct gpu_pointer pointer;
    struct gpu_work *work;
    uint8_t *scratch;
    bool has_tried_scratch;
    struct place place;
    gpurdma_region *region; /* of the scratch, for other nodes */
    char token[GPURDMA_TOKEN_MAX];
};

/* windows.c. Finds out what the running collective's buffers are, and fills in this rank's offer. Returns
 * false if it has to be called again, after an errand. */
bool buffers_prepare(gpurdma_group *group);
void window_retire(gpurdma_group *group, unsigned slot);
/* Without the lock: closes all windows, and waits a little for the mates to let go. */
void windows_close(gpurdma_group *group);
/* Without the lock, and after the endpoint is closed, which may have registered the scratch. */
void gpu_side_free(gpurdma_group *group);
/* Without the lock: the program is releasing the region, which is no longer lendable. */
void groups_forget_region(gpurdma_region *region);

/* views.c */
bool views_are_needed(gpurdma_group *group);
/* Sets the run's verdict, or returns false if it has to be called again, after an errand. */
bool views_resolve(gpurdma_group *group);
void views_apply_verdict(gpurdma_group *group);
void views_drop_stale(gpurdma_group *group);
/* Without the lock. */
void views_close(gpurdma_group *group);
