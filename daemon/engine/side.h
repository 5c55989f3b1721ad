/* One side of a transfer: its region or regions, and where its bytes lie in them. */
#pragma once

#include "daemon/memory/handle.h"
#include "proto/ring.h"

struct client;

/* An encoded layout, shared by a transfer and its parts. */
struct blob {
    unsigned refs;
    struct client *client; /* whose limit it counts against; its transfers keep it */
    size_t bytes;
    uint64_t words[];
};

struct blob *blob_new(struct client *client, size_t bytes);
void blob_unref(struct blob *blob);

/* What a side has in addition when it spans regions. */
struct spanned {
    struct client *client;
    const struct sections *sections; /* in the blob */
    uint32_t handle_count;
    struct handle *handles[]; /* each once */
};

struct side {
    struct handle *handle; /* the first, if it spans regions; NULL if the request has no such side */
    struct region *region; /* the same one's, once resolved */
    struct extent extent;
    struct blob *blob; /* what extent points into, unless that is a batch */
    struct spanned *spanned;
    uint64_t lease;
};

/* These take references of their own, and count the request in the handles. */
void side_take(struct side *side, struct handle *handle, struct extent extent, struct blob *blob);
enum cause side_take_sections(struct side *side, struct client *client, uint64_t at, uint32_t bytes,
                              uint64_t size);
/* Reads a resolved side's layout from the client's arena, where its extent's position points so far. */
enum cause side_fetch_layout(struct side *side, struct client *client, uint32_t bytes, uint64_t size);
void side_end_request(struct node *node, struct side *side);
void side_free(struct side *side);

/* CAUSE_RETRY means that a waiter should try again. */
enum cause side_resolve(struct node *node, struct side *side, unsigned access);
/* Whether a resolved side's bytes lie within its regions. */
enum cause side_check(const struct side *side, uint64_t size);
/* The stretch from a stream position on that lies in one region; *size is cut to it. Takes no references. */
struct side side_section(const struct side *side, uint64_t position, uint64_t *size);

/* A refusal outranks a wait. */
static inline enum cause graver_cause(enum cause a, enum cause b)
{
    return a && (a != CAUSE_RETRY || !b) ? a : b;
}

static inline uint32_t side_handles(const struct side *side, struct handle *const **handles)
{
    *handles = side->spanned ? side->spanned->handles : &side->handle;
    return side->spanned ? side->spanned->handle_count : side->handle != NULL;
}

static inline struct grant *side_grant(const struct side *side)
{
    return side->handle ? side->handle->grant : NULL;
}

static inline struct link *side_link(const struct side *side)
{
    return side_grant(side) ? side_grant(side)->link : NULL;
}
