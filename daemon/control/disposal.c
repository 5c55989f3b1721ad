#include "daemon/control/disposal.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/control/control.h"
#include "daemon/control/socket.h"

struct disposal {
    struct work work;
    struct node *node;
    struct client *client;
    size_t count;
    int fds[];
};

bool descriptor_is_plain(int fd)
{
    if (fcntl(fd, F_GET_SEALS) >= 0)
        return true;
    struct statx facts;
    if (statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_TYPE, &facts) < 0)
        return false;
    return S_ISCHR(facts.stx_mode) || (facts.stx_mode & S_IFMT) == 0;
}

static void close_all(struct work *work)
{
    struct disposal *disposal = container_of(work, struct disposal, work);
    for (size_t i = 0; i < disposal->count; i++)
        close(disposal->fds[i]);
}

static void finish(struct work *work)
{
    struct disposal *disposal = container_of(work, struct disposal, work);
    struct client *client = disposal->client;
    engine_changed(disposal->node);
    free(disposal);
    if (!client)
        return;
    client->disposals--;
    socket_resume(client);
    client_unref(client);
}

static struct disposal *disposal_new(struct node *node, struct client *client, size_t room)
{
    struct disposal *disposal = malloc(sizeof(*disposal) + room * sizeof(int));
    if (disposal)
        *disposal = (struct disposal){.node = node, .client = client};
    return disposal;
}

void dispose_of(struct node *node, struct client *client, const int *fds, size_t count)
{
    struct disposal *disposal = NULL;
    for (size_t i = 0; i < count; i++) {
        if (fds[i] < 0)
            continue;
        bool plain = descriptor_is_plain(fds[i]);
        if (!plain && node->stopping)
            continue; /* the exit closes it, and no socket lingers then */
        if (!plain && (disposal || (disposal = disposal_new(node, client, count - i))))
            disposal->fds[disposal->count++] = fds[i];
        else
            close(fds[i]);
    }
    if (!disposal)
        return;
    if (client)
        client_ref(client)->disposals++;
    strand_start(client ? &client->closing_work : &node->control->strays, &disposal->work, close_all, finish);
}

void dispose_of_connection(struct node *node, struct client *client, int fd)
{
    int unread;
    shutdown(fd, SHUT_RDWR);
    if (ioctl(fd, FIONREAD, &unread) == 0 && !unread)
        close(fd);
    else
        dispose_of(node, client, &fd, 1);
}

void dispose_of_rest(struct client *client, struct message *message)
{
    dispose_of(client->node, client, message->fds, message->fd_count);
    message->fd_count = 0;
}
