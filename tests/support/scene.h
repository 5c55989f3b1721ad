/* The usual arrangement: a requester with a near buffer, and a far buffer that it has attached. */
#pragma once

#include "tests/support/buffer.h"
#include "tests/support/cases.h"
#include "tests/support/client.h"
#include "tests/support/relay.h"

enum { NEAR_SEED = 1, FAR_SEED, NEW_SEED };

/* Added to a promised time, for a loaded machine and the sanitizers. */
#define SLACK_MS 2500
/* How long to watch for something that must not happen. */
#define A_WHILE_MS 200

struct setting {
    bool two_daemons;
    bool relayed; /* the far daemon is behind a relay */
    enum memory near, far;
    unsigned limits_ms; /* --peer-timeout and --restart-wait; 0 is longer than any pause of a test */
    const char *const *arguments; /* more for the daemons, or NULL */
};

/* "staged" has malloc memory at both ends. */
extern const struct setting one_node, one_node_staged, two_nodes, two_nodes_staged, relayed, relayed_staged;

/* For a function that takes its setting as a const void *. */
#define CASE_IN(function, setting) CASE_WITH(#function "/" #setting, function, &(setting))
#define CASES_SHARED(function) CASE_IN(function, one_node), CASE_IN(function, two_nodes)
#define CASES_EVERYWHERE(function)                                                                           \
    CASES_SHARED(function), CASE_IN(function, one_node_staged), CASE_IN(function, two_nodes_staged)

struct scene {
    const struct setting *setting;
    struct daemon *near_daemon, *far_daemon;
    struct relay *relay;
    gpurdma_client *client, *owner;
    struct buffer *near, *far; /* filled from NEAR_SEED and FAR_SEED */
    size_t size;               /* of each */
    const char *token;
    gpurdma_region *attached;
};

struct scene scene_new(const struct setting *setting, size_t size);

/* Start a copy of the whole buffer. */
gpurdma_request scene_put(const struct scene *scene, const struct gpurdma_copy_opts *opts);
gpurdma_request scene_get(const struct scene *scene, const struct gpurdma_copy_opts *opts);
/* Returns once a part of a copy has passed the relay and the rest is held back. */
gpurdma_request scene_stalled(const struct scene *scene, bool get, const struct gpurdma_copy_opts *opts);

void scene_expect_untouched(const struct scene *scene);
/* A put and a get between the two clients succeed, in buffers of their own. What the daemons had to say to
 * each other on that connection before has then arrived. */
void scene_expect_service(const struct scene *scene);

/* The request is still running after A_WHILE_MS. */
void expect_running(gpurdma_client *client, gpurdma_request request);
/* The request ends as one does that was cancelled while its bytes could still land. */
void expect_unsettled(gpurdma_client *client, gpurdma_request request);
/* Returns as soon as the buffer begins with the seed's pattern. */
void await_first_bytes(const struct buffer *buffer, uint64_t seed);

/* Adds 1 count times to the far buffer's first word, many at once, and calls disturb before every interval-th
 * addition. The sum must be exact, and each previous value seen once. */
void check_fetch_adds(const struct scene *scene, size_t count, size_t interval,
                      void (*disturb)(const struct scene *scene));
