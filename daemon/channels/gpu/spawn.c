/* Finding the agent's program and starting it. */
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/channels/gpu/agent.h"

void agent_find_program(char program[PATH_MAX])
{
    static const char *const places[] = {"gpurdma-agent", "../libexec/gpurdma/gpurdma-agent"};
    char self[PATH_MAX] = "";
    if (readlink("/proc/self/exe", self, sizeof(self) - 1) > 0) {
        const char *folder = dirname(self);
        for (size_t i = 0; i < ARRAY_SIZE(places); i++)
            if (snprintf(program, PATH_MAX, "%s/%s", folder, places[i]) < PATH_MAX && !access(program, X_OK))
                return;
    }
    program[0] = '\0';
}

/* The signals that stop the daemon often go to its whole group. They stay blocked, so that the agent lives
 * while the daemon settles its copies. Returns an errno. */
static int spawn_with(const char *program, const posix_spawn_file_actions_t *actions, pid_t *pid)
{
    posix_spawnattr_t attributes;
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGINT);
    sigaddset(&blocked, SIGTERM);
    sigaddset(&blocked, SIGHUP);
    int error = posix_spawnattr_init(&attributes);
    if (error)
        return error;
    posix_spawnattr_setsigmask(&attributes, &blocked);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    char *arguments[] = {(char *)program, NULL};
    error = posix_spawn(pid, program, actions, &attributes, arguments, environ);
    posix_spawnattr_destroy(&attributes);
    return error;
}

/* Returns an errno. The lifeline must not lie where the socket goes. */
static int spawn_passing(const char *program, int socket, int lifeline, pid_t *pid)
{
    posix_spawn_file_actions_t actions;
    int error = posix_spawn_file_actions_init(&actions);
    if (error)
        return error;
    error = posix_spawn_file_actions_adddup2(&actions, socket, AGENT_SOCKET_FD);
    if (!error)
        error = posix_spawn_file_actions_adddup2(&actions, lifeline, AGENT_LIFELINE_FD);
    if (!error)
        error = posix_spawn_file_actions_addclosefrom_np(&actions, AGENT_LIFELINE_FD + 1);
    if (!error)
        error = spawn_with(program, &actions, pid);
    posix_spawn_file_actions_destroy(&actions);
    return error;
}

int agent_spawn(const char *program, int lifeline, pid_t *pid)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
        return -errno;
    int moved = fcntl(lifeline, F_DUPFD_CLOEXEC, AGENT_LIFELINE_FD + 1);
    int error = moved < 0 || fcntl(ends[0], F_SETFL, O_NONBLOCK)
                    ? errno
                    : spawn_passing(program, ends[1], moved, pid);
    if (moved >= 0)
        close(moved);
    close(ends[1]);
    if (error)
        close(ends[0]);
    return error ? -error : ends[0];
}
