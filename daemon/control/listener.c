#include "daemon/control/listener.h"

#include <errno.h>
#include <event2/event.h>
#include <fcntl.h>
#include <grp.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/control/control.h"
#include "daemon/control/socket.h"
#include "daemon/peers/alarm.h"

#define ACCEPT_PAUSE (200 * MILLISECOND)

static void resume_accepting(evutil_socket_t fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct listening *listening = argument;
    if (event_add(listening->accepting, NULL) < 0)
        alarm_set(listening->retrying, ACCEPT_PAUSE);
}

static void accept_client(evutil_socket_t listener, short what, void *argument)
{
    (void)what;
    struct listening *listening = argument;
    int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd >= 0) {
        socket_serve(listening->node, fd, listening);
    } else if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) {
        log_warning("cannot accept clients for now: %m; raise LimitNOFILE= (ulimit -n)");
        event_del(listening->accepting);
        alarm_set(listening->retrying, ACCEPT_PAUSE);
    }
}

static struct sockaddr_un address_of(const struct listening *listening)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    memcpy(address.sun_path, listening->path, sizeof(address.sun_path));
    return address;
}

/* A supervisor's socket has no lock beside it. */
static bool is_listened_on(const struct listening *listening)
{
    struct sockaddr_un address = address_of(listening);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return false;
    bool listened_on = connect(fd, (struct sockaddr *)&address, sizeof(address)) == 0 || errno == EAGAIN;
    close(fd);
    return listened_on;
}

