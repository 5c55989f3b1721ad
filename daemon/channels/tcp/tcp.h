/* The TCP channel. */
#pragma once

#include "daemon/peers/address.h"
#include "daemon/peers/keys.h"
#include "daemon/remote/lane.h"

struct tcp_keys {
    uint8_t sending[KEY_BYTES], receiving[KEY_BYTES];
};

/* Sets a data socket's options; best called before it connects. Needs no lock. */
void tcp_tune(int fd);
/* Chooses the congestion control for a socket that listens on this address or connects to it. Once BBR has
 * begun on a connection, the kernel goes on pacing it under any other. Needs no lock. */
void tcp_tune_for(int fd, const union endpoint *endpoint);
/* Makes a connected, authenticated, non-blocking socket the lane's connection, and brings the lane up. Takes
 * fd, also on failure. Without keys the stream is plain. */
int tcp_adopt(struct lane *lane, int fd, const struct tcp_keys *keys);
