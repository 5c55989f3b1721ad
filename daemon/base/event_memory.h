/* libevent does not outlive every failed allocation: it crashes when it frees a half-made TLS stream. So its
 * allocations wait a while for memory. */
#pragma once

/* Before any other call of libevent. */
void event_memory_open(void);
