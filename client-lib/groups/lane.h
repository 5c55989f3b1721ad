/* A lane runs the steps of one chunk in order. Lanes overlap, and so do the stages of a collective. Ranks of
 * one node plan the same ticks on the same lanes, and wait for each other's. */
#pragma once

#include "client-lib/groups/format.h"
#include "client-lib/progress/progress.h"

enum step_kind { STEP_COPY, STEP_REDUCE, STEP_POST, STEP_WAIT, STEP_SEND, STEP_RECEIVE, STEP_SETTLE };

struct step_message {
    struct sequel sequel, invitation_sequel;
    gpurdma_request request, invitation_request; /* 0 unless they run */
    struct lane *lane;
    int rank;
    void *buffer;
    uint64_t bytes, tag;
    uint64_t total; /* of the block, as both sides must see it */
    bool may_put, awaits_invitation, invited;
    struct invitation invitation;
};

struct step {
    enum step_kind kind;
    bool on_gpu;
    union {
        struct {
            void *dst;
            const void *src;
            uint64_t bytes;
            bool streaming;
        } copy;
        struct reduction reduction;
        struct {
            uint64_t tick;
            unsigned mates;
        } sync;
        struct step_message message;
    };
};

struct lane {
    gpurdma_group *group;
    unsigned index;
    struct step *steps;
    unsigned count, capacity, next;
    unsigned messages; /* that run */
    uint64_t tick;     /* the last one planned */
    uint64_t tag;      /* of the chunk; each stage adds its number */
    uint64_t mark;
    enum { GPU_IDLE, GPU_QUEUED, GPU_MARKED } gpu;
    struct step spare; /* takes what is planned once memory has run out, which breaks the group */
};

#define STAGES_MAX 64U

static inline bool lane_is_idle(const struct lane *lane)
{
    return lane->count == 0;
}

/* Planning. Empty copies and reductions are left out. */
void lane_copy(struct lane *lane, void *dst, const void *src, uint64_t bytes, bool on_gpu);
/* A copy into the caller's output. */
void lane_deliver(struct lane *lane, void *dst, const void *src, uint64_t bytes, bool on_gpu);
void lane_reduce(struct lane *lane, const struct reduction *reduction, bool on_gpu);
/* Every mate plans each tick, whether it posts it, waits for it, or neither. */
uint64_t lane_tick(struct lane *lane);
void lane_post(struct lane *lane, uint64_t tick);
void lane_wait(struct lane *lane, uint64_t tick, unsigned mates);
void lane_barrier(struct lane *lane);
/* Messages whose size both ends know. */
void lane_send(struct lane *lane, int to, unsigned stage, const void *buffer, uint64_t bytes);
void lane_receive(struct lane *lane, int from, unsigned stage, void *buffer, uint64_t bytes);
/* A piece of a block of `total` bytes, on which the two ends may disagree. */
void lane_piece(struct lane *lane, enum step_kind kind, int rank, const void *buffer, uint64_t bytes,
                uint64_t total);
/* Waits for the messages so far, as the lane's end does. */
void lane_settle(struct lane *lane);

/* Takes the steps that it can, and returns whether there were any. */
bool lane_advance(struct lane *lane);
/* Skips the steps that are left. The lane is idle once those that have begun touch no memory. */
void lane_abandon(struct lane *lane);
