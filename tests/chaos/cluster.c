#include "tests/chaos/cluster.h"

#include <fcntl.h>
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "tests/chaos/verdict.h"
#include "tests/chaos/worker.h"

#define RANKS_MIN 2

static const unsigned node_of_seat[SEATS] = {0, 0, 1, 1, 2, 3};

static void write_setting(const char *path, const char *text)
{
    int fd = must_sys(open(path, O_WRONLY | O_CLOEXEC));
    must_sys(write(fd, text, strlen(text)));
    close(fd);
}

/* Where the system allows it, so that no other program can take the port of a daemon that is away. */
static void take_own_network(void)
{
    const char *users = scoped_text("%u %u 1", getuid(), getuid());
    const char *groups = scoped_text("%u %u 1", getgid(), getgid());
    if (unshare(CLONE_NEWNET) != 0) {
        if (run_program(WORDS("unshare", "-Urn", "true"), NULL).status != 0 ||
            unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0)
            return;
        write_setting("/proc/self/setgroups", "deny");
        write_setting("/proc/self/uid_map", users);
        write_setting("/proc/self/gid_map", groups);
    }
    int handle = must_sys(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    must_sys(ioctl(handle, SIOCSIFFLAGS, &(struct ifreq){.ifr_name = "lo", .ifr_flags = IFF_UP}));
    close(handle);
}

static void start_node(struct cluster *cluster, unsigned index)
{
    struct node *node = &cluster->nodes[index];
    struct board *board = cluster->board;
    /* The pool is small, so that chunks wait for it. The nodes differ in how they send. */
    const char *const *arguments =
        WORDS("--peer-timeout", scoped_text("%u", PEER_TIMEOUT_MS), "--restart-wait", "20s", "--interfaces",
              "none", "--staging-bytes", "8M", "--rail-threads", index % 2 ? "yes" : "no", "--tcp-encryption",
              index == NODES - 1 ? "yes" : "no");
    node->relay = relay_start();
    node->daemon = daemon_start_behind(node->relay, &(struct daemon_options){.arguments = arguments});
    node->daemon->process->name = scoped_text("node %u", index);
    snprintf(board->sockets[index], sizeof(board->sockets[index]), "%s", node->daemon->socket);
    snprintf(board->addresses[index], sizeof(board->addresses[index]), "%s", relay_address(node->relay));
}

struct cluster *cluster_start(uint64_t seed)
{
    take_own_network();
    struct cluster *cluster = scoped_alloc(sizeof(*cluster));
    cluster->random = seed;
    cluster->board_path = scratch_path("board");
    cluster->board = board_map(cluster->board_path);
    cluster->board->seed = seed;
    cluster->board->began = clock_now();
    cluster->board->has_gpu = !gpu_problem();
    for (unsigned i = 0; i < NODES; i++)
        start_node(cluster, i);
    for (unsigned seat = 0; seat < SEATS; seat++)
        cluster->violations[seat] = scratch_file(scoped_text("violations-%u", seat), "");
    return cluster;
}

struct life *cluster_life(const struct cluster *cluster, unsigned seat)
{
    return board_life(cluster->board, cluster->board->seats[seat]);
}

void cluster_fill_seat(struct cluster *cluster, unsigned seat)
{
    struct life *life;
    do
        life = board_life(cluster->board, ++cluster->lives);
    while (life->number && !life->gone);
    *life = (struct life){.number = cluster->lives, .seat = seat, .node = node_of_seat[seat]};
    struct worker_plan plan = {.life = life->number};
    snprintf(plan.board, sizeof(plan.board), "%s", cluster->board_path);
    life->last_seen[LENDING] = clock_now(); /* until that thread takes over */
    cluster->workers[seat] =
        child_start(worker_main, &plan, sizeof(plan),
                    WORDS(scoped_text("CUDA_DOUBLE_VIOLATIONS=%s", cluster->violations[seat])));
    cluster->workers[seat]->process->name = scoped_text("worker %u", life->number);
    life->pid = cluster->workers[seat]->pid;
    cluster->board->seats[seat] = life->number;
}

/* A group does not wait long for a frozen rank to close its imports. Nothing else breaks a rule of CUDA. */
static void judge_violations(struct cluster *cluster, unsigned seat)
{
    const struct life *life = cluster_life(cluster, seat);
    uint64_t mark = cleanup_mark();
    char *line = file_text(cluster->violations[seat]) + cluster->violations_read[seat];
    for (char *end; (end = strchr(line, '\n')); line = end + 1) {
        *end = '\0';
        if (!strstr(line, "freed before its importer") || !verdict_mate_was_frozen(cluster->board, life))
            fail_because("no fault explains this of worker %u on node %u: %s", life->number, life->node,
                         line);
        cluster->violations_read[seat] += (size_t)(end + 1 - line);
        cluster->board->errors_explained++;
    }
    cleanup_to(mark);
}

bool cluster_reap(struct cluster *cluster, unsigned seat)
{
    struct child *worker = cluster->workers[seat];
    struct life *life = cluster_life(cluster, seat);
    if (!worker)
        return true;
    bool has_ended = process_has_ended(worker->process);
    judge_violations(cluster, seat);
    if (!has_ended)
        return false;
    int status = worker->process->status;
    if (!(life->leaving && status == 0) && !(life->doomed && status == 128 + SIGKILL))
        fail_because("worker %u on node %u has ended with status %d:\n%s", life->number, life->node, status,
                     file_text(worker->process->log));
    life->gone = true;
    cleanup_now(worker);
    cluster->workers[seat] = NULL;
    return true;
}

static void check_for_hangs(const struct life *life)
{
    for (unsigned i = 0; i < ACTIVITIES; i++) {
        uint64_t seen = life->last_seen[i];
        if (seen && ms_since(seen) > HANG_MS)
            fail_because("worker %u on node %u, process %d, hangs in %s", life->number, life->node, life->pid,
                         activity_names[i]);
    }
}

static void call_group(struct cluster *cluster)
{
    struct roster *roster = &cluster->board->roster;
    for (unsigned i = 0; i < roster->size; i++) {
        const struct life *life = board_life(cluster->board, roster->lives[i]);
        if (life->group && !life->gone)
            return;
    }
    struct roster next = {.number = roster->number + 1, .called_at = clock_now()};
    uint64_t seats[SEATS], random = cluster->board->seed + next.number;
    unsigned wanted = RANKS_MIN + random_below(&random, SEATS - RANKS_MIN + 1);
    random_offsets(seats, SEATS, SEATS, 1, random);
    for (unsigned i = 0; i < SEATS && next.size < wanted; i++) {
        const struct life *life = cluster_life(cluster, seats[i]);
        if (life->ready && !life->doomed && !life->leaving)
            next.lives[next.size++] = life->number;
    }
    if (next.size < RANKS_MIN)
        return;
    *roster = next;
    for (unsigned i = 0; i < next.size; i++)
        board_life(cluster->board, next.lives[i])->group = next.number;
}

/* A daemon leaves the times to the journal. */
static void stamp_log(const struct board *board, struct node *node)
{
    struct stat log;
    must_sys(stat(node->daemon->process->log, &log));
    if (log.st_size == node->log_bytes)
        return;
    int fd = must_sys(open(node->daemon->process->log, O_WRONLY | O_APPEND | O_CLOEXEC));
    node->log_bytes = log.st_size + dprintf(fd, "(by %.3f s)\n", board_seconds(board, clock_now()));
    close(fd);
}

void cluster_tend(struct cluster *cluster)
{
    for (unsigned i = 0; i < NODES; i++)
        stamp_log(cluster->board, &cluster->nodes[i]);
    for (unsigned seat = 0; seat < SEATS; seat++)
        if (!cluster_reap(cluster, seat))
            check_for_hangs(cluster_life(cluster, seat));
    call_group(cluster);
}

static bool all_are_gone(struct cluster *cluster)
{
    cluster_tend(cluster);
    for (unsigned seat = 0; seat < SEATS; seat++)
        if (cluster->workers[seat])
            return false;
    return true;
}

void cluster_dismiss(struct cluster *cluster)
{
    for (unsigned seat = 0; seat < SEATS; seat++)
        cluster_life(cluster, seat)->leaving = true;
    wait_until(all_are_gone(cluster));
}
