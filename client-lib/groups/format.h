/* What ranks say to each other: in the page that each shares with its node, and in messages. */
#pragma once

#include <gpurdma.h>
#include <stdalign.h>

#include "gpu-agent/work.h"
#include "proto/token.h"

#define GROUP_VERSION 1U /* covers this file, and the steps of every collective */

#define NODE_RANKS_MAX 16U /* more ranks on one machine form several nodes */
#define LANES 4U           /* chunks under way */
#define SIDE_LANE LANES    /* for barriers */
#define SMALL_BYTES (8 * KIB)
#define WINDOWS_MAX 64U
#define SCRATCH_WINDOW 0U /* the GPU scratch */
#define DEPOSIT_SECRET_BYTES 16
#define FAULT_TEXT_MAX 320

/* Each lane has these areas in each rank's scratch. */
enum area { AREA_INPUT, AREA_PARTIAL, AREA_ARRIVALS, AREA_COUNT };
#define HOST_AREA_BYTES (2 * MIB)
#define GPU_AREA_BYTES (4 * MIB)

enum topic { TOPIC_USER, TOPIC_DATA, TOPIC_INVITATION, TOPIC_NOTICE, TOPIC_FAREWELL, TOPIC_JOIN };

enum collective {
    ALLREDUCE,
    REDUCE,
    REDUCE_SCATTER,
    BROADCAST,
    ALLGATHER,
    GATHER,
    SCATTER,
    ALLTOALL,
    ALLTOALLV,
    BARRIER,
    COLLECTIVE_COUNT
};

/* All that ranks must agree on. */
struct signature {
    uint64_t count;
    uint16_t root;
    uint8_t kind, type, op; /* enum collective, reduce_type and reduce_op */
    uint8_t within, across; /* as forced */
    uint8_t unused;
};

struct span {
    uint64_t offset, bytes;
};

struct secret {
    uint8_t bytes[DEPOSIT_SECRET_BYTES];
};

/* Memory that its owner lets the node map. */
struct window {
    uint64_t id;          /* never reused; 0 once it is retired */
    uint64_t size;        /* of host memory */
    struct secret secret; /* of its descriptors */
    uint64_t on_gpu;
    struct gpu_export export;
};

struct place {
    uint64_t id; /* 0 if there is no such buffer */
    uint64_t window, offset;
};

enum memory_class { CLASS_HOST, CLASS_GPU, CLASS_MIXED };

/* A rank's buffers in a collective that is not small. */
struct offer {
    uint32_t memory; /* enum memory_class */
    uint32_t exported;
    struct place input, output, scratch;
    uint64_t input_bytes;
    struct span blocks[NODE_RANKS_MAX]; /* of an alltoallv's input */
};

/* Opens a collective. An input of up to 32 bytes shares a cache line with the rest. */
struct post {
    alignas(128) uint64_t sequence;
    struct signature signature;
    alignas(32) union {
        uint8_t payload[SMALL_BYTES];
        struct offer offer;
    };
};

struct fault {
    uint32_t cause;
    int32_t culprit;
    char text[FAULT_TEXT_MAX];
};

enum { MAPPED_SCRATCH = 1, MAPPED_BUFFERS = 2, DEPOSIT_LOST = 4, VERDICT_SHIFT = 3 };
enum { ALERT_RETIRED = 1, ALERT_FAULT = 2 };

/* Others write only `asleep` and `alerts`. */
struct page {
    /* By the sequence's parity: no rank can be two collectives ahead of another. */
    struct post posts[2];
    struct {
        alignas(128) uint64_t tick;
    } lanes[LANES + 1];
    alignas(128) uint64_t verdict; /* sequence << VERDICT_SHIFT, and MAPPED_* */
    alignas(128) uint32_t asleep;
    uint32_t alerts;
    alignas(128) uint64_t held[NODE_RANKS_MAX]; /* a bit for each GPU window of that rank that is mapped */
    uint32_t broken;
    struct fault fault;
    struct window windows[WINDOWS_MAX];
};

/* Host scratch is the page, and then the areas. */
#define PAGE_BYTES (128 * KIB)
#define HOST_SCRATCH_BYTES (PAGE_BYTES + HOST_AREA_BYTES * AREA_COUNT * LANES)
#define GPU_SCRATCH_BYTES (GPU_AREA_BYTES * AREA_COUNT * LANES)
_Static_assert(sizeof(struct page) <= PAGE_BYTES, "the page lies before the areas");

enum { SCRATCH_HOST, SCRATCH_GPU, SCRATCH_KINDS };

/* Where a message may be put. It is sent up to the token's end. */
struct invitation {
    uint64_t scratch; /* SCRATCH_KINDS if it is in neither */
    uint64_t offset;
    char token[GPURDMA_TOKEN_MAX];
};

/* What a rank tells all the others when it joins. */
struct card {
    struct gpurdma_address address;
    struct node_id daemon;
    struct secret secret; /* of its host scratch and its bell */
    uint32_t maps;
};

enum notice_kind {
    NOTICE_HELLO,   /* to rank 0 */
    NOTICE_WELCOME, /* its answer, unless that is a fault */
    NOTICE_FAULT,
    NOTICE_STALLED, /* from a node's first rank to the next node's: is this your collective too? */
    NOTICE_ROLL_CALL,
    NOTICE_PRESENT,
    NOTICE_FAREWELL,
};

struct notice {
    uint32_t version, kind; /* these two never move */
    uint32_t rank, size;
    uint64_t sequence; /* that is running or asked about; in a farewell, the last one finished */
    uint64_t calls;    /* how many collectives the rank has called */
    uint64_t patience_ms;
    struct signature signature;
    union {
        struct card card;
        struct fault fault;
    };
};