/* The lock tells a live daemon's socket from one that was left behind, and lasts as long as the process. */
static int claim_path(struct listening *listening, bool open_folder, struct failure *failure)
{
    const char *path = listening->path;
    char name[sizeof(listening->path) + sizeof(".lock")];
    snprintf(name, sizeof(name), "%s", path);
    const char *folder = dirname(name);
    if (mkdir(folder, 0755) == 0 && open_folder)
        chmod(folder, 0755); /* the socket's own mode is to decide, whatever the umask */
    snprintf(name, sizeof(name), "%s.lock", path);
    if (listening->lock_file < 0)
        listening->lock_file = open(name, O_RDONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    if (listening->lock_file < 0)
        return failure_set(
            failure, CAUSE_INVALID,
            "cannot create %s: %m; give the socket a path in a folder that the daemon can write", name);
    if (flock(listening->lock_file, LOCK_EX | LOCK_NB) < 0 || is_listened_on(listening))
        return failure_set(failure, CAUSE_INVALID,
                           "another gpurdmad serves %s; stop it, or give this one another --socket", path);
    struct stat existing;
    if (lstat(path, &existing) == 0 && (!S_ISSOCK(existing.st_mode) || unlink(path) < 0))
        return failure_set(
            failure, CAUSE_INVALID,
            "%s exists and is not a socket that can be replaced; remove it, or give another path", path);
    return 0;
}

static bool find_group(const char *name, gid_t *gid)
{
    char *end;
    unsigned long number = strtoul(name, &end, 10);
    const struct group *group = getgrnam(name);
    *gid = group ? group->gr_gid : (gid_t)number;
    return group || (*name >= '0' && *name <= '9' && !*end && number < (gid_t)-1);
}

int listening_set_access(struct listening *listening, const char *group, unsigned mode,
                         struct failure *failure)
{
    gid_t gid = listening->first_group;
    if (listening->inherited)
        return 0;
    if (group && !find_group(group, &gid))
        return failure_set(failure, CAUSE_INVALID, "there is no group '%.60s' for %s; see 'getent group'",
                           group, listening->path);
    if (lchown(listening->path, (uid_t)-1, gid) < 0 && group)
        return failure_set(failure, CAUSE_INVALID,
                           "cannot give %s to the group '%.60s': %m; make the daemon's user a member of it",
                           listening->path, group);
    if (chmod(listening->path, mode ? mode : listening->first_mode) < 0 && mode)
        return failure_set(failure, CAUSE_INVALID, "cannot set the mode of %s: %m", listening->path);
    return 0;
}

/* Nobody can connect before listen(), so the access is right from the first moment. */
static int make_socket(struct listening *listening, const struct socket_spec *spec, struct failure *failure)
{
    struct sockaddr_un address = address_of(listening);
    if (claim_path(listening, spec->mode && !spec->admin, failure) < 0)
        return -EINVAL;
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    struct stat made;
    if (fd >= 0 && bind(fd, (struct sockaddr *)&address, sizeof(address)) == 0 &&
        lstat(listening->path, &made) == 0) {
        listening->fd = fd;
        listening->first_group = made.st_gid;
        listening->first_mode = made.st_mode & ACCESSPERMS;
        if (listening_set_access(listening, spec->group, spec->mode, failure) < 0)
            return -EINVAL;
        if (listen(fd, SOMAXCONN) == 0)
            return 0;
    }
    failure_set(failure, CAUSE_INVALID, "cannot listen on %s: %m; give another path", spec->path);
    if (fd >= 0 && listening->fd < 0)
        close(fd);
    return -EINVAL;
}

static bool inherit_socket(struct listening *listening)
{
    for (int i = 0; i < listening->node->control->inherited_count; i++) {
        int fd = SD_LISTEN_FDS_START + i;
        if (sd_is_socket_unix(fd, SOCK_STREAM, true, listening->path, 0) > 0) {
            evutil_make_socket_nonblocking(fd);
            listening->fd = fd;
            return true;
        }
    }
    return false;
}

static struct listening *describe(struct node *node, const struct socket_spec *spec)
{
    list_for_each (struct listening, known, &node->control->sockets, in_control)
        if (!strcmp(known->path, spec->path) &&
            (known->accepting || (!strcmp(known->name, spec->name) && known->admin == spec->admin)))
            return known;
    struct listening *listening = malloc(sizeof(*listening));
    if (!listening)
        return NULL;
    *listening = (struct listening){.node = node, .admin = spec->admin, .fd = -1, .lock_file = -1};
    snprintf(listening->name, sizeof(listening->name), "%s", spec->name);
    snprintf(listening->path, sizeof(listening->path), "%s", spec->path);
    list_append(&node->control->sockets, &listening->in_control);
    return listening;
}

static int start_accepting(struct listening *listening, struct failure *failure)
{
    struct event_base *events = listening->node->events;
    listening->accepting = event_new(events, listening->fd, EV_READ | EV_PERSIST, accept_client, listening);
    listening->retrying = evtimer_new(events, resume_accepting, listening);
    if (!listening->accepting || !listening->retrying || event_add(listening->accepting, NULL) < 0)
        return failure_set(failure, CAUSE_NO_MEMORY, "out of memory");
    return 0;
}

int listening_open(struct node *node, const struct socket_spec *spec, struct listening **opened,
                   struct failure *failure)
{
    if (!*spec->path || strlen(spec->path) >= sizeof((*opened)->path))
        return failure_set(failure, CAUSE_INVALID, "a socket's path must have 1 to %zu bytes; give another",
                           sizeof((*opened)->path) - 1);
    struct listening *listening = describe(node, spec);
    if (!listening)
        return failure_set(failure, CAUSE_NO_MEMORY, "out of memory");
    if (listening->accepting)
        return failure_set(failure, CAUSE_INVALID, "%s is already the socket of '%s'; give each its own path",
                           spec->path, listening->name);
    listening->inherited = inherit_socket(listening);
    if ((!listening->inherited && make_socket(listening, spec, failure) < 0) ||
        start_accepting(listening, failure) < 0) {
        listening_close(listening);
        return -EINVAL;
    }
    *opened = listening;
    return 0;
}

/* The supervisor's socket stays open, and queues those who come for the next daemon. */
void listening_close(struct listening *listening)
{
    if (listening->accepting)
        event_free(listening->accepting);
    if (listening->retrying)
        event_free(listening->retrying);
    if (listening->fd >= 0 && !listening->inherited) {
        unlink(listening->path);
        close(listening->fd);
    }
    /* A stopping daemon holds its successor off until it has gone. */
    if (listening->lock_file >= 0 && !listening->node->stopping) {
        close(listening->lock_file);
        listening->lock_file = -1;
    }
    listening->accepting = listening->retrying = NULL;
    listening->fd = -1;
}

void listening_report_unused(struct node *node)
{
    for (int fd = SD_LISTEN_FDS_START; fd < SD_LISTEN_FDS_START + node->control->inherited_count; fd++) {
        bool used = false;
        list_for_each (struct listening, listening, &node->control->sockets, in_control)
            used |= listening->fd == fd;
        struct sockaddr_un address = {0};
        if (!used && getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof(address) - 1}) == 0)
            log_warning("nobody serves the supervisor's socket '%s'; give a socket in the settings that path",
                        address.sun_family == AF_UNIX ? address.sun_path : "");
    }
}
