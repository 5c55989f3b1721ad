#include "client-lib/groups/deposit.h"

#include "client-lib/client.h"

struct parcel {
    const struct secret *secret;
    int *fds;
    size_t count;
};

static Ctl__Deposit named(const struct secret *secret)
{
    Ctl__Deposit body = CTL__DEPOSIT__INIT;
    body.secret = (ProtobufCBinaryData){sizeof(secret->bytes), (uint8_t *)secret->bytes};
    return body;
}

static int make(gpurdma_client *client, void *argument, bool online)
{
    if (!online)
        return fail_cause(CAUSE_DAEMON_LOST);
    const struct parcel *parcel = argument;
    Ctl__Deposit body = named(parcel->secret);
    Ctl__Call call = CALL_OF(DEPOSIT, deposit, &body);
    return call_daemon(client, &call, parcel->fds, parcel->count, NULL);
}

int deposit_make(gpurdma_client *client, const struct secret *secret, const int *fds, size_t count)
{
    return link_run(client, LINK_OFFLINE_TOO, make, &(struct parcel){secret, (int *)fds, count});
}

static int fetch(gpurdma_client *client, void *argument, bool online)
{
    if (!online)
        return fail_cause(CAUSE_NAME_UNKNOWN);
    const struct parcel *parcel = argument;
    Ctl__Deposit body = named(parcel->secret);
    Ctl__Call call = CALL_OF(FETCH, fetch, &body);
    struct message reply;
    int status = call_daemon(client, &call, NULL, 0, &reply);
    if (status != 0)
        return status;
    if (reply.fds_lost)
        status = fail_system(EMFILE, "receive another rank's descriptors");
    else if (reply.fd_count != parcel->count)
        status = fail_bad_reply();
    for (size_t i = 0; i < parcel->count && status == 0; i++)
        parcel->fds[i] = message_take_fd(&reply, i);
    message_free(&reply);
    return status;
}

int deposit_fetch(gpurdma_client *client, const struct secret *secret, int *fds, size_t count)
{
    return link_run(client, LINK_OFFLINE_TOO, fetch, &(struct parcel){secret, fds, count});
}

void deposit_withdraw(gpurdma_client *client, const struct secret *secret)
{
    Ctl__Deposit body = named(secret);
    Ctl__Call call = CALL_OF(DEPOSIT, deposit, &body);
    pthread_mutex_lock(&client->mutex);
    if (link_online(&client->link) && !client->link.busy)
        call_start(client, &call, NULL, 0, NULL);
    pthread_mutex_unlock(&client->mutex);
}
