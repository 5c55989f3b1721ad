/* Reads a pair's records. They are always taken, so that none is ever stuck behind a message. */
#pragma once

#include "client-lib/messages/endpoint.h"

/* Reads some of what has come. Returns why the pair must end, or CAUSE_NONE. */
enum cause inbox_read(struct peer *peer);
