/* Two endpoints that know each other, for the tests of pairs. */
#pragma once

#include "tests/support/support.h"
#include "tests/support/traffic.h"

#define SMALL 1000 /* bytes of a message that is one record */

struct couple {
    struct daemon *near_daemon, *far_daemon;
    struct relay *relay;
    struct party near, far;
};

static inline struct couple couple_new(const struct setting *setting)
{
    const char *limit = scoped_text("%u", setting->limits_ms ?: 60000);
    struct daemon_options options = {.local = !setting->two_daemons,
                                     .arguments = WORDS("--peer-timeout", limit, "--restart-wait", limit)};
    struct couple couple = {.relay = setting->relayed ? relay_start() : NULL};
    couple.far_daemon = couple.relay ? daemon_start_behind(couple.relay, &options) : daemon_start(&options);
    couple.near_daemon = setting->two_daemons ? daemon_start(&options) : couple.far_daemon;
    couple.near = party_new(couple.near_daemon, 0);
    couple.far = party_new(couple.far_daemon, 0);
    parties_meet(&couple.near, &couple.far);
    return couple;
}

static inline unsigned mapped_ports(const struct daemon *daemon)
{
    unsigned count = 0;
    const char *at = file_text(scoped_text("/proc/%d/maps", daemon->pid));
    for (; (at = strstr(at, "gpurdma-port")); at++)
        count++;
    return count;
}

static inline int try_endpoint(gpurdma_client *client)
{
    gpurdma_endpoint *endpoint;
    return gpurdma_endpoint_open(client, NULL, &endpoint);
}
