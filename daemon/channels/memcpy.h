/* The memcpy channel: the engine copies between shared regions, and changes their words. */
#pragma once

#include "daemon/channels/channel.h"

int memcpy_open(struct node *node);
void memcpy_close(struct node *node);
