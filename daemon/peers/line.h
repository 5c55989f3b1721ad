/* A line is one TLS connection that carries Messages. It belongs to the control thread and needs no lock;
 * sending and closing only queue their I/O, so they may be called with the lock too. */
#pragma once

#include "daemon/base/buffer.h"
#include "daemon/peers/keys.h"
#include "proto/peer.pb-c.h"

#define LINE_MESSAGE_MAX (64 * MIB)

struct event_base;

/* Called without the lock. Each may close the line, or hand it over. */
struct line_handler {
    void (*secured)(void *owner); /* may be NULL */
    void (*received)(void *owner, const Peer__Message *message);
    /* The owner still has to close it. cause is CAUSE_WRONG_KEY or CAUSE_UNREACHABLE. */
    void (*broken)(void *owner, enum cause cause, const char *why);
};

struct line {
    const struct line_handler *handler;
    void *owner;
    struct bufferevent *stream;   /* NULL once closed */
    struct session_secret secret; /* of the session that this line would begin */
    bool secured, dispatching;
    bool heard; /* bytes have come since the owner last cleared it */
};

/* Takes fd, also on failure. */
struct line *line_open(struct event_base *events, const struct cluster_keys *keys, int fd, bool dialer,
                       const struct line_handler *handler, void *owner);
void line_hand_over(struct line *line, const struct line_handler *handler, void *owner);
SSL *line_tls(const struct line *line);
/* Drops what has not been sent. line may be NULL. */
void line_close(struct line *line);

/* Appends the message and its length to a buffer, on any thread. */
int line_pack(struct buffer *buffer, const Peer__Message *message);
/* They fail when out of memory, or if the peer has left far too much unread. */
int line_write(struct line *line, const struct buffer *packed);
int line_send(struct line *line, const Peer__Message *message);
/* Without the lock. If nothing is queued it goes at once, which spares the event loop a turn. */
void line_send_heartbeat(struct line *line, bool is_answer);
/* Just before closing: writes at once as much as the socket takes. */
void line_flush(struct line *line);
