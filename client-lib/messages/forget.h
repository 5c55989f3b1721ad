/* What becomes of messages when the program releases a region. */
#pragma once

#include <gpurdma.h>

/* Without the lock. If the memory goes with the region, the messages in it are cancelled. Otherwise those
 * that were using the region go on without it. Returns once that is done. */
void messages_forget_region(gpurdma_region *region);
