/* The copies that the daemon asks of its agent: a sealed memfd of the daemon's. Jobs end in any order, so the
 * two rings carry their numbers, and cannot fill.
 *
 * The daemon fills a free job, puts its number in submissions[], exchanges posted (seq_cst) and, if
 * agent_asleep is set, clears it and wakes the futex on posted. The agent sets the job's answer, puts its
 * number in completions[], exchanges done (seq_cst) and, if daemon_asleep is set, clears it and writes to the
 * doorbell. The daemon zeroes the counters for each new agent. */
#pragma once

#include <stdalign.h>

#include "proto/layout/layout.h"

#define AGENT_VERSION 2U /* covers this file and agent.proto */
#define AGENT_VERSION_OLDEST 2U
#define AGENT_JOBS 256U

/* What the agent inherits: the socket, and the lifeline's write end, which it only holds. */
enum { AGENT_SOCKET_FD = 3, AGENT_LIFELINE_FD = 4 };

/* A place is one of these, or the agent's number for a GPU. */
enum { AGENT_PINNED = -1, AGENT_UNPINNED = -2 };

struct agent_side {
    uint64_t address, size; /* of the region, in the agent */
    int32_t place;
    uint32_t extent_bytes;
};

struct agent_job {
    alignas(64) struct agent_side dst, src;
    uint32_t size;
    uint8_t priority;
    bool pack_dst, pack_src; /* a kernel is to scatter or gather that side's pieces */
    bool plain;              /* COPY_PLAIN; it waits behind no other kind */
    uint32_t cause, kernels; /* the answer, and how many launches it took */
    uint64_t
        extents[2 * (EXTENT_BYTES_MAX / sizeof(uint64_t))]; /* encoded: dst's, and right after it src's */
};

struct agent_ring {
    alignas(64) uint32_t posted;
    alignas(64) uint32_t done;
    alignas(64) uint32_t agent_asleep;
    alignas(64) uint32_t daemon_asleep;
    alignas(64) uint32_t submissions[AGENT_JOBS];
    uint32_t completions[AGENT_JOBS];
    struct agent_job jobs[AGENT_JOBS];
};
