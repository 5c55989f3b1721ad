#include "tests/support/process.h"

#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "proto/process_order.h"
#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/scratch.h"

#define LOG_BYTES_SHOWN (16 * 1024)

static struct list processes = {&processes, &processes};

static size_t words_count(const char *const *words)
{
    size_t count = 0;
    while (words && words[count])
        count++;
    return count;
}

const char *const *words_join(const char *const *first, const char *const *second)
{
    size_t split = words_count(first), count = split + words_count(second);
    const char **joined = scoped_alloc((count + 1) * sizeof(*joined));
    for (size_t i = 0; i < count; i++)
        joined[i] = scoped_text("%s", i < split ? first[i] : second[i - split]);
    return joined;
}

static bool is_changed_by(const char *variable, const char *const *changes)
{
    size_t length = strcspn(variable, "=");
    for (; *changes; changes++)
        if (strcspn(*changes, "=") == length && strncmp(*changes, variable, length) == 0)
            return true;
    return false;
}

static const char *const *environment_with(const char *const *changes)
{
    const char **all = (const char **)words_join((const char *const *)environ, changes);
    size_t kept = 0;
    for (size_t i = 0; all[i]; i++)
        if (strchr(all[i], '=') && !is_changed_by(all[i], all + i + 1))
            all[kept++] = all[i];
    all[kept] = NULL;
    return all;
}

/* Runs after a fork among threads, so it makes only system calls. */
static _Noreturn void become(const char *const *argv, const char *const *environment, pid_t parent, int log,
                             int fd, int as_fd)
{
    static const char complaint[] = "cannot execute the program\n";
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) < 0 || getppid() != parent)
        _exit(127);
    signal(SIGINT, SIG_DFL); /* shells make background jobs ignore it */
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(log, STDOUT_FILENO);
    dup2(log, STDERR_FILENO);
    if (fd >= 0 && dup2(fd, as_fd) == as_fd)
        fcntl(as_fd, F_SETFD, 0);
    execvpe(argv[0], (char *const *)argv, (char *const *)environment);
    (void)!write(STDERR_FILENO, complaint, sizeof(complaint) - 1);
    _exit(127);
}

static void launch(struct process *process, const char *const *argv, const char *const *changes, int fd,
                   int as_fd)
{
    uint64_t mark = cleanup_mark();
    const char *const *environment = environment_with(changes);
    int log = must_sys(open(process->log, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644));
    process_order_release();
    pid_t parent = getpid(), pid = must_sys(fork());
    if (pid == 0)
        become(argv, environment, parent, log, fd, as_fd);
    close(log);
    process->pid = pid;
    process->ended = false;
    cleanup_to(mark);
}

static void process_free(void *object)
{
    struct process *process = object;
    process_kill(process);
    list_remove(&process->link);
    unlink(process->log);
    free(process);
}

struct process *process_start_with(const char *const *argv, const char *const *environment, int fd, int as_fd)
{
    const char *name = scoped_text("%s", basename(argv[0])), *log = scratch_path("log");
    struct process *process = cleanup_add(process_free, must_alloc(sizeof(*process)));
    *process = (struct process){.ended = true, .name = name, .log = log, .mark = cleanup_mark()};
    list_append(&processes, &process->link);
    launch(process, argv, environment, fd, as_fd);
    return process;
}

struct process *process_start(const char *const *argv, const char *const *environment)
{
    return process_start_with(argv, environment, -1, -1);
}

void process_start_again(struct process *process, const char *const *argv, const char *const *environment)
{
    require(process->ended);
    launch(process, argv, environment, -1, -1);
}

bool process_has_ended(struct process *process)
{
    int status;
    if (!process->ended && waitpid(process->pid, &status, WNOHANG) == process->pid) {
        process_order_acquire();
        process->ended = true;
        process->status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    }
    return process->ended;
}

int process_wait(struct process *process)
{
    wait_until(process_has_ended(process));
    return process->status;
}

void process_signal(struct process *process, int signal)
{
    require(!process->ended);
    must_sys(kill(process->pid, signal));
}

void process_kill(struct process *process)
{
    if (!process->ended)
        process_signal(process, SIGKILL);
    process_wait(process);
}

/* The state letter of ps, or X if the thread is gone. */
static char thread_state(pid_t pid, const char *thread)
{
    char path[320], line[128] = {0};
    snprintf(path, sizeof(path), "/proc/%d/task/%s/stat", pid, thread);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return 'X';
    const char *name_end = read(fd, line, sizeof(line) - 1) > 0 ? strrchr(line, ')') : NULL;
    close(fd);
    return name_end ? name_end[2] : 'X';
}

static DIR *open_proc_folder(pid_t pid, const char *name)
{
    char path[64];
    snprintf(path, sizeof(path), "/proc/%d/%s", pid, name);
    return opendir(path);
}

static bool all_threads_in(pid_t pid, const char *states)
{
    DIR *threads = open_proc_folder(pid, "task");
    bool all = true;
    for (struct dirent *entry; threads && all && (entry = readdir(threads));)
        all = entry->d_name[0] == '.' || strchr(states, thread_state(pid, entry->d_name));
    if (threads)
        closedir(threads);
    return all;
}

void freeze(pid_t pid)
{
    require(pid > 0);
    must_sys(kill(pid, SIGSTOP));
    wait_until(all_threads_in(pid, "TtZX"));
    require(pid_is_alive(pid));
    process_order_acquire();
}

void thaw(pid_t pid)
{
    require(pid > 0);
    process_order_release();
    must_sys(kill(pid, SIGCONT));
}

bool pid_is_alive(pid_t pid)
{
    return !all_threads_in(pid, "ZX");
}

unsigned running_threads(pid_t pid)
{
    const char *line = strstr(file_text(scoped_text("/proc/%d/status", pid)), "Threads:");
    require(line);
    return strtoul(line + strlen("Threads:"), NULL, 10);
}

unsigned open_descriptors(pid_t pid)
{
    DIR *folder = open_proc_folder(pid, "fd");
    unsigned count = 0;
    require(folder);
    for (struct dirent *entry; (entry = readdir(folder));)
        count += entry->d_name[0] != '.';
    closedir(folder);
    return count;
}

struct output run_program(const char *const *argv, const char *const *environment)
{
    const char *path = scratch_path("output");
    int fd = must_sys(open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0644));
    struct process *process = process_start_with(argv, environment, fd, STDOUT_FILENO);
    close(fd);
    int status = process_wait(process);
    struct output output = {status, file_text(path), file_text(process->log)};
    cleanup_now(process);
    unlink(path);
    return output;
}

/* Also called from a signal handler, so it allocates nothing. */
static void show_log(const struct process *process)
{
    char text[LOG_BYTES_SHOWN];
    int length =
        snprintf(text, sizeof(text), "--- the log of %s[%d] ends with:\n", process->name, process->pid);
    int fd = open(process->log, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return;
    off_t room = LOG_BYTES_SHOWN - length, size = lseek(fd, 0, SEEK_END);
    ssize_t got = pread(fd, text + length, room, MAX(size - room, 0));
    if (got > 0)
        (void)!write(STDERR_FILENO, text, length + got);
    close(fd);
}

void processes_show_logs(void)
{
    list_for_each (struct process, process, &processes, link)
        show_log(process);
}

void processes_kill_since(uint64_t mark)
{
    list_for_each (struct process, process, &processes, link) {
        if (process->mark > mark)
            process_kill(process);
        else if (!process->ended)
            thaw(process->pid);
    }
}
