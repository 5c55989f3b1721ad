/* Starts this process's keeper on first need, and hands it backings. */
#include "tests/cuda/keeper.h"
#include "tests/cuda/memory.h"

#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/wait.h>

static char keeper_path[PATH_MAX];

/* At load time, since the library's path may be relative to a working directory that changes. */
__attribute__((constructor)) static void locate_keeper(void)
{
    Dl_info library;
    char path[PATH_MAX];
    if (dladdr(keeper_path, &library) && realpath(library.dli_fname, path))
        snprintf(keeper_path, sizeof keeper_path, "%s/cuda-double-keeper", dirname(path));
}

static int start_keeper(void)
{
    int links[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, links))
        return -1;
    char id[24];
    snprintf(id, sizeof id, "%llx", (unsigned long long)process.id);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, links[1], STDIN_FILENO);

    pid_t pid;
    int error =
        posix_spawn(&pid, keeper_path, &actions, NULL, (char *[]){keeper_path, id, NULL}, (char *[]){NULL});
    if (error)
        die("cannot start %s: %s", keeper_path, strerror(error));
    posix_spawn_file_actions_destroy(&actions);
    close(links[1]);
    TEMP_FAILURE_RETRY(waitpid(pid, NULL, 0)); /* it detaches at once */
    return links[0];
}

CUresult keeper_deposit(int lease, const struct backing *backing)
{
    static int link = -1;
    if (link < 0)
        link = start_keeper();
    bool held = false;
    if (link >= 0 && double_send_fds(link, backing->id, (int[]){lease, backing->fd}, 2))
        TEMP_FAILURE_RETRY(recv(link, &held, sizeof held, 0));
    return held ? CUDA_SUCCESS : CUDA_ERROR_OPERATING_SYSTEM;
}
