/* Lets callers' operations run when the link allows it. */
#include <sys/eventfd.h>

#include "client-lib/client.h"

static bool is_busy(const struct link *link)
{
    return link->busy || (link->state == LINK_UP && link->connection.ended);
}

static int fail_no_daemon(const struct link *link)
{
    return fail(-ECONNRESET,
                "this node's daemon is gone, and the same handles work again once it is back: %s",
                link->refusal[0] ? link->refusal : "start gpurdmad");
}

/* Asks for an attempt that begins after this call, and returns its number. */
static uint64_t urge_attempt(struct link *link)
{
    link->attempts_wanted = link->attempts_begun + 1;
    eventfd_write(link->connection.wake, 1);
    return link->attempts_wanted;
}

static int await_attempt(gpurdma_client *client)
{
    struct link *link = &client->link;
    uint64_t attempt = urge_attempt(link);
    while (link->state == LINK_DOWN && (link->busy || (link->attempts_ended < attempt && !link->stalled)))
        pthread_cond_wait(&client->changed, &client->mutex);
    return link->state == LINK_DOWN ? fail_no_daemon(link) : 0;
}

int link_revive(gpurdma_client *client, bool no_wait)
{
    struct link *link = &client->link;
    int status = 0;
    pthread_mutex_lock(&client->mutex);
    if (link->state == LINK_DOWN && no_wait) {
        urge_attempt(link);
        status = fail_no_daemon(link);
    } else if (link->state == LINK_DOWN) {
        status = await_attempt(client);
    }
    pthread_mutex_unlock(&client->mutex);
    return status;
}

static int await_turn(gpurdma_client *client, unsigned flags)
{
    struct link *link = &client->link;
    while (is_busy(link) || (link->state != LINK_UP && !(flags & LINK_OFFLINE_TOO))) {
        if (flags & LINK_NO_WAIT)
            return fail(-EAGAIN, "the daemon is restarting; try again, or leave out GPURDMA_NO_WAIT");
        if (link->state != LINK_DOWN || is_busy(link)) {
            pthread_cond_wait(&client->changed, &client->mutex);
            continue;
        }
        int status = await_attempt(client);
        if (status < 0)
            return status;
    }
    return 0;
}

int link_run(gpurdma_client *client, unsigned flags, link_operation *operation, void *argument)
{
    struct link *link = &client->link;
    int status;
    pthread_mutex_lock(&client->mutex);
    while ((status = await_turn(client, flags)) == 0) {
        bool online = link->state == LINK_UP;
        link->operations++;
        pthread_mutex_unlock(&client->mutex);
        status = operation(client, argument, online);
        pthread_mutex_lock(&client->mutex);
        if (--link->operations == 0 && link->busy)
            pthread_cond_broadcast(&client->changed);
        if (status != CALL_INTERRUPTED)
            break;
    }
    pthread_mutex_unlock(&client->mutex);
    return status;
}
