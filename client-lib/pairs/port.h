/* What the files of the transport share. All is under the progress lock unless a comment says otherwise. */
#pragma once

#include "client-lib/client.h"
#include "client-lib/pairs/pair.h"

enum pair_kind { PAIR_SELF, PAIR_LOCAL, PAIR_MIRRORED };

struct pair_state {
    struct pair pair;
    struct port *port;
    struct list in_watched; /* looked at by every poll */
    uint64_t busy_at;       /* the port's count of polls */
    uint64_t room_wanted;   /* the position that a failed reservation needs, or 0 */
    enum cause ending;      /* becomes pair.ended once its records are read */
    enum pair_kind kind;
    bool news;
    bool known; /* to the owner */
    struct pair_words *words;
    struct list in_port;
    struct endpoint_address address;

    /* PAIR_LOCAL. Until it is introduced, its memory is private. */
    int socket, process; /* or -1 */
    unsigned side;
    bool met;  /* the other has joined */
    bool cold; /* only its socket tells of news */
    uint64_t bells_asked, bells_heard;
    struct list in_asking;

    /* PAIR_MIRRORED */
    uint32_t slot, interruptions_seen;
    bool closed; /* it waits for the daemon to let go of the slot */
};

struct port {
    struct port_words *words;
    struct list watched;
    unsigned watched_count, cold_count;
    uint64_t polls, busy_at, looked_at;
    bool armed;

    gpurdma_client *client;
    struct progress *progress;
    union {
        struct gpurdma_address given;
        struct endpoint_address address;
    };
    uint8_t secret[ENDPOINT_SECRET_BYTES];
    int memory;
    struct fd_watch events; /* an epoll descriptor, for the line and the pairs' sockets and processes */
    int line;               /* to the daemon, or -1 */
    enum cause disowned;    /* why the present daemon does not serve this address */
    struct alarm retry;
    uint64_t retry_delay;
    bool retry_set;

    struct list pairs, asking;
    unsigned pair_count;
    bool full;        /* strangers are refused */
    void *by_address; /* tsearch's */
    struct pair_state **slots;
    uint32_t slots_used, first_free;

    /* Under the client's mutex. */
    struct list in_client;
    int next_line; /* to a new daemon, or -1 */
};

static inline struct pair_state *state_of(struct pair *pair)
{
    return container_of(pair, struct pair_state, pair);
}

/* pair.c */
/* As pair_begin, when the other side has asked. */
int pair_admit(struct port *port, const struct endpoint_address *address, struct pair_state **state);
struct pair_state *pair_find(struct port *port, const struct endpoint_address *address);
int pair_begin(struct port *port, const struct endpoint_address *address, struct pair_state **state);
/* Maps a pair's memory, or private memory if fd is -1. Returns NULL on failure. */
struct pair_words *pair_map(int fd, uint64_t offset);
void pair_unmap(struct pair_words *words);
void pair_use(struct pair_state *state, struct pair_words *words, unsigned out_ring, unsigned in_ring);
void pair_end(struct pair_state *state, enum cause cause);
void pair_free(struct pair_state *state);

/* poll.c */
void port_watch(struct pair_state *state);
void port_unwatch(struct pair_state *state);
void port_report(struct pair_state *state);

/* line.c */
void line_init(struct port *port);
/* Unwatches, hangs up and closes a descriptor, if there is one. */
void port_drop_fd(struct port *port, int *fd);
/* Handles what has come on the port's descriptors. */
void port_look(struct port *port);
void port_ring_daemon(struct port *port);
/* Asks for an introduction, and again until there is one. */
void port_ask(struct pair_state *state);
void port_ask_later(struct pair_state *state);
void port_refuse(struct port *port, const struct endpoint_address *address, int status);

/* meeting.c. It takes the descriptors. */
void meeting_accept(struct port *port, const struct note *note, int fds[MEETING_FDS], bool fds_lost);
/* The pair's socket or process has an event. */
void meeting_attend(struct pair_state *state);
void meeting_ring(struct pair_state *state);
void meeting_leave(struct pair_state *state, enum cause cause);

/* slots.c */
int slot_open(struct pair_state *state);
void slot_refresh(void *owner, uint32_t slot);
void slot_close(struct pair_state *state, enum cause cause);
void slot_free(struct pair_state *state);

static inline void slot_mark(struct pair_state *state)
{
    if (slot_set_mark(&state->port->words->work, state->slot))
        port_ring_daemon(state->port);
}
