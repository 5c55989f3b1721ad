/* A real node in the fuzzer's process, run turn by turn on its one thread. It has a bystander, who behaves
 * and stays; and for each input a new client, the subject, and a new peer, who do what the input says. */
#pragma once

#include "daemon/base/buffer.h"
#include "daemon/control/client.h"
#include "daemon/peers/lobby.h"
#include "proto/bounce.h"
#include "proto/control.pb-c.h"
#include "proto/device_queue.h"
#include "proto/message.h"
#include "proto/pair.h"
#include "proto/pair_wire.h"
#include "proto/peer.pb-c.h"
#include "proto/wire.h"
#include "tests/fuzz/fuzz.h"
#include "tests/support/bodies.h"

#define REGION_BYTES (40 * KIB) /* more than what is copied at once, or through a buffer */
#define BOUNDS_OFFSET KIB
#define BOUNDS_BYTES KIB
#define ARENA_BYTES (64 * KIB)
#define LEASE 7
#define QUEUES 2
#define QUEUE_DEPTH 8
#define PEER_ADDRESS "127.0.0.1:2"

/* The subject's handles. The bystander has the first four, and grants each in that order. */
enum {
    PLAIN = 1,
    READ_ONLY,
    BOUNDED, /* by its grant */
    STAGED,
    QUEUE_MEMORY,
    THEIR_PLAIN, /* the bystander's */
    THEIR_READ_ONLY,
    THEIR_BOUNDED,
    THEIR_STAGED,
    FAR_PLAIN, /* the peer's */
    FAR_STAGED,
    HANDLES_END
};

/* A file that both sides map. It is kept from one input to the next. */
struct shared {
    int fd;
    uint8_t *bytes;
};

/* Stands in for a library. */
struct caller {
    struct client *client; /* the daemon's; NULL between inputs */
    int socket, doorbell, notes;
    struct message_reader reader;
    struct shared rings, bounce, memory, queues, port;
    int arena;
    uint32_t submitted, posted[QUEUES];
    uint64_t last_id;
    unsigned refusals;
    bool stalled;             /* it does no staged jobs */
    enum cause staged_answer; /* to those that it does */
};

/* Stands in for another daemon. */
struct far_side {
    int line, lanes[PRIORITY_COUNT];
    struct buffer heard, frames[PRIORITY_COUNT];
    uint64_t serial;
    bool stalled; /* it answers nothing by itself */
};

struct rig {
    struct node node;
    struct lobby lobby;
    struct caller bystander, subject;
    struct far_side peer;
    int spare; /* sealed memory for the input to pass */
    struct {
        uint64_t used[QUOTA_COUNT];
        unsigned descriptors;
        size_t grants;
    } at_rest;
};

/* rig.c */
extern const struct node_id own_id, peer_id;
void rig_open(struct rig *rig);
/* Around each input. The end checks that nothing is left, and that the bystander has come to no harm. */
void rig_begin(struct rig *rig);
void rig_end(struct rig *rig);
/* Runs the node, the callers and the peer until they rest, or for a few dozen turns. */
void rig_run(struct rig *rig);
/* Returns one end, and sets the other. Neither blocks. */
int socket_pair(int type, int *other);
/* What does not fit is dropped. */
void send_bytes(int socket, const void *bytes, size_t size);
void hang_up(int *socket);

/* caller.c */
void caller_open(struct caller *caller);
void caller_connect(struct caller *caller, struct rig *rig, bool admin);
void caller_disconnect(struct caller *caller);
void caller_send(struct caller *caller, const Ctl__Call *call, const int *fds, size_t fd_count);
/* The Hello, and its own regions. */
void caller_greet(struct caller *caller);
void caller_share(struct caller *caller, uint8_t secret, uint32_t handle, unsigned access);
void caller_attach(struct caller *caller, const char *token, uint32_t handle, uint32_t member);
void caller_open_queues(struct caller *caller);
void caller_open_port(struct caller *caller);
void caller_submit(struct caller *caller, struct ring_request request);
void caller_submit_id(struct caller *caller, uint64_t id);
void caller_post(struct caller *caller, unsigned queue, struct device_entry entry);
/* Reads and checks the replies, does the staged jobs and rings the bell. Returns whether there was any. */
bool caller_attend(struct caller *caller);
uint8_t *caller_region(const struct caller *caller, uint32_t handle);
/* Nothing has been written outside its regions, to the read-only one or, if so asked, past the bounds. */
void caller_check_canaries(const struct caller *caller, bool bounds);
struct grant_id grant_of(uint8_t secret);
struct endpoint_address own_endpoint(void);

/* far_side.c */
struct endpoint_address far_endpoint(void);
Peer__Hello far_hello(void);
void far_dial(struct rig *rig);
void far_send(struct far_side *peer, const Peer__Message *message);
struct ticket far_ticket(struct far_side *peer, unsigned priority);
/* Signs the ticket. */
void far_open_lane(struct rig *rig, struct ticket ticket);
/* Pads the frame, sets its length, and adds any payload. */
void far_send_frame(struct far_side *peer, unsigned priority, const void *frame, size_t size);
/* Reads and checks what the daemon has sent, and answers. Returns whether there was anything. */
bool far_attend(struct far_side *peer);
void far_disconnect(struct far_side *peer);

#define PEER_MESSAGE(kind, member, ...)                                                                      \
    BODY(Peer__Message, peer__message, PEER__MESSAGE__BODY_##kind, .member = __VA_ARGS__)

/* The secrets of the subject's grant of PLAIN, and of the peer's of FAR_PLAIN and FAR_STAGED. Those of the
 * bystander's are its handles. */
enum { SUBJECT_GRANT = 20, FAR_GRANT };
void token_of(const struct rig *rig, uint8_t secret, char text[TOKEN_TEXT_MAX]);
