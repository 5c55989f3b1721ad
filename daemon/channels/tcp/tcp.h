/* The TCP channel. */
#pragma once

#include "daemon/remote/lane.h"

/* Sets a data socket's options; best called before it connects. Needs no lock. */
void tcp_tune(int fd);
/* Makes a connected, authenticated, non-blocking socket the lane's connection, and brings the lane up. Takes
 * fd, also on failure. */
int tcp_adopt(struct lane *lane, int fd);
