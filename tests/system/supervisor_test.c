/* The daemon under a supervisor that passes it a socket and listens for its news, as systemd does. */
#include <dirent.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "proto/message.h"
#include "tests/support/expect.h"
#include "tests/support/support.h"

#define WATCHDOG_MS 100

struct supervisor {
    const char *path, *news_path;
    int listener, news;
    struct process *daemon;
};

static int bound_socket(const char *path, int type)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof(address.sun_path), "%s", path);
    int fd = (int)must_sys(socket(AF_UNIX, type | SOCK_CLOEXEC, 0));
    must_sys(bind(fd, (struct sockaddr *)&address, sizeof(address)));
    return fd;
}

/* Returns false if none comes for that long. */
static bool hear(const struct supervisor *supervisor, const char *wanted, int limit_ms)
{
    while (poll(&(struct pollfd){supervisor->news, POLLIN, 0}, 1, limit_ms) == 1) {
        char news[256] = "";
        must_sys(read(supervisor->news, news, sizeof(news) - 1));
        if (strstr(news, wanted))
            return true;
    }
    return false;
}

static void start(struct supervisor *supervisor)
{
    const char *script =
        "LISTEN_PID=$$ LISTEN_FDS=1 WATCHDOG_USEC=100000 NOTIFY_SOCKET=$2 exec \"$0\" --socket \"$1\" "
        "--restart-wait 60s";
    supervisor->daemon = process_start_with(
        WORDS("sh", "-c", script, beside_program("../bin/gpurdmad"), supervisor->path, supervisor->news_path),
        NULL, supervisor->listener, 3);
    require(hear(supervisor, "READY=1", PATIENCE_MS));
}

static struct supervisor supervise(void)
{
    struct supervisor supervisor = {scratch_path("socket"), .news_path = scratch_path("news")};
    supervisor.listener = bound_socket(supervisor.path, SOCK_STREAM);
    supervisor.news = bound_socket(supervisor.news_path, SOCK_DGRAM);
    must_sys(listen(supervisor.listener, 16));
    start(&supervisor);
    return supervisor;
}

static void stop(const struct supervisor *supervisor)
{
    process_signal(supervisor->daemon, SIGTERM);
    require(hear(supervisor, "STOPPING=1", PATIENCE_MS));
    assert_int_equal(process_wait(supervisor->daemon), 0);
}

static void nobody_is_refused_between_two_daemons(void)
{
    struct supervisor supervisor = supervise();
    gpurdma_client *client = client_open_socket(supervisor.path);
    struct buffer *from = buffer_new(client, MEMORY_SHARED, MIB, 1),
                  *to = buffer_new(client, MEMORY_SHARED, MIB, 2);
    stop(&supervisor);
    close(must(socket_connect(supervisor.path)));
    gpurdma_request request = copy_start(to->region, 0, from->region, 0, MIB, NULL);

    struct output intruder =
        run_program(WORDS(beside_program("../bin/gpurdmad"), "--socket", supervisor.path), NULL);
    expect_text(intruder.err, "another gpurdmad serves");
    sleep_ms(1200); /* longer than callers wait for a daemon that is silent after a crash */
    gpurdma_request later = copy_start(to->region, 0, from->region, 0, MIB, NULL);
    start(&supervisor);
    must(result_of(client, request));
    must(result_of(client, later));
    buffer_expect_all(to, 1);
    client_close(client);
    stop(&supervisor);
}

static pid_t engine_thread(pid_t pid)
{
    char path[320];
    snprintf(path, sizeof(path), "/proc/%d/task", pid);
    DIR *threads = opendir(path);
    require(threads);
    pid_t found = 0;
    for (const struct dirent *entry; !found && (entry = readdir(threads));) {
        snprintf(path, sizeof(path), "/proc/%d/task/%s/comm", pid, entry->d_name);
        if (*entry->d_name != '.' && strstr(file_text(path), "engine"))
            found = (pid_t)strtol(entry->d_name, NULL, 10);
    }
    closedir(threads);
    require(found);
    return found;
}

static void watchdog_falls_silent_with_either_thread(void)
{
    struct supervisor supervisor = supervise();
    require(hear(&supervisor, "WATCHDOG=1", PATIENCE_MS)); /* so the engine has begun, and has its name */
    const pid_t threads[] = {engine_thread(supervisor.daemon->pid), supervisor.daemon->pid};
    for (size_t i = 0; i < ARRAY_SIZE(threads); i++) {
        require(hear(&supervisor, "WATCHDOG=1", PATIENCE_MS));
        if (ptrace(PTRACE_SEIZE, threads[i], NULL, NULL) < 0)
            skip_because("ptrace is not allowed here");
        must_sys(ptrace(PTRACE_INTERRUPT, threads[i], NULL, NULL));
        must_sys(waitpid(threads[i], NULL, __WALL));
        hear(&supervisor, "all that is queued", 0);
        int signs = 0; /* one may have been on its way */
        while (signs < 2 && hear(&supervisor, "WATCHDOG=1", 3 * WATCHDOG_MS))
            signs++;
        must_sys(ptrace(PTRACE_DETACH, threads[i], NULL, NULL));
        assert_in_range(signs, 0, 1);
    }
    require(hear(&supervisor, "WATCHDOG=1", PATIENCE_MS));
    stop(&supervisor);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(nobody_is_refused_between_two_daemons),
        CASE(watchdog_falls_silent_with_either_thread),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
