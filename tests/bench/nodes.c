#include "tests/bench/nodes.h"

#include <arpa/inet.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/scratch.h"

/* Sibling threads are numbered either side by side or half the count apart; node 1 avoids both. */
static int core_of(const cpu_set_t *allowed, unsigned node)
{
    int cores[CPU_SETSIZE] = {0}, count = 0;
    for (int core = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, allowed))
            cores[count++] = core;
    return cores[node && count > 1 ? MIN(count / 2 + 1, count - 1) : 0];
}

void move_to_node(const struct series *series, unsigned node)
{
    static cpu_set_t allowed;
    if (!CPU_COUNT(&allowed))
        must_sys(sched_getaffinity(0, sizeof(allowed), &allowed));
    cpu_set_t chosen = allowed;
    if (series->pinned) {
        CPU_ZERO(&chosen);
        CPU_SET(core_of(&allowed, node), &chosen);
    }
    must_sys(sched_setaffinity(0, sizeof(chosen), &chosen));
}

struct two_ends two_ends_new(const struct series *series, struct route route, struct end src, struct end dst)
{
    struct daemon_options options = {.verbs = route.verbs};
    struct end near_end = route.get ? dst : src, far_end = route.get ? src : dst;
    move_to_node(series, route.one_node ? 0 : 1);
    struct daemon *daemon = daemon_start(&options);
    struct buffer *far =
        buffer_new(client_open(daemon), far_end.kind, far_end.size, route.get ? SOURCE_SEED : 0);
    move_to_node(series, 0);
    gpurdma_client *client = client_open(route.one_node ? daemon : daemon_start(&options));
    struct buffer *near = buffer_new(client, near_end.kind, near_end.size, route.get ? 0 : SOURCE_SEED);
    gpurdma_region *attached = buffer_attach(client, far, READ_WRITE);
    if (route.get)
        return (struct two_ends){client, far, near, attached, near->region};
    return (struct two_ends){client, near, far, near->region, attached};
}

void await_bytes(gpurdma_client *client, gpurdma_request request, uint64_t size)
{
    struct gpurdma_completion done = completion_of(client, request);
    if (done.status != 0 || done.bytes != size)
        fail_because("a copy of %lu bytes ended after %lu: %s", size, done.bytes, done.cause);
}

const char *unused_port(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET};
    socklen_t length = sizeof(address);
    int probe = must_sys(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    must_sys(bind(probe, (struct sockaddr *)&address, length));
    must_sys(getsockname(probe, (struct sockaddr *)&address, &length));
    close(probe);
    return scoped_text("%u", ntohs(address.sin_port));
}

/* Connecting would use up the server's only accept, so this asks the kernel. */
static bool listens(struct process *server, const char *port)
{
    if (process_has_ended(server))
        fail_because("%s ended with status %d", server->name, server->status);
    return strstr(file_text("/proc/net/tcp"),
                  scoped_text(":%04lX 00000000:0000 0A", strtoul(port, NULL, 10)));
}

const char *run_pair(const struct series *series, const char *port, const char *const *server,
                     const char *const *client, const char *const *environment)
{
    move_to_node(series, 1);
    struct process *serving = process_start(server, environment);
    move_to_node(series, 0);
    wait_until(listens(serving, port));
    struct output output = run_program(client, environment);
    if (output.status != 0)
        fail_because("%s ended with status %d: %s%s", client[0], output.status, output.out, output.err);
    cleanup_now(serving);
    return output.out;
}

const char *find_in_path(const char *program)
{
    char *folders = scoped_text("%s", getenv("PATH") ?: "");
    for (const char *folder; (folder = strsep(&folders, ":"));) {
        const char *path = scoped_text("%s/%s", folder, program);
        if (access(path, X_OK) == 0)
            return path;
    }
    return NULL;
}
