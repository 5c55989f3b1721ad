#include "tests/support/owner.h"

#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/client.h"
#include "tests/support/scratch.h"

struct setup {
    char socket[PATH_MAX];
    enum memory kind;
    uint64_t size, seed;
};

enum verb { FILL, HOLDS, REVOKE, SLEEP, FORK };

struct order {
    uint64_t verb, offset, size, seed, position;
};

static volatile sig_atomic_t woken;

static void wake(int number)
{
    (void)number;
    woken = 1;
}

static void sleep_until_woken(struct child *parent)
{
    woken = 0;
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = wake, .sa_flags = SA_RESTART}, NULL);
    child_tell(parent, 0);
    while (!woken)
        pause();
}

/* The raw call runs no fork handler, so the library cannot close its descriptors in the new process. That one
 * ends when the test hangs up. */
static pid_t fork_keeper(const struct child *parent)
{
    pid_t pid = must_sys(syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0));
    if (pid == 0) {
        poll(&(struct pollfd){.fd = parent->socket, .events = POLLRDHUP}, 1, -1);
        _exit(0);
    }
    return pid;
}

static uint64_t obey(struct child *parent, const struct order *order, struct buffer *buffer,
                     const char *token)
{
    switch (order->verb) {
    case FILL:
        buffer_fill(buffer, order->seed);
        return 0;
    case HOLDS:
        return buffer_holds(buffer, order->offset, order->size, order->seed, order->position);
    case REVOKE:
        return must(gpurdma_revoke(buffer->region, token));
    case SLEEP:
        sleep_until_woken(parent);
        return 0;
    default:
        return fork_keeper(parent);
    }
}

static void own(struct child *parent, const void *argument)
{
    const struct setup *setup = argument;
    struct buffer *buffer =
        buffer_new(client_open_socket(setup->socket), setup->kind, setup->size, setup->seed);
    const char *token = share(buffer->region, READ_WRITE);
    child_send(parent, token, GPURDMA_TOKEN_MAX);
    for (;;) {
        struct order order;
        child_receive(parent, &order, sizeof(order));
        child_tell(parent, obey(parent, &order, buffer, token));
    }
}

struct owner *owner_start(const struct daemon *daemon, enum memory kind, size_t size, uint64_t seed)
{
    struct setup setup = {.kind = kind, .size = size, .seed = seed};
    snprintf(setup.socket, sizeof(setup.socket), "%s", daemon->socket);
    struct owner *owner = scoped_alloc(sizeof(*owner));
    owner->child = child_start(own, &setup, sizeof(setup), NULL);
    owner->pid = owner->child->pid;
    child_receive(owner->child, owner->token, sizeof(owner->token));
    return owner;
}

static uint64_t command(struct owner *owner, struct order order)
{
    child_send(owner->child, &order, sizeof(order));
    return child_hear(owner->child);
}

void owner_fill(struct owner *owner, uint64_t seed)
{
    command(owner, (struct order){.verb = FILL, .seed = seed});
}

bool owner_holds(struct owner *owner, size_t offset, size_t size, uint64_t seed, uint64_t position)
{
    return command(owner, (struct order){HOLDS, offset, size, seed, position});
}

void owner_revoke(struct owner *owner)
{
    command(owner, (struct order){.verb = REVOKE});
}

static bool main_thread_sleeps(pid_t pid)
{
    return strstr(file_text(scoped_text("/proc/%d/stat", pid)), ") S ");
}

void owner_sleep(struct owner *owner)
{
    command(owner, (struct order){.verb = SLEEP});
    wait_until(main_thread_sleeps(owner->pid));
}

void owner_wake(struct owner *owner)
{
    must_sys(tgkill(owner->pid, owner->pid, SIGUSR1));
    child_hear(owner->child);
}

pid_t owner_fork(struct owner *owner)
{
    return (pid_t)command(owner, (struct order){.verb = FORK});
}

void owner_finish(struct owner *owner)
{
    child_finish(owner->child);
}

void owner_kill(struct owner *owner)
{
    process_kill(owner->child->process);
}
