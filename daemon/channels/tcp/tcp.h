/* The TCP channel. */
#pragma once

#include "daemon/peers/keys.h"
#include "daemon/remote/lane.h"

struct tcp_keys {
    uint8_t sending[KEY_BYTES], receiving[KEY_BYTES];
};

/* Sets a data socket's options; best called before it connects. Needs no lock. */
void tcp_tune(int fd);
/* Makes a connected, authenticated, non-blocking socket the lane's connection, and brings the lane up. Takes
 * fd, also on failure. Without keys the stream is plain. */
int tcp_adopt(struct lane *lane, int fd, const struct tcp_keys *keys);
