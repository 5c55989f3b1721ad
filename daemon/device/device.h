/* Device queues (proto/device_queue.h), as the rest of the daemon sees them. */
#pragma once

struct call;
struct client;

void call_device(const struct call *call);
/* Once nothing of the client's runs: leaves its queues for the next daemon to go on with, and frees them. */
void device_sets_close(struct client *client);
