#include <errno.h>
#include <event2/event.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <sys/un.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/control/control.h"
#include "daemon/control/socket.h"

static void resume_accepting(evutil_socket_t fd, short what, void *argument)
{
    (void)fd, (void)what;
    event_add(((struct control *)argument)->accepting, NULL);
}

static void accept_client(evutil_socket_t listener, short what, void *argument)
{
    (void)what;
    struct control *control = argument;
    int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd >= 0) {
        socket_serve(control->node, fd);
    } else if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) {
        log_warning("cannot accept clients for now: %m; raise LimitNOFILE= (ulimit -n)");
        event_del(control->accepting);
        event_add(control->retrying, &(struct timeval){.tv_sec = 1});
    }
}

/* The lock tells a live daemon's socket from one that was left behind, and lasts as long as the process. */
static int claim_path(struct control *control, const char *path, struct failure *failure)
{
    char name[sizeof(((struct sockaddr_un *)0)->sun_path) + sizeof(".lock")];
    snprintf(name, sizeof(name), "%s", path);
    mkdir(dirname(name), 0755);
    snprintf(name, sizeof(name), "%s.lock", path);
    control->lock_file = open(name, O_RDONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    if (control->lock_file < 0)
        return failure_set(failure, CAUSE_INVALID,
                           "cannot create %s: %m; give --socket a path in a folder that you can write", name);
    if (flock(control->lock_file, LOCK_EX | LOCK_NB) < 0)
        return failure_set(failure, CAUSE_INVALID,
                           "another gpurdmad serves %s; stop it, or give this one another --socket", path);
    struct stat existing;
    if (lstat(path, &existing) == 0 && (!S_ISSOCK(existing.st_mode) || unlink(path) < 0))
        return failure_set(failure, CAUSE_INVALID,
                           "%s exists and is not a socket that can be replaced; remove it, or give another "
                           "--socket",
                           path);
    return 0;
}

static int listen_on(struct control *control, const char *path, struct failure *failure)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (!*path || strlen(path) >= sizeof(address.sun_path))
        return failure_set(failure, CAUSE_INVALID,
                           "the socket's path must have 1 to %zu bytes; give another --socket",
                           sizeof(address.sun_path) - 1);
    memcpy(address.sun_path, path, strlen(path));
    if (claim_path(control, path, failure) < 0)
        return -EINVAL;
    control->listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (control->listener < 0 || bind(control->listener, (struct sockaddr *)&address, sizeof(address)) < 0 ||
        listen(control->listener, SOMAXCONN) < 0)
        return failure_set(failure, CAUSE_INVALID, "cannot listen on %s: %m; give another --socket", path);
    return 0;
}

/* A shared region takes a descriptor and a mapping, and no client gets more than half of either. Regions may
 * overlap, so a client may map more than there is memory, but not so much that addresses run out. */
static void set_quotas(struct control *control)
{
    struct rlimit descriptors = {0};
    struct sysinfo machine = {0};
    char mappings[32] = "65530";
    getrlimit(RLIMIT_NOFILE, &descriptors);
    sysinfo(&machine);
    FILE *file = fopen("/proc/sys/vm/max_map_count", "re");
    if (file) {
        if (!fgets(mappings, sizeof(mappings), file))
            log_debug("cannot read vm.max_map_count");
        fclose(file);
    }
    control->descriptors_each = MIN(descriptors.rlim_cur, strtoull(mappings, NULL, 10)) / 2;
    control->mapped_bytes_each =
        MAX(4 * ((uint64_t)machine.totalram + machine.totalswap) * machine.mem_unit, MIB * MIB);
}

int control_open(struct node *node, struct failure *failure)
{
    struct control *control = node->control = calloc(1, sizeof(*control));
    if (!control)
        return failure_set(failure, CAUSE_NO_MEMORY, "out of memory");
    control->node = node;
    set_quotas(control);
    control->own_pidfd = (int)syscall(SYS_pidfd_open, getpid(), 0);
    if (listen_on(control, node->options.socket, failure) < 0)
        return -EINVAL;
    control->accepting =
        event_new(node->events, control->listener, EV_READ | EV_PERSIST, accept_client, control);
    control->retrying = evtimer_new(node->events, resume_accepting, control);
    if (!control->accepting || !control->retrying || event_add(control->accepting, NULL) < 0)
        return failure_set(failure, CAUSE_NO_MEMORY, "out of memory");
    return 0;
}

void control_stop_listening(struct node *node)
{
    struct control *control = node->control;
    if (!control || !control->accepting)
        return;
    event_free(control->accepting);
    if (control->retrying)
        event_free(control->retrying);
    control->accepting = NULL;
    unlink(node->options.socket);
    close(control->listener);
}

void control_close(struct node *node)
{
    close(node->control->own_pidfd);
    close(node->control->lock_file);
    free(node->control);
}
