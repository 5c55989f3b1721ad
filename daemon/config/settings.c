#include "daemon/config/settings.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "daemon/base/log.h"
#include "proto/number.h"

static const char *set_text(const char **field, const char *text)
{
    char *copy = *text ? strdup(text) : NULL;
    if (!copy)
        return "a value";
    free((char *)*field);
    *field = copy;
    return NULL;
}

static const char *set_socket(struct options *options, const char *text)
{
    return set_text(&options->socket, text);
}

static const char *set_listen(struct options *options, const char *text)
{
    return set_text(&options->listen, text);
}

static const char *set_advertise(struct options *options, const char *text)
{
    return set_text(&options->advertise, text);
}

static const char *set_key_file(struct options *options, const char *text)
{
    return set_text(&options->key_file, text);
}

static bool parse_duration(const char *text, uint64_t least, uint64_t *duration)
{
    double number;
    const char *unit = parse_decimal(text, &number);
    if (!unit)
        return false;
    unit += strspn(unit, " ");
    number *= (double)(!*unit || !strcasecmp(unit, "ms") ? MILLISECOND
                       : !strcasecmp(unit, "s")          ? SECOND
                                                         : UINT64_MAX);
    if (number < (double)least || number > (double)(3600 * SECOND))
        return false;
    *duration = (uint64_t)number;
    return true;
}

static const char *set_peer_timeout(struct options *options, const char *text)
{
    return parse_duration(text, 100 * MILLISECOND, &options->peer_timeout) ? NULL
                                                                           : "100 ms to 3600 s, such as 5s";
}

static const char *set_restart_wait(struct options *options, const char *text)
{
    return parse_duration(text, 0, &options->restart_wait) ? NULL : "0 to 3600 s, such as 5s";
}

static const char *set_staging_bytes(struct options *options, const char *text)
{
    return parse_size(text, 2 * MIB, 64 * KIB * MIB, &options->staging_bytes)
               ? NULL
               : "2 MiB to 64 GiB, such as 64M";
}

static const char *set_verbs(struct options *options, const char *text)
{
    static const char *const words[] = {"no", "yes", "false", "true", "off", "on", "0", "1"};
    for (size_t i = 0; i < ARRAY_SIZE(words); i++) {
        if (!strcasecmp(text, words[i])) {
            options->verbs = i % 2;
            return NULL;
        }
    }
    return "yes or no";
}

static const char *set_log_level(struct options *options, const char *text)
{
    (void)options;
    return log_set_level(text) ? NULL : "error, warning, info or debug";
}

const struct setting settings[] = {
    {"socket", "PATH", "where clients connect ($GPURDMA_SOCKET, else " DEFAULT_SOCKET ")", set_socket},
    {"listen", "HOST:PORT", "where peers connect; without it, only this node is served", set_listen},
    {"key-file", "FILE", "the cluster key, from 'gpurdmactl keygen'", set_key_file},
    {"advertise", "HOST:PORT", "the address in tokens, if not the one listened on", set_advertise},
    {"peer-timeout", "MS", "a silent peer is reported within this time (5s)", set_peer_timeout},
    {"restart-wait", "MS", "how long others wait for a new daemon after SIGTERM (5s)", set_restart_wait},
    {"staging-bytes", "SIZE", "the pool for GPU copies over the network (64M)", set_staging_bytes},
    {"verbs", "yes|no", "whether to use RDMA devices (yes)", set_verbs},
    {"log-level", "LEVEL", "error, warning, info or debug (info)", set_log_level},
};
const size_t setting_count = ARRAY_SIZE(settings);
