/* Stand-ins for the far end of a daemon's port, on IPv4 loopback. The cleanup closes them. */
#pragma once

#include "daemon/peers/keys.h"
#include "daemon/peers/preamble.h"
#include "proto/peer.pb-c.h"
#include "tests/support/daemon.h"

/* Addresses at which connections are refused, are never answered, or all get the same bytes. */
const char *closed_port(void);
const char *silent_port(void);
const char *canned_port(const void *answer, size_t size);
/* Opens as a daemon does, and then shows a certificate since it lacks the cluster key. */
const char *certified_port(void);

/* Connects to the daemon's port and sends the bytes. */
int visit(const struct daemon *daemon, const void *bytes, size_t size);
/* Waits for the other side to hang up, and returns how many bytes came first. */
size_t bytes_until_closed(int fd);

/* A dialer that knows the cluster key. */
struct mock_peer {
    struct cluster_keys keys;
    struct session_secret secret;
    SSL *ssl;
    int fd;
};

/* The daemon must have been given its key_file. Returns after the TLS handshake. */
struct mock_peer *mock_dial(const struct daemon *daemon);
void mock_write(struct mock_peer *mock, const void *bytes, size_t size);
void mock_send(struct mock_peer *mock, const Peer__Message *message);
/* Skips messages of other kinds. */
const Peer__Message *mock_await(struct mock_peer *mock, Peer__Message__BodyCase kind);
/* A Hello to the daemon with this id. Its serial is 1. */
Peer__Hello mock_hello(struct node_id *wanted);
/* Sends it, and returns the answer. */
const Peer__Hello *mock_greet(struct mock_peer *mock, Peer__Hello *hello);
/* For a TCP lane of the session that this connection began. */
struct data_opening mock_opening(const struct mock_peer *mock, uint64_t serial, unsigned priority);
