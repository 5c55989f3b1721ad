#include "daemon/control/control.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/control/listener.h"
#include "daemon/tenants/tenant.h"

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

static int open_sockets(struct control *control, struct failure *failure)
{
    const struct options *options = &control->node->options;
    struct socket_spec clients = {"default", options->socket, options->socket_group,
                                  (unsigned)options->socket_mode, false};
    struct socket_spec admin = {"admin", options->admin_socket, NULL, 0600, true};
    if (listening_open(control->node, &clients, &control->main_socket, failure) < 0)
        return -EINVAL;
    if (strlen(admin.path) < sizeof(control->main_socket->path))
        return listening_open(control->node, &admin, &control->admin_socket, failure);
    log_warning("there is no admin socket, as %s is too long a path; give --admin-socket", admin.path);
    return 0;
}

int control_open(struct node *node, struct failure *failure)
{
    struct control *control = node->control = calloc(1, sizeof(*control));
    if (!control)
        return failure_set(failure, CAUSE_NO_MEMORY, "out of memory");
    control->node = node;
    list_init(&control->sockets);
    strand_init(&control->strays, node);
    set_quotas(control);
    control->own_pidfd = (int)syscall(SYS_pidfd_open, getpid(), 0);
    control->inherited_count = sd_listen_fds(true);
    return open_sockets(control, failure) < 0 ? -EINVAL : tenants_open(node, failure);
}

void control_stop_listening(struct node *node)
{
    if (!node->control)
        return;
    list_for_each (struct listening, listening, &node->control->sockets, in_control)
        listening_close(listening);
}

void control_close(struct node *node)
{
    list_for_each (struct listening, listening, &node->control->sockets, in_control) {
        if (listening->lock_file >= 0)
            close(listening->lock_file);
        free(listening);
    }
    tenants_close(node);
    close(node->control->own_pidfd);
    free(node->control);
}
