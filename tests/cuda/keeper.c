/*
 * cuda-double-keeper ID: stands in for the kernel driver, which keeps exported GPU memory alive after its
 * process is gone. It takes deposits on standard input, holds each until the flock on its lease is dropped,
 * serves them on an abstract socket, and ends when the exporter and the last deposit have.
 */
#include "tests/cuda/keeper.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/resource.h>

struct deposit {
    struct deposit *next;
    uint64_t id;
    int lease, backing;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t released = PTHREAD_COND_INITIALIZER;
static struct deposit *deposits;

static void start_thread(void *(*run)(void *), void *argument)
{
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 256 << 10);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    if (pthread_create(&thread, &attributes, run, argument))
        _exit(1);
    pthread_attr_destroy(&attributes);
}

static void *hold(void *argument)
{
    struct deposit *deposit = argument;
    TEMP_FAILURE_RETRY(flock(deposit->lease, LOCK_SH));
    close(deposit->lease);

    pthread_mutex_lock(&lock);
    struct deposit **link = &deposits;
    while (*link != deposit)
        link = &(*link)->next;
    *link = deposit->next;
    pthread_cond_signal(&released);
    pthread_mutex_unlock(&lock);
    close(deposit->backing);
    free(deposit);
    return NULL;
}

static void *answer(void *argument)
{
    int link = (int)(intptr_t)argument;
    uint64_t id;
    if (recv(link, &id, sizeof id, 0) == sizeof id) {
        pthread_mutex_lock(&lock);
        struct deposit *deposit = deposits;
        while (deposit && deposit->id != id)
            deposit = deposit->next;
        if (deposit)
            double_send_fds(link, id, &deposit->backing, 1);
        pthread_mutex_unlock(&lock);
    }
    close(link);
    return NULL;
}

static void *serve(void *argument)
{
    for (int link; (link = TEMP_FAILURE_RETRY(accept((int)(intptr_t)argument, NULL, NULL))) >= 0;)
        start_thread(answer, (void *)(intptr_t)link);
    _exit(1);
}

/* The received description carries the exporter's flock, so holding on to it would hold that too. */
static int own_description(int fd)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    int own = open(path, O_RDWR);
    close(fd);
    if (own < 0)
        _exit(1);
    return own;
}

static void take_deposits(void)
{
    uint64_t id;
    int fds[2];
    while (double_receive_fds(STDIN_FILENO, &id, fds, 2) == 0) {
        struct deposit *deposit = malloc(sizeof *deposit);
        if (!deposit)
            _exit(1);
        pthread_mutex_lock(&lock);
        *deposit = (struct deposit){deposits, id, own_description(fds[0]), own_description(fds[1])};
        deposits = deposit;
        pthread_mutex_unlock(&lock);
        start_thread(hold, deposit);
        send(STDIN_FILENO, &(bool){true}, sizeof(bool), MSG_NOSIGNAL);
    }
    close(STDIN_FILENO);
}

/* Neither a child of the exporter nor in its process group, and holding none of its files. */
static void detach(void)
{
    close_range(STDOUT_FILENO, ~0U, 0);
    if (fork() != 0)
        _exit(0);
    setsid();
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
}

int main(int argc, char **argv)
{
    if (argc != 2) {
        fputs("cuda-double-keeper is started by the CUDA double\n", stderr);
        return 2;
    }
    detach();
    struct sockaddr_un address = double_keeper_address(strtoull(argv[1], NULL, 16));
    int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    if (listener < 0 || bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 64))
        _exit(1);
    start_thread(serve, (void *)(intptr_t)listener);
    take_deposits();

    pthread_mutex_lock(&lock);
    while (deposits)
        pthread_cond_wait(&released, &lock);
    _exit(0);
}
