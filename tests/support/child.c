#include "tests/support/child.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "proto/process_order.h"
#include "tests/support/check.h"
#include "tests/support/cleanup.h"

#define CHILD_VARIABLE "GPURDMA_TEST_CHILD"
#define CHILD_SOCKET 9

/* A function's distance from another is the same in every run of a program. */
static uintptr_t anchor(void)
{
    return (uintptr_t)child_finish;
}

static _Noreturn void leave(void)
{
    cleanup_to(0);
    exit(0);
}

__attribute__((constructor)) static void run_instead_of_main(void)
{
    if (!getenv(CHILD_VARIABLE))
        return;
    unsetenv(CHILD_VARIABLE);
    struct child parent = {.pid = getppid(), .socket = CHILD_SOCKET};
    must_sys(fcntl(CHILD_SOCKET, F_SETFD, FD_CLOEXEC));
    child_body *body = (child_body *)(anchor() + child_hear(&parent));
    size_t size = child_hear(&parent);
    void *argument = scoped_alloc(size);
    child_receive(&parent, argument, size);
    body(&parent, argument);
    leave();
}

static void hang_up(void *object)
{
    struct child *child = object;
    process_kill(child->process);
    close(child->socket);
}

struct child *child_start(child_body *body, const void *argument, size_t size, const char *const *environment)
{
    int ends[2];
    must_sys(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
    struct child *child = scoped_alloc(sizeof(*child));
    child->process = process_start_with(
        WORDS("/proc/self/exe"), words_join(environment, WORDS(CHILD_VARIABLE "=1")), ends[1], CHILD_SOCKET);
    close(ends[1]);
    child->process->name = "a child";
    child->pid = child->process->pid;
    child->socket = ends[0];
    cleanup_add(hang_up, child);
    child_tell(child, (uintptr_t)body - anchor());
    child_tell(child, size);
    child_send(child, argument, size);
    return child;
}

void child_finish(struct child *child)
{
    shutdown(child->socket, SHUT_WR);
    int status = process_wait(child->process);
    if (status != 0)
        fail_because("child %d ended with status %d", child->pid, status);
}

void child_send(struct child *other, const void *bytes, size_t size)
{
    process_order_release();
    for (size_t done = 0; done < size;)
        done += must_sys(send(other->socket, (const char *)bytes + done, size - done, MSG_NOSIGNAL));
}

void child_receive(struct child *other, void *bytes, size_t size)
{
    bool in_parent = other->process != NULL;
    for (size_t done = 0; done < size;) {
        if (in_parent && poll(&(struct pollfd){.fd = other->socket, .events = POLLIN}, 1, PATIENCE_MS) == 0)
            fail_because("child %d has said nothing for %d ms", other->pid, PATIENCE_MS);
        ssize_t got = read(other->socket, (char *)bytes + done, size - done);
        process_order_acquire();
        if (got > 0)
            done += got;
        else if (got < 0 && errno == EINTR)
            continue;
        else if (in_parent)
            fail_because("child %d ended with status %d", other->pid, process_wait(other->process));
        else
            leave();
    }
}

void child_tell(struct child *other, uint64_t value)
{
    child_send(other, &value, sizeof(value));
}

uint64_t child_hear(struct child *other)
{
    uint64_t value = 0;
    child_receive(other, &value, sizeof(value));
    return value;
}
