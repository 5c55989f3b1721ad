/* Worker processes, and running steps in them. */
#include "tests/gpu/probes/probe.h"

#include <dlfcn.h>
#include <errno.h>
#include <grp.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define STEP_LIMIT_SECONDS 60

uint64_t start_up_nanoseconds;

struct packet {
    intptr_t step; /* relative to worker_main, since both ends are one program at different addresses */
    struct isolation isolation;
    struct box box;
};

void give_up(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("not answered: ", stdout);
    vprintf(format, arguments);
    va_end(arguments);
    putchar('\n');
    _exit(1);
}

struct box new_box(enum memory_kind kind, size_t size, const char *label, ...)
{
    struct box box = {.kind = kind, .size = size, .fd = -1};
    va_list arguments;
    va_start(arguments, label);
    vsnprintf(box.label, sizeof box.label, label, arguments);
    va_end(arguments);
    return box;
}

const char *kind_name(enum memory_kind kind)
{
    return kind == LEGACY ? "legacy IPC" : "VMM fd";
}

static void send_packet(int link, struct packet *packet)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {0};
    struct iovec data = {packet, sizeof *packet};
    struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1};
    if (packet->box.fd >= 0) {
        message.msg_control = control;
        message.msg_controllen = sizeof control;
        struct cmsghdr *header = CMSG_FIRSTHDR(&message);
        *header = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(header), &packet->box.fd, sizeof(int));
    }
    if (sendmsg(link, &message, MSG_NOSIGNAL) < 0)
        give_up("a process of the probe has gone: %s", strerror(errno));
    if (packet->box.fd >= 0)
        close(packet->box.fd);
}

static bool receive_packet(int link, struct packet *packet)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct iovec data = {packet, sizeof *packet};
    struct msghdr message = {
        .msg_iov = &data, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    if (TEMP_FAILURE_RETRY(recvmsg(link, &message, MSG_CMSG_CLOEXEC)) != sizeof *packet)
        return false;
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    packet->box.fd = -1;
    if (header)
        memcpy(&packet->box.fd, CMSG_DATA(header), sizeof(int));
    return true;
}

static struct worker spawn(void)
{
    int links[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, links))
        give_up("socketpair: %s", strerror(errno));
    struct timeval limit = {.tv_sec = STEP_LIMIT_SECONDS};
    setsockopt(links[0], SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    pid_t pid = fork();
    if (pid < 0)
        give_up("fork: %s", strerror(errno));
    if (pid == 0) {
        dup2(links[1], STDIN_FILENO);
        execl("/proc/self/exe", "gpu_probes", "--worker", NULL);
        give_up("exec: %s", strerror(errno));
    }
    close(links[1]);
    return (struct worker){pid, links[0]};
}

bool worker_start_isolated(struct worker *worker, struct isolation isolation, const char *label)
{
    *worker = spawn();
    struct packet packet = {.isolation = isolation, .box = new_box(LEGACY, 0, "%s", label)};
    send_packet(worker->link, &packet);
    worker_finish(*worker, &packet.box);
    if (!packet.box.value)
        worker_stop(*worker);
    return packet.box.value;
}

struct worker worker_start(void)
{
    struct worker worker;
    if (!worker_start_isolated(&worker, (struct isolation){0}, "start"))
        _exit(1);
    return worker;
}

void worker_begin(struct worker worker, step *function, struct box *box)
{
    send_packet(worker.link,
                &(struct packet){.step = (intptr_t)function - (intptr_t)worker_main, .box = *box});
    box->fd = -1;
}

void worker_finish(struct worker worker, struct box *box)
{
    struct packet packet;
    if (!receive_packet(worker.link, &packet))
        give_up("a worker died, or took over %d s (%s)", STEP_LIMIT_SECONDS, box->label);
    *box = packet.box;
}

void worker_run(struct worker worker, step *function, struct box *box)
{
    worker_begin(worker, function, box);
    worker_finish(worker, box);
}

void worker_stop(struct worker worker)
{
    close(worker.link);
    waitpid(worker.pid, NULL, 0);
}

void worker_kill(struct worker worker)
{
    kill(worker.pid, SIGKILL);
    worker_stop(worker);
}

/* Only children enter a new PID namespace, so the worker goes on as one. */
static bool continue_as_child(void)
{
    pid_t pid = fork();
    if (pid > 0) {
        close(STDIN_FILENO);
        waitpid(pid, NULL, 0);
        _exit(0);
    }
    return pid == 0;
}

static bool enter_namespaces(int namespaces)
{
    bool pids = namespaces & CLONE_NEWPID;
    bool shm = namespaces & CLONE_NEWNS;
    if (unshare(namespaces | (pids ? CLONE_NEWNS : 0)))
        return false;
    if ((pids || shm) && mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL))
        return false;
    if (pids && (!continue_as_child() || mount("proc", "/proc", "proc", 0, NULL)))
        return false;
    return !shm || mount("tmpfs", "/dev/shm", "tmpfs", 0, NULL) == 0;
}

static bool become(uid_t uid)
{
    /* That user may be unable to read the library's folder. Being dumpable makes this like a process that it
     * started. */
    dlopen("libcuda.so.1", RTLD_NOW);
    return setgroups(0, NULL) == 0 && setgid(uid) == 0 && setuid(uid) == 0 && prctl(PR_SET_DUMPABLE, 1) == 0;
}

static const char *start_cuda(uint64_t *nanoseconds)
{
    uint64_t start = clock_now();
    cuda = cuda_driver();
    if (!cuda)
        return cuda_driver_problem();
    CUcontext context;
    CUresult result = cuda->cuDevicePrimaryCtxRetain(&context, 0);
    if (result)
        return cuda_error_name(result);
    MUST(cuCtxSetCurrent(context));
    *nanoseconds = clock_now() - start;
    return NULL;
}

static bool set_up(struct isolation isolation, const char *label)
{
    if ((isolation.namespaces && !enter_namespaces(isolation.namespaces)) ||
        (isolation.uid && !become(isolation.uid))) {
        printf("%s: not answered: cannot isolate a process (%s); it needs root with full capabilities\n",
               label, strerror(errno));
        return false;
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    const char *problem = start_cuda(&start_up_nanoseconds);
    if (problem)
        printf("%s: not answered: %s\n", label, problem);
    return !problem;
}

int worker_main(void)
{
    struct packet packet;
    if (!receive_packet(STDIN_FILENO, &packet))
        return 1;
    packet.box.value = set_up(packet.isolation, packet.box.label);
    send_packet(STDIN_FILENO, &packet);
    while (receive_packet(STDIN_FILENO, &packet)) {
        ((step *)((intptr_t)worker_main + packet.step))(&packet.box);
        send_packet(STDIN_FILENO, &packet);
    }
    return 0;
}
