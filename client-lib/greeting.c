#include "client-lib/greeting.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "client-lib/client.h"
#include "proto/text.h"

static int fail_connect(const char *path, int error)
{
    char buffer[128];
    switch (error) {
    case EACCES:
    case EPERM:
        return fail(-ECONNREFUSED,
                    "permission denied on the daemon's socket %s; join the group that owns it, and check its "
                    "folders",
                    path);
    case ENAMETOOLONG:
        return fail(-EINVAL, "the socket path is too long for a Unix socket; choose a shorter one than %s",
                    path);
    case EMFILE:
    case ENFILE:
    case ENOMEM:
        return fail_system(error, "connect to the daemon");
    default:
        return fail(-ECONNREFUSED, "no daemon serves %s (%s); start gpurdmad, or set GPURDMA_SOCKET", path,
                    strerror_r(error, buffer, sizeof(buffer)));
    }
}

int greeting_send(gpurdma_client *client, bool restating, struct call *hello)
{
    struct link *link = &client->link;
    int socket = socket_connect(link->path);
    if (socket < 0)
        return fail_connect(link->path, -socket);
    fcntl(socket, F_SETFL, O_NONBLOCK);

    Ctl__Hello body = CTL__HELLO__INIT;
    body.oldest_version = CONTROL_VERSION_OLDEST;
    body.newest_version = CONTROL_VERSION;
    body.job = link->job;
    body.name_space = link->name_space;
    body.rings = true;
    body.restating = restating;
    Ctl__Call call = CALL_OF(HELLO, hello, &body);
    int fds[] = {client->requests.rings_fd, client->requests.arena.fd};

    pthread_mutex_lock(&client->mutex);
    link->connection.socket = socket;
    link->connection.ended = false;
    link->connection.pumped_by_caller = true;
    int status = call_start(client, &call, fds, ARRAY_SIZE(fds), hello);
    if (status != 0)
        connection_reset(&link->connection);
    pthread_mutex_unlock(&client->mutex);
    return status;
}

static int check_welcome(const struct message *reply)
{
    int status = reply_status(reply_body(reply));
    if (status < 0)
        return status;
    const Ctl__Welcome *welcome = reply_body(reply)->welcome;
    if (!welcome)
        return fail_bad_reply();
    if (welcome->version < CONTROL_VERSION_OLDEST || welcome->version > CONTROL_VERSION)
        return fail(-EPROTONOSUPPORT,
                    "the daemon speaks version %u, and this library %u to %u; upgrade the older",
                    welcome->version, CONTROL_VERSION_OLDEST, CONTROL_VERSION);
    if (reply->fds_lost)
        return fail_system(EMFILE, "receive the daemon's descriptors");
    return reply->fd_count < 3 || welcome->node.len != sizeof(struct node_id) ? fail_bad_reply() : 0;
}

static int take_welcome(gpurdma_client *client, struct message *reply)
{
    struct link *link = &client->link;
    if (client->requests.doorbell < 0)
        client->requests.doorbell = message_take_fd(reply, 0);
    else if (dup3(reply->fds[0], client->requests.doorbell, O_CLOEXEC) < 0)
        return fail_system(errno, "take the daemon's doorbell");

    const Ctl__Welcome *welcome = reply_body(reply)->welcome;
    pthread_mutex_lock(&client->mutex);
    link->lifelines[0] = message_take_fd(reply, 1);
    link->lifelines[1] = message_take_fd(reply, 2);
    memcpy(&link->node, welcome->node.data, sizeof(link->node));
    text_clean(link->address, sizeof(link->address), welcome->address);
    link->wants_dmabuf = welcome->wants_dmabuf;
    link->wants_ipc = welcome->wants_ipc;
    pthread_mutex_unlock(&client->mutex);
    return 0;
}

int greeting_accept(gpurdma_client *client, struct call *hello)
{
    if (!hello->reply.body)
        return fail(-ECONNREFUSED, "the daemon at %s hung up without an answer; see its log, and try again",
                    client->link.path);
    int status = check_welcome(&hello->reply);
    if (status == 0)
        status = take_welcome(client, &hello->reply);
    message_free(&hello->reply);
    return status;
}
