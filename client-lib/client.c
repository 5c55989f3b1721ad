#include "client-lib/client.h"

#include <stdlib.h>
#include <string.h>

#include "client-lib/device/device.h"
#include "client-lib/lease.h"
#include "client-lib/names.h"
#include "client-lib/prepared.h"
#include "client-lib/sized.h"
#include "client-lib/streams/streams.h"

unsigned process_forks;

static void count_fork(void)
{
    process_forks++;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, count_fork);
}

const char *gpurdma_version(void)
{
    return GPURDMA_VERSION;
}

const char *gpurdma_channel_name(unsigned channel)
{
    return channel_name(channel);
}

const char *gpurdma_way_name(unsigned way)
{
    return way_name(way);
}

/* No daemon may be using the client's memory, unless this is a forked child, which has none of it. */
static void client_free(gpurdma_client *client, bool forked)
{
    devices_free(client, forked);
    progress_free(&client->progress);
    staged_free(&client->staged, forked);
    prepared_free_all(client);
    regions_free(client, forked);
    leases_free(client);
    names_free(client);
    link_free(&client->link);
    requests_free(&client->requests, forked);
    if (!forked) {
        pthread_cond_destroy(&client->changed);
        pthread_mutex_destroy(&client->mutex);
        pthread_mutex_destroy(&client->setup);
    }
    free(client);
}

int gpurdma_open(const struct gpurdma_open_opts *opts, gpurdma_client **client)
{
    struct gpurdma_open_opts options;
    int status = sized_read(&options, sizeof(options), opts, "gpurdma_open_opts");
    if (status < 0)
        return status;
    if (!client)
        return fail_null("client");
    if (options.job && strlen(options.job) >= JOB_MAX)
        return fail(-EINVAL, "the job label has %zu bytes; shorten it to %d", strlen(options.job),
                    JOB_MAX - 1);
    const char *name_space = options.name_space ? options.name_space : secure_getenv("GPURDMA_NAMESPACE");
    if (name_space && name_space_problem(name_space))
        return fail(-EINVAL, "%s", name_space_problem(name_space));

    gpurdma_client *opened = calloc(1, sizeof(*opened));
    if (!opened)
        return fail_memory();
    opened->forks = process_forks;
    pthread_mutex_init(&opened->setup, NULL);
    pthread_mutex_init(&opened->mutex, NULL);
    pthread_cond_init(&opened->changed, NULL);
    list_init(&opened->attachments);
    list_init(&opened->ports);
    list_init(&opened->prepared);
    list_init(&opened->devices);
    link_init(&opened->link);
    registrations_init(&opened->registrations);
    if (name_space)
        memcpy(opened->link.name_space, name_space, strlen(name_space) + 1);
    progress_init(&opened->progress);
    status = requests_init(&opened->requests, opened);
    if (status == 0)
        status = link_open(opened, socket_path(options.socket), options.job ? options.job : "");
    if (status < 0) {
        client_free(opened, false);
        return status;
    }
    *client = opened;
    return 0;
}

/* A lock that was held at the fork guards something half changed, which is safer left alone. */
static bool is_consistent(gpurdma_client *client)
{
    if (client->progress.lock.held || client->requests.lock.held || client->requests.arena.lock.held)
        return false;
    if (pthread_mutex_trylock(&client->mutex) != 0)
        return false;
    pthread_mutex_unlock(&client->mutex);
    return true;
}

void gpurdma_close(gpurdma_client *client)
{
    if (!client)
        return;
    bool forked = client->forks != process_forks;
    if (!forked) {
        /* Freeing GPU or pinned memory waits for the GPU, so nothing there may be waiting for this client. */
        devices_stop(client);
        streams_let_go(client);
        progress_stop(&client->progress);
        link_close(client);
    }
    if (!forked || is_consistent(client))
        client_free(client, forked);
}
