/* gpurdma-agent: holds the CUDA contexts for gpurdmad, which starts it. Nothing is torn down at the end,
 * since the end of the process does that sooner and more surely than a driver that may have failed. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "gpu-agent/agent/copier.h"
#include "gpu-agent/agent/mappings.h"
#include "proto/message.h"
#include "proto/shm.h"

/* Several, so that pinning one client's gigabytes does not hold up another's import. */
#define CALL_THREADS 4

struct agent {
    struct gpus gpus;
    struct mappings mappings;
    struct copier copier;
    pthread_mutex_t reading, writing;
    struct message_reader reader;
};

/* To end instead would cost every client its copies. */
static void await_memory(void)
{
    nanosleep(&(struct timespec){.tv_nsec = MESSAGE_RETRY_MS * MILLISECOND}, NULL);
}

static const Agt__Call *receive(struct agent *agent, struct message *message)
{
    pthread_mutex_lock(&agent->reading);
    int error;
    while ((error = message_read(&agent->reader, AGENT_SOCKET_FD, &agt__call__descriptor, MESSAGE_BYTES_MAX,
                                 message)) == -ENOMEM)
        await_memory();
    if (error == -ECONNRESET)
        _exit(0);
    if (error) {
        fprintf(stderr, "gpurdma-agent: cannot read the daemon's call: %s\n", strerror(-error));
        _exit(1);
    }
    pthread_mutex_unlock(&agent->reading);
    return (const Agt__Call *)message->body;
}

/* Closes the call's descriptors first: after the reply, the daemon counts on knowing what is held. */
static void answer(struct agent *agent, struct message *message, Agt__Reply reply, struct failure *failure)
{
    reply.serial = ((const Agt__Call *)message->body)->serial;
    reply.cause = failure->cause;
    reply.text = failure->text;
    message_free(message);
    pthread_mutex_lock(&agent->writing);
    int error;
    while ((error = message_send(AGENT_SOCKET_FD, &reply.base, NULL, 0)) == -ENOMEM)
        await_memory();
    if (error)
        _exit(1);
    pthread_mutex_unlock(&agent->writing);
}

static bool has_fds(const struct message *message, size_t count, struct failure *failure)
{
    if (message->fd_count != count)
        failure_set(failure, CAUSE_NO_MEMORY, "the daemon's agent is out of descriptors; raise LimitNOFILE=");
    return message->fd_count == count;
}

static void list_gpus(struct agent *agent, struct message *message)
{
    struct failure failure = {0};
    Agt__Reply reply = AGT__REPLY__INIT;
    size_t count = agent->gpus.count;
    Agt__Gpu *entries = calloc(count, sizeof(*entries) + sizeof(void *));
    if (entries)
        reply.gpus = (Agt__Gpu **)(entries + count);
    else
        failure_set(&failure, CAUSE_NO_MEMORY, "%s", cause_text(CAUSE_NO_MEMORY));
    for (size_t i = 0; entries && i < count; i++) {
        struct gpu *gpu = &agent->gpus.all[i];
        agt__gpu__init(&entries[i]);
        entries[i].uuid = gpu->uuid_text;
        entries[i].name = gpu->name;
        entries[i].pci = gpu->pci;
        reply.gpus[reply.n_gpus++] = &entries[i];
    }
    answer(agent, message, reply, &failure);
    free(entries);
}

static void change_mappings(struct agent *agent, const Agt__Call *call, struct message *message)
{
    struct failure failure = {0};
    Agt__Reply reply = AGT__REPLY__INIT;
    Agt__Mapping mapping = AGT__MAPPING__INIT;
    switch (call->body_case) {
    case AGT__CALL__BODY_OPEN_GPU:
        if (has_fds(message, call->open_gpu->n_chunk_sizes, &failure))
            mappings_open_gpu(&agent->mappings, call->open_gpu, message->fds, &mapping, &failure);
        break;
    case AGT__CALL__BODY_OPEN_HOST:
        if (has_fds(message, 1, &failure))
            mappings_open_host(&agent->mappings, call->open_host, message->fds[0], &mapping, &failure);
        break;
    case AGT__CALL__BODY_CLOSE:
        mappings_close(&agent->mappings, call->close->address, &failure);
        break;
    default:
        failure_set(&failure, CAUSE_VERSION, "gpurdma-agent does not know the daemon's call; upgrade it");
    }
    reply.mapping = mapping.address ? &mapping : NULL;
    answer(agent, message, reply, &failure);
}

static void *serve_calls(void *context)
{
    struct agent *agent = context;
    for (;;) {
        struct message message;
        const Agt__Call *call = receive(agent, &message);
        if (call->body_case == AGT__CALL__BODY_LIST_GPUS)
            list_gpus(agent, &message);
        else
            change_mappings(agent, call, &message);
    }
    return NULL;
}

static int start_copier(struct agent *agent, struct message *hello, struct failure *failure)
{
    struct agent_ring *ring = shm_map(hello->fds[0], 0, sizeof(*ring));
    int error = ring ? copier_start(&agent->copier, &agent->gpus, ring, message_take_fd(hello, 1)) : -errno;
    if (error)
        return failure_set(failure, CAUSE_NO_MEMORY,
                           "gpurdma-agent cannot start (%s); check TasksMax=", strerror(-error));
    return 0;
}

static bool greet(struct agent *agent)
{
    struct message message;
    struct failure failure = {0};
    Agt__Reply reply = AGT__REPLY__INIT;
    const Agt__Call *call = receive(agent, &message);
    const Agt__Hello *hello = call->body_case == AGT__CALL__BODY_HELLO ? call->hello : NULL;
    if (!hello || hello->oldest_version > AGENT_VERSION || hello->newest_version < AGENT_VERSION_OLDEST)
        failure_set(&failure, CAUSE_VERSION,
                    "gpurdma-agent " GPURDMA_VERSION
                    " has no protocol version in common with the daemon; install "
                    "both from one release, and restart the daemon");
    else if (has_fds(&message, 2, &failure) && !gpus_discover(&agent->gpus, &failure) &&
             !start_copier(agent, &message, &failure))
        reply.version = MIN(hello->newest_version, AGENT_VERSION);
    answer(agent, &message, reply, &failure);
    return !failure.cause;
}

/* Leaving at once could fail the daemon's next write before it has read the reason. */
static void await_the_end(struct agent *agent)
{
    for (;;) {
        struct message unwanted;
        receive(agent, &unwanted);
        message_free(&unwanted);
    }
}

/* If the daemon has died already, the socket has ended. */
static void bind_to_daemon(void)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    signal(SIGINT, SIG_IGN);
    signal(SIGTERM, SIG_IGN);
    signal(SIGHUP, SIG_IGN);
    signal(SIGPIPE, SIG_IGN);
    fcntl(AGENT_SOCKET_FD, F_SETFD, FD_CLOEXEC); /* the driver runs programs of its own */
    fcntl(AGENT_LIFELINE_FD, F_SETFD, FD_CLOEXEC);
}

static void raise_limits(void)
{
    struct rlimit files;
    if (!getrlimit(RLIMIT_NOFILE, &files))
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    /* Streams beyond the default of 8 would share hardware queues, and wait for each other. */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "16", 0);
}

int main(int argc, char **argv)
{
    static struct agent agent = {.reading = PTHREAD_MUTEX_INITIALIZER, .writing = PTHREAD_MUTEX_INITIALIZER};
    struct stat status;
    (void)argv;
    if (argc > 1 || fstat(AGENT_SOCKET_FD, &status) || !S_ISSOCK(status.st_mode)) {
        fputs("gpurdma-agent " GPURDMA_VERSION ": gpurdmad starts this program when it needs a GPU\n",
              stderr);
        return 2;
    }
    bind_to_daemon();
    raise_limits();
    mappings_init(&agent.mappings, &agent.gpus);
    if (!greet(&agent))
        await_the_end(&agent);
    for (int i = 1; i < CALL_THREADS; i++) {
        pthread_t thread;
        pthread_create(&thread, NULL, serve_calls, &agent); /* fewer are slower, no more */
    }
    serve_calls(&agent);
}
